"""Several parameters in one buffer, so that one collective moves them and one call updates them.

The buffer is a stack of units (single weights for AdamW, whole matrices for Muon), padded with zeros until
the ranks can share it equally. The model's parameters become views of it.

    weights    [ q0 | k0 | v0 | o0 | q1 | k1 | v1 | o1 | pad ]     on every rank, in the compute dtype
    gradients  [ q0 | k0 | v0 | o0 | q1 | k1 | v1 | o1 | pad ]     on every rank, in fp32
    master, moments          [ o0 | q1 | k1 ]                      rank 1 of 3: its share alone
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nanochat.optim.rule import Group, Shape
from nanochat.runtime.world import World

BUCKET_WEIGHTS = 2**25  # large enough to fill a link, small enough that the first is sent early
ALIGNMENT = 8  # weights: 16 bytes in bf16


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

    def pieces(self) -> Iterator[Piece]:
        """Views of this rank's state, without the padding."""
        offset = self.world.rank * len(self.master)
        for name, span in self.spans.items():
            start, stop = max(span.start, offset), min(span.stop, offset + len(self.master))
            if start < stop:
                for slot, tensor in {"weights": self.master, **self.moments}.items():
                    mine = tensor[start - offset : stop - offset]
                    yield Piece(name, slot, start - span.start, span.stop - span.start, mine)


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
