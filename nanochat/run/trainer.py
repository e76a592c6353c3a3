"""What happens between the steps of a run: this file decides when to save, stop and evaluate. How a save is written,
a step logged or a fault mended is in `saves.py`, `step_log.py` and `recovery.py`.

The ranks vote after every micro-batch on whether to stop or save, so they always do either at the same step.
"""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from nanochat.kernels.accelerate import Kernels, accelerate
from nanochat.kernels.fp8_delayed import DelayedScaling, DelayedScalingOptimizer
from nanochat.kernels.inspection import LayerGauge
from nanochat.model.layers import Transformer
from nanochat.optim.plain import StepSettings
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.remote.store import allowed_seconds
from nanochat.run.pretrain_inputs import yardstick_for
from nanochat.run.recovery import FAILED_REWARD, change_to_dynamic_scaling, store_reward
from nanochat.run.saves import RunModels, Saver, model_writer, when_there_is_room
from nanochat.run.settings import PretrainSettings, TrainingSettings
from nanochat.run.step_log import LossWatch, StepLogger, Watch, announce_epoch, flop_counter
from nanochat.run.uploader import Uploader, open_copy
from nanochat.runtime.console import Diverged, RunError, Stopped, duration, first_line, progress, say
from nanochat.runtime.logbook import begin_work, earlier_gpu_seconds
from nanochat.runtime.wandb_mirror import mirror_to_wandb
from nanochat.runtime.world import World, catch_stop_signals
from nanochat.tasks.questions import RewardError
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.loop import SupervisedSteps, Update


class StepSource(Protocol):
    """What a run learns from, and for how long: `SupervisedSteps`, `RLSteps` or `DPOSteps`."""

    @property
    def steps(self) -> int: ...

    @property
    def batch(self) -> int: ...  # tokens a step, which later runs take over from the model folder

    @property
    def schedule(self) -> Callable[[int], StepSettings]: ...

    def example(self) -> list[int]: ...  # tokens of the kind that it learns from, and always the same


@dataclass(frozen=True)
class Evaluation:
    key: str  # of the metrics line that `measure` returns
    every: int  # steps, and once at the end; -1 for never
    measure: Callable[[int], dict[str, Any]]
    at_start: bool = False  # before the first update too
    is_score: bool = True  # a run is not finished without it


class Deadline(NamedTuple):
    at: float  # on the monotonic clock
    flag: str  # that set it


def deadline_of(settings: TrainingSettings, world: World) -> Deadline:
    """When the run's time or money will be spent."""
    allowances = [(math.inf, "")]
    if settings.max_minutes:
        allowances.append((settings.max_minutes * 60, "--max-minutes"))
    if settings.max_cost and settings.price:
        allowances.append((settings.max_cost / settings.price * 3600 / world.size, "--max-cost"))
    if settings.budget and settings.price:
        spent = world.on_main(lambda: earlier_gpu_seconds(settings.folder))
        allowances.append(((settings.budget / settings.price * 3600 - spent) / world.size, "--budget"))
    seconds, name = min(allowances)
    return Deadline(world.started + seconds, name)


@dataclass
class Trainer:
    """A model with all that the loop needs to train it on this machine."""

    settings: TrainingSettings
    world: World
    model: Transformer
    tokenizer: Tokenizer
    optimizer: ShardedOptimizer
    kernels: Kernels
    device_batch_size: int
    deadline: Deadline
    notes: dict[str, Any]  # to store with its models
    compile_seconds: float  # spent on equipping it
    has_fixed_rows: bool  # otherwise it trains uncompiled, since each length would compile again
    step: int = 0  # updates finished

    def fast_model(self) -> Transformer:
        """The copy that trains."""
        return accelerate(self.model, self.kernels if self.has_fixed_rows else self.kernels.for_inference())

    def is_over_budget(self) -> bool:
        """A limit for each attempt allows one step, so that each gets further. A budget for all of them does not."""
        return self.deadline.flag == "--budget" and self.world.any(time.monotonic() >= self.deadline.at)[0]

    @property
    def unfit_layers(self) -> list[str]:
        """Those for which fp8's delayed scales keep failing."""
        is_delayed = isinstance(self.kernels.fp8, DelayedScaling)
        return self.optimizer.unfit if is_delayed and isinstance(self.optimizer, DelayedScalingOptimizer) else []

    @contextmanager
    def resume(
        self, source: StepSource, evaluations: Sequence[Evaluation] = (), watch: Watch | None = None
    ) -> Iterator["Training"]:
        """Around the loop. Before it, loads the last save, if any. After it, writes `model/` and evaluates that.
        If it is stopped, saves."""
        watch = watch or LossWatch(math.log(self.model.config.vocab_size))
        with ExitStack() as held:
            training = Training(self, source, evaluations, watch, held)
            with training.saving_if_stopped(), training.from_start_to_end():
                yield training


class Training:
    """The time from a run's last save to its end or its next stop. What it opens is `held` until then."""

    def __init__(
        self, trainer: Trainer, source: StepSource, evaluations: Sequence[Evaluation], watch: Watch, held: ExitStack
    ) -> None:
        settings, world, folder = trainer.settings, trainer.world, trainer.settings.folder
        self._trainer, self._world, self._folder = trainer, world, folder
        self._source, self._evaluations, self._watch = source, evaluations, watch

        self._saver = Saver(folder / "state", world, settings.keep_saves, getattr(source.schedule, "decay_start", 0))
        times = self._saver.resume(trainer.optimizer, source.steps)
        times["compile_seconds"] += trainer.compile_seconds
        self._first_step = trainer.step = self._saver.step
        self._next_save = time.monotonic() + 60 * settings.save_minutes

        begin_work(steps=source.steps)
        if isinstance(source, SupervisedSteps):
            begin_work(epoch_steps=len(source.rows) / source.rows_per_step)
        gauge, yardstick = LayerGauge(trainer.model, trainer.optimizer, source.example), None
        held.callback(gauge.close)
        if isinstance(settings, PretrainSettings) and settings.recipe and world.is_main:
            yardstick = yardstick_for(settings, trainer.model.config, source.batch)
        flops = flop_counter(trainer.model, source)
        show = held.enter_context(progress("step", source.steps, self.step))
        self._logger = StepLogger(folder, world, source.steps, flops, show, times, watch, gauge, yardstick, self._saves)
        self.figures = self._logger.rewind(self.step)  # measured at the step that it resumes from, and later at the end

        signals = held.enter_context(catch_stop_signals(world))
        self._check_wandb: Callable[[], None] = lambda: None
        if settings.wandb and world.is_main:
            self._check_wandb = held.enter_context(mirror_to_wandb(folder, settings.wandb))
        self._uploader = None
        if settings.remote:
            copy = open_copy(settings.remote, folder, world)
            self._uploader = Uploader(copy, world, self._saver, allowed_seconds(settings), signals)

        adapted = vars(settings)["model"] if getattr(settings, "lora_rank", None) else None
        notes = {"total_batch_size": source.batch} | trainer.notes
        write = model_writer(trainer.model, trainer.tokenizer, notes, adapted)
        self._models = RunModels(folder, world, trainer.optimizer, write, source.steps, may_get_worse(settings, source))
        held.callback(self._saver.abandon)
        held.callback(self._models.wait)
        self._while_stepping = ExitStack()

    @property
    def step(self) -> int:
        return self._trainer.step

    def steps_left(self) -> Iterable[int] | None:
        """They end early if fp8 must change its scaling. The next call does that, and the loop begins again."""
        trainer = self._trainer
        if self.step == self._source.steps:
            return None
        if trainer.unfit_layers:
            self._start_save()
            with self._world.patience():
                assert isinstance(self._source, SupervisedSteps)  # no other has fp8
                change_to_dynamic_scaling(trainer, self._source.rows.context)
        return takewhile(lambda _: not trainer.unfit_layers, range(self.step, self._source.steps))

    def after(self, update: Update | None) -> None:
        """Logs it, and does what is due. Between two micro-batches there is no update, and it can only stop."""
        if update is not None:
            if self.step == self._first_step:  # the first step, which compiles the optimizer, is over
                self._while_stepping.enter_context(self._world.patience(False))
            self._trainer.step = update.step
            self._logger.record(update)
            self._check_wandb()
        self._stop_save_or_evaluate(mid_step=update is None)
        if update is not None and self.step < self._source.steps:
            self._begin_step()

    @contextmanager
    def from_start_to_end(self) -> Iterator[None]:
        owed = [evaluation for evaluation in self._evaluations if evaluation.key not in self.figures]
        if self.step == self._source.steps:
            yield
        else:
            if self._trainer.is_over_budget():
                raise Stopped("--budget reached")
            self._models.offer(self.step, self.figures)
            self._evaluate(owed)  # a kill may have come between this step's save and its evaluation
            with collector_paused(), self._while_stepping:
                self._logger.restart_clock()
                self._begin_step()
                yield
            owed, self.figures = list(self._evaluations), {}
        self._logger.catch_up()
        self._logger.require_health(at_the_end=True)
        self._save_the_end()  # before the last evaluation, which may fail
        self.figures |= self._evaluate(owed)
        self._require_scores(owed, self.figures)
        self._logger.require_health(at_the_end=True)  # now with the last update's score
        self.figures |= self._models.conclude(self.figures)
        if self._uploader and not self._uploader.finish():
            raise Stopped(self._world.stop_signal or self._uploader.reason)
        self.figures |= self._logger.times

    @contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        world, folder = self._world, self._folder
        try:
            try:
                yield
            except Stopped as cause:
                raise self._stop(str(cause)) from None
        except RewardError:  # all ranks raise it together, and between two updates
            when_there_is_room(world, folder, self._save_now)
            world.on_main(lambda: store_reward(folder, FAILED_REWARD))
            self._upload(everything=True)
            raise
        except Diverged as error:
            self._saver.wait()
            line, told = world.on_main(partial(self._logger.explain, "ruin", self.step, str(error)))
            if not line.items() <= self.figures.items():  # a ruined run's command may be repeated
                self._logger.write(line)
            error.args = (told,)
            raise

    def _begin_step(self) -> None:
        self._logger.gauge.begin(self.step + 1)
        if isinstance(self._source, SupervisedSteps):
            announce_epoch(self._source, self.step + 1)

    def _saves(self) -> list[int]:
        return self._saver.kept(step for step in [*self._saver.steps, self._saver.step] if step > 0)

    def _stop_save_or_evaluate(self, mid_step: bool) -> None:
        world, settings, deadline = self._world, self._trainer.settings, self._trainer.deadline
        uploader, now = self._uploader, time.monotonic()
        signalled, over_budget, clock_says_save, saving, uploading, remote_is_gone = world.any(
            world.stop_signal is not None,
            now >= deadline.at,
            now >= self._next_save,
            self._saver.busy,
            bool(uploader and uploader.busy),
            bool(uploader and uploader.has_given_up),
        )
        if not saving:
            self._wait_for_save()
            if uploader and not uploading:
                uploader.advance()
        if signalled:
            raise Stopped(world.stop_signal or "a signal to another rank")
        if uploader and remote_is_gone:
            raise Stopped(uploader.reason)
        if mid_step or self.step == self._source.steps:
            return
        if over_budget:
            raise Stopped(f"{deadline.flag} reached")
        clock_says_save = clock_says_save and not self._watch.bad_steps  # it would replace a good save
        if clock_says_save or self._is_due(settings.save_every) or self.step == self._saver.decay_start:
            self._start_save()
            self._next_save = time.monotonic() + 60 * settings.save_minutes
        self._evaluate(self._evaluations)

    def _is_due(self, every: int, at_start: bool = False) -> bool:
        is_last = self.step == self._source.steps
        return every > 0 and (self.step > 0 or at_start) and (self.step % every == 0 or is_last)

    def _evaluate(self, evaluations: Sequence[Evaluation]) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for evaluation in (each for each in evaluations if self._is_due(each.every, each.at_start)):
            self._logger.catch_up()
            try:
                with self._world.patience():
                    line = evaluation.measure(self.step)
                self._logger.write({"step": self.step, **line})
                self._watch.add(line)
                figures |= line
                self._models.offer(self.step, line)
            except (Stopped, RewardError):
                raise
            except Exception as error:  # a figure is worth less than the run
                say(f"warning: no {evaluation.key} at step {self.step}: {first_line(error)}")
            self._logger.restart_clock()
        return figures

    def _require_scores(self, evaluations: Sequence[Evaluation], figures: dict[str, Any]) -> None:
        due = [each.key for each in evaluations if each.is_score and self._is_due(each.every)]
        lacking = [key for key in due if key not in figures]
        if self._world.any(bool(lacking))[0]:
            self._upload(everything=True)
            error = RunError(
                f"{self._folder / 'model'} is trained and saved, but has no {' or '.join(lacking or due)}. Mend the "
                "cause above and run the same command again, which will only measure. Or turn that evaluation off."
            )
            error.echo = not self._world.is_main
            raise error

    def _start_save(self) -> None:
        self._logger.catch_up()  # so that no save holds a step that the metrics lack
        self._models.wait()
        self._wait_for_save()
        if self._saver.step != self.step:
            if self._uploader:
                self._uploader.note_lag(self.step)
            self._saver.pin(self._watch.saves_to_keep(self._saver.steps))
            in_use = self._uploader.in_use if self._uploader else []
            self._saver.start(self.step, self._trainer.optimizer, self._logger.times, in_use)
        gc.collect()
        self._logger.restart_clock()

    def _wait_for_save(self) -> None:
        if failure := self._saver.wait():
            say(f"warning: {failure}")

    def _save_now(self) -> None:
        self._start_save()
        if failure := self._saver.wait():
            raise RunError(failure)

    def _upload(self, everything: bool = False) -> None:
        if self._uploader:
            self._uploader.finish(everything)

    def _save_the_end(self) -> None:
        self._start_save()
        when_there_is_room(self._world, self._folder, lambda: self._models.save(self.step))
        say(f"Saved {self._folder / 'model'} after {duration(self._logger.times['training_seconds'])} of training.")
        when_there_is_room(self._world, self._folder, self._save_now)

    def _stop(self, cause: str) -> Stopped:
        """The state comes first: a node that is being taken away may have no time for more."""
        when_there_is_room(self._world, self._folder, self._save_now)
        self._upload()
        message = f"{cause} at step {self.step} of {self._source.steps}."
        if 0 < self.step < self._source.steps:
            try:
                self._models.save(self.step)
                message += f" The unfinished model is in {self._folder / 'model'}."
            except RunError as error:
                say(f"warning: {error}")
        self._upload(everything=True)
        more = " with a higher --budget" if cause.startswith("--budget") else ""
        stop = Stopped(f"{message} Run the same command{more} to go on.")
        stop.echo = not self._world.is_main
        return stop


def may_get_worse(settings: TrainingSettings, source: StepSource) -> bool:
    """A new model that reads each row once cannot overfit. Each validation would write a `best/` for nothing."""
    if isinstance(settings, PretrainSettings) and isinstance(source, SupervisedSteps) and not settings.init:
        return source.rows_before(source.steps) > len(source.rows)
    return True


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector pauses one rank at a random step, and all wait for it. We collect at saves.

    Its settings are put back afterwards, since this process may be a notebook."""
    with ExitStack() as restore:
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        if not gc.get_freeze_count():  # so that collecting passes over all that exists by now
            gc.freeze()
            restore.callback(gc.unfreeze)
        yield
