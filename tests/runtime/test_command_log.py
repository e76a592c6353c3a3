"""What a command leaves in the logbook, and when it must leave nothing."""

import json
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from nanochat.cli import model_verbs
from nanochat.runtime import logbook
from nanochat.runtime.console import Stopped, UserError
from tests.helpers import command, in_process, nanochat
from tests.toy import fresh, snapshot, started


def entries(workspace):
    found = (json.loads(path.read_text()) for path in workspace.glob("logbook/[!.]*"))
    return sorted(found, key=lambda entry: entry["start"])


def files(workspace):
    return {path: stamp for path, stamp in snapshot(workspace).items() if path.suffix != ".lock"}


def test_each_stage_and_each_attempt_leaves_an_entry(workspace, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "my-own-secret")
    words, before = fresh(workspace, "run", 2, "--device-type", "cpu"), time.time()
    with pytest.raises(Stopped):
        in_process(*words, "--max-minutes", 1e-9)
    in_process(*words)
    *stages, stopped, finished = entries(workspace)
    assert [entry["verb"] for entry in stages][:4] == ["data", "tokenizer", "pack", "pretrain"]
    assert (stopped["outcome"], finished["outcome"], finished["device"]) == ("stopped", "finished", "cpu")
    assert before <= stopped["start"] < stopped["end"] <= finished["start"] < finished["end"] <= time.time()
    assert finished["flags"] == list(map(str, words[1:])) and finished["versions"]["torch"] == torch.__version__
    assert stopped["run_id"] == finished["run_id"] == json.loads((workspace / "run/config.json").read_text())["id"]
    assert "my-own-secret" not in str(finished)


def test_repeated_and_refused_commands_leave_nothing(workspace, tmp_path):
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n' * 500 + "{")
    before = files(workspace)
    in_process("data", "--dir", workspace)
    in_process("tokenizer", "--dir", workspace, "--vocab-size", 1000)
    in_process("pack", "--dir", workspace, "--max-seq-len", 64)
    for words in (
        ["data", "--source", tmp_path / "broken.jsonl", "--overwrite"],  # found only once the work has begun
        ["tokenizer", "--vocab-size", 900],
        ["eval", "--model", workspace / "base/model", "--max-per-task", 0],
    ):
        with pytest.raises(UserError):
            in_process(*words, "--dir", workspace)
    assert files(workspace) == before


def test_eval_is_billed_to_its_models_workspace_only(workspace, tmp_path):
    shutil.rmtree(workspace / "logbook")
    for model in (shutil.copytree(workspace / "base/model", tmp_path / "model"), workspace / "base/model"):
        in_process("eval", "--dir", workspace, "--model", model, "--suite", "bpb", "--eval-tokens", 64)
    assert [(entry["verb"], entry["run"]) for entry in entries(workspace)] == [("eval", "base")]


def test_a_fetch_is_logged_until_it_has_finished_and_makes_no_workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(model_verbs, "run_fetch", lambda settings: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        in_process("fetch", "--dir", tmp_path)
    monkeypatch.setattr(model_verbs, "run_fetch", lambda settings: None)
    for folder in (tmp_path, tmp_path, tmp_path / "absent"):
        in_process("fetch", "--dir", folder)
    assert [entry["outcome"] for entry in entries(tmp_path)] == ["failed", "finished"]
    assert not (tmp_path / "absent").exists()


def test_a_broken_or_hanging_logbook_stops_no_run(workspace, monkeypatch):
    shutil.rmtree(workspace / "logbook")
    (workspace / "logbook").touch()
    in_process(*fresh(workspace, "a", 1))
    (workspace / "logbook").unlink()
    disk, write_record = threading.Event(), logbook.write_record

    def hang_in_the_logbook(path, kind, fields):
        return disk.wait() if kind == "logbook" else write_record(path, kind, fields)

    monkeypatch.setattr(logbook, "write_record", hang_in_the_logbook)
    monkeypatch.setattr(logbook, "LAST_WRITE_SECONDS", 0.01)
    in_process(*fresh(workspace, "b", 1))
    disk.set()
    assert (workspace / "a/done.json").exists() and (workspace / "b/done.json").exists()


def test_the_commit_is_that_of_our_own_checkout(tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *who, *words], cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    describe = logbook.describe_code.__wrapped__
    (tmp_path / "code.py").touch()
    git("init"), git("add", "."), git("commit", "-m", "First")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "log.txt").touch()
    monkeypatch.setattr(logbook, "CHECKOUT", tmp_path)
    assert describe() == {"commit": git("rev-parse", "HEAD").strip(), "dirty": False}
    (tmp_path / "code.py").write_text("changed")
    assert describe()["dirty"]
    monkeypatch.setattr(logbook, "CHECKOUT", tmp_path / "site-packages")
    assert describe() == {}


def test_a_gpu_is_named_only_once_the_command_uses_it(monkeypatch):
    cuda = SimpleNamespace(is_initialized=lambda: False, get_device_name=lambda index: "NVIDIA H100")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert logbook.describe_device(None, 8) == {"device": "cpu"}
    cuda.is_initialized = lambda: True
    assert logbook.describe_device(None, 8) == {"device": "cuda", "gpu": "NVIDIA H100"}
    assert logbook.describe_device("cpu", 8) == {"device": "cpu"}


@pytest.mark.slow
def test_a_killed_run_leaves_its_time(workspace, tmp_path):
    shutil.rmtree(workspace / "logbook")
    code = "from nanochat import cli; from nanochat.runtime import logbook as log; log.HEARTBEAT_SECONDS = .05"
    code += "; cli.main()"
    seen = set()
    with started([sys.executable, "-c", code, *command(*fresh(workspace, "run", 10**6))[3:]], tmp_path / "log") as run:
        deadline = time.monotonic() + 120
        while len(seen) < 5:
            assert run.poll() is None and time.monotonic() < deadline
            seen |= {entry["end"] for entry in entries(workspace)}
            time.sleep(0.02)
    (entry,) = entries(workspace)
    assert entry["outcome"] == "running" and entry["end"] >= max(seen)


@pytest.mark.slow
def test_two_ranks_leave_one_entry(workspace):
    shutil.rmtree(workspace / "logbook")
    nanochat(*fresh(workspace, "run", 1), "--device-type", "cpu", ranks=2)
    assert [(entry["ranks"], entry["nodes"], entry["outcome"]) for entry in entries(workspace)] == [(2, 1, "finished")]


@pytest.mark.slow
def test_neither_the_logbook_nor_the_report_loads_torch(tmp_path):
    (tmp_path / "a.txt").write_text("A line of text.\n\n" * 3000)
    code = "import sys; from nanochat.cli import main; main(['data', '--source', 'a.txt']); main(['report'])"
    subprocess.run([sys.executable, "-c", code + "; assert 'torch' not in sys.modules"], cwd=tmp_path, check=True)
    assert "nanochat data --source a.txt" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
