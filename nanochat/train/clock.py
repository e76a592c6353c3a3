"""Clocks for a device that works through a queue, and for the compiler."""

import sys
import time

import torch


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


def seconds_compiling() -> float:
    """How long torch.compile has worked in this process, by its own account."""
    dynamo = sys.modules.get("torch._dynamo.utils")  # slow to import, and absent if nothing was compiled
    return dynamo.calculate_time_spent()["total_wall_time"] if dynamo else 0.0
