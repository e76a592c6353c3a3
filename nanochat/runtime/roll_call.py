"""Are all ranks there? One that never joins, dies or hangs would keep the others waiting, and paid for, for ever. So
they meet and post heartbeats in torchrun's key-value store, and the job ends with the name of the one that is missing.
"""

import faulthandler
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nanochat.runtime.console import RunError
from nanochat.runtime.hardware import Companion

PEER_IS_GONE = re.compile(r"Connection (closed|reset) by|Broken pipe|Read error \[|remote process exited")
# For each kind of work, how many times the limit it may stand still. "files" may wait for a long download.
PATIENCE = {"starting": 2, "training": 1, "evaluating": 2, "files": 12}


@contextmanager
def meet(
    device: torch.device, rank: int, size: int, stall_seconds: float, watched: AbstractContextManager[None]
) -> Iterator[tuple[Any, timedelta]]:
    """Connects the ranks. Yields their group for decisions, and how long a collective may take."""
    timeout = timedelta(seconds=max(7200, 24 * stall_seconds))  # the watchdog speaks first, and names names
    many_nodes = size > int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # the others may still be preparing their data
    store = fresh_store(rank, size, max(PATIENCE["files" if many_nodes else "starting"] * stall_seconds, 300))
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    with watched:  # NCCL can hang as it connects
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id)
        hosts = dist.new_group(backend="gloo", timeout=timeout)
        try:
            yield hosts, timeout
        except RuntimeError as error:
            if not PEER_IS_GONE.search(str(error)):
                raise
            raise RunError(
                f"Rank {rank} lost its connection to another rank, which has died or was cut off. "
                "Run the same command again to resume."
            ) from None
    dist.destroy_process_group()


def fresh_store(rank: int, size: int, seconds: float) -> dist.Store:
    """torchrun keeps its key-value store over restarts, and in it the addresses of ranks that are dead.

    So the ranks agree on a new prefix. Each posts a random name, and rank 0 answers every name that it finds.
    """
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    name, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    store.set(f"nanochat/name/{rank}", name)
    absent = list(range(1, size)) if rank == 0 else [0]
    while absent:
        if time.monotonic() > deadline:
            raise RunError(
                f"Rank {absent[0]} did not join within {seconds:g} s. Check its node's log, and start again."
            )
        if rank == 0:
            for other in absent:
                if store.check([f"nanochat/name/{other}"]):
                    theirs = store.get(f"nanochat/name/{other}").decode()
                    store.set(f"nanochat/answer/{theirs}", name)
            absent = [other for other in absent if not store.check([f"nanochat/{name}/{other}"])]
        elif store.check([f"nanochat/answer/{name}"]):
            name, absent = store.get(f"nanochat/answer/{name}").decode(), []
            store.set(f"nanochat/{name}/{rank}", "")
        time.sleep(0.02)
    return dist.PrefixStore(name, store)


# A stalled job looks the same from every rank: a collective that does not return. So each rank has a thread
# that posts a heartbeat, with the number of collectives it has entered. A silent rank is frozen or gone; one that
# beats but has entered fewer than the rest is stuck. If all wait at the same count, a GPU or a link hangs, and all
# are named.
#
# Compiling and evaluating may go on for long without a collective. What tells them from a hang is that they move:
# a hung process stays in one call. The CPU's load would not tell, since waiting for a GPU keeps a core busy.


@dataclass
class Pulse:
    """What the watchdog knows of a rank."""

    progress: int = 0  # collectives entered
    work: str = "starting"
    trial: str | None = None  # the kernel that is being tried


class Sighting(NamedTuple):
    silent_for: float
    still_for: float  # since it last made progress, or moved
    progress: int
    work: str


def stalled_ranks(sightings: list[Sighting], limit: float) -> list[int]:
    silent = [rank for rank, seen in enumerate(sightings) if seen.silent_for > limit]
    if silent:
        return silent
    least = min(seen.progress for seen in sightings)
    behind = [rank for rank, seen in enumerate(sightings) if seen.progress == least]
    limit *= max(PATIENCE[sightings[rank].work] for rank in behind)
    return behind if min(seen.still_for for seen in sightings) > limit else []


def whereabouts(thread: int) -> int:
    """A number that stays the same for as long as the thread stays in one call, and the compiler does nothing."""
    stack = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    # A GPU's backward pass is compiled in another thread.
    compiler_clocks = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", {})
    return hash((*stack, *compiler_clocks.copy().values()))


@contextmanager
def watch(pulse: Pulse, rank: int, size: int, limit: float) -> Iterator[None]:
    """Ends this process, naming the culprit, if the job stalls for `limit` seconds."""
    alone: dict[str, str] = {}
    store: Any = SimpleNamespace(set=alone.__setitem__, get=alone.__getitem__)
    if size > 1:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    watched = threading.get_ident()

    def post(beat: int) -> None:
        place = whereabouts(watched)
        if size > 1 and pulse.work == "training":
            place = 0  # moving is no excuse for holding the others up
        elif size == 1 and pulse.work == "files":
            place = beat  # nobody is held up, and transfers have limits of their own
        news = beat, place, pulse.progress, pulse.work, socket.gethostname()
        store.set(f"nanochat/pulse/{rank}", json.dumps(news))
        # A call that hangs with Python's lock held stops this thread too. This timer needs no lock.
        faulthandler.dump_traceback_later(max(2.5 * limit, 60), exit=True, file=2)

    def patrol(finished: threading.Event) -> None:
        first_seen: dict[tuple[int, str], tuple[object, float]] = {}

        def age(other: int, what: str, value: object) -> float:
            if first_seen.get((other, what), (None,))[0] != value:
                first_seen[other, what] = value, time.monotonic()
            return time.monotonic() - first_seen[other, what][1]

        beat = 0
        while not finished.wait(min(5, limit / 10)):
            post(beat := beat + 1)
            posts = [json.loads(store.get(f"nanochat/pulse/{other}")) for other in range(size)]
            sightings = [
                Sighting(age(other, "beat", beats), age(other, "place", (progress, place)), progress, work)
                for other, (beats, place, progress, work, _) in enumerate(posts)
            ]
            if stalled := stalled_ranks(sightings, limit):
                names = ", ".join(f"rank {other} on {posts[other][-1]}" for other in stalled)
                seconds = max(sightings[stalled[0]][:2])
                remedy = "Check that machine and its GPU, then run the same command again to resume."
                if pulse.trial:
                    remedy = f"It was trying {pulse.trial}. On this machine, the same command now goes on without that."
                with suppress(OSError):
                    message = f"error: {names} stalled: no progress for {seconds:.0f} s (--stall-seconds). {remedy}"
                    print(message, file=sys.stderr, flush=True)
                os._exit(1)  # the main thread is inside a collective, where no exception reaches it

    def patrol_while_the_store_lives(finished: threading.Event) -> None:
        try:
            with suppress(dist.DistError):  # it dies with its node, which torchrun reports
                patrol(finished)
        finally:
            faulthandler.cancel_dump_traceback_later()

    post(0)
    try:
        with Companion(patrol_while_the_store_lives, grace=5):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
