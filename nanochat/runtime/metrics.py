"""`metrics.jsonl`: one JSON object a line, each with the number of finished updates as `step`."""

import json
import os
from pathlib import Path
from typing import Any

from nanochat.runtime.files import write_text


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
