"""The formula that a wrong KL computes, and how to write it beside the right one."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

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
READ_THE_HEAD = {"h", "exp h", "exp 2h", "h²", "log h"}
RIGHT = {"μ²": 0.5, "σ²": 0.5, "log σ": -1.0}
RIGHT_CONSTANT = -0.5
REVERSED = {"μ²/σ²": 0.5, "1/σ²": 0.5, "log σ": 1.0}
SAME = 1e-3  # coefficients nearer than this
CONSTANT = "1"  # the constant, as a feature


@dataclass(frozen=True)
class Formula:
    """Σ over the entries of: each feature times its coefficient, and a constant."""

    coefficients: dict[str, float]
    constant: float

    @property
    def reads_the_head(self) -> bool:
        return not READ_THE_HEAD.isdisjoint(self.coefficients)

    def over(self, weight: float) -> "Formula":
        return Formula({name: c / weight for name, c in self.coefficients.items()}, self.constant / weight)

    def has(self, expected: dict[str, float], tolerance: float = SAME) -> bool:
        names = {*expected, *self.coefficients}
        return all(abs(self.coefficients.get(name, 0) - expected.get(name, 0)) < tolerance for name in names)

    @property
    def has_right_mean_term(self) -> bool:
        """Whether it is a right KL, or the reversed one, for some σ. Then it has a weight as a KL does."""
        return self.has(REVERSED) or (self.coefficients.keys() <= {*RIGHT, "σ"} and "μ²" not in self.wrong_features)

    @property
    def wrong_features(self) -> list[str]:
        """Those of the right formula that have another coefficient in this one."""
        return [name for name, right in RIGHT.items() if abs(self.coefficients.get(name, 0) - right) > SAME]

    def __call__(self, mean: Any, sigma: Any, head: Any) -> Any:
        return sum(c * FEATURES[name](mean, sigma, head) for name, c in self.coefficients.items()) + self.constant


def number(value: float) -> str:
    """A positive number, as a small fraction if it is one."""
    fraction = Fraction(value).limit_denominator(8)
    if abs(fraction - value) > 1e-4 * value:
        return f"{value:.4g}"
    return {"1/2": "½", "1/4": "¼", "3/2": "1.5"}.get(str(fraction), str(fraction))


class Term(NamedTuple):
    """As it is printed. The default is the gap where a formula has no such term."""

    sign: str = " "
    body: str = ""


def _terms(formula: Formula) -> dict[str, Term]:
    coefficients = {name: formula.coefficients[name] for name in FEATURES if name in formula.coefficients}
    if abs(formula.constant) > SAME:
        coefficients[CONSTANT] = formula.constant
    terms = {}
    for position, (name, coefficient) in enumerate(coefficients.items()):
        factors = [factor for factor in (number(abs(coefficient)), name) if factor != "1"]
        plus = " " if position == 0 else "+"
        terms[name] = Term("−" if coefficient < 0 else plus, " ".join(factors) or "1")
    return terms


def side_by_side(yours: Formula) -> list[str]:
    """Two lines, with like terms one above the other."""
    formulas = {"yours": _terms(yours), "right": _terms(Formula(RIGHT, RIGHT_CONSTANT))}
    lines = {label: f"{label}  Σ" for label in formulas}
    for name in [*FEATURES, CONSTANT]:
        column = {label: terms.get(name, Term()) for label, terms in formulas.items()}
        width = max(len(term.body) for term in column.values())
        if width == 0:
            continue
        has_signs = any(term.sign != " " for term in column.values())
        for label, term in column.items():
            if has_signs:
                lines[label] += f" {term.sign}"
            lines[label] += f" {term.body:>{width}}"
    return [line.rstrip() for line in lines.values()]
