"""A linear layer whose three products (output, input gradient, weight gradient) run in 8-bit floats.

An H100 multiplies fp8 twice as fast as bf16. With so few bits the range is narrow, so each tensor is first
scaled until its largest value is the format's largest, and the product is scaled back. Inputs and weights
use e4m3, which has more precision; gradients use e5m2, which has more range. The twin is `F.linear`.

Shapes: M tokens, K inputs, N outputs.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TILE = 16  # the hardware wants every side that it sums over or writes to be a multiple of this


class Fp8Weight(NamedTuple):
    """A weight changes once a step, so it is cast once a step, in the two layouts that we need."""

    rows: Tensor  # (N, K)
    columns: Tensor  # (K, N)
    scale: Tensor


def suits_fp8(weight: Tensor) -> bool:
    return all(side % TILE == 0 and side >= 128 for side in weight.shape)  # below that, casts cost too much


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the fp8 values, and the fp32 scale that turns them back into `x`."""
    largest = torch.finfo(dtype).max
    stretch = largest / x.abs().amax().float().clamp(min=1e-12)
    # Rounding can overshoot, and some versions of torch cast an overshoot to NaN.
    return (x.float() * stretch).clamp(-largest, largest).to(dtype), 1 / stretch


def quantize_weight(weight: Tensor) -> Fp8Weight:
    values, scale = quantize(weight, E4M3)
    return Fp8Weight(values, values.t().contiguous(), scale)


class Fp8Product(torch.autograd.Function):
    """`torch._scaled_mm` has no derivative, and wants its first factor row-major, its second column-major."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, scale: Tensor) -> Tensor:
        # `weight` is not read: it is here to receive the gradient.
        x8, x_scale = quantize(x, E4M3)  # (M, K)
        ctx.save_for_backward(x8, x_scale, columns, scale)
        return torch._scaled_mm(x8, rows.t(), x_scale, scale, out_dtype=x.dtype, use_fast_accum=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x8, x_scale, columns, scale = ctx.saved_tensors
        g8, g_scale = quantize(gradient.contiguous(), E5M2)  # (M, N)
        x_gradient = torch._scaled_mm(g8, columns.t(), g_scale, scale, out_dtype=gradient.dtype)  # (M, K)
        weight_gradient = torch._scaled_mm(  # (N, K)
            g8.t().contiguous(), x8.t().contiguous().t(), g_scale, x_scale, out_dtype=gradient.dtype
        )
        return x_gradient, weight_gradient, None, None, None


def fp8_linear(x: Tensor, weight: Tensor, cast: Fp8Weight) -> Tensor:
    """(..., K) -> (..., N)"""
    flat = x.reshape(-1, x.size(-1)).contiguous()
    tokens = flat.size(0)
    if tokens % TILE:  # the weight gradient sums over tokens
        output = Fp8Product.apply(F.pad(flat, (0, 0, 0, -tokens % TILE)), weight, *cast)[:tokens]
    else:
        output = Fp8Product.apply(flat, weight, *cast)
    return output.view(*x.shape[:-1], -1)


def linear(x: Tensor, weight: Tensor, cast: Fp8Weight | None) -> Tensor:
    """In fp8 if the weight comes with its cast."""
    return F.linear(x, weight) if cast is None else fp8_linear(x, weight, cast)
