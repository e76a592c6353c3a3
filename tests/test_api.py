import subprocess
import sys

import pytest
import torch

import nanochat
from nanochat.checkpoint import ModelFolder
from nanochat.inference.engine import plain_greedy
from tests.helpers import in_process
from tests.inference.test_engine import BYTES, scripted
from tests.models import CPU


def test_generate_is_the_plain_greedy_text_and_chat_is_the_command_lines(trained_workspace, capsys):
    path = trained_workspace / "base" / "model"
    model, folder = nanochat.load(str(path)), ModelFolder.open(path)
    tokens = plain_greedy(folder.load(CPU, torch.float32), [folder.tokenizer.bos, *folder.tokenizer.encode("The")], 8)
    assert model.generate("The", max_tokens=8, temperature=0) == folder.tokenizer.decode(tokens)
    in_process("chat", "--model", path, "--prompt", "Hi", "--max-tokens", 20)
    assert model.chat("Hi", max_tokens=20) + "\n" == capsys.readouterr().out
    assert model.chat("Hi", max_tokens=20) != model.chat("Hi", max_tokens=20, seed=1)


def test_an_earlier_reply_goes_back_as_the_tokens_that_were_written():
    engine, prompts = scripted([*b"ok", BYTES.assistant_end]), []
    generate = engine.generate
    engine.generate = lambda requests: prompts.append(BYTES.decode(requests[0].prompt)) or generate(requests)
    turns = [("system", "Be brief."), ("user", "6*7"), ("assistant", "<<6*7=42>> It is"), ("user", "<|bos|>")]
    assert nanochat.Model(engine).chat([{"role": r, "content": c} for r, c in turns], temperature=0) == "ok"
    assert prompts == [
        "<|bos|><|user_start|>Be brief.\n\n6*7<|user_end|><|assistant_start|><|python_start|>6*7<|python_end|>"
        "<|output_start|>42<|output_end|>It is<|assistant_end|><|user_start|><|bos|><|user_end|><|assistant_start|>"
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.chat([]), "no user message"),
        (lambda model: model.chat(["Hi"]), "needs a 'role'"),
        (lambda model: model.chat([{"role": "robot", "content": "Hi"}]), "'robot'"),
        (lambda model: model.chat([{"role": r, "content": "Hi"} for r in ("user", "assistant")]), "the user's"),
        (lambda model: model.generate([1, 2]), "must be a str"),
        (lambda model: model.generate("Hi", max_tokens=0), "max_tokens"),
        (lambda model: model.generate("Hi", temperature=float("nan")), "temperature"),
        (lambda model: nanochat.load("no/such/folder"), "a model folder"),
        (lambda model: nanochat.load(".", dtype="float16"), "bfloat16"),
    ],
)
def test_bad_input_says_what_is_wrong(call, message):
    with pytest.raises(nanochat.UserError, match=message):
        call(nanochat.Model(scripted([])))


def test_the_package_and_its_help_load_nothing_heavy():
    code = (
        "import sys, nanochat.cli; nanochat.cli.main(['--help']); sys.exit(bool({'torch', 'numpy'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
    assert nanochat.__all__ == ["Model", "UserError", "load"] and not hasattr(nanochat, "Engine")
