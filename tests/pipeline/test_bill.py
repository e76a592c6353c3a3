"""Whatever happens to the script, the bill ends. Here the stages are stand-ins that misbehave on request."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.helpers import ROOT
from tests.test_scripts import run, tool
from tests.toy import started

pytestmark = pytest.mark.slow


@pytest.fixture
def node(tmp_path):
    """Returns the command and its environment. `bodies` are shell code by verb, and `setup`."""

    def rent(setup="", **bodies):
        runs = shutil.copytree(ROOT / "runs", tmp_path / "runs", dirs_exist_ok=True)
        (runs / "setup.sh").write_text(setup)
        (tmp_path / ".venv").mkdir(exist_ok=True)
        cases = "".join(f"{verb}) {body};; " for verb, body in bodies.items())
        tool(tmp_path / ".venv/bin", "nanochat", f"echo $1 >>{tmp_path}/ran; case $1 in {cases}esac")
        tool(tmp_path / ".venv/bin", "python", f'exec {sys.executable} "$@"')
        env = {
            "NANOCHAT_DIR": str(tmp_path / "out"),
            "DEVICE_TYPE": "cpu",
            "ON_EXIT": f"echo $EXIT_CODE >{tmp_path}/off",
        }
        return ["bash", runs / "speedrun.sh"], env

    return rent


def saves_on_a_signal(folder):
    return f"trap 'sleep 0.5; touch {folder}/saved; exit 3' TERM USR1; touch {folder}/busy; while :; do sleep 0.1; done"


def wait_for(file, process):
    while not file.exists():
        assert process.poll() is None
        time.sleep(0.02)


@pytest.mark.parametrize(("name", "turns_off"), [("SIGTERM", 1), ("SIGHUP", 1), ("SIGINT", 0), ("SIGUSR1", 0)])
def test_a_signal_lets_the_stage_save_first(node, tmp_path, name, turns_off):
    script, env = node(pretrain=saves_on_a_signal(tmp_path))
    restore = (
        "import os, signal as s, sys; s.signal(2, s.SIG_DFL); s.signal(1, s.SIG_DFL); os.execvp('bash', sys.argv[1:])"
    )
    with started([sys.executable, "-c", restore, *script], tmp_path / "log", env) as process:
        wait_for(tmp_path / "busy", process)
        process.send_signal(getattr(signal, name))
        assert process.wait(120) == 3
    assert (tmp_path / "saved").exists() and (tmp_path / "off").exists() == turns_off
    assert "sft" not in (tmp_path / "ran").read_text()


def after(file):
    return f"until [ -e {file} ]; do sleep 0.05; done"


def test_a_refusal_of_the_doctor_stops_the_download_and_then_the_bill(node, tmp_path):
    script, env = node(data=saves_on_a_signal(tmp_path), doctor=f"{after(tmp_path / 'busy')}; exit 1")
    assert run(script, env | {"ON_EXIT": f"ls {tmp_path}/saved >{tmp_path}/off"}).returncode == 1
    assert "saved" in (tmp_path / "off").read_text() and "tokenizer" not in (tmp_path / "ran").read_text()


def test_a_download_that_fails_during_the_doctor_ends_the_script(node, tmp_path):
    has_ended = f"{after(tmp_path / 'pid')}; while kill -0 $(cat {tmp_path}/pid); do sleep 0.05; done"
    script, env = node(data=f"echo $PPID >{tmp_path}/pid; exit 2", doctor=has_ended)
    assert run(script, env).returncode == 2 and (tmp_path / "off").read_text() == "2\n"
    assert "tokenizer" not in (tmp_path / "ran").read_text()


def with_a_gpu(folder):
    return tool(folder / "bin", "nvidia-smi", "echo GPU 0") | {"DEVICE_TYPE": "cuda", "RANKS": "1"}


def test_compiling_has_the_gpus_until_the_rows_are_ready_and_no_longer(node, tmp_path):
    pack = f"{after(tmp_path / 'busy')}; mkdir $NANOCHAT_DIR/rows; touch $NANOCHAT_DIR/rows/done.json"
    script, env = node(plan=saves_on_a_signal(tmp_path), pack=pack, pretrain=f"test -e {tmp_path}/saved")
    assert run(script, env | with_a_gpu(tmp_path)).returncode == 0


@pytest.mark.parametrize(("stage", "ahead"), [("pack", "compile"), ("pretrain", "conversations")])
def test_no_head_start_outlives_a_stopped_script(node, tmp_path, stage, ahead):
    bodies = {stage: saves_on_a_signal(tmp_path)}
    script, env = node(plan=bodies.get("pack", "exit 1"), **bodies)  # a head start that fails stops nothing
    (tmp_path / "out/tokenizer").mkdir(parents=True)
    os.mkfifo(tmp_path / "out/tokenizer/vocabulary.json")  # on which the conversations hang
    with started(script, tmp_path / "log", env | with_a_gpu(tmp_path)) as process:
        wait_for(tmp_path / "busy", process)
        while "plan" not in (tmp_path / "ran").read_text():
            time.sleep(0.02)
        (child,) = (each for each in psutil.Process(process.pid).children(recursive=True) if ahead in words_of(each))
        process.terminate()
        assert process.wait(120) == 3
    assert not child.is_running() and (tmp_path / "off").exists()


def words_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def test_the_budget_stops_a_stage_and_holds_on_a_new_machine(node, tmp_path):
    script, env = node(doctor=saves_on_a_signal(tmp_path))
    env |= {"PRICE": "3600", "BUDGET": "15", "NANOCHAT_REMOTE": (tmp_path / "bucket").as_uri()}  # a dollar a second
    result = run(script, env)
    assert result.returncode == 3 and "BUDGET of $15.00 is spent" in result.stderr, result.stderr
    assert (tmp_path / "saved").exists() and (tmp_path / "off").read_text() == "3\n"
    (entry,) = (json.loads(file.read_text()) for file in tmp_path.glob("bucket/logbook/*"))
    assert entry["end"] - entry["start"] >= 13.5

    shutil.rmtree(tmp_path / "out")
    (tmp_path / "ran").unlink()
    assert run(script, env).returncode == 3 and not (tmp_path / "ran").exists()
    script, _ = node()
    assert run(script, env | {"BUDGET": "900"}).returncode == 0


def test_the_budget_ends_an_installer_that_hangs(node, tmp_path):
    script, env = node(setup="while :; do sleep 0.1; done")
    result = run(script, env | {"PRICE": "3600", "BUDGET": "1"})
    assert result.returncode == 3 and "BUDGET is spent" in result.stderr and (tmp_path / "off").exists()


def test_the_budget_kills_a_stage_that_is_deaf(node, tmp_path):
    script, env = node(doctor="trap '' TERM; while :; do sleep 0.1; done")
    hurried = "import sys, nanochat.pipeline.__main__ as m; m.KILL_SECONDS = 2; sys.exit(m.main(*sys.argv[1:]))"
    tool(tmp_path / ".venv/bin", "python", f'shift 2; exec {sys.executable} -c "{hurried}" "$@"')
    assert run(script, env | {"PRICE": "3600", "BUDGET": "8"}).returncode == 3 and (tmp_path / "off").exists()


def test_a_stage_is_repeated_only_after_a_kernel_crashed_in_its_trial(node, tmp_path):
    crash = "import os; from nanochat.kernels.crashes import noted; n = noted('fp8'); n.__enter__(); os._exit(1)"
    once = f'[ -e {tmp_path}/once ] || {{ touch {tmp_path}/once; exec python -c "{crash}"; }}'
    script, env = node(doctor=once, tokenizer="exit 1")
    assert run(script, env | {"XDG_CACHE_HOME": str(tmp_path)}).returncode == 1
    assert [(tmp_path / "ran").read_text().count(verb) for verb in ("doctor", "tokenizer")] == [2, 1]


def test_on_exit_runs_although_the_remote_never_gets_the_results(node, tmp_path):
    script, env = node(
        pretrain="mkdir $NANOCHAT_DIR/base; touch $NANOCHAT_DIR/base/metrics.jsonl; exit 1", report="exit 3"
    )
    result = run(script, env | {"NANOCHAT_REMOTE": (tmp_path / "bucket").as_uri(), "NANOCHAT_STORE_MINUTES": "0.02"})
    assert result.returncode == 1 and "Ctrl-C keeps the machine" in result.stderr
    assert (tmp_path / "ran").read_text().count("report") >= 2 and (tmp_path / "off").read_text() == "1\n"

    (tmp_path / "ran").unlink()  # a later attempt that is refused at once must try too
    assert run(script, env | {"LONGER": "much"}).returncode == 2 and (tmp_path / "ran").read_text() == "report\n"


def test_a_second_script_does_not_end_the_machine_of_the_first(node, tmp_path):
    script, env = node(doctor=saves_on_a_signal(tmp_path))
    with started(script, tmp_path / "log", env) as process:
        wait_for(tmp_path / "busy", process)
        result = run(script, env)
    assert result.returncode == 2 and "still running" in result.stderr and not (tmp_path / "off").exists()
    assert run(node()[0], env).returncode == 0  # the first was killed


def test_an_outage_between_two_stages_is_waited_out(node, tmp_path):
    leases = tmp_path / "bucket/.leases"
    script, env = node(doctor=f"rm -rf {leases}; mkdir {leases}; ln -s . {leases}/loop")
    with started(script, log := tmp_path / "log", env | {"NANOCHAT_REMOTE": (tmp_path / "bucket").as_uri()}) as process:
        while "We keep trying, for up to 15 minutes" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        assert "tokenizer" not in (tmp_path / "ran").read_text()
        (leases / "loop").unlink()
        assert process.wait(300) == 0


def test_a_bounded_bill_bounds_the_wait_for_the_store_and_bad_flags_are_refused_first(node, tmp_path):
    script, env = node(doctor=f"echo $NANOCHAT_STORE_MINUTES >{tmp_path}/minutes; exit 1")
    assert run(script, env).returncode == 1 and (tmp_path / "minutes").read_text() == "15\n"
    (tmp_path / "ran").unlink()
    result = run(script, env | {"SFT_FLAGS": "--num-iteratoins 3"})
    assert result.returncode == 2 and "iteratoins" in result.stderr and not (tmp_path / "ran").exists()


def test_a_rehearsal_that_fails_leaves_its_file_and_nothing_else(node, tmp_path):
    script, env = node(tokenizer="echo 'error: out of ink' >&2; exit 1")
    result = run(script, env | {"REHEARSE": "1", "NANOCHAT_REMOTE": (tmp_path / "bucket").as_uri()})
    assert result.returncode == 1 and "The rehearsal failed" in result.stdout
    for folder in ("out", "bucket"):
        (file,) = (file for file in (tmp_path / folder).rglob("*") if file.is_file())
        assert file.name == "rehearsal.json" and "error: out of ink" in json.loads(file.read_text())["log"]
