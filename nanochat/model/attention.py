"""Causal attention in a sliding window: a position sees itself and the `window` positions before it.

Read `plain_attention` first. The others compute the same thing without ever holding the T x T scores.
All take and return (B, T, H, D): batch, time, heads, head size.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # (q, k, v, window)


def visible(query_positions: Tensor, key_positions: Tensor, window: int) -> Tensor:
    """(..., Q) and (K,) positions -> (..., Q, K), true where the query may look at the key."""
    distance = query_positions[..., None] - key_positions
    return (distance >= 0) & (distance <= window)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    positions = torch.arange(q.size(1), device=q.device)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(-1))
    scores = scores.masked_fill(~visible(positions, positions, window), -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(dim=-1), v)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """Runs everywhere. SDPA knows no window, and a mask would still pay for what it hides. So we cut time
    into blocks of one window, and show each block only its own keys and those of the block before."""
    T, (q, k, v) = q.size(1), (x.transpose(1, 2) for x in (q, k, v))  # (B, H, T, D)
    if window + 1 >= T:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    positions, outputs = torch.arange(T, device=q.device), []
    for start, queries in zip(range(0, T, window), q.split(window, dim=2), strict=True):
        near = slice(max(0, start - window), start + window)
        mask = visible(positions[start : start + window], positions[near], window)
        outputs.append(F.scaled_dot_product_attention(queries, k[:, :, near], v[:, :, near], mask).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def torch_flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """The FlashAttention 2 inside torch. It has windows, though SDPA does not pass them on."""
    T = q.size(1)
    sliding = {"window_size_left": window, "window_size_right": 0} if window < T - 1 else {}
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return torch.ops.aten._flash_attention_forward(q, k, v, None, None, T, T, 0.0, True, False, **sliding)[0]


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """NVIDIA's own kernel has no window, so it competes only for the layers that see the whole row."""
    if window < q.size(1) - 1:
        return sdpa_attention(q, k, v, window)
    q, k, v = (x.contiguous().transpose(1, 2) for x in (q, k, v))
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0].transpose(1, 2)


def packaged_flash_attention(flash_attn_func: Callable[..., Any]) -> Attention:
    """FlashAttention 2 and 3, as their authors ship them, share this call."""

    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        output = flash_attn_func(q, k, v, causal=True, window_size=(window, 0))
        return output[0] if isinstance(output, tuple) else output  # some builds add the softmax's sums

    return attention
