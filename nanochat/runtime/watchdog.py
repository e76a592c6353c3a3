"""Naming the rank that the others are waiting for.

A stalled job looks the same from every rank: a collective that does not return. So each rank has a thread
that posts a heartbeat, with the number of collectives it has entered, in torchrun's key-value store. A
silent rank is frozen or gone; one that beats but has entered fewer than the rest is stuck. If all wait at the
same count, a GPU or a link hangs, and all are named.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

PATIENCE = 12  # compiling, evaluating and the like may take this many times as long


@dataclass
class Pulse:
    progress: int = 0  # collectives entered
    patient: bool = True  # during work that may rightly be slow


class Sighting(NamedTuple):
    silent_for: float
    still_for: float  # since its progress last changed
    progress: int
    patient: bool


def stalled_ranks(sightings: list[Sighting], limit: float) -> list[int]:
    silent = [rank for rank, seen in enumerate(sightings) if seen.silent_for > limit]
    if silent:
        return silent
    least = min(seen.progress for seen in sightings)
    behind = [rank for rank, seen in enumerate(sightings) if seen.progress == least]
    if any(sightings[rank].patient for rank in behind):
        limit *= PATIENCE
    return behind if min(seen.still_for for seen in sightings) > limit else []


@contextmanager
def watch(pulse: Pulse, rank: int, size: int, limit: float) -> Iterator[None]:
    """Ends this process, naming the culprit, if the job stalls for `limit` seconds."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    finished = threading.Event()

    def post(beat: int) -> None:
        store.set(f"nanochat/pulse/{rank}", f"{beat} {pulse.progress} {pulse.patient:d} {socket.gethostname()}")

    def patrol() -> None:
        first_seen: dict[tuple[int, str], tuple[str, float]] = {}

        def age(other: int, what: str, value: str) -> float:
            if first_seen.get((other, what), (None,))[0] != value:
                first_seen[other, what] = value, time.monotonic()
            return time.monotonic() - first_seen[other, what][1]

        beat = 0
        while not finished.wait(min(5, limit / 10)):
            post(beat := beat + 1)
            posts = [store.get(f"nanochat/pulse/{other}").decode().split() for other in range(size)]
            sightings = [
                Sighting(age(other, "beat", beats), age(other, "progress", progress), int(progress), patient != "0")
                for other, (beats, progress, patient, _) in enumerate(posts)
            ]
            if stalled := stalled_ranks(sightings, limit):
                names = ", ".join(f"rank {other} on {posts[other][3]}" for other in stalled)
                print(
                    f"error: {names} stalled: no progress for over {limit:g} s (--stall-seconds). "
                    "Check that machine and its GPU, then run the same command again to resume.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)  # the main thread is inside a collective, where no exception reaches it

    def patrol_while_the_store_lives() -> None:
        with suppress(dist.DistError):  # it dies with its node, which torchrun reports
            patrol()

    post(0)
    thread = threading.Thread(target=patrol_while_the_store_lives, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join(timeout=5)
