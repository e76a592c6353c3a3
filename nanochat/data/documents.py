"""The documents in one file: a text file is one document, and each record of any other format is one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nanochat.data import decoding
from nanochat.data.decoding import NoText
from nanochat.data.formats import Format, plain_name
from nanochat.data.parquet import open_parquet, read_rows
from nanochat.data.records import read_records
from nanochat.runtime.errors import UserError, require

DOCUMENT_LIMIT = 1_000_000  # characters; a longer text is cut into pieces
PIECE_LENGTH = 100_000
LIKELY_COLUMNS = ("text", "content", "contents", "body", "document", "article", "story", "raw_content")
END_OF_TEXT = "<|endoftext|>"
SAMPLE_RECORDS = 100
LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # half an emoji, which JSON can hold and UTF-8 cannot

Remarks = Counter[str]  # what a user should know about a file, and how often it happened
Records = Iterator[tuple[str, dict[str, Any]]]  # each with its line or row


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None
    encoding: str | None = None
    separator: str | None = None


def documents_in(path: Path, format: Format, options: ReadOptions, remarks: Remarks) -> Iterator[str]:
    if path.stat().st_size == 0:
        raise NoText(path, "is empty", "Copy it again, or move it away.")
    column = options.column
    if format == "parquet":
        texts = _texts(path, _parquet_records(path, column), column, remarks)
    elif format == "arrow":
        texts = _texts(path, read_records(path, [column or "text"], format=format), column, remarks)
    else:
        encoding = decoding.encoding_of(path, options.encoding)
        if encoding == "cp1252" and not options.encoding:
            remarks["files read as Windows-1252 (--encoding names another)"] += 1
        if format == "text":
            yield from _text_file(path, encoding, options.separator, remarks)
            return
        records = read_records(path, LIKELY_COLUMNS if column is None else [column], encoding, format=format)
        texts = _texts(path, records, column, remarks)
    for text in texts:
        yield from _split([text], options.separator, remarks) if options.separator else _within_limit(text, (), remarks)


def _text_file(path: Path, encoding: str, separator: str | None, remarks: Remarks) -> Iterator[str]:
    with decoding.open_text(path, encoding) as stream:
        first, more = stream.read(DOCUMENT_LIMIT + 1), iter(lambda: stream.read(decoding.BLOCK), "")
        if len(first) <= DOCUMENT_LIMIT and not first.strip():
            raise NoText(path, "is empty", "Copy it again, or move it away.")
        if separator and separator not in first:
            remarks["text files with no --separator in their first million characters"] += 1
        if not separator and END_OF_TEXT in first:
            remarks[f"files that hold {END_OF_TEXT} as plain text (--separator '{END_OF_TEXT}' splits there)"] += 1
        yield from (
            _split(chain([first], more), separator, remarks) if separator else _within_limit(first, more, remarks)
        )


def _split(blocks: Iterable[str], separator: str, remarks: Remarks) -> Iterator[str]:
    """The documents between separators, without the line ends that set a separator apart."""
    rest = ""
    for block in chain(blocks, [None]):
        *documents, rest = [rest, ""] if block is None else (rest + block).split(separator)
        for text in filter(str.strip, documents):
            yield from _within_limit(text.strip("\n"), (), remarks)
        if len(rest) > 2 * DOCUMENT_LIMIT:
            end = boundary(rest, len(rest) - 2 * PIECE_LENGTH, len(rest) - PIECE_LENGTH)
            yield from _within_limit(rest[:end], (), remarks)
            rest = rest[end:]


def boundary(text: str, low: int, high: int) -> int:
    """The last good place to cut in `low..high`: after a paragraph, else a line, a sentence or a word."""
    for mark in ("\n\n", "\n", ". ", "。", " "):
        if (found := text.rfind(mark, low, high)) >= 0:
            return found + len(mark)
    return high


def _within_limit(text: str, more: Iterable[str], remarks: Remarks) -> Iterator[str]:
    """The text itself or, if it is too long, pieces that join up to it."""
    if len(text) <= DOCUMENT_LIMIT:
        yield text
        return
    remarks["long texts cut into pieces, with nothing lost"] += 1
    rest = ""
    for block in chain([text], more):
        rest, start = rest + block, 0
        while len(rest) - start > PIECE_LENGTH:
            end = boundary(rest, start + PIECE_LENGTH // 4, start + PIECE_LENGTH)
            yield rest[start:end]
            start = end
        rest = rest[start:]
    yield rest


def _parquet_records(path: Path, column: str | None) -> Records:
    """Reads only the columns that could be the text: the others may be images."""
    with open_parquet(path) as file:
        kinds = {field.name: str(field.type) for field in file.schema_arrow}
    named = [name for name in kinds if plain_name(name) == plain_name(column or "text")]
    if column is not None and not named:
        raise _no_such_column(path, column, kinds)
    likely = [name for name, kind in kinds.items() if "string" in kind or plain_name(name) in LIKELY_COLUMNS]
    if not named and not likely:
        raise _no_text_column(path, column, kinds)
    return ((f"row {number}", row) for number, row in enumerate(read_rows(path, named or likely), start=1))


def _texts(path: Path, records: Records, column: str | None, remarks: Remarks) -> Iterator[str]:
    sample = _sample(records)
    if not sample:
        raise NoText(path, "holds no records", "Copy it again, or move it away.")
    name = _choose_column(path, [record for _, record in sample], column)
    if column is None and plain_name(name) != "text":
        remarks[f"files whose text was taken from the column {name.strip()!r}"] += 1
    if len(sample) == 1 and isinstance(cells := sample[0][1][name], dict | list):
        # One object of columns, as pandas saves a table.
        sample = [(sample[0][0], {name: cell}) for cell in (cells.values() if isinstance(cells, dict) else cells)]
        require(
            all(isinstance(record[name], str | None) for _, record in sample),
            f"{path}: {name!r} holds more than text. Name a column of text with --text-column.",
        )
    for place, record in chain(sample, records):
        try:
            text = _text_of(record, name, guessed=column is None)
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}.") from None
        if len(text) > decoding.RECORD_LIMIT:
            raise decoding.too_large(f"{path}, {place}")
        if not text or text.isspace():
            remarks["records skipped because they have no text"] += 1
            continue
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                text = LONE_SURROGATE.sub("\ufffd", text)
                remarks["records in which half a character was replaced by U+FFFD"] += 1
        yield text


def _sample(records: Records) -> list[tuple[str, dict[str, Any]]]:
    """The first records: enough to tell which column is the text, and few if they are long."""
    sample, length = [], 0
    for place, record in islice(records, SAMPLE_RECORDS):
        sample.append((place, record))
        length += sum(len(value) for value in record.values() if isinstance(value, str | bytes))
        if length > DOCUMENT_LIMIT and len(sample) > 1:
            break
    return sample


def _choose_column(path: Path, records: list[dict[str, Any]], column: str | None) -> str:
    """The column asked for; else `text`; else the only one with a likely name; else the only one of prose."""
    names = list(dict.fromkeys(name for record in records for name in record))
    if column in names:
        return str(column)
    rivals = [name for name in names if plain_name(name) == plain_name(column or "text")]
    if rivals and all(sum(name in record for name in rivals) <= 1 for record in records):
        return rivals[0]  # one column, even if records spell it differently
    if not rivals:
        rivals = [name for name in names if plain_name(name) in LIKELY_COLUMNS]
        rivals = rivals or [name for name in names if _is_prose([record.get(name) for record in records])]
        if column is not None and rivals:
            raise _no_such_column(path, column, names)
    if not rivals:
        raise _no_text_column(path, column, names)
    require(
        len(rivals) == 1,
        f"{path} has several columns that could be the text: {_listed(rivals)}. Choose with --text-column.",
    )
    return rivals[0]


def _is_prose(cells: list[Any]) -> bool:
    """Several words in a typical cell. Scripts that use no spaces have a word every few characters."""
    if len(cells) == 1 and isinstance(cells[0], list):  # {"reviews": ["...", "..."]}
        cells = cells[0][:SAMPLE_RECORDS]
    texts = [cell[:200] for cell in cells if isinstance(cell, str) and cell.strip()]
    words = sum(len(text.split()) + sum(ord(character) > 0xE00 for character in text) / 3 for text in texts)
    # A lone object is more often a file of settings, with a one-line description.
    return words > (3 if len(cells) > 1 else 20) * len(texts)


def _text_of(record: dict[str, Any], name: str, guessed: bool) -> str:
    if (value := record.get(name)) is None and name not in record:
        fields = {plain_name(key): cell for key, cell in record.items()}
        value = fields.get(plain_name(name))
        other = next((key for key in LIKELY_COLUMNS if fields.get(key)), None)
        if guessed and other and plain_name(name) not in fields:
            raise ValueError(f"the record has {other!r} where others have {name!r}. Use one name throughout")
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes a missing text as NaN
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise ValueError(f"{name!r} holds bytes that are not UTF-8. Name another --text-column") from None
    if type(value) in (int, float):  # a text such as 1984, which a converter took for a number
        return str(value)
    raise ValueError(f"{name!r} holds a {type(value).__name__}, not text. Mend it, or name another --text-column")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 20))


def _no_such_column(path: Path, column: str, names: Iterable[str]) -> UserError:
    return UserError(f"{path} has no column {column!r}. Give --text-column one of: {_listed(names)}.")


def _no_text_column(path: Path, column: str | None, names: Iterable[str]) -> NoText:
    remedy = "Name one with --text-column. Conversations are for `nanochat sft --data`."
    return NoText(path, f"has no column {repr(column) if column else 'of text'} among {_listed(names)}", remedy)
