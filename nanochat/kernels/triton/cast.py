"""A cast to fp8 that also writes the transpose and finds the amax: the simplest of our kernels. And `launch`,
which starts any of them: on a GPU, in Triton's interpreter on a CPU, or not at all while torch.compile traces.

A Triton kernel is a function of one tile. The launch starts a grid of programs, and each works out from its
`program_id` which tile is its own. It loads that into registers, and everything that it does there costs no memory
traffic. Here it reads two bytes a value and writes two, where separate passes would read five.

No kernel here clamps before it casts, since the GPU's conversion saturates by itself. A clamp would even do harm:
next to a minimum or maximum that keeps NaN, NVIDIA's assembler can spoil the transposed copy (Triton's issue 11111).

Shapes: M rows, N columns.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from triton.tools.tensor_descriptor import TensorDescriptor

from nanochat.kernels.fp8 import E4M3, E5M2, Fp8Matrix
from nanochat.kernels.fp8_ops import SAMPLE_TOKENS, Cast, too_small

# Inside a kernel, all of these but the last are Triton's one type of value. The names are for the reader.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Descriptor: TypeAlias = tl.tensor_descriptor  # what a `Tiled` argument becomes

ROWS, COLUMNS = 64, 128  # of a tile: each is a long enough run of bytes in one of the two layouts
SAMPLED_ROWS = tl.constexpr(SAMPLE_TOKENS)


class Tiled(NamedTuple):
    """A matrix that a kernel moves in whole tiles. Hopper's copy engine (TMA) does that, and handles the edges."""

    tensor: Tensor
    tile: list[int]


Argument = Tensor | Tiled


def operator(function: Callable[..., Any], mutates: Sequence[str] = ()) -> Any:
    """Makes a function that allocates and launches into a PyTorch operator, which compiled code calls as it is."""
    registered = torch.library.custom_op(f"nanochat::{function.__name__}", function, mutates_args=mutates)
    registered.register_fake(function)
    return registered


def tensor_of(argument: Argument) -> Tensor:
    return argument.tensor if isinstance(argument, Tiled) else argument


def for_triton(argument: Argument, tensor: Tensor) -> Any:
    return TensorDescriptor.from_tensor(tensor, argument.tile) if isinstance(argument, Tiled) else tensor


def launch(kernel: Any, grid: tuple[int, ...], inputs: list[Argument], outputs: list[Argument], **rest: Any) -> None:
    """The kernel takes its inputs, then its outputs, then the rest by name."""
    results = [tensor_of(output) for output in outputs]
    if results[0].is_meta or is_fake(results[0]):
        return
    # The interpreter rounds wrongly when it stores bf16 or fp8. So there the kernel writes fp32, and torch rounds.
    written = [result.float() for result in results] if results[0].is_cpu else results
    kernel[grid](*map(for_triton, inputs + outputs, [*map(tensor_of, inputs), *written]), **rest)
    for result, wide in zip(results, written, strict=True):
        if wide is not result:
            if result.dtype in (E4M3, E5M2):  # a GPU's conversion to fp8 saturates, and torch's may not
                wide.clamp_(torch.finfo(result.dtype).min, torch.finfo(result.dtype).max)
            result.copy_(wide)


@triton.jit
def record_amax(seen: Pointer, x: Tile) -> None:
    tl.atomic_max(seen, tl.max(tl.abs(x)), sem="relaxed")  # all programs share one number


@triton.jit
def record_underflow(seen: Pointer, scaled: Tile, first_row: Scalar, TOO_SMALL: tl.constexpr) -> None:
    if first_row < SAMPLED_ROWS:
        tl.atomic_add(seen + 1, tl.sum((scaled != 0).to(tl.float32)), sem="relaxed")
        tl.atomic_add(seen + 2, tl.sum((tl.abs(scaled) > TOO_SMALL).to(tl.float32)), sem="relaxed")


@triton.jit
def store_both(
    values: Pointer, transposed: Pointer, x: Tile, rows: Tile, columns: Tile, M: Scalar, N: Scalar, inside: Tile,
) -> None:  # fmt: skip
    """Triton passes the tile through shared memory, so that both stores write neighbouring bytes."""
    x = x.to(values.dtype.element_ty)
    tl.store(values + rows[:, None].to(tl.int64) * N + columns[None, :], x, mask=inside)
    tl.store(transposed + columns[None, :].to(tl.int64) * M + rows[:, None], x, mask=inside)


@triton.jit
def cast_kernel(
    source: Pointer, scale: Pointer, values: Pointer, transposed: Pointer, seen: Pointer, M: Scalar, N: Scalar,
    TOO_SMALL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows[:, None] < M) & (columns[None, :] < N)  # tiles at the edges stick out
    x = tl.load(source + rows[:, None].to(tl.int64) * N + columns[None, :], mask=inside, other=0.0).to(tl.float32)
    record_amax(seen, x)
    scaled = x * tl.load(scale)
    record_underflow(seen, scaled, tl.program_id(0) * ROWS, TOO_SMALL)
    store_both(values, transposed, scaled, rows, columns, M, N, inside)


@triton.jit
def transpose_tile(source: Pointer, transposed: Pointer, rows: Tile, columns: Tile, M: Scalar, N: Scalar) -> None:
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    x = tl.load(source + rows[:, None].to(tl.int64) * N + columns[None, :], mask=inside)
    tl.store(transposed + columns[None, :].to(tl.int64) * M + rows[:, None], x, mask=inside)


@triton.jit
def transpose_kernel(source: Pointer, transposed: Pointer, M: Scalar, N: Scalar, SIDE: tl.constexpr) -> None:
    rows, columns = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    transpose_tile(source, transposed, rows, columns, M, N)


@operator
def transpose(values: Tensor) -> Tensor:
    """For values that a norm's kernel has cast. That one works along whole rows, so it would transpose badly."""
    M, N = values.shape
    transposed, grid = values.new_empty(N, M), (triton.cdiv(M, COLUMNS), triton.cdiv(N, COLUMNS))
    launch(transpose_kernel, grid, [values], [transposed], M=M, N=N, SIDE=COLUMNS, num_warps=8)
    return transposed


def cast_outputs(like: Tensor, M: int, N: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the values, their transpose, and the three numbers of `fp8_ops.measure`."""
    return like.new_empty(M, N, dtype=dtype), like.new_empty(N, M, dtype=dtype), like.new_zeros(3, dtype=torch.float32)


@operator
def cast_and_transpose(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    M, N = x.shape
    outputs, grid = cast_outputs(x, M, N, dtype), (triton.cdiv(M, ROWS), triton.cdiv(N, COLUMNS))
    rest = {"M": M, "N": N, "TOO_SMALL": too_small(dtype), "ROWS": ROWS, "COLUMNS": COLUMNS}
    launch(cast_kernel, grid, [x, scale], [*outputs], **rest, num_warps=8)
    return outputs


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Cast:
    values, transposed, seen = cast_and_transpose(x.contiguous(), scale, dtype)
    return Fp8Matrix(values, transposed, 1 / scale), seen
