"""What a file's name says about its format, and how names of columns are compared."""

from pathlib import PurePath
from typing import Literal

Format = Literal["text", "json", "table", "parquet", "arrow"]

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
KNOWN_EXTENSIONS = ".txt, .md, .jsonl, .json, .csv, .tsv or .parquet"
PAPERWORK = ("readme", "license", "licence", "notice", "changelog", "citation", "requirements")


def is_compressed(name: str) -> bool:
    return name.lower().endswith(COMPRESSIONS)


def extension(name: str) -> str:
    """That of "Notes.TXT.gz" is ".txt"."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if is_compressed(name) else path.suffix


def format_of(name: str) -> Format | None:
    return FORMATS.get(extension(name))


def is_paperwork(name: str) -> bool:
    """Whether a file that lies beside a data set's files only describes them."""
    return PurePath(name.lower()).name.startswith(PAPERWORK) and format_of(name) == "text"


def plain_name(name: object) -> str:
    """People mean the same column by "text", "Text" and " TEXT "."""
    return str(name).replace("\ufeff", "").replace("\u200b", "").strip().casefold()
