"""All that a workspace says about itself: its logbook, and each run's settings, curves, scores and ancestors.

A name can be used again, so a command belongs to a run by the run's id, and a score or a child to a model by the
model's fingerprint. Reading writes nothing and takes no lock, so a run may be under way. And a report is most wanted
after something went wrong, so a file that cannot be read becomes a remark on the page.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, PositiveInt, ValidationError
from pydantic.dataclasses import dataclass

from nanochat.costs.quotes import gpt2
from nanochat.runtime.console import UserError, first_line
from nanochat.runtime.files import read_record, record_kind
from nanochat.runtime.logbook import HEARTBEAT_SECONDS, SCRIPT, entry_files
from nanochat.runtime.workspace import CONFIG, DONE, METRICS, parse_metrics

Curve = list[tuple[float, float]]  # (step, value)
SILENT_SECONDS = 6 * HEARTBEAT_SECONDS  # a running command that has been quiet so long is dead
STAGES = {"pretrain": "Pretraining", "sft": "Supervised fine-tuning", "rl": "Reinforcement learning", "dpo": "DPO"}
SCORES = {
    "val_bpb": "validation bits per byte",
    "val_reward": "held-out reward",
    "val_accuracy": "held-out preference accuracy",
    "answers_bpb": "bits per byte of CORE's right answers",
    "core": "CORE",
    "chatcore": "ChatCORE",
}


@dataclass(eq=False)
class Command:
    verb: str
    start: Annotated[float, Field(ge=0, lt=2**34)]  # seconds since 1970
    end: Annotated[float, Field(ge=0, lt=2**34)]
    flags: tuple[str, ...] = ()
    part_of: str = ""
    outcome: str = "finished"  # or stopped, failed, refused, running, killed
    run: str = ""  # the folder that it trained or scored
    run_id: str | None = None
    steps: int = 0
    epoch_steps: FiniteFloat = 0
    ranks: PositiveInt = 1
    nodes: PositiveInt = 1
    device: str | None = "cpu"
    gpu: str = ""
    has_gpus: bool = False  # the machine had some, used or not
    cpu: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    commit: str = ""
    dirty: bool = False

    def __post_init__(self) -> None:
        self.seconds = max(0.0, self.end - self.start)  # the clock may have been set back meanwhile
        if self.outcome == "running" and time.time() - self.end > SILENT_SECONDS:
            self.outcome = "killed"
        pairs = (word.split("=", 1) if "=" in word else (word, after) for word, after in pairwise([*self.flags, ""]))
        self.values = {name.replace("_", "-"): value for name, value in pairs}  # the word after each flag

    @property
    def hardware(self) -> str:
        kind = {"cuda": self.gpu or "GPU", "mps": "Apple's GPU"}.get(self.device or "", "CPU")
        ranks = kind if self.ranks == 1 else f"{self.ranks} × {kind}"
        return f"{ranks} on {self.nodes} nodes" if self.nodes > 1 else ranks


@dataclass
class ReportedTask:
    accuracy: FiniteFloat
    stderr: FiniteFloat | None = None
    baseline: FiniteFloat | None = None
    examples: int = 0


@dataclass
class ReportedScore:
    value: FiniteFloat
    stderr: FiniteFloat | None
    tasks: dict[str, ReportedTask]  # of CORE
    whole: bool  # every example of every task
    step: int
    source: str  # a file's name, or "training"


@dataclass(eq=False)
class StoredRun:
    """The fields are those of its config.json. A parent's also has the name and the step that it had then."""

    name: str
    step: int = 0
    id: str = ""
    stage: str = "run"
    recipe: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    sources: str | list[str] = ""
    parent: "StoredRun | None" = None

    def __post_init__(self) -> None:
        self.start = self.settings.get("--model") or self.settings.get("--init")  # a fingerprint
        self.folder, self.fingerprint, self.model_step, self.finished = Path(self.name), "", 0, False
        self.fate = ""  # of an ancestor whose model is not here now
        self.lines: list[dict[str, Any]] = []
        self.commands: list[Command] = []  # that trained it; not those of an earlier run that it overwrote
        self.scores: dict[str, ReportedScore] = {}
        self.chat_tasks: dict[str, ReportedTask] = {}

    def curve(self, key: str) -> Curve:
        return [(line["step"], line[key]) for line in self.lines if is_number(line.get(key))]

    def having(self, key: str) -> list[dict[str, Any]]:
        return [line for line in self.lines if key in line]

    def last(self, key: str) -> float:
        return next((value for _, value in reversed(self.curve(key))), 0.0)

    def number(self, flag: str) -> float:
        return self.settings[flag] if is_number(self.settings.get(flag)) else 0

    @property
    def lineage(self) -> list["StoredRun"]:
        return [*self.parent.lineage, self] if self.parent else [self]


def is_number(value: Any) -> bool:
    """Not NaN or infinite, nor so large that the arithmetic of an axis would overflow."""
    return type(value) in (int, float) and abs(value) < 1e30


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problems: list[str] = []
        self.commands: list[Command] = []
        for path in entry_files(folder):
            with self.tolerating(path):
                command = Command(**read_record(path, "logbook", "Its time is missing from the bill."))
                if command.verb != SCRIPT:  # its stages have entries of their own
                    self.commands.append(command)
        self.commands.sort(key=lambda command: command.start)
        places = [path for path in sorted(folder.glob("[!.]*")) if is_run(path)]
        self.runs = sorted(map(self._read_run, places), key=lambda run: [each.start for each in run.commands[:1]])
        for run in self.runs:
            self._link(run)
        results = (path for place in places for path in place.glob("[!.]*.json") if record_kind(path) == "eval")
        for path in sorted(results, key=os.path.getmtime):
            with self.tolerating(path):
                self._read_result(path)

    def _read_run(self, folder: Path) -> StoredRun:
        run = StoredRun(folder.name)  # curves are worth showing even if the settings are lost
        with self.tolerating(folder / CONFIG):
            run = StoredRun(folder.name, **read_record(folder / CONFIG, "run", ""))
        run.folder, run.finished = folder, (folder / DONE).exists()
        run.commands = [command for command in self.commands if command.run_id == run.id]
        with suppress(UserError, OSError, KeyError, TypeError):  # it has saved no model yet
            model = read_record(folder / "model" / CONFIG, "model", "")
            run.fingerprint, run.model_step = model["fingerprint"], model["training"]["steps"]
        with self.tolerating(folder / METRICS), suppress(FileNotFoundError):
            data = (folder / METRICS).read_bytes()
            run.lines = [line for line in parse_metrics(data) if is_number(line["step"])]
            run.step = max((line["step"] for line in run.lines), default=0)
            if data.count(b"\n") > len(run.lines):  # a last line without its end may still be on its way
                self.problems.append(f"{folder.name}/{METRICS} has damaged lines, which are left out.")
            for line in run.lines:
                tasks = {label: {"accuracy": accuracy} for label, accuracy in line.get("core_tasks", {}).items()}
                add_scores(run, line | {"tasks": tasks, "capped": line.get("core_capped")}, line["step"], "training")
        return run

    def _link(self, child: StoredRun) -> None:
        """To the run that holds its start model now. If none does, what it noted of its parent stands."""
        makers = [run for run in self.runs if run.fingerprint == child.start != run.start]
        if makers:
            child.parent = makers[0]
        elif gone := child.parent:
            gone.folder = self.folder / gone.name
            gone.commands = [command for command in self.commands if command.run_id == gone.id]
            gone.fate = "since replaced or deleted" if gone.commands else "in another workspace"
            if any(run.id == gone.id for run in self.runs):
                gone.fate = f"as it was at step {gone.step:,}"
            self._link(gone)

    def _read_result(self, path: Path) -> None:
        result = read_record(path, "eval", "")
        if result.get("quantize"):
            self.problems.append(f"{path.parent.name}/{path.name} is left out: it scored the model in fewer bits.")
            return
        scored = result.get("model_fingerprint")
        runs = [run for run in self.runs if run.fingerprint == scored]
        was_its_own = scored and Path(result["model"]).parts[-2:] == (path.parent.name, "model")
        if not (runs or was_its_own):  # a score from before the run went on is merely out of date
            self.problems.append(f"{path.parent.name}/{path.name} is left out: its model is no run's result here.")
        for run in runs:
            add_scores(run, result, run.model_step, path.name)
            for label, figures in result["tasks"].items() if "chatcore" in result else ():
                task = ReportedTask(**figures)
                run.chat_tasks[label] = max(task, run.chat_tasks.get(label, task), key=lambda task: task.examples)

    def comparisons(self) -> list[dict[str, Any]]:
        """The newest first. A command that was repeated counts once."""
        path, entries = self.folder / "experiments/ledger.jsonl", dict[tuple[Any, ...], dict[str, Any]]()
        with self.tolerating(path), suppress(FileNotFoundError):
            for text in reversed(path.read_bytes().splitlines()):
                with self.tolerating(path):
                    entry = {"code": {}, "depths": [], "trend": None} | json.loads(text)
                    entry["date"] = f"{entry['date'][:10]} {entry['date'][11:19]} UTC"
                    arms = [size[arm]["id"] for size in entry["depths"] or [entry] for arm in "ab"]
                    entries.setdefault((*arms, *entry["seeds"]), entry)
        return list(entries.values())

    @contextmanager
    def tolerating(self, path: Path) -> Iterator[None]:
        """If what `path` holds cannot be used, note that and go on after the block."""
        name = f"{path.parent.name}/{path.name}"
        try:
            yield
        except UserError as error:
            self.problems.append(str(error).replace(str(path), name).strip())
        except ValidationError as error:
            self.problems += [f"{name} is damaged: {fault['msg']}." for fault in error.errors()[:1]]
        except Exception as error:
            self.problems.append(f"{name} cannot be read ({getattr(error, 'strerror', None) or first_line(error)}).")


def is_run(folder: Path) -> bool:
    return record_kind(folder / CONFIG) == "run" or os.path.exists(folder / METRICS)  # which no forbidden folder upsets


def add_scores(run: StoredRun, result: dict[str, Any], step: int, source: str) -> None:
    """A run has one score of each kind: that of the later model, then a whole one before a part, then the newer.
    But its own validation stands, since `eval` may have read any text."""
    for key in (key for key in SCORES if is_number(result.get(key))):
        tasks = result["tasks"] if key == "core" else {}
        whole = not result.get("capped") and result.get("complete", True)
        if key == "core":
            whole = whole and result.get("capped") is False and tasks.keys() == gpt2()["tasks"].keys()
        old = run.scores.get(key)
        if old and (key, old.source, old.step) == ("val_bpb", "training", step):
            continue
        if not old or (step, whole) >= (old.step, old.whole):
            run.scores[key] = ReportedScore(result[key], result.get(f"{key}_stderr"), tasks, whole, step, source)
