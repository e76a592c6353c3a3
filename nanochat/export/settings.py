"""The settings of `import` and `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro


@dataclass(frozen=True, kw_only=True)
class ImportSettings:
    source: Annotated[Path, tyro.conf.arg(name="from")]
    """hf:OWNER/NAME, a model saved by transformers, or upstream's base folder, often ~/.cache/nanochat."""
    to: Path
    """The model folder to make."""
    checkpoint: Path | None = None
    """Which of upstream's, if there are several: its model_STEP.pt, or a folder above that, within --from."""
    overwrite: bool = False
    """Replace the model folder at --to."""


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    model: Path
    """A model folder."""
    to: Path
    """The folder to make."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the stored weights. bfloat16 halves their size."""
    overwrite: bool = False
    """Replace an earlier export at --to. No other folder is ever replaced."""
