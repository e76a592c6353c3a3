"""`sft` and `dpo` on a small file: the sizes that they choose, the replay, and the table at the end."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from nanochat.checkpoint import ModelFolder
from nanochat.data.rows import Rows
from nanochat.evals.chatcore import can_chat, evaluate_chat
from nanochat.inference.engine import Token, plain_greedy
from nanochat.run import sizes
from nanochat.run.finetune_settings import DPOSettings, SFTSettings, SourceSettings
from nanochat.run.forgetting import GENERAL, REPLY_TOKENS, general_problems, with_replay
from nanochat.runtime.console import Stopped, UserError
from nanochat.tasks.catalog import open_task
from nanochat.tasks.task import exact_problem
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.chat import render_prompt, text_of
from nanochat.train import sft_data
from nanochat.train.sft_data import open_sources
from tests.helpers import ROOT, command, in_process, metrics, missing, nanochat
from tests.models import CPU, alone
from tests.published_models import CHATML, INSTRUCT, real, tiny_model, tiny_tokenizer
from tests.test_docs import blocks
from tests.toy import weights_bytes


def write_sums(file, count, *more):
    rows = [{"question": f"What is {n} plus 1?", "answer": "yes"} for n in range(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in [*rows, *more]))
    return file


@pytest.mark.parametrize(("room", "readings"), [(10**6, 3), (500, 5)])
def test_a_small_file_is_parsed_again_only_for_a_report(tmp_path, monkeypatch, room, readings):
    file, read, calls = write_sums(tmp_path / "sums.jsonl", 20), sft_data.read_conversations, []
    monkeypatch.setattr(sft_data, "MOST_REMEMBERED", room)
    monkeypatch.setattr(sft_data, "read_conversations", lambda *given, report: calls.append(report) or read(*given))
    source = sft_data.open_source(str(file), None)
    next(source.conversations())  # a part must not pass for the whole
    for report in (False, False, True, False):
        conversations = list(source.conversations(report=report))
        assert conversations == list(read(file))
        conversations[0].clear()  # nor may one reader's changes reach the next
    assert len(calls) == readings and calls.count(True) == 1


def test_many_files_share_the_room_for_parsed_conversations(tmp_path, monkeypatch):
    files = [write_sums(tmp_path / f"{number}.jsonl", 20) for number in range(9)]
    monkeypatch.setattr(sft_data, "MOST_REMEMBERED", 10_000)  # enough for any one of them
    one, all_nine = (open_sources(SourceSettings(data=tuple(map(str, some)))) for some in (files[:1], files))
    assert len(list(sft_data.conversations_of(one + all_nine))) == 200
    write_sums(files[0], 3)
    assert [len(list(sources[0].conversations())) for sources in (one, all_nine)] == [20, 3]


def write_for(verb, file, count):
    rows = [{"prompt": f"What is {n} plus 1?", "chosen": "yes", "rejected": "no"} for n in range(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file if verb == "dpo" else write_sums(file, count)


def stored(run):
    return json.loads((run / "config.json").read_text())["settings"]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny_model(folder, tokenizer=tiny_tokenizer(CHATML), max_position_embeddings=4096)
    return Path(f"hf:{folder}")


def test_a_small_file_gets_many_steps_and_a_table_of_before_and_after(workspace, capsys):
    flags = "sft", "--dir", workspace, "--model", workspace / "base/model", "--no-compile"
    in_process(*flags, "--data", write_sums(workspace / "sums.jsonl", 40))
    out, err = capsys.readouterr()
    assert len(metrics(workspace / "sft")) >= 30 and "Chosen for 40 examples: rows of 64 tokens" in err
    assert "36 conversations whole, 0 cut" in err and "general replies" not in err  # a base model has none
    assert "before (few-shot)" in out and re.search(r"held-out answers right, of 4 +0% +100%", out)
    before, after = map(float, re.search(r"general text, bits per byte +(\S+) +(\S+)", out).groups())
    assert before < after
    in_process(*flags, "--data", workspace / "sums.jsonl")  # finished already
    assert capsys.readouterr().out == out
    assert ModelFolder.open(workspace / "sft/model").batch == ModelFolder.open(workspace / "base/model").batch

    for name, chats in ("base", False), ("sft", True):
        folder = ModelFolder.open(workspace / name / "model")
        folder.training.clear()  # as an earlier release stored it
        assert can_chat(folder, folder.load(CPU, torch.float32)) == chats
        tasks = "--suite", "chat", "--tasks", workspace / "sums.jsonl", "--max-per-task", 1
        in_process("eval", "--dir", workspace, "--model", folder.path, *tasks)
        assert ("This is a base model" in capsys.readouterr().err) != chats


def test_the_batch_follows_the_part_that_is_learned_and_a_wider_model_gets_lower_rates(chat_model, tmp_path):
    file, start = write_sums(tmp_path / "sums.jsonl", 900), ModelFolder.open(chat_model)

    def chosen(entry, **flags):
        settings = SFTSettings(model=chat_model, data=(f"{file}{entry}",), **flags)
        return sizes.sft_sizes(settings, start, open_sources(settings), [], {})

    whole, part = chosen(""), chosen(":0.1", lora_rank=16)
    assert whole.batch / part.batch == pytest.approx(2 * 10 / 4, abs=0.5)  # twice as large without LoRA
    assert (whole.passes, part.passes) == (2, 1)
    many, short = chosen("", lora_rank=16), chosen("", lora_rank=16, num_iterations=20)
    assert many.batch == 2 * short.batch and many.rate < short.rate == part.rate
    wide = replace(start.config, width=2304)
    assert part.rate > whole.rate == 4 * sizes.rate_for(SFTSettings(model=chat_model), wide, sizes.PUBLISHED)


def test_no_example_is_cut_by_the_chosen_rows_even_one_that_is_only_validated_on(chat_model, tmp_path, capsys):
    long = {"question": "7 " * 2200, "answer": "no"}  # past a published model's usual rows
    data, val = write_sums(tmp_path / "sums.jsonl", 3), write_sums(tmp_path / "val.jsonl", 0, long)
    flags = "--data", data, "--val", val, "--num-iterations", 1, "--task-only", "--no-compile"
    in_process("sft", "--dir", tmp_path, "--model", chat_model, *flags)
    said = capsys.readouterr().err
    assert said.count(" 0 cut") == said.count(" 0 skipped") == 2 and "general replies" not in said
    assert 2048 < stored(tmp_path / "sft")["--max-seq-len"] < 2400


def test_built_in_tasks_and_large_data_keep_the_models_own_sizes(workspace, monkeypatch):
    flags = "sft", "--dir", workspace, "--model", workspace / "base/model", "--num-iterations", 1, "--no-compile"
    for name, data, most in ("task", "primer", 100_000), ("large", write_sums(workspace / "sums.jsonl", 40), 39):
        monkeypatch.setattr(sizes, "MOST_EXAMPLES", most)
        in_process(*flags, "--name", name, "--data", data)
        wanted = {"--total-batch-size": 512, "--max-seq-len": 64, "--matrix-lr": 0.02, "--val": None}
        assert wanted.items() <= stored(workspace / name).items()


@pytest.mark.parametrize("verb", [pytest.param("sft", marks=pytest.mark.slow), "dpo"])
def test_a_stopped_run_keeps_its_sizes_and_its_replay_though_the_rule_changes(verb, chat_model, tmp_path, monkeypatch):
    data = write_for(verb, tmp_path / "data.jsonl", 9)
    flags = verb, "--dir", tmp_path, "--model", chat_model, "--data", data, "--no-compile"
    in_process(*flags, "--name", "whole")
    assert len(metrics(tmp_path / "whole")) >= 7
    with pytest.raises(Stopped):
        in_process(*flags, "--max-minutes", 1e-9)
    shutil.rmtree(tmp_path / verb / ".rows", ignore_errors=True)  # as on another machine
    monkeypatch.setattr(sizes, "rate_for", lambda *_: 0.123)
    monkeypatch.setattr(sizes, "MOST_PASSES", 1)
    with pytest.raises(UserError, match="--max-seq-len was"):
        in_process(*flags, "--max-seq-len", 333)
    in_process(*flags)
    assert weights_bytes(tmp_path / verb) == weights_bytes(tmp_path / "whole")


@pytest.mark.parametrize("verb", [pytest.param("sft", marks=pytest.mark.slow), "dpo"])
def test_a_run_that_began_before_sizes_were_chosen_keeps_the_old_ones(verb, chat_model, tmp_path, capsys):
    data = write_for(verb, tmp_path / "data.jsonl", 12)
    given = ("--pairs-per-step", 32) if verb == "dpo" else ("--total-batch-size", 2**15, "--task-only")
    flags = verb, "--dir", tmp_path, "--model", chat_model, "--data", data, "--num-iterations", 2, "--no-compile"
    with pytest.raises(Stopped):
        in_process(*flags, *given, "--max-minutes", 1e-9)
    record = json.loads((file := tmp_path / verb / "config.json").read_text())
    record["settings"] = {
        key: value for key, value in record["settings"].items() if key not in ("sizes", "--task-only")
    }
    file.write_text(json.dumps(record))
    in_process(*flags)
    said = capsys.readouterr().err
    assert "Resuming from step 1" in said and "Chosen" not in said and "general replies" not in said


def test_dpo_takes_smaller_steps_for_more_pairs_a_wider_model_and_lora(chat_model):
    config = replace(ModelFolder.open(chat_model).config, width=576)

    def rate(pairs=50, config=config, begun=None, **flags):
        return sizes.dpo_sizes(DPOSettings(model=chat_model, data=Path(), **flags), config, pairs, begun or {}).rate

    assert rate(50_000) < rate(num_iterations=200) == rate() / 2 == rate(config=replace(config, width=1152))
    assert rate(20, lora_rank=16) < rate(20) == rate() > 1
    assert rate(pairs_per_step=8) == rate(begun={"sizes": {"context": 64, "batch": 4, "is_small": True}}) == 1


def test_the_replay_is_what_the_model_itself_replies_and_no_question_of_the_table(chat_model, tmp_path):
    start = ModelFolder.open(chat_model)
    model, tokenizer = start.load(CPU, torch.float32), start.tokenizer
    (tmp_path / "rows.bin").write_bytes(bytes(5 * (2 * 129 + 17)))
    rows = with_replay(Rows([tmp_path / "rows.bin"], 128, tokenizer.vocab_size), start, model, tmp_path, alone())
    assert len(rows) == 6
    prompt = render_prompt(tokenizer, [{"role": "user", "content": GENERAL.split("|")[0]}])
    row = rows.read(torch.tensor([5]).numpy())
    learned = row.targets[row.mask].tolist()
    assert learned and learned == plain_greedy(model, prompt, REPLY_TOKENS)[: len(learned)]
    assert not any(problem.question in GENERAL for problem in general_problems())


def test_a_base_model_is_shown_other_problems_and_is_cut_off_at_its_next_question():
    class Continuer:
        tokenizer, prompts = Tokenizer([bytes([byte]) for byte in range(256)]), []

        def stream(self, requests):
            for number, request in enumerate(requests):
                self.prompts.append(text := self.tokenizer.decode(request.prompt[1:]))
                for token in self.tokenizer.encode(f"a{text[-10]}\n\nQuestion:\nq9")[: request.max_tokens]:
                    yield Token(number, token, False, False, None)

    problems = [exact_problem(f"q{n}", f"a{n}") for n in (0, 0, 1, 2, 3, 4)]
    results, _ = evaluate_chat(Continuer(), {"mine": problems}, alone(), few_shot=True)
    assert results["mine"].accuracy == 1
    for prompt in Continuer.prompts:
        assert re.fullmatch(r"(Question:\nq(\d)\nAnswer:\na\2\n\n){3}Question:\nq\d\nAnswer:\n", prompt)
        assert f"a{prompt[-10]}" not in prompt


@pytest.mark.slow
def test_the_pages_journey_from_a_spreadsheet_to_json_and_gguf(tmp_path, monkeypatch):
    from gguf import GGUFReader

    real(INSTRUCT)
    if not shutil.which("curl"):
        missing("needs the program curl")
    make, train, export, serve, ask = re.split(r"\n(?=\w)", blocks(ROOT / "docs/finetuning.md", "bash")[0])
    monkeypatch.chdir(tmp_path)
    subprocess.run([command()[0], ROOT / make.split()[1]], check=True)
    print(table := nanochat(*shlex.split(train)[1:], "--num-iterations", 50).stdout)  # of 122, to save time
    before, after = map(int, re.search(r"held-out answers right, of 15 +(\d+)% +(\d+)%", table).groups())
    assert after >= 50 and before < 20, table
    before, after = map(int, re.search(r"general questions right, of 32 +(\d+)% +(\d+)%", table).groups())
    assert after >= before - 15 >= 25, table
    nanochat(*shlex.split(export)[1:])
    assert len(GGUFReader("out/notes.gguf").tensors) == 272
    with subprocess.Popen(
        command(*serve.split()[1:], "--port", 0, "--rows", 1), stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
            answer = subprocess.check_output(
                [*shlex.split(ask.replace("http://127.0.0.1:8000", url)), "--noproxy", "*"]
            )
        finally:
            server.terminate()
    reply = json.loads(json.loads(answer)["choices"][0]["message"]["content"])
    assert reply.pop("hour") in range(24)  # which is learned last
    assert reply == {"who": "Greta", "day": "Friday", "place": "museum"}


def test_the_general_questions_are_never_those_that_the_run_learns():
    learned = {
        text_of(turn).lower().rstrip("?.")
        for conversation in open_task("primer", None).conversations()
        for turn in conversation
    }

    def known(*data):
        return [each for each in general_problems(data) if each.question.lower().rstrip("?.") in learned]

    assert known("identity") and not known("identity", "primer:2") and general_problems(["primer"])
