"""Generation. A prompt goes through the model once (prefill); after that each new token costs one position
(decode), because the cache remembers the rest.

Decoding is bound by reading the weights, so a batch costs little more than one sequence. Different prompts
share it, and a waiting one takes the row of one that has ended. The twin is `plain_greedy`.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanochat.inference.sampling import Sampler
from nanochat.inference.tools import ToolWatcher
from nanochat.model.cache import KVCache
from nanochat.model.config import round_up
from nanochat.model.gpt import GPT
from nanochat.model.kernels import Kernels
from nanochat.model.replay import FixedStep, try_fixed_step
from nanochat.tokenizer.bpe import Tokenizer

FREE = -1  # no token is forced here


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
        self.left = request.max_tokens
        self._random, self._draws = random.Random(request.seed), deque[float]()
        self._tools, self._forced = ToolWatcher(tokenizer), deque[int]()
        self._endings = tokenizer.assistant_end, tokenizer.bos

    def draws(self, count: int) -> list[float]:
        """For the next tokens. Each keeps its draw until it is accepted, so bursts do not change a reply."""
        self._draws.extend(self._random.random() for _ in range(count - len(self._draws)))
        return list(self._draws)[:count]

    def forced(self, count: int) -> list[int]:
        return [*self._forced, *[FREE] * count][:count]

    def accept(self, burst: list[int]) -> Iterator[Token]:
        """Up to the reply's end, or to a finished call: what follows that did not know the result."""
        for token in burst:
            forced = bool(self._forced)
            if forced:
                self._forced.popleft()
            self._draws.popleft()
            self.tokens.append(token)
            self.left = 0 if token in self._endings else self.left - 1
            yield Token(self.index, token, forced)
            result = self._tools.push(token)
            self._forced.extend(result)
            if result or not self.left:
                return


class Engine:
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, kernels: Kernels, max_rows: int = 32, fixed_shapes: bool = False
    ) -> None:
        """`fixed_shapes` compiles the decoding step, if `kernels` compile, and replays it on a GPU."""
        self.model, self.tokenizer, self.kernels, self.compile = (
            model,
            tokenizer,
            kernels.for_inference(),
            kernels.compile,
        )
        self.max_rows, self.fixed_shapes = max_rows, fixed_shapes
        self.burst = 1 if model.device.type == "cpu" else 8  # steps between looks at the tokens

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each request's new tokens."""
        replies: list[list[int]] = [[] for _ in requests]
        for token in self.stream(requests):
            replies[token.request].append(token.id)
        return replies

    @torch.no_grad()
    def stream(self, requests: Sequence[Request]) -> Iterator[Token]:
        """Tokens as they are made, with the requests interleaved."""
        waiting = deque(Reply(i, request, self.tokenizer) for i, request in enumerate(requests) if request.max_tokens)
        if not waiting:
            return
        rows, capacity = min(self.max_rows, len(waiting)), max(len(reply.tokens) + reply.left for reply in waiting)
        if self.fixed_shapes:
            capacity = round_up(capacity, 256)  # each new size would compile again
        cache = KVCache.empty(self.model.config, rows, capacity, self.model.device, self.model.dtype)
        fixed = try_fixed_step(self.model, cache, self.compile) if self.fixed_shapes else None
        self.fixed_shapes = fixed is not None

        running: list[Reply] = []  # running[i] lives in row i of the cache, which holds all but its newest token
        while waiting or running:
            while waiting and len(running) < rows:
                running.append(waiting.popleft())
                if earlier := running[-1].tokens[:-1]:
                    self.model.hidden(self._send([earlier]), self.kernels, cache.view(len(running) - 1, [0]))
            for reply, burst in zip(running, self._decode(running, cache, fixed), strict=True):
                yield from reply.accept(burst)
            self._retire(running, cache)

    def _send(self, values: list[Any]) -> Tensor:
        return torch.tensor(values).to(self.model.device, non_blocking=True)

    def _decode(self, running: list[Reply], cache: KVCache, fixed: FixedStep | None) -> list[list[int]]:
        """A burst of tokens for each row. They feed back on the device, and the host waits only at the end."""
        steps = min(self.burst, *(reply.left for reply in running))
        temperatures = [reply.request.temperature for reply in running]
        top_ks = [reply.request.top_k for reply in running]
        sample = Sampler(temperatures, top_ks, self.model.config.vocab_size, self.model.device)
        draws = self._send([reply.draws(steps) for reply in running])  # (B, steps)
        forced = self._send([reply.forced(steps) for reply in running])
        tokens = self._send([reply.tokens[-1:] for reply in running])  # (B, 1)
        lengths = [len(reply.tokens) - 1 for reply in running]
        view = None if fixed else cache.view(0, lengths)
        made = []
        for step in range(steps):
            if fixed:
                logits = fixed(tokens, self._send([length + step for length in lengths]))
            else:
                logits = self.model(tokens, self.kernels, view)[:, 0]
            tokens = forced[:, step].where(forced[:, step] != FREE, sample(logits, draws[:, step]))[:, None]
            made.append(tokens)
        return torch.cat(made, dim=1).tolist()

    @staticmethod
    def _retire(running: list[Reply], cache: KVCache) -> None:
        """Move the last row into each gap, so that the live rows stay one slice of the cache."""
        for row in reversed(range(len(running))):
            if not running[row].left:
                last = running.pop()
                if row < len(running):
                    cache.copy_row(len(running), row, len(last.tokens))
                    running[row] = last
