"""The records of a user's file, as dicts, whether it is JSON, a table or parquet. Memory does not grow with it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanochat.data.decoding import encoding_of
from nanochat.data.formats import Format, format_of, plain_name
from nanochat.data.json_records import read_json
from nanochat.data.parquet import open_parquet, read_rows
from nanochat.data.tables import read_table
from nanochat.runtime.console import first_line
from nanochat.runtime.errors import UserError


def read_records(
    path: Path,
    fields: Sequence[str],
    encoding: str | None = None,
    on_bad: Callable[[str, str], None] | None = None,
    format: Format | None = None,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record after its place, such as "line 3". Keys are spelled as in the file: see `plain_name`.

    `fields` are keys that mark a record. They tell a table's header from a title, and a lone record from an
    object that wraps many. A bare value, such as a string in a JSON array, is given the first of them.
    A malformed line is an error, unless `on_bad` takes its place and the reason.
    """
    format, known = format or format_of(path.name), set(map(plain_name, fields))
    records: Iterator[tuple[str, Any]]
    if format == "parquet":
        with open_parquet(path) as file:  # without images and sounds
            columns = [c.name for c in file.schema_arrow if plain_name(c.name) in known or "binary" not in str(c.type)]
        records = ((f"row {number}", row) for number, row in enumerate(read_rows(path, columns), start=1))
    elif format == "arrow":
        records = ((f"row {number}", row) for number, row in enumerate(_arrow_rows(path), start=1))
    else:
        read = read_table if format == "table" else read_json
        records = read(path, encoding_of(path, encoding), lambda name: plain_name(name) in known)
    for place, record in records:
        if not isinstance(record, ValueError):
            yield place, record if isinstance(record, dict) else {fields[0]: record}
        elif on_bad:
            on_bad(place, str(record))
        else:
            raise UserError(f"{path}, {place}: {record}. Mend or remove it.")


def _arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow

    try:
        with pyarrow.OSFile(str(path)) as file:
            if file.read(8) != b"ARROW1\0\0":  # Arrow's file format is its stream format, behind this mark
                file.seek(0)
            for batch in pyarrow.ipc.open_stream(file):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a sound Arrow file ({first_line(error)}). Choose another --source.") from None
