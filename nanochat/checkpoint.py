"""The model folder: `model.safetensors`, `config.json` and the tokenizer.

It stands alone, so it can be copied anywhere and outlives a retrained tokenizer. Nothing in it is a pickle.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nanochat.model.config import TABLES, ModelConfig, Role, build_model
from nanochat.model.layers import Transformer, declared_parameters
from nanochat.runtime.console import NewerFormat, RunError, UserError, require, say
from nanochat.runtime.files import (
    atomic,
    file_sha256,
    fingerprint,
    read_record,
    require_space,
    write_record,
)
from nanochat.runtime.logbook import describe_code
from nanochat.runtime.weights_file import TensorFile, check_weights
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.tokenizer.published import PublishedTokenizer

WEIGHTS = "model.safetensors"
HF = "hf:"
PUBLISHED_BATCH = 2**15  # tokens a step, when fine-tuning a published model


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # which is how a full disk reaches us
        raise RunError(f"Could not write {path}: {error}. Free some disk and run the same command again.") from None


def save_model(
    folder: Path,
    config: ModelConfig,
    weights: dict[str, Tensor] | Callable[[Path], None],  # or what writes them into a folder
    tokenizer: Tokenizer,
    training: dict[str, Any],
    formula: dict[str, Any] | None = None,
) -> None:
    """`training` is free-form notes on how the model was made. SFT takes `total_batch_size` from them."""
    with atomic(folder) as partial:
        tokenizer.save(partial)
        if callable(weights):
            weights(partial)
        else:
            save_tensors({name: weight.contiguous() for name, weight in weights.items()}, partial / WEIGHTS)
        name = fingerprint([config.stored(), tokenizer.fingerprint, file_sha256(partial / WEIGHTS)])
        record = {"model": config.stored(), "fingerprint": name, "training": training}
        write_record(
            partial / "config.json", "model", record | {"formula": formula_of(config) if formula is None else formula}
        )


# Noticing that the code would no longer compute a stored model as it was trained.


def formula_of(config: ModelConfig) -> dict[str, Any]:
    formula: dict[str, Any] = {}
    with suppress(Exception):  # edited code may not run in miniature, and a model is worth more than its check
        formula["logits"] = miniature_logits(config)
        formula |= describe_code()
    return formula


def miniature(config: ModelConfig) -> Transformer:
    """A narrow copy of the model in fp64, with weights that depend only on their names."""
    heads = 2 * config.queries_per_key
    narrow = {"width": 16 * heads, "head_dim": 16, "query_heads": None, "mlp_width": 48}
    model = without_storage(replace(config, vocab_size=64, context=min(config.context, 512), **narrow))  # type: ignore[arg-type]
    weights = {}
    for name, place in model.named_parameters():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(place.shape))
        values = noise * 2 / place.size(-1) ** 0.5 if place.ndim == 2 else 0.7 + 0.1 * noise
        weights[name] = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    model.load_state_dict(weights, assign=True)
    return model


@torch.no_grad()
def miniature_logits(config: ModelConfig) -> list[float]:
    """An edit of a formula changes them. The model's size, device and precision do not, since they play no part."""
    model = miniature(config)
    tokens = torch.as_tensor(np.random.RandomState(0).randint(64, size=(1, 136)), device="cpu")  # past a short window
    return [round(logit, 4) for logit in model(tokens)[0, [1, -1], :6].flatten().tolist()]


def require_same_formula(path: Path, config: ModelConfig, formula: dict[str, Any]) -> None:
    with suppress(Exception):  # code that can no longer run it has changed too
        if np.allclose(miniature_logits(config), formula["logits"], rtol=0, atol=2e-3):
            return
    code = f"commit {formula['commit'][:10]}" if "commit" in formula else "another version of nanochat"
    changes = " with uncommitted changes" if formula.get("dirty") else ""
    raise NewerFormat(  # the folder is sound, so nothing may replace it
        f"{path} was made by {code}{changes}, whose model computes other outputs than nanochat/model/ now does. "
        f'Open it with that code. To run its weights in this code all the same, delete "formula" from its config.json.'
    )


# A published model becomes such a folder too.


def save_published(source: Path, origin: str, folder: Path) -> None:
    """`source` is a transformers folder."""
    from nanochat.published_model import read_model

    config, weights, tokenizer = read_model(source, origin)
    require_space(folder, sum(weight.nbytes for weight in weights.values()), "The model")
    save_model(folder, config, weights, tokenizer, {"total_batch_size": PUBLISHED_BATCH})


def locate(path: Path) -> Path:
    """The folder that a `--model` stands for. `hf:NAME` is imported into the user's cache, and only once: it then
    needs no network, and a run resumes even if the Hub's copy has changed."""
    if not str(path).startswith(HF):
        return path
    from huggingface_hub import cached_assets_path

    from nanochat.published_model import download_model, is_saved_model

    name = path.as_posix().removeprefix(HF)
    local = Path(name).expanduser().resolve()
    is_local = is_saved_model(local)
    files = {str(file): file.stat().st_mtime_ns for file in local.glob("*.*")} if is_local else name
    folder = cached_assets_path("nanochat", "models") / f"{local.name}-{fingerprint(files)}"
    with FileLock(folder.with_name(f".{folder.name}.lock")):  # one rank imports it; the rest find its copy
        if not folder.exists():
            if is_local:
                save_published(local, local.name, folder)
            else:
                save_published(download_model(name), name, folder)
    return folder


# Opening a folder.


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: ModelConfig
    tokenizer: Tokenizer
    fingerprint: str
    training: dict[str, Any]
    new_tokens: dict[int, list[int]] = field(default_factory=dict)  # each with the stored tokens that it starts from

    @classmethod
    def open(cls, path: Path, remember: bool = False) -> "ModelFolder":
        """Keeps all but the weights, and checks that those are whole, so that bad input shows before any work.
        With `remember`, weights that passed before and have not been touched since are not read."""
        path = locate(path)
        remedy = "Give the path of a model folder, such as DIR/base/model or DIR/sft/model."
        if (path / "model" / WEIGHTS).exists():
            remedy = f"Did you mean {path / 'model'}?"
        elif (path / "tokenizer_config.json").exists():
            remedy = f"For a model saved by transformers, write {HF}{path}."
        record = read_record(path / "config.json", "model", remedy)
        try:
            unknown = sorted(record["model"].keys() - {each.name for each in fields(ModelConfig)})
            require(
                not unknown,
                f"{path / 'config.json'} has a model setting that this code does not know: {', '.join(unknown)}. "
                "Update nanochat, or open it with the code that trained it.",
            )
            config, training = ModelConfig(**record["model"]), dict(record["training"])
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path / 'config.json'} is damaged ({error!r}). Copy the model again.") from None
        tokenizer = Tokenizer.load(path, "Copy the whole model folder again.")
        require(tokenizer.vocab_size == config.vocab_size, f"The tokenizer in {path} is not this model's own.")
        name = check_weights(path / WEIGHTS, shapes_of(config), record, tokenizer.fingerprint, remember)
        if record.get("formula"):
            require_same_formula(path, config, record["formula"])
        return cls(path, config, tokenizer, name, training)

    def for_chat(self) -> "ModelFolder":
        """A published model as SFT starts from it: with our special tokens added."""
        if not isinstance(self.tokenizer, PublishedTokenizer):
            return self
        tokenizer = self.tokenizer.for_chat()
        config = replace(self.config, vocab_size=tokenizer.vocab_size)
        return replace(self, config=config, tokenizer=tokenizer, new_tokens=tokenizer.lookalikes(self.tokenizer))

    @property
    def batch(self) -> int:
        """Tokens a step in the run that made it, which later runs take over."""
        return self.training.get("total_batch_size", 32 * self.config.context)

    def shapes(self) -> dict[str, torch.Size]:
        return shapes_of(self.config)

    def load(self, device: torch.device, dtype: torch.dtype) -> Transformer:
        return self.fill(*self.unloaded(), device, dtype)

    def fill(self, model: Transformer, file: TensorFile, device: torch.device, dtype: torch.dtype) -> Transformer:
        """Tensor by tensor, so that the weights are never held twice."""
        weights = {
            name: file.map(name).to(device, dtype if weight.ndim == 2 else torch.float32, copy=True)
            for name, weight in model.named_parameters()
        }
        if self.new_tokens:
            self._add_new_tokens(model, weights)
        model.load_state_dict(weights, assign=True)
        return model

    def unloaded(self) -> tuple[Transformer, TensorFile]:
        """A model whose weights are only shapes, and the file to fill it from."""
        if self.training.get("unfinished"):
            done, planned = self.training["steps"], self.training["planned_steps"]
            say(f"{self.path} is unfinished: its run stopped at step {done:,} of {planned:,}.")
        return without_storage(self.config), TensorFile(self.path / WEIGHTS)

    def _add_new_tokens(self, model: Transformer, weights: dict[str, Tensor]) -> None:
        for name, place, declaration in declared_parameters(model):
            if declaration.role in (*TABLES, Role.HEAD):
                table = weights[name] = F.pad(weights[name], (0, 0, 0, len(place) - len(weights[name])))
                for token, lookalikes in self.new_tokens.items():
                    table[token] = table[lookalikes].mean(dim=0)


def without_storage(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return build_model(config)


def shapes_of(config: ModelConfig) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in without_storage(config).named_parameters()}
