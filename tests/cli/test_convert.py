import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch

from nanochat import cli
from nanochat.checkpoint import ModelFolder
from tests.helpers import shared

WEIGHTS, META = "base_checkpoints/d4/model_001200.pt", "base_checkpoints/d4/meta_001200.json"
TOKENIZER = "tokenizer/tokenizer.pkl"


@pytest.fixture
def source(tmp_path):
    for name in (WEIGHTS, META, TOKENIZER):
        (tmp_path / "upstream" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shared("reference/upstream") / name, tmp_path / "upstream" / name)
    return tmp_path / "upstream"


@pytest.fixture
def convert(source, tmp_path, capsys):
    def run(*flags, code=0):
        try:
            cli.main(["import", "--from", str(source), "--to", str(tmp_path / "model"), *map(str, flags)])
            assert code == 0
        except SystemExit as exit:
            assert exit.code == code
        return capsys.readouterr().err

    return run


def edit_weights(source, change):
    torch.save(change(torch.load(source / WEIGHTS, weights_only=True)), source / WEIGHTS)


def test_the_imported_model_gives_upstreams_logits(reference_model):
    folder = ModelFolder.open(reference_model)
    tokens = torch.from_numpy(np.load(shared("reference/rows.npy"))[0, :1, :-1].astype(np.int64))
    logits = folder.load(torch.device("cpu"), torch.float32)(tokens)[0].detach()
    assert np.abs(logits.numpy() - np.load(shared("reference/logits.npy"))).max() < 1e-4
    assert folder.training["total_batch_size"] == 512
    assert tokens[0, 0] == folder.tokenizer.bos


def test_a_compiled_bf16_checkpoint_imports(source, convert, tmp_path):
    edit_weights(source, lambda weights: {f"_orig_mod.{key}": w.bfloat16() for key, w in weights.items()})
    convert()
    model = ModelFolder.open(tmp_path / "model").load(torch.device("cpu"), torch.float32)
    assert model(torch.tensor([[1, 2]])).isfinite().all()


@pytest.mark.parametrize("name", [WEIGHTS, TOKENIZER])
def test_no_code_runs_from_a_pickle(source, convert, tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (source / name).open("wb") as file:
        (torch.save if name == WEIGHTS else pickle.dump)(MakesAFolder(), file)
    assert name in convert(code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["upstream"]


@pytest.mark.parametrize("name", [WEIGHTS, META, TOKENIZER])
def test_a_cut_or_missing_file_is_named(source, convert, name):
    (source / name).write_bytes((source / name).read_bytes()[:700])
    assert name in convert(code=2)
    (source / name).unlink()
    assert ("--from" if name == WEIGHTS else name) in convert(code=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: {key: w for key, w in weights.items() if "smear" not in key}, "mid-March 2026"),
        (lambda weights: weights | {"bigram.weight": torch.ones(2)}, "bigram.weight"),
        (lambda weights: weights | {"x0_lambdas": torch.ones(5)}, "x0_lambdas has the shape (5,)"),
        (lambda weights: {"model": weights}, "not a state dict"),
    ],
)
def test_weights_of_another_model_are_refused(source, convert, change, reason):
    edit_weights(source, change)
    assert reason in convert(code=2)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"n_kv_head": 2', '"n_kv_head": 1', "n_kv_head 1 and n_head 2"),
        ('"window_pattern"', '"other"', "mid-March 2026"),
        ('"vocab_size": 512', '"vocab_size": 500', "own tokenizer"),
        ('"n_head": 2', '"n_head": 0', "positive"),
    ],
)
def test_a_shape_that_we_cannot_run_is_refused(source, convert, old, new, reason):
    (source / META).write_text((source / META).read_text().replace(old, new))
    assert reason in convert(code=2)


def test_several_checkpoints_are_listed_and_one_can_be_chosen(source, convert):
    shutil.copytree(source / "base_checkpoints", source / "chatsft_checkpoints")
    other = WEIGHTS.replace("base", "chatsft")
    for flags in ([], ["--checkpoint", "d26"]):
        message = convert(*flags, code=2)
        assert f"--checkpoint {WEIGHTS}" in message and f"--checkpoint {other}" in message
    for choice in (other, source / other, "chatsft_checkpoints"):
        assert other in convert("--checkpoint", choice)


def test_a_model_is_replaced_only_when_asked(source, convert, tmp_path):
    def fingerprint():
        return json.loads((tmp_path / "model/config.json").read_text())["fingerprint"]

    convert()
    first = fingerprint()
    assert "already" in convert()
    edit_weights(source, lambda weights: weights | {"smear_lambda": torch.ones(1)})
    assert "--overwrite" in convert(code=2) and fingerprint() == first
    convert("--overwrite")
    assert fingerprint() != first


def test_other_folders_are_never_replaced(convert, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/thesis.txt").write_text("years of work")
    assert "another --to" in convert("--overwrite", code=2)
    assert (tmp_path / "model/thesis.txt").exists()
