"""How the model is computed, as one value that is chosen at start and passed in.

The model never asks what machine it is on. So the H100's configuration can be traced and sized on a laptop,
and `PLAIN` turns each of these into its twin. `choose.py` makes the choice.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nanochat.model.attention import Attention, plain_attention

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def make_compiler(backend: Any = "inductor") -> Compiler:
    """We compile a block, not the model: layers then share their code, and depth costs no compile time."""
    # A block has a few variants (value table, training or not), and the optimizer one a shape.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    return functools.cache(lambda function: torch.compile(function, fullgraph=True, dynamic=False, backend=backend))


@dataclass(frozen=True)
class Kernels:
    attention: Attention = plain_attention
    fp8: bool = False
    chunk_logits: int | None = None  # how many logits the loss may hold at once; None for all of them
    compile: Compiler = uncompiled
    attentions: Mapping[str, Attention] = field(default_factory=dict)  # all that proved sound, the usual best first
    small_parts_pay: bool = True  # on a CPU, compiling them takes longer than it saves in most runs

    @property
    def compile_small(self) -> Compiler:
        return self.compile if self.small_parts_pay else uncompiled

    def for_validation(self) -> "Kernels":
        return replace(self, fp8=False)

    def for_inference(self) -> "Kernels":
        """Prompts come in every length: each would compile again, and what was timed on rows may not suit it."""
        usual = next(iter(self.attentions.values()), self.attention)
        return replace(self, attention=usual, fp8=False, compile=uncompiled)


PLAIN = Kernels()
