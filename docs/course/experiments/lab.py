"""What the experiments share: the quickstart's workspace, a short training run, a figure, and a verdict."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from nanochat.checkpoint import ModelFolder
from nanochat.data.rows import PackedCorpus
from nanochat.evals.bpb import bits_per_byte
from nanochat.ingest.corpus import Corpus, Split, read_documents
from nanochat.kernels.accelerate import Kernels, accelerate
from nanochat.model.attention import sdpa_attention
from nanochat.model.config import ModelConfig, build_model
from nanochat.model.gpt import GPT
from nanochat.model.layers import Transformer
from nanochat.optim.plain import PlainOptimizer
from nanochat.runtime.workspace import default_workspace
from nanochat.runtime.world import World
from nanochat.train.hyperparams import PretrainSchedule, default_lrs, parameter_groups
from nanochat.train.loop import train
from nanochat.train.scaling import TUNED_BATCH

WORKSPACE, ALONE, KERNELS = default_workspace(), World(torch.device("cpu")), Kernels(sdpa_attention)
if not (WORKSPACE / "sft" / "model").exists():
    sys.exit(f"The experiments need the quickstart's models in {WORKSPACE}. Run `bash runs/quickstart.sh` first.")
TOKENIZER = ModelFolder.open(WORKSPACE / "base" / "model").tokenizer


def load(run: str, dtype: torch.dtype = torch.float32) -> GPT:
    model = ModelFolder.open(WORKSPACE / run / "model").load(ALONE.device, dtype)
    assert isinstance(model, GPT), "The course takes the default architecture apart."
    return model


def documents(split: Split) -> list[str]:
    return [text for shard in Corpus.open(WORKSPACE).shards(split) for text in read_documents(shard)]


@cache
def packed() -> PackedCorpus:
    return PackedCorpus.open(WORKSPACE, TOKENIZER, WORKSPACE / "tokenizer")


def validate(model: Transformer, kernels: Kernels = KERNELS, tokens: int = 8192) -> float:
    return bits_per_byte(accelerate(model, kernels), TOKENIZER, packed().val, ALONE, 8, tokens)


def shape(depth: int, width: int) -> ModelConfig:
    sizes = {"vocab_size": TOKENIZER.vocab_size, "context": packed().train.context, "mlp_width": 4 * width}
    return ModelConfig(depth=depth, width=width, head_dim=8, **sizes, window_pattern="L", norm_scales=False)  # type: ignore[arg-type]


def train_briefly(config: ModelConfig, steps: int) -> Transformer:
    """All of pretraining, without the saving and the logging: four rows a step, on the plain optimizer."""
    model, rows = build_model(config).initialize(seed=0), packed().train
    rates, warmup = default_lrs(4 * rows.context, steps)
    groups = parameter_groups(model, rates, batch_scale=(4 * rows.context / TUNED_BATCH) ** 0.5)
    optimizer, schedule = PlainOptimizer(groups), PretrainSchedule(steps, warmup)
    for _ in train(
        accelerate(model, KERNELS),
        optimizer,
        lambda t: rows.shuffled(4 * t, 4 * t + 4, 0),
        schedule,
        range(steps),
        ALONE,
        4,
    ):
        pass
    return model


@contextmanager
def figure(panels: int = 1, height: float = 3.2) -> Iterator[Any]:
    """Yields the axes, and saves them under the script's name."""
    drawing = Figure(figsize=(6.4 if panels == 1 else 9, height), layout="constrained")
    yield drawing.subplots(1, panels)
    for axes in drawing.axes:
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[1]:
            axes.legend(edgecolor="none", fontsize=9)
        points = np.asarray(axes.lines[0].get_xdata() if axes.lines else [])
        if axes.get_xscale() == "log" and 0 < len(points) < 10:
            axes.set_xticks(points, [f"{point:,}" for point in points])
            axes.set_xticks([], minor=True)
    path = WORKSPACE / "course" / f"{Path(sys.argv[0]).stem}.png"
    path.parent.mkdir(exist_ok=True)
    drawing.savefig(path, dpi=90)
    print(f"The figure is in {path}")


def expect(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"Not as expected: {claim}")
    print(f"As expected: {claim}")
