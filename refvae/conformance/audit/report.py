"""An audit's findings, in words."""

import linecache
import os
from dataclasses import dataclass, field
from typing import Any

from refvae.conformance.audit.finding import Finding, Status
from refvae.conformance.audit.step.graph import Place
from refvae.report import Report, Verdict

PARTS = ("sample", "kl", "likelihood", "balance")
NOTES = {
    ("free bits", "yes"): "Free bits: where the KL is small, it is not lowered further.",
    ("targets", "grey, under a Bernoulli"): "The targets are grey, and a Bernoulli is normalised only on 0 and 1.",
    ("objective", "elbo"): "The value is the ELBO and not its negative, so training has to raise it.",
}
LABELS = {"pass": "pass", "fail": "FAIL", "unchecked": "unchecked"}


@dataclass(frozen=True)
class AuditReport(Report):
    parts: dict[str, Status] = field(default_factory=lambda: dict.fromkeys(PARTS, "unchecked"))
    causes: list[str] = field(default_factory=list)  # the ids of the faults
    conventions: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)  # an id, and where the code stops being right
    unseen: list[str] = field(default_factory=list)  # faults that one step cannot rule out, and terms not checked
    kl_weight: float | None = None  # against the log-likelihood, row by row
    decoder_variance: float | None = None  # for a squared error: the variance at which the loss is an ELBO
    file: str | None = None  # the line of the first fault
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.verdict.upper()}  {self.explanation}"


def location(place: Place) -> str:
    """file:line, from the working directory if the file is under it."""
    file = place.file.rpartition(f"site-packages{os.sep}")[2]
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{place.line}"


def quotation(place: Place) -> str:
    """The place, and the line of code there."""
    text = linecache.getline(place.file, place.line).strip()
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return f"{location(place)}   {printable[:117] + '…' if len(printable) > 120 else printable}".rstrip()


def _row(part: str, finding: Finding, width: int, headline: Place | None) -> list[str]:
    lines = [line for cause, text in finding.faults.items() for line in f"{cause}: {text}".split("\n")]
    if finding.faults and finding.place and finding.place != headline:
        lines.append(f"at {quotation(finding.place)}")
    lines = lines or [finding.doubt or finding.summary]
    opening = f"  {part:<12}{LABELS[finding.status]:<{width}}"
    return [(opening if index == 0 else " " * len(opening)) + line for index, line in enumerate(lines)]


def write_report(
    findings: dict[str, Finding], further: list[Place | None], kl_weight: float | None, decoder_variance: float | None
) -> AuditReport:
    """`further` holds the places of the loss's other terms, which were not checked."""
    parts = {part: findings[part].status for part in PARTS}
    failed = [findings[part] for part in PARTS if parts[part] == "fail"]
    unchecked = [part for part in PARTS if parts[part] == "unchecked"]
    verdict: Verdict = "fail" if failed else "inconclusive" if unchecked else "pass"
    place = failed[0].place if failed else None
    if failed:
        headline = quotation(place) if place else "the objective has a mistake"
    elif unchecked:
        headline = f"no mistake was found, but not every part could be checked: {', '.join(unchecked)}"
    else:
        headline = "the sample, the KL, the likelihood and their balance are right"
    width = max(len(LABELS[status]) for status in parts.values()) + 3
    rows = [line for part in PARTS for line in _row(part, findings[part], width, place)]

    conventions = {name: value for each in findings.values() for name, value in each.conventions.items()}
    limits = {name: where for each in findings.values() for name, where in each.limits.items()}
    terms = [f"a further term at {location(each)}" if each else "a further term" for each in dict.fromkeys(further)]
    notes = [text for (name, value), text in NOTES.items() if conventions.get(name) == value]
    notes += [note for finding in findings.values() for note in finding.notes]
    notes += [f"Not checked: {term}." for term in terms]
    notes += [f"Limit ({name}): {where}." for name, where in limits.items()]
    return AuditReport(
        verdict,
        "\n".join([headline, "", *rows, *([""] if notes else []), *notes]),
        parts,
        causes=list(dict.fromkeys(cause for finding in failed for cause in finding.faults)),
        conventions=conventions | ({"further terms": len(terms)} if terms else {}),
        limits=limits,
        unseen=[*(fault for finding in findings.values() for fault in finding.unseen), *terms],
        file=place.file if place else None,
        line=place.line if place else None,
        kl_weight=kl_weight,
        decoder_variance=decoder_variance,
    )


def no_vae(reason: str) -> AuditReport:
    return AuditReport("inconclusive", reason)
