"""Continuous batching behind a web server: every request shares one scheduler, and so one pass over the weights.

A step would block the event loop, so it runs on a thread, always the same one. The loop starts each step and deals
out its tokens, and sends them while the next is computed. Only that thread changes the scheduler: there is no lock.
"""

import asyncio
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

from nanochat.inference.engine import Engine, Scheduler
from nanochat.inference.reply import Token
from nanochat.runtime.console import say
from nanochat.serve.choice import Choice
from nanochat.serve.job import ServerLimits
from nanochat.serve.protocol import ApiError

CLOSING = 503, "The server is shutting down."
BROKEN = 500, "The model failed while it wrote this reply. The server's log has the cause."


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
        """After a failure the rows hold who knows what. Returns the choices that were still waiting, and can go on."""
        self._scheduler.running.clear()
        self._scheduler.prefilling = None
        waiting = {reply.number for reply in self._scheduler.waiting}
        self._numbered = {number: choice for number, choice in self._numbered.items() if number in waiting}
        return list(self._numbered.values())
