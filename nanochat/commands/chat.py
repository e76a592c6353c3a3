"""`nanochat chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from nanochat.commands.flags import SamplingFlags
from nanochat.commands.machine import open_engine
from nanochat.inference.dialogue import Dialogue
from nanochat.runtime.console import print_stream, say


@dataclass(frozen=True, kw_only=True)
class Config(SamplingFlags):
    prompt: str | None = None
    """Print the reply to this one message, and end."""


def main(config: Config) -> None:
    with open_engine(config) as engine:
        dialogue = Dialogue(engine, config.max_tokens, config.temperature, config.top_k, config.seed)
        if config.prompt is None:
            converse(dialogue)
        else:
            print_stream(dialogue.ask(config.prompt))


def converse(dialogue: Dialogue) -> None:
    for message in filter(None, map(str.strip, typed_messages() if sys.stdin.isatty() else sys.stdin)):
        if message == "/exit":
            break
        if message == "/new":
            dialogue.turns.clear()
            say("A new chat.")
            continue
        try:
            print_stream(dialogue.ask(message))
        except KeyboardInterrupt:
            print()


def typed_messages() -> Iterator[str]:
    """With line editing, and earlier messages under the up arrow."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    say("Ctrl-C stops a reply, /new forgets the chat, and /exit or Ctrl-D leaves.")
    session = PromptSession[str](output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt("\nyou> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
