"""From logits to a token. Each row has its own settings and its own random number, so what a sequence
samples does not depend on which others share its batch."""

import torch
from torch import Tensor


def sample(logits: Tensor, temperatures: list[float], top_ks: list[int | None], draws: list[float]) -> Tensor:
    """(B, V) logits -> (B,) tokens. `draws` are uniform in [0, 1). Temperature 0 takes the likeliest."""
    if not any(temperatures):
        return logits.argmax(dim=-1)
    V = logits.size(1)
    limits = [1 if t == 0 else min(V, k or V) for t, k in zip(temperatures, top_ks, strict=True)]
    settings = torch.tensor([temperatures, limits, draws], dtype=torch.float32).to(logits.device)
    temperature, limit, draw = settings[:, :, None]  # (B, 1) each
    best, tokens = logits.topk(max(limits))  # (B, K), the likeliest first
    weights = ((best - best[:, :1]) / temperature.clamp(min=1e-6)).exp()
    weights = weights * (torch.arange(best.size(1), device=logits.device) < limit)
    # Lay the weights end to end, and see on which one the draw falls.
    ends = weights.cumsum(dim=1)
    return tokens.gather(1, (ends < draw * ends[:, -1:]).sum(dim=1, keepdim=True))[:, 0]
