"""A run as arithmetic: what it computes, downloads, stores and sends to a bucket, and how long its stages take.

Sizes are in bytes, for a GPU's precision. They come from `run/footprint.py`, which is imported late because it loads
torch, and the scripts read this file before every stage.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nanochat.costs.quotes import load_prices
from nanochat.model.config import ModelConfig, count
from nanochat.model_flags import EVAL_TOKENS
from nanochat.run.settings import PretrainSettings, SizeSettings
from nanochat.runtime.console import require
from nanochat.runtime.hardware import recognise_gpu
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPE_GPU, RECIPE_GPUS, RECIPES
from nanochat.train.scaling import Horizon

if TYPE_CHECKING:
    from nanochat.run.footprint import Memory


DEFAULT_VOCABULARY = 32_768  # `tokenizer`'s
MOST_LAYERS = 1024
USUAL_MFU = 0.40  # large runs report 35 to 45% of the bf16 peak
# Steps between two validations, each of which holds the GPUs up as 20 steps would. In one epoch every step's loss is
# on unseen text already, so few are needed.
SPEEDRUN_EVAL_EVERY = 2000


# Assumptions about the stages besides pretraining. None has been timed on a GPU.
INSTALL_MINUTES, DOCTOR_MINUTES = 1.5, 1
COMPILE_MINUTES = 2.5  # with fetching the kernels
START_MINUTES = 1.5  # of a run whose code is in the compiler's cache: joining the ranks, and trying the kernels
DOWNLOAD_BYTES_A_SECOND, CORES_A_GPU = 100e6, 12
SFT_TOKENS = 500e6
CHAT_MINUTES = 3  # ChatCORE, the report, and loading each model to score it

# Counted in CORE's prompts: all of them, and the 500 a task that are scored during a run.
CORE_TOKENS, CAPPED_CORE_TOKENS = 158e6, 13.3e6

# CPU seconds for one shard of ClimbMix's size, from `dev/node_rates.py`. Only the merges keep to one core.
COUNTING_SECONDS, MERGING_SECONDS, PACKING_SECONDS = 11.2, 1.8, 13.7
TOKENIZER_SHARDS = 8  # that it reads

# ClimbMix. These are published, except the characters in a token, which we assume.
SHARDS, SHARD_BYTES, SHARD_CHARACTERS = 6542, 100e6, 250e6
CHARACTERS_A_TOKEN, KEPT_BY_CROPPING = 4.5, 0.65
SHARD_TOKENS = SHARD_CHARACTERS / CHARACTERS_A_TOKEN * KEPT_BY_CROPPING
# A file of Cosmopedia. Its bytes are published, and its characters follow from 28B tokens in 104 files.
COSMOPEDIA_BYTES, COSMOPEDIA_CHARACTERS = 1.17e9, 1.4e9


@dataclass(frozen=True)
class Disk:
    text: int  # which is also the download
    rows: int
    saves: int  # the newest state, the next, and one from before the decay, and the model
    finetuning: int  # what a second run then adds

    @property
    def total(self) -> int:
        return self.text + self.rows + self.saves + self.finetuning


@dataclass(frozen=True)
class Job:
    model: ModelConfig
    horizon: Horizon
    fp8: bool
    recipe: str | None = None
    recipe_mfu: float | None = None  # that gives the recipe's minutes on eight H100s, if this job takes the same steps

    @property
    def parameters(self) -> int:
        return count(self.model).parameters

    @property
    def flops(self) -> int:
        return self.horizon.flops_per_token(self.model) * self.horizon.tokens

    def memory(self, ranks: int, capacity: int, has_fp8: bool, given: int | None = None) -> "Memory":
        """On each GPU, at the device batch that `pretrain` would try first."""
        from nanochat.kernels.assembly import Sizing
        from nanochat.run.footprint import fitting_memory

        rows = math.ceil(self.horizon.batch / self.model.context / ranks)
        ceiling = RECIPES[self.recipe].device_batch_size if self.recipe else None
        sizing = Sizing(rows, self.model.context, given, ceiling)
        return fitting_memory(self.model, sizing, ranks, capacity, "delayed" if self.fp8 and has_fp8 else None)

    @property
    def save_bytes(self) -> int:
        from nanochat.run.footprint import state_bytes

        return state_bytes(self.model, 2)

    @property
    def model_bytes(self) -> int:
        from nanochat.run.footprint import model_bytes

        return model_bytes(self.model, 2)

    @property
    def mix(self) -> tuple[int, ...]:
        """The shares of ClimbMix and Cosmopedia, if it trains on both."""
        return RECIPES[self.recipe].mix if self.recipe else ()

    @property
    def text_per_shard(self) -> float:
        """Of all sources, for each shard of ClimbMix."""
        return sum(self.mix) / self.mix[0] if self.mix else 1

    @property
    def shards(self) -> int:
        """Of ClimbMix, for one epoch."""
        needed = math.ceil(self.horizon.tokens / (SHARD_TOKENS * self.text_per_shard))
        return min(SHARDS, max(needed, RECIPES[self.recipe].shards if self.recipe else 1))

    def disk(self, shards: int) -> Disk:
        files = shards + 1  # and one to validate on
        token_bytes = (2 if self.model.vocab_size <= 2**16 else 4) + 1 / 8  # and a bit for the mask
        text, rows = int(files * SHARD_BYTES), int(files * self.text_per_shard * SHARD_TOKENS * token_bytes)
        if self.mix:
            characters = shards * (self.text_per_shard - 1) * SHARD_CHARACTERS
            text += int((math.ceil(characters / COSMOPEDIA_CHARACTERS) + 1) * COSMOPEDIA_BYTES)
        return Disk(text, rows, 3 * self.save_bytes + self.model_bytes, 2 * self.save_bytes + self.model_bytes)


def gpu_hours(flops: float, peak_flops: float, mfu: float) -> float:
    return flops / (peak_flops * mfu) / 3600


def make_job(settings: SizeSettings, vocab_size: int | None = None, context: int | None = None) -> Job:
    """By `pretrain`'s own derivation. That takes the last two from the workspace."""
    job = derive(settings, vocab_size, context)
    if not settings.recipe:
        return job
    record, gpu = derive(SizeSettings(recipe=settings.recipe)), recognise_gpu(RECIPE_GPU)
    if not gpu or (job.model, job.horizon.batch, job.fp8) != (record.model, record.horizon.batch, record.fp8):
        return job
    if count(job.model).flops_per_token != RECIPES[settings.recipe].flops_per_token:
        return job
    spent = RECIPES[settings.recipe].minutes / 60 * RECIPE_GPUS
    return replace(job, recipe_mfu=gpu_hours(record.flops, gpu.peak_flops, mfu=1) / spent)


def derive(settings: SizeSettings, vocab_size: int | None = None, context: int | None = None) -> Job:
    settings = settings.with_recipe()
    require((settings.depth or 0) <= MOST_LAYERS, f"--depth can be at most {MOST_LAYERS}. Try --params and --tokens.")
    vocab_size = vocab_size or (RECIPES[settings.recipe].vocab_size if settings.recipe else DEFAULT_VOCABULARY)
    model = settings.model_config(vocab_size, context or RECIPE_CONTEXT)
    return Job(model, settings.horizon(model, model.context), settings.fp8, settings.recipe)


def text_minutes(job: Job, gpus: int) -> float:
    """Until the rows are ready. The download starts with the doctor, and each shard is packed as it arrives."""
    cores, shards = CORES_A_GPU * min(gpus, RECIPE_GPUS), job.shards * job.text_per_shard + 1
    downloading = job.disk(job.shards).text / DOWNLOAD_BYTES_A_SECOND
    tokenizer = min(shards, TOKENIZER_SHARDS) * (COUNTING_SECONDS / cores + MERGING_SECONDS)
    packing = math.ceil(shards / cores) * PACKING_SECONDS
    return max(downloading + PACKING_SECONDS, 60 * DOCTOR_MINUTES + tokenizer + packing) / 60


def stage_hours(job: Job, training_hours: float, gpus: int = RECIPE_GPUS) -> dict[str, tuple[float, str]]:
    """Each stage's hours, and their reason. Those that compute go at pretraining's own speed."""
    a_token, text = training_hours / job.horizon.tokens, text_minutes(job, gpus)
    scored = CORE_TOKENS + math.ceil(job.horizon.steps / SPEEDRUN_EVAL_EVERY) * EVAL_TOKENS
    scored += math.ceil(job.horizon.steps / PretrainSettings.core_metric_every) * CAPPED_CORE_TOKENS
    share = 1 / 2 if job.fp8 else 1 / 3  # a forward pass is a third of the FLOPs, but never in fp8
    return {
        "set-up": (
            (INSTALL_MINUTES + max(text, DOCTOR_MINUTES + COMPILE_MINUTES) + START_MINUTES) / 60,
            f"installing, checking and compiling; the text takes {text:.1f} minutes meanwhile, at 100 MB/s",
        ),
        "pretraining": (training_hours, "as above"),
        "evaluation": (
            scored * a_token * share + CHAT_MINUTES / 60,
            f"validation and CORE at {share:.0%} of training's time a token, and {CHAT_MINUTES} minutes of chat tasks",
        ),
        "SFT": (
            SFT_TOKENS * a_token + START_MINUTES / 60,
            f"{SFT_TOKENS / 1e6:.0f}M tokens, and {START_MINUTES} minutes to start",
        ),
    }


def traffic_bytes(job: Job, training_hours: float) -> tuple[int, int]:
    """What the node sends to the bucket, and what you fetch from it at the end: the base model and the chat model."""
    stages, model = stage_hours(job, training_hours), job.model_bytes
    sent = 0
    for name in ("pretraining", "SFT"):
        saves = math.ceil(stages[name][0] * 60 / PretrainSettings.save_minutes) + 1  # and one before the decay
        sent += saves * job.save_bytes + model
    return sent, 2 * model


def traffic_cost(job: Job, training_hours: float) -> float:
    """In dollars, if the node's provider charges no more for sending than a cloud does between its own regions."""
    (sent, fetched), prices = traffic_bytes(job, training_hours), load_prices().traffic
    return (sent * prices.within_a_cloud + fetched * prices.out_of_a_cloud) / 1e9
