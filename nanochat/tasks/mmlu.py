"""MMLU: exam questions with four options. Training on them teaches the format more than the facts."""

from pathlib import Path

from nanochat.tasks.multiple_choice import choice_problem
from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tasks.task import Problem, exchange
from nanochat.tokenizer.chat import Conversation

SPLITS = ("auxiliary_train", "validation", "dev", "test")


def load(split: str, task_data: Path | None) -> TableTask:
    files = locate("cais/mmlu", f"all/{split}", task_data)
    return TableTask("mmlu", files, ("question", "choices", "answer"), conversation)


def problems(split: str, task_data: Path | None) -> list[Problem]:
    return list(load(split, task_data).each(problem))


def problem(row: Row) -> Problem:
    return choice_problem(row["question"], row["choices"], row["answer"])


def conversation(row: Row) -> Conversation:
    asked = problem(row)
    return exchange(asked.question, asked.solution)
