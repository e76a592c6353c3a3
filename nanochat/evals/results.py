"""From marked answers to a score, and how far to trust it.

Each task's accuracy is centred, so that guessing scores 0 and perfection 1, and a suite's score is the mean.
A standard error says how much a figure would move with other questions of the same kind. It says nothing of
how much it would move with another training run.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, pstdev


@dataclass(frozen=True)
class TaskResult:
    accuracy: float
    stderr: float  # of the accuracy
    baseline: float  # what guessing scores
    centered: float
    examples: int  # that were scored
    available: int
    interval: tuple[float, float]  # of the accuracy, at 95%
    reward: float | None = None  # the mean, if the user's function gave the marks
    reward_stderr: float | None = None


def summarize(marks: Sequence[float], baseline: float, available: int) -> TaskResult:
    """For marks of 0 and 1, the standard error is the familiar √(p(1−p)/n)."""
    accuracy, stderr = fmean(marks), pstdev(marks) / math.sqrt(len(marks))
    centered, interval = (accuracy - baseline) / (1 - baseline), wilson_interval(accuracy, len(marks))
    return TaskResult(accuracy, stderr, baseline, centered, len(marks), available, interval)


def wilson_interval(accuracy: float, count: int) -> tuple[float, float]:
    """The true accuracies that could well have given this one. Unlike ± 2 standard errors, it has width at 0 and 1."""
    spread = NormalDist().inv_cdf(0.975) ** 2 / count
    centre, half = accuracy + spread / 2, math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4)
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def with_rewards(task: TaskResult, rewards: Sequence[float]) -> TaskResult:
    return replace(task, reward=fmean(rewards), reward_stderr=pstdev(rewards) / math.sqrt(len(rewards)))


def suite_score(tasks: Collection[TaskResult]) -> float:
    return fmean(task.centered for task in tasks)


def suite_stderr(tasks: Collection[TaskResult]) -> float:
    """Centring stretches each task's error, and independent errors add as squares."""
    return math.hypot(*(task.stderr / (1 - task.baseline) for task in tasks)) / len(tasks)


def is_capped(tasks: Collection[TaskResult]) -> bool:
    return any(task.examples < task.available for task in tasks)
