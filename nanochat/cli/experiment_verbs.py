"""The researcher's commands, which train only to measure: `pretrain --profile`, `compare` and `sweep`."""

from __future__ import annotations

import shlex
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from nanochat.cli.verbs import parse_flags
from nanochat.experiments.code import pinned, read_own_code
from nanochat.experiments.experiment_flags import (
    AT_THE_END,
    NOT_GIVEN,
    CompareSettings,
    ExperimentSettings,
    SweepSettings,
)
from nanochat.run.settings import PretrainSettings
from nanochat.runtime.console import (
    UserError,
    duration,
    flag,
    is_main_process,
    print_section,
    print_table,
    require,
)

if TYPE_CHECKING:
    from nanochat.experiments.sweep import PowerLaw, Valley

TRIAL_DEFAULTS = f"--eval-every={NOT_GIVEN}", "--sample-every=-1", "--core-metric-every=-1"
NOT_FOR_TRIALS = "--dir", "--name", "--seed", "--overwrite", "--profile"
LENGTH_FLAGS = "--num-iterations", "--target-flops", "--target-param-data-ratio"


def run_profile(settings: PretrainSettings) -> None:
    """`pretrain --profile`."""
    from nanochat.run.timing import PHASES, profile_pretraining

    trace = settings.dir / "experiments" / f"{settings.name}.trace.json"
    splits, horizon = profile_pretraining(settings, trace)
    step = fmean(sum(split.values()) for split in splits)
    rows = []
    for phase in PHASES:
        times = [split[phase] for split in splits]
        row = {"phase": phase, "ms a step": f"{1000 * fmean(times):,.1f}", "share": f"{fmean(times) / step:.1%}"}
        if len(splits) > 1:
            row["over the ranks"] = f"{1000 * min(times):,.1f} to {1000 * max(times):,.1f}"
        rows.append(row)
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    if is_main_process():
        print(
            f"A step takes {1000 * step:,.1f} ms, at {horizon.batch / step:,.0f} tokens a second. "
            f"All {horizon.steps:,} would take {duration(step * horizon.steps)}.\n"
            f"Open {trace} at ui.perfetto.dev."
        )


def trial_flags(settings: ExperimentSettings, texts: dict[str, str], refused: tuple[str, ...] = ()) -> PretrainSettings:
    """`texts` are pretrain's flags, by the name of our flag that brought them. Later ones win."""
    words = [f"{flag(name)}={value}" for name in ("dir", "device_type", "dtype") if (value := getattr(settings, name))]
    words += [*TRIAL_DEFAULTS, f"--seed={settings.seed}"]
    for source, text in texts.items():
        try:
            given = shlex.split(text)
            for name in (word.partition("=")[0].replace("_", "-") for word in given):
                require(name not in NOT_FOR_TRIALS + refused, f"This command sets {name}. Leave it out of {source}.")
            flags = parse_flags("pretrain", words := words + given)
        except ValueError as error:
            raise UserError(f"{source} cannot be split into flags: {error}. Mend its quotes.") from None
        except SystemExit as exit:  # the parser has said what is wrong, but not where
            if not exit.code:
                raise
            raise UserError(f"That is in {source}, which takes the flags of `nanochat pretrain --help`.") from None
    return replace(flags, eval_every=flags.eval_every if flags.eval_every > 0 else AT_THE_END)


def run_compare(settings: CompareSettings) -> None:
    settings.check()
    refused = ("--depth", "--init") if settings.depths else ()
    a = trial_flags(settings, {"--both": settings.both, "--a": settings.a}, refused)
    b = trial_flags(settings, {"--both": settings.both, "--b": settings.b or ""}, refused)
    with pinned(read_own_code()) as code:
        from nanochat.experiments.compare import compare

        result = compare(settings, a, b, code)
    if is_main_process():
        (print_depths if settings.depths else print_comparison)(result)
        print(f"verdict: {result['verdict']} ({result['reason']})")


def print_depths(result: dict[str, Any]) -> None:
    def cell(value: float | None, interval: list[float], style: str) -> str:
        return "unknown" if value is None else f"{value:{style}} ({interval[0]:{style}} to {interval[1]:{style}})"

    rows = [["depth", "steps, A/B", "B - A, bits per byte", "compute multiplier", "B is"]]
    for size in result["depths"]:
        difference = cell(size["difference"], size["interval"], "+.4f") if size["interval"] else size["reason"]
        multiplier = cell(size["multiplier"], size["multiplier_interval"], ".2f")
        steps = f"{size['a']['steps']}/{size['b']['steps']}"
        rows.append([str(size["depth"]), steps, difference, multiplier, size["verdict"]])
        if (answers := size["answers"]) and answers["interval"]:
            difference = cell(answers["difference"], answers["interval"], "+.4f")
            rows.append(["", "right answers", difference, "", answers["verdict"]])
    print_section(f"Means over {len(result['seeds'])} seeds, with {result['confidence']:.0%} intervals", rows)
    if trend := result["trend"]:
        factor = cell(trend["factor"], trend["interval"], ".2f")
        print(f"trend: {trend['direction']} (each doubling of depth changes the multiplier by a factor of {factor})")
    elif len(result["depths"]) > 1:
        print("trend: can't tell (a multiplier is unknown; try more seeds, or longer runs)")


def print_comparison(result: dict[str, Any]) -> None:
    arms, seeds = (result["a"], result["b"]), result["seeds"]

    def by_seed(measure: str, title: str) -> list[list[str]]:
        rows = []
        for seed, x, y in zip(seeds, *([run[measure] for run in arm["runs"]] for arm in arms), strict=True):
            scores = ["diverged" if score is None else f"{score:.5f}" for score in (x, y)]
            rows.append([f"{title} {seed}", *scores, f"{y - x:+.5f}" if x and y else ""])
        return rows

    def seconds(arm: dict[str, Any]) -> str:
        times = [run["training_seconds"] for run in arm["runs"] if run["training_seconds"]]
        return f"{sum(times) / len(times):,.1f}" if times else ""

    answers = result["answers"]
    rows = by_seed("val_bpb", "seed") + (by_seed("answers_bpb", "answers, seed") if answers else [])
    rows.append(["steps", *(f"{arm['steps']:,}" for arm in arms)])
    rows.append(["FLOPs", *(f"{arm['flops']:.3e}" for arm in arms)])
    rows.append(["seconds", *map(seconds, arms)])
    print_table(["", "A", "B", "B - A"], rows)
    if result["interval"]:
        low, high = result["interval"]
        print(f"difference: {result['difference']:+.5f} bits per byte")
        print(f"interval: {low:+.5f} to {high:+.5f} ({result['confidence']:.0%})")
    if answers and answers["interval"]:
        interval = "{:+.5f} to {:+.5f}".format(*answers["interval"])
        print(f"right answers: {answers['difference']:+.5f} bits per byte, {interval}: {answers['verdict']}")


def run_sweep(settings: SweepSettings) -> None:
    settings.check()
    refused: tuple[str, ...] = "--init", "--depth" if settings.depths else "--aspect-ratio"
    if settings.budgets:
        refused += LENGTH_FLAGS
    flags = trial_flags(settings, {"--flags": settings.flags}, refused)
    require(settings.depths or flags.depth, "--widths needs a depth, as in --flags '--depth 2'.")
    if settings.core and flags.core_metric_every <= 0:
        flags = replace(flags, core_metric_every=AT_THE_END)

    with pinned(read_own_code()) as code:
        from nanochat.experiments.sweep import PowerLaw, Valley, sweep

        result = sweep(settings, flags, code)
    if not is_main_process():
        return
    print_runs(result["runs"])
    if settings.budgets:
        laws = {name: PowerLaw(**law) for name, law in result["laws"].items()}
        print_laws([Valley(**valley) for valley in result["minima"]], laws)
    print(f"{settings.folder}: plot.png, results.json, results.csv")


def print_runs(rows: list[dict[str, Any]]) -> None:
    with_core = any(row["core"] is not None for row in rows)

    def cells(row: dict[str, Any]) -> list[str]:
        size = [f"{row['flops']:.2e}", f"{row['depth']} x {row['width']}", *(f"{row[k]:,}" for k in counts)]
        if row["val_bpb"] is None:
            return [*size, "", "diverged"]
        return [*size, duration(row["training_seconds"]), *(f"{row[key]:.4f}" for key in scores)]

    counts, scores = ["parameters", "tokens"], ["val_bpb", "core"] if with_core else ["val_bpb"]
    print_table(["FLOPs", "size", *counts, "time", *scores], map(cells, rows))


def print_laws(valleys: list[Valley], laws: dict[str, PowerLaw]) -> None:
    from nanochat.experiments.judging import CONFIDENCE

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
