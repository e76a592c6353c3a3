"""The rows of a CSV or TSV file, as spreadsheets save them.

Neither the separator nor the place of the header is declared. So we read the top of the file with each likely
separator, look for a header in each reading, and keep the reading in which the rows fit the header best.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from nanochat.data import decoding
from nanochat.data.formats import extension
from nanochat.runtime.errors import UserError, require

SEPARATORS = ",\t;|"
SAMPLE_ROWS = 200
TITLE_ROWS = 20  # the most that may stand above the header


@dataclass(frozen=True)
class _Reading:
    separator: str
    header_index: int  # among the rows that are not blank
    padded: bool  # a space follows each separator
    merit: tuple[bool, bool, float]


def read_table(path: Path, encoding: str, is_field: Callable[[str], bool]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's first line and its cells by column. `is_field` knows the likely names of columns."""
    csv.field_size_limit(decoding.RECORD_LIMIT)
    with decoding.open_text(path, encoding) as stream:
        top = stream.read(decoding.BLOCK)
    if not top.strip():
        return
    if len(top) == decoding.BLOCK and "\n" not in top:
        raise decoding.too_large(f"{path}, line 1")
    is_tsv = extension(path.name) == ".tsv"
    separators = sorted(SEPARATORS, key=lambda separator: (separator == "\t") != is_tsv)  # the first wins a tie
    readings = [reading for separator in separators if (reading := _try_reading(top, separator, is_field))]
    require(readings, f"{path} has no header. Add a first row that names the columns, one of them `text`.")
    best = max(readings, key=lambda reading: reading.merit)
    dialect: dict[str, Any] = {"delimiter": best.separator, "skipinitialspace": best.padded}
    if is_tsv and best.separator == "\t" and not _has_sound_quotes(path, encoding, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # many TSV files quote nothing, and a cell may begin with speech

    rows = _rows(path, encoding, dialect, best.header_index)
    _, header = next(rows, (0, []))
    # A repeated name gets a space, so that it stays a column of its own and is seen to be a rival.
    names = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    for line, row in rows:
        if row == header and len(row) > 1:  # files joined end to end
            continue
        if row == ["```"] and top.startswith("```"):  # copied from a chat, with its fence
            continue
        require(
            not "".join(row[len(names) :]).strip(),
            f"{path}, line {line}: the row has {len(row)} cells and the header {len(names)}. "
            f"Put quotes around a cell that holds {best.separator!r}.",
        )
        require(
            len(row) == len(names) or "quoting" not in dialect,
            f"{path}, line {line}: the row is too short, and quotes in the file do not pair up. Mend either.",
        )
        yield line, dict(zip(names, row, strict=False))


def _rows(path: Path, encoding: str, dialect: dict[str, Any], skip: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, but for the first `skip`."""
    line, length = 1, 0

    def lines(stream: IO[str]) -> Iterator[str]:
        nonlocal length
        while text := stream.readline(decoding.RECORD_LIMIT + 1):
            length += len(text)
            if length > decoding.RECORD_LIMIT:
                raise decoding.too_large(f"{path}, line {line}")
            if text != "\x1a":  # Ctrl-Z ends some DOS files
                yield text

    with decoding.open_text(path, encoding) as stream:
        source = lines(stream)
        titles = csv.reader(source, **dialect)  # a title need not keep the rules
        for _ in islice(filter(_has_content, titles), skip):
            pass
        reader = csv.reader(source, strict=True, **dialect)
        line += titles.line_num
        try:
            for row in reader:
                if _has_content(row):
                    yield line, row
                line, length = titles.line_num + reader.line_num + 1, 0
        except csv.Error as error:
            raise _BadQuotes(
                f'{path}, line {line}: the quotes do not pair up ({error}). Inside a quoted cell, write each " twice.'
            ) from None


class _BadQuotes(UserError):
    pass


def _has_sound_quotes(path: Path, encoding: str, dialect: dict[str, Any]) -> bool:
    try:
        for _ in _rows(path, encoding, dialect, skip=0):
            pass
    except _BadQuotes:
        return False
    return True


def _has_content(row: list[str]) -> bool:
    return any(cell and not cell.isspace() for cell in row)


def _try_reading(top: str, separator: str, is_field: Callable[[str], bool]) -> _Reading | None:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += islice(filter(_has_content, csv.reader(io.StringIO(top), delimiter=separator)), SAMPLE_ROWS)
    index = _find_header(rows, lambda cell: is_field(cell.strip(' "')))
    if index is None:
        return None
    header, body = rows[index], rows[index + 1 :]
    named = any(is_field(cell.strip(' "')) for cell in header)
    fit = sum(len(row) == len(header) for row in body) / max(1, len(body))
    # Cells that must have been quoted tell nothing of the spaces around them.
    bare = [cell for row in body for cell in row[1:] if cell and not {separator, '"', "\n"} & set(cell)]
    spaced = sum(cell.startswith(" ") for cell in bare) > 0.8 * len(bare)
    padded = spaced and len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return _Reading(separator, index, padded, (named, len(header) > 1, fit))


def _find_header(rows: list[list[str]], is_field: Callable[[str], bool]) -> int | None:
    if not rows:
        return None
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    top = list(enumerate(rows[:TITLE_ROWS]))
    labels = [index for index, row in top if all(map(_could_be_a_name, row))]
    named = [index for index, row in top if any(map(is_field, row))]
    # A title that happens to read "Text" stands alone in its row.
    named = [index for index in named if width == 1 or _has_content(rows[index][1:])] or named
    full = [index for index in labels if len(rows[index]) >= width and all(rows[index][1:width])]
    if width == 1:  # any short text would pass for a name
        full = [index for index in full if index == 0 and len(rows[0]) == 1 and len(rows[0][0].split()) == 1]
    return min(set(named) & set(full) or set(named) & set(labels) or {*named, *full}, default=None)


def _could_be_a_name(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) <= 40 and not re.search(r"^[\d\s.,:/+-]+$|\n|[.!]$", cell)
