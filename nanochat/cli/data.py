"""`nanochat data`: collect text into `DIR/corpus`."""

from nanochat.data.corpus_dir import REMEDY, DataSettings, make_corpus
from nanochat.data.parquet import count_rows
from nanochat.runtime.console import size


def main(settings: DataSettings) -> None:
    stage = make_corpus(settings)
    names = stage.result(REMEDY)["plan"]["shards"]
    for split in ("train", "val"):
        shards = [stage.folder / name for name in names if name.startswith(split)]
        documents, stored = sum(map(count_rows, shards)), sum(shard.stat().st_size for shard in shards)
        kept = f"{_counted(documents, 'document')} in {_counted(len(shards), 'shard')}"
        print(f"{stage.folder / split}: kept {kept}, {size(stored)} compressed")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
