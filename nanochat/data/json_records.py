"""The records of a JSON file, one at a time, each with its line.

One reader serves JSON lines, an array, and an array inside an object such as `{"data": [...]}`, because
people save each of them under either extension. We step over the outer brackets and commas ourselves, and
hand each record to the standard parser.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from nanochat.data import decoding
from nanochat.data.formats import extension
from nanochat.runtime.errors import UserError, require

# Between records. A byte-order mark lands here when files are joined, and Ctrl-Z ends some DOS files.
FILLER = re.compile(r"[\s,\ufeff\x1a\x1e]*")
INCOMPLETE = object()


def read_json(path: Path, encoding: str, is_field: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    """`is_field` knows the keys of a record, which tells a lone record from an object that wraps many."""
    with decoding.open_text(path, encoding) as stream:
        cursor = _Cursor(stream, path)
        # An object this long is taken for a wrapper and walked through, unless the name promises records.
        longest = 4 * decoding.BLOCK if extension(path.name) == ".json" else decoding.RECORD_LIMIT
        if cursor.peek() == "{" and cursor.is_wrapper(is_field, longest):
            yield from _unwrap(cursor, is_field)
        while opener := cursor.peek():
            if opener == "[":
                yield from _elements(cursor)
            else:
                yield cursor.line, cursor.take_value()


def _elements(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    cursor.take("[")
    while cursor.peek() not in ("]", ""):
        yield cursor.line, cursor.take_value()
    cursor.take("]")


def _unwrap(cursor: "_Cursor", is_field: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    """Walks an object key by key: the elements of its list of objects or, if it has none, itself."""
    line, others, list_key = cursor.line, dict[str, Any](), None
    held = 0
    cursor.take("{")
    while cursor.peek() == '"':
        key = cursor.take_value()
        cursor.take(":")
        if cursor.peek() == "[" and cursor.opens_objects() and not any(map(is_field, [key, *others])):
            require(
                list_key is None, f"{cursor.path} holds two lists of records, {list_key!r} and {key!r}. Keep only one."
            )
            list_key = key
            yield from _elements(cursor)
        else:
            start = cursor.offset
            others[key] = cursor.take_value()
            held += len(key) + cursor.offset - start
            if held > decoding.RECORD_LIMIT:
                raise decoding.too_large(f"{cursor.path}, line {line}")
    cursor.take("}")
    if list_key is None:
        yield line, others
    elif cursor.peek() or any(map(is_field, others)):
        raise UserError(
            f"{cursor.path}, line {line}: this object may be one record, or hold many in {list_key!r}. "
            "Save one record a line, in a .jsonl file."
        )


class _Cursor:
    """A place in a stream of text, of which only the part near that place is in memory."""

    def __init__(self, stream: IO[str], path: Path) -> None:
        self.path, self.line, self.offset = path, 1, 0
        self._stream, self._text, self._at = stream, "", 0
        self._parser = json.JSONDecoder(strict=False)  # a raw tab inside a string can mean only one thing

    def peek(self) -> str:
        """The next character that matters, or "" at the end."""
        while True:
            self._advance(self._after_filler(self._at))
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> None:
        if self.peek() != expected:
            raise self._invalid(f"expecting {expected!r}" if self.peek() else "the file ends too soon")
        self._advance(self._at + 1)

    def take_value(self) -> Any:
        self.peek()
        value, end = self._parse(decoding.RECORD_LIMIT)
        if value is INCOMPLETE or end - self._at > decoding.RECORD_LIMIT:
            raise decoding.too_large(f"{self.path}, line {self.line}")
        self._advance(end)
        return value

    def is_wrapper(self, is_field: Callable[[str], bool], longest: int) -> bool:
        """Whether the object here may be the whole file and no record itself."""
        value, end = self._parse(longest)
        if value is INCOMPLETE:
            return True
        length = end - self._at
        self._read_more()
        return self._after_filler(self._at + length) == len(self._text) and not any(map(is_field, value))

    def opens_objects(self) -> bool:
        if len(self._text) - self._at < 1000:
            self._read_more()
        return self._text.startswith("{", self._after_filler(self._at + 1))

    def _parse(self, limit: int) -> tuple[Any, int]:
        while True:
            problem = None
            try:
                value, end = self._parser.raw_decode(self._text, self._at)
                if end < len(self._text) - 4 or isinstance(value, dict | list | str):  # a number might go on
                    return value, end
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                reason = error.msg.removesuffix(" starting at").removesuffix(" at").lower()
                problem = self._invalid(reason + (f" on line {line}" if line > self.line else ""))
                if error.pos < len(self._text) - 16 and not error.msg.startswith("Unterminated"):
                    raise problem from None  # more text would not mend it
            except (RecursionError, ValueError):
                raise self._invalid("it is nested too deeply, or holds a huge number") from None
            if len(self._text) - self._at > limit:
                return INCOMPLETE, self._at
            length = 0 if problem else end - self._at
            if not self._read_more():
                if problem:
                    raise problem
                return value, self._at + length

    def _read_more(self) -> bool:
        """Doubles what we hold, so that a long record is parsed only a few times."""
        rest = self._text[self._at :]
        more = self._stream.read(max(decoding.BLOCK, min(len(rest), decoding.RECORD_LIMIT + 1 - len(rest))))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _after_filler(self, start: int) -> int:
        match = FILLER.match(self._text, start)
        return match.end() if match else start

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self.offset += end - self._at
        self._at = end

    def _invalid(self, reason: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: this is not valid JSON ({reason}). Mend or remove it.")
