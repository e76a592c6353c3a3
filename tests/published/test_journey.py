"""The README's journey: a published model, our SFT, and a reply from our server."""

import re
import shlex
import subprocess
from pathlib import Path

import httpx
import pytest
import torch

from nanochat.checkpoint import ModelFolder
from nanochat.inference.dialogue import Dialogue
from nanochat.inference.engine import Scheduler
from nanochat.inference.load import fast_engine
from tests.helpers import ROOT, command, in_process, metrics, nanochat
from tests.models import CPU, FAST
from tests.published_models import BASE, CHATML, TEXT, real, tiny_model, tiny_tokenizer
from tests.serve.servers import serving


@pytest.mark.slow
def test_a_published_model_learns_to_chat_and_answers_through_the_server(tmp_path, monkeypatch):
    real(BASE)
    lines = re.search(r"^nanochat (quickstart --init .*)\nnanochat (serve .*)$", (ROOT / "README.md").read_text(), re.M)
    train, serve = map(shlex.split, lines.groups())
    monkeypatch.chdir(tmp_path)
    nanochat(*train, "--num-iterations", 4)
    assert len(metrics(tmp_path / "out/primer")) == 4
    with subprocess.Popen(command(*serve, "--port", 0, "--rows", 1), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
            ask = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
            answer = httpx.post(
                f"{url}/v1/chat/completions", json=ask | {"max_tokens": 16}, timeout=300, trust_env=False
            )
        finally:
            server.terminate()
    assert "Paris" in answer.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("template", [None, CHATML])
def test_the_server_and_the_terminal_use_the_models_template(tmp_path, template, monkeypatch):
    theirs = tiny_tokenizer(template)
    tiny_model(tmp_path, tokenizer=theirs)
    folder = ModelFolder.open(Path(f"hf:{tmp_path}"))
    engine = fast_engine(folder.load(CPU, torch.float32), folder.tokenizer, FAST)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with serving(engine) as served:
        text = served.http.post("/v1/completions", json={"prompt": "It is", "max_tokens": 3})
        assert text.json()["usage"]["completion_tokens"] == 3
        answer = served.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 3})
    if template is None:
        assert answer.status_code == 400 and "base model" in answer.text
        return
    prompt = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert answer.json()["usage"]["prompt_tokens"] == len(prompt)

    asked = []
    monkeypatch.setattr(Scheduler, "stream", lambda self, requests: asked.extend(requests) or ())
    dialogue = Dialogue(engine, 8, 0, None, 0, turns=[("Hi", folder.tokenizer.encode("It is"))])
    assert not list(dialogue.ask("Hi"))
    chat = [messages[1], {"role": "assistant", "content": "It is"}, messages[1]]
    assert asked[0].prompt == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_the_other_verbs_take_a_published_model(workspace, capsys):
    tiny_model(workspace / "theirs", "qwen3", tiny_tokenizer(CHATML), head_dim=8, tie_word_embeddings=True)
    model, place = f"hf:{workspace}/theirs", ("--dir", workspace)
    (workspace / "text.txt").write_text("".join(f"Line {number}: {TEXT}\n\n" for number in range(200)))
    in_process("data", *place, "--source", workspace / "text.txt", "--overwrite")
    sizes = "--num-iterations", 2, "--no-compile", "--dtype", "bfloat16"
    in_process(
        "pretrain",
        *place,
        "--name",
        "more",
        "--init",
        model,
        *sizes,
        "--total-batch-size",
        256,
        "--core-metric-every",
        -1,
    )
    assert ModelFolder.open(workspace / "more/model").config.origin == "theirs"
    (workspace / "pairs.jsonl").write_text('{"prompt": "Hi", "chosen": "It is 42.", "rejected": "No"}\n')
    in_process("dpo", *place, "--model", model, "--data", workspace / "pairs.jsonl", "--val", 0, *sizes)
    assert metrics(workspace / "dpo")[1][1] < metrics(workspace / "dpo")[0][1]
    in_process("inspect", *place, "--model", model)
    in_process("inspect", *place, "--model", model, "--data", "primer")
    assert "<|im_end|>⟧" in capsys.readouterr().out
