"""Making a decoding step cheap to launch.

A step is hundreds of tiny operations, and starting them takes longer than doing them. With a cache of fixed
size and the lengths in a tensor, every step has the same shapes. So it can be compiled once, and on a GPU
recorded once as a CUDA graph and replayed with a single launch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.kernels.trials import TOLERANCE, require_agreement
from nanochat.model.cache import KVCache
from nanochat.model.kernels import Compiler, Kernels
from nanochat.model.transformer import Transformer
from nanochat.runtime.console import first_line, say

FixedStep = Callable[[Tensor, Tensor], Tensor]  # (B, 1) tokens and (B,) lengths -> (B, V) logits


def decode(model: Transformer, kernels: Kernels, cache: KVCache, tokens: Tensor, lengths: Tensor) -> Tensor:
    return model(tokens, kernels, KVCache(cache.keys, cache.values, cache.tokens, lengths, bounds=None))[:, 0]


def fixed_step(model: Transformer, kernels: Kernels, cache: KVCache, compile: Compiler) -> FixedStep:
    """It takes any number of the cache's first rows. Make it while they are empty: recording writes to them."""

    def all_rows(tokens: Tensor, lengths: Tensor) -> Tensor:
        return compile(decode)(model, kernels, cache, tokens, lengths)

    rows, zeros = len(cache.tokens), cache.tokens.new_zeros
    step = recorded(all_rows, zeros(rows, 1), zeros(rows)) if model.device.type == "cuda" else all_rows

    def some_rows(tokens: Tensor, lengths: Tensor) -> Tensor:
        idle = rows - len(tokens)  # they compute a token at position 0, which nobody reads
        return step(F.pad(tokens, (0, 0, 0, idle)), F.pad(lengths, (0, idle)))[: len(tokens)]

    return some_rows


def try_fixed_step(model: Transformer, kernels: Kernels, cache: KVCache, compile: Compiler) -> FixedStep | None:
    """If it gives the logits of a plain forward pass."""
    try:
        step, tokens = fixed_step(model, kernels, cache, compile), torch.arange(3, device=model.device)[None]
        logits = torch.stack([step(tokens[:, t, None], tokens[:, t]) for t in range(3)], dim=1)
        require_agreement(logits, model(tokens), TOLERANCE[model.dtype])
        return step
    except Exception as error:
        say(f"Not using the fixed-shape decoding step: {first_line(error)}")
        return None


def recorded(step: FixedStep, tokens: Tensor, lengths: Tensor) -> FixedStep:
    """A graph reads and writes fixed addresses: inputs are copied in, and the output is copied out."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # compiling and the libraries' first allocations must not be recorded
        for _ in range(2):
            step(tokens, lengths)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = step(tokens, lengths)

    def replay(new_tokens: Tensor, new_lengths: Tensor) -> Tensor:
        tokens.copy_(new_tokens)
        lengths.copy_(new_lengths)
        graph.replay()
        return logits.clone()

    return replay
