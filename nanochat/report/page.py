"""The page: one HTML file that loads nothing and runs nothing. The template escapes all text but our own charts."""

import tomllib
from collections.abc import Callable
from importlib.resources import files
from statistics import median
from typing import Any

import jinja2
from markupsafe import Markup

from nanochat.report import charts, figures
from nanochat.report.cost_breakdown import CostBreakdown
from nanochat.report.leaderboard import Qualification
from nanochat.report.reading import number, part
from nanochat.report.scores import gpt2
from nanochat.report.workspace import STAGES, Curve, StoredRun, Workspace
from nanochat.runtime.console import duration, printable

MOST_DETAILED = 6  # runs with a section of their own. A sweep leaves dozens, and the table lists them all
plain: Callable[[float], str] = "{:g}".format
CURVES = {  # key in the metrics: title, how its axis is written, whether that starts at zero
    "reward": ("Reward in training", plain, True),
    "val_reward": ("Reward on held-out questions", plain, True),
    "loss": ("Training loss", plain, False),
    "val_bpb": ("Validation bits per byte", plain, False),
    "tokens_per_second": ("Tokens a second", figures.short, True),
    "core": ("CORE during training", plain, False),
    "reply_tokens": ("Tokens in a reply", plain, True),
}


def render(workspace: Workspace, bill: CostBreakdown, verdicts: list[Qualification]) -> str:
    main = [run for stage in STAGES if (run := workspace.main_run(stage))]
    shown = list(dict.fromkeys(run.name for run in [*main, *workspace.runs]))[:MOST_DETAILED]
    base = workspace.main_run("pretrain")
    history = tomllib.loads(read("nanochat.costs", "history.toml"))["models"]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    writers = figures.dollars, figures.fixed, figures.percent, figures.moment, figures.task_name, duration
    environment.filters |= {writer.__name__: writer for writer in writers}
    page = environment.from_string(read("nanochat.report", "page.jinja")).render(
        style=Markup(read("nanochat.report", "page.css")),
        workspace=workspace,
        base=base,
        chat=next((run for run in reversed(main) if "chatcore" in run.scores), None),
        sections=[section(run) for run in workspace.runs if run.name in shown],
        bill=bill,
        verdicts=verdicts,
        gpt2=gpt2(),
        history=history,
        history_chart=charts.history(history, bill.cost_of(base) if base else None),
    )
    return printable(page).encode(errors="replace").decode()  # a model can write controls and half characters


def read(package: str, name: str) -> str:
    return files(package).joinpath(name).read_text(encoding="utf-8")


def section(run: StoredRun) -> dict[str, Any]:
    drawn = []
    for key, (title, show, from_zero) in CURVES.items():
        if curve := run.curve(key):
            title += ", capped" * (key == "core" and any(line.get("core_capped") for line in run.lines))
            drawn.append((title, charts.curves({key: curve}, f"{run.name}: {title}", show, from_zero)))
    if passes := pass_curves(run):
        title = "Solved within k samples"
        drawn.append((title, charts.curves(passes, f"{run.name}: {title}", plain, True)))
    core, core_chart = run.scores.get("core"), None
    if core and core.tasks.keys() & gpt2()["tasks"].keys():
        ours = {label: accuracy for label, (accuracy, _) in core.tasks.items()}
        core_chart = charts.core_tasks(ours, gpt2()["tasks"], gpt2()["models"], f"{run.name}: CORE's tasks")
    samples = next((line for line in reversed(run.lines) if part(line, "samples", list)), None)
    return {"run": run, "facts": facts(run), "charts": drawn, "core_chart": core_chart, "samples": samples}


def pass_curves(run: StoredRun) -> dict[str, Curve]:
    named: dict[str, Curve] = {}
    for line in run.lines:
        for k, share in part(line, "pass_at", dict).items():
            if k.isascii() and k.isdigit() and number(share) is not None:
                named.setdefault(f"k = {k}", []).append((line["step"], share))
    return named


def facts(run: StoredRun) -> list[str]:
    def typical(key: str) -> float | None:
        return median(value for _, value in curve) if (curve := run.curve(key)) else None

    steps, batch = (number(run.settings.get(flag)) for flag in ("--num-iterations", "--total-batch-size"))
    speed, mfu, recipe = typical("tokens_per_second"), typical("mfu"), part(run.config, "recipe", str)
    known = [
        recipe and f"recipe {recipe}",
        run.parameters and f"{figures.short(run.parameters)} parameters",
        f"step {run.step:,}" + (f" of {steps:,.0f}" if steps else ""),
        batch and f"{figures.short(batch * run.step)} tokens",
        speed and f"median {figures.short(speed)} tokens a second",
        mfu and f"{mfu:.0%} of the bf16 peak",
    ]
    return [fact for fact in known if isinstance(fact, str) and fact]
