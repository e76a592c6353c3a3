"""`nanochat pack`: turn the corpus into rows of tokens."""

from dataclasses import dataclass
from pathlib import Path

from nanochat.data.corpus import Corpus
from nanochat.data.pack_corpus import pack_corpus
from nanochat.runtime.errors import require
from nanochat.runtime.settings import StageSettings


@dataclass(frozen=True, kw_only=True)
class PackSettings(StageSettings):
    max_seq_len: int = 2048
    """Tokens in a row: the context that the model will be trained with."""
    crop: bool = False
    """Drop the end of a document that overflows its row, as the recipes do. Without it, no text is lost."""
    tokenizer: Path | None = None
    """A model folder whose tokenizer to use, in place of DIR/tokenizer."""
    wait: bool = False
    """Start on the first shards while a `data` command beside this one brings the rest."""


def main(settings: PackSettings) -> None:
    require(1 <= settings.max_seq_len <= 2**20, f"--max-seq-len must be from 1 to {2**20}.")
    corpus = Corpus.open(settings.dir, settings.wait)
    tokenizer = settings.tokenizer or settings.dir / "tokenizer"
    pack_corpus(corpus, settings.dir / "rows", tokenizer, settings.max_seq_len, settings.crop, settings.overwrite)
