"""Pretraining: learn to predict the next token of the packed rows.

`pretrain` is the outline: the rows, the plan, the model, the optimizer, the loop and the evaluations. Then read

    scaling.py       how the depth decides the batch and the length
    hyperparams.py   each parameter's rule and learning rate, and how the rates change over the run
    loop.py          one step: forward, backward and update

Saving, resuming and stopping happen behind `open_run`, in `run/`, and change nothing that is learned.
"""

import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from nanochat.checkpoint import ModelFolder
from nanochat.data.pack import mend_rows
from nanochat.data.rows import NOTHING_HELD_OUT, PackedCorpus, Rows, damaged_rows, validate_sources, workspace_tokenizer
from nanochat.evals.bpb import bits_per_byte
from nanochat.evals.bundle import Bundle
from nanochat.evals.core import evaluate_core
from nanochat.evals.fast_scoring import choose_scorer
from nanochat.inference.dialogue import readable
from nanochat.inference.engine import Request
from nanochat.inference.load import fast_engine
from nanochat.ingest.held_out import with_prompts
from nanochat.kernels.accelerate import accelerate
from nanochat.model.config import ModelConfig, build_model
from nanochat.model.layers import Transformer
from nanochat.run.migrate import began_unlimited
from nanochat.run.opening import Run, TrainingResult, open_run, stored_settings, training_dtype
from nanochat.run.pretrain_inputs import find_bundle, plan_onward, rows_for, warn_about_recipe
from nanochat.run.settings import SHAPE_FLAGS, PretrainSettings
from nanochat.run.trainer import Evaluation, Trainer
from nanochat.runtime.console import printable, say
from nanochat.runtime.workspace import OutputDir
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.hyperparams import Plan
from nanochat.train.loop import SupervisedSteps, train
from nanochat.train.sampled_softmax import SampledSoftmax
from nanochat.train.scaling import corpus_limits

SAMPLES, SAMPLE_TOKENS = 4, 24
NO_ROWS = (
    "Run `nanochat data`, `nanochat tokenizer` and `nanochat pack` with --dir {} first. "
    "To borrow a model's tokenizer, run `nanochat pack --tokenizer MODEL` in place of the last two."
)


def pretrain(settings: PretrainSettings) -> TrainingResult:
    with open_run(settings) as run:
        settings, world = run.settings, run.world  # `world` is the ranks: one process for each GPU

        # The rows to learn from, and the plan: the model's shape, the batch, the length and the learning rates.
        setup = prepare(settings, world)
        plan, steps = setup.plan, setup.steps()
        bundle = find_bundle(settings, world) if settings.core_metric_every > 0 else None  # CORE's questions
        inputs = [settings.init, settings.bundle]
        if not run.claim(setup.stored(), inputs, plan.model, stage="pretrain", recipe=settings.recipe):
            return run.result()  # it was finished before

        # The model and its optimizer: Muon for the matrices, and AdamW for the rest. `equip` makes one
        # `ShardedOptimizer` of the groups, and finds the kernels with which `accelerate` makes the model fastest here.
        model = first_model(setup, world)
        groups = plan.parameter_groups(model)
        trainer = run.equip(model, setup.tokenizer, groups, setup.notes(), steps)

        # The loop, from the last save if there is one. Now and then, and at the end, the model is evaluated.
        with trainer.resume(steps, evaluations(setup, trainer, bundle)) as training:
            while steps_left := training.steps_left():  # once, unless fp8 must change its scaling on the way
                fast, optimizer, size = trainer.fast_model(), trainer.optimizer, trainer.device_batch_size
                for update in train(fast, optimizer, steps.batch_at, plan.schedule, steps_left, world, size):
                    training.after(update)  # log, and evaluate, save or stop if it is time to
        return run.finish(training.figures, "val_bpb", "core")


@dataclass(frozen=True)
class Setup:
    """A run with its flags checked and its inputs open. It has touched nothing yet."""

    settings: PretrainSettings
    start: ModelFolder | None  # the model of --init
    tokenizer: Tokenizer
    packed: PackedCorpus
    plan: Plan
    dtype: torch.dtype

    def steps(self) -> SupervisedSteps:
        plan, horizon, seed = self.plan, self.plan.horizon, self.settings.seed
        softmax = SampledSoftmax(plan.model.vocab_size, horizon.classes) if horizon.classes else None
        return SupervisedSteps(self.packed.train, horizon.steps, horizon.batch, plan.schedule, seed, softmax=softmax)

    def notes(self) -> dict[str, Any]:
        """What a continued model must remember: the prompts that it was trained on."""
        return with_prompts(self.start.training, [], {}) if self.start else {}

    def stored(self) -> dict[str, Any]:
        """All that decides the weights. The run resumes only if it is the same."""
        settings, plan = self.settings, self.plan
        record = settings.record(
            self.dtype,
            **asdict(plan.lrs),
            **{name: getattr(plan.model, name) for name in SHAPE_FLAGS if name != "aspect_ratio"},
            aspect_ratio=settings.aspect_ratio or 64,
            num_iterations=plan.horizon.steps,
            total_batch_size=plan.horizon.batch,
            warmup_steps=plan.schedule.warmup_steps,
            sampled_softmax=settings.sampled_softmax if plan.horizon.classes else None,
            init=self.start and self.start.fingerprint,
        )
        return record | {"width": plan.model.width, "rows": self.packed.fingerprint}


def prepare(settings: PretrainSettings, world: World) -> Setup:
    with world.agreement():  # if one rank cannot go on, none does
        start = ModelFolder.open(settings.init) if settings.init else None
        tokenizer, packed = open_rows(settings, start, world)
        plan = plan_onward(settings, start, packed.train) if start else plan_anew(settings, tokenizer, packed)
    return Setup(settings, start, tokenizer, packed, plan, training_dtype(settings, world, plan.model))


def open_rows(settings: PretrainSettings, start: ModelFolder | None, world: World) -> tuple[Tokenizer, PackedCorpus]:
    """Those that `nanochat pack` left in the workspace, and the tokenizer that made them."""
    workspace, name = settings.dir, "rows"
    if start:
        folder, tokenizer = start.path, start.tokenizer
        name = world.on_each_disk(partial(rows_for, start, workspace, settings.max_seq_len))
    else:
        folder = workspace_tokenizer(workspace)
        tokenizer = Tokenizer.load(folder, NO_ROWS.format(workspace))

    def mend_if_damaged() -> None:
        if OutputDir(workspace / name, "rows").finished and damaged_rows(workspace / name):
            mend_rows(workspace / name, folder)

    world.on_each_disk(mend_if_damaged)
    packed = PackedCorpus.open(workspace, tokenizer, folder, name, resumes=stored_settings(settings).get("rows"))
    packed.check_val_source(settings.val_source)
    settings.check_context(packed.train.context)
    return tokenizer, packed.training_on(settings.train_source)


def plan_anew(settings: PretrainSettings, tokenizer: Tokenizer, packed: PackedCorpus) -> Plan:
    """The depth gives the model's shape, and scaling laws give the rest."""
    model = settings.model_config(tokenizer.vocab_size, packed.train.context)
    if settings.recipe:
        warn_about_recipe(settings.recipe, model, tokenizer, packed)
    else:
        settings = fitted_to_corpus(settings, model, len(packed.train))
    return Plan.derive(settings, model, model.context)


def fitted_to_corpus(settings: PretrainSettings, model: ModelConfig, rows: int) -> PretrainSettings:
    """The scaling laws assume endless text. A small corpus gets a smaller batch, and only a few epochs."""
    horizon, begun = settings.horizon(model, model.context), stored_settings(settings)
    if begun and began_unlimited(horizon, begun):
        return settings
    most_batch, most_tokens = corpus_limits(rows, model.context)
    fitted = replace(settings, total_batch_size=settings.total_batch_size or min(horizon.batch, most_batch))
    capped = fitted.horizon(model, model.context)
    if not settings.has_length and capped.tokens > most_tokens:
        fitted = replace(fitted, num_iterations=max(1, most_tokens // capped.batch))
    if (fitted.total_batch_size, fitted.num_iterations) != (horizon.batch, settings.num_iterations):
        say("The corpus is small for this model, so it limits the batch and the length that you did not give.")
    return fitted


def first_model(setup: Setup, world: World) -> Transformer:
    """With random weights, or those of --init."""
    config = setup.plan.model
    with world.device:
        if setup.start:
            model = setup.start.load(world.device, torch.float32)
        else:
            model = build_model(config).initialize(setup.settings.seed)
    say(
        f"Depth {config.depth}, width {config.width}: "
        f"{sum(weight.numel() for weight in model.parameters()):,} parameters, "
        f"{setup.plan.horizon.flops_per_token(config):,} FLOPs a token."
    )
    return model


def evaluations(setup: Setup, trainer: Trainer, bundle: Bundle | None) -> list[Evaluation]:
    settings, packed, tokenizer = setup.settings, setup.packed, setup.tokenizer
    model, world = trainer.model, trainer.world

    def validate(step: int) -> dict[str, Any]:
        """The loss on held-out rows, in bits for each byte of their text, so that tokenizers compare."""
        fast = accelerate(model, trainer.kernels.for_validation())
        measure = partial(bits_per_byte, fast, tokenizer, world=world, device_batch_size=trainer.device_batch_size)
        figures = validate_sources(measure, packed, settings.eval_tokens, settings.val_source)
        line = f"step {step}: validation bits per byte {figures['val_bpb']:.4f}"
        if by_source := figures.get("val_bpb_by_source"):
            line += f" (by source: {', '.join(f'{figure:.4f}' if figure else 'none' for figure in by_source)})"
        say(line)
        return figures

    def write_samples() -> dict[str, list[str]]:
        prompts = sample_prompts(packed.val if len(packed.val) else packed.train, tokenizer)
        requests = [Request(tokenizer.encode_document(prompt), SAMPLE_TOKENS) for prompt in prompts]
        replies = fast_engine(model, tokenizer, trainer.kernels).generate(requests)
        texts = [prompt + "".join(readable(tokenizer, reply)) for prompt, reply in zip(prompts, replies, strict=True)]
        return {"samples": texts, "sample_prompts": prompts}

    def sample(step: int) -> dict[str, Any]:
        """How the model continues a few sentences."""
        samples = world.on_main(write_samples)
        for text in samples["samples"]:
            say(f"step {step}: {printable(' '.join(text.split()))}")
        return samples

    def score_core(step: int) -> dict[str, Any]:
        """How well it answers test questions: the score by which it is compared with GPT-2."""
        assert bundle is not None
        cap = settings.core_metric_max_per_task if settings.core_metric_max_per_task > 0 else None
        result = evaluate_core(choose_scorer(model, trainer.kernels, tokenizer, world), bundle, world, cap)
        line = f"step {step}: CORE {result.core:.4f}"
        say(f"{line}, on at most {cap} examples a task" if result.capped else line)
        accuracies = {label: task.accuracy for label, task in result.tasks.items()}
        return {"core": result.core, "core_capped": result.capped, "core_tasks": accuracies}

    if not len(packed.val):
        say(NOTHING_HELD_OUT)
    return [
        Evaluation("val_bpb", settings.eval_every if len(packed.val) else -1, validate),
        Evaluation("samples", settings.sample_every, sample, is_score=False),
        Evaluation("core", settings.core_metric_every if bundle else -1, score_core),
    ]


def sample_prompts(rows: Rows, tokenizer: Tokenizer) -> list[str]:
    """Text of the kind that the model learns from, which it has never seen: the first words of held-out sentences."""
    batch = rows.shuffled(0, min(25 * SAMPLES, len(rows)), seed=0)
    texts = [tokenizer.decode(row[mask]) for row, mask in zip(batch.targets, batch.mask, strict=True)]
    texts = [text.partition(tokenizer.decode([tokenizer.bos]))[0] for text in texts]  # a row's first document
    openings = [found[1] for text in texts if (found := re.search(r"[.!?]\s+(\w+(?: \w+){4}) ", text))]
    return (openings or [text[:20] for text in texts])[:SAMPLES]  # code and Chinese have no such sentences


def build(setup: Setup, world: World) -> tuple[Trainer, SupervisedSteps]:
    """As `pretrain` does it, for those who time a run or compare several."""
    model, steps = first_model(setup, world), setup.steps()
    groups = setup.plan.parameter_groups(model)
    return Run(setup.settings, world).equip(model, setup.tokenizer, groups, setup.notes(), steps), steps
