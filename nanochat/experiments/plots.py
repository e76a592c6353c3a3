"""A sweep's picture. Each run is a row of its results; a diverged one has no `val_bpb`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanochat.experiments.laws import PowerLaw, Valley
from nanochat.runtime.files import atomic

Row = dict[str, Any]


def panels(count: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # without pyplot, which would look for a screen

    figure = Figure(figsize=(4.2 * count, 3.6), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False)[0]
    for axis in axes:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def logarithmic(scale: Any) -> None:
    """Label a log axis as 20k, 50k, 100k: a small sweep may not span two powers of ten."""
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    scale.axes.set(**{f"{scale.axis_name}scale": "log"})
    low, high = scale.get_view_interval()
    scale.set_major_locator(
        LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high < 6 * low else (1, 2, 5) if high < 300 * low else (1,))
    )
    scale.set_major_formatter(EngFormatter(sep=""))
    scale.set_minor_formatter(NullFormatter())


def save(figure: Any, path: Path) -> None:
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=90)


def plot_series(rows: Sequence[Row], path: Path) -> None:
    scores = {"val_bpb": "validation bits per byte"} | ({"core": "CORE"} if any(r["core"] for r in rows) else {})
    figure, axes = panels(len(scores))
    rows = sorted((row for row in rows if row["val_bpb"] is not None), key=lambda row: row["flops"])
    for axis, (key, title) in zip(axes, scores.items(), strict=True):
        axis.plot([row["flops"] for row in rows], [row[key] for row in rows], "o-")
        for row in rows:
            name = f"{row['depth']} x {row['width']}"
            axis.annotate(name, (row["flops"], row[key]), (4, 4), textcoords="offset points", fontsize=8)
        axis.set(xlabel="training FLOPs (labels: depth x width)", ylabel=title)
        logarithmic(axis.xaxis)
    save(figure, path)


def plot_laws(rows: Sequence[Row], valleys: Sequence[Valley], laws: dict[str, PowerLaw], path: Path) -> None:
    figure, (curves, *lines) = panels(1 + len(laws))
    for index, valley in enumerate(valleys):
        mine, colour = [r for r in rows if r["budget"] == valley.budget and r["val_bpb"] is not None], f"C{index}"
        sizes, label = [row["parameters"] for row in mine], f"{valley.budget:.3g} FLOPs"
        style, label = ("o:", label + ", no minimum") if valley.problem else ("o", label)
        curves.plot(sizes, [row["val_bpb"] for row in mine], style, color=colour, markersize=4, label=label)
        if valley.parameters and valley.val_bpb and valley.curvature:
            smooth = np.geomspace(min(sizes), max(sizes))
            curves.plot(smooth, valley.val_bpb + valley.curvature * np.log(smooth / valley.parameters) ** 2, colour)
            curves.plot(valley.parameters, valley.val_bpb, "*", color=colour, markersize=12)
            for axis, name in zip(lines, laws, strict=True):
                axis.plot(valley.budget, getattr(valley, name), "*", color=colour, markersize=12, zorder=3)
    curves.set(title="Iso-FLOP curves", xlabel="matrix parameters", ylabel="validation bits per byte")
    curves.legend(fontsize=8)
    logarithmic(curves.xaxis)
    budgets = np.array([valley.budget for valley in valleys if not valley.problem])
    for axis, (name, law) in zip(lines, laws.items(), strict=True):
        axis.plot(budgets, law.coefficient * budgets**law.exponent, "--", color="grey")
        axis.set(title=f"Best {name} $\\propto C^{{{law.exponent:.2f}}}$", xlabel="training FLOPs, C", ylabel=name)
        logarithmic(axis.xaxis)
        logarithmic(axis.yaxis)
    save(figure, path)
