"""Delayed scaling on a small model, without an optimizer."""

import torch

from nanochat.kernels import choose_fp8
from nanochat.kernels.fp8_scales import Scales
from tests.models import alone


def delayed(model, kernels, triton=(), fused=True):
    methods = choose_fp8.sound_fused_methods(model, alone()) if fused else {}
    return choose_fp8.delayed_scaling(kernels, methods, list(triton))


def gradients(model, kernels, shape=(2, 16), measure_with=None):
    """Of the matrices and vectors, once the scales have been measured."""
    tokens = torch.randint(model.config.vocab_size, (2, *shape), generator=torch.Generator().manual_seed(0))
    scales = Scales(model, alone())
    for each in (measure_with or kernels, measure_with or kernels, kernels):
        model.zero_grad()
        (model.loss(*tokens, each) / 1e4).backward()
        scales.collect()
        scales.expect(scales.take_amax())
    return {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.ndim}
