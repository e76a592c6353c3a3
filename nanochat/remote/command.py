"""What a command fetches from the remote before it works, and sends after. Its work then meets only the disk."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanochat.remote.lease import Lease, LeaseLost
from nanochat.remote.logbook import fetch_logbook, logbook_followed
from nanochat.remote.prepared import FILES, fetch_tokenizer, rebuild_rows, send_or_compare
from nanochat.remote.run_copy import RunCopy
from nanochat.remote.store import Store, StoreAbsent
from nanochat.runtime.command_log import FOLDER
from nanochat.runtime.console import is_main_process, say
from nanochat.runtime.errors import RunError, UserError, require
from nanochat.runtime.output_dir import CONFIG, OutputDir

RETRY_SECONDS = 10
REPORT = "report.html"
STAGE_OF_VERB = {"data": "corpus", "tokenizer": "tokenizer", "pack": "rows"}


@contextmanager
def mirrored(verb: str, settings: Any, logged: AbstractContextManager[None]) -> Iterator[None]:
    """Around a verb or its Python call, on any rank. Fetching happens inside `logged`, since it is paid for."""
    with ExitStack() as stack:
        if not getattr(settings, "remote", None):
            stack.enter_context(logged)
            yield
            return
        store, workspace, run = Store(settings.remote), settings.dir, getattr(settings, "folder", None)
        inside = store.folder and store.folder.resolve().is_relative_to(workspace.resolve())
        require(not inside, f"--remote lies in {workspace}, and would vanish with it. Choose a folder on another disk.")
        workspace.mkdir(parents=True, exist_ok=True)
        if is_main_process():
            stack.enter_context(logbook_followed(store, workspace))
        stack.enter_context(logged)
        if run:
            settings.check_name()
            if is_main_process():
                stack.enter_context(holding(store, run, settings.overwrite))
        with warning_if_absent(), FileLock(workspace / ".remote.lock"):  # the first rank on a disk does the work
            fetch(store, verb, settings)
        yield
        if is_main_process():
            send(store, verb, settings)


@contextmanager
def warning_if_absent() -> Iterator[None]:
    try:
        yield
    except StoreAbsent as error:
        say(f"warning: {error} Going on with what is on this machine.")


def writing(run: Path) -> FileLock:
    return FileLock(run.with_name(f".{run.name}.lease.lock"), blocking=False)


@contextmanager
def holding(store: Store, run: Path, overwrite: bool) -> Iterator[None]:
    try:
        held = writing(run).acquire()
    except Timeout:
        raise UserError(f"Another process is working on {run}. Wait for it to end, or stop it first.") from None
    with held:
        lease: Lease | None
        try:
            lease = Lease.take(store, run)
        except StoreAbsent as error:
            # If nobody has taken the run since this machine had it, what is here is the latest. Each write checks.
            if overwrite or not (lease := Lease.last_held(store, run)):
                raise RunError(
                    f"{error} It may hold this run already, so none is begun without it. Check the network and the "
                    "credentials, and run the same command again."
                ) from None
        with lease.renewed(store):
            yield


def fetch(store: Store, verb: str, settings: Any) -> None:
    workspace, run = settings.dir, getattr(settings, "folder", None)
    fetch_logbook(store, workspace)
    if verb in ("tokenizer", "pack", "pretrain", "eval", "report"):
        fetch_tokenizer(store, workspace)
    wanted = inputs(settings)
    if run and not settings.overwrite:
        wanted[run.name] = True
    if verb == "report":
        wanted = dict.fromkeys(store.folders(), False)
    for name, with_saves in wanted.items():
        if name not in (*FILES, FOLDER) and name[0] != "." and not OutputDir(workspace / name, "run").is_running():
            RunCopy(store, workspace / name).fetch(with_saves)
    if verb == "pretrain" or getattr(settings, "suite", None) == "bpb":
        rebuild_rows(store, workspace)
    for stage in FILES if verb == "pretrain" else ():
        send_or_compare(store, workspace, stage, overwrite=False)


def inputs(settings: Any) -> dict[str, bool]:
    """The workspace's runs that a command reads, and whether it needs their saves."""
    runs = {}
    for name in ("model", "init", "state"):
        if path := getattr(settings, name, None):
            with suppress(ValueError, IndexError):  # it lies elsewhere
                runs[Path(path).resolve().relative_to(settings.dir.resolve()).parts[0]] = name == "state"
    if source := (getattr(settings, "branch", None) or "").partition(":")[0]:
        runs[Path(source).name or "."] = True
    return runs


def send(store: Store, verb: str, settings: Any) -> None:
    """A run's end and the report wait for the store, so that the machine can be given up after either."""
    workspace = settings.dir
    if run := getattr(settings, "folder", None):
        until_stored(RunCopy(store, run, Lease.last_held(store, run)).send)
    elif verb in STAGE_OF_VERB:
        with warning_if_absent():
            send_or_compare(store, workspace, STAGE_OF_VERB[verb], settings.overwrite)
    elif verb == "eval":
        with warning_if_absent():
            send_own_runs(store, workspace)
    elif verb == "report":
        until_stored(lambda: send_own_runs(store, workspace))
        with warning_if_absent():
            store.write(REPORT, (workspace / REPORT).read_bytes())


def send_own_runs(store: Store, workspace: Path) -> None:
    """Their scores, and what a crash left unsent. A run that is training sends its own."""
    for run in (config.parent for config in workspace.glob(f"*/{CONFIG}")):
        if (lease := Lease.last_held(store, run)) and not OutputDir(run, "run").is_running():
            with suppress(Timeout, LeaseLost), writing(run):
                RunCopy(store, run, lease).send()


def until_stored(work: Callable[[], None]) -> None:
    for attempt in count():
        try:
            return work()
        except LeaseLost:
            raise
        except RunError as error:
            if attempt % 30 == 0:
                say(f"warning: {error} The results are only on this machine. Waiting to send them; Ctrl-C gives up.")
        time.sleep(RETRY_SECONDS)
