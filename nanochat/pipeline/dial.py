"""From the settings of `runs/speedrun.sh`, which come in the environment, to each stage's flags and its process."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nanochat.cli.verbs import parse_flags
from nanochat.costs.job import DEFAULT_VOCABULARY, SPEEDRUN_EVAL_EVERY, Job, make_job
from nanochat.pipeline.stages import Pipeline, last_of_each, words
from nanochat.runtime.console import UserError, require, say
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPE_SPLIT, RECIPES


@dataclass(frozen=True)
class Dial:
    environment: Mapping[str, str]

    def text(self, name: str) -> str | None:
        return self.environment.get(name) or None

    def count(self, name: str) -> int | None:
        text = self.text(name)
        require(not text or re.fullmatch("[1-9][0-9]*", text), f"{name} must be a whole number above 0, not {text}.")
        return int(text) if text else None

    def words(self, name: str) -> list[str]:
        """Several, as a shell would split them. But one path may have spaces in it."""
        text = self.text(name) or ""
        if text and os.path.exists(os.path.expanduser(text)):
            return [text]
        try:
            return shlex.split(text)
        except ValueError as error:
            raise UserError(f"{name} cannot be split into words: {error}. Quote as you would in a shell.") from None

    @property
    def workspace(self) -> Path:
        return Path(self.text("NANOCHAT_DIR") or "out")

    @property
    def recipe(self) -> str | None:
        """DEPTH alone takes `pretrain`'s own defaults for that depth, as `plan --depth` does."""
        name = self.text("RECIPE") or (None if self.text("DEPTH") else "d22")
        require(name in (None, *RECIPES), f"RECIPE must be one of {', '.join(RECIPES)}, not {name}.")
        return name

    @property
    def device_type(self) -> str:
        return self.text("DEVICE_TYPE") or "cuda"

    @property
    def vocab_size(self) -> int:
        return self.count("VOCAB_SIZE") or (RECIPES[self.recipe].vocab_size if self.recipe else DEFAULT_VOCABULARY)

    @property
    def context(self) -> int:
        return self.count("SEQ_LEN") or RECIPE_CONTEXT

    @property
    def ranks_a_node(self) -> str:
        """As torchrun takes it."""
        if self.text("RANKS") in (None, "gpu"):
            return "gpu" if self.device_type == "cuda" else "1"
        return str(self.count("RANKS"))

    @cached_property
    def ranks(self) -> int:
        given = re.search(r"--nnodes[ =](?:\d+:)?(\d+)", self.text("RENDEZVOUS") or "")
        nodes = int(given[1]) if given else 1
        if self.ranks_a_node == "gpu":
            import torch

            return max(1, torch.cuda.device_count()) * nodes
        return int(self.ranks_a_node) * nodes

    @property
    def size_flags(self) -> list[str]:
        return words(recipe=self.recipe, depth=self.count("DEPTH"), architecture=self.text("ARCHITECTURE"))

    @cached_property
    def pretraining(self) -> Any:
        """Its settings, as far as they decide the size."""
        return parse_flags("pretrain", last_of_each([*self.size_flags, *self.words("PRETRAIN_FLAGS")]))

    @cached_property
    def job(self) -> Job:
        """What `plan` prices."""
        return make_job(self.pretraining, self.vocab_size, self.context)

    @property
    def pipeline(self) -> Pipeline:
        suffix = f"-{longer}" if (longer := self.count("LONGER")) else ""
        return Pipeline(self.workspace, f"base{suffix}", f"sft{suffix}")

    def corpus(self) -> dict[str, Any]:
        recipe, source = RECIPES[self.recipe or "d22"], self.words("SOURCE")
        mix, shards = self.words("MIX"), self.count("SHARDS")
        if not shards and self.text("DEPTH") and source in ([], ["climbmix"]):
            shards = self.job.shards
        if source:
            return {"source": source, "shards": shards, "mix": mix}
        return {"source": recipe.sources, "shards": shards or recipe.shards, "mix": mix or recipe.mix}

    @property
    def may_repeat(self) -> bool:
        """Whether the text may be too little for one epoch. Validation then also chooses the best model."""
        shards = self.count("SHARDS")
        return bool(self.text("SOURCE") or (shards and shards < RECIPES[self.recipe or "d22"].shards))

    def flags(self, stage: str) -> list[str]:
        device, price = words(device_type=self.device_type), words(price=self.text("PRICE"))
        bundle, tasks = words(bundle=self.text("BUNDLE")), words(task_data=self.text("TASK_DATA"))
        conversations, wandb = words(data=self.words("SFT_DATA")), self.text("WANDB_RUN")
        match stage:
            case "doctor":
                run, text = self.pretraining, self.corpus()
                size = words(depth=run.depth, vocab_size=self.vocab_size, max_seq_len=self.context)
                needs = words(source=text["source"], shards=text["shards"], no_compile=run.no_compile)
                return [*self.size_flags, *size, *needs, *price, *device]
            case "data":
                return words(**self.corpus())
            case "fetch":
                return [*bundle, *conversations, *tasks, *device]
            case "tokenizer":
                is_standard = self.text("ARCHITECTURE") in ("qwen3", "llama")  # llama.cpp needs the default split
                split = self.text("SPLIT") or (RECIPE_SPLIT if self.recipe and not is_standard else None)
                return words(vocab_size=self.vocab_size, split=split)
            case "pack":
                return words(max_seq_len=self.context)
            case "pretrain":
                name = wandb and wandb + self.pipeline.base_name.removeprefix("base")
                every = SPEEDRUN_EVAL_EVERY // 2 if self.may_repeat else SPEEDRUN_EVAL_EVERY
                usual = [*self.size_flags, *words(eval_every=every, wandb=name), *bundle, *device]
                longer = words(branch="base", num_iterations=self.count("LONGER")) if self.text("LONGER") else []
                return [*usual, *self.words("PRETRAIN_FLAGS"), *longer]
            case "core":
                return [*bundle, *device, *self.words("EVAL_FLAGS")]
            case "sft":
                name = wandb and f"{wandb}-{self.pipeline.chat_name}"
                usual = words(wandb=name, no_triton=self.pretraining.no_triton)  # it takes over pretraining's fp8
                return [*conversations, *tasks, *device, *usual, *self.words("SFT_FLAGS")]
            case "chatcore":
                return [*tasks, *device, *self.words("EVAL_FLAGS")]
        return price  # for the report


# Running one stage as a process: under torchrun where it uses every GPU, with signals passed on so that it saves.

ON_ALL_RANKS = "plan", "pretrain", "eval", "sft", "compare", "sweep"
ATTEMPTS = 3
STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1


def torchrun(dial: Dial, command: list[str]) -> list[str]:
    return [
        *dial.words("LAUNCHER"),
        "torchrun",
        *(dial.words("RENDEZVOUS") or ["--standalone"]),
        *("--signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"),
        *("--nproc-per-node", dial.ranks_a_node, "-m", "nanochat", "--", *command),
    ]


def launch(dial: Dial, command: list[str], variables: Mapping[str, str] = {}, log: Path | None = None) -> int:
    """Returns the exit code. `log` gets a copy of the stage's progress.

    A kernel that crashed is left out only on this machine. So we try again here, before ON_EXIT gives that up."""
    for attempts_left in reversed(range(ATTEMPTS)):
        start, code = time.time(), attempt(dial, command, variables, log)
        if code in (0, 2, 3) or not attempts_left or not a_kernel_crashed_since(start):
            break
        say("A kernel crashed or hung in its trial. Starting the stage again, without it.")
    return code


def a_kernel_crashed_since(start: float) -> bool:
    from nanochat.kernels.crashes import notes_folder  # here, since it loads torch

    return any(note.stat().st_mtime >= start for note in notes_folder().glob("*"))


def attempt(dial: Dial, command: list[str], variables: Mapping[str, str], log: Path | None) -> int:
    is_alone = dial.ranks_a_node == "1" and not (dial.text("LAUNCHER") or dial.text("RENDEZVOUS"))
    if is_alone or command[0] not in ON_ALL_RANKS:
        return run(["nanochat", *command], variables, log)
    # torchrun gives a stop 30 seconds, too few to save and send 10 GB, and exits with 1 whatever the cause.
    exit_file, seconds = dial.workspace.absolute() / ".exit_code", dial.text("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or "600"
    exit_file.unlink(missing_ok=True)
    variables = {**variables, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": seconds, "NANOCHAT_EXIT_FILE": str(exit_file)}
    code = run(torchrun(dial, command), variables, log)
    return int(exit_file.read_text() or 1) if exit_file.exists() else code


def run(line: list[str], variables: Mapping[str, str], log: Path | None) -> int:
    """After a signal this process exits, once the stage has."""
    say(f"\n$ {shlex.join(line)}")
    # In a session of its own, or torchrun would stop at a dropped SSH connection even under nohup.
    errors, signals = subprocess.PIPE if log else None, []
    stage = subprocess.Popen(line, env={**os.environ, **variables}, start_new_session=True, stderr=errors)

    def pass_on(number: int, frame: object) -> None:
        signals.append(number)
        stage.send_signal(number)

    with ExitStack() as restore, stage:
        for number in STOP_SIGNALS:
            restore.callback(signal.signal, number, signal.signal(number, pass_on))
        if log and stage.stderr:
            with log.open("ab", buffering=0) as file:
                for text in stage.stderr:
                    file.write(text)
                    with suppress(OSError):  # a dead terminal
                        os.write(sys.stderr.fileno(), text)
    if signals:
        sys.exit(3)
    return stage.returncode if stage.returncode >= 0 else 1
