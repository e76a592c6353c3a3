"""The rows of a CSV or TSV file, as spreadsheets save them: perhaps with titles above the header."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from statistics import mode
from typing import Any

from nanochat.data import decoding
from nanochat.data.formats import extension
from nanochat.runtime.errors import UserError, require

TITLE_ROWS = 20  # the header is among this many
NO_SEPARATOR = "\x1f"
NOT_A_NAME = re.compile(r"^[\d\s.,:/+-]+$|[.!]$|\n|.{41}|(\S+ +){4}\S")  # a number, a date or a sentence


def read_table(path: Path, encoding: str, is_field: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """Yields each row's first line and its cells by column, or a ValueError if it has too many."""
    csv.field_size_limit(2**31 - 1)  # `_rows` keeps our own limit
    with decoding.open_text(path, encoding) as stream:
        top = stream.read(decoding.BLOCK)
    if not top.strip():
        return
    dialect: dict[str, Any] = {"delimiter": _separator(top, is_field)}
    rows = list(islice((row for row in csv.reader(io.StringIO(top), **dialect) if "".join(row).strip()), 200))
    skip = _header_index(path, rows, is_field)
    header = rows[skip]
    if len(header) == 1:
        dialect["delimiter"] = NO_SEPARATOR
    dialect["skipinitialspace"] = all(any(cell[:1] == " " for cell in row[1:]) for row in rows[skip : skip + 2])
    if extension(path.name) == ".tsv" and any(row is None for _, row in _rows(path, encoding, dialect, skip)):
        dialect["quoting"] = csv.QUOTE_NONE  # many TSV files quote nothing, and a cell may begin with speech

    names: list[str] = []
    for line, row in _rows(path, encoding, dialect, skip):
        if row is None or ("quoting" in dialect and len(row) < len(names)):
            raise UserError(f'{path}, line {line}: the quotes do not pair up. In a quoted cell, write each " twice.')
        if not names:  # a repeated name gets a space, so that it stays a column of its own
            header, names = row, [name + " " * row[:index].count(name) for index, name in enumerate(row)]
        elif "".join(row[len(names) :]).strip():
            problem = f"the row has {len(row)} cells and the header {len(names)}"
            yield f"line {line}", ValueError(f"{problem} (a cell that holds {dialect['delimiter']!r} needs quotes)")
        elif (row != header or len(row) == 1) and not (row == ["```"] and top.startswith("```")):
            yield f"line {line}", dict(zip(names, row, strict=False))  # not a joined file's header, or a chat's fence


def _separator(top: str, is_field: Callable[[str], bool]) -> str:
    """The sniffer is shown only a line of names, since prose is full of commas and semicolons."""
    lines = takewhile(lambda line: line.count('"') % 2 == 0, filter(str.strip, top.split("\n")))
    cells = {line: [cell.strip(' "') for cell in re.split("[,;\t|]", line)] for line in islice(lines, TITLE_ROWS)}

    def likeness(line: str) -> tuple[bool, bool, int]:
        are_names = not any(map(NOT_A_NAME.search, cells[line]))
        return any(map(is_field, cells[line])), are_names, len(re.findall(r"[,;\t|]\S", line))

    try:
        return csv.Sniffer().sniff(max(cells, key=likeness, default="")[:2000], ",;\t|").delimiter
    except csv.Error:  # one column
        return NO_SEPARATOR


def _header_index(path: Path, rows: list[list[str]], is_field: Callable[[str], bool]) -> int:
    """The first full row that names a known column; or else the first full row, if it does not look like data."""
    width = mode(map(len, reversed(rows))) if rows else 0
    top = list(enumerate(rows[:TITLE_ROWS]))
    labels = [index for index, row in top if not any(NOT_A_NAME.search(cell.strip()) for cell in row)]
    named = [index for index, row in top if any(is_field(cell.strip(' "')) for cell in row)]
    full = [index for index, row in top if len(row) >= width and sum(map(bool, row)) >= min(width, 2)]
    unnamed = [index for index in full[:1] if width > 1 or len(rows[index][0].split()) == 1]
    choices = [i for i in named if i in full and i in labels] or [i for i in unnamed + named if i in labels] or named
    require(
        choices,
        f"{path} seems to have no header. Add a first row that names the columns, or give its name to --text-column.",
    )
    return choices[0]


def _rows(path: Path, encoding: str, dialect: dict[str, Any], skip: int) -> Iterator[tuple[int, list[str] | None]]:
    """The rows that are not blank, but for the first `skip`. None marks quotes that do not pair up."""
    line, length = 1, 0

    def lines() -> Iterator[str]:
        nonlocal length
        with decoding.open_text(path, encoding) as stream:
            while text := stream.readline(decoding.RECORD_LIMIT + 1):
                length += len(text)
                if length > decoding.RECORD_LIMIT:
                    raise decoding.too_large(f"{path}, line {line}")
                if text != "\x1a":  # Ctrl-Z ends some DOS files
                    yield text

    titles = csv.reader(source := lines(), **dialect)  # a title need not keep the rules
    list(islice((row for row in titles if "".join(row).strip()), skip))
    reader, line = csv.reader(source, strict=True, **dialect), 1 + titles.line_num
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line, length = titles.line_num + reader.line_num + 1, 0
    except csv.Error:
        yield line, None
