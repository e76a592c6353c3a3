"""Files of a Hugging Face data set, on disk and known to be right.

The Hub's listing gives each file's checksum. A file counts as downloaded only when its bytes have that
checksum, so the same test finds a transfer that was cut short, one that was damaged, and a cache that has
rotted. The listing is kept beside the files, so that what was fetched once needs no network.
"""

import hashlib
import json
import os
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from nanochat.runtime import hub_client
from nanochat.runtime.console import progress, say, size
from nanochat.runtime.errors import RunError, UserError, require
from nanochat.runtime.files import file_sha256, write_text

PARALLEL_DOWNLOADS = 8
STALL_SECONDS = 30.0  # an attempt that receives nothing for this long is ended
PAUSES = (1.0, 3.0, 9.0)  # seconds between attempts, of which there is one more
XET_ATTEMPTS = 2  # later ones use plain HTTP, which passes firewalls that stop the Hub's Xet protocol


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    name: str
    size: int
    checksum: str  # SHA-256 of a large file; git's SHA-1 of a small one

    def is_at(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        if len(self.checksum) == 64:
            return file_sha256(path) == self.checksum
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % self.size))
        return digest.hexdigest() == self.checksum


@dataclass(frozen=True)
class Listing:
    files: list[HubFile]  # sorted by name
    subsets: list[dict[str, Any]]  # `configs` in the data set's card


def dataset_files(repo: str, pattern: str) -> list[Path]:
    """Verified local copies of the files that match a glob such as "data/train-*.parquet", sorted by name."""
    cache = _default_cache()
    if remembered := _remembered_listing(repo):
        copies = [_find(file, cache) for file in remembered.files if matches(file.name, pattern)]
        if copies and all(copies):
            return [copy for copy in copies if copy]
    files = [file for file in list_dataset(repo).files if matches(file.name, pattern)]
    if not files:
        raise RunError(f"The data set {repo} has no file like {pattern}. Its layout may have changed.")
    return list(download(files, cache))


def matches(name: str, pattern: str) -> bool:
    """Globs as data set cards write them: `*` stays within a folder, and `**` does not."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/?|\*|\?|\[[\w-]+\])", pattern.removeprefix("./"))
    expression = "".join(wildcards.get(part, part) if i % 2 else re.escape(part) for i, part in enumerate(parts))
    return re.fullmatch(expression, name) is not None


def list_dataset(repo: str) -> Listing:
    note = _listing_path(repo)
    with closing(_Connection()) as connection:
        answer = connection.persist(f"the list of files of {repo}", lambda: connection.ask("list", repo=repo))
    with suppress(OSError):  # a cache that cannot be written costs only the offline use
        note.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(note.with_suffix(".lock")):
            write_text(note, json.dumps(answer))
    return _listing(repo, answer)


def download(files: Sequence[HubFile], cache: Path) -> Generator[Path, None, None]:
    """Yields each file's verified copy, in order, while the next ones arrive. Close it to stop them."""
    connections = [_Connection() for _ in range(PARALLEL_DOWNLOADS)]
    idle: queue.LifoQueue[_Connection] = queue.LifoQueue()
    for connection in connections:
        idle.put(connection)
    received = dict.fromkeys(files, 0)

    def fetch(file: HubFile) -> Path:
        connection = idle.get()
        try:
            connection.on_progress = lambda count: received.update({file: count})
            path = _fetch(file, cache, connection)
            received[file] = file.size
            return path
        finally:
            idle.put(connection)

    if not files:
        return
    total = size(sum(file.size for file in files))
    pool = ThreadPoolExecutor(len(connections))
    try:
        with progress(f"Downloading {files[0].repo}", len(files)) as show:
            for index, future in enumerate([pool.submit(fetch, file) for file in files]):
                while not wait([future], timeout=0.5).done:
                    show(index, f"{size(sum(received.values()))} of {total}")
                path = future.result()
                show(index + 1, f"{size(sum(received.values()))} of {total}")
                yield path
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for connection in connections:
            connection.close()
        pool.shutdown()


def _fetch(file: HubFile, cache: Path, connection: "_Connection") -> Path:
    folder = _repo_folder(file.repo, cache)
    damaged = False

    def attempt() -> Path:
        nonlocal damaged
        for leftover in (folder / "blobs").glob(f"{file.checksum}*.incomplete"):  # of a killed attempt
            leftover.unlink(missing_ok=True)
        request = {"repo": file.repo, "commit": file.commit, "name": file.name, "cache": str(cache)}
        path = Path(connection.ask("download", **request, force=damaged))
        if file.is_at(path):
            return path
        damaged = True
        for copy in (path.resolve(), path):
            copy.unlink(missing_ok=True)
        raise _Failed("its checksum is wrong")

    (folder / "nanochat").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "nanochat" / f"{file.checksum}.lock"):  # one rank downloads; the rest find its copy
        return _find(file, cache) or connection.persist(f"{file.name} of {file.repo}", attempt)


def _find(file: HubFile, cache: Path) -> Path | None:
    snapshots = sorted((_repo_folder(file.repo, cache) / "snapshots").glob("*"))
    return next((folder / file.name for folder in snapshots if file.is_at(folder / file.name)), None)


def _default_cache() -> Path:
    """Where the Hub's own libraries keep files. They would say, but they read the settings only once."""
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser()


def _repo_folder(repo: str, cache: Path) -> Path:
    require(re.fullmatch(r"([\w.-]+/)?[\w.-]+", repo), f"{repo!r} is no data set's name. Write it as OWNER/NAME.")
    return cache / f"datasets--{repo.replace('/', '--')}"


def _listing_path(repo: str) -> Path:
    return _repo_folder(repo, _default_cache()) / "nanochat" / "listing-v1.json"


def _listing(repo: str, answer: dict[str, Any]) -> Listing:
    return Listing([HubFile(repo, answer["commit"], *entry) for entry in answer["files"]], answer["subsets"])


def _remembered_listing(repo: str) -> Listing | None:
    try:
        return _listing(repo, json.loads(_listing_path(repo).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None


class _Failed(Exception):
    """One attempt went wrong, and another may not."""


class _Connection:
    """A `hub_client` process, started when it is first needed and replaced after any failure."""

    def __init__(self) -> None:
        self.on_progress: Callable[[int], None] = lambda count: None
        self._process: subprocess.Popen[bytes] | None = None
        self._answers: queue.Queue[dict[str, Any]] = queue.Queue()
        self._closed = threading.Event()
        self._use_xet = True

    def persist(self, what: str, attempt: Callable[[], Any]) -> Any:
        for number, pause in enumerate([*PAUSES, None], start=1):
            try:
                return attempt()
            except _Failed as failure:
                reason = str(failure).rstrip(".")
            self._stop()
            self._use_xet &= number < XET_ATTEMPTS
            if pause is None or self._closed.is_set():
                break
            say(f"Rollout {number} of {len(PAUSES) + 1} to download {what} failed: {reason}. Trying again.")
            if self._closed.wait(pause):
                break
        raise RunError(f"Could not download {what}: {reason}. Check the network and run the same command again.")

    def ask(self, action: str, **arguments: Any) -> Any:
        process = self._process or self._start()
        assert process.stdin
        with suppress(OSError, ValueError):  # a dead process says so among its answers
            process.stdin.write(json.dumps([action, arguments]).encode() + b"\n")
            process.stdin.flush()
        answer = self._answer(STALL_SECONDS)
        if answer.get("kind") == "denied":
            raise UserError(
                f"The Hub has no data set {arguments['repo']} that you may read ({answer['error']}). "
                "Check the name. If it is private or gated, get access on its page and set HF_TOKEN."
            )
        if answer.get("kind") == "hopeless":
            raise RunError(f"Cannot download {arguments['repo']}: {answer['error']}. Mend that and run again.")
        if "error" in answer:
            raise _Failed(answer["error"])
        return answer["result"]

    def close(self) -> None:
        self._closed.set()
        self._stop()

    def _start(self) -> "subprocess.Popen[bytes]":
        settings = os.environ | ({} if self._use_xet else {"HF_HUB_DISABLE_XET": "1"})
        command, pipe = [sys.executable, "-P", hub_client.__file__], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=settings)
        self._process, self._answers = process, queue.Queue()
        threading.Thread(target=_relay, args=(process, self._answers), daemon=True).start()
        if self._closed.is_set():  # by another thread, a moment ago
            self._stop()
        if "error" in self._answer(120):  # an import from a cold network disk is slow
            raise _Failed("huggingface_hub did not start; run runs/setup.sh to install it")
        return process

    def _answer(self, patience: float) -> dict[str, Any]:
        try:
            while "received" in (answer := self._answers.get(timeout=patience)):
                self.on_progress(answer["received"])
        except queue.Empty:
            raise _Failed(f"nothing arrived for {patience:g} s") from None
        return answer

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()


def _relay(process: "subprocess.Popen[bytes]", answers: "queue.Queue[dict[str, Any]]") -> None:
    assert process.stdout
    with suppress(OSError), process:  # closes the pipes
        for line in process.stdout:
            with suppress(ValueError):  # a library's own chatter
                answers.put(dict(json.loads(line)))
    answers.put({"error": "the download process ended"})
