"""Making a model fast from outside. `accelerate` gives a copy of it that shares its weights and runs its own code.

In the copy, each heavy operation that a module holds is exchanged for a faster twin, and the blocks are compiled.
Whatever the model holds instead of such an operation is left alone. One model can have several copies at a time:
one in fp8 to train, one in bf16 to validate, and an uncompiled one to write samples.

Which twins those are is one value, `Kernels`. `choose.py` and `assembly.py` find the best for this machine, and the
H100's can be traced and sized on a laptop.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanochat.kernels.chunked_loss import chunked_loss, fused_loss
from nanochat.kernels.fp8 import DynamicScaling, quantize, suits_fp8
from nanochat.kernels.fp8_delayed import DelayedScaling
from nanochat.model.attention import Attend, Attention, offset_keys, plain_attention
from nanochat.model.gpt import GPT, SelfAttention
from nanochat.model.layers import Transformer
from nanochat.model.llama import Llama
from nanochat.model.loss import Tail, plain_loss, uncapped_loss
from nanochat.optim.arriving import receive

Model = TypeVar("Model", bound=nn.Module)
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@dataclass(frozen=True)
class Kernels:
    """With these defaults, a model computes as it is written."""

    attention: Attention = plain_attention
    fp8: DynamicScaling | DelayedScaling | None = None
    chunk_logits: int | None = None  # how many logits the loss may hold at once; None for the model's own loss
    compile: Compiler = uncompiled
    attentions: Mapping[str, Attention] = field(default_factory=dict)  # all that proved sound, the usual best first
    small_parts_pay: bool = True  # on a CPU, compiling them takes longer than it saves in most runs
    linear: Callable[[Tensor, Tensor], Tensor] = field(default_factory=lambda: F.linear)
    embedding: Callable[[Tensor, Tensor], Tensor] = field(default_factory=lambda: F.embedding)
    recompute_above: int | None = None  # tokens in a micro-batch: see `recomputing`

    @property
    def compile_small(self) -> Compiler:
        return self.compile if self.small_parts_pay else uncompiled

    @property
    def triton(self) -> tuple[str, ...]:
        """The names of our own kernels that are in use."""
        return self.fp8.triton if isinstance(self.fp8, DelayedScaling) else ()

    def for_validation(self) -> "Kernels":
        return replace(self, fp8=None)

    def for_inference(self) -> "Kernels":
        """Prompts come in every length: each would compile again, and what was timed on rows may not suit it."""
        usual = next(iter(self.attentions.values()), self.attention)
        return replace(self, attention=usual, fp8=None, compile=uncompiled)


def accelerate(model: Model, kernels: Kernels) -> Model:
    """Given one of its own copies, it starts again from the original."""
    original = vars(model).get("original", model)
    fast = sharing_weights(original, {})
    vars(fast)["original"] = original  # not as an attribute, which would make it a submodule
    if kernels.fp8:
        kernels.fp8.install(fast)
    twins: dict[Any, Any] = {
        F.linear: kernels.linear,
        F.embedding: kernels.embedding,
        plain_attention: kernels.attention,
        offset_keys: kernels.compile_small(offset_keys),
    }
    if kernels.chunk_logits:
        twins |= {loss: partial(head_loss, kernels, loss) for loss in (plain_loss, uncapped_loss)}
    for module in fast.modules():
        for name, held in vars(module).items():
            vars(module)[name] = next((twins[plain] for plain in twins if held is plain), held)
    if kernels.compile is not uncompiled and isinstance(fast, Transformer):
        compile_parts(fast, kernels)
    if kernels.recompute_above is not None and isinstance(fast, Transformer):
        for block in fast.blocks:
            block.forward = partial(recomputing, block.forward, kernels.recompute_above)
    return fast


def recomputing(forward: Callable[..., Tensor], most_tokens: int, x: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Given too many tokens, a block keeps only its (B, T, C) input, and runs again in the backward pass. The gradients
    are the same, for one more forward pass, and only one block's activations are held at a time."""
    if torch.is_grad_enabled() and x.size(0) * x.size(1) > most_tokens:
        return checkpoint(forward, x, *rest, use_reentrant=False, **named)
    return forward(x, *rest, **named)


def sharing_weights(module: Model, made: dict[nn.Module, Any]) -> Model:
    """New modules around the very same parameters and buffers. One that is used twice is `made` once."""
    if module not in made:
        made[module] = object.__new__(type(module))
        children = {
            name: None if each is None else sharing_weights(each, made) for name, each in module._modules.items()
        }
        vars(made[module]).update(vars(module), _modules=children)
    return made[module]


def head_loss(
    kernels: Kernels,
    twin: Any,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    vocab_size: int,
    tail: Tail | None = None,
) -> Tensor:
    """`twin`, a chunk at a time. Only the capped loss is fused or in fp8: those shortcuts rest on the cap."""
    assert kernels.chunk_logits
    if twin is plain_loss and kernels.fp8 and suits_fp8(head):
        w8 = kernels.compile(quantize)(head.detach())  # once for all chunks
        loss = partial(kernels.compile(type(kernels.fp8).chunk_loss), kernels.fp8, w8=w8)
    else:
        loss = partial(kernels.compile(fused_loss if twin is plain_loss else twin), multiply=kernels.linear)
    chunk_loss = partial(loss, vocab_size=vocab_size, tail=tail)
    return chunked_loss(hidden, head, targets, chunk_loss, kernels.chunk_logits, kernels.compile_small)


def compile_parts(model: Transformer, kernels: Kernels) -> None:
    """Block by block, and not the whole model: layers then share their code, and depth costs no time. The lookups stay
    outside, since compiled code would add up their gradients in a random order."""

    def compile_method(module: nn.Module, name: str, compile: Compiler, unread: tuple[str, ...] = ()) -> None:
        if hasattr(module, name):  # an edit of the model may have taken it out
            weights = [weight for path, weight in module.named_parameters() if not path.startswith(unread)]
            setattr(module, name, partial(once_received, weights, compile(getattr(type(module), name)), module))

    for block in model.blocks:
        compile_method(block, "forward", kernels.compile)
    for module in model.modules():
        if isinstance(module, Attend):  # a kernel of its own: a block is compiled in two halves, around this call
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
        if isinstance(module, SelfAttention) and hasattr(module, "value_gate"):
            module.value_gate.multiply = partial(on_a_copy, module.value_gate.multiply)
    if isinstance(model, GPT):
        compile_method(model, "smear", kernels.compile_small, unread=("blocks.", "head."))
        compile_method(model, "back_out", kernels.compile_small)
        if kernels.recompute_above is None:  # it relies on each block running once
            Relay().install(model)
    if isinstance(model, Llama):
        compile_method(model.norm, "forward", kernels.compile_small)


def once_received(weights: Iterable[Tensor], compiled: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Given a weight that is still arriving, the compiler would start again, and trace the wait."""
    receive(weights)
    return compiled(*arguments, **named)


def on_a_copy(multiply: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """A gate reads a few channels. As a view, they would keep all the others for the backward pass."""
    return multiply(x.contiguous(), weight)


class HandOn(torch.autograd.Function):
    """The identity, but the compiler must treat its output as a new tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Relay:
    """Every block of the GPT reads `x0`, so autograd would add up its gradient in a separate pass after each. Handed on
    from the compiled code of one block to the next, it is added up inside that code. No value changes, and a
    step of d22 moves 13 GB less."""

    def __init__(self) -> None:
        self.given: Tensor | None = None  # by the model
        self.latest: Tensor | None = None

    def install(self, model: GPT) -> None:
        for block in model.blocks:
            block.forward = partial(self.enter, block.forward, block is model.blocks[-1])
            for module in block.modules():
                if hasattr(module, "qkv"):  # which runs in the block's first half
                    vars(module)["qkv"] = partial(self.hand_on, module.qkv)

    def enter(self, forward: Any, is_last: bool, x: Tensor, x0: Tensor, *rest: Any, **named: Any) -> Tensor:
        if x0 is not self.given:
            self.given = self.latest = x0
        if x is x0:  # as one tensor, they would have the first block compiled apart
            x = x.view_as(x)
        x = forward(x, self.latest, *rest, **named)
        if is_last:
            self.given = self.latest = None
        return x

    def hand_on(self, method: Any, *arguments: Any, **named: Any) -> Any:
        if isinstance(self.latest, Tensor) and self.latest.requires_grad:
            self.latest = HandOn.apply(self.latest)
        return method(*arguments, **named)
