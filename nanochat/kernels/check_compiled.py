"""Comparing compiled gradients with eager ones, before a GPU trains on them.

Inductor's reductions have given wrong gradients without any error (pytorch issues 193061 and 190796), and only at
large sizes. So the check takes a whole micro-batch, through the very kernels that training will use. A model of three
blocks has all of them. Its weights are random, since an output projection at zero would hide what lies before it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nanochat.kernels.fp8_scales import MEASURING_PASSES, Scales
from nanochat.kernels.trials import require_agreement
from nanochat.model.architectures import build_model
from nanochat.model.kernels import Kernels, uncompiled
from nanochat.model.layers import declared_parameters
from nanochat.model.roles import Role
from nanochat.model.transformer import Transformer
from nanochat.runtime.world import World

# Compiled code rounds in fewer places, and in fp8 a small difference tips some values to the next number.
TOLERANCE, FP8_TOLERANCE = 0.1, 0.35


def check_compiled_gradients(model: Transformer, kernels: Kernels, shape: tuple[int, int]) -> None:
    """Raises an ArithmeticError that names the parameter."""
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
        (small.loss(tokens, tokens, kernels) / tokens.numel()).backward()
        named = {name: weight.grad.to_dense() for name, weight in compared.items() if weight.grad is not None}
        scalars = [named.pop(name) for name in list(named) if named[name].ndim == 0]
        return named | ({"the scalars": torch.stack(scalars)} if scalars else {})

    scales = Scales(small, World(device))
    for _ in range(MEASURING_PASSES if kernels.fp8 else 0):
        gradients(kernels)
        scales.collect()
        scales.expect(scales.take_amax())
    compiled, eager = gradients(kernels), gradients(replace(kernels, compile=uncompiled))
    for name, truth in eager.items():
        what = f"its gradient for {name} differs from the eager one"
        require_agreement(compiled[name], truth, FP8_TOLERANCE if kernels.fp8 else TOLERANCE, what)
