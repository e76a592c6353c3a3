"""How long a run's steps take on this machine, found by taking a few of them on made-up rows."""

import math
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from nanochat.data.batches import Batch
from nanochat.data.rows import Rows
from nanochat.train.loop import train
from nanochat.train.step_logger import Instant
from nanochat.train.trainer import Run, collector_paused

MOST_TURNS = 3  # micro-batches that we run of a step: its first, its last, and one like all between
FEWEST_STEPS = 3


class SyntheticRows(Rows):
    """Random tokens, the low ones most often, as in text. What they say has no bearing on the time."""

    def __init__(self, count: int, context: int, vocab_size: int) -> None:
        self.count, self.context, self.vocab_size = min(count, 2**62), context, vocab_size

    def __len__(self) -> int:
        return self.count

    def read(self, indices: np.ndarray) -> Batch:
        chances = np.random.default_rng(indices[0]).random((len(indices), self.context + 1))
        tokens = (self.vocab_size**chances).astype(np.int64) - 1
        return Batch(tokens[:, :-1], tokens[:, 1:], np.ones((len(indices), self.context), dtype=bool))


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    steps_timed: int


def whole_step(ends: list[float], turns: int) -> float:
    """From the seconds at which the micro-batches that we ran ended. The last of them includes the update."""
    left_out = turns - len(ends)
    return ends[-1] + (left_out * (ends[1] - ends[0]) if left_out else 0)


def time_steps(run: Run, seconds: float) -> Timing:
    """For about `seconds`, after a first step that compiles. The mean counts, as it does in a run's total."""
    world, size = run.world, run.device_batch_size
    turns = math.ceil(run.course.rows_per_step / (size * world.size))
    rows = min(run.course.rows_per_step, MOST_TURNS * size * world.size)
    course = replace(run.course, batch=rows * run.course.rows.context)
    steps = range(max(course.steps, 1 + FEWEST_STEPS))
    updates = train(
        run.model,
        run.optimizer,
        course.batch_at,
        lambda step: course.schedule(step % course.steps),
        steps,
        world,
        run.kernels,
        size,
    )
    marks: list[list[Instant]] = [[]]  # for each step, when each of its micro-batches ended
    with collector_paused():
        for update in updates:
            marks[-1].append(Instant(world.device))
            if update is None:
                continue
            if update.step == 1:
                deadline = time.monotonic() + seconds
            if update.step > FEWEST_STEPS and (world.any(time.monotonic() > deadline)[0] or update.step == steps.stop):
                break
            marks.append([])
    times = [whole_step([end.seconds_since(before[-1]) for end in step], turns) for before, step in pairwise(marks)]
    return Timing(max(world.gather(fmean(times))), len(times))
