"""What every task offers: conversations to imitate, and problems whose replies can be marked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from nanochat.runtime.files import fingerprint
from nanochat.tasks.calculator import calculate
from nanochat.tokenizer.chat import Conversation, Part, parts_of, text_of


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

    def last_exchanges(self) -> dict[str, list[Part]]:
        """The questions that end a conversation, each once, with their replies."""
        return {text_of(turns[-2]): parts_of(turns[-1]) for turns in self.generated}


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


def exact_problem(question: str, answer: str, letters: str = "") -> Problem:
    return Problem(question, lambda reply: float(said(reply).strip() == answer), answer, letters)
