"""Default rates for a laptop's batches.

The recipe shrinks every rate with the root of the batch, a rule fitted at half a million tokens. At a few thousand
it leaves steps far too small for the few that such a run takes. So below 2^17 tokens the defaults grow again, until
each rate in effect is a fixed share of what it was tuned to. A longer run has more steps in which to get there, and
gets less. This is a fit, not a law: see docs/benchmarks.md.
"""

import math
from dataclasses import replace

from nanochat.train.groups import Rates
from nanochat.train.scaling import TUNED_BATCH

SMALL_BATCH = 2**17
WARMUP_STEPS = 40
SHORT_RUN = 400  # steps


def default_rates(batch: int, steps: int) -> tuple[Rates, int]:
    """The flags' defaults, which are then scaled as any given value is, and the warm-up's length."""
    tuned, smallness = Rates(), max(1, SMALL_BATCH / batch)

    def boost(share: float) -> float:
        share *= math.sqrt(SHORT_RUN / max(SHORT_RUN, steps))
        return max(1, min(smallness, share / math.sqrt(batch / TUNED_BATCH)))  # no jump at 2^17

    rates = replace(
        tuned,
        matrix_lr=tuned.matrix_lr * boost(1.25),
        unembedding_lr=tuned.unembedding_lr * boost(0.6),
        embedding_lr=tuned.embedding_lr * boost(0.4),
        weight_decay=max(0.02, tuned.weight_decay / smallness),  # the recipe's grows as the model shrinks
    )
    return rates, max(10, round(WARMUP_STEPS / smallness))
