"""The plain twin of `sharded.py`: one process, fp32, one parameter at a time."""

import torch
from torch import Tensor

from nanochat.optim.rule import Group, StepSettings


class PlainOptimizer:
    def __init__(self, groups: list[Group]) -> None:
        self.groups, self.updates = groups, 0
        self.moments: dict[str, list[Tensor]] = {}

    def backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()  # gradients add up in `.grad` until the step

    @torch.no_grad()
    def step(self, settings: StepSettings) -> None:
        for group in self.groups:
            numbers = torch.tensor(group.rule.numbers(settings, self.updates))
            for name, parameter in group.parameters.items():
                assert parameter.grad is not None
                unit = group.rule.unit(parameter.shape)
                weights, gradient = parameter.view(-1, *unit), parameter.grad.reshape(-1, *unit)
                if name not in self.moments:
                    shapes = group.rule.moments(unit).values()
                    self.moments[name] = [weights.new_zeros(len(weights), *shape) for shape in shapes]
                group.rule.update(weights, gradient, self.moments[name], numbers.to(weights.device), torch.float32)
                parameter.grad = None
        self.updates += 1
