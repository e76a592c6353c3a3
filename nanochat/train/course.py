"""Which rows each step of pretraining or SFT takes. They follow from the step alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nanochat.data.batches import Batch
from nanochat.data.rows import Rows
from nanochat.optim.rule import StepSettings
from nanochat.runtime.console import say
from nanochat.train.loop import Update, train
from nanochat.train.trainer import Run


@dataclass(frozen=True)
class Course:
    rows: Rows
    steps: int
    batch: int  # tokens a step
    schedule: Callable[[int], StepSettings]
    seed: int
    one_epoch: bool = False  # the last step is then smaller, and repeats nothing

    @property
    def rows_per_step(self) -> int:
        return self.batch // self.rows.context

    def rows_before(self, step: int) -> int:
        return min(step * self.rows_per_step, len(self.rows)) if self.one_epoch else step * self.rows_per_step

    def batch_at(self, step: int) -> Batch:
        return self.rows.shuffled(self.rows_before(step), self.rows_before(step + 1), self.seed)

    def updates(self, run: Run) -> Iterator[Update | None]:
        steps = range(run.step, self.steps)
        for update in train(
            run.model, run.optimizer, self.batch_at, self.schedule, steps, run.world, run.kernels, run.device_batch_size
        ):
            if update is not None:
                self._announce_epoch(update.step)
            yield update

    def _announce_epoch(self, step: int) -> None:
        before, now = (max(1, math.ceil(self.rows_before(at) / len(self.rows))) for at in (step - 1, step))
        if now > before and (before < 10 or now.bit_length() > before.bit_length()):  # ever more rarely
            say(f"Epoch {now} starts at step {step}: the model has seen all the rows before.")
