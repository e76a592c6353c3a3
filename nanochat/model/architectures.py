"""Which class computes each `ModelConfig.architecture`."""

from typing import Any

from nanochat.model.config import ModelConfig
from nanochat.model.gpt import GPT
from nanochat.model.llama import Llama

CLASSES: dict[str, Any] = {"gpt": GPT, "llama": Llama, "qwen2": Llama, "qwen3": Llama}


def build_model(config: ModelConfig) -> GPT:
    """Its weights are empty: `initialize` or a checkpoint fills them."""
    return CLASSES[config.architecture](config)
