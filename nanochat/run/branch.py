"""`--branch RUN[:STEP]`: a new run that begins at a kept save of another, with other settings.

The save is placed in the new run's folder, which then simply resumes from it. It brings the optimizer's moments,
and its step is the place in the data. So whatever decides the model's shape or the order of the data is fixed.
"""

import json
import os
import shlex
import shutil
import sys
from dataclasses import fields, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from nanochat.run.finetune_settings import NOT_FOR_ADAPTERS
from nanochat.run.migrate import implied
from nanochat.run.saves import verify_save
from nanochat.run.settings import SHAPE_FLAGS, TrainingSettings, declared, is_unset
from nanochat.runtime.console import UserError, flag, require, say
from nanochat.runtime.files import atomic, write_text
from nanochat.runtime.logbook import running_command
from nanochat.runtime.workspace import OutputDir, read_metrics, read_save, save_name, saved_steps, write_save

Settings = TypeVar("Settings", bound=TrainingSettings)
LEARNING_RATES = "matrix_lr", "embedding_lr", "unembedding_lr", "scalar_lr"


def is_changeable(settings: TrainingSettings, key: str) -> bool:
    return key in map(flag, declared(settings, "adjustable"))


def parent_of(settings: TrainingSettings) -> OutputDir:
    return OutputDir(settings.dir / (settings.branch or "").partition(":")[0], "run", implied(settings))


def parent_settings(settings: TrainingSettings) -> dict[str, Any]:
    return parent_of(settings).settings(f"--branch takes the name of a run in {settings.dir}, as in base or base:500.")


def inherit(settings: Settings, stored: dict[str, Any]) -> Settings:
    """With the `stored` values in place of the settings that were not given."""
    left = set(declared(settings, "by_content"))
    if getattr(settings, "init", None):
        left.update(SHAPE_FLAGS)
    if getattr(settings, "target_flops", None) or getattr(settings, "target_param_data_ratio", None):
        left.add("num_iterations")
    if isinstance(stored.get("--val"), str):
        left.add("val")
    if stored.get("--lora-rank"):
        left.update(NOT_FOR_ADAPTERS)
    unset = {each.name for each in fields(settings) if is_unset(getattr(settings, each.name))}
    return replace(settings, **{name: stored[flag(name)] for name in unset - left if flag(name) in stored})


def find_branch_point(settings: TrainingSettings, stored: dict[str, Any]) -> Path:
    """The save to begin at, checked. `stored` are the new run's settings."""
    parent, given = parent_of(settings), (settings.branch or "").partition(":")[2]
    name, states = parent.folder.name, parent.folder / "state"
    require(name != settings.name, f"A branch is a new run. Add `--name {shlex.quote(free_name(parent.folder))}`.")
    then, now = parent.implied | parent_settings(settings), parent.implied | json.loads(json.dumps(stored))
    changes = {key: f"{key} was {then.get(key)}, now {now[key]}" for key in stored if then.get(key) != now[key]}
    fixed = [change for key, change in changes.items() if not is_changeable(settings, key)]
    require(
        not fixed,
        f"A branch keeps the model and the place in the data of {name}, but {'; '.join(fixed)}. Use the values of "
        f"{name}, or start from its weights alone with `--init {shlex.quote(str(parent.folder / 'model'))}`.",
    )
    steps = saved_steps(states)
    require(steps, f"{states} holds no save to branch from. Leave out --branch.")
    decay_start = read_save(states / save_name(steps[-1])).get("decay_start", 0)
    fitting = [step for step in steps if (step == int(given) if given else step <= decay_start)]
    if not fitting:
        choices = " or ".join(f"`--branch {shlex.quote(f'{name}:{step}')}`" for step in steps[-5:])
        raise UserError(f"{name} kept no save {f'of step {given}' if given else 'before its decay'}. Use {choices}.")
    step = fitting[-1]
    require(
        step < (stored.get("--num-iterations") or step + 1),
        f"--num-iterations counts from the start of {name}, and the branch is at step {step}. "
        f"Use `--num-iterations {2 * step}`, for example.",
    )
    verify_save(states / save_name(step))
    changed = "; ".join(change for key, change in changes.items() if key != "--branch")
    say(f"Branching from step {step} of {name}" + (f": {changed}." if changed else "."))
    return states / save_name(step)


def plant(save: Path, folder: Path) -> None:
    """The curves so far come along, and the seconds do not: they are on the other run's bill."""
    step, times = read_save(save)["step"], ("training_seconds", "compile_seconds")
    lines = [line for line in read_metrics(save.parents[1] / "metrics.jsonl") if line["step"] <= step]
    lines = [{key: value for key, value in line.items() if key not in times} for line in lines]
    write_text(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    with atomic(folder / "state" / save.name) as partial:
        partial.mkdir()
        for part in save.glob("rank_*"):
            try:
                os.link(part, partial / part.name)
            except OSError:  # a disk without hard links
                shutil.copyfile(part, partial / part.name)
        write_save(partial, read_save(save) | dict.fromkeys(times, 0.0))


def free_name(folder: Path) -> str:
    return next(name for n in count(2) if not folder.with_name(name := f"{folder.name}-{n}").exists())


def branch_flags(folder: Path, step: int | None = None) -> str:
    source = folder.name if step is None else f"{folder.name}:{step}"
    return shlex.join(["--branch", source, "--name", free_name(folder)])


def advice_on_changes(settings: TrainingSettings, keys: list[str]) -> str:
    """For a run that is refused because these settings differ from those that it began with."""
    folder = settings.folder
    steps = saved_steps(folder / "state")
    if not (steps and all(is_changeable(settings, key) for key in keys)):
        return ""
    decay_start = read_save(folder / "state" / save_name(steps[-1])).get("decay_start", 0)
    longer = "--num-iterations" in keys and steps[0] <= decay_start
    return f"To go on from its state with these, use `{branch_flags(folder, None if longer else steps[-1])}`. "


def advice_on_divergence(folder: Path, sound_saves: list[int]) -> tuple[str, str]:
    """In words, which name no path, and as a whole command if that is known."""
    stored = OutputDir(folder, "run").settings("")
    rates = [name for name in LEARNING_RATES if not (stored.get("--lora-rank") and name in NOT_FOR_ADAPTERS)]
    halved = " ".join(f"{key} {stored[key] / 2:.3g}" for key in map(flag, rates) if stored.get(key))
    where = branch_flags(folder, sound_saves[-1]) if sound_saves else "--overwrite"
    how = f"To go back to step {sound_saves[-1]}" if sound_saves else "No save is from before it. To start again"
    return (
        f"{how} with half the learning rates, run the command with `{where} {halved}`. "
        "If you chose them yourself, try the defaults, with --overwrite."
    ), running_command_with(shlex.split(f"{where} {halved}"))


def running_command_with(changes: list[str]) -> str:
    """`quickstart` and the speedrun start commands that their users never typed. It is empty for several nodes, since
    no rank is told how they met."""
    running = running_command()
    if not running or running["nodes"] > 1:
        return ""
    words, is_replaced = [running["verb"]], False
    for word in running["flags"]:
        if word.startswith("--"):
            is_replaced = word.partition("=")[0].replace("_", "-") in ("--overwrite", *changes)
        words += [] if is_replaced else [word]
    ranks = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={running['ranks']}"]
    start = [*ranks, "-m", "nanochat", "--"] if running["ranks"] > 1 else ["-m", "nanochat"]
    return shlex.join([sys.executable, *start, *words, *changes])
