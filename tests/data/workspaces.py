"""Making sources, running `data` in this process, and reading back what it stored."""

import io
import json

import pyarrow
import pyarrow.parquet

from nanochat.cli import data
from nanochat.data.corpus import Corpus, read_documents


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def sentences(label, count=40):
    return [f"This is sentence {index} of {label}." for index in range(count)]


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return folder


def stored(workspace):
    """The documents of the training split and of the validation split."""
    corpus = Corpus.open(workspace)
    return [[text for shard in corpus.shards(split) for text in read_documents(shard)] for split in ("train", "val")]


def run_data(workspace, source, **flags):
    data.main(data.DataSettings(dir=workspace, source=source, **flags))
    return stored(workspace)


def snapshot(workspace, times=False):
    folder = workspace / "corpus"
    return {
        path.relative_to(folder).as_posix(): (path.read_bytes(), times and path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file()
    }
