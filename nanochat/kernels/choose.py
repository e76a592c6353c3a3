"""Choosing kernels by running them: does a fast one agree with its plain twin?

That a kernel imports says little: FlashAttention 3 imports on GPUs where it then crashes. So each runs a small forward
and backward pass against its twin. The first that agrees is taken, and we print why each better one was not. Every
verdict is the same on all ranks, since they must compute alike. Attention, a compiler and a loss are all that a model
needs to write and score. To train, `assembly.py` goes further.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from nanochat.kernels.accelerate import Compiler, Kernels, head_loss, uncompiled
from nanochat.kernels.cpu_products import PREFER_ONEDNN, many_rows_linear
from nanochat.kernels.crashes import CrashedBefore, on_trial
from nanochat.kernels.gpu_attention import FLASH_ATTENTION_3, gpu_attentions
from nanochat.model.attention import Attention, plain_attention, sdpa_attention
from nanochat.model.loss import IGNORE, plain_loss
from nanochat.runtime.console import RunError, first_line, say
from nanochat.runtime.world import World

LONGEST_TRIAL = 4096  # tokens: the plain twin holds all T² scores
# A GPU wants few large launches; a CPU wants a chunk that stays in its cache.
CHUNK_LOGITS = {"cuda": 2**29, "mps": 2**25, "cpu": 2**22}
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2}  # of ‖error‖ / ‖truth‖


def attention_candidates(device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], Attention]]:
    """Loaders, the best first."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        return gpu_attentions(device)
    return {"SDPA": lambda: sdpa_attention}


def sound_attentions(
    world: World, dtype: torch.dtype, head_dim: int, row_length: int = 0
) -> Iterator[tuple[str, Attention]]:
    cases = [(160, 5), (160, 160)]  # of length and window. In a tiny window, one key too many shows
    if longest := min(row_length, LONGEST_TRIAL):  # a kernel takes other paths once a row has many tiles
        cases += [(longest, max(1, longest // 4)), (longest, longest)]
    for name, loader in attention_candidates(world.device, dtype).items():
        load = cache(loader)

        def trial(load: Callable[[], Attention] = load) -> None:
            kernel = load()
            for T, window in cases:
                fast, plain = (
                    lambda q, k, v, f=f, window=window: f(q, k, v, window) for f in (kernel, plain_attention)
                )
                compare(fast, plain, [(2, T, 2, head_dim)] * 3, world.device, dtype)

        if works(world, name, trial):
            yield name, load()


def make_compiler(backend: Any = "inductor") -> Compiler:
    # A block has a few variants (value embedding, training or not), and the optimizer one a shape.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)

    def compile(function: Callable[..., Any]) -> Callable[..., Any]:
        whole = function.__name__ != "forward"  # a block's has a gap, for attention: see `accelerate.py`
        return torch.compile(function, fullgraph=whole, dynamic=False, backend=backend)

    return cache(compile)


def inductor_for_cpu(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._functorch import config as partitioner
    from torch._inductor import compile_fx, config

    # Every compiler knows AVX2, and our own trial follows. So spare Inductor its slow trial builds.
    settings = {"cpp.vec_isa_ok": True} if torch.backends.cpu.get_cpu_capability() == "AVX2" else {}
    # A CPU's memory is slow to get and quick to recompute: keep only the outputs of products.
    with partitioner.patch(aggressive_recomputation=True), config.patch(settings):  # type: ignore[attr-defined]
        return compile_fx.compile_fx(graph, inputs, config_patches=settings)


def compiler_for(device: torch.device) -> Compiler:
    if device.type == "mps":
        raise NotImplementedError("its support for Apple's GPUs is still a prototype")
    return make_compiler(inductor_for_cpu if device.type == "cpu" else "inductor")


def give_up_compiling(world: World, reason: str, must_compile: bool) -> None:
    """A recipe is run on a rented node, where it is cheaper to stop now."""
    if not must_compile:
        return leave_out(world, "torch.compile", reason)
    error = RunError(
        f"torch.compile failed ({reason}), and without it a recipe takes over twice as long. Nothing has been "
        "trained yet. It needs a C++ compiler and Python's headers: `apt-get install build-essential python3-dev`. "
        "If they are there, try TORCHINDUCTOR_MIX_ORDER_REDUCTION=0 or --fp8-scaling dynamic. "
        "Or pass --no-compile to go on without it, in bf16."
    )
    error.echo = not world.is_main
    raise error


def choose_kernels(
    world: World,
    dtype: torch.dtype,
    head_dim: int,
    *,
    compile: bool = False,
    must_compile: bool = False,
    for_training: bool = False,
    row_length: int = 0,
) -> Kernels:
    """The fastest kernels that work here. `compile` is a wish. Training goes on to time a GPU's attention kernels,
    so it gets all that are sound, and announces the choice itself."""
    device = world.device

    def try_compiler() -> None:
        compare(compiler_for(device)(lambda x: x * x.sin()), lambda x: x * x.sin(), [(64,)], device, dtype)

    def try_chunked_loss() -> None:
        options = {"targets": torch.arange(IGNORE, 39, device=device), "vocab_size": 50}
        fast = partial(head_loss, Kernels(chunk_logits=1024), plain_loss, **options)  # type: ignore[arg-type]
        compare(fast, partial(plain_loss, **options), [(40, 8), (64, 8)], device, dtype)  # type: ignore[arg-type]

    if for_training and world.on_gpu:  # a crash leaves no time to say it
        say("Trying kernels. If one crashes, run the same command again, and it will go on without that one.")
    if compile and (reason := failure_of(world, "torch.compile", try_compiler)):
        give_up_compiling(world, reason, must_compile)
        compile = False
    attentions = sound_attentions(world, dtype, head_dim, row_length if world.on_gpu else 0)
    sound = dict(islice(attentions, None if for_training and world.on_gpu else 1))
    sound = sound or {"plain attention": plain_attention}
    kernels = Kernels(
        attention=next(iter(sound.values())),
        chunk_logits=CHUNK_LOGITS[device.type] if works(world, "the chunked loss", try_chunked_loss) else None,
        compile=compiler_for(device) if compile else uncompiled,
        attentions=sound,
        small_parts_pay=device.type != "cpu",
    )
    if device.type == "cpu" and dtype == torch.float32 and PREFER_ONEDNN:
        kernels = replace(kernels, linear=many_rows_linear)
    if not for_training:
        announce(kernels, world, dtype, next(iter(sound)))
    return kernels


def announce(kernels: Kernels, world: World, dtype: torch.dtype, attention_name: str) -> None:
    precision = str(dtype).removeprefix("torch.") + (" with fp8" if kernels.fp8 else "")
    compiled = "uncompiled" if kernels.compile is uncompiled else "compiled"
    say(f"Computing on {world.size} x {world.device.type} in {precision}, {attention_name}, {compiled}.")
    if FLASH_ATTENTION_3 in world.left_out:
        say(
            f"warning: this GPU could run {FLASH_ATTENTION_3}, and goes without it, so training takes about 9% longer "
            f"by others' measurement. Once the cause is mended, the same command takes it up: "
            f"{world.left_out[FLASH_ATTENTION_3]}"
        )
    if kernels.fp8:
        say(f"fp8 uses {kernels.fp8}.")
        if world.device.type == "cpu":
            say("A CPU only emulates fp8: the numbers are a GPU's, but it is slower than without --fp8.")


# Trials.


def require_agreement(
    got: Tensor, truth: Tensor, tolerance: float, what: str = "it differs from its plain twin"
) -> None:
    truth = truth.detach().float()
    error = float((got.detach().float() - truth).norm() / truth.norm().clamp(min=1e-30))
    if not error <= tolerance:  # also catches NaN
        raise ArithmeticError(f"{what} by {error:.1%}")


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


def failure_of(world: World, name: str, trial: Callable[[], object]) -> str | None:
    """Why `trial` fails on some rank."""
    reason = None
    try:
        with on_trial(world, name) if world.on_gpu else nullcontext():
            try:
                trial()
            except Exception as error:
                reason = first_line(error)
    except CrashedBefore as crash:
        return str(crash)
    return next(filter(None, world.gather(reason)), None)


def leave_out(world: World, name: str, reason: str) -> None:
    world.left_out[name] = reason
    say(f"Not using {name}: {reason}")


def works(world: World, name: str, trial: Callable[[], object]) -> bool:
    if reason := failure_of(world, name, trial):
        leave_out(world, name, reason)
    return reason is None
