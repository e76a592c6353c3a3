"""A model as a folder for transformers: weights, `config.json`, tokenizer, chat template, and a card.

A standard architecture becomes the library's own class. The default one takes along `modeling_nanochat_gpt.py`.
Either is other code than ours, which an edit of `model/gpt.py` or `model/llama.py` does not reach. So before an
export gets its name, transformers runs it, and its logits are compared with ours.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import fields
from itertools import chain, count
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from nanochat.checkpoint import HF, WEIGHTS, ModelFolder, save_tensors
from nanochat.export.tokenizer_files import mention_calculator, vocabulary_of
from nanochat.model.config import ModelConfig
from nanochat.model.lora import ALPHA
from nanochat.model_flags import ExportSettings
from nanochat.published_model import LLAMA3_SCALING, transformers_name
from nanochat.run.saves import ADAPTER, checksum, open_part
from nanochat.runtime.console import RunError, first_line, require, say
from nanochat.runtime.files import atomic, file_sha256, read_record, remove, require_space, write_record

STANDARD_TOKENS = 136  # that a standard block is checked on: past the shortest window that an edit could give it
HERE = Path(__file__).parent
RECORD = "nanochat_export.json"  # by which we know a folder that we may replace
PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
LITTER = {".DS_Store", "__pycache__"}
CODE = "modeling_nanochat_gpt"
MODEL_FILES = {  # transformers finds these by name, so ours cannot lie beside the user's
    WEIGHTS, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
    f"{CODE}.py",
}  # fmt: skip
STANDARD_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# The parts of the default architecture's names that change. Recipes for LoRA look for these.
RENAMED = {
    "embedding": "embed_tokens.weight",
    "value_table": "value_table.weight",
    "bigram_table": "bigram_table.weight",
    "blocks": "layers",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{name: f"{name}_proj" for name in ("up", "down")},
}
KNOWN_SETTINGS = (
    "vocab_size", "depth", "width", "head_dim", "mlp_width", "context", "window_pattern", "key_offset", "bigram_table",
    "norm_scales",
)  # fmt: skip
STANDARD_SETTINGS = (
    "architecture", "query_heads", "queries_per_key", "tied_embeddings", "norm_epsilon", "rope_base", "rope_scaling",
    "origin",
)  # fmt: skip
TOLERANCE = 5e-3  # of a logit; the order of fp32 sums moves one by far less


def export_folder(settings: ExportSettings, history: str) -> None:
    """`history` is the part of the card that says how the model was trained."""
    source, target = ModelFolder.open(settings.model), settings.to.resolve()
    require(target != Path.cwd(), "--to cannot be the current folder. Name a new one.")
    ours = set[str]()
    if present := {path.name for path in target.glob("*")} - LITTER:
        require(RECORD in present, f"{settings.to} is neither empty nor an earlier export. Choose another --to.")
        earlier = read_record(target / RECORD, "export", "Choose another --to.")
        files = set(earlier.get("files") or ())
        same = (earlier.get("model"), earlier.get("dtype")) == (source.fingerprint, settings.dtype)
        if same and (PEFT_CONFIG in files) == settings.adapter and files <= present and not settings.overwrite:
            say(f"{settings.to} already holds {settings.model}.")
            return
        require(settings.overwrite, f"{settings.to} holds another export. Choose another --to, or add --overwrite.")
        # We replace only what is as we wrote it. An older record has no checksums, so its card may be the user's.
        checksums = earlier.get("checksums", {"README.md": ""})
        edited = {name for name in present & checksums.keys() if file_sha256(target / name) != checksums[name]}
        ours = (files & present) - edited
    theirs = present - ours - {RECORD}
    lost = ", ".join(sorted(theirs & (MODEL_FILES | {PEFT_CONFIG, PEFT_WEIGHTS} if settings.adapter else MODEL_FILES)))
    require(
        not lost, f"Replacing {settings.to} would lose your changes to {lost}. Move that away, or use another --to."
    )
    card = next(name for name in chain(["README.md"], map("README.{}.md".format, count(2))) if name not in theirs)
    export_model(source, settings, history, card, ours)
    say(f"Exported {settings.model} to {settings.to}. Its {card} shows how to load it.")
    if "README.md" in theirs:
        say(f"Your README.md is kept, and may describe the earlier model. Bring it up to date from {card}.")
    mention_calculator(source.tokenizer)


def export_model(source: ModelFolder, settings: ExportSettings, history: str, card_name: str, ours: set[str]) -> None:
    """`ours` are the files of an earlier export, which go."""
    config, vocabulary = source.config, vocabulary_of(source.tokenizer)
    target, dtype = settings.to.resolve(), settings.dtype
    require_known_settings(config)
    tokens = {"bos_token_id": vocabulary.bos, "eos_token_id": vocabulary.ends, "pad_token_id": vocabulary.pad}
    documents = {
        "generation_config.json": vocabulary.sampling | tokens,
        "tokenizer.json": vocabulary.tokenizer,
        "tokenizer_config.json": vocabulary.config(),
    }
    if settings.adapter:
        weights, documents[PEFT_CONFIG] = peft_adapter(source, getattr(torch, dtype), renaming(config))
    else:
        weights = exported_weights(source, getattr(torch, dtype))
        documents["config.json"] = model_json(config) | tokens | {"dtype": dtype}
    weights_file = PEFT_WEIGHTS if settings.adapter else WEIGHTS
    require_space(target, sum(weight.nbytes for weight in weights.values()), "The export")
    card = model_card(source, sum(weight.numel() for weight in weights.values()), dtype, history, settings.adapter)
    with atomic(target) as partial:
        partial.mkdir()
        save_tensors(weights, partial / weights_file, {"format": "pt"})
        del weights  # the check loads them again
        for name, document in documents.items():
            (partial / name).write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        if vocabulary.template:
            (partial / "chat_template.jinja").write_text(vocabulary.template, encoding="utf-8")
        if not (config.is_standard or settings.adapter):
            shutil.copyfile(HERE / f"{CODE}.py", partial / f"{CODE}.py")
        (partial / card_name).write_text(card, encoding="utf-8")
        shutil.copymode(partial / card_name, partial / weights_file)  # safetensors lets only the owner read
        if not settings.adapter:
            check_logits(source, getattr(torch, dtype), partial)
        checksums = {path.name: file_sha256(path) for path in sorted(partial.iterdir())}
        files = sorted([RECORD, *checksums])
        record = {"model": source.fingerprint, "dtype": dtype, "files": files, "checksums": checksums}
        write_record(partial / RECORD, "export", record)
        for name in ours.difference(files):
            remove(target / name)


def model_card(source: ModelFolder, parameters: int, dtype: str, history: str, adapter: bool) -> str:
    config = source.config
    if standard := STANDARD_CLASSES.get(config.architecture):
        code = f"It is a `{standard}`, and brings no code of its own."
    else:
        code = f"Its architecture is in\n`{CODE}.py`, which `trust_remote_code=True` runs."
    if config.origin:
        code += f"\n\nIt descends from `{config.origin}`, whose licence still applies."
    return Template((HERE / ("adapter_card.md" if adapter else "card.md")).read_text(encoding="utf-8")).substitute(
        tags="- nanochat" if standard else "- nanochat\n- custom_code",
        code=code,
        trust="" if standard else ", trust_remote_code=True",
        parameters=f"{parameters:,}",
        dtype=dtype,
        depth=config.depth,
        width=config.width,
        heads=config.heads,
        vocabulary=f"{config.vocab_size:,}",
        context=f"{config.context:,}",
        fingerprint=source.fingerprint,
        training=history or "No workspace of nanochat recorded its data and scores. Add them here.",
    )


# The model as transformers lays it out


def exported_weights(source: ModelFolder, dtype: torch.dtype) -> dict[str, Tensor]:
    """Without the rows that pad the vocabulary."""
    rename, weights = renaming(source.config), {}
    for name, weight in source.load(torch.device("cpu"), dtype).state_dict().items():
        row_a_token = name.endswith(("embedding", "value_table")) or name == "head.weight"
        weights[rename(name)] = weight[: source.config.vocab_size] if row_a_token else weight
    return weights


def renaming(config: ModelConfig) -> Callable[[str], str]:
    return transformers_name if config.is_standard else default_name


def default_name(name: str) -> str:
    if name == "head.weight":
        return "lm_head.weight"
    return ".".join(["model", *(RENAMED.get(part, part) for part in name.split("."))])


def model_json(config: ModelConfig) -> dict[str, Any]:
    return (standard_json(config) if config.is_standard else default_json(config)) | {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "max_position_embeddings": config.context,
        "tie_word_embeddings": config.tied_embeddings,
    }


def standard_json(config: ModelConfig) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", **dict(zip(LLAMA3_SCALING, config.rope_scaling, strict=False))}
    return {
        "model_type": config.architecture,
        "architectures": [STANDARD_CLASSES[config.architecture]],
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_epsilon,
        "rope_theta": config.rope_base,
        "rope_scaling": scaling if config.rope_scaling else None,
    }


def default_json(config: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": "nanochat_gpt",
        "architectures": ["NanochatGPTForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{CODE}.NanochatGPTConfig",
            "AutoModel": f"{CODE}.NanochatGPTModel",
            "AutoModelForCausalLM": f"{CODE}.NanochatGPTForCausalLM",
        },
        "windows": [config.window(layer) for layer in range(config.depth)],
        "norm_scales": config.norm_scales,
        "key_offset_layers": [layer for layer in range(config.depth) if config.has_key_offset(layer)],
        "bigram_rows": config.bigram_table * config.padded_vocab_size,
    }


# Checking an export against the model


def remedy_for(config: ModelConfig) -> str:
    if config.is_standard:
        return "Other runtimes have only the standard block: undo any change to nanochat/model/llama.py."
    return "Make the same change in nanochat/export/modeling_nanochat_gpt.py as in the model."


def require_known_settings(config: ModelConfig) -> None:
    known = KNOWN_SETTINGS + STANDARD_SETTINGS if config.is_standard else KNOWN_SETTINGS
    for field in fields(config):
        require(
            field.name in known or getattr(config, field.name) == field.default,
            f"The export does not know the model's setting {field.name}. {remedy_for(config)} "
            f"The settings that it knows are listed in {__file__}.",
        )


@torch.no_grad()
def check_logits(source: ModelFolder, dtype: torch.dtype, folder: Path | None = None) -> None:
    """In fp32, with our weights rounded to `dtype` as the export's were. Without a `folder`, transformers is handed
    the weights that a GGUF file is made from: its standard block is the one that llama.cpp has."""
    import transformers

    from nanochat.export.modeling_nanochat_gpt import NanochatGPTForCausalLM

    config, remedy = source.config, remedy_for(source.config)
    loader = (
        getattr(transformers, STANDARD_CLASSES[config.architecture]) if config.is_standard else NanochatGPTForCausalLM
    )
    length = min(config.window(0), 512) + 8  # past a short window
    if config.is_standard:  # which has none. Past its context our window slides, and other runtimes' does not
        length = min(STANDARD_TOKENS, config.context)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    ours = source.load(torch.device("cpu"), dtype).float()(tokens)
    parts = {}
    if folder is None:
        parts = {
            "config": loader.config_class.from_dict(model_json(config)),
            "state_dict": exported_weights(source, dtype),
        }
    try:
        theirs = loader.from_pretrained(folder, dtype=torch.float32, **parts)(tokens).logits
    except RuntimeError as error:
        raise RunError(f"Nothing was exported: transformers cannot run it ({first_line(error)}). {remedy}") from None
    if not ours.isfinite().all():
        raise RunError(f"Nothing was exported: {source.path} gives logits that are not finite. Use another --model.")
    if not (gap := float((ours - theirs).abs().max())) <= TOLERANCE:
        raise RunError(f"Nothing was exported: its logits differ from the model's by {gap:.2g}. {remedy}")
    say(f"In transformers, the export's logits are within {gap:.1g} of the model's.")


def peft_adapter(
    source: ModelFolder, dtype: torch.dtype, rename: Callable[[str], str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A LoRA run's corrections alone, and their settings, as the library PEFT stores them. They belong on the model
    that the run began with. `rename` gives what transformers calls a weight of ours."""
    path = source.path / ADAPTER
    require(path.exists(), f"{source.path} holds no adapter. Train one with --lora-rank, or leave out --adapter.")
    with open_part(path) as file:
        ours, notes = {name: file.get_tensor(name) for name in sorted(file.keys())}, file.metadata()
    is_whole = notes and "base" in notes and checksum(ours.items()) == notes.get("checksum")
    require(is_whole, f"{path} is damaged. Copy the model folder again.")

    tokens, weights, targets, rows = ours.pop("tokens", None), {}, set(), {}
    for name, weight in ours.items():
        owner, _, half = name.partition(".adapter.")
        module = rename(f"{owner}.weight").removesuffix(".weight")
        weights[f"{module}.lora_{half.upper()}.weight"] = weight
        targets.add(module.rpartition(".")[2])
    if tokens is not None:  # PEFT calls them a delta, but they replace the table's rows
        _, merged = source.unloaded()
        for table in ["embedding"] if source.config.tied_embeddings else ["embedding", "head.weight"]:
            module = rename(table).removesuffix(".weight")
            weights[f"{module}.token_adapter.trainable_tokens_delta"] = merged.map(table)[tokens]
            rows[module] = tokens.tolist()

    published = notes["base"].removeprefix(HF) if notes["base"].startswith(HF) else ""
    base, _, revision = published.partition("@")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base or None,
        "revision": revision or None,
        "r": len(ours[min(ours)]),  # the rows of an A
        "lora_alpha": ALPHA,
        "target_modules": sorted(targets),
        "trainable_token_indices": rows or None,
    }
    return {f"base_model.model.{name}": weight.to(dtype) for name, weight in weights.items()}, settings
