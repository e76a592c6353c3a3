"""The tasks by name. Each is a module with `SPLITS`, the training one first, and `load(split, task_data)`."""

from pathlib import Path

from nanochat.runtime.errors import require
from nanochat.tasks import arithmetic, chat_mix, gsm8k, identity, mmlu, smoltalk, spelling
from nanochat.tasks.task import Task

MODULES = {
    "smoltalk": smoltalk,
    "mmlu": mmlu,
    "gsm8k": gsm8k,
    "chat_mix": chat_mix,
    "identity": identity,
    "arithmetic": arithmetic,
    "spelling": spelling,
}
TASKS = tuple(MODULES)


def open_task(name: str, task_data: Path | None) -> Task:
    """Find or download the files of `TASK` or `TASK/SPLIT`. `task_data` stands in for the Hub."""
    task, _, split = name.partition("/")
    require(task in MODULES, f"There is no task {task!r}. Choose from {', '.join(TASKS)}.")
    splits = MODULES[task].SPLITS
    require(split in ("", *splits), f"{task} has no split {split!r}. Choose from {', '.join(splits)}.")
    return MODULES[task].load(split or splits[0], task_data)
