"""A model as a folder for transformers: weights, tokenizer, chat template, a card, and the model's own code.

`modeling_nanochat_gpt.py` is copied, so exporting works without transformers.
"""

import json
import shutil
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from nanochat.checkpoint import WEIGHTS, ModelFolder, save_tensors
from nanochat.export.check import check_logits, require_known_settings
from nanochat.export.settings import ExportSettings
from nanochat.export.vocabulary import TOKENIZER_CONFIG, tokenizer_json
from nanochat.runtime.console import say
from nanochat.runtime.errors import require
from nanochat.runtime.files import atomic, read_record, require_space, write_record

HERE = Path(__file__).parent
CODE = "modeling_nanochat_gpt"
RECORD = "nanochat_export.json"  # by which we know a folder that we may replace
LITTER = {".DS_Store", "__pycache__"}


def export(settings: ExportSettings) -> None:
    source, target = ModelFolder.open(settings.model), settings.to.resolve()
    require(target != Path.cwd(), "--to cannot be the current folder. Name a new one.")
    nearest = next(place for place in (target, *target.parents) if place.exists())
    require(nearest.is_dir(), f"{nearest} is a file. Choose another --to.")
    if present := {path.name for path in target.glob("*")} - LITTER:
        require(RECORD in present, f"{settings.to} is neither empty nor an earlier export. Choose another --to.")
        earlier = read_record(target / RECORD, "export", "Choose another --to.")
        files = set(earlier.get("files") or ())
        same = (earlier.get("model"), earlier.get("dtype")) == (source.fingerprint, settings.dtype)
        if same and files <= present and not settings.overwrite:
            say(f"{settings.to} already holds {settings.model}.")
            return
        added = ", ".join(sorted(present - files))  # a .git folder, say
        require(not added, f"Replacing {settings.to} would delete {added}. Move that away, or choose another --to.")
        require(settings.overwrite, f"{settings.to} holds another export. Choose another --to, or add --overwrite.")
    export_model(source, target, settings.dtype)
    say(f"Exported {settings.model} to {settings.to}. Its README.md shows how to load it.")


def export_model(source: ModelFolder, target: Path, dtype: str) -> None:
    require_known_settings(source.config)
    config, tokenizer, weights = source.config, source.tokenizer, exported_weights(source, getattr(torch, dtype))
    require_space(target, sum(weight.nbytes for weight in weights.values()), "The export")
    tokens = {
        "bos_token_id": tokenizer.bos,
        "eos_token_id": [tokenizer.assistant_end, tokenizer.bos],  # the end of a reply, or the next document
        "pad_token_id": tokenizer.bos,
    }
    documents = {
        "config.json": model_json(source) | tokens | {"dtype": dtype},
        "generation_config.json": tokens,
        "tokenizer.json": tokenizer_json(tokenizer),
        "tokenizer_config.json": TOKENIZER_CONFIG,
    }
    card = Template((HERE / "card.md").read_text(encoding="utf-8")).substitute(
        parameters=f"{sum(weight.numel() for weight in weights.values()):,}",
        dtype=dtype,
        depth=config.depth,
        width=config.width,
        heads=config.heads,
        vocabulary=f"{config.vocab_size:,}",
        context=f"{config.context:,}",
        fingerprint=source.fingerprint,
    )
    with atomic(target) as partial:
        partial.mkdir()
        save_tensors(weights, partial / WEIGHTS)
        del weights  # the check loads them again
        for name, document in documents.items():
            (partial / name).write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        for name in (f"{CODE}.py", "chat_template.jinja"):
            shutil.copyfile(HERE / name, partial / name)
        (partial / "README.md").write_text(card, encoding="utf-8")
        shutil.copymode(partial / "README.md", partial / WEIGHTS)  # safetensors lets only the owner read
        check_logits(source, partial, getattr(torch, dtype))
        files = sorted([RECORD, *(path.name for path in partial.iterdir())])
        write_record(partial / RECORD, "export", {"model": source.fingerprint, "dtype": dtype, "files": files})


def exported_weights(source: ModelFolder, dtype: torch.dtype) -> dict[str, Tensor]:
    """Under our own names, except that tables become `nn.Embedding`s. The vocabulary's padding is dropped."""
    weights = {}
    for name, weight in source.load(torch.device("cpu"), dtype).state_dict().items():
        is_table = name.endswith(("embedding", "value_table"))
        rows = weight[: source.config.vocab_size] if is_table or name == "head.weight" else weight
        weights[f"{name}.weight" if is_table else name] = rows
    return weights


def model_json(source: ModelFolder) -> dict[str, Any]:
    config = source.config
    return {
        "model_type": "nanochat_gpt",
        "architectures": ["NanochatGPTForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{CODE}.NanochatGPTConfig",
            "AutoModelForCausalLM": f"{CODE}.NanochatGPTForCausalLM",
        },
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "max_position_embeddings": config.context,
        "windows": [config.window(layer) for layer in range(config.depth)],
        "norm_scales": config.norm_scales,
        "tie_word_embeddings": False,
    }
