"""The settings of `generate` and `chat`."""

from dataclasses import dataclass
from pathlib import Path

from nanochat.runtime.errors import require
from nanochat.runtime.settings import DeviceSettings, require_positive

MOST_TOKENS = 2**16  # in a reply: its cache is allocated at the start


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(DeviceSettings):
    model: Path
    """A model folder, or hf:OWNER/NAME."""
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
