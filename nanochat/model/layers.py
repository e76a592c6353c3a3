"""The parts that models are built from: parameters, linear layers, norms and rotary positions.

A parameter is declared once, with its shape, its initial values and its role. Initialisation, the optimizer's groups
and the counts of parameters and FLOPs all follow from those declarations, so a new layer needs no other edit.

Shapes: B batch, T time, C width, H heads, D head size.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanochat.model.kernels import PLAIN, Kernels
from nanochat.model.roles import Role

Rope = tuple[Tensor, Tensor]  # cosines and sines, (B or 1, T, 1, D/2)
Init = Callable[..., Tensor]  # fills a tensor, given a `generator`
RMS_EPSILON = 2**-23  # given, since the default would change with the dtype


class Declaration(NamedTuple):
    role: Role
    init: Init | None


def normal(std: float) -> Init:
    return partial(nn.init.normal_, std=std)


def uniform(low: float, high: float) -> Init:
    return partial(nn.init.uniform_, a=low, b=high)


def fan_in(inputs: int, gain: float = 1.0) -> Init:
    """With a gain of 1, a matrix drawn so keeps the variance of its input."""
    bound = gain * math.sqrt(3 / inputs)
    return uniform(-bound, bound)


def constant(value: float) -> Init:
    return lambda tensor, generator: tensor.fill_(value)


def parameter(*shape: int, role: Role, init: Init) -> nn.Parameter:
    weight = nn.Parameter(torch.empty(shape))  # `initialize` or a checkpoint fills it
    vars(weight)["declaration"] = Declaration(role, init)
    return weight


class Module(nn.Module):
    """Keeps its parameters' declarations, since loading or copying a model replaces the parameters themselves."""

    def __init__(self) -> None:
        super().__init__()
        self.declarations: dict[str, Declaration] = {}

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if declaration := getattr(param, "declaration", None):
            self.declarations[name] = declaration


def declared_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter, Declaration]]:
    """One of PyTorch's own, as in `nn.Linear`, keeps the values that PyTorch gave it and gets the usual role."""
    for name, weight in model.named_parameters():
        owner, _, attribute = name.rpartition(".")
        usual = Declaration(Role.MATRIX if weight.ndim == 2 else Role.SCALE, None)
        yield name, weight, getattr(model.get_submodule(owner), "declarations", {}).get(attribute, usual)


@torch.no_grad()
def initialize(model: nn.Module, generator: torch.Generator) -> None:
    """Layer by layer and role by role, so that a seed gives the same model however the code is arranged."""

    def order(entry: tuple[str, nn.Parameter, Declaration]) -> tuple[list[int], Role]:
        return [int(layer) for layer in re.findall(r"\.(\d+)\.", entry[0])], entry[2].role

    for _, weight, declaration in sorted(declared_parameters(model), key=order):
        if declaration.init:
            declaration.init(weight, generator=generator)


class Linear(Module):
    """Without a bias. `after_norm` says that its input is normalised, which spares fp8 a search for the maximum."""

    def __init__(
        self, inputs: int, outputs: int, init: Init | None = None, role: Role = Role.MATRIX, after_norm: bool = False
    ) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, role=role, init=init or fan_in(inputs))
        self.after_norm = after_norm
        self.fp8_scales: Tensor | None = None  # see `kernels/fp8_scales.py`
        self.adapter: nn.Module | None = None  # see `lora.py`

    def forward(self, x: Tensor, kernels: Kernels = PLAIN) -> Tensor:
        return linears(x, [self], kernels)[0] if kernels.fp8 or self.adapter else kernels.linear(x, self.weight)


def linears(x: Tensor, layers: list[Linear], kernels: Kernels) -> list[Tensor]:
    """Several layers on one input. In fp8 they are one product, from one cast of the input."""
    outputs = kernels.fp8.linears(x, layers) if kernels.fp8 else [kernels.linear(x, layer.weight) for layer in layers]
    return [y if layer.adapter is None else y + layer.adapter(x) for y, layer in zip(outputs, layers, strict=True)]


class HandOn(torch.autograd.Function):
    """The identity, for a tensor that every block reads. Handed on from block to block, its gradient is added up
    inside each block's compiled backward pass, and not in a separate pass after each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def hand_on(x: Tensor) -> Tensor:
    return HandOn.apply(x) if x.requires_grad else x


def rms(x: Tensor, scale: Tensor | None = None, epsilon: float = RMS_EPSILON) -> Tensor:
    x = F.rms_norm(x, (x.size(-1),), eps=epsilon)
    return x if scale is None else x * scale.to(x.dtype)


def rope_frequencies(head_dim: int, device: torch.device, base: float = 100_000) -> Tensor:
    return 1 / torch.pow(base, torch.arange(0, head_dim, 2, device=device) / head_dim)


def rope_angles(positions: Tensor, head_dim: int, dtype: torch.dtype) -> Rope:
    """Rotary positions: each pair of channels rotates at its own frequency, so q·k depends only on their distance."""
    angles = positions[:, :, None, None] * rope_frequencies(head_dim, positions.device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    (cos, sin), (first, second) = rope, x.chunk(2, dim=-1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1)
