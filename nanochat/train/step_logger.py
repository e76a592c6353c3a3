"""What a run tells the world: `metrics.jsonl` and the live display.

Reading a loss means waiting for the GPU, which would then idle until the host had queued more work. So each
step is read one step late, when its result has long arrived.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nanochat.runtime.console import duration
from nanochat.runtime.errors import RunError
from nanochat.runtime.hardware import peak_flops, peak_memory
from nanochat.runtime.metrics import MetricsFile
from nanochat.runtime.world import World
from nanochat.train.loop import Update


class Instant:
    """When the device finishes what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()
        elif device.type == "mps":
            torch.mps.synchronize()
        self._clock = time.perf_counter()

    def seconds_since(self, earlier: "Instant") -> float:
        """Waits until this instant has come."""
        if self._event is None or earlier._event is None:
            return self._clock - earlier._clock
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass
class StepLogger:
    path: Path
    world: World
    steps: int
    batch: int  # tokens a step
    flops_per_token: int
    show: Callable[[int, str], None]
    seconds: float  # spent in training steps, over all restarts

    def __post_init__(self) -> None:
        self._file = MetricsFile(self.path)
        self._peak_flops = peak_flops(self.world.device)
        self._unread: tuple[Update, Instant, Instant] | None = None
        self._recent_seconds: list[float] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call it after a pause, so that saving and evaluating do not count as training."""
        self._began = Instant(self.world.device)

    def record(self, update: Update) -> None:
        update = update._replace(loss=update.loss.to("cpu", non_blocking=True))
        began = self._began
        self.restart_clock()
        self._read()
        self._unread = update, began, self._began

    def write(self, line: dict[str, Any]) -> None:
        if self.world.is_main:
            self._file.append(line)

    def catch_up(self) -> None:
        """Bring every step so far to the disk. Raises, on all ranks alike, if a loss is not finite."""
        self._read()
        if self.world.is_main:
            self._file.flush()

    def _read(self) -> None:
        if self._unread is None:
            return
        (update, began, ended), self._unread = self._unread, None
        seconds = ended.seconds_since(began)
        loss = float(update.loss)
        if not math.isfinite(loss):
            error = RunError(
                f"The loss is {loss} at step {update.step}, so the run stops; its last save is untouched. "
                "If the hardware was at fault, the same command resumes. Otherwise lower the rates."
            )
            error.echo = not self.world.is_main
            raise error
        self.seconds += seconds
        speed, figures = (update.tokens or self.batch) / seconds, update.figures or {}
        flops_per_second = self.flops_per_token * speed
        line = {
            "step": update.step,
            "loss": loss,
            "tokens_per_second": speed,
            "flops_per_second": flops_per_second,
            "rate_scale": update.settings.rate_scale,
            "training_seconds": self.seconds,
            "peak_memory": peak_memory(self.world.device),
            **figures,
        }
        usage = f"{flops_per_second / 1e9:,.0f} GFLOP/s"  # where we know no peak
        if self._peak_flops:
            line["mfu"] = flops_per_second / (self._peak_flops * self.world.size)
            usage = f"{line['mfu']:.0%} MFU"
        self.write(line)
        self._recent_seconds = [*self._recent_seconds[-20:], seconds]
        typical = sorted(self._recent_seconds)[(len(self._recent_seconds) - 1) // 2]  # the first step compiles
        left = duration(typical * (self.steps - update.step))
        more = "".join(f"{name} {figure:.2f}, " for name, figure in figures.items())
        self.show(update.step, f"loss {loss:.4f}, {more}{speed:,.0f} tok/s, {usage}, {left} left")
