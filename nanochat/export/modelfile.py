"""Ollama's `Modelfile`: where the GGUF file is, and the chat format in Go's template language.

Ollama does not run the Jinja template in the GGUF file. So we render a conversation as the model expects it, and
write a template that puts the same text around the messages.
"""

import json
import shlex
from pathlib import Path
from typing import Any

from nanochat.export.gguf_vocabulary import split_name
from nanochat.export.vocabulary import Vocabulary
from nanochat.runtime.console import say
from nanochat.runtime.errors import UserError
from nanochat.runtime.files import write_text
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.chat import render_prompt

CHAT = (  # we fill in each %(name)s. $last is the role that spoke last
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(without_system)s{{ end }}"
    '{{ $last := "" }}{{ range .Messages }}'
    '{{ if eq .Role "user" }}{{ if $last }}%(before_user)s{{ end }}{{ .Content }}{{ $last = .Role }}'
    '{{ else if eq .Role "assistant" }}%(before_assistant)s{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}'
    '{{ if eq $last "user" }}%(before_reply)s{{ end }}'
)
PLACEHOLDER = "@message@"
LONGEST_CONTEXT = 8192  # Ollama sets aside memory for all of it


def write_modelfile(model: Path, tokenizer: Tokenizer, vocabulary: Vocabulary, context: int, keep: bool) -> None:
    """Beside `model`. It takes the model's name too, if a Modelfile there belongs to something else."""
    opening = f'# Written by nanochat export.\nFROM "./{model.name}"\n'
    path = model.with_name("Modelfile")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(opening.encode())):
        path = model.with_suffix(".Modelfile")
    template = vocabulary.template and go_template(tokenizer, vocabulary.adds_bos)
    lines = [f'TEMPLATE """{template}"""'] if template else []
    lines += [f'PARAMETER stop "{vocabulary.spelling(token)}"' for token in vocabulary.ends]
    lines += [f"PARAMETER num_ctx {min(context, LONGEST_CONTEXT)}"]
    if not (keep and path.exists()):
        write_text(path, opening + "\n".join(lines) + "\n")
    say(f"To talk to it: llama-cli --model {shlex.quote(str(model))}")
    say(f"To give it to Ollama: ollama create NAME --file {shlex.quote(str(path))}")
    if vocabulary.template and not template:
        say(f"We cannot translate this model's chat template for Ollama. Add a TEMPLATE to {path} first.")
    if split_name(vocabulary) == "qwen35":
        say("Unlike llama.cpp, Ollama 0.24 cuts some text into other tokens than we do: see docs/models.md.")


def go_template(tokenizer: Tokenizer, adds_bos: bool) -> str | None:
    """None if the model's own template refuses, drops or repeats a message."""

    def text_around(*roles: Any) -> list[str]:
        ids = render_prompt(tokenizer, [{"role": role, "content": PLACEHOLDER} for role in roles])
        ids = ids[1:] if adds_bos and ids[0] == tokenizer.bos else ids  # Ollama adds that one itself
        pieces = tokenizer.decode(ids).split(PLACEHOLDER)
        return ["{{ " + json.dumps(piece, ensure_ascii=False) + " }}" if piece else "" for piece in pieces]

    names = "before_system", "after_system", "before_assistant", "before_user", "before_reply"
    try:
        pieces = text_around("system", "user", "assistant", "user")
    except UserError:
        return None
    if len(pieces) != len(names):
        return None
    return CHAT % dict(zip(names, pieces, strict=True), without_system=text_around("user")[0])
