"""Naming the part that failed, when a probe did not come through. One fault has many echoes, and we want the fault."""

import re
from collections.abc import Iterator

from nanochat.doctor.facts import DONE, STARTING, TOGETHER, Host, Node, Rank
from nanochat.doctor.finding import ANOTHER, Finding, named

HUNG_SECONDS = 60.0  # in one stage, of which none should take a third of that


def too_old(host: Host) -> bool:
    """Within a major version of CUDA, any driver will do."""
    return bool(host.torch_cuda and host.driver_cuda and int(float(host.driver_cuda)) < int(float(host.torch_cuda)))


def driver(node: Node) -> Iterator[Finding]:
    host = node.host
    if not host.gpus or not all(rank.refused or rank.device_type == "cpu" for rank in node.ranks):
        return
    setup = "Delete .venv and run runs/setup.sh, which picks the build for the driver."
    if host.torch_cuda is None:
        yield Finding("broken", "driver", f"There is an NVIDIA GPU, but torch {host.torch} is a CPU build.", setup)
    elif too_old(host):
        problem = f"Driver {host.driver} runs CUDA {host.driver_cuda}, and torch {host.torch} needs {host.torch_cuda}."
        yield Finding("broken", "driver", problem, setup)
    else:
        remedy = f"Check CUDA_VISIBLE_DEVICES, and that nvidia-fabricmanager runs on an SXM node. {ANOTHER}"
        yield Finding("broken", "driver", f"Driver {host.driver} lists a GPU, but torch cannot open any.", remedy)


def failures(ranks: list[Rank]) -> Iterator[Finding]:
    """A rank that fails alone takes the collectives with it, so those are blamed only if none did."""
    alone = [finding for rank in ranks for finding in own_failures(rank, ranks)]
    yield from alone
    errors = [rank for rank in ranks if rank.error and rank.stage in TOGETHER]
    unfinished = [rank for rank in ranks if rank.stage != DONE]
    if alone:
        return
    if shared := [rank for rank in errors if re.search(r"/dev/shm|shared memory|\bshm", rank.error or "", re.I)]:
        remedy = "Start the container with --shm-size=16g or --ipc=host. NCCL_SHM_DISABLE=1 gets past it, slowly."
        yield Finding("broken", "shared memory", f"NCCL cannot use shared memory: {shared[0].error}", remedy)
    elif errors:
        first = min(errors, key=lambda rank: "Connection" in (rank.error or ""))  # that is only the echo of a failure
        problem = f"{named(first, ranks)} failed while {first.stage}: {first.error}"
        yield Finding("broken", "collectives", problem, f"NCCL_DEBUG=INFO makes `pretrain` say more. {ANOTHER}")
    elif any(rank.sums_right is False for rank in ranks):
        yield Finding("broken", "collectives", "Reduce-scatter and all-gather gave wrong sums.", ANOTHER)
    elif unfinished and all(rank.stage in TOGETHER and rank.stage_seconds > HUNG_SECONDS for rank in unfinished):
        problem = f"The ranks hung for over {HUNG_SECONDS:g} s while {unfinished[0].stage}."
        remedy = f"NCCL_P2P_DISABLE=1 may get past it, slowly; between nodes, set NCCL_SOCKET_IFNAME. {ANOTHER}"
        yield Finding("broken", "collectives", problem, remedy)
    elif unfinished:
        last = min(unfinished, key=lambda rank: rank.stage in TOGETHER)
        problem = f"Time ran out with {named(last, ranks)} still {last.stage}, so the check is incomplete."
        yield Finding("warning", "time", problem, "A cold disk is slow to load torch. Run the doctor again.")


def own_failures(rank: Rank, ranks: list[Rank]) -> Iterator[Finding]:
    who, is_alone = named(rank, ranks), rank.stage not in (*TOGETHER, DONE)
    if rank.error and is_alone:
        remedy = "Delete .venv and run runs/setup.sh." if rank.stage == STARTING else ANOTHER
        if "out of memory" in rank.error or "busy" in rank.error:
            remedy = "Stop the other programs that `nvidia-smi` shows on it."
        elif "no kernel image" in rank.error:
            remedy = "This build of torch has no code for this GPU. Install one that has."
        yield Finding("broken", "device", f"{who} failed while {rank.stage}: {rank.error}", remedy)
    elif rank.products_right is False:
        yield Finding("broken", "device", f"{who} multiplies matrices wrongly, and would spoil a run.", ANOTHER)
    elif is_alone and rank.stage != STARTING and rank.stage_seconds > HUNG_SECONDS:
        yield Finding("broken", "device", f"{who} hung for over {HUNG_SECONDS:g} s while {rank.stage}.", ANOTHER)
