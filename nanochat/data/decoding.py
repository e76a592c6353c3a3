"""From a file's bytes to its characters, however it was compressed and encoded.

Compression is told by the first bytes and never by the name. Line ends become "\\n". No byte is ever replaced
or dropped: a file that fits none of the encodings we know is refused.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nanochat.runtime.console import first_line
from nanochat.runtime.errors import UserError

BLOCK = 1 << 20
RECORD_LIMIT = 50_000_000  # characters in one row or JSON record: about fifteen times War and Peace
BYTE_ORDER_MARKS = (  # the longer first, since one begins with another
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
CONTROL_CHARACTER = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f]")
# Accented letters and curly quotes in UTF-8. In Windows-1252 they would spell "Ã©" and "â€™", as nobody does.
SURELY_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


class NoText(UserError):
    """A file that holds nothing to learn from. Among other files it is skipped; alone it is an error."""

    def __init__(self, path: Path, reason: str, remedy: str) -> None:
        super().__init__(f"{path} {reason}. {remedy}")
        self.reason = reason


def too_large(place: str) -> UserError:
    return UserError(
        f"{place}: a record is over the limit of {RECORD_LIMIT:,} characters. Look for a quote that is never "
        "closed, or save such a text as a .txt file, which may have any length."
    )


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's contents, decompressed as they are read."""
    try:
        with path.open("rb") as raw, _decompressed(raw) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise UserError(f"Cannot read {path}: {error}. Check its name and permissions.") from None
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Copy it again.") from None


def _decompressed(raw: io.BufferedReader) -> Any:
    magic = raw.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):  # a zstd frame, or one to be skipped
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    if re.match(rb"BZh\d1AY&SY", magic):
        return bz2.open(raw)
    return lzma.open(raw) if magic.startswith(b"\xfd7zXZ\0") else raw


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError:
            raise _undecodable(path, encoding) from None


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as stream:
        head = stream.read(8192)
    for mark, encoding in BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of each space and Latin letter.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) / 20):
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if not _is_binary(head.decode(encoding, "replace")):
            return encoding
    if _is_binary(head.decode("latin-1")):
        raise NoText(path, "holds binary data", "Save it as plain text.")
    return "utf-8" if _is_utf8(path) else _legacy_encoding(path)


def _is_binary(text: str) -> bool:
    return len(CONTROL_CHARACTER.findall(text)) > max(1, len(text) / 25)


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as stream:
        while block := stream.read(BLOCK):
            yield block


def _is_utf8(path: Path) -> bool:
    """Reads to the end, since the only accent may be on the last page."""
    try:
        for _ in codecs.iterdecode(_blocks(path), "utf-8"):
            pass
    except UnicodeError:
        return False
    return True


def _legacy_encoding(path: Path) -> str:
    """Almost any bytes decode as Windows-1252, so look for signs that they were not meant to."""
    accents = clustered = as_utf8 = 0
    for block in _blocks(path):
        if SURELY_UTF8.search(block):
            raise _undecodable(path, "utf-8")
        runs = re.findall(rb"[\x80-\xff]+", block)
        accents += sum(map(len, runs))
        clustered += sum(len(run) for run in runs if len(set(run)) > 3)
        as_utf8 += sum(len(run.decode("utf-8", "ignore").encode()) for run in runs)
    # Western accents stand alone among plain letters. Russian, Greek or Japanese fill whole words.
    if clustered > accents / 3 or as_utf8 > accents * 0.8:
        raise _undecodable(path, "utf-8")
    return "cp1252"


def _undecodable(path: Path, encoding: str) -> UserError:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
    return UserError(
        f"{path}, line {line}: the bytes are not {encoding.removesuffix('-sig').upper()}. The file is "
        "damaged, mixes encodings, or has one that cannot be recognised. Save it as UTF-8."
    )
