"""The flags of `nanochat pretrain`, and how a recipe and the scaling laws fill in those not given."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nanochat.cli.size_flags import SHAPE_FLAGS, SizeSettings
from nanochat.cli.training import TrainingSettings
from nanochat.evals.bpb import EVAL_TOKENS
from nanochat.model.config import ModelConfig
from nanochat.runtime.errors import require
from nanochat.runtime.settings import flag, require_positive
from nanochat.train.groups import Rates
from nanochat.train.scaling import Horizon
from nanochat.train.schedule import PretrainSchedule
from nanochat.train.small_batches import WARMUP_STEPS, default_rates


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(SizeSettings, TrainingSettings):
    name: str = "base"
    """The run's folder in the workspace."""
    init: Path | None = None
    """Continue this model folder, with its own tokenizer, on the workspace's text. By default for one epoch."""
    max_seq_len: int | None = None
    """The context. It must be that of the packed rows, which is the default."""
    weight_decay: float | None = None
    """Muon's weight decay, before scaling: 0.28, or less for small batches."""
    warmup_steps: int | None = None
    """Steps over which the rates rise: 40, or fewer for small batches."""
    warmdown_ratio: float = 0.65
    """The share of the run over which they fall."""
    final_lr_frac: float = 0.05
    """The share of the rates left at the end."""
    eval_every: int = 250
    """Measure validation bits per byte after every so many steps, and at the end; -1 for never."""
    eval_tokens: int = EVAL_TOKENS
    """On at most this many tokens."""
    core_metric_every: int = 2000
    """The same for CORE."""
    core_metric_max_per_task: int = 500
    """On at most this many examples of each task; -1 for all."""
    bundle: Path | None = None
    """A folder with CORE's data. By default DIR/eval_bundle, which is downloaded the first time."""
    sample_every: int = 2000
    """The same for a few sample texts."""
    profile: bool = False
    """Do not train: time a few steps phase by phase, and write a trace. The run's folder is not touched."""

    def resolved(self) -> "PretrainSettings":
        """With the recipe filled in, and checked."""
        for name in (*SHAPE_FLAGS, "recipe") if self.init else ():
            require(not getattr(self, name), f"--init brings its own model. Leave out {flag(name)}.")
        config = self.with_recipe()
        config.check()
        require_positive(config, "max_seq_len", "eval_tokens")
        require_positive(config, "weight_decay", "warmup_steps", "final_lr_frac", or_zero=True)
        require(0 <= config.warmdown_ratio <= 1, "--warmdown-ratio must be from 0 to 1.")
        require(config.core_metric_max_per_task != 0, "--core-metric-max-per-task must be at least 1, or -1.")
        return config


@dataclass(frozen=True)
class Plan:
    """Everything that decides what a pretraining run computes, except its data."""

    model: ModelConfig
    horizon: Horizon
    rates: Rates
    schedule: PretrainSchedule

    @classmethod
    def derive(cls, config: PretrainSettings, model: ModelConfig, row_length: int) -> "Plan":
        horizon = config.horizon(model, row_length)
        # A model that is continued has much to lose, so it keeps the recipe's gentle rates.
        rates, warmup_steps = (Rates(), WARMUP_STEPS) if config.init else default_rates(horizon.batch, horizon.steps)
        warmup_steps = warmup_steps if config.warmup_steps is None else config.warmup_steps
        schedule = PretrainSchedule(horizon.steps, warmup_steps, config.warmdown_ratio, config.final_lr_frac)
        return cls(model, horizon, config.rates(rates), schedule)

    def settings(self) -> dict[str, Any]:
        """By the flags' names, so that a refusal to resume can say which to change."""
        values = asdict(self.rates) | {
            name: getattr(self.model, name) for name in SHAPE_FLAGS if name != "aspect_ratio"
        }
        values |= {
            "num_iterations": self.horizon.steps,
            "total_batch_size": self.horizon.batch,
            "warmup_steps": self.schedule.warmup_steps,
            "warmdown_ratio": self.schedule.warmdown_ratio,
            "final_lr_frac": self.schedule.final_rate,
        }
        return {flag(name): value for name, value in values.items()} | {"width": self.model.width}
