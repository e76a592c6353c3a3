"""Packed rows on disk, the order in which training reads them, and how a step's rows are dealt out to ranks.

A row is T+1 tokens: the first T are inputs and the last T targets. A bit for each token says whether the
loss covers it. The rows of step t depend on t and the seed alone, so a run resumes exactly and sees the same
data on any number of GPUs, with no loader state to save.
"""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nanochat.runtime.console import UserError, require
from nanochat.runtime.files import atomic, file_sha256, fingerprint
from nanochat.runtime.workspace import OutputDir

if TYPE_CHECKING:
    from nanochat.model.loss import Classes
    from nanochat.tokenizer.bpe import Tokenizer

Row = tuple[np.ndarray, np.ndarray]  # tokens and mask, each at most T+1 long
OPEN_FILES = 64
SHUFFLE_SPAN = 2**16  # text that comes shuffled is read in runs of this many rows, which suits a slow disk


@dataclass(frozen=True)
class Batch:
    """The rows of a step, or one micro-batch of them."""

    inputs: np.ndarray  # (B, T)
    targets: np.ndarray  # (B, T)
    mask: np.ndarray  # (B, T), true where the loss covers the target
    classes: "Classes | None" = None  # of a micro-batch with a sampled softmax; its targets are places among them

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.inputs[rows], self.targets[rows], self.mask[rows])

    @property
    def supervised(self) -> int:
        return int(self.mask.sum())

    @property
    def tokens(self) -> int:
        return self.inputs.size

    @property
    def figures(self) -> dict[str, float]:
        return {}

    def padded(self, size: int) -> "Batch":
        """With rows added that count for nothing: compiled code wants one shape."""
        extra = (0, size - len(self)), (0, 0)
        return Batch(np.pad(self.inputs, extra), np.pad(self.targets, extra), np.pad(self.mask, extra))

    def micro_batches(self, rank: int, ranks: int, device_batch_size: int) -> Iterator["Batch"]:
        """This rank's rows. Every rank gets as many micro-batches as every other, even if they are empty."""
        mine, most = self[rank::ranks], math.ceil(len(self) / ranks)
        for start in range(0, most, device_batch_size):
            yield mine[start : start + device_batch_size].padded(device_batch_size)


def row_dtype(context: int, vocab_size: int) -> np.dtype:
    token = "<u2" if vocab_size <= 2**16 else "<u4"
    return np.dtype([("tokens", token, (context + 1,)), ("mask", "u1", (context // 8 + 1,))])


def write_rows(path: Path, rows: Iterable[Row], context: int, vocab_size: int) -> None:
    """Short rows are padded with zeros that the mask leaves out."""
    with atomic(path) as partial, partial.open("wb") as file:
        for tokens, mask in rows:
            record = np.zeros(1, row_dtype(context, vocab_size))
            bits = np.packbits(mask)
            record["tokens"][0, : len(tokens)], record["mask"][0, : len(bits)] = tokens, bits
            file.write(record.tobytes())


@lru_cache(maxsize=4)
def permutation(size: int, *seeds: int) -> np.ndarray:
    return np.random.RandomState(seeds).permutation(size)  # numpy promises never to change this generator


class Rows:
    """Several files of rows, memory-mapped and read as one."""

    span = 0  # rows that are shuffled together, if not SHUFFLE_SPAN

    def __init__(self, files: list[Path], context: int, vocab_size: int, shuffle_all: bool = False) -> None:
        self.context, self._vocab_size, self._dtype = context, vocab_size, row_dtype(context, vocab_size)
        self._files = [file for file in files if file.stat().st_size]
        self._starts = np.cumsum([0, *(file.stat().st_size // self._dtype.itemsize for file in self._files)])
        # Each map holds a file open, and a corpus may have thousands.
        self._map = lru_cache(maxsize=OPEN_FILES)(lambda index: np.memmap(self._files[index], self._dtype, mode="r"))
        if shuffle_all:
            self.span = max(1, len(self))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def shuffled(self, start: int, stop: int, seed: int) -> Batch:
        """Part of an endless stream in which each epoch holds every row once, in an order of its own."""
        indices, span = [], self.span or SHUFFLE_SPAN
        for place in range(start, stop):
            epoch, index = divmod(place, len(self))
            first = index - index % span
            order = permutation(min(span, len(self) - first), seed, epoch, first)
            indices.append(first + order[index - first])
        return self.read(np.array(indices, dtype=np.int64))

    def read(self, indices: np.ndarray) -> Batch:
        owners = np.searchsorted(self._starts, indices, side="right") - 1  # which file has each row
        records = self._records(owners, indices - self._starts[owners])
        tokens = records["tokens"].astype(np.int64)  # (B, T+1)
        mask = np.unpackbits(records["mask"], axis=1, count=self.context + 1).astype(bool)  # (B, T+1)
        damaged = owners[tokens.max(axis=1, initial=0) >= self._vocab_size]  # not all rows have a checksum
        if len(damaged):
            raise UserError(f"{self._files[damaged[0]]} is damaged. Delete its folder, and make the rows again.")
        return Batch(tokens[:, :-1], tokens[:, 1:], mask[:, 1:])

    def _records(self, owners: np.ndarray, places: np.ndarray) -> np.ndarray:
        records = np.empty(len(places), self._dtype)
        if self.span and len(self._files) > OPEN_FILES:  # nearly every row would need a new map, which is slow
            for record, owner, place in zip(records[:, None], owners, places, strict=True):
                with self._files[owner].open("rb", buffering=0) as file:
                    file.seek(int(place) * record.nbytes)
                    record[:] = np.frombuffer(file.read(record.nbytes), self._dtype)
        else:
            for owner in np.unique(owners):
                records[owners == owner] = self._map(owner)[places[owners == owner]]
        return records


# Opening all the rows that `pack.py` made. A run gets only rows that are whole, and made by its own tokenizer.

BORROWED = "tokenizer"  # inside the rows' folder: a copy of one that is not the workspace's own
REPACK = "Pack again with --overwrite."
NOTHING_HELD_OUT = "The corpus holds nothing out, so there is no val_bpb. For one, give `nanochat data` more text."


def workspace_tokenizer(workspace: Path) -> Path:
    """The folder of the one that `pack --tokenizer` borrowed, or else of the workspace's own."""
    borrowed = workspace / "rows" / BORROWED
    return borrowed if borrowed.exists() else workspace / "tokenizer"


def damaged_rows(folder: Path) -> list[Path]:
    expected = OutputDir(folder, "rows").result(REPACK).get("checksums", {})

    def is_whole(name: str) -> bool:
        return (folder / name).is_file() and file_sha256(folder / name) == expected[name]

    with ThreadPoolExecutor(16) as pool:
        return [folder / name for name, whole in zip(expected, pool.map(is_whole, expected), strict=True) if not whole]


def source_of(shard: Path) -> int:
    """Which source a shard, or its file of rows, came from, counting from 0. The second's is shard_00007_2."""
    words = shard.stem.split("_")
    return int(words[2]) - 1 if len(words) > 2 else 0


@dataclass(frozen=True)
class PackedCorpus:
    """What `nanochat pack` left in the workspace."""

    train: Rows
    val: Rows
    cropped: bool
    fingerprint: str
    val_by_source: tuple[Rows, ...] = ()  # of a mixture, in the order of the flags
    shares: tuple[float, ...] = ()  # of its training rows
    train_by_source: tuple[Rows, ...] = ()

    def training_on(self, number: int | None) -> "PackedCorpus":
        """With the training rows of that source alone. Validation stays the same, so that figures compare."""
        if number is None:
            return self
        sources = self.train_by_source or (self.train,)
        require(
            1 <= number <= len(sources) and len(sources[number - 1]),
            f"--train-source {number} has no training rows. The corpus's sources count from 1 to {len(sources)}.",
        )
        return replace(self, train=sources[number - 1])

    def check_val_source(self, number: int | None) -> None:
        sources = self.val_by_source or (self.val,)
        require(
            number is None or (1 <= number <= len(sources) and len(sources[number - 1])),
            f"--val-source {number} has no validation rows. The corpus's sources count from 1 to {len(sources)}.",
        )

    @classmethod
    def open(
        cls,
        workspace: Path,
        tokenizer: "Tokenizer",
        tokenizer_folder: Path,
        name: str = "rows",
        resumes: str | None = None,
    ) -> "PackedCorpus":
        """Refuses rows that `tokenizer`, which came from `tokenizer_folder`, did not make.

        `resumes` is the fingerprint that a stopped run noted. It keeps its order, even if the rows were made again."""
        stage = OutputDir(workspace / name, "rows")
        words = ["nanochat", "pack", "--dir", str(workspace)]
        remedy = f"Run `{shlex.join(words)}` first."
        settings, result = stage.settings(remedy), stage.result(remedy)
        sizes = result["files"]
        context = settings["--max-seq-len"]
        words += ["--max-seq-len", str(context)]
        if settings["--crop"]:
            words.append("--crop")
        words.append("--overwrite")
        if tokenizer_folder != workspace / "tokenizer":
            words += ["--tokenizer", str(tokenizer_folder)]
        remedy = f"Run `{shlex.join(words)}`." if name == "rows" else f"Delete {stage.folder}."
        require(
            settings["tokenizer"] == tokenizer.fingerprint,
            f"{stage.folder} is stale: its tokenizer is not the one in {tokenizer_folder}. {remedy}",
        )
        corpus = OutputDir(workspace / "corpus", "corpus")  # which may be gone: training needs only the rows
        require(
            not corpus.finished or corpus.result("")["plan"]["fingerprint"] == settings["corpus"],
            f"{stage.folder} is stale: the corpus has changed since it was packed. {remedy}",
        )
        splits: dict[str, list[Path]] = {"train": [], "val": []}
        for relative, size in sizes.items():
            file = stage.folder / relative
            if not file.is_file() or file.stat().st_size != size:
                raise UserError(f"{file} is missing or cut short. {remedy}")
            splits[file.parent.name].append(file)

        def rows(split: str, source: int | None = None, shuffle_all: bool = False) -> Rows:
            files = [file for file in splits[split] if source in (None, source_of(file))]
            return Rows(files, context, tokenizer.vocab_size, shuffle_all)

        # Up to one span, the two orders are the same. Migration: a run that began in spans stays in them.
        in_spans = fingerprint(settings)
        shuffle_all = result.get("shuffled", False) and len(rows("train")) > SHUFFLE_SPAN and resumes != in_spans
        identity = fingerprint([settings, "shuffled"]) if shuffle_all else in_spans
        train = rows("train", None, shuffle_all)
        count = 1 + max(map(source_of, splits["val"]))
        if count == 1:
            return cls(train, rows("val"), settings["--crop"], identity)
        trains = tuple(rows("train", source, shuffle_all) for source in range(count))
        vals = tuple(rows("val", source) for source in range(count))
        shares = tuple(len(each) / len(train) for each in trains)
        return cls(train, rows("val"), settings["--crop"], identity, vals, shares, trains)


def validate_sources(
    measure: Callable[..., float], packed: PackedCorpus, max_tokens: int, alone: int | None = None
) -> dict[str, Any]:
    """`measure(rows, max_tokens=)` gives bits per byte. A mixture's `val_bpb` weighs each source by its share of
    the training rows, or is that of source number `alone`, so that it compares with a run on that source only."""
    require(len(packed.val), NOTHING_HELD_OUT)
    if not packed.val_by_source:
        return {"val_bpb": measure(packed.val, max_tokens=max_tokens)}
    weights = [float(number == alone) if alone else share for number, share in enumerate(packed.shares, start=1)]
    figures = [  # --crop may leave a small source without a row
        measure(rows, max_tokens=int(max_tokens * max(weight, share))) if len(rows) else None
        for rows, weight, share in zip(packed.val_by_source, weights, packed.shares, strict=True)
    ]
    known = [(weight, figure) for weight, figure in zip(weights, figures, strict=True) if figure is not None]
    val_bpb = sum(weight * figure for weight, figure in known) / sum(weight for weight, _ in known)
    return {"val_bpb": val_bpb, "val_bpb_by_source": figures}
