"""How long a run's steps take on this machine, and where that time goes. Both are found by taking a few of them.

A GPU works through a queue, long after the host has moved on, so the host's clock would time only the queueing.
Instead we put marks in the queue, and read them at the end. For a profile there is one wherever the phase changes: the
loop runs unchanged, and we wrap what it is given. Nothing waits for the device, so work overlaps as in a real run, and
a phase is charged only what it holds the device up: for data and communication, what is not hidden behind computing.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.profiler import profile, record_function

from nanochat.kernels import fp8, fp8_delayed
from nanochat.kernels.accelerate import Compiler, accelerate
from nanochat.kernels.chunked_loss import fused_loss
from nanochat.model.layers import Transformer
from nanochat.optim.arriving import receive
from nanochat.run.opening import training_machine
from nanochat.run.settings import PretrainSettings
from nanochat.run.trainer import Trainer, collector_paused
from nanochat.runtime.files import FORMAT_VERSIONS, atomic
from nanochat.runtime.hardware import Instant
from nanochat.runtime.world import Wait, World
from nanochat.train.loop import SupervisedSteps, train
from nanochat.train.pretrain import Setup, build, prepare
from nanochat.train.scaling import SAMPLED_STEPS, Horizon, sampled_steps

MOST_MICRO_BATCHES = 3  # micro-batches that we run of a step: its first, its last, and one like all between
FEWEST_STEPS = 3
PHASES = DATA, FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION = (
    "data",
    "forward",
    "backward",
    "optimizer",
    "exposed communication",
)
WARM_STEPS = 4  # they compile, fill the allocator's pools and measure fp8's scales
TIMED_STEPS, TIMED_SECONDS = 5, 2.0  # at least
TRACED_STEPS = 2  # apart from the timed ones, since tracing slows every operator
Split = dict[str, float]  # seconds a step, by phase
Marks = list[Instant]  # when each of a step's micro-batches ended


def build_scratch(setup: Setup, world: World) -> tuple[Trainer, SupervisedSteps]:
    """One to measure and throw away. It keeps out of the run's folder, where a GPU stores its choice of kernels."""
    with TemporaryDirectory() as elsewhere:
        return build(replace(setup, settings=replace(setup.settings, dir=Path(elsewhere))), world)


def endless_steps(trainer: Trainer, model: Transformer, source: SupervisedSteps) -> Iterator[Marks]:
    """The run's first steps, over and over, as it would take them but with nothing saved."""
    marks: Marks = []
    for update in train(
        model,
        trainer.optimizer,
        lambda step: source.batch_at(step % max(1, sampled_steps(source.steps))),
        lambda step: source.schedule(step % source.steps),
        count(),
        trainer.world,
        trainer.device_batch_size,
    ):
        marks.append(Instant(trainer.world.device))
        trainer.world.any(False)  # a real run's vote on whether to stop
        if update is not None:
            yield marks
            marks = []


def take(
    steps: Iterator[Marks], world: World, fewest: int, seconds: float = 0.0, most: float = math.inf
) -> list[Marks]:
    """At least the `fewest` steps, and more until the time is up or they are the `most`. As many on every rank."""
    taken: list[Marks] = []
    deadline = time.monotonic() + seconds
    while world.any(len(taken) < fewest or (len(taken) < most and time.monotonic() < deadline))[0]:
        taken.append(next(steps))
    return taken


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    steps_timed: int


def time_steps(trainer: Trainer, source: SupervisedSteps, seconds: float) -> Timing:
    """For about `seconds`, after a first step that compiles. The mean counts, as it does in a run's total.

    The trainer is used up.
    """
    if source.softmax is None:
        return time_alike_steps(trainer, source, seconds)
    sampled = time_alike_steps(trainer, source, seconds / 2)
    whole = time_alike_steps(trainer, replace(source, softmax=None), seconds / 2)
    mean = SAMPLED_STEPS * sampled.step_seconds + (1 - SAMPLED_STEPS) * whole.step_seconds
    return Timing(mean, sampled.steps_timed + whole.steps_timed)


def time_alike_steps(trainer: Trainer, source: SupervisedSteps, seconds: float) -> Timing:
    world, size = trainer.world, trainer.device_batch_size
    micro_batches = math.ceil(source.rows_per_step / (size * world.size))
    rows = min(source.rows_per_step, MOST_MICRO_BATCHES * size * world.size)
    source = replace(source, batch=rows * source.rows.context)
    steps = endless_steps(trainer, trainer.fast_model(), source)
    with collector_paused():
        marks = take(steps, world, 1) + take(steps, world, FEWEST_STEPS, seconds, most=source.steps - 1)
    times = [
        whole_step([end.seconds_since(before[-1]) for end in step], micro_batches) for before, step in pairwise(marks)
    ]
    return Timing(max(world.gather(fmean(times))), len(times))


def whole_step(ends: list[float], micro_batches: int) -> float:
    """From the seconds at which the micro-batches that we ran ended. The last of them includes the update."""
    left_out = micro_batches - len(ends)
    return ends[-1] + (left_out * (ends[1] - ends[0]) if left_out else 0)


def profile_pretraining(settings: PretrainSettings, trace: Path) -> tuple[list[Split], Horizon]:
    with training_machine(settings) as world:
        setup = prepare(world.on_each(settings.resolved), world)
        return profile_steps(*build_scratch(setup, world), trace), setup.plan.horizon


def profile_steps(trainer: Trainer, source: SupervisedSteps, trace: Path) -> list[Split]:
    """Returns every rank's split, and writes rank 0's trace. The trainer is used up."""
    world, clock = trainer.world, Clock(trainer.world.device)
    watched, model = timed(trainer, clock)
    steps = endless_steps(watched, model, source)
    with collector_paused():
        take(steps, world, WARM_STEPS)
        clock.restart()
        taken = take(steps, watched.world, TIMED_STEPS, TIMED_SECONDS)
        splits = world.gather({phase: seconds / len(taken) for phase, seconds in clock.read().items()})
        with profile() if world.is_main else nullcontext() as profiler:
            if profiler:
                note = {"format": "nanochat.experiment", "version": FORMAT_VERSIONS["experiment"], "splits": splits}
                profiler.add_metadata_json("nanochat", json.dumps(note))
            take(steps, world, TRACED_STEPS)
            receive(trainer.model.parameters())  # a collective must not outlive the profiler

    def write_trace() -> None:
        assert profiler is not None
        with atomic(trace) as unfinished:
            profiler.export_chrome_trace(str(unfinished))

    world.on_main(write_trace)
    return splits


class Clock:
    """Every moment belongs to one phase. What no wrapper claims is the loop's own work: reading and copying rows."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._phase = device, DATA
        self._marks = [(DATA, Instant(device))]

    def restart(self) -> None:
        self._marks = [(self._phase, Instant(self._device))]

    def switch(self, phase: str) -> None:
        self._phase = phase
        self._marks.append((phase, Instant(self._device)))

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self._phase
        self.switch(phase)
        with record_function(phase):  # its label in the trace
            yield
        self.switch(outer)

    def read(self) -> dict[str, float]:
        """Seconds in each phase since the restart. Waits for the device."""
        self.switch(self._phase)
        seconds = dict.fromkeys(PHASES, 0.0)
        for (phase, began), (_, ended) in pairwise(self._marks):
            seconds[phase] += ended.seconds_since(began)
        return seconds


@dataclass(kw_only=True)
class TimedWorld(World):
    """Between a collective's start and the wait for it, it travels behind other work, and costs nothing."""

    clock: Clock

    def _start(self, collective: Callable[..., Any], *tensors: Tensor, **options: Any) -> Wait:
        if self.size == 1:
            return lambda: None
        timed = self.clock.during(COMMUNICATION)
        return timed(timed(super()._start)(collective, *tensors, **options))


def with_timed_head(compile: Compiler, clock: Clock) -> Compiler:
    """The chunked loss does the head's backward pass inside `model.loss`: it is what follows each chunk's loss."""

    def timed_chunk(function: Any, *arguments: Any, **options: Any) -> Tensor:
        clock.switch(FORWARD)
        loss = compile(function)(*arguments, **options)
        clock.switch(BACKWARD)
        return loss

    chunk_losses = fused_loss, fp8.DynamicScaling.chunk_loss, fp8_delayed.DelayedScaling.chunk_loss
    return lambda function: partial(timed_chunk, function) if function in chunk_losses else compile(function)


def timed(trainer: Trainer, clock: Clock) -> tuple[Trainer, Transformer]:
    """The same trainer and its fast model, with each thing that the loop calls on the clock."""
    world = trainer.optimizer.world = TimedWorld(**vars(trainer.world), clock=clock)
    kernels = replace(trainer.kernels, compile=with_timed_head(trainer.kernels.compile, clock))
    model: Any = SimpleNamespace(loss=clock.during(FORWARD)(accelerate(trainer.model, kernels).loss))
    optimizer: Any = SimpleNamespace(
        figures={},
        calibrate=clock.during(OPTIMIZER)(trainer.optimizer.calibrate),
        backward=clock.during(BACKWARD)(trainer.optimizer.backward),
        step=clock.during(OPTIMIZER)(trainer.optimizer.step),
    )
    return replace(trainer, world=world, optimizer=optimizer), model
