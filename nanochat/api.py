"""The commands as Python functions: prepare text, train and evaluate. docs/api.md describes them."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import TypeAdapter, ValidationError

from nanochat.checkpoint import locate
from nanochat.data.pack import PackSettings, pack
from nanochat.data.train_tokenizer import TokenizerSettings, train_tokenizer
from nanochat.evals import evaluate as evaluation
from nanochat.ingest.gather import DataSettings, make_corpus
from nanochat.model_flags import EvalSettings
from nanochat.remote.mirror import mirrored
from nanochat.run.finetune_settings import DPOSettings, RLSettings, SFTSettings
from nanochat.run.opening import TrainingResult
from nanochat.run.settings import PretrainSettings
from nanochat.runtime.console import UserError, flag, require
from nanochat.runtime.logbook import logged
from nanochat.train import dpo as preference
from nanochat.train import pretrain as pretraining
from nanochat.train import rl as reinforcement
from nanochat.train import sft as finetuning

Settings = TypeVar("Settings")


def prepare(**keywords: Any) -> Path:
    """From text to rows: `nanochat data`, `tokenizer` and `pack`, with their flags. Returns the workspace."""
    stages = DataSettings, TokenizerSettings, PackSettings
    _refuse_unknown("prepare", keywords, *stages)
    data, tokenizer, rows = (_settings(stage, keywords) for stage in stages)
    tokenizer.check()  # before any work
    rows = replace(rows, tokenizer=rows.tokenizer and locate(rows.tokenizer))
    rows.check()
    with _logged("data", data, keywords):
        make_corpus(data)
    if rows.tokenizer is None:
        with _logged("tokenizer", tokenizer, keywords):
            train_tokenizer(tokenizer)
    with _logged("pack", rows, keywords):
        pack(rows)
    return data.dir


def pretrain(**keywords: Any) -> TrainingResult:
    """`nanochat pretrain`, with its flags as keywords: `pretrain(depth=4, num_iterations=100)`."""
    require(not keywords.get("profile"), "A profile trains no model. Run `nanochat pretrain --profile` for one.")
    with _call("pretrain", PretrainSettings, keywords) as settings:
        return pretraining.pretrain(settings)


def sft(**keywords: Any) -> TrainingResult:
    """`nanochat sft`, with its flags as keywords: `sft(model=base.model_path, data="chats.jsonl")`."""
    with _call("sft", SFTSettings, keywords) as settings:
        return finetuning.sft(settings)


def rl(**keywords: Any) -> TrainingResult:
    """`nanochat rl`, with its flags as keywords: `rl(model=chat.model_path, task="stories")`."""
    with _call("rl", RLSettings, keywords) as settings:
        return reinforcement.rl(settings)


def dpo(**keywords: Any) -> TrainingResult:
    """`nanochat dpo`, with its flags as keywords: `dpo(model=chat.model_path, data="pairs.jsonl")`."""
    with _call("dpo", DPOSettings, keywords) as settings:
        return preference.dpo(settings)


def evaluate(**keywords: Any) -> dict[str, Any]:
    """`nanochat eval`, with its flags as keywords. Returns the figures that `--json` would write."""
    with _call("eval", EvalSettings, keywords) as settings:
        return evaluation.evaluate(settings)


@contextmanager
def _call(verb: str, kind: type[Settings], keywords: dict[str, Any]) -> Iterator[Settings]:
    _refuse_unknown(verb, keywords, kind)
    settings = _settings(kind, keywords)
    with _logged(verb, settings, keywords):
        yield settings


def _refuse_unknown(name: str, keywords: dict[str, Any], *kinds: Any) -> None:
    known = [field.name for kind in kinds for field in fields(kind)]
    for keyword in keywords:
        if keyword not in known:
            near = get_close_matches(keyword, known, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UserError(f"{name} has no setting {keyword}.{hint}")


def _settings(kind: Any, keywords: dict[str, Any]) -> Any:
    """Checked and converted by the fields' types, as the command line does with its words. None is not given."""
    values = {}
    for field in fields(kind):
        if (value := keywords.get(field.name)) is not None:
            listed = isinstance(value, list | tuple)
            items = [
                os.path.expanduser(item) if isinstance(item, PathLike) else item
                for item in (value if listed else [value])
            ]
            values[field.name] = items if listed or get_origin(field.type) is tuple else items[0]
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise UserError(" ".join(f"{each['loc'][0]}: {each['msg']}." for each in error.errors())) from None


def _logged(verb: str, settings: Any, keywords: dict[str, Any]) -> AbstractContextManager[None]:
    """A call goes into the workspace's logbook as the command that would do the same."""
    flags = []
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.name not in keywords or value is None or value is False:
            continue
        flags.append(flag(field.name))
        if isinstance(value, tuple):
            flags += map(str, value)
        elif value is not True:
            flags.append(str(value))
    entry = logged(verb, flags, settings, time.time())
    return mirrored(verb, settings, entry) if getattr(settings, "remote", None) else entry
