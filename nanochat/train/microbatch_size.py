"""Choosing the device batch: how many rows go through the model at once.

It changes speed and memory but not the update, so we take the largest that fits. An estimate rules out the
hopeless sizes and a rehearsal, one forward and backward pass, settles it. The rehearsal also does the
compiling, and finds a compiler that fails on the real model while that costs nothing.
"""

import gc
import math
from dataclasses import dataclass, replace

import torch

from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels, uncompiled
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import first_line, say
from nanochat.runtime.errors import RunError
from nanochat.runtime.hardware import is_out_of_memory, usable_memory
from nanochat.runtime.world import World

MOST_TOKENS = 2**16  # in a micro-batch; more is no faster
HEADROOM = 2 * 2**30  # bytes left free on a GPU, for NCCL's buffers and for evaluation
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Sizing:
    rows: int  # that a rank has in a step
    row_length: int
    given: int | None = None  # by the user: it is not lowered, except to avoid padding
    ceiling: int | None = None  # a recipe's


def evened(rows: int, most: int) -> int:
    """The smallest size that gets through `rows` in as few turns as `most` would: less padding."""
    turns = math.ceil(rows / most)
    return math.ceil(rows / turns)


def estimated_rows(model: GPT, optimizer: ShardedOptimizer, row_length: int, world: World) -> int:
    config = model.config
    tensors = [t for b in optimizer.buckets for t in (b.weights, b.gradients, *b.moments.values())]
    free = usable_memory(world.device) - sum(tensor.nbytes for tensor in tensors)
    # The values that a layer keeps for each token. On a GPU we guess low, since the rehearsal corrects us;
    # elsewhere high, since running out there means swapping or being killed.
    kept = 4 * config.width + config.mlp_width
    if world.device.type != "cuda":
        kept *= 4
    return max(1, free // (kept * config.depth * model.dtype.itemsize * row_length))


def rehearse(model: GPT, optimizer: ShardedOptimizer, kernels: Kernels, shape: tuple[int, int], spare: int = 0) -> str:
    """Returns why it failed, or nothing. No rank talks to another here, so each can fail alone."""
    try:
        ballast = torch.empty(spare, dtype=torch.uint8, device=model.device)
        tokens = torch.zeros(shape, dtype=torch.long, device=model.device)
        model.cast_weights(kernels)
        optimizer.backward(model.loss(tokens, tokens, kernels), is_last=False)
        del ballast
        return ""
    except Exception as error:
        if not is_out_of_memory(error) and kernels.compile is uncompiled:
            raise
        return OUT_OF_MEMORY if is_out_of_memory(error) else first_line(error)
    finally:
        model.zero_grad()
        optimizer.forget_gradients()


def first_size(model: GPT, optimizer: ShardedOptimizer, world: World, sizing: Sizing) -> int:
    size = evened(sizing.rows, sizing.given or sizing.ceiling or max(1, MOST_TOKENS // sizing.row_length))
    if not sizing.given:
        fitting = min(world.gather(estimated_rows(model, optimizer, sizing.row_length, world)))
        while size > fitting:
            size = evened(sizing.rows, size // 2)
    return size


def fit_device_batch(
    model: GPT, optimizer: ShardedOptimizer, kernels: Kernels, world: World, sizing: Sizing
) -> tuple[int, Kernels]:
    size, given = first_size(model, optimizer, world, sizing), sizing.given
    on_gpu = world.device.type == "cuda"
    while on_gpu or kernels.compile is not uncompiled:
        spare = HEADROOM if on_gpu and not given and size > 1 else 0
        failures = world.gather(rehearse(model, optimizer, kernels, (size, sizing.row_length), spare))
        if not any(failures):
            break
        if OUT_OF_MEMORY not in failures:
            say(f"Not using torch.compile: {max(failures)}")
            kernels = replace(kernels, compile=uncompiled)
        elif size == 1:
            raise RunError("Out of memory with one row at a time. Lower --depth or --max-seq-len, or add GPUs.")
        elif given:
            raise RunError(
                f"Out of memory. Set --device-batch-size {size // 2}, or leave it out to have it chosen. "
                "Training is the same at any size."
            )
        else:
            say(f"A device batch of {size} does not fit.")
            size = evened(sizing.rows, size // 2)
        gc.collect()
        torch.cuda.empty_cache()
    return size, kernels
