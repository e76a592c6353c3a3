"""ARC: school science questions with three to five options, in an easy set and a hard one."""

from dataclasses import dataclass
from pathlib import Path

from nanochat.tasks.multiple_choice import choice_problem
from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tasks.task import Problem, exchange
from nanochat.tokenizer.chat import Conversation


@dataclass(frozen=True)
class Arc:
    subset: str
    SPLITS = ("train", "validation", "test")

    def load(self, split: str, task_data: Path | None) -> TableTask:
        files = locate("allenai/ai2_arc", f"{self.subset}/{split}", task_data)
        return TableTask(self.subset, files, ("question", "choices", "answerKey"), conversation)

    def problems(self, split: str, task_data: Path | None) -> list[Problem]:
        return list(self.load(split, task_data).each(problem))


EASY, CHALLENGE = Arc("ARC-Easy"), Arc("ARC-Challenge")


def problem(row: Row) -> Problem:
    """Some questions number their options. We letter them all, as the model was taught."""
    match row["choices"]:
        case {"text": list(options), "label": list(labels)} if row["answerKey"] in labels:
            return choice_problem(row["question"], options, labels.index(row["answerKey"]))
    raise ValueError("its answer is none of its options")


def conversation(row: Row) -> Conversation:
    asked = problem(row)
    return exchange(asked.question, asked.solution)
