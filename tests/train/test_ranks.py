"""Real processes under the real torchrun."""

import json
import re
import signal
import socket
import sys

import psutil
import pytest

from nanochat.runtime.hardware import STALL_SECONDS
from nanochat.runtime.roll_call import Sighting, stalled_ranks
from tests.helpers import ROOT, command, in_process, metrics, nanochat
from tests.toy import distance, loss_gap, onward, started, wait_for_step

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def workers(process):
    children = psutil.Process(process.pid).children()
    return sorted(children, key=lambda child: int(child.environ()["RANK"]))


def assert_alike(workspace, name):
    assert loss_gap(workspace / name, workspace / "one") < 1e-4
    assert distance(workspace / name, workspace / "one", workspace / "base") < 2e-3
    norms, alone = (dict(metrics(workspace / run, "grad_norm")) for run in (name, "one"))
    assert norms == pytest.approx(alone, rel=1e-3)
    layers, alone = (dict(metrics(workspace / run, "layers")) for run in (name, "one"))
    assert list(layers) == list(alone) and len(layers[4]) == 4
    assert all(layers[4][measure] == pytest.approx(alone[4][measure], rel=5e-3) for measure in alone[4])


@pytest.mark.parametrize(
    ("ranks", "device_batch"), [(2, 6), (3, 3), *(pytest.param(n, 3, marks=pytest.mark.slow) for n in (5, 7))]
)
def test_several_ranks_compute_what_one_does(workspace, ranks, device_batch):
    in_process(*onward(workspace, "one", 10))
    nanochat(*onward(workspace, "many", 10, "--device-batch-size", device_batch), ranks=ranks)
    assert_alike(workspace, "many")
    assert metrics(workspace / "many", "val_bpb")[0][1] == pytest.approx(metrics(workspace / "one", "val_bpb")[0][1])
    (whole,) = (file.stat().st_size for file in workspace.glob("one/state/*10/rank_*"))
    shares = [file.stat().st_size / whole for file in workspace.glob("many/state/*10/rank_*")]
    assert shares == pytest.approx([1 / ranks] * ranks, abs=0.02 if ranks == 2 else 0.06)


def test_a_run_moves_between_two_ranks_one_and_three(workspace):
    in_process(*onward(workspace, "one", 6))
    one_step = "--max-minutes", 1e-6
    assert "at step 1" in nanochat(*onward(workspace, "moved", 6, *one_step), ranks=2, code=1).stderr
    assert "at step 2" in nanochat(*onward(workspace, "moved", 6, *one_step, "--device-batch-size", 3), code=3).stderr
    assert "Resuming from step 2" in nanochat(*onward(workspace, "moved", 6), ranks=3).stderr
    assert_alike(workspace, "moved")


@pytest.mark.parametrize("target", ["torchrun", "rank 1"])
def test_a_signal_stops_all_ranks_at_one_step_and_saves_it(workspace, tmp_path, target):
    with started(command(*onward(workspace, "run", 10**6), ranks=2), tmp_path / "log") as process:
        wait_for_step(workspace / "run", 3, process)
        (process if target == "torchrun" else workers(process)[1]).send_signal(signal.SIGTERM)
        assert process.wait(120) != 0
    (step,) = re.findall(r"stopped: .* at step (\d+)", (tmp_path / "log").read_text())
    (save,) = (workspace / "run" / "state").iterdir()
    assert save.name == f"step_{int(step):06}" and len(list(save.glob("rank_*"))) == 2
    assert [step for step, _ in metrics(workspace / "run")] == list(range(1, int(step) + 1))


def two_nodes(workspaces, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    first, second = (
        [*launch, f"--node-rank={node}", "-m", "nanochat", *map(str, onward(workspace, "run", 6, "--save-every", 2))]
        for node, workspace in enumerate(workspaces)
    )
    with started(first, tmp_path / "0") as a, started(second, tmp_path / "1") as b:
        return a.wait(300), b.wait(300), (tmp_path / "0").read_text()


def test_two_nodes(workspace, tmp_path):
    in_process(*onward(workspace, "one", 6))
    assert two_nodes([workspace, workspace], tmp_path)[:2] == (0, 0)
    assert_alike(workspace, "run")


@pytest.mark.slow
def test_two_nodes_that_share_no_folder_are_told_so_at_once(workspace, trained_workspace, tmp_path):
    *codes, log = two_nodes([workspace, trained_workspace], tmp_path)
    assert all(codes) and "All nodes must share --dir" in log and not (workspace / "run" / "state").exists()


def test_a_frozen_rank_is_named(workspace, tmp_path):
    flags = onward(workspace, "run", 10**6, "--stall-seconds", 3)
    with started(command(*flags, ranks=2), tmp_path / "log") as process:
        wait_for_step(workspace / "run", 3, process)
        first, second = workers(process)
        second.suspend()
        first.wait(120)
        second.kill()
        assert process.wait(120) != 0
    assert re.search(r"error: rank 1 on \S+ stalled", (tmp_path / "log").read_text())


def test_a_slow_start_is_no_stall_and_a_stuck_rank_is(workspace, tmp_path):
    script = tmp_path / "sleepy.py"
    script.write_text(
        "import os, time\nfrom nanochat.cli import main\nfrom nanochat.train.loop import SupervisedSteps\n"
        "real = SupervisedSteps.batch_at\n"
        "def batch_at(self, step):\n"
        "    time.sleep({0: 5, 4: 100}.get(step, 0) * (os.environ['RANK'] == '0'))\n"
        "    return real(self, step)\n"
        "SupervisedSteps.batch_at = batch_at\nmain()\n"
    )
    flags = map(str, onward(workspace, "run", 9, "--stall-seconds", 3))
    with started([*TORCHRUN, "--standalone", "--nproc-per-node=2", script, *flags], tmp_path / "log") as process:
        assert process.wait(300) != 0
    assert re.search(r"error: rank 0 on \S+ stalled", (tmp_path / "log").read_text())
    assert len(metrics(workspace / "run")) == 3


def test_who_is_blamed():
    def seen(progress, still_for, work="training", silent_for=0):
        return Sighting(silent_for, still_for, progress, work)

    assert stalled_ranks([seen(5, 11), seen(4, 11)], 10) == [1]
    assert stalled_ranks([seen(5, 9), seen(4, 11)], 10) == []
    assert stalled_ranks([seen(5, 11), seen(4, 11, "starting")], 10) == []
    assert stalled_ranks([seen(5, 99), seen(4, 99, "files")], 10) == []
    assert stalled_ranks([seen(5, 11), seen(5, 11)], 10) == [0, 1]
    for work in ("starting", "evaluating"):  # by default, a hang there costs under a quarter of an hour
        assert stalled_ranks([seen(5, 700, work), seen(4, 700, work)], STALL_SECONDS) == [1]
    assert stalled_ranks([seen(5, 11, "starting", silent_for=11), seen(4, 11)], 10) == [0]


def test_sft_on_two_ranks_is_sft_on_one(workspace, tmp_path):
    """With conversations of very unequal length, a last step that leaves a rank empty, and inherited moments."""
    file = tmp_path / "chats.jsonl"
    turns = ([("user", f"Say {n}"), ("assistant", "word " * (1 + n * n % 40))] for n in range(45))
    file.write_text("\n".join(json.dumps({"messages": [{"role": r, "content": c} for r, c in t]}) for t in turns))
    flags = ["sft", "--dir", workspace, "--model", workspace / "base/model", "--state", workspace / "base/state"]
    flags += ["--data", f"{file}:1.5", "identity:0.01", "--no-compile", "--matrix-lr", 0.002, "--embedding-lr", 0.01]
    in_process(*flags, "--name", "one")
    nanochat(*flags, "--name", "two", "--device-batch-size", 1, ranks=2)
    assert_alike(workspace, "two")
    assert metrics(workspace / "two", "rate_scale") == metrics(workspace / "one", "rate_scale")


def test_upstreams_command_line_and_one_message_for_bad_input(workspace, tmp_path):
    launch = [*TORCHRUN, "--standalone", "--nproc_per_node=2", "-m", "scripts.base_train", "--"]
    env = {"NANOCHAT_DIR": str(workspace), "PYTHONPATH": str(ROOT)}
    with started([*launch, "--depth=2", "--fp8", "--run=NAME", "--max-seq-len=99"], tmp_path / "log", env) as process:
        assert process.wait(300) != 0
    assert (tmp_path / "log").read_text().count("error: --max-seq-len is 99, but the rows hold 64") == 1


@pytest.mark.slow
def test_torchrun_restarts_after_a_rank_dies_and_the_survivor_says_why(workspace, tmp_path):
    flags = map(str, onward(workspace, "run", 10**6, "--save-every", 2))
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=9", "--monitor-interval=2"]
    with started([*launch, "-m", "nanochat", *flags], tmp_path / "log") as process:
        for victim in (1, 0):
            reached = len(metrics(workspace / "run")) if (workspace / "run").exists() else 0
            wait_for_step(workspace / "run", reached + 10, process)
            workers(process)[victim].kill()
        wait_for_step(workspace / "run", len(metrics(workspace / "run")) + 10, process)
    log = (tmp_path / "log").read_text()
    assert log.count("Resuming from step") == 2 and "lost its connection" in log and "Traceback" not in log


@pytest.mark.slow
def test_ranks_with_other_settings_are_refused_and_a_script_learns_why(workspace, tmp_path):
    script, ended = tmp_path / "uneven.py", tmp_path / "ended"
    script.write_text(
        "import os, sys\nfrom nanochat.cli import main\nmain([*sys.argv[1:], '--seed', os.environ['RANK']])"
    )
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", script, *map(str, onward(workspace, "run", 2))]
    with started(launch, tmp_path / "log", {"NANOCHAT_EXIT_FILE": str(ended)}) as process:
        assert process.wait(300) == 1 and ended.read_text() == "2\n"
    assert (
        "--seed is 0 on rank 0 and 1 on rank 1" in (tmp_path / "log").read_text() and not (workspace / "run").exists()
    )
