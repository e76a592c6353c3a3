"""From SFT's `--data`, task names or files with an optional `:EPOCHS`, to packed rows of conversations."""

import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanochat.data.conversation_rows import ConversationSource, pack_mixture, spill, truncate
from nanochat.data.rows import Rows
from nanochat.ingest.held_out import (
    all_questions,
    cutoff,
    is_held_out,
    prompt_hash,
    question_hash,
    trained_prompts,
    unseen_among,
    with_prompts,
)
from nanochat.ingest.layouts import read_conversations
from nanochat.ingest.messages import unlearned
from nanochat.run.finetune_settings import SFTSettings, SourceSettings
from nanochat.run.sizes import Sizes, sft_sizes
from nanochat.runtime.console import UserError, require, say
from nanochat.runtime.files import file_sha256, fingerprint, remove, write_text
from nanochat.tasks.catalog import TASKS, open_task
from nanochat.tasks.identity import as_published
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.chat import Conversation, render
from nanochat.tokenizer.template import refuse_applied
from nanochat.train.scaling import require_whole_rows

if TYPE_CHECKING:  # `inspect` opens sources without torch
    from nanochat.checkpoint import ModelFolder
    from nanochat.runtime.world import World

MOST_REMEMBERED = 32_000_000  # bytes of conversations, which the files of --data share


@dataclass(frozen=True)
class ChatData:
    sources: list[ConversationSource]  # of --data, whole
    training: list[ConversationSource]
    held_out: list[ConversationSource]
    is_split: bool  # whether `held_out` is a share of the sources
    files: list[Path | None]
    sizes: Sizes
    stored: dict[str, Any]  # how the run knows all this

    def notes(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """For the new model to keep: which prompts it has been trained on."""
        files = [source for source in self.training if source.file]
        tasks = {each.name: each.conversations() if self.is_split else () for each in self.training if not each.file}
        # A later run on more data should not take over a batch that was chosen for little.
        batch = {key: earlier[key] for key in earlier.keys() & {"total_batch_size"} if self.sizes.is_small}
        return with_prompts(earlier, conversations_of(files), tasks) | batch

    def packed_ahead(self, settings: SFTSettings, tokenizer: Tokenizer) -> Path:
        """Where the speedrun leaves these rows during pretraining. The name tells all that decides them."""
        deciding = self.stored, tokenizer.fingerprint, self.sizes.context, settings.seed
        return settings.dir / ".rows" / fingerprint(deciding)


def open_conversations(settings: SFTSettings, start: "ModelFolder", begun: dict[str, Any], world: "World") -> ChatData:
    """Reads and checks all of them. `begun` is what the run has stored, if it resumes."""

    def check(sources: list[ConversationSource], use: str, report: bool) -> None:
        world.on_main(lambda: check_sources(sources, start.tokenizer, sizes.context, use, report, bool(begun)))

    sources, given = open_sources(settings), []
    if settings.val_file:
        given = [open_source(str(settings.val), settings.task_data, settings.encoding, settings.skip_bad, "--val")]
    is_published = begun.get("identity") if begun else start.config.origin
    if is_published:
        sources = [for_published(source) for source in sources]
    sizes = world.on_main(lambda: sft_sizes(settings, start, sources, given, begun))
    require_whole_rows(sizes.batch, sizes.context)
    check(sources, "learn", report=True)
    if given:
        check(given, "validate on", report=True)
    share = sizes.val if isinstance(settings.val, Path | None) else settings.val
    training, held_out = hold_out(sources, given or share, start.training, world)
    if held_out:
        check(training, "learn", report=False)
        check(held_out, "validate on", report=False)
    if settings.overwrite and start.config.origin:
        world.on_main(lambda: check_template(training + held_out, start.tokenizer))

    stored: dict[str, Any] = {
        "--data": [f"{source.name}:{source.epochs:g} ({source.fingerprint})" for source in sources],
        "--val": given[0].fingerprint if given else share or None,
    }
    if is_published:
        stored["identity"] = "published"
    if sizes.is_small:
        stored["sizes"] = asdict(sizes)
    return ChatData(sources, training, held_out, bool(share), [each.file for each in sources + given], sizes, stored)


def open_sources(settings: SourceSettings) -> list[ConversationSource]:
    require(settings.data, "--data needs at least one task or file.")
    options = settings.task_data, settings.encoding, settings.skip_bad
    return [open_source(entry, *options, among=len(settings.data)) for entry in settings.data]


def open_source(
    entry: str,
    task_data: Path | None,
    encoding: str | None = None,
    skip_bad: bool = False,
    flag: str = "--data",
    among: int = 1,
) -> ConversationSource:
    name, epochs = entry, 1.0
    if not Path(entry).is_file() and (match := re.fullmatch(r"(.+):(-?\d*\.?\d+)", entry)):
        name, epochs = match[1], float(match[2])
    require(0 < epochs <= 10_000, f"{flag} {entry}: the epochs after the colon must be above 0, up to 10,000.")
    path = Path(name).expanduser()
    if path.is_file():
        read = partial(read_conversations, path, encoding, skip_bad)
        checksum = file_sha256(path)[:16] + (f" as {encoding}" if encoding else "")
        return ConversationSource(path.name, checksum, epochs, remembered(read, MOST_REMEMBERED // among), path)
    require(
        name.partition("/")[0] in TASKS,
        f"{flag} {entry} is neither a file nor a task. The tasks are {', '.join(TASKS)}.",
    )
    task = open_task(name, task_data)
    return ConversationSource(name, task.fingerprint, epochs, task.conversations)


def remembered(read: Callable[..., Iterator[Conversation]], most_bytes: int) -> Callable[..., Iterator[Conversation]]:
    """A run reads a file a dozen times, to size itself, hold some out and score. So a small one is kept parsed."""
    kept: list[bytes] = []  # pickles are compact, and give each reader a copy of its own

    def conversations(report: bool = False) -> Iterator[Conversation]:
        if kept and not report:
            yield from map(pickle.loads, kept)
            return
        pickles, room = [], most_bytes
        for conversation in read(report=report):
            if room > 0:
                pickles.append(pickle.dumps(conversation))
                room -= len(pickles[-1])
            yield conversation
        if room > 0:
            kept[:] = pickles

    return conversations


def for_published(source: ConversationSource) -> ConversationSource:
    return source if source.file else replace(source, conversations=lambda: as_published(source.conversations()))


def conversations_of(sources: list[ConversationSource]) -> Iterator[Conversation]:
    return (each for source in sources for each in source.conversations())


def hold_out(
    sources: list[ConversationSource], val: float | list[ConversationSource], notes: dict[str, Any], world: "World"
) -> tuple[list[ConversationSource], list[ConversationSource]]:
    """The sources to train on, and those to validate on: none, those of `val`, or that share of each.

    `notes` are those of the model's earlier training."""

    def part(source: ConversationSource, is_in: Callable[[Conversation], bool]) -> ConversationSource:
        return replace(source, conversations=lambda: filter(is_in, source.conversations()))

    def scored(source: ConversationSource) -> Iterator[Conversation]:
        """Every reply counts in the score, so one to an opening that is trained on becomes mere context."""
        for turns in source.conversations():
            if question_hash(turns) in unseen:
                yield [
                    unlearned(turn) if turn["role"] == "assistant" and question_hash(turns[:at]) not in unseen else turn
                    for at, turn in enumerate(turns)
                ]

    if not val:
        return sources, []
    seen = world.on_main(lambda: trained_prompts(notes, {source.name: source.conversations() for source in sources}))
    if isinstance(val, list):
        training, others = sources, val
    else:
        below = world.on_main(lambda: cutoff(map(prompt_hash, conversations_of(sources)), val))
        training = [part(source, lambda each: not is_held_out(each, below, seen)) for source in sources]
        others = [part(source, lambda each: prompt_hash(each) < below) for source in sources]
    unseen = world.on_main(
        lambda: unseen_among([*conversations_of(others)], seen, all_questions(conversations_of(training)))
    )
    held_out = [
        replace(each, conversations=partial(scored, each), name=f"held out: {each.name}", epochs=1.0) for each in others
    ]
    return training, held_out if unseen else []


def check_sources(
    sources: list[ConversationSource], tokenizer: Tokenizer, context: int, use: str, report: bool, resumes: bool
) -> None:
    """Before the run's folder is touched, so that bad input costs nothing even with --overwrite."""
    for source in sources:
        if source.file and report:
            for _ in source.conversations(report=True):
                pass  # reading is the check
            if not resumes:
                refuse_applied(source.conversations(), source.name, tokenizer.template)
    if not any(truncate(tokenizer, each, context)[0] for source in sources for each in source.conversations()):
        raise UserError(
            f"Nothing is left to {use}: no conversation has a reply within its first {context} tokens. "
            "Raise --max-seq-len, or give shorter conversations."
        )


def check_template(sources: list[ConversationSource], tokenizer: Tokenizer) -> None:
    """A published model's template may refuse any conversation. Packing would find that only after --overwrite."""
    for source in sources:
        for conversation in islice(source.conversations(), None if source.file else 1000):  # a task's are all alike
            render(tokenizer, conversation)


def pack_conversations(
    sources: list[ConversationSource], tokenizer: Tokenizer, context: int, seed: int, scratch: Path, world: "World"
) -> Rows:
    path, spills, world = scratch / "rows.bin", [], world.disk  # nodes that share no disk each pack all
    checksum = path.with_suffix(".sha256")  # which the first release did not write

    def is_whole() -> bool:
        return path.exists() and (not checksum.exists() or checksum.read_bytes() == file_sha256(path).encode())

    if not world.on_main(is_whole):
        world.on_each(lambda: scratch.mkdir(parents=True, exist_ok=True))
        for index, source in enumerate(sources):
            mine = scratch / f"{index}-{world.rank}.spill"
            shares = world.gather(
                world.on_each(partial(spill, source, tokenizer, context, mine, world.rank, world.size))
            )
            spills.append(shares)
            counts = sum((share.counts for share in shares), Counter[str]())
            say(
                f"{source.name} x {source.epochs:g}: {counts['whole']:,} conversations whole, "
                f"{counts['cut']:,} cut to {context} tokens, {counts['skipped']:,} skipped with no reply by then."
            )
        world.on_main(lambda: pack_mixture(sources, spills, path, context, tokenizer.vocab_size, seed))
        world.on_main(lambda: write_text(checksum, file_sha256(path)))
        world.on_main(lambda: list(map(remove, list(scratch.glob("*.spill")))))
    return Rows([path], context, tokenizer.vocab_size)
