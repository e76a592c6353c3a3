"""Supervised fine-tuning (SFT): teach a pretrained model to take the assistant's part in a conversation.

It is pretraining's loop on other rows: conversations, with the loss only on what the assistant says.
"""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.inference.dialogue import sample_replies
from nanochat.inference.engine import Engine
from nanochat.runtime.errors import UserError
from nanochat.runtime.files import fingerprint, remove
from nanochat.runtime.saves import latest_save, read_save
from nanochat.runtime.settings import flag
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.hyperparams import with_given
from nanochat.train.run import (
    TrainingResult,
    as_begun,
    build_trainer,
    claim_run,
    finish_run,
    read_result,
    require_room_to_save,
    stored_numerics,
    training_dtype,
    training_machine,
)
from nanochat.train.scaling import require_whole_rows
from nanochat.train.schedule import FinetuneSchedule
from nanochat.train.settings import SFTSettings
from nanochat.train.sft_data import check_sources, open_sources, pack_conversations
from nanochat.train.state import check_state, load_state
from nanochat.train.supervised import SupervisedSteps
from nanochat.train.trainer import Evaluation, Trainer

SCRATCH = ".rows"  # in the run's folder, until the run is finished
SAMPLE_QUESTIONS = "Who are you?", "What is 482 times 17?", "Why is the sky blue?"


def sft(settings: SFTSettings) -> TrainingResult:
    settings = as_begun(settings)
    with training_machine(settings) as (world, dtype):
        # The settings, with the start model's context and batch as defaults.
        world.on_each(settings.check)
        start = world.on_each(lambda: ModelFolder.open(settings.model))
        save = world.on_each_disk(lambda: open_moments(settings.state, start))
        context = settings.max_seq_len or start.config.context
        batch = settings.total_batch_size or max(1, start.batch // context) * context
        world.on_each(lambda: require_whole_rows(batch, context))
        dtype = training_dtype(settings, world, dtype, start.config)
        rates = with_given(Rates(weight_decay=0.0), settings)
        sources = world.on_each(lambda: open_sources(settings))
        world.on_main(lambda: check_sources(sources, start.tokenizer, context))

        stored = {flag(name): value for name, value in asdict(rates).items()} | {
            "--model": start.fingerprint,
            "--state": save and fingerprint({key: read_save(save)[key] for key in ("step", "updates")}),
            "--data": [f"{source.name}:{source.epochs:g} ({source.fingerprint})" for source in sources],
            "--num-iterations": settings.num_iterations,
            "--total-batch-size": batch,
            "--max-seq-len": context,
            **stored_numerics(settings, dtype),
        }
        inputs = [settings.model, settings.state, settings.task_data, *(source.file for source in sources)]
        with claim_run(settings, world, stored, inputs, stage="sft", model=asdict(start.config)) as run:
            if run is None:
                return read_result(settings.folder, world)

            # The data: by default, one pass over the conversations.
            rows = pack_conversations(sources, start.tokenizer, context, settings.seed, run.folder / SCRATCH, world)
            world.on_main(lambda: require_room_to_save(run.folder, start.config, dtype))
            count = settings.num_iterations or math.ceil(len(rows) * context / batch)
            one_epoch = settings.num_iterations is None
            steps = SupervisedSteps(rows, count, batch, FinetuneSchedule(count), settings.seed, one_epoch)

            # The model and the optimizer.
            model = world.on_each(lambda: start.load(world.device, torch.float32))
            groups = parameter_groups(model, rates)
            trainer = build_trainer(settings, world, dtype, model, start.tokenizer, groups, steps)
            if save:  # a resumed run then loads its own over them
                world.on_each(lambda: load_state(save, trainer.optimizer, moments_only=True))

            finish_run(run, world, trainer.train(steps, [closing_samples(trainer, count)]))
            world.on_main(lambda: remove_rows(run.folder))
            return read_result(settings.folder, world)


def open_moments(state: Path | None, start: ModelFolder) -> Path | None:
    """The save whose optimizer moments the run starts from."""
    if state is None:
        return None
    save = latest_save(state)
    if save is None:
        raise UserError(f"--state {state} holds no saved step. Give a run's state folder: DIR/base/state.")
    check_state(save, {name: shape.numel() for name, shape in start.shapes().items()})
    return save


def closing_samples(trainer: Trainer, last_step: int) -> Evaluation:
    def measure(step: int) -> dict[str, list[str]]:
        engine = Engine(trainer.model, trainer.tokenizer, trainer.kernels)
        return {"samples": trainer.world.on_main(lambda: sample_replies(engine, SAMPLE_QUESTIONS, 48))}

    return Evaluation("samples", last_step, measure)


def remove_rows(folder: Path) -> None:
    with suppress(OSError):  # Windows will not delete a file that is mapped
        remove(folder / SCRATCH)
