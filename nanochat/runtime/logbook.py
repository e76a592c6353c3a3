"""`DIR/logbook/`: a file for each command that worked on the workspace, from which `report` makes the bill.

An entry opens with its command, but reaches the disk only once there is work to do, so a repeated or refused
command leaves nothing. A thread then rewrites it every few seconds: whatever kills the command, its time is known.
Only that thread meets the disk or git, and it swallows every failure, since a run is worth more than its record.

Of the environment only PART_OF and the count of ranks are kept. Host names, git remotes and errors are left out too.
"""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from nanochat.runtime.console import Stopped, UserError, is_main_process
from nanochat.runtime.files import write_record
from nanochat.runtime.hardware import Companion

LOGBOOK = "logbook"
SCRIPT = "speedrun"  # the verb of an entry that spans a whole script, for its BUDGET
PART_OF = "NANOCHAT_PART_OF"  # the command that runs this one as a stage, and is the one to repeat after a stop
HEARTBEAT_SECONDS = 10.0
LAST_WRITE_SECONDS = 3.0  # the longest that a hanging disk may hold up a command's end
REFUSAL_SECONDS = 60.0  # bad input that is found later than this has cost time, and stays on record
CHECKOUT = Path(__file__).resolve().parents[2]


class Entry:
    def __init__(self, workspace: Path, fields: dict[str, Any]) -> None:
        began = time.strftime("%Y%m%d-%H%M%S", time.gmtime(fields["start"]))
        self.path = workspace.absolute() / LOGBOOK / f"{began}-{fields['verb']}-{uuid.uuid4().hex[:6]}.json"
        self._fields = fields | {"outcome": "running", "part_of": os.environ.get(PART_OF, "")}
        self._thread = Companion(self._keep, LAST_WRITE_SECONDS)

    def begin(self, notes: dict[str, Any]) -> None:
        self._fields.update(notes)
        with suppress(RuntimeError):  # it has begun already, or the system has no thread to spare
            self._thread.start()

    def close(self, outcome: str) -> None:
        self._fields.update(outcome=outcome, end=time.time())
        self._thread.dismiss()

    def _keep(self, over: threading.Event) -> None:
        self._write()
        for describe in (describe_machine, describe_code):
            with suppress(Exception):
                self._fields.update(describe())
        while not over.is_set():
            self._write()
            over.wait(HEARTBEAT_SECONDS)
        self._write()

    def _write(self) -> None:
        fields: dict[str, Any] = {"end": time.time()} | self._fields
        with suppress(Exception):
            fields |= describe_device(fields["device"], fields["ranks"])
        with suppress(Exception):
            if fields["outcome"] == "refused" and fields["end"] - fields["start"] < REFUSAL_SECONDS:
                self.path.unlink(missing_ok=True)
                self.path.parent.rmdir()  # only if it is empty
            else:
                self.path.parent.mkdir(exist_ok=True)  # never the workspace itself
                write_record(self.path, "logbook", fields)


_current: ContextVar[Entry | None] = ContextVar("logbook entry", default=None)


@contextmanager
def open_entry(workspace: Path, verb: str, flags: list[str], start: float, device: str | None) -> Iterator[None]:
    """Around a command, on rank 0. `device` is None if the command will choose one."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    entry = Entry(
        workspace, {"verb": verb, "flags": flags, "start": start, "ranks": ranks, "nodes": nodes, "device": device}
    )
    token, outcome = _current.set(entry), "failed"
    try:
        yield
        outcome = "finished"
    except (Stopped, KeyboardInterrupt):
        outcome = "stopped"
        raise
    except UserError:
        outcome = "refused"
        raise
    finally:
        _current.reset(token)
        entry.close(outcome)


@contextmanager
def logged(verb: str, flags: list[str], settings: Any, start: float) -> Iterator[None]:
    """Around a verb or its Python call, on any rank."""
    if not is_main_process():
        yield
        return
    with open_entry(settings.dir, verb, flags, start, getattr(settings, "device_type", "cpu")):
        with suppress(Exception):  # a record is worth less than the run
            log_if_stageless(verb, flags, settings)
        yield


@contextmanager
def as_stages_of(command: str) -> Iterator[None]:
    os.environ[PART_OF] = command
    try:
        yield
    finally:
        del os.environ[PART_OF]


def log_if_stageless(verb: str, flags: list[str], settings: Any) -> None:
    """A stage knows whether it has work to do. These two verbs own none, so we judge for them."""
    if verb == "eval":  # ValueError for a model from elsewhere, which is not on this workspace's bill
        model = Path(settings.model).resolve().relative_to(settings.dir.resolve())
        begin_work(run=model.parent.name)
    elif verb == "fetch":
        earlier = (json.loads(path.read_bytes()) for path in entry_files(settings.dir) if "-fetch-" in path.name)
        if not any(entry["flags"] == flags and entry["outcome"] == "finished" for entry in earlier):
            begin_work()


def begin_work(**notes: Any) -> None:
    """The running command has found something to do. It may say so more than once."""
    if entry := _current.get():
        entry.begin(notes)


def running_command() -> dict[str, Any]:
    """Its verb, flags, ranks and nodes. Only rank 0 knows, and only for a command that is logged."""
    return entry._fields if (entry := _current.get()) else {}


def earlier_gpu_seconds(run: Path) -> float:
    """What the attempts before this one have spent on a run, with each rank as one GPU."""
    total, current = 0.0, _current.get()
    for path in entry_files(run.parent):
        with suppress(OSError, ValueError, KeyError, TypeError):  # `report` names a damaged entry
            entry = json.loads(path.read_bytes())
            ours = entry["run_id"] == json.loads((run / "config.json").read_bytes())["id"]
            if ours and not (current and current.path.name == path.name):
                total += max(0.0, entry["end"] - entry["start"]) * entry["ranks"]
    return total


def entry_files(workspace: Path) -> list[Path]:
    return sorted((workspace / LOGBOOK).glob("[!.]*.json"))


def describe_device(wanted: str | None, ranks: int) -> dict[str, Any]:
    """By what torch has done so far. This never loads it, and never wakes a GPU."""
    torch = sys.modules.get("torch")
    if torch and wanted in (None, "cuda") and torch.cuda.is_initialized():
        return {"device": "cuda", "gpu": torch.cuda.get_device_name(0)}  # rank 0's
    if torch and wanted is None and ranks == 1 and torch.backends.mps.is_available():
        return {"device": "mps"}
    return {"device": wanted or "cpu"}


def describe_machine() -> dict[str, Any]:
    cpu = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = model[1]
    versions = {"Python": platform.python_version()}
    with suppress(importlib.metadata.PackageNotFoundError):
        versions["nanochat"] = importlib.metadata.version("nanochat")
    if torch := sys.modules.get("torch"):
        versions["torch"] = str(torch.__version__)
        if torch.version.cuda:
            versions["CUDA"] = torch.version.cuda
    return {
        "system": platform.system(),
        "cpu": cpu,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "has_gpus": bool(shutil.which("nvidia-smi") or shutil.which("rocminfo")),  # idle ones are paid for too
        "versions": versions,
    }


@cache  # a process runs the code that it started with
def describe_code() -> dict[str, Any]:
    if not (CHECKOUT / ".git").exists():  # installed as a package, perhaps inside someone else's repository
        return {}
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    answer = subprocess.run(status, cwd=CHECKOUT, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).stdout
    commit = re.search(rb"^# branch\.oid ([0-9a-f]+)$", answer, re.MULTILINE)
    dirty = any(not line.startswith(b"#") for line in answer.splitlines())
    return {"commit": commit[1].decode(), "dirty": dirty} if commit else {}
