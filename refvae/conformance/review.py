"""From explanations to a verdict, in words."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refvae.conformance.diagnosis import Diagnosis
from refvae.conformance.evidence import VALUE, Evidence, Explanation
from refvae.conformance.faults import NORMALISER
from refvae.conformance.variant import Variant
from refvae.distributions.gaussian import LOG_2PI, Gaussian
from refvae.report import Report

Findings: TypeAlias = dict[str, str]  # a fault's id, and what to tell the author
CONSTANTS = {
    "iwae-log-k-missing": "The bound lacks its − log k.",
    "gaussian-constant-dropped": "log 2π is missing from the Gaussian likelihood.",
    "kl-constant": "The KL's constant is wrong or missing: the ELBO is off by {:+.6g} an example in all.",
    NORMALISER: "",
}


@dataclass(frozen=True)
class VerifyReport(Report):
    causes: list[str] = field(default_factory=list)  # the ids of the faults that fit
    conventions: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)  # an id, and where the candidate stops being right
    blocks: list[str] = field(default_factory=list)  # the gradient blocks, and "value", that are off
    terms: list[str] = field(default_factory=list)  # where the error lies: "likelihood", "kl", "sample", "encoder"
    kl_weight: float | None = None
    unseen: list[str] = field(default_factory=list)  # faults that this evidence could not have shown
    stage: str | None = None  # the first intermediate result that differs, if they were given

    def __str__(self) -> str:
        lines = [super().__str__()]
        if self.causes:
            lines.append(f"Causes: {', '.join(self.causes)}.")
        if self.conventions:
            shown = {name: f"{v:.6g}" if isinstance(v, float) else v for name, v in self.conventions.items()}
            lines.append("Conventions: " + ", ".join(f"{name} = {value}" for name, value in shown.items()) + ".")
        lines += [f"Limit ({name}): {where}" for name, where in self.limits.items()]
        if self.unseen:
            lines.append(f"Not seen from here: {', '.join(self.unseen)}.")
        return "\n".join(lines)

    def failing(self, text: str, *causes: str) -> "VerifyReport":
        """This report with one more reason to fail."""
        explanation = f"{self.explanation}\n{text}" if self.verdict == "fail" else text
        return replace(self, verdict="fail", explanation=explanation, causes=[*dict.fromkeys([*self.causes, *causes])])


def _close(evidence: Evidence, a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3 if evidence.precision == "float32" else 1e-8)


def _weight_findings(evidence: Evidence, weight: float) -> Findings:
    D, K, B = evidence.model.data_dim, evidence.model.latent_dim, len(evidence.cases[0].x)
    ratio, found = weight / evidence.beta, {}
    size = f"Your KL term has weight {weight:.6g}" + (f", not the declared {evidence.beta:g}:" * (evidence.beta != 1))
    size += " its ratio to that is" * (evidence.beta != 1)
    if abs(ratio) < (1e-6 if evidence.precision == "float32" else 1e-11):
        return {"kl-weighted": "Your KL term has weight 0: it is left out."}
    if ratio < 0:
        found["kl-sign"] = "The KL enters with the wrong sign: it has to be subtracted from the log-likelihood."
        if _close(evidence, -ratio, 1):
            return found
    minus = "−" * (ratio < 0)
    known = [
        (1 / K, "kl-averaged", "1/latent_dim: it is averaged over the latents where it should be summed"),
        (D, "likelihood-averaged", "data_dim: the likelihood is averaged over the pixels where it should be summed"),
        (D / K, "kl-weighted", "data_dim/latent_dim: each term is averaged over its own elements; sum both"),
        (1 / B, "kl-weighted", "1/batch_size: it is averaged over the batch while the likelihood is summed"),
        (B, "kl-weighted", "batch_size: it is summed over the batch while the likelihood is averaged"),
    ]
    matches = [(name, text) for value, name, text in known if _close(evidence, abs(ratio), value)]
    matches = [match for match in matches if match[0] != "kl-weighted"] or matches
    if not matches:
        advice = "If that is meant, declare it with beta=."
        if isinstance(getattr(evidence.model.likelihood, "variance", None), float):
            advice += " A plain sum of squared errors is the likelihood for decoder_variance=0.5."
        return found | {"kl-weighted": f"Your KL term has weight {weight:.6g}, not {evidence.beta:g}. {advice}"}
    return found | {name: f"{size} = {minus}{text}." for name, text in matches}


def _constant_findings(evidence: Evidence, variant: Variant) -> Findings:
    """The fewest well-known constants that add up to the variant's; if there are none, it is the KL's."""
    model, draws = evidence.model, evidence.cases[0].eps.shape[:-1]
    D, K, known = model.data_dim, model.latent_dim, {}
    if len(draws) > 1:
        known["iwae-log-k-missing"] = [variant.temperature * math.log(draws[0]) / n for n in (1, draws[1])]
    if isinstance(model.likelihood, Gaussian):
        if isinstance(variance := model.likelihood.variance, str):
            known["gaussian-constant-dropped"] = [D / 2 * LOG_2PI]
        else:
            known[NORMALISER] = [D / 2 * (a + b) for a in (0, LOG_2PI) for b in (0, math.log(variance))]
    sampled = [K / 2 * LOG_2PI] * (variant.estimator != "analytic-kl")
    known["kl-constant"] = [s * variant.weight * n for s in (1, -1) for n in (K / 2, K, 0.5, 1, (K - 1) / 2, *sampled)]
    slack = evidence.tolerance(variant) * evidence.outcome(variant, 0).size
    texts = CONSTANTS | {"kl-constant": CONSTANTS["kl-constant"].format(variant.constant)}
    for n in range(1, len(known) + 1):
        fitting = {
            name: texts[name]
            for names in combinations(known, n)
            if any(abs(sum(amounts) - variant.constant) <= slack for amounts in product(*(known[m] for m in names)))
            for name in names
        }
        if fitting:
            return {NORMALISER: ""} if n == 1 and NORMALISER in fitting else fitting
    return {"kl-constant": texts["kl-constant"]}


class Reading(NamedTuple):
    """One explanation, in the user's terms."""

    explanation: Explanation
    findings: Findings
    conventions: dict[str, Any]

    @property
    def mended(self) -> Explanation:
        """The same conventions without the faults."""
        options, variant = self.explanation.options, self.explanation.variant
        right = Explanation(factor=self.explanation.factor).adding(*(o for o in options if not o.review))
        is_convention = NORMALISER in self.conventions and all(option.slot != NORMALISER for option in options)
        constant = variant.constant if is_convention else 0.0
        return right.setting(
            floor=variant.floor, guard=variant.guard, constant=constant, weight=self.conventions.get("beta", 1.0)
        )


def read(evidence: Evidence, explanation: Explanation) -> Reading:
    variant, factor = explanation.variant, float(abs(explanation.factor))
    D, B = evidence.model.data_dim, len(evidence.cases[0].x)
    reductions = {"mean": 1, "sum": B, "mean over pixels": 1 / D, "sum, mean over pixels": B / D}
    exact = 1e-5 if evidence.precision == "float32" else 1e-11
    named = [name for name, value in reductions.items() if math.isclose(factor, value, rel_tol=exact)]
    conventions: dict[str, Any] = {
        "objective": "elbo" if explanation.factor > 0 else "loss",
        "reduction": named[0] if named else f"mean × {factor:.6g}",
        **{option.slot: option.name for option in explanation.options if not option.review},
        **({"sigma floor": variant.floor} if variant.floor else {}),
        **({"beta": evidence.beta} if evidence.beta != 1 else {}),
        "precision": evidence.precision,
    }
    numbers = {"noise_number": round(variant.noise_number, 6) + 0.0}
    findings = {option.name: option.review.format(**numbers) for option in explanation.faults}
    if variant.weight != evidence.beta:
        findings |= _weight_findings(evidence, variant.weight)
    if variant.constant:
        findings |= _constant_findings(evidence, variant)
        if findings.pop(NORMALISER, None) is not None:
            conventions[NORMALISER] = "dropped"
    return Reading(explanation, findings, conventions)


def _place(evidence: Evidence, right: Explanation) -> tuple[list[str], list[str], list[str]]:
    """The blocks and the terms in which the candidate departs from `right`, and sentences that say so.

    In a cut case the likelihood sends nothing to the encoder and sees nothing of z, which tells the terms apart.
    """
    errors, tolerance, model = evidence.errors(right), evidence.tolerance(right.variant), evidence.model
    wrong = [name for name, error in errors.items() if error.max() > tolerance]
    cut, terms = evidence.named("cut"), set()
    heads = [name for name in wrong if name != VALUE and "hidden" not in name]
    in_decoder = [name for name in wrong if name in model.decoder.blocks]
    if cut and in_decoder:
        outputs = [name for name in heads if name in in_decoder]
        terms.add("sample" if outputs and all(errors[n][cut].max() <= tolerance for n in outputs) else "likelihood")
    for name in set(wrong) - {VALUE, *in_decoder} if cut else ():
        if not set(heads) - set(in_decoder):
            terms.add("encoder")
        elif errors[name][cut].max() > tolerance:
            terms.add("kl")
        elif name in heads and not in_decoder:
            terms.add("likelihood")
    if VALUE in wrong and cut and not in_decoder:  # case 0 and the first cut case share their KL
        a, b = (
            evidence.observed[i][VALUE][0] / right.factor - evidence.outcome(right.variant, i).value
            for i in (0, cut[0])
        )
        terms.add("kl" if abs(a - b) <= 2 * tolerance * evidence.outcome(right.variant, 0).size else "likelihood")
    places = {
        "likelihood": "the likelihood term"
        + "'s gradient on its way to the encoder" * (not in_decoder and VALUE not in wrong),
        "sample": "the sample z, or the decoder's use of it",
        "kl": "the KL term" + ", or the heads' own backward pass" * (VALUE not in wrong),
        "encoder": "the encoder's backward pass: both terms reach its heads intact",
    }
    sentences = [f"The error lies in {' and in '.join(places[t] for t in places if t in terms)}."] * bool(terms)
    if not in_decoder and "likelihood" not in terms:
        sentences.append("The likelihood and its gradient are right." if cut else "The likelihood's gradient is right.")
    return wrong, sorted(terms), sentences


def _sizes(evidence: Evidence, right: Explanation, wrong: list[str]) -> Iterator[str]:
    """For each wrong block, its worst entry."""
    for name, errors in evidence.errors(right).items():
        if name in wrong:
            i = int(errors.argmax())
            expected = right.factor * evidence.block(evidence.outcome(right.variant, i), name)
            seen = evidence.observed[i][name]
            index = np.unravel_index(np.nan_to_num(np.abs(seen - expected), nan=np.inf).argmax(), seen.shape)
            entry = name + ("" if name == VALUE else str([int(n) for n in index]))
            yield f"  {entry} is {seen[index]:.9g} for {expected[index]:.9g}, off by {errors[i]:.1e} of the block"


def review(diagnosis: Diagnosis, expect: Mapping[str, Any]) -> tuple[VerifyReport, Reading]:
    """The verdict on the evidence, and the reading of it that the verdict rests on."""
    evidence = diagnosis.evidence
    readings = [read(evidence, explanation) for explanation in diagnosis.explanations()]
    matched = bool(readings)
    readings = readings or [read(evidence, diagnosis.nearest())]
    # Keep the readings with the fewest faults, then fitted numbers, then surprises among the conventions.
    surprises = [sum(r.conventions.get(name, value) != value for name, value in expect.items()) for r in readings]
    misses = [(len(r.findings), evidence.adjusted(r.explanation), n) for r, n in zip(readings, surprises, strict=True)]
    readings = [reading for reading, n in zip(readings, misses, strict=True) if n == min(misses)]
    first = readings[0]
    report = VerifyReport(
        "pass", "the value and every block of the gradient match the reference.", conventions=first.conventions
    )
    if first.explanation.variant.guard:
        where = f"log(p + {first.explanation.variant.guard:.2g}) is slightly off even at ordinary weights."
        report = replace(report, limits={"log-clamped": where})
    if matched:
        report = replace(report, kl_weight=first.explanation.variant.weight)
    if matched and not first.findings:
        return report, first

    lines, causes = list(first.findings.values()), dict(first.findings)
    for other in readings[1:]:
        if news := {name: text for name, text in other.findings.items() if name not in causes}:
            differing = [f"{n} = {v}" for n, v in other.conventions.items() if first.conventions.get(n) != v]
            lines.append(
                f"The same function, read otherwise ({', '.join(differing) or 'same conventions'}): "
                + " ".join(news.values())
            )
            causes |= news
    right = first.mended if matched else first.explanation
    wrong, terms, sentences = _place(evidence, right)
    if matched:
        lines += [sentence for sentence in sentences if sentence.endswith("right.")]
    else:
        opening = "There is also an error" if lines else "There is an error"
        lines += [f"{opening} that fits no known mistake.", *sentences, *_sizes(evidence, right, wrong)]
        lines += [] if VALUE in wrong else ["The value is right."]
        ratios = [seen[VALUE][0] / evidence.outcome(right.variant, i).value for i, seen in enumerate(evidence.observed)]
        if wrong == [VALUE] and len(ratios) > 1 and _close(evidence, min(ratios), max(ratios)):
            lines, terms = [f"The gradient is that of {right.factor / ratios[0]:.6g} times the value returned."], []
        elif any(name in evidence.model.decoder.blocks for name in wrong):  # its conventions are only a guess
            report = replace(report, conventions={"precision": evidence.precision})
    return replace(report.failing("\n".join(lines), *causes), blocks=wrong, terms=terms), first
