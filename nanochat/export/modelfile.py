"""Ollama's `Modelfile`: where the GGUF file is, and the chat format in Go's template language."""

import shlex
from pathlib import Path

from nanochat.export.vocabulary import Vocabulary
from nanochat.runtime.console import say
from nanochat.runtime.files import write_text

# Ollama repeats it for each exchange, and cuts the last one off at the response.
EXCHANGE = (
    "<|user_start|>{{ if .System }}{{ .System }}\n\n{{ end }}{{ .Prompt }}<|user_end|>"
    "<|assistant_start|>{{ .Response }}<|assistant_end|>"
)
LONGEST_CONTEXT = 8192  # Ollama sets aside memory for all of it


def write_modelfile(model: Path, vocabulary: Vocabulary, context: int, keep: bool) -> None:
    """Beside `model`. It takes the model's name too, if a Modelfile there belongs to something else."""
    opening = f'# Written by nanochat export.\nFROM "./{model.name}"\n'
    path = model.with_name("Modelfile")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(opening.encode())):
        path = model.with_suffix(".Modelfile")
    # Ollama recognises the templates of well-known models in the GGUF file.
    lines = [f'TEMPLATE """{EXCHANGE}"""'] if vocabulary.has_our_turns else []
    lines += [f'PARAMETER stop "{vocabulary.spelling(token)}"' for token in vocabulary.ends]
    lines += [f"PARAMETER num_ctx {min(context, LONGEST_CONTEXT)}"]
    if not (keep and path.exists()):
        write_text(path, opening + "\n".join(lines) + "\n")
    say(f"To talk to it: llama-cli --model {shlex.quote(str(model))}")
    say(f"To give it to Ollama: ollama create NAME --file {shlex.quote(str(path))}")
