"""How likely a model finds each option of a prompt, computed plainly: one forward pass an option.

`fast_scoring.py` gives the same numbers sooner, and `hf_scoring.py` gives them for other people's models.

Shapes: B rows, T time, M scored tokens, V vocabulary.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanochat.evals.prompts import Option, Prompt
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.tokenizer.bpe import Tokenizer


class Score(NamedTuple):
    loss: float  # the mean over the option's scored tokens
    exact: bool  # whether each of them was the model's top token


UNSCORED = Score(math.inf, False)  # an option with no scored token never wins
Scored = Iterator[tuple[Prompt, list[Score]]]


class Scorer(Protocol):
    def encode(self, text: str) -> list[int]:
        """With the token that starts a document in front."""

    def score(self, prompts: Sequence[Prompt]) -> Scored:
        """Each prompt with a score for each option, in any order."""


class PlainScorer:
    def __init__(self, model: GPT, kernels: Kernels, tokenizer: Tokenizer) -> None:
        self.model, self.kernels, self.tokenizer = model, kernels.for_inference(), tokenizer

    def encode(self, text: str) -> list[int]:
        return [self.tokenizer.bos, *self.tokenizer.encode(text)]

    def score(self, prompts: Sequence[Prompt]) -> Scored:
        for prompt in prompts:
            yield prompt, [self._score_option(option) for option in prompt.options]

    @torch.no_grad()
    def _score_option(self, option: Option) -> Score:
        if not option.scored:
            return UNSCORED
        tokens = torch.tensor(option.tokens, device=self.model.device)
        logits = self.model(tokens[None, :-1], self.kernels)[0]  # (T, V); position t predicts token t+1
        logits, targets = logits[option.start - 1 :], tokens[option.start :]
        return Score(float(F.cross_entropy(logits, targets)), bool((logits.argmax(dim=-1) == targets).all()))


# What the scorers that work in batches have in common.


def batches(
    prompts: Sequence[Prompt], lengths: Callable[[Prompt], tuple[int, ...]], budget: int
) -> Iterator[list[Prompt]]:
    """Runs of prompts of like length, so that little is padding, of at most `budget` tokens with it.

    `lengths` gives a prompt's parts, each of which is padded apart. A prompt over the budget goes alone.
    """
    batch: list[Prompt] = []
    widths: tuple[int, ...] = ()
    for own, prompt in sorted(((lengths(prompt), prompt) for prompt in prompts), key=lambda pair: pair[0]):
        widths = tuple(map(max, widths or own, own))
        if batch and (len(batch) + 1) * sum(widths) > budget:
            yield batch
            batch, widths = [], own
        batch.append(prompt)
    if batch:
        yield batch


def padded(rows: Sequence[list[int]]) -> Tensor:
    """(B, T), padded on the right, where no real token of a causal model ever looks."""
    width = max(1, *map(len, rows))
    return torch.from_numpy(np.array([row + [0] * (width - len(row)) for row in rows], dtype=np.int64))


def scored_places(options: Sequence[Option], offsets: Sequence[int]) -> Tensor:
    """(3, M): for each scored token, the row and column that predict it, and the token itself.

    Row r holds `options[r]` from its token `offsets[r]` on.
    """
    places = [
        (row, position - 1 - offset, option.tokens[position])
        for row, (option, offset) in enumerate(zip(options, offsets, strict=True))
        for position in range(option.start, len(option.tokens))
    ]
    return torch.tensor(places, dtype=torch.long).view(-1, 3).T.contiguous()


def judge(logits: Tensor, targets: Tensor) -> Tensor:
    """(M, V) and (M,) -> (M, 2): each token's loss, and 1 if it was not the top token."""
    losses = F.cross_entropy(logits.float(), targets, reduction="none")
    return torch.stack([losses, (logits.argmax(dim=-1) != targets).float()], dim=1)


def collect(judged: Tensor, options: Sequence[Option]) -> list[Score]:
    """From `judge`'s rows for these options in turn. This is a batch's only wait for the device."""
    rows, scores = iter(judged.tolist()), []
    for option in options:
        own = list(islice(rows, option.scored))
        losses, misses = [row[0] for row in own], [row[1] for row in own]
        scores.append(Score(sum(losses) / len(own), not any(misses)) if own else UNSCORED)
    return scores
