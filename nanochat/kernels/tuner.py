"""Where several sound kernels exist, a `Tuner` times them on the run's own shapes and takes the fastest.

The choices are stored with the run, and a resumed run keeps each for as long as its rivals are the same. The same file
tells a reader what is in use, and why the rest is not. A CPU is never timed: there, two runs of one command must give
the same bytes.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanochat.kernels import checks
from nanochat.kernels.accelerate import Compiler, Kernels, uncompiled
from nanochat.kernels.choose import leave_out
from nanochat.kernels.crashes import CrashedBefore, on_trial
from nanochat.model.attention import Attention
from nanochat.model.config import ModelConfig
from nanochat.runtime.console import say
from nanochat.runtime.files import read_record, write_record
from nanochat.runtime.world import World

MARGIN = 0.98  # a rival must beat the usual choice by more than noise
# Alone, this twin compiles well. In a real block it joins a norm's kernel and slows that, which a timing would miss.
UNTIMED = ("transpose",)


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The best of three timings, after one to compile. Infinite if it fails. A short piece of work needs `repeats`
    in a row, or we would time its launch."""
    times = []
    try:
        for _ in range(4):
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            torch.zeros((), device=device).item()  # waits for the device
            times.append((time.perf_counter() - began) / repeats)
    except Exception:
        return math.inf
    return min(times[1:])


def fastest(world: World, what: str, rivals: Mapping[str, Callable[[], object]], repeats: int = 1) -> str:
    """The first is the usual choice. The slowest rank's time counts."""
    usual = next(iter(rivals))
    if len(rivals) == 1:
        return usual
    times = dict.fromkeys(rivals, math.inf)
    for name, work in rivals.items():
        with suppress(CrashedBefore), on_trial(world, name):
            times[name] = seconds(work, world.device, repeats)
        times[name] = max(world.gather(times[name]))
    world.timings[what] = {name: 1000 * t if t < math.inf else None for name, t in times.items()}
    best = min(times, key=times.__getitem__)
    best = best if times[best] < MARGIN * times[usual] else usual
    say(f"Timed {what}: {', '.join(f'{name} {t * 1000:.2f} ms' for name, t in times.items())}. Taking {best}.")
    return best


def fastest_tiling(world: World, names: list[str], examples: checks.Examples, compile: Compiler) -> str | None:
    """Of one kernel. None if its twin is faster still."""
    kernel = checks.untiled(names[0])
    if kernel in UNTIMED:
        return kernel
    arguments = next(examples.of(kernel))
    plain = checks.twin(kernel) if kernel == "add_rows" else compile(checks.twin(kernel))  # each as it would really run
    ours = {f"the Triton kernel {name}": name for name in names}
    rivals = {rival: partial(checks.triton_kernel(name), *arguments) for rival, name in ours.items()}
    return ours.get(fastest(world, kernel, rivals | {f"the twin of {kernel}": partial(plain, *arguments)}, repeats=10))


def attend_and_back(attention: Attention, like: Tensor, window: int) -> None:
    inputs = [torch.randn_like(like, requires_grad=True) for _ in "qkv"]
    torch.autograd.grad(attention(inputs[0], inputs[1], inputs[2], window), inputs, inputs[0].detach())


def by_window(kernels: dict[int, Attention]) -> Attention:
    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        return kernels[window](q, k, v, window)

    return attention


class Tuner:
    def __init__(self, world: World, file: Path) -> None:
        remedy = "Delete it to have the kernels timed again."
        self.world, self.file = world, file
        stored = world.on_main(lambda: read_record(file, "kernels", remedy) if file.exists() else {})
        self.choices: dict[str, Any] = {key: stored[key] for key in stored if key not in ("format", "version")}

    def save(self, kernels: Kernels | None = None, device_batch_size: int | None = None) -> None:
        """Without `kernels`, the start has failed, and the reasons are all that there is to tell."""
        device = self.world.device
        self.choices |= {
            "torch": str(torch.__version__),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "in_use": kernels
            and {
                "attention": self.choices.get("attention"),
                "fp8": kernels.fp8 and str(kernels.fp8),
                "triton": kernels.triton,
                "compiled": kernels.compile is not uncompiled,
                "device_batch_size": device_batch_size,
            },
            "not_used": self.world.left_out,
            "timed_ms": self.choices.get("timed_ms", {}) | self.world.timings,
        }
        self.world.on_main(lambda: write_record(self.file, "kernels", self.choices))

    def attention(
        self, kernels: Kernels, config: ModelConfig, shape: tuple[int, int], dtype: torch.dtype
    ) -> tuple[Kernels, str]:
        """With the fastest for each window, and their names."""
        if self.choices.get("attention_rivals") != list(kernels.attentions):  # a better one may have come
            self.choices |= {"attention_rivals": list(kernels.attentions), "attention": {}}
        like = torch.empty(*shape, config.heads, config.head_dim, device=self.world.device, dtype=dtype)
        chosen = self.choices["attention"]
        for window in sorted({config.window(layer) for layer in range(config.depth)}):
            if str(window) not in chosen:
                rivals = {name: partial(attend_and_back, f, like, window) for name, f in kernels.attentions.items()}
                chosen[str(window)] = fastest(self.world, f"attention, window {window}", rivals)
        attention = by_window({int(window): kernels.attentions[name] for window, name in chosen.items()})
        names = [f"{name} for window {window}" for window, name in chosen.items()]
        alike = set(chosen.values())
        return replace(kernels, attention=attention), alike.pop() if len(alike) == 1 else " and ".join(names)

    def triton(self, sound: list[str], examples: checks.Examples, compile: Compiler) -> list[str]:
        """Each in its fastest tiling, if that is no slower than its twin."""
        faster = self.choices.setdefault("triton", {})
        for kernel in dict.fromkeys(map(checks.untiled, sound)):
            names = [name for name in sound if checks.untiled(name) == kernel]
            if not all(name in faster for name in names):
                best = fastest_tiling(self.world, names, examples, compile)
                faster |= {name: name == best for name in names}
            if not any(faster[name] for name in names):
                leave_out(self.world, f"the Triton kernel {kernel}", "its compiled twin was faster.")
        return [name for name in sound if faster[name]]

    def precision(self, kernels: Kernels, run_pass: Callable[[Kernels], object], keep_fp8: bool) -> Kernels:
        """Whether fp8 pays, by timing whole micro-batches."""
        if kernels.fp8 and not keep_fp8 and "fp8_lost" not in self.choices:
            both = {"fp8": partial(run_pass, kernels), "bf16": partial(run_pass, replace(kernels, fp8=None))}
            self.choices["fp8_lost"] = fastest(self.world, "the precision", both) != "fp8"
        if kernels.fp8 and self.choices.get("fp8_lost"):
            leave_out(self.world, "fp8", "bf16 was faster.")
            return replace(kernels, fp8=None)
        return kernels
