"""Three ways for a weight that is not trained to take less memory. The twin is the parameter.

Decoding is bound by reading the weights, so smaller ones are faster ones. An `Int8Matrix` stores each block of
neighbouring weights as whole numbers from −127 to 127, and one scale: [0.50, −0.21, 0.03] becomes [127, −53, 8] times
0.50/127. A CPU rounds the activations in the same way, and can then multiply integers.

Tables are over half of a large model's weights, but a token needs just one row of each. So on a CPU a `DiskWeight`
reads that row from the file, in the precision that it has there. The system keeps the file cached while it has room.

Under LoRA the matrices are frozen, and most of what a run holds. A `CodedMatrix` keeps one in 8 or 4 bits a weight, and
lets gradients pass through it (QLoRA, arXiv 2305.14314).

Shapes: M rows of input, K inputs, N outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanochat.model.config import Role
from nanochat.model.layers import Declaration, Linear, Transformer, declared_parameters

if TYPE_CHECKING:
    from nanochat.runtime.weights_file import TensorFile

BLOCK = 64  # neighbouring weights that share a scale
# Quantiles of the normal distribution, which weights roughly follow. So the 16 codes are used about equally often.
NF4 = (-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0,
       0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1)  # fmt: skip


def bands(matrix: Tensor, weights: int = 2**18) -> list[slice]:
    """Runs of rows that stay in a CPU's cache while it works on them."""
    N, K = matrix.shape
    rows = max(1, weights // K) if matrix.is_cpu else N
    return [slice(start, start + rows) for start in range(0, N, rows)]


def in_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """(..., K) -> whole numbers (..., blocks, BLOCK) and their scales (..., blocks, 1), both in fp32."""
    blocks = F.pad(x.float(), (0, -x.size(-1) % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
    return (blocks / scales).round_(), scales


class StandIn(nn.Module):
    """Stands where an (N, K) parameter stood. `F.linear` and `F.embedding` hand their work to `__torch_function__`,
    so no model needs to know of it."""

    rows: Callable[[Tensor], Tensor]  # (...) tokens -> (..., K)
    linear: Callable[[Tensor], Tensor]  # (..., K) -> (..., N)

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = weight.shape, dtype
        # A model learns its device and precision from its parameters.
        self.empty = nn.Parameter(weight.new_empty(0, 0, dtype=dtype), requires_grad=False)

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    def __torch_function__(cls, function: Callable[..., Tensor], types: Any, args: Any, kwargs: Any = None) -> Tensor:
        x, weight = args
        return {F.linear: weight.linear, F.embedding: weight.rows}[function](x)


class Int8Matrix(StandIn):
    """The products here are in floats. `onnx_graph.py` has ONNX Runtime do the same in integers."""

    values: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        N, blocks = len(weight), -(-weight.size(1) // BLOCK)
        self.register_buffer("values", weight.new_empty(N, blocks, BLOCK, dtype=torch.int8))
        self.register_buffer("scales", weight.new_empty(N, blocks, 1, dtype=dtype))
        for rows in bands(weight):
            self.values[rows], self.scales[rows] = in_blocks(weight[rows])

    def rows(self, tokens: Tensor | slice) -> Tensor:
        return (self.values[tokens] * self.scales[tokens]).flatten(-2)[..., : self.shape[1]]

    def linear(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            x = torch.mul(*in_blocks(x)).flatten(-2)[..., : x.size(-1)].to(x.dtype)
        return torch.cat([F.linear(x, self.rows(band)) for band in bands(self.values.flatten(1), 2**20)], dim=-1)


class DiskWeight(StandIn):
    def __init__(self, file: "TensorFile", name: str, dtype: torch.dtype) -> None:
        super().__init__(file.map(name), dtype)
        self.file, self.name = file, name

    def stored(self) -> Tensor:
        self.file.require_unchanged()
        return self.file.map(self.name)

    def rows(self, tokens: Tensor) -> Tensor:
        self.file.require_unchanged()
        return self.file.rows(self.name, tokens.flatten().tolist()).view(*tokens.shape, -1).to(self.dtype)

    def linear(self, x: Tensor) -> Tensor:
        return F.linear(x, self.stored().to(self.dtype))


def suits(weight: Tensor, declaration: Declaration) -> bool:
    """Every matrix and table but the gates, which are tiny."""
    return weight.ndim == 2 and declaration.role != Role.GATE


def substitute(model: Transformer, name: str, weight: nn.Module | nn.Parameter) -> None:
    path, _, attribute = name.rpartition(".")
    delattr(model.get_submodule(path), attribute)
    setattr(model.get_submodule(path), attribute, weight)


class CodedMatrix(nn.Module):
    """Each weight is its block's scale times one of a few levels, and only the level's number is stored."""

    codes: Tensor
    levels: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, kind: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = weight.shape
        levels = torch.tensor(NF4 if kind == "nf4" else range(-127, 128), dtype=dtype, device=weight.device)
        midpoints = (levels[:-1].float() + levels[1:]) / 2
        # Filled band by band: between the kept arrays, large temporary ones would leave holes that a CPU's heap keeps.
        codes = weight.new_empty(-(-weight.numel() // BLOCK), BLOCK // 2 if kind == "nf4" else BLOCK, dtype=torch.uint8)
        scales = weight.new_empty(len(codes), 1, dtype=dtype)
        for rows in bands(codes, 2**14):
            band = weight.flatten()[rows.start * BLOCK : rows.stop * BLOCK].float()
            blocks = F.pad(band, (0, -len(band) % BLOCK)).view(-1, BLOCK)
            scales[rows] = (blocks.abs().amax(dim=1, keepdim=True) / levels[-1]).clamp(min=1e-30)
            found = torch.bucketize(blocks / scales[rows], midpoints, out_int32=True)
            codes[rows] = 16 * found[:, 0::2] + found[:, 1::2] if kind == "nf4" else found
        if kind == "nf4":  # a byte stands for a pair of levels
            levels = torch.cartesian_prod(levels, levels)
        for name, tensor in {"codes": codes.flatten(), "levels": levels, "scales": scales}.items():
            self.register_buffer(name, tensor, persistent=False)

    def product(self, x: Tensor) -> Tensor:
        blocks = self.levels.index_select(0, self.codes.int()).view(-1, BLOCK) * self.scales
        return F.linear(x, blocks.flatten()[: self.shape.numel()].view(self.shape).to(x.dtype))


def frozen_linear(x: Tensor, matrix: Tensor | CodedMatrix) -> Tensor:
    """The backward pass decodes a matrix again. Autograd would keep it until then, and nothing would be saved."""
    if isinstance(matrix, Tensor):
        return F.linear(x, matrix.to(x.dtype))  # the model computes in fp32 until it has an optimizer
    if not x.requires_grad:
        return matrix.product(x)
    return checkpoint(matrix.product, x, use_reentrant=False, preserve_rng_state=False)


def freeze_matrices(
    model: Transformer, file: "TensorFile", device: torch.device, dtype: torch.dtype, kind: str | None
) -> None:
    """For LoRA. Each matrix goes from the file straight to the form that it is used in, and is no parameter any more.
    `as_stored` reads it again, when its correction is added to it."""

    def as_stored(name: str) -> Tensor:
        file.require_unchanged()
        return file.map(name)

    for name in [name for name, _, said in declared_parameters(model) if said.role == Role.MATRIX]:
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, Linear):
            del owner.weight
            vars(owner).update(as_stored=partial(as_stored, name), multiply=frozen_linear)
            if kind:
                owner.add_module("weight", CodedMatrix(as_stored(name).to(device), kind, dtype))
            else:
                owner.register_buffer("weight", as_stored(name).to(device, dtype, copy=True), persistent=False)
