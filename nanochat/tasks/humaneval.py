"""HumanEval: write a Python function from its signature and docstring. It is right if the hidden tests pass.

There are only these 164 problems and all are for testing, so the task offers no conversations to learn from.
"""

import re
import textwrap
from pathlib import Path

from nanochat.tasks.execution import run_program
from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tasks.task import Problem, exchange, said
from nanochat.tokenizer.chat import Conversation, Part

SPLITS = ("test",)
COLUMNS = "prompt", "canonical_solution", "test", "entry_point"
FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)  # or cut short


def problems(split: str, task_data: Path | None) -> list[Problem]:
    files = locate("openai/openai_humaneval", f"openai_humaneval/{split}", task_data)
    return list(TableTask("humaneval", files, COLUMNS, conversation).each(problem))


def conversation(row: Row) -> Conversation:
    return exchange(row["prompt"], f"```python\n{row['prompt']}{row['canonical_solution']}\n```")


def problem(row: Row) -> Problem:
    def reward(reply: list[Part]) -> float:
        # The prompt goes first, with its imports and helpers. A bare body continues it; a whole function replaces it.
        name = row["entry_point"]
        program = f"{row['prompt']}\n{code_of(said(reply), name)}\n{row['test']}\ncheck({name})\n"
        return float(run_program(program).passed)

    return Problem(row["prompt"], reward, conversation(row)[-1]["content"])


def code_of(text: str, function: str) -> str:
    """The first fenced block that defines the function, or else the first block, or else all of the text."""
    blocks = FENCED.findall(text) or [text]
    defining = [block for block in blocks if re.search(rf"\bdef {re.escape(function)}\(", block)]
    return textwrap.dedent(defining[0]) if defining else blocks[0]
