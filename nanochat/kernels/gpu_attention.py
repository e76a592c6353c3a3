"""Other people's attention kernels for a GPU. Each is put behind the call of `plain_attention`, their twin.

Shapes: (B, T, H, D) in and out, for B rows, T time, H heads and D head size.
"""

import importlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nanochat.model.attention import Attention, sdpa_attention
from nanochat.runtime.console import say

FLASH_ATTENTION_3, HUB_REPOSITORY = "FlashAttention 3", "kernels-community/flash-attn3"
# Its versions are branches, which move. These are the commits of versions 2 and 1 on 24 November 2026.
HUB_COMMITS = "60400de0ac5203ddd3cf4658a19944cbfea1d684", "7cb368cf8278b583132eb72cbf312d54586df2e2"
HUB_PAUSES = 0, 3, 12  # seconds before each attempt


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


def flash_attention_3_from_hub() -> Any:
    """The cached copy first: asked plainly, `kernels` calls the Hub every time, and fails if that does."""
    import kernels
    from huggingface_hub import is_offline_mode

    for commit in HUB_COMMITS:
        with suppress(Exception):
            cached = kernels.install_kernel(HUB_REPOSITORY, revision=commit, local_files_only=True)
            return kernels.get_local_kernel(cached)
    errors = []
    for pause in HUB_PAUSES[:1] if is_offline_mode() else HUB_PAUSES:
        time.sleep(pause)
        for commit in HUB_COMMITS:  # one may have a build for this torch where the other has none
            try:
                return kernels.get_kernel(HUB_REPOSITORY, revision=commit)
            except Exception as error:
                errors.append(error)
    raise errors[0]


def load_flash_attention_3() -> Attention:
    try:
        module = importlib.import_module("flash_attn_interface")  # the user's own build comes first
    except ImportError:
        module = flash_attention_3_from_hub()
    return packaged_flash_attention(getattr(module, "flash_attn_interface", module).flash_attn_func)


def load_flash_attention_2() -> Attention:
    return packaged_flash_attention(importlib.import_module("flash_attn").flash_attn_func)


def gpu_attentions(device: torch.device) -> dict[str, Callable[[], Attention]]:
    """Loaders for bf16, the best first."""
    candidates: dict[str, Callable[[], Attention]] = {}
    # A kernel built for another GPU can end the process or spoil its CUDA context: that we cannot try.
    if torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9:
        candidates[FLASH_ATTENTION_3] = load_flash_attention_3
    else:
        say("Not using FlashAttention 3: it is made for Hopper GPUs (H100, H200).")
    candidates["the flash-attn package"] = load_flash_attention_2
    candidates["torch's flash attention"] = lambda: torch_flash_attention
    candidates["SDPA"] = lambda: sdpa_attention
    if torch.version.hip is None:
        candidates["cuDNN"] = lambda: cudnn_attention  # last: only a timing may choose it
    return candidates
