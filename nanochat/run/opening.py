"""`open_run`: all that the four kinds of training share, from the flags to a folder that this process may write to.

It joins the ranks and resolves the settings. Claiming the folder then compares those with what the run stored, plants
a branch, fetches what the remote holds and has any damage mended. `trainer.py` takes over from there.
"""

import math
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.kernels.assembly import Sizing, Wishes, assemble, make_optimizer
from nanochat.kernels.choose import choose_kernels
from nanochat.kernels.small_weights import freeze_matrices
from nanochat.model.config import ModelConfig
from nanochat.model.layers import Transformer
from nanochat.optim.plain import Group
from nanochat.run.branch import advice_on_changes, branch_flags, find_branch_point, inherit, parent_settings, plant
from nanochat.run.finetune_settings import SFTSettings
from nanochat.run.footprint import Method, first_size, fitting_tokens, model_bytes, state_bytes
from nanochat.run.migrate import as_begun, implied, in_its_own_words
from nanochat.run.recovery import recover
from nanochat.run.saves import VISIBLE_WITHIN
from nanochat.run.settings import PretrainSettings, TrainingSettings
from nanochat.run.trainer import Trainer, deadline_of
from nanochat.run.uploader import group_by_disk, open_copy, share_run
from nanochat.runtime.console import UserError, require, say
from nanochat.runtime.files import FORMAT_VERSIONS, read_record, require_space
from nanochat.runtime.hardware import choose_dtype, cpu_is_fast_at_bf16, seconds_compiling
from nanochat.runtime.workspace import (
    CONFIG,
    OutputDir,
    prune_saves,
    read_metrics,
    saved_steps,
)
from nanochat.runtime.world import World, open_machine
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.loop import SupervisedSteps
from nanochat.train.recipes import RECIPES

Settings = TypeVar("Settings", bound=TrainingSettings)


@dataclass(frozen=True)
class TrainingResult:
    model_path: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    summary: dict[str, Any]  # the final scores, and the seconds spent


@contextmanager
def open_run(settings: Settings) -> Iterator["Run[Settings]"]:
    with training_machine(settings) as world, ExitStack() as held:
        yield Run(world.on_each(partial(resolve, settings)), world, held)


@dataclass(frozen=True)
class Run(Generic[Settings]):
    """A stage opens its inputs, `claim`s the folder, has its model `equip`ped, trains it, and calls `finish`."""

    settings: Settings
    world: World
    held: ExitStack = field(default_factory=ExitStack)  # until the run is closed

    def claim(self, stored: dict[str, Any], inputs: Sequence[Path | None], config: ModelConfig, **notes: Any) -> bool:
        """Returns whether there is anything left to do. See `claim_run`."""
        return self.held.enter_context(claim_run(self.settings, self.world, stored, inputs, config, **notes))

    def dtype(self, config: ModelConfig) -> torch.dtype:
        return training_dtype(self.settings, self.world, config)

    def load(self, start: ModelFolder) -> Transformer:
        method, device = method_of(self.settings), self.world.device
        with self.world.agreement():
            model, file = start.unloaded()
            if method.lora_rank:
                freeze_matrices(model, file, device, self.dtype(start.config), method.quantize)
            return start.fill(model, file, device, torch.float32)

    def equip(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        groups: list[Group],
        notes: dict[str, Any],
        steps: SupervisedSteps | None = None,
    ) -> Trainer:
        """Makes the optimizer of these `groups`, and chooses kernels and a device batch for the rows of `steps`.

        That is None if rows come in every length, as rollouts do. Nothing can then be rehearsed, and only a GPU's
        decoding step is worth compiling. The `notes` are stored with the model.
        """
        settings, world, dtype = self.settings, self.world, self.dtype(model.config)
        compiled_before, method = seconds_compiling(), method_of(settings)
        if steps is None:
            compile = not settings.no_compile and world.on_gpu
            kernels = choose_kernels(world, dtype, model.config.head_dim, compile=compile)
            most = fitting_tokens(model.config, world, dtype, replace(method, compiled=False), logits=True)
            kernels = replace(kernels, recompute_above=most)
            optimizer = make_optimizer(groups, world, dtype, kernels, settings.reduce_in_bf16)
            size = settings.device_batch_size or 16
        else:
            recipe = RECIPES.get(getattr(settings, "recipe", None) or "")
            rows, ceiling = math.ceil(steps.rows_per_step / world.size), recipe.device_batch_size if recipe else None
            sizing = Sizing(rows, steps.rows.context, settings.device_batch_size, ceiling)
            wishes = Wishes(not settings.no_compile, settings.scaling, settings.reduce_in_bf16, is_recipe=bool(recipe))
            wishes = replace(wishes, triton=()) if settings.no_triton else wishes
            if fitting_tokens(model.config, world, dtype, method) < sizing.row_length:
                wishes, method = replace(wishes, recompute=True), replace(method, recompute=True)
            choices = settings.folder / "kernels.json"
            estimate = partial(first_size, model.config, world, dtype, sizing=sizing, method=method)
            kernels, optimizer, size = assemble(model, groups, world, dtype, wishes, sizing, estimate, choices)
            describe_steps(steps, size, world.size)
        deadline, compiling = deadline_of(settings, world), seconds_compiling() - compiled_before
        has_fixed_rows = steps is not None
        return Trainer(
            settings, world, model, tokenizer, optimizer, kernels, size, deadline, notes, compiling, has_fixed_rows
        )

    def finish(self, figures: dict[str, Any], *scores: str) -> TrainingResult:
        """Marks the run as finished, with its times and those of the `scores` that were measured."""
        keys = "training_seconds", "compile_seconds", "best_val_bpb", "best_step", *scores
        summary = {key: figures[key] for key in keys if key in figures}
        self.world.on_main(lambda: OutputDir(self.settings.folder, "run").finish(**summary))
        return self.result()

    def result(self) -> TrainingResult:
        folder = self.settings.folder

        def read() -> TrainingResult:
            record = OutputDir(folder, "run").result("Delete it, and run the same command again.")
            summary = {key: value for key, value in record.items() if key not in ("format", "version")}
            return TrainingResult(folder / "model", read_metrics(folder / "metrics.jsonl"), summary)

        return self.world.on_main(read)


def method_of(settings: TrainingSettings) -> Method:
    return Method(getattr(settings, "lora_rank", None), getattr(settings, "quantize", None), not settings.no_compile)


def resolve(settings: Settings) -> Settings:
    """Fills in what was not given, and checks the result. What is still None after that, the stage derives."""
    earlier = earlier_settings(settings)
    if settings.branch is not None:
        settings = inherit(settings, earlier)  # first from the run that it branches from,
    if earlier:
        settings = as_begun(settings, earlier)  # then from the defaults that it began with,
    if isinstance(settings, SFTSettings) and not settings.lora_rank:
        settings = cast(Settings, with_earlier_fp8(settings, earlier))
    return settings.resolved()  # and then from the recipe and from --tuned


def with_earlier_fp8(settings: SFTSettings, earlier: dict[str, Any]) -> SFTSettings:
    """SFT keeps the precision that it began in. It begins in that of the run whose --state it takes."""
    if settings.state and not (earlier or settings.no_compile):  # uncompiled, fp8 is slower than bf16
        with suppress(UserError):  # a state that is not in its run's folder
            earlier = OutputDir(settings.state.resolve().parent, "run").settings("")
    fp8 = (settings.fp8 or earlier.get("--fp8", False)) and not settings.no_fp8
    return replace(settings, fp8=fp8, fp8_scaling=settings.fp8_scaling or earlier.get("--fp8-scaling"))


def earlier_settings(settings: TrainingSettings) -> dict[str, Any]:
    """Those of the run that these settings continue or, for a new branch, of its source."""
    stored = stored_settings(settings)
    if settings.branch is None or stored.get("--branch") == settings.branch:
        return stored
    require(re.fullmatch(r"[^:/]+(:[0-9]+)?", settings.branch), "--branch takes RUN or RUN:STEP, as in base:500.")
    return parent_settings(settings)


def stored_settings(settings: TrainingSettings) -> dict[str, Any]:
    """Those of the run that these settings continue, if there is one."""
    run = OutputDir(settings.folder, "run")
    if run.holds_work and not settings.overwrite:
        with suppress(UserError):  # claiming it will say what is wrong
            return run.settings("")
    return {}


@contextmanager
def training_machine(settings: TrainingSettings) -> Iterator[World]:
    remedy = "Set a lower --device-batch-size; if it is already 1, train a smaller --depth or add GPUs."
    with open_machine(settings, settings.stall_seconds, remedy) as (world, _), torch.enable_grad():
        if settings.remote and world.size > 1:
            group_by_disk(world, settings.dir)
        yield world


def training_dtype(settings: TrainingSettings, world: World, config: ModelConfig) -> torch.dtype:
    """A CPU is judged by its features and the model's shape, never by a timing."""
    may_choose = settings.dtype is None and world.device.type == "cpu"
    has_fixed_rows = isinstance(settings, PretrainSettings | SFTSettings)
    if may_choose and has_fixed_rows and config.width >= 256 and cpu_is_fast_at_bf16():
        return torch.bfloat16
    return choose_dtype(world.device, settings.dtype)


@contextmanager
def claim_run(
    settings: TrainingSettings,
    world: World,
    stored: dict[str, Any],
    inputs: Sequence[Path | None],
    config: ModelConfig,
    **notes: Any,
) -> Iterator[bool]:
    """Rank 0 holds the folder for all. Yields False if the run is finished already.

    `stored` are the settings that decide its result, by flag. A run is resumed only if they are the same.
    With --overwrite this deletes the folder's run, so whatever can be refused must be refused before.
    """
    begun = stored_settings(settings)
    stage = OutputDir(settings.folder, "run", implied(settings) if begun else {}, partial(advice_on_changes, settings))
    notes |= {"model": asdict(config), "id": uuid.uuid4().hex[:12], "metrics_version": FORMAT_VERSIONS["metrics"]}
    copy = open_copy(settings.remote, settings.folder, world) if settings.remote else None

    def claim() -> tuple[bool, str]:
        for path in filter(None, inputs):
            inside = path.resolve().is_relative_to(settings.folder.resolve())
            require(not inside, f"{path} lies in {settings.folder}, where this run writes. Choose another --name.")
        branch_point = find_branch_point(settings, stored) if settings.branch and not has_branched(settings) else None
        if settings.overwrite or not stage.finished:
            dtype = getattr(torch, stored["--dtype"])
            require_room_to_save(stage, config, dtype, settings.overwrite, stored.get("--lora-rank"))
        was_there = (settings.folder / CONFIG).exists()
        in_use = in_its_own_words(stored, begun) if begun else stored
        held.enter_context(stage.claim(in_use, settings.overwrite, **notes, **ancestry(settings)))
        if branch_point:
            plant(branch_point, settings.folder)
        elif not begun:
            warn_of_replay(settings, stored)
        if copy:
            copy.begin(settings.overwrite)
        if was_there or copy:
            recover(stage, copy)
        return stage.finished, (settings.folder / CONFIG).read_text()

    def look(expected: str) -> None:
        config, deadline = settings.folder / CONFIG, time.monotonic() + VISIBLE_WITHIN
        while not (config.exists() and config.read_text() == expected):
            require(
                time.monotonic() < deadline,
                f"Rank {world.rank} does not see rank 0's {settings.folder}. "
                "All nodes must share --dir, or have a --remote.",
            )
            time.sleep(0.2)

    world.require_same(stored)
    with ExitStack() as held:
        finished, config_text = world.on_main(claim)
        if copy and world.same_disk:
            share_run(world, copy)
        world.on_each(lambda: look(config_text))
        if finished:
            say(f"{settings.folder} is finished already. Its model is {settings.folder / 'model'}.")
        yield not finished


def ancestry(settings: TrainingSettings) -> dict[str, Any]:
    """The run that made the start model, and the text's sources. Either may be replaced while this run lives on."""
    notes: dict[str, Any] = {}
    if start := getattr(settings, "init", None) or getattr(settings, "model", None):
        with suppress(UserError, OSError, KeyError):  # a published model, or one that is not in its run's folder
            maker, step = start.resolve().parent, read_record(start / CONFIG, "model", "")["training"]["steps"]
            if start.resolve().name in ("model", "best"):
                notes["parent"] = read_record(maker / CONFIG, "run", "") | {"name": maker.name, "step": step}
    if isinstance(settings, PretrainSettings) and (corpus := OutputDir(settings.dir / "corpus", "corpus")).finished:
        with suppress(UserError, KeyError):
            notes["sources"] = corpus.settings("")["--source"]
    return notes


def has_branched(settings: TrainingSettings) -> bool:
    own = stored_settings(settings).get("--branch") == settings.branch
    return own and (OutputDir(settings.folder, "run").finished or bool(saved_steps(settings.folder / "state")))


def warn_of_replay(settings: TrainingSettings, stored: dict[str, Any]) -> None:
    if init := getattr(settings, "init", None):
        with suppress(UserError):  # a model that is not in its run's folder
            earlier = OutputDir(init.resolve().parent, "run").settings("")
            if all(earlier.get(key) == stored[key] for key in ("rows", "--seed")):
                say(
                    f"warning: {init} has been trained on these rows, in this order. To train it longer on rows that "
                    f"it has not seen, use `{branch_flags(init.resolve().parent)}` and a higher --num-iterations."
                )


def require_room_to_save(
    run: OutputDir, config: ModelConfig, dtype: torch.dtype, overwrite: bool, lora_rank: int | None = None
) -> None:
    """Three states and the model: the newest stays until the next is whole, and one from before the decay."""
    states = run.folder / "state"
    if not run.is_running():
        prune_saves(states, saved_steps(states))  # what a kill left half written
    more = 3 if overwrite else max(1, 3 - len(saved_steps(states)))
    model = 2 * model_bytes(config, 4) if lora_rank else model_bytes(config, dtype.itemsize)  # with `best/`
    needed = more * state_bytes(config, dtype.itemsize, lora_rank) + model
    freed = sum(file.stat().st_size for file in run.folder.rglob("*.safetensors")) if overwrite else 0
    require_space(run.folder, needed - freed, "Saving this run")


def describe_steps(source: SupervisedSteps, device_batch_size: int, ranks: int) -> None:
    rows, micro_batches = source.rows, math.ceil(source.rows_per_step / (ranks * device_batch_size))
    say(
        f"{source.steps:,} steps of {source.batch:,} tokens. "
        f"For each, a rank takes {micro_batches} x {device_batch_size} rows of {rows.context}."
    )
    if (epochs := source.rows_before(source.steps) / len(rows)) > 1:
        say(f"That is {epochs:,.2f} epochs over {len(rows):,} rows: text repeats, and may be memorised.")
