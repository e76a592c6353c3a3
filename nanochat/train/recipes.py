"""The published runs that beat GPT-2, as defaults for `pretrain`'s flags. Their sources are in docs/recipe.md."""

from dataclasses import dataclass
from typing import Any

RECIPE_CONTEXT = 2048


@dataclass(frozen=True)
class Recipe:
    vocab_size: int
    device_batch_size: int  # rows that fit an 80 GB GPU; fewer are taken where they don't
    flags: dict[str, Any]


D22 = {"depth": 22, "target_param_data_ratio": 9.4, "norm_scales": True, "fp8": True}
RECIPES = {
    "d22": Recipe(49_152, 32, D22),
    "d24": Recipe(32_768, 16, {"depth": 24, "target_param_data_ratio": 8.0, "fp8": True}),
    "d22-fast": Recipe(49_152, 32, D22 | {"mlp_width": 4864, "total_batch_size": 2**19, "num_iterations": 9841}),
}
