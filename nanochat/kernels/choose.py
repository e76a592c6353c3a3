"""Choosing kernels by trying them.

That a kernel imports says little: FlashAttention 3 imports on GPUs where it then crashes. So each fast path
runs a small forward and backward pass against its plain twin. The first that agrees is taken, and we print
why each better one was not.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.kernels import flash
from nanochat.kernels.cpu_linear import cpu_linear
from nanochat.model import attention
from nanochat.model.attention import Attention
from nanochat.model.fp8 import fp8_linear, quantize_weight
from nanochat.model.kernels import Compiler, Kernels, make_compiler, uncompiled
from nanochat.model.loss import IGNORE, chunked_loss, fused_loss, plain_loss
from nanochat.runtime.console import first_line, say
from nanochat.runtime.world import World

FLASH_ATTENTION_3 = "kernels-community/flash-attn3", 2  # on the Hub, and the version that we pin
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2}  # of ‖error‖ / ‖truth‖
# A GPU wants few large launches; a CPU wants a chunk that stays in its cache.
CHUNK_LOGITS = {"cuda": 2**29, "mps": 2**25, "cpu": 2**22}
FP8_TOLERANCE = 0.15  # e5m2 keeps two bits of mantissa


def flash_attention_3_from_hub() -> Any:
    """The cached copy first: asked plainly, `kernels` calls the Hub every time, and fails if that does."""
    import kernels
    from huggingface_hub import constants

    repository, version = FLASH_ATTENTION_3
    with suppress(Exception), patch.object(constants, "HF_HUB_OFFLINE", True):
        return kernels.get_kernel(repository, version=version)
    return kernels.get_kernel(repository, version=version)


def load_flash_attention_3() -> Attention:
    try:
        module = importlib.import_module("flash_attn_interface")  # the user's own build comes first
    except ImportError:
        module = flash_attention_3_from_hub()
    return flash.packaged_flash_attention(getattr(module, "flash_attn_interface", module).flash_attn_func)


def load_flash_attention_2() -> Attention:
    return flash.packaged_flash_attention(importlib.import_module("flash_attn").flash_attn_func)


def attention_candidates(device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], Attention]]:
    """Loaders, the best first."""
    candidates: dict[str, Callable[[], Attention]] = {}
    if device.type == "cuda" and dtype == torch.bfloat16:
        # A kernel built for another GPU can end the process or spoil its CUDA context: that we cannot try.
        if torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9:
            candidates["FlashAttention 3"] = load_flash_attention_3
        else:
            say("Not using FlashAttention 3: it is made for Hopper GPUs (H100, H200).")
        candidates["the flash-attn package"] = load_flash_attention_2
        candidates["torch's flash attention"] = lambda: flash.torch_flash_attention
    candidates["SDPA"] = lambda: attention.sdpa_attention
    if device.type == "cuda" and dtype == torch.bfloat16 and torch.version.hip is None:
        candidates["cuDNN"] = lambda: flash.cudnn_attention  # last: only a timing may choose it
    return candidates


def compare(
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
    tolerance: float | None = None,
) -> None:
    """Raises unless `fast` in `dtype` gives the output and gradients of `plain` in fp32."""
    inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(i)) for i, shape in enumerate(shapes)]
    results = []
    for function, precision in ((fast, dtype), (plain, torch.float32)):
        leaves = [x.to(device, dtype).to(precision).detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            output = function(*leaves).float()
            results.append([output.detach(), *torch.autograd.grad(output.square().sum(), leaves)])
    for got, truth in zip(*results, strict=True):
        require_agreement(got, truth, tolerance or TOLERANCE[dtype])


def require_agreement(got: Tensor, truth: Tensor, tolerance: float) -> None:
    error = float((got.float() - truth).norm() / truth.norm())
    if not error <= tolerance:  # also catches NaN
        raise ArithmeticError(f"it differs from its plain twin by {error:.1%}")


def works(world: World, name: str, trial: Callable[[], object]) -> bool:
    """Whether `trial` passes on every rank: all must compute alike."""
    try:
        trial()
        reason = None
    except Exception as error:
        reason = first_line(error)
    reasons = [reason for reason in world.gather(reason) if reason]
    if reasons:
        say(f"Not using {name}: {reasons[0]}")
    return not reasons


def sound_attentions(world: World, dtype: torch.dtype, head_dim: int) -> Iterator[tuple[str, Attention]]:
    for name, loader in attention_candidates(world.device, dtype).items():
        load = cache(loader)

        def trial(load: Callable[[], Attention] = load) -> None:
            kernel = load()
            for window in (5, 160):  # in a tiny window, one key too many shows
                fast, plain = (
                    lambda q, k, v, f=f, window=window: f(q, k, v, window) for f in (kernel, attention.plain_attention)
                )
                compare(fast, plain, [(2, 160, 2, head_dim)] * 3, world.device, dtype)

        if works(world, name, trial):
            yield name, load()


def thin_product_works(world: World, dtype: torch.dtype) -> bool:
    trial = partial(compare, cpu_linear, F.linear, [(12, 32), (16, 32)], world.device, dtype)
    return works(world, "the thin product", trial)


def forgiving(compile: Compiler) -> Compiler:
    """For the optimizer, which no rehearsal covers. A compiler fails before anything has run, so we can start over."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal compile
            try:
                return compile(function)(*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                say(f"Not compiling the optimizer: {first_line(error)}")
                compile = uncompiled
                return function(*arguments)

        return call

    return compile if compile is uncompiled else wrap


def choose_kernels(
    world: World, dtype: torch.dtype, head_dim: int, *, fp8: bool = False, compile: bool = False, rivals: bool = False
) -> Kernels:
    """The fastest kernels that work here. `fp8` and `compile` are wishes. `rivals` keeps every sound attention."""
    device = world.device

    def try_compiler() -> None:
        if device.type == "mps":
            raise NotImplementedError("its support for Apple's GPUs is still a prototype")
        if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
            # Spares inductor's own slow trial builds. Every compiler knows AVX2, and our trial follows.
            importlib.import_module("torch._inductor.config").cpp.vec_isa_ok = True
        # A CPU's memory is slow to get and quick to recompute: keep only the outputs of products.
        partitioner: Any = importlib.import_module("torch._functorch.config")
        partitioner.aggressive_recomputation = device.type == "cpu"
        compare(make_compiler()(lambda x: x * x.sin()), lambda x: x * x.sin(), [(64,)], device, dtype)

    def try_fp8() -> None:
        def fast(x: Tensor, weight: Tensor) -> Tensor:
            return fp8_linear(x, weight, quantize_weight(weight.detach()))

        compare(fast, F.linear, [(32, 128), (144, 128)], device, dtype, FP8_TOLERANCE)

    def try_chunked_loss() -> None:
        targets = torch.arange(IGNORE, 39, device=device)
        plain = partial(plain_loss, targets=targets, vocab_size=50)
        fast = partial(chunked_loss, targets=targets, chunk_loss=partial(fused_loss, vocab_size=50), chunk=16)
        compare(fast, plain, [(40, 8), (64, 8)], device, dtype)

    compiler = make_compiler() if compile and works(world, "torch.compile", try_compiler) else uncompiled
    sound = dict(islice(sound_attentions(world, dtype, head_dim), None if rivals else 1))
    sound = sound or {"plain attention": attention.plain_attention}
    name = next(iter(sound))
    fp8 = fp8 and works(world, "fp8", try_fp8)
    chunked = works(world, "the chunked loss", try_chunked_loss)
    chunk_logits = CHUNK_LOGITS[device.type] if chunked else None
    precision = str(dtype).removeprefix("torch.") + (" with fp8" if fp8 else "")
    compiled = "uncompiled" if compiler is uncompiled else "compiled"
    say(f"Computing on {world.size} x {device.type} in {precision}, {name}, {compiled}.")
    if fp8 and device.type == "cpu":
        say("A CPU only emulates fp8: the numbers are a GPU's, but it is slower than without --fp8.")
    return Kernels(sound[name], fp8, chunk_logits, compiler, sound, small_parts_pay=device.type != "cpu")
