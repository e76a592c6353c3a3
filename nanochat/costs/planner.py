"""What a run will take and cost, before anything is rented.

    FLOPs = FLOPs a token x tokens        GPU-hours = FLOPs / (peak x utilisation) / 3,600

The counts are exact. The time is as good as the utilisation, so each input says where it comes from.
Only --measure loads torch.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal

from nanochat.costs.estimate import Estimate, Input
from nanochat.costs.job import CHARACTERS_A_TOKEN, KEPT_BY_CROPPING, MOST_LAYERS, USUAL_MFU, Job, gpu_hours, make_job
from nanochat.costs.memory import fitting_memory, lora_memory
from nanochat.costs.prices import load_prices
from nanochat.costs.units import dollars, read_count, read_gpu, span
from nanochat.costs.whole_run import add_commands, add_whole_bill
from nanochat.runtime.console import size
from nanochat.runtime.errors import require
from nanochat.runtime.files import require_writable
from nanochat.runtime.peaks import GpuModel
from nanochat.runtime.settings import DeviceSettings, flag, require_positive
from nanochat.train.microbatch_size import HEADROOM
from nanochat.train.recipes import RECIPE_GPU, RECIPE_GPUS, RECIPES
from nanochat.train.size_settings import DERIVED_FLAGS, SHAPE_FLAGS, SizeSettings

SIZE_FLAGS = tuple(field.name for field in fields(SizeSettings))


@dataclass(frozen=True, kw_only=True)
class PlanSettings(DeviceSettings, SizeSettings):
    vocab_size: int | None = None
    """The tokenizer's: the recipe's, or 32768."""
    max_seq_len: int | None = None
    """The context: 2048."""
    device_batch_size: int | None = None
    """The most rows that a rank takes at once. By default what fits."""
    lora_rank: int | None = None
    """Also count the memory that `sft --lora-rank` needs for this model."""
    params: str | None = None
    """Estimate any model of so many parameters, as 7e9 or 7B, by 6ND."""
    active_params: str | None = None
    """Of those, how many a token passes through, if the model is sparse."""
    tokens: str | None = None
    """Train on so many tokens, as 2e12 or 2T."""
    budget: float | None = None
    """Find the deepest compute-optimal model that so many dollars buy."""
    hours: float | None = None
    """Find the deepest compute-optimal model that fits the GPUs and takes so long, with all its stages."""
    gpu: str | None = None
    """H100 (the SXM one, and the default), H100-PCIe, H100-NVL, H200, A100, B200, L40S, RTX-4090 and so on."""
    gpus: int | None = None
    """How many: 8."""
    mfu: float | None = None
    """Utilisation, as a fraction of the bf16 peak even with fp8: a recipe's published one, or 0.4."""
    price: float | None = None
    """Dollars a GPU-hour, in place of the listed prices."""
    measure: bool = False
    """Time a few real steps on this machine, as `pretrain` would take them, and plan by that."""
    measure_seconds: float = 15.0
    """For about so long, after compiling."""
    no_compile: bool = False
    """Measure without torch.compile."""
    reduce_in_bf16: bool = False
    """Measure with gradients summed in bf16."""
    json: Path | None = None
    """Write the figures to this file as well."""

    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None and getattr(self, name) is not False]

    def words(self, *names: str) -> list[str]:
        """Those of the named flags that were given, as they are typed."""
        values = {flag(name): getattr(self, name) for name in self.given(*names)}
        return [word for name, value in values.items() for word in ([name] if value is True else [name, str(value)])]

    def check(self) -> None:
        require_positive(self, "vocab_size", "max_seq_len", "device_batch_size", "budget", "gpus", "price")
        require_positive(self, "measure_seconds", "hours", "lora_rank")
        require(self.mfu is None or 0.001 <= self.mfu <= 1, f"--mfu is a fraction, such as 0.4, not {self.mfu}.")
        require(self.params is None or self.tokens is not None, "--params needs --tokens, as in --tokens 2T.")
        require(self.active_params is None or self.params is not None, "--active-params needs --params.")
        clashes = {
            "params": (
                *SIZE_FLAGS,
                "vocab_size",
                "max_seq_len",
                "device_batch_size",
                "budget",
                "hours",
                "measure",
                "lora_rank",
            ),
            "budget": ("recipe", "depth", "tokens", "num_iterations", "target_flops", "measure"),
            "hours": ("recipe", "depth", "tokens", "num_iterations", "target_flops", "measure"),
            "tokens": [name for name in DERIVED_FLAGS if name != "total_batch_size"],
            "measure": ("gpu", "gpus", "mfu", "lora_rank"),
        }
        for name in self.given(*clashes):
            for other in self.given(*clashes[name]):
                require(False, f"{flag(name)} and {flag(other)} do not go together. Leave one out.")
        for name in self.given("device_type", "dtype", "no_compile", "reduce_in_bf16"):
            require(self.measure, f"{flag(name)} matters only to a measurement. Add --measure, or leave it out.")
        require_writable(self.json, "--json")


def make_estimate(settings: PlanSettings) -> Estimate:
    settings.check()
    if settings.params is not None:
        return any_model(settings)
    settings = with_length(deepest(settings) if settings.budget or settings.hours else settings)
    job = job_of(settings)
    if settings.measure:
        from nanochat.costs.measure import measure

        estimate = Estimate()
        estimate.count(job)
        measure(settings, job, estimate)
    else:
        estimate = our_model(settings)
    gpus = round(estimate.figures["gpu_hours"] / estimate.figures["hours"])
    add_whole_bill(estimate, job, gpus)
    run_flags = settings.words(*SIZE_FLAGS, "device_batch_size", "no_compile", "reduce_in_bf16")
    add_commands(estimate, job, gpus, run_flags, settings.words("device_type", "dtype"))
    return estimate


def job_of(settings: PlanSettings) -> Job:
    return make_job(settings, settings.vocab_size, settings.max_seq_len)


def with_length(settings: PlanSettings) -> PlanSettings:
    """With nothing said of the model, we plan the speedrun's. --tokens becomes a number of steps."""
    if settings.given("recipe", *SHAPE_FLAGS) in ([], ["architecture"]):
        settings = replace(settings, recipe="d22")
    if settings.tokens is None:
        return settings
    steps = round(read_count(settings.tokens, "--tokens") / job_of(settings).horizon.batch)
    return replace(settings, num_iterations=max(1, steps))


def any_model(settings: PlanSettings) -> Estimate:
    parameters, tokens = read_count(settings.params or "", "--params"), read_count(settings.tokens or "", "--tokens")
    active = parameters if settings.active_params is None else read_count(settings.active_params, "--active-params")
    require(active <= parameters, "--active-params cannot be more than --params.")
    estimate = Estimate()
    estimate.add("parameters", round(parameters), "given")
    estimate.add("active_parameters", round(active), "N: those that each token passes through")
    estimate.add("tokens", round(tokens), "D")
    estimate.add("flops", 6 * active * tokens, "6ND: a multiply and an add going forward, twice that going back")
    rent(settings, estimate, None)
    return estimate


def our_model(settings: PlanSettings) -> Estimate:
    job, estimate = job_of(settings), Estimate()
    estimate.count(job)
    gpu, gpus = rent(settings, estimate, job)
    fp8 = job.fp8 and gpu.fp8
    memory = fitting_memory(job, gpus, gpu.memory_bytes, fp8, settings.device_batch_size)
    estimate.add("device_batch_size", memory.rows, f"rows at once, compiled, in {'fp8' if fp8 else 'bf16'}")
    parts = f"{size(memory.resident)} of weights, gradients and optimizer, {size(memory.step)} for a micro-batch"
    estimate.add("memory", memory.total, f"estimated, of a GPU's {size(gpu.memory_bytes)}: {parts}", size)
    estimate.figures["fits"] = memory.fits(gpu.memory_bytes)
    if not estimate.figures["fits"]:
        lower = "--device-batch-size" if memory.rows > 1 else "--depth"
        estimate.remarks.append(f"By estimate this does not fit the {gpu.name}. Lower {lower}, or take a larger --gpu.")
    if settings.lora_rank:
        needed = lora_memory(job.model, settings.lora_rank).total + HEADROOM
        estimate.add(
            "lora_memory", needed, f"estimated, to fine-tune on one GPU; {size(HEADROOM)} of it is spare", size
        )
    disk = job.disk(job.shards)
    estimate.add("download", disk.text, f"estimated: {job.shards:,} shards of ClimbMix, and one to validate on", size)
    parts = f"{size(disk.rows)} of rows, {size(disk.saves)} of saves, {size(disk.finetuning)} to fine-tune"
    estimate.add("disk", disk.total, f"estimated: the download, {parts}", size)
    reason = f"for the download; cropping keeps a published {KEPT_BY_CROPPING:.0%} of the tokens"
    estimate.inputs["characters_per_token"] = Input(CHARACTERS_A_TOKEN, f"{CHARACTERS_A_TOKEN}", "assumed", reason)
    if job.model.is_standard:
        estimate.remarks.append(f"{job.model.architecture} learns a little less than gpt would: see docs/models.md.")
    if settings.budget:
        estimate.remarks.append(f"{dollars(settings.budget)} buys --depth {job.model.depth}.")
    if settings.hours:
        estimate.remarks.append(f"{settings.hours:g} hours are enough for --depth {job.model.depth}.")
    return estimate


def utilisation(settings: PlanSettings, gpu: GpuModel, gpus: int, job: Job | None) -> Input:
    mfu, reason = USUAL_MFU, "of the peak; large runs report 35 to 45%"
    basis: Literal["published", "assumed"] = "assumed"
    if settings.mfu:
        mfu, reason = settings.mfu, "of the peak, from --mfu"
    elif job and job.recipe and job.published_mfu and gpu.name in (RECIPE_GPU, "H200"):  # the same chip
        mfu, minutes = job.published_mfu, RECIPES[job.recipe].minutes
        basis = "published" if (gpu.name, gpus) == (RECIPE_GPU, RECIPE_GPUS) else "assumed"
        reason = f"of the peak: other people's code ran {job.recipe} in {minutes:g} minutes on 8 x {RECIPE_GPU}"
    return Input(mfu, f"{mfu:.1%}", basis, reason)


def rent(settings: PlanSettings, estimate: Estimate, job: Job | None) -> tuple[GpuModel, int]:
    """From FLOPs to hours and dollars, on GPUs that we know only by their peak."""
    gpu, gpus = read_gpu(settings.gpu or RECIPE_GPU), settings.gpus or RECIPE_GPUS
    estimate.inputs["peak"] = Input(gpu.peak_flops, f"{gpu.tflops:g} TFLOP/s", "published", f"{gpu.name}, dense bf16")
    estimate.inputs["mfu"] = mfu = utilisation(settings, gpu, gpus, job)
    estimate.inputs["gpus"] = Input(gpus, f"{gpus:,}", "assumed", "each as well used, however many there are")
    total = gpu_hours(estimate.figures["flops"], gpu.peak_flops, mfu.value)
    estimate.add("gpu_hours", total, "FLOPs / (peak x utilisation) / 3,600")
    estimate.add("hours", total / gpus, f"GPU-hours / GPUs: {span(total / gpus)}")
    estimate.charge(settings.price, load_prices().of(gpu.name))
    return gpu, gpus


def deepest(settings: PlanSettings) -> PlanSettings:
    """Each depth trains for its own compute-optimal number of tokens, so the cost rises with depth."""

    def cost(depth: int) -> float:
        estimate = Estimate()
        estimate.count(job := job_of(replace(settings, depth=depth)))
        rent(settings, estimate, job)
        require(estimate.figures["cost"] is not None, f"--budget needs --price: none is listed for {settings.gpu}.")
        return estimate.figures["cost"]

    def hours(depth: int) -> float:
        estimate = our_model(sized := replace(settings, depth=depth))
        add_whole_bill(estimate, job_of(sized), settings.gpus or RECIPE_GPUS)
        return estimate.figures["whole_hours"] if estimate.figures["fits"] else math.inf

    depth = MOST_LAYERS
    if settings.budget:
        depth = bisect_right(range(1, depth + 1), settings.budget, key=cost)
        require(depth, f"--budget {settings.budget:g} buys nothing: depth 1 costs ${cost(1):.2g}.")
    if settings.hours:
        depth = bisect_right(range(1, depth + 1), settings.hours, key=hours)
        require(depth, f"--hours {settings.hours:g} is too short: depth 1 takes {hours(1):.2g}, with its set-up.")
    return replace(settings, depth=depth)
