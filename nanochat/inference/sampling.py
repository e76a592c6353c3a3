"""From logits to a token. Each row has its own settings and its own random number, so what a sequence
samples does not depend on which others share its batch."""

import torch
from torch import Tensor


class Sampler:
    def __init__(self, temperatures: list[float], top_ks: list[int | None], vocab_size: int, device: torch.device):
        """An entry for each row. Temperature 0 takes the likeliest token."""
        limits = [min(vocab_size, k or vocab_size) if t else 1 for t, k in zip(temperatures, top_ks, strict=True)]
        self.widest = max(limits)
        settings = torch.tensor([temperatures, limits], dtype=torch.float32).to(device, non_blocking=True)
        self.temperatures, self.limits = settings[:, :, None]  # (B, 1) each

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """(B, V) logits and (B,) draws, uniform in [0, 1) -> (B,) tokens."""
        if self.widest == 1:
            return logits.argmax(dim=-1)
        best, tokens = logits.topk(self.widest)  # (B, K), the likeliest first
        weights = ((best - best[:, :1]) / self.temperatures.clamp(min=1e-6)).exp()
        weights = weights * (torch.arange(self.widest, device=logits.device) < self.limits)
        # Lay the weights end to end, and see on which one the draw falls.
        ends = weights.cumsum(dim=1)
        return tokens.gather(1, (ends < draws[:, None] * ends[:, -1:]).sum(dim=1, keepdim=True))[:, 0]
