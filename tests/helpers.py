"""Ways to reach the public test data and to run the real command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def missing(reason):
    """Skip a test whose outside data is absent; in CI that is a failure."""
    (pytest.fail if os.environ.get("NANOCHAT_REQUIRE_DATA") else pytest.skip)(reason)


def shared(relative):
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        missing(f"needs the public test data at ../shared/{relative}")
    return path


def command(*arguments, ranks=None):
    """The command line, under the real torchrun if `ranks` is given."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    return [sys.executable, *launcher, "-m", "nanochat", *(["--"] if ranks else []), *map(str, arguments)]


def nanochat(*arguments, ranks=None, code=0, env=None, stdin="", timeout=900):
    """Run a verb in its own process and check its exit code. An expected failure shows no traceback."""
    result = subprocess.run(
        command(*arguments, ranks=ranks),
        capture_output=True,
        text=True,
        input=stdin,
        env=os.environ | (env or {}),
        timeout=timeout,
    )
    assert result.returncode == code, result.stdout + result.stderr
    assert ranks or "Traceback" not in result.stderr, result.stderr  # torchrun prints one of its own
    return result


def in_process(*arguments):
    """Run a verb here, which saves starting torch again. Expected failures raise RunError."""
    from nanochat.cli.verbs import run_verb

    run_verb(str(arguments[0]), [str(argument) for argument in arguments[1:]])


def metrics(run, key="loss"):
    """[(step, value)] from a run's folder, read without the package's own reader."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [(line["step"], line[key]) for line in lines if key in line]
