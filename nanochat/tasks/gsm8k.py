"""GSM8K: school word problems. Their worked answers mark each sum, and each mark becomes a calculator call.

There are 7*8=<<7*8=56>>56 slices.   →   There are 7*8= [call 7*8] [output 56] 56 slices.
"""

import re
from pathlib import Path

from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tasks.task import exchange, tool_call
from nanochat.tokenizer.chat import Conversation, Part

SPLITS = ("train", "test")
MARKED_SUM = re.compile(r"<<([^<>]*)=([^<>=]*)>>")


def load(split: str, task_data: Path | None) -> TableTask:
    files = locate("openai/gsm8k", f"main/{split}", task_data)
    return TableTask("gsm8k", files, ("question", "answer"), conversation)


def conversation(row: Row) -> Conversation:
    opening, *rest = MARKED_SUM.split(row["answer"])
    parts: list[Part] = [{"type": "text", "text": opening}]
    for expression, result, text in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        parts += [*tool_call(expression, result), {"type": "text", "text": text}]
    return exchange(row["question"], parts)
