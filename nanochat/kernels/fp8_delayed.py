"""fp8 with delayed scaling: every scale is known before its tensor is.

Dynamic scaling reads a tensor twice, once for its amax and once to cast it. With the scale at hand, the cast joins
the kernel that made the tensor. After a norm, and for the logits' gradient, a bound gives a constant scale. The
others come from the amax of recent steps: see `Scales`. A layer's `scales` hold those of its input and of its
output's gradient, and the backward pass returns what it saw as that tensor's "gradient".

The functions here chain the products with the operations of `fp8_ops.py`. Their twins are the model's own methods.

Shapes: M tokens, C width, F the MLP's width, H heads, D head size. L linear layers, S steps of history,
W watched steps.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nanochat.kernels.fp8 import (
    E4M3,
    E5M2,
    TILE,
    Fp8Matrix,
    fp8_layers,
    padded_rows,
    product,
    quantize,
    shaped_like,
    to_fp8,
)
from nanochat.kernels.fp8_ops import Fp8Ops, relu_scale
from nanochat.model.gpt import GPT, QK_GAIN, Block, SelfAttention
from nanochat.model.layers import Linear, Rope
from nanochat.model.llama import LlamaBlock
from nanochat.model.loss import IGNORE, Tail
from nanochat.optim.plain import StepSettings
from nanochat.optim.sharded import Piece, ShardedOptimizer
from nanochat.runtime.world import World

INPUT, GRADIENT = 0, 1  # in a layer's `scales`
LARGEST_NORM_SCALE = 8  # that we leave room for
# The layers that read a norm's output. Llama's are not listed: a published model's norms can have scales of any size.
AFTER_NORM = {SelfAttention: ("query", "key", "value"), Block: ("up",), GPT: ("head",)}
# The layers that read the same input, in the order of their calls.
QKV = "query", "key", "value"
SHARE_INPUT: dict[type, list[tuple[str, ...]]] = {SelfAttention: [QKV], LlamaBlock: [QKV, ("gate", "up")]}

HISTORY_STEPS = 8
HEADROOM = 2, 64  # e4m3 has little range to spare, and e5m2 has plenty
MEASURED_STEPS = 4
MEASURING_PASSES = 2  # a wrong scale spoils the amaxes that lie after it, so the first pass only comes close
MOST_UNDERFLOW = 0.5  # of a tensor's values. A squared ReLU then loses about 7% of its sum, twice e4m3's rounding
WATCHED_STEPS, MOST_MISFITS = 100, 10  # of one tensor. Spikes that just outlast the history come once in nine steps


def cast_normed(x: Tensor, ops: Fp8Ops) -> Fp8Matrix:
    """A row whose mean square is 1 has no entry above √C."""
    bound = LARGEST_NORM_SCALE * math.sqrt(x.size(1))
    scale = x.new_full((), torch.finfo(E4M3).max / bound, dtype=torch.float32)
    values = to_fp8(x, scale, E4M3)  # the compiler joins this to the norm
    return Fp8Matrix(values, ops.transpose(values), 1 / scale)


def findings(scales: Tensor, of_input: Tensor | None, of_gradient: Tensor) -> Tensor:
    """What `measure` saw, in the shape of a layer's `scales`: two amaxes, then the two shares of values that
    underflowed. Nothing is measured where the scale is a constant."""
    slot, found = torch.arange(len(scales), device=scales.device), torch.zeros_like(scales)
    for place, seen in ((INPUT, of_input), (GRADIENT, of_gradient)):
        if seen is not None:
            amax, nonzero, kept = seen.unbind()
            lost = (nonzero - kept) / nonzero.clamp(min=1)
            found = torch.where(slot == place, amax, torch.where(slot == place + 2, lost, found))
    return found


def matrices(tensors: Sequence[Tensor]) -> list[Fp8Matrix]:
    return [Fp8Matrix(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]


class DelayedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor, after_norm: bool, ops: Fp8Ops) -> Tensor:
        x8, x_seen = (cast_normed(x, ops), None) if after_norm else ops.cast(x, scales[INPUT], E4M3)
        w8, ctx.ops = quantize(weight), ops
        ctx.save_for_backward(scales, x_seen, *x8, *w8)
        return product(x8, w8, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scales, x_seen, *saved = ctx.saved_tensors
        (x8, w8), dtype = matrices(saved), gradient.dtype
        g8, g_seen = ctx.ops.cast(gradient.contiguous(), scales[GRADIENT], E5M2)
        return product(g8, w8.t(), dtype), product(g8.t(), x8.t(), dtype), findings(scales, x_seen, g_seen), None, None


class FusedMlp(torch.autograd.Function):
    """The (M, F) tensors between the two products exist only in fp8, both ways."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, up_scales: Tensor, scales: Tensor, ops: Fp8Ops
    ) -> Tensor:
        x8, up8, down8, ctx.ops = cast_normed(x, ops), quantize(up), quantize(down), ops
        h8, h_seen, relu8, x8 = ops.squared_relu(x8, up8, scales[INPUT], x.dtype)
        ctx.save_for_backward(up_scales, scales, h_seen, relu8, *x8, *up8, *h8, *down8)
        return product(h8, down8, x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        up_scales, scales, h_seen, relu8, *saved = ctx.saved_tensors
        (x8, up8, h8, down8), ops, dtype = matrices(saved), ctx.ops, gradient.dtype
        g8, g_seen = ops.cast(gradient.contiguous(), scales[GRADIENT], E5M2)  # (M, C)
        relu_unscale = 1 / relu_scale(scales[INPUT])
        u8, u_seen = ops.squared_relu_backward(g8, down8, relu8, relu_unscale, up_scales[GRADIENT], dtype)  # (M, F)
        gradients = product(u8, up8.t(), dtype), product(u8.t(), x8.t(), dtype), product(g8.t(), h8.t(), dtype)
        return *gradients, findings(up_scales, None, u_seen), findings(scales, h_seen, g_seen), None


class FusedQkv(torch.autograd.Function):
    """One product, then the rotation and the norms. Backward, three gradients become one fp8 matrix in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor, cos: Tensor, sin: Tensor, ops: Fp8Ops) -> Any:
        x8, w8, ctx.ops = cast_normed(x.flatten(0, 1), ops), quantize(weight), ops
        q, q_factors, k, k_factors, v, x8 = ops.rope_norm(x8, w8, (cos, sin), QK_GAIN)
        ctx.save_for_backward(scales, cos, sin, q, q_factors, k, k_factors, *x8, *w8)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        scales, cos, sin, *saved = ctx.saved_tensors
        outputs, (x8, w8), dtype = saved[:4], matrices(saved[4:]), gradients[0].dtype
        whole = [gradient.contiguous() for gradient in gradients]
        g8, g_seen = ctx.ops.rope_norm_backward(whole, outputs, (cos, sin), QK_GAIN, scales[GRADIENT])  # (M, 3C)
        x_gradient = product(g8, w8.t(), dtype).unflatten(0, gradients[0].shape[:2])
        return x_gradient, product(g8.t(), x8.t(), dtype), findings(scales, None, g_seen), None, None, None


class FusedHeadLoss(torch.autograd.Function):
    """The logits' gradient is computed with the loss, and exists only in fp8."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, head: Tensor, targets: Tensor, vocab_size: int, tail: Tail | None, ops: Fp8Ops, *w8: Tensor
    ) -> Tensor:
        x8, ctx.dtype = cast_normed(x, ops), x.dtype
        raw, totals = ops.capped_logits(x8, Fp8Matrix(*w8), vocab_size, tail, x.dtype)
        losses, g8 = ops.capped_loss(raw, totals, targets, vocab_size, tail)
        ctx.save_for_backward(*x8, *w8, *g8)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        x8, w8, g8 = matrices(ctx.saved_tensors)
        g8 = Fp8Matrix(g8.values, g8.transposed, g8.unscale * scale)
        return product(g8, w8.t(), ctx.dtype), product(g8.t(), x8.t(), ctx.dtype), *[None] * 7


class Scales:
    """Those of each linear layer of a model, and the findings that come back.

    A scale leaves headroom above the expected amax. It can fail both ways: after a sudden rise the largest values
    saturate, and under a great outlier the ordinary ones underflow to zero. Once is harmless."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.names, self.world = list(fp8_layers(model)), world
        self.largest = torch.tensor([torch.finfo(E4M3).max, torch.finfo(E5M2).max], device=world.device)
        self.target = self.largest / torch.tensor(HEADROOM, device=world.device)
        self.values = torch.ones(len(self.names), 4, device=world.device)  # 16 bytes a row, as compiled kernels assume
        self.seen = torch.zeros_like(self.values)  # (L, 4): two amaxes, and two shares that underflowed
        self.leaves = {name: row.detach().requires_grad_() for name, row in zip(self.names, self.values, strict=True)}

    def expect(self, amax: Tensor) -> None:
        """(L, 2). A tensor that has only been zero gets the scale for an amax of 1."""
        self.values[:, :2] = self.target / torch.where(amax > 0, amax.clamp(min=1e-12), 1.0)

    def collect(self) -> None:
        """After each backward pass."""
        nothing = torch.zeros(4, device=self.world.device)
        findings = [nothing if leaf.grad is None else leaf.grad for leaf in self.leaves.values()]
        torch.maximum(self.seen, torch.stack([*findings, nothing])[:-1], out=self.seen)
        for leaf in self.leaves.values():
            leaf.grad = None

    def take_seen(self) -> Tensor:
        """(L, 4), the largest over this rank's backward passes since the last call."""
        seen = self.seen.clone()
        self.seen.zero_()
        return seen

    def take_amax(self) -> Tensor:
        return self.take_seen()[:, :2].contiguous()


def delayed_linear(scales: Tensor, after_norm: bool, ops: Fp8Ops, x: Tensor, weight: Tensor) -> Tensor:
    return shaped_like(DelayedProduct.apply(padded_rows(x), weight, scales, after_norm, ops), x)


class JoinedProduct:
    """For layers that read the same input: one product, from one cast. The first layer's call computes it, with that
    layer's scales, and the others collect their parts. One that is given another input or weight multiplies alone."""

    def __init__(self, layers: list[Linear]) -> None:
        self.layers, self.alone = layers, [layer.multiply for layer in layers]
        self.x: Tensor | None = None
        self.parts: Sequence[Tensor] = ()

    def multiply(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        weights: list[Tensor] = [layer.weight for layer in self.layers]
        if index == 0 and weight is weights[0]:
            self.x, self.parts = x, self.alone[0](x, torch.cat(weights)).split([len(each) for each in weights], dim=-1)
        y = self.parts[index] if x is self.x and weight is weights[index] else self.alone[index](x, weight)
        if index == len(weights) - 1:
            self.x, self.parts = None, ()
        return y


def fused_mlp(block: Block, scales: dict[str, Tensor], ops: Fp8Ops, x: Tensor) -> Tensor:
    weights = block.up.weight, block.down.weight
    return shaped_like(FusedMlp.apply(padded_rows(x), *weights, scales["up"], scales["down"], ops), x)


def fused_qkv(attention: SelfAttention, scales: dict[str, Tensor], ops: Fp8Ops, x: Tensor, rope: Rope) -> Any:
    if x.size(0) * x.size(1) % TILE:
        return SelfAttention.qkv(attention, x, rope)  # whose products pad
    weight = torch.cat([attention.query.weight, attention.key.weight, attention.value.weight])
    return FusedQkv.apply(x, weight, scales["query"], *rope, ops)


FUSED: Mapping[str, Any] = {"Block.mlp": fused_mlp, "SelfAttention.qkv": fused_qkv}  # by the name of each one's twin


@dataclass(frozen=True)
class DelayedScaling:
    """What `Kernels.fp8` holds by default."""

    scales: Scales
    fused: tuple[str, ...] = ()  # those of `FUSED` that agree with the model as it is
    triton: tuple[str, ...] = ()  # the names of our kernels that are in use
    ops: Fp8Ops = field(default_factory=Fp8Ops)

    def __str__(self) -> str:
        if self.triton:
            return f"delayed scaling and our Triton kernels: {', '.join(self.triton)}"
        return "delayed scaling"

    def install(self, model: nn.Module) -> None:
        """In a copy of a model: see `accelerate.py`."""
        suited = {layer: self.scales.leaves[path] for path, layer in fp8_layers(model).items()}
        for module in model.modules():
            kind = parametrize.type_before_parametrizations(module)
            layers = {
                name: each for name, each in module.named_children() if isinstance(each, Linear) and each in suited
            }
            scales = {name: suited[layer] for name, layer in layers.items()}
            for name, layer in layers.items():
                layer.multiply = partial(delayed_linear, scales[name], name in AFTER_NORM.get(kind, ()), self.ops)
            for names in SHARE_INPUT.get(kind, ()):
                if all(name in layers for name in names):
                    joined = JoinedProduct([layers[name] for name in names])
                    for index, name in enumerate(names):
                        layers[name].multiply = partial(joined.multiply, index)
            for twin in self.fused:
                owner, method = twin.split(".")
                if kind.__name__ == owner:
                    setattr(module, method, partial(FUSED[twin], module, scales, self.ops))

    def chunk_loss(
        self, hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, tail: Tail | None, w8: Fp8Matrix
    ) -> Tensor:
        if len(targets) % TILE:
            hidden, targets = padded_rows(hidden), F.pad(targets, (0, -len(targets) % TILE), value=IGNORE)
        return FusedHeadLoss.apply(hidden, head, targets, vocab_size, tail, self.ops, *w8)


class DelayedScalingOptimizer(ShardedOptimizer):
    """The amaxes of recent steps are training state that each step updates, so the optimizer keeps them.
    They are the same on all ranks, and are saved with its moments, so a run resumes exactly.

    A new run has no history. Its output projections also start at zero, so some gradients grow from nothing to their
    usual size in the first updates. Those steps are measured: a micro-batch is run first, for its amaxes alone.
    If a scale keeps failing, `run/trainer.py` changes to dynamic scaling."""

    def __init__(self, scales: Scales, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.scales = scales
        zeros = partial(torch.zeros, len(self.scales.names), device=self.world.device)
        self.history = zeros(HISTORY_STEPS, 2)  # (L, S, 2) amaxes
        self.misfits = zeros(WATCHED_STEPS + 1, 2)  # (L, W + 1, 2): 1 in a step whose scale did not fit
        self.has_history = False
        self.unfit: list[str] = []  # the layers whose scales keep failing. Once there is one, the histories stand still

    def calibrate(self, step: int, loss: Callable[[], Tensor]) -> None:
        """Sets this step's scales. It leaves the history alone, so a step that is begun again comes out the same."""
        if self.unfit:
            return
        # Counted now and read after this step has been queued, by when the count has long arrived.
        self._misfit_counts = self.world.to_host(self.misfits[:, 1:].sum(dim=1))
        recent = self.history.amax(dim=1)
        self.scales.expect(recent)
        for _ in range(MEASURING_PASSES if step < MEASURED_STEPS or not self.has_history else 0):
            self.backward(loss(), is_last=False)
            self.scales.expect(torch.maximum(recent, self.world.max(self.scales.take_amax())))
            self.forget_gradients()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        super().backward(loss, is_last)
        self.scales.collect()

    def _update(self, settings: StepSettings) -> None:
        mine = self.scales.take_seen()
        super()._update(settings)
        if self.unfit:
            self.figures |= {"fp8_dynamic": torch.tensor(1)}
            return
        seen = self.world.max(mine)  # last, or the updates would queue behind it, and so behind every reduction
        amax, underflow = seen.chunk(2, dim=1)
        saturated = amax * self.scales.values[:, :2] > self.scales.largest
        # How many tensors had a value past their scale's range, and the largest share that one lost below it.
        self.figures |= {"fp8_saturated": saturated.sum(), "fp8_underflow": F.pad(underflow, (0, 0, 0, 1)).max()}
        push(self.history, amax)
        push(self.misfits, saturated | (underflow > MOST_UNDERFLOW))
        self.has_history = True
        self._judge(self._misfit_counts())

    def _judge(self, counts: Tensor) -> None:
        """(L, 2) misfits, in the watched steps before the last one."""
        self.unfit = [
            name for name, pair in zip(self.scales.names, counts.tolist(), strict=True) if max(pair) >= MOST_MISFITS
        ]

    def forget_gradients(self) -> None:
        super().forget_gradients()
        self.scales.seen.zero_()
        for leaf in self.scales.leaves.values():  # a rehearsal may have failed halfway through its backward pass
            leaf.grad = None

    def pieces(self) -> Iterator[Piece]:
        yield from super().pieces()
        if self.world.is_main:
            for name, history, misfits in zip(self.scales.names, self.history, self.misfits, strict=True):
                yield Piece(name, "amax", 0, len(history), history)
                yield Piece(name, "misfits", 0, len(misfits), misfits)

    def publish_weights(self) -> None:
        super().publish_weights()
        self.has_history = bool(self.world.max(self.history).any())  # only rank 0 has loaded them
        self._judge(self.world.max(self.misfits)[:, :-1].sum(dim=1))


def push(history: Tensor, newest: Tensor) -> None:
    history.copy_(torch.cat([history[:, 1:], newest[:, None]], dim=1))
