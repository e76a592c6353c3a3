"""Time each stage on this machine's best device, alone or in alternation with karpathy/nanochat and llama.cpp.

    .venv/bin/python dev/bench.py --text SHARDS --bundle EVAL_BUNDLE --peer CHECKOUT --llama-bench PROGRAM

Run nothing else meanwhile. docs/benchmarks.md has the method and the figures.
"""

import json
import os
import platform
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

import tyro

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from nanochat.runtime.hardware import settle_threads  # noqa: E402

# Our threads behave as they do under our commands. The peers inherit none of that.
USERS_VARIABLES = set(os.environ)
settle_threads()
import torch  # noqa: E402

for variable in set(os.environ) - USERS_VARIABLES:
    del os.environ[variable]

from dev.bench_llama import LlamaBench  # noqa: E402
from dev.bench_stages import Bench  # noqa: E402
from dev.peer import Report  # noqa: E402
from nanochat.kernels.tuner import seconds  # noqa: E402
from nanochat.model.config import count  # noqa: E402
from nanochat.runtime.console import print_table  # noqa: E402
from nanochat.runtime.files import write_text  # noqa: E402
from nanochat.runtime.hardware import choose_device, choose_dtype  # noqa: E402
from nanochat.runtime.world import World  # noqa: E402

Part = Literal["quality", "train", "pack", "core", "decode", "llama"]
SHARED = ROOT.parent / "shared" / "data"
TITLES = {
    "train": "d4 training, tokens/s",
    "default_train": "the same with each side's defaults",
    "busy": "share of it kept beside busy programs",
    "spinning": "its ratio to OpenMP's default wait",
    "memory": "its peak memory, GB",
    "start": "start to first step, s",
    "plain_start": "the same uncompiled, s",
    "bpb": "bits per byte, 400 steps",
    "pack": "packing, kept tokens/s",
    "data_share": "data's share of a step, %",
    "core": "CORE, s",
    "decode4": "decoding d4, tokens/s",
    "decode12": "decoding d12, tokens/s",
    "decode16": "16 prompts, d12",
    "write_published_int8": "beside llama.cpp: the published model writes in 8 bits",
    "write_published_fp32": "in fp32",
    "read_published_int8": "it reads 512 tokens in 8 bits",
    "read_published_fp32": "in fp32",
    "write_large_int8": "d22 writes in 8 bits",
    "write_large_fp32": "in fp32",
    "read_large_int8": "it reads 512 tokens in 8 bits",
    "read_large_fp32": "in fp32",
}


@dataclass(frozen=True)
class Config:
    peer: Path | None = None
    """A checkout of karpathy/nanochat."""
    llama_bench: Path | None = None
    """llama.cpp's program of that name. Build it for this CPU: a generic build can be a third slower."""
    published: Path = Path("hf:HuggingFaceTB/SmolLM2-135M")
    """The small model that both run."""
    text: Path = SHARED / "text"
    """A folder of parquet shards; the last is held out."""
    bundle: Path = SHARED / "eval_bundle"
    """CORE's data."""
    parts: tuple[Part, ...] = ("quality", "train", "pack", "core", "decode", "llama")
    """Which to run. `quality` runs once and for us alone, since it gives the same figure each time."""
    rounds: int = 3
    """How often to run each of the others."""
    core_examples: int = 24
    """For each task."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """For both sides. By default float32 on a CPU, and bfloat16 on a GPU."""
    dir: Path | None = None
    """Keep the working files here."""
    json: Path = Path("bench.json")
    """Where to write every measurement."""


def machine_limits(device: torch.device, dtype: torch.dtype) -> Report:
    side = 2048 if device.type == "cpu" else 8192
    square, large = torch.randn(side, side, device=device, dtype=dtype), torch.ones(2**14, 2**14, device=device)
    reads = (seconds(work, device, 3) for work in (large.sum, lambda: large @ large[0], lambda: large[0] @ large))
    return {"flops": 2 * side**3 / seconds(lambda: square @ square, device, 5), "bytes": large.nbytes / min(reads)}


def share_of_limit(key: str, figure: float, bench: Bench, limits: Report, size: int) -> str:
    """Training and a full batch are bound by arithmetic; one sequence by reading the weights."""
    if key == "train":
        return f"{figure * count(bench.model(4).config).flops_per_token / limits['flops']:.0%} matrix"
    if "decode" not in key:
        return ""
    weights = count(bench.model(4 if key.endswith("4") else 12).config).matrix_parameters
    if key == "decode16":
        return f"{figure * 2 * weights / limits['flops']:.0%} matrix"
    return f"{figure * weights * size / limits['bytes']:.0%} memory"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}" if 1 <= value < 2 else f"{value:.3g}"


def main(config: Config) -> None:
    device = choose_device(None)
    dtype = choose_dtype(device, config.dtype)
    name, limits = str(dtype).removeprefix("torch."), machine_limits(device, dtype)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} {device.type}"
    about = {
        "version": 1,
        "machine": machine,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "dtype": name,
    }
    runs: dict[str, dict[str, list]] = {"ours": {}, "peer": {}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (config.dir or Path(scratch)).resolve()
        bench = Bench(folder, config.text, config.bundle, config.peer, World(device), name, config.core_examples)
        bench.prepare()
        for part in config.parts:
            stages = LlamaBench(bench, config.llama_bench, config.published) if part == "llama" else bench
            has_peer = config.llama_bench if part == "llama" else config.peer
            for _ in range(1 if part == "quality" else config.rounds):
                for side, method in (("ours", part), ("peer", f"peer_{part}"))[: 2 if has_peer else 1]:
                    for key, value in getattr(stages, method, dict)().items():
                        runs[side].setdefault(key, []).append(value)
                write_text(config.json, json.dumps(about | {"limits": limits} | runs) + "\n")

        rows = []
        for key in (key for key in TITLES if key in runs["ours"]):
            ours, theirs = runs["ours"][key], runs["peer"].get(key, [])
            ratios = [a / b for a, b in zip(ours, theirs, strict=False)]
            ratio = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})" if ratios else ""
            share = share_of_limit(key, median(ours), bench, limits, dtype.itemsize)
            rows.append((TITLES[key], number(median(ours)), number(median(theirs)) if theirs else "", ratio, share))
    print(f"{about}\nLimits: {limits['flops'] / 1e9:,.0f} GFLOP/s and {limits['bytes'] / 1e9:,.1f} GB/s.")
    print_table(("work", "ours", "peer", "ratio (range)", "of the limit"), rows)
    if "verdicts" in runs["peer"]:
        same = [a == b for a, b in zip(runs["ours"]["verdicts"][0], runs["peer"]["verdicts"][0], strict=True)]
        print(f"CORE: the same verdict on {sum(same)} of {len(same)} examples.")


if __name__ == "__main__":
    main(tyro.cli(Config))
