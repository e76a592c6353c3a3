"""Count the work of a recipe's training step, as rank 0 of eight H100s would run it, on a machine with no GPU.

    .venv/bin/python -m dev.h100_step --recipe d22

It is the real loop, model and optimizer, in the code that Inductor generates for an H100, on tensors without data
and with a fake process group. Bytes, FLOPs, launches and the peak are counts; the time is an estimate from them.
"""

import argparse
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dev.fake_h100 import CountingBackend, Launch, pretend_h100, product_launch
from dev.recipe_step import RecipeStep, recipe_step
from nanochat.data.rows import Batch
from nanochat.kernels.accelerate import Kernels, accelerate, uncompiled
from nanochat.kernels.assembly import graph_breaks, make_optimizer
from nanochat.kernels.checks import TRITON_FILES, with_triton
from nanochat.kernels.choose import CHUNK_LOGITS, make_compiler
from nanochat.kernels.fp8 import DynamicScaling
from nanochat.kernels.fp8_delayed import FUSED, MEASURED_STEPS, DelayedScaling, DelayedScalingOptimizer, Scales
from nanochat.kernels.gpu_attention import torch_flash_attention
from nanochat.model.config import ARCHITECTURES, build_model, count
from nanochat.runtime.world import World
from nanochat.train.hyperparams import LearningRates, PretrainSchedule, parameter_groups
from nanochat.train.loop import train
from nanochat.train.recipes import RECIPE_GPUS, RECIPES, TUNED
from nanochat.train.sampled_softmax import SampledBatch, SampledSoftmax
from nanochat.train.scaling import SAMPLED_STEPS

# What an H100 is taken to sustain: 84% of its memory's bandwidth, and 63% of its peaks in products.
BYTES_A_SECOND, FP8_FLOPS, BF16_FLOPS = 2.8e12, 1.25e15, 0.625e15
ATTENTION_FLOPS = 0.415e15
# Two published steps, of d22 and d22-fast: the ms that those rates give for their work, and the ms that they took.
PUBLISHED = (849, 924), (401, 440)
NO_TRAFFIC = ("empty", "new_empty", "device", "_reinterpret", "detach", "_unsafe_view", "lift_fresh", "_sparse_coo")
PRODUCTS_WITH_EPILOGUE = ("squared_relu_product", "squared_relu_backward_product", "qkv_product", "head_product")


def dense(tensors: Any) -> list[Tensor]:
    return [each._values() if each.is_sparse else each for each in tree_leaves(tensors) if isinstance(each, Tensor)]


def size(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in dense(tensors))


class OperatorCounter(TorchDispatchMode):
    """Sees every operator outside Inductor's kernels, and the storages that are alive after each."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches, self.peak_bytes = launches, 0
        self.calls: Counter[str] = Counter()
        self.collective_bytes = 0
        self._alive: dict[StorageWeakRef, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # watch compiled code run, but not being compiled

    def hold(self, tensors: Any) -> int:
        """Returns the bytes that are alive."""
        self._alive = {storage: count for storage, count in self._alive.items() if not storage.expired()}
        for tensor in dense(tensors):
            if tensor.is_meta:
                self._alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return sum(self._alive.values())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        self.calls[name] += 1
        if name != "device":
            self.peak_bytes = max(self.peak_bytes, self.hold(result))
        if not function.is_view and not name.startswith(NO_TRAFFIC):
            self.launches.append(self._launch(function.namespace, name, args, result))
        return result

    def _launch(self, namespace: str, name: str, args: Any, result: Any) -> Launch:
        if namespace == "c10d":
            self.collective_bytes += max(size(args[0]), size(args[1]))
            return Launch(name)
        if "flash_attention" in name:
            return Launch(name)
        if name in ("mm", "_scaled_mm"):
            return product_launch(name, args[0], args[1], result)
        if name in PRODUCTS_WITH_EPILOGUE:  # all beyond a plain product with a bf16 output counts as outside
            a, b = args[0], args[1].t()
            plain = product_launch(f"Triton: {name}", a, b, a.new_empty(len(a), b.size(1), dtype=torch.bfloat16))
            return plain._replace(outside_bytes=size((args, result)) - plain.product_bytes)
        if namespace == "nanochat":  # every tensor once, and twice if it is both read and written
            written = size(args[0]) if name == "add_sorted_rows" else size(result)
            return Launch(f"Triton: {name}", size(args) + written)
        shape = [tuple(each.shape) for each in args if isinstance(each, Tensor)][:1]
        if name in ("embedding", "copy_"):  # one reads only the rows that it returns; the other overwrites
            return Launch(f"eager: {name} {shape}", size(result) + size(args[1] if name == "copy_" else result))
        return Launch(f"eager: {name} {shape}", size(result) if name.startswith("zero") else size((args, result)))


class MetaWorld(World):
    def to_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: torch.zeros(tensor.shape)  # a meta tensor has nothing to copy


@contextmanager
def fake_world() -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RECIPE_GPUS)
    try:
        yield MetaWorld(torch.device("meta"), 0, RECIPE_GPUS)
    finally:
        dist.destroy_process_group()


@dataclass
class StepCount:
    outside_gb: float  # moved outside products, attention and collectives
    product_gb: float
    tflop: float  # of the products
    launches: int
    peak_gb: float
    estimated_ms: float  # the longer of the two in `estimated_range`
    estimated_range: list[float]
    resident_gb: float  # weights, gradients and optimizer state
    save_gb: float  # this rank's part
    collective_gb: float  # handed to reduce-scatter and taken from all-gather
    kernels: list[dict[str, Any]]  # the heaviest first
    calls: dict[str, int]  # of each operator outside Inductor's kernels


def ms_at_those_rates(launches: list[Launch], plan: RecipeStep) -> float:
    outside = sum(launch.outside_bytes for launch in launches) / BYTES_A_SECOND
    products = sum(launch.flops / (FP8_FLOPS if launch.fp8 else BF16_FLOPS) for launch in launches)
    attention = (
        count(plan.model).attention_flops(plan.model.context) * plan.horizon.batch / RECIPE_GPUS / ATTENTION_FLOPS
    )
    return 1000 * (outside + products + attention)


def fitted_range(ms: float) -> list[float]:
    """A line through both published steps, and d22's alone, with all that the rates miss as a fixed cost.
    The two steps were timed on different nodes, so neither fit is surely the better."""
    counted, took = zip(*PUBLISHED, strict=True)
    return sorted([float(np.polyval(np.polyfit(counted, took, 1), ms)), ms + took[0] - counted[0]])


def heaviest(launches: list[Launch]) -> list[dict[str, Any]]:
    moved: Counter[str] = Counter()
    for launch in launches:
        moved[launch.name] += int(launch.outside_bytes)
    times = Counter(launch.name for launch in launches)
    return [{"name": name, "outside_gb": each / 1e9, "launches": times[name]} for name, each in moved.most_common(40)]


def count_step(
    plan: RecipeStep,
    fp8_scaling: str | None = "delayed",
    triton: bool = True,
    reduce_in_bf16: bool = False,
    code: Path | None = None,
) -> StepCount:
    backend, tokens = CountingBackend(code), np.zeros((plan.rows, plan.model.context), np.int64)
    batch, rows = Batch(tokens, tokens, tokens == 0), plan.device_batch_size
    schedule, classes = PretrainSchedule(plan.horizon.steps), plan.horizon.classes
    sampled = [SampledBatch(batch, SampledSoftmax(plan.model.vocab_size, classes), 0, 0)] if classes else []
    kernels = Kernels(torch_flash_attention, chunk_logits=CHUNK_LOGITS["cuda"], compile=make_compiler(backend.compile))
    with pretend_h100(), fake_world() as world:
        with world.device:
            model = build_model(plan.model)
        if fp8_scaling == "delayed":
            kernels = replace(kernels, fp8=DelayedScaling(Scales(model, world), tuple(FUSED)))
            kernels = with_triton(kernels, TRITON_FILES if triton else ())
        elif fp8_scaling:
            kernels = replace(kernels, fp8=DynamicScaling())
        groups = parameter_groups(model, LearningRates(), plan.horizon.batch_scale, plan.horizon.decay_scale)
        eager = replace(kernels, compile=uncompiled)  # without data, compiled updates cannot be checked
        optimizer = make_optimizer(groups, world, torch.bfloat16, eager, reduce_in_bf16)
        optimizer.compile = kernels.compile
        if isinstance(optimizer, DelayedScalingOptimizer):
            optimizer.has_history = True
        fast, times, peaks = accelerate(model, kernels), [], []
        for step, each in enumerate([batch] * 2 + sampled * 2, MEASURED_STEPS):  # the first of a kind compiles
            backend.launches.clear()
            counter = OperatorCounter(backend.launches)
            resident = counter.hold([(b.weights, b.gradients, b.master, b.moments) for b in optimizer.buckets])
            with counter:
                list(train(fast, optimizer, {step: each}.__getitem__, schedule, range(step, step + 1), world, rows))
            times.append(ms_at_those_rates(backend.launches, plan))
            peaks.append(counter.peak_bytes)
    assert not graph_breaks(), f"a real run would refuse this code, which is compiled only in part: {graph_breaks()}"
    launches = backend.launches  # with a sampled softmax, of a step that has it. The time and the peak are the run's
    estimates = fitted_range(times[1] + SAMPLED_STEPS * (times[-1] - times[1]))
    return StepCount(
        outside_gb=sum(launch.outside_bytes for launch in launches) / 1e9,
        product_gb=sum(launch.product_bytes for launch in launches) / 1e9,
        tflop=sum(launch.flops for launch in launches) / 1e12,
        launches=len(launches),
        peak_gb=max(peaks[1], peaks[-1]) / 1e9,
        estimated_ms=estimates[1],
        estimated_range=estimates,
        resident_gb=resident / 1e9,
        save_gb=sum(piece.tensor.nbytes for piece in optimizer.pieces()) / 1e9,
        collective_gb=counter.collective_bytes / 1e9,
        kernels=heaviest(launches),
        calls=dict(counter.calls),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.h100_step", description=__doc__.splitlines()[0])
    parser.add_argument("--recipe", choices=RECIPES, default="d22")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="gpt")
    parser.add_argument("--tuned", action="store_true", help="as `pretrain --tuned`")
    parser.add_argument("--fp8-scaling", choices=["delayed", "dynamic"], default="delayed")
    parser.add_argument("--no-fp8", action="store_true", help="in bf16 alone")
    parser.add_argument("--no-triton", action="store_true", help="as if our Triton kernels were refused")
    parser.add_argument("--reduce-in-bf16", action="store_true")
    parser.add_argument("--device-batch-size", type=int, help="default: the recipe's")
    parser.add_argument("--json", type=Path, help="also write the result to this file")
    parser.add_argument("--code", type=Path, help="keep Inductor's generated code in this folder")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try this tool")
    flags = parser.parse_args()
    if not find_spec("triton"):
        parser.error("this needs Triton, which `bash runs/setup.sh --all` installs on Linux.")
    warnings.filterwarnings("ignore", message="dynamo_pgo")
    plan = recipe_step(flags.recipe, flags.toy, (TUNED if flags.tuned else {}) | {"architecture": flags.architecture})
    plan = replace(plan, device_batch_size=flags.device_batch_size or plan.device_batch_size)
    scaling = None if flags.no_fp8 else flags.fp8_scaling
    result = count_step(plan, scaling, not flags.no_triton, flags.reduce_in_bf16, flags.code)
    for kernel in result.kernels[:20]:
        print(f"{kernel['outside_gb']:6.1f} GB {kernel['launches']:4} x {kernel['name'][:100]}")
    for name, figure in asdict(result).items():
        if name not in ("kernels", "calls", "estimated_ms", "estimated_range"):
            print(f"{name}: {round(figure, 2):,}")
    ms = " to ".join(f"{each:.0f}" for each in result.estimated_range)
    minutes = " to ".join(f"{plan.horizon.steps * each / 60_000:.0f}" for each in result.estimated_range)
    print(f"By estimate, a step takes {ms} ms, and all {plan.horizon.steps:,} take {minutes} minutes.")
    if flags.json:
        flags.json.write_text(json.dumps({"version": 1, "recipe": flags.recipe, **asdict(result)}, indent=1) + "\n")


if __name__ == "__main__":
    main()
