"""How a multiple-choice question is put to a small model.

    Which planet is the largest?
    - Mars (A)
    - Jupiter (B)
    Answer with the letter alone.

The letter follows its option: a causal model can then see, at the letter, what it stands for. And no space
comes before it, because " B" and "B" are different tokens, and the reply should be the very token shown.
"""

from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from nanochat.tasks.task import Problem, exact_problem


def ask(question: str, options: Sequence[str]) -> str:
    listed = "".join(f"- {option} ({LETTERS[index]})\n" for index, option in enumerate(options))
    return f"{question}\n{listed}Answer with the letter alone."


def choice_problem(question: str, options: Sequence[str], right: int) -> Problem:
    if not 0 <= right < len(options) <= len(LETTERS):
        raise ValueError(f"its answer is number {right} of {len(options)} options")
    return exact_problem(ask(question, options), LETTERS[right], LETTERS[: len(options)])
