"""Making a decoding step cheap. The twin is the model itself.

A step is hundreds of tiny operations, and starting them takes longer than doing them. With a cache of fixed
size and the lengths in a tensor, every step has the same shapes. So `fixed_step` can compile it once, and on a GPU
record it once as a CUDA graph and replay it with a single launch.

For a CPU, see `onnx_model.py`.

Shapes: B rows of the cache, V vocabulary.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.kernels.accelerate import Compiler, Kernels, accelerate
from nanochat.kernels.choose import TOLERANCE, require_agreement
from nanochat.model.cache import KVCache
from nanochat.model.layers import Transformer
from nanochat.optim.arriving import receive
from nanochat.runtime.console import first_line, say

FixedStep = Callable[[Tensor, Tensor], Tensor]  # (B, 1) tokens and (B,) lengths -> (B, V) logits


def decode(model: Transformer, cache: KVCache, tokens: Tensor, lengths: Tensor) -> Tensor:
    return model(tokens, KVCache(cache.keys, cache.values, cache.tokens, lengths, bounds=None))[:, 0]


def fixed_step(model: Transformer, cache: KVCache, compile: Compiler) -> FixedStep:
    """It takes any number of the cache's first rows. Make it while they are empty: recording writes to them."""
    receive(model.parameters())  # in RL they may still be arriving, and the compiler cannot trace the wait

    def all_rows(tokens: Tensor, lengths: Tensor) -> Tensor:
        return compile(decode)(model, cache, tokens, lengths)

    (rows, capacity), zeros = cache.tokens.shape, cache.tokens.new_zeros
    step = recorded(all_rows, zeros(rows, 1), zeros(rows)) if model.device.type == "cuda" else all_rows

    def some_rows(tokens: Tensor, lengths: Tensor) -> Tensor:
        # The others compute a token too. It goes in their last place, which not even a half-read prompt can hold.
        idle = rows - len(tokens)
        return step(F.pad(tokens, (0, 0, 0, idle)), F.pad(lengths, (0, idle), value=capacity - 1))[: len(tokens)]

    return some_rows


def try_fixed_step(model: Transformer, cache: KVCache, compile: Compiler) -> FixedStep | None:
    """If it gives the logits of a plain forward pass."""
    try:
        step, tokens = fixed_step(model, cache, compile), torch.arange(3, device=model.device)[None]
        logits = torch.stack([step(tokens[:, t, None], tokens[:, t]) for t in range(3)], dim=1)
        require_agreement(logits, accelerate(model, Kernels())(tokens), TOLERANCE[model.dtype])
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
