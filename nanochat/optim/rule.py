"""What the sharding needs to know about an update rule, and what the rules need to know about a step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]


@dataclass(frozen=True)
class StepSettings:
    """The schedule's values at one step."""

    lr_scale: float  # multiplies every learning rate
    momentum: float  # Muon's
    decay_scale: float  # multiplies Muon's weight decay


class Rule(Protocol):
    def unit(self, parameter: Shape) -> Shape:
        """The smallest part of a parameter that can be updated on its own."""

    def moments(self, unit: Shape) -> dict[str, Shape]:
        """What the rule remembers for each unit. It all starts at zero."""

    def numbers(self, settings: StepSettings, updates: int) -> list[float]:
        """The scalars of an update after `updates` others. As a tensor, they change without recompiling."""

    @staticmethod
    def update(weights: Tensor, gradient: Tensor, moments: list[Tensor], numbers: Tensor, dtype: torch.dtype) -> None:
        """Update a stack of units and their moments in place. `dtype` is the precision of any products."""


@dataclass(frozen=True)
class Group:
    parameters: dict[str, nn.Parameter]
    rule: Rule | None  # None for frozen parameters
    is_table: bool = False  # tables are most of the weights and tolerate rounding: they get no fp32 master
