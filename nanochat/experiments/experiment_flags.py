"""The settings of `compare` and `sweep`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanochat.runtime.console import require, require_positive
from nanochat.runtime.hardware import DeviceSettings
from nanochat.runtime.workspace import WorkspaceSettings

AT_THE_END = 10**9  # an `every` that only the last step meets
NOT_GIVEN = AT_THE_END + 1  # the same, except that `compare` then draws a curve


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings(WorkspaceSettings, DeviceSettings):
    seed: int = 1
    """The trials' seed, or the first of several."""
    keep_models: bool = False
    """Keep each trial's model folder. Otherwise only its figures stay."""

    @property
    def home(self) -> Path:
        return self.dir / "experiments"


@dataclass(frozen=True, kw_only=True)
class CompareSettings(ExperimentSettings):
    a: str = ""
    """The baseline: flags of `pretrain`, in quotes."""
    a_rev: str | None = None
    """Train the baseline with the code of this git revision, such as HEAD. B has the code as it is now."""
    b: str | None = None
    """The change, if it is one of flags. The verdict is on this arm."""
    both: str = ""
    """Flags for both arms. An arm's own override them."""
    depths: tuple[int, ...] = ()
    """Compare at each of these sizes, give the gain as a compute multiplier, and see whether it lasts."""
    seeds: int = 5
    """How many pairs of runs."""
    equal: Literal["flops", "time", "nothing"] = "flops"
    """B gets as many steps as make this equal to A's. With `nothing`, each runs as long as its flags say."""
    margin: float = 0.001
    """The smallest difference that matters, in bits per byte."""
    answers: int | None = None
    """Also judge by the bits per byte of CORE's right answers, on so many examples a task. By default 64 if CORE's
    data is on this machine, and otherwise 0. Giving a number downloads the data."""
    bundle: Path | None = None
    """A folder with CORE's data. By default DIR/eval_bundle."""
    json: Path | None = None
    """Also write the result to this file."""

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def check(self) -> None:
        require(
            self.b is not None or self.a_rev, "Name the change: --b FLAGS, or --a-rev HEAD for an edit of the code."
        )
        require(self.a_rev != "", "--a-rev takes a git revision, such as HEAD.")
        require(all(depth > 0 for depth in self.depths), "--depths must all be above zero.")
        require(self.seeds >= 2, "--seeds must be at least 2: one pair says nothing about luck.")
        require(0 <= self.seed <= 2**32 - self.seeds, f"--seed must be from 0 to {2**32 - self.seeds}.")
        require_positive(self, "margin", or_zero=True)
        require((self.answers or 0) >= 0, "--answers must be a number of examples, or 0 to leave that measure out.")


@dataclass(frozen=True, kw_only=True)
class SweepSettings(ExperimentSettings):
    depths: tuple[int, ...] = ()
    """The sizes, as depths. Width, batch and learning rates follow from each."""
    widths: tuple[int, ...] = ()
    """Or as widths, at the --depth in --flags: finer steps, for the smallest models."""
    budgets: tuple[float, ...] = ()
    """Train every size on each of these many FLOPs, and fit scaling laws. Without them, once, for its own horizon."""
    ratios: tuple[float, float] = (0.0, math.inf)
    """With --budgets, skip a size that would get fewer or more tokens a parameter than these."""
    flags: str = ""
    """Flags of `pretrain` for every run, in quotes."""
    core: bool = False
    """Also score each model on CORE."""
    name: str | None = None
    """The results' folder in DIR/experiments: scaling_laws with --budgets, else miniseries."""

    @property
    def folder(self) -> Path:
        return self.home / (self.name or ("scaling_laws" if self.budgets else "miniseries"))

    def check(self) -> None:
        require(bool(self.depths) != bool(self.widths), "Give either --depths or --widths, as in --depths 4 6 8.")
        for name in ("depths", "widths", "budgets"):
            require(all(0 < value < math.inf for value in getattr(self, name)), f"--{name} must all be above zero.")
        require(0 <= self.ratios[0] < self.ratios[1], "--ratios takes a lower and a higher bound, as in --ratios 2 60.")
        sound_name = re.fullmatch(r"\w[\w-]*", self.name or "_") and self.folder.name.lower() != "trials"
        require(sound_name, f"--name {self.name!r} cannot be a sweep's folder. Use letters, digits and dashes.")
