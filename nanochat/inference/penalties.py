"""Small models fall into loops. A penalty lowers the logits of tokens that have already occurred.

Shapes: B rows, V vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Penalties(NamedTuple):
    frequency: float = 0.0  # taken off for each time that the reply has used a token, as OpenAI defines it
    presence: float = 0.0  # taken off once
    repetition: float = 1.0  # a factor, for the prompt's tokens too (CTRL, arXiv 1909.05858)


class Penalizer:
    def __init__(
        self, rows: list[Penalties], prompts: list[list[int]], replies: list[list[int]], V: int, device: torch.device
    ) -> None:
        def counts(texts: list[list[int]]) -> Tensor:  # (B, V)
            counted = [torch.tensor(tokens, dtype=torch.long).bincount(minlength=V) for tokens in texts]
            return torch.stack(counted).to(device, non_blocking=True)

        self.in_prompt, self.counts = counts(prompts) > 0, counts(replies)
        settings = torch.tensor(rows, dtype=torch.float32).to(device, non_blocking=True)
        self.frequency, self.presence, self.repetition = settings.T[:, :, None]  # (B, 1) each

    def __call__(self, logits: Tensor) -> Tensor:
        """(B, V) -> (B, V)."""
        in_reply = self.counts > 0
        lowered = torch.where(logits > 0, logits / self.repetition, logits * self.repetition)
        return (
            lowered.where(self.in_prompt | in_reply, logits) - self.frequency * self.counts - self.presence * in_reply
        )

    def count(self, tokens: Tensor) -> None:
        """The (B, 1) tokens that were just taken."""
        self.counts.scatter_add_(1, tokens, torch.ones_like(tokens))
