"""What `pretrain` and `sft` share: their flags, claiming a run's folder, and assembling the run."""

import math
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import tyro

from nanochat.kernels.choose import choose_kernels, forgiving
from nanochat.model.config import ModelConfig
from nanochat.model.gpt import GPT
from nanochat.optim.rule import Group
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import say
from nanochat.runtime.errors import require
from nanochat.runtime.files import FORMAT_VERSIONS, require_space
from nanochat.runtime.hardware import cpu_is_fast_at_bf16
from nanochat.runtime.machine import open_machine
from nanochat.runtime.output_dir import CONFIG, OutputDir
from nanochat.runtime.settings import DeviceSettings, StageSettings, require_positive
from nanochat.runtime.watchdog import STALL_SECONDS
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.course import Course
from nanochat.train.groups import Rates
from nanochat.train.microbatch_size import Sizing, fit_device_batch
from nanochat.train.recipes import Recipe
from nanochat.train.state import VISIBLE_WITHIN, latest_save, sweep
from nanochat.train.trainer import Limits, Run
from nanochat.train.tuning import Tuner

OTHER_STAGES = ("corpus", "tokenizer", "rows", "eval_bundle", "logbook", "experiments")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(StageSettings, DeviceSettings):
    name: str
    num_iterations: int | None = None
    """How many updates."""
    total_batch_size: int | None = None
    """Tokens in each update, over all ranks."""
    device_batch_size: int | None = None
    """The most rows that a rank takes at once. It changes only speed and memory. By default what fits."""
    matrix_lr: float | None = None
    """Muon's rate, before scaling: 0.02, or more when pretraining on small batches."""
    embedding_lr: float | None = None
    """The embedding's rate, before scaling: 0.3, or more when pretraining on small batches."""
    unembedding_lr: float | None = None
    """The head's rate, before scaling: 0.008, or more when pretraining on small batches."""
    scalar_lr: float | None = None
    """The rate of the layers' mixing weights, before scaling: 0.5."""
    fp8: bool = False
    """Multiply in fp8 where the hardware can. Outside a recipe, not if bf16 proves faster."""
    reduce_in_bf16: bool = False
    """Sum gradients over the ranks in bf16: less traffic, and other rounding than the recipes had."""
    no_compile: bool = False
    """Skip torch.compile: a quick start and slower steps."""
    seed: int = 42
    """Decides the first weights and the order of the rows."""
    save_every: int = -1
    """Save after every so many steps; -1 for never."""
    save_minutes: float = 5.0
    """Save by the clock as well."""
    max_minutes: float | None = None
    """Save and stop when this command has run so long."""
    max_cost: float | None = None
    """Save and stop when this command has cost so many dollars, at --price."""
    price: float | None = None
    """Dollars a GPU-hour."""
    stall_seconds: float = STALL_SECONDS
    """Stop, and name the rank, if one keeps the others waiting so long."""
    run: Annotated[str | None, tyro.conf.arg(aliases=["--wandb"])] = None
    """Log to Weights & Biases under this name. Directly after torchrun, which claims --run, say --wandb."""

    def check(self) -> None:
        require_positive(self, "num_iterations", "total_batch_size", "device_batch_size", "save_minutes")
        require_positive(self, "max_minutes", "max_cost", "price", "stall_seconds")
        require_positive(self, "matrix_lr", "embedding_lr", "unembedding_lr", "scalar_lr", "seed", or_zero=True)
        require(self.seed < 2**32, f"--seed must be below {2**32}.")
        require(self.max_cost is None or self.price, "--max-cost needs --price, in dollars a GPU-hour.")
        require(
            re.fullmatch(r"\w[\w.+=, -]*", self.name) and self.name.lower() not in OTHER_STAGES,
            f"--name {self.name!r} cannot be a run's folder. Use letters, digits and dashes, "
            f"and none of {', '.join(OTHER_STAGES)}.",
        )

    @property
    def folder(self) -> Path:
        return self.dir / self.name

    @property
    def wandb(self) -> str | None:
        return None if self.run == "dummy" else self.run  # upstream's word for no logging

    def precision(self, world: World, dtype: torch.dtype, config: ModelConfig) -> torch.dtype:
        """A CPU is judged by its features and the model's shape, never by a timing."""
        pays = self.dtype is None and world.device.type == "cpu" and config.width >= 256 and cpu_is_fast_at_bf16()
        return torch.bfloat16 if pays else dtype

    def numeric_settings(self, dtype: torch.dtype) -> dict[str, Any]:
        precision = str(dtype).removeprefix("torch.")
        return {"--seed": self.seed, "--dtype": precision, "--fp8": self.fp8, "--reduce-in-bf16": self.reduce_in_bf16}

    def rates(self, defaults: Rates) -> Rates:
        given = {field.name: getattr(self, field.name, None) for field in fields(Rates)}
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def limits(self, world: World) -> Limits:
        allowances = [(math.inf, "")]
        if self.max_minutes:
            allowances.append((self.max_minutes * 60, "--max-minutes"))
        if self.max_cost and self.price:
            allowances.append((self.max_cost / (self.price * world.size) * 3600, "--max-cost"))
        seconds, name = min(allowances)
        return Limits(self.save_every, self.save_minutes * 60, world.started + seconds, name)


def training_machine(flags: TrainingSettings) -> AbstractContextManager[tuple[World, torch.dtype]]:
    remedy = "Set a lower --device-batch-size; if it is already 1, train a smaller --depth or add GPUs."
    return open_machine(flags, flags.stall_seconds, remedy)


@contextmanager
def claim_run(
    flags: TrainingSettings, world: World, settings: dict[str, Any], inputs: list[Path | None], **notes: Any
) -> Iterator[OutputDir | None]:
    """Rank 0 holds the folder for all. Yields None if the run is finished already."""
    stage = OutputDir(flags.folder, "run")
    notes |= {"id": uuid.uuid4().hex[:12], "metrics_version": FORMAT_VERSIONS["metrics"]}

    def claim() -> tuple[bool, str]:
        for path in filter(None, inputs):
            inside = path.resolve().is_relative_to(flags.folder.resolve())
            require(not inside, f"{path} lies in {flags.folder}, where this run writes. Choose another --name.")
        held.enter_context(stage.claim(settings, flags.overwrite, **notes))
        sweep(flags.folder / "state")
        return stage.finished, (flags.folder / CONFIG).read_text()

    def look(expected: str) -> None:
        config, deadline = flags.folder / CONFIG, time.monotonic() + VISIBLE_WITHIN
        while not (config.exists() and config.read_text() == expected):
            require(
                time.monotonic() < deadline,
                f"Rank {world.rank} does not see rank 0's {flags.folder}. All nodes must share --dir.",
            )
            time.sleep(0.2)

    with ExitStack() as held:
        finished, config_text = world.on_main(claim)
        world.on_each(lambda: look(config_text))
        if finished:
            say(f"{flags.folder} is finished already. Its model is {flags.folder / 'model'}.")
        yield None if finished else stage


def require_room_to_save(folder: Path, config: ModelConfig, dtype: torch.dtype, extra: int = 0) -> None:
    """Two states, since the older stays until the newer is whole, and the model."""
    weights = config.table_parameters * dtype.itemsize + config.matrix_parameters * 4
    head = config.padded_vocab_size * config.width
    state = 2 * weights + config.table_parameters * dtype.itemsize + head * 4  # Muon has one moment, AdamW two
    states = 1 if latest_save(folder / "state") else 2
    require_space(folder, states * state + weights + extra, "Saving this run")


def assemble_run(
    flags: TrainingSettings,
    world: World,
    dtype: torch.dtype,
    model: GPT,
    tokenizer: Tokenizer,
    groups: list[Group],
    course: Course,
    recipe: Recipe | None = None,
) -> Run:
    optimizer = ShardedOptimizer(groups, world, dtype, flags.reduce_in_bf16)
    timed = world.device.type == "cuda"
    kernels = choose_kernels(
        world, dtype, model.config.head_dim, fp8=flags.fp8, compile=not flags.no_compile, rivals=timed
    )
    rows = math.ceil(course.rows_per_step / world.size)
    sizing = Sizing(rows, course.rows.context, flags.device_batch_size, recipe.device_batch_size if recipe else None)
    if timed:
        tuner = Tuner(model, optimizer, world, sizing, flags.folder / "kernels.json")
        device_batch_size, kernels = tuner.tune(kernels, keep_fp8=recipe is not None)
    else:
        device_batch_size, kernels = fit_device_batch(model, optimizer, kernels, world, sizing)
    optimizer.compile = forgiving(kernels.compile)
    turns = math.ceil(rows / device_batch_size)
    say(
        f"{course.steps:,} steps of {course.batch:,} tokens. "
        f"For each, a rank takes {turns} x {device_batch_size} rows of {course.rows.context}."
    )
    epochs = course.rows_before(course.steps) / len(course.rows)
    if epochs > 1:
        say(f"That is {epochs:,.2f} epochs over {len(course.rows):,} rows: text repeats, and may be memorised.")
    limits, wandb = flags.limits(world), flags.wandb
    return Run(flags.folder, world, model, tokenizer, optimizer, kernels, device_batch_size, course, limits, wandb)
