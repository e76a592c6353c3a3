"""The logbook on the remote. Each entry has a name of its own, so all machines' entries add up to one receipt."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nanochat.remote.store import Store
from nanochat.runtime.command_log import FOLDER, entry_files
from nanochat.runtime.errors import RunError


def fetch_logbook(store: Store, workspace: Path) -> None:
    for name in store.keys(FOLDER):
        if not (workspace / FOLDER / name).exists():
            store.download(f"{FOLDER}/{name}", workspace / FOLDER / name)


def send_entry(store: Store, path: Path) -> None:
    """Unless the remote's is later: ours may be a copy from when its command still ran elsewhere."""
    ours, theirs = path.read_bytes(), store.read(f"{FOLDER}/{path.name}")
    if not theirs or json.loads(ours)["end"] > json.loads(theirs)["end"]:
        store.write(f"{FOLDER}/{path.name}", ours)
    elif ours != theirs:
        store.download(f"{FOLDER}/{path.name}", path)


@contextmanager
def logbook_followed(store: Store, workspace: Path) -> Iterator[None]:
    """A thread sends each entry as it changes, so that the time of a machine that vanishes is on the bill."""
    over, sent = threading.Event(), dict[Path, int]()

    def follow() -> None:
        is_last = False
        while not is_last:
            is_last = over.wait(0.5)
            with suppress(RunError):  # the store is away
                for path in reversed(entry_files(workspace)):
                    with suppress(OSError, ValueError, KeyError, TypeError):  # an entry that is gone or damaged
                        if sent.get(path) != (changed := path.stat().st_mtime_ns):
                            send_entry(store, path)
                            sent[path] = changed

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(30)
