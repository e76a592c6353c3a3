"""Choosing the device batch: how many rows go through the model at once.

It changes speed and memory but not the update, so we take the largest that fits. An estimate gives the first size to
try, and a rehearsal, one forward and backward pass, settles it. The rehearsal also does the compiling, and finds a
compiler that fails on the real model while that costs nothing.
"""

import gc
import math
from dataclasses import dataclass

import torch

from nanochat.model.config import ModelConfig
from nanochat.model.counts import count
from nanochat.model.kernels import Kernels, uncompiled
from nanochat.model.transformer import Transformer
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import first_line, say
from nanochat.runtime.errors import RunError
from nanochat.runtime.hardware import is_out_of_memory, usable_memory
from nanochat.runtime.world import World
from nanochat.train.save_size import moment_bytes

MOST_TOKENS = 2**16  # in a micro-batch; more is no faster
HEADROOM = 2 * 2**30  # bytes left free on a GPU, for evaluation and for what NCCL may still take
OUT_OF_MEMORY = "out of memory"
# Bytes that a compiled layer keeps for each token: so many for each channel of the width, and of the MLP.
# `dev/h100_step.py` counts them.
KEPT_BYTES = {None: (23, 4), "dynamic": (20.5, 2), "delayed": (18, 2)}
OUTSIDE_LAYERS = 12  # the same for the embedding, the smear and the head's input


class CompilerFailed(Exception):
    pass


@dataclass(frozen=True)
class Sizing:
    rows: int  # that a rank has in a step
    row_length: int
    given: int | None = None  # by the user: it is not lowered, except to avoid padding
    ceiling: int | None = None  # a recipe's


def activation_bytes(config: ModelConfig, fp8_scaling: str | None) -> float:
    """What a GPU's compiled forward pass keeps of each token for the backward pass, in bf16 or with fp8."""
    by_width, by_mlp = KEPT_BYTES[fp8_scaling]
    shapes, up = [shape for _, shape in count(config).shapes], (config.mlp_width, config.width)
    is_gated = config.is_standard or shapes.count(up) > shapes.count(up[::-1])
    by_mlp += 3 * is_gated  # an estimate: a gated MLP keeps two more tensors, and none is fused
    return config.depth * (by_width * config.width + by_mlp * config.mlp_width) + OUTSIDE_LAYERS * config.width


def evened(rows: int, most: int) -> int:
    """The smallest size that gets through `rows` in as few turns as `most` would: less padding."""
    turns = math.ceil(rows / most)
    return math.ceil(rows / turns)


def estimated_rows(config: ModelConfig, world: World, dtype: torch.dtype, fp8: str | None, row_length: int) -> int:
    matrices, tables, size = count(config).matrix_parameters, count(config).table_parameters, dtype.itemsize
    resident = (size + 4) * matrices + 2 * size * tables + (4 * matrices + moment_bytes(config, size)) / world.size
    if world.on_gpu:
        kept = activation_bytes(config, fp8) * size / 2
    else:  # a high guess, since running out here means swapping or being killed
        kept = 4 * (4 * config.width + config.mlp_width) * config.depth * size
    return max(1, int((usable_memory(world.device) - resident) / (kept * row_length)))


def first_size(config: ModelConfig, world: World, dtype: torch.dtype, fp8: str | None, sizing: Sizing) -> int:
    size = evened(sizing.rows, sizing.given or sizing.ceiling or max(1, MOST_TOKENS // sizing.row_length))
    if not sizing.given:
        fitting = min(world.gather(estimated_rows(config, world, dtype, fp8, sizing.row_length)))
        while size > fitting:
            size = evened(sizing.rows, size // 2)
    return size


def rehearse(
    model: Transformer, optimizer: ShardedOptimizer, kernels: Kernels, shape: tuple[int, int], spare: int = 0
) -> str:
    """Returns why it failed, or nothing. No rank talks to another here, so each can fail alone."""
    try:
        ballast = torch.empty(spare, dtype=torch.uint8, device=model.device)
        tokens = torch.arange(math.prod(shape), device=model.device).view(shape) % model.config.vocab_size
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


def release_memory() -> None:
    """torch keeps what it has freed, where NCCL and cuBLAS cannot have it."""
    gc.collect()
    torch.cuda.empty_cache()


def fit_device_batch(
    model: Transformer, optimizer: ShardedOptimizer, kernels: Kernels, world: World, sizing: Sizing, size: int
) -> int:
    """`size`, or the largest below it that fits."""
    on_gpu, given = world.on_gpu, sizing.given
    while on_gpu or kernels.compile is not uncompiled:
        spare = HEADROOM if on_gpu and not given and size > 1 else 0
        failures = world.gather(rehearse(model, optimizer, kernels, (size, sizing.row_length), spare))
        release_memory()
        if not any(failures):
            break
        if OUT_OF_MEMORY not in failures:
            raise CompilerFailed(max(failures))
        if size == 1:
            raise RunError("Out of memory with one row at a time. Lower --depth or --max-seq-len, or add GPUs.")
        if given:
            raise RunError(
                f"Out of memory. Set --device-batch-size {size // 2}, or leave it out to have it chosen. "
                "Training is the same at any size."
            )
        say(f"A device batch of {size} does not fit.")
        size = evened(sizing.rows, size // 2)
    return size
