"""`nanochat inspect`: show what will be trained on, before anyone pays for it."""

from dataclasses import dataclass
from pathlib import Path

from nanochat.report.preview import describe_conversations, describe_workspace
from nanochat.runtime.console import print_stream, printable
from nanochat.runtime.errors import require
from nanochat.runtime.settings import WorkspaceSettings, require_positive
from nanochat.train.settings import SourceSettings


@dataclass(frozen=True, kw_only=True)
class InspectSettings(WorkspaceSettings, SourceSettings):
    data: tuple[str, ...] = ()
    """Show these conversations, as for `sft`, in place of the corpus. Needs --model."""
    model: Path | None = None
    """A model folder, whose tokenizer and context to use."""
    samples: int = 3
    """How many documents, rows or conversations to show of each."""


def main(settings: InspectSettings) -> None:
    require_positive(settings, "samples", or_zero=True)
    if settings.data:
        require(settings.model, "--data needs --model, whose tokenizer turns conversations into tokens.")
        assert settings.model is not None
        lines = describe_conversations(settings, settings.model, settings.samples)
    else:
        lines = describe_workspace(settings.dir, settings.model, settings.samples)
    for line in lines:
        print_stream([printable(line)])
