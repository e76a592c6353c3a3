"""`nanochat sft`: teach a pretrained model to take the assistant's part in a conversation.

It is pretraining's loop on other rows: conversations, with the loss only on what the assistant says.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.cli.training import TrainingSettings, assemble_run, claim_run, require_room_to_save, training_machine
from nanochat.data.mixture import ConversationSource, fit, pack_mixture, spill
from nanochat.data.rows import Rows
from nanochat.inference.dialogue import sample_replies
from nanochat.inference.engine import Engine
from nanochat.runtime.console import duration, say
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.files import fingerprint, remove
from nanochat.runtime.output_dir import OutputDir
from nanochat.runtime.settings import flag, require_positive
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.course import Course
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.scaling import require_whole_rows
from nanochat.train.schedule import FinetuneSchedule
from nanochat.train.sft_data import SourceSettings
from nanochat.train.state import check_state, latest_save, load_state, read_save
from nanochat.train.trainer import Evaluation, Run

SCRATCH = ".rows"  # in the run's folder, until the run is finished
SAMPLE_QUESTIONS = "Who are you?", "What is 482 times 17?", "Why is the sky blue?"


@dataclass(frozen=True, kw_only=True)
class SFTSettings(TrainingSettings, SourceSettings):
    model: Path
    """The model folder to start from."""
    name: str = "sft"
    """The run's folder in the workspace."""
    state: Path | None = None
    """The state/ folder of that model's run, for its optimizer moments. Without it they start at zero."""
    num_iterations: int | None = None
    """How many updates. By default one pass over the mixture."""
    total_batch_size: int | None = None
    """Tokens in each update, over all ranks. By default as in the model's own training."""
    max_seq_len: int | None = None
    """Tokens in a row; longer conversations are cut. By default the model's context."""


def main(settings: SFTSettings) -> None:
    config = settings
    with training_machine(config) as (world, dtype):
        start, save = world.on_each(lambda: open_start(config))
        context = config.max_seq_len or start.config.context
        batch = config.total_batch_size or max(1, start.batch // context) * context
        world.on_each(lambda: require_whole_rows(batch, context))
        sources = world.on_each(config.sources)
        world.on_main(lambda: check_sources(sources, start.tokenizer, context))

        dtype = config.precision(world, dtype, start.config)
        rates = config.rates(Rates(weight_decay=0.0))
        stored = {flag(name): value for name, value in asdict(rates).items()} | {
            "--model": start.fingerprint,
            "--state": save and fingerprint({key: read_save(save)[key] for key in ("step", "updates")}),
            "--data": [f"{source.name}:{source.epochs:g} ({source.fingerprint})" for source in sources],
            "--num-iterations": config.num_iterations,
            "--total-batch-size": batch,
            "--max-seq-len": context,
            **config.numeric_settings(dtype),
        }
        inputs = [config.model, config.state, config.task_data, *(source.file for source in sources)]
        with claim_run(config, world, stored, inputs, stage="sft", model=asdict(start.config)) as stage:
            if stage is None:
                return
            rows = pack_conversations(sources, start.tokenizer, context, config.seed, config.folder / SCRATCH, world)
            world.on_main(lambda: require_room_to_save(config.folder, start.config, dtype))
            steps = config.num_iterations or math.ceil(len(rows) * context / batch)
            course = Course(rows, steps, batch, FinetuneSchedule(steps), config.seed, config.num_iterations is None)
            model = world.on_each(lambda: start.load(world.device, torch.float32))
            run = assemble_run(config, world, dtype, model, start.tokenizer, parameter_groups(model, rates), course)
            if save:  # a resumed run then loads its own over them
                world.on_each(lambda: load_state(save, run.optimizer, moments_only=True))
            seconds = run.complete([closing_samples(run)])["training_seconds"]
            world.on_main(lambda: finish(stage, seconds))


def open_start(config: SFTSettings) -> tuple[ModelFolder, Path | None]:
    config.check()
    require_positive(config, "max_seq_len")
    start, save = ModelFolder.open(config.model), None
    if config.state:
        save = latest_save(config.state)
        require(save, f"--state {config.state} holds no saved step. Give a run's state folder: DIR/base/state.")
        assert save is not None
        check_state(save, {name: shape.numel() for name, shape in start.shapes().items()})
    return start, save


def check_sources(sources: list[ConversationSource], tokenizer: Tokenizer, context: int) -> None:
    """Before the run's folder is touched, so that bad input costs nothing even with --overwrite."""
    for source in sources:
        for _ in source.conversations(report=True) if source.file else ():
            pass  # reading is the check
    if not any(fit(tokenizer, each, context)[0] for source in sources for each in source.conversations()):
        raise UserError(
            f"Nothing is left to learn: no conversation has a reply within its first {context} tokens. "
            "Raise --max-seq-len, or give shorter conversations."
        )


def pack_conversations(
    sources: list[ConversationSource], tokenizer: Tokenizer, context: int, seed: int, scratch: Path, world: World
) -> Rows:
    path, spills = scratch / "rows.bin", []
    if not world.on_main(path.exists):
        world.on_each(lambda: scratch.mkdir(exist_ok=True))
        for index, source in enumerate(sources):
            mine = scratch / f"{index}-{world.rank}.spill"
            shares = world.gather(
                world.on_each(partial(spill, source, tokenizer, context, mine, world.rank, world.size))
            )
            spills.append(shares)
            counts = sum((share.counts for share in shares), Counter[str]())
            say(
                f"{source.name} x {source.epochs:g}: {counts['whole']:,} conversations whole, "
                f"{counts['cut']:,} cut to {context} tokens, {counts['skipped']:,} skipped with no reply by then."
            )
        world.on_main(lambda: pack_mixture(sources, spills, path, context, tokenizer.vocab_size, seed))
        world.on_main(lambda: list(map(remove, list(scratch.glob("*.spill")))))
    return Rows([path], context, tokenizer.vocab_size)


def closing_samples(run: Run) -> Evaluation:
    def measure(step: int) -> dict[str, list[str]]:
        engine = Engine(run.model, run.tokenizer, run.kernels)
        return {"samples": run.world.on_main(lambda: sample_replies(engine, SAMPLE_QUESTIONS, 48))}

    return Evaluation("samples", run.course.steps, measure)


def finish(stage: OutputDir, seconds: float) -> None:
    stage.finish(training_seconds=seconds)
    with suppress(OSError):  # Windows will not delete a file that is mapped
        remove(stage.folder / SCRATCH)
    print(f"{stage.folder / 'model'}: trained for {duration(seconds)}")
