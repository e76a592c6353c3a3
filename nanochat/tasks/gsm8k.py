"""GSM8K: school word problems. Their worked answers mark each sum, and each mark becomes a calculator call.

There are 7*8=<<7*8=56>>56 slices.   →   There are 7*8= [call 7*8] [output 56] 56 slices.
"""

import re
from decimal import Decimal
from pathlib import Path

from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tasks.task import NUMBER, Problem, exchange, number, said, tool_call
from nanochat.tokenizer.chat import Conversation, Part, parts_of

SPLITS = ("train", "test")
MARKED_SUM = re.compile(r"<<([^<>]*)=([^<>=]*)>>")
FINAL_ANSWER = re.compile(rf"####\s*({NUMBER})")


def load(split: str, task_data: Path | None) -> TableTask:
    files = locate("openai/gsm8k", f"main/{split}", task_data)
    return TableTask("gsm8k", files, ("question", "answer"), conversation)


def conversation(row: Row) -> Conversation:
    opening, *rest = MARKED_SUM.split(row["answer"])
    parts: list[Part] = [{"type": "text", "text": opening}]
    for expression, result, text in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        parts += [*tool_call(expression, result), {"type": "text", "text": text}]
    return exchange(row["question"], parts)


def problems(split: str, task_data: Path | None) -> list[Problem]:
    return list(load(split, task_data).each(problem))


def problem(row: Row) -> Problem:
    solution = parts_of(conversation(row)[-1])
    if (answer := final_answer(solution)) is None:
        raise ValueError("no number follows ####")
    return Problem(row["question"], lambda reply: float(final_answer(reply) == answer), solution)


def final_answer(reply: list[Part]) -> Decimal | None:
    """The number after ####. Only the first counts, so a reply has one guess."""
    match = FINAL_ANSWER.search(said(reply))
    return number(match[1]) if match else None
