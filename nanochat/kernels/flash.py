"""Other people's GPU kernels, each behind the call of `plain_attention`: (B, T, H, D) in and out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanochat.model.attention import Attention, sdpa_attention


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
