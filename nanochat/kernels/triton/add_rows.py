"""Adding the gradient of a lookup to its table's, without a dense copy of the table in between.

A micro-batch touches about a quarter of a table's rows, some of them thousands of times. Atomic additions would
come in a random order, and round to bf16 after each. So we sort the tokens, and each row's program sums its own run
of them in fp32. The twin is `add_rows` in `optim/bucket.py`.

Shapes: V rows, C width, M tokens.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanochat.kernels.triton.launch import Pointer, Scalar, launch, operator

TOKENS, COLUMNS = 16, 128  # of a tile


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
    grid = V, triton.cdiv(C, COLUMNS)
    launch(add_rows_kernel, grid, [rows, order, starts], [table], C=C, TOKENS=TOKENS, COLUMNS=COLUMNS, num_warps=2)


def add_rows(table: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """(V, C) += the (M, C) rows, each at its token."""
    tokens, order = tokens.sort(stable=True)
    starts = torch.searchsorted(tokens, torch.arange(len(table) + 1, device=tokens.device))
    add_sorted_rows(table, rows.contiguous(), order, starts)
