"""What a command fetches from the remote before it works, and sends after. Its work then meets only the disk.

No work begins until the store has answered: what could not be read may be a paid run.
"""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanochat.remote.lease import Lease, LeaseLost, NotOurs, look_into
from nanochat.remote.run_copy import RunCopy
from nanochat.remote.store import Store, StoreFailed, StoreRefused, allowed_seconds, every, until_stored
from nanochat.runtime.console import UserError, flag, is_main_process, require, say
from nanochat.runtime.files import OPENINGS, atomic, write_text
from nanochat.runtime.logbook import LOGBOOK, entry_files
from nanochat.runtime.workspace import CONFIG, DONE, OutputDir

REPORT = "report.html"
STAGE_OF_VERB = {"data": "corpus", "tokenizer": "tokenizer", "pack": "rows"}


@contextmanager
def mirrored(verb: str, settings: Any, logged: AbstractContextManager[None]) -> Iterator[None]:
    """Around a verb or call that has a remote, on any rank. Fetching happens inside `logged`, since it is paid for."""
    with ExitStack() as stack:
        workspace, run = settings.dir, getattr(settings, "folder", None)
        store, patience = open_store(settings.remote, workspace), allowed_seconds(settings)
        if run:
            settings.check_name()
        with before_any_work():
            if is_main_process() and verb != "report":
                store.try_out()
            if is_main_process():
                stack.enter_context(logbook_followed(store, workspace))
            stack.enter_context(logged)
            if run and is_main_process():
                look_into(store, run.name, "run")
                stack.enter_context(holding(store, run))
            with FileLock(workspace / ".remote.lock"):  # the first rank on a disk does the work
                fetch(store, verb, settings)
        yield
        if is_main_process():
            until_stored(store, patience, lambda: send(store, verb, settings))


def open_store(url: str, workspace: Path) -> Store:
    store = Store(url)
    inside = store.folder and store.folder.resolve().is_relative_to(workspace.resolve())
    require(not inside, f"--remote lies in {workspace}, and would vanish with it. Choose a folder on another disk.")
    workspace.mkdir(parents=True, exist_ok=True)
    return store


@contextmanager
def before_any_work() -> Iterator[None]:
    try:
        yield
    except StoreRefused:
        raise
    except StoreFailed as error:
        raise StoreFailed(
            f"{error} It may hold work that is paid for, so none is begun without it. Run the same command again "
            "when it answers, or go on without the remote."
        ) from None


def writing(run: Path) -> FileLock:
    return FileLock(run.with_name(f".{run.name}.lease.lock"), blocking=False)


@contextmanager
def holding(store: Store, run: Path) -> Iterator[None]:
    try:
        held = writing(run).acquire()
    except Timeout:
        raise UserError(f"Another process is working on {run}. Wait for it to end, or stop it first.") from None
    with held, Lease.take(store, run).renewed(store):
        yield


def fetch(store: Store, verb: str, settings: Any) -> None:
    workspace, run = settings.dir, getattr(settings, "folder", None)
    fetch_logbook(store, workspace)
    if verb in STAGE_OF_VERB:
        look_into(store, STAGE_OF_VERB[verb], STAGE_OF_VERB[verb])
    if verb == "data" and not settings.overwrite:
        fetch_corpus_settings(store, workspace)
    if verb in ("tokenizer", "pack", "pretrain", "eval", "report"):
        fetch_tokenizer(store, workspace)
    needs_saves = dict.fromkeys(store.folders(), False) if verb == "report" else inputs(settings)
    for name, with_saves in needs_saves.items():
        if name not in (*FILES, LOGBOOK) and name[0] != "." and not OutputDir(workspace / name, "run").is_running():
            with suppress(NotOurs):
                RunCopy(store, workspace / name).fetch(with_saves)
    if run and not settings.overwrite and not OutputDir(run, "run").is_running():
        copy = RunCopy(store, run)
        copy.fetch(saves=not copy.there()[0].finished)
    if verb == "pretrain" or getattr(settings, "suite", None) == "bpb":
        rebuild_rows(store, workspace)
    if verb == "pretrain":
        for stage in FILES:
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
    """A command ends only when the store has its results, so that the machine can be given up after any."""
    workspace = settings.dir
    if run := getattr(settings, "folder", None):
        RunCopy(store, run, Lease.last_held(store, run)).send()
    elif verb in STAGE_OF_VERB:
        send_or_compare(store, workspace, STAGE_OF_VERB[verb], settings.overwrite)
    elif verb in ("eval", "report"):
        send_own_runs(store, workspace)
    if verb == "report":
        send_report(store, workspace)


def send_own_runs(store: Store, workspace: Path) -> None:
    """Their scores, and what a crash left unsent. A run that is training sends its own."""
    for run in (config.parent for config in workspace.glob(f"*/{CONFIG}")):
        if (lease := Lease.last_held(store, run)) and not OutputDir(run, "run").is_running():
            with suppress(Timeout, LeaseLost), writing(run):
                RunCopy(store, run, lease).send()


def send_report(store: Store, workspace: Path) -> None:
    """Any copy of the workspace can write it again, so it is worth no wait."""
    try:
        if store.exists(REPORT) and not re.search(OPENINGS["report"].encode(), store.read(REPORT)):
            say(f"{store.url}/{REPORT} is not a report of ours, and stays as it is.")
        else:
            store.write(REPORT, (workspace / REPORT).read_bytes())
    except StoreFailed as error:
        say(f"The report is only on this machine. {error}")


# The corpus, the tokenizer and the rows. Of the two large ones the remote holds only the settings and checksums.
#
# A new machine makes them again from those, and checks that it got the same.

VOCABULARY = "vocabulary.json"
FILES = {"corpus": (CONFIG, DONE), "tokenizer": (CONFIG, VOCABULARY, DONE), "rows": (CONFIG, DONE)}


def stored(store: Store, stage: str) -> dict[str, bytes]:
    """Empty unless it is finished there."""
    sizes, _ = look_into(store, stage, stage)
    if not all(name in sizes for name in FILES[stage]):
        return {}
    return {name: store.read(f"{stage}/{name}") for name in FILES[stage]}


def content(files: dict[str, bytes]) -> dict[str, Any]:
    """What two machines must agree on. Rows that an early release packed have sizes, and no checksums."""
    done = json.loads(files[DONE])
    found = {
        "text": done.get("plan", {}).get("fingerprint"),
        "tokens": json.loads(files.get(VOCABULARY, "{}")).get("tokens"),
        "sizes": done.get("files"),
        "checksums": done.get("checksums") if "files" in done else None,
    }
    return {key: value for key, value in found.items() if value}


def send_or_compare(store: Store, workspace: Path, stage: str, overwrite: bool) -> None:
    if not OutputDir(workspace / stage, stage).finished:
        return
    ours, theirs = {name: (workspace / stage / name).read_bytes() for name in FILES[stage]}, stored(store, stage)
    if theirs and not overwrite:
        here, there = content(ours), content(theirs)
        require(
            all(here[key] == there[key] for key in here.keys() & there.keys()),
            f"{workspace / stage} is not the same as that of {store.url}. Delete it and use the first machine's "
            "flags, source and version of nanochat, or choose another --remote. To replace the remote's, "
            f"which its runs then cannot resume on, make the {stage} with --overwrite.",
        )
        return
    if theirs:
        store.delete(f"{stage}/{DONE}")
    for name, data in ours.items():  # config.json first, and done.json last
        store.write(f"{stage}/{name}", data)


def fetch_tokenizer(store: Store, workspace: Path) -> None:
    stage = OutputDir(workspace / "tokenizer", "tokenizer")
    if not (stage.holds_work or stage.is_running()) and (files := stored(store, "tokenizer")):
        with atomic(stage.folder) as partial:
            partial.mkdir()
            for name, data in files.items():
                (partial / name).write_bytes(data)


def fetch_corpus_settings(store: Store, workspace: Path) -> None:
    """`data` then finds the corpus begun, and makes it from the same files and with the same split."""
    if not (workspace / "corpus").exists() and (files := stored(store, "corpus")):
        write_text(workspace / "corpus" / CONFIG, files[CONFIG].decode())


def rebuild_rows(store: Store, workspace: Path) -> None:
    if OutputDir(workspace / "rows", "rows").finished or not (corpus := stored(store, "corpus")):
        return
    from nanochat.data.pack import pack_corpus
    from nanochat.ingest.corpus import Corpus
    from nanochat.ingest.gather import DataSettings, make_corpus
    from nanochat.tokenizer.bpe import Tokenizer

    if not OutputDir(workspace / "corpus", "corpus").finished:
        say(f"Making the corpus again, by the settings in {store.url}.")
        fetch_corpus_settings(store, workspace)
        flags = json.loads(corpus[CONFIG])["settings"]
        given = {each.name: value for each in fields(DataSettings) if (value := flags.get(flag(each.name)))}
        make_corpus(DataSettings(dir=workspace, **given))
    send_or_compare(store, workspace, "corpus", overwrite=False)
    tokenizer = workspace / "tokenizer"
    if (rows := stored(store, "rows")) and (tokenizer / VOCABULARY).exists():
        flags = json.loads(rows[CONFIG])["settings"]
        if flags["tokenizer"] == Tokenizer.load(tokenizer).fingerprint:  # else --init packs them, with its own
            context, crop = flags["--max-seq-len"], flags["--crop"]
            pack_corpus(Corpus.open(workspace), workspace / "rows", tokenizer, context, crop, overwrite=False)
            send_or_compare(store, workspace, "rows", overwrite=False)


# The logbook on the remote. Each entry has a name of its own, so all machines' entries add up to one receipt.

is_entry = re.compile(r"\d{8}-\d{6}-\w+-[0-9a-f]{6}\.json").fullmatch


def fetch_logbook(store: Store, workspace: Path) -> None:
    for name in filter(is_entry, store.sizes(LOGBOOK)):
        if not (workspace / LOGBOOK / name).exists():
            store.download(f"{LOGBOOK}/{name}", workspace / LOGBOOK / name)


def send_entry(store: Store, path: Path, is_there: bool) -> None:
    """Unless the remote's is later: ours may be a copy from when its command still ran elsewhere."""
    key, ours = f"{LOGBOOK}/{path.name}", path.read_bytes()
    theirs = store.read(key) if is_there else None
    if not theirs or json.loads(ours)["end"] > json.loads(theirs)["end"]:
        store.write(key, ours)
    elif ours != theirs:
        store.download(key, path)


def logbook_followed(store: Store, workspace: Path) -> AbstractContextManager[None]:
    """A thread sends each entry as it changes, so that the time of a machine that vanishes is on the bill."""
    sent: dict[Path, int] = {}

    def send_changes(is_last: bool) -> None:
        there = None
        for path in reversed(entry_files(workspace)):
            with suppress(OSError, ValueError, KeyError, TypeError):  # an entry that is gone or damaged
                if is_entry(path.name) and sent.get(path) != (changed := path.stat().st_mtime_ns):
                    there = there or store.sizes(LOGBOOK)
                    send_entry(store, path, path.name in there)
                    sent[path] = changed

    return every(0.5, send_changes)
