"""The shell scripts themselves."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
from importlib.util import find_spec

import pyarrow.parquet as pq
import pytest
import torch

from nanochat.checkpoint import ModelFolder
from nanochat.inference.dialogue import Dialogue
from nanochat.inference.load import fast_engine
from nanochat.kernels.checks import TRITON_FILES
from nanochat.tasks.generated import split_of
from tests.fake_hub import FakeHub
from tests.helpers import ROOT, metrics, missing, shared
from tests.models import CPU, FAST
from tests.toy import snapshot, started, wait_for_step

SPEEDRUN = ["bash", str(ROOT / "runs/speedrun.sh")]


def run(arguments, env, **options):
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 1800, **options}
    return subprocess.run(arguments, env=os.environ | env, **options)


def tool(folder, name, body):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_without_a_gpu_the_speedrun_points_to_the_quickstart(tmp_path):
    tool(tmp_path / "bin", "rocminfo", "exit 1")
    result = run(SPEEDRUN, tool(tmp_path / "bin", "nvidia-smi", "exit 1"), cwd=tmp_path)
    assert result.returncode == 2 and "runs/quickstart.sh" in result.stderr and not (tmp_path / "out").exists()


def test_the_speedrun_refuses_arguments_and_the_quickstarts_workspace(workspace):
    env = {"DEVICE_TYPE": "cpu", "NANOCHAT_DIR": str(workspace), "HF_HUB_OFFLINE": "1"}
    for arguments, remedy in (([], "NANOCHAT_DIR=speedrun"), (["--help"], "docs/speedrun.md")):
        result = run([*SPEEDRUN, *arguments], env)
        assert result.returncode == 2 and remedy in result.stderr


def setup_on(folder, driver, capabilities):
    """Runs a copy of setup.sh on a machine with those GPUs, and returns what it asked of uv."""
    shutil.copytree(ROOT / "runs", folder / "runs")
    shutil.copy(ROOT / "pyproject.toml", folder)
    unknown = "echo 'Field compute_cap is not a valid field to query.'; exit 2"  # as old drivers answer
    answer = f"printf '%s\\n' {capabilities}" if capabilities else unknown
    tool(folder / "bin", "nvidia-smi", f"case $1 in *=driver_version) echo {driver};; *=compute_cap) {answer};; esac")
    tool(folder / "bin", "uname", "echo Linux")
    fake_uv = 'echo "$UV_FIND_LINKS $*" >>log; mkdir -p .venv/bin; cp bin/uname .venv/bin/python'
    env = tool(folder / "bin", "uv", fake_uv) | {"PIP_FIND_LINKS": "one two", "UV_FIND_LINKS": "", "TORCH_BUILD": ""}

    def calls(*flags, exit_code=0, **settings):
        (folder / "log").write_text("")
        assert run(["bash", folder / "runs/setup.sh", *flags], env | settings).returncode == exit_code
        return (folder / "log").read_text()

    return calls


@pytest.mark.parametrize(
    ("driver", "capabilities", "wanted"),
    [
        ("580.65.06", "9.0 9.0", r"torch===2\.\d+\.\d+$"),
        ("580.65.06", "7.5", "torch==="),
        ("580.65.06", "6.1 12.0", "torch==="),  # an old card for the screen
        ("580.65.06", "7.0", "--torch-backend=cu126 torch=="),  # V100
        ("550.54.15", "9.0", "--torch-backend=cu126 torch=="),
        ("470.82.01", "", "--torch-backend=cu126 torch=="),
        ("570.133.20", "10.0", "--torch-backend=cu129 torch=="),  # B200
        ("570.133.20", "12.0 8.6", "--torch-backend=cu129 torch=="),  # RTX 5090
        ("", "", r"torch==.*\+cpu$"),
    ],
)
def test_setup_picks_the_torch_build_for_the_driver_and_gpu_and_does_it_once(tmp_path, driver, capabilities, wanted):
    calls = setup_on(tmp_path, driver, capabilities)
    assert re.search(f"^one,two pip install .*{wanted}", calls(), re.MULTILINE)
    assert calls() == "" and re.search(r"--editable \.\[test", calls("--all")) and calls() == calls("--all") == ""


def test_torch_build_overrides_the_choice_and_is_remembered(tmp_path):
    calls = setup_on(tmp_path, "580.65.06", "9.0")
    calls()
    assert calls(TORCH_BUILD="cuda 12", exit_code=2) == "" and (tmp_path / ".venv/stamp").exists()
    asked = calls(TORCH_BUILD="cu128")
    assert " venv " in asked and "--torch-backend=cu128 torch==" in asked
    assert calls() == ""  # as speedrun.sh calls it


def first_rows(file, count, folder):
    pq.write_table(pq.read_table(file).slice(0, count), folder / "rows.parquet")
    return (folder / "rows.parquet").read_bytes()


@pytest.mark.slow
def test_the_speedrun_at_toy_size_is_interrupted_resumed_and_repeated(tmp_path):
    """On two CPU ranks, with ClimbMix and the recipe's conversations coming from a local Hub."""
    tasks, out = shared("data/tasks"), tmp_path / "my run"
    with FakeHub(tmp_path / "hf") as hub:
        shards = sorted(shared("data/text").glob("*.parquet"))[:4]
        hub.add("karpathy/climbmix-400b-shuffle", {shard.name: first_rows(shard, 80, tmp_path) for shard in shards})
        for repo, name, stand_in in [
            ("HuggingFaceTB/smol-smoltalk", "data/train", "chat_mix/data/train"),
            ("cais/mmlu", "all/auxiliary_train", "cais/mmlu/all/validation"),
            ("openai/gsm8k", "main/train", "openai/gsm8k/main/train"),
        ]:
            ending = "-00000-of-00001.parquet"
            hub.add(repo, {name + ending: first_rows(tasks / (stand_in + ending), 100, tmp_path)})
        for repo in ("allenai/ai2_arc", "cais/mmlu", "openai/gsm8k", "openai/openai_humaneval"):
            for file in (tasks / repo).glob("*/test-*.parquet"):
                hub.add(repo, {f"{file.parent.name}/{file.name}": first_rows(file, 3, tmp_path)})
        hub.fail("shard_00001.parquet", "damaged", times=1)
        env = hub.env | {
            "NANOCHAT_DIR": str(out),
            "DEVICE_TYPE": "cpu",
            "RANKS": "2",
            "SHARDS": "2",
            "VOCAB_SIZE": "600",
            "SEQ_LEN": "128",
            "BUNDLE": str(shared("data/eval_bundle")),
            "PRETRAIN_FLAGS": "--depth 1 --total-batch-size 256 --num-iterations 30 --eval-tokens 512 "
            "--core-metric-max-per-task 1 --no-compile --fp8",
            "EVAL_FLAGS": "--max-per-task 1",
            "SFT_FLAGS": "--num-iterations 3 --no-compile",
        }
        with started(SPEEDRUN, tmp_path / "log", env) as process:
            wait_for_step(out / "base", 1, process)
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) != 0
    log = (tmp_path / "log").read_text()
    assert (
        "2 x cpu in float32 with fp8" in log
        and "fp8 uses delayed scaling." in log
        and "stopped: SIGTERM" in log
        and not (out / "sft").exists()
    )

    result = run(SPEEDRUN, env)  # the Hub is gone: all was fetched before training began
    assert result.returncode == 0 and "Resuming from step" in result.stderr, result.stderr
    assert [step for step, _ in metrics(out / "base")] == list(range(1, 31))
    assert len(json.loads((out / "base/core.json").read_text())["tasks"]) == 22
    assert len(json.loads((out / "sft/chat.json").read_text())["tasks"]) == 5
    assert "ChatCORE" in (out / "report.html").read_text() and " serve --model " in result.stdout
    assert all(f"{name} x " in result.stderr for name in ("smoltalk", "mmlu", "gsm8k", "identity"))
    assert run(["bash", "-c", result.stdout.splitlines()[-1] + " --prompt Hi --max-tokens 2"], env).returncode == 0

    def stored():
        return {path: stamp for path, stamp in snapshot(out).items() if not path.name.endswith(".lock")}

    before = stored()
    assert run(SPEEDRUN, env | {"SKIP_DOCTOR": "1"}).returncode == 0 and stored() == before


@pytest.mark.slow
def test_the_quickstarts_model_uses_its_calculator(quickstart):
    report = (quickstart.folder / "report.html").read_text()
    assert "<<482*17=8194>>" in quickstart.said and "better than the file compressor gzip" in report
    assert float(re.search(r"(?s)<td>arithmetic <small>.*?<td>([\d.]+)%", report)[1]) >= 80
    folder = ModelFolder.open(quickstart.folder / "sft/model")
    engine, chance, verdicts = (
        fast_engine(folder.load(CPU, torch.float32), folder.tokenizer, FAST),
        random.Random(0),
        [],
    )
    while len(verdicts) < 200:
        a, b = (chance.randrange(1, 10 ** chance.choice([1, 2, 3, 3])) for _ in range(2))
        sign, word, truth = chance.choice(
            [("+", "plus", a + b), ("-", "minus", a - b), ("*", "times", a * b), ("/", "divided by", a / b)]
        )
        if split_of(f"{a}{sign}{b}") == "test":  # never trained on, in any wording
            reply = "".join(Dialogue(engine, 64, 0.6, 50, len(verdicts)).ask(f"What is {a} {word} {b}?"))
            match = re.fullmatch(r"<<.+=.+>>.* (-?\d+\.?\d*)", reply)
            verdicts.append(bool(match) and float(match[1]) == pytest.approx(truth, rel=1e-6))
    assert sum(verdicts) >= 180
    reply = "".join(Dialogue(engine, 64, 0.0, 50, 0).ask("What is 12 divided by 0?"))
    assert reply == "<<12/0>> My calculator cannot work that out."
    assert "".join(Dialogue(engine, 64, 0.0, 50, 0).ask("What is two plus two?")).startswith("<<2+2=4>>")


@pytest.mark.slow
def test_the_speedrun_goes_from_real_text_to_a_reply_through_our_triton_kernels(tmp_path):
    """In Triton's interpreter."""
    if not find_spec("triton"):
        missing("needs Triton, which exists for Linux only")
    (text := tmp_path / "text").mkdir()
    for shard in sorted(shared("data/text").glob("*.parquet"))[:2]:
        pq.write_table(pq.read_table(shard).slice(0, 60), text / shard.name)
    env = {
        **dict.fromkeys(["TRITON_INTERPRET", "SKIP_DOCTOR", "HF_HUB_OFFLINE"], "1"),
        **{"NANOCHAT_DIR": str(tmp_path / "out"), "DEVICE_TYPE": "cpu", "SOURCE": str(text), "SFT_DATA": "identity"},
        **{"BUNDLE": str(shared("data/eval_bundle")), "TASK_DATA": str(shared("data/tasks"))},
        **{"VOCAB_SIZE": "320", "SEQ_LEN": "128", "EVAL_FLAGS": "--max-per-task 1"},
        "PRETRAIN_FLAGS": "--depth 1 --total-batch-size 128 --num-iterations 6 --eval-tokens 512 "
        "--core-metric-every -1 --no-compile --fp8",
        "SFT_FLAGS": "--num-iterations 2 --no-compile",
    }
    result = run(SPEEDRUN, env)
    assert result.returncode == 0, result.stderr
    assert f"fp8 uses delayed scaling and our Triton kernels: {', '.join(TRITON_FILES)}." in result.stderr
    assert "Not using" not in result.stderr and len(metrics(tmp_path / "out/base", "fp8_saturated")) == 6
    assert run(["bash", "-c", result.stdout.splitlines()[-1] + " --prompt Hi --max-tokens 2"], env).returncode == 0
