"""`python -m nanochat.pipeline STAGE [FLAGS]`, which is what the scripts' `stage` calls.

Besides the pipeline's stages there are three that only a rented machine needs: `begin`, `meter` and `end`. The
stages themselves start two more, `compile` and `conversations`: see `head_start.py`.
"""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from nanochat.cli.verbs import parse_flags
from nanochat.costs.job import traffic_bytes
from nanochat.costs.quotes import load_prices
from nanochat.data.pack import follow_parent
from nanochat.pipeline.dial import Dial, attempt, launch
from nanochat.pipeline.head_start import compile_until_packed, compiling_command, head_start, pack_conversations_ahead
from nanochat.pipeline.rehearsal import DOWNLOADS, Rehearsal
from nanochat.pipeline.stages import STAGES, Pipeline, is_scored
from nanochat.remote.mirror import before_any_work, fetch_logbook, logbook_followed, open_store
from nanochat.remote.store import Store, StoreRefused, allowed_seconds, until_stored
from nanochat.runtime.console import RunError, Stopped, dollars, positive_variable, printable, say
from nanochat.runtime.files import remove
from nanochat.runtime.logbook import SCRIPT, begin_work, entry_files, open_entry


def command_of(dial: Dial, stage: str, *flags: str) -> list[str]:
    if stage not in STAGES:  # an experiment's verb
        return [stage, *flags]
    if dial.text("REHEARSE"):
        return Rehearsal(dial).command(stage, *dial.flags(stage), *flags)
    return dial.pipeline.command(stage, *dial.flags(stage), *flags)


def run_stage(dial: Dial, stage: str, *flags: str) -> int:
    if stage == "doctor" and dial.text("SKIP_DOCTOR"):
        return 0
    command = command_of(dial, stage, *flags)
    wait_for_the_store(dial)
    if dial.text("REHEARSE"):
        return Rehearsal(dial).run(command)
    if command[0] == "eval":
        asked = parse_flags("eval", command[1:])
        if is_scored(asked.json, asked.max_per_task, bool(asked.tasks)):
            say(f"{asked.json} has that score already.")
            return 0
    if stage == "data" and (downloads := dial.workspace / DOWNLOADS).exists():  # a rehearsal's
        if not (code := launch(dial, command, {"NANOCHAT_KEEP_DOWNLOADS": str(downloads)})):
            remove(downloads)
        return code
    return launch(dial, command)


def wait_for_the_store(dial: Dial) -> None:
    """A command does not start without its remote. But between two stages, an outage is no reason to give up a node."""
    if (remote := dial.text("NANOCHAT_REMOTE")) and dial.text("NANOCHAT_STORE_MINUTES"):
        store = Store(remote)

        def ask() -> None:
            with suppress(StoreRefused):  # which will not pass, and the stage names it
                store.sizes(".leases")

        until_stored(store, allowed_seconds(None), ask)


def pipeline_of(dial: Dial) -> Pipeline:
    return Rehearsal(dial).pipeline if dial.text("REHEARSE") else dial.pipeline


def begin(dial: Dial, start: float) -> None:
    """What would otherwise be refused an hour from now: a stage's flags, the store's rights, and the budget."""
    if dial.text("REHEARSE"):
        Rehearsal(dial).begin()
    pipeline_of(dial).workspace.mkdir(parents=True, exist_ok=True)
    for stage in STAGES:
        verb, *flags = command_of(dial, stage)
        parse_flags(verb, flags)
    if remote := dial.text("NANOCHAT_REMOTE"):
        with before_any_work():
            store = open_store(remote, dial.workspace)
            store.try_out()
            if dial.text("REHEARSE"):
                Rehearsal(dial).clear_the_remote()
            else:
                fetch_logbook(store, dial.workspace)
    if dial.text("BUDGET") and start + seconds_to_work(dial, pipeline_of(dial)) < time.time():
        raise out_of_money(dial)


def end(dial: Dial, code: int) -> None:
    is_finished = code == 0 and not dial.text("REHEARSE")
    if is_finished:
        print("Done. To talk to the model in a browser, or here:")
        program, model = shutil.which("nanochat") or "nanochat", str(dial.pipeline.chat / "model")
        for verb in ("serve", "chat"):
            print(" ", shlex.join([program, verb, "--model", model]))
    elif dial.text("ON_EXIT") and any(dial.workspace.glob("*/metrics.jsonl")):
        send_what_is_left(dial, 0 if code == 3 else allowed_seconds(None))
    remove(dial.workspace / ".rows")  # what is left of the conversations that were packed ahead
    if dial.text("REHEARSE"):
        Rehearsal(dial).end(code)


def send_what_is_left(dial: Dial, seconds: float) -> None:
    """The report sends what the remote lacks, before ON_EXIT takes the disk away. A stop gets one try: either the
    store has had its 15 minutes, or someone wants the bill to end now."""
    report, deadline = Pipeline(dial.workspace).command("report"), time.monotonic() + seconds
    while launch(dial, report, {"NANOCHAT_STORE_MINUTES": "0.5"}) and dial.text("NANOCHAT_REMOTE"):
        if (left := deadline - time.monotonic()) <= 0:
            say("The remote may lack some of this machine's work. ON_EXIT runs all the same, to end the bill.")
            return
        say(f"The remote may lack some of this machine's work. ON_EXIT runs in {left:.0f} s; Ctrl-C keeps the machine.")
        time.sleep(min(30, left))


# BUDGET: a meter that runs beside the script, from its first second to its last, and stops it in time.
#
# It keeps an entry in the logbook, which the remote follows. So the attempts on machines that vanished count too.

STOP_SECONDS = 180  # kept back for a stop to save and send, but never more than a tenth of the budget
KILL_SECONDS = 300  # after the stop began


def gpu_seconds_spent(workspace: Path, run: str) -> float:
    """Each stretch of time once, although the script's entry spans those of its stages."""
    stretches = []
    for path in entry_files(workspace):
        with suppress(OSError, ValueError, KeyError, TypeError):  # `report` names a damaged entry
            if (entry := json.loads(path.read_bytes()))["run"] == run:
                stretches.append((float(entry["start"]), float(entry["end"]), int(entry["ranks"])))
    total = covered = 0.0
    for start, end, ranks in sorted(stretches):
        total += max(0.0, end - max(start, covered)) * ranks
        covered = max(covered, end)
    return total


def seconds_to_work(dial: Dial, pipeline: Pipeline) -> float:
    """From this attempt's start."""
    budget, price = (positive_variable(dial.environment, name, 0) for name in ("BUDGET", "PRICE"))
    a_second = price * dial.ranks / 3600
    if (dial.text("NANOCHAT_REMOTE") or "").startswith(("s3:", "gs:")):  # its traffic, as `plan` counts it
        prices, (_, fetched) = load_prices().traffic, traffic_bytes(dial.job, 1)
        if not dial.text("REHEARSE"):  # whose models nobody takes home
            budget -= fetched / 1e9 * prices.out_of_a_cloud
        a_second += dial.job.save_bytes / 1e9 * prices.within_a_cloud / (60 * dial.pretraining.save_minutes)
    whole = budget / a_second
    return (
        whole - min(STOP_SECONDS, whole / 10) - gpu_seconds_spent(pipeline.workspace, pipeline.base_name) / dial.ranks
    )


def out_of_money(dial: Dial) -> Stopped:
    budget = dollars(positive_variable(dial.environment, "BUDGET", 0))
    return Stopped(f"BUDGET of {budget} is spent. Run the same command with a higher BUDGET to go on.")


def keep_the_meter(dial: Dial, pipeline: Pipeline, script: psutil.Process, start: float) -> None:
    """Until the script ends it. SIGALRM stops the script, also if the meter cannot start."""
    with ExitStack() as stack:
        try:
            deadline = start + seconds_to_work(dial, pipeline)
            if (remote := dial.text("NANOCHAT_REMOTE")) and not dial.text("REHEARSE"):
                stack.enter_context(logbook_followed(Store(remote), pipeline.workspace))
            stack.enter_context(open_entry(pipeline.workspace, SCRIPT, [], start, "cpu"))
            begin_work(run=pipeline.base_name, ranks=dial.ranks)
        except Exception:
            script.send_signal(signal.SIGALRM)
            raise
        dismissed: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, frame: dismissed.append(number))

        def reaches(moment: float) -> bool:
            while not dismissed and script.is_running():
                if time.time() >= moment:
                    return True
                time.sleep(0.1)
            return False

        if reaches(deadline):
            say(f"stopped: {out_of_money(dial)}")
            script.send_signal(signal.SIGALRM)
            while reaches(time.time() + KILL_SECONDS):
                for process in script.children(recursive=True):
                    if process.pid != os.getpid():
                        with suppress(psutil.NoSuchProcess):
                            process.kill()


def main(stage: str, *flags: str) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the script hears it too, and decides
    dial = Dial(os.environ)
    match stage, flags:
        case "begin", (start,):
            begin(dial, float(start))
        case "meter", (start, script):
            keep_the_meter(dial, pipeline_of(dial), psutil.Process(int(script)), float(start))
        case "end", (code,):
            end(dial, int(code))
        case "fetch", _ if dial.device_type == "cuda":  # first, since it brings FlashAttention and tries it on a GPU
            if failure := run_stage(dial, stage, *flags):
                return failure
            compile_until_packed(dial, pipeline_of(dial).workspace)
        case "compile", ():
            return attempt(dial, compiling_command(dial), {}, None)
        case "pretrain", _ if dial.device_type == "cuda" and not pipeline_of(dial).chat.exists():
            with head_start("conversations"):
                return run_stage(dial, stage, *flags)
        case "conversations", ():
            follow_parent(os.getppid())
            with suppress(RunError, OSError):  # `sft` will name it
                pack_conversations_ahead(dial, parse_flags("sft", command_of(dial, "sft")[1:]))
        case _:
            return run_stage(dial, stage, *flags)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except RunError as error:
        print(printable(f"{error.label}: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
