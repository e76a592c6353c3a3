"""From a model folder to an engine that is ready to generate."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.inference.engine import Engine
from nanochat.inference.settings import SamplingSettings
from nanochat.kernels.choose import choose_kernels, with_cpu_linear
from nanochat.model.kernels import Kernels
from nanochat.model.transformer import Transformer
from nanochat.runtime.machine import open_machine
from nanochat.runtime.world import World


def load_for_inference(
    folder: ModelFolder, world: World, dtype: torch.dtype, compile: bool = False
) -> tuple[Transformer, Kernels]:
    model = folder.load(world.device, dtype).requires_grad_(False)
    return model, with_cpu_linear(choose_kernels(world, dtype, folder.config.head_dim, compile=compile), world, dtype)


@contextmanager
def open_engine(settings: SamplingSettings) -> Iterator[Engine]:
    settings.check()
    folder = ModelFolder.open(settings.model)
    with open_machine(settings) as (world, dtype):
        model, kernels = load_for_inference(folder, world, dtype, settings.compile)
        yield Engine(model, folder.tokenizer, kernels, fixed_shapes=settings.compile or world.device.type == "cuda")
