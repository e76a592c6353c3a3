"""The comparison log, `ledger.jsonl`: one JSON line for every comparison in a workspace, the disappointing ones too.

Lines are only ever added. Writers take turns by a lock, and a line that a kill cut short costs only itself.
"""

import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from nanochat.runtime.files import FORMAT_VERSIONS

FORMAT = "nanochat.experiment"


def append_comparison(path: Path, fields: dict[str, Any]) -> None:
    line = json.dumps({"format": FORMAT, "version": FORMAT_VERSIONS["experiment"], **fields}).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + line)
        file.flush()
        os.fsync(file.fileno())


def read_comparisons(path: Path) -> list[dict[str, Any]]:
    """Passes over torn lines, and those of a later version."""
    entries, known = [], range(1, FORMAT_VERSIONS["experiment"] + 1)
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and entry.get("format") == FORMAT and entry.get("version") in known:
            entries.append(entry)
    return entries
