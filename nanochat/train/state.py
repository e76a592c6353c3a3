"""Saving and loading the training state: master weights and moments. The data needs only the step.

    state/step_000500/state.json
                      rank_000.safetensors     keys: parameter/slot/first unit/units in all
                      rank_001.safetensors

Each rank writes the pieces that it owns. A key says which part of which parameter it holds, so any number of
ranks can load them. Training pauses only to copy the pieces to host memory; a thread writes them. The folder
gets its name when every rank's file is on disk, and only then is the older one deleted.
"""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanochat.checkpoint import save_tensors
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.errors import RunError, UserError, require
from nanochat.runtime.files import atomic, partial_path, publish, read_record, remove, write_record
from nanochat.runtime.world import World

VISIBLE_WITHIN = 15  # seconds that a network disk may take to show one node's file to another


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank_{rank:03}.safetensors"


def latest_save(states: Path) -> Path | None:
    saves = [save for save in states.glob("step_*") if save.name[5:].isdigit()]
    return max(saves, key=lambda save: int(save.name[5:]), default=None)


def prune_checkpoints(states: Path) -> None:
    """Delete all but the latest save: older ones, and what a killed process left half done."""
    latest = latest_save(states)
    for path in list(states.glob("*step_*")):
        if path != latest:
            remove(path)


def read_save(save: Path) -> dict[str, Any]:
    return read_record(save / "state.json", "state", "Restore it from a copy, or start afresh with --overwrite.")


@contextmanager
def open_pieces(save: Path) -> Iterator[dict[tuple[str, str, int], list[tuple[int, Any]]]]:
    """By parameter, slot and count of units: each stored piece's first unit, and its data, not yet read."""
    stored: dict[tuple[str, str, int], list[tuple[int, Any]]] = {}
    with ExitStack() as files:
        for path in (rank_file(save, rank) for rank in range(read_save(save)["ranks"])):
            try:
                file = files.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, FileNotFoundError) as error:
                raise UserError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                parameter, slot, first, units = key.split("/")
                stored.setdefault((parameter, slot, int(units)), []).append((int(first), file.get_slice(key)))
        yield stored


def check_state(save: Path, sizes: dict[str, int]) -> None:
    """That it opens, and is of a model whose parameters have these sizes."""
    with open_pieces(save) as stored:
        weights = {name: pieces for (name, slot, _), pieces in stored.items() if slot == "weights"}
        found = {name: sum(math.prod(data.get_shape()) for _, data in pieces) for name, pieces in weights.items()}
    require(found == sizes, f"{save} is the state of a model of another shape. Give that of --model's own run.")


def load_state(save: Path, optimizer: ShardedOptimizer, moments_only: bool = False) -> None:
    """Copy into this rank's pieces, from whichever files overlap them. Nothing is held twice."""
    with open_pieces(save) as stored:
        for piece in optimizer.pieces():
            if moments_only and piece.slot == "weights":
                continue
            filled = 0
            for first, source in stored.get((piece.parameter, piece.slot, piece.units), []):
                length, *unit = source.get_shape()
                start, stop = max(first, piece.first), min(first + length, piece.first + len(piece.tensor))
                if start < stop and tuple(unit) == piece.tensor.shape[1:]:
                    piece.tensor[start - piece.first : stop - piece.first] = source[start - first : stop - first]
                    filled += stop - start
            require(filled == len(piece.tensor), f"{save} is the state of a model of another shape.")
    optimizer.updates = read_save(save)["updates"]


class Saver:
    """Every rank must call `start` and `wait` at the same steps. `prune_checkpoints` the folder first."""

    def __init__(self, states: Path, world: World) -> None:
        self._states, self._world = states, world
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._committing: Future[None] | None = None
        self._give_up = threading.Event()

    def start(self, step: int, optimizer: ShardedOptimizer, **notes: Any) -> None:
        """The save before must have been waited for."""
        save = self._states / f"step_{step:06}"
        snapshot = {
            f"{piece.parameter}/{piece.slot}/{piece.first}/{piece.units}": piece.tensor.to("cpu", copy=True)
            for piece in optimizer.pieces()
        }
        record = {"step": step, "updates": optimizer.updates, "ranks": self._world.size, **notes}
        self._give_up.clear()
        self._writing = self._thread.submit(self._write, save, snapshot)
        if self._world.is_main:
            self._committing = self._thread.submit(self._commit, save, record)

    def _write(self, save: Path, snapshot: dict[str, Tensor]) -> None:
        # A finite loss does not prove that the update after it was finite.
        if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in snapshot.values()):
            raise RunError("the weights are no longer finite")
        with atomic(rank_file(partial_path(save), self._world.rank)) as path:
            save_tensors(snapshot, path)

    def _commit(self, save: Path, record: dict[str, Any]) -> None:
        partial = partial_path(save)
        while not all(rank_file(partial, rank).exists() for rank in range(self._world.size)):
            if self._give_up.wait(0.05):
                raise RunError(f"not every rank's file appeared in {partial}; all nodes must share that folder")
        write_record(partial / "state.json", "state", record)
        publish(partial, save)
        prune_checkpoints(self._states)

    def wait(self) -> str | None:
        """Finish the save under way, if any. Returns why it failed, and the one before then still stands."""
        if self._writing is None:
            return None
        writing, self._writing = self._writing, None
        failures = [failure for failure in self._world.on_all(lambda: reason(writing)) if failure]

        def settle() -> str | None:
            assert self._committing is not None
            deadline = time.monotonic() + (0 if failures else VISIBLE_WITHIN)
            while not self._committing.done() and time.monotonic() < deadline:
                time.sleep(0.01)
            self._give_up.set()
            failure = reason(self._committing)
            prune_checkpoints(self._states)
            return failures[0] if failures else failure

        return self._world.on_main(settle)

    def abandon(self) -> None:
        """On the way out after an error: a save that waits for a dead rank must not hold the process."""
        self._give_up.set()
        self._thread.shutdown()


def reason(work: Future[None]) -> str | None:
    error = work.exception()
    return None if error is None else str(error)
