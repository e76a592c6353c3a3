"""How much disk a run's saves take. Training checks for that room, and `plan` estimates with it."""

from nanochat.model.config import ModelConfig
from nanochat.model.counts import count


def model_bytes(config: ModelConfig, table_itemsize: int) -> int:
    """Matrices are stored in fp32, and tables in the precision that they were trained in."""
    return 4 * count(config).matrix_parameters + table_itemsize * count(config).table_parameters


def state_bytes(config: ModelConfig, table_itemsize: int) -> int:
    """The weights and a moment for each. AdamW, which updates the tables and the head, keeps a second."""
    second_moments = table_itemsize * count(config).table_parameters + 4 * config.padded_vocab_size * config.width
    return 2 * model_bytes(config, table_itemsize) + second_moments
