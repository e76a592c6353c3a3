"""What will be trained on, as lines of text: documents, their tokens, rows and conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from nanochat.data.conversation_rows import truncate
from nanochat.data.rows import PackedCorpus, source_of, workspace_tokenizer
from nanochat.ingest.corpus import Corpus, read_documents
from nanochat.ingest.decoding import plain_name
from nanochat.ingest.layouts import ANSWERS, CHOSEN, KEYS, read_preferences
from nanochat.ingest.records import count_rows, read_records, text_bytes
from nanochat.run.finetune_settings import SourceSettings
from nanochat.runtime.console import say, size
from nanochat.runtime.workspace import OutputDir
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.chat import lessons
from nanochat.tokenizer.template import refuse_applied
from nanochat.train.sft_data import open_sources

MEASURED_DOCUMENTS = 200  # of each source, for its bytes a token
SHOWN_CHARACTERS, SHOWN_TOKENS, SHOWN_OF_A_ROW = 300, 40, 1500


def describe_workspace(workspace: Path, model: Path | None, samples: int) -> Iterator[str]:
    """With the tokenizer of `model`, if one is given. Otherwise as far as the workspace has got."""
    folder = workspace_tokenizer(workspace)
    if model:
        from nanochat.checkpoint import locate

        folder = locate(model)
    has_tokenizer = folder != workspace / "tokenizer" or OutputDir(folder, "tokenizer").finished
    tokenizer = Tokenizer.load(folder, "Give --model a model folder.") if has_tokenizer else None
    yield from describe_sources(Corpus.open(workspace), tokenizer, samples)
    if tokenizer and not model and OutputDir(workspace / "rows", "rows").finished:
        yield from describe_rows(PackedCorpus.open(workspace, tokenizer, folder), tokenizer, samples)
    elif not model:
        say(
            f"Run `nanochat {'pack' if tokenizer else 'tokenizer'}` to see the {'rows' if tokenizer else 'tokens'} too."
        )


def describe_sources(corpus: Corpus, tokenizer: Tokenizer | None, samples: int) -> Iterator[str]:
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
        yield f"Source {index + 1}, {name}: {facts}"
        for text in texts[:: max(1, len(texts) // max(1, samples))][:samples]:
            yield f"  document: {shortened(text, SHOWN_CHARACTERS)}"
            if tokenizer:
                tokens = tokenizer.encode(text[:SHOWN_CHARACTERS])[:SHOWN_TOKENS]
                yield f"  tokens:   {shortened('│'.join(tokenizer.decode([token]) for token in tokens), 1000)}"
        yield ""


def describe_rows(packed: PackedCorpus, tokenizer: Tokenizer, samples: int) -> Iterator[str]:
    yield f"{len(packed.train):,} training and {len(packed.val):,} validation rows of {packed.train.context} tokens"
    if packed.shares:  # --crop drops more of a source whose documents are long
        yield f"  shares of the training rows, by source: {', '.join(f'{share:.1%}' for share in packed.shares)}"
    batch = packed.train.shuffled(0, min(samples, len(packed.train)), seed=0)
    for inputs, targets, mask in zip(batch.inputs, batch.targets, batch.mask, strict=True):
        yield f"  row: {shortened(tokenizer.decode([inputs[0], *targets[mask]]), SHOWN_OF_A_ROW)}"


def describe_data(settings: SourceSettings, model: Path, samples: int) -> Iterator[str]:
    """A file's first record says which stage it is for. Some, such as UltraFeedback, are for both."""

    for entry in settings.data:
        path, keys = Path(entry).expanduser(), set()
        if path.is_file():
            _, record = next(read_records(path, (*KEYS, *ANSWERS), settings.encoding, lambda *_: None), ("", {}))
            keys = set(map(plain_name, record))
        if keys & {*CHOSEN}:
            yield from describe_pairs(settings, path, model, samples)
        if not keys & {*CHOSEN} or keys & set(ANSWERS) or {"messages", "prompt"} <= keys:
            yield from describe_conversations(replace(settings, data=(entry,)), model, samples)


def describe_pairs(settings: SourceSettings, path: Path, folder: Path, samples: int) -> Iterator[str]:
    from nanochat.checkpoint import ModelFolder

    model = ModelFolder.open(folder).for_chat()
    tokenizer, context = model.tokenizer, model.config.usual_length
    pairs = list(read_preferences(path, settings.encoding, settings.skip_bad))
    refuse_applied((side for pair in pairs for side in pair), path.name, tokenizer.template)
    yield f"{path.name}, {len(pairs):,} pairs with the scored tokens in ⟦brackets⟧:"
    for pair in pairs[:samples]:
        for side, conversation in pair._asdict().items():
            ids, mask, fate = truncate(tokenizer, conversation, context)
            note = "" if fate == "whole" else f" ({fate}: over {context} tokens)"
            yield f"  {side:>8}: " + bracketed(tokenizer, ids, mask) + note


def describe_conversations(settings: SourceSettings, folder: Path, samples: int) -> Iterator[str]:
    from nanochat.checkpoint import ModelFolder

    model = ModelFolder.open(folder).for_chat()
    tokenizer, context = model.tokenizer, model.config.usual_length
    for source in open_sources(settings):
        if source.file:
            for _ in source.conversations(report=True):
                pass  # reading is the check
            refuse_applied(source.conversations(), source.name, tokenizer.template)
        yield f"{source.name}, with the learned tokens in ⟦brackets⟧:"
        for conversation in islice(lessons(tokenizer, source.conversations(), context), samples):
            ids, mask, fate = truncate(tokenizer, conversation, context)
            note = {"cut": f" (cut to {context} tokens)", "skipped": f"(skipped: no reply within {context} tokens)"}
            yield "  " + bracketed(tokenizer, ids, mask) + note.get(fate, "")


def bracketed(tokenizer: Tokenizer, ids: Sequence[int], mask: Sequence[int]) -> str:
    pieces = []
    for is_learned, run in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run])
        pieces.append(f"⟦{text}⟧" if is_learned else text)
    return "".join(pieces)


def shortened(text: str, length: int) -> str:
    shown = text[:length].replace("\n", "↵")
    return shown + "…" if len(text) > length else shown
