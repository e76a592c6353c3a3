"""The settings of `eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanochat.runtime.settings import DeviceSettings, WorkspaceSettings

EVAL_TOKENS = 80 * 2**19


@dataclass(frozen=True, kw_only=True)
class EvalSettings(WorkspaceSettings, DeviceSettings):
    model: str
    """A model folder, or hf:NAME for a model of the transformers library (CORE only)."""
    suite: Literal["core", "bpb", "chat"] = "core"
    """CORE, bits per byte on the validation rows of the workspace, or ChatCORE for a chat model."""
    tasks: tuple[str, ...] = ()
    """Only these tasks, with spaces or commas between them. The chat suite also offers arithmetic and spelling."""
    max_per_task: int | None = None
    """Only so many examples of each task. Their prompts are those of the full run."""
    bundle: Path | None = None
    """A folder with CORE's data. By default DIR/eval_bundle, which is downloaded the first time."""
    task_data: Path | None = None
    """A folder that holds the chat tasks' data sets, in place of the Hub."""
    eval_tokens: int = EVAL_TOKENS
    """The most tokens to measure bits per byte on."""
    val_source: int | None = None
    """Of a mixture, the source whose figure is val_bpb, counting from 1. By default all, weighed by their shares."""
    json: Path | None = None
    """Write the result to this file as well."""
    samples: Path | None = None
    """Write a JSON line for each example to this file."""

    @property
    def task_names(self) -> list[str]:
        return [name for given in self.tasks for name in given.split(",")]
