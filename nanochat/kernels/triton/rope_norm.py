"""Rotary positions and the norm of queries and keys, with no pass of their own.

A program takes one head of a few tokens, as two halves, since channel j rotates with channel j + D/2. Forward, that is
the epilogue of the product that makes q, k and v. Backward, it does so for q and for k, adds v's gradient as it is, and
writes all three into one fp8 matrix.

Shapes: M tokens, T time, K width, H heads, D head size.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nanochat.kernels.fp8 import E5M2, Fp8Matrix
from nanochat.kernels.fp8_ops import Cast, too_small
from nanochat.kernels.triton.cast import (
    Argument,
    Descriptor,
    Pointer,
    Scalar,
    Tile,
    Tiled,
    cast_outputs,
    launch,
    operator,
    record_amax,
    record_underflow,
    store_both,
)
from nanochat.kernels.triton.product import launch_product, product_tile, transpose_factor
from nanochat.model.layers import RMS_EPSILON, Rope

ROWS = 64


@triton.jit
def load(pointers: Tile, inside: Tile) -> Tile:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def forward_kernel(
    x: Descriptor, weight: Descriptor, x_again: Pointer, unscale: Pointer, cosines: Pointer, sines: Pointer,
    q: Descriptor, k: Descriptor, v: Descriptor, q_factors: Pointer, k_factors: Pointer, x_transposed: Pointer,
    M: Scalar, N: Scalar, T: Scalar, gain: Scalar, epsilon: Scalar, K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    D: tl.constexpr = COLUMNS
    total, row, column = product_tile(x, weight, M, N, K, ROWS, COLUMNS, FAST=True)
    total *= tl.load(unscale)
    part, channel = column // K, column % K
    if part == 2:
        v.store([row, channel], total.to(v.dtype))
    else:
        first, second = total.reshape(ROWS, 2, D // 2).permute(0, 2, 1).split()
        rows = row + tl.arange(0, ROWS)
        angles = (rows[:, None] % T) * (D // 2) + tl.arange(0, D // 2)[None, :]
        cos, sin = tl.load(cosines + angles).to(tl.float32), tl.load(sines + angles).to(tl.float32)
        first, second = first * cos + second * sin, second * cos - first * sin
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / D + epsilon)
        normed = (tl.join(first, second).permute(0, 2, 1).reshape(ROWS, D) * (gain * inverse_rms[:, None])).to(q.dtype)
        if part == 0:
            q.store([row, channel], normed)
            tl.store(q_factors + rows * (K // D) + channel // D, inverse_rms, mask=rows < M)
        else:
            k.store([row, channel], normed)
            tl.store(k_factors + rows * (K // D) + channel // D, inverse_rms, mask=rows < M)
    transpose_factor(x_again, x_transposed, row, column, M, N, K, ROWS, COLUMNS)


@triton.jit
def backward_kernel(
    q_gradient: Pointer, k_gradient: Pointer, v_gradient: Pointer, q: Pointer, q_factors: Pointer, k: Pointer,
    k_factors: Pointer, cosines: Pointer, sines: Pointer, scale: Pointer, values: Pointer, transposed: Pointer,
    seen: Pointer, M: Scalar, T: Scalar, H: Scalar, gain: Scalar, D: tl.constexpr, ROWS: tl.constexpr,
    HALF: tl.constexpr, TOO_SMALL: tl.constexpr,
) -> None:  # fmt: skip
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, HALF)  # HALF is D/2 as a power of two
    inside = (rows[:, None] < M) & (channels[None, :] < D // 2)
    head = tl.program_id(1)
    angles = (rows[:, None] % T) * (D // 2) + channels[None, :]
    place = (rows[:, None].to(tl.int64) * H + head) * D + channels[None, :]
    for part in tl.static_range(3):
        gradient = (q_gradient, k_gradient, v_gradient)[part]
        first, second = load(gradient + place, inside), load(gradient + place + D // 2, inside)
        if part < 2:
            output, factors = (q, k)[part], (q_factors, k_factors)[part]
            normed_first, normed_second = (
                load(output + place, inside) / gain,
                load(output + place + D // 2, inside) / gain,
            )
            # A norm passes on only the part of the gradient that is at right angles to its output.
            along = tl.sum(first * normed_first + second * normed_second, axis=1)[:, None] / D
            factor = gain * load(factors + rows * H + head, rows < M)[:, None]
            first, second = factor * (first - normed_first * along), factor * (second - normed_second * along)
            cos, sin = load(cosines + angles, inside), load(sines + angles, inside)
            first, second = first * cos - second * sin, second * cos + first * sin  # rotate back
        record_amax(seen, tl.maximum(tl.abs(first), tl.abs(second)))
        first, second = first * tl.load(scale), second * tl.load(scale)
        record_underflow(seen, first, tl.program_id(0) * ROWS, TOO_SMALL)
        record_underflow(seen, second, tl.program_id(0) * ROWS, TOO_SMALL)
        columns = (part * H + head) * D + channels
        store_both(values, transposed, first, rows, columns, M, 3 * H * D, inside)
        store_both(values, transposed, second, rows, columns + D // 2, M, 3 * H * D, inside)


@operator
def qkv_product(
    x: Tensor, weight: Tensor, unscale: Tensor, cos: Tensor, sin: Tensor, gain: float, rows: int, warps: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A tile is as wide as a head, so that must be a power of two. All rows have the same positions."""
    (M, K), T, D = x.shape, cos.size(1), 2 * cos.size(3)
    assert len(cos) == 1 and len(weight) == 3 * K
    q, k, v = (cos.new_empty(M // T, T, K // D, D) for _ in "qkv")
    q_factors, k_factors = (unscale.new_empty(M // T, T, K // D, 1) for _ in "qk")
    tile, inputs, x_transposed = [rows, D], (x, unscale, cos, sin), x.new_empty(K, M)
    outputs: list[Argument] = [Tiled(each.view(M, K), tile) for each in (q, k, v)]
    outputs += [q_factors, k_factors, x_transposed]
    launch_product(forward_kernel, x, weight, tile, warps, [*inputs], outputs, T=T, gain=gain, epsilon=RMS_EPSILON)
    return q, q_factors, k, k_factors, v, x_transposed


@operator
def rotate_and_norm_backward(
    gradients: list[Tensor], saved: list[Tensor], cos: Tensor, sin: Tensor, gain: float, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    B, T, H, D = gradients[0].shape
    outputs, grid = cast_outputs(scale, B * T, 3 * H * D, E5M2), (triton.cdiv(B * T, ROWS), H)
    rest = {"M": B * T, "T": T, "H": H, "D": D, "gain": gain, "TOO_SMALL": too_small(E5M2)}
    rest |= {"ROWS": ROWS, "HALF": triton.next_power_of_2(D // 2)}
    launch(backward_kernel, grid, [*gradients, *saved, cos, sin, scale], [*outputs], **rest, num_warps=8)
    return outputs


def rope_norm(x8: Fp8Matrix, w8: Fp8Matrix, rope: Rope, gain: float, *, tiling: tuple[int, int]) -> tuple[Any, ...]:
    *outputs, x_transposed = qkv_product(x8.values, w8.values, x8.unscale * w8.unscale, *rope, gain, *tiling)
    return *outputs, Fp8Matrix(x8.values, x_transposed, x8.unscale)


def rope_norm_backward(gradients: list[Tensor], outputs: list[Tensor], rope: Rope, gain: float, scale: Tensor) -> Cast:
    values, transposed, seen = rotate_and_norm_backward(gradients, outputs, *rope, gain, scale)
    return Fp8Matrix(values, transposed, 1 / scale), seen
