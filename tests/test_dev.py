"""The tools in dev/, at toy size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, shared


def test_the_gpu_check_needs_few_libraries_and_outlives_a_failing_part(tmp_path):
    for name in ("tiktoken", "tyro", "rich", "pyarrow", "yaml", "psutil", "huggingface_hub", "rustbpe"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    flags = ["--toy", "--peer", tmp_path, "--parts", "peer", "kernels", "curves", "d22"]
    result = subprocess.run(["bash", ROOT / "dev/gpu_check.sh", *flags], cwd=tmp_path, env=env, capture_output=True)
    parts = json.loads((tmp_path / "gpu_check.json").read_text())["parts"]
    assert result.returncode == 1 and [name for name in parts if "error" in parts[name]] == ["peer"], parts
    assert all(parts["kernels"][name] for name in ("SDPA", "fp8", "loss", "cache", "fixed-shape decoding"))
    assert parts["curves"]["agree"] and parts["curves"]["fp8_ran"]
    assert parts["d22"]["projected_minutes_on_eight"] == pytest.approx(5312 * parts["d22"]["step_seconds"] / 60)


def test_collectives_start_inside_the_backward_pass_and_between_updates(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = [*launch, "-m", "dev.overlap_trace", tmp_path / "trace.json"]
    order = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "reduce backward" in order and "gather update" in order and "update reduce" not in order
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    flags = ["--text", shared("data/text"), "--bundle", shared("data/eval_bundle"), "--core-examples=1", "--rounds=1"]
    arguments = [sys.executable, ROOT / "dev/bench.py", *flags, "--parts", "pack", "core"]
    table = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert (
        "kept tokens/s" in table and len(json.loads((tmp_path / "bench.json").read_text())["ours"]["verdicts"][0]) == 22
    )
