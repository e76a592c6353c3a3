"""From a model folder to an engine with the fastest decoding step that this machine has, and to `nanochat.Model`,
which is that engine as a user's program sees it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import nn

from nanochat.checkpoint import ModelFolder, miniature
from nanochat.inference.dialogue import chat_prompt, readable, reply_parts, tokens_of
from nanochat.inference.engine import DecodingStep, Engine, Request
from nanochat.kernels import small_weights
from nanochat.kernels.accelerate import Kernels, accelerate
from nanochat.kernels.choose import choose_kernels
from nanochat.kernels.cpu_products import few_rows_linear
from nanochat.kernels.decoding_step import try_fixed_step
from nanochat.kernels.inspection import Inspection, inspect, most_tokens
from nanochat.model.cache import KVCache
from nanochat.model.config import TABLES, count
from nanochat.model.layers import Transformer, declared_parameters
from nanochat.model_flags import MOST_TOKENS, EngineSettings
from nanochat.runtime.console import UserError, first_line, require, say
from nanochat.runtime.hardware import choose_device, choose_dtype
from nanochat.runtime.weights_file import TensorFile
from nanochat.runtime.world import World, open_machine
from nanochat.schema import compile_schema
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.chat import Conversation

LARGE_TABLE = 2**24  # weights: a smaller one is not worth leaving in its file
BURST_BYTES = 2**30  # of weights, which take some tens of milliseconds. So long may tokens wait, to be sent together
LONG_TOKEN = 64  # characters, which no real text averages
CPU_PIECE = 256  # tokens of a prompt at a time: the activations of a long one would outweigh most of the weights


class FixedShapeEngine(Engine):
    """Every step has the same shapes. So it is compiled once, if `kernels` compile, and a GPU replays it."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer, kernels: Kernels, max_rows: int) -> None:
        super().__init__(accelerate(model, kernels.for_inference()), tokenizer, max_rows)
        self.compile, self.sound = kernels.compile, True

    def decoding_step(self, cache: KVCache) -> DecodingStep:
        fixed = try_fixed_step(self.model, cache, self.compile) if self.sound else None
        if fixed is None:
            self.sound = False
            return super().decoding_step(cache)
        return lambda tokens, lengths: fixed(tokens, torch.tensor(lengths).to(tokens.device, non_blocking=True))


def fast_engine(
    model: Transformer, tokenizer: Tokenizer, kernels: Kernels, max_rows: int = 32, fixed_shapes: bool = False
) -> Engine:
    """For a model that is already in memory. It follows `model` as that trains."""
    if fixed_shapes:
        return FixedShapeEngine(model, tokenizer, kernels, max_rows)
    return Engine(accelerate(model, kernels.for_inference()), tokenizer, max_rows)


def load_frozen(
    model: Transformer, file: TensorFile, device: torch.device, dtype: torch.dtype, matrices: str | None
) -> Transformer:
    """Each weight goes from the file straight to the form that it is used in, so none is held twice. The `matrices`
    may be "int8", or stay "on disk"."""
    for name, place, said in list(declared_parameters(model)):
        is_matrix = small_weights.suits(place, said) and said.role not in TABLES
        is_large_table = device.type == "cpu" and said.role in TABLES and place.numel() >= LARGE_TABLE
        weight: nn.Module | nn.Parameter
        if is_large_table or (is_matrix and matrices == "on disk"):
            weight = small_weights.DiskWeight(file, name, dtype)
        elif matrices == "int8" and (is_matrix or (said.role in TABLES and device.type != "cpu")):
            weight = small_weights.Int8Matrix(file.map(name).to(device), dtype)
        else:
            stored = file.map(name).to(device, dtype if place.ndim == 2 else torch.float32, copy=True)
            weight = nn.Parameter(stored, requires_grad=False)
        small_weights.substitute(model, name, weight)
    return model


def load_for_inference(
    folder: ModelFolder, world: World, dtype: torch.dtype, compile: bool = False, quantize: str | None = None
) -> tuple[Transformer, Kernels]:
    model = load_frozen(*folder.unloaded(), world.device, dtype, quantize)
    kernels = choose_kernels(world, dtype, folder.config.head_dim, compile=compile)
    return model, replace(kernels, linear=few_rows_linear) if world.device.type == "cpu" else kernels


def onnx_engine(folder: ModelFolder, int8: bool) -> Engine:
    """The runtime holds the matrices. PyTorch needs them only to inspect a text, and then reads them from the file."""
    from nanochat.kernels.onnx_model import in_onnx, require_faithful

    config = folder.config
    require_faithful(miniature(replace(config, depth=min(config.depth, 4))).float())  # with each kind of layer
    model, file = folder.unloaded()
    model = load_frozen(model, file, torch.device("cpu"), torch.float32, "on disk")
    fast = in_onnx(model, int8, file.path.resolve().parent)
    file.require_in_place()
    fast(torch.zeros(1, 1, dtype=torch.long))  # an operator refuses a size only when it runs
    say(f"Computing on the cpu in {'int8' if int8 else 'float32'}, with ONNX Runtime.")
    engine, size = Engine(fast, folder.tokenizer, piece=CPU_PIECE), count(config).matrix_parameters * (1 if int8 else 4)
    engine.burst = min(max(1, BURST_BYTES // size), 8)
    return engine


def load_engine(settings: EngineSettings, folder: ModelFolder, world: World, dtype: torch.dtype) -> Engine:
    if world.device.type != "cpu":
        model, kernels = load_for_inference(folder, world, dtype, settings.compile, settings.quantize)
        fixed_shapes = settings.compile or world.device.type == "cuda"
        return fast_engine(model, folder.tokenizer, kernels, fixed_shapes=fixed_shapes)
    if (settings.compile or not settings.no_compile) and (dtype == torch.float32 or settings.quantize):
        try:
            return onnx_engine(folder, int8=bool(settings.quantize))
        except Exception as error:
            say(f"Decoding in PyTorch, which is slower than ONNX Runtime: {first_line(error)}")
    model, kernels = load_for_inference(folder, world, dtype, quantize=settings.quantize)
    return Engine(accelerate(model, kernels.for_inference()), folder.tokenizer, piece=CPU_PIECE)


@contextmanager
def open_engine(settings: EngineSettings) -> Iterator[Engine]:
    folder = ModelFolder.open(settings.model, remember=True)
    with open_machine(settings) as (world, dtype):
        yield load_engine(settings, folder, world, dtype)


Schema = dict[str, Any] | type | None  # a JSON Schema, or a pydantic class


class Model:
    """A model in memory, as `load` returns it. It remembers nothing between calls."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = 256,
        temperature: float = 0.6,
        top_k: int = 50,
        seed: int = 42,
        schema: Schema = None,
    ) -> str:
        """The continuation of `prompt`, without the prompt."""
        return "".join(self._stream(Request(self._document(prompt), max_tokens, temperature, top_k, seed), schema))

    def chat(
        self,
        messages: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 256,
        temperature: float = 0.6,
        top_k: int = 50,
        seed: int = 42,
        schema: Schema = None,
    ) -> str:
        """The reply to one message, or to a list of {"role": ..., "content": ...} that ends with the user's."""
        return "".join(
            self._stream(Request(self._chat(messages, schema), max_tokens, temperature, top_k, seed), schema)
        )

    def stream(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 256,
        temperature: float = 0.6,
        top_k: int = 50,
        seed: int = 42,
        schema: Schema = None,
    ) -> Iterator[str]:
        """In pieces as they are written: what `generate` gives for a text, or `chat` for a list of messages."""
        tokens = self._document(prompt) if isinstance(prompt, str) else self._chat(prompt, schema)
        return self._stream(Request(tokens, max_tokens, temperature, top_k, seed), schema)

    def encode(self, text: str) -> list[int]:
        """The text's token ids, with no special token added."""
        require(isinstance(text, str), f"The text must be a str, not a {type(text).__name__}.")
        return self._engine.tokenizer.encode(text)

    def decode(self, ids: Sequence[int] | torch.Tensor) -> str:
        return self._engine.tokenizer.decode(self._ids(ids))

    @torch.no_grad()
    def logits(self, tokens: str | Sequence[int] | torch.Tensor) -> torch.Tensor:
        """(T, V) in fp32 on the CPU: for each of T tokens, the logits of the one after it.

        A text is read as `generate` reads it, with `<|bos|>` first. Ids are taken as they are.
        """
        ids, model = self._document(tokens) if isinstance(tokens, str) else self._ids(tokens), self._engine.model
        require(ids, "Logits need at least one token.")
        return model(torch.tensor([ids], device=model.device))[0].cpu()

    def inspect(self, tokens: str | Sequence[int] | torch.Tensor, *, attention: bool = True) -> Inspection:
        """The losses, hidden states and attention maps of a text or of ids, which are read as `logits` reads them."""
        model = self._engine.model
        most, more = most_tokens(model.config, attention), most_tokens(model.config, False)
        remedy = f"With attention=False it takes {more:,}." if more > most else "Give the text in pieces."
        too_long = f"For this model, inspect takes at most {most:,} tokens. {remedy}"
        size = len(tokens) if isinstance(tokens, Sized) and getattr(tokens, "ndim", 1) > 0 else 0
        require(size <= (LONG_TOKEN * most if isinstance(tokens, str) else most), too_long)  # before reading it
        ids = self._document(tokens) if isinstance(tokens, str) else self._ids(tokens)
        require(ids, "There is no token to inspect.")
        require(len(ids) <= most, too_long)
        return inspect(model, ids, attention)

    def _ids(self, ids: Sequence[int] | torch.Tensor) -> list[int]:
        given, size = ids.tolist() if isinstance(ids, torch.Tensor) else ids, self._engine.tokenizer.vocab_size

        def is_token(each: object) -> bool:
            return isinstance(each, (int, Integral)) and 0 <= int(each) < size

        fine = isinstance(given, Iterable) and all(map(is_token, given))
        require(fine, f"Token ids must be a flat list of whole numbers from 0 to {size - 1}.")
        return [int(each) for each in given]

    def _document(self, text: str) -> list[int]:
        require(isinstance(text, str), f"The text must be a str, not a {type(text).__name__}.")
        return self._engine.tokenizer.encode_document(text)

    def _chat(self, messages: str | Sequence[Mapping[str, str]], schema: Schema) -> list[int]:
        try:
            return chat_prompt(self._engine.tokenizer, _conversation(messages), at_once=schema is not None)[0]
        except ValueError as error:
            raise UserError(f"Cannot answer this chat: {error}.") from None

    def _stream(self, request: Request, schema: Schema) -> Iterator[str]:
        for name, value, lowest in (("max_tokens", request.max_tokens, 1), ("top_k", request.top_k, 0)):
            fine = isinstance(value, int) and lowest <= value <= MOST_TOKENS
            require(fine, f"{name} must be a whole number from {lowest} to {MOST_TOKENS}, not {value!r}.")
        require(0 <= request.temperature < math.inf, f"temperature must be zero or more, not {request.temperature}.")
        if schema is not None:
            request = replace(request, constraint=compile_schema(schema, self._engine.tokenizer))
        return readable(self._engine.tokenizer, tokens_of(self._engine, request))


def load(
    path: str | PathLike[str],
    *,
    device_type: Literal["cuda", "mps", "cpu"] | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
    quantize: Literal["int8"] | None = None,
    compile: bool | None = None,
) -> Model:
    """Load a model folder. By default on the best device present, in the fastest sound precision.

    With `compile=True` a GPU compiles its decoding step. With False a CPU decodes in PyTorch, and not in ONNX Runtime.
    """
    require(quantize in (None, "int8"), f"quantize must be 'int8' or None, not {quantize!r}.")
    require(dtype in (None, "float32", "bfloat16"), f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")
    folder, device = ModelFolder.open(Path(path).expanduser(), remember=True), choose_device(device_type)
    settings = EngineSettings(model=folder.path, quantize=quantize)
    if compile is not None:
        settings = replace(settings, compile=compile, no_compile=not compile)
    return Model(load_engine(settings, folder, World(device), choose_dtype(device, dtype)))


def _conversation(messages: str | Sequence[Mapping[str, str]]) -> Conversation:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    turns = []
    for message in messages:
        if not (isinstance(message, Mapping) and "role" in message and isinstance(message.get("content"), str)):
            raise ValueError("each message needs a 'role', and a 'content' that is a str")
        role, text = message["role"], message["content"]
        turns.append({"role": role, "content": reply_parts(text) if role == "assistant" else text})
    if turns and turns[-1]["role"] == "assistant":
        raise ValueError("the last message must be the user's")
    return cast(Conversation, turns)
