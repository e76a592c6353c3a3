"""Keeping each rank on the cores beside its GPU.

A large host is several NUMA nodes, each with its own cores, memory and GPUs. A rank that wanders to another node
reaches its GPU and its pinned memory across the link between them, and then all ranks wait for it.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

SYSTEM = Path("/sys")
FEWEST_CORES = 4  # for each rank: its own thread, autograd's, NCCL's and the saver's


def pci_address(index: int) -> str:
    """CUDA_VISIBLE_DEVICES renumbers the GPUs, so only an address or a UUID says which one torch means."""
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
