import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from nanochat import cli
from nanochat.checkpoint import ModelFolder
from nanochat.data.rows import PackedCorpus
from nanochat.evals import evaluate
from tests.helpers import nanochat, shared

TASKS = "copa,winograd,lambada_openai"


def flags(model, folder, *more):
    outputs = "--json", folder / "result.json", "--samples", folder / "samples.jsonl"
    return "--model", model, "--bundle", shared("data/eval_bundle"), "--dtype", "float32", *outputs, *more


def outputs(folder):
    samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    return json.loads((folder / "result.json").read_text()), samples


def run(*arguments):
    cli.main(["eval", *map(str, arguments)])


def test_a_capped_run_says_so_everywhere(reference_model, tmp_path, capsys):
    run(*flags(reference_model, tmp_path / "new", "--tasks", "copa", "winograd", "--max-per-task", 6))
    result, samples = outputs(tmp_path / "new")
    assert result["capped"] and not result["complete"]
    assert result["tasks"]["copa"]["accuracy"] == 4 / 6 and result["core"] == pytest.approx(1 / 3)
    errors = [math.sqrt(task["accuracy"] * (1 - task["accuracy"]) / 6) for task in result["tasks"].values()]
    assert [task["stderr"] for task in result["tasks"].values()] == pytest.approx(errors)
    assert result["core_stderr"] == pytest.approx(math.hypot(*errors))  # doubled by centring, halved by the mean
    assert len(samples) == 12 and {"task", "index", "scores", "correct"} <= set(samples[0])
    assert "CORE (capped at 6 a task, 2 of 22 tasks)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ranks", "tasks", "cap"),
    [
        (2, TASKS, 5),
        pytest.param(3, TASKS, 5, marks=pytest.mark.slow),
        pytest.param(3, "copa", 2, marks=pytest.mark.slow),  # the third rank has nothing to do
    ],
)
def test_ranks_give_the_result_of_one_process(reference_model, tmp_path, ranks, tasks, cap):
    choice = "--tasks", tasks, "--max-per-task", cap
    run(*flags(reference_model, tmp_path / "one", *choice))
    printed = nanochat("eval", *flags(reference_model, tmp_path / "many", *choice), ranks=ranks)
    (result, samples), (their_result, their_samples) = outputs(tmp_path / "one"), outputs(tmp_path / "many")
    assert their_result == result
    assert their_samples == [one | {"scores": pytest.approx(one["scores"], abs=1e-4)} for one in samples]
    assert printed.stdout.count("CORE") == 1


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (["--tasks", "copa,cobra"], "no task 'cobra'. Choose from hellaswag_zeroshot"),
        (["--max-per-task", "0"], "--max-per-task"),
        (["--json", "file/result.json"], "another --json"),
        (["--samples", "."], "--samples takes a file"),
        (["--samples", "result.json"], "different files"),
        (["--model", "nowhere"], "model folder"),
        (["--bundle", "nowhere"], "--bundle"),
        (["--suite", "bpb"], "is for --suite core"),
    ],
)
def test_bad_flags_fail_before_the_work(reference_model, tmp_path, monkeypatch, capsys, bad, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluate, "load_for_inference", None)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        run(*flags(reference_model, tmp_path), *bad)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_bits_per_byte_on_the_validation_rows(reference_model, tmp_path, capsys):
    workspace, result, texts = tmp_path / "workspace", tmp_path / "result.json", tmp_path / "texts"
    arguments = "--model", reference_model, "--suite", "bpb", "--dir", workspace, "--dtype", "float32"
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert "nanochat pack" in capsys.readouterr().err

    texts.mkdir()
    articles = pq.read_table(shared("data/text/shard_00006.parquet"))
    for shard in range(2):
        pq.write_table(articles.slice(2 * shard, 2), texts / f"{shard}.parquet")
    cli.main(["data", "--dir", str(workspace), "--source", str(texts)])
    cli.main(["pack", "--dir", str(workspace), "--tokenizer", str(reference_model), "--max-seq-len", "64"])
    run(*arguments, "--json", result)

    folder = ModelFolder.open(reference_model)
    rows = PackedCorpus.open(workspace, folder.tokenizer, reference_model).val
    batch = rows.read(np.arange(len(rows)))
    lengths = np.array(folder.tokenizer.byte_lengths())[batch.targets] * batch.mask
    logits = folder.load(torch.device("cpu"), torch.float32)(torch.from_numpy(batch.inputs)).detach()
    nats = -logits.log_softmax(-1).gather(2, torch.from_numpy(batch.targets)[..., None])[..., 0].numpy()
    expected = nats[lengths > 0].sum() / math.log(2) / lengths.sum()
    assert json.loads(result.read_text())["val_bpb"] == pytest.approx(expected, abs=1e-4)
    assert "capped" not in capsys.readouterr().out
    run(*arguments, "--eval-tokens", 128)
    assert "capped at 128 tokens" in capsys.readouterr().out


def test_an_hf_folder_without_a_model_is_refused(tmp_path, capsys):
    pytest.importorskip("transformers")
    with pytest.raises(SystemExit, match="2"):
        run(*flags(f"hf:{tmp_path}", tmp_path))
    assert f"Cannot load hf:{tmp_path}" in capsys.readouterr().err
