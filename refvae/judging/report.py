"""From the judge's statements to a verdict, and the one writer of reports."""

import linecache
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from refvae.checks.report import Report, Verdict
from refvae.judging.catalogue import FAULTS, LIMITS, PARTS, REASONS, UNLISTED
from refvae.judging.statements import Convention, Doubt, Fault, Limit, Note, Number, Statement, Summary
from refvae.support.place import Place

Status = Literal["pass", "fail", "unchecked"]
Said = TypeVar("Said")
LONGEST_QUOTATION = 120
LABELS = {"pass": "pass", "fail": "FAIL", "unchecked": "unchecked"}


@dataclass(frozen=True)
class VaeReport(Report):
    parts: dict[str, Status] = field(default_factory=lambda: dict.fromkeys(PARTS, "unchecked"))
    causes: list[str] = field(default_factory=list)  # the ids of the faults
    reasons: dict[str, str] = field(default_factory=dict)  # for each part that is unchecked, the id of the reason
    conventions: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)  # an id, and where the code stops being right
    unseen: list[str] = field(default_factory=list)  # what this evidence could not have shown
    kl_weight: float | None = None  # against the log-likelihood, row by row
    decoder_variance: float | None = None  # for a squared error: the variance at which the loss is an ELBO
    file: str | None = None  # where the first fault is, if the code was recorded
    line: int | None = None
    blocks: list[str] = field(default_factory=list)  # of a port: the gradient's blocks, and "value", that are off
    terms: list[str] = field(default_factory=list)  # and where: "likelihood", "kl", "sample" or "encoder"
    stage: str | None = None  # of a results file: the first intermediate result that differs

    def __str__(self) -> str:
        return f"{self.verdict.upper()}  {self.explanation}"


def only(kind: type[Said], statements: Iterable[Statement]) -> list[Said]:
    return [statement for statement in statements if isinstance(statement, kind)]


@dataclass(frozen=True)
class Outcome:
    """A part fails if it has a fault, is unchecked if there is a doubt, and otherwise passes."""

    faults: list[Fault]
    doubts: list[Doubt]
    summary: str

    @property
    def status(self) -> Status:
        if self.faults:
            return "fail"
        return "unchecked" if self.doubts else "pass"


def outcomes(said: Mapping[str, list[Statement]]) -> dict[str, Outcome]:
    """Each part's faults, but for those that a fault of an earlier part, or an earlier one of its own, masks."""
    faults = [fault._replace(part=fault.part or part) for part in said for fault in only(Fault, said[part])]
    found = {}
    masked: dict[str, str] = {}  # "part: id", and the id that masks it
    for part, statements in said.items():
        shown: dict[str, Fault] = {}
        doubts = only(Doubt, statements)
        for fault in (fault for fault in faults if fault.part == part):
            if masking := masked.get(f"{part}: {fault.cause}"):
                doubts.append(Doubt("masked", masking))
            else:
                shown.setdefault(fault.cause, fault)
                masks = FAULTS[fault.cause].masks if fault.cause in FAULTS else ()  # a limit, when strict, has none
                masked |= dict.fromkeys(masks, fault.cause)
        summaries = dict.fromkeys(summary.text for summary in only(Summary, statements))
        found[part] = Outcome(list(shown.values()), doubts, "; ".join(summaries))
    return found


def location(place: Place) -> str:
    """file:line, from the working directory if the file is under it."""
    file = place.file.rpartition(f"site-packages{os.sep}")[2]
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{place.line}"


def _quotation(place: Place) -> str:
    """The place, and the line of code there."""
    text = linecache.getline(place.file, place.line).strip()
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(printable) > LONGEST_QUOTATION:
        printable = printable[: LONGEST_QUOTATION - 3] + "…"
    return f"{location(place)}   {printable}".rstrip()


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _headline(parts: Mapping[str, Outcome], if_right: str) -> tuple[Verdict, str]:
    failed = [part for part, outcome in parts.items() if outcome.status == "fail"]
    unchecked = [part for part, outcome in parts.items() if outcome.status == "unchecked"]
    if failed:
        place = parts[failed[0]].faults[0].place
        return "fail", _quotation(place) if place else f"see {listed(failed)}"
    if unchecked:
        return "inconclusive", f"no mistake was found, but {listed(unchecked)} could not be checked"
    return "pass", if_right


def _reason(doubt: Doubt) -> str:
    return REASONS[doubt.reason].format(doubt.detail)


def _row(part: str, outcome: Outcome, width: int, quoted: Place | None) -> list[str]:
    lines = []
    for fault in outcome.faults:
        text = fault.text or FAULTS[fault.cause].text
        lines += (text if fault.cause == UNLISTED else f"{fault.cause}: {text}").split("\n")
        if fault.place and fault.place[:2] != (quoted or ())[:2]:
            lines.append(f"at {_quotation(fault.place)}")
            quoted = fault.place
    if outcome.status == "unchecked":
        doubt = outcome.doubts[0]
        lines = [_reason(doubt), *([f"at {_quotation(doubt.place)}"] if doubt.place else [])]
    first, *others = lines or [outcome.summary]
    opening = f"  {part:<12}{LABELS[outcome.status]:<{width}}"
    return [(opening + first).rstrip(), *(" " * len(opening) + line for line in others)]


def limit_in_words(limit: Limit) -> str:
    return f"{LIMITS[limit.name].text} {limit.where}"


def _limit_line(limit: Limit) -> str:
    place = f", {location(limit.place)}" if limit.place else ""
    return f"Limit ({limit.name}{place}): {limit_in_words(limit)}; {LIMITS[limit.name].remedy}."


def write_report(said: Mapping[str, list[Statement]], if_right: str = "no mistake was found") -> VaeReport:
    """The report of these statements, by part. `if_right` is the headline of a pass."""
    parts = outcomes(said)
    verdict, headline = _headline(parts, if_right)
    faults = [fault for outcome in parts.values() for fault in outcome.faults]
    place = faults[0].place if faults else None
    width = max(len(LABELS[outcome.status]) for outcome in parts.values()) + 3
    rows = [line for part, outcome in parts.items() for line in _row(part, outcome, width, place)]

    everything = [statement for statements in said.values() for statement in statements]
    limits = {limit.name: limit for limit in reversed(only(Limit, everything))}  # the first of each kind
    notes = [*dict.fromkeys(note.text for note in only(Note, everything)), *map(_limit_line, limits.values())]
    return VaeReport(
        verdict,
        "\n\n".join(filter(None, [headline, "\n".join(rows), "\n".join(notes)])),
        parts={part: outcome.status for part, outcome in parts.items()},
        causes=list(dict.fromkeys(fault.cause for fault in faults if fault.cause != UNLISTED)),
        reasons={part: outcome.doubts[0].reason for part, outcome in parts.items() if outcome.status == "unchecked"},
        conventions=dict(only(Convention, everything)),
        limits={name: limit_in_words(limit) for name, limit in limits.items()},
        file=place.file if place else None,
        line=place.line if place else None,
        **dict(only(Number, everything)),
    )


def cannot_tell(reason: str, detail: str = "") -> VaeReport:
    """The report when no part could be judged."""
    return VaeReport("inconclusive", _reason(Doubt(reason, detail)), reasons=dict.fromkeys(PARTS, reason))
