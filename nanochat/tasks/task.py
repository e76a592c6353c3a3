"""What every task offers, and the turns that its conversations are made of."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from nanochat.runtime.files import fingerprint
from nanochat.tasks.calculator import calculate
from nanochat.tokenizer.chat import Conversation, Part


class Task(Protocol):
    def conversations(self) -> Iterator[Conversation]:
        """One pass, in the same order every time."""

    @property
    def fingerprint(self) -> str:
        """A short name for the contents, wherever their files lie."""


@dataclass(frozen=True)
class GeneratedTask:
    """Conversations made from templates and a fixed seed: few enough to keep in memory."""

    generated: list[Conversation]

    def conversations(self) -> Iterator[Conversation]:
        return iter(self.generated)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.generated)


def split_of(problem: str) -> str:
    """Holds out a twentieth of all problems by their text, so that no wording of one is ever trained on."""
    return "test" if zlib.crc32(problem.encode()) % 20 == 0 else "train"


def exchange(question: str, reply: str | list[Part]) -> Conversation:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def tool_call(expression: str, result: str) -> list[Part]:
    return [{"type": "python", "text": expression}, {"type": "python_output", "text": result}]


def calculated_reply(expression: str, lead_in: str) -> list[Part]:
    """The call comes first and the number last, so the model only ever has to copy, never to guess."""
    result = calculate(expression)
    assert result is not None, expression
    return [*tool_call(expression, result), {"type": "text", "text": f"{lead_in} {result}"}]
