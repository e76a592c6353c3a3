"""MMLU: exam questions with four options. Training on them teaches the format more than the facts."""

from pathlib import Path

from nanochat.tasks.multiple_choice import solved
from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tokenizer.chat import Conversation

SPLITS = ("auxiliary_train", "validation", "dev", "test")


def load(split: str, task_data: Path | None) -> TableTask:
    files = locate("cais/mmlu", f"all/{split}", task_data)
    return TableTask("mmlu", files, ("question", "choices", "answer"), conversation)


def conversation(row: Row) -> Conversation:
    return solved(row["question"], row["choices"], row["answer"])
