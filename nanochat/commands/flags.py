"""Flags that several verbs share. A verb's `Config` inherits the ones it takes."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nanochat.runtime.errors import require
from nanochat.runtime.files import default_workspace

MOST_TOKENS = 2**16  # in a reply: its cache is allocated at the start


@dataclass(frozen=True, kw_only=True)
class WorkspaceFlags:
    dir: Path = field(default_factory=default_workspace)
    """The workspace: $NANOCHAT_DIR if that is set, else ./out."""


@dataclass(frozen=True, kw_only=True)
class StageFlags(WorkspaceFlags):
    overwrite: bool = False
    """Delete what this stage made before, and start afresh."""


@dataclass(frozen=True, kw_only=True)
class DeviceFlags:
    device_type: Literal["cuda", "mps", "cpu"] | None = None
    """Where to compute. By default the best device present."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of activations. By default the fastest sound one."""


def flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def require_positive(config: object, *names: str, or_zero: bool = False) -> None:
    """Of the named flags, those that were given."""
    for name in names:
        value = getattr(config, name)
        fine = value is None or (math.isfinite(value) and (value >= 0 if or_zero else value > 0))
        require(fine, f"{flag(name)} must be {'zero or more' if or_zero else 'above zero'}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(DeviceFlags):
    model: Path
    """A model folder."""
    max_tokens: int = 256
    """The most tokens in a reply."""
    temperature: float = 0.6
    """0 always takes the likeliest token; higher is more adventurous."""
    top_k: int = 50
    """Sample among only this many of the likeliest tokens; 0 for all."""
    seed: int = 42
    """The same seed gives the same text."""
    compile: bool = False
    """Compile the decoding step: a slow start, and faster tokens."""

    def check(self) -> None:
        require_positive(self, "max_tokens")
        require_positive(self, "temperature", "top_k", or_zero=True)
        require(self.max_tokens <= MOST_TOKENS, f"--max-tokens can be at most {MOST_TOKENS}.")
