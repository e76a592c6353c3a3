"""A look inside a run: sizes by layer, the layer where trouble began, and a published curve to hold the loss against.

Now and then a step is measured. One fixed piece of text goes through a copy of the model, and the optimizer shows each
update as it makes it. The figures stay on the device and are read a step late, as the loss is. They are worth less than
the run, so a failure here is only a warning.

A model's parts are its "embeddings", its layers by number, its "head", and "other" for the few weights that are left.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.kernels.inspection import observe
from nanochat.model.config import TABLES, ModelConfig, Role
from nanochat.model.layers import Transformer, declared_parameters
from nanochat.optim.sharded import Bucket, ShardedOptimizer, length, unwatched
from nanochat.run.branch import advice_on_divergence
from nanochat.run.settings import TrainingSettings
from nanochat.run.step_log import Watch, finite
from nanochat.runtime.console import UserError, first_line, is_main_process, listed, say
from nanochat.runtime.logbook import running_command
from nanochat.runtime.workspace import OutputDir
from nanochat.train.recipes import REFERENCE, Reference

MEASURE_EVERY = 100  # steps. Before the first hundred, when sizes change fastest, at each power of two
EXAMPLE_TOKENS = 256
NOTABLE = 2.0  # times: sizes also grow in a healthy run

Sizes = dict[str, dict[str, float | None]]  # by measure, and then by part


def is_measured(step: int) -> bool:
    return step % MEASURE_EVERY == 0 or (step < MEASURE_EVERY and step.bit_count() == 1)


def part_of(name: str, role: Role) -> str:
    if role in TABLES or "embedding" in name:  # by name too, for a tied table and for LoRA's rows
        return "embeddings"
    if layer := re.match(r"blocks\.(\d+)\.", name):
        return layer[1]
    return "head" if name.startswith("head.") else "other"


def root_mean_square(x: Tensor) -> Tensor:
    return length(x) / math.sqrt(x.numel())


class LayerGauge:
    """Every rank calls `begin` before a step and `end` after it."""

    def __init__(self, model: Transformer, optimizer: ShardedOptimizer, example: Callable[[], Sequence[int]]) -> None:
        self._model, self._optimizer, self._world, self._example = model, optimizer, optimizer.world, example
        trained = (each for each in declared_parameters(model) if each[1].requires_grad)
        self._part = {name: part_of(name, declaration.role) for name, _, declaration in trained}
        self._parts = list(dict.fromkeys(self._part.values()))
        # For each part, over this rank's share: the sums of squares of the gradient, the update and the weights.
        self._squares = torch.zeros(len(self._parts), 3, device=self._world.device)
        self._activations: Callable[[], Sizes] = dict
        self._unread: dict[int, tuple[Callable[[], Sizes], Callable[[], Tensor]]] = {}
        self._has_warned = False
        self.history: dict[int, Sizes] = {}  # by step

    def begin(self, step: int) -> None:
        if is_measured(step):
            self._activations = self._measure_activations()
            self._squares.zero_()
            self._optimizer.watch = self._measure_update

    def end(self, step: int) -> None:
        if is_measured(step):
            self.close()
            # Even a rank whose measuring failed takes part, so that none is left waiting.
            self._unread[step] = self._activations, self._world.to_host(self._world.sum(self._squares.clone()))

    def close(self) -> None:
        self._optimizer.watch = unwatched

    def read(self, step: int) -> Sizes | None:
        if step not in self._unread:
            return None
        activations, squares = self._unread.pop(step)
        gradient, update, weights = squares().sqrt().unbind(dim=1)
        self.history[step] = activations() | {
            "gradient": by_part(self._parts, gradient),
            "update": by_part(self._parts, update / weights.clamp(min=1e-30)),
        }
        return self.history[step]

    def origin(self, began: int, best_step: float) -> tuple[str | None, str]:
        """The part where trouble began, and a sentence. If nothing has changed of late, it may have been building up
        since the loss stopped falling. This does wait for the device."""
        found: tuple[str | None, str] = None, ""
        with self.at_no_risk():
            now = self._measure_activations()()
            for limit in began, min(began, best_step):
                if not found[0] and (step := max((step for step in self.history if step < limit), default=0)):
                    found = first_to_change(self.history[step], now, step)
        return found

    def _measure_activations(self) -> Callable[[], Sizes]:
        """All ranks have the same weights, so one is enough."""
        if self._world.is_main:
            with self.at_no_risk(), torch.no_grad():
                tokens = self._world.to_device(torch.tensor(self._example()[:EXAMPLE_TOKENS]))
                seen = observe(self._model, tokens, root_mean_square, Tensor.max)
                logits = F.linear(seen.final[::8], self._model.head_weight)  # before the cap, which hides their growth
                residuals = self._world.to_host(torch.stack([*seen.residuals, root_mean_square(logits)]))
                scores = self._world.to_host(torch.stack(seen.scores))
                layers = [str(layer) for layer in range(len(self._model.blocks))]
                return lambda: {
                    "residual": by_part(["embeddings", *layers, "head"], residuals()),
                    "attention_logit": by_part(layers, scores()),
                }
        return dict

    @contextmanager
    def _measure_update(self, bucket: Bucket, gradient: Tensor) -> Iterator[None]:
        """It copies one bucket's share at a time, and only after the backward pass has freed its memory."""
        before = None
        with self.at_no_risk(spoils=self._squares):
            before = bucket.master.clone()
        yield
        if before is not None:
            with self.at_no_risk(spoils=self._squares):
                tensors = gradient, before.sub_(bucket.master), bucket.master
                for name, mine in bucket.shares().items():
                    lengths = torch.stack([length(tensor[mine]) for tensor in tensors])
                    self._squares[self._parts.index(self._part[name])].add_(lengths.square())

    @contextmanager
    def at_no_risk(self, spoils: Tensor | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if spoils is not None:
                spoils.fill_(math.nan)
            if not self._has_warned:
                say(f"warning: the run goes on without some of its figures by layer: {first_line(error)}")
            self._has_warned = True


def by_part(parts: list[str], figures: Tensor) -> dict[str, float | None]:
    """To four digits. An edited model may not attend once in each layer, and then has no such figures."""
    if len(parts) != len(figures):
        return {}
    return {part: finite(float(f"{figure:.4g}")) for part, figure in zip(parts, figures.tolist(), strict=True)}


def first_to_change(before: Sizes, now: Sizes, step: int) -> tuple[str | None, str]:
    """A change passes on to later layers and never to earlier ones. So trouble began in the first part whose size has
    changed by at least half as many powers of ten as any has."""
    changes = []
    for part in now.get("residual", {}):
        for measure, what in ("residual", "output"), ("attention_logit", "largest attention logit"):
            if (old := before.get(measure, {}).get(part)) is not None and part in now[measure]:
                new = math.inf if now[measure][part] is None else now[measure][part] or 0.0
                least = 1.0 if part == "head" or measure == "attention_logit" else 1e-30  # small logits do no harm
                change = abs(math.log(max(new, least) / max(old, least)))
                changes.append((change, part, f"whose {what} went from {old:.3g} at step {step} to {new:.3g}"))
    if not changes or changes[0][0] == math.inf:  # one NaN in a gradient spreads to every weight
        return None, ""
    most = max(change for change, _, _ in changes)
    if most < math.log(NOTABLE):
        return None, f"No layer stands out: none has changed much in size since step {step}."
    part, how = next((part, how) for change, part, how in changes if change >= most / 2)
    return part, f"It began in {f'layer {part}' if part.isdigit() else f'the {part}'}, {how}."


class Yardstick:
    """Holds a run's loss against a published one, after as many tokens and smoothed in the same way."""

    def __init__(self, reference: Reference, batch: int, differences: list[str]) -> None:
        self._reference, self._batch, self._differences = reference, batch, differences
        self._sum = self._weight = 0.0

    def add(self, line: dict[str, Any]) -> None:
        if "loss" in line:
            self._sum = self._reference.smoothing * self._sum + line["loss"]
            self._weight = self._reference.smoothing * self._weight + 1

    def compare(self, step: int) -> dict[str, Any] | None:
        reference = self._reference
        before, now = (at * self._batch / reference.flags["--total-batch-size"] for at in (step - 1, step))
        if not (their_step := max((at for at in reference.curve if before < at <= now), default=0)):
            return None
        (theirs, minutes), ours = reference.curve[their_step], self._sum / self._weight
        tolerance = reference.tolerance * (3 if self._differences else 1)
        verdict = (
            "No sign of trouble." if ours <= theirs + tolerance else "That is well behind: consider stopping the run."
        )
        if their_step < reference.settled:
            verdict = "It is too early to judge."
        say(
            f"step {step}: loss {ours:.2f}, where the published run had {theirs:.2f} after as many tokens "
            f"({minutes:g} minutes on eight H100s). {verdict}"
        )
        return {"loss": theirs, "ours": ours, "source": reference.source, "differences": self._differences}


def yardstick_for(settings: TrainingSettings, config: ModelConfig, batch: int) -> Yardstick | None:
    """For a recipe's run. Says what it will be compared with."""
    if not getattr(settings, "recipe", None):
        return None
    reference, stored = REFERENCE, OutputDir(settings.folder, "run").settings("")
    if (config.depth, config.vocab_size, config.context) != reference.shape:
        say("We know no published loss curve for a model of this depth, vocabulary and context.")
        return None
    differences = [
        f"{key} is {stored.get(key) or 'off'}, not {theirs or 'off'}"
        for key, theirs in reference.flags.items()
        if (stored.get(key) or None) != (theirs or None)
    ]
    if getattr(settings, "init", None):
        differences.append("it starts from trained weights")
    text = None
    with suppress(UserError):  # rows can do without their corpus
        text = OutputDir(settings.dir / "corpus", "corpus").settings("").get("--source")
    if text != "climbmix":
        differences.append(f"the text {'is not' if text else 'may not be'} ClimbMix alone")
    told = "The settings and the text are the same, and the order of the rows is not."
    if differences:
        told = f"It is only a rough guide, because here {listed(differences)}."
    say(f"The loss will be set beside that of {reference.source}. {told}")
    return Yardstick(reference, batch, differences)


@dataclass
class Health:
    """Puts these together, as figures for `metrics.jsonl` and words for the user."""

    folder: Path
    gauge: LayerGauge
    watch: Watch
    yardstick: Yardstick | None
    origins: dict[int, tuple[str | None, str]] = field(default_factory=dict)  # of trouble, by its first step

    def add(self, line: dict[str, Any]) -> None:
        """A line of metrics: a new one, or one from before the run was resumed."""
        if "layers" in line:
            self.gauge.history[line["step"]] = line["layers"]
        if self.yardstick:
            self.yardstick.add(line)

    def report(self, line: dict[str, Any], saves: list[int]) -> dict[str, Any]:
        """More for a step's line, which the watch has seen. The other ranks are asked nothing."""
        step, alarm, more = line["step"], self.watch.alarm, dict[str, Any]()
        with self.gauge.at_no_risk():
            if sizes := self.gauge.read(step):
                more["layers"] = sizes
        self.add(line)
        if self.yardstick and (reference := self.yardstick.compare(step)):
            more["reference"] = reference
        if alarm and alarm.named == step and is_main_process():
            with suppress(UserError, OSError):  # it reads the run's folder, whose loss a save will report
                logged, told = self.alarm(alarm.kind, step, f"{alarm.what}, from step {alarm.began} on.", saves)
                say(f"warning: {told if running_command() else logged['message']}")  # a trial cannot be branched
                more |= logged
        return more

    def alarm(self, kind: str, step: int, what: str, saves: list[int]) -> tuple[dict[str, Any], str]:
        """Adds where the trouble began and the way back to before it. Returns what to log, and what to say."""
        began = None if self.watch.began == math.inf else int(self.watch.began)  # a NaN gives no warning
        if began and began not in self.origins:  # ask once: by the time that a run is ruined, the trouble has spread
            self.origins[began] = self.gauge.origin(began, self.watch.best_step)
        part, where = self.origins.get(began or 0, (None, ""))
        outlook = "If the hardware was at fault, the same command resumes." if kind == "ruin" else "It may yet heal."
        message = " ".join(filter(None, [what, where, outlook]))
        advice, command = advice_on_divergence(self.folder, [at for at in saves if at <= self.watch.last_good_step])
        line = {"step": step, "alarm": kind, "began": began, "part": part, "message": message, "advice": advice}
        return line, f"{message} {advice}" + (f"\nThe whole command: {command}" if command else "")
