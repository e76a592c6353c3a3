"""A user's preferences: for each prompt, a better reply and a worse one.

TRL            {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}, each a text or a list of messages
               Without `prompt`, it is the opening that the other two share.
LLaMA-Factory  the prompt in Alpaca's or ShareGPT's layout, then `chosen` and `rejected`
OpenAI         {"input": {"messages": [...]}, "preferred_output": [...], "non_preferred_output": [...]}
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nanochat.data.conversations import (
    QUESTIONS,
    TURN_LISTS,
    holds_messages,
    in_turns,
    prompt_of,
    read_each,
    with_system,
)
from nanochat.data.formats import plain_name
from nanochat.data.messages import (
    Fields,
    Notices,
    as_text,
    fields_of,
    is_learned,
    messages_of,
    note_unused,
    take,
    unlearned,
)
from nanochat.tokenizer.chat import Conversation, Message, text_of

CHOSEN = ("chosen", "chosen_messages", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "non_preferred_output")


class Preference(NamedTuple):
    """Two conversations with one opening. Only what follows it is marked as learned."""

    chosen: Conversation
    rejected: Conversation


def read_preferences(path: Path, encoding: str | None = None, skip_bad: bool = False) -> Iterator[Preference]:
    keys = *CHOSEN, *REJECTED, *QUESTIONS, *TURN_LISTS
    return read_each(path, keys, preference_of, "pairs to learn from", encoding, skip_bad, report=True)


def preference_of(record: Fields, notices: Notices) -> Preference | None:
    fields, keys = fields_of(record, "the record"), list(map(plain_name, record))
    if not (set(keys) & set(CHOSEN) and set(keys) & set(REJECTED)):
        raise ValueError(f"it needs `chosen` and `rejected`, and has {', '.join(keys[:10]) or 'nothing'}")
    if isinstance(fields.get("input"), dict):
        fields |= fields_of(fields.pop("input"), "`input`")
    chosen, rejected = take(fields, *CHOSEN, default=""), take(fields, *REJECTED, default="")
    has_prompt = any(key in (*QUESTIONS, *TURN_LISTS) for key in [*keys, *fields])
    if not has_prompt and not holds_messages(chosen):
        texts = as_text(chosen, "`chosen`"), as_text(rejected, "`rejected`")
        words = [re.findall(r"\s*\S+", text) for text in texts]  # a space goes with the next word, as in tokens
        fields["prompt"] = "".join(words[0][: _shared(words[0][:-1], words[1][:-1])])
        chosen, rejected = (text[len(fields["prompt"]) :] for text in texts)
    better, worse = _reply(chosen, "`chosen`", notices), _reply(rejected, "`rejected`", notices)

    if better and better[0]["role"] != "assistant":  # each side repeats the prompt
        shared = _shared(better[:-1], worse[:-1])
        prompt, better, worse = with_system(better[:shared], fields), better[shared:], worse[shared:]
        stated = _reply(fields.get("prompt", ""), "`prompt`", Notices())
        if set(map(text_of, stated)) <= set(map(text_of, prompt)):
            fields.pop("prompt", None)  # any other is named among the fields that are left out
    else:
        prompt = prompt_of(fields, notices)
    prompt = [*map(unlearned, prompt)]
    if not all(side and side[0]["role"] == side[-1]["role"] == "assistant" for side in (better, worse)):
        raise ValueError("`chosen` and `rejected` must be the assistant's replies to one and the same prompt")

    if not is_learned(fields, notices):
        skipped = "they are marked as not to be learned"
    elif not any(text_of(message).strip() for message in prompt if message["role"] == "user"):
        skipped = "the prompt is blank"
    elif not text_of(better[-1]).strip():  # or the model would learn to answer with nothing
        skipped = "the chosen reply is blank"
    elif better == worse:
        skipped = "the two replies are the same"
    else:
        note_unused(fields, notices)
        return Preference(in_turns(prompt + better, notices), in_turns(prompt + worse, Notices()))
    notices[f"pairs skipped because {skipped}"] += 1
    return None


def _reply(value: Any, what: str, notices: Notices) -> list[Message]:
    if isinstance(value, dict) or holds_messages(value):
        return messages_of([value] if isinstance(value, dict) else value, what, notices)
    return [{"role": "assistant", "content": as_text(value, what)}]


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items they open with in common."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
