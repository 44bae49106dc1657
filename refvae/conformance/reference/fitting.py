"""Finding the numbers of a hypothesis: its factor, the KL's weight, a constant, a guard, a formula."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import product

import numpy as np

from refvae.conformance.formula import RIGHT, RIGHT_CONSTANT, Feature, Formula, find_formula
from refvae.conformance.links import LINKS
from refvae.conformance.reference.evidence import Evidence, View
from refvae.conformance.reference.kls import KL_GUARDS, has_standard_kl, with_formula
from refvae.conformance.reference.likelihoods import GUARD, is_cross_entropy
from refvae.conformance.reference.samples import FLOORS
from refvae.conformance.reference.variation import Hypothesis, Mistake, Variation
from refvae.conformance.slips import name_slip
from refvae.layout import Array

ROUGH = 2e-2  # a part keeps what fits this well, which leaves room for a guard or a floor


@np.errstate(all="ignore")
def fit(
    evidence: Evidence, start: Hypothesis, view: View, free: Sequence[str], goal: float
) -> tuple[Hypothesis, float]:
    """Gauss–Newton on the `free` numbers: the best hypothesis, and its largest miss as a share of its block."""
    observed, sizes = evidence.target(view)

    def residual(hypothesis: Hypothesis) -> Array:
        return np.asarray((observed - evidence.predicted(hypothesis, view)) / sizes)

    best, rest = start, residual(start)
    for _ in range(20 if free else 0):
        if not np.abs(rest).max() > goal:
            break
        steps = {name: 1e-6 * (abs(best.numbers[name]) + 0.01) for name in free}
        moved = (best.setting({name: best.numbers[name] + step}) for name, step in steps.items())
        design = np.column_stack([rest - residual(each) for each in moved])
        if not np.isfinite(design).all():
            break
        norms = np.abs(design).max(0) + 1e-300
        solution = np.linalg.lstsq(design / norms, rest, rcond=1e-7)[0] / norms
        if np.linalg.norm(rest - design @ solution) > 0.9 * np.linalg.norm(rest):
            break
        trial = best.setting(
            {name: best.numbers[name] + steps[name] * n for name, n in zip(free, solution, strict=True)}
        )
        if not np.linalg.norm(residual(trial)) < np.linalg.norm(rest):
            break
        best, rest = trial, residual(trial)
    miss = float(np.abs(rest).max())
    return best, miss if np.isfinite(miss) and best.factor else np.inf


def is_allowed(hypothesis: Hypothesis) -> bool:
    return all(each.allows(hypothesis.numbers[each.slot]) for each in hypothesis.variations if each.guesses)


def _refinements(evidence: Evidence, rough: Hypothesis) -> Iterator[tuple[Variation, ...]]:
    """Harmless small numbers that right code adds, the fewest first."""
    guards: list[tuple[Variation, ...]] = [()]
    if is_cross_entropy(evidence.model) and not rough.in_slot("likelihood"):
        guards.append((GUARD,))
    floors: list[tuple[Variation, ...]] = [()]
    if rough.in_slot("scale") and not rough.in_slot("floor"):
        floors += [(floor,) for floor in FLOORS]
    if rough.in_slot("kl") == "analytic" and has_standard_kl(evidence.model) and not rough.in_slot("kl formula"):
        floors += [(guard,) for guard in KL_GUARDS]
    yield from sorted((guard + floor for guard, floor in product(guards, floors)), key=len)


def settle(evidence: Evidence, rough: Hypothesis) -> list[Hypothesis]:
    """The forms of a rough fit that give every number and have the fewest numbers changed; none if it was only near."""
    tolerance, plain = evidence.tolerance(rough), {"weight": evidence.beta, "constant": 0.0}

    def attempt(start: Hypothesis, *free: str) -> tuple[Hypothesis | None, float]:
        start = start.setting({name: value for name, value in plain.items() if name not in free})
        found, miss = fit(evidence, start, evidence.whole, ["factor", *free, *start.fitted], tolerance / 100)
        is_exact = miss < 100 * tolerance and is_allowed(found) and not evidence.wrong_blocks(found)
        return found if is_exact else None, miss

    for refinements in _refinements(evidence, rough):
        start = rough.adding(*refinements)
        if found := attempt(start)[0]:
            return [found]
        loose, miss = attempt(start, *plain)
        if loose:
            return [found for name in plain if (found := attempt(loose, name)[0])] or [loose]
        if miss > 5 * ROUGH:
            break
    return []


def _rounded(number: float) -> float:
    """The simple fraction that a fitted coefficient is, if it is one."""
    fraction = float(Fraction(number).limit_denominator(100))
    return fraction if abs(fraction - number) < 2e-4 * abs(number) else number


def with_fitted_formula(evidence: Evidence, exact_kl: Hypothesis) -> Hypothesis | None:
    """The hypothesis with the closed form that gives the KL's gradient, if that is a slip."""
    view, link = evidence.kl_view, LINKS[exact_kl.in_slot("scale") or "log-variance"]
    without_kl = evidence.predicted(exact_kl.setting({"weight": 0.0}), view)

    def predict(feature: Feature) -> Array:
        alone = exact_kl.adding(Variation("kl formula", "", with_formula(feature, link)))
        return evidence.predicted(alone.setting({"weight": 1.0}), view) - without_kl

    formula = find_formula(predict, evidence.target(view)[0] - without_kl)
    if formula is None or not formula.coefficients:
        return None
    weight = name_slip(formula, None, evidence.beta).weight
    coefficients = {name: _rounded(each) for name, each in formula.over(weight).coefficients.items()}
    formula = Formula(coefficients, RIGHT_CONSTANT)
    if formula.has(RIGHT):
        return None
    mistake = Mistake("kl formula", name_slip(formula, None, 1).cause, with_formula(formula, link), formula=formula)
    return exact_kl.adding(mistake).setting({"weight": weight})
