"""`compare`, on runs of a few steps."""

import json
import re
import shlex
import signal

import pytest

from nanochat.cli.verbs import parse_flags
from nanochat.evals.answers import right_answers
from nanochat.evals.bundle import open_bundle
from nanochat.experiments import compare
from nanochat.experiments.experiment_flags import CompareSettings
from nanochat.run import timing
from nanochat.runtime.console import RunError, Stopped, UserError
from nanochat.train import pretrain
from tests.helpers import in_process, metrics, nanochat
from tests.toy import BATCH, QUIET, SHAPE, fresh, small_bundle, snapshot

TOY = shlex.join(map(str, [*SHAPE, *BATCH, *QUIET]))
pytestmark = pytest.mark.usefixtures("own_launch")


def words(workspace, a, b, *flags, steps=4):
    toy = TOY.replace("--depth 2 ", "") if "--depths" in flags else TOY
    both = f"--both={toy} --num-iterations {steps}"
    return ["compare", "--dir", workspace, f"--a={a}", f"--b={b}", both, "--seeds", 2, *flags]


def compared(workspace, a, b, *flags, steps=4):
    file = workspace.parent / "result.json"
    in_process(*words(workspace, a, b, "--json", file, *flags, steps=steps))
    return json.loads(file.read_text())


def scores(arm):
    return [run["val_bpb"] for run in arm["runs"]]


def test_flags_are_taken_as_people_type_them():
    config = parse_flags("compare", ["--a", "", "--b", "--fp8", "--both", "--matrix-lr 0.1", "--seeds", "3"])
    assert (config.a, config.b, config.both, config.seeds) == ("", "--fp8", "--matrix-lr 0.1", 3)
    assert parse_flags("sweep", ["--flags", "--depth 2"]).flags == "--depth 2"


def test_a_trial_can_be_validated_at_its_end_alone(workspace):
    result = compared(workspace, "--eval-every -1", "--matrix-lr 0.1", steps=2)
    assert [[step for step, _ in result[arm]["runs"][0]["curve"]] for arm in "ab"] == [[2], [1, 2]]


def test_trials_are_plain_runs_that_are_trained_once_and_leave_little(workspace, monkeypatch, capsys):
    before = set(workspace.iterdir())
    first = compared(workspace, "", "--unembedding-lr 0")
    # Two seeds of four steps are too few for a sure verdict. A test below has enough.
    assert all(b > a + 0.01 for a, b in zip(scores(first["a"]), scores(first["b"]), strict=True))
    assert first["verdict"] != "better" and f"verdict: {first['verdict']}" in capsys.readouterr().out
    assert set(workspace.iterdir()) - before == {workspace / "experiments"}
    assert not list((workspace / "experiments").rglob("*.safetensors"))
    in_process(*fresh(workspace, "plain", 4, "--seed", 2, "--unembedding-lr", 0))
    assert scores(first["b"])[1] == metrics(workspace / "plain", "val_bpb")[0][1] != scores(first["b"])[0]

    run = first["b"]["runs"][1]
    assert [step for step, _ in run["curve"]] == [1, 2, 3, 4] and run["curve"][-1][1] == run["val_bpb"]

    built, build = [], pretrain.build
    monkeypatch.setattr(pretrain, "build", lambda *arguments: built.append(1) or build(*arguments))
    second = compared(workspace, "", "--device-batch-size 4")
    assert len(built) == 2 and second["a"] == first["a"] and "2 changes have met" in capsys.readouterr().err
    ledger = (workspace / "experiments/ledger.jsonl").read_text().splitlines()
    assert list(map(json.loads, ledger)) == [first, second]

    monkeypatch.setattr("nanochat.experiments.code.read_code", lambda root: {})
    assert compared(workspace, "", "")["interval"] == [0, 0] and len(built) == 4


@pytest.mark.slow
def test_a_kept_model_outlasts_later_comparisons_and_one_that_was_not_kept_is_named(workspace, capsys):
    kept = workspace / compared(workspace, "", "", "--keep-models", steps=2)["a"]["runs"][0]["folder"]
    other = workspace / compared(workspace, "", "--scalar-lr 0", steps=2)["b"]["runs"][0]["folder"]
    assert (kept / "model/model.safetensors").exists() and not list(other.rglob("*.safetensors"))
    assert "not kept" not in capsys.readouterr().err
    compared(workspace, "", "--scalar-lr 0", "--keep-models", steps=2)
    assert f"not kept. To have it trained again, delete {other}" in capsys.readouterr().err


def test_the_right_answers_are_measured_where_their_data_is(workspace, monkeypatch, capsys):
    assert compared(workspace, "", "")["answers"] is None and "validation text alone" in capsys.readouterr().err
    tasks = open_bundle(workspace, small_bundle(workspace / "eval_bundle")).tasks
    assert compared(workspace, "", "", "--answers", 0)["answers"] is None
    result = compared(workspace, "", "--unembedding-lr 0", "--keep-models", "--answers", 5, "--dtype", "float32")
    a, b = ([run["answers_bpb"] for run in result[arm]["runs"]] for arm in "ab")
    answers, (low, high) = result["answers"], result["answers"]["interval"]
    assert answers["examples"] == 10 and low < answers["difference"] == pytest.approx((sum(b) - sum(a)) / 2)
    assert (
        f"right answers: {answers['difference']:+.5f} bits per byte, {low:+.5f} to {high:+.5f}"
        in capsys.readouterr().out
    )

    def reported():
        model, file = workspace / result["a"]["runs"][0]["folder"] / "model", workspace / "eval.json"
        flags = "--suite", "answers", "--max-per-task", 5, "--dtype", "float32", "--json", file
        in_process("eval", "--dir", workspace, "--model", model, *flags)
        return json.loads(file.read_text())["answers_bpb"]

    assert reported() != pytest.approx(a[0], abs=1e-4)
    monkeypatch.setattr("nanochat.evals.evaluate.right_answers", lambda *_: right_answers(tasks, "choosing", 5))
    assert reported() == pytest.approx(a[0], abs=1e-4)


@pytest.mark.parametrize(
    ("answers", "verdict", "reason"),
    [
        ([2.1, 2.1, 2.11], "can't tell", "the measures disagree"),
        ([2.2, 1.9, 2.1], "better", "may be higher on CORE's right answers"),
        ([1.9, 1.9, 1.91], "better", "margin of 0.001$"),
    ],
)
def test_a_gain_that_costs_right_answers_is_not_simply_better(tmp_path, answers, verdict, reason):
    a = {"id": "a", "runs": [{"folder": "a", "val_bpb": 1.5, "answers_bpb": 2.0}] * 3}
    b = {"id": "b", "runs": [{"folder": "b", "val_bpb": 1.4, "answers_bpb": bpb} for bpb in answers]}
    result = compare.conclude(CompareSettings(dir=tmp_path, b=""), [{"a": a, "b": b}], {"task": ["one"]}, {})
    assert result["verdict"] == verdict and re.search(reason, result["reason"])


def test_a_shorter_run_of_the_baseline_has_a_multiplier_of_one(workspace, capsys):
    """A is trained for 8 steps and for 4, and B is that shorter run: it needs half the compute, and is charged half."""
    result = compared(workspace, "", "--num-iterations 4", "--depths", 3, 2, "--equal", "nothing", steps=8)
    small, large = result["depths"]
    assert (small["depth"], large["depth"]) == (2, 3) and small["a"]["flops"] < large["a"]["flops"]
    for size in (small, large):
        assert size["b"]["runs"] == size["half"]["runs"] and size["verdict"] == "worse"
        assert size["multiplier_interval"] == pytest.approx([1, 1])
    assert (result["verdict"], result["a"], result["trend"]["direction"]) == ("worse", large["a"], "can't tell")
    said = capsys.readouterr().out
    assert said.count("verdict") == 1 and said.count("1.00 (1.00 to 1.00)") == 3


def test_equal_flops_gives_the_cheaper_arm_more_steps(workspace):
    result = compared(workspace, "", "--total-batch-size 256 --num-iterations 4")
    assert result["a"]["flops"] == result["b"]["flops"]
    assert len(metrics(workspace / result["b"]["runs"][0]["folder"])) == 8
    assert compared(workspace, "", "--num-iterations 2", "--equal", "nothing")["b"]["steps"] == 2


def test_equal_time_goes_by_a_pace_that_is_measured_once(workspace, monkeypatch):
    class Ticking:
        """A clock on which a step takes as many seconds as the model has layers."""

        now = 0

        def __init__(self, device):
            self.at = Ticking.now

        def seconds_since(self, earlier):
            return self.at - earlier.at

    def calibrate(optimizer, step, loss):
        Ticking.now += sum(name.endswith("input_weight") for bucket in optimizer.buckets for name in bucket.parameters)

    with monkeypatch.context() as patch:
        patch.setattr(timing, "Instant", Ticking)
        patch.setattr(compare, "PACE_SECONDS", 0)
        patch.setattr("nanochat.optim.sharded.ShardedOptimizer.calibrate", calibrate)
        first = compared(workspace, "", "--depth 4", "--equal", "time")
    assert (first["a"]["steps"], first["b"]["steps"]) == (4, 2)
    monkeypatch.delattr(compare, "time_steps")
    assert compared(workspace, "", "--depth 4", "--equal", "time")["b"] == first["b"]


def test_an_arm_that_diverges_is_a_result(workspace):
    result = compared(workspace, "", "--matrix-lr 1e30")
    assert (result["verdict"], result["difference"], scores(result["b"])) == ("worse", None, [None, None])
    assert result["reason"] == "B diverged on 2 of 2 seeds"


def test_a_signal_or_a_failed_evaluation_loses_nothing(workspace, monkeypatch, capsys):
    real = pretrain.bits_per_byte
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="SIGTERM at step 2"):
        patch.setattr(pretrain, "bits_per_byte", lambda *a, **k: signal.raise_signal(signal.SIGTERM) or real(*a, **k))
        compared(workspace, "--eval-every 2", "")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="has no val_bpb"):
        patch.setattr(pretrain, "bits_per_byte", lambda *a, **k: 1 / 0)
        compared(workspace, "", "")
    assert not (workspace / "experiments/ledger.jsonl").exists()
    result, told = compared(workspace, "", ""), capsys.readouterr().err
    assert "Resuming from step 2" in told and "Resuming from step 4" in told and "the same run" in told
    in_process(*fresh(workspace, "plain", 4, "--seed", 1))
    assert scores(result["a"])[0] == metrics(workspace / "plain", "val_bpb")[0][1]


@pytest.mark.parametrize(
    ("b", "flags", "message"),
    [
        ("--no-such-flag", [], "That is in --b"),
        ("--depth 0", [], "With --b: --depth must be above zero"),
        ("--total-batch-size 100", [], "With --b: --total-batch-size"),
        ("--window-pattern 'L", [], "--b cannot be split"),
        ("--seed=3", [], "Leave it out of --b"),
        ("--eval-tokens 64", [], "different tokens"),
        ("--depth 3", ["--depths", 2, 4], "Leave it out of --b"),
        ("", ["--depths", 0, 2], "above zero"),
        ("", ["--a-rev", ""], "takes a git revision"),
        ("", ["--seeds", 1], "at least 2"),
        ("", ["--answers", -1], "--answers must be"),
        ("", ["--bundle", "nowhere"], "not a whole CORE bundle"),
        ("", ["--json", "."], "takes a file's name"),
    ],
)
def test_bad_input_is_refused_before_any_training(trained_workspace, b, flags, message):
    before = snapshot(trained_workspace)
    with pytest.raises(UserError, match=message):
        in_process(*words(trained_workspace, "", b, *flags))
    assert snapshot(trained_workspace) == before


@pytest.mark.slow
def test_a_tenth_of_the_rate_is_worse_and_another_device_batch_cannot_be_told(workspace):
    rates = "--matrix-lr 0.5 --embedding-lr 3 --unembedding-lr 0.1"

    def verdict(b):
        return compared(workspace, rates, b, "--seeds", 5, steps=20)["verdict"]

    assert verdict("--matrix-lr 0.05 --embedding-lr 0.3 --unembedding-lr 0.01") == "worse"
    assert verdict(f"{rates} --device-batch-size 4") == "can't tell"


@pytest.mark.slow
def test_two_ranks_compare_as_one_does(workspace):
    alone = compared(workspace, "", "--matrix-lr 1e30")
    result = nanochat(*words(workspace, "", "--matrix-lr 1e30"), ranks=2)
    _, together = map(json.loads, (workspace / "experiments/ledger.jsonl").read_text().splitlines())
    assert result.stdout.count("verdict: worse") == 1 and together["a"]["id"] != alone["a"]["id"]
    assert scores(together["a"]) == pytest.approx(scores(alone["a"]), abs=0.01)
