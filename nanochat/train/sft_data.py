"""The `--data` flag of `sft` and `fetch`: task names or files, each with an optional `:EPOCHS`."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nanochat.data.conversations import read_conversations
from nanochat.data.mixture import ConversationSource
from nanochat.runtime.errors import require
from nanochat.runtime.files import file_sha256
from nanochat.tasks.catalog import TASKS, open_task

RECIPE_MIXTURE = "smoltalk", "mmlu:3", "gsm8k:4", "identity:2", "arithmetic", "spelling"


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    data: tuple[str, ...] = RECIPE_MIXTURE
    """Conversations to learn from: tasks (see docs/tasks.md) or files, each with an optional :EPOCHS."""
    task_data: Path | None = None
    """A folder that holds the tasks' data sets, in place of the Hub."""
    skip_bad: bool = False
    """Skip and count the malformed records of a file. Without it, the first is an error."""
    encoding: str | None = None
    """The encoding of files that are not Unicode, such as cp1250."""

    def sources(self) -> list[ConversationSource]:
        require(self.data, "--data needs at least one task or file.")
        return [open_source(entry, self.task_data, self.encoding, self.skip_bad) for entry in self.data]


def open_source(
    entry: str, task_data: Path | None, encoding: str | None = None, skip_bad: bool = False
) -> ConversationSource:
    name, epochs = entry, 1.0
    if not Path(entry).is_file() and (match := re.fullmatch(r"(.+):(-?\d*\.?\d+)", entry)):
        name, epochs = match[1], float(match[2])
    require(0 < epochs <= 10_000, f"--data {entry}: the epochs after the colon must be above 0, up to 10,000.")
    path = Path(name).expanduser()
    if path.is_file():
        read = partial(read_conversations, path, encoding, skip_bad)
        checksum = file_sha256(path)[:16] + (f" as {encoding}" if encoding else "")
        return ConversationSource(path.name, checksum, epochs, read, path)
    require(
        name.partition("/")[0] in TASKS,
        f"--data {entry} is neither a file nor a task. The tasks are {', '.join(TASKS)}.",
    )
    task = open_task(name, task_data)
    return ConversationSource(name, task.fingerprint, epochs, task.conversations)
