"""Everything around the loop that keeps a paid run alive: resuming, saving, stopping and evaluating.

The ranks vote after every micro-batch on whether to stop or save, so they always do either at the same step.
"""

import gc
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from nanochat.checkpoint import save_model
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import duration, first_line, progress, say
from nanochat.runtime.errors import RunError, Stopped
from nanochat.runtime.metrics import rewind_metrics
from nanochat.runtime.wandb_mirror import mirror_to_wandb
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.loop import Update
from nanochat.train.state import Saver, latest_save, load_state, read_save
from nanochat.train.step_logger import StepLogger


class Syllabus(Protocol):
    """What a run learns from, and for how long: a `Course` of rows, or `policy.Practice` on problems."""

    @property
    def steps(self) -> int: ...

    @property
    def batch(self) -> int: ...  # tokens a step, unless an update gives its own count

    def updates(self, run: "Run") -> Iterator[Update | None]:
        """From `run.step` on. They must depend on nothing but the step and the weights, or resuming is not exact."""


SomeSyllabus = TypeVar("SomeSyllabus", bound=Syllabus)


@dataclass(frozen=True)
class Evaluation:
    key: str  # of the metrics line that `measure` returns
    every: int  # steps, and once at the end; -1 for never
    measure: Callable[[int], dict[str, Any]]
    at_start: bool = False  # before the first update too


@dataclass(frozen=True)
class Limits:
    save_every: int  # steps; -1 for never
    save_seconds: float
    deadline: float  # on the monotonic clock
    deadline_flag: str


@contextmanager
def catch_stop_signals(world: World) -> Iterator[None]:
    """SIGTERM and Ctrl-C only leave a note. They often come twice, and a second must not spoil the save."""

    def note(number: int, frame: object) -> None:
        world.stop_signal = signal.Signals(number).name

    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a dropped SSH connection, without nohup
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector pauses one rank at a random step, and all wait for it. We collect at saves."""
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()


@dataclass
class Run(Generic[SomeSyllabus]):
    folder: Path
    world: World
    model: GPT
    tokenizer: Tokenizer
    optimizer: ShardedOptimizer
    kernels: Kernels
    device_batch_size: int
    course: SomeSyllabus
    limits: Limits
    wandb_name: str | None
    step: int = 0  # updates finished

    def complete(self, evaluations: Sequence[Evaluation] = ()) -> dict[str, Any]:
        """Train from the last save to the end, and leave the model in `model/`. Returns the final figures."""
        course, world = self.course, self.world
        seconds = self._resume()
        metrics = self.folder / "metrics.jsonl"
        figures: dict[str, Any] = {}
        for line in world.on_main(lambda: rewind_metrics(metrics, self.step)):
            figures |= line if line["step"] == self.step else {}
        with ExitStack() as stack:
            stack.enter_context(catch_stop_signals(world))
            self._check_wandb: Callable[[], None] = lambda: None
            if self.wandb_name and world.is_main:
                self._check_wandb = stack.enter_context(mirror_to_wandb(self.folder, self.wandb_name))
            self._saver = Saver(self.folder / "state", world)
            stack.callback(self._saver.abandon)
            show = stack.enter_context(progress("step", course.steps, self.step))
            flops = self.model.config.flops_per_token
            self._journal = StepLogger(metrics, world, course.steps, course.batch, flops, show, seconds)
            try:
                owed = [evaluation for evaluation in evaluations if evaluation.key not in figures]
                if self.step < course.steps:
                    self._evaluate(owed)  # a kill may have come between this step's save and its evaluation
                    with collector_paused():
                        self._train(evaluations)
                    owed, figures = list(evaluations), {}
                self._save_model()  # before the last evaluation, which may fail
                return figures | self._evaluate(owed) | {"training_seconds": self._journal.seconds}
            except Stopped as cause:
                self._save_now()
                stop = Stopped(f"{cause} at step {self.step} of {course.steps}. Run the same command to go on.")
                stop.echo = not world.is_main
                raise stop from None

    def _resume(self) -> float:
        """Returns the seconds trained so far."""
        save = self.world.on_main(lambda: latest_save(self.folder / "state"))
        record = {"step": 0, "training_seconds": 0.0}
        if save is not None:
            record = self.world.on_main(lambda: read_save(save))
            say(f"Resuming from step {record['step']}.")
            self.world.on_each(lambda: load_state(save, self.optimizer))
        self.optimizer.publish_weights()
        self.step = self._saved_step = int(record["step"])
        return record["training_seconds"]

    def _train(self, evaluations: Sequence[Evaluation]) -> None:
        course, world, limits = self.course, self.world, self.limits
        first, updates = self.step, course.updates(self)
        next_save = time.monotonic() + limits.save_seconds
        with ExitStack() as steady:
            self._journal.restart_clock()
            for update in updates:
                if update is not None:
                    if self.step == first:  # the first step, which compiles the optimizer, is over
                        steady.enter_context(world.patience(False))
                    self.step = update.step
                    self._journal.record(update)
                    self._check_wandb()
                now = time.monotonic()
                signalled, over_budget, clock_says_save = world.any(
                    world.stop_signal is not None, now >= limits.deadline, now >= next_save
                )
                if signalled:
                    raise Stopped(world.stop_signal or "a signal to another rank")
                if update is None or self.step == course.steps:
                    continue
                if over_budget:
                    raise Stopped(f"{limits.deadline_flag} reached")
                if clock_says_save or self._is_due(limits.save_every):
                    self._start_save()
                    next_save = time.monotonic() + limits.save_seconds
                self._evaluate(evaluations)

    def _is_due(self, every: int, at_start: bool = False) -> bool:
        return every > 0 and (self.step > 0 or at_start) and (self.step % every == 0 or self.step == self.course.steps)

    def _evaluate(self, evaluations: Sequence[Evaluation]) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for evaluation in (each for each in evaluations if self._is_due(each.every, each.at_start)):
            self._journal.catch_up()
            try:
                with self.world.patience():
                    line = evaluation.measure(self.step)
                self._journal.write({"step": self.step, **line})
                figures |= line
            except Stopped:
                raise
            except Exception as error:  # a figure is worth less than the run
                say(f"warning: no {evaluation.key} at step {self.step}: {first_line(error)}")
            self._journal.restart_clock()
        return figures

    def _start_save(self) -> None:
        self._journal.catch_up()  # so that no save holds a step that the metrics lack
        if failure := self._saver.wait():
            say(f"warning: step {self._saved_step} was not saved: {failure}. The save before it stands.")
            self._saved_step = -1
        if self._saved_step != self.step:
            self._saver.start(self.step, self.optimizer, training_seconds=self._journal.seconds)
            self._saved_step = self.step
        gc.collect()
        self._journal.restart_clock()

    def _save_now(self) -> None:
        self._start_save()
        if failure := self._saver.wait():
            raise RunError(f"Step {self.step} was not saved: {failure}. The save before it stands.")

    def _save_model(self) -> None:
        self._start_save()
        weights = self.optimizer.master_weights()
        training = {"steps": self.step, "total_batch_size": self.course.batch}

        def write() -> None:
            if not all(weight.isfinite().all() for weight in weights.values()):
                raise RunError("The last update left weights that are not finite. Lower the rates.")
            save_model(self.folder / "model", self.model.config, weights, self.tokenizer, training)

        self.world.on_main(write)
        say(f"Saved {self.folder / 'model'} after {duration(self._journal.seconds)} of training.")
        self._save_now()
