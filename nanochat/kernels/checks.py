"""Checking fp8, our Triton kernels and compiled code against their twins, before a run trains on them.

Inductor's reductions have given wrong gradients without any error (pytorch issues 193061 and 190796), and only at
large sizes. So these checks take the run's real shapes. On a CPU the Triton kernels run only in Triton's interpreter,
which TRITON_INTERPRET=1 turns on.

Shapes: B rows, T time, M = B·T tokens, C width, F the MLP's width, H heads, D head size, V vocabulary.
"""

import copy
import importlib
import math
import os
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nanochat.kernels.accelerate import Compiler, Kernels, accelerate, uncompiled
from nanochat.kernels.choose import TOLERANCE, compare, require_agreement, works
from nanochat.kernels.chunked_loss import chunk_size, softmax_totals
from nanochat.kernels.fp8 import E4M3, E5M2, Fp8Matrix, fp8_layers, fp8_linear, quantize
from nanochat.kernels.fp8_delayed import FUSED, MEASURING_PASSES, DelayedScaling, Scales
from nanochat.kernels.fp8_ops import Fp8Ops, rotate_and_norm
from nanochat.model.config import ModelConfig, Role, build_model, round_up
from nanochat.model.gpt import GPT, QK_GAIN
from nanochat.model.layers import Transformer, declared_parameters, rms, rope_angles
from nanochat.model.loss import IGNORE, Tail
from nanochat.optim.plain import StepSettings
from nanochat.optim.sharded import Bucket, ShardedOptimizer, add_rows, worth_compiling
from nanochat.runtime.world import World

# Each of our Triton kernels: its file in `triton/`, where it has the name of its twin.
TRITON_FILES = {
    "cast": "cast",
    "transpose": "cast",
    "squared_relu": "squared_relu",
    "squared_relu_backward": "squared_relu",
    "rope_norm": "rope_norm",
    "rope_norm_backward": "rope_norm",
    "capped_logits": "vocabulary",
    "capped_loss": "vocabulary",
    "add_rows": "vocabulary",
}
# The rows of a product's tile, and the warps of 32 threads that share it. The usual one, first, fits an SM twice.
# A kernel with another of them is named as in "rope_norm 256x8".
TILINGS = {
    "squared_relu": ("128x8", "256x8"),
    "squared_relu_backward": ("128x4", "128x8", "256x8"),
    "rope_norm": ("128x8", "256x8", "128x4"),
    "capped_logits": ("128x8", "256x8"),
}
FP8_TOLERANCE = 0.15  # e5m2 keeps two bits of mantissa
TWIN_TOLERANCE = 0.06  # a twin rounds to bf16 on the way, so a few values fall on the next fp8 number
RUN, RUN_TOLERANCE = 128, 0.3  # of so many neighbouring values. In e5m2, the next number is up to a quarter away
# Compiled code rounds in fewer places, and in fp8 a small difference tips some values to the next number.
COMPILED_TOLERANCE, COMPILED_FP8_TOLERANCE = 0.1, 0.35


def untiled(name: str) -> str:
    return name.partition(" ")[0]


def with_tilings(names: Collection[str]) -> list[str]:
    return [each for name in names for each in (name, *(f"{name} {other}" for other in TILINGS.get(name, ())[1:]))]


def triton_kernel(name: str) -> Callable[..., Any]:
    name, _, tiling = name.partition(" ")
    kernel = getattr(importlib.import_module(f"nanochat.kernels.triton.{TRITON_FILES[name]}"), name)
    if name not in TILINGS:
        return kernel
    return partial(kernel, tiling=tuple(map(int, (tiling or TILINGS[name][0]).split("x"))))


def twin(name: str) -> Callable[..., Any]:
    return add_rows if name == "add_rows" else getattr(Fp8Ops(), untiled(name))


def can_run_triton(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")


def fp8_works(world: World, dtype: torch.dtype) -> bool:
    trial = partial(compare, fp8_linear, F.linear, [(32, 128), (144, 128)], world.device, dtype, FP8_TOLERANCE)
    return works(world, "fp8", trial)


def require_exact_transpose(values: Tensor, transposed: Tensor) -> None:
    """A faulty assembler has spoiled only a few bytes of the second layout, which a tolerance would let through."""
    if wrong := int((values.view(torch.uint8).t() != transposed.view(torch.uint8)).sum()):
        raise ArithmeticError(f"{wrong:,} bytes of a transposed fp8 matrix differ from their source")


def check_compiled_casts(config: ModelConfig, compile: Compiler, device: torch.device, dtype: torch.dtype) -> None:
    """At the shapes of the weights. The fault comes and goes with the tiles that a timing chooses, so a check may miss
    it, and the versions of torch that invite it are refused outright."""
    if torch.version.cuda and torch.__version__ >= "2.14.dev0":
        raise RuntimeError(f"torch {torch.__version__} miscompiles transposed fp8 casts. Install 'torch<2.14'.")
    C, generator = config.width, torch.Generator(device).manual_seed(0)
    for shape in dict.fromkeys(
        [(3 * C, C), (config.mlp_width, C), (C, config.mlp_width), (config.padded_vocab_size, C)]
    ):
        cast = compile(quantize)(torch.randn(shape, generator=generator, device=device, dtype=dtype))
        require_exact_transpose(cast.values, cast.transposed)


@dataclass(frozen=True)
class Examples:
    """Arguments for each kernel, in the shapes of one micro-batch. A few of their values saturate."""

    config: ModelConfig
    rows: int
    row_length: int
    chunk_logits: int | None
    device: torch.device
    dtype: torch.dtype

    def of(self, name: str) -> Iterator[tuple[Any, ...]]:
        config, device, dtype = self.config, self.device, self.dtype
        B, T, C, V = self.rows, self.row_length, config.width, config.padded_vocab_size
        M, by_head = round_up(B * T, 16), (B, round_up(T, 16), config.heads, config.head_dim)
        # Other values for each tiling: what one leaves unwritten may still hold the results of the one before.
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        random = partial(torch.randn, generator=generator, device=device, dtype=dtype)
        number = partial(torch.full, (), device=device, dtype=torch.float32)
        rope = rope_angles(torch.arange(by_head[1], device=device)[None], config.head_dim, dtype)
        chunk, tail = chunk_size(M, V, self.chunk_logits or M * V), Tail(config.vocab_size // 4, config.vocab_size)
        match untiled(name):
            case "cast":
                yield random(M, C), number(150), E4M3
                yield random(M, C), number(2e4), E5M2
            case "transpose":
                yield (random(M, C).to(E4M3),)
            case "squared_relu":
                yield quantize(random(M, C)), quantize(random(config.mlp_width, C) / C**0.5), number(50), dtype
            case "squared_relu_backward":
                gradient, down = quantize(random(M, C), E5M2), quantize(random(C, config.mlp_width) / C**0.5)
                yield gradient, down, random(M, config.mlp_width).relu().to(E4M3), number(0.5), number(2e4), dtype
            case "rope_norm":
                yield quantize(random(B * by_head[1], C)), quantize(random(3 * C, C) / C**0.5), rope, QK_GAIN
            case "rope_norm_backward":
                outputs = [each for _ in "qk" for each in rotate_and_norm(3 * random(by_head), rope, QK_GAIN)]
                yield [random(by_head) for _ in "qkv"], outputs, rope, QK_GAIN, number(2e4)
            case "capped_logits":
                yield quantize(random(chunk, C)), quantize(2 * random(V, C) / C**0.5), config.vocab_size, tail, dtype
            case "capped_loss":  # a few tokens are likely, or the probabilities would vanish beside the targets
                targets = torch.randint(config.vocab_size, (chunk,), generator=generator, device=device)
                raw, targets = 5 * random(chunk, V) - 15, targets.masked_fill(targets % 7 == 0, IGNORE)
                yield raw, softmax_totals(raw[:, : config.vocab_size], tail), targets, config.vocab_size, tail
            case "add_rows":  # a few tokens are common, as in text
                tokens = (V ** torch.rand(M, generator=generator, device=device)).long() - 1
                yield random(V, C), tokens, random(M, C)


def require_every_run_to_agree(got: Tensor, truth: Tensor) -> None:
    """A race or a wrong edge spoils a few tiles of thousands, which hardly shows in the norm of them all."""
    got, truth = (each.float().reshape(-1, math.gcd(RUN, each.numel())) for each in (got, truth))
    sizes = truth.norm(dim=1)
    sizes = sizes.clamp(min=sizes.median() / 4)  # among millions, some are so small that rounding is all they hold
    if wrong := int(((got - truth).norm(dim=1) > RUN_TOLERANCE * sizes).sum()):
        raise ArithmeticError(f"it differs from its plain twin in {wrong:,} of {len(truth):,} runs of values")


def check_triton_kernel(name: str, examples: Examples) -> None:
    def results(function: Callable[..., Any], first: Any, *rest: Any) -> list[Tensor]:
        if name == "add_rows":
            function(table := first.clone(), *rest)
            return [table]
        result = function(first, *rest)
        if name == "transpose":
            require_exact_transpose(first, result)
        for part in result if isinstance(result, tuple) else ():
            if isinstance(part, Fp8Matrix):
                require_exact_transpose(part.values, part.transposed)
        # The three numbers of `measure` differ so much in size that each is compared alone.
        return [each for leaf in tree_leaves(result) for each in (leaf if leaf.shape == (3,) else [leaf])]

    for arguments in examples.of(name):
        for got, truth in zip(results(triton_kernel(name), *arguments), results(twin(name), *arguments), strict=True):
            require_agreement(got, truth, TWIN_TOLERANCE if examples.dtype == torch.bfloat16 else 0.01)
            require_every_run_to_agree(got, truth)


def sound_triton_kernels(world: World, examples: Examples, names: Collection[str]) -> list[str]:
    if not (names and can_run_triton(world.device)):
        return []
    if not works(world, "our Triton kernels", partial(importlib.import_module, "triton")):
        return []
    trials = {name: partial(check_triton_kernel, name, examples) for name in names}
    return [name for name, trial in trials.items() if works(world, f"the Triton kernel {name}", trial)]


def needed(names: Collection[str], model: Transformer, fp8: DelayedScaling) -> list[str]:
    """Without the kernels that nothing in this model would call, or could."""
    has_mlp, has_qkv = "Block.mlp" in fp8.fused, "SelfAttention.qkv" in fp8.fused
    called = {
        "squared_relu": has_mlp,
        "squared_relu_backward": has_mlp,
        "rope_norm": has_qkv and model.config.head_dim.bit_count() == 1,
        "rope_norm_backward": has_qkv,
        "capped_logits": isinstance(model, GPT),
        "capped_loss": isinstance(model, GPT),
    }
    return [name for name in names if called.get(untiled(name), True)]


def with_triton(kernels: Kernels, names: Collection[str]) -> Kernels:
    """Delayed scaling, with these of our Triton kernels and no others."""
    assert isinstance(kernels.fp8, DelayedScaling)
    ops = Fp8Ops(**{untiled(name): triton_kernel(name) for name in names if name != "add_rows"})
    lookup = partial(F.embedding, sparse="add_rows" in names)
    return replace(kernels, fp8=replace(kernels.fp8, triton=tuple(names), ops=ops), embedding=lookup)


def check_fused_method(twin: str, module: nn.Module, config: ModelConfig, device: torch.device) -> None:
    """Closely, in fp32: whoever edits the model's method must get what they wrote."""
    module, generator = copy.deepcopy(module).float(), torch.Generator(device).manual_seed(0)
    for weight in module.parameters():  # none stays at zero, where it would hide its part
        weight.data = torch.randn(weight.shape, generator=generator, device=device) / config.width**0.5
    scales, method = Scales(module, World(device)), twin.split(".")[1]
    x = rms(torch.randn(2, 16, config.width, generator=generator, device=device)).requires_grad_()
    rope = rope_angles(torch.arange(16, device=device)[None], config.head_dim, torch.float32)
    arguments = (x, rope) if method == "qkv" else (x,)
    results = []
    for fused in ((twin,), ()):
        function = getattr(accelerate(module, Kernels(fp8=DelayedScaling(scales, fused))), method)
        with torch.enable_grad():
            output = torch.stack(tree_leaves(function(*arguments)))
            results.append((output, *torch.autograd.grad(output.sin().sum(), x)))
    for got, truth, tolerance in zip(*results, (TOLERANCE[torch.float32], FP8_TOLERANCE), strict=True):
        require_agreement(got, truth, tolerance, "it differs from the model's own method")


def sound_fused_methods(model: Transformer, world: World) -> tuple[str, ...]:
    def trial(twin: str, modules: list[nn.Module]) -> None:
        for module in modules:
            check_fused_method(twin, module, model.config, world.device)

    sound = []
    for twin in FUSED:
        modules = [module for module in model.modules() if twin.startswith(f"{type(module).__name__}.")]
        if modules and fp8_layers(modules[0]) and works(world, f"the fused {twin}", partial(trial, twin, modules)):
            sound.append(twin)
    return tuple(sound)


def check_compiled_gradients(model: Transformer, kernels: Kernels, shape: tuple[int, int]) -> None:
    """Raises an ArithmeticError that names the parameter. A model of three blocks runs all the code that training will.
    Its weights are random, since an output projection at zero would hide what lies before it."""
    device, generator = model.device, torch.Generator(model.device).manual_seed(0)
    with device:
        small = build_model(replace(model.config, depth=min(3, model.config.depth))).initialize(0)
    for weight in small.parameters():
        noise = torch.randn(weight.shape, generator=generator, device=device) / (2 * model.config.width**0.5)
        weight.data = (weight.data + noise).to(model.dtype if weight.ndim == 2 else torch.float32)
    # The task is to repeat each token, with a head that has begun to. On random targets a scalar's gradient would be
    # a sum of noise, which may come out near zero, and any difference would then look large.
    tokens = torch.randint(model.config.vocab_size, shape, generator=generator, device=device)
    for head in (weight for _, weight, declaration in declared_parameters(small) if declaration.role == Role.HEAD):
        head.data = small.embedding.data * (4 / model.config.width)
    compared = {name: weight for name, weight, each in declared_parameters(small) if each.role != Role.FIXED}

    def gradients(kernels: Kernels) -> dict[str, Tensor]:
        small.zero_grad()
        (accelerate(small, kernels).loss(tokens, tokens) / tokens.numel()).backward()
        named = {name: weight.grad.to_dense() for name, weight in compared.items() if weight.grad is not None}
        scalars = [named.pop(name) for name in list(named) if named[name].ndim == 0]
        return named | ({"the scalars": torch.stack(scalars)} if scalars else {})

    scales = Scales(small, World(device))
    if isinstance(kernels.fp8, DelayedScaling):
        kernels = replace(kernels, fp8=replace(kernels.fp8, scales=scales))
        for _ in range(MEASURING_PASSES):
            gradients(kernels)
            scales.collect()
            scales.expect(scales.take_amax())
    compiled, eager = gradients(kernels), gradients(replace(kernels, compile=uncompiled))
    for name, truth in eager.items():
        what = f"its gradient for {name} differs from the eager one"
        require_agreement(compiled[name], truth, COMPILED_FP8_TOLERANCE if kernels.fp8 else COMPILED_TOLERANCE, what)


@torch.no_grad()
def check_compiled_updates(optimizer: ShardedOptimizer, compile: Compiler) -> None:
    """One update of random weights for each kind of bucket, by the very code that the steps will then reuse."""
    device = optimizer.world.device

    def changes(bucket: Bucket, update: Any) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        weights, gradient = (torch.empty_like(bucket.master).normal_(0, 0.02, generator=generator) for _ in "wg")
        moments = [torch.empty_like(each).uniform_(1e-4, 1e-3, generator=generator) for each in bucket.moments.values()]
        numbers = torch.tensor(bucket.rule.numbers(StepSettings(1.0, 0.9, 1.0), 10), device=device)
        before = weights.clone()
        update(weights, gradient, moments, numbers, optimizer.dtype)
        return [weights - before, *moments]  # beside the weights themselves, a wrong step would look small

    kinds = {(type(b.rule), b.master.shape, b.master.dtype): b for b in optimizer.buckets if worth_compiling(b)}
    for (rule, shape, _), bucket in kinds.items():
        compiled, eager = changes(bucket, compile(bucket.rule.update)), changes(bucket, bucket.rule.update)
        for got, truth in zip(compiled, eager, strict=True):
            require_agreement(
                got, truth, COMPILED_TOLERANCE, f"{rule.__name__} on {tuple(shape)} differs from the eager one"
            )
