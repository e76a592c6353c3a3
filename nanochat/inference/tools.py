"""The calculator's side of a reply: watch for a finished call, and answer it in the token stream."""

from nanochat.tasks.calculator import calculate
from nanochat.tokenizer.bpe import Tokenizer


class ToolWatcher:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._call: list[int] | None = None  # the tokens of an open call

    def push(self, token: int) -> list[int]:
        """Returns the tokens that must come next. A refused call gets none, and the model goes on alone."""
        tokenizer = self._tokenizer
        if token == tokenizer.python_start:
            self._call = []
        elif self._call is not None and token == tokenizer.python_end:
            result, self._call = calculate(tokenizer.decode(self._call)), None
            if result is not None:
                return [tokenizer.output_start, *tokenizer.encode(result), tokenizer.output_end]
        elif self._call is not None:
            self._call.append(token)
        return []
