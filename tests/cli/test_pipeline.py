"""The verbs, one after another, as a user types them."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pexpect
import pytest
import torch
from safetensors.torch import load_file

from nanochat.checkpoint import ModelFolder
from nanochat.cli import quickstart
from nanochat.cli.verbs import VERBS
from nanochat.data.rows import PackedCorpus
from nanochat.ingest.corpus import Corpus, read_documents
from nanochat.runtime.console import UserError
from nanochat.tokenizer.bpe import Tokenizer
from tests.helpers import ROOT, command, in_process, metrics, nanochat, shared
from tests.models import CPU
from tests.toy import QUIET, fresh, snapshot, weights_bytes

TERMINAL = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}


def packed(workspace):
    return PackedCorpus.open(workspace, Tokenizer.load(workspace / "tokenizer"), workspace / "tokenizer")


def write_book(path, paragraphs=300):
    text = "".join(f"On day {n} the keeper counted {n * n} gulls.\n\n" for n in range(paragraphs))
    path.write_text(text + "The last word is zyzzyva. " * 40 + text[:2000])
    return path


def write_chats(path, replies):
    chats = ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}] for reply in replies)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def sft(workspace, *flags):
    in_process("sft", "--dir", workspace, "--model", workspace / "base/model", "--no-compile", *flags)


def test_importing_has_no_effects_and_help_needs_no_torch(tmp_path):
    code = (
        "import sys; from nanochat.cli import main; main(['--help']); assert 'torch' not in sys.modules\n"
        "import importlib, pkgutil, nanochat\n"
        "for module in pkgutil.walk_packages(nanochat.__path__, 'nanochat.'): importlib.import_module(module.name)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert all(verb in result.stdout for verb in VERBS) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_help(verb, capsys):
    with pytest.raises(SystemExit) as ending:
        in_process(verb, "--help")
    assert ending.value.code == 0 and f"nanochat {verb}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--depth", 0], "--depth must be above zero"),
        (["--matrix-lr", "nan"], "--matrix-lr must be zero or more"),
        (["--head-dim", 15], "--head-dim must be even"),
        (["--depth", 1, "--aspect-ratio", 8], "Raise --aspect-ratio"),
        (["--window-pattern", "SXL"], "--window-pattern"),
        (["--total-batch-size", 100], "Try 128"),
        (["--max-cost", 5], "needs --price"),
        (["--max-seq-len", 32], "--max-seq-len 32 --overwrite"),
        (["--init", "nowhere"], "--init brings its own model"),
        (["--core-metric-every", 5, "--bundle", "nowhere"], "not a whole CORE bundle"),
        (["--dir", "nowhere"], "nanochat data"),
    ],
)
def test_bad_flags_get_one_message_and_leave_nothing(trained_workspace, flags, message):
    with pytest.raises(UserError, match=message):
        in_process(*fresh(trained_workspace, "bad", 2, *flags))
    assert not (trained_workspace / "bad").exists()


def test_bad_input_exits_2_without_a_traceback(trained_workspace):
    result = nanochat("generate", "--model", trained_workspace / "base", code=2)
    assert f"Did you mean {trained_workspace / 'base' / 'model'}?" in result.stderr and not result.stdout
    assert "no verb 'train'" in nanochat("train", code=2).stderr


def test_bits_per_byte_is_the_loss_over_the_bytes(trained_workspace):
    folder, rows = ModelFolder.open(trained_workspace / "base/model"), packed(trained_workspace).val
    batch, tokenizer = rows.read(np.arange(16)), folder.tokenizer  # --eval-tokens 1024
    with torch.no_grad():
        log_probabilities = folder.load(CPU, torch.float32)(torch.from_numpy(batch.inputs)).log_softmax(-1)
    places = [(r, t) for r, t in np.argwhere(batch.mask) if batch.targets[r, t] != tokenizer.bos]
    nats = -sum(float(log_probabilities[r, t, batch.targets[r, t]]) for r, t in places)
    text = b"".join(tokenizer.token_bytes(int(batch.targets[place])) for place in places)
    assert len(places) < batch.mask.sum()
    assert metrics(trained_workspace / "base", "val_bpb") == [(60, pytest.approx(nats / math.log(2) / len(text)))]


def test_core_and_samples_along_the_way(workspace):
    flags = ["--core-metric-every", 2, "--core-metric-max-per-task", 1, "--bundle", shared("data/eval_bundle")]
    in_process(*fresh(workspace, "run", 2, *flags, "--sample-every", 1))
    ((step, tasks),) = metrics(workspace / "run", "core_tasks")
    assert (step, len(tasks)) == (2, 22) and len(metrics(workspace / "run", "samples")) == 2


def test_fp8_changes_the_arithmetic_but_not_the_flops(workspace):
    for name, flags in {"bf16": [], "fp8": ["--fp8"]}.items():
        in_process(
            *fresh(workspace, name, 2, "--aspect-ratio", 64, "--dtype", "bfloat16", "--total-batch-size", 64, *flags)
        )
    plain, fp8 = (
        metrics(workspace / name, "flops_per_second")[0][1] / metrics(workspace / name, "tokens_per_second")[0][1]
        for name in ("bf16", "fp8")
    )
    assert plain == pytest.approx(fp8) and weights_bytes(workspace / "bf16") != weights_bytes(workspace / "fp8")


def test_without_a_compiler_it_says_so_and_trains(workspace, tmp_path):
    flags = [flag for flag in fresh(workspace, "run", 2) if flag != "--no-compile"]
    result = nanochat(*flags, env={"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")})
    assert "Not using torch.compile" in result.stderr and "compiler" in result.stderr
    assert len(metrics(workspace / "run")) == 2 and "step 2/2 loss" in result.stderr and "\x1b" not in result.stderr


@pytest.mark.slow
def test_a_compiled_run_resumes_exactly(workspace):
    def run(name, *more, code=0):
        flags = [flag for flag in fresh(workspace, name, 6, *more) if flag != "--no-compile"]
        return nanochat(*flags, code=code, env={"OMP_NUM_THREADS": "2"})

    assert "SDPA, compiled" in run("whole").stderr
    run("parts", "--max-minutes", 1e-6, code=3)
    result = run("parts")
    assert "Not using" not in result.stderr and "warning" not in result.stderr
    assert weights_bytes(workspace / "parts") == weights_bytes(workspace / "whole")


def test_a_retrained_tokenizer_spoils_the_rows_and_not_the_models(workspace, capsys):
    def continuation():
        capsys.readouterr()
        in_process("generate", "--model", workspace / "base/model", "--prompt", "Return the", "--max-tokens", 8)
        return capsys.readouterr().out

    before, untouched = continuation(), snapshot(workspace)
    in_process("tokenizer", "--dir", workspace, "--vocab-size", 1000)
    in_process("pack", "--dir", workspace, "--max-seq-len", 64)
    assert {
        path: snapshot(workspace)[path] for path in untouched if ".lock" not in path.name
    }.items() <= untouched.items()
    with pytest.raises(UserError, match="--vocab-size was 1000, now 900"):
        in_process("tokenizer", "--dir", workspace, "--vocab-size", 900)
    in_process("tokenizer", "--dir", workspace, "--vocab-size", 900, "--overwrite")
    with pytest.raises(UserError, match=r"stale.*nanochat pack --dir '.*' --max-seq-len 64 --overwrite"):
        in_process(*fresh(workspace, "run", 1))
    assert continuation() == before and before.strip() and not before.startswith("Return the")


def test_scoring_in_another_workspace_points_to_the_models_own(workspace, tmp_path):
    score = "eval", "--model", workspace / "base/model", "--suite", "bpb", "--eval-tokens", 256
    with pytest.raises(UserError, match=r"^To score the model on its own validation text") as refusal:
        in_process(*score, "--dir", tmp_path / "elsewhere")
    in_process(*score, *shlex.split(re.search(r"give (--dir .*?)\. The rows", str(refusal.value))[1]))


def test_rows_that_are_cut_short_or_of_an_older_corpus_are_refused(workspace, tmp_path):
    file = next(workspace.glob("rows/train/*.bin"))
    os.truncate(file, 1000)
    with pytest.raises(UserError, match="cut short"):
        packed(workspace)
    in_process("data", "--dir", workspace, "--source", write_book(tmp_path / "book.txt"), "--overwrite")
    with pytest.raises(UserError, match="the corpus has changed"):
        packed(workspace)


def test_one_book_is_enough_and_none_of_it_is_lost(tmp_path, capsys):
    book, workspace = write_book(tmp_path / "book.txt"), tmp_path / "out"
    in_process("data", "--dir", workspace, "--source", book)
    in_process("tokenizer", "--dir", workspace)
    assert "--vocab-size 32768 is too large for this text" in capsys.readouterr().err
    tokenizer = Tokenizer.load(workspace / "tokenizer")
    assert len(tokenizer.encode(" zyzzyva")) == 1  # from beyond the first 10,000 characters
    in_process("pack", "--dir", workspace, "--max-seq-len", 64)
    for split in ("train", "val"):
        rows = getattr(packed(workspace), split)
        batch = rows.read(np.arange(len(rows)))
        texts = [text for shard in Corpus.open(workspace).shards(split) for text in read_documents(shard)]
        learned = [token for token in batch.targets[batch.mask] if token != tokenizer.bos]
        assert sorted(learned) == sorted(token for text in texts for token in tokenizer.encode(text))
    in_process(*fresh(workspace, "base", 20))
    told = capsys.readouterr().err
    assert "epochs over" in told and "Epoch 2 starts" in told
    with pytest.raises(UserError, match="does not fill one row"):
        in_process("pack", "--dir", workspace, "--max-seq-len", 50_000, "--crop", "--overwrite")


def test_the_quickstart_takes_a_book_and_opens_the_chat_on_a_terminal(tmp_path):
    script = tmp_path / "short.py"
    script.write_text(
        "from nanochat.cli import main\nfrom nanochat.cli import quickstart as q\n"
        "q.PRETRAIN += ' --num-iterations 2'; q.MIXTURE = '--data identity'; q.SFT += ' --num-iterations 2'\n"
        "q.EVAL += ' --max-per-task 1'; q.QUESTIONS = []; main()"
    )
    flags = [script, "quickstart", "--dir", tmp_path / "out", "--source", write_book(tmp_path / "my book.txt")]
    terminal = pexpect.spawn(
        sys.executable, list(map(str, flags)), encoding="utf-8", timeout=300, env=os.environ | TERMINAL
    )
    for verb in ("data", "tokenizer", "pack", "pretrain", "sft", "eval", "report", "chat"):
        terminal.expect_exact(f"$ nanochat {verb} ")
    terminal.expect("you>")
    terminal.send("/exit\r")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0 and len(ModelFolder.open(tmp_path / "out/sft/model").tokenizer.encode(" zyzzyva")) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_quickstart_keeps_the_recipe_that_a_release_began_with(tmp_path, monkeypatch, overwrite):
    shutil.copytree(ROOT / "tests/fixtures/release/out", tmp_path / "out")
    commands = {}
    monkeypatch.setattr(quickstart, "run_verb", commands.__setitem__)
    quickstart.run_quickstart(quickstart.QuickstartSettings(dir=tmp_path / "out", overwrite=overwrite))
    assert ("--tuned" in commands["pretrain"]) == ("failed_sums" in commands["sft"]) == overwrite
    assert ("worded_sums" in commands["sft"]) == overwrite


def test_a_model_continues_on_new_text_with_its_own_tokenizer(trained_workspace, tmp_path):
    start, workspace = trained_workspace / "base/model", tmp_path / "out"
    in_process("data", "--dir", workspace, "--source", write_book(tmp_path / "book.txt"))
    in_process("pretrain", "--dir", workspace, "--init", start, *QUIET)
    assert ModelFolder.open(workspace / "base/model").tokenizer.tokens == ModelFolder.open(start).tokenizer.tokens
    losses = [loss for _, loss in metrics(workspace / "base")]
    assert losses[-1] < losses[0]
    before, after = (
        load_file(folder / "model.safetensors")["embedding"] for folder in (start, workspace / "base/model")
    )
    assert torch.cosine_similarity(before.flatten(), after.flatten(), dim=0) > 0.9


def test_sft_counts_updates_and_not_micro_batches(workspace):
    sft(workspace, "--data", "identity", "--num-iterations", 8, "--device-batch-size", 1)
    assert [rate for _, rate in metrics(workspace / "sft", "rate_scale")] == pytest.approx([0.8] * 5 + [0.6, 0.4, 0.2])
    assert json.loads((workspace / "sft/state/step_000008/state.json").read_text())["updates"] == 8


def test_sft_takes_over_the_moments_and_only_those(workspace):
    still = ["--data", "identity", "--num-iterations", 1, "--matrix-lr", 0]
    sft(workspace, *still, "--state", workspace / "base/state", "--name", "warm")
    sft(workspace, *still, "--name", "cold")
    base, warm, cold = (load_file(max(workspace.glob(f"{name}/state/*/rank*"))) for name in ("base", "warm", "cold"))
    key = next(key for key in base if key.startswith("head.weight/square"))
    torch.testing.assert_close(warm[key] - cold[key], 0.96 * base[key], atol=1e-9, rtol=1e-3)
    key = next(key for key in base if key.startswith("blocks.0.up.weight/weights"))
    assert torch.equal(cold[key], base[key])
    updates = [
        json.loads(max(workspace.glob(f"{name}/state/*/state.json")).read_text())["updates"]
        for name in ("warm", "cold")
    ]
    assert updates == [60 + 1, 1]  # warm moments need no correction for having begun at zero
    in_process(*fresh(workspace, "other", 1))
    with pytest.raises(UserError, match="their weights differ"):
        sft(workspace, *still, "--state", workspace / "other/state", "--name", "warm", "--overwrite")
    in_process(*fresh(workspace, "wider", 1, "--aspect-ratio", 32))
    with pytest.raises(UserError, match="another shape"):
        sft(workspace, *still, "--state", workspace / "wider/state", "--name", "warm", "--overwrite")
    os.truncate(workspace / "base/model/model.safetensors", 100_000)
    with pytest.raises(UserError, match="missing or damaged"):
        sft(workspace, *still, "--name", "warm", "--overwrite")
    assert (workspace / "warm/model/model.safetensors").exists()  # bad input costs nothing, even with --overwrite


def test_conversations_longer_than_the_context(workspace, tmp_path, capsys):
    file = write_chats(tmp_path / "chats.jsonl", ["word " * 100] * 300 + ["short"] * 5)
    with file.open("a") as out:
        out.write(json.dumps({"instruction": "word " * 100, "output": "late"}) + "\n")
    sft(workspace, "--data", file, "--total-batch-size", 64 * 100)
    assert "5 conversations whole, 300 cut to 64 tokens, 1 skipped" in capsys.readouterr().err
    assert len(metrics(workspace / "sft")) == 4  # one epoch
    before = snapshot(workspace / "sft")
    with pytest.raises(UserError, match="Nothing is left to learn"):
        sft(workspace, "--data", file, "--max-seq-len", 4, "--overwrite")
    with file.open("a") as out:
        out.write('{"messages": 7}\n')
    with pytest.raises(UserError, match="line 307"):
        sft(workspace, "--data", file, "--overwrite")
    with pytest.raises(UserError, match="neither a file nor a task"):
        sft(workspace, "--data", "chats.jsonl:2", "--overwrite")
    assert snapshot(workspace / "sft") == before


def test_sft_learns_the_users_reply_and_the_model_folder_stands_alone(workspace, tmp_path):
    sft(workspace, "--data", f"{write_chats(tmp_path / 'c.jsonl', ['Ahoy 🙂'] * 8)}:200")
    model = shutil.move(workspace / "sft/model", tmp_path / "moved")
    shutil.rmtree(workspace)
    assert nanochat("chat", "--model", model, "--prompt", "Hi", "--temperature", 0).stdout == "Ahoy 🙂\n"

    arguments = command("chat", "--model", model, "--temperature", 0)
    chat = pexpect.spawn(arguments[0], arguments[1:], encoding="utf-8", timeout=120, env=os.environ | TERMINAL)
    for keys, answer in [("i\x01H\r", "Ahoy 🙂"), ("/new\r", "A new chat"), ("\x1b[A\x1b[A\r", "Ahoy 🙂")]:
        chat.expect("you>")
        chat.delaybeforesend = 0.5
        chat.send(keys)  # Ctrl-A goes to the start of the line; the up arrow goes back in history
        chat.expect(answer)
    chat.expect("you>")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_on_a_terminal_the_display_is_live(workspace):
    arguments = command(*fresh(workspace, "run", 20))
    screen = pexpect.run(subprocess.list2cmdline(arguments), env=os.environ | TERMINAL, timeout=120).decode()
    assert "\x1b[2K" in screen and all(word in screen for word in ("20/20", "loss", "tok/s", "GFLOP/s", "left"))
