"""`nanochat rl`: let a chat model try a task's problems, and reinforce the tries that earn the most."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tyro.conf import Suppress

from nanochat.checkpoint import ModelFolder
from nanochat.cli.training import TrainingSettings, claim_run, require_room_to_save, training_machine
from nanochat.inference.dialogue import sample_replies
from nanochat.inference.engine import Engine
from nanochat.inference.rollouts import Attempter, pass_at
from nanochat.kernels.choose import choose_kernels
from nanochat.model.config import ModelConfig
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import duration, say
from nanochat.runtime.errors import require
from nanochat.runtime.files import fingerprint
from nanochat.runtime.hardware import usable_memory
from nanochat.runtime.output_dir import OutputDir
from nanochat.runtime.settings import flag, require_positive
from nanochat.runtime.world import World
from nanochat.tasks.catalog import open_problems
from nanochat.tasks.task import Problem
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.policy import Practice
from nanochat.train.schedule import PolicySchedule
from nanochat.train.trainer import Evaluation, Run

RATES = Rates(unembedding_lr=0.004, embedding_lr=0.2, weight_decay=0.0)
SAMPLING = "task", "questions_per_step", "num_samples", "max_tokens", "temperature", "top_k"


@dataclass(frozen=True, kw_only=True)
class RLSettings(TrainingSettings):
    model: Path
    """The chat model to start from."""
    name: str = "rl"
    """The run's folder in the workspace."""
    task: str = "gsm8k"
    """What to practise. The quickstart's model can learn `stories`."""
    task_data: Path | None = None
    """A folder with the task's files, in place of the Hub."""
    num_iterations: int | None = None
    """How many updates. By default one pass over the problems."""
    questions_per_step: int = 16
    """Problems in each update, over all ranks."""
    num_samples: int = 16
    """Tries at each problem."""
    max_tokens: int = 256
    """The most tokens in a try."""
    temperature: float = 1.0
    """Of the tries. They must differ, or there is nothing to prefer."""
    top_k: int = 50
    """Sample among only this many of the likeliest tokens; 0 for all."""
    device_batch_size: int | None = None
    """The most tries in one backward pass. It changes only speed and memory. By default 16."""
    embedding_lr: float | None = None
    """The embedding's rate, before scaling: 0.2."""
    unembedding_lr: float | None = None
    """The head's rate, before scaling: 0.004."""
    eval_every: int = 60
    """Measure reward and pass@k on held-out problems at the start, the end and every so many steps; -1 for never."""
    eval_problems: int = 400
    """How many held-out problems."""
    eval_samples: int = 8
    """Tries at each of those: the largest k."""
    total_batch_size: Suppress[None] = None  # a step is as large as its replies,
    fp8: Suppress[bool] = False  # and they are learned in the precision that sampled them

    def check(self) -> None:
        super().check()
        require_positive(self, "questions_per_step", "max_tokens", "temperature", "eval_problems", "eval_samples")
        require_positive(self, "top_k", or_zero=True)
        require(self.num_samples > 1, "--num-samples must be 2 or more: a try is judged against the others.")
        require(self.top_k != 1, "With --top-k 1 all tries are the same, and nothing is learned. Raise it.")


def main(settings: RLSettings) -> None:
    config = settings
    with training_machine(config) as (world, dtype):
        world.on_each(config.check)
        start = world.on_each(lambda: ModelFolder.open(config.model))
        problems, held_out = world.on_each(lambda: open_splits(config))
        rates = config.rates(RATES)
        stored = {flag(name): value for name, value in asdict(rates).items()} | {
            **{flag(name): getattr(config, name) for name in SAMPLING},
            "--model": start.fingerprint,
            "--task-data": fingerprint([(problem.question, problem.solution) for problem in problems]),
            "--num-iterations": config.num_iterations,
            **config.numeric_settings(dtype),
        }
        inputs = [config.model, config.task_data]
        with claim_run(config, world, stored, inputs, stage="rl", model=asdict(start.config)) as stage:
            if stage is None:
                return
            world.on_main(lambda: require_room_to_save(config.folder, start.config, dtype))
            run = assemble(config, world, dtype, start, rates, problems)
            figures = run.complete([held_out_reward(config, world, run.course.attempter, held_out)])
            world.on_main(lambda: finish(stage, figures))


def open_splits(config: RLSettings) -> tuple[list[Problem], list[Problem]]:
    problems = open_problems(config.task, "train", config.task_data)
    held_out = open_problems(config.task, "test", config.task_data) if config.eval_every > 0 else []
    return problems, held_out[: config.eval_problems]


def assemble(
    config: RLSettings, world: World, dtype: torch.dtype, start: ModelFolder, rates: Rates, problems: list[Problem]
) -> Run[Practice]:
    model, on_gpu = world.on_each(lambda: start.load(world.device, torch.float32)), world.device.type == "cuda"
    optimizer = ShardedOptimizer(parameter_groups(model, rates), world, dtype, config.reduce_in_bf16)
    # Tries come in every length, so only a GPU's decoding step is worth compiling.
    kernels = choose_kernels(world, dtype, start.config.head_dim, compile=on_gpu and not config.no_compile)
    engine = Engine(model, start.tokenizer, kernels, cache_rows(config, start.config, world, dtype), on_gpu)
    attempter = Attempter(engine, config.max_tokens, config.temperature, config.top_k)
    questions, samples = config.questions_per_step, config.num_samples
    steps = config.num_iterations or max(1, len(problems) // questions)
    practice = Practice(problems, attempter, questions, samples, steps, PolicySchedule(steps), config.seed, start.batch)
    say(f"{steps:,} steps of {questions} problems, each tried {samples} times. {config.task} has {len(problems):,}.")
    size, limits = config.device_batch_size or 16, config.limits(world)
    return Run(
        config.folder, world, model, start.tokenizer, optimizer, engine.kernels, size, practice, limits, config.wandb
    )


def cache_rows(config: RLSettings, model: ModelConfig, world: World, dtype: torch.dtype) -> int:
    """As many tries at once as an eighth of the memory holds."""
    row = 2 * model.depth * model.width * dtype.itemsize * (config.max_tokens + 256)
    return max(1, min(256, usable_memory(world.device) // 8 // row))


def held_out_reward(config: RLSettings, world: World, attempter: Attempter, problems: list[Problem]) -> Evaluation:
    def rewards_of(mine: Sequence[tuple[Problem, str]]) -> Iterator[list[float]]:
        for first in range(0, len(mine), 32):  # in portions, so that a stop signal is heard
            for tries in attempter.attempt(mine[first : first + 32], config.eval_samples):
                yield [attempt.reward for attempt in tries]

    def measure(step: int) -> dict[str, Any]:
        rewards = world.split([(problem, f"held out/{i}") for i, problem in enumerate(problems)], rewards_of)
        mean, ks = fmean(map(fmean, rewards)), range(1, config.eval_samples + 1)
        passes = {str(k): fmean(pass_at(k, tries) for tries in rewards) for k in ks}
        shown = ", ".join(f"pass@{k} {passes[str(k)]:.3f}" for k in ks if k.bit_count() == 1 or k == ks[-1])
        say(f"step {step}: held-out reward {mean:.3f}, {shown}")
        questions = [problem.question for problem in problems[:4]]
        samples = world.on_main(lambda: sample_replies(attempter.engine, questions, config.max_tokens))
        return {"val_reward": mean, "pass_at": passes, "samples": samples}

    return Evaluation("val_reward", config.eval_every, measure, at_start=True)


def finish(stage: OutputDir, figures: dict[str, Any]) -> None:
    scores = {key: figures[key] for key in ("val_reward", "pass_at") if key in figures}
    stage.finish(training_seconds=figures["training_seconds"], **scores)
    told = f", held-out reward {scores['val_reward']:.3f}" if scores else ""
    print(f"{stage.folder / 'model'}: trained for {duration(figures['training_seconds'])}{told}")
