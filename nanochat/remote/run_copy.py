"""A run's folder on the remote: how it is sent, and how it is fetched.

It has the layout that it has on the disk. Since a store cannot rename, each part counts only once its marker is
there, which is sent last: `state.json` for a save, `config.json` for a model and `done.json` for the run. What
cannot be written again from a save is never replaced in place, so `best/` has a folder for each step, as saves do.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nanochat.remote.lease import Lease
from nanochat.remote.store import Store
from nanochat.runtime.console import say
from nanochat.runtime.errors import UserError, require
from nanochat.runtime.files import atomic, remove
from nanochat.runtime.output_dir import CONFIG, DONE, OutputDir
from nanochat.runtime.saves import STATE, rank_file, read_save, save_name, saved_steps, steps_among

METRICS = "metrics.jsonl"
LOCAL_ONLY = "kernels.json"  # the next machine may be another kind


def marked_steps(keys: Iterable[str], folder: str, marker: str) -> list[int]:
    parts = (key.split("/") for key in keys)
    return steps_among(part[1] for part in parts if part[::2] == [folder, marker])


def is_one_nodes_share(save: Path) -> bool:
    """Of nodes without a shared disk, each holds only its own ranks' files."""
    with suppress(UserError):
        return 0 < len((record := read_save(save)).get("checksums", ())) < record["ranks"]
    return False


@dataclass(frozen=True)
class RunCopy:
    store: Store
    folder: Path
    lease: Lease | None = None  # which sending needs

    def key(self, path: Path) -> str:
        return path.relative_to(self.folder.parent).as_posix()

    def keys(self) -> list[str]:
        return self.store.keys(self.folder.name)

    def steps(self) -> list[int]:
        return marked_steps(self.keys(), "state", STATE)

    def save(self, step: int) -> Path:
        return self.folder / "state" / save_name(step)

    def whole_steps_here(self) -> list[int]:
        return [step for step in saved_steps(self.folder / "state") if not is_one_nodes_share(self.save(step))]

    def is_the_same_run(self) -> bool:
        """Its `config.json` has a random id, and never changes."""
        config = self.folder / CONFIG
        return config.exists() and self.store.read(self.key(config)) == config.read_bytes()

    # Fetching. It may be killed at any point, and begun again.

    def fetch(self, saves: bool = True) -> None:
        """Whatever the remote has that is further on than what is here."""
        keys, here = self.keys(), OutputDir(self.folder, "run")
        steps, known = marked_steps(keys, "state", STATE), self.is_the_same_run()
        if CONFIG not in keys or (not known and here.holds_work and not steps):
            return
        if not known:
            require(
                not here.holds_work,
                f"{self.store.url} holds another run named {self.folder.name} than {self.folder} does. "
                "Move that folder away to go on with the remote's, or choose another --name or --remote.",
            )
            remove(self.folder)
            self._download(self.folder / CONFIG)
        steps_here = self.whole_steps_here()
        ahead = not known or steps[-1:] > steps_here[-1:] or (DONE in keys and not here.finished)
        if ahead:
            say(f"Fetching {self.folder.name} from {self.store.url}.")
            for key in (key for key in keys if "/" not in key and key not in (CONFIG, DONE)):
                self._download(self.folder / key)
            if best := marked_steps(keys, "best", CONFIG):
                self._fetch_folder(f"best/{save_name(best[-1])}", self.folder / "best")
            else:
                remove(self.folder / "best")
        if f"model/{CONFIG}" in keys and (ahead or not (self.folder / "model").exists()):
            self._fetch_folder("model", self.folder / "model")
        for step in steps if saves else ():
            if step not in steps_here:
                self.fetch_save(step)
        if ahead and DONE in keys:
            self._download(self.folder / DONE)

    def fetch_save(self, step: int) -> None:
        self._fetch_folder(f"state/{save_name(step)}", self.save(step))

    def _download(self, path: Path) -> None:
        self.store.download(self.key(path), path)

    def _fetch_folder(self, source: str, target: Path) -> None:
        source, config = f"{self.folder.name}/{source}", target / CONFIG
        if not (config.exists() and self.store.read(f"{source}/{CONFIG}") == config.read_bytes()):
            with atomic(target) as partial:
                for name in self.store.keys(source):
                    self.store.download(f"{source}/{name}", partial / name)

    # Sending.

    def check_lease(self) -> None:
        assert self.lease is not None
        self.lease.check(self.store)

    def _upload(self, path: Path, key: str | None = None) -> None:
        self.store.upload(key or self.key(path), path, self.check_lease)

    def _delete(self, folder: str, marker: str) -> None:
        self.check_lease()
        self.store.delete_folder(f"{self.folder.name}/{folder}".rstrip("/"), marker)

    def send_settings(self) -> None:
        """A run that was begun anew here replaces the remote's."""
        if not self.is_the_same_run():
            self.check_lease()
            self.store.delete(self.key(self.folder / DONE))
            self._delete("", STATE)
            self._upload(self.folder / CONFIG)

    def send_parts(self, step: int, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._upload(rank_file(self.save(step), rank))

    def commit(self, step: int, record: bytes, kept: Callable[[list[int]], list[int]]) -> None:
        """Once all parts are there. Only then do older saves go, with the parts of those that never became whole."""
        self._upload(self.folder / METRICS)  # first, so that no save holds a step that the metrics lack
        self.check_lease()
        self.store.write(self.key(self.save(step) / STATE), record)
        keys = self.keys()
        keep = kept(marked_steps(keys, "state", STATE))
        for old in steps_among(key.split("/")[1] for key in keys if key.startswith("state/")):
            if old not in keep:
                self._delete(f"state/{save_name(old)}", STATE)

    def send_best(self) -> None:
        best, keep = self.folder / "best", None
        if best.exists():
            try:
                keep = json.loads((best / CONFIG).read_bytes())["training"]["steps"]
                if not self._send_model(best, f"best/{save_name(keep)}"):
                    return
            except FileNotFoundError:  # a better one is taking its place, and goes with the next save
                return
        elif not (self.folder / DONE).exists():
            return
        for old in steps_among(key.split("/")[1] for key in self.keys() if key.startswith("best/")):
            if old != keep:
                self._delete(f"best/{save_name(old)}", CONFIG)

    def _send_model(self, model: Path, target: str) -> bool:
        """Returns False if it was replaced meanwhile."""
        config, prefix = (model / CONFIG).read_bytes(), f"{self.folder.name}/{target}"
        if self.store.read(f"{prefix}/{CONFIG}") != config:
            self._delete(target, CONFIG)
            for file in model.iterdir():
                if file.name != CONFIG and file.is_file():
                    self._upload(file, f"{prefix}/{file.name}")
            if (model / CONFIG).read_bytes() != config:
                return False
            self._upload(model / CONFIG, f"{prefix}/{CONFIG}")
        return True

    def send(self) -> None:
        """All that the remote lacks, from one process, while nothing trains."""
        self.send_settings()
        self.send_best()
        steps, sent = saved_steps(self.folder / "state"), self.steps()
        for step in (step for step in reversed(self.whole_steps_here()) if step not in sent):
            self.send_parts(step, range(read_save(self.save(step))["ranks"]))
            all_sent = set(self.whole_steps_here()) <= {step, *self.steps()}
            self.commit(step, (self.save(step) / STATE).read_bytes(), (lambda _: steps) if all_sent else list)
        if (self.folder / "model" / CONFIG).exists():
            self._send_model(self.folder / "model", "model")
        results = [path for path in self.folder.glob("[!.]*.json*") if path.name not in (CONFIG, LOCAL_ONLY)]
        for path in sorted(results, key=lambda path: path.name == DONE):
            self._upload(path)
