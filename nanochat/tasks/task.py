"""What every task offers, and the turns that its conversations are made of."""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Protocol

from nanochat.runtime.files import fingerprint
from nanochat.tasks.calculator import calculate
from nanochat.tokenizer.chat import Conversation, Part, parts_of, text_of

NUMBER = r"-?(?:[0-9]+(?:,[0-9]+)*(?:\.[0-9]+)?|\.[0-9]+)"


class Task(Protocol):
    def conversations(self) -> Iterator[Conversation]:
        """One pass, in the same order every time."""

    @property
    def fingerprint(self) -> str:
        """A short name for the contents, wherever their files lie."""


@dataclass(frozen=True)
class Problem:
    """A question whose replies can be marked: what `eval` scores and `rl` learns from."""

    question: str
    reward: Callable[[list[Part]], float]  # of a reply's parts; 1 or more counts as right
    solution: str | list[Part]  # a reply that earns 1
    letters: str = ""  # multiple choice: scored by the highest logit among these
    before: Conversation = field(default_factory=list)  # a system message, or earlier turns

    @property
    def prompt(self) -> Conversation:
        return [*self.before, {"role": "user", "content": self.question}]

    @property
    def answer(self) -> str:
        return self.solution if isinstance(self.solution, str) else said(self.solution)


@dataclass(frozen=True)
class GeneratedTask:
    """Conversations made from templates and a fixed seed: few enough to keep in memory."""

    generated: list[Conversation]

    def conversations(self) -> Iterator[Conversation]:
        return iter(self.generated)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.generated)

    def last_exchanges(self) -> dict[str, list[Part]]:
        """The questions that end a conversation, each once, with their replies."""
        return {text_of(turns[-2]): parts_of(turns[-1]) for turns in self.generated}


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


def said(reply: list[Part]) -> str:
    """A reply without its calls and their results: the calculator's answer is not yet the model's."""
    return "\n".join(part["text"] for part in reply if part["type"] == "text")


def number(text: str) -> Decimal:
    """Of a match of NUMBER. 1,000 and 1000.0 are equal."""
    return Decimal(text.replace(",", ""))


def number_problem(question: str, solution: list[Part]) -> Problem:
    """A reply is right if its last number is the solution's. Only the last counts, so listing many is no use."""

    def last(reply: list[Part]) -> list[Decimal]:
        return [number(text) for text in re.findall(NUMBER, said(reply))[-1:]]

    return Problem(question, lambda reply: float(last(reply) == last(solution)), solution)


def exact_problem(question: str, answer: str, letters: str = "") -> Problem:
    return Problem(question, lambda reply: float(said(reply).strip() == answer), answer, letters)
