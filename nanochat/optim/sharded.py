"""Data parallelism with the optimizer split over the ranks (ZeRO-2). The twin is `plain.py`.

Every rank runs the whole model on its own rows. Then, bucket by bucket:

1. reduce-scatter: each rank receives the summed gradient of its share only;
2. it updates that share, for which it alone keeps the moments and the fp32 master weights;
3. all-gather: every rank receives all the new weights, in the compute dtype.

That moves no more bytes than summing every gradient everywhere, and divides the optimizer's memory and
work by the number of ranks. Step 1 starts while the backward pass is still running, and step 3 ends during the next
forward pass: see `arriving.py`. All buffers are allocated once.

A bucket is several parameters in one buffer, so that one collective moves them and one call updates them. The buffer
is a stack of units (single weights for AdamW, whole matrices for Muon), padded with zeros until the ranks can share it
equally. The model's parameters become views of it.

    weights    [ q0 | k0 | v0 | o0 | q1 | k1 | v1 | o1 | pad ]     on every rank, in the compute dtype
    gradients  [ q0 | k0 | v0 | o0 | q1 | k1 | v1 | o1 | pad ]     on every rank, in fp32
    master, moments          [ o0 | q1 | k1 ]                      rank 1 of 3: its share alone
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanochat.optim.arriving import expect, receive
from nanochat.optim.plain import Group, Shape, StepSettings
from nanochat.runtime.world import Wait, World

BUCKET_WEIGHTS = 2**25  # large enough to fill a link, small enough that the first is sent early
ALIGNMENT = 8  # weights: 16 bytes in bf16
WORTH_COMPILING = 2**19  # weights in a share


class Piece(NamedTuple):
    """The part of a parameter's state that one rank owns. It is named without reference to any rank."""

    parameter: str
    slot: str  # "weights", or a moment's name
    first: int  # the parameter's first unit in this piece
    units: int  # in the whole parameter
    tensor: Tensor


class Bucket:
    def __init__(self, group: Group, unit: Shape, names: list[str], world: World, dtype: torch.dtype) -> None:
        assert group.rule is not None
        self.rule, self.world = group.rule, world
        self.parameters = {name: group.parameters[name] for name in names}
        self.spans: dict[str, slice] = {}
        # Layers share compiled kernels, which assume that every layer's weights start on a 16-byte boundary.
        aligned, units = ALIGNMENT // math.gcd(ALIGNMENT, math.prod(unit)), 0
        for name, parameter in self.parameters.items():
            self.spans[name] = slice(units, units + parameter.numel() // math.prod(unit))
            units = self.spans[name].stop + -self.spans[name].stop % aligned
        units += -units % (aligned * world.size)

        is_matrix = self.parameters[names[0]].ndim == 2
        master_dtype = dtype if group.is_table else torch.float32
        full = torch.zeros(units, *unit, device=world.device, dtype=master_dtype)
        for name, parameter in self.parameters.items():
            full[self.spans[name]] = parameter.detach().reshape(-1, *unit)
        self.weights = full.to(dtype if is_matrix else torch.float32)
        self.gradients = torch.zeros_like(full)
        self.master = world.share(full) if self.weights is full else world.share(full).clone()
        self.moments = {
            slot: full.new_zeros(len(self.master), *shape) for slot, shape in self.rule.moments(unit).items()
        }
        for name, parameter in self.parameters.items():
            parameter.data = self.weights[self.spans[name]].view(parameter.shape)

    def gradient(self, name: str) -> Tensor:
        return self.gradients[self.spans[name]].view(self.parameters[name].shape)

    def shares(self) -> dict[str, slice]:
        """Where each parameter lies in this rank's share, if any of it does."""
        offset, shares = self.world.rank * len(self.master), {}
        for name, span in self.spans.items():
            start, stop = max(span.start - offset, 0), min(span.stop - offset, len(self.master))
            if start < stop:
                shares[name] = slice(start, stop)
        return shares

    def pieces(self) -> Iterator[Piece]:
        """Views of this rank's state, without the padding."""
        offset = self.world.rank * len(self.master)
        for name, mine in self.shares().items():
            span = self.spans[name]
            for slot, tensor in {"weights": self.master, **self.moments}.items():
                yield Piece(name, slot, offset + mine.start - span.start, span.stop - span.start, tensor[mine])


def length(x: Tensor) -> Tensor:
    """As one long vector."""
    return torch.linalg.vector_norm(x, dtype=torch.float32)


def unwatched(bucket: Bucket, gradient: Tensor) -> AbstractContextManager[None]:
    return nullcontext()


def add_rows(table: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """(V, C) += the (M, C) rows, each at its token: how the sparse gradient of a lookup reaches its table."""
    table += torch.ops.aten.embedding_dense_backward(rows, tokens, len(table), -1, False)


def make_buckets(group: Group, world: World, dtype: torch.dtype) -> Iterator[Bucket]:
    """Neighbours in the model share a bucket, since their gradients are ready at about the same time."""
    assert group.rule is not None
    alike: dict[tuple[Shape, bool], list[str]] = {}
    for name, parameter in group.parameters.items():
        alike.setdefault((tuple(group.rule.unit(parameter.shape)), parameter.ndim == 2), []).append(name)
    for (unit, _), names in alike.items():
        count = max(1, BUCKET_WEIGHTS // group.parameters[names[0]].numel())
        if unit:  # the same number of matrices for each rank
            count = max(1, count // world.size) * world.size
        for start in range(0, len(names), count):
            yield Bucket(group, unit, names[start : start + count], world, dtype)


def worth_compiling(bucket: Bucket) -> bool:
    all_products = bucket.master.is_cpu and bucket.master.ndim > 1  # Muon, on a CPU
    return bucket.master.numel() >= WORTH_COMPILING and not all_products


class ShardedOptimizer:
    def __init__(
        self,
        groups: list[Group],
        world: World,
        dtype: torch.dtype,
        reduce_in_bf16: bool = False,
        compile: Callable[[Any], Any] = lambda function: function,
        add_rows: Callable[[Tensor, Tensor, Tensor], None] = add_rows,
    ) -> None:
        """Takes over the parameters, which must be the same on all ranks, and casts them to `dtype`."""
        self.world, self.dtype, self.compile, self.add_rows, self.updates = world, dtype, compile, add_rows, 0
        self.buckets = [bucket for group in groups if group.rule for bucket in make_buckets(group, world, dtype)]
        self._frozen: dict[str, Tensor] = {}  # as they came, for `master_weights`
        for name, parameter in (each for group in groups if not group.rule for each in group.parameters.items()):
            if world.is_main:
                self._frozen[name] = parameter.detach() if parameter.is_meta else parameter.detach().cpu()
            parameter.data = parameter.data.to(dtype if parameter.ndim == 2 else torch.float32)
        narrowed = [b for b in self.buckets if reduce_in_bf16 and world.size > 1 and b.gradients.dtype == torch.float32]
        self._wires = {bucket: torch.empty_like(bucket.gradients, dtype=torch.bfloat16) for bucket in narrowed}
        self.figures: dict[str, Tensor] = {}  # of the last step, for the log
        self.watch = unwatched  # around each bucket's update: now and then `LayerGauge` measures it
        self._collected: set[str] = set()  # parameters that have a gradient in this step
        self._awaited: dict[Bucket, set[str]] = {}  # in the last backward pass: gradients still to come
        self._reducing: dict[Bucket, Wait] = {}
        collect = partial(ShardedOptimizer._collect, weakref.proxy(self))  # a hook must not keep us alive
        for index, bucket in enumerate(self.buckets):
            for name, parameter in bucket.parameters.items():
                parameter.register_post_accumulate_grad_hook(partial(collect, index, name))

    def calibrate(self, step: int, loss: Callable[[], Tensor]) -> None:
        """Only fp8 has anything to measure: see `kernels/fp8_delayed.py`."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Add one micro-batch's gradients. `is_last` says that the step has no more."""
        self._awaited = {bucket: set(bucket.parameters) for bucket in self.buckets} if is_last else {}
        loss.backward()

    def _collect(self, index: int, name: str, parameter: nn.Parameter) -> None:
        """Autograd calls this as each gradient is ready, in the same order on every rank."""
        assert parameter.grad is not None
        bucket, gradient, parameter.grad = self.buckets[index], parameter.grad, None
        total, is_first = bucket.gradient(name), name not in self._collected
        self._collected.add(name)
        if gradient.is_sparse:
            self.add_rows(total.zero_() if is_first else total, gradient._indices()[0], gradient._values())
        elif is_first:  # it overwrites the last step's, which spares a pass of zeros
            total.copy_(gradient)
        else:
            total.add_(gradient)
        if self._awaited:
            self._awaited[bucket].remove(name)
            if not self._awaited[bucket]:
                self._start_reducing(bucket)

    def _start_reducing(self, bucket: Bucket) -> None:
        for name in bucket.parameters.keys() - self._collected:  # the loss did not depend on it
            bucket.gradient(name).zero_()
        sent = self._wires[bucket].copy_(bucket.gradients) if bucket in self._wires else bucket.gradients
        self._reducing[bucket] = self.world.reduce_scatter(sent)

    @torch.no_grad()
    def step(self, settings: StepSettings) -> None:
        self._receive_all()  # some may have gone unread
        for bucket in self.buckets:
            if bucket not in self._reducing:  # it still waits for a parameter that went unused
                self._start_reducing(bucket)
        by_first_use = list(reversed(self._reducing))  # the backward pass came to them in the opposite order
        self._update(settings)
        for bucket in by_first_use:  # last: collectives run in turn, so to wait for a later one is to wait for these
            wait = self._publish(bucket)
            if self.world.size > 1:
                expect(bucket.parameters.values(), wait)

    def _update(self, settings: StepSettings) -> None:
        lengths = []
        for bucket, wait in self._reducing.items():
            numbers = self.world.to_device(torch.tensor(bucket.rule.numbers(settings, self.updates)))
            update = self.compile(bucket.rule.update) if worth_compiling(bucket) else bucket.rule.update
            wait()
            gradient = self.world.share(self._wires.get(bucket, bucket.gradients)).to(bucket.master.dtype)
            with self.watch(bucket, gradient):
                update(bucket.master, gradient, [*bucket.moments.values()], numbers, self.dtype)
            lengths.append(length(gradient))
        self.forget_gradients()
        # No rank has the whole gradient, but the squares of the shares add up to its square. Nothing is clipped.
        self.figures = {"grad_norm": self.world.sum(torch.stack(lengths).square().sum()).sqrt()}
        self.updates += 1

    def _publish(self, bucket: Bucket) -> Wait:
        if bucket.master.dtype != bucket.weights.dtype:  # otherwise they are the same memory
            self.world.share(bucket.weights).copy_(bucket.master)
        return self.world.all_gather(bucket.weights)

    def _receive_all(self) -> None:
        """Before the buffers are used directly, and not through a parameter."""
        if self.world.size > 1:
            receive(parameter for bucket in self.buckets for parameter in bucket.parameters.values())

    def forget_gradients(self) -> None:
        self._reducing, self._collected = {}, set()

    def open_connections(self) -> None:
        """NCCL takes its memory at its first collectives. These make it do so before we see how many rows fit."""
        for bucket in self.buckets:
            self._start_reducing(bucket)
            self._reducing[bucket]()
        self.world.sum(torch.zeros((), device=self.world.device))
        self.forget_gradients()
        self.publish_weights()

    def pieces(self) -> Iterator[Piece]:
        """All that this rank must save. After writing into them, call `publish_weights`."""
        self._receive_all()
        for bucket in self.buckets:
            yield from bucket.pieces()

    def publish_weights(self) -> None:
        self._receive_all()
        for bucket in self.buckets:
            self._publish(bucket)()

    def master_weights(self) -> dict[str, Tensor]:
        """The whole model at full precision, in rank 0's host memory. Other ranks help, and get nothing."""
        self._receive_all()
        weights = dict(self._frozen)
        for bucket in self.buckets:
            full = torch.empty_like(bucket.gradients)
            self.world.share(full).copy_(bucket.master)
            self.world.all_gather(full)()
            if self.world.is_main:
                for name, parameter in bucket.parameters.items():
                    weights[name] = full[bucket.spans[name]].view(parameter.shape).to("cpu", copy=True)
        return weights
