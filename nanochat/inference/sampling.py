"""From logits to a token. Each row has its own settings and its own random number, so what a sequence
samples does not depend on which others share its batch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sampler:
    def __init__(
        self,
        temperatures: list[float],
        top_ks: list[int | None],
        top_ps: list[float],
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """An entry for each row. Temperature 0 takes the likeliest token."""
        limits = [min(vocab_size, k or vocab_size) if t else 1 for t, k in zip(temperatures, top_ks, strict=True)]
        self.widest = max(limits)
        settings = torch.tensor([temperatures, limits, top_ps], dtype=torch.float32).to(device, non_blocking=True)
        self.temperatures, self.limits, self.top_ps = settings[:, :, None]  # (B, 1) each

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """(B, V) logits and (B,) draws, uniform in [0, 1) -> (B,) tokens."""
        if self.widest == 1:
            return logits.argmax(dim=-1)
        best, tokens = logits.topk(self.widest)  # (B, K), the likeliest first
        weights = ((best - best[:, :1]) / self.temperatures.clamp(min=1e-6)).exp()
        weights = weights * (torch.arange(self.widest, device=logits.device) < self.limits)
        # Lay the weights end to end, cut after the one that reaches top_p of them, and see where the draw falls.
        ends = weights.cumsum(dim=1)
        cut = ends.gather(1, (ends < self.top_ps * ends[:, -1:]).sum(dim=1, keepdim=True))
        return tokens.gather(1, (ends < draws[:, None] * cut).sum(dim=1, keepdim=True))[:, 0]


class Odds(NamedTuple):
    """The model's own log-probabilities, before temperature and cuts."""

    chosen: float
    likeliest: list[tuple[int, float]]  # (token, log-probability)


def odds_of(logits: Tensor, tokens: Tensor, alternatives: int) -> list[Odds]:
    """(T, V) logits and the (T,) tokens that were taken."""
    log_odds = logits.log_softmax(dim=-1)
    best, likeliest = log_odds.topk(alternatives)
    columns = log_odds.gather(1, tokens[:, None])[:, 0].tolist(), likeliest.tolist(), best.tolist()
    return [Odds(chosen, list(zip(ids, values, strict=True))) for chosen, ids, values in zip(*columns, strict=True)]
