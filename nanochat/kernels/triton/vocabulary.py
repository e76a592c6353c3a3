"""The kernels at the model's two ends, whose tensors are as large as the vocabulary.

`capped_logits` is the head's product, whose epilogue sums each tile's share of the softmax's denominators.
`capped_loss` then makes the gradient in fp8, in the one pass over the logits. `chunked_loss.py` explains why the cap is
a sigmoid here, and why no row's maximum is needed.

`add_rows` adds the gradient of a lookup to its table's, without a dense copy of the table in between. A micro-batch
touches about a quarter of a table's rows, some of them thousands of times. Atomic additions would come in a random
order, and round to bf16 after each. So we sort the tokens, and each row's program sums its own run of them in fp32.
The twin is `add_rows` in `optim/sharded.py`.

Shapes: M tokens, N the padded vocabulary, V a table's rows, C its width.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanochat.kernels.chunked_loss import token_losses
from nanochat.kernels.fp8 import E5M2, Fp8Matrix
from nanochat.kernels.fp8_ops import LOSS_SCALE
from nanochat.kernels.triton.cast import (
    COLUMNS,
    ROWS,
    Descriptor,
    Pointer,
    Scalar,
    Tile,
    Tiled,
    launch,
    operator,
    store_both,
)
from nanochat.kernels.triton.product import launch_product, product_tile
from nanochat.model.loss import LOGIT_CAP, Tail

TOKENS, CHANNELS = 16, 128  # of a tile of `add_rows`


@triton.jit
def squash(raw: Tile, CAP: tl.constexpr) -> Tile:
    return tl.sigmoid(raw.to(tl.float32) * (2 / CAP))


@triton.jit
def log_weights(columns: Tile, vocab_size: Scalar, first_drawn: Scalar, offset: Scalar) -> Tile:
    """Padding counts for nothing in the softmax, and a drawn class for many. These are no constants of the compiler's,
    so the machine code that is checked at the start is also that of a sampled softmax."""
    return tl.where(columns < vocab_size, tl.where(columns < first_drawn, 0.0, offset), -float("inf"))


@triton.jit
def head_kernel(
    x: Descriptor, head: Descriptor, unscale: Pointer, raw: Descriptor, shares: Pointer, M: Scalar, N: Scalar,
    vocab_size: Scalar, first_drawn: Scalar, offset: Scalar, CAP: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    total, row, column = product_tile(x, head, M, N, K, ROWS, COLUMNS, FAST=True)
    rounded = (total * tl.load(unscale)).to(raw.dtype)  # as the gradient will see it, so probabilities add up to 1
    raw.store([row, column], rounded)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)[None, :]
    logits = 2 * CAP * squash(rounded, CAP) + log_weights(columns, vocab_size, first_drawn, offset)
    tl.store(shares + column // COLUMNS * M + rows, tl.sum(tl.exp(logits), axis=1), mask=rows < M)


@triton.jit
def gradient_kernel(
    raw: Pointer, targets: Pointer, totals: Pointer, values: Pointer, transposed: Pointer, M: Scalar, N: Scalar,
    vocab_size: Scalar, first_drawn: Scalar, offset: Scalar, CAP: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    target = tl.load(targets + rows, mask=rows < M, other=-1).to(tl.int32)[:, None]
    inverse_total = 1 / tl.load(totals + rows, mask=rows < M, other=1.0)[:, None]
    squashed = squash(tl.load(raw + rows[:, None].to(tl.int64) * N + columns[None, :], mask=inside, other=0.0), CAP)

    logits = 2 * CAP * squashed + log_weights(columns[None, :], vocab_size, first_drawn, offset)
    error = tl.exp(logits) * inverse_total - (columns[None, :] == target).to(tl.float32)
    gradient = error * (4 * SCALE * squashed * (1 - squashed))  # times the cap's slope
    store_both(values, transposed, tl.where(target >= 0, gradient, 0.0), rows, columns, M, N, inside)


@operator
def head_product(
    x: Tensor, head: Tensor, unscale: Tensor, vocab_size: int, drawn: int, offset: float, dtype: torch.dtype, rows: int,
    warps: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    M, N, tile = len(x), len(head), [rows, COLUMNS]
    raw, shares = x.new_empty(M, N, dtype=dtype), unscale.new_empty(triton.cdiv(N, COLUMNS), M)
    rest: dict[str, Any] = {"vocab_size": vocab_size, "first_drawn": vocab_size - drawn, "offset": offset}
    launch_product(head_kernel, x, head, tile, warps, [unscale], [Tiled(raw, tile), shares], **rest, CAP=LOGIT_CAP)
    return raw, shares


@operator
def logit_gradients(
    raw: Tensor, targets: Tensor, totals: Tensor, vocab_size: int, drawn: int, offset: float
) -> tuple[Tensor, Tensor]:
    M, N = raw.shape
    outputs = raw.new_empty(M, N, dtype=E5M2), raw.new_empty(N, M, dtype=E5M2)
    grid = triton.cdiv(M, ROWS), triton.cdiv(N, COLUMNS)
    rest = {"M": M, "N": N, "vocab_size": vocab_size, "CAP": LOGIT_CAP, "SCALE": LOSS_SCALE}
    rest |= {"first_drawn": vocab_size - drawn, "offset": offset}
    launch(gradient_kernel, grid, [raw, targets, totals], [*outputs], **rest, ROWS=ROWS, COLUMNS=COLUMNS, num_warps=8)
    return outputs


def drawn_and_offset(tail: Tail | None) -> tuple[int, float]:
    return (tail.drawn, tail.offset) if tail else (0, 0.0)


def capped_logits(
    x8: Fp8Matrix, head8: Fp8Matrix, vocab_size: int, tail: Tail | None, dtype: torch.dtype, *, tiling: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    unscale = x8.unscale * head8.unscale
    raw, shares = head_product(x8.values, head8.values, unscale, vocab_size, *drawn_and_offset(tail), dtype, *tiling)
    return raw, shares.sum(dim=0)


def capped_loss(
    raw: Tensor, totals: Tensor, targets: Tensor, vocab_size: int, tail: Tail | None
) -> tuple[Tensor, Fp8Matrix]:
    values, transposed = logit_gradients(raw, targets, totals, vocab_size, *drawn_and_offset(tail))
    return token_losses(raw, targets, totals), Fp8Matrix(values, transposed, totals.new_full((), 1 / LOSS_SCALE))


@triton.jit
def add_rows_kernel(
    rows: Pointer, order: Pointer, starts: Pointer, table: Pointer, C: Scalar, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(starts + token), tl.load(starts + token + 1)
    if start < stop:
        sums = tl.zeros((TOKENS, COLUMNS), tl.float32)
        while start < stop:
            run = start + tl.arange(0, TOKENS)
            places = tl.load(order + run, mask=run < stop, other=0)
            inside = (run[:, None] < stop) & (columns[None, :] < C)
            sums += tl.load(rows + places[:, None] * C + columns[None, :], mask=inside, other=0.0).to(tl.float32)
            start += TOKENS
        row = table + token.to(tl.int64) * C + columns
        tl.store(row, tl.load(row, mask=columns < C).to(tl.float32) + tl.sum(sums, axis=0), mask=columns < C)


@partial(operator, mutates=["table"])
def add_sorted_rows(table: Tensor, rows: Tensor, order: Tensor, starts: Tensor) -> None:
    V, C = table.shape
    grid = V, triton.cdiv(C, CHANNELS)
    launch(add_rows_kernel, grid, [rows, order, starts], [table], C=C, TOKENS=TOKENS, COLUMNS=CHANNELS, num_warps=2)


def add_rows(table: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """(V, C) += the (M, C) rows, each at its token."""
    tokens, order = tokens.sort(stable=True)
    starts = torch.searchsorted(tokens, torch.arange(len(table) + 1, device=tokens.device))
    add_sorted_rows(table, rows.contiguous(), order, starts)
