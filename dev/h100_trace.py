"""Trace and size a recipe's training step as rank 0 of eight H100s would run it, on a machine with no GPU.

    .venv/bin/python -m dev.h100_trace --recipe d22

It is the real loop, model and optimizer, in bf16 with fp8 and torch's flash attention. The tensors are shapes
without data, and the process group is fake. "Compiled" means traced by torch.compile and split into a
forward and a backward pass by inductor's own partitioner, which decides what is kept in memory between them.
No kernel is generated, so temporaries that inductor would fuse away still count: the figure errs high.
"""

import importlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanochat.cli.verbs import parse_flags
from nanochat.data.batches import Batch
from nanochat.kernels.choose import CHUNK_LOGITS
from nanochat.kernels.flash import torch_flash_attention
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels, make_compiler, uncompiled
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.world import World
from nanochat.train.groups import parameter_groups
from nanochat.train.hyperparams import Plan
from nanochat.train.loop import train
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPES

RANKS = 8


@dataclass
class Trace:
    peak_bytes: int = 0
    resident_bytes: int = 0  # weights, gradients and optimizer state
    state_bytes: int = 0  # this rank's part of a save
    calls: Counter[str] = field(default_factory=Counter)
    traffic: Counter[str] = field(default_factory=Counter)  # bytes of the full buffers


class Recorder(TorchDispatchMode):
    """Sees every operator. Counts them, and the bytes of the storages that are alive after each."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.alive: dict[StorageWeakRef, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # watch compiled code run, but not being compiled

    def hold(self, tensors: Any) -> int:
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, Tensor):
                self.alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return sum(self.alive.values())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        self.trace.calls[name] += 1
        if "reduce_scatter" in name or "allgather" in name:
            self.trace.traffic[name] += max(args[0].nbytes, args[1].nbytes)
        if name != "device":
            self.trace.peak_bytes = max(self.trace.peak_bytes, self.hold(result))
        return result


@contextmanager
def fake_world() -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        yield World(torch.device("meta"), 0, RANKS)
    finally:
        dist.destroy_process_group()


def recipe_plan(recipe: str) -> Plan:
    config = parse_flags("pretrain", ["--recipe", recipe]).resolved()
    return Plan.derive(config, config.model_config(RECIPES[recipe].vocab_size, RECIPE_CONTEXT), RECIPE_CONTEXT)


def trace_step(recipe: str, compiled: bool, reduce_in_bf16: bool = False) -> Trace:
    plan, trace = recipe_plan(recipe), Trace()
    compiler = make_compiler("aot_eager_decomp_partition") if compiled else uncompiled
    kernels = Kernels(torch_flash_attention, fp8=True, chunk_logits=CHUNK_LOGITS["cuda"], compile=compiler)
    tokens = np.zeros((plan.horizon.batch // RECIPE_CONTEXT, RECIPE_CONTEXT), dtype=np.int64)
    batch = Batch(tokens, tokens, tokens == 0)
    with fake_world() as world:
        with world.device:
            model = GPT(plan.model)
        groups = parameter_groups(model, plan.rates, plan.horizon.batch_scale, plan.horizon.decay_scale)
        optimizer = ShardedOptimizer(groups, world, torch.bfloat16, reduce_in_bf16)
        optimizer.compile = compiler
        recorder = Recorder(trace)
        trace.resident_bytes = recorder.hold([(b.weights, b.gradients, b.master, b.moments) for b in optimizer.buckets])
        trace.state_bytes = sum(piece.tensor.nbytes for piece in optimizer.pieces())
        size = RECIPES[recipe].device_batch_size
        partitioner: Any = importlib.import_module("torch._functorch.config")
        with recorder, partitioner.patch(aggressive_recomputation=False):  # `choose.py` turns it on for a CPU
            list(train(model, optimizer, lambda step: batch, plan.schedule, range(1), world, kernels, size))
    return trace


def main(recipe: str = "d22", reduce_in_bf16: bool = False) -> None:
    for compiled in (False, True):
        trace = trace_step(recipe, compiled, reduce_in_bf16)
        print(f"{'compiled' if compiled else 'eager'}: peak {trace.peak_bytes / 1e9:.1f} GB")
    print(f"of which weights, gradients and optimizer state: {trace.resident_bytes / 1e9:.1f} GB")
    print(f"rank 0's part of a save: {trace.state_bytes / 1e9:.2f} GB")
    for name, count in trace.traffic.items():
        print(f"{name}: {count / 1e9:.2f} GB a step in {trace.calls[name]} calls")


if __name__ == "__main__":
    tyro.cli(main)
