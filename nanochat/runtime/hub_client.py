"""The only code that talks to the Hugging Face Hub about data sets. `hub.py` runs it as a child process.

A transfer that hangs inside a library cannot be interrupted from Python, but a process can be killed. The
parent writes one JSON request a line. We answer with any number of `{"received": bytes}` lines, as signs of
life, and then one `{"result": ...}` or `{"error": ..., "kind": ...}`.
"""

import errno
import json
import os
import queue
import sys
import threading
from typing import Any


def send(**message: Any) -> None:
    sys.stdout.write(json.dumps(message, default=str) + "\n")
    sys.stdout.flush()


class Heartbeat:
    """Stands in for the library's progress bar, over plain HTTP and over Xet alike."""

    def __init__(self, **options: Any) -> None:
        self.n, self.total = 0, options.get("total")

    def update(self, count: int) -> None:
        if count < 0:  # the library would start over for ever; our own attempts are counted
            raise ConnectionError("the download was cut short")
        self.n += count
        send(received=self.n)

    def update_transfer(self, count: int) -> None:
        send(received=self.n)  # Xet receives bytes long before it writes them

    def __enter__(self) -> "Heartbeat":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **options: None  # whatever else a bar can do is for show


def list_files(repo: str) -> dict[str, Any]:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api = HfApi()
    info = api.dataset_info(repo)
    files = []
    for index, entry in enumerate(api.list_repo_tree(repo, repo_type="dataset", revision=info.sha, recursive=True)):
        if isinstance(entry, RepoFile):
            files.append([entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id])
        if index % 500 == 0:
            send(received=0)
    subsets = info.card_data.get("configs") if info.card_data else None
    return {"commit": info.sha, "files": sorted(files), "subsets": subsets or []}


def download(repo: str, commit: str, name: str, cache: str, force: bool) -> str:
    from huggingface_hub import constants, hf_hub_download

    constants.DOWNLOAD_CHUNK_SIZE = 1 << 16  # at the usual 10 MB, a slow line would pass for a dead one
    bar: Any = Heartbeat
    return hf_hub_download(
        repo, name, repo_type="dataset", revision=commit, cache_dir=cache, force_download=force, tqdm_class=bar
    )


def describe(error: BaseException) -> dict[str, str]:
    """`kind` is "denied" or "hopeless" where another attempt would end the same way."""
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError

    while True:  # the library wraps the telling error in a general one
        if isinstance(error, RepositoryNotFoundError | HFValidationError):  # a gated data set is among these
            return {"error": type(error).__name__, "kind": "denied"}
        if isinstance(error, OfflineModeIsEnabled):
            return {"error": "HF_HUB_OFFLINE is set", "kind": "hopeless"}
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            return {"error": str(error), "kind": "hopeless"}
        if error.__cause__ is None:
            reason = str(error).strip().partition("\n")[0][:200]
            return {"error": f"{type(error).__name__}: {reason}", "kind": "passing"}
        error = error.__cause__


def serve() -> None:
    from huggingface_hub import HfApi  # noqa: F401  (the slow import is over before the parent starts its clock)

    requests: queue.Queue[str] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # the parent has ended, perhaps by `kill -9`: leave no download running

    threading.Thread(target=listen, daemon=True).start()
    send(result="ready")
    while True:
        action, arguments = json.loads(requests.get())
        try:
            send(result=list_files(**arguments) if action == "list" else download(**arguments))
        except Exception as error:
            send(**describe(error))


if __name__ == "__main__":
    serve()
