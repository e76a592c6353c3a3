"""Data parallelism with the optimizer split over the ranks (ZeRO-2). The twin is `plain.py`.

Every rank runs the whole model on its own rows. Then, bucket by bucket:

1. reduce-scatter: each rank receives the summed gradient of its share only;
2. it updates that share, for which it alone keeps the moments and the fp32 master weights;
3. all-gather: every rank receives all the new weights, in the compute dtype.

That moves no more bytes than summing every gradient everywhere, and divides the optimizer's memory and
work by the number of ranks. Step 1 starts while the backward pass is still running, and step 3 while later
buckets are updated. All buffers are allocated once.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanochat.optim.bucket import Bucket, Piece, make_buckets
from nanochat.optim.rule import Group, StepSettings
from nanochat.runtime.world import Wait, World

WORTH_COMPILING = 2**19  # weights in a share


class ShardedOptimizer:
    def __init__(self, groups: list[Group], world: World, dtype: torch.dtype, reduce_in_bf16: bool = False) -> None:
        """Takes over the parameters, which must be the same on all ranks, and casts them to `dtype`."""
        self.world, self.dtype, self.updates = world, dtype, 0
        self.compile: Callable[[Any], Any] = lambda function: function
        self.buckets = [bucket for group in groups for bucket in make_buckets(group, world, dtype)]
        narrowed = [b for b in self.buckets if reduce_in_bf16 and world.size > 1 and b.gradients.dtype == torch.float32]
        self._wires = {bucket: torch.empty_like(bucket.gradients, dtype=torch.bfloat16) for bucket in narrowed}
        self._awaited: dict[Bucket, set[str]] = {}  # in the last backward pass: gradients still to come
        self._reducing: dict[Bucket, Wait] = {}
        collect = partial(ShardedOptimizer._collect, weakref.proxy(self))  # a hook must not keep us alive
        for index, bucket in enumerate(self.buckets):
            for name, parameter in bucket.parameters.items():
                parameter.register_post_accumulate_grad_hook(partial(collect, index, name))

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Add one micro-batch's gradients. `is_last` says that the step has no more."""
        self._awaited = {bucket: set(bucket.parameters) for bucket in self.buckets} if is_last else {}
        loss.backward()

    def _collect(self, index: int, name: str, parameter: nn.Parameter) -> None:
        """Autograd calls this as each gradient is ready, in the same order on every rank."""
        assert parameter.grad is not None
        bucket = self.buckets[index]
        bucket.gradients[bucket.spans[name]].view(parameter.shape).add_(parameter.grad)
        parameter.grad = None
        if self._awaited:
            self._awaited[bucket].remove(name)
            if not self._awaited[bucket]:
                sent = self._wires[bucket].copy_(bucket.gradients) if bucket in self._wires else bucket.gradients
                self._reducing[bucket] = self.world.reduce_scatter(sent)

    @torch.no_grad()
    def step(self, settings: StepSettings) -> None:
        assert len(self._reducing) == len(self.buckets), "some parameter got no gradient"
        gathering = []
        for bucket, wait in self._reducing.items():
            numbers = self.world.to_device(torch.tensor(bucket.rule.numbers(settings, self.updates)))
            update = bucket.rule.update
            all_products = bucket.master.is_cpu and bucket.master.ndim > 1  # Muon, on a CPU
            if bucket.master.numel() >= WORTH_COMPILING and not all_products:
                update = self.compile(update)
            wait()
            gradient = self.world.share(self._wires.get(bucket, bucket.gradients)).to(bucket.master.dtype)
            update(bucket.master, gradient, [*bucket.moments.values()], numbers, self.dtype)
            gathering.append(self._publish(bucket))
        self.forget_gradients()
        for wait in gathering:
            wait()
        self.updates += 1

    def _publish(self, bucket: Bucket) -> Wait:
        if bucket.master.dtype != bucket.weights.dtype:  # otherwise they are the same memory
            self.world.share(bucket.weights).copy_(bucket.master)
        return self.world.all_gather(bucket.weights)

    def forget_gradients(self) -> None:
        self._reducing = {}
        for bucket in self.buckets:
            bucket.gradients.zero_()

    def pieces(self) -> Iterator[Piece]:
        """All that this rank must save. After writing into them, call `publish_weights`."""
        for bucket in self.buckets:
            yield from bucket.pieces()

    def publish_weights(self) -> None:
        for bucket in self.buckets:
            self._publish(bucket)()

    def master_weights(self) -> dict[str, Tensor]:
        """The whole model at full precision, in rank 0's host memory. Other ranks help, and get nothing."""
        weights = {}
        for bucket in self.buckets:
            full = torch.empty_like(bucket.gradients)
            self.world.share(full).copy_(bucket.master)
            self.world.all_gather(full)()
            if self.world.is_main:
                for name, parameter in bucket.parameters.items():
                    weights[name] = full[bucket.spans[name]].view(parameter.shape).to("cpu", copy=True)
        return weights
