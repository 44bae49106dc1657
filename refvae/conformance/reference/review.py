"""From the hypotheses that fit to findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refvae.conformance.catalogue import UNLISTED
from refvae.conformance.finding import Finding
from refvae.conformance.reference.evidence import VALUE, Evidence, View
from refvae.conformance.reference.placing import Departure, place_unlisted
from refvae.conformance.reference.reading import NORMALISER, Reading, fixed_variance
from refvae.conformance.reference.search import Search, adjustments
from refvae.conformance.reference.variation import ORDER, Hypothesis
from refvae.conformance.report import VaeReport, write_report
from refvae.conformance.sizes import Sizes
from refvae.errors import InputError

UNSAID = {NORMALISER: "kept", "sigma floor": 0.0, "variance floor": 0.0, "free bits": "no"}  # named only if otherwise
SPECIFIED = {
    "objective": "elbo",
    "reduction": "mean",
    "scale": "log-variance",
    "decoder scale": "log-variance",
    "weights": "(out, in)",
    "pool": "bound",
    **UNSAID,
}
FORMS = {"pathwise": "sampled", "analytic-kl": "analytic", "iwae": "sampled"}


def expectations(expect: Mapping[str, Any] | str | None, estimator: str, decoder_mean: str) -> dict[str, Any]:
    """The conventions to insist on. Naming an estimator other than pathwise or iwae insists on its form."""
    form = {"kl": FORMS.get(estimator, estimator)}
    if expect == "specified":
        return SPECIFIED | form | {"decoder mean": decoder_mean}
    known = {*SPECIFIED, "kl", "decoder mean", "precision"}
    if expect is not None and not (isinstance(expect, Mapping) and expect.keys() <= known):
        raise InputError(f'expect is {expect!r}; it has to be "specified" or a dict with keys from {sorted(known)}')
    return ({} if estimator in ("pathwise", "iwae") else form) | dict(expect or {})


def sizes_of(evidence: Evidence) -> Sizes:
    model, (*draws, rows, _) = evidence.model, evidence.cases[0].eps.shape
    return Sizes(rows, draws[0] if draws else 1, [model.data_dim], [], [model.latent_dim], [])


@dataclass
class Review:
    """What the evidence shows. Each way in adds what only it can see, and then asks for the report."""

    reading: Reading
    is_explained: bool  # the reading gives every number; otherwise it is only the nearest
    findings: dict[str, Finding]
    measured: dict[str, Any] = field(default_factory=dict)  # further fields of the report
    has_other_networks: bool = False  # than the model's

    @property
    def is_right(self) -> bool:
        return self.is_explained and not any(finding.faults for finding in self.findings.values())

    def part(self, name: str) -> Finding:
        return self.findings.setdefault(name, Finding())

    def withdraw(self, *parts: str) -> None:
        """Take back what was said of these parts, and the numbers that rested on it."""
        for part in parts:
            self.findings[part].faults.clear()
            self.findings[part].doubt = ""
        self.measured.pop("kl_weight", None)
        self.measured.pop("decoder_variance", None)

    def report(self, expect: Mapping[str, Any], strict: bool) -> VaeReport:
        """Conventions that are not the expected ones fail, and if `strict`, so do limits."""
        found = {name: value for finding in self.findings.values() for name, value in finding.conventions.items()}
        surprises = {name: wanted for name, wanted in expect.items() if (UNSAID | found).get(name, wanted) != wanted}
        if surprises and self.is_explained:
            texts = [
                f"its {name} is {found.get(name)!r}, but {wanted!r} is expected" for name, wanted in surprises.items()
            ]
            self.part("conventions").fail(UNLISTED, "\n".join(texts))
        for finding in self.findings.values() if strict else ():
            finding.fail_on_limits()
        if found:
            listed = ", ".join(f"{name} = {value}" for name, value in found.items())
            self.findings["balance"].notes.append(f"Conventions: {listed}.")
        return write_report(self.findings, **self.measured)


def _simplest(readings: list[Reading], expect: Mapping[str, Any]) -> list[Reading]:
    """Those with the fewest faults and doubts, then fitted numbers, then surprises; the earliest stage first."""

    def cost(reading: Reading) -> tuple[int, int, int]:
        doubts = bool(reading.findings["balance"].doubt)
        surprises = sum(reading.conventions.get(name, value) != value for name, value in expect.items())
        return len(reading.causes) + doubts, adjustments(reading.hypothesis, reading.evidence.beta), surprises

    least = min(map(cost, readings))
    tied = [reading for reading in readings if cost(reading) == least]
    return sorted(tied, key=lambda reading: [ORDER.index(each.slot) for each in reading.hypothesis.mistakes])


def _add_other_readings(first: Reading, others: list[Reading]) -> None:
    """Where two explanations are the same function, both are given."""
    for other in others:
        differing = [
            f"{name} = {value}" for name, value in other.conventions.items() if first.conventions.get(name) != value
        ]
        opening = f"or else, with {', '.join(differing)}" if differing else "or else"
        for part, finding in other.findings.items():
            for cause, text in finding.faults.items():
                if cause not in first.causes:
                    first.findings[part].fail(cause, f"{opening}: {text}")


def _factor_on_the_gradient(evidence: Evidence, right: Hypothesis) -> float | None:
    """If the gradient is that of a multiple of the value: the multiple."""
    view = View(evidence.whole.cases, [VALUE])
    ratios = evidence.predicted(right, view) / evidence.target(view)[0]
    return float(ratios[0]) if len(ratios) > 1 and np.ptp(ratios) < 1e-3 * abs(ratios[0] - 1) else None


def _unexplained(reading: Reading) -> Review:
    departure, findings = Departure(reading.evidence, reading.hypothesis), reading.findings
    measured = {"blocks": departure.blocks, "terms": departure.terms}
    factor = _factor_on_the_gradient(reading.evidence, reading.hypothesis) if departure.blocks == [VALUE] else None
    if factor:
        findings["balance"].fail("gradient-mismatch", f"the gradient is that of {factor:.6g} times the value returned")
        return Review(reading, False, findings, measured | {"terms": []})
    place_unlisted(departure, findings)
    if departure.in_decoder:  # then the conventions are only a guess
        findings["balance"].conventions = {"precision": reading.evidence.precision}
    return Review(reading, False, findings, measured)


@np.errstate(all="ignore")
def review(search: Search, expect: Mapping[str, Any], sizes: Sizes | None = None) -> Review:
    evidence, sizes = search.evidence, sizes or sizes_of(search.evidence)
    readings = [Reading(evidence, hypothesis, sizes) for hypothesis in search.explanations()]
    if not readings:
        return _unexplained(Reading(evidence, search.nearest(), sizes))
    first, *others = _simplest(readings, expect)
    _add_other_readings(first, others)
    weight = float(f"{first.hypothesis.weight:.9g}")
    variance = fixed_variance(evidence)
    measured: dict[str, Any] = {} if first.findings["balance"].doubt and first.causes else {"kl_weight": weight}
    if measured and variance and weight > 0 and evidence.beta:
        measured["decoder_variance"] = variance * weight / evidence.beta
    if first.causes:
        departure = Departure(evidence, first.mended)
        measured |= {"blocks": departure.blocks, "terms": departure.terms}
    return Review(first, True, first.findings, measured)
