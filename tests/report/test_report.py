"""The bill, the scores, the leaderboard's rules and the page's text. test_browser.py looks at real workspaces."""

import csv
import gzip
import html
import json
import math
import random
import re
import shlex
import shutil
import time
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

from nanochat.cli import cost_verbs
from nanochat.data.rows import PackedCorpus
from nanochat.report.bill import CostBreakdown, is_contender, what_is_lacking
from nanochat.report.stored import Workspace
from nanochat.runtime.console import Stopped, UserError
from nanochat.tokenizer.bpe import Tokenizer
from tests.helpers import ROOT, in_process, metrics, shared
from tests.report.made_up import (
    COMMIT,
    GPT2,
    MIDNIGHT,
    append,
    comparison,
    edit,
    log,
    make_run,
    speedrun,
    write,
    write_scores,
)
from tests.toy import fresh, small_bundle, snapshot

FIRST, SECOND = "logbook/8-pretrain-base.json", "logbook/58-pretrain-base.json"
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(1)> $x^$ {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return speedrun(tmp_path_factory.mktemp("made up") / "out")


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


@pytest.fixture
def small(tmp_path):
    """One run with one curve, which is quick to draw."""
    make_run(tmp_path / "base", "pretrain", 10, 90, lambda step, noise: {"loss": noise})
    return tmp_path


class Page(HTMLParser):
    def __init__(self, workspace, *flags):
        super().__init__()
        in_process("report", "--dir", workspace, *flags)
        self.tags, self.words, self.source = [], [], (workspace / "report.html").read_text(encoding="utf-8")
        self.feed(re.sub("<style.*?</style>", "", self.source, flags=re.DOTALL))
        self.text = " ".join(" ".join(self.words).split())
        self.commands = [shlex.split(html.unescape(line)) for line in re.findall('"command">(.*?)<', self.source)]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)


def bill_of(workspace, price=None):
    return CostBreakdown(Workspace(workspace).commands, price)


def base_of(folder):
    return next(run for run in Workspace(folder).runs if run.name == "base")


def test_a_speedruns_page_holds_its_figures_and_loads_nothing(out, capsys):
    page = Page(out, "--price", 3)
    for wanted in (
        "CORE from core.json, at step 5,312 0.2618 0.0040",
        "copa 68.0 60.0 66.0 67.0 67.0",
        "ChatCORE from chat.json, at step 500 0.2345 0.0060",
        "gsm8k 1,319 questions, where guessing gets 0%. 8.4% 0.8%",
        "that it can answer anything else. 97.5%",
        "Who are you? A small model.",
        "1.42 billion parameters",
        "base conversations: smoltalk and my chats (2).jsonl",
        "right answers from answers.json, at step 5,312 0.8123 0.0200",
        "pretrain base 2 1:30:00 12.00 $36.00",
        "total 2:00:00 16.00 $48.00",
        f"0:30:00 · killed · 8 × NVIDIA H100 80GB HBM3 · commit {COMMIT[:10]}",
        "k = 2",
    ):
        assert wanted in page.text
    assert sum(tag == "svg" for tag, _ in page.tags) == 3 + 2 + 4 and len(page.source) < 100_000
    assert "Not everything" not in page.text and not re.search(r"\d (seconds|minutes|hours)", page.text)
    assert not re.search(r"https?:|url\((?!#)|@import|<script|<link|<img|src=|href=\"(?!#)", page.source)
    command = "torchrun --standalone --nproc-per-node=8 -m nanochat -- pretrain --recipe d22"
    row = f"| 2026-07-01 | 1.35 | 0.2618 | $32.40 at $3 | {COMMIT[:10]} | `{command}` |"
    assert capsys.readouterr().out.splitlines() == [str(out / "report.html"), row] and row in page.text
    assert "| date | hours | CORE | cost | commit | command |" in (ROOT / "dev/LEADERBOARD.md").read_text()


def test_the_bill_equals_a_count_minute_by_minute(tmp_path):
    chance = random.Random(0)
    spans = [(start, start + chance.randint(1, 30)) for start in chance.sample(range(200), 12)]
    for start, end in spans:
        log(tmp_path, chance.choice(["data", "pack", "tokenizer"]), start, end)
    log(tmp_path, "pretrain", 210, 260, "base")
    busy = {minute for start, end in [*spans, (210, 260)] for minute in range(start, end)}
    bill = bill_of(tmp_path, 2.0)
    assert bill.seconds == 60 * len(busy) < 60 * (50 + sum(end - start for start, end in spans))
    assert bill.gpu_hours() == pytest.approx(len(busy) / 60 * 8)


def test_runs_side_by_side_add_up_and_a_machine_without_gpus_is_free(tmp_path):
    log(tmp_path, "data", 0, 60, has_gpus=False)
    log(tmp_path, "pretrain", 60, 120, "a", ranks=4)
    log(tmp_path, "pretrain", 60, 120, "b", ranks=2)
    bill = bill_of(tmp_path)
    assert [bill.gpu_hours(commands) for commands in bill.stages.values()] == [0, 4, 2] and bill.seconds == 7200
    assert bill.assumed and "assumed $3.99" in bill.basis


def test_no_price_is_invented(small, capsys):
    assert bill_of(small).price is None and "The logbook does not cover base" in Page(small).text
    log(small, "pretrain", 0, 60, "base", gpu="NVIDIA GeForce RTX 4090")
    assert bill_of(small).price is None and "RTX 4090" in bill_of(small).basis
    log(small, "pretrain", 0, 60, "base", device="cpu", ranks=2, has_gpus=False)
    assert "total 1:00:00 2.00 $1.00" in Page(small, "--price", 0.5).text
    text = Page(small).text
    assert "$" not in text and "no bill" in text and "does not cover" not in text
    assert "1:00:00 in all, no bill, since no rented GPU" in capsys.readouterr().err
    log(small, "sft", 60, 90, "sft")  # the GPUs' price is not the laptop's
    assert bill_of(small).assumed and bill_of(small).gpu_hours() == 0.5 * 8


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("base/core.json", {"core": 0.256525}, "not above"),
        ("base/core.json", {"capped": True}, "all of CORE"),
        ("base/core.json", {"tasks": {"copa": {"accuracy": 0.7}}}, "all of CORE"),
        ("base/core.json", {"model": "hf:openai-community/gpt2-xl", "model_fingerprint": None}, "all of CORE"),
        ("base/config.json", {"settings": {"--init": "abc", "--num-iterations": 5312}}, "from scratch"),
        ("base/config.json", {"settings": {"--branch": "other:5000", "--num-iterations": 5312}}, "a branch"),
        ("base/core.json", {"quantize": "int8"}, "all of CORE"),
        ("base/config.json", {"settings": {"--num-iterations": 6000}}, "last step"),
        ("base/config.json", {"id": "a later run of the same name"}, "logbook does not cover"),
        ("base/done.json", None, "not finished"),
        (FIRST, None, "logbook does not cover"),
        (FIRST, {"gpu": "NVIDIA H200"}, "8 × NVIDIA H200"),
        (FIRST, {"ranks": 16, "nodes": 2}, "one node"),
        (SECOND, {"ranks": 4}, "4 × NVIDIA H100"),
        (FIRST, {"dirty": True}, "not committed"),
        (FIRST, {"commit": "f" * 40}, "commit changed"),
        (SECOND, {"commit": ""}, "git checkout"),
    ],
)
def test_each_rule_alone_withholds_the_row(out, file, change, reason):
    edit(out / file, **change) if change else (out / file).unlink()
    (lacking,) = what_is_lacking(base_of(out))
    assert reason in lacking


def test_a_laptop_hears_nothing_of_the_leaderboard(small):
    assert not is_contender(base_of(small))


def test_results_are_known_by_content_and_by_model(out, tmp_path):
    def core():
        return base_of(out).scores["core"].value, len(Workspace(out).problems)

    result = (out / "base/core.json").rename(out / "base/anything.json")
    write(out / "base/notes.json", core="my notes")
    write(out / "base/quick.json", **json.loads(result.read_text()) | {"core": 0.9, "capped": True})
    assert core() == (0.2618, 0)
    (out / "base/quick.json").unlink()
    edit(result, model="moved/base/model")
    assert core() == (0.2618, 0)
    result = result.rename(out / "sft/astray.json")
    assert core() == (0.2618, 0)
    edit(result, model_fingerprint="another's")
    assert core() == (0.2701, 1)  # training's own


def test_a_runs_own_validation_stands_and_evals_is_ranked_only_with_its_like(workspace):
    own, result = metrics(workspace / "base", "val_bpb")[-1][1], workspace / "base/bpb.json"
    write_scores(result, val_bpb=0.1234)
    text = Page(workspace).text
    assert f"{own:.4f}" in text and "0.1234" not in text and "held-out Python's documentation, with" in text
    (workspace / "base/metrics.jsonl").write_text("")
    in_process("eval", "--dir", workspace, "--model", workspace / "base/model", "--suite", "bpb", "--eval-tokens", 64)
    text = Page(workspace).text  # that command did not write the file
    assert "0.1234" in text and "Scored on held-out text." in text and "compressor gzip" not in text


def test_of_many_runs_the_best_and_the_latest_are_drawn(tmp_path):
    for n, score in enumerate([3, 1, 4, 5, 6, 7, 8, 9]):
        make_run(tmp_path / f"r{n}", "pretrain", 2, 9, lambda *_, score=score: {"loss": 2, "val_bpb": score})
        log(tmp_path, "pretrain", n, n + 1, f"r{n}")
    (tmp_path / "r7/done.json").unlink()
    page = Page(tmp_path)
    drawn = {attributes["aria-label"] for tag, attributes in page.tags if tag == "g"}
    assert drawn == {"r1", "r3", "r4", "r5", "r6", "r7"} and "r1 best 1.0000 r0 3.0000 r2 4.0000" in page.text


def test_health_is_drawn_and_the_last_alarm_leads_while_a_run_goes_on(small):
    base, advice = small / "base", "Run it with `--branch base:2`."
    (base / "done.json").unlink()
    for step in (1, 2, 4):
        append(base, {"step": step, "grad_norm": 1, "layers": {"residual": {"0": step, "1": None, "head": 3}}})
    append(base, {"step": 5, "reference": {"loss": 2.5, "ours": 2.75, "source": "theirs", "differences": ["it is so"]}})
    append(base, {"step": 6, "alarm": "spike", "message": "It began in layer 0.", "advice": advice})
    page = Page(small)
    news = page.text.partition("How it was made")[0]
    assert "Step 6: spike. It began in layer 0." in news and "<code>--branch base:2</code>" in page.source
    assert "its loss was 2.750 , and that of theirs was 2.500 . That is only a rough guide, since it is so" in news
    drawn = {attributes.get("aria-label") for _, attributes in page.tags}
    assert {"Gradient norm", "Size of the residual stream", "layer 0", "head", "alarm", "published"} <= drawn
    append(base, {"step": 10, "alarm": "ruin", "message": "The loss is NaN.", "advice": advice})
    assert "base: ruined, and unfinished at step 10 of 10 Step 10: ruin. The loss is NaN." in Page(small).text


def test_gpt2s_scores_are_the_bundles():
    for index, size in enumerate(["", "-medium", "-large", "-xl"]):
        _, *rows, total = csv.reader(
            shared(f"data/eval_bundle/openai-community-gpt2{size}.csv").read_text().split("\n")[:24]
        )
        assert {row[0].strip(): float(row[1]) for row in rows} == {k: v[index] for k, v in GPT2["tasks"].items()}
        assert float(total[2]) == GPT2["core"][index]


def test_text_stays_text_and_a_second_report_changes_nothing(small):
    (small / "base").rename(run := small / "a&b")
    append(run, {"step": 10, "samples": [MARKUP, "half \ud83d and \x00\x1b"]})
    write_scores(run / "chat.json", chatcore=0.1, tasks={MARKUP: {"accuracy": 0.5}})
    log(small, "pretrain", 0, 2, "base", flags=["--name", MARKUP], gpu=MARKUP)
    make_run(
        small / "<img>", "sft", 1, 1, lambda *_: {"samples": ["<img>x"], "sample_prompts": ["<img>"]}, run, "<img>"
    )
    (small / "experiments").mkdir()
    write(small / "experiments/ledger.jsonl", "experiment", **comparison(MARKUP))
    page = Page(small)
    assert "Not everything" not in page.text and "hunter2" not in page.source and "/home/me" not in page.source
    assert "<img> Supervised fine-tuning" in page.text and "<mark>&lt;img&gt;</mark>x" in page.source
    assert page.text.count(MARKUP) >= 7 and "half ? and" in page.text and "\x00" not in page.source
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    before = snapshot(small)
    Page(small)
    assert snapshot(small) == before


def test_a_comparison_of_code_shows_each_depth(tmp_path):
    entry = comparison("")
    size = entry | {"difference": -0.02, "interval": [-0.03, -0.01], "multiplier_interval": [1.1, 1.3]}
    depths = [size | {"depth": depth, "multiplier": 1 + depth / 20, "verdict": "better"} for depth in (2, 4)]
    write(tmp_path / "experiments/ledger.jsonl", "experiment", **entry, depths=depths, trend={"direction": "grows"})
    text = Page(tmp_path).text
    for wanted in (
        "as of 2026-07-01 00:00:00 UTC",
        "worse : an edit of gpt.py",
        "with depth: grows",
        "4 1.20 1.10 to 1.30 -0.02000 -0.03000 to -0.01000 better",
        "+++ b/nanochat/gpt.py",
        "Validation bits per byte, depth 2",
    ):
        assert wanted in text


def test_damage_is_named_and_the_rest_is_shown(small):
    base = small / "base"
    append(base, {"step": 11, "loss": float("nan")}, {"step": 12, "loss": "?", "core": 0.1, "core_tasks": 7}, [])
    append(base, {"step": 13, "loss": float("inf"), "samples": None})
    with (base / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 14, "lo\xff')
    (base / "config.json").write_text("{")
    (base / "core.json").write_text('{"format": "nanochat.eval", "ver')
    log(small, "data", 0, 1, version=2)
    log(small, "pack", 1, 2)
    write(small / "logbook/timeless.json", "logbook")
    write(small / "experiments/ledger.jsonl", "experiment", **comparison("--fp8") | {"reason": 7})
    text = Page(small).text
    for wanted in (
        "base/config.json is damaged",
        "base/core.json is damaged",
        "base/metrics.jsonl has damaged lines",
        "format version 2",
        "logbook/timeless.json is damaged",
        "experiments/ledger.jsonl cannot be read",
        "Training loss",
        "nanochat pack",
    ):
        assert wanted in text


def test_empty_running_and_absent_workspaces(tmp_path):
    with pytest.raises(UserError, match="no workspace"):
        Page(tmp_path / "nowhere")
    with pytest.raises(UserError, match="--price"):
        Page(tmp_path, "--price", "nan")
    assert not list(tmp_path.iterdir()) and "Nothing has been trained" in Page(tmp_path).text
    write(tmp_path / "base/config.json", "run", settings={}, stage="pretrain", id="id of base")
    now = (time.time() - MIDNIGHT) / 60
    log(tmp_path, "pretrain", now - 1, now, "base", outcome="running")
    assert "base: running at step 0" in Page(tmp_path).text


def test_a_real_workspace_with_and_without_its_logbook(workspace):
    last = json.loads((workspace / "base/done.json").read_text())
    text = Page(workspace).text
    assert "random weights Python's documentation finished 60 steps" in text and "30,700 tokens" in text
    assert f"{last['val_bpb']:.4f}" in text and "--vocab-size 1000" in text and "does not cover" not in text
    assert "this small to score about 0" in text and "text repeats" not in text
    shutil.rmtree(workspace / "logbook")
    text = Page(workspace).text
    assert "The logbook does not cover base" in text and "Python's documentation" in text


def test_gzip_and_guessing_are_measured_on_the_text_that_the_run_was_validated_on(workspace):
    tokenizer = Tokenizer.load(workspace / "base/model")
    batch = PackedCorpus.open(workspace, tokenizer, workspace).val.read(np.arange(1024 // 64))  # --eval-tokens
    tokens = [token for token in batch.targets[batch.mask] if token != tokenizer.bos]
    text = tokenizer.decode(tokens).encode()
    packed, guessed = 8 * len(gzip.compress(text, 6)) / len(text), len(tokens) * math.log2(1000) / len(text)
    side = "better" if metrics(workspace / "base", "val_bpb")[-1][1] < packed else "worse"
    page = Page(workspace).text
    assert f"gzip {packed:.2f} guessing {guessed:.2f}" in page
    assert f"predicts held-out text {side} than" in page
    in_process("pack", "--dir", workspace, "--max-seq-len", 32, "--overwrite")
    assert "gzip and guessing were not measured" in Page(workspace).text


def test_the_commands_on_the_page_measure_what_it_lacks(workspace, monkeypatch):
    monkeypatch.chdir(workspace.parent)
    (workspace / "base/metrics.jsonl").write_text("")
    bundle = small_bundle(workspace / "bundle")
    page = Page(workspace)
    assert page.text.count("not measured") == 2 and [words[3] for words in page.commands] == ["bpb", "core", "answers"]
    for _, *words in page.commands:
        in_process(*words, *(["--eval-tokens", 1024] if "bpb" in words else ["--bundle", bundle]))
    page = Page(workspace)
    assert "compressor gzip" in page.text and "not measured in full" in page.text and "from answers.json" in page.text
    assert [words[3] for words in page.commands] == ["core"]  # three tasks are not all of it


def test_a_samples_prompt_is_marked_and_is_held_out_text(workspace):
    in_process(*fresh(workspace, "base", 1, "--sample-every", 1, "--overwrite"))
    tokenizer = Tokenizer.load(workspace / "base/model")
    rows = PackedCorpus.open(workspace, tokenizer, workspace).val
    held_out = tokenizer.decode(rows.read(np.arange(len(rows))).targets.flatten())
    shown = re.findall('"sample"><mark>(.*?)</mark>', Page(workspace).source)
    assert len(shown) == 4 and all(len(prompt.split()) == 5 and prompt in held_out for prompt in shown)


def test_the_jump_in_a_sampled_softmaxs_loss_is_explained(workspace):
    assert "may jump" not in Page(workspace).text
    in_process(*fresh(workspace, "base", 3, "--sampled-softmax", 0.5, "--overwrite"))
    assert "may jump" in Page(workspace).text


@pytest.mark.parametrize("recipe", [None, *GPT2["speedruns"]])
def test_the_published_run_is_that_of_the_runs_recipe_or_else_of_d22(small, recipe):
    edit(small / "base/config.json", recipe=recipe)
    *time_taken, core = re.search(
        r"took (\d):(\d\d):(\d\d) on 8 H100s.*? CORE of ([\d.]+)\.", Page(small).text
    ).groups()
    hours = sum(int(part) / 60**place for place, part in enumerate(time_taken))
    assert re.search(rf"\| {hours:.2f} \| {core} \|.*{recipe or 'd22'}`", (ROOT / "dev/LEADERBOARD.md").read_text())


def test_a_runs_folder_is_refused_before_anything_is_written(workspace, tmp_path):
    before = snapshot(workspace)
    for folder in "base", "base/model", "rows":
        with pytest.raises(UserError, match=re.escape(f"Give --dir '{workspace}'")):
            in_process("report", "--dir", workspace / folder, "--remote", (tmp_path / "bucket").as_uri())
    assert snapshot(workspace) == before


@pytest.mark.slow
def test_watching_follows_a_run_through_its_remote(workspace, tmp_path, monkeypatch):
    remote, laptop, seen = ["--remote", (tmp_path / "bucket").as_uri()], tmp_path / "laptop", []

    def train_meanwhile(seconds):
        seen.append((laptop / "report.html").read_text(encoding="utf-8"))
        if len(seen) == 3:
            raise KeyboardInterrupt
        with pytest.raises(Stopped):
            in_process(*fresh(workspace, "run", 9, *remote, "--max-minutes", 1e-9))

    monkeypatch.setattr(cost_verbs, "time", SimpleNamespace(sleep=train_meanwhile))
    last = Page(laptop, "--watch", *remote)
    assert [re.findall(r"run: stopped at step (\d)", page) for page in seen] == [[], ["1"], ["2"]]
    assert all('"refresh"' in page for page in seen) and '"refresh"' not in last.source
