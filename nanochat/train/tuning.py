"""Where several sound kernels exist, time them on the run's own shapes and take the fastest.

The slowest rank's time counts, so all ranks choose alike. The choice is stored with the run, and a resumed run
keeps it. A CPU is never timed: there, two runs of one command must give the same bytes.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from nanochat.model.attention import Attention
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import say
from nanochat.runtime.files import read_record, write_record
from nanochat.runtime.world import World
from nanochat.train.microbatch_size import Sizing, first_size, fit_device_batch, rehearse

Name = TypeVar("Name")
MARGIN = 0.98  # a rival must beat the usual choice by more than noise


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The best of a few runs, after one to compile. Infinite if it fails."""
    times = []
    try:
        for _ in range(1 + repeats):
            began = time.perf_counter()
            work()
            torch.zeros((), device=device).item()  # waits for the device
            times.append(time.perf_counter() - began)
    except Exception:
        return math.inf
    return min(times[1:])


def fastest(world: World, what: str, rivals: Mapping[Name, Callable[[], object]]) -> Name:
    """The first is the usual choice."""
    usual = next(iter(rivals))
    if len(rivals) == 1:
        return usual
    times = {name: max(world.gather(seconds(work, world.device))) for name, work in rivals.items()}
    best = min(times, key=times.__getitem__)
    best = best if times[best] < MARGIN * times[usual] else usual
    say(f"Timed {what}: {', '.join(f'{name} {t * 1000:.1f} ms' for name, t in times.items())}. Taking {best}.")
    return best


def attend_and_back(attention: Attention, shape: tuple[int, ...], window: int, model: GPT) -> None:
    inputs = [torch.randn(shape, device=model.device, dtype=model.dtype, requires_grad=True) for _ in "qkv"]
    torch.autograd.grad(attention(inputs[0], inputs[1], inputs[2], window), inputs, inputs[0].detach())


def by_window(kernels: dict[int, Attention]) -> Attention:
    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        return kernels[window](q, k, v, window)

    return attention


@dataclass
class Tuner:
    model: GPT
    optimizer: ShardedOptimizer
    world: World
    sizing: Sizing
    file: Path

    def tune(self, kernels: Kernels, keep_fp8: bool) -> tuple[int, Kernels]:
        """Returns the device batch, and the kernels for it."""
        remedy = "Delete it to have the kernels timed again."
        stored = self.world.on_main(lambda: self.file.exists() and read_record(self.file, "kernels", remedy)) or {}
        names = self._attention_names(kernels, stored.get("attention", {}))
        attention = by_window({window: kernels.attentions[name] for window, name in names.items()})
        kernels = replace(kernels, attention=attention)
        if stored:
            kernels = replace(kernels, chunk_logits=stored["chunk_logits"], fp8=kernels.fp8 and not stored["fp8_lost"])
        size, kernels = fit_device_batch(self.model, self.optimizer, kernels, self.world, self.sizing)
        if not stored:
            if usual := kernels.chunk_logits:
                kernels = self._faster(kernels, size, "chunk_logits", usual // 4)
            had_fp8 = kernels.fp8
            if had_fp8 and not keep_fp8:
                kernels = self._faster(kernels, size, "fp8", False)
            choice = {"attention": names, "chunk_logits": kernels.chunk_logits, "fp8_lost": had_fp8 != kernels.fp8}
            self.world.on_main(lambda: write_record(self.file, "kernels", choice))
        return size, kernels

    def _attention_names(self, kernels: Kernels, stored: dict[str, str]) -> dict[int, str]:
        """For each window: the stored kernel if it works here, else the fastest."""
        config, rows = self.model.config, first_size(self.model, self.optimizer, self.world, self.sizing)
        shape, names = (rows, self.sizing.row_length, config.heads, config.head_dim), {}
        for window in sorted({config.window(layer) for layer in range(config.depth)}):
            rivals = {
                name: partial(attend_and_back, attention, shape, window, self.model)
                for name, attention in kernels.attentions.items()
            }
            kept = stored.get(str(window), "")
            names[window] = kept if kept in rivals else fastest(self.world, f"attention, window {window}", rivals)
        return names

    def _faster(self, kernels: Kernels, size: int, field: str, other: Any) -> Kernels:
        """Whole micro-batches, as they are and with one field changed."""

        def micro_batch(variant: Kernels) -> None:
            if failure := rehearse(self.model, self.optimizer, variant, (size, self.sizing.row_length)):
                raise RuntimeError(failure)

        variants = {value: replace(kernels, **{field: value}) for value in (getattr(kernels, field), other)}
        return variants[fastest(self.world, field, {value: partial(micro_batch, v) for value, v in variants.items()})]
