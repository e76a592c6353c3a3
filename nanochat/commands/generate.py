"""`nanochat generate`: continue a text. Only the continuation goes to standard output."""

from dataclasses import dataclass

from nanochat.commands.flags import SamplingFlags
from nanochat.commands.machine import open_engine
from nanochat.inference.dialogue import readable
from nanochat.inference.reply import Request
from nanochat.runtime.console import print_stream


@dataclass(frozen=True, kw_only=True)
class Config(SamplingFlags):
    prompt: str = ""
    """The text to continue."""


def main(config: Config) -> None:
    with open_engine(config) as engine:
        prompt = [engine.tokenizer.bos, *engine.tokenizer.encode(config.prompt)]
        request = Request(prompt, config.max_tokens, config.temperature, config.top_k, config.seed)
        print_stream(readable(engine.tokenizer, (token.id for token in engine.stream([request]))))
