"""What a run makes of each step's figures: a line of `metrics.jsonl`, the live display, and a verdict on its health.

Reading a loss means waiting for the GPU, which would then idle until the host had queued more work. So each
step is read one step late, when its result has long arrived.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from torch import Tensor

from nanochat.kernels.inspection import LayerGauge
from nanochat.model.config import Role, count
from nanochat.model.layers import Transformer, declared_parameters
from nanochat.run.branch import advice_on_divergence
from nanochat.run.pretrain_inputs import Yardstick
from nanochat.runtime.console import Diverged, UserError, duration, say
from nanochat.runtime.files import finite
from nanochat.runtime.hardware import Instant, peak_flops, peak_memory, seconds_compiling
from nanochat.runtime.logbook import running_command
from nanochat.runtime.workspace import METRICS, MetricsFile, rewind_metrics
from nanochat.runtime.world import World
from nanochat.train.loop import SupervisedSteps, Update

BLOWN_UP = 3.0  # nats above the run's best level: the right tokens have become twenty times less likely
WRECKED = 1.5  # times the loss of both the start and chance, which no noisy last step reaches
SPIKE = 0.5  # nats above all recent losses, at the least
ALARM_STEPS = 3  # in a row, after which trouble is named
ONSET_STEPS = 10  # that a spike may take to build up
USUAL_STEPS, FEWEST_USUAL = 100, 20  # before those, which show how much the loss varies
LEVEL_STEPS = 5  # a loss counts as a level once the run has kept to it for so long
PATIENCE = 20  # bad steps in a row, after which more would only waste money
FEWEST_TO_LEARN = 50  # steps, in which any healthy run leaves chance behind
BAD_LUCK = 1e-5  # a chance too small to be the explanation


def to_host(figure: Any) -> Any:
    return figure.to("cpu", non_blocking=True) if isinstance(figure, Tensor) else figure


def announce_epoch(source: SupervisedSteps, step: int) -> None:
    before, now = (max(1, math.ceil(source.rows_before(at) / len(source.rows))) for at in (step - 1, step))
    if now > before and (before < 10 or now.bit_length() > before.bit_length()):  # ever more rarely
        say(f"Epoch {now} starts at step {step}: the model has seen all the rows before.")


def flop_counter(model: Transformer, source: object) -> Callable[[int | None], int]:
    """Rollouts and pairs come in every length, so their attention is counted as that of a short row."""
    row_length = source.rows.context if isinstance(source, SupervisedSteps) else min(512, model.config.context)
    matrices = (weight for _, weight, declaration in declared_parameters(model) if declaration.role == Role.MATRIX)
    frozen = count(model.config).of([Role.MATRIX]) - sum(each.numel() for each in matrices if each.requires_grad)
    return cache(partial(count(model.config).flops, row_length, frozen=frozen))


@dataclass
class StepLogger:
    folder: Path  # the run's
    world: World
    steps: int
    flops_per_token: Callable[[int | None], int]  # of a step with so many classes, or with the whole vocabulary
    show: Callable[[int, str], None]
    times: dict[str, float]  # training_seconds and compile_seconds, over all restarts
    watch: "Watch"
    gauge: LayerGauge
    yardstick: Yardstick | None
    saves: Callable[[], list[int]]  # that are kept, for an alarm's advice

    def __post_init__(self) -> None:
        self._file = MetricsFile(self.folder / METRICS)
        self._peak_flops = peak_flops(self.world.device)
        self._unread: tuple[Update, Instant, Instant, float] | None = None
        self._recent_seconds: list[float] = []
        self._began, self._compiled = Instant(self.world.device), seconds_compiling()

    def rewind(self, step: int) -> dict[str, Any]:
        """To where the run resumes. Returns what was measured at that step."""
        figures: dict[str, Any] = {}
        for line in self.world.on_main(lambda: rewind_metrics(self.folder / METRICS, step)):
            self._follow(line)
            if "layers" in line:
                self.gauge.history[line["step"]] = line["layers"]
            if line["step"] == step:
                figures |= line
        return figures

    def restart_clock(self) -> None:
        """Call it after a pause, so that saving and evaluating do not count as training."""
        self._began, self._compiled = Instant(self.world.device), seconds_compiling()

    def record(self, update: Update) -> None:
        self.gauge.end(update.step)
        figures = {name: to_host(figure) for name, figure in update.figures.items()}
        update = update._replace(loss=to_host(update.loss), figures=figures)
        began, compiled = self._began, self._compiled
        self.restart_clock()
        self._read()
        self._unread = update, began, self._began, self._compiled - compiled

    def write(self, line: dict[str, Any]) -> None:
        if self.world.is_main:
            self._file.append(line)

    def catch_up(self) -> None:
        """Bring every step so far to the disk. Raises, on all ranks alike, if a loss is not finite."""
        self._read()
        if self.world.is_main:
            self._file.flush()

    def _read(self) -> None:
        if self._unread is None:
            return
        (update, began, ended, compiling), self._unread = self._unread, None
        seconds = ended.seconds_since(began)
        loss = float(update.loss)
        if not math.isfinite(loss):
            raise self._diverged(f"The loss is {loss} at step {update.step}")
        self.times["training_seconds"] += max(0.0, seconds - compiling)
        self.times["compile_seconds"] += compiling
        figures = {name: each.item() if isinstance(each, Tensor) else each for name, each in update.figures.items()}
        speed = update.tokens / seconds
        flops_per_second = self.flops_per_token(update.figures.get("classes")) * speed
        line = {
            "step": update.step,
            "loss": loss,
            "tokens_per_second": speed,
            "flops_per_second": flops_per_second,
            "rate_scale": update.settings.lr_scale,
            **self.times,
            "peak_memory": peak_memory(self.world.device),
            **{name: finite(each) for name, each in figures.items()},
        }
        usage = f"{flops_per_second / 1e9:,.0f} GFLOP/s"  # where we know no peak
        if self._peak_flops:
            line["mfu"] = flops_per_second / (self._peak_flops * self.world.size)
            usage = f"{line['mfu']:.0%} MFU"
        self._recent_seconds = [*self._recent_seconds[-20:], seconds]
        typical = sorted(self._recent_seconds)[(len(self._recent_seconds) - 1) // 2]  # the first step compiles
        left = duration(typical * (self.steps - update.step))
        more = "".join(f"{name} {each:{'.4g' if isinstance(each, float) else ''}}, " for name, each in figures.items())
        self.show(update.step, f"loss {loss:.4f}, {more}{speed:,.0f} tok/s, {usage}, {left} left")
        self._follow(line)
        self.write(line | self._look_closer(update.step))
        self.require_health()

    def _follow(self, line: dict[str, Any]) -> None:
        self.watch.add(line)
        if self.yardstick:
            self.yardstick.add(line)

    def _look_closer(self, step: int) -> dict[str, Any]:
        """What only some steps' lines have. The other ranks are asked nothing."""
        alarm, more = self.watch.alarm, dict[str, Any]()
        with self.gauge.at_no_risk():
            if sizes := self.gauge.read(step):
                more["layers"] = sizes
        if self.yardstick and (reference := self.yardstick.compare(step)):
            more["reference"] = reference
        if alarm and alarm.named == step and self.world.is_main:
            with suppress(UserError, OSError):  # it reads the run's folder, whose loss a save will report
                logged, told = self.explain(alarm.kind, step, f"{alarm.what}, from step {alarm.began} on.")
                say(f"warning: {told if running_command() else logged['message']}")  # a trial cannot be branched
                more |= logged
        return more

    def explain(self, kind: str, step: int, what: str) -> tuple[dict[str, Any], str]:
        """Adds where the trouble began and the way back to before it. Returns what to log, and what to say."""
        began = None if self.watch.began == math.inf else int(self.watch.began)  # a NaN gives no warning
        part, where = self.gauge.origin(began, self.watch.best_step) if began else (None, "")
        outlook = "If the hardware was at fault, the same command resumes." if kind == "ruin" else "It may yet heal."
        message = " ".join(filter(None, [what, where, outlook]))
        sound_saves = [save for save in self.saves() if save <= self.watch.last_good_step]
        advice, command = advice_on_divergence(self.folder, sound_saves)
        line = {"step": step, "alarm": kind, "began": began, "part": part, "message": message, "advice": advice}
        return line, f"{message} {advice}" + (f"\nThe whole command: {command}" if command else "")

    def require_health(self, at_the_end: bool = False) -> None:
        if verdict := self.watch.verdict(at_the_end):
            raise self._diverged(verdict)

    def _diverged(self, what: str) -> Diverged:
        error = Diverged(f"{what}, so the run stops; its last save is untouched.")
        error.echo = not self.world.is_main
        return error


class Alarm(NamedTuple):
    kind: str  # "spike" or "collapse"
    began: int  # the first step whose figures show it
    named: int  # the step at which it was sure
    what: str


@dataclass(kw_only=True)
class Watch(ABC):
    """Tells a ruined run from a noisy one. Capped logits keep a ruined model's loss finite, so no NaN gives it away.

    One bad step means nothing. A few in a row raise an alarm, and the run goes on, since a spike may heal. It is
    ruined only if it stays bad for long, or ends so.
    """

    steps: int = 0  # that it has seen
    step: int = 0  # the last of them
    best_step: float = math.inf  # the last at which the loss reached a new low
    alarm: Alarm | None = None  # the latest
    calm_steps: int = PATIENCE  # since there was cause for one. Trouble that flares up again is not named twice
    bad_steps: int = 0  # in a row, up to the last
    most_bad_steps: int = 0
    val_bpb: dict[int, float] = field(default_factory=dict)  # by step

    @property
    def began(self) -> float:
        """The first step of the trouble that the run is in, or may be getting into."""
        named = self.alarm.began if self.alarm and self.calm_steps < PATIENCE else math.inf
        return min(named, self.step + 1 - odd if (odd := self._odd_steps()) else math.inf)

    @property
    def last_good_step(self) -> float:
        """The last update after which the weights may be sound. A step's figures are of the weights before it."""
        return self.began - 2

    def saves_to_keep(self, saves: list[int]) -> set[int]:
        """The last before the latest alarm, and the last before any trouble that may be beginning."""
        limits = {self.last_good_step, self.alarm.began - 2 if self.alarm else math.inf} - {math.inf}
        return {max(good) for limit in limits if (good := [step for step in saves if step <= limit])}

    def add(self, line: dict[str, Any]) -> None:
        """A line of metrics: a step's, or an evaluation's."""
        if "val_bpb" in line:
            self.val_bpb[self.steps] = line["val_bpb"]
        if "loss" in line:
            self.steps, self.step = self.steps + 1, line.get("step", self.step + 1)
            self.bad_steps = self.bad_steps + 1 if self._is_bad(line) else 0
            self.most_bad_steps = max(self.most_bad_steps, self.bad_steps)
            trouble = self._trouble()
            if trouble and self.calm_steps >= PATIENCE:
                self.alarm = Alarm(trouble[0], int(self.began), self.step, trouble[1])
            self.calm_steps = 0 if trouble else self.calm_steps + 1

    @abstractmethod
    def _is_bad(self, line: dict[str, Any]) -> bool: ...

    def _odd_steps(self) -> int:
        return self.bad_steps

    @abstractmethod
    def _trouble(self) -> tuple[str, str] | None:
        """The kind of alarm for which there is cause now, and a description."""

    def _has_lasted(self, at_the_end: bool) -> bool:
        return self.bad_steps >= (min(LEVEL_STEPS, max(3, self.steps - 1)) if at_the_end else PATIENCE)

    @abstractmethod
    def verdict(self, at_the_end: bool) -> str:
        """What has gone wrong, if anything."""


@dataclass
class LossWatch(Watch):
    chance: float  # the loss of a model that finds all tokens equally likely
    first: float = math.inf
    best: float = math.inf  # the first loss, or the lowest level since
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=LEVEL_STEPS))
    history: deque[float] = field(default_factory=lambda: deque(maxlen=2 * USUAL_STEPS + ONSET_STEPS))
    was_sampled: bool = False

    @property
    def began(self) -> float:
        return min(super().began, self.step + 1 if self._is_wrecked() else math.inf)

    def _usual(self) -> tuple[float, float]:
        """The highest loss of late, and the limit above which one is a spike: the noisier the run, the further off.
        The first half of a young run does not count, since its loss was still falling."""
        is_young = len(self.history) < 2 * FEWEST_USUAL + ONSET_STEPS  # too young for its noise to be known
        earlier = [*self.history][: -ALARM_STEPS if is_young else -ONSET_STEPS]
        usual = earlier[len(earlier) // 2 :] or [math.inf]
        return max(usual), max(usual) + (BLOWN_UP if is_young else max(SPIKE, max(usual) - median(usual)))

    def _odd_steps(self) -> int:
        top, limit = self._usual()
        risen = list(takewhile(lambda loss: loss > top, reversed(self.history)))
        return max(self.bad_steps, len(risen) if risen and risen[0] > limit else 0)

    def _trouble(self) -> tuple[str, str] | None:
        (top, limit), last = self._usual(), [*self.history][-ALARM_STEPS:]
        is_sudden = self.bad_steps >= ALARM_STEPS and median(last) > max(0.9 * self.chance, top + 2 * SPIKE)
        if is_sudden or self.bad_steps >= PATIENCE // 2:
            figures = f"it reached {max(last):.2f}, its best was {self.best:.2f}, and guessing gives {self.chance:.2f}"
            return "collapse", f"The loss has blown up, or collapsed to chance ({figures})"
        if min(last) > limit:
            return "spike", f"The loss has spiked (it reached {max(last):.2f}, and had stayed under {top:.2f})"
        return None

    def _is_wrecked(self) -> bool:
        """Only validation sees the last update. A token has at least a byte, so it gives a floor for the loss."""
        start, end = (self.val_bpb.get(step, 0) * math.log(2) for step in (0, self.steps))
        return max([*list(self.recent)[-1:], end]) > WRECKED * max(start, self.first, self.chance)

    def _is_bad(self, line: dict[str, Any]) -> bool:
        loss = line["loss"]
        if self.steps == 1 or ("classes" in line and not self.was_sampled):  # stored losses may be of a biased sample
            self.first = self.best = loss
            self.recent.clear()
        if self.was_sampled != ("classes" in line):
            self.history.clear()
        self.was_sampled = "classes" in line
        self.recent.append(loss)
        self.history.append(loss)
        if max(self.recent) <= self.best:
            self.best, self.best_step = max(self.recent), self.step
        return max(loss, fmean([*self.recent][-2:])) > self._limit()  # a loss may also swing wildly up and down

    def _limit(self) -> float:
        if self.steps <= LEVEL_STEPS:  # it may still be warming up
            return self.best + BLOWN_UP
        if self.best < 0.9 * self.chance:  # it has learned, and must not give nearly all of that back
            return self.best + min(BLOWN_UP, 0.8 * (self.chance - self.best))
        return 1.02 * max(self.best, self.chance)

    def verdict(self, at_the_end: bool) -> str:
        had_time = self.steps > FEWEST_TO_LEARN or self.most_bad_steps >= LEVEL_STEPS or self.best < 0.95 * self.chance
        if self._has_lasted(at_the_end):
            what = f"has blown up, or collapsed to chance, for the last {self.bad_steps} steps"
        elif at_the_end and self._is_wrecked():
            what = "has blown up by the end, to far worse than guessing"
        elif at_the_end and had_time and min(self.recent) > 0.98 * max(self.first, self.chance):
            what = f"is no better than chance after {self.steps} steps"
        else:
            return ""
        figures = f"it is {self.recent[-1]:.2f}, its best was {self.best:.2f}, and guessing gives {self.chance:.2f}"
        if self.steps in self.val_bpb:
            figures += f"; val_bpb is {self.val_bpb[self.steps]:.2f}"
        return f"The loss {what} ({figures})"


def chance_of_so_few(hits: float, tries: float, share: float) -> float:
    """Chernoff's bound, if each try hits with the probability `share`."""
    if hits >= share * tries or share == 1:
        return 1.0
    outcomes = (hits, share), (tries - hits, 1 - share)
    return math.exp(-sum(seen * math.log(seen / (tries * chance)) for seen, chance in outcomes if seen))


@dataclass
class RewardWatch(Watch):
    """RL's loss says nothing of its health. A ruined model's rollouts earn the least, but for a rare lucky one."""

    questions: int  # a step
    lowest: float = math.inf
    highest: float = -math.inf
    history: list[tuple[float, float]] = field(default_factory=list)  # each step's reward, and its share of ties

    def _is_bad(self, line: dict[str, Any]) -> bool:
        reward, tied = line["reward"], line["tied"]
        self.lowest, self.highest = min(self.lowest, reward), max(self.highest, reward)
        self.bad_steps = len(list(takewhile(self._is_low, reversed(self.history))))  # the range may have grown
        self.history.append((reward, tied))
        return self._is_low((reward, tied))

    def _is_low(self, step: tuple[float, float]) -> bool:
        reward, tied = step
        return tied > 1 / 2 and reward - self.lowest <= (self.highest - self.lowest) / 10

    def verdict(self, at_the_end: bool) -> str:
        return trouble[1] if self._has_lasted(at_the_end) and (trouble := self._trouble()) else ""

    def _trouble(self) -> tuple[str, str] | None:
        if self.bad_steps < ALARM_STEPS:
            return None
        # On a hard task such steps are common. So: could luck have left them so few problems that went better?
        better = [max(1 - tied, min(1, reward - self.lowest)) * self.questions for reward, tied in self.history]
        if chance_of_so_few(sum(better[-self.bad_steps :]), sum(better), self.bad_steps / self.steps) > BAD_LUCK:
            return None
        return (
            "collapse",
            f"The reward has collapsed: it has been about {self.lowest:.2f} for the last {self.bad_steps} steps",
        )
