"""What this machine has: its device and precision, its memory, its clock, its cores, and the threads that run on them.

Threads must be settled before torch loads, and `plan` needs no torch at all. So each function imports it for itself.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nanochat.runtime.console import UserError, require

if TYPE_CHECKING:
    import torch

STALL_SECONDS = 300.0  # how long one rank may keep the others waiting
MEMORY_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"  # a container's


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    device_type: Literal["cuda", "mps", "cpu"] | None = None
    """Where to compute. By default the best device present."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of activations. By default the fastest sound one."""


def nvidia_gpu_is_present() -> bool:
    """By the driver's word, whatever torch sees."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.startswith("GPU")


def choose_device(wanted: str | None) -> torch.device:
    """This process's device. ROCm's GPUs also go by the name cuda."""
    import torch

    if wanted in (None, "cuda") and torch.cuda.is_available():
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        require(index < count, f"There are only {count} GPUs. Lower torchrun's --nproc-per-node.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if wanted in (None, "cuda") and nvidia_gpu_is_present():  # never bill a GPU's price for a CPU's work
        raise UserError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it: it is a CPU build, "
            "or too new for the driver. Delete .venv and run runs/setup.sh, or pass --device-type cpu."
        )
    alone = os.environ.get("WORLD_SIZE", "1") == "1"  # no backend joins several processes on Apple's GPU
    if wanted in (None, "mps") and torch.backends.mps.is_available() and alone:
        return torch.device("mps")
    require(wanted in (None, "cpu"), f"--device-type {wanted} is not available here. Leave the flag out.")
    return torch.device("cpu")


def choose_dtype(device: torch.device, wanted: str | None) -> torch.dtype:
    """bf16 where the hardware has it. Never fp16, whose range would need loss scaling."""
    import torch

    if wanted is not None:
        return getattr(torch, wanted)
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def cpu_is_fast_at_bf16() -> bool:
    """Intel's AMX, and AVX-512's bf16 products on AMD's Zen 4 and later, are much faster than fp32. Other CPUs only
    emulate bf16."""
    import torch

    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("avx512_bf16")) and torch.backends.mkldnn.is_available()


# What the makers say that each GPU can do, from `peaks.toml`. Training, the planner and the doctor all read it.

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


def peak_flops(device: torch.device) -> float | None:
    """The bf16 peak even when fp8 is on, so that utilisation compares between runs."""
    import torch

    gpu = recognise_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak_flops if gpu else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+", name.upper()))


# Memory.


def host_memory() -> int:
    import psutil

    memory = psutil.virtual_memory().total
    for file in MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(file).read_text()))
    return memory


def usable_memory(device: torch.device) -> int:
    """Bytes that this process may plan to fill."""
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    # Half of all, not what is free now: the same command must make the same choice each time it resumes.
    return host_memory() // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory(device: torch.device) -> int | None:
    """The most that this process has held, in bytes. None on Windows' CPU, where Python cannot tell."""
    import torch

    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # its pool does not shrink
    try:
        import resource
    except ImportError:
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception for it; the CPU, Apple's GPU and cuBLAS say it in words."""
    import torch

    words = "out of memory", "can't allocate memory", "not enough memory", "_STATUS_ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(part in str(error) for part in words)


def zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """For a cache that may never fill up: the system supplies a page when it is first touched. `torch.zeros` would
    write to all of them."""
    import torch

    if device.type != "cpu":
        return torch.zeros(shape, device=device, dtype=dtype)
    try:
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def keep_freed_memory() -> None:
    """A training step frees its activations, and the next needs as much again. glibc would return that memory to the
    system in between, which then clears every page anew. So have it keep up to 256 MB."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        top_pad, mmap_threshold = -2, -3  # as malloc.h numbers them
        set_option(top_pad, 2**28)
        set_option(mmap_threshold, 2**25)  # where it would have risen to by itself, which any setting stops


# Time.


class Instant:
    """When the device finishes what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        import torch

        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()
        elif device.type == "mps":
            torch.mps.synchronize()
        self._clock = time.perf_counter()

    def seconds_since(self, earlier: Instant) -> float:
        """Waits until this instant has come."""
        if self._event is None or earlier._event is None:
            return self._clock - earlier._clock
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


def seconds_compiling() -> float:
    """How long torch.compile has worked in this process, by its own account."""
    dynamo = sys.modules.get("torch._dynamo.utils")  # slow to import, and absent if nothing was compiled
    return dynamo.calculate_time_spent()["total_wall_time"] if dynamo else 0.0


# How many threads compute on a CPU, and how they wait. OpenMP reads both when torch loads.
#
# A thread that has finished its part of an operation spins until the next one, since falling asleep and waking are
# slow. On a busy machine it then burns the time that its partner needs to finish. So it should spin for about as long
# as the usual gap between operations, and then sleep. By default it spins for milliseconds.

SPINS = 3000  # some tens of microseconds


def usable_cores() -> int:
    """A container often shows all the machine's cores, and stops a program that uses more than its quota of them."""
    from loky import cpu_count

    return cpu_count()


def settle_threads() -> None:
    """Whatever the user has set stands."""
    if "torch" in sys.modules:
        return
    import psutil

    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    cores, by_default = usable_cores(), psutil.cpu_count(logical=False) or 1
    if cores < by_default and "MKL_NUM_THREADS" not in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))


class Companion(threading.Thread):
    """A thread that repeats something beside the main work, until the event that it is given says that this is over.

    It then has `grace` seconds for a last round. So it may hang on a disk or a network, and the command still ends."""

    def __init__(self, keep_on: Callable[[threading.Event], None], grace: float) -> None:
        self._over, self._grace = threading.Event(), grace
        super().__init__(target=keep_on, args=(self._over,), daemon=True)

    def dismiss(self) -> None:
        self._over.set()
        if self.is_alive():
            self.join(self._grace)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self.dismiss()


# Keeping each rank on the cores beside its GPU.
#
# A large host is several NUMA nodes, each with its own cores, memory and GPUs. A rank that wanders to another node
# reaches its GPU and its pinned memory across the link between them, and then all ranks wait for it.

SYSTEM = Path("/sys")
FEWEST_CORES = 4  # for each rank: its own thread, autograd's, NCCL's and the saver's


def pci_address(index: int) -> str:
    """CUDA_VISIBLE_DEVICES renumbers the GPUs, so only an address or a UUID says which one torch means."""
    import torch

    gpu: Any = torch.cuda.get_device_properties(index)  # its type stub lacks the address
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def numa_node(index: int) -> int | None:
    """None where the system does not say, as in many virtual machines."""
    try:
        node = int((SYSTEM / "bus/pci/devices" / pci_address(index) / "numa_node").read_text())
    except (OSError, ValueError, AttributeError):
        return None
    return node if node >= 0 else None


def cores_of(node: int) -> set[int]:
    spans = (SYSTEM / f"devices/system/node/node{node}/cpulist").read_text().split(",")  # as in 0-47,96-143
    ends = [[int(end) for end in span.split("-")] for span in spans if span.strip()]
    return {core for span in ends for core in range(span[0], span[-1] + 1)}


def bind_to_gpu(device: torch.device) -> None:
    """Call it before NCCL starts its threads, which inherit the binding. It is a speed-up, so it never fails."""
    if device.type != "cuda" or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    with suppress(Exception):
        if (node := numa_node(device.index)) is None:
            return
        cores = cores_of(node) & os.sched_getaffinity(0)  # a container may be allowed few of them, or none
        neighbours = sum(numa_node(index) == node for index in range(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        if len(cores) < FEWEST_CORES * max(1, neighbours):
            return
        for thread in os.listdir("/proc/self/task"):  # an affinity belongs to a thread, not to a process
            with suppress(OSError):  # it may have ended since
                os.sched_setaffinity(int(thread), cores)
