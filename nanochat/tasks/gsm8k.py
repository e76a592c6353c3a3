"""GSM8K: school word problems. Their worked answers mark each sum, and each mark becomes a calculator call.

There are 7*8=<<7*8=56>>56 slices.   →   There are 7*8= [call 7*8] [output 56] 56 slices.
"""

import re
from pathlib import Path

from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tasks.task import Problem, exchange, said, tool_call
from nanochat.tokenizer.chat import Conversation, Part, parts_of

SPLITS = ("train", "test")
MARKED_SUM = re.compile(r"<<([^<>]*)=([^<>=]*)>>")
FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")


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


def final_answer(reply: list[Part]) -> str | None:
    """The number after the first ####, without its commas.

    It is compared as text, so 18.0 is not 18. That is the rule of GSM8K's authors and of karpathy/nanochat, and a
    kinder one, such as that of `answers.py`, would give scores that do not compare with theirs.
    """
    match = FINAL_ANSWER.search(said(reply))
    return match[1].replace(",", "") if match else None
