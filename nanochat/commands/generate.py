"""`nanochat generate`: continue a text. Only the continuation goes to standard output."""

from dataclasses import dataclass

from nanochat.checkpoint import ModelFolder
from nanochat.commands.flags import SamplingFlags
from nanochat.commands.machine import load_for_inference, open_machine
from nanochat.inference.dialogue import readable
from nanochat.inference.engine import Engine, Request
from nanochat.runtime.console import print_stream


@dataclass(frozen=True, kw_only=True)
class Config(SamplingFlags):
    prompt: str = ""
    """The text to continue."""


def main(config: Config) -> None:
    config.check()
    folder = ModelFolder.open(config.model)
    tokenizer = folder.tokenizer
    with open_machine(config) as (world, dtype):
        model, kernels = load_for_inference(folder, world, dtype)
        prompt = [tokenizer.bos, *tokenizer.encode(config.prompt)]
        request = Request(prompt, config.max_tokens, config.temperature, config.top_k, config.seed)
        tokens = (token.id for token in Engine(model, tokenizer, kernels).stream([request]))
        print_stream(readable(tokenizer, tokens))
