"""`nanochat quickstart`: the whole pipeline at a size that takes a laptop a few minutes.

The model learns the shape of a conversation and the use of its calculator. It is far too small to know things.
With `--init`, a published model takes the place of everything before SFT, and that one does.
"""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanochat.cli.verbs import run_verb
from nanochat.pipeline.stages import Pipeline, words
from nanochat.runtime.console import require, say
from nanochat.runtime.hardware import DeviceSettings
from nanochat.runtime.workspace import OutputDir, StageSettings

# Uncompiled: it needs no C++ compiler, and at this size compiling would take longer than it saves.
PRETRAIN = "--depth 4 --aspect-ratio 32 --head-dim 32 --total-batch-size 2048 --core-metric-every -1 --no-compile"
TUNED, UNTUNED = "--tuned --num-iterations 400", "--num-iterations 500"
MIXTURE, LATER_TASKS = "--data identity:3 arithmetic", ("failed_sums", "worded_sums")
SFT = "--num-iterations 450 --no-compile"
EVAL = "--tasks arithmetic"
QUESTIONS = "Who are you?", "What is 482 times 17?", "What is 100 divided by 8?"
PUBLISHED = "hf:HuggingFaceTB/SmolLM2-135M"
PUBLISHED_SFT = "--data primer --lora-rank 16 --max-seq-len 128 --total-batch-size 256 --no-compile"
PUBLISHED_EVAL = f"{EVAL} --max-per-task 32"  # one batch: this model is 47 times as large
PUBLISHED_QUESTIONS = "What is the capital of France?", "Which is the largest planet?", "What is 482 times 17?"


@dataclass(frozen=True, kw_only=True)
class QuickstartSettings(StageSettings, DeviceSettings):
    source: str = "builtin"
    """The text to learn from: builtin, or a file or folder of your own."""
    text_column: str | None = None
    """Which column holds the text, if that is not plain."""
    init: Path | None = None
    """Teach this pretrained model to chat, such as hf:HuggingFaceTB/SmolLM2-135M, and train none from scratch."""
    num_iterations: int | None = None
    """With --init, how many updates. By default one pass over the conversations."""


def run_quickstart(settings: QuickstartSettings) -> None:
    def nanochat(*command: str) -> None:
        say(f"\n$ nanochat {shlex.join(command)}")
        run_verb(command[0], list(command[1:]))

    remote, device = words(remote=settings.remote), words(device_type=settings.device_type, dtype=settings.dtype)
    stage = [*remote, *words(overwrite=settings.overwrite)]
    if settings.init:
        require(settings.source == "builtin", "--init learns from no text. Leave out --source.")
        require(not settings.text_column, "--init learns from no text. Leave out --text-column.")
        pipeline = Pipeline(settings.dir, chat_name="primer")  # beside the plain quickstart's, not in its place
        start = words(dir=settings.dir, name="primer", model=settings.init, num_iterations=settings.num_iterations)
        nanochat("sft", *start, *stage, *device, *PUBLISHED_SFT.split())
    else:
        require(settings.num_iterations is None, "--num-iterations goes with --init. Leave it out.")
        pipeline = Pipeline(settings.dir)
        base, sft = (begun_with(run, settings) for run in (settings.dir / "base", pipeline.chat))
        length = UNTUNED if base and not base.get("--key-offset") else TUNED
        later = [task for task in LATER_TASKS if not sft or task in str(sft.get("--data"))]
        for name, flags in {
            "data": words(source=settings.source, text_column=settings.text_column),
            "tokenizer": words(vocab_size=2048),
            "pack": words(max_seq_len=128),
            "pretrain": [*device, *length.split(), *PRETRAIN.split()],
            "sft": [*device, *MIXTURE.split(), *later, *SFT.split()],
        }.items():
            nanochat(*pipeline.command(name, *stage, *flags))

    chat_model, score = pipeline.chat / "model", pipeline.chat / "arithmetic.json"  # the report finds it there
    exam = PUBLISHED_EVAL if settings.init else EVAL
    chat = words("chat", *device, model=chat_model)
    if not score.exists():
        nanochat(*pipeline.command("chatcore", *remote, *device, *exam.split(), *words(json=score)))
    for question in PUBLISHED_QUESTIONS if settings.init else QUESTIONS:
        nanochat(*chat, "--temperature", "0", "--prompt", question)
    nanochat(*pipeline.command("report", *remote))
    if sys.stdin.isatty() and sys.stdout.isatty():
        nanochat(*chat)
    for verb, where in (("serve", "in a browser"), ("chat", "here")):
        say(f"To talk to it {where}: {command(verb, '--model', chat_model)}")
    if not settings.init:
        published = command("quickstart", "--dir", settings.dir, "--init", PUBLISHED)
        say(f"For a model that knows things, start from a published one (a 270 MB download): {published}")


def begun_with(folder: Path, settings: QuickstartSettings) -> dict[str, Any]:
    """A run that an earlier release began goes on with the recipe that it had."""
    run = OutputDir(folder, "run")
    return run.settings("Add --overwrite.") if run.holds_work and not settings.overwrite else {}


def command(*arguments: object) -> str:
    return shlex.join([sys.executable, "-m", "nanochat", *map(str, arguments)])
