"""`nanochat export`: a model as a folder that transformers loads, with no need of this package."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanochat.checkpoint import ModelFolder
from nanochat.export.folder import RECORD, export_model
from nanochat.runtime.console import say
from nanochat.runtime.errors import require
from nanochat.runtime.files import read_record

LITTER = {".DS_Store", "__pycache__"}


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    model: Path
    """A model folder."""
    to: Path
    """The folder to make."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the stored weights. bfloat16 halves their size."""
    overwrite: bool = False
    """Replace an earlier export at --to. No other folder is ever replaced."""


def main(settings: ExportSettings) -> None:
    source, target = ModelFolder.open(settings.model), settings.to.resolve()
    require(target != Path.cwd(), "--to cannot be the current folder. Name a new one.")
    nearest = next(place for place in (target, *target.parents) if place.exists())
    require(nearest.is_dir(), f"{nearest} is a file. Choose another --to.")
    if present := {path.name for path in target.glob("*")} - LITTER:
        require(RECORD in present, f"{settings.to} is neither empty nor an earlier export. Choose another --to.")
        earlier = read_record(target / RECORD, "export", "Choose another --to.")
        files = set(earlier.get("files") or ())
        same = (earlier.get("model"), earlier.get("dtype")) == (source.fingerprint, settings.dtype)
        if same and files <= present and not settings.overwrite:
            say(f"{settings.to} already holds {settings.model}.")
            return
        added = ", ".join(sorted(present - files))  # a .git folder, say
        require(not added, f"Replacing {settings.to} would delete {added}. Move that away, or choose another --to.")
        require(settings.overwrite, f"{settings.to} holds another export. Choose another --to, or add --overwrite.")
    export_model(source, target, settings.dtype)
    say(f"Exported {settings.model} to {settings.to}. Its README.md shows how to load it.")
