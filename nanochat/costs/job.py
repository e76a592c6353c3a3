"""A pretraining run as arithmetic: what it computes, sends, downloads and stores. No tensor is made.

Sizes are in bytes, for a GPU's precision: bf16 weights and tables, fp32 gradients and masters of the matrices.
"""

import math
from dataclasses import dataclass

from nanochat.model.config import SMEAR_CHANNELS, ModelConfig, round_up
from nanochat.train.recipes import RECIPE_SHARDS, RECIPES
from nanochat.train.scaling import Horizon

USUAL_MFU = 0.40  # large runs report 35 to 45% of the bf16 peak

# ClimbMix. These are published, except the characters in a token, which we assume.
SHARDS, SHARD_BYTES, SHARD_CHARACTERS = 6542, 100e6, 250e6
CHARACTERS_A_TOKEN, KEPT_BY_CROPPING = 4.5, 0.65
SHARD_TOKENS = SHARD_CHARACTERS / CHARACTERS_A_TOKEN * KEPT_BY_CROPPING


@dataclass(frozen=True)
class Disk:
    text: int  # which is also the download
    rows: int
    saves: int  # two states, since the older stays until the newer is whole, and the model
    finetuning: int  # what a second run then adds

    @property
    def total(self) -> int:
        return self.text + self.rows + self.saves + self.finetuning


@dataclass(frozen=True)
class Job:
    model: ModelConfig
    horizon: Horizon
    fp8: bool
    recipe: str | None = None
    published_mfu: float | None = None  # of the recipe's record on eight H100s, if this job takes the same steps

    @property
    def parameters(self) -> int:
        model = self.model
        scalars = 2 * model.depth + 2  # two a layer, the smear's and the backout's
        norm_scales = (model.depth + 1) * model.width * model.norm_scales
        return model.matrix_parameters + model.table_parameters + SMEAR_CHANNELS + scalars + norm_scales

    @property
    def flops(self) -> int:
        return self.model.flops_per_token * self.horizon.tokens

    @property
    def recipe_device_batch(self) -> int | None:
        return RECIPES[self.recipe].device_batch_size if self.recipe else None

    @property
    def head_parameters(self) -> int:
        return self.model.padded_vocab_size * self.model.width

    def padded_matrices(self, ranks: int) -> int:
        """Muon deals out whole matrices, so each shape's count is padded to a multiple of the ranks."""
        model = self.model
        attention = round_up(4 * model.depth, ranks) * model.width**2
        mlp = 2 * round_up(model.depth, ranks) * model.width * model.mlp_width
        return attention + mlp + self.head_parameters

    def weight_bytes(self, ranks: int) -> int:
        """On every rank. All-gather brings them, once a step."""
        return 2 * (self.padded_matrices(ranks) + self.model.table_parameters)

    def gradient_bytes(self, ranks: int) -> int:
        """On every rank. Reduce-scatter sums them, once a step."""
        return 4 * self.padded_matrices(ranks) + 2 * self.model.table_parameters

    def optimizer_bytes(self, ranks: int) -> int:
        """Over all ranks: a master and a moment for each matrix, another for the head, and two for each table."""
        return 8 * self.padded_matrices(ranks) + 4 * self.head_parameters + 4 * self.model.table_parameters

    @property
    def save_bytes(self) -> int:
        return self.optimizer_bytes(1) + 2 * self.model.table_parameters  # a table is its own master

    @property
    def shards(self) -> int:
        """Of ClimbMix, for one epoch."""
        return min(SHARDS, max(math.ceil(self.horizon.tokens / SHARD_TOKENS), RECIPE_SHARDS if self.recipe else 1))

    def disk(self, shards: int) -> Disk:
        files = shards + 1  # and one to validate on
        token_bytes = (2 if self.model.vocab_size <= 2**16 else 4) + 1 / 8  # and a bit for the mask
        model = 4 * self.model.matrix_parameters + 2 * self.model.table_parameters
        text, rows = int(files * SHARD_BYTES), int(files * SHARD_TOKENS * token_bytes)
        return Disk(text, rows, 2 * self.save_bytes + model, self.save_bytes + model)


def gpu_hours(flops: float, peak_flops: float, mfu: float) -> float:
    return flops / (peak_flops * mfu) / 3600
