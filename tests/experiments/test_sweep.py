"""`sweep` and the two scripts around it, at toy size."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import yaml

from nanochat.cli.experiment_verbs import trial_flags
from nanochat.cli.verbs import parse_flags
from nanochat.experiments import sweep, trial_runs
from nanochat.runtime.console import UserError
from nanochat.train import pretrain
from nanochat.train.hyperparams import Plan
from tests.helpers import ROOT, in_process, metrics, shared
from tests.toy import snapshot, started

TOY = "--head-dim 8 --total-batch-size 64 --eval-tokens 256 --no-compile"


def results(folder):
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
def test_an_isoflop_sweep_spends_each_budget_and_fits_what_it_measured(workspace, monkeypatch, capsys):
    def valley(model, *rest, **options):  # training is real, but too short to make one
        return 2 + (model.config.width - 32) ** 2 / 1000

    monkeypatch.setattr(pretrain, "bits_per_byte", valley)
    sizes = "--widths", 24, 32, 40, 512, "--budgets", 6e8, 7e8, "--ratios", 0.01, 1
    in_process("sweep", "--dir", workspace, *sizes, f"--flags={TOY} --depth 1")
    folder = workspace / "experiments/scaling_laws"
    result = results(folder)
    assert [run["width"] for run in result["runs"]] == [24, 32, 40] * 2
    for run in result["runs"]:
        last = json.loads((workspace / run["folder"] / "metrics.jsonl").read_text().splitlines()[-2])
        spent = last["step"] * 64 * last["flops_per_second"] / last["tokens_per_second"]
        assert spent == pytest.approx(run["budget"], rel=0.02) and run["tokens"] == 64 * last["step"]
    assert result["minima"][0]["parameters"] == pytest.approx(result["runs"][1]["parameters"], rel=0.05)
    assert [result["laws"][name]["exponent"] for name in ("parameters", "tokens")] == pytest.approx([0, 1], abs=0.15)
    with (folder / "results.csv").open() as file:
        assert [float(row["val_bpb"]) for row in csv.DictReader(file)] == [run["val_bpb"] for run in result["runs"]]
    assert "grows as FLOPs^" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --depths or --widths"),
        (["--widths", 32], "needs a depth"),
        (["--widths", 32, 36, f"--flags={TOY} --depth 1"], "36 is not"),
        (["--depths", 1, 2, "--budgets", 1e12], "needs 3"),
        (["--depths", 1, 2, 3, "--budgets", 1e9], "too few"),
        (["--depths", 1, 2, 3, "--budgets", 1e9, "--flags=--num-iterations 3"], "sets --num-iterations"),
        (["--depths", 1, "--name", "../base"], "cannot be a sweep's folder"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_training(trained_workspace, flags, message):
    before = snapshot(trained_workspace)
    with pytest.raises(UserError, match=message):
        in_process("sweep", "--dir", trained_workspace, *flags)
    assert snapshot(trained_workspace) == before


def test_a_sweep_trains_again_after_an_edit_but_finishes_what_a_release_began(workspace, monkeypatch, own_launch):
    def folder_of_trial():
        in_process("sweep", "--dir", workspace, "--depths", 1, f"--flags={TOY} --num-iterations 1")
        return json.loads(file.read_text())["runs"][0]["folder"]

    file = workspace / "experiments/miniseries/results.json"
    monkeypatch.setattr("nanochat.experiments.sweep.plot_series", lambda *_: None)
    with monkeypatch.context() as patch:
        patch.setattr("nanochat.experiments.sweep.is_left_by_release", lambda *_: True)
        old = folder_of_trial()
    file.unlink()
    assert folder_of_trial() == old
    new = folder_of_trial()
    assert folder_of_trial() == new != old
    monkeypatch.setattr("nanochat.experiments.code.read_code", lambda root: {})
    assert folder_of_trial() not in (old, new)


def scripts_without_setup(folder):
    runs = shutil.copytree(ROOT / "runs", folder / "runs")
    (runs / "setup.sh").write_text("")
    return runs


@pytest.mark.slow
def test_the_miniseries_script_is_interrupted_and_resumed(tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(f"{n} and {n} make {2 * n}." for n in range(3000)))
    runs = scripts_without_setup(tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    out, script = tmp_path / "my run", ["bash", runs / "miniseries.sh", "--depths", "2", "3", "--core"]
    flags = f"{TOY} --target-param-data-ratio 0.1 --core-metric-max-per-task 1 --bundle '{tmp_path}/bundle'"
    env = {"NANOCHAT_DIR": str(out), "SIZE": "laptop", "SOURCE": str(tmp_path / "text.txt"), "PRETRAIN_FLAGS": flags}
    one_task_bundle(tmp_path / "bundle")
    with started(script, tmp_path / "log", env) as process:
        while not any(file.stat().st_size for file in out.glob("experiments/trials/*/metrics.jsonl")):
            assert process.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 3 and "stopped: SIGTERM" in (tmp_path / "log").read_text()

    again = subprocess.run(script, env=os.environ | env, capture_output=True, text=True, timeout=900)
    assert again.returncode == 0 and "Resuming from step" in again.stderr, again.stderr
    runs = results(out / "experiments/miniseries")["runs"]
    assert [run["depth"] for run in runs] == [2, 3]
    for run in runs:
        assert run["steps"] == run["parameters"] // 640 == len(metrics(out / run["folder"]))
        assert run["core"] == metrics(out / run["folder"], "core")[0][1] and (out / run["folder"] / "model").is_dir()


def one_task_bundle(folder):
    whole = shared("data/eval_bundle")
    folder.mkdir()
    for path in whole.iterdir():
        if path.name != "core.yaml":
            (folder / path.name).symlink_to(path)
    tasks = yaml.safe_load((whole / "core.yaml").read_text())["icl_tasks"]
    (folder / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": [t for t in tasks if t["label"] == "copa"]}))


def test_the_scripts_leave_the_quickstarts_workspace_alone(tmp_path):
    in_process("data", "--dir", tmp_path / "out")
    script = scripts_without_setup(tmp_path) / "miniseries.sh"
    env = {"PATH": os.defpath, "SIZE": "node", "RANKS": "1"}
    ended = subprocess.run(["bash", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ended.returncode == 2 and "NANOCHAT_DIR=sweeps bash" in ended.stderr and "SIZE=laptop" in ended.stderr


@pytest.mark.parametrize("script", ["miniseries", "scaling_laws"])
@pytest.mark.parametrize("size", ["node", "laptop"])
def test_every_size_of_the_scripts_asks_for_a_sound_sweep(tmp_path, script, size):
    """The scripts run with stand-ins that only note their arguments, and those are then really planned."""
    for name, body in {
        ".venv/bin/nanochat": '#!/bin/sh\nprintf "%s\\n" "$@" >"$1"',
        ".venv/bin/python": f'#!/bin/sh\nexec {sys.executable} "$@"',
        ".venv/bin/torchrun": '#!/bin/sh\necho "$5" >ranks; shift 8; nanochat "$@"',
        "bin/nvidia-smi": f"#!/bin/sh\nexit {int(size == 'laptop')}",
        "bin/rocminfo": "#!/bin/sh\nexit 1",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(body)
        (tmp_path / name).chmod(0o755)
    script = scripts_without_setup(tmp_path) / f"{script}.sh"
    subprocess.run(["bash", script], cwd=tmp_path, env={"PATH": f"{tmp_path}/bin:{os.defpath}"}, check=True)
    verbs = "data", "tokenizer", "pack", "sweep"
    _, tokenizer, pack, config = (parse_flags(verb, (tmp_path / verb).read_text().splitlines()[1:]) for verb in verbs)
    assert (tmp_path / "ranks").exists() == pack.crop == (size == "node")

    def planned(flags, world, source):
        model = flags.resolved().model_config(tokenizer.vocab_size, pack.max_seq_len)
        return pretrain.Setup(flags, None, None, None, Plan.derive(flags, model, pack.max_seq_len), None)

    config.check()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial_runs, "prepare", planned)
        for length in [f"--target-flops {budget}" for budget in config.budgets] or [""]:
            flags = trial_flags(config, {"--flags": f"{config.flags} {length}"})
            assert len(sweep.sizes(config, flags, None)) >= (4 if config.budgets else 3)
