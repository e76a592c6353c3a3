"""Generation. A prompt goes through the model once (prefill); after that each new token costs one position
(decode), because the cache remembers the rest.

Decoding is bound by reading the weights, so a batch costs little more than one sequence. Different prompts
share it, and a waiting one takes the row of one that has ended. The twin is `plain_greedy`.

Looking at a token makes the host wait for the GPU. So a GPU decodes a burst of several tokens between two looks.

Shapes: B running replies, V vocabulary.
"""

import functools
import itertools
import math
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nanochat.inference.sampling import Logprobs, Penalizer, Penalties, Sampler, odds_of
from nanochat.model.cache import KVCache
from nanochat.model.config import round_up
from nanochat.model.layers import Transformer
from nanochat.tasks.calculator import ToolWatcher
from nanochat.tokenizer.bpe import Tokenizer

FREE = -1  # no token is forced here
WORTH_KEEPING = 32  # tokens of a prompt. A row with no past can use faster attention, which needs no mask
MOST_MASKED = 512  # new tokens behind those: the mask has an entry for each of them and each key
# The (B, 1) newest tokens of the cache's first rows, and how many came before each -> (B, V) logits.
DecodingStep = Callable[[Tensor, list[int]], Tensor]


@torch.no_grad()
def plain_greedy(model: Transformer, prompt: list[int], count: int) -> list[int]:
    """The whole sequence through the model again for every token."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens], device=model.device))[0, -1].argmax()))
    return tokens[len(prompt) :]


class Constraint(Protocol):
    """A rule that a reply must keep, such as a JSON schema."""

    allowed: Tensor  # (V,) for each token: may it come next?

    def push(self, token: int) -> bool:
        """Hears which one came. False ends the reply."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # including those that the calculator writes
    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0
    top_p: float = 1.0
    alternatives: int | None = None  # give each token's odds, with so many of the likeliest tokens
    min_p: float = 0.0
    penalties: Penalties | None = None
    score_prompt: bool = False  # give the log-probabilities of the prompt's tokens too
    constraint: Callable[[], Constraint] | None = None  # makes the reply's own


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

    @functools.cached_property
    def constraint(self) -> Constraint | None:
        return self.request.constraint() if self.request.constraint else None

    def draws(self, count: int) -> list[float]:
        """For the next tokens. Each keeps its draw until it is accepted, so bursts do not change a reply."""
        self._draws.extend(self._random.random() for _ in range(count - len(self._draws)))
        return list(self._draws)[:count]

    def forced(self, count: int) -> list[int]:
        return (list(self._forced) + [FREE] * count)[:count]

    def accept(self, burst: list[int], odds: Sequence[Logprobs | None]) -> Iterator[Token]:
        """Up to the reply's end, or to a finished call: what follows that did not know the result."""
        for token, its_odds in zip(burst, odds, strict=True):
            forced = bool(self._forced)
            if forced:
                self._forced.popleft()
            self._draws.popleft()
            self.tokens.append(token)
            ended = token in self._endings or (self.constraint and not self.constraint.push(token))
            self.left = 0 if ended else self.left - 1
            yield Token(self.number, token, forced, not self.left, its_odds, self.prompt_logprobs)
            result = self._tools.push(token)
            self._forced.extend(result)
            if result or not self.left:
                return


class Engine:
    def __init__(self, model: Transformer, tokenizer: Tokenizer, max_rows: int = 32, piece: int | None = None) -> None:
        """`piece` is about how many prompt tokens one step reads, so that a long prompt does not pause others."""
        self.model, self.tokenizer, self.max_rows, self.piece = model, tokenizer, max_rows, piece
        self.burst = 1 if model.device.type == "cpu" else 8  # steps between looks at the tokens

    def decoding_step(self, cache: KVCache) -> DecodingStep:
        """The model itself. `load.py` has engines with a faster step, and nothing else differs in them."""
        first_rows = functools.cache(lambda count: cache.view(0, [0] * count))

        def step(tokens: Tensor, lengths: list[int]) -> Tensor:
            rows = first_rows(len(lengths))
            rows.rewind(lengths)
            return self.model(tokens, rows)[:, 0]

        return step

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        """Each request's new tokens."""
        replies: list[list[int]] = [[] for _ in requests]
        for token in self.stream(requests):
            replies[token.request].append(token.id)
        return replies

    def stream(self, requests: Sequence[Request]) -> Iterator[Token]:
        """Tokens as they are made, with the requests interleaved."""
        if not requests:
            return
        capacity = max(len(request.prompt) + request.max_tokens for request in requests)
        yield from Scheduler(self, min(self.max_rows, len(requests)), capacity, self.piece).stream(requests)


class Scheduler:
    """One cache, and the requests that take turns in its rows. They may come and go between any two steps."""

    @torch.no_grad()
    def __init__(self, engine: Engine, rows: int, capacity: int, piece: int | None = None) -> None:
        """`capacity` bounds a prompt and its reply together. With `piece`, a step prefills only about that many
        tokens, so that long prompts do not pause the replies that are running (chunked prefill)."""
        self.engine, self.rows, self.piece = engine, rows, piece or rows * capacity
        self.capacity = round_up(capacity, 256)  # few sizes, since a step may be compiled for each
        model, self.device = engine.model, engine.model.device
        self.cache = KVCache.empty(model.config, rows, self.capacity, self.device, model.dtype)
        self.decoding_step = engine.decoding_step(self.cache)
        self.waiting = deque[Reply]()
        self.running: list[Reply] = []  # running[i] lives in row i of the cache, which holds all but its newest token
        self.prefilling: Reply | None = None  # it lives in the row after those
        self._left_behind: list[int] = []  # what the first free row still holds, of an earlier reply
        self._numbers = itertools.count()

    def stream(self, requests: Sequence[Request]) -> Iterator[Token]:
        for request in requests:
            self.add(request)
        while self.busy:
            yield from self.step()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.prefilling or self.running)

    def add(self, request: Request) -> int:
        """Returns the number that its tokens will carry."""
        assert 0 < len(request.prompt) <= self.capacity - request.max_tokens
        reply = Reply(next(self._numbers), request, self.engine.tokenizer)
        if reply.left:
            self.waiting.append(reply)
        return reply.number

    def cancel(self, number: int) -> None:
        self.waiting = deque(reply for reply in self.waiting if reply.number != number)
        if self.prefilling and self.prefilling.number == number:
            self.prefilling = None
        for reply in self.running:
            if reply.number == number:
                reply.left = 0
        self._retire()

    def empty_rows(self) -> None:
        """After a failure they hold who knows what."""
        self.running, self.prefilling, self._left_behind = [], None, []

    @torch.no_grad()
    def step(self) -> list[Token]:
        budget = self.piece
        while budget > 0 and (self.prefilling or (self.waiting and len(self.running) < self.rows)):
            self.prefilling = self.prefilling or self._admit(self.waiting.popleft())
            budget -= self._prefill(self.prefilling)
        tokens: list[Token] = []
        steps = self.engine.burst
        while self.running and steps:
            burst = 1 if self._constrained else steps  # a constraint must hear of each token before the next
            tokens += self._decode(burst)
            self._retire()
            steps -= burst
        return tokens

    @property
    def _constrained(self) -> bool:
        return any(reply.constraint for reply in self.running)

    def _admit(self, reply: Reply) -> Reply:
        """A chat's next prompt begins with all that was said. What the row still holds of that is not read again."""
        shared = sum(itertools.takewhile(bool, map(operator.eq, self._left_behind, reply.tokens[:-1])))
        mask_is_small = len(reply.tokens) - shared <= MOST_MASKED or len(reply.tokens) > self.piece
        if shared >= WORTH_KEEPING and mask_is_small and not reply.request.score_prompt:
            reply.prefilled = shared
        self._left_behind = []
        return reply

    def _prefill(self, reply: Reply) -> int:
        """Feeds the next piece of a prompt, and returns its length. The prompt's last token is left for decoding."""
        model, row, request, start = self.engine.model, len(self.running), reply.request, reply.prefilled
        piece = reply.tokens[:-1][start : start + self.piece]
        prompts = [other.request.prompt for other in self.running]
        if reply.tokens in prompts and not request.score_prompt:  # several samples of one prompt share its prefill
            self.cache.copy_row(prompts.index(reply.tokens), row, len(reply.tokens) - 1)
            reply.prefilled, piece = len(reply.tokens) - 1, []
        elif piece:
            hidden = model.hidden(self._send([piece]), self.cache.view(row, [start]))
            reply.prefilled += len(piece)
            if request.score_prompt:
                targets = self._send(reply.tokens[start + 1 : reply.prefilled + 1])
                reply.prompt_logprobs += odds_of(model.logits(hidden[0]), targets, request.alternatives or 0)
        if reply.prefilled == len(reply.tokens) - 1:
            self.running.append(reply)
            self.prefilling = None
        return len(piece)

    def _decode(self, burst: int) -> Iterator[Token]:
        """A burst of tokens for each row. They feed back on the device, and the host waits only at the end."""
        running, constrained = self.running, self._constrained
        steps = min(burst, *(reply.left for reply in running))
        sample, penalize = self._sampler(), self._penalizer()
        draws = self._send([reply.draws(steps) for reply in running])  # (B, steps)
        forced = self._send([reply.forced(steps) for reply in running])
        tokens = self._send([reply.tokens[-1:] for reply in running])  # (B, 1)
        made, seen = [], []
        for step in range(steps):
            logits = self.decoding_step(tokens, [len(reply.tokens) - 1 + step for reply in running])  # (B, V)
            scores = penalize(logits) if penalize else logits
            sampled = sample(self._constrain(scores) if constrained else scores, draws[:, step])
            tokens = forced[:, step].where(forced[:, step] != FREE, sampled)[:, None]
            if penalize:
                penalize.count(tokens)
            made.append(tokens)
            seen.append(logits)
        bursts = torch.cat(made, dim=1)  # (B, steps)
        for row, (reply, its_tokens) in enumerate(zip(running, bursts.tolist(), strict=True)):
            odds: Sequence[Logprobs | None] = [None] * steps
            if reply.request.alternatives is not None:
                odds = odds_of(torch.stack([logits[row] for logits in seen]), bursts[row], reply.request.alternatives)
            yield from reply.accept(its_tokens, odds)

    def _constrain(self, logits: Tensor) -> Tensor:
        """(B, V) -> (B, V), in which a token that is not allowed has no chance."""
        anything = torch.tensor(True).expand(logits.size(1))
        allowed = torch.stack([reply.constraint.allowed if reply.constraint else anything for reply in self.running])
        return logits.where(allowed.to(logits.device, non_blocking=True), -math.inf)

    def _sampler(self) -> Sampler:
        requests = [reply.request for reply in self.running]
        return Sampler(
            temperatures=[request.temperature for request in requests],
            top_ks=[request.top_k for request in requests],
            top_ps=[request.top_p for request in requests],
            min_ps=[request.min_p for request in requests],
            vocab_size=self.engine.model.config.vocab_size,
            device=self.device,
        )

    def _penalizer(self) -> Penalizer | None:
        if not any(reply.request.penalties for reply in self.running):
            return None
        penalties = [reply.request.penalties or Penalties() for reply in self.running]
        prompts = [reply.request.prompt for reply in self.running]
        replies = [reply.tokens[len(reply.request.prompt) :] for reply in self.running]
        return Penalizer(penalties, prompts, replies, self.engine.model.config.vocab_size, self.device)

    def _retire(self) -> None:
        """Move the last row into each gap, so that the live rows stay one slice of the cache."""
        running, before = self.running, len(self.running)
        for row in reversed(range(len(running))):
            if not running[row].left:
                last = running.pop()
                self._left_behind = [] if self.prefilling else last.tokens[:-1]
                if row < len(running):
                    self.cache.copy_row(len(running), row, len(last.tokens))
                    running[row] = last
        if self.prefilling and len(running) < before:
            self.cache.copy_row(before, len(running), self.prefilling.prefilled)

    def _send(self, values: list[Any]) -> Tensor:
        return torch.tensor(values).to(self.device, non_blocking=True)
