"""One of a request's replies on its way out: tokens come in, and text that is safe to send goes out.

Text that may be the start of a stop string waits until we know, since what was sent cannot be taken back.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nanochat.inference.dialogue import Readable
from nanochat.inference.reply import Request, Token
from nanochat.inference.sampling import Logprobs
from nanochat.tokenizer.bpe import Tokenizer


class TextPiece(NamedTuple):
    """What a choice has said since we last asked."""

    text: str
    tokens: list[tuple[int, Token]]  # each with its offset in the text
    finish_reason: str | None


class Choice:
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
