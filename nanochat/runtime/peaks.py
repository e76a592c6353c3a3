"""What the makers say that each GPU can do, from `peaks.toml`. Training, the planner and the doctor all read it."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class GpuModel:
    name: str
    tflops: float  # dense bf16
    memory: float  # GiB
    fp8: bool

    @property
    def peak_flops(self) -> float:
        return self.tflops * 1e12

    @property
    def memory_bytes(self) -> int:
        return int(self.memory * 2**30)


@cache
def known_gpus() -> tuple[GpuModel, ...]:
    data = tomllib.loads(Path(__file__).with_name("peaks.toml").read_text(encoding="utf-8"))
    return tuple(GpuModel(**gpu) for gpu in data["gpus"])


def recognise_gpu(device_name: str) -> GpuModel | None:
    """By the driver's name for it. A slice of a GPU, or a laptop's namesake, does not have the whole one's peak."""
    if re.search(r"\b(MIG|Laptop)\b", device_name):
        return None
    return next((gpu for gpu in known_gpus() if re.search(rf"{gpu.name}(?!\d)", device_name)), None)  # not an A1000
