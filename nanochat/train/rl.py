"""Reinforcement learning (RL): a chat model answers a task's problems, and the best rollouts are reinforced.

It is pretraining's loop on the model's own replies. `policy.py` has the batches and the loss.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.inference.dialogue import sample_replies
from nanochat.inference.engine import Engine
from nanochat.inference.rollouts import RolloutSampler, pass_at
from nanochat.model.config import ModelConfig
from nanochat.runtime.console import say
from nanochat.runtime.files import fingerprint
from nanochat.runtime.hardware import usable_memory
from nanochat.runtime.settings import flag
from nanochat.runtime.world import World
from nanochat.tasks.catalog import open_problems
from nanochat.tasks.task import Problem
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.hyperparams import with_given
from nanochat.train.policy import RLSteps
from nanochat.train.run import (
    TrainingResult,
    as_begun,
    build_trainer,
    claim_run,
    finish_run,
    read_result,
    require_room_to_save,
    stored_numerics,
    training_machine,
)
from nanochat.train.schedule import PolicySchedule
from nanochat.train.settings import RLSettings
from nanochat.train.trainer import Evaluation

RATES = Rates(unembedding_lr=0.004, embedding_lr=0.2, weight_decay=0.0)
SAMPLING = "task", "questions_per_step", "num_samples", "max_tokens", "temperature", "top_k"


def rl(settings: RLSettings) -> TrainingResult:
    settings = as_begun(settings)
    with training_machine(settings) as (world, dtype):
        # The settings and the problems.
        world.on_each(settings.check)
        start = world.on_each(lambda: ModelFolder.open(settings.model))
        problems, held_out = world.on_each(lambda: open_splits(settings))
        rates = with_given(RATES, settings)

        stored = {flag(name): value for name, value in asdict(rates).items()} | {
            **{flag(name): getattr(settings, name) for name in SAMPLING},
            "--model": start.fingerprint,
            "--task-data": fingerprint([(problem.question, problem.solution) for problem in problems]),
            "--num-iterations": settings.num_iterations,
            **stored_numerics(settings, dtype),
        }
        inputs = [settings.model, settings.task_data]
        with claim_run(settings, world, stored, inputs, stage="rl", model=asdict(start.config)) as run:
            if run is None:
                return read_result(settings.folder, world)
            world.on_main(lambda: require_room_to_save(run.folder, start.config, dtype))

            # The model and the optimizer. The engine samples from the very weights that are trained.
            model = world.on_each(lambda: start.load(world.device, torch.float32))
            groups = parameter_groups(model, rates)
            trainer = build_trainer(settings, world, dtype, model, start.tokenizer, groups, steps=None)
            rows = cache_rows(settings, start.config, world, dtype)
            engine = Engine(model, start.tokenizer, trainer.kernels, rows, fixed_shapes=world.device.type == "cuda")
            sampler = RolloutSampler(engine, settings.max_tokens, settings.temperature, settings.top_k)

            # The steps: by default, one pass over the problems.
            questions, samples = settings.questions_per_step, settings.num_samples
            count = settings.num_iterations or max(1, len(problems) // questions)
            schedule = PolicySchedule(count)
            steps = RLSteps(problems, sampler, world, questions, samples, count, schedule, settings.seed, start.batch)
            say(
                f"{count:,} steps of {questions} problems, with {samples} rollouts of each. "
                f"{settings.task} has {len(problems):,}."
            )

            figures = trainer.train(steps, [held_out_reward(settings, world, sampler, held_out)])
            finish_run(run, world, figures, "val_reward", "pass_at")
            return read_result(settings.folder, world)


def open_splits(settings: RLSettings) -> tuple[list[Problem], list[Problem]]:
    problems = open_problems(settings.task, "train", settings.task_data)
    held_out = open_problems(settings.task, "test", settings.task_data) if settings.eval_every > 0 else []
    return problems, held_out[: settings.eval_problems]


def cache_rows(settings: RLSettings, model: ModelConfig, world: World, dtype: torch.dtype) -> int:
    """As many rollouts at once as an eighth of the memory holds."""
    row = 2 * model.depth * model.width * dtype.itemsize * (settings.max_tokens + 256)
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
        questions = [problem.question for problem in problems[:4]]
        samples = world.on_main(lambda: sample_replies(sampler.engine, questions, settings.max_tokens))
        return {"val_reward": mean, "pass_at": passes, "samples": samples}

    return Evaluation("val_reward", settings.eval_every, measure, at_start=True)
