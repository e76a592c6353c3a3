"""Generation. A prompt goes through the model once (prefill); after that each new token costs one position
(decode), because the cache remembers the rest.

Decoding is bound by reading the weights, so a batch costs little more than one sequence. Different prompts
share it, and a waiting one takes the row of one that has ended. The twin is `plain_greedy`.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanochat.inference.sampling import sample
from nanochat.inference.tools import ToolWatcher
from nanochat.model.cache import KVCache
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.tokenizer.bpe import Tokenizer


@torch.no_grad()
def plain_greedy(model: GPT, prompt: list[int], count: int) -> list[int]:
    """The whole sequence through the model again for every token."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens], device=model.device))[0, -1].argmax()))
    return tokens[len(prompt) :]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # the calculator's count too
    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0


class Token(NamedTuple):
    request: int  # its index
    id: int  # `assistant_end` or `bos` ends a reply, and is its last token
    forced: bool  # written by the calculator, not the model


class Reply:
    """One request while it runs."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self.index, self.request, self.tokens = index, request, list(request.prompt)
        self.random = random.Random(request.seed)
        self._tools, self._forced = ToolWatcher(tokenizer), deque[int]()
        self._endings = tokenizer.assistant_end, tokenizer.bos

    def advance(self, sampled: int) -> Token:
        forced = bool(self._forced)
        token = self._forced.popleft() if forced else sampled
        self._forced.extend(self._tools.push(token))
        self.tokens.append(token)
        return Token(self.index, token, forced)

    @property
    def ended(self) -> bool:
        written = len(self.tokens) - len(self.request.prompt)
        return written >= self.request.max_tokens or self.tokens[-1] in self._endings


class Engine:
    def __init__(self, model: GPT, tokenizer: Tokenizer, kernels: Kernels, max_rows: int = 32) -> None:
        self.model, self.tokenizer, self.kernels, self.max_rows = (model, tokenizer, kernels.for_inference(), max_rows)

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each request's new tokens."""
        replies: list[list[int]] = [[] for _ in requests]
        for token in self.stream(requests):
            replies[token.request].append(token.id)
        return replies

    def stream(self, requests: Sequence[Request]) -> Iterator[Token]:
        """Tokens as they are made, with the requests interleaved."""
        waiting = deque(Reply(i, request, self.tokenizer) for i, request in enumerate(requests) if request.max_tokens)
        rows = min(self.max_rows, len(waiting))
        capacity = max((len(request.prompt) + request.max_tokens for request in requests), default=0)
        cache = KVCache.empty(self.model.config, rows, capacity, self.model.device, self.model.dtype)
        running: list[Reply] = []  # running[i] lives in row i of the cache
        while waiting or running:
            hidden = [self._decode(running, cache)] if running else []
            while waiting and len(running) < rows:
                running.append(waiting.popleft())
                hidden.append(self._last_hidden([running[-1].tokens], cache.view(len(running) - 1, [0])))
            for reply, sampled in zip(running, self._sample(running, torch.cat(hidden)), strict=True):
                yield reply.advance(sampled)
            self._retire(running, cache)

    def _decode(self, running: list[Reply], cache: KVCache) -> Tensor:
        cached = [len(reply.tokens) - 1 for reply in running]  # all but the newest token
        return self._last_hidden([reply.tokens[-1:] for reply in running], cache.view(0, cached))

    @torch.no_grad()
    def _last_hidden(self, tokens: list[list[int]], cache: KVCache) -> Tensor:
        """(B, T) new tokens -> (B, C). Only the last position needs the head."""
        return self.model.hidden(torch.tensor(tokens, device=self.model.device), self.kernels, cache)[:, -1]

    @torch.no_grad()
    def _sample(self, running: list[Reply], hidden: Tensor) -> list[int]:
        temperatures = [reply.request.temperature for reply in running]
        top_ks = [reply.request.top_k for reply in running]
        draws = [reply.random.random() for reply in running]
        return sample(self.model.logits(hidden), temperatures, top_ks, draws).tolist()

    @staticmethod
    def _retire(running: list[Reply], cache: KVCache) -> None:
        """Move the last row into each gap, so that the live rows stay one slice of the cache."""
        for row in reversed(range(len(running))):
            if running[row].ended:
                last = running.pop()
                if row < len(running):
                    cache.copy_row(len(running), row, len(last.tokens))
                    running[row] = last
