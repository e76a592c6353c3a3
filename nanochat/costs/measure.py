"""`nanochat plan --measure`: `pretrain` itself builds the run, on made-up rows, and we time a few of its steps."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch

from nanochat.costs.job import Job
from nanochat.costs.planner import Estimate, Input
from nanochat.costs.quotes import load_prices
from nanochat.data.rows import Batch, PackedCorpus, Rows
from nanochat.run.opening import training_dtype, training_machine
from nanochat.run.settings import PretrainSettings
from nanochat.run.timing import build_scratch, time_steps
from nanochat.runtime.console import rounded, say, size, span
from nanochat.runtime.hardware import peak_memory, recognise_gpu
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.hyperparams import Plan
from nanochat.train.pretrain import Setup


class SyntheticRows(Rows):
    """Random tokens, the low ones most often, as in text. What they say has no bearing on the time."""

    def __init__(self, count: int, context: int, vocab_size: int) -> None:
        self.count, self.context, self.vocab_size = min(count, 2**62), context, vocab_size

    def __len__(self) -> int:
        return self.count

    def read(self, indices: np.ndarray) -> Batch:
        chances = np.random.default_rng(indices[0]).random((len(indices), self.context + 1))
        tokens = (self.vocab_size**chances).astype(np.int64) - 1
        return Batch(tokens[:, :-1], tokens[:, 1:], np.ones((len(indices), self.context), dtype=bool))


def measure(flags: Any, job: Job, estimate: Estimate) -> World:
    """`flags` are `plan`'s. Each that `pretrain` also has is handed on. Returns what it was measured on."""
    shared = {
        field.name: getattr(flags, field.name) for field in fields(PretrainSettings) if hasattr(flags, field.name)
    }
    settings, model = PretrainSettings(**shared).resolved(), job.model
    plan = Plan.derive(settings, model, model.context)
    rows = SyntheticRows(job.horizon.tokens // model.context, model.context, model.vocab_size)
    tokenizer = Tokenizer([bytes([byte]) for byte in range(256)])  # a run wants one, but only to save it
    with training_machine(settings) as world:
        dtype = training_dtype(settings, world, model)
        setup = Setup(settings, None, tokenizer, PackedCorpus(rows, rows, False, ""), plan, dtype)
        trainer, steps = build_scratch(setup, world)
        say(f"Timing steps for about {flags.measure_seconds:g} s.")
        timing, device = time_steps(trainer, steps, flags.measure_seconds), world.device

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    seconds, gpu = timing.step_seconds, recognise_gpu(name)
    reason = f"the mean of {timing.steps_timed} on {world.size} x {name}"
    estimate.inputs["step_seconds"] = Input(seconds, f"{rounded(seconds)} s", "measured", reason)
    if gpu:
        mfu = job.flops / job.horizon.steps / seconds / (world.size * gpu.peak_flops)
        estimate.inputs["mfu"] = Input(mfu, f"{mfu:.1%}", "measured", f"of the published {gpu.tflops:g} TFLOP/s")
    hours = job.horizon.steps * seconds / 3600
    estimate.add("hours", hours, f"steps x a step: {span(hours)}")
    estimate.add("gpu_hours", hours * world.size, "hours x ranks")
    estimate.charge(flags.price, load_prices().of(gpu.name) if gpu else [])
    estimate.add("device_batch_size", trainer.device_batch_size, "rows at once")
    if peak := peak_memory(device):
        estimate.add("memory", peak, "measured: the most that a rank held", size)
    return world
