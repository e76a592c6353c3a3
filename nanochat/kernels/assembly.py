"""From a model to what the loop needs: kernels, an optimizer and a device batch, tried on this machine.

All of it happens before the first update, while a fault still costs nothing. A rehearsal, one forward and backward
pass, shows whether a device batch fits. It also does the compiling, and finds a compiler that fails on the real model.
"""

import gc
import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanochat.kernels import checks
from nanochat.kernels.accelerate import Kernels, accelerate, uncompiled
from nanochat.kernels.choose import announce, choose_kernels, failure_of, give_up_compiling, leave_out, works
from nanochat.kernels.cpu_attention import banded_attention, suits_bands
from nanochat.kernels.crashes import CrashedBefore, on_trial
from nanochat.kernels.fp8 import DynamicScaling
from nanochat.kernels.fp8_delayed import DelayedScaling, DelayedScalingOptimizer, Scales
from nanochat.kernels.tuner import Tuner
from nanochat.model.config import ModelConfig
from nanochat.model.layers import Transformer
from nanochat.optim.plain import Group
from nanochat.optim.sharded import ShardedOptimizer, add_rows
from nanochat.runtime.console import RunError, first_line, say
from nanochat.runtime.hardware import is_out_of_memory, keep_freed_memory
from nanochat.runtime.world import World

HEADROOM = 2 * 2**30  # bytes left free on a GPU, for evaluation and for what NCCL may still take
OUT_OF_MEMORY = "out of memory"


class CompilerFailed(Exception):
    pass


class RowTooLarge(RunError):
    pass


@dataclass(frozen=True)
class Sizing:
    rows: int  # that a rank has in a step
    row_length: int
    given: int | None = None  # by the user: it is not lowered, except to avoid padding
    ceiling: int | None = None  # a recipe's


@dataclass(frozen=True)
class Wishes:
    compile: bool = True
    fp8_scaling: str | None = None  # "delayed" or "dynamic"; None for no fp8
    reduce_in_bf16: bool = False
    is_recipe: bool = False  # it keeps its fp8, and stops if it cannot be compiled
    triton: Collection[str] = tuple(checks.TRITON_FILES)  # our kernels that may be tried
    recompute: bool = False  # from the start. Otherwise only if a rehearsal finds that one row does not fit


class Assembly(NamedTuple):
    kernels: Kernels
    optimizer: ShardedOptimizer
    device_batch_size: int


def assemble(
    model: Transformer,
    groups: list[Group],
    world: World,
    dtype: torch.dtype,
    wishes: Wishes,
    sizing: Sizing,
    first_size: Callable[[str | None], int],
    choices: Path,
) -> Assembly:
    """`first_size` estimates the device batch for a kind of fp8 scaling. A GPU's choices, and the reasons for them,
    are kept in the file `choices`."""
    config, on_gpu = model.config, world.on_gpu
    if world.device.type == "cpu" and not config.origin:  # a published model may need all the memory that there is
        keep_freed_memory()
    options: dict[str, Any] = {"compile": wishes.compile, "must_compile": wishes.is_recipe, "for_training": True}
    kernels = choose_kernels(world, dtype, config.head_dim, **options, row_length=sizing.row_length)
    kernels = replace(kernels, recompute_above=0 if wishes.recompute else None)
    scaling = wishes.fp8_scaling if wishes.fp8_scaling and can_use_fp8(kernels, world, dtype, config) else None
    size, attention = first_size(scaling), next(iter(kernels.attentions))
    tuner = Tuner(world, choices) if on_gpu else None
    if tuner:
        kernels, attention = tuner.attention(kernels, config, (size, sizing.row_length), dtype)
    elif suits_bands(config, world.device, dtype):
        kernels, attention = replace(kernels, attention=banded_attention), "attention in bands"
    if scaling == "dynamic":
        kernels = replace(kernels, fp8=DynamicScaling())
    elif scaling:
        kernels = replace(kernels, fp8=DelayedScaling(Scales(model, world), checks.sound_fused_methods(model, world)))

    def with_sound_triton(kernels: Kernels, names: Collection[str], rows: int) -> Kernels:
        if not isinstance(kernels.fp8, DelayedScaling):
            return kernels
        examples = checks.Examples(config, rows, sizing.row_length, kernels.chunk_logits, world.device, dtype)
        sound = checks.sound_triton_kernels(world, examples, checks.needed(names, model, kernels.fp8))
        sound = tuner.triton(sound, examples, kernels.compile) if tuner else sound
        return checks.with_triton(kernels, sound)

    offered = checks.with_tilings(wishes.triton) if tuner else wishes.triton
    kernels, checked = with_sound_triton(kernels, offered, size), size
    optimizer = make_optimizer(groups, world, dtype, kernels, wishes.reduce_in_bf16)
    release_memory()
    if on_gpu:
        optimizer.open_connections()
    while True:
        if tuner:
            tuner.save()  # in case this start gets no further
        try:
            size = fit(kernels, model, optimizer, world, sizing, size)
            if tuner:
                shape = size, sizing.row_length
                kernels = tuner.precision(kernels, partial(run_pass, model, optimizer, shape), wishes.is_recipe)
                if size != checked:  # the run's real shapes have turned out to be others
                    kernels = with_sound_triton(kernels, kernels.triton, size)
                require_sound_gradients(model, kernels, world, shape)
                tuner.save(kernels, size)
            announce(kernels, world, dtype, attention)
            if kernels.recompute_above is not None:
                say("One row's activations do not fit, so each block runs again in the backward pass.")
            return Assembly(kernels, optimizer, size)
        except RowTooLarge:
            if kernels.recompute_above is not None:
                raise
            kernels, size = replace(kernels, recompute_above=0), 1
        except CompilerFailed as failure:
            kernels = step_down(kernels, world, str(failure), wishes.is_recipe)
            if kernels.compile is uncompiled:
                optimizer.compile = uncompiled


def evened(rows: int, most: int) -> int:
    """The smallest size that gets through `rows` in as few turns as `most` would: less padding."""
    turns = math.ceil(rows / most)
    return math.ceil(rows / turns)


def rehearse(
    model: Transformer, optimizer: ShardedOptimizer, kernels: Kernels, shape: tuple[int, int], spare: int = 0
) -> str:
    """Returns why it failed, or nothing. No rank talks to another here, so each can fail alone."""
    breaks_before = graph_breaks()
    try:
        ballast = torch.empty(spare, dtype=torch.uint8, device=model.device)
        tokens = torch.arange(math.prod(shape), device=model.device).view(shape) % model.config.vocab_size
        optimizer.backward(accelerate(model, kernels).loss(tokens, tokens), is_last=False)
        del ballast
        return next((f"part of a block cannot be compiled: {why}" for why in graph_breaks() - breaks_before), "")
    except Exception as error:
        if not is_out_of_memory(error) and kernels.compile is uncompiled:
            raise
        return OUT_OF_MEMORY if is_out_of_memory(error) else first_line(error)
    finally:
        model.zero_grad()
        optimizer.forget_gradients()


def graph_breaks() -> Counter[str]:
    """Why the compiler has left code uncompiled, apart from attention, where we ask it to. It does so in silence."""
    reasons = torch._dynamo.utils.counters["graph_break"]
    return Counter({why.partition("\n")[0]: n for why, n in reasons.items() if "torch.compiler.disable" not in why})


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
            raise RowTooLarge(
                "Out of memory with one row at a time. Lower --depth or --max-seq-len, or add GPUs. "
                "To fine-tune, `nanochat plan --model MODEL` names the flags that fit."
            )
        if given:
            raise RunError(
                f"Out of memory. Set --device-batch-size {size // 2}, or leave it out to have it chosen. "
                "Training is the same at any size."
            )
        say(f"A device batch of {size} does not fit.")
        size = evened(sizing.rows, size // 2)
    return size


def compiled_code(kernels: Kernels) -> str:
    """Its name on trial. Each step down has another, so that a crash rules out only one."""
    if kernels.triton:
        return "compiled code with our Triton kernels"
    return f"compiled code with {kernels.fp8}" if kernels.fp8 else "compiled code"


def fit(
    kernels: Kernels, model: Transformer, optimizer: ShardedOptimizer, world: World, sizing: Sizing, size: int
) -> int:
    """`fit_device_batch` is the first to run the compiled model."""
    may_crash = world.on_gpu and kernels.compile is not uncompiled
    try:
        with on_trial(world, compiled_code(kernels)) if may_crash else nullcontext():
            return fit_device_batch(model, optimizer, kernels, world, sizing, size)
    except CrashedBefore as crash:
        raise CompilerFailed(crash) from None


def step_down(kernels: Kernels, world: World, reason: str, must_compile: bool) -> Kernels:
    """After compiled code has failed: first without our Triton kernels, and then without the compiler."""
    if kernels.triton:
        leave_out(world, "our Triton kernels", f"in compiled code, {reason}")
        return checks.with_triton(kernels, [])
    give_up_compiling(world, reason, must_compile)
    kernels = replace(kernels, compile=uncompiled)
    return kernels if kernels.fp8 and fp8_pays(kernels, world) else replace(kernels, fp8=None)


def can_use_fp8(kernels: Kernels, world: World, dtype: torch.dtype, config: ModelConfig) -> bool:
    casts = partial(checks.check_compiled_casts, config, kernels.compile, world.device, dtype)
    if not (fp8_pays(kernels, world) and checks.fp8_works(world, dtype)):
        return False
    return not world.on_gpu or works(world, "fp8", casts)


def fp8_pays(kernels: Kernels, world: World) -> bool:
    """A CPU is only asked for fp8 to show its numbers."""
    if slow := world.on_gpu and kernels.compile is uncompiled:
        leave_out(world, "fp8", "uncompiled, its casts cost more than its products save.")
    return not slow


def add_rows_for(kernels: Kernels) -> Callable[..., None]:
    """What the optimizer needs for the sparse gradients that these kernels' lookups give."""
    return checks.triton_kernel("add_rows") if "add_rows" in kernels.triton else add_rows


def make_optimizer(
    groups: list[Group], world: World, dtype: torch.dtype, kernels: Kernels, reduce_in_bf16: bool
) -> ShardedOptimizer:
    arguments = groups, world, dtype, reduce_in_bf16, uncompiled, add_rows_for(kernels)
    optimizer: ShardedOptimizer
    if isinstance(kernels.fp8, DelayedScaling):
        optimizer = DelayedScalingOptimizer(kernels.fp8.scales, *arguments)
    else:
        optimizer = ShardedOptimizer(*arguments)
    trial = partial(checks.check_compiled_updates, optimizer, kernels.compile)
    if kernels.compile is not uncompiled and works(world, "the compiled optimizer", trial):
        optimizer.compile = kernels.compile
    return optimizer


def run_pass(model: Transformer, optimizer: ShardedOptimizer, shape: tuple[int, int], kernels: Kernels) -> None:
    if failure := rehearse(model, optimizer, kernels, shape):
        raise RuntimeError(failure)


def require_sound_gradients(model: Transformer, kernels: Kernels, world: World, shape: tuple[int, int]) -> None:
    def check() -> None:
        try:
            return checks.check_compiled_gradients(model, kernels, shape)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        release_memory()  # eager code keeps far more than compiled code does
        checks.check_compiled_gradients(model, kernels, (1, shape[1]))

    failure = kernels.compile is not uncompiled and failure_of(world, compiled_code(kernels), check)
    release_memory()
    if failure:
        raise CompilerFailed(failure)
