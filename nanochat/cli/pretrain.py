"""`nanochat pretrain`: learn to predict the next token of the packed rows."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.cli.pretrain_flags import Plan, PretrainSettings
from nanochat.cli.training import assemble_run, claim_run, require_room_to_save, training_machine
from nanochat.data.corpus import Corpus
from nanochat.data.pack_corpus import pack_corpus
from nanochat.data.packed import PackedCorpus
from nanochat.data.rows import Rows
from nanochat.evals.bpb import bits_per_byte
from nanochat.evals.bundle import Bundle, open_bundle
from nanochat.evals.choice import choose_scorer
from nanochat.evals.core import evaluate_core
from nanochat.inference.dialogue import readable
from nanochat.inference.engine import Engine
from nanochat.inference.reply import Request
from nanochat.model.gpt import GPT
from nanochat.runtime.console import duration, print_table, printable, say
from nanochat.runtime.errors import RunError, UserError, require
from nanochat.runtime.output_dir import OutputDir
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.course import Course
from nanochat.train.groups import parameter_groups
from nanochat.train.profile import PHASES, profile_steps
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPES
from nanochat.train.trainer import Evaluation, Run

SAMPLE_PROMPTS = ("The largest planet is", "Water freezes when", "To make bread, you first", "Seven plus five is")


@dataclass(frozen=True)
class Setup:
    """A run with its flags checked and its inputs open. It has touched nothing yet."""

    config: PretrainSettings
    start: ModelFolder | None
    tokenizer: Tokenizer
    packed: PackedCorpus
    plan: Plan
    dtype: torch.dtype

    def settings(self) -> dict[str, Any]:
        return self.plan.settings() | {
            "--aspect-ratio": self.config.aspect_ratio or 64,
            **self.config.numeric_settings(self.dtype),
            "--init": self.start and self.start.fingerprint,
            "rows": self.packed.fingerprint,
        }


def main(settings: PretrainSettings) -> None:
    config = settings
    with training_machine(config) as (world, dtype):
        setup = prepare(config, world, dtype)
        config, plan = setup.config, setup.plan
        if config.profile:
            return profile(setup, world)
        bundle = (
            None if OutputDir(config.folder, "run").finished and not config.overwrite else find_bundle(config, world)
        )
        notes = {"stage": "pretrain", "recipe": config.recipe, "model": asdict(plan.model)}
        with claim_run(config, world, setup.settings(), [config.init, config.bundle], **notes) as stage:
            if stage is None:
                return
            world.on_main(lambda: require_room_to_save(config.folder, plan.model, setup.dtype))
            run = build_run(setup, world)
            figures = run.complete(evaluations(config, run, setup.packed.val, bundle))
            world.on_main(lambda: finish(stage, figures))


def prepare(config: PretrainSettings, world: World, dtype: torch.dtype) -> Setup:
    config = world.on_each(config.resolved)
    start = world.on_each(lambda: ModelFolder.open(config.init) if config.init else None)
    tokenizer, packed = open_rows(config, start, world)
    plan = world.on_each(lambda: make_plan(config, start, tokenizer, packed))
    return Setup(config, start, tokenizer, packed, plan, config.precision(world, dtype, plan.model))


def build_run(setup: Setup, world: World) -> Run:
    config, start, plan, horizon = setup.config, setup.start, setup.plan, setup.plan.horizon
    with world.device:
        model = start.load(world.device, torch.float32) if start else GPT(plan.model).initialize(config.seed)
    say(
        f"Depth {plan.model.depth}, width {plan.model.width}: "
        f"{sum(weight.numel() for weight in model.parameters()):,} parameters, "
        f"{plan.model.flops_per_token:,} FLOPs a token."
    )
    groups = parameter_groups(model, plan.rates, horizon.batch_scale, horizon.decay_scale)
    course = Course(setup.packed.train, horizon.steps, horizon.batch, plan.schedule, config.seed)
    recipe = RECIPES.get(config.recipe or "")
    return assemble_run(config, world, setup.dtype, model, setup.tokenizer, groups, course, recipe)


def scratch_run(setup: Setup, world: World) -> Run:
    """One to measure and throw away. It keeps out of the run's folder, where a GPU stores its choice of kernels."""
    with TemporaryDirectory() as elsewhere:
        return build_run(replace(setup, config=replace(setup.config, dir=Path(elsewhere))), world)


def profile(setup: Setup, world: World) -> None:
    trace, horizon = setup.config.dir / "experiments" / f"{setup.config.name}.trace.json", setup.plan.horizon
    splits = profile_steps(scratch_run(setup, world), trace)
    step = fmean(sum(split.values()) for split in splits)
    rows = []
    for phase in PHASES:
        times = [split[phase] for split in splits]
        spread = [f"{1000 * min(times):,.1f} to {1000 * max(times):,.1f}"] * (world.size > 1)
        rows.append([phase, f"{1000 * fmean(times):,.1f}", f"{fmean(times) / step:.1%}", *spread])
    print_table(["phase", "ms a step", "share", *["over the ranks"] * (world.size > 1)], rows)
    if world.is_main:
        print(
            f"A step takes {1000 * step:,.1f} ms, at {horizon.batch / step:,.0f} tokens a second. "
            f"All {horizon.steps:,} would take {duration(step * horizon.steps)}.\n"
            f"Open {trace} at ui.perfetto.dev."
        )


def open_rows(config: PretrainSettings, start: ModelFolder | None, world: World) -> tuple[Tokenizer, PackedCorpus]:
    workspace, name = config.dir, "rows"
    if start is None:
        folder = workspace / "tokenizer"
        remedy = f"Run `nanochat data`, `nanochat tokenizer` and `nanochat pack` with --dir {workspace} first."
        tokenizer = world.on_each(lambda: Tokenizer.load(folder, remedy))
    else:
        folder, tokenizer = start.path, start.tokenizer
        name = world.on_main(lambda: rows_for(start, workspace, config.max_seq_len))
    return tokenizer, world.on_each(lambda: PackedCorpus.open(workspace, tokenizer, folder, name))


def rows_for(start: ModelFolder, workspace: Path, context: int | None) -> str:
    """A model reads only its own tokens. If the workspace's rows are in others, pack some beside them."""
    stage = OutputDir(workspace / "rows", "rows")
    if stage.finished and stage.settings("")["tokenizer"] == start.tokenizer.fingerprint:
        return "rows"
    corpus, context = Corpus.open(workspace), context or start.config.context
    name = f"rows-{corpus.fingerprint[:6]}-{start.tokenizer.fingerprint[:6]}-{context}"
    say(f"Packing the corpus with the tokenizer of {start.path}.")
    pack_corpus(corpus, workspace / name, start.path, context, crop=False, overwrite=False)
    return name


def make_plan(config: PretrainSettings, start: ModelFolder | None, tokenizer: Tokenizer, packed: PackedCorpus) -> Plan:
    context = packed.train.context
    require(
        config.max_seq_len in (None, context),
        f"--max-seq-len is {config.max_seq_len}, but the rows hold {context} tokens. Leave the flag out, "
        f"or run `nanochat pack --dir {config.dir} --max-seq-len {config.max_seq_len} --overwrite`.",
    )
    if config.recipe:
        vocab_size = RECIPES[config.recipe].vocab_size
        if (tokenizer.vocab_size, context, packed.cropped) != (vocab_size, RECIPE_CONTEXT, True):
            say(
                f"warning: the published {config.recipe} run had --vocab-size {vocab_size} and rows packed with "
                f"--max-seq-len {RECIPE_CONTEXT} --crop. This workspace differs, and so will the result."
            )
    if start is None:
        return Plan.derive(config, config.model_config(tokenizer.vocab_size, context), context)

    # The scaling laws are for a new model and endless text. Here the text sets the length.
    batch = config.total_batch_size or start.batch
    if config.total_batch_size is None:
        batch = max(1, min(batch // context, len(packed.train))) * context
    config = replace(config, total_batch_size=batch, aspect_ratio=start.config.width // start.config.depth)
    if not (config.num_iterations or config.target_flops or config.target_param_data_ratio):
        config = replace(config, num_iterations=math.ceil(len(packed.train) * context / batch))
    return Plan.derive(config, start.config, context)


def find_bundle(config: PretrainSettings, world: World) -> Bundle | None:
    """Now, and not when it is first needed, an hour into the run."""
    if config.core_metric_every <= 0:
        return None
    try:
        return world.on_main(lambda: open_bundle(config.dir, config.bundle))
    except UserError:
        raise
    except RunError as error:
        say(f"warning: training without CORE, since its data could not be had. {error}")
        return None


def evaluations(config: PretrainSettings, run: Run, validation: Rows, bundle: Bundle | None) -> list[Evaluation]:
    model, tokenizer, world = run.model, run.tokenizer, run.world

    def validate(step: int) -> dict[str, Any]:
        kernels, size = run.kernels.for_validation(), run.device_batch_size
        val_bpb = bits_per_byte(model, kernels, tokenizer, validation, world, size, config.eval_tokens)
        say(f"step {step}: validation bits per byte {val_bpb:.4f}")
        return {"val_bpb": val_bpb}

    def score_core(step: int) -> dict[str, Any]:
        assert bundle is not None
        cap = config.core_metric_max_per_task if config.core_metric_max_per_task > 0 else None
        result = evaluate_core(choose_scorer(model, run.kernels, tokenizer, world), bundle, world, cap)
        say(f"step {step}: CORE {result.core:.4f}" + (f", on at most {cap} examples a task" * result.capped))
        accuracies = {label: task.accuracy for label, task in result.tasks.items()}
        return {"core": result.core, "core_capped": result.capped, "core_tasks": accuracies}

    def write_samples() -> list[str]:
        requests = [Request([tokenizer.bos, *tokenizer.encode(prompt)], 24) for prompt in SAMPLE_PROMPTS]
        replies = Engine(model, tokenizer, run.kernels).generate(requests)
        return [p + "".join(readable(tokenizer, r)) for p, r in zip(SAMPLE_PROMPTS, replies, strict=True)]

    def sample(step: int) -> dict[str, Any]:
        texts = world.on_main(write_samples)
        for text in texts:
            say(f"step {step}: {printable(' '.join(text.split()))}")
        return {"samples": texts}

    return [
        Evaluation("val_bpb", config.eval_every, validate),
        Evaluation("samples", config.sample_every, sample),
        Evaluation("core", config.core_metric_every if bundle else -1, score_core),
    ]


def finish(stage: OutputDir, figures: dict[str, Any]) -> None:
    scores, seconds = {key: figures[key] for key in ("val_bpb", "core") if key in figures}, figures["training_seconds"]
    stage.finish(training_seconds=seconds, **scores)
    told = "".join(f", {key} {score:.4f}" for key, score in scores.items())
    print(f"{stage.folder / 'model'}: trained for {duration(seconds)}{told}")
