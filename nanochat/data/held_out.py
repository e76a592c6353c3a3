"""Holding a share of the data out of training, so that a score says how the model does on what it has not seen.

An example's side is decided by a hash of its prompt. So a prompt that occurs twice never lands on both sides, the
order of the file and the seed do not matter, and `sft` and `rl` hold out the same questions of the same file.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from nanochat.runtime.console import say
from nanochat.runtime.errors import require
from nanochat.tokenizer.chat import Conversation, text_of

Item = TypeVar("Item")
DEFAULT_SHARE, DEFAULT_MOST = 0.1, 1000


def prompt_hash(conversation: Conversation) -> int:
    prompt = "\n".join(text_of(message).strip() for message in conversation if message["role"] != "assistant")
    return int.from_bytes(hashlib.sha256(prompt.encode(errors="replace")).digest()[:8])


def cutoff(hashes: Iterable[int], share: float) -> int:
    """Examples with a hash below this are held out: that share of them, but at least one, and never all."""
    ordered = sorted(hashes)
    require(
        ordered[0] < ordered[-1], f"--val {share:g} needs at least two different prompts. Give more, or --val FILE."
    )
    return min(ordered[max(1, round(share * len(ordered))) - 1] + 1, ordered[-1])


def warn_of_overlap(training: Iterable[int], held_out: Sequence[int]) -> None:
    seen = set(held_out).intersection(training)
    if count := sum(each in seen for each in held_out):
        say(
            f"warning: {count:,} of the {len(held_out):,} prompts of --val are also trained on, "
            "so the score will look better than it is."
        )


def split(
    items: list[Item],
    val: float | Path | None,
    read: Callable[[Path], list[Item]],
    conversation: Callable[[Item], Conversation],
) -> tuple[list[Item], list[Item]]:
    """The items to train on, and the held-out ones in no particular order, so that the first few are a fair sample."""

    def hashed(item: Item) -> int:
        return prompt_hash(conversation(item))

    if isinstance(val, Path):
        held_out = sorted(read(val.expanduser()), key=hashed)
        warn_of_overlap(map(hashed, items), [*map(hashed, held_out)])
        return items, held_out
    if val is None and len(set(map(hashed, items))) * DEFAULT_SHARE < 1:
        say("There are too few prompts to hold some out. For a score, give others with --val FILE.")
        return items, []
    below = 0 if val == 0 else cutoff(map(hashed, items), val or min(DEFAULT_SHARE, DEFAULT_MOST / len(items)))
    return [item for item in items if hashed(item) >= below], sorted(
        (i for i in items if hashed(i) < below), key=hashed
    )
