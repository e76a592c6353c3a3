"""Opening a workspace's rows, and refusing those that are stale or cut short."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from nanochat.data.rows import Rows
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.files import fingerprint
from nanochat.runtime.output_dir import OutputDir
from nanochat.tokenizer.bpe import Tokenizer


@dataclass(frozen=True)
class PackedCorpus:
    """What `nanochat pack` left in the workspace."""

    train: Rows
    val: Rows
    cropped: bool
    fingerprint: str

    @classmethod
    def open(cls, workspace: Path, tokenizer: Tokenizer, tokenizer_folder: Path, name: str = "rows") -> "PackedCorpus":
        """Refuses rows that `tokenizer`, which came from `tokenizer_folder`, did not make."""
        stage = OutputDir(workspace / name, "rows")
        words = ["nanochat", "pack", "--dir", str(workspace)]
        remedy = f"Run `{shlex.join(words)}` first."
        settings, sizes = stage.settings(remedy), stage.result(remedy)["files"]
        context = settings["--max-seq-len"]
        words += ["--max-seq-len", str(context), *["--crop"] * settings["--crop"], "--overwrite"]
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
        train, val = (Rows(files, context, tokenizer.vocab_size) for files in splits.values())
        return cls(train, val, settings["--crop"], fingerprint(settings))
