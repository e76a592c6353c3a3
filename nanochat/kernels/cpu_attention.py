"""Attention for training in bf16 on AMD's CPUs. The twin is `plain_attention`.

There SDPA multiplies no faster than in fp32, and takes two fifths of a small model's step. Ordinary batched products
do use the CPU's bf16 instructions. So we cut time into bands, and give each band of queries only the bands of keys that
it can see. Where the scores are many, the backward pass computes them again, as in FlashAttention.

Shapes: B batch, T time, H heads, D head size, Q queries in a band, S keys that it sees.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanochat.kernels.cpu_products import PREFER_ONEDNN
from nanochat.model.attention import visible
from nanochat.model.config import ModelConfig
from nanochat.runtime.hardware import cpu_is_fast_at_bf16

BAND = 128  # positions
MOST_KEPT = 2**23  # scores in a layer. With the copies of their keys and values, they take about 30 MB


def suits_bands(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """The scores are rounded to bf16, so they must be small. Only the norms of `gpt.py` make sure of that."""
    is_faster = device.type == "cpu" and dtype == torch.bfloat16 and PREFER_ONEDNN and cpu_is_fast_at_bf16()
    return is_faster and not config.is_standard


def banded_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    B, T, H, _ = q.shape
    queries, keys, values = (x.transpose(1, 2).flatten(0, 1).split(BAND, dim=1) for x in (q, k, v))  # (B·H, Q, D) each
    run = attend if B * H * T * T <= MOST_KEPT else partial(checkpoint, attend, use_reentrant=False)
    positions, outputs = torch.arange(T).split(BAND), []
    for index, band in enumerate(queries):
        near = slice(max(0, index - math.ceil(window / BAND)), index + 1)
        mask = torch.where(visible(positions[index], torch.cat(positions[near]), window), 0, -math.inf).to(q.dtype)
        outputs.append(run(band, keys[near], values[near], mask).unflatten(0, (B, H)).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def attend(queries: Tensor, keys: tuple[Tensor, ...], values: tuple[Tensor, ...], mask: Tensor) -> Tensor:
    scores = torch.baddbmm(mask, queries, torch.cat(keys, dim=1).mT, alpha=queries.size(-1) ** -0.5)  # (B·H, Q, S)
    return scores.softmax(dim=-1) @ torch.cat(values, dim=1)
