"""Files that are whole or absent, whenever the power goes, and that say what format they are in.

We delete or replace only what we wrote. In a folder of ours, we know our files by their names. A file that the user
named, we know by how it opens.
"""

import hashlib
import json
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from nanochat.runtime.console import NewerFormat, UserError, require, size

# Raise a number when its format changes, and teach the reader to open the older ones.
FORMAT_VERSIONS = {
    "corpus": 1,
    "tokenizer": 1,
    "rows": 1,
    "run": 1,
    "state": 1,
    "model": 1,
    "metrics": 1,
    "kernels": 1,
    "experiment": 1,
    "logbook": 1,
    "plan": 1,
    "doctor": 1,
    "export": 1,
    "eval": 1,
    "lease": 1,
    "rehearsal": 1,
}
SEALS = "done.json", "state.json", "config.json"  # a folder that has one of these counts as whole


# Which files are ours.

# Ours with all that they hold, wherever they lie.
SCRATCH = r"\..+\.(partial|removed)|\.(rows|downloads|corpus-draft|rehearsal)"
# For each kind of folder, the names that we write in it. The kind is in its config.json, or else is its own name.
NAMES = {
    "run": r"(config|done|kernels)\.json|metrics(_before_restart)?\.jsonl|\.has_saved|\.start_log_odds\.npy"
    r"|model|model_damaged|best|state|wandb",
    "model|model_damaged|best": r"(config|vocabulary|tokenizer)\.json|(model|adapter)\.safetensors",
    "state": r"(step|damaged)_\d+",
    r"(step|damaged)_\d+": r"state\.json|rank_\d+\.safetensors",
    "corpus": r"(config|done)\.json|train|val",
    "tokenizer": r"(config|done|vocabulary|tokenizer)\.json",
    "rows": r"(config|done)\.json|train|val|tokenizer",
    "train|val": r"shard_[\d_]+\.(parquet|bin|json)",
}
OPENINGS = {
    "--json": r'\A\{\s*"format": "nanochat\.(eval|plan|doctor|experiment)"',
    "--samples": r'\A\{"task": ".*", "index": \d+, "(tokens|question)": ',
    "report": r": nanochat report</title>",
}


def opening_of(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4096).decode(errors="replace")
    return ""


def record_kind(path: Path) -> str:
    found = re.search(r'"format": "nanochat\.(\w+)"', opening_of(path))
    return found[1] if found else ""


def is_scratch(path: Path) -> bool:
    return bool(re.fullmatch(SCRATCH, path.name)) or (path.name == "wandb" and has_our_name(path))


def has_our_name(path: Path) -> bool:
    """Whether we write something of this name in the folder that it lies in."""
    kind = record_kind(path.parent / "config.json") or path.parent.name
    return any(re.fullmatch(kinds, kind) and re.fullmatch(names, path.name) for kinds, names in NAMES.items())


def ours_in(folder: Path) -> list[Path]:
    """A run's scores go with the run, whatever `eval --json` called them."""
    is_run = record_kind(folder / "config.json") == "run"
    return [
        path
        for path in folder.glob("*")
        if is_scratch(path) or has_our_name(path) or (is_run and record_kind(path) == "eval")
    ]


def is_all_ours(path: Path) -> bool:
    """Of something that has our name. A link to a folder is the user's, though what we wrote through it is not."""
    if path.is_symlink() or not path.is_dir():
        return not path.is_dir()
    if is_scratch(path):
        return True
    inside = ours_in(path)
    return len(inside) == len(list(path.iterdir())) and all(map(is_all_ours, inside))


def may_replace(path: Path, purpose: str) -> bool:
    """With a result. `purpose` is a key of OPENINGS. An empty file, as from `mktemp`, has nothing to lose."""
    return not path.exists() or not path.stat().st_size or bool(re.search(OPENINGS[purpose], opening_of(path)))


# Writing and deleting, all or nothing.


def partial_path(path: Path) -> Path:
    """Where `path` is built. Readers pass over names that start with a dot."""
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    """Delete a file, or what we wrote in a folder. What the user put there stays, and so does a link to a folder."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif is_all_ours(path) and not os.path.ismount(path):
        # Renamed first, so that nobody meets half of it. A network disk keeps the folder of a file that is open,
        # such as a model's. A later call deletes it.
        path.rename(doomed / uuid4().hex if doomed.exists() else doomed)
        shutil.rmtree(doomed, ignore_errors=True)
    else:  # it stops counting as finished first, and as ours last
        for item in sorted(ours_in(path), key=lambda item: (item.name == "config.json", item.name not in SEALS)):
            remove(item)


def flush(path: Path) -> None:
    """Make a file, or a folder's list of names, reach the disk."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some network disks cannot flush a folder
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    else:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def publish(partial: Path, path: Path) -> None:
    """Give a finished file or folder its real name. If a folder of that name has to stay, its parts move in."""
    for item in [*partial.rglob("*"), partial]:
        flush(item)
    if path.is_dir():
        remove(path)
    if path.is_dir() and partial.is_dir():
        for item in sorted(partial.iterdir(), key=lambda item: (item.name == "done.json", item.name in SEALS)):
            with atomic(path / item.name) as arrived:
                shutil.move(item, arrived)  # a link may lead to another disk
        partial.rmdir()
    else:
        partial.replace(path)
    flush(path.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a place to build a file or folder, which becomes `path` only if the block ends well."""
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


# Records: JSON that names its format and version.


def finite(figure: float) -> float | None:
    """JSON has no NaN."""
    return figure if math.isfinite(figure) else None


def write_record(path: Path, kind: str, fields: dict[str, Any]) -> None:
    record = {"format": f"nanochat.{kind}", "version": FORMAT_VERSIONS[kind], **fields}
    write_text(path, json.dumps(record, indent=1) + "\n")


def read_record(path: Path, kind: str, remedy: str) -> dict[str, Any]:
    """Read what `write_record` wrote. `remedy` tells the user what to do if it is not there."""
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path} does not exist. {remedy}") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None
    if not isinstance(record, dict) or record.get("format") != f"nanochat.{kind}":
        raise UserError(f"{path} does not describe a nanochat {kind}. {remedy}")
    if record.get("version") not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise NewerFormat(f"{path} has format version {record.get('version')}. Update nanochat to read it.")
    return record


# Checksums.

WORTH_REMEMBERING = 2**26  # bytes
CLOCK_TICK = 2  # seconds, on the coarsest file system: a second write within it may leave the status as it is


def fingerprint(value: Any) -> str:
    """A short name for a JSON value, by which a later stage recognises its input."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_once(path: Path, claim: str, holds: Callable[[], bool]) -> bool:
    """`holds` reads the file, to test what `claim` names. That takes longer than loading it, so a success is
    remembered, in the user's cache, with the file's status. Whatever writes to the file or replaces it changes that,
    since no program can set the time of the last change (ctime)."""
    from huggingface_hub import cached_assets_path

    status = path.stat()
    if status.st_size < WORTH_REMEMBERING or time.time() - status.st_ctime < CLOCK_TICK:
        return holds()
    stamp = fingerprint([claim, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    note = None
    with suppress(OSError, ValueError):  # without a cache, we check every time
        note = cached_assets_path("nanochat", "verified") / fingerprint(str(path.resolve()))
        if note.read_text() == stamp:
            return True
    if (sound := holds()) and note:
        with suppress(OSError):
            note.write_text(stamp)
    return sound


# What we ask of the disk before the work begins.


def require_space(folder: Path, needed: int, purpose: str) -> None:
    existing = next(place for place in [folder, *folder.absolute().parents] if place.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise UserError(
            f"{purpose} needs {size(needed)} of disk, and {folder} has {size(free)} free. "
            "Free some space, or put --dir on a larger disk."
        )


def require_writable(path: Path | None, flag: str) -> None:
    """Of the file that `--json` or `--samples` names. Asked before the work, not after it."""
    if path is None:
        return
    path = path.resolve()
    require(os.path.isfile(path) or not os.path.exists(path), f"{flag} takes a file's name, and {path} is none.")
    require_folder_for(path, flag)
    require(
        may_replace(path, flag) and not has_our_name(path),
        f"{flag} would write over {path}, which is not an earlier result. Choose another file.",
    )


def require_folder_for(path: Path, flag: str) -> None:
    """Makes the folders above it, and tries writing there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path(path).touch()
        if partial_path(path).is_file():
            partial_path(path).unlink(missing_ok=True)  # another rank may be asking too
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another {flag}.") from None
