"""What `compare` and `sweep` share: many pretraining runs, one after another, in this process and on all its ranks.

A trial's folder is named after everything that decides its result. So a finished trial is found again by whoever
needs it, an interrupted one resumes, and no list of them has to be kept.
"""

import gc
import math
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nanochat.cli import pretrain
from nanochat.cli.pretrain import Setup
from nanochat.cli.training import claim_run, require_room_to_save
from nanochat.cli.verbs import parse_flags
from nanochat.evals.bundle import open_bundle
from nanochat.runtime.console import say
from nanochat.runtime.errors import RunError, Stopped, UserError, require
from nanochat.runtime.files import fingerprint, remove
from nanochat.runtime.hardware import choose_dtype
from nanochat.runtime.output_dir import OutputDir
from nanochat.runtime.settings import DeviceSettings, WorkspaceSettings, flag
from nanochat.runtime.world import World

AT_THE_END = 10**9  # an `every` that only the last step meets
DEFAULTS = "--eval-every=-1", "--sample-every=-1", "--core-metric-every=-1"
NOT_FOR_TRIALS = "--dir", "--name", "--seed", "--overwrite", "--profile"


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings(WorkspaceSettings, DeviceSettings):
    seed: int = 1
    """The trials' seed, or the first of several."""
    keep_models: bool = False
    """Keep each trial's model folder. Otherwise only its figures stay."""

    @property
    def home(self) -> Path:
        return self.dir / "experiments"


@dataclass(frozen=True)
class Outcome:
    folder: str  # in the workspace
    val_bpb: float | None = None  # None if it diverged
    core: float | None = None
    training_seconds: float | None = None
    fp8: bool = False  # as it ran, which is not always as it was asked to


def attach_values(words: list[str], *names: str) -> list[str]:
    """`--a --fp8` becomes `--a=--fp8`: the parser takes a value that looks like a flag only when it is attached."""
    rest = iter(words)
    return [f"{word}={value}" if word in names and (value := next(rest, None)) is not None else word for word in rest]


def trial_flags(
    config: ExperimentSettings, texts: dict[str, str], refused: tuple[str, ...] = ()
) -> pretrain.PretrainSettings:
    """`texts` are pretrain's flags, by the name of our flag that brought them. Later ones win."""
    words = [f"{flag(name)}={value}" for name in ("dir", "device_type", "dtype") if (value := getattr(config, name))]
    words += [*DEFAULTS, f"--seed={config.seed}"]
    for source, text in texts.items():
        try:
            given = shlex.split(text)
            for name in (word.partition("=")[0].replace("_", "-") for word in given):
                require(name not in NOT_FOR_TRIALS + refused, f"This command sets {name}. Leave it out of {source}.")
            flags = parse_flags("pretrain", words := words + given)
        except ValueError as error:
            raise UserError(f"{source} cannot be split into flags: {error}. Mend its quotes.") from None
        except SystemExit as exit:  # the parser has said what is wrong, but not where
            if not exit.code:
                raise
            raise UserError(f"That is in {source}, which takes the flags of `nanochat pretrain --help`.") from None
    return replace(flags, eval_every=flags.eval_every if flags.eval_every > 0 else AT_THE_END)


def prepare(flags: pretrain.PretrainSettings, world: World, source: str) -> Setup:
    try:
        return pretrain.prepare(flags, world, choose_dtype(world.device, flags.dtype))
    except UserError as error:
        error.args = (f"With {source}: {error}",)
        raise


def flops(setup: Setup) -> int:
    return setup.plan.horizon.tokens * setup.plan.model.flops_per_token


def validation_tokens(setup: Setup) -> int:
    rows = setup.packed.val
    return min(len(rows), max(1, setup.config.eval_tokens // rows.context)) * rows.context


def identity(setup: Setup) -> dict[str, Any]:
    """The settings of a run, and what is measured at its end."""
    core = setup.config.core_metric_max_per_task if setup.config.core_metric_every > 0 else None
    return setup.settings() | {"--eval-tokens": validation_tokens(setup), "--core-metric-max-per-task": core}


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


def clear_the_bench(setup: Setup, world: World) -> None:
    """The trial before must leave this one neither less memory nor less room for compiled variants."""
    if not setup.config.no_compile:
        torch.compiler.reset()
    if world.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)


def run_trial(config: ExperimentSettings, setup: Setup, world: World, title: str, **conditions: Any) -> Outcome:
    """Train it, or resume it, or only read its result. Other `conditions` make another trial."""
    settings = identity(setup) | conditions
    name = f"{config.home.name}/trials/{fingerprint(settings)}"
    setup = replace(setup, config=replace(setup.config, name=name))
    stage = OutputDir(setup.config.folder, "run")

    def tidy_and_read() -> Outcome:
        for bulk in ["state"] if config.keep_models else ["state", "model"]:
            remove(stage.folder / bulk)
        record = stage.result(f"Delete {stage.folder} to have it trained again.")
        return Outcome(name, **{key: record[key] for key in ("val_bpb", "core", "training_seconds", "fp8")})

    with our_turn(stage.folder, world):
        if world.on_main(lambda: stage.finished):
            say(f"{title}: finished already.")
        else:
            say(f"\n{title}, in {stage.folder}")
            clear_the_bench(setup, world)
            with claim_run(setup.config, world, settings, [], stage="pretrain", model=asdict(setup.plan.model)):
                result = train_to_the_end(setup, world)
                world.on_main(lambda: stage.finish(**result))
        return world.on_main(tidy_and_read)


def train_to_the_end(setup: Setup, world: World) -> dict[str, Any]:
    flags = setup.config
    wanted = ["val_bpb", "training_seconds", *["core"] * (flags.core_metric_every > 0)]
    bundle = world.on_main(lambda: open_bundle(flags.dir, flags.bundle)) if "core" in wanted else None
    world.on_main(lambda: require_room_to_save(flags.folder, setup.plan.model, setup.dtype))
    run = pretrain.build_run(setup, world)
    nothing = {"val_bpb": None, "core": None, "training_seconds": None, "fp8": run.kernels.fp8}
    try:
        figures = run.complete(pretrain.evaluations(flags, run, setup.packed.val, bundle))
    except RunError as error:
        # To diverge is a result. A full disk or a signal is none, and leaves the state finite.
        broken = not all(piece.tensor.isfinite().all() for piece in run.optimizer.pieces())
        if isinstance(error, Stopped) or not world.any(broken)[0]:
            raise
        say(f"It diverged by step {run.step}.")
        return nothing
    if absent := [key for key in wanted if key not in figures]:
        raise RunError(f"{flags.folder} is trained, but has no {absent[0]}. Run the same command to measure it again.")
    return nothing | ({key: figures[key] for key in wanted} if math.isfinite(figures["val_bpb"]) else {})
