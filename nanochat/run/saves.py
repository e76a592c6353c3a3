"""What a run writes: its saves, from which it resumes, and its models.

A save holds master weights, moments and fp8's histories. The data needs only the step. Each rank writes the pieces
that it owns, to a file of its own. A key, `parameter/slot/first unit/units in all`, says which part of which parameter
it holds, so any number of ranks can load them.

Training pauses only to copy each rank's pieces to host memory; a thread writes them. The save gets its name when
every rank's file is on disk, and only then are older ones deleted.
"""

import hashlib
import json
import math
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanochat.checkpoint import WEIGHTS, ModelFolder, formula_of, save_model, save_tensors
from nanochat.model.config import build_model
from nanochat.model.layers import Transformer
from nanochat.model.lora import LearnedRows, merged
from nanochat.optim.sharded import ShardedOptimizer
from nanochat.runtime.console import Diverged, RunError, UserError, require, say
from nanochat.runtime.files import atomic, partial_path, publish, remove, write_text
from nanochat.runtime.workspace import kept_steps, prune_saves, rank_file, read_save, save_name, saved_steps, write_save
from nanochat.runtime.world import World
from nanochat.tokenizer.bpe import Tokenizer

OTHER_CODE = "Use the code that saved it, or begin a new run under another --name."
FP8_SLOTS = "amax", "misfits"
VISIBLE_WITHIN = 15  # seconds that a network disk may take to show one node's file to another
HAS_SAVED = ".has_saved"  # beside state/, so that the loss of that folder is noticed
RETRY_SECONDS = 10
DISK_IS_FULL = "No space left", "uota exceeded", "not enough space"  # as text, since it may come from another rank
ADAPTER = "adapter.safetensors"  # in the model folder of a LoRA run
WriteModel = Callable[[Path, dict[str, Tensor], dict[str, Any]], None]  # a folder, the weights, notes on the training


class Saver:
    """Every rank must call `start` and `wait` at the same steps."""

    def __init__(self, states: Path, world: World, keep: int = 1, decay_start: int = 0) -> None:
        self._states, self._world, self._keep, self.decay_start = states, world, keep, decay_start
        self.steps = world.on_main(lambda: saved_steps(states))  # the saves that are kept
        self.step = max(self.steps, default=0)  # of the newest, which may be under way; -1 if that has failed
        self._pinned: set[int] = set()  # saves to keep besides, since trouble came after them
        self._ranks_here = world.disk.gather(world.rank)
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._committing: Future[None] | None = None
        self._give_up = threading.Event()

    @property
    def busy(self) -> bool:
        """On this rank. While any is, `wait` would hold training up."""
        return any(work is not None and not work.done() for work in (self._writing, self._committing))

    def kept(self, steps: Iterable[int]) -> list[int]:
        steps = set(steps)
        return sorted({*kept_steps(steps, self._keep, self.decay_start), *steps & self._pinned})

    def pin(self, steps: set[int]) -> None:
        """An alarm's advice must outlast later saves, and above all that of the Ctrl-C with which one follows it."""
        if steps and self._world.any(not has_room_to_spare(self._states / save_name(max(steps))))[0]:
            say(f"warning: the disk has no room to go on keeping the save of step {max(steps)}.")
            steps = set()
        self._pinned = steps

    def resume(self, optimizer: ShardedOptimizer, last_step: int) -> dict[str, float]:
        """Loads the newest save, if there is one. Returns the seconds spent so far."""
        record: dict[str, Any] = {}
        if self.steps:
            save = self._states / save_name(self.step)
            record = self._world.on_main(lambda: read_save(save))
            self.step = int(record["step"])
            require(self.step <= last_step, f"{save} is past this run's end. Raise --num-iterations.")
            say(f"Resuming from step {self.step}.")
            self._world.on_each(lambda: load_state(save, optimizer))
        optimizer.publish_weights()
        return {key: record.get(key, 0.0) for key in ("training_seconds", "compile_seconds")}

    def start(
        self, step: int, optimizer: ShardedOptimizer, notes: Mapping[str, Any] = {}, in_use: Iterable[int] = ()
    ) -> None:
        """The save before must have been waited for. Those `in_use` are not deleted yet."""
        save, self.step = self._states / save_name(step), step
        record = {"step": step, "updates": optimizer.updates, "ranks": self._world.size, **notes}
        record["rules"] = rule_counts(optimizer)
        self._give_up.clear()
        part = rank_file(partial_path(save), self._world.rank)
        self._writing = self._thread.submit(write_part, part, copy_to_host(optimizer))
        if self._world.disk.is_main:
            keep = [*self.kept([*self.steps, step]), *in_use]
            self._committing = self._thread.submit(self._commit, save, record, keep)

    def _commit(self, save: Path, record: dict[str, Any], keep: list[int]) -> None:
        parts = [rank_file(partial_path(save), rank) for rank in self._ranks_here]
        while not all(part.exists() for part in parts):
            if self._give_up.wait(0.05):
                raise RunError(f"not every rank's file appeared in {parts[0].parent}; all nodes must share that folder")
        checksums = {part.name: stored_checksum(part) for part in parts}
        write_save(partial_path(save), record | {"decay_start": self.decay_start, "checksums": checksums})
        publish(partial_path(save), save)
        prune_saves(self._states, keep)
        write_text(self._states.with_name(HAS_SAVED), save.name)

    def wait(self) -> str | None:
        """Finish the save under way, if any. If it failed, returns what to tell the user."""
        if self._writing is None:
            return None
        writing, self._writing = self._writing, None
        failures = [failure for failure in self._world.on_all(lambda: reason(writing)) if failure]

        def settle() -> str | None:
            if self._committing is None:
                return None
            deadline = time.monotonic() + (0 if failures else VISIBLE_WITHIN)
            while not self._committing.done() and time.monotonic() < deadline:
                time.sleep(0.01)
            self._give_up.set()
            if failure := reason(self._committing):
                prune_saves(self._states, saved_steps(self._states))
            return failure

        failures += filter(None, self._world.on_all(settle))
        if not failures:
            self.steps = self.kept([*self.steps, self.step])
            return None
        lost, self.step = self.step, -1
        return f"Step {lost} was not saved: {failures[0]}. The save before it stands."

    def prune(self) -> None:
        """Once no save is in use any more."""
        self._world.on_each_disk(lambda: prune_saves(self._states, self.steps))

    def abandon(self) -> None:
        """On the way out after an error: a save that waits for a dead rank must not hold the process."""
        self._give_up.set()
        self._thread.shutdown()


def when_there_is_room(world: World, folder: Path, write: Callable[[], None]) -> None:
    """For what exists only in memory: a full disk is worth waiting for, until a signal says otherwise."""
    for attempt in count():
        try:
            return write()
        except RunError as error:
            if not any(words in str(error) for words in DISK_IS_FULL) or world.any(world.stop_signal is not None)[0]:
                raise
        if attempt % 30 == 0:
            say(f"warning: the disk of {folder.resolve()} is full. Waiting for room there; Ctrl-C gives up.")
        time.sleep(RETRY_SECONDS)


def has_room_to_spare(save: Path) -> bool:
    """For two more like it, and a model."""
    with suppress(OSError):
        return shutil.disk_usage(save).free > 3 * sum(file.stat().st_size for file in save.iterdir())
    return False


def reason(work: Future[None]) -> str | None:
    error = work.exception()
    return None if error is None else str(error)


def copy_to_host(optimizer: ShardedOptimizer) -> dict[str, Tensor]:
    return {
        f"{piece.parameter}/{piece.slot}/{piece.first}/{piece.units}": piece.tensor.to("cpu", copy=True)
        for piece in optimizer.pieces()
    }


def rule_counts(optimizer: ShardedOptimizer) -> dict[str, int]:
    """How many parameters each rule updates. Saves record it, since two rules may give their moments one name."""
    return dict(Counter(type(bucket.rule).__name__ for bucket in optimizer.buckets for _ in bucket.parameters))


def checksum(tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256()
    for key, tensor in tensors:
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_part(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    # A finite loss does not prove that the update after it was finite.
    if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors.values()):
        raise RunError("the weights are no longer finite")
    with atomic(path) as file:
        save_tensors(tensors, file, {"checksum": checksum((key, tensors[key]) for key in sorted(tensors)), **notes})


def open_part(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None


def stored_checksum(path: Path) -> str:
    with open_part(path) as file:
        return file.metadata()["checksum"]


def verify_save(save: Path, ranks: range | None = None) -> None:
    """Reads all of it, or the files of these `ranks`. Saves from before there were checksums are only opened."""
    record = read_save(save)

    def verify(path: Path) -> None:
        with open_part(path) as file:
            if "checksums" in record:
                found = checksum((key, file.get_tensor(key)) for key in sorted(file.keys()))
                require(
                    found == record["checksums"].get(path.name),
                    f"{path} is damaged: it does not match its checksum. Restore it from a copy.",
                )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(verify, (rank_file(save, rank) for rank in (range(record["ranks"]) if ranks is None else ranks))))


@contextmanager
def open_pieces(save: Path) -> Iterator[dict[tuple[str, str, int], list[tuple[int, Any]]]]:
    """By parameter, slot and count of units: each stored piece's first unit, and its data, not yet read."""
    stored: dict[tuple[str, str, int], list[tuple[int, Any]]] = {}
    with ExitStack() as files:
        for path in (rank_file(save, rank) for rank in range(read_save(save)["ranks"])):
            file = files.enter_context(open_part(path))
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                parameter, slot, first, units = key.split("/")
                stored.setdefault((parameter, slot, int(units)), []).append((int(first), file.get_slice(key)))
        yield stored


def check_state(save: Path, model: ModelFolder, has_begun: bool) -> None:
    """That it is whole, and holds this very model. A run that has begun from it is past asking."""
    verify_save(save)
    remedy = "Give the state and the model of one run, such as DIR/base/state and DIR/base/model, or no --state."
    with open_pieces(save) as stored, safe_open(model.path / WEIGHTS, framework="pt") as file:
        weights = {name: pieces for (name, slot, _), pieces in stored.items() if slot == "weights"}
        found = {name: sum(math.prod(data.get_shape()) for _, data in pieces) for name, pieces in weights.items()}
        sizes = {name: shape.numel() for name, shape in model.shapes().items()}
        require(found == sizes, f"{save} is the state of a model of another shape. {remedy}")
        if has_begun:
            return
        for name, pieces in weights.items():
            joined = torch.cat([data[:].flatten() for _, data in sorted(pieces, key=lambda piece: piece[0])])
            same = torch.equal(joined, file.get_tensor(name).flatten())
            require(same, f"{save} is not the state of {model.path}: their weights differ. {remedy}")


def require_same_training(save: Path, stored_names: set[str], optimizer: ShardedOptimizer) -> None:
    """The same flags do not prove that: the code of the model or of the optimizer may have been edited."""
    if odd := sorted(stored_names ^ {name for bucket in optimizer.buckets for name in bucket.parameters}):
        side = "the save" if odd[0] in stored_names else "this code's model"
        raise UserError(f"{save} is the state of another model: only {side} trains {odd[0]}. {OTHER_CODE}")
    now = rule_counts(optimizer)
    then = read_save(save).get("rules", now)
    told = [", ".join(f"{rule} for {number}" for rule, number in sorted(rules.items())) for rules in (then, now)]
    require(
        then == now,
        f"{save} is the state of another optimizer: {told[0]} parameters, where this code has {told[1]}. {OTHER_CODE}",
    )


def load_state(save: Path, optimizer: ShardedOptimizer, moments_only: bool = False) -> None:
    """Copy into this rank's pieces, from whichever files overlap them. Nothing is held twice."""
    with open_pieces(save) as stored:
        require_same_training(save, {name for name, slot, _ in stored if slot == "weights"}, optimizer)
        for piece in optimizer.pieces():
            if moments_only and piece.slot in ("weights", *FP8_SLOTS):
                continue
            if piece.slot in FP8_SLOTS and (piece.parameter, piece.slot, piece.units) not in stored:
                continue  # the run has not kept it so far, as on a machine without fp8: it starts empty
            filled = 0
            for first, source in stored.get((piece.parameter, piece.slot, piece.units), []):
                length, *unit = source.get_shape()
                start, stop = max(first, piece.first), min(first + length, piece.first + len(piece.tensor))
                if start < stop and tuple(unit) == piece.tensor.shape[1:]:
                    piece.tensor[start - piece.first : stop - piece.first] = source[start - first : stop - first]
                    filled += stop - start
            lacking = f"{save} has the {piece.slot} of {piece.parameter} in another shape, or not at all."
            require(filled == len(piece.tensor), f"{lacking} {OTHER_CODE}")
    optimizer.updates = read_save(save)["updates"]


def model_writer(model: Transformer, tokenizer: Tokenizer, notes: dict[str, Any], adapted: Path | None) -> WriteModel:
    """`notes` go with each of the run's models. `adapted` is the model that a LoRA run began with."""
    formula = formula_of(model.config)  # now, and not in the thread that writes a model

    def write(folder: Path, weights: dict[str, Tensor], progress: dict[str, Any]) -> None:
        written = partial(write_with_adapter, model, weights, adapted) if adapted else weights
        save_model(folder, model.config, written, tokenizer, progress | notes, formula)

    return write


def write_with_adapter(model: Transformer, weights: dict[str, Tensor], base: Path, folder: Path) -> None:
    """A LoRA run's adapter, and the merged weights. Those need not fit in memory, and safetensors would want them all
    at once, so we write its format ourselves: see `TensorFile`."""
    adapter = {name: weight for name, weight in weights.items() if ".adapter." in name}
    if learned := [each for each in model.modules() if isinstance(each, LearnedRows)]:
        adapter["tokens"] = learned[0].tokens.cpu()
    write_part(folder / ADAPTER, adapter, base=base.as_posix())
    with torch.device("meta"):
        places = dict(build_model(model.config).named_parameters())
    header, end = {}, 0
    for name in sorted(places):
        start, end = end, end + places[name].nbytes
        header[name] = {"dtype": "F32", "shape": places[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with (folder / WEIGHTS).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            file.write(merged(model, weights, name).numpy().tobytes())


class RunModels:
    """`model/`, also when the run stops early, and `best/` if the last was not the best.

    Every rank must make the same calls, since the weights are spread over them.
    """

    def __init__(
        self, folder: Path, world: World, optimizer: ShardedOptimizer, write: WriteModel, steps: int, keeps_best: bool
    ) -> None:
        self.folder, self.world, self.optimizer, self.write = folder, world, optimizer, write
        self.steps = steps  # that the run is to take
        self.keeps_best = keeps_best
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._best = self.world.on_main(self._stored_best)

    def _stored_best(self) -> dict[str, Any]:
        with suppress(UserError):  # there is none, or it is damaged
            return ModelFolder.open(self.folder / "best").training
        return {}

    def save(self, step: int) -> None:
        weights = self.optimizer.master_weights()
        notes = {"steps": step} | ({"unfinished": True, "planned_steps": self.steps} if step < self.steps else {})

        def write() -> None:
            if not all(weight.isfinite().all() for weight in weights.values()):
                raise Diverged("The last update left weights that are not finite.")
            try:
                self.write(self.folder / "model", weights, notes)
            except OSError as error:
                raise RunError(f"Could not write {self.folder / 'model'}: {error}.") from None

        self.world.on_main(write)

    def offer(self, step: int, figures: dict[str, Any]) -> None:
        """After an evaluation. If this is the best model so far, a thread writes it while training goes on."""
        is_best = figures.get("val_bpb", math.inf) < self._best.get("val_bpb", math.inf)
        if self.keeps_best and is_best and step < self.steps:
            self.wait()
            self._best, weights = {"steps": step, "val_bpb": figures["val_bpb"]}, self.optimizer.master_weights()
            if self.world.is_main:
                self._writing = self._thread.submit(self.write, self.folder / "best", weights, self._best)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None and (error := writing.exception()):
            say(f"warning: the best model so far was not kept: {error}")

    def conclude(self, final: dict[str, Any]) -> dict[str, Any]:
        """Given the last evaluation's figures. Returns those of `best/`, or deletes it if the last is as good."""

        def judge() -> dict[str, Any]:
            self.wait()
            if not (best := self._stored_best()) or "val_bpb" not in final:
                return {}
            if final["val_bpb"] <= best["val_bpb"]:
                remove(self.folder / "best")
                return {}
            say(
                f"The last model is not the best: it has {final['val_bpb']:.4f} bits per byte, and step "
                f"{best['steps']} had {best['val_bpb']:.4f}. That model is kept in {self.folder / 'best'}."
            )
            return {"best_val_bpb": best["val_bpb"], "best_step": best["steps"]}

        return self.world.on_main(judge)
