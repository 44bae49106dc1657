"""The formula that a wrong KL computes, found from its derivatives, and written beside the right one."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from refvae.layout import Array

Feature: TypeAlias = Callable[[Any, Any, Any], Any]
# Each is a function of μ, σ and the number h that σ is made from. The right formula's come first.
FEATURES: dict[str, Feature] = {
    "μ²": lambda m, s, h: m**2,
    "σ²": lambda m, s, h: s**2,
    "log σ": lambda m, s, h: np.log(s),
    "σ": lambda m, s, h: s,
    "μ": lambda m, s, h: m,
    "σ⁴": lambda m, s, h: s**4,
    "1/σ²": lambda m, s, h: s**-2,
    "μ²/σ²": lambda m, s, h: m**2 / s**2,
    "exp σ": lambda m, s, h: np.exp(s),
    "exp σ²": lambda m, s, h: np.exp(s**2),
    "(log σ)²": lambda m, s, h: np.log(s) ** 2,
    "√σ": lambda m, s, h: s**0.5,
    "1/σ": lambda m, s, h: 1 / s,
    "σ³": lambda m, s, h: s**3,
    "|μ|": lambda m, s, h: m * np.sign(m.real),
    "μ³": lambda m, s, h: m**3,
    "μ⁴": lambda m, s, h: m**4,
    "exp μ": lambda m, s, h: np.exp(m),
    "μσ": lambda m, s, h: m * s,
    "μ²σ": lambda m, s, h: m**2 * s,
    "μ²σ²": lambda m, s, h: m**2 * s**2,
    "μ²/σ": lambda m, s, h: m**2 / s,
    "μ² log σ": lambda m, s, h: m**2 * np.log(s),
    "h": lambda m, s, h: h,
    "exp h": lambda m, s, h: np.exp(h),
    "exp 2h": lambda m, s, h: np.exp(2 * h),
    "h²": lambda m, s, h: h**2,
    "log h": lambda m, s, h: np.log(h * np.sign(h.real)),
}
RIGHT = {"μ²": 0.5, "σ²": 0.5, "log σ": -1.0}
RIGHT_CONSTANT = -0.5
MOST_OTHER_FEATURES = 3
TOLERANCES = (1e-9, 3e-5)  # first an exact formula, and then one that leaves out a guard


@dataclass(frozen=True)
class Formula:
    """Σ over the entries of: each feature times its coefficient, and a constant."""

    coefficients: dict[str, float]
    constant: float

    def over(self, weight: float) -> "Formula":
        return Formula({name: c / weight for name, c in self.coefficients.items()}, self.constant / weight)

    def has(self, expected: dict[str, float], tolerance: float = 1e-3) -> bool:
        names = {*expected, *self.coefficients}
        return all(abs(self.coefficients.get(name, 0) - expected.get(name, 0)) < tolerance for name in names)

    def __call__(self, mean: Any, sigma: Any, head: Any) -> Any:
        return sum(c * FEATURES[name](mean, sigma, head) for name, c in self.coefficients.items()) + self.constant


def slopes(feature: Feature, mean: Array, sigma: Array, head: Array, head_slope: Any) -> tuple[Array, Array]:
    """A feature's derivatives in μ and in σ, by the complex step. `head_slope` is σ's slope in h."""
    step = 1e-30
    in_mean = feature(mean + 1j * step, sigma + 0j, head + 0j)
    in_sigma = feature(mean + 0j, sigma + 1j * step, head + 1j * step / head_slope)
    return in_mean.imag / step, in_sigma.imag / step


def find_formula(predict: Callable[[Feature], Array], observed: Array) -> Formula | None:
    """The formula of fewest unusual features that gives these gradients, or None.

    `predict` gives what would have been observed if the KL were one feature alone.
    """
    columns = [predict(feature) for feature in FEATURES.values()]
    known = np.isfinite(observed)
    table = np.nan_to_num(np.column_stack([*columns, observed])[known], posinf=0, neginf=0)
    if len(table) < 3 * (len(RIGHT) + MOST_OTHER_FEATURES) or not table[:, -1].any():
        return None
    sizes = np.linalg.norm(table, axis=0) + 1e-300
    small = np.linalg.qr(table / sizes).R  # the same least squares, on a few rows
    names = list(FEATURES)
    for tolerance in TOLERANCES:
        for count in range(MOST_OTHER_FEATURES + 1):
            others = list(combinations(range(len(RIGHT), len(names)), count))
            choices = np.array([[*range(len(RIGHT)), *chosen] for chosen in others])
            systems = small[:, choices].transpose(1, 0, 2)
            solutions = np.linalg.pinv(systems) @ small[:, -1]
            errors = np.linalg.norm(np.vecdot(systems, solutions[:, None]) - small[:, -1], axis=1)
            if errors.min() < tolerance:
                best = np.flatnonzero(errors < max(2 * errors.min(), TOLERANCES[0]))[0]
                found = zip(choices[best], solutions[best], strict=True)
                return Formula({names[i]: c * sizes[-1] / sizes[i] for i, c in found if abs(c) > 30 * tolerance}, 0.0)
    return None


def number(value: float) -> str:
    """A positive number, as a small fraction if it is one."""
    fraction = Fraction(value).limit_denominator(8)
    if abs(fraction - value) > 1e-4 * value:
        return f"{value:.4g}"
    return {"1/2": "½", "1/4": "¼", "3/2": "1.5"}.get(str(fraction), str(fraction))


def side_by_side(yours: Formula) -> list[str]:
    """Two lines, with like terms one above the other."""
    right = RIGHT | {"": RIGHT_CONSTANT}
    found = yours.coefficients | ({"": yours.constant} if abs(yours.constant) > 1e-3 else {})
    names = [name for name in [*FEATURES, ""] if name in right or name in found]
    lines = ["yours  Σ", "right  Σ"]
    for name in names:
        signs, bodies = [], []
        for line, terms in zip(lines, (found, right), strict=True):
            size = number(abs(terms[name])) if name in terms else ""
            is_first = line.rstrip().endswith("Σ")
            signs.append(" " if name not in terms else "−" if terms[name] < 0 else " " if is_first else "+")
            bodies.append(f"{'' if size == '1' and name else size} {name}".strip() if name in terms else "")
        width = max(map(len, bodies))
        signs = [f" {sign}" if any(map(str.strip, signs)) else "" for sign in signs]
        lines = [f"{line}{sign} {body:>{width}}" for line, sign, body in zip(lines, signs, bodies, strict=True)]
    return [line.rstrip() for line in lines]
