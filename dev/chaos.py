"""Kill every stage with SIGKILL at random moments, run the same command again, and compare the results byte
for byte with those of a run that nobody disturbed.

    .venv/bin/python -m dev.chaos --kills 100
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tyro

from nanochat.data.builtin import builtin_documents
from nanochat.runtime.files import file_sha256

RUN = "--total-batch-size 256 --device-batch-size 2 --save-every 1 --no-compile --device-type cpu"
PRETRAIN = (
    f"pretrain {RUN} --depth 2 --aspect-ratio 32 --head-dim 16 --num-iterations 40 "
    "--eval-every 10 --eval-tokens 512 --sample-every 20 --core-metric-every -1"
)
STAGES = {  # folder: (ranks, command, share of the kills)
    "corpus": (1, "data --source text", 1),
    "tokenizer": (1, "tokenizer --vocab-size 1000", 1),
    "rows": (1, "pack --max-seq-len 64", 1),
    "base": (1, PRETRAIN, 3),
    "pair": (2, f"{PRETRAIN} --name pair", 2),
    "sft": (1, f"sft {RUN} --model out/base/model --state out/base/state --data identity --num-iterations 40", 2),
}


def write_text(folder: Path) -> None:
    """Several shards, so that packing has finished ones to keep."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir(parents=True)
    documents = list(builtin_documents())
    for index in range(8):
        pq.write_table(pa.table({"text": documents[index::8]}), folder / f"{index}.parquet")


def attempt(place: Path, stage: str, kill_after: float | None) -> float | None:
    """Returns the seconds that it worked, or None if it was killed. Both count from its first word, since a
    kill while Python is still importing proves nothing."""
    ranks, words, _ = STAGES[stage]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    log = place / "log"
    with log.open("w") as output:
        arguments = [sys.executable, *launcher, "-m", "nanochat", *words.split(), "--dir", "out"]
        process = psutil.Popen(arguments, cwd=place, stdout=output, stderr=output)
    while process.poll() is None and not (log.read_text() if ranks == 1 else "Computing" in log.read_text()):
        time.sleep(0.002)
    began, done = time.time(), place / "out" / stage / "done.json"
    try:
        process.wait(kill_after)
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            while any(is_alive(member) for member in family):
                time.sleep(0.01)
        return None
    if process.returncode:
        raise RuntimeError(f"{stage} failed:\n{log.read_text()}")
    return max(0.0, done.stat().st_mtime - began)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def contents(folder: Path) -> dict[str, object]:
    """What must not depend on the kills: all but the timings."""
    patterns = "*.parquet", "*.bin", "*.safetensors", "vocabulary.json"
    files = [file for pattern in patterns for file in folder.rglob(pattern) if ".rows" not in file.parts]
    found: dict[str, object] = {str(file.relative_to(folder)): file_sha256(file) for file in files}
    if (folder / "metrics.jsonl").exists():
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        found["metrics"] = [[line.get(key) for key in ("step", "loss", "val_bpb", "samples")] for line in lines]
    return found


@dataclass
class Tally:
    kills: int = 0  # that left the stage unfinished
    during_saves: int = 0
    completions: int = 0


def run_chaos(place: Path, kills: int, seed: int) -> dict[str, Tally]:
    chance, shares = random.Random(seed), sum(share for _, _, share in STAGES.values())
    write_text(place / "text")
    tallies: dict[str, Tally] = {}
    for stage, (_, _, share) in STAGES.items():
        folder, tally = place / "out" / stage, tallies.setdefault(stage, Tally())
        seconds, wanted = attempt(place, stage, None), contents(folder)
        assert seconds is not None and wanted
        quota = -(-kills * share // shares)
        while tally.kills < quota:
            shutil.rmtree(folder)
            while attempt(place, stage, chance.uniform(0, 0.7 * seconds) if tally.kills < quota else None) is None:
                tally.kills += not (folder / "done.json").exists()
                tally.during_saves += any(folder.glob("state/.*step_*"))
            tally.completions += 1
            if contents(folder) != wanted:
                raise AssertionError(f"{folder} differs from the undisturbed run's")
        print(f"{stage}: {tally}", flush=True)
    return tallies


def main(kills: int = 100, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as place:
        tallies = run_chaos(Path(place), kills, seed)
    print(f"Identical after {sum(tally.kills for tally in tallies.values())} kills.")


if __name__ == "__main__":
    tyro.cli(main)
