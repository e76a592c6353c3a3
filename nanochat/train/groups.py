"""Which rule updates which parameters, and how fast."""

import math
from dataclasses import dataclass

from torch import nn

from nanochat.model.gpt import GPT
from nanochat.optim.adamw import AdamW
from nanochat.optim.muon import Muon
from nanochat.optim.rule import Group, Rule


@dataclass(frozen=True)
class Rates:
    """As tuned for width 768 and 2^19 tokens a batch. Each is a flag of the same name."""

    unembedding_lr: float = 0.008
    embedding_lr: float = 0.3
    scalar_lr: float = 0.5
    matrix_lr: float = 0.02
    weight_decay: float = 0.28


def parameter_groups(model: GPT, rates: Rates, batch_scale: float = 1.0, decay_scale: float = 1.0) -> list[Group]:
    width_scale = math.sqrt(768 / model.config.width)  # Muon needs no such scaling; AdamW does
    head_rate = rates.unembedding_lr * batch_scale * width_scale
    table_rate = rates.embedding_lr * batch_scale * width_scale
    scalar_rate = rates.scalar_lr * batch_scale
    remaining: dict[str, nn.Parameter] = dict(model.named_parameters())

    def take(endings: tuple[str, ...], rule: Rule, is_table: bool = False) -> Group:
        names = [name for name in remaining if name.endswith(endings)]
        return Group({name: remaining.pop(name) for name in names}, rule, is_table)

    # With one or two layers the halfway stream is the final one, and the last norm undoes the backout. Its gradient
    # is then rounding noise, which AdamW would follow until the weight passed 1 and turned the output over.
    idle = [take(("backout_weight",), AdamW(0.0, (0.8, 0.95), 0.0))] if model.config.depth <= 2 else []
    groups = [
        take(("head.weight",), AdamW(head_rate, (0.8, 0.96), 0.01)),
        take(("embedding",), AdamW(table_rate, (0.8, 0.995), 0.001), is_table=True),
        take(("value_table",), AdamW(table_rate / 2, (0.8, 0.995), 0.01), is_table=True),
        take(("stream_weight", "norm_scale"), AdamW(scalar_rate / 100, (0.8, 0.95), 0.05)),
        take(("input_weight",), AdamW(scalar_rate, (0.96, 0.95), 0.0)),
        take(("smear_gate", "smear_weight", "backout_weight"), AdamW(0.2, (0.8, 0.95), 0.0)),
        take((".weight",), Muon(rates.matrix_lr * batch_scale, rates.weight_decay * decay_scale)),
    ]
    assert not remaining, f"no group takes {list(remaining)}"
    return groups + idle
