"""Continuous batching behind a web server: every request shares one scheduler, and so one pass over the weights.

A step would block the event loop, so it runs on a thread, always the same one. The loop starts each step and deals
out its tokens, and sends them while the next is computed. Only that thread changes the scheduler: there is no lock.
"""

import asyncio
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from nanochat.inference.dialogue import Readable
from nanochat.inference.engine import Engine, Request, Scheduler, Token
from nanochat.inference.sampling import Logprobs
from nanochat.runtime.console import say
from nanochat.serve.protocol import ApiError, ServerLimits
from nanochat.tokenizer.bpe import Tokenizer

CLOSING = 503, "The server is shutting down."
BROKEN = 500, "The model failed while it wrote this reply. The server's log has the cause."


class TextPiece(NamedTuple):
    """What a choice has said since we last asked."""

    text: str
    tokens: list[tuple[int, Token]]  # each with its offset in the text
    finish_reason: str | None


class Choice:
    """One of a request's replies on its way out: tokens come in, and text that is safe to send goes out.

    Text that may be the start of a stop string waits until we know, since what was sent cannot be taken back.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request, stops: list[str], news: asyncio.Event) -> None:
        """`news` is set whenever there is something to take. A request's choices share it."""
        self._only_scores = request.score_prompt and not request.max_tokens  # the scores come with a first token
        self.request, self.news = replace(request, max_tokens=1) if self._only_scores else request, news
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.count = 0  # of tokens made, the one that ends the reply among them
        self.finish_reason = None if self.request.max_tokens else "length"
        self.error: tuple[int, str] | None = None
        self._stops, self._endings = [stop for stop in stops if stop], tokenizer.endings
        self._reader, self._offset = Readable(tokenizer), 0
        self._sure, self._unsure = "", ""
        self._tokens: list[tuple[int, Token]] = []

    @property
    def over(self) -> bool:
        return bool(self.finish_reason or self.error)

    def fail(self, status: int, message: str) -> None:
        if not self.over:
            self.error = status, message
            self.news.set()

    def push(self, token: Token) -> None:
        if self.over:  # the engine learns of a stop string a step late
            return
        self.prompt_logprobs = token.prompt_logprobs
        if self._only_scores:
            self.finish_reason = "length"
            return self.news.set()
        self.count += 1
        if token.odds and (token.id not in self._endings or self.request.score_prompt):  # scorers drop the last
            self._tokens.append((self._offset, token))
        new = self._reader.push(token.id) + (self._reader.closing if token.last else "")
        self._offset += len(new)
        text = self._unsure + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.finish_reason, cut = "stop", min(found)
        elif token.last:
            self.finish_reason, cut = "stop" if token.id in self._endings else "length", len(text)
        else:
            may_stop = (at for at in range(len(text)) for stop in self._stops if stop.startswith(text[at:]))
            cut = next(may_stop, len(text))
        self._sure, self._unsure = self._sure + text[:cut], text[cut:]
        self.news.set()

    def take(self) -> TextPiece:
        piece = TextPiece(self._sure, self._tokens, self.finish_reason)
        self._sure, self._tokens = "", []
        return piece


class Worker:
    def __init__(self, engine: Engine, limits: ServerLimits) -> None:
        self.tokenizer, self.limits, self.failed_steps = engine.tokenizer, limits, 0
        self._thread = ThreadPoolExecutor(1, "engine")
        if engine.model.device.type == "cuda":  # each thread has its own current device
            self._thread.submit(torch.cuda.set_device, engine.model.device).result()
        piece = limits.prefill_tokens or (128 if engine.model.device.type == "cpu" else 2048)
        capacity = limits.max_prompt_tokens + limits.max_tokens
        self._scheduler = self._thread.submit(Scheduler, engine, limits.rows, capacity, piece).result()
        self._numbered: dict[int, Choice] = {}  # those in the scheduler; the thread's, like it
        self._choices: list[Choice] = []  # all that may be unfinished
        self._new: list[Choice] = []  # those that the scheduler has yet to hear of
        self._wake, self._closed = asyncio.Event(), False

    def load(self) -> dict[str, int]:
        running = len(self._scheduler.running) + bool(self._scheduler.prefilling)
        return {"running": running, "waiting": len(self._scheduler.waiting) + len(self._new)}

    def submit(self, choices: list[Choice]) -> None:
        if self._closed:
            raise ApiError(*CLOSING)
        self._choices = [choice for choice in self._choices if not choice.over]
        if len(self._choices) + len(choices) > self.limits.rows + self.limits.queue:
            raise ApiError(429, "The server's queue is full. Try again in a moment.", code="rate_limit_exceeded")
        self._choices += choices
        self._new += choices
        self._wake.set()

    def close(self) -> None:
        """Ends every reply, and `run` after the current step."""
        self._closed = True
        for choice in self._choices:
            choice.fail(*CLOSING)
        self._wake.set()

    async def run(self) -> None:
        with self._thread:
            while not self._closed:
                if self._new or self._numbered:
                    await self._advance()
                else:
                    self._choices.clear()
                    self._wake.clear()
                    await self._wake.wait()

    async def _advance(self) -> None:
        new, self._new = self._new, []
        try:
            for choice, token in await asyncio.wrap_future(self._thread.submit(self._step, new)):
                choice.push(token)
        except Exception:
            say(f"A step failed, and the replies in it are lost. The server goes on.\n{traceback.format_exc()}")
            self.failed_steps += 1
            spared = await asyncio.wrap_future(self._thread.submit(self._empty_rows))
            for choice in {*self._choices} - {*spared, *self._new}:
                choice.fail(*BROKEN)

    def _step(self, new: list[Choice]) -> list[tuple[Choice, Token]]:
        scheduler = self._scheduler
        self._numbered |= {scheduler.add(choice.request): choice for choice in new if not choice.over}
        for number in [number for number, choice in self._numbered.items() if choice.over]:
            scheduler.cancel(number)  # it met a stop string, or its client left
            del self._numbered[number]
        return [(self._numbered[token.request], token) for token in scheduler.step()] if scheduler.busy else []

    def _empty_rows(self) -> list[Choice]:
        """After a failure. Returns the choices that were still waiting, and can go on."""
        self._scheduler.empty_rows()
        waiting = {reply.number for reply in self._scheduler.waiting}
        self._numbered = {number: choice for number, choice in self._numbered.items() if number in waiting}
        return list(self._numbered.values())
