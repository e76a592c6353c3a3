"""Making a workspace's rows from its corpus.

The corpus is tokenized and packed before training, one shard a process, so that no GPU ever waits for it.
`ShardJob.run` is the heart of that.
"""

import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nanochat.data.best_fit import pack_documents
from nanochat.data.rows import BORROWED, REPACK, damaged_rows, row_dtype, write_rows
from nanochat.ingest.corpus import Corpus, read_documents
from nanochat.runtime.console import RunError, progress, require, say
from nanochat.runtime.files import atomic, file_sha256, read_record, remove, require_space, write_record
from nanochat.runtime.hardware import host_memory, usable_cores
from nanochat.runtime.workspace import DONE, OutputDir, StageSettings
from nanochat.tokenizer.bpe import Tokenizer

WORTH_PROCESSES = 4_000_000  # bytes of corpus
WORKER_BYTES = 500_000_000  # of memory, with room to spare


@dataclass(frozen=True, kw_only=True)
class PackSettings(StageSettings):
    max_seq_len: int = 2048
    """Tokens in a row: the context that the model will be trained with."""
    crop: bool = False
    """Drop the end of a document that overflows its row, as the recipes do. Without it, no text is lost."""
    tokenizer: Path | None = None
    """A model folder, or hf:OWNER/NAME, whose tokenizer to use, in place of DIR/tokenizer."""
    wait: bool = False
    """Start on the first shards while a `data` command beside this one brings the rest."""

    def check(self) -> None:
        require(1 <= self.max_seq_len <= 2**20, f"--max-seq-len must be from 1 to {2**20}.")


def pack(settings: PackSettings) -> dict[str, Any] | None:
    settings.check()
    corpus = Corpus.open(settings.dir, settings.wait)
    tokenizer = settings.tokenizer or settings.dir / "tokenizer"
    return pack_corpus(
        corpus, settings.dir / "rows", tokenizer, settings.max_seq_len, settings.crop, settings.overwrite
    )


@dataclass(frozen=True)
class ShardJob:
    shard: Path
    folder: Path
    tokenizer_folder: Path
    context: int
    crop: bool

    @property
    def rows(self) -> Path:
        return self.folder / self.shard.parent.name / f"{self.shard.stem}.bin"

    @property
    def counts(self) -> Path:
        return self.rows.with_suffix(".json")  # written last, so it marks the shard as done

    def run(self) -> None:
        tokenizer = Tokenizer.load(self.tokenizer_folder)
        counts = {"tokens": 0, "kept": 0}

        def documents() -> Iterator[np.ndarray]:
            for text in read_documents(self.shard):
                tokens = np.array(tokenizer.encode(text), dtype=np.uint32)
                counts["tokens"] += len(tokens)
                yield tokens

        def rows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for row in pack_documents(documents(), tokenizer.bos, self.context + 1, self.crop):
                counts["kept"] += int(np.count_nonzero(row != tokenizer.bos))
                yield row, np.ones(len(row), dtype=bool)

        write_rows(self.rows, rows(), self.context, tokenizer.vocab_size)
        write_record(self.counts, "rows", counts | {"checksum": file_sha256(self.rows)})


def pack_corpus(
    corpus: Corpus, folder: Path, tokenizer_folder: Path, context: int, crop: bool, overwrite: bool
) -> dict[str, Any] | None:
    """Returns the counts of rows and tokens, or None if the folder was finished already."""
    tokenizer = Tokenizer.load(tokenizer_folder)
    stage = OutputDir(folder, "rows")
    settings = {
        "--max-seq-len": context,
        "--crop": crop,
        "tokenizer": tokenizer.fingerprint,
        "corpus": corpus.fingerprint,
    }
    with stage.claim(settings, overwrite):
        if tokenizer_folder != folder.with_name("tokenizer"):  # the rows must outlive the model that lent it
            tokenizer_folder = folder / BORROWED
            if not tokenizer_folder.exists():
                with atomic(tokenizer_folder) as partial:
                    partial.mkdir()
                    tokenizer.save(partial)
        if stage.finished:
            if not (damaged := damaged_rows(folder)):
                say(f"{folder} is finished already.")
                return None
            for file in damaged:
                say(f"{file} is missing or damaged. Making it again.")
                remove(file.with_suffix(".json"))
            remove(folder / DONE)
        shards = corpus.shards("val") + corpus.shards("train")
        jobs = [ShardJob(shard, folder, tokenizer_folder, context, crop) for shard in shards]
        pending = [job for job in jobs if not job.counts.exists()]
        # Two bytes a token come to about what parquet's compression makes of the text.
        require_space(folder, int(1.5 * corpus.size_estimate * len(pending) / len(jobs)), "Packing")
        with progress("packing shards", len(jobs), len(jobs) - len(pending)) as show:
            for done, _ in enumerate(run_jobs(pending, corpus), len(jobs) - len(pending) + 1):
                show(done, "")

        stage.finish(**summary(jobs, tokenizer.vocab_size), shuffled=corpus.shuffled, disjoint=corpus.disjoint)
        return stage.result(REPACK)


def summary(jobs: list[ShardJob], vocab_size: int) -> dict[str, Any]:
    """What the finished shards hold."""
    context = jobs[0].context
    sizes, checksums, rows = {}, {}, {"train": 0, "val": 0}
    tokens, kept = {"train": 0, "val": 0}, 0
    for job in jobs:
        counts, split = read_record(job.counts, "rows", REPACK), job.rows.parent.name
        name = f"{split}/{job.rows.name}"
        sizes[name] = job.rows.stat().st_size
        checksums[name] = counts.get("checksum") or file_sha256(job.rows)  # migration: the first release noted none
        rows[split] += sizes[name] // row_dtype(context, vocab_size).itemsize
        tokens[split] += counts["tokens"]
        kept += counts["kept"]
    for split in rows:
        require(
            rows[split] or not tokens[split],
            f"The {split} text does not fill one row of {context} tokens. "
            "Pack again with --overwrite, and without --crop or with a lower --max-seq-len.",
        )
    return {"files": sizes, "checksums": checksums, "rows": rows, "tokens": sum(tokens.values()), "kept_tokens": kept}


def run_jobs(jobs: list[ShardJob], corpus: Corpus) -> Iterator[None]:
    """Yields as each ends. A job starts as soon as its shard has arrived."""
    workers = min(usable_cores(), len(jobs), host_memory() // WORKER_BYTES)
    if workers <= 1 or corpus.size_estimate < WORTH_PROCESSES:
        for job in jobs:
            corpus.wait_for(job.shard)
            job.run()
            yield
        return
    from loky import ProcessPoolExecutor  # the standard library's workers would run the caller's script again

    pool = ProcessPoolExecutor(workers, initializer=follow_parent, initargs=(os.getpid(),))
    running: list[Future[None]] = []
    try:
        for job in jobs:
            corpus.wait_for(job.shard)
            running.append(pool.submit(job.run))
            while running and running[0].done():
                yield running.pop(0).result()
        for future in running:
            yield future.result()
    except BrokenProcessPool:
        raise RunError("A packing process was killed, perhaps for memory. Run the same command again.") from None
    finally:
        pool.shutdown(kill_workers=not all(future.done() for future in running))


def follow_parent(parent: int) -> None:
    """A worker that outlived a killed parent would write into the next attempt's files."""
    import psutil

    def exit_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end at once and let the parent speak
    threading.Thread(target=exit_with_parent, daemon=True).start()


def mend_rows(folder: Path, tokenizer_folder: Path) -> None:
    """Before rows are used: those that do not match their checksums are packed again."""
    stage = OutputDir(folder, "rows")
    if stage.finished and (damaged := damaged_rows(folder)):
        flags = stage.settings(REPACK)
        require(
            OutputDir(folder.with_name("corpus"), "corpus").finished,
            f"{damaged[0]} is missing or damaged, and the corpus is gone. Run `nanochat data` to bring it back.",
        )
        corpus = Corpus.open(folder.parent)
        pack_corpus(corpus, folder, tokenizer_folder, flags["--max-seq-len"], flags["--crop"], overwrite=False)
