"""Where delayed scaling gets its scales: from the largest magnitude, the amax, that each tensor had in recent steps.

A scale leaves headroom above that, and a value past the headroom saturates. The history is the same on all ranks,
and is saved with the optimizer's moments, so a run resumes exactly.

A new run has no history. Its output projections also start at zero, so some gradients grow from nothing to their
usual size in the first updates. Those steps are measured: a micro-batch is run first, for its amaxes alone.

Shapes: L linear layers, S steps of history, and 2 for a layer's input and its output's gradient.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nanochat.kernels.fp8 import E4M3, E5M2, suits_fp8
from nanochat.model.layers import Linear
from nanochat.optim.bucket import Piece
from nanochat.optim.rule import StepSettings
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.world import World

HISTORY_STEPS = 8
HEADROOM = 2, 64  # e4m3 has little range to spare, and e5m2 has plenty
MEASURED_STEPS = 4
MEASURING_PASSES = 2  # a wrong scale spoils the amaxes that lie after it, so the first pass only comes close


class Scales:
    """Gives each linear layer of a model its `fp8_scales`, and collects the amaxes that come back."""

    def __init__(self, model: nn.Module, world: World) -> None:
        modules = model.named_modules()
        layers = {name: layer for name, layer in modules if isinstance(layer, Linear) and suits_fp8(layer.weight)}
        self.names, self.world = list(layers), world
        self.largest = torch.tensor([torch.finfo(E4M3).max, torch.finfo(E5M2).max], device=world.device)
        self.target = self.largest / torch.tensor(HEADROOM, device=world.device)
        self.values = torch.ones(len(layers), 4, device=world.device)  # 16 bytes a row, as compiled kernels assume
        self.seen = torch.zeros_like(self.values)
        self.leaves = [row.detach().requires_grad_() for row in self.values]
        for layer, leaf in zip(layers.values(), self.leaves, strict=True):
            layer.fp8_scales = leaf

    def expect(self, amax: Tensor) -> None:
        """(L, 2). A tensor that has only been zero gets the scale for an amax of 1."""
        self.values[:, :2] = self.target / torch.where(amax > 0, amax.clamp(min=1e-12), 1.0)

    def collect(self) -> None:
        """After each backward pass."""
        nothing = torch.zeros(4, device=self.world.device)
        amaxes = [nothing if leaf.grad is None else leaf.grad for leaf in self.leaves]
        torch.maximum(self.seen, torch.stack([*amaxes, nothing])[:-1], out=self.seen)
        for leaf in self.leaves:
            leaf.grad = None

    def take_amax(self) -> Tensor:
        """(L, 2), over this rank's backward passes since the last call."""
        amax = self.seen[:, :2].clone(memory_format=torch.contiguous_format)
        self.seen.zero_()
        return amax


class DelayedScalingOptimizer(ShardedOptimizer):
    """The amax history is training state that each step updates, so the optimizer keeps it."""

    def __init__(self, model: nn.Module, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.scales = Scales(model, self.world)
        self.history = torch.zeros(len(self.scales.names), HISTORY_STEPS, 2, device=self.world.device)  # (L, S, 2)
        self.has_history = False

    def calibrate(self, step: int, loss: Callable[[], Tensor]) -> None:
        """Sets this step's scales. It leaves the history alone, so a step that is begun again comes out the same."""
        recent = self.history.amax(dim=1)
        self.scales.expect(recent)
        for _ in range(MEASURING_PASSES if step < MEASURED_STEPS or not self.has_history else 0):
            self.backward(loss(), is_last=False)
            self.scales.expect(torch.maximum(recent, self.world.max(self.scales.take_amax())))
            self.forget_gradients()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        super().backward(loss, is_last)
        self.scales.collect()

    def step(self, settings: StepSettings) -> None:
        mine = self.scales.take_amax()
        super().step(settings)
        amax = self.world.max(mine)  # last, or the updates would queue behind it, and so behind every reduction
        outgrown = amax * self.scales.values[:, :2] > self.scales.largest
        self.figures = {"fp8_saturated": outgrown.sum()}  # how many tensors had a value past their scale's range
        self.history.copy_(torch.cat([self.history[:, 1:], amax[:, None]], dim=1))
        self.has_history = True

    def forget_gradients(self) -> None:
        super().forget_gradients()
        self.scales.seen.zero_()
        for leaf in self.scales.leaves:  # a rehearsal may have failed halfway through its backward pass
            leaf.grad = None

    def pieces(self) -> Iterator[Piece]:
        yield from super().pieces()
        if self.world.is_main:
            for name, history in zip(self.scales.names, self.history, strict=True):
                yield Piece(name, "amax", 0, HISTORY_STEPS, history)

    def publish_weights(self) -> None:
        super().publish_weights()
        self.has_history = bool(self.world.max(self.history).any())  # only rank 0 has loaded it
