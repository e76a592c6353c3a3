"""The processes of one job, and how they act as one. One process is a world of one.

Tensors travel on the device's own backend: NCCL on GPUs, gloo on CPUs. Decisions (shall we stop? did anyone
fail?) travel on a second, gloo group between the hosts, so making one never waits for a GPU. What happens when
a rank goes missing is in `roll_call.py`.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nanochat.runtime.console import RunError, Stopped, UserError, first_line, flag
from nanochat.runtime.files import file_sha256, fingerprint
from nanochat.runtime.hardware import (
    STALL_SECONDS,
    DeviceSettings,
    bind_to_gpu,
    choose_device,
    choose_dtype,
    is_out_of_memory,
)
from nanochat.runtime.roll_call import Pulse, meet, watch

Item = TypeVar("Item")
Result = TypeVar("Result")
Wait = Callable[[], object]  # returns once a collective's result may be used


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None  # the gloo group for decisions
    pulse: Pulse = field(default_factory=Pulse)
    started: float = field(default_factory=time.monotonic)
    stop_signal: str | None = None  # set by a signal handler, on this rank alone
    timeout: timedelta | None = None  # of a collective
    same_disk: "World | None" = None  # the ranks that see this one's workspace, unless all do
    left_out: dict[str, str] = field(default_factory=dict)  # the fast paths that are not used here, and why
    timings: dict[str, Any] = field(default_factory=dict)  # of rival kernels, in milliseconds

    @property
    def disk(self) -> "World":
        return self.same_disk or self

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def to_device(self, tensor: Tensor) -> Tensor:
        """Without waiting for the device. torch reuses pinned memory only after its copy has ended."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def to_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts the copy. What it returns waits for that alone, and not for work that was queued later."""
        if self.device.type != "cuda":
            return tensor.cpu
        copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def arrived() -> Tensor:
            copied.synchronize()
            return copy

        return arrived

    # Tensors. A buffer's first axis is cut into equal shares, one a rank, and all of this works in place.

    def share(self, buffer: Tensor) -> Tensor:
        return buffer.chunk(self.size)[self.rank]

    def reduce_scatter(self, buffer: Tensor) -> Wait:
        """Start summing `buffer` over the ranks, each rank receiving only its share of the sum."""
        collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # renamed in 2.13
        return self._start(collective, self.share(buffer), buffer)

    def all_gather(self, buffer: Tensor) -> Wait:
        """Start filling `buffer` with each rank's share of it."""
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._start(collective, buffer, self.share(buffer))

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Start summing `tensor` over the ranks."""
        return self._start(dist.all_reduce, tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        self.all_reduce(tensor)()
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        self._start(dist.all_reduce, tensor, op=dist.ReduceOp.MAX)()
        return tensor

    def _start(self, collective: Callable[..., Any], *tensors: Tensor, **options: Any) -> Wait:
        self.pulse.progress += 1
        if self.size == 1:
            return lambda: None
        return collective(*tensors, async_op=True, **options).wait

    # Decisions. Every rank must make the same calls in the same order.

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank raised it."""
        votes = torch.tensor(flags, dtype=torch.int32)
        self._start(dist.all_reduce, votes, group=self.hosts)()
        return [count > 0 for count in votes.numpy()]

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        self.pulse.progress += 1
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    @contextmanager
    def agreement(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, so that none is left waiting.

        Inside it, ranks may meet only through the `on_` methods below. Each begins with the very exchange that ends
        this block, so a rank that has failed already is heard there.
        """
        failure: RunError | None = None
        with self._busy_with("evaluating" if self.pulse.work == "evaluating" else "files"):
            try:
                yield
            except Exception as error:
                if getattr(error, "ranks_that_know", 1) >= self.size:
                    raise
                if not isinstance(error, RunError):
                    self.gather(RunError(f"Rank {self.rank} failed with {first_line(error)}"))
                    vars(error)["ranks_that_know"] = self.size
                    raise
                failure = error
            if self.size > 1 and (first := next(filter(None, self.gather(failure)), None)):
                first.echo = not self.is_main
                vars(first)["ranks_that_know"] = self.size
                raise first

    def on_each(self, work: Callable[[], Result]) -> Result:
        """Every rank does the work. If one fails they all do."""
        with self.agreement():
            return work()

    def on_all(self, work: Callable[[], Result]) -> list[Result]:
        """The same, and every rank gets all the results."""
        return self.gather(self.on_each(work))

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does the work, and every rank gets its result."""
        results: list[Any] = self.on_all(work if self.is_main else lambda: None)
        return results[0]

    def on_each_disk(self, work: Callable[[], Result]) -> Result:
        """The same for work on the workspace, of which nodes without a shared disk each have their own."""
        self.on_each(lambda: None)  # or a rank that has failed already would keep those on its disk waiting
        return self.on_each(lambda: self.disk.on_main(work)) if self.same_disk else self.on_main(work)

    def require_same(self, values: dict[str, Any]) -> None:
        """Ranks that were started differently would train one model together, each by its own settings."""
        first, *others = self.gather(values)
        for rank, other in enumerate(others, start=1):
            keys = [key for key in first | other if first.get(key) != other.get(key)]
            if keys:
                told = "; ".join(
                    f"{key} is {first.get(key)} on rank 0 and {other.get(key)} on rank {rank}" for key in keys
                )
                error = UserError(
                    f"The ranks differ: {told}. Start the same command, with the same code, on every node."
                )
                error.echo = not self.is_main
                raise error

    def split(self, items: Sequence[Item], work: Callable[[Sequence[Item]], Iterable[Result]]) -> list[Result]:
        """Deal `items` out like cards, and collect all that `work` yields on any rank, rank by rank.

        Raises `Stopped` on every rank if a stop signal arrives meanwhile.
        """

        def my_results() -> list[Result]:
            results = []
            for result in work(items[self.rank :: self.size]):
                results.append(result)
                if self.stop_signal:
                    raise Stopped(self.stop_signal)
            return results

        with self.patience():
            return [result for results in self.on_all(my_results) for result in results]

    def patience(self, patient: bool = True) -> AbstractContextManager[None]:
        """Tells the watchdog whether this computing may rightly keep others waiting. Only steady training may not."""
        return self._busy_with("evaluating" if patient else "training")

    @contextmanager
    def _busy_with(self, work: str) -> Iterator[None]:
        before, self.pulse.work = self.pulse.work, work
        try:
            yield
        finally:
            self.pulse.work = before


# From the device flags to a world and a precision: the first thing that every verb with a model does.


@contextmanager
def open_machine(
    settings: DeviceSettings,
    stall_seconds: float | None = None,
    memory_remedy: str = "Close other programs that use the GPU, or pass --device-type cpu.",
) -> Iterator[tuple[World, torch.dtype]]:
    """Give `stall_seconds` for work that should end by itself, unlike a chat, which waits for its user."""
    device = choose_device(settings.device_type)
    bind_to_gpu(device)
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and prompts have many
    try:
        with join_world(device, stall_seconds) as world:
            if world.size > 1:
                world.require_same(as_started(settings))
            yield world, choose_dtype(device, settings.dtype)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory ({first_line(error)}). {memory_remedy}") from None
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)


def as_started(settings: DeviceSettings) -> dict[str, Any]:
    """A file may have another path on each node. A run compares what its files hold."""
    paths = "model", "data", "task", "val"
    given = {name: value for name, value in vars(settings).items() if name not in paths}
    flags = {flag(name): "given" if isinstance(value, Path) else value for name, value in given.items()}
    return flags | {"the code's checksum": code_checksum()}


@cache
def code_checksum() -> str:
    return fingerprint(list(map(file_sha256, sorted(Path(__file__).parents[1].rglob("*.py")))))


@contextmanager
def join_world(device: torch.device, stall_seconds: float | None = None) -> Iterator[World]:
    """Meet the other processes that torchrun started, if there are any. With `stall_seconds`, a hang ends the job."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    pulse = Pulse()
    # A lone process on a CPU has no device to hang on, and may well be resting in a debugger.
    can_hang = device.type == "cuda" or "WORLD_SIZE" in os.environ
    watched = watch(pulse, rank, size, stall_seconds) if stall_seconds and can_hang else nullcontext()
    if size == 1:
        with watched:
            yield World(device, pulse=pulse)
        return
    with meet(device, rank, size, stall_seconds or STALL_SECONDS, watched) as (hosts, timeout):
        world = World(device, rank, size, hosts, pulse, timeout=timeout)
        yield world
        world.gather(None)  # torchrun may take an early exit for the end of the job


@contextmanager
def catch_stop_signals(world: World) -> Iterator[list[float]]:
    """SIGTERM, SIGUSR1 and Ctrl-C only leave a note, so that none can spoil a save. Yields the times of all.

    The handlers are put back afterwards, since this process may be a notebook."""
    times: list[float] = []

    def note(number: int, frame: object) -> None:
        world.stop_signal = signal.Signals(number).name
        times.append(time.monotonic())

    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGUSR1"):
        numbers.append(signal.SIGUSR1)  # a scheduler's warning that the time is nearly up
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a dropped SSH connection, without nohup
    with ExitStack() as restore:
        # Python lets only the main thread handle signals, and cannot put back a handler that C code installed.
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in numbers:
            if is_main_thread and signal.getsignal(number) is not None:
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield times
