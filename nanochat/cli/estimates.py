"""What `plan` and `doctor` share: a job from the flags, and the ways they show a result."""

from collections.abc import Sequence
from dataclasses import replace

from nanochat.cli.size_flags import SizeSettings
from nanochat.costs.job import Job, gpu_hours
from nanochat.runtime.errors import require
from nanochat.runtime.peaks import recognise_gpu
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPE_GPU, RECIPE_GPUS, RECIPES

DEFAULT_VOCABULARY = 32_768  # `tokenizer`'s
MOST_LAYERS = 1024


def make_job(flags: SizeSettings, vocab_size: int | None = None, context: int | None = None) -> Job:
    """By `pretrain`'s own derivation. That takes the last two from the workspace."""
    job = derive(flags, vocab_size, context)
    if not flags.recipe:
        return job
    record, gpu = derive(SizeSettings(recipe=flags.recipe)), recognise_gpu(RECIPE_GPU)
    if not gpu or (job.model, job.horizon.batch, job.fp8) != (record.model, record.horizon.batch, record.fp8):
        return job
    spent = RECIPES[flags.recipe].minutes / 60 * RECIPE_GPUS
    return replace(job, published_mfu=gpu_hours(record.flops, gpu.peak_flops, mfu=1) / spent)


def derive(flags: SizeSettings, vocab_size: int | None = None, context: int | None = None) -> Job:
    flags = flags.with_recipe()
    require((flags.depth or 0) <= MOST_LAYERS, f"--depth can be at most {MOST_LAYERS}. Try --params and --tokens.")
    vocab_size = vocab_size or (RECIPES[flags.recipe].vocab_size if flags.recipe else DEFAULT_VOCABULARY)
    model = flags.model_config(vocab_size, context or RECIPE_CONTEXT)
    return Job(model, flags.horizon(model, model.context), flags.fp8, flags.recipe)


def print_section(title: str, rows: Sequence[Sequence[str]]) -> None:
    """In columns, and never wrapped: a figure stays on one line with its reason."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    print(title, *(f"  {line}".rstrip() for line in lines), "", sep="\n")
