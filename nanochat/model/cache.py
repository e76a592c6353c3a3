"""The KV cache. A token's keys and values never change, so decoding keeps them and feeds only the new token.

Each row is one sequence with its own length. What lies past a row's length is stale and masked out, which
makes padding and rewinding free. The twin is the model's forward pass over the whole sequence.

Shapes: L layers, B rows, H heads, S capacity, D head size, T new tokens.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.model.attention import Attention, visible
from nanochat.model.config import ModelConfig


@dataclass
class KVCache:
    keys: Tensor  # (L, B, H, S, D)
    values: Tensor  # (L, B, H, S, D)
    tokens: Tensor  # (B, S): the smear needs the token before the new ones
    lengths: list[int]  # on the host, so that slicing by them never waits for the device

    @classmethod
    def empty(
        cls, config: ModelConfig, rows: int, capacity: int, device: torch.device, dtype: torch.dtype
    ) -> "KVCache":
        # Zeros, not `empty`: a mask hides any number, but not a NaN.
        keys = torch.zeros(config.depth, rows, config.heads, capacity, config.head_dim, device=device, dtype=dtype)
        tokens = torch.zeros(rows, capacity, device=device, dtype=torch.long)
        return cls(keys, torch.zeros_like(keys), tokens, [0] * rows)

    def view(self, first_row: int, lengths: list[int]) -> "KVCache":
        """Some of the rows, at the given lengths, in the same memory."""
        rows = slice(first_row, first_row + len(lengths))
        return KVCache(self.keys[:, rows], self.values[:, rows], self.tokens[rows], list(lengths))

    def rewind(self, lengths: list[int]) -> None:
        """Forget all but the first `lengths[row]` tokens of each row."""
        self.lengths = list(lengths)

    def copy_row(self, source: int, target: int, length: int) -> None:
        self.keys[:, target, :, :length] = self.keys[:, source, :, :length]
        self.values[:, target, :, :length] = self.values[:, source, :, :length]
        self.tokens[target, :length] = self.tokens[source, :length]

    def append(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Make room for (B, T) tokens. Returns their positions (B, T) and the token before them (B, 1)."""
        starts = torch.tensor(self.lengths).to(tokens.device, non_blocking=True)[:, None]
        self.lengths = [length + tokens.size(1) for length in self.lengths]
        if max(self.lengths) > self.tokens.size(1):
            raise ValueError(f"{max(self.lengths)} tokens do not fit a cache of {self.tokens.size(1)}")
        positions = starts + torch.arange(tokens.size(1), device=tokens.device)
        self.tokens.scatter_(1, positions, tokens)
        return positions, self.tokens.gather(1, (starts - 1).clamp(min=0))

    def attention(self, layer: int, positions: Tensor, prefill: Attention) -> Attention:
        """This layer's attention for the tokens just appended. `prefill` serves when nothing came before."""
        keys, values = self.keys[layer], self.values[layer]  # (B, H, S, D)
        T, end = positions.size(1), max(self.lengths)

        def attend(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:  # (B, T, H, D)
            slots = positions[:, :, None, None].expand_as(k)
            keys.transpose(1, 2).scatter_(1, slots, k)
            values.transpose(1, 2).scatter_(1, slots, v)
            if end == T:
                return prefill(q, k, v, window)
            start = max(0, min(self.lengths) - T - window)  # no row's window reaches further back
            mask = visible(positions, torch.arange(start, end, device=q.device), window)[:, None]
            near_keys, near_values = keys[:, :, start:end], values[:, :, start:end]
            return F.scaled_dot_product_attention(q.transpose(1, 2), near_keys, near_values, mask).transpose(1, 2)

        return attend
