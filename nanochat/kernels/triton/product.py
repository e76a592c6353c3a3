"""The loop of an fp8 matrix product, for kernels that add an epilogue to it.

A product's program sums one tile of the output in registers. The epilogue is what it does with that tile before it
stores it, so no other kernel has to read the output back.

A larger tile loads fewer bytes for each FLOP. A smaller one lets two programs share a multiprocessor (SM), and one can
then multiply while the other is in its epilogue. Which wins is found by timing: see `TILINGS` in `../checks.py`.

Shapes: a is (M, K), b is (N, K), and their product (M, N).
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nanochat.kernels.triton.cast import Argument, Descriptor, Pointer, Scalar, Tile, Tiled, launch, transpose_tile

DEPTH = tl.constexpr(128)  # how much of K a program takes at a time
BAND = tl.constexpr(2048)  # rows


@triton.jit
def product_tile(
    a: Descriptor, b: Descriptor, M: Scalar, N: Scalar, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple[Tile, Scalar, Scalar]:  # fmt: skip
    """This program's tile of a @ b.T, and where it starts. The programs work through one band of rows at a time, so
    that those which run together find each other's factors in the L2 cache."""
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, BAND // ROWS)
    row, column = i * ROWS, j * COLUMNS
    if FAST:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    else:
        # The tensor cores sum with few bits, so add their result in true fp32 after each piece. That result needs
        # registers too, and half as many if we take half of the rows at a time.
        top, bottom = tl.zeros((ROWS // 2, COLUMNS), tl.float32), tl.zeros((ROWS // 2, COLUMNS), tl.float32)
        for k in range(0, K, DEPTH):
            piece = b.load([column, k]).T
            top = tl.dot(a.load([row, k]), piece, top, max_num_imprecise_acc=DEPTH)
            bottom = tl.dot(a.load([row + ROWS // 2, k]), piece, bottom, max_num_imprecise_acc=DEPTH)
        total = tl.join(top, bottom).permute(2, 0, 1).reshape(ROWS, COLUMNS)
    return total, row, column


@triton.jit
def transpose_factor(
    a: Pointer, transposed: Pointer, row: Scalar, column: Scalar, M: Scalar, N: Scalar, K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The weight's gradient will need a.T, and these rows of a are in the cache now. Their programs share them out.

    Not by the copy engine: Triton would fill its tile byte by byte, with eight threads queueing at each bank."""
    for k in tl.range(column // COLUMNS * DEPTH, K, tl.cdiv(N, COLUMNS) * DEPTH, num_stages=1):
        transpose_tile(a, transposed, row + tl.arange(0, ROWS), k + tl.arange(0, DEPTH), M, K)


def launch_product(
    kernel: Any, a: Tensor, b: Tensor, tile: list[int], warps: int, inputs: list[Argument], outputs: list[Argument],
    fast: bool = True, **rest: Any,
) -> None:  # fmt: skip
    """The kernel takes the factors before its other inputs. `fast` is what it gives `product_tile`."""
    (M, K), N, (rows, columns) = a.shape, len(b), tile
    factors = Tiled(a, [rows if fast else rows // 2, DEPTH.value]), Tiled(b, [columns, DEPTH.value])
    rest |= {"M": M, "N": N, "K": K, "ROWS": rows, "COLUMNS": columns, "num_warps": warps, "num_stages": 3}
    launch(kernel, (triton.cdiv(M, rows) * triton.cdiv(N, columns),), [*factors, *inputs], outputs, **rest)
