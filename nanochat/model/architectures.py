"""Which class computes each `ModelConfig.architecture`."""

from collections.abc import Callable

from nanochat.model.config import ModelConfig
from nanochat.model.gpt import GPT
from nanochat.model.llama import Llama
from nanochat.model.transformer import Transformer

CLASSES: dict[str, Callable[[ModelConfig], Transformer]] = {
    "gpt": GPT,
    "llama": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
}


def build_model(config: ModelConfig) -> Transformer:
    """Its weights are empty: `initialize` or a checkpoint fills them."""
    return CLASSES[config.architecture](config)
