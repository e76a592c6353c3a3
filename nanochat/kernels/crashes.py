"""Outliving a kernel that ends its process on a GPU.

After a CUDA fault, a segmentation fault or a hang, a process cannot note what went wrong. So it leaves a note before
each trial, and takes it away afterwards. A note that outlives its process names a kernel not to try again. The notes
belong to the machine and the code, not to a run, so that `sft` and `eval` avoid what crashed `pretrain`.
"""

import faulthandler
import os
import signal
import socket
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from nanochat.runtime.console import RunError, first_line
from nanochat.runtime.files import fingerprint
from nanochat.runtime.world import World, code_checksum


class CrashedBefore(Exception):
    pass


class DeviceLost(RunError):
    """After a fault, CUDA fails every call of this process."""


def notes_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "nanochat" / "trials" / fingerprint([socket.gethostname(), torch.__version__, code_checksum()])


def crashed_before(name: str) -> str | None:
    import fcntl

    for path in notes_folder().glob("*"):
        with suppress(OSError), path.open() as note:
            fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)  # refused for as long as its writer lives
            if note.read() == name:
                return f"it crashed or hung on this machine. Delete {path.parent} to have it tried again."
    return None


@contextmanager
def noted(name: str) -> Iterator[None]:
    import fcntl

    path = notes_folder() / uuid.uuid4().hex
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only home is no reason not to train
            path.parent.mkdir(parents=True, exist_ok=True)
            note = stack.enter_context(path.open("a"))
            fcntl.flock(note, fcntl.LOCK_EX)
            # To be stopped from outside is not the kernel's fault. The stacks that such a signal adds void the note.
            # We ask for those of all threads, since the signal may reach one of NCCL's, which has none in Python.
            for stop in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
                faulthandler.register(stop, note, all_threads=True, chain=True)
                stack.callback(faulthandler.unregister, stop)
            print(name, end="", file=note, flush=True)
        is_lost = False
        try:
            yield
        except DeviceLost:
            is_lost = True
            raise
        finally:
            if not is_lost:
                with suppress(OSError):
                    path.unlink()


def require_live_device(device: torch.device, name: str) -> None:
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        raise DeviceLost(
            f"The GPU failed while trying {name} ({first_line(error)}). Run the same command again: on this machine "
            "it now goes on without that. On another, --no-triton leaves our own kernels out."
        ) from None


@contextmanager
def on_trial(world: World, name: str) -> Iterator[None]:
    """For work that there is a way to do without. All ranks enter, and all get `CrashedBefore` if one does."""
    if sys.platform != "linux":
        yield
        return
    if reason := next(filter(None, world.gather(crashed_before(name))), None):
        raise CrashedBefore(reason)
    torch.get_device_module(world.device).synchronize()  # what was queued earlier must not fail in this trial's name
    with noted(name):
        world.pulse.trial = name
        try:
            yield
        except Exception:
            require_live_device(world.device, name)
            raise
        else:
            require_live_device(world.device, name)
            world.gather(None)  # if another rank hangs, the watchdog may end this one first: its note must be there
        finally:
            world.pulse.trial = None
