"""One process, and all that can happen to it."""

import errno
import gc
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from dev.chaos import run_chaos
from nanochat.checkpoint import ModelFolder
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.run import saves as state
from nanochat.run.saves import RunModels, Saver
from nanochat.run.trainer import deadline_of
from nanochat.runtime.console import RunError, Stopped, UserError
from nanochat.runtime.workspace import latest_save
from nanochat.runtime.world import World
from nanochat.train import pretrain
from nanochat.train.hyperparams import LearningRates, parameter_groups
from tests.helpers import command, in_process, metrics, nanochat
from tests.models import CPU, alone
from tests.toy import before_step, fresh, saves, snapshot, started, wait_for_step, weights_bytes


def crash():
    raise KeyError("a crash")


@pytest.mark.parametrize("flags", [[], ["--device-batch-size", 1, "--dtype", "bfloat16"]])
def test_twenty_and_twenty_steps_are_forty(workspace, monkeypatch, flags):
    flags = ["--eval-every", 10, "--total-batch-size", 128, *flags]
    in_process(*fresh(workspace, "whole", 40, *flags))
    before_step(monkeypatch, 19, lambda: signal.raise_signal(signal.SIGTERM))
    stop = 19 if "bfloat16" in flags else 20  # with accumulation it stops inside the step, and drops it
    with pytest.raises(Stopped, match=f"SIGTERM at step {stop} of 40"):
        in_process(*fresh(workspace, "halves", 40, *flags))
    assert saves(workspace / "halves") == ["step_000014", f"step_0000{stop}"]  # the decay starts at 14
    in_process(*fresh(workspace, "halves", 40, *flags))
    assert weights_bytes(workspace / "halves") == weights_bytes(workspace / "whole")
    for key, count in (("loss", 40), ("val_bpb", 4)):
        assert metrics(workspace / "halves", key) == metrics(workspace / "whole", key)
        assert len(metrics(workspace / "whole", key)) == count


def test_a_finished_run_is_untouched_and_other_settings_are_refused(workspace):
    in_process(*fresh(workspace, "run", 3))
    before = snapshot(workspace / "run")
    in_process(*fresh(workspace, "run", 3, "--device-batch-size", 1, "--eval-every", 1))
    with pytest.raises(UserError, match=r"--matrix-lr was .*, now 0\.5; --num-iterations was 3, now 4.*--overwrite"):
        in_process(*fresh(workspace, "run", 4, "--matrix-lr", 0.5))
    with pytest.raises(UserError, match="--dtype was float32"):
        in_process(*fresh(workspace, "run", 3, "--dtype", "bfloat16"))
    with pytest.raises(UserError, match="--total-batch-size"):  # bad input costs nothing, even with --overwrite
        in_process(*fresh(workspace, "run", 4, "--total-batch-size", 100, "--overwrite"))
    assert snapshot(workspace / "run") == before
    in_process(*fresh(workspace, "run", 2, "--overwrite"))
    assert len(metrics(workspace / "run")) == 2 and saves(workspace / "run") == ["step_000001", "step_000002"]


def test_overwrite_deletes_only_what_is_ours_and_never_its_own_input(workspace):
    (workspace / "notes").mkdir()
    (workspace / "notes" / "mine.txt").write_text("precious")
    with pytest.raises(UserError, match="did not put there"):
        in_process(*fresh(workspace, "notes", 1, "--overwrite"))
    for name in ("rows", "../elsewhere", ""):
        with pytest.raises(UserError, match="--name"):
            in_process(*fresh(workspace, name, 1, "--overwrite"))
    with pytest.raises(UserError, match="where this run writes"):
        in_process(
            "pretrain", "--dir", workspace, "--init", workspace / "base/model", "--overwrite", "--core-metric-every=-1"
        )
    assert (workspace / "notes" / "mine.txt").exists() and weights_bytes(workspace / "base")


def test_a_second_process_is_refused_and_ctrl_c_saves(workspace, tmp_path):
    flags = fresh(workspace, "run", 10**6)
    with started(command(*flags), tmp_path / "log") as process:
        wait_for_step(workspace / "run", 2, process)
        with pytest.raises(UserError, match="Another process"):
            in_process(*flags, "--overwrite")
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 3
    last = metrics(workspace / "run")[-1][0]
    assert saves(workspace / "run") == [f"step_{last:06}"]
    assert f"stopped: SIGINT at step {last} " in (tmp_path / "log").read_text()


@pytest.mark.parametrize("budget", [["--max-minutes", 1e-6], ["--max-cost", 1e-6, "--price", 3]])
def test_a_budget_stops_the_run_and_each_attempt_gets_further(workspace, budget):
    for step in (1, 2):
        with pytest.raises(Stopped, match=f"{budget[0]} reached at step {step}"):
            in_process(*fresh(workspace, "run", 3, *budget))
    in_process(*fresh(workspace, "run", 3, *budget))
    in_process(*fresh(workspace, "whole", 3, "--max-minutes", 1e4, "--max-cost", 1e4, "--price", 3))
    assert weights_bytes(workspace / "run") == weights_bytes(workspace / "whole")


def test_a_cost_counts_every_gpu():
    config = pretrain.PretrainSettings(max_cost=24, price=3)
    assert [deadline_of(config, World(CPU, size=size, started=0)).at for size in (1, 8)] == [8 * 3600, 3600]


def test_saves_come_by_the_clock(workspace, monkeypatch):
    before_step(monkeypatch, 4, crash)
    with pytest.raises(KeyError):
        in_process(*fresh(workspace, "run", 9, "--save-minutes", 1e-9))
    assert saves(workspace / "run") == ["step_000003", "step_000004"]


def test_training_goes_on_while_a_save_is_written_and_the_old_one_stands_until_then(workspace, monkeypatch):
    gate, real, seen = threading.Event(), state.save_tensors, []

    def slow(tensors, path, metadata):
        assert "step_000004" not in str(path) or gate.wait(60)
        real(tensors, path, metadata)

    def look():
        seen.extend(name for name in saves(workspace / "run") if not name.startswith("."))
        gate.set()

    monkeypatch.setattr(state, "save_tensors", slow)
    before_step(monkeypatch, 5, look)
    in_process(*fresh(workspace, "run", 6, "--save-every", 2))
    assert seen == ["step_000002"] and saves(workspace / "run") == ["step_000002", "step_000006"]


def test_a_full_disk_costs_that_save_alone(workspace, monkeypatch, capsys):
    in_process(*fresh(workspace, "whole", 9))
    real = state.save_tensors

    def fills_up(tensors, path, metadata):
        if "step_000002" not in str(path):
            path.write_bytes(b"half a file")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"Step 7 was not saved.*No space"):
        patch.setattr(state, "save_tensors", fills_up)
        before_step(patch, 6, lambda: signal.raise_signal(signal.SIGTERM))
        in_process(*fresh(workspace, "run", 9, "--save-every", 2))
    assert "warning: Step 4 was not saved" in capsys.readouterr().err and saves(workspace / "run") == ["step_000002"]
    in_process(*fresh(workspace, "run", 9))
    assert weights_bytes(workspace / "run") == weights_bytes(workspace / "whole")
    assert metrics(workspace / "run") == metrics(workspace / "whole")


def test_too_little_disk_is_found_before_training(workspace, monkeypatch):
    used = sum(file.stat().st_size for file in (workspace / "base").rglob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=used))  # no room for a third save
    with pytest.raises(UserError, match="of disk"):
        in_process(*fresh(workspace, "run", 3))
    assert not (workspace / "run").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(UserError, match="of disk"):
        in_process(*fresh(workspace, "base", 3, "--overwrite", "--aspect-ratio", 64))
    assert (workspace / "base/done.json").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * used))
    with pytest.raises(Stopped):
        in_process(*fresh(workspace, "run", 3, "--max-minutes", 1e-9))
    torn = workspace / "run/state/.step_000002.partial"  # its space must count as free
    torn.mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0 if torn.exists() else 2 * used))
    in_process(*fresh(workspace, "run", 3))


@pytest.mark.parametrize("bad_update", [4, 6])
def test_a_bad_update_never_reaches_a_save(workspace, monkeypatch, bad_update):
    """After update 6 a save is due, and every loss so far is finite."""
    real = ShardedOptimizer.step

    def step(self, settings):
        real(self, settings)
        if self.updates == bad_update:
            self.buckets[0].master[0] = torch.nan

    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"loss is nan at step {bad_update + 1}"):
        patch.setattr(ShardedOptimizer, "step", step)
        in_process(*fresh(workspace, "run", 12, "--save-every", 3))
    assert latest_save(workspace / "run" / "state").name == f"step_00000{4 if bad_update > 4 else 3}"
    in_process(*fresh(workspace, "run", 12))
    assert [step for step, _ in metrics(workspace / "run")] == list(range(1, 13))


def test_a_failing_evaluation_costs_its_figure_and_the_last_is_made_up(workspace, monkeypatch, capsys):
    model_was_there = []

    def fails(*arguments, **options):
        model_was_there.append((workspace / "run" / "model" / "model.safetensors").exists())
        crash()

    with monkeypatch.context() as patch, pytest.raises(RunError, match="saved, but has no val_bpb") as end:
        patch.setattr(pretrain, "bits_per_byte", fails)
        in_process(*fresh(workspace, "run", 4, "--eval-every", 2))
    assert model_was_there == [False, True] and "no val_bpb at step 4" in capsys.readouterr().err
    assert end.value.exit_code == 1 and not (workspace / "run/done.json").exists()
    in_process(*fresh(workspace, "run", 4, "--eval-every", 2))
    assert '"val_bpb"' in (workspace / "run/done.json").read_text() and len(metrics(workspace / "run")) == 4


def test_a_signal_during_an_evaluation_stops_it_and_it_is_made_up(workspace, monkeypatch):
    real = pretrain.bits_per_byte
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="at step 2"):
        patch.setattr(pretrain, "bits_per_byte", lambda *a, **k: signal.raise_signal(signal.SIGTERM) or real(*a, **k))
        in_process(*fresh(workspace, "run", 4, "--eval-every", 2))
    assert not metrics(workspace / "run", "val_bpb")
    with (workspace / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 1}\n{"step": 4, "lo')  # as a kill would leave it
    in_process(*fresh(workspace, "run", 4, "--eval-every", 2))
    assert [step for step, _ in metrics(workspace / "run", "val_bpb")] == [2, 4]
    assert [step for step, _ in metrics(workspace / "run")] == [1, 2, 3, 4]


def test_a_damaged_save_is_named(workspace):
    (workspace / "base" / "done.json").unlink()
    file = next((workspace / "base" / "state").glob("*/rank_000.safetensors"))
    file.write_bytes(file.read_bytes()[:-10])
    folder = ModelFolder.open(workspace / "base" / "model")
    optimizer = ShardedOptimizer(
        parameter_groups(folder.load(CPU, torch.float32), LearningRates()), alone(), torch.float32
    )
    with pytest.raises(UserError, match=r"rank_000\.safetensors is missing or damaged"):
        state.load_state(file.parent, optimizer)


def test_resuming_and_evaluating_leave_no_second_copy_of_the_weights(workspace, monkeypatch):
    def alive():
        gc.unfreeze()
        gc.collect()
        return {id(item): item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)}

    # Earlier tests leave tensors behind, and the compiler's have no data. Holding them keeps their ids from reuse.
    held, earlier = [], alive()

    def count():
        tensors = [tensor for key, tensor in alive().items() if key not in earlier]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.device == CPU]
        held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    for kind, name in ((Saver, "start"), (RunModels, "offer")):  # what a thread is writing is held only until then
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self, *a, real=real: (real(self, *a), self.wait()))
    flags = ["--aspect-ratio", 64, "--fp8", "--total-batch-size", 64, "--eval-tokens", 64]
    before_step(monkeypatch, 2, count)
    in_process(*fresh(workspace, "straight", 3, *flags))
    with pytest.raises(Stopped):
        in_process(*fresh(workspace, "resumed", 3, *flags, "--max-minutes", 1e-6))
    before_step(monkeypatch, 2, count)
    in_process(*fresh(workspace, "resumed", 3, *flags, "--eval-every", 1))
    assert abs(held[1] - held[0]) < len(weights_bytes(workspace / "resumed")) / 10 < held[0]


def test_wandb_gets_the_metrics(workspace):
    in_process(*fresh(workspace, "quiet", 1, "--wandb="))
    assert not (workspace / "quiet" / "wandb").exists()
    nanochat(*fresh(workspace, "run", 3, "--wandb", "my run"), env={"WANDB_MODE": "offline"})
    (log,) = (workspace / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert b"my run" in log.read_bytes()
    for _, value in metrics(workspace / "run") + metrics(workspace / "run", "val_bpb"):
        assert json.dumps(value).encode() in log.read_bytes()


def test_a_wandb_outage_costs_nothing(workspace, monkeypatch, capsys):
    in_process(*fresh(workspace, "whole", 3))
    with socket.create_server(("127.0.0.1", 0)) as silent:  # it accepts, and never answers
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setattr("nanochat.runtime.wandb_mirror.FAREWELL_SECONDS", 5)
        in_process(*fresh(workspace, "run", 3, "--wandb", "name"))
    assert "wandb failed or did not answer" in capsys.readouterr().err
    assert weights_bytes(workspace / "run") == weights_bytes(workspace / "whole")


def test_it_trains_without_posix_calls_and_without_the_data_libraries(workspace, tmp_path):
    absent = ["fcntl", "resource", "pyarrow", "huggingface_hub", "rustbpe", "wandb", "transformers", "kernels", "yaml"]
    script = tmp_path / "bare.py"
    script.write_text(
        f"import signal, sys\nimport psutil, torch\nsys.modules.update(dict.fromkeys({absent}))\n"
        "del signal.SIGALRM, signal.SIGHUP\nfrom nanochat.cli import main\nmain()\n"
    )
    with started([sys.executable, script, *map(str, fresh(workspace, "run", 2))], tmp_path / "log") as process:
        assert process.wait(300) == 0, (tmp_path / "log").read_text()
    assert metrics(workspace / "run", "peak_memory") == [(1, None), (2, None)]
    assert all(memory > 50e6 for _, memory in metrics(workspace / "base", "peak_memory"))


def test_a_closed_pipe_does_not_end_the_run(workspace):
    with subprocess.Popen(command(*fresh(workspace, "run", 3)), stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert (workspace / "run" / "done.json").exists()


@pytest.mark.slow
def test_chaos(tmp_path):
    tallies = run_chaos(tmp_path, kills=10, seed=0)  # raises if any result differs
    assert all(tally.kills and tally.completions for tally in tallies.values())
