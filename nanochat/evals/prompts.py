"""A CORE example as tokens: one whole prompt for each option, and where in it the scoring starts.

    multiple_choice      shots + query + [choice A]            the options differ at the end
                         shots + query + [choice B]
    schema               shots + context A + [continuation]    they differ before a shared end
                         shots + context B + [continuation]
    language_modeling    shots + context + [continuation]      one option, to be predicted exactly

The brackets are found by comparing tokens, not characters, because a token may straddle the join.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from nanochat.evals.bundle import CoreTask, Example

SHOT_SEED = 1234


@dataclass(frozen=True)
class Option:
    tokens: list[int]
    start: int  # the first scored position. It is at least 1: nothing predicts the first token

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.start


@dataclass(frozen=True)
class Prompt:
    index: int  # of the example, after the shuffle
    options: list[Option]
    gold: int | None  # None for language modelling


def build_prompt(task: CoreTask, examples: Sequence[Example], index: int, encode: Callable[[str], list[int]]) -> Prompt:
    """`examples` is the task's whole list even in a capped run, so that a cap changes no prompt."""
    drawn = Random(SHOT_SEED + index).sample(range(len(examples) - 1), task.shots)
    shots = [examples[other + (other >= index)] for other in drawn]  # from all but the example itself
    solved = "".join(_texts(task, shot)[_gold(task, shot) or 0] + "\n\n" for shot in shots)
    example = examples[index]
    rows = [encode(solved + text) for text in _texts(task, example)]

    if task.kind == "multiple_choice":
        starts = [shared_prefix(rows)] * len(rows)
    elif task.kind == "schema":
        suffix = shared_prefix([row[::-1] for row in rows])
        starts = [len(row) - suffix for row in rows]
    else:
        starts = [len(encode((solved + example["context"].strip() + task.delimiter).strip()))]
    options = [Option(row, min(max(start, 1), len(row))) for row, start in zip(rows, starts, strict=True)]
    return Prompt(index, options, _gold(task, example))


def shared_prefix(rows: Sequence[list[int]]) -> int:
    """How many leading tokens all the rows have in common. The first and last in sorted order decide."""
    first, last = min(rows), max(rows)
    return next((at for at, token in enumerate(first) if token != last[at]), len(first))


def _texts(task: CoreTask, example: Example) -> list[str]:
    if task.kind == "multiple_choice":
        return [example["query"] + task.delimiter + choice for choice in example["choices"]]
    if task.kind == "schema":
        return [context + task.delimiter + example["continuation"] for context in example["context_options"]]
    return [example["context"].strip() + task.delimiter + example["continuation"]]


def _gold(task: CoreTask, example: Example) -> int | None:
    return None if task.kind == "language_modeling" else example["gold"]
