"""Copies `metrics.jsonl` to Weights & Biases, from a process of its own.

Training only ever writes the file. So whether wandb is slow, down or not logged in, the run loses nothing.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nanochat.runtime.console import say

FAREWELL_SECONDS = 15  # how long the end of a run waits for the upload


@contextmanager
def mirror_to_wandb(folder: Path, name: str) -> Iterator[Callable[[], None]]:
    """Yields a check, which tells the user once if the mirror has failed."""
    log = folder / "wandb" / "mirror.log"
    log.parent.mkdir(exist_ok=True)
    with log.open("w") as output:
        arguments = [str(folder), name, str((folder / "metrics.jsonl").stat().st_size)]
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, *arguments],
            stdin=subprocess.PIPE,  # it closes when we end, however we end
            stdout=output,
            stderr=output,
            start_new_session=True,  # out of Ctrl-C's reach
        )
    say(f"Logging to wandb as {name!r}. Its link and messages are in {log}.")
    warned = False

    def check() -> None:
        nonlocal warned
        if process.poll() and not warned:
            warned = True
            say(f"warning: wandb failed or did not answer; see {log}. metrics.jsonl has everything.")

    try:
        yield check
    finally:
        try:
            process.communicate(timeout=FAREWELL_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        check()


def follow(folder: Path, name: str, offset: int) -> None:
    ended = threading.Event()

    def wait_for_the_end() -> None:
        os.read(sys.stdin.fileno(), 1)
        ended.set()
        threading.Event().wait(4 * FAREWELL_SECONDS)
        os._exit(1)  # our parent was killed, and wandb hangs

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    import wandb

    config = json.loads((folder / "config.json").read_text())
    settings = {key.removeprefix("--"): value for key, value in config["settings"].items()}
    project = os.environ.get("WANDB_PROJECT", "nanochat")
    run = wandb.init(project=project, name=name, id=config["id"], resume="allow", dir=folder, config=settings)
    run.define_metric("*", step_metric="step")  # not wandb's own counter, which cannot go back on resuming
    with (folder / "metrics.jsonl").open("rb") as file:
        file.seek(offset)
        unfinished, is_last = b"", False
        while not is_last:
            is_last = ended.wait(1)
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            for line in lines:
                run.log(json.loads(line))
    run.finish()


if __name__ == "__main__":
    follow(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
