"""From the settings to a run's hyperparameters: its batch, length, learning rates and schedule.

`scaling.py` derives the batch and the length from the depth. Here the rest is filled in, and what the user gave wins.
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from nanochat.model.config import ModelConfig
from nanochat.runtime.settings import flag
from nanochat.train.groups import LearningRates
from nanochat.train.scaling import TUNED_BATCH, Horizon
from nanochat.train.schedule import PretrainSchedule
from nanochat.train.settings import PretrainSettings, TrainingSettings
from nanochat.train.size_settings import SHAPE_FLAGS

SMALL_BATCH = 2**17
WARMUP_STEPS = 40
SHORT_RUN = 400  # steps


@dataclass(frozen=True)
class Plan:
    """Everything that decides what a pretraining run computes, except its data."""

    model: ModelConfig
    horizon: Horizon
    lrs: LearningRates
    schedule: PretrainSchedule

    @classmethod
    def derive(cls, settings: PretrainSettings, model: ModelConfig, row_length: int) -> "Plan":
        horizon = settings.horizon(model, row_length)
        # A model that is continued has much to lose, so it keeps the recipe's gentle learning rates.
        lrs, warmup_steps = (
            (LearningRates(), WARMUP_STEPS) if settings.init else default_lrs(horizon.batch, horizon.steps)
        )
        warmup_steps = warmup_steps if settings.warmup_steps is None else settings.warmup_steps
        schedule = PretrainSchedule(horizon.steps, warmup_steps, settings.warmdown_ratio, settings.final_lr_frac)
        return cls(model, horizon, with_given(lrs, settings), schedule)

    def stored(self) -> dict[str, Any]:
        """By the flags' names, so that a refusal to resume can say which to change."""
        values = asdict(self.lrs) | {name: getattr(self.model, name) for name in SHAPE_FLAGS if name != "aspect_ratio"}
        values |= {
            "num_iterations": self.horizon.steps,
            "total_batch_size": self.horizon.batch,
            "warmup_steps": self.schedule.warmup_steps,
            "warmdown_ratio": self.schedule.warmdown_ratio,
            "final_lr_frac": self.schedule.final_lr_frac,
        }
        return {flag(name): value for name, value in values.items()} | {"width": self.model.width}


def with_given(defaults: LearningRates, settings: TrainingSettings) -> LearningRates:
    given = {field.name: getattr(settings, field.name, None) for field in fields(LearningRates)}
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def default_lrs(batch: int, steps: int) -> tuple[LearningRates, int]:
    """The flags' defaults, which are then scaled as any given value is, and the warm-up's length.

    The recipe shrinks every learning rate with the root of the batch, a rule fitted at half a million tokens. At a
    few thousand it leaves steps far too small for the few that such a run takes. So below 2^17 tokens the defaults
    grow again, until each learning rate in effect is a fixed share of what it was tuned to. A longer run has more
    steps in which to get there, and gets less. This is a fit, not a law: see docs/benchmarks.md.
    """
    tuned, smallness = LearningRates(), max(1, SMALL_BATCH / batch)

    def boost(share: float) -> float:
        share *= math.sqrt(SHORT_RUN / max(SHORT_RUN, steps))
        return max(1, min(smallness, share / math.sqrt(batch / TUNED_BATCH)))  # no jump at 2^17

    lrs = replace(
        tuned,
        matrix_lr=tuned.matrix_lr * boost(1.25),
        unembedding_lr=tuned.unembedding_lr * boost(0.6),
        embedding_lr=tuned.embedding_lr * boost(0.4),
        weight_decay=max(0.02, tuned.weight_decay / smallness),  # the recipe's grows as the model shrinks
    )
    return lrs, max(10, round(WARMUP_STEPS / smallness))
