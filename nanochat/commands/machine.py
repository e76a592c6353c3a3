"""From the device flags to a world and a precision: the first thing that every verb with a model does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.commands.flags import DeviceFlags, SamplingFlags
from nanochat.inference.engine import Engine
from nanochat.kernels.choose import choose_kernels, thin_product_works
from nanochat.kernels.cpu_linear import cpu_linear
from nanochat.model.gpt import GPT, Linear
from nanochat.model.kernels import Kernels
from nanochat.runtime.console import first_line
from nanochat.runtime.errors import RunError
from nanochat.runtime.hardware import choose_device, choose_dtype, is_out_of_memory
from nanochat.runtime.numa import bind_to_gpu
from nanochat.runtime.watchdog import STALL_SECONDS
from nanochat.runtime.world import World, join_world


@contextmanager
def open_machine(
    flags: DeviceFlags,
    stall_seconds: float = STALL_SECONDS,
    memory_remedy: str = "Close other programs that use the GPU, or pass --device-type cpu.",
) -> Iterator[tuple[World, torch.dtype]]:
    device = choose_device(flags.device_type)
    bind_to_gpu(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and prompts have many
    try:
        with join_world(device, stall_seconds) as world:
            yield world, choose_dtype(device, flags.dtype)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory ({first_line(error)}). {memory_remedy}") from None


def load_for_inference(
    folder: ModelFolder, world: World, dtype: torch.dtype, compile: bool = False
) -> tuple[GPT, Kernels]:
    model = folder.load(world.device, dtype).requires_grad_(False)
    if world.device.type == "cpu" and thin_product_works(world, dtype):
        for layer in (module for module in model.modules() if isinstance(module, Linear)):
            layer.multiply = cpu_linear
    return model, choose_kernels(world, dtype, folder.config.head_dim, compile=compile)


@contextmanager
def open_engine(flags: SamplingFlags) -> Iterator[Engine]:
    flags.check()
    folder = ModelFolder.open(flags.model)
    with open_machine(flags) as (world, dtype):
        model, kernels = load_for_inference(folder, world, dtype, flags.compile)
        yield Engine(model, folder.tokenizer, kernels, fixed_shapes=flags.compile or world.device.type == "cuda")
