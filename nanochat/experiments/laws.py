"""Scaling laws from iso-FLOP curves: how should more compute be shared between a larger model and more text?

Spend one budget on models of several sizes. A small one sees much text and cannot hold it; a large one runs out of
budget too soon. So the loss against log size is a valley, and a parabola finds its floor. Over several budgets C,
the floors lie near straight lines on log axes: parameters N ~ C^a and tokens D ~ C^b. As C is about 6ND, a + b is
about 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nanochat.experiments.paired import student_t


@dataclass(frozen=True)
class Valley:
    budget: float
    problem: str | None = None  # why it has no floor that we trust; the rest is then None
    parameters: float | None = None
    tokens: float | None = None
    val_bpb: float | None = None
    curvature: float | None = None  # the parabola is val_bpb + curvature · ln(N / parameters)²


@dataclass(frozen=True)
class PowerLaw:
    """y = coefficient · C^exponent"""

    coefficient: float
    exponent: float
    interval: tuple[float, float] | None  # of the exponent, from the floors' scatter. Two floors have none


def fit_valley(budget: float, runs: Sequence[tuple[float, float, float]]) -> Valley:
    """From (parameters, tokens, bits per byte). A floor outside the measured sizes would be a guess, and is refused."""
    if len({parameters for parameters, _, _ in runs}) < 3:
        return Valley(budget, "a parabola needs three sizes")
    parameters, tokens, scores = np.array(sorted(runs), dtype=float).T
    if scores.argmin() == 0:
        return Valley(budget, "the smallest model is the best: add smaller ones")
    if scores.argmin() == len(scores) - 1:
        return Valley(budget, "the largest model is the best: add larger ones")
    sizes = np.log(parameters)
    parabola = np.polyfit(sizes, scores, 2)
    if parabola[0] <= 0 or not sizes[0] < (floor := -parabola[1] / (2 * parabola[0])) < sizes[-1]:
        return Valley(budget, "the points do not form a valley: add sizes on both sides")
    # Not C / 6N, which leaves out attention.
    best_tokens = math.exp(np.interp(floor, sizes, np.log(tokens)))
    return Valley(budget, None, math.exp(floor), best_tokens, float(np.polyval(parabola, floor)), float(parabola[0]))


def fit_laws(valleys: Sequence[Valley]) -> dict[str, PowerLaw]:
    """For parameters and for tokens. Empty with fewer than two floors."""
    sound = [valley for valley in valleys if not valley.problem]
    if len(sound) < 2:
        return {}
    budgets = [valley.budget for valley in sound]
    return {name: fit_power_law(budgets, [getattr(v, name) for v in sound]) for name in ("parameters", "tokens")}


def fit_power_law(budgets: Sequence[float], values: Sequence[float]) -> PowerLaw:
    x, y = np.log(budgets), np.log(values)
    slope, intercept = map(float, np.polyfit(x, y, 1))
    interval = None
    if degrees := len(x) - 2:
        variance = np.sum((y - slope * x - intercept) ** 2) / degrees / np.sum((x - x.mean()) ** 2)
        radius = student_t(degrees) * math.sqrt(variance)
        interval = slope - radius, slope + radius
    return PowerLaw(math.exp(intercept), slope, interval)
