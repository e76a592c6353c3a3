"""`nanochat sweep`: train a family of sizes, each for its own horizon, or all on each of several budgets."""

import csv
import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nanochat.cli import pretrain, trials
from nanochat.cli.pretrain import Setup
from nanochat.cli.training import training_machine
from nanochat.cli.trials import ExperimentSettings, Outcome
from nanochat.experiments.laws import PowerLaw, Valley, fit_laws, fit_valley
from nanochat.experiments.paired import CONFIDENCE
from nanochat.experiments.plots import Row, plot_laws, plot_series
from nanochat.runtime.console import duration, print_table, say
from nanochat.runtime.errors import require
from nanochat.runtime.files import atomic, write_record
from nanochat.runtime.world import World

LENGTH_FLAGS = "--num-iterations", "--target-flops", "--target-param-data-ratio"


@dataclass(frozen=True, kw_only=True)
class SweepSettings(ExperimentSettings):
    depths: tuple[int, ...] = ()
    """The sizes, as depths. Width, batch and rates follow from each."""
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


def rewrite_flags(words: list[str]) -> list[str]:
    return trials.attach_values(words, "--flags")


def main(settings: SweepSettings) -> None:
    settings.check()
    refused = ("--init", "--depth" if settings.depths else "--aspect-ratio", *LENGTH_FLAGS * bool(settings.budgets))
    flags = trials.trial_flags(settings, {"--flags": settings.flags}, refused)
    require(settings.depths or flags.depth, "--widths needs a depth, as in --flags '--depth 2'.")
    if settings.core and flags.core_metric_every <= 0:
        flags = replace(flags, core_metric_every=trials.AT_THE_END)

    with training_machine(flags) as (world, _):
        planned = [
            (budget, setup)
            for budget in sorted(set(settings.budgets)) or [0.0]
            for setup in sizes(settings, replace(flags, target_flops=budget) if budget else flags, world)
        ]
        say(f"{len(planned)} runs, of {sum(trials.flops(setup) for _, setup in planned):.3g} FLOPs in all.")
        rows = []
        for index, (budget, setup) in enumerate(planned, 1):
            title = f"Run {index} of {len(planned)} (depth {setup.plan.model.depth}, width {setup.plan.model.width})"
            rows.append(row_of(budget, setup, trials.run_trial(settings, setup, world, title)))
        world.on_main(lambda: report(settings, rows))


def sizes(settings: SweepSettings, flags: pretrain.PretrainSettings, world: World) -> list[Setup]:
    """The runs of one budget, each checked."""
    setups = [trials.prepare(replace(flags, depth=d), world, f"depth {d}") for d in sorted(set(settings.depths))]
    for width in sorted(set(settings.widths)):
        aspect_ratio = max(1, width // (flags.depth or 1))
        setups.append(trials.prepare(replace(flags, aspect_ratio=aspect_ratio), world, f"width {width}"))
        require(setups[-1].plan.model.width == width, f"--widths must be multiples of --head-dim, and {width} is not.")
    if not settings.budgets:
        return setups

    budget, (fewest, most) = flags.target_flops or 0.0, settings.ratios
    setups = [s for s in setups if fewest <= s.plan.horizon.tokens / s.plan.model.matrix_parameters <= most]
    require(len(setups) >= 3, f"{budget:g} FLOPs has {len(setups)} sizes and needs 3. Add some, or widen --ratios.")
    for setup in setups:
        require(
            abs(trials.flops(setup) / budget - 1) < 0.02,
            f"{budget:g} FLOPs is about {setup.plan.horizon.steps} steps at width {setup.plan.model.width}: too few "
            "to meet it. Raise --budgets or the lower of --ratios, or put a small --total-batch-size in --flags.",
        )
    return setups


def row_of(budget: float, setup: Setup, outcome: Outcome) -> Row:
    model, horizon, rows = setup.plan.model, setup.plan.horizon, setup.packed.train
    return {
        "budget": budget or None,
        "depth": model.depth,
        "width": model.width,
        "parameters": model.matrix_parameters,
        "table_parameters": model.table_parameters,
        "steps": horizon.steps,
        "tokens": horizon.tokens,
        "epochs": horizon.tokens / (len(rows) * rows.context),
        "flops": trials.flops(setup),
        **asdict(outcome),
    }


def report(settings: SweepSettings, rows: list[Row]) -> None:
    scored = [row for row in rows if row["val_bpb"] is not None]
    valleys = [
        fit_valley(budget, [(r["parameters"], r["tokens"], r["val_bpb"]) for r in scored if r["budget"] == budget])
        for budget in sorted(set(settings.budgets))
    ]
    laws = fit_laws(valleys)
    result: dict[str, Any] = {"flags": settings.flags, "seed": settings.seed, "runs": rows}
    result |= {"minima": list(map(asdict, valleys)), "laws": {name: asdict(law) for name, law in laws.items()}}
    write_record(settings.folder / "results.json", "experiment", result)
    with atomic(settings.folder / "results.csv") as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])

    print_runs(rows)
    if (epochs := max(row["epochs"] for row in rows)) > 1:
        say(f"warning: a run read the text {epochs:.1f} times, and repeated text is worth less than new. Get more.")
    if settings.budgets:
        print_laws(valleys, laws)
        plot_laws(rows, valleys, laws, settings.folder / "plot.png")
    else:
        plot_series(rows, settings.folder / "plot.png")
    print(f"{settings.folder}: plot.png, results.json, results.csv")


def print_runs(rows: list[Row]) -> None:
    with_core = any(row["core"] is not None for row in rows)

    def cells(row: Row) -> list[str]:
        size = [f"{row['flops']:.2e}", f"{row['depth']} x {row['width']}", *(f"{row[k]:,}" for k in counts)]
        if row["val_bpb"] is None:
            return [*size, "", "diverged"]
        return [*size, duration(row["training_seconds"]), *(f"{row[key]:.4f}" for key in scores)]

    counts, scores = ["parameters", "tokens"], ["val_bpb", *["core"] * with_core]
    print_table(["FLOPs", "size", *counts, "time", *scores], map(cells, rows))


def print_laws(valleys: list[Valley], laws: dict[str, PowerLaw]) -> None:
    for v in valleys:
        if v.parameters and v.tokens:
            best = f"{v.parameters:,.0f} parameters, {v.tokens / v.parameters:.1f} tokens each, val_bpb {v.val_bpb:.4f}"
            print(f"{v.budget:.3g} FLOPs: best at {best}")
        else:
            print(f"{v.budget:.3g} FLOPs: no minimum ({v.problem})")
    for name, law in laws.items():
        doubt = f" ({CONFIDENCE:.0%} interval {law.interval[0]:.2f} to {law.interval[1]:.2f})" if law.interval else ""
        print(f"The best number of {name} grows as FLOPs^{law.exponent:.2f}{doubt}.")
    if not laws:
        print("No exponents: they need two budgets with a minimum.")
