"""Reinforcement learning: try each question several times, and make the better tries likelier.

A try's advantage is its reward less the mean of the tries at the same question. The loss is SFT's, with each
try weighted by its advantage, so a worse one is unlearned. Every try comes from the very weights that it
updates, which is why none of PPO's ratios and clipping is needed.

Shapes: B tries, T time, M sampled tokens.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanochat.inference.rollouts import Attempt, Attempter
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.optim.rule import StepSettings
from nanochat.tasks.task import Problem
from nanochat.train.loop import Update
from nanochat.train.trainer import Run

Lesson = tuple[Attempt, float]  # a try and its advantage
NOTHING: Lesson = Attempt([0, 0], [False, True], [], 0.0), 0.0


def with_advantages(tries: Sequence[Attempt]) -> list[Lesson]:
    """Of the tries at one question. If all did equally well there is nothing to learn, and nothing to compute."""
    rewards = [attempt.reward for attempt in tries]
    return [(attempt, attempt.reward - fmean(rewards)) for attempt in tries] if len(set(rewards)) > 1 else []


def policy_loss(model: GPT, kernels: Kernels, lessons: Sequence[Lesson]) -> Tensor:
    """Σ advantage · −log p(token), over the tokens that the model chose: not the prompt's or the calculator's."""

    def padded(rows: list[list[int]] | list[list[bool]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(model.device)

    tokens = padded([attempt.tokens for attempt, _ in lessons])  # (B, 1+T)
    sampled = padded([attempt.sampled for attempt, _ in lessons])[:, 1:]  # (B, T)
    advantages = torch.tensor([advantage for _, advantage in lessons], device=model.device)[:, None].expand_as(sampled)
    logits = model.logits(model.hidden(tokens[:, :-1], kernels)[sampled])  # (M, V)
    return (advantages[sampled] * F.cross_entropy(logits, tokens[:, 1:][sampled], reduction="none")).sum()


@dataclass(frozen=True)
class Practice:
    problems: list[Problem]
    attempter: Attempter
    questions: int  # a step
    samples: int  # tries at each
    steps: int
    schedule: Callable[[int], StepSettings]
    seed: int
    batch: int  # the start model's, which is passed on to the new one

    def questions_at(self, step: int) -> list[tuple[Problem, str]]:
        """With a seed for each, so that a try is the same on whichever rank it falls."""
        count, chosen = len(self.problems), []
        for place in range(step * self.questions, (step + 1) * self.questions):
            order = random.Random(f"{self.seed}/epoch {place // count}").sample(range(count), count)
            chosen.append((self.problems[order[place % count]], f"{self.seed}/{place}"))
        return chosen

    def updates(self, run: Run) -> Iterator[Update | None]:
        world, size = run.world, run.device_batch_size
        for step in range(run.step, self.steps):
            with world.patience():  # one rank's replies may be far longer than another's
                groups = self.attempter.attempt(self.questions_at(step)[world.rank :: world.size], self.samples)
                mine = [(each.reward, sum(each.sampled), len(each.tokens)) for tries in groups for each in tries]
                rewards, sampled, lengths = zip(*(row for rows in world.gather(mine) for row in rows), strict=True)
            yield None

            # Even a rank with nothing to learn must take part in summing the gradients.
            lessons = [lesson for tries in groups for lesson in with_advantages(tries)] or [NOTHING]
            total = torch.zeros((), device=world.device)
            for start in range(0, len(lessons), size):
                loss = policy_loss(run.model, run.kernels, lessons[start : start + size]) / sum(sampled)
                run.optimizer.backward(loss, is_last=start + size >= len(lessons))
                total += loss.detach()
            run.optimizer.step(self.schedule(step))
            figures = {"reward": fmean(rewards), "reply_tokens": fmean(sampled)}
            yield Update(step + 1, world.sum(total), self.schedule(step), sum(lengths), figures)
