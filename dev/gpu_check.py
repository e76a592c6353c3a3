"""Check each kernel against its plain twin, compare fp8 training with bf16, and time a recipe's step lever by lever.

Each part runs in a process of its own, since a CUDA error spoils the process that meets it. `gpu_parts.py` has them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from dev.gpu_parts import Check, Report
from dev.peer import ask_peer
from nanochat.kernels.gpu_attention import FLASH_ATTENTION_3, gpu_attentions
from nanochat.runtime.files import write_text
from nanochat.runtime.hardware import choose_device
from nanochat.train.recipes import RECIPES

TOTAL_SECONDS = 470
FETCH_SECONDS = 90
PARTS = ["kernels", "curves", *RECIPES]
PEER_SECONDS = 130  # that upstream's step needs, most of it to compile


def fetch_flash_attention_3() -> str:
    """Returns how it went."""
    code = "from nanochat.kernels.gpu_attention import load_flash_attention_3; load_flash_attention_3()"
    try:
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=FETCH_SECONDS)
    except subprocess.TimeoutExpired:
        return "out of time"
    return result.stderr.strip()[-500:] if result.returncode else "fetched"


def run_here(flags: argparse.Namespace) -> None:
    check = Check(choose_device(None), flags.toy, flags.rows)
    for report in check.recipe(flags.here) if flags.here in RECIPES else getattr(check, flags.here)():
        write_text(flags.json, json.dumps(report))


def run_part(part: str, flags: argparse.Namespace, seconds: float, scratch: Path) -> Report:
    if part == "peer":
        try:
            return ask_peer(flags.peer, "recipe_step", {"toy": flags.toy}, timeout=seconds)
        except Exception:
            return {"error": traceback.format_exc(limit=0)[-4000:]}
    file, log = scratch / f"{part}.json", scratch / f"{part}.log"
    options = ["--here", part, "--json", file, *["--toy"] * flags.toy, *(["--rows", flags.rows] if flags.rows else [])]
    with log.open("w") as stream:
        try:
            code = subprocess.call([sys.executable, "-m", "dev.gpu_check", *options], stderr=stream, timeout=seconds)
            ending: Report = {"error": f"exit code {code}"} if code else {}
        except subprocess.TimeoutExpired:
            ending = {"out_of_time": True} if file.exists() else {"error": "out of time"}
    return (json.loads(file.read_text()) if file.exists() else {}) | ending | {"log": log.read_text()[-6000:]}


def start_estimate(recipe: str, toy: bool, scratch: Path) -> subprocess.Popen[bytes]:
    """On the CPU, while the GPU works."""
    options = ["--recipe", recipe, "--json", str(scratch / f"{recipe}.estimate"), *["--toy"] * toy]
    arguments, env = [sys.executable, "-m", "dev.h100_step", *options], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    env.pop("TRITON_INTERPRET", None)
    return subprocess.Popen(arguments, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def beside_estimate(result: Report, file: Path) -> Report:
    """The estimate is for one of eight, so it includes communication that the measured step lacks."""
    estimate = json.loads(file.read_text()) if file.exists() else {}
    measured = result.get("step_seconds")
    return {"measured_ms": measured and 1000 * measured, "estimated_ms": estimate.get("estimated_ms")} | result


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev/gpu_check.sh", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "peer"], help="default: kernels, curves and d22")
    parser.add_argument("--rows", type=Path, help="a workspace's rows/ folder, to train on real text")
    parser.add_argument("--peer", type=Path, help="a checkout of karpathy/nanochat, to time its d24 beside ours")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), help="where to write the result")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for a machine without a GPU")
    parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.here:
        return run_here(flags)
    if not (flags.toy or torch.cuda.is_available()):
        parser.error("torch sees no GPU. Use a build that suits the driver, or try --toy.")
    if flags.rows and not (flags.rows / "train").is_dir():
        parser.error(f"--rows {flags.rows} has no train/. Give the rows/ folder that `nanochat pack` wrote.")
    parts = flags.parts or ["kernels", "curves", "d22", *["peer"] * bool(flags.peer)]
    if "peer" in parts and not flags.peer:
        parser.error("the part `peer` needs --peer PATH.")

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    report: Report = {"version": 1, "torch": torch.__version__, "gpu": gpu, "toy": flags.toy, "parts": {}}
    deadline = time.monotonic() + TOTAL_SECONDS
    if gpu and FLASH_ATTENTION_3 in gpu_attentions(torch.device("cuda")):
        report["flash_attention_3"] = fetch_flash_attention_3()
        print(f"{FLASH_ATTENTION_3}: {report['flash_attention_3']}", flush=True)
    os.environ["HF_HUB_OFFLINE"] = "1"  # a node may have no network, and no part must wait for it
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        estimates = {part: start_estimate(part, flags.toy, scratch) for part in parts if part in RECIPES}
        for index, part in enumerate(parts):
            began = time.monotonic()
            until = deadline - sum(30 if later in PARTS[:2] else PEER_SECONDS for later in parts[index + 1 :])
            result = run_part(part, flags, max(1, until - began), scratch)
            if estimate := estimates.get(part):
                try:
                    estimate.wait(max(1, until - time.monotonic()))
                except subprocess.TimeoutExpired:
                    estimate.kill()
                result = beside_estimate(result, scratch / f"{part}.estimate")
            report["parts"][part] = result = result | {"seconds": round(time.monotonic() - began)}
            write_text(flags.json, json.dumps(report, indent=1) + "\n")
            print(part, {key: value for key, value in result.items() if key not in ("log", "curves")}, flush=True)
    print(f"Wrote {flags.json}.")
    sys.exit(any("error" in result or result.get("agree") is False for result in report["parts"].values()))


if __name__ == "__main__":
    main()
