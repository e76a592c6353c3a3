"""A chat: make a prompt of its turns, forget the oldest when they outgrow the context, and show replies as text."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nanochat.inference.engine import Constraint, Engine, Request, Scheduler
from nanochat.model.layers import Transformer
from nanochat.runtime.console import RunError, say
from nanochat.tokenizer.bpe import TextStream, Tokenizer
from nanochat.tokenizer.chat import (
    Conversation,
    Part,
    check_turns,
    parse_reply,
    render,
    render_prompt,
    text_of,
)


def chat_prompt(
    tokenizer: Tokenizer,
    chat: Conversation,
    room: int | None = None,
    options: dict[str, Any] | None = None,
    at_once: bool = False,
) -> tuple[list[int], int]:
    """The prompt, and how many of the oldest exchanges were forgotten to fit it into `room` tokens.

    A system message and the last question always stay. A last reply is left open, to be continued.
    With `at_once`, a model that thinks finds its answer begun, and so writes no thought.
    """
    check_turns(chat)
    system, turns = (chat[:1], chat[1:]) if chat[0]["role"] == "system" else ([], chat)

    def without(exchanges: int) -> list[int]:
        kept = system + turns[2 * exchanges :]
        if system and not tokenizer.template:  # only a published model has a turn for it
            opening = "\n\n".join(filter(None, map(text_of, kept[:2])))
            kept[:2] = [{"role": "user", "content": opening}]
        if at_once and tokenizer.template and tokenizer.template.thinks:
            kept.append({"role": "assistant", "content": ""})
        return render_prompt(tokenizer, kept, options)

    if room is None:
        return without(0), 0
    earlier = (len(turns) - 1) // 2
    fewest = max(0, earlier - max(0, room) // 4)  # an exchange has four special tokens, which bounds the search
    forgotten = bisect_left(range(earlier), True, lo=fewest, key=lambda count: len(without(count)) <= room)
    return without(forgotten), forgotten


def room_for_prompt(context: int, max_tokens: int) -> int:
    """Up to a quarter of the context is kept for the reply."""
    return context - min(max_tokens, context // 4)


class Readable:
    """Whole characters as they arrive. A calculator call is shown as GSM8K writes it: <<6*7=42>>."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stream = tokenizer, TextStream(tokenizer)
        self._marks = {tokenizer.python_start: "<<", tokenizer.output_start: "="}
        self.closing = ""  # after a call we must see the next token to know whether a result follows

    def push(self, token: int) -> str:
        tokenizer, text = self._tokenizer, ""
        if self.closing and token != tokenizer.output_start:
            text = self.closing + (" " if tokenizer.token_bytes(token)[:1].isalpha() else "")
        self.closing = ">>" if token in (tokenizer.python_end, tokenizer.output_end) else ""
        return text + (self._marks.get(token, "") if tokenizer.is_special(token) else self._stream.push(token))


def readable(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    reader = Readable(tokenizer)
    yield from filter(None, map(reader.push, tokens))
    if reader.closing:
        yield reader.closing


class CutShort(RunError):
    """Half of a text is still text, but half of a JSON value is no JSON."""

    def __init__(self) -> None:
        super().__init__("The JSON was cut short. Raise --max-tokens, or give the schema's fields a maximum size.")


def tokens_of(engine: Engine, request: Request, scheduler: Scheduler | None = None) -> Iterator[int]:
    """One reply as it is written, without the token that ends it."""
    for token in (scheduler or engine).stream([request]):
        if token.id in engine.tokenizer.endings:
            return
        yield token.id
    if request.constraint:
        raise CutShort


# What `Readable` writes for a call, with the space that it puts before a word. `cout << x >> y` is not one.
SHOWN_CALL = re.compile(
    r"""<< (?P<call> (?: [-+*/%().,\d ] | '[^'<>]*' | "[^"<>]*" | count ){1,300} )
        (?: = (?P<result> [-\d.,/]+ ) )? >> (?: [ ](?=[A-Za-z]) )?""",
    re.VERBOSE,
)


def reply_parts(text: str) -> list[Part]:
    """Undoes `Readable`. Shown its calls as plain text, the model would imitate them and make up the results."""
    opening, *rest = SHOWN_CALL.split(text)
    parts: list[Part] = [{"type": "text", "text": opening}]
    for call, result, after in zip(rest[0::3], rest[1::3], rest[2::3], strict=True):
        parts.append({"type": "python", "text": call})
        if result is not None:
            parts.append({"type": "python_output", "text": result})
        parts.append({"type": "text", "text": after})
    return parts


@dataclass
class Dialogue:
    engine: Engine
    max_tokens: int
    temperature: float
    top_k: int | None
    seed: int
    turns: list[tuple[str, list[int]]] = field(default_factory=list)  # each a question and its reply's tokens
    options: dict[str, Any] = field(default_factory=dict)  # for a published model's template
    system: str = ""
    constraint: Callable[[], Constraint] | None = None
    _scheduler: Scheduler | None = None  # its cache holds what was said, so a turn reads only what is new

    def ask(self, text: str) -> Iterator[str]:
        """Streams the reply. If the caller stops early, what was said so far is remembered."""
        tokenizer, context = self.engine.tokenizer, self.engine.model.config.context
        chat: Conversation = [{"role": "system", "content": self.system}] if self.system else []
        for question, tokens in self.turns:
            chat.append({"role": "user", "content": question})
            chat.append({"role": "assistant", "content": parse_reply(tokenizer, tokens)})
        chat.append({"role": "user", "content": text})
        room = room_for_prompt(context, self.max_tokens)
        prompt, forgotten = chat_prompt(tokenizer, chat, room, self.options, at_once=bool(self.constraint))
        del self.turns[:forgotten]
        if forgotten:
            say(f"(The chat outgrew the model's {context} tokens. Its oldest turns are forgotten: {forgotten}.)")

        request = Request(prompt, self.max_tokens, self.temperature, self.top_k, self.seed, constraint=self.constraint)
        self.seed += 1  # the same question twice need not get the same answer
        reply: list[int] = []
        self.turns.append((text, reply))

        def remembered() -> Iterator[int]:
            scheduler, self._scheduler = self._scheduler, None  # Ctrl-C may leave it in any state
            if not scheduler or scheduler.capacity < len(prompt) + self.max_tokens:
                del scheduler  # or a GPU would hold two caches
                longest = max(len(prompt), min(2 * len(prompt), room))  # with room for later turns
                scheduler = Scheduler(self.engine, 1, longest + self.max_tokens, self.engine.piece)
            for token in tokens_of(self.engine, request, scheduler):
                reply.append(token)
                yield token
            self._scheduler = scheduler

        return readable(tokenizer, remembered())


def sample_replies(engine: Engine, prompts: Sequence[Conversation], max_tokens: int) -> dict[str, list[str]]:
    """Each prompt's last message with its likeliest reply, as keys of a run's metrics."""
    tokenizer = engine.tokenizer
    replies = engine.generate([Request(render(tokenizer, prompt)[0], max_tokens) for prompt in prompts])
    texts = ("".join(readable(tokenizer, reply)) for reply in replies)
    asked = [f"{text_of(prompt[-1])}\n" for prompt in prompts]
    return {"samples": [question + text for question, text in zip(asked, texts, strict=True)], "sample_prompts": asked}


@torch.no_grad()
def has_learned_to_chat(model: Transformer, tokenizer: Tokenizer) -> bool:
    """Our base models have a chat's tokens too, and an imported model has no record of its training. So we ask the
    weights. Pretraining never shows the token that ends a reply, so its odds never rise above a blind guess's."""
    if tokenizer.template or tokenizer.user_start < 0:
        return bool(tokenizer.template)
    chat: Conversation = [
        {"role": "user", "content": "Who are you?"},
        {"role": "assistant", "content": "I am a language model. The answer is 42."},
    ]
    ids, in_reply = (torch.tensor(each[:-1], device=model.device) for each in render(tokenizer, chat))
    odds = model(ids[None])[0].softmax(dim=-1)  # (T, V)
    return bool(odds[in_reply, tokenizer.assistant_end].max() > 2 / tokenizer.vocab_size)  # twice, for noise
