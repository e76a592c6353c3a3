"""From logits to a token. Each row has its own settings and its own random number, so what a sequence
samples does not depend on which others share its batch. Read `plain_sample` first: it is the twin of `Sampler`.

Shapes: B rows, T time, V vocabulary.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def plain_sample(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float, draw: float, min_p: float = 0
) -> int:
    """One row's (V,) logits, and a draw that is uniform in [0, 1)."""
    if temperature == 0:
        return int(logits.argmax())
    best, tokens = (logits / temperature).topk(top_k or len(logits))
    enough = int((best.softmax(dim=0).cumsum(dim=0) < top_p).sum()) + 1  # the fewest that make up top_p
    enough = min(enough, int(((best - best[0]).exp() >= min_p).sum()))  # none far less likely than the best
    chances = torch.zeros_like(logits)
    chances[tokens[:enough]] = best[:enough].softmax(dim=0)
    return int((chances.cumsum(dim=0) <= draw).sum())


class Sampler:
    def __init__(
        self,
        temperatures: list[float],
        top_ks: list[int | None],
        top_ps: list[float],
        vocab_size: int,
        device: torch.device,
        min_ps: Sequence[float] = (),
    ) -> None:
        """An entry for each row. Temperature 0 takes the likeliest token."""
        limits = [min(vocab_size, k or vocab_size) if t else 1 for t, k in zip(temperatures, top_ks, strict=True)]
        cut = [limit < vocab_size or p < 1 for limit, p in zip(limits, top_ps, strict=True)]
        self.widest = max(limits)
        self.ranked = max(compress(limits, cut), default=0)  # sorting is slow, so only as far as a cut needs
        settings = torch.tensor([temperatures, limits, top_ps, cut], dtype=torch.float32).to(device, non_blocking=True)
        self.temperatures, self.limits, self.top_ps, self.cut = settings[:, :, None]  # (B, 1) each
        self.min_ps = torch.tensor(min_ps)[:, None].to(device, non_blocking=True) if any(min_ps) else None

    def __call__(self, logits: Tensor, draws: Tensor) -> Tensor:
        """(B, V) logits and (B,) draws, uniform in [0, 1) -> (B,) tokens."""
        if self.widest == 1:
            return logits.argmax(dim=-1)
        if 2 * self.widest >= logits.size(1):
            return self._draw(logits, draws)[:, 0]
        # Every row has a top-k, so one pass over the vocabulary will do. The spare half is for ties at the cut.
        tokens = logits.topk(2 * self.widest).indices.sort().values
        return tokens.gather(1, self._draw(logits.gather(1, tokens), draws))[:, 0]

    def _draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        """(B, 1): a column of `logits` for each row."""
        highest, likeliest = logits.max(dim=-1, keepdim=True)
        weights = ((logits - highest) / self.temperatures.clamp(min=1e-6)).exp()
        if self.ranked:
            weights = weights * (weights >= self._lightest_kept(weights))
        if self.min_ps is not None:
            weights = weights * (weights >= self.min_ps)  # the likeliest token weighs 1
        # Lay the weights end to end, and see on which one the draw falls.
        ends = weights.cumsum(dim=1)
        drawn = torch.searchsorted(ends, draws[:, None].clamp(max=1 - 2**-20) * ends[:, -1:], right=True)
        drawn = drawn.clamp(max=ends.size(1) - 1)  # only NaNs lead past the end
        return drawn.where(self.limits > 1, likeliest)

    def _lightest_kept(self, weights: Tensor) -> Tensor:
        """(B, V) -> (B, 1). Top-k keeps the k heaviest, and top-p as few of those as make up p of their sum."""
        if weights.is_cpu:  # NumPy sorts a vocabulary twenty times faster
            best = torch.from_numpy(np.sort(weights.numpy())).flip(1)[:, : self.ranked]
        else:
            best = weights.topk(self.ranked).values
        ends = (best * (torch.arange(self.ranked, device=best.device) < self.limits)).cumsum(dim=1)
        return best.gather(1, (ends < self.top_ps * ends[:, -1:]).sum(dim=1, keepdim=True)) * self.cut


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before temperature and cuts."""

    chosen: float
    likeliest: list[tuple[int, float]]  # (token, log-probability)


def odds_of(logits: Tensor, tokens: Tensor, alternatives: int) -> list[Logprobs]:
    """(T, V) logits and the (T,) tokens that were taken."""
    log_odds = logits.log_softmax(dim=-1)
    best, likeliest = log_odds.topk(alternatives)
    columns = log_odds.gather(1, tokens[:, None])[:, 0].tolist(), likeliest.tolist(), best.tolist()
    return [Logprobs(chosen, list(zip(ids, values, strict=True))) for chosen, ids, values in zip(*columns, strict=True)]


class Penalties(NamedTuple):
    """Small models fall into loops. A penalty lowers the logits of tokens that have already occurred."""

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
