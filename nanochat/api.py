"""The Python interface: load a model folder, continue a text, answer a chat. docs/api.md describes it."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, cast

from nanochat.checkpoint import ModelFolder
from nanochat.inference.dialogue import readable, reply_parts
from nanochat.inference.engine import Engine
from nanochat.inference.load import load_for_inference
from nanochat.inference.reply import Request
from nanochat.inference.settings import MOST_TOKENS
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.hardware import choose_device, choose_dtype
from nanochat.runtime.world import World
from nanochat.tokenizer.chat import Conversation, render

__all__ = ["Model", "UserError", "load"]


class Model:
    """A model in memory, as `load` returns it. It remembers nothing between calls."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(
        self, prompt: str, *, max_tokens: int = 256, temperature: float = 0.6, top_k: int = 50, seed: int = 42
    ) -> str:
        """The continuation of `prompt`, without the prompt."""
        require(isinstance(prompt, str), f"The prompt must be a str, not a {type(prompt).__name__}.")
        tokenizer = self._engine.tokenizer
        return self._complete(Request([tokenizer.bos, *tokenizer.encode(prompt)], max_tokens, temperature, top_k, seed))

    def chat(
        self,
        messages: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 256,
        temperature: float = 0.6,
        top_k: int = 50,
        seed: int = 42,
    ) -> str:
        """The reply to one message, or to a list of {"role": ..., "content": ...} that ends with the user's."""
        try:
            prompt, _ = render(self._engine.tokenizer, _conversation(messages))
        except ValueError as error:
            raise UserError(f"Cannot answer this chat: {error}.") from None
        return self._complete(Request(prompt, max_tokens, temperature, top_k, seed))

    def _complete(self, request: Request) -> str:
        for name, count, lowest in (("max_tokens", request.max_tokens, 1), ("top_k", request.top_k, 0)):
            fine = isinstance(count, int) and lowest <= count <= MOST_TOKENS
            require(fine, f"{name} must be a whole number from {lowest} to {MOST_TOKENS}, not {count!r}.")
        require(0 <= request.temperature < math.inf, f"temperature must be zero or more, not {request.temperature}.")
        return "".join(readable(self._engine.tokenizer, self._engine.generate([request])[0]))


def load(
    path: str | PathLike[str],
    *,
    device_type: Literal["cuda", "mps", "cpu"] | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
) -> Model:
    """Load a model folder. By default on the best device present, in the fastest sound precision."""
    require(dtype in (None, "float32", "bfloat16"), f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")
    folder, device = ModelFolder.open(Path(path).expanduser()), choose_device(device_type)
    model, kernels = load_for_inference(folder, World(device), choose_dtype(device, dtype))
    return Model(Engine(model, folder.tokenizer, kernels, fixed_shapes=device.type == "cuda"))


def _conversation(messages: str | Sequence[Mapping[str, str]]) -> Conversation:
    turns = []
    for message in [{"role": "user", "content": messages}] if isinstance(messages, str) else messages:
        if not (isinstance(message, Mapping) and "role" in message and isinstance(message.get("content"), str)):
            raise ValueError("each message needs a 'role', and a 'content' that is a str")
        role, text = message["role"], message["content"]
        turns.append({"role": role, "content": reply_parts(text) if role == "assistant" else text})
    if turns and turns[-1]["role"] == "assistant":
        raise ValueError("the last message must be the user's")
    return cast(Conversation, turns)
