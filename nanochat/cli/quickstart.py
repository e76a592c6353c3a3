"""`nanochat quickstart`: the whole pipeline at a size that takes a laptop a few minutes.

The model learns the shape of a conversation and the use of its calculator. It is far too small to know things.
"""

import shlex
import sys
from dataclasses import dataclass

from nanochat.cli.verbs import run_verb
from nanochat.runtime.console import say
from nanochat.runtime.settings import DeviceSettings, StageSettings, flag

# Uncompiled: it needs no C++ compiler, and at this size compiling would take longer than it saves.
PRETRAIN = """--depth 4 --aspect-ratio 32 --head-dim 32 --total-batch-size 2048 --num-iterations 500
    --core-metric-every -1 --no-compile"""
SFT = "--data identity:3 arithmetic --num-iterations 450 --no-compile"
QUESTIONS = "Who are you?", "What is 482 times 17?", "What is 100 divided by 8?"


@dataclass(frozen=True, kw_only=True)
class QuickstartSettings(StageSettings, DeviceSettings):
    source: str = "builtin"
    """The text to learn from: builtin, or a file or folder of your own."""
    text_column: str | None = None
    """Which column holds the text, if that is not plain."""


def main(settings: QuickstartSettings) -> None:
    def nanochat(verb: str, *flags: object) -> None:
        words = [verb, *map(str, flags)]
        say(f"\n$ nanochat {shlex.join(words)}")
        run_verb(verb, words[1:])

    workspace = ["--dir", settings.dir, *["--remote", settings.remote] * bool(settings.remote)]
    stage = [*workspace, *["--overwrite"] * settings.overwrite]
    device = [f"{flag(name)}={getattr(settings, name)}" for name in ("device_type", "dtype") if getattr(settings, name)]
    column = [f"--text-column={settings.text_column}"] if settings.text_column else []
    base, chat_model = settings.dir / "base", settings.dir / "sft" / "model"

    nanochat("data", *stage, "--source", settings.source, *column)
    nanochat("tokenizer", *stage, "--vocab-size", 2048)
    nanochat("pack", *stage, "--max-seq-len", 128)
    nanochat("pretrain", *stage, *device, *PRETRAIN.split())
    nanochat("sft", *stage, *device, "--model", base / "model", "--state", base / "state", *SFT.split())
    for question in QUESTIONS:
        nanochat("chat", *device, "--model", chat_model, "--temperature", 0, "--prompt", question)
    nanochat("report", *workspace)
    if sys.stdin.isatty() and sys.stdout.isatty():
        nanochat("chat", *device, "--model", chat_model)
    for verb, where in (("serve", "in a browser"), ("chat", "here")):
        say(
            f"To talk to it {where}: {shlex.join([sys.executable, '-m', 'nanochat', verb, '--model', str(chat_model)])}"
        )
