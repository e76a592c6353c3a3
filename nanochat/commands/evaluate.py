"""`nanochat eval`: score a model. Whatever could spoil the result is checked before the work starts."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.commands.flags import DeviceFlags, WorkspaceFlags
from nanochat.commands.machine import load_for_inference, open_machine
from nanochat.data.rows import PackedCorpus
from nanochat.evals.bpb import EVAL_TOKENS, bits_per_byte
from nanochat.evals.bundle import open_bundle
from nanochat.evals.core import evaluate_core
from nanochat.evals.fast_scoring import batch_tokens, choose_scorer
from nanochat.evals.hf_scoring import HfScorer
from nanochat.evals.scoring import Scorer
from nanochat.runtime.console import print_table, say
from nanochat.runtime.errors import RunError, UserError, require
from nanochat.runtime.files import partial_path, write_text
from nanochat.runtime.world import World

HF = "hf:"
Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config(WorkspaceFlags, DeviceFlags):
    model: str
    """A model folder, or hf:NAME for a model of the transformers library (CORE only)."""
    suite: Literal["core", "bpb"] = "core"
    """CORE, or bits per byte on the validation rows of the workspace."""
    tasks: tuple[str, ...] = ()
    """Only these tasks of CORE, with spaces or commas between them."""
    max_per_task: int | None = None
    """Only the first examples of each task. Their prompts are those of the full run."""
    bundle: Path | None = None
    """A folder with CORE's data. By default DIR/eval_bundle, which is downloaded the first time."""
    eval_tokens: int = EVAL_TOKENS
    """The most tokens to measure bits per byte on."""
    json: Path | None = None
    """Write the result to this file as well."""
    samples: Path | None = None
    """Write a JSON line for each example of CORE to this file."""


def main(config: Config) -> None:
    with open_machine(config) as (world, dtype):
        world.on_main(lambda: check(config))
        report, samples = SUITES[config.suite](config, world, dtype)
        about = {"model": config.model, "suite": config.suite, "dtype": str(dtype).removeprefix("torch.")}
        world.on_main(lambda: save(config, about | report, samples))


def check(config: Config) -> None:
    require(config.max_per_task is None or config.max_per_task > 0, "--max-per-task must be at least 1.")
    require(config.eval_tokens > 0, "--eval-tokens must be at least 1.")
    if config.suite == "bpb":
        require(not config.model.startswith(HF), "An hf: model cannot read our rows. Use --suite core.")
        for flag in ("tasks", "max_per_task", "bundle", "samples"):
            require(not getattr(config, flag), f"--{flag.replace('_', '-')} is for --suite core. Drop it.")
    outputs = {flag: getattr(config, flag).resolve() for flag in ("json", "samples") if getattr(config, flag)}
    require(len(set(outputs.values())) == len(outputs), "--json and --samples must be different files.")
    for flag, path in outputs.items():
        try:
            require(path.is_file() or not path.exists(), f"--{flag} takes a file's name, and {path} is none.")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_path(path).touch()
            partial_path(path).unlink()
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --{flag}.") from None


def run_core(config: Config, world: World, dtype: torch.dtype) -> tuple[Report, list[Report]]:
    labels = [label for given in config.tasks for label in given.split(",")]
    folder = None if config.model.startswith(HF) else world.on_each(lambda: ModelFolder.open(Path(config.model)))
    bundle = world.on_each(lambda: open_bundle(config.dir, config.bundle))
    world.on_each(lambda: bundle.select(labels))
    scorer: Scorer
    if folder is None:
        scorer = world.on_each(lambda: HfScorer(config.model.removeprefix(HF), world, dtype))
    else:
        scorer = choose_scorer(*load_for_inference(folder, world, dtype), folder.tokenizer, world)
    result = evaluate_core(scorer, bundle, world, config.max_per_task, labels)

    limits = [f"capped at {config.max_per_task:,} a task"] if result.capped else []
    if len(result.tasks) < len(bundle.tasks):
        limits.append(f"{len(result.tasks)} of {len(bundle.tasks)} tasks")
    rows = [
        (label, f"{task.examples:,}", f"{task.accuracy:.4f}", f"{task.centered:.4f}")
        for label, task in result.tasks.items()
    ]
    title = f"CORE ({', '.join(limits)})" if limits else "CORE"
    total = title, f"{len(result.samples):,}", "", f"{result.core:.4f}"
    print_table(("task", "examples", "accuracy", "centered"), [*rows, total])
    if limits:
        say("This was part of CORE: do not compare it with published scores.")
    report = {
        "core": result.core,
        "complete": not limits,
        "capped": result.capped,
        "max_per_task": config.max_per_task,
        "tasks": {label: asdict(task) for label, task in result.tasks.items()},
    }
    return report, [vars(sample) for sample in result.samples]


def run_bpb(config: Config, world: World, dtype: torch.dtype) -> tuple[Report, list[Report]]:
    folder = world.on_each(lambda: ModelFolder.open(Path(config.model)))
    rows = world.on_each(lambda: PackedCorpus.open(config.dir, folder.tokenizer, folder.path)).val
    model, kernels = load_for_inference(folder, world, dtype)
    batch_size = max(1, min(len(rows), batch_tokens(model) // rows.context))
    say(f"Measuring on the validation rows of {config.dir}.")
    val_bpb = bits_per_byte(model, kernels, folder.tokenizer, rows, world, batch_size, config.eval_tokens)
    if not math.isfinite(val_bpb):
        raise RunError(f"{config.model} gives a loss of {val_bpb}: its training diverged. Use another --model.")
    capped = max(1, config.eval_tokens // rows.context) < len(rows)
    title = f"validation (capped at {config.eval_tokens:,} tokens)" if capped else "validation"
    print_table(("text", "bits per byte"), [(title, f"{val_bpb:.4f}")])
    return {"val_bpb": val_bpb, "capped": capped}, []


SUITES = {"core": run_core, "bpb": run_bpb}


def save(config: Config, report: Report, samples: list[Report]) -> None:
    if config.json:
        write_text(config.json.resolve(), json.dumps(report, indent=1) + "\n")
    if config.samples:
        write_text(config.samples.resolve(), "".join(json.dumps(sample) + "\n" for sample in samples))
