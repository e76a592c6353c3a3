"""The flags of `nanochat pretrain`, and how a recipe and the scaling laws fill in those not given."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from nanochat.commands.flags import flag, require_positive
from nanochat.commands.training import TrainingFlags
from nanochat.evals.bpb import EVAL_TOKENS
from nanochat.model.config import ModelConfig
from nanochat.runtime.errors import require
from nanochat.train.groups import Rates
from nanochat.train.recipes import RECIPES
from nanochat.train.scaling import Horizon, derive_horizon
from nanochat.train.schedule import PretrainSchedule
from nanochat.train.small_batches import WARMUP_STEPS, default_rates

SHAPE_FLAGS = "depth", "aspect_ratio", "head_dim", "mlp_width", "window_pattern", "norm_scales"
DERIVED_FLAGS = "num_iterations", "target_flops", "target_param_data_ratio", "total_batch_size"


@dataclass(frozen=True, kw_only=True)
class Config(TrainingFlags):
    name: str = "base"
    """The run's folder in the workspace."""
    recipe: Literal["d22", "d24", "d22-fast"] | None = None
    """A published run. Flags that you give override its settings."""
    init: Path | None = None
    """Continue this model folder, with its own tokenizer, on the workspace's text. By default for one epoch."""
    depth: int | None = None
    """Layers: the one dial. Width, batch, run length and rates follow from it. 20."""
    aspect_ratio: int | None = None
    """Width for each layer of depth: 64."""
    head_dim: int | None = None
    """The size of an attention head: 128."""
    mlp_width: int | None = None
    """The MLP's hidden width: four times the model's."""
    window_pattern: str | None = None
    """Short or Long attention, repeated over the layers: SSSL."""
    norm_scales: bool = False
    """Learn a scale for the norms before each MLP and the head."""
    max_seq_len: int | None = None
    """The context. It must be that of the packed rows, which is the default."""
    target_flops: float | None = None
    """Train for this many FLOPs, unless --num-iterations is given."""
    target_param_data_ratio: float | None = None
    """Otherwise, train on this many tokens for each matrix parameter: 12."""
    weight_decay: float | None = None
    """Muon's weight decay, before scaling: 0.28, or less for small batches."""
    warmup_steps: int | None = None
    """Steps over which the rates rise: 40, or fewer for small batches."""
    warmdown_ratio: float = 0.65
    """The share of the run over which they fall."""
    final_lr_frac: float = 0.05
    """The share of the rates left at the end."""
    no_fp8: bool = False
    """Turn a recipe's fp8 off."""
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

    def resolved(self) -> "Config":
        """With the recipe filled in, and checked."""
        unset = {name: None for name in DERIVED_FLAGS if getattr(self, name) == -1}  # as upstream spells it
        config: Config = replace(self, **unset)  # type: ignore[arg-type]
        for name in (*SHAPE_FLAGS, "recipe") if self.init else ():
            require(not getattr(self, name), f"--init brings its own model. Leave out {flag(name)}.")
        if self.recipe:
            wanted = dict(RECIPES[self.recipe].flags)
            if config.target_flops or config.target_param_data_ratio:  # the recipe's steps would beat them
                wanted.pop("num_iterations", None)
            left_out = (name for name in wanted if getattr(config, name) is None or getattr(config, name) is False)
            config = replace(config, **{name: wanted[name] for name in left_out})
        config.check()
        require_positive(config, "depth", "aspect_ratio", "head_dim", "mlp_width", "max_seq_len", "eval_tokens")
        require_positive(config, "target_flops", "target_param_data_ratio")
        require_positive(config, "weight_decay", "warmup_steps", "final_lr_frac", or_zero=True)
        require(0 <= config.warmdown_ratio <= 1, "--warmdown-ratio must be from 0 to 1.")
        require(config.core_metric_max_per_task != 0, "--core-metric-max-per-task must be at least 1, or -1.")
        return replace(config, fp8=config.fp8 and not config.no_fp8)

    def model_config(self, vocab_size: int, context: int) -> ModelConfig:
        given = {name: getattr(self, name) for name in SHAPE_FLAGS if getattr(self, name) is not None}
        return ModelConfig.from_depth(given.pop("depth", 20), **given, vocab_size=vocab_size, context=context)


@dataclass(frozen=True)
class Plan:
    """Everything that decides what a pretraining run computes, except its data."""

    model: ModelConfig
    horizon: Horizon
    rates: Rates
    schedule: PretrainSchedule

    @classmethod
    def derive(cls, config: Config, model: ModelConfig, row_length: int) -> "Plan":
        horizon = derive_horizon(
            model,
            config.aspect_ratio or 64,
            row_length,
            ratio=config.target_param_data_ratio,
            batch=config.total_batch_size,
            steps=config.num_iterations,
            flops=config.target_flops,
        )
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
