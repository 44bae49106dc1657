"""Where a right candidate stops being right, and whether its conventions are the expected ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refvae.conformance import parts
from refvae.conformance.evidence import Evidence, Explanation
from refvae.conformance.faults import NORMALISER
from refvae.conformance.review import VerifyReport
from refvae.conformance.variant import Case
from refvae.errors import InputError
from refvae.layout import Arrays

EDGE_TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
LIMITS = {
    "overflow": "the result is not finite, or the candidate raises,",
    "kink-at-zero": "the slope is wrong, as when max and abs build the cross-entropy,",
    "log-clamped": "the likelihood or its gradient is lost to a clamp, a guard or rounding",
    "log-q-cancels": "log q loses its digits, as when it is computed from z − μ,",
    "log-var-clamped": "the result is that of a clamp on the log-variance or on z",
}
UNSAID = {NORMALISER: "kept", "sigma floor": 0.0}  # a report names these only where they differ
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


def kinds_of_limit(case: Case) -> list[str]:
    """What can go wrong at an edge case; overflow comes last."""
    _, layer, edge = case.name.split()
    if layer.endswith("logits"):
        return ["kink-at-zero" if edge == "0" else "log-clamped", "overflow"]
    if not layer.endswith("log_var"):
        return ["log-clamped", "overflow"]
    return ["log-q-cancels"] * (layer.startswith("encoder") and int(edge) < 0) + ["log-var-clamped", "overflow"]


def limits_at(evidence: Evidence, right: Explanation, edges: list[tuple[Case, Arrays | None]]) -> dict[str, str]:
    """Each kind of trouble at the edge cases, with the mildest edge that shows it. None means that it raised."""
    found: dict[str, str] = {}
    exact = right.setting(guard=0.0)
    if right.variant.log_q is parts.log_q_at_z:
        exact = exact.setting(log_q=parts.log_q_from_noise)
    for case, seen in edges:
        _, layer, edge = case.name.split()
        alone = replace(evidence, cases=[case], observed=[seen or {}])
        if seen is None or not all(np.isfinite(block).all() for block in seen.values()):
            kind = "overflow"
        elif max(error.max() for error in alone.errors(exact).values()) <= EDGE_TOLERANCE[evidence.precision]:
            continue
        else:  # a clamp passes no gradient, and the exact KL has no z − μ
            kinds = kinds_of_limit(case)
            flows = any(block.any() for name, block in seen.items() if name.startswith(layer))
            kind = kinds[0 if flows and exact.variant.estimator != "analytic-kl" else -2]
        found.setdefault(kind, f"{LIMITS[kind]} at {layer} = {edge}.")
    return found


def conclude(report: VerifyReport, expect: Mapping[str, Any], strict: bool) -> VerifyReport:
    """Fail a report whose conventions are not the expected ones or, if `strict`, that has limits."""
    if report.kl_weight is not None:  # otherwise the conventions are only a guess
        found = UNSAID | report.conventions
        for name, wanted in expect.items():
            if found.get(name, wanted) != wanted:
                report = report.failing(
                    f"Its {name} is {found[name]!r}, a right convention, but {wanted!r} is expected."
                )
    if strict and report.limits:
        report = report.failing(
            "It is right only within a range, which strict checking does not allow.", *report.limits
        )
    return report
