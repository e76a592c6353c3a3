"""What the makers say that each GPU can do, from `peaks.toml`. Training, the planner and the doctor all read it."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# A slice (MIG, or a virtual GPU such as A100-10C), a laptop's namesake, or a variant has another peak than the card.
NOT_THE_WHOLE_CARD = r"MIG|\d+[CQ]|LAPTOP|D|TI"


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
    """By whole words of the driver's name for it, so a GH200 is no H200. The entry with the most words wins."""
    words = _words(device_name)
    if any(re.fullmatch(NOT_THE_WHOLE_CARD, word) for word in words):
        return None
    fitting = [gpu for gpu in known_gpus() if _words(gpu.name) <= words]
    return max(fitting, key=lambda gpu: len(_words(gpu.name)), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper()))
