"""The training loop. Pretraining and SFT differ only in the batches and the schedule that they pass in.

It is a generator, so saving, logging and evaluating happen in the caller, between steps. Nothing in it waits
for the device: the host runs ahead and keeps the GPU's queue full.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nanochat.data.batches import Batch
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.model.loss import IGNORE
from nanochat.optim.rule import StepSettings
from nanochat.runtime.world import World


class Optimizer(Protocol):
    def backward(self, loss: Tensor, is_last: bool) -> None: ...

    def step(self, settings: StepSettings) -> None: ...


class Update(NamedTuple):
    step: int  # how many updates are finished
    loss: Tensor  # before this one: the mean over all ranks, still on the device
    settings: StepSettings
    tokens: int | None = None  # if steps differ in size
    figures: dict[str, float] | None = None  # more for the log


def train(
    model: GPT,
    optimizer: Optimizer,
    batches: Callable[[int], Batch],
    schedule: Callable[[int], StepSettings],
    steps: range,
    world: World,
    kernels: Kernels,
    device_batch_size: int,
) -> Iterator[Update | None]:
    """Yields an `Update` after each step, and None between micro-batches: a step can be long, and a caller
    that must stop there finds the weights as the last update left them."""
    for step in steps:
        batch = batches(step)  # every rank sees all of it, and computes a share
        # One divisor for the whole step, so it does not matter how the tokens fall on ranks and micro-batches.
        supervised = max(1, int(batch.mask.sum()))
        micro_batches = list(batch.micro_batches(world.rank, world.size, device_batch_size))
        total = torch.zeros((), device=world.device)
        model.cast_weights(kernels)

        for index, micro_batch in enumerate(micro_batches):
            is_last = index == len(micro_batches) - 1
            inputs = world.to_device(torch.from_numpy(micro_batch.inputs))
            targets = world.to_device(torch.from_numpy(np.where(micro_batch.mask, micro_batch.targets, IGNORE)))
            loss = model.loss(inputs, targets, kernels) / supervised
            optimizer.backward(loss, is_last)
            total += loss.detach()
            if not is_last:
                yield None

        optimizer.step(schedule(step))
        yield Update(step + 1, world.sum(total), schedule(step))
