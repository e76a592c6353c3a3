"""From marked answers to a score, and how far to trust it.

Each task's accuracy is centred, so that guessing scores 0 and perfection 1, and a suite's score is the mean.
A standard error says how much a figure would move with other questions of the same kind. It says nothing of
how much it would move with another training run.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev


@dataclass(frozen=True)
class TaskResult:
    accuracy: float
    stderr: float  # of the accuracy
    baseline: float  # what guessing scores
    centered: float
    examples: int  # that were scored
    available: int


def summarize(marks: Sequence[float], baseline: float, available: int) -> TaskResult:
    """For marks of 0 and 1, the standard error is the familiar √(p(1−p)/n)."""
    accuracy, stderr = fmean(marks), pstdev(marks) / math.sqrt(len(marks))
    return TaskResult(accuracy, stderr, baseline, (accuracy - baseline) / (1 - baseline), len(marks), available)


def suite_score(tasks: Collection[TaskResult]) -> float:
    return fmean(task.centered for task in tasks)


def suite_stderr(tasks: Collection[TaskResult]) -> float:
    """Centring stretches each task's error, and independent errors add as squares."""
    return math.hypot(*(task.stderr / (1 - task.baseline) for task in tasks)) / len(tasks)


def is_capped(tasks: Collection[TaskResult]) -> bool:
    return any(task.examples < task.available for task in tasks)
