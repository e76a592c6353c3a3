"""JSON lines, an array, or an array inside an object such as `{"data": [...]}`, under either extension.

The standard parser reads a line or a small file, and ijson streams a large one.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from nanochat.data import decoding
from nanochat.data.formats import extension
from nanochat.runtime.console import first_line
from nanochat.runtime.errors import UserError, require

SMALL_FILE = 1_000_000  # characters
# Between records. A byte-order mark lands here when files are joined, and Ctrl-Z ends some DOS files.
FILLER = re.compile(r"[\s,\ufeff\x1a\x1e]*")
PARSER = json.JSONDecoder(strict=False)  # a raw tab inside a string can mean only one thing
# What Python writes and ijson refuses: NaN for a missing value, and half an emoji.
NAN = re.compile(r'"(?<=\w"):\s*NaN')
HALF_A_PAIR = re.compile(r"\\(?<!\\\\)(?:ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\)ud[c-f]..)", re.IGNORECASE)

IsField = Callable[[str], bool]


def read_json(path: Path, encoding: str, is_field: IsField) -> Iterator[tuple[str, Any]]:
    """Yields a ValueError in place of a line that is malformed."""
    with decoding.open_text(path, encoding) as stream:
        top = stream.read(SMALL_FILE)
    first, _, rest = top.lstrip().partition("\n")
    if extension(path.name) != ".json" and first.startswith('{"') and (rest[:2] == '{"' or len(first) == SMALL_FILE):
        has_lines = True  # even if the first is malformed or very long
    else:
        has_lines = bool(rest.strip()) and not isinstance(next(_line_values(first), None), ValueError)
    if not has_lines and len(top) < SMALL_FILE:
        return _whole(path, top, is_field)
    return _lines(path, encoding) if has_lines else _streamed(path, encoding, top.lstrip()[:1] == "[", is_field)


def _values(text: str) -> list[Any]:
    """The values that follow each other in the text, with arrays spread out."""
    values, at = [], 0
    while (gap := FILLER.match(text, at)) and gap.end() < len(text):
        value, at = PARSER.raw_decode(text, gap.end())
        values += value if isinstance(value, list) else [value]
    return values


def _invalid(error: Exception) -> str:
    reason = getattr(error, "msg", "nested too deeply, or a huge number").lower()
    return f"this is not valid JSON ({re.sub('( starting)? at$', '', reason)})"


def _line_values(line: str) -> Iterator[Any]:
    try:
        yield from _values(line)
    except (ValueError, RecursionError) as error:
        yield ValueError(_invalid(error))


def _lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    with decoding.open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(decoding.RECORD_LIMIT + 1), ""), start=1):
            if len(line) > decoding.RECORD_LIMIT:
                raise decoding.too_large(f"{path}, line {number}")
            yield from ((f"line {number}", value) for value in _line_values(line))


def _whole(path: Path, text: str, is_field: IsField) -> Iterator[tuple[str, Any]]:
    try:
        values = _values(re.sub(r",(?=\s*\][\s}]*\Z)", " ", text))  # people leave a comma after the last record
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {getattr(error, 'lineno', 1)}: {_invalid(error)}. Mend it.") from None
    if len(values) == 1 and isinstance(values[0], dict) and not any(map(is_field, values[0])):
        lists = [key for key, item in values[0].items() if item and isinstance(item, list) and type(item[0]) is dict]
        values = values[0][_only(path, lists)] if lists else values
    return ((f"record {number}", value) for number, value in enumerate(values, start=1))


def _streamed(path: Path, encoding: str, is_array: bool, is_field: IsField) -> Iterator[tuple[str, Any]]:
    import ijson

    lists: list[str] = []

    def watched(events: Iterator[Any]) -> Iterator[Any]:
        """Notes the outer object's list of records."""
        for event in events:
            if prefix not in ("", "item") and event[1] == "start_map" and event[0].partition(".")[2] == "item":
                lists[:] = [_only(path, list(dict.fromkeys([*lists, event[0].removesuffix(".item")])))]
            yield event

    with decoding.open_text(path, encoding) as stream:
        source, opening, prefix = _Feed(path, stream), [], "item" if is_array else None
        events = watched(ijson.parse(source, multiple_values=True, use_float=True, buf_size=decoding.BLOCK))
        try:
            while prefix is None:  # until we see whether the outer object is a record or holds many
                opening.append(event := next(events))
                if lists or event[:2] == ("", "end_map") or (event[:2] == ("", "map_key") and is_field(event[2])):
                    prefix = f"{lists[0]}.item" if lists else ""
            for number, value in enumerate(ijson.items(chain(opening, events), prefix), start=1):
                source.length = 0
                yield f"record {number}", value
        except (ijson.JSONError, StopIteration) as error:
            raise UserError(f"{path} is not valid JSON ({first_line(error)}). Save one record a line.") from None


class _Feed:
    """Text as the strict UTF-8 JSON that ijson reads. It stops a record that would fill the memory."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self.path, self.stream, self.length, self.rest = path, stream, 0, ""

    def read(self, size: int) -> bytes:
        text = ""
        while size and not text:
            if self.length > decoding.RECORD_LIMIT:
                raise decoding.too_large(str(self.path))
            block = self.stream.read(size)
            self.length += len(block)
            end = len(self.rest) + block.rfind(",") + 1 if "," in block or not block else 0  # no pattern spans a comma
            text, self.rest = (self.rest + block)[:end], (self.rest + block)[end:]
            if not block:
                break
        return HALF_A_PAIR.sub(r"\\ufffd", NAN.sub('":null', text)).encode()


def _only(path: Path, lists: list[str]) -> str:
    require(len(lists) == 1, f"{path} holds several lists of records, {' and '.join(map(repr, lists))}. Keep one.")
    return lists[0]
