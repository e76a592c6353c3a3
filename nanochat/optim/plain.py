"""The plain twin of `sharded.py`: one process, fp32, one parameter at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from nanochat.optim.rule import Group, StepSettings


class PlainOptimizer:
    def __init__(self, groups: list[Group]) -> None:
        self.groups, self.updates = groups, 0
        self.figures: dict[str, Tensor] = {}
        self.moments: dict[str, list[Tensor]] = {}

    def calibrate(self, step: int, loss: Callable[[], Tensor]) -> None:
        """Only fp8 has anything to measure."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()  # gradients add up in `.grad` until the step

    @torch.no_grad()
    def step(self, settings: StepSettings) -> None:
        for group in self.groups:
            if group.rule is None:
                continue
            numbers = torch.tensor(group.rule.numbers(settings, self.updates))
            for name, parameter in group.parameters.items():
                if parameter.grad is None:  # the loss did not depend on it
                    parameter.grad = torch.zeros_like(parameter)
                unit = group.rule.unit(parameter.shape)
                weights, gradient = parameter.view(-1, *unit), parameter.grad.reshape(-1, *unit)
                if name not in self.moments:
                    shapes = group.rule.moments(unit).values()
                    self.moments[name] = [weights.new_zeros(len(weights), *shape) for shape in shapes]
                group.rule.update(weights, gradient, self.moments[name], numbers.to(weights.device), torch.float32)
                parameter.grad = None
        self.updates += 1
