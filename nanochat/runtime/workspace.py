"""The layout of a workspace: a folder for each stage, and in a run's folder its saves and metrics.

One rule makes every command safe to repeat. A stage owns one folder. `config.json` holds the settings that decide its
result, and `done.json` appears last. The same settings go on with the work or skip it; other settings are refused
unless `--overwrite`.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanochat.runtime.console import UserError, require
from nanochat.runtime.files import (
    FORMAT_VERSIONS,
    fingerprint,
    has_our_name,
    is_scratch,
    read_record,
    record_kind,
    remove,
    write_record,
    write_text,
)
from nanochat.runtime.logbook import begin_work

CONFIG, DONE = "config.json", "done.json"
METRICS, EARLIER_METRICS = "metrics.jsonl", "metrics_before_restart.jsonl"
# A folder with no more than this holds no work.
BOOKKEEPING = {CONFIG, METRICS, EARLIER_METRICS, "kernels.json", "wandb"}


def default_workspace() -> Path:
    return Path(os.environ.get("NANOCHAT_DIR") or "out")


@dataclass(frozen=True, kw_only=True)
class WorkspaceSettings:
    dir: Path = field(default_factory=default_workspace)
    """The workspace: $NANOCHAT_DIR if that is set, else ./out."""


@dataclass(frozen=True, kw_only=True)
class RemoteSettings(WorkspaceSettings):
    remote: str | None = field(default_factory=lambda: os.environ.get("NANOCHAT_REMOTE") or None)
    """Keep a copy at s3://BUCKET/FOLDER, gs://... or file:///..., and resume from it: $NANOCHAT_REMOTE, or none."""


@dataclass(frozen=True, kw_only=True)
class StageSettings(RemoteSettings):
    overwrite: bool = False
    """Delete what this stage made before, and start afresh."""


@dataclass(frozen=True)
class OutputDir:
    folder: Path
    kind: str  # a key of FORMAT_VERSIONS
    implied: dict[str, Any] = field(default_factory=dict)  # the value of a setting that is newer than the folder
    advice: Callable[[list[str]], str] = lambda keys: ""  # another way on, if these settings have changed

    @property
    def finished(self) -> bool:
        return (self.folder / DONE).exists()

    @property
    def holds_work(self) -> bool:
        paths = [path for path in self.folder.glob("[!.]*") if path.name not in BOOKKEEPING]
        can_tell = record_kind(self.folder / CONFIG) == self.kind  # our files from the user's
        return any(map(has_our_name, paths)) if can_tell else bool(paths)

    def finish(self, **result: Any) -> None:
        begin_work()  # a stage that was finished when claimed may have been mended since
        write_record(self.folder / DONE, self.kind, result)

    def result(self, remedy: str) -> dict[str, Any]:
        return read_record(self.folder / DONE, self.kind, remedy)

    def settings(self, remedy: str) -> dict[str, Any]:
        return read_record(self.folder / CONFIG, self.kind, remedy)["settings"]

    def lock(self) -> FileLock:
        # Beside the folder, which --overwrite deletes. The system frees it when its holder dies.
        return FileLock(self.folder.with_name(f".{self.folder.name}.lock"))

    def is_running(self) -> bool:
        if not self.folder.parent.is_dir():
            return False
        try:
            with self.lock().acquire(blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def claim(self, settings: dict[str, Any], overwrite: bool, **notes: Any) -> Iterator[None]:
        """Hold the folder against other processes. `notes` are stored with the settings, never compared."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            held = self.lock().acquire(timeout=2)  # long enough to outlast another's `is_running`
        except Timeout:
            raise UserError(
                f"Another process is working on {self.folder}. Wait for it to end, or stop it first."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder.parent}: {error}. Choose another --dir.") from None
        with held:
            if not self._continues(json.loads(json.dumps(settings)), overwrite):
                figures = "" if overwrite else self._figures()  # of a run that never saved, they are all that is left
                remove(self.folder)
                write_record(self.folder / CONFIG, self.kind, {"settings": settings, **notes})
                if figures:
                    write_text(self.folder / EARLIER_METRICS, figures)
            if not self.finished and not self.folder.name.startswith("."):  # such a folder is only a lock
                begin_work(**self.identity())
            yield

    def identity(self) -> dict[str, Any]:
        """How the logbook names a run. The id tells it from an earlier one of the same name."""
        if self.kind != "run":
            return {}
        return {"run": self.folder.name, "run_id": read_record(self.folder / CONFIG, self.kind, "").get("id")}

    def _figures(self) -> str:
        files = [self.folder / name for name in (EARLIER_METRICS, METRICS)]
        lines = [line for file in files if file.exists() for line in file.read_text(errors="replace").splitlines()]
        return "".join(f"{line}\n" for line in lines)

    def _continues(self, settings: dict[str, Any], overwrite: bool) -> bool:
        """Whether the folder holds work to keep. Raises if it holds what is not ours to delete."""
        remedy = f"Move {self.folder} away, or choose another --dir."
        require(self.folder.is_dir() or not self.folder.exists(), f"{self.folder} is a file. {remedy}")
        require(self.folder.exists() or not self.folder.is_symlink(), f"{self.folder} is a link to nothing. {remedy}")
        names = {path.name for path in self.folder.glob("*") if not is_scratch(path)}
        if not names:
            return False
        require(CONFIG in names, f"{self.folder} holds files that nanochat did not put there. {remedy}")
        stored = self.settings(remedy)
        if overwrite:
            return False
        then, now = self.implied | stored, self.implied | settings
        changes = [key for key in stored | settings if then.get(key) != now.get(key)]
        if changes and self.holds_work:
            elsewhere = "--name" if self.kind == "run" else "--dir"
            told = "; ".join(f"{key} was {then.get(key)}, now {now.get(key)}" for key in changes)
            raise UserError(
                f"{self.folder} was made with other settings: {told}. {self.advice(changes)}"
                f"Choose another {elsewhere}, or add --overwrite to start afresh."
            )
        return not changes


# The names of a run's saves, and which of them are kept. The same holds on the disk and on a remote.
#
# state/step_000500/state.json               written last: a save without it does not count
#                   rank_000.safetensors     one from each rank

STATE = "state.json"
SAVE = r"step_(?:[0-9]{6}|[1-9][0-9]{6,})"
LEFTOVER = rf"\.+{SAVE}(?:\.partial|\.removed)+"  # of writing or deleting one


def save_name(step: int) -> str:
    return f"step_{step:06}"


def rank_file(save: Path, rank: int) -> Path:
    return save / f"rank_{rank:03}.safetensors"


def steps_among(names: Iterable[str]) -> list[int]:
    return sorted({int(name[5:]) for name in names if re.fullmatch(SAVE, name)})


def saved_steps(states: Path) -> list[int]:
    return steps_among(save.name for save in states.glob("step_*"))


def latest_save(states: Path) -> Path | None:
    steps = saved_steps(states)
    return states / save_name(steps[-1]) if steps else None


def kept_steps(steps: Iterable[int], count: int, decay_start: int) -> list[int]:
    """The newest `count`, and the last one before the learning rate falls, from which a longer run can branch."""
    steps = sorted(set(steps))
    return sorted({*steps[-count:], *[step for step in steps if 0 < step <= decay_start][-1:]})


def prune_saves(states: Path, keep: Iterable[int]) -> None:
    """Deletes the other saves, and what a killed process left half done. Any other name is the user's."""
    names = set(map(save_name, keep))
    for path in list(states.glob("*step_*")):
        if path.name not in names and re.fullmatch(f"{SAVE}|{LEFTOVER}", path.name):
            remove(path)


def save_record(fields: dict[str, Any]) -> dict[str, Any]:
    header = {"format": "nanochat.state", "version": FORMAT_VERSIONS["state"]}
    return header | fields | {"fingerprint": fingerprint(fields)}


def write_save(save: Path, fields: dict[str, Any]) -> None:
    write_record(save / STATE, "state", save_record(fields))


def read_save(save: Path) -> dict[str, Any]:
    remedy = "Restore it from a copy, or start afresh with --overwrite."
    record = read_record(save / STATE, "state", remedy)
    fields = {key: value for key, value in record.items() if key not in ("format", "version", "fingerprint")}
    whole = record.get("fingerprint") in (None, fingerprint(fields)) and {"step", "updates", "ranks"} <= set(fields)
    require(whole, f"{save / STATE} is damaged. {remedy}")
    return fields


# `metrics.jsonl`: one JSON object a line, each with the number of finished updates as `step`.


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return parse_metrics(path.read_bytes()) if path.exists() else []


def parse_metrics(data: bytes) -> list[dict[str, Any]]:
    """Passes over a line that a kill cut short."""
    lines = []
    for text in data.splitlines():
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines


def rewind_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Forget what came after `step`, which a resumed run will do again. Returns the lines that stay."""
    lines = [line for line in read_metrics(path) if line["step"] <= step]
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))
    return lines


class MetricsFile:
    """Lines that a full disk refuses wait in memory: that is no reason to stop a run."""

    def __init__(self, path: Path) -> None:
        self._path, self._unwritten = path, b""

    def append(self, line: dict[str, Any]) -> None:
        self._unwritten += json.dumps(line).encode() + b"\n"
        self.flush(to_disk=False)

    def flush(self, to_disk: bool = True) -> None:
        try:
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
                if to_disk:
                    os.fsync(file.fileno())
        except OSError:
            pass
