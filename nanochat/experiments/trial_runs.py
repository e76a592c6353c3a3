"""What `compare` and `sweep` share: many pretraining runs, one after another, in this process and on all its ranks.

A trial's folder is named after everything that decides its result, the code too. So a finished trial is found again by
whoever needs it, an interrupted one resumes, and no list of them has to be kept.
"""

import gc
import math
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nanochat.data.rows import NOTHING_HELD_OUT
from nanochat.evals.answers import Answer, evaluate_answers, overall
from nanochat.evals.bundle import open_bundle
from nanochat.evals.fast_scoring import choose_scorer
from nanochat.experiments.code import Code
from nanochat.experiments.experiment_flags import ExperimentSettings
from nanochat.run.opening import claim_run, training_machine
from nanochat.run.settings import PretrainSettings
from nanochat.run.trainer import Evaluation, Trainer
from nanochat.runtime.console import Diverged, RunError, Stopped, UserError, require, say
from nanochat.runtime.files import fingerprint, remove
from nanochat.runtime.workspace import OutputDir
from nanochat.runtime.world import World
from nanochat.train import pretrain
from nanochat.train.loop import train
from nanochat.train.pretrain import Setup

Answers = dict[str, list[Answer]]


@dataclass(frozen=True)
class TrialResult:
    folder: str  # in the workspace
    val_bpb: float | None = None  # None if it diverged
    core: float | None = None
    training_seconds: float | None = None
    fp8: bool = False  # as it ran, which is not always as it was asked to
    answers_bpb: float | None = None  # on CORE's right answers, if they were measured


@contextmanager
def trial_machine(flags: PretrainSettings) -> Iterator[World]:
    """A run collects garbage several times. Searching all of torch each time would take longer than a small trial."""
    with training_machine(flags) as world, ExitStack() as restore:
        if not gc.get_freeze_count():
            gc.freeze()
            restore.callback(gc.unfreeze)
        yield world


def prepare(flags: PretrainSettings, world: World, source: str) -> Setup:
    try:
        setup = pretrain.prepare(world.on_each(flags.resolved), world)
        require(len(setup.packed.val), NOTHING_HELD_OUT)
        return setup
    except UserError as error:
        error.args = (f"With {source}: {error}",)
        raise


def code_id(code: Code, world: World) -> str:
    if not code.launcher:
        return code.fingerprint
    say(f"{code.launcher} started this, and may have changed the code in memory. So its trials are never used again.")
    return world.on_main(lambda: uuid.uuid4().hex)


def flops(setup: Setup) -> int:
    return setup.plan.horizon.tokens * setup.plan.horizon.flops_per_token(setup.plan.model)


def validation_tokens(setup: Setup) -> int:
    rows = setup.packed.val
    return min(len(rows), max(1, setup.settings.eval_tokens // rows.context)) * rows.context


def identity(setup: Setup) -> dict[str, Any]:
    """The settings of a run, and what is measured at its end."""
    core = setup.settings.core_metric_max_per_task if setup.settings.core_metric_every > 0 else None
    alone = {"--val-source": setup.settings.val_source} if setup.settings.val_source else {}
    return setup.stored() | {"--eval-tokens": validation_tokens(setup), "--core-metric-max-per-task": core} | alone


def trial_name(experiment: ExperimentSettings, stored: dict[str, Any]) -> str:
    return f"{experiment.home.name}/trials/{fingerprint(stored)}"


@contextmanager
def our_turn(path: Path, world: World) -> Iterator[None]:
    """Two experiments may want one trial at once. The second waits, and then finds it done."""

    def wait() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.turn.lock"))
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            say(f"Waiting for another process, which is working on {path}.")
            held.enter_context(lock.acquire())

    with ExitStack() as held:
        world.on_main(wait)
        yield


def free_device(setup: Setup, world: World) -> None:
    """The trial before must leave this one neither less memory nor less room for compiled variants."""
    if not setup.settings.no_compile:
        torch.compiler.reset()
    if world.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)


def run_trial(
    experiment: ExperimentSettings, setup: Setup, world: World, title: str, answers: Answers, **conditions: Any
) -> TrialResult:
    """Train it, or resume it, or only read its result. Other `conditions` make another trial."""
    stored = identity(setup) | conditions | ({"answers": fingerprint(answers)} if answers else {})
    name = trial_name(experiment, stored)
    setup = replace(setup, settings=replace(setup.settings, name=name, remote=None))
    stage = OutputDir(setup.settings.folder, "run")

    def tidy_and_read() -> TrialResult:
        if (stage.folder / "state").exists():  # it goes last, so a trial is tidied once, and a kept model stays
            for bulk in ["state"] if experiment.keep_models else ["model", "best", "state"]:
                remove(stage.folder / bulk)
        record = stage.result(f"Delete {stage.folder} to have it trained again.")
        if experiment.keep_models and record["val_bpb"] and not (stage.folder / "model").exists():
            say(f"warning: its model was not kept. To have it trained again, delete {stage.folder}.")
        figures = {key: record[key] for key in ("val_bpb", "core", "training_seconds", "fp8")}
        return TrialResult(name, **figures, answers_bpb=record.get("answers_bpb"))

    with our_turn(stage.folder, world):
        if world.on_main(lambda: stage.finished):
            say(f"{title}: finished already.")
        else:
            say(f"\n{title}, in {stage.folder}")
            free_device(setup, world)
            with claim_run(setup.settings, world, stored, [], setup.plan.model, stage="pretrain"):
                result = train_to_the_end(setup, world, answers)
                world.on_main(lambda: stage.finish(**result))
        return world.on_main(tidy_and_read)


def answers_evaluation(trainer: Trainer, answers: Answers, last_step: int) -> Evaluation:
    def measure(step: int) -> dict[str, Any]:
        scorer = choose_scorer(trainer.model, trainer.kernels, trainer.tokenizer, trainer.world)
        bpb = overall(evaluate_answers(scorer, answers, trainer.world)).bpb
        say(f"step {step}: bits per byte of CORE's right answers {bpb:.4f}")
        return {"answers_bpb": bpb}

    return Evaluation("answers_bpb", last_step if answers else -1, measure)


def train_to_the_end(setup: Setup, world: World, answers: Answers) -> dict[str, Any]:
    flags = setup.settings
    wanted = ["val_bpb", "training_seconds"]
    if flags.core_metric_every > 0:
        wanted.append("core")
    if answers:
        wanted.append("answers_bpb")
    bundle = world.on_main(lambda: open_bundle(flags.dir, flags.bundle)) if "core" in wanted else None
    trainer, steps = pretrain.build(setup, world)
    nothing = {"val_bpb": None, "core": None, "training_seconds": None, "fp8": bool(trainer.kernels.fp8)}
    evaluations = [*pretrain.evaluations(setup, trainer, bundle), answers_evaluation(trainer, answers, steps.steps)]
    try:
        with trainer.resume(steps, evaluations) as training:
            while steps_left := training.steps_left():
                fast, optimizer, size = trainer.fast_model(), trainer.optimizer, trainer.device_batch_size
                for update in train(fast, optimizer, steps.batch_at, steps.schedule, steps_left, world, size):
                    training.after(update)
        figures = training.figures
    except RunError as error:
        # To diverge is a result. A full disk or a signal is none, and leaves the state finite.
        broken = not all(piece.tensor.isfinite().all() for piece in trainer.optimizer.pieces())
        if isinstance(error, Stopped) or not world.any(broken or isinstance(error, Diverged))[0]:
            raise
        say(f"It diverged by step {trainer.step}.")
        return nothing
    return nothing | ({key: figures[key] for key in wanted} if math.isfinite(figures["val_bpb"]) else {})
