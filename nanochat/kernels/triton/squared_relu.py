"""The MLP's two widest products, with the squared ReLU and the casts in their epilogue: see `product.py`.

So the (M, N) tensors inside the MLP never go to memory in bf16.

Shapes: M tokens, K the model's width, N the MLP's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanochat.kernels.fp8 import E4M3, E5M2, Fp8Matrix
from nanochat.kernels.fp8_ops import Cast, relu_scale, too_small
from nanochat.kernels.triton.cast import (
    COLUMNS,
    Argument,
    Descriptor,
    Pointer,
    Scalar,
    Tile,
    Tiled,
    cast_outputs,
    operator,
    record_amax,
    record_underflow,
)
from nanochat.kernels.triton.product import launch_product, product_tile, transpose_factor


@triton.jit
def store_tiles(values: Descriptor, transposed: Descriptor, x: Tile, row: Scalar, column: Scalar) -> None:
    x = x.to(values.dtype)
    values.store([row, column], x)
    transposed.store([column, row], x.T)


@triton.jit
def forward_kernel(
    x: Descriptor, up: Descriptor, x_again: Pointer, unscale: Pointer, scale: Pointer, relu_scale: Pointer,
    values: Descriptor, transposed: Descriptor, seen: Pointer, relu8: Descriptor, x_transposed: Pointer, M: Scalar,
    N: Scalar, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOO_SMALL: tl.constexpr,
) -> None:  # fmt: skip
    total, row, column = product_tile(x, up, M, N, K, ROWS, COLUMNS, FAST=True)
    relu = tl.where(total < 0, 0.0, total * tl.load(unscale))  # it keeps NaN, without the maximum that `cast.py` shuns
    relu8.store([row, column], (relu * tl.load(relu_scale)).to(relu8.dtype))
    squared = relu * relu
    record_amax(seen, squared)
    scaled = squared * tl.load(scale)
    record_underflow(seen, scaled, row, TOO_SMALL)
    store_tiles(values, transposed, scaled, row, column)
    transpose_factor(x_again, x_transposed, row, column, M, N, K, ROWS, COLUMNS)


@triton.jit
def backward_kernel(
    gradient: Descriptor, down: Descriptor, relu8: Descriptor, unscale: Pointer, scale: Pointer, values: Descriptor,
    transposed: Descriptor, seen: Pointer, M: Scalar, N: Scalar, K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TOO_SMALL: tl.constexpr,
) -> None:  # fmt: skip
    total, row, column = product_tile(gradient, down, M, N, K, ROWS, COLUMNS, FAST=False)
    result = total * (2 * tl.load(unscale)) * relu8.load([row, column]).to(tl.float32)  # relu² has slope 2·relu
    record_amax(seen, result)
    scaled = result * tl.load(scale)
    record_underflow(seen, scaled, row, TOO_SMALL)
    store_tiles(values, transposed, scaled, row, column)


def tiled(tile: list[int], values: Tensor, transposed: Tensor, seen: Tensor) -> list[Argument]:
    return [Tiled(values, tile), Tiled(transposed, tile[::-1]), seen]


@operator
def squared_relu_product(
    x: Tensor, up: Tensor, unscale: Tensor, scale: Tensor, relu_scale: Tensor, rows: int, warps: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    M, N, tile, x_transposed = len(x), len(up), [rows, COLUMNS], x.new_empty(x.shape[::-1])
    outputs, relu8 = cast_outputs(x, M, N, E4M3), x.new_empty(M, N, dtype=E4M3)
    inputs, written = (x, unscale, scale, relu_scale), [*tiled(tile, *outputs), Tiled(relu8, tile), x_transposed]
    launch_product(forward_kernel, x, up, tile, warps, [*inputs], written, TOO_SMALL=too_small(E4M3))
    return *outputs, relu8, x_transposed


@operator
def squared_relu_backward_product(
    gradient: Tensor, down: Tensor, relu8: Tensor, unscale: Tensor, scale: Tensor, rows: int, warps: int
) -> tuple[Tensor, Tensor, Tensor]:
    outputs, tile = cast_outputs(gradient, len(gradient), len(down), E5M2), [rows, COLUMNS]
    inputs, written = (Tiled(relu8, tile), unscale, scale), tiled(tile, *outputs)
    small = too_small(E5M2)
    launch_product(backward_kernel, gradient, down, tile, warps, [*inputs], written, fast=False, TOO_SMALL=small)
    return outputs


def squared_relu(
    x8: Fp8Matrix, up8: Fp8Matrix, scale: Tensor, dtype: torch.dtype, *, tiling: tuple[int, int]
) -> tuple[Fp8Matrix, Tensor, Tensor, Fp8Matrix]:
    scales = x8.unscale * up8.unscale, scale, relu_scale(scale)
    values, transposed, seen, relu8, x_transposed = squared_relu_product(x8.values, up8.values, *scales, *tiling)
    return Fp8Matrix(values, transposed, 1 / scale), seen, relu8, Fp8Matrix(x8.values, x_transposed, x8.unscale)


def squared_relu_backward(
    g8: Fp8Matrix, down8: Fp8Matrix, relu8: Tensor, relu_unscale: Tensor, scale: Tensor, dtype: torch.dtype, *,
    tiling: tuple[int, int],
) -> Cast:  # fmt: skip
    scales = g8.unscale * down8.unscale * relu_unscale, scale
    values, transposed, seen = squared_relu_backward_product(g8.values, down8.transposed, relu8, *scales, *tiling)
    return Fp8Matrix(values, transposed, 1 / scale), seen
