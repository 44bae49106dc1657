"""Finding the formula that a wrong KL computes, from its derivatives."""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from refvae.judging.formula import FEATURES, REVERSED, RIGHT, RIGHT_CONSTANT, SAME, Feature, Formula
from refvae.layout import Array

MOST_OTHER_FEATURES = 3
EXACT = 1e-9  # the relative error of a formula that fits
NEARLY_EXACT = 3e-5  # and of one that leaves out a guard


def slopes(feature: Feature, mean: Array, sigma: Array, head: Array, head_slope: Any) -> tuple[Array, Array]:
    """A feature's derivatives in μ and in σ, by the complex step. `head_slope` is σ's slope in h."""
    step = 1e-30
    in_mean = feature(mean + 1j * step, sigma + 0j, head + 0j)
    in_sigma = feature(mean + 0j, sigma + 1j * step, head + 1j * step / head_slope)
    return in_mean.imag / step, in_sigma.imag / step


def _best_choice(table: Array, others: int, tolerance: float) -> dict[int, float]:
    """The coefficients, by column, with which the right features and this many others best give the last column.

    Empty if none is within the tolerance. Of choices that fit about equally well, the first is taken.
    """
    usual = range(len(RIGHT))
    unusual = range(len(RIGHT), len(FEATURES))
    choices = np.array([[*usual, *chosen] for chosen in combinations(unusual, others)])
    systems = table[:, choices].transpose(1, 0, 2)  # (choices, rows, features)
    observed = table[:, -1]
    solutions = np.linalg.pinv(systems) @ observed
    errors = np.linalg.norm(np.vecdot(systems, solutions[:, None]) - observed, axis=1)
    if not errors.min() < tolerance:
        return {}
    best = np.flatnonzero(errors < max(2 * errors.min(), EXACT))[0]
    return dict(zip(choices[best], solutions[best], strict=True))


def find_formula(predict: Callable[[Feature], Array], observed: Array) -> Formula | None:
    """The formula of fewest unusual features that gives these gradients, or None.

    `predict` gives what would have been observed if the KL were one feature alone.
    """
    columns = [predict(feature) for feature in FEATURES.values()]
    table = np.column_stack([*columns, observed])[np.isfinite(observed)]
    table = np.nan_to_num(table, posinf=0, neginf=0)
    most_unknowns = len(RIGHT) + MOST_OTHER_FEATURES
    if len(table) < 3 * most_unknowns or not table[:, -1].any():  # anything would fit
        return None
    sizes = np.linalg.norm(table, axis=0) + 1e-300
    small = np.linalg.qr(table / sizes).R  # the same least squares, on a few rows
    names = list(FEATURES)
    for tolerance in (EXACT, NEARLY_EXACT):
        for others in range(MOST_OTHER_FEATURES + 1):
            if found := _best_choice(small, others, tolerance):
                significant = {i: c for i, c in found.items() if abs(c) > 30 * tolerance}
                return Formula({names[i]: c * sizes[-1] / sizes[i] for i, c in significant.items()}, 0.0)
    return None


def weight_of(formula: Formula, expected: float | None) -> float:
    """The factor to take for the KL's weight: the expected one, or else that which leaves most of the formula right."""
    coefficients = formula.coefficients
    if "μ²/σ²" in coefficients and formula.over(2 * coefficients["μ²/σ²"]).has(REVERSED):
        return 2 * coefficients["μ²/σ²"]
    weights = [coefficients[name] / RIGHT[name] for name in ("log σ", "μ²", "σ²") if name in coefficients]
    if expected and any(math.isclose(weight, expected, rel_tol=1e-3) for weight in weights):
        return expected
    if not weights:
        return expected or max(coefficients.values(), key=abs)

    def wrong_terms(weight: float) -> int:
        yours = formula.over(weight)
        return len(yours.wrong_features) + (abs(yours.constant - RIGHT_CONSTANT) > SAME)

    return min(weights, key=wrong_terms)
