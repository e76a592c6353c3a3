"""What follows from a run's record: how it stands, what it read, and what its scores may be set beside."""

import math
import re
import zlib
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path, PurePath
from statistics import median
from typing import Any

import numpy as np

from nanochat.data.rows import PackedCorpus, Rows, validate_sources, workspace_tokenizer
from nanochat.model.config import ModelConfig, count
from nanochat.model_flags import EVAL_TOKENS
from nanochat.report.bill import CostBreakdown
from nanochat.report.sharing import without_paths
from nanochat.report.stored import SCORES, STAGES, StoredRun, Workspace, is_run
from nanochat.runtime.console import UserError, dollars, duration
from nanochat.runtime.files import fingerprint
from nanochat.runtime.workspace import OutputDir
from nanochat.tokenizer.bpe import Tokenizer
from nanochat.train.recipes import RECIPES

RECENT_STEPS, FEWEST_TO_LEARN = 5, 50
ROWS_AT_ONCE = 256
MOST_DRAWN = 6
GZIP_FORMAT = 31  # zlib's name for it. The level is gzip's default too
BOOLQ_GUESSING = 0.62
HELD_OUT = {"pretrain": "val_bpb", "sft": "val_bpb", "rl": "val_reward", "dpo": "val_accuracy"}
# The settings and the flags that decide what a run is validated on.
VAL_SETTINGS = "rows", "--model", "--data", "--task-data", "--val", "--reward", "--max-seq-len", "--max-tokens"
VAL_FLAGS = "--eval-tokens", "--val-source", "--eval-problems", "--eval-samples"


def parameters(run: StoredRun) -> int:
    """Without the few scalars and norm scales: good to three digits."""
    with suppress(TypeError, ArithmeticError, UserError):
        sizes = count(ModelConfig(**run.model))
        return sizes.matrix_parameters + sizes.table_parameters
    return 0


def chance(run: StoredRun) -> float:
    """The loss of a model that finds all tokens equally likely."""
    tokens = run.model.get("vocab_size") if run.stage in ("pretrain", "sft") else None
    return math.log(tokens) if isinstance(tokens, int) and tokens > 0 else math.inf


def ruin(run: StoredRun) -> str:
    """The losses are asked too, since an earlier release raised no alarm, and let such a run finish."""
    losses = [loss for _, loss in run.curve("loss")]
    if losses and min(losses[-RECENT_STEPS:]) > 0.98 * chance(run):
        if min(losses) < 0.9 * chance(run) or max(losses) > 1.5 * chance(run):
            return "collapsed to chance"
        if run.finished or len(losses) > FEWEST_TO_LEARN:
            return "no better than chance"
    return "ruined" if any((line["alarm"], line["step"]) == ("ruin", run.step) for line in run.having("alarm")) else ""


def state(run: StoredRun) -> str:
    outcome = run.commands[-1].outcome if run.commands else "finished"
    return "finished" if run.finished else {"finished": "unfinished", "refused": "failed"}.get(outcome, outcome)


def headline(run: StoredRun) -> str:
    verdict, steps = ruin(run) and f"{ruin(run)}, and ", planned_steps(run)
    return f"{run.name}: {verdict}{state(run)} at step {run.step:,}" + (f" of {steps:,}" if steps else "")


def planned_steps(run: StoredRun) -> float:
    return run.number("--num-iterations") or max((command.steps for command in run.commands), default=0)


def seconds_left(run: StoredRun) -> float | None:
    """At the pace of its latest steps."""
    paces = [after - before for (_, before), (_, after) in pairwise(run.curve("training_seconds")[-100:])]
    return median(paces) * (planned_steps(run) - run.step) if paces and planned_steps(run) >= run.step else None


def epoch_steps(run: StoredRun) -> float:
    """After so many steps its text began to repeat. 0 if it has not, or that is not on record."""
    if any(" × " in source for source in sources(run) if run.stage == "sft"):  # the copies are shuffled into one pass
        return 0
    steps = max((command.epoch_steps for command in run.commands), default=0)
    return steps if steps + 1 <= run.step else 0


def main_run(workspace: Workspace) -> StoredRun | None:
    """The one that the page opens with: the latest that is sound, and a fine-tuned one before any other."""
    latest_first = reversed(workspace.runs)
    return max(latest_first, key=lambda run: (not ruin(run), run.step > 0, run.stage != "pretrain"), default=None)


def origin(run: StoredRun) -> str:
    if run.parent:
        return f"{run.parent.name} ({run.parent.fate})" if run.parent.fate else run.parent.name
    if branch := run.settings.get("--branch"):
        return f"a save of {branch}"
    if not run.start:
        return "random weights" if run.settings else "what is not on record"
    if published := without_paths(run.model.get("origin")):
        return f"the published model {published}, or a descendant of it"
    return f"the model {run.start}, which is no run's result here now"


def rows_folder(run: StoredRun) -> Path | None:
    """None if they are gone, or were packed anew."""
    for folder in run.folder.parent.glob("rows*"):
        with suppress(UserError, KeyError):
            settings = OutputDir(folder, "rows").settings("")
            if run.settings.get("rows") in (fingerprint(settings), fingerprint([settings, "shuffled"])):
                return folder
    return None


def sources(run: StoredRun, validation: bool = False) -> list[str]:
    """What it learned from. Fine-tuning stores `name:epochs (fingerprint)`, or else a file's fingerprint alone."""
    names, flag, corpus = run.sources, "--task" if run.stage == "rl" else "--data", run.folder.parent / "corpus"
    if isinstance(data := run.settings.get(flag), list):
        names = [re.sub(r":([\d.e+-]+) \([^(]*\)$", as_repeats, source) for source in data]
    elif data:
        names = run.commands[0].values.get(flag, data) if run.commands else data
    elif not names and (rows := rows_folder(run)):  # an earlier release noted none, but its corpus may be unchanged
        with suppress(UserError, KeyError):
            if (
                OutputDir(rows, "rows").settings("")["corpus"]
                == OutputDir(corpus, "corpus").result("")["plan"]["fingerprint"]
            ):
                names = OutputDir(corpus, "corpus").settings("")["--source"]
    found = [file_name(name) for name in ([names] if isinstance(names, str) else names) if name]
    alone = 0 if validation else int(run.number("--train-source"))
    return found[alone - 1 : alone] if alone else found


def as_repeats(epochs: re.Match[str]) -> str:
    return f" × {epochs[1]}" if float(epochs[1]) > 1 else ""


def file_name(source: str) -> str:
    if source == "builtin":
        return "Python's documentation"
    return without_paths(source) if source.startswith("hf:") else PurePath(source).name


# Two scores compare only if they were measured on the same text, and on as much of it.


def val_flags(run: StoredRun, workspace: Workspace) -> dict[str, str] | None:
    """Those under which its held-out score was measured. None if the logbook leaves any doubt."""
    commands = run.commands[-1:] if run.finished else run.commands
    if (score := run.scores.get("val_bpb")) and score.source != "training":  # `eval` reads the rows that it finds
        evals = [each for each in workspace.commands if (each.verb, each.run) == ("eval", run.name)]
        writers = [each for each in evals if PurePath(each.values.get("--json", "")).name == score.source]
        commands = writers[-1:] if rows_folder(run) else []
    found = []
    for values in (command.values for command in commands):
        alone = RECIPES[values["--recipe"]].flags.get("val_source") if values.get("--recipe") in RECIPES else None
        given = {"--val-source": str(alone or "")} | values
        found.append({name: given[name] for name in VAL_FLAGS if given.get(name)})
    return found[0] if found and all(flags == found[0] for flags in found) else None


def rivals(workspace: Workspace) -> list[list[StoredRun]]:
    """The runs, in groups whose scores compare, each with the best first."""
    groups: dict[str, list[StoredRun]] = {}
    for run in workspace.runs:
        flags, text = val_flags(run, workspace), [run.settings.get(name) for name in VAL_SETTINGS]
        groups.setdefault(run.name if flags is None else repr([run.stage, text, flags]), []).append(run)
    return [sorted(group, key=rank) for group in groups.values()]


def to_draw(group: list[StoredRun], workspace: Workspace) -> list[StoredRun]:
    """The best and the latest, since a chart can tell only so many apart."""
    latest = sorted(group[1:], key=workspace.runs.index)[1 - MOST_DRAWN :]
    return [group[0], *(run for run in group if run in latest)]


def rank(run: StoredRun) -> float:
    """Lower is better. A run that has not finished, or has no score, has no rank."""
    key = HELD_OUT.get(run.stage, "")
    if not (run.finished and key in run.scores):
        return math.inf
    return run.scores[key].value if key == "val_bpb" else -run.scores[key].value


def is_winner(first: StoredRun, second: StoredRun) -> bool:
    """A run that is still to finish has not lost."""
    return rank(first) < rank(second) and not ruin(first) and (rank(second) < math.inf or bool(ruin(second)))


def differences(run: StoredRun, group: list[StoredRun]) -> dict[str, Any]:
    """Its settings that are not the same throughout the group, and its code if that is not."""
    described = {each: each.settings | {"commit": [last.commit[:10] for last in each.commands[-1:]]} for each in group}
    names = dict.fromkeys(name for settings in described.values() for name in settings)
    varied = [name for name in names if len({repr(each.get(name) or 0) for each in described.values()}) > 1]
    return {name: described[run].get(name) for name in varied}


def edited_files(diff: str) -> list[str]:
    return [PurePath(path).name for path in re.findall(r"^\+\+\+ b/(.+)", diff, re.MULTILINE)]


def without_boolq(core: float, boolq: float, tasks: int) -> float:
    """CORE is the mean of the tasks' rescaled accuracies, so one of them can be taken out again."""
    return (core * tasks - (boolq - BOOLQ_GUESSING) / (1 - BOOLQ_GUESSING)) / (tasks - 1)


# A model that predicts text can compress it, and its bits per byte are the size that it would reach. So gzip is a
# fair opponent, on the very tokens that the run was validated on: code packs far smaller than prose.


def baselines(run: StoredRun, workspace: Workspace) -> dict[str, float]:
    """The bits per byte of gzip and of guessing. Empty unless the run's rows are still here."""
    with suppress(UserError, OSError, KeyError, ValueError, IndexError, ZeroDivisionError):  # damage
        if (folder := rows_folder(run)) and (flags := val_flags(run, workspace)) is not None:
            made_by = run.folder / "model" if run.fingerprint else workspace_tokenizer(workspace.folder)
            scored = int(flags.get("--eval-tokens", EVAL_TOKENS)), int(flags.get("--val-source", 0))
            return {
                name: baseline(name, folder, run.settings["rows"], made_by, *scored) for name in ("gzip", "guessing")
            }
    return {}


@cache  # for --watch, since gzip takes seconds. The rows' `identity` serves only as part of the key
def baseline(name: str, folder: Path, identity: str, made_by: Path, max_tokens: int, alone: int) -> float:
    tokenizer = Tokenizer.load(made_by)
    lengths = np.array(tokenizer.byte_lengths())
    spellings = np.array([tokenizer.token_bytes(token) for token in range(len(lengths))], dtype=object)

    def measure(rows: Rows, max_tokens: int) -> float:
        """On the tokens that `bits_per_byte` counts: those of the first rows, without padding and special tokens."""
        last, gzip = min(len(rows), max(1, max_tokens // rows.context)), zlib.compressobj(wbits=GZIP_FORMAT)
        bits, text_bytes = 0.0, 0
        for start in range(0, last, ROWS_AT_ONCE):
            batch = rows.read(np.arange(start, min(last, start + ROWS_AT_ONCE)))
            counted = batch.targets[batch.mask & (lengths[batch.targets] > 0)]  # (N,)
            text_bytes += int(lengths[counted].sum())
            if name == "gzip":
                bits += 8 * len(gzip.compress(b"".join(spellings[counted])))
            else:
                bits += len(counted) * math.log2(tokenizer.vocab_size)
        return (bits + 8 * len(gzip.flush()) if name == "gzip" else bits) / text_bytes

    packed = PackedCorpus.open(folder.parent, tokenizer, made_by, folder.name)
    return validate_sources(measure, packed, max_tokens, alone)["val_bpb"]


# The same facts for an exported model's card: a table for each run that led to it.


def model_history(model: Path) -> str:
    """Empty unless the model is a run's result, and lies in its workspace."""
    folder = model.resolve().parent
    runs = Workspace(folder.parent).runs if model.resolve().name == "model" and is_run(folder) else []
    return "\n\n".join(describe_run(each) for run in runs if run.folder == folder for each in run.lineage)


def describe_run(run: StoredRun) -> str:
    bill, step = CostBreakdown(run.commands, None), run.model_step or run.step
    rows = {
        "started from": as_code(origin(run)),
        "data": ", ".join(map(as_code, sources(run))) or "not on record",
        "steps": f"{step:,}" if step >= planned_steps(run) else f"{step:,} (unfinished)",
    }
    if run.lines and run.commands:
        rows["time in training steps"] = f"{duration(run.last('training_seconds'))} on {run.commands[-1].hardware}"
        rows["cost"] = bill.basis if bill.price is None else f"{dollars(bill.gpu_hours() * bill.price)}, {bill.basis}"
    for key, score in run.scores.items():
        partly = "" if score.whole and score.step == step else f" (not a whole evaluation; at step {score.step:,})"
        rows[SCORES[key]] = f"{score.value:.4f}{partly}"
    for name, task in run.chat_tasks.items():
        rows[f"accuracy on {as_code(file_name(name))}"] = f"{task.accuracy:.1%} of {task.examples:,} questions"
    flags = {key: value for key, value in run.settings.items() if key.startswith("--") and key != "--data"}
    rows["settings"] = ", ".join(f"{key} {as_code(value)}" for key, value in flags.items() if value is not None)
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())
    return f"### {STAGES.get(run.stage, 'Training')}\n\n| | |\n|---|---|\n{table}"


def as_code(value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return "`" + " ".join(text.replace("`", "'").replace("|", r"\|").split()) + "`"
