"""What the engine is asked for, what it answers with, and one request's state in between."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nanochat.inference.penalties import Penalties
from nanochat.inference.sampling import Logprobs
from nanochat.inference.tools import ToolWatcher
from nanochat.tokenizer.bpe import Tokenizer

FREE = -1  # no token is forced here


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # the calculator's count too
    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0
    top_p: float = 1.0
    alternatives: int | None = None  # give each token's odds, with so many of the likeliest tokens
    min_p: float = 0.0
    penalties: Penalties | None = None
    score_prompt: bool = False  # give the log-probabilities of the prompt's tokens too


class Token(NamedTuple):
    request: int  # requests are numbered in the order they came
    id: int  # `assistant_end` or `bos` ends a reply
    forced: bool  # written by the calculator, not the model
    last: bool
    odds: Logprobs | None
    prompt_logprobs: Sequence[Logprobs] = ()  # with `score_prompt`: of each token of the prompt but its first


class Reply:
    """One request while it runs."""

    def __init__(self, number: int, request: Request, tokenizer: Tokenizer) -> None:
        self.number, self.request, self.tokens = number, request, list(request.prompt)
        self.left = request.max_tokens
        self.prefilled = 0  # how many of the prompt's tokens the cache holds
        self.prompt_logprobs: list[Logprobs] = []
        self._random, self._draws = random.Random(request.seed), deque[float]()
        self._tools, self._forced = ToolWatcher(tokenizer), deque[int]()
        self._endings = tokenizer.endings

    def draws(self, count: int) -> list[float]:
        """For the next tokens. Each keeps its draw until it is accepted, so bursts do not change a reply."""
        self._draws.extend(self._random.random() for _ in range(count - len(self._draws)))
        return list(self._draws)[:count]

    def forced(self, count: int) -> list[int]:
        return [*self._forced, *[FREE] * count][:count]

    def accept(self, burst: list[int], odds: Sequence[Logprobs | None]) -> Iterator[Token]:
        """Up to the reply's end, or to a finished call: what follows that did not know the result."""
        for token, its_odds in zip(burst, odds, strict=True):
            forced = bool(self._forced)
            if forced:
                self._forced.popleft()
            self._draws.popleft()
            self.tokens.append(token)
            self.left = 0 if token in self._endings else self.left - 1
            yield Token(self.number, token, forced, not self.left, its_odds, self.prompt_logprobs)
            result = self._tools.push(token)
            self._forced.extend(result)
            if result or not self.left:
                return
