"""The model: embed the tokens, refine them through a stack of blocks, and predict the next one.

It is GPT-2 with what has been learned since: RMS norms, rotary positions, normalised queries and keys,
sliding windows, a squared ReLU and no biases. A few cheap extras come from the speedrun community, and are
here because they measurably help: the smear, value tables, re-adding the input, and the backout.

Shapes: B batch, T time, C width, H heads, D head size, V vocabulary.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanochat.model.attention import Attention
from nanochat.model.cache import KVCache
from nanochat.model.config import SMEAR_CHANNELS, VALUE_GATE_CHANNELS, ModelConfig
from nanochat.model.fp8 import Fp8Weight, fp8_linear, quantize_weight, suits_fp8
from nanochat.model.kernels import PLAIN, Kernels
from nanochat.model.loss import capped, chunk_size, chunked_loss, fused_loss, plain_loss

Rotation = tuple[Tensor, Tensor]  # cosines and sines, (B or 1, T, 1, D/2)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))  # `GPT.initialize` or a checkpoint fills it


def rms(x: Tensor, scale: Tensor | None = None) -> Tensor:
    x = F.rms_norm(x, (x.size(-1),), eps=2**-23)  # given, since the default would change with the dtype
    return x if scale is None else x * scale.to(x.dtype)


def rotation(positions: Tensor, head_dim: int, dtype: torch.dtype) -> Rotation:
    """Each pair of channels turns at its own speed, so q·k depends only on how far apart they are."""
    speeds = 1 / torch.pow(100_000, torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, :, None, None] * speeds
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(x: Tensor, turn: Rotation) -> Tensor:
    (cos, sin), (first, second) = turn, x.chunk(2, dim=-1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.cast: Fp8Weight | None = None  # see `GPT.cast_weights`
        self.multiply: Callable[[Tensor, Tensor], Tensor] = F.linear  # `cpu_linear.py` has another, for decoding

    def forward(self, x: Tensor, fp8: bool = False) -> Tensor:
        return fp8_linear(x, self.weight, self.cast) if fp8 and self.cast else self.multiply(x, self.weight)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        C = config.width
        self.head_dim, self.window = config.head_dim, config.window(layer)
        self.query, self.key, self.value, self.output = Linear(C, C), Linear(C, C), Linear(C, C), Linear(C, C)
        if config.has_value_table(layer):
            self.value_gate = Linear(VALUE_GATE_CHANNELS, config.heads)

    def project(self, x: Tensor, looked_up: Tensor | None, turn: Rotation, fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
        """(B, T, C) -> what each position looks for, what it is found by, and what it then tells."""
        by_head = (*x.shape[:2], -1, self.head_dim)  # (B, T, H, D)
        q, k, v = (self.query(x, fp8).view(by_head), self.key(x, fp8).view(by_head), self.value(x, fp8).view(by_head))
        if looked_up is not None:  # a value that depends on the token alone: capacity for no FLOPs
            gate = 3 * torch.sigmoid(self.value_gate(x[..., :VALUE_GATE_CHANNELS]))  # (B, T, H)
            v = v + gate[..., None] * looked_up.view(by_head)
        return 1.2 * rms(rotate(q, turn)), 1.2 * rms(rotate(k, turn)), v  # normed, so scores cannot blow up


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.stream_weight, self.input_weight = parameter(), parameter()
        self.attention = SelfAttention(config, layer)
        self.value_table = parameter(config.padded_vocab_size, config.width) if config.has_value_table(layer) else None
        self.norm_scale = parameter(config.width) if config.norm_scales else None
        self.up, self.down = Linear(config.width, config.mlp_width), Linear(config.mlp_width, config.width)

    def forward(
        self, x: Tensor, x0: Tensor, looked_up: Tensor | None, turn: Rotation, attend: Attention, kernels: Kernels
    ) -> Tensor:
        """Attention is a kernel of its own. What lies around it is compiled, and the same for every window."""
        x, q, k, v = kernels.compile(Block.before_attention)(self, x, x0, looked_up, turn, kernels.fp8)
        attended = attend(q, k, v, self.attention.window).flatten(2)  # (B, T, C)
        return kernels.compile(Block.after_attention)(self, x, attended, kernels.fp8)

    def before_attention(
        self, x: Tensor, x0: Tensor, looked_up: Tensor | None, turn: Rotation, fp8: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x = self.stream_weight * x + self.input_weight * x0  # every layer sees the input afresh
        return x, *self.attention.project(rms(x), looked_up, turn, fp8)

    def after_attention(self, x: Tensor, attended: Tensor, fp8: bool) -> Tensor:
        x = x + self.attention.output(attended, fp8)
        return x + self.down(F.relu(self.up(rms(x, self.norm_scale), fp8)).square(), fp8)


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = parameter(config.padded_vocab_size, config.width)
        self.smear_gate, self.smear_weight = parameter(SMEAR_CHANNELS), parameter()
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.depth))
        self.backout_weight = parameter()
        self.norm_scale = parameter(config.width) if config.norm_scales else None
        self.head = Linear(config.width, config.padded_vocab_size)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations, tables and matrices. Scalars and vectors always stay in fp32."""
        return self.embedding.dtype

    def forward(self, tokens: Tensor, kernels: Kernels = PLAIN, cache: KVCache | None = None) -> Tensor:
        """(B, T) tokens -> (B, T, V) logits for the token after each."""
        return self.logits(self.hidden(tokens, kernels, cache))

    def hidden(self, tokens: Tensor, kernels: Kernels = PLAIN, cache: KVCache | None = None) -> Tensor:
        """(B, T) tokens -> (B, T, C), all but the head. With a cache, the tokens continue its rows."""
        if cache is None:
            positions, before = torch.arange(tokens.size(1), device=tokens.device)[None], tokens[:, :1]
        else:
            positions, before = cache.append(tokens)
        turn = rotation(positions, self.config.head_dim, self.dtype)
        # Lookups stay outside compiled code, which would add up their gradients in a random order.
        embedded = F.embedding(torch.cat([before, tokens], dim=1), self.embedding)
        x0 = kernels.compile_small(GPT.smear)(self, embedded, positions)
        x = middle = x0.view_as(x0)  # a tensor of its own, or the first block would be compiled apart
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            looked_up = None if block.value_table is None else F.embedding(tokens, block.value_table)
            attend = kernels.attention if cache is None else cache.attention(layer, positions, kernels.attention)
            x = block(x, x0, looked_up, turn, attend, kernels)
            if layer == self.config.depth // 2:
                middle = x
        return kernels.compile_small(GPT.back_out)(self, x, middle)

    def smear(self, embedded: Tensor, positions: Tensor) -> Tensor:
        """(B, 1+T, C) -> (B, T, C): mix some of the previous token into each, a head start on bigrams."""
        embedded = rms(embedded)
        previous, current = embedded[:, :-1], embedded[:, 1:]
        gate = torch.sigmoid((current[..., :SMEAR_CHANNELS] * self.smear_gate).sum(dim=-1))  # (B, T), in fp32
        gate = self.smear_weight * gate * (positions > 0)  # nothing comes before the first token
        return current + gate[..., None].to(current.dtype) * previous

    def back_out(self, x: Tensor, middle: Tensor) -> Tensor:
        """Take away some of the halfway stream: features that later layers needed and the head does not."""
        return rms(x - self.backout_weight * middle, self.norm_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., C) -> (..., V), in fp32."""
        return capped(self.head(hidden), self.config.vocab_size)

    def loss(self, tokens: Tensor, targets: Tensor, kernels: Kernels = PLAIN) -> Tensor:
        """The cross-entropy of (B, T) targets, summed. The caller knows how many count on all ranks."""
        hidden, targets = self.hidden(tokens, kernels).flatten(0, 1), targets.flatten()
        cast = self.head.cast if kernels.fp8 else None
        if kernels.chunk_logits is None:
            return plain_loss(hidden, self.head.weight, targets, self.config.vocab_size, cast)
        loss = partial(kernels.compile(fused_loss), vocab_size=self.config.vocab_size, cast=cast)
        chunk = chunk_size(len(hidden), self.config.padded_vocab_size, kernels.chunk_logits)
        return chunked_loss(hidden, self.head.weight, targets, loss, chunk)

    @torch.no_grad()
    def cast_weights(self, kernels: Kernels) -> None:
        """Refresh the fp8 copies of the weights. Call it after each update."""
        for module in self.modules():
            if isinstance(module, Linear) and suits_fp8(module.weight):
                module.cast = kernels.compile(quantize_weight)(module.weight) if kernels.fp8 else None

    @torch.no_grad()
    def initialize(self, seed: int) -> "GPT":
        """Each block's two outputs start at zero, so the network starts shallow and grows into its depth."""
        random = torch.Generator(self.device).manual_seed(seed)
        bound = math.sqrt(3 / self.config.width)  # uniform in ±bound keeps the variance of its input
        self.embedding.normal_(0, 0.8, generator=random)
        self.head.weight.normal_(0, 0.001, generator=random)
        self.smear_gate.uniform_(0, 0.02, generator=random)
        self.smear_weight.zero_()
        self.backout_weight.fill_(0.2)
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            attention, how_deep = block.attention, layer / max(1, self.config.depth - 1)
            block.stream_weight.fill_(1.15 - 0.10 * how_deep)
            block.input_weight.fill_(0.20 - 0.15 * how_deep)
            for projection in (attention.query, attention.key, attention.value):
                projection.weight.uniform_(-bound, bound, generator=random)
            block.up.weight.uniform_(-0.4 * bound, 0.4 * bound, generator=random)
            attention.output.weight.zero_()
            block.down.weight.zero_()
            if block.value_table is not None:
                block.value_table.uniform_(-bound, bound, generator=random)
                attention.value_gate.weight.uniform_(0, 0.02, generator=random)
        for name, weight in self.named_parameters():
            if name.endswith("norm_scale"):
                weight.fill_(1)
        return self
