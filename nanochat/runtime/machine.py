"""From the device flags to a world and a precision: the first thing that every verb with a model does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanochat.runtime.console import first_line
from nanochat.runtime.errors import RunError
from nanochat.runtime.hardware import choose_device, choose_dtype, is_out_of_memory
from nanochat.runtime.numa import bind_to_gpu
from nanochat.runtime.settings import STALL_SECONDS, DeviceSettings
from nanochat.runtime.world import World, join_world


@contextmanager
def open_machine(
    settings: DeviceSettings,
    stall_seconds: float = STALL_SECONDS,
    memory_remedy: str = "Close other programs that use the GPU, or pass --device-type cpu.",
) -> Iterator[tuple[World, torch.dtype]]:
    device = choose_device(settings.device_type)
    bind_to_gpu(device)
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and prompts have many
    try:
        with join_world(device, stall_seconds) as world:
            yield world, choose_dtype(device, settings.dtype)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory ({first_line(error)}). {memory_remedy}") from None
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
