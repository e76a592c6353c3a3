"""How a multiple-choice question is put to a small model, and how a user's file says which option is right.

    Which planet is the largest?
    - Mars (A)
    - Jupiter (B)
    Answer with the letter alone.

The letter follows its option: a causal model can then see, at the letter, what it stands for. And no space
comes before it, because " B" and "B" are different tokens, and the reply should be the very token shown.
"""

from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from nanochat.data.messages import as_list, as_text


def ask(question: str, options: Sequence[str]) -> str:
    listed = "".join(f"- {option} ({LETTERS[index]})\n" for index, option in enumerate(options))
    return f"{question}\n{listed}Answer with the letter alone."


def options_of(choices: Any) -> list[str]:
    options = [as_text(option, "an option in `choices`") for option in as_list(choices, "`choices`")]
    if not 2 <= len(options) <= len(LETTERS):
        raise ValueError(f"`choices` must list from 2 to {len(LETTERS)} options, and has {len(options)}")
    return options


def right_letter(answer: Any, choices: Any) -> str:
    """`answer` is an option's text, its letter, or its index from 0. If those disagree, we do not guess."""
    options, given = options_of(choices), as_text(answer, "the answer").strip()
    places = range(len(options))
    if type(answer) is int and answer in places and isinstance(as_list(choices, "`choices`")[0], str):
        return LETTERS[answer]  # as in MMLU, where the options may be numerals too
    texts = [i for i in places if given == options[i].strip()]
    texts = texts or [i for i in places if given.casefold() == options[i].strip().casefold()]
    meant = {*texts[:1], *(i for i in places if given.upper() in (LETTERS[i], f"({LETTERS[i]})", str(i)))}
    if len(meant) > 1:
        letters = " or ".join(f"({LETTERS[i]})" for i in sorted(meant))
        raise ValueError(f"the answer {given!r} could mean two of the `choices`, so write it as {letters}")
    if not meant:
        raise ValueError(f"the answer {given[:40]!r} is not one of the `choices`, its letter, or its index from 0")
    return LETTERS[meant.pop()]
