"""Flags that several verbs share. A verb's `Config` inherits the ones it takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from nanochat.runtime.files import default_workspace


@dataclass(frozen=True, kw_only=True)
class WorkspaceFlags:
    dir: Path = field(default_factory=default_workspace)
    """The workspace: $NANOCHAT_DIR if that is set, else ./out."""


@dataclass(frozen=True, kw_only=True)
class StageFlags(WorkspaceFlags):
    overwrite: bool = False
    """Delete what this stage made before, and start afresh."""


@dataclass(frozen=True, kw_only=True)
class DeviceFlags:
    device_type: Literal["cuda", "mps", "cpu"] | None = None
    """Where to compute. By default the best device present."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of activations. By default the fastest sound one."""
