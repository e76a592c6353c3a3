"""The files of a user's folder that hold text, and the reason for passing over each of the others."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from nanochat.data.formats import extension, format_of
from nanochat.runtime.errors import UserError
from nanochat.runtime.output_dir import CONFIG

Skipped = dict[str, list[str]]  # a reason, and the files that it applies to


def find_files(root: Path, workspace: Path, skipped: Skipped, include: tuple[str, ...] = ()) -> list[Path]:
    """Sorted by name, so that the corpus does not depend on the order in which a disk lists them."""
    visited = {root.resolve()}

    def reason_to_skip(path: Path) -> str | None:
        if path.name.startswith((".", "~$", "__MACOSX", "__pycache__")):
            return "is hidden"
        if not path.is_dir() and not path.is_file():
            return "is a broken link or no ordinary file"
        if path.resolve() == workspace.resolve() or _is_ours(path / CONFIG if path.is_dir() else path):
            return "was made by nanochat"
        if path.is_file() and not format_of(path.name) and not is_included(path.relative_to(root).as_posix(), include):
            return f"ends in {extension(path.name)}" if extension(path.name) else "has no extension"
        if path.is_dir() and path.resolve() in visited:
            return "is a folder that was already read"
        return None

    def walk(folder: Path) -> Iterator[Path]:
        try:
            paths = [folder / name for name in sorted(os.listdir(folder))]
        except OSError as error:
            raise UserError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from None
        for path in paths:
            if reason := reason_to_skip(path):
                skipped.setdefault(reason, []).append(path.relative_to(root).as_posix())
            elif path.is_dir():
                visited.add(path.resolve())
                yield from walk(path)
            else:
                yield path

    return list(walk(root))


def is_included(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a pattern matches the path within the folder, or its last part. `*` also matches `/`."""
    return any(
        fnmatchcase(name.lower(), glob.lower()) or fnmatchcase(name.lower(), f"*/{glob.lower()}") for glob in patterns
    )


def _is_ours(path: Path) -> bool:
    if path.suffix != ".json" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return b'"format": "nanochat.' in file.read(40)
