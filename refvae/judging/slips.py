"""Putting a name to the formula of a wrong KL."""

from itertools import product

import numpy as np

from refvae.judging.catalogue import FAULTS
from refvae.judging.formula import REVERSED, RIGHT, RIGHT_CONSTANT, SAME, Formula, number, side_by_side
from refvae.judging.links import LINK_POINTS, LINKS, link_of
from refvae.judging.measurements import Kl
from refvae.judging.statements import Fault, Statements
from refvae.layout import Array

POWERS = {"σ": 1, "σ²": 2}


def _right_for_another_sigma(formula: Formula, sigma_by_head: Array) -> Fault | None:
    """½ μ² + ½ c σ^p − (p / 2) log σ is the right KL of a Gaussian with the variance c σ^p."""
    for feature, power in POWERS.items():
        factor = 2 * formula.coefficients.get(feature, 0)
        if factor <= 0 or not formula.has({"μ²": 0.5, feature: factor / 2, "log σ": -power / 2}):
            continue
        if link_of(np.sqrt(factor * sigma_by_head**power)) is None:  # nobody would have meant that σ
            continue
        if power == 1:
            scale = "σ²" if abs(factor - 1) < SAME else f"{number(1 / factor)} σ²"
            text = f"z = μ + {scale} ε, for σ as your KL reads it. If the head is a variance, the sample lacks a root;"
            return Fault("variance-as-scale", f"{text}\nif it is σ, the KL lacks a square.")
        text = f"z = μ + {factor**-0.5:.4g} σ ε, for σ as your KL reads it; the noise has to be used as it is drawn"
        return Fault("noise-scaled", text)
    return None


def _right_for_a_usual_link(formula: Formula, sigma_by_head: Array) -> Fault | None:
    """The KL is right for a usual reading of the head h, and the sample's is no usual one, or is h as it is."""
    in_sample = link_of(sigma_by_head)
    if in_sample not in (None, "sigma"):
        return None
    right = Formula(RIGHT, RIGHT_CONSTANT)
    for usual in LINKS.values():
        excess = formula(1.0, sigma_by_head, LINK_POINTS) - right(1.0, usual.sigma(LINK_POINTS), LINK_POINTS)
        if np.abs(excess).max() < SAME:
            text = f"{FAULTS['noise-scaled'].text}, which is {usual.formula.format('head')}"
            if in_sample == "sigma":
                return Fault("variance-as-scale", f"{text}, but by the head itself")
            return Fault("noise-scaled", text)
    return None


def _of_the_sample(formula: Formula, kl: Kl) -> Fault | None:
    """The sample's fault, if the formula is a right KL for the σ that was meant."""
    weight = 2 * formula.coefficients.get("μ²", 0)
    if weight == 0 or not kl.sigma_by_head:
        return None
    scaled = formula.over(weight)
    fault = _right_for_another_sigma(scaled, np.array(kl.sigma_by_output or kl.sigma_by_head))
    return fault or _right_for_a_usual_link(scaled, np.array(kl.sigma_by_head))


def _miscounted(features: list[str], ratio: float) -> str:
    """These features all have `ratio` times their right coefficient."""
    names = " and ".join(features)
    if ratio == 0:
        return f"{names} {'is' if len(features) == 1 else 'are'} missing"
    if ratio == -1:
        return f"the sign of {names} is wrong"
    if ratio == 2 and "log σ" not in features:
        return f"the ½ is missing on {names}"
    return f"{names} {'counts' if len(features) == 1 else 'count'} {ratio:g} times"


def _headline(formula: Formula) -> tuple[str, str]:
    """The fault's id, and the first line about it."""
    if formula.has(REVERSED):
        return "kl-reversed", FAULTS["kl-reversed"].text
    for variance, log in product(("σ", "σ²"), (-0.5, -1.0)):
        if formula.has({"μ²": 0.5, variance: 0.5, "log σ": log}):
            return "kl-sigma-for-variance", FAULTS["kl-sigma-for-variance"].text
    ratios = {round(formula.coefficients.get(name, 0) / RIGHT[name], 3) for name in formula.wrong_features}
    if formula.coefficients.keys() <= RIGHT.keys() and len(ratios) == 1:
        return "kl-formula", _miscounted(formula.wrong_features, ratios.pop())
    if formula.reads_the_head:
        return "kl-formula", "it reads the scale head h in another way than your sample does"
    return "kl-formula", FAULTS["kl-formula"].text


def _least_at(formula: Formula) -> list[str]:
    """Where the formula pulls σ, if that is not the prior's 1."""
    if formula.reads_the_head:
        return []
    sigma = np.geomspace(0.01, 10, 3001)
    values = np.broadcast_to(formula(np.zeros(1), sigma, sigma), sigma.shape)
    best = int(np.argmin(values))
    if best in (0, len(sigma) - 1) or abs(sigma[best] - 1) < 0.02:
        return []
    return [f"Yours is least at σ = {sigma[best]:.2f}, not at the prior's 1."]


def name_slip(kl: Kl, formula: Formula, expected_link: str | None) -> Statements:
    """The formula is per unit of the KL's weight. The slip may be the sample's, unless that has the expected link."""
    remarks = []
    if kl.overwritten_at:
        remarks.append("This line overwrites the scale head in place, so the KL reads its result and not the head.")
    is_sample_as_expected = expected_link and expected_link == link_of(np.array(kl.sigma_by_head))
    if not is_sample_as_expected and (fault := _of_the_sample(formula, kl)):
        yield Fault(fault.cause, "\n".join([fault.text, *remarks]), kl.overwritten_at or kl.sample_place, part="sample")
        return
    cause, headline = _headline(formula)
    if kl.reads_a_prior:
        remarks.append("Both are shown with the prior's heads at 0.")
    lines = [headline, *(f"  {line}" for line in side_by_side(formula)), *_least_at(formula), *remarks]
    yield Fault(cause, "\n".join(lines), kl.overwritten_at or kl.place)
