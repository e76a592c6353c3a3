"""Reinforcement learning: sample several rollouts of each problem, and make the better ones likelier.

A rollout's advantage is its reward less the mean reward of the rollouts of the same problem. The loss is SFT's, with
each rollout weighted by its advantage, so a worse one is unlearned. Every rollout comes from the very weights that
it updates, which is why none of PPO's ratios and clipping is needed.

The loss comes first here, then a step's rollouts, and then `rl`, which gives both to pretraining's loop.

Shapes: B rollouts, T time, M sampled tokens.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanochat.checkpoint import ModelFolder
from nanochat.inference.dialogue import sample_replies
from nanochat.inference.load import fast_engine
from nanochat.inference.rollouts import Rollout, RolloutSampler, pass_at
from nanochat.ingest.held_out import question_hash, split, trained_prompts, unseen_among, with_prompts
from nanochat.model.config import ModelConfig
from nanochat.model.layers import Transformer
from nanochat.model.lora import add_adapters
from nanochat.optim.plain import StepSettings
from nanochat.run.finetune_settings import RLSettings
from nanochat.run.migrate import reward_name
from nanochat.run.opening import TrainingResult, open_run, stored_settings
from nanochat.run.recovery import FAILED_REWARD, store_reward
from nanochat.run.step_log import RewardWatch
from nanochat.run.trainer import Evaluation
from nanochat.runtime.console import say
from nanochat.runtime.files import fingerprint
from nanochat.runtime.hardware import usable_memory
from nanochat.runtime.world import World
from nanochat.tasks.catalog import SCORABLE, open_problems
from nanochat.tasks.questions import RewardFunction, is_file_name, open_reward, read_problems, rewarded
from nanochat.tasks.task import Problem
from nanochat.tokenizer.chat import render
from nanochat.tokenizer.template import refuse_applied
from nanochat.train.hyperparams import POLICY_LRS, PolicySchedule, parameter_groups, with_given
from nanochat.train.loop import train


class ScoredRollout(NamedTuple):
    rollout: Rollout
    advantage: float


PADDING = ScoredRollout(Rollout([0, 0], [False, True], [], 0.0), 0.0)  # its gradient is zero


def with_advantages(group: Sequence[Rollout]) -> list[ScoredRollout]:
    """Of one problem's rollouts. If all did equally well there is nothing to learn, and nothing to compute."""
    rewards = [rollout.reward for rollout in group]
    if len(set(rewards)) == 1:
        return []
    return [ScoredRollout(rollout, rollout.reward - fmean(rewards)) for rollout in group]


def policy_loss(model: Transformer, scored: Sequence[ScoredRollout], world: World) -> Tensor:
    """Σ advantage · −log p(token), over the tokens that the model chose: not the prompt's or the calculator's."""

    def padded(rows: list[list[int]] | list[list[bool]]) -> Tensor:
        return world.to_device(pad_sequence([torch.tensor(row) for row in rows], batch_first=True))

    tokens = padded([rollout.tokens for rollout, _ in scored])  # (B, 1+T)
    sampled = padded([rollout.sampled for rollout, _ in scored])[:, 1:]  # (B, T)
    advantages = world.to_device(torch.tensor([advantage for _, advantage in scored]))[:, None].expand_as(sampled)
    logits = model.logits(model.hidden(tokens[:, :-1])[sampled])  # (M, V)
    return (advantages[sampled] * F.cross_entropy(logits, tokens[:, 1:][sampled], reduction="none")).sum()


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/epoch {epoch}").sample(range(count), count)


@dataclass(frozen=True)
class RolloutBatch:
    scored: list[ScoredRollout]  # this rank's; the rest is counted over all ranks
    most: int  # scored rollouts on any one rank
    supervised: int  # sampled tokens, even of rollouts that teach nothing
    tokens: int
    figures: dict[str, float]

    def micro_batches(self, rank: int, ranks: int, device_batch_size: int) -> Iterator[list[ScoredRollout]]:
        """Even a rank with nothing to learn must take part in summing the gradients."""
        for start in range(0, max(1, self.most), device_batch_size):
            yield self.scored[start : start + device_batch_size] or [PADDING]


@dataclass(frozen=True)
class RLSteps:
    problems: list[Problem]
    sampler: RolloutSampler
    world: World
    questions: int  # a step
    samples: int  # rollouts of each
    steps: int
    schedule: Callable[[int], StepSettings]
    seed: int
    batch: int  # the start model's, which is passed on to the new one
    idle: list[int] = field(default_factory=list)  # the latest steps in a row that had nothing to learn from

    def questions_at(self, step: int) -> list[tuple[Problem, str]]:
        """With a seed for each, so that a rollout is the same on whichever rank it falls."""
        count, chosen = len(self.problems), []
        for place in range(step * self.questions, (step + 1) * self.questions):
            order = epoch_order(count, self.seed, place // count)
            chosen.append((self.problems[order[place % count]], f"{self.seed}/{place}"))
        return chosen

    def example(self) -> list[int]:
        return render(self.sampler.engine.tokenizer, self.problems[0].prompt)[0]

    def batch_at(self, step: int) -> RolloutBatch:
        world = self.world
        with world.patience():  # one rank's replies may be far longer than another's
            questions = self.questions_at(step)[world.rank :: world.size]
            with world.agreement():  # a reward may fail
                groups = self.sampler.sample(questions, self.samples)
            mine = [(each.reward, sum(each.sampled), len(each.tokens)) for group in groups for each in group]
            rewards, sampled, lengths = zip(*(row for rows in world.gather(mine) for row in rows), strict=True)
        scored = [each for group in groups for each in with_advantages(group)]
        counts = world.gather(len(scored))
        figures = {"reward": fmean(rewards), "reply_tokens": fmean(sampled), "tied": 1 - sum(counts) / len(rewards)}
        self._warn_if_idle(step, any(counts), fmean(rewards))
        return RolloutBatch(scored, max(counts), sum(sampled), sum(lengths), figures)

    def _warn_if_idle(self, step: int, learned: bool, reward: float) -> None:
        self.idle[:] = [] if learned else [*self.idle, step]
        if len(self.idle) in (min(5, self.steps), 50, 500):
            say(
                f"warning: nothing is being learned. For {len(self.idle)} steps, all rollouts of each problem have "
                f"earned the same (now {reward:.2f} on average). If none is right, teach the task with sft first, or "
                "give partial credit with --reward. If all are, use harder problems. Or raise --temperature."
            )


def rl(settings: RLSettings) -> TrainingResult:
    with open_run(settings) as run:
        settings, world = run.settings, run.world

        # The start model, the problems, and what rewards an answer.
        begun, file = world.on_main(partial(stored_settings, settings)), task_file(settings)
        with world.agreement():  # if one rank cannot go on, none does
            start = ModelFolder.open(settings.model)
            reward = run.held.enter_context(open_reward(settings.reward, settings.reward_seconds))
            problems, held_out = open_splits(settings, reward, start, bool(begun))
            check_prompts(start, problems + held_out)
        is_mended = begun.get("--reward") == FAILED_REWARD
        lrs, dtype = with_given(POLICY_LRS, settings), run.dtype(start.config)
        stored = settings.record(
            dtype,
            **asdict(lrs),
            model=start.fingerprint,
            task=settings.stored_file(file) if file else settings.task,
            val=settings.stored_file(settings.val),
            reward=reward and (FAILED_REWARD if is_mended else reward_name(reward, begun)),
            task_data=fingerprint([(problem.question, problem.solution) for problem in problems]),
        )
        inputs = [settings.model, settings.task_data, file, settings.val_file, reward.path if reward else None]
        if not run.claim(stored, inputs, start.config, stage="rl"):
            return run.result()
        if reward and is_mended:
            say("The reward function failed last time. The run goes on with it as it is now.")
            world.on_main(partial(store_reward, settings.folder, reward.fingerprint))

        # The model and its optimizer. The engine samples from the very weights that are trained.
        model = run.load(start)
        if settings.lora_rank:
            add_adapters(model, settings.lora_rank, settings.seed)
        prompts = (problem.prompt for problem in problems)
        notes = with_prompts(start.training, prompts if file else [], {} if file else {settings.task: prompts})
        trainer = run.equip(model, start.tokenizer, parameter_groups(model, lrs), notes)
        rows = cache_rows(settings, start.config, world, dtype)
        engine = fast_engine(model, start.tokenizer, trainer.kernels, rows, fixed_shapes=world.device.type == "cuda")
        sampler = RolloutSampler(engine, settings.max_tokens, settings.temperature, settings.top_k)

        # The steps: by default, one pass over the problems.
        questions, samples = settings.questions_per_step, settings.num_samples
        count = settings.num_iterations or max(1, len(problems) // questions)
        schedule = PolicySchedule(count)
        steps = RLSteps(problems, sampler, world, questions, samples, count, schedule, settings.seed, start.batch)
        say(
            f"{count:,} steps of {questions} problems, with {samples} rollouts of each. "
            f"{settings.task} has {len(problems):,}, and the score is measured on {len(held_out):,} others."
        )

        # The loop, as in pretraining, but with another loss.
        evaluations = [held_out_reward(settings, world, sampler, held_out)] if held_out else []
        with trainer.resume(steps, evaluations, RewardWatch(questions)) as training:
            while steps_left := training.steps_left():
                fast, optimizer, size = trainer.fast_model(), trainer.optimizer, trainer.device_batch_size
                for update in train(fast, optimizer, steps.batch_at, schedule, steps_left, world, size, policy_loss):
                    training.after(update)
        return run.finish(training.figures, "val_reward", "pass_at")


def task_file(settings: RLSettings) -> Path | None:
    return Path(settings.task) if settings.task not in SCORABLE and is_file_name(settings.task) else None


def open_splits(
    settings: RLSettings, reward: RewardFunction | None, start: ModelFolder, resumes: bool = False
) -> tuple[list[Problem], list[Problem]]:
    def read(path: Path) -> list[Problem]:
        return read_problems(path, reward, settings.encoding, settings.skip_bad, resumes)

    def built_in(name: str) -> list[Problem]:
        problems = open_problems(settings.task, name, settings.task_data)
        return [rewarded(problem, reward) for problem in problems] if reward else problems

    file = task_file(settings)
    problems = read(file) if file else built_in("train")
    if file or settings.val is not None:
        seen = trained_prompts(start.training, {settings.task: (problem.prompt for problem in problems)})
        problems, held_out = split(problems, settings.val, read, lambda problem: problem.prompt, seen)
    else:
        tests = built_in("test") if settings.eval_every > 0 else []
        unseen = unseen_among([problem.prompt for problem in tests], trained_prompts(start.training, {}))
        held_out = [problem for problem in tests if question_hash(problem.prompt) in unseen]
    return problems, held_out[: settings.eval_problems if settings.eval_every > 0 else 0]


def check_prompts(start: ModelFolder, problems: list[Problem]) -> None:
    """A base model cannot be asked, and a template may refuse some roles. So one prompt of each kind is tried."""
    for problem in {tuple(turn["role"] for turn in each.before): each for each in problems}.values():
        render(start.tokenizer, problem.prompt)
    if template := start.tokenizer.template:
        refuse_applied((each.prompt for each in problems), "--task", template)


def cache_rows(settings: RLSettings, model: ModelConfig, world: World, dtype: torch.dtype) -> int:
    """As many rollouts at once as an eighth of the memory holds."""
    row = model.cache_bytes(dtype.itemsize) * (settings.max_tokens + 256)
    return max(1, min(256, usable_memory(world.device) // 8 // row))


def held_out_reward(settings: RLSettings, world: World, sampler: RolloutSampler, problems: list[Problem]) -> Evaluation:
    def rewards_of(mine: Sequence[tuple[Problem, str]]) -> Iterator[list[float]]:
        for first in range(0, len(mine), 32):  # in portions, so that a stop signal is heard
            for group in sampler.sample(mine[first : first + 32], settings.eval_samples):
                yield [rollout.reward for rollout in group]

    def measure(step: int) -> dict[str, Any]:
        rewards = world.split([(problem, f"held out/{i}") for i, problem in enumerate(problems)], rewards_of)
        mean, ks = fmean(map(fmean, rewards)), range(1, settings.eval_samples + 1)
        passes = {str(k): fmean(pass_at(k, group) for group in rewards) for k in ks}
        shown = ", ".join(f"pass@{k} {passes[str(k)]:.3f}" for k in ks if k.bit_count() == 1 or k == ks[-1])
        say(f"step {step}: held-out reward {mean:.3f}, {shown}")
        prompts = [problem.prompt for problem in problems[:4]]
        samples = world.on_main(lambda: sample_replies(sampler.engine, prompts, settings.max_tokens))
        return {"val_reward": mean, "pass_at": passes, **samples}

    return Evaluation("val_reward", settings.eval_every, measure, at_start=True)
