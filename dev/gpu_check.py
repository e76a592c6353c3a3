"""Check each kernel against its plain twin, compare fp8 training with bf16, and time real recipe steps.

Each part runs in a process of its own, since a CUDA error spoils the process that meets it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from dev.peer import ask_peer
from nanochat.data.batches import Batch
from nanochat.kernels.choose import TOLERANCE, attention_candidates, choose_kernels, require_agreement
from nanochat.kernels.cuda_graph import try_fixed_step
from nanochat.model.cache import KVCache
from nanochat.model.config import ModelConfig
from nanochat.model.gpt import GPT
from nanochat.model.kernels import uncompiled
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.files import write_text
from nanochat.runtime.hardware import choose_device, choose_dtype, peak_flops, peak_memory
from nanochat.runtime.world import Wait, World
from nanochat.train.groups import Rates, parameter_groups
from nanochat.train.loop import train
from nanochat.train.microbatch_size import Sizing
from nanochat.train.recipes import RECIPE_CONTEXT, RECIPES
from nanochat.train.scaling import derive_horizon
from nanochat.train.schedule import PretrainSchedule
from nanochat.train.tuning import Tuner

Report = dict[str, Any]
RANKS, TOTAL_SECONDS = 8, 470


class OneOfEight(World):
    """Rank 0 with nobody to talk to: the memory and the work are a real rank's, and nothing is sent."""

    def _start(self, collective: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> Wait:
        return lambda: None

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size


def learnable_rows(rows: int, config: ModelConfig, step: int) -> Batch:
    """Each row counts upwards with a stride of its own, which takes attention to work out."""
    random = np.random.RandomState(step)
    starts, strides = random.randint(config.vocab_size, size=(rows, 1)), random.randint(1, 9, size=(rows, 1))
    tokens = (starts + strides * np.arange(config.context + 1)) % config.vocab_size
    return Batch(tokens[:, :-1], tokens[:, 1:], np.ones((rows, config.context), dtype=bool))


def new_model(config: ModelConfig, device: torch.device) -> GPT:
    with device:
        return GPT(config).initialize(0)


def check_kernels(device: torch.device, toy: bool) -> Report:
    world, dtype = World(device), choose_dtype(device, None)
    kernels = choose_kernels(world, dtype, 128, fp8=True, compile=not toy, rivals=True)
    report: Report = {name: name in kernels.attentions for name in attention_candidates(device, dtype)}
    report |= {"fp8": kernels.fp8, "loss": bool(kernels.chunk_logits), "compile": kernels.compile is not uncompiled}
    model = new_model(ModelConfig.from_depth(2, vocab_size=512, context=256), device).requires_grad_(False)
    for weight in model.parameters():  # so that attention, which starts switched off, counts
        weight.data = (weight + 0.05 * torch.randn_like(weight)).to(dtype if weight.ndim == 2 else torch.float32)
    cache, tokens = KVCache.empty(model.config, 2, 256, device, dtype), torch.arange(400, device=device).view(2, 200)
    report["fixed-shape decoding"] = try_fixed_step(model, cache, uncompiled) is not None
    pieces = [model(piece, kernels.for_inference(), cache) for piece in tokens.split([150, 49, 1], dim=1)]
    require_agreement(torch.cat(pieces, dim=1), model(tokens), TOLERANCE[dtype])
    return report | {"cache": True}


def compare_curves(device: torch.device, toy: bool) -> Report:
    """Uncompiled, to save minutes: `time_recipe` runs the compiled code."""
    config = ModelConfig.from_depth(2 if toy else 4, vocab_size=128 if toy else 1024, context=16 if toy else 512)
    world, steps, rows, curves = World(device), 4 if toy else 200, 1 if toy else 16, {}
    kernels = choose_kernels(world, torch.bfloat16, config.head_dim, fp8=True)
    for name, fp8 in {"bf16": False, "fp8": True}.items():
        model = new_model(config, device)
        optimizer = ShardedOptimizer(parameter_groups(model, Rates(), 0.5), world, torch.bfloat16)
        variant, batches = replace(kernels, fp8=fp8 and kernels.fp8), partial(learnable_rows, rows, config)
        updates = train(model, optimizer, batches, PretrainSchedule(steps), range(steps), world, variant, rows)
        curves[name] = [round(float(update.loss), 4) for update in updates if update]
    ends = {name: float(np.mean(curve[-10:])) for name, curve in curves.items()}
    agree = abs(ends["fp8"] - ends["bf16"]) < 0.02 * curves["bf16"][0]
    return {"fp8_ran": kernels.fp8, "final_losses": ends, "agree": agree, "curves": curves}


def time_recipe(name: str, device: torch.device, toy: bool) -> Report:
    """One rank's steps, with the kernels and the device batch that a real run would choose."""
    recipe, world, dtype = RECIPES[name], OneOfEight(device, 0, RANKS), choose_dtype(device, None)
    shape = {key: value for key, value in recipe.flags.items() if key in ("depth", "norm_scales", "mlp_width")}
    config = ModelConfig.from_depth(**shape, vocab_size=recipe.vocab_size, context=RECIPE_CONTEXT)
    horizon = derive_horizon(config, 64, config.context, ratio=recipe.flags["target_param_data_ratio"])
    rows = horizon.batch // config.context
    if toy:
        config, rows = ModelConfig.from_depth(1, vocab_size=128, context=16), RANKS
    model = new_model(config, device)
    optimizer = ShardedOptimizer(parameter_groups(model, Rates(), horizon.batch_scale), world, dtype)
    kernels = choose_kernels(world, dtype, config.head_dim, fp8=True, compile=not toy, rivals=True)
    with tempfile.TemporaryDirectory() as folder:
        sizing = Sizing(rows // RANKS, config.context, ceiling=recipe.device_batch_size)
        file = Path(folder) / "kernels.json"
        size, kernels = Tuner(model, optimizer, world, sizing, file).tune(kernels, keep_fp8=True)
        choice = json.loads(file.read_text())
    optimizer.compile, batch, ends = kernels.compile, learnable_rows(rows, config, 0), []
    for update in train(
        model, optimizer, lambda t: batch, PretrainSchedule(horizon.steps), range(8), world, kernels, size
    ):
        if update:
            assert update.loss.isfinite(), "the loss is not finite"  # which also waits for the step
            ends.append(time.perf_counter())
    seconds, peak = median(np.diff(ends[1:]).tolist()), peak_flops(device)
    speed = rows * config.context / RANKS / seconds
    return {
        "step_seconds": seconds,
        "tokens_per_second": speed,
        "mfu": peak and speed * config.flops_per_token / peak,
        "projected_minutes_on_eight": horizon.steps * seconds / 60,  # a floor: it leaves out communication
        "device_batch_size": size,
        "peak_memory": peak_memory(device),
        "kernels": choice | {"fp8": kernels.fp8, "compiled": kernels.compile is not uncompiled},
    }


PARTS: dict[str, Callable[[torch.device, bool], Report]] = {
    "kernels": check_kernels,
    "curves": compare_curves,
    "d22": partial(time_recipe, "d22"),
    "d24": partial(time_recipe, "d24"),
}


def run_part(part: str, flags: argparse.Namespace, seconds: float) -> Report:
    began = time.monotonic()
    try:
        if part == "peer":
            report = ask_peer(flags.peer, "recipe_step", {"toy": flags.toy}, timeout=seconds)
        else:
            arguments = [sys.executable, "-m", "dev.gpu_check", "--here", part, *["--toy"] * flags.toy]
            result = subprocess.run(arguments, capture_output=True, text=True, timeout=seconds)
            report = {"error": f"exit code {result.returncode}"}
            if result.returncode == 0:
                report = json.loads(result.stdout.splitlines()[-1])
            report["log"] = result.stderr[-4000:]
    except Exception:
        report = {"error": traceback.format_exc(limit=0)[-4000:]}
    return report | {"seconds": round(time.monotonic() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev/gpu_check.sh", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "peer"], help="default: kernels, curves and d22")
    parser.add_argument("--peer", type=Path, help="a checkout of karpathy/nanochat, to time its d24 beside ours")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), help="where to write the result")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for a machine without a GPU")
    parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.here:
        print(json.dumps(PARTS[flags.here](choose_device(None), flags.toy)))
        return
    if not (flags.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU. Use a build that suits the driver, or try --toy.")
    parts = flags.parts or ["kernels", "curves", "d22", *["peer"] * bool(flags.peer)]
    if "peer" in parts and not flags.peer:
        parser.error("the part `peer` needs --peer PATH.")

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    report: Report = {"version": 1, "torch": torch.__version__, "gpu": gpu, "toy": flags.toy, "parts": {}}
    deadline = time.monotonic() + TOTAL_SECONDS
    for index, part in enumerate(parts):
        left = deadline - time.monotonic() - 30 * (len(parts) - 1 - index)  # one that hangs leaves the rest a little
        report["parts"][part] = result = run_part(part, flags, max(1, left))
        write_text(flags.json, json.dumps(report, indent=1) + "\n")
        print(part, {key: value for key, value in result.items() if key not in ("log", "curves")}, flush=True)
    print(f"Wrote {flags.json}.")
    sys.exit(any("error" in result or result.get("agree") is False for result in report["parts"].values()))


if __name__ == "__main__":
    main()
