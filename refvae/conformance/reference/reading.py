"""One hypothesis, in the user's terms: its conventions, and its faults by part."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np

from refvae.conformance.catalogue import FAULTS, PARTS
from refvae.conformance.finding import Finding
from refvae.conformance.links import LINKS
from refvae.conformance.reference.evidence import Evidence
from refvae.conformance.reference.kls import FREE_BITS
from refvae.conformance.reference.likelihoods import GUARD
from refvae.conformance.reference.variation import Convention, Deliberate, Hypothesis, Mistake
from refvae.conformance.sizes import Sizes, advice, blame_weight
from refvae.conformance.slips import name_slip
from refvae.distributions.gaussian import LOG_2PI

NORMALISER = "likelihood constant"  # of a fixed variance: leaving it out is a convention


def fixed_variance(evidence: Evidence) -> float | None:
    """The declared variance, if the likelihood is a squared error."""
    density = evidence.model.likelihood
    if list(density.heads(evidence.model.data_dim)) != ["mean"] or not density.smooth:
        return None
    slopes = [density.log_density(np.full(1, x), {"mean": np.zeros(1)})[1](np.ones(1))["mean"][0] for x in (1.0, 2.0)]
    return float(1 / slopes[0]) if math.isclose(slopes[1], 2 * slopes[0]) else None


@dataclass(frozen=True)
class Reading:
    evidence: Evidence
    hypothesis: Hypothesis
    sizes: Sizes

    @cached_property
    def findings(self) -> dict[str, Finding]:
        findings = {part: Finding() for part in PARTS}
        constants = self._constants() if self.hypothesis.constant else []
        for mistake in self.hypothesis.mistakes:
            text = mistake.text.format(round(self.hypothesis.numbers.get(mistake.slot, 0), 6) + 0.0)
            if mistake.formula:
                holds_constant = mistake.name == "kl-formula" and constants in (["kl-constant"], None)
                text = self._formula_text(mistake, holds_constant)
                constants = [] if holds_constant else constants
            findings[mistake.part or FAULTS[mistake.name].part].fail(mistake.name, text)
        is_a_number = self._is_kl_absent and constants in (["kl-constant"], None) and len(self.evidence.cases) > 1
        if is_a_number:
            findings["kl"].fail("kl-detached", "in every case the KL is the same number, which sends back no gradient")
            findings["balance"].doubt = "the KL has no gradient to weigh"
        else:
            self._judge_weight(findings)
            self._judge_constant(constants, findings)
        balance = findings["balance"]
        if "kl-formula" in findings["kl"].faults and (balance.is_unexplained or "kl-sign" in balance.faults):
            findings["balance"] = Finding(doubt="a wrong formula has no one weight")
        self._describe(findings)
        return findings

    @property
    def causes(self) -> list[str]:
        return [cause for finding in self.findings.values() for cause in finding.faults]

    @property
    def conventions(self) -> dict[str, Any]:
        return {name: value for finding in self.findings.values() for name, value in finding.conventions.items()}

    @property
    def mended(self) -> Hypothesis:
        """The same conventions without the faults."""
        right = self.hypothesis.keeping(lambda variation: not isinstance(variation, Mistake))
        keeps_constant = self.hypothesis.constant and self._constants() == [NORMALISER]
        return right.setting({"weight": self.evidence.beta, "constant": right.constant if keeps_constant else 0.0})

    def _formula_text(self, mistake: Mistake, holds_constant: bool) -> str:
        assert mistake.formula
        shift = self.hypothesis.constant / (self.hypothesis.weight * self.evidence.model.latent_dim)
        formula = replace(mistake.formula, constant=mistake.formula.constant - (shift if holds_constant else 0))
        return name_slip(formula, None, 1).text

    @property
    def _tolerance(self) -> float:
        """Of the KL's weight."""
        return 1e-3 if self.evidence.precision == "float32" else 1e-8

    @property
    def _is_kl_absent(self) -> bool:
        return abs(self.hypothesis.weight) < 100 * self._tolerance**2 * self.evidence.beta

    def _judge_weight(self, findings: dict[str, Finding]) -> None:
        weight, beta, finding = self.hypothesis.weight, self.evidence.beta, findings["balance"]
        if math.isclose(weight, float(f"{weight:.3g}"), rel_tol=self._tolerance / 20):
            weight = float(f"{weight:.3g}")
        if self._is_kl_absent:
            finding.fail("kl-weighted", "the KL has weight 0: it is left out")
            findings["kl"].doubt = "it is left out"
            return
        if weight < 0:
            finding.fail("kl-sign")
        as_written = 0 if beta == 1 else 1e-5  # a β such as 0.333333
        if math.isclose(abs(weight), beta, rel_tol=self._tolerance + as_written):
            return
        remark = advice(weight) if weight > 0 and beta == 1 and not findings["kl"].faults else ""
        if weight > 0 and beta and (variance := fixed_variance(self.evidence)):
            other = f"{variance * weight / beta:.4g}, and not {variance:g}"
            finding.notes.append(f"The same loss is the ELBO for a decoder variance of {other}.")
            remark = ""
        in_the_loss = abs(weight * self.hypothesis.factor) / self.sizes.rows
        blame_weight(finding, abs(weight), beta, in_the_loss, self.sizes, remark)

    def _known_constants(self) -> dict[str, list[float]]:
        """For each well-known cause, the amounts that it adds to a row's value."""
        hypothesis, model = self.hypothesis, self.evidence.model
        D, K, weight, known = model.data_dim, model.latent_dim, hypothesis.weight, {}
        if self.evidence.is_bound:
            temperature = D if hypothesis.in_slot("temperature") else 1
            known["iwae-log-k-missing"] = [temperature * math.log(self.sizes.draws) / n for n in (1, self.sizes.rows)]
        if variance := fixed_variance(self.evidence):
            known[NORMALISER] = [D / 2 * (a + b) for a in (0, LOG_2PI) for b in (0, math.log(variance))]
            if weight > 0 and self.evidence.beta:  # the normaliser of the variance for which the weight is right
                other = variance * weight / self.evidence.beta
                its_normaliser = D / 2 * other / variance * math.log(2 * math.pi * other)
                known[NORMALISER].append(known[NORMALISER][-1] - its_normaliser)
        elif "log_var" in model.likelihood.heads(D):
            known["gaussian-constant-dropped"] = [D / 2 * LOG_2PI]
        amounts = [K / 2, K, 0.5, 1, (K - 1) / 2]
        if hypothesis.in_slot("kl") != "analytic":
            amounts.append(K / 2 * LOG_2PI)
        return known | {"kl-constant": [sign * weight * amount for sign in (1, -1) for amount in amounts]}

    def _constants(self) -> list[str] | None:
        """The fewest well-known causes that add up to the constant; None if there are none."""
        known = self._known_constants()
        slack = self.evidence.tolerance(self.hypothesis) * self.evidence.outcome(self.hypothesis, 0).size
        for count in range(1, len(known) + 1):
            for causes in combinations(known, count):
                totals = [sum(amounts) for amounts in product(*(known[cause] for cause in causes))]
                if np.abs(np.subtract(totals, self.hypothesis.constant)).min() <= slack:
                    return list(causes)
        return None

    def _judge_constant(self, causes: list[str] | None, findings: dict[str, Finding]) -> None:
        offset = f"the objective is {abs(self.hypothesis.constant):.6g} nats a row from the one that its gradient is of"
        if causes is None and len(self.evidence.cases) == 1:
            findings["balance"].doubt = f"the value disagrees with the gradient: {offset}.\nA further term would do so"
        elif causes is None:
            findings["balance"].fail("kl-constant", f"in every case {offset}")
        for cause in causes or ():
            if cause != NORMALISER:
                findings[FAULTS[cause].part].fail(cause)
            elif self.hypothesis.weight == self.evidence.beta:
                findings["likelihood"].conventions[NORMALISER] = "dropped"

    def _reduction(self) -> str:
        factor, rows, entries = abs(self.hypothesis.factor), self.sizes.rows, self.evidence.model.data_dim
        usual = {"mean": 1, "sum": rows, "mean over pixels": 1 / entries, "sum, mean over pixels": rows / entries}
        tolerance = 1e-5 if self.evidence.precision == "float32" else 1e-11
        named = [name for name, value in usual.items() if math.isclose(factor, value, rel_tol=tolerance)]
        return named[0] if named else f"mean × {factor:.6g}"

    def _describe(self, findings: dict[str, Finding]) -> None:
        hypothesis, beta = self.hypothesis, self.evidence.beta
        conventions = findings["balance"].conventions
        conventions |= {"objective": "elbo" if hypothesis.factor > 0 else "loss", "reduction": self._reduction()}
        for variation in hypothesis.variations:
            number = hypothesis.numbers.get(variation.slot)
            if variation is GUARD:
                findings["likelihood"].limit("log-clamped", f"by log(p + {number:.2g}), even at ordinary weights")
            elif variation.name == FREE_BITS:
                conventions |= {variation.name: "yes", f"{variation.name} floor": float(f"{number:.4g}")}
            elif isinstance(variation, Convention | Deliberate) and variation.guesses:
                conventions[variation.name] = float(f"{number:.4g}")
            elif isinstance(variation, Convention):
                conventions[variation.slot] = variation.name
        conventions |= {"beta": beta} if beta != 1 else {}
        conventions["precision"] = self.evidence.precision
        findings["sample"].summary = "as specified"
        if scale := hypothesis.in_slot("scale"):
            findings["sample"].summary = f"z = μ + σ ε, with σ = {LINKS[scale].formula.format('head')}"
        findings["kl"].summary = f"the {hypothesis.in_slot('kl')} form"
        findings["likelihood"].summary = type(self.evidence.model.likelihood).__name__
        findings["balance"].summary = "the KL has weight 1" if beta == 1 else f"the KL has the declared weight {beta:g}"
