"""`nanochat inspect`: show what will be trained on, before anyone pays for it."""

from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from nanochat.data.corpus import Corpus, read_documents, source_of
from nanochat.data.mixture import truncate
from nanochat.data.packed import PackedCorpus, workspace_tokenizer
from nanochat.data.parquet import count_rows, text_bytes
from nanochat.runtime.console import print_stream, printable, say, size
from nanochat.runtime.errors import require
from nanochat.runtime.output_dir import OutputDir
from nanochat.runtime.settings import WorkspaceSettings, require_positive
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.settings import SourceSettings
from nanochat.train.sft_data import open_sources

MEASURED_DOCUMENTS = 200  # of each source, for its bytes a token
SHOWN_CHARACTERS, SHOWN_TOKENS, SHOWN_OF_A_ROW = 300, 40, 1500


@dataclass(frozen=True, kw_only=True)
class InspectSettings(WorkspaceSettings, SourceSettings):
    data: tuple[str, ...] = ()
    """Show these conversations, as for `sft`, in place of the corpus. Needs --model."""
    model: Path | None = None
    """A model folder, whose tokenizer and context to use."""
    samples: int = 3
    """How many documents, rows or conversations to show of each."""


def main(settings: InspectSettings) -> None:
    require_positive(settings, "samples", or_zero=True)
    if settings.data:
        return show_conversations(settings)
    folder = workspace_tokenizer(settings.dir)
    if settings.model:
        from nanochat.checkpoint import locate

        folder = locate(settings.model)
    has_tokenizer = folder != settings.dir / "tokenizer" or OutputDir(folder, "tokenizer").finished
    tokenizer = Tokenizer.load(folder, "Give --model a model folder.") if has_tokenizer else None
    show_sources(Corpus.open(settings.dir), tokenizer, settings.samples)
    if tokenizer and not settings.model and OutputDir(settings.dir / "rows", "rows").finished:
        show_rows(PackedCorpus.open(settings.dir, tokenizer, folder), tokenizer, settings.samples)
    elif not settings.model:
        say(
            f"Run `nanochat {'pack' if tokenizer else 'tokenizer'}` to see the {'rows' if tokenizer else 'tokens'} too."
        )


def show_sources(corpus: Corpus, tokenizer: Tokenizer | None, samples: int) -> None:
    shards = [shard for shard in corpus.shards("train") if shard.exists()]
    total = sum(map(text_bytes, shards))
    for index, name in enumerate(corpus.sources):
        mine = [shard for shard in shards if source_of(shard) == index]
        length, documents = sum(map(text_bytes, mine)), sum(map(count_rows, mine))
        some = mine[:: 1 + len(mine) // 4]  # from its start to its end
        texts = [text for shard in some for text in islice(read_documents(shard), MEASURED_DOCUMENTS // len(some))]
        facts = f"{length / max(1, total):.1%} of the text, {size(length)}, {documents:,} documents"
        if tokenizer and texts:
            starts = [text[:20_000] for text in texts]
            ratio = sum(len(text.encode()) for text in starts) / sum(len(tokenizer.encode(text)) for text in starts)
            facts += f", {ratio:.2f} bytes a token"
        show(f"Source {index + 1}, {name}: {facts}")
        for text in texts[:: max(1, len(texts) // max(1, samples))][:samples]:
            show(f"  document: {shortened(text, SHOWN_CHARACTERS)}")
            if tokenizer:
                tokens = tokenizer.encode(text[:SHOWN_CHARACTERS])[:SHOWN_TOKENS]
                show(f"  tokens:   {shortened('│'.join(tokenizer.decode([token]) for token in tokens), 1000)}")
        show("")


def show_rows(packed: PackedCorpus, tokenizer: Tokenizer, samples: int) -> None:
    show(f"{len(packed.train):,} training and {len(packed.val):,} validation rows of {packed.train.context} tokens")
    if packed.shares:  # --crop drops more of a source whose documents are long
        show(f"  shares of the training rows, by source: {', '.join(f'{share:.1%}' for share in packed.shares)}")
    batch = packed.train.shuffled(0, min(samples, len(packed.train)), seed=0)
    for inputs, targets, mask in zip(batch.inputs, batch.targets, batch.mask, strict=True):
        show(f"  row: {shortened(tokenizer.decode([inputs[0], *targets[mask]]), SHOWN_OF_A_ROW)}")


def show_conversations(settings: InspectSettings) -> None:
    from nanochat.checkpoint import ModelFolder

    require(settings.model, "--data needs --model, whose tokenizer turns conversations into tokens.")
    assert settings.model is not None
    model = ModelFolder.open(settings.model).for_chat()
    tokenizer, context = model.tokenizer, model.config.usual_length
    for source in open_sources(settings):
        for _ in source.conversations(report=True) if source.file else ():
            pass  # reading is the check
        show(f"{source.name}, with the learned tokens in ⟦brackets⟧:")
        for conversation in islice(source.conversations(), settings.samples):
            ids, mask, fate = truncate(tokenizer, conversation, context)
            runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
            texts = [(learned, tokenizer.decode([token for token, _ in run])) for learned, run in runs]
            note = {"cut": f" (cut to {context} tokens)", "skipped": f"(skipped: no reply within {context} tokens)"}
            show("  " + "".join(f"⟦{text}⟧" if learned else text for learned, text in texts) + note.get(fate, ""))


def shortened(text: str, length: int) -> str:
    return text[:length].replace("\n", "↵") + "…" * (len(text) > length)


def show(line: str) -> None:
    print_stream([printable(line)])
