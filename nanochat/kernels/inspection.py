"""Looking inside a model, from outside: the residual stream after each block, and attention's scores.

As in `accelerate.py`, a copy of the model shares its weights and runs its own code. This copy also notes what passes
through it, so the model needs no line for that, and a copy that trains is not disturbed.

Shapes: L layers, T time, C width, H heads, D head size.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.kernels.accelerate import Kernels, accelerate
from nanochat.model.attention import Attend, Attention, sdpa_attention, visible
from nanochat.model.config import TABLES, ModelConfig, Role
from nanochat.model.layers import Transformer, declared_parameters
from nanochat.optim.sharded import Bucket, ShardedOptimizer, length, unwatched
from nanochat.runtime.console import first_line, say
from nanochat.runtime.files import finite

Keep = Callable[[Tensor], Tensor]  # what to keep of a tensor that passes
MOST_NUMBERS = 2**28  # in an inspection: about 1 GB
LONGEST = 2**15  # tokens
LOSS_TOKENS = 256  # whose logits are held at once


class Observed(NamedTuple):
    residuals: list[Tensor]  # what was kept of the (T, C) stream before the first block, and after each
    scores: list[Tensor]  # and of each layer's (H, T, T) scores, which are −∞ where a query may not look
    final: Tensor  # (T, C), which the head reads


@torch.no_grad()
def observe(model: Transformer, tokens: Tensor, keep_residual: Keep, keep_scores: Keep | None) -> Observed:
    """One pass over (T,) tokens, uncompiled and without fp8. Nothing in it waits for the device."""
    residuals: list[Tensor] = []
    scores: list[Tensor] = []

    def block(forward: Any, x: Tensor, *rest: Any, **named: Any) -> Tensor:
        if not residuals:
            residuals.append(keep_residual(x[0].float()))
        x = forward(x, *rest, **named)
        residuals.append(keep_residual(x[0].float()))
        return x

    def attention(attend: Attention, keep: Keep, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        positions = torch.arange(q.size(1), device=q.device)
        products = torch.einsum("qhd,khd->hqk", q[0].float(), k[0].float()) / math.sqrt(q.size(-1))
        scores.append(keep(products.masked_fill_(~visible(positions, positions, window), -math.inf)))
        return attend(q, k, v, window)

    copy = accelerate(model, Kernels(sdpa_attention)).eval()
    for each in copy.blocks:  # not with hooks, which a copy shares with its original
        each.forward = partial(block, each.forward)
    for each in copy.modules():
        if keep_scores and isinstance(each, Attend):
            each.attention = partial(attention, each.attention, keep_scores)
    try:
        return Observed(residuals, scores, copy.hidden(tokens[None])[0])
    finally:
        for each in copy.blocks:  # they refer to themselves, which would keep all this in memory until a collection
            del each.forward


@dataclass(frozen=True)
class Inspection:
    """What a model computes for T tokens. The tensors are fp32, and on the CPU."""

    tokens: list[int]
    losses: Tensor  # (T−1,) in nats: of each token but the first, given those before it
    hidden_states: Tensor = field(repr=False)  # (1+L, T, C): the residual stream before the first block, and after each
    final_state: Tensor = field(repr=False)  # (T, C): after the last norm, as the head reads it
    attention: Tensor | None = field(repr=False)  # (L, H, T, T): the share of a row's attention that each column gets


def most_tokens(config: ModelConfig, attention: bool) -> int:
    """For which an inspection stays within its size."""
    most = min(LONGEST, MOST_NUMBERS // ((config.depth + 2) * config.width))
    return min(most, math.isqrt(MOST_NUMBERS // (config.depth * config.heads))) if attention else most


@torch.no_grad()
def inspect(model: Transformer, ids: list[int], attention: bool) -> Inspection:
    tokens = torch.tensor(ids, device=model.device)
    seen = observe(model, tokens, Tensor.cpu, (lambda scores: scores.softmax(dim=-1).cpu()) if attention else None)
    pieces = zip(seen.final[:-1].split(LOSS_TOKENS), tokens[1:].split(LOSS_TOKENS), strict=True)
    losses = torch.cat([F.cross_entropy(model.logits(final), targets, reduction="none") for final, targets in pieces])
    maps = torch.stack(seen.scores) if attention else None
    return Inspection(ids, losses.cpu(), torch.stack(seen.residuals), seen.final.float().cpu(), maps)


# The same look at a model that is training: sizes by layer, and the layer where trouble began.
#
# Now and then a step is measured. One fixed piece of text is observed, and the optimizer shows each update as it makes
# it. The figures stay on the device and are read a step late, as the loss is. They are worth less than the run, so a
# failure here is only a warning.
#
# A model's parts are its "embeddings", its layers by number, its "head", and "other" for the few weights that are left.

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
        self._origins: dict[int, tuple[str | None, str]] = {}  # of trouble, by its first step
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
        if began in self._origins:  # by the time that a run is ruined, the trouble has spread
            return self._origins[began]
        found: tuple[str | None, str] = None, ""
        with self.at_no_risk():
            now = self._measure_activations()()
            for limit in began, min(began, best_step):
                if not found[0] and (step := max((step for step in self.history if step < limit), default=0)):
                    found = first_to_change(self.history[step], now, step)
        self._origins[began] = found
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
