"""`verify`: is this implementation right and, if not, what did its author do?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refvae.conformance.candidate import (
    Adapted,
    Caller,
    Candidate,
    Unusable,
    any_fits_in,
    callers,
    fits_in,
    relative_change,
    rounding,
)
from refvae.conformance.design import edge_cases, noise_like, ordinary_cases, unlike_sizes
from refvae.conformance.diagnosis import Diagnosis
from refvae.conformance.evidence import TOLERANCE, VALUE, Evidence
from refvae.conformance.faults import options_for
from refvae.conformance.limits import conclude, expectations, limits_at
from refvae.conformance.review import VerifyReport, review
from refvae.conformance.variant import Case
from refvae.errors import InputError
from refvae.estimators import estimator_for
from refvae.inputs import count, generator, positive
from refvae.layout import Arrays, Seed
from refvae.model import Model

VARIES = (
    "two identical calls gave different results, so the candidate draws noise of its own (or has dropout). "
    "Make it use the eps that it is given, of shape {}. refvae.adapters does that for code that draws this shape; "
    'if yours draws k values a row, pass estimator="iwae" and k=, or set its k to 1.'
)
COARSE = (
    "the candidate's rounding is that of half precision or TF32, which hides mistakes. Run it in float32 or "
    "float64: turn off autocast, set torch.backends.cuda.matmul.allow_tf32 = False, or ask JAX for the "
    '"highest" matmul precision.'
)
ACCUMULATES = "Each call adds its gradient to the last one's: gradients are not cleared between steps."
REUSES = "Left to itself, the code draws the same noise at every call: its random key or seed is fixed."
IGNORES = "The decoder's gradient does not depend on the noise given: z = μ, or something else stands in for ε."


def case_shape(model: Model, estimator: str, batch_size: int | None, k: int | None) -> tuple[int, ...]:
    """(B,), or (S, B) for a bound."""
    sizes = (n for n in unlike_sizes(model) if n not in (batch_size, k))
    rows = next(sizes) if batch_size is None else count("batch_size", batch_size, 2, 10**4)
    if not estimator_for(model, estimator).bound:
        return (rows,)
    return next(sizes) if k is None else count("k", k, 2, 10**4), rows


def verify(
    candidate: Candidate,
    model: Model,
    *,
    estimator: str = "pathwise",
    beta: float = 1.0,
    expect: Mapping[str, Any] | str | None = None,
    strict: bool = False,
    batch_size: int | None = None,
    k: int | None = None,
    rng: Seed = 0,
) -> VerifyReport:
    """Compare candidate(params, x (B, D), eps (B, K)) → (value, gradients by name) with the reference.

    `estimator="iwae"` declares the bound, and eps is then (k, B, K); `beta` declares a KL weight. `expect` pins
    conventions: "specified", or a dict like `report.conventions`. `strict` makes limits of range failures.
    """
    if not callable(candidate) or not isinstance(model, Model):
        raise InputError("verify takes a function candidate(params, x, eps), and then a refvae model")
    rng, beta, shape = generator(rng), positive("beta", beta), case_shape(model, estimator, batch_size, k)
    expect = expectations(expect, estimator, model.settings.get("decoder_mean", "linear"))
    cases, reports = ordinary_cases(model, shape, rng), []
    try:
        for caller in callers(candidate, model, cases[0]):
            reports.append(_examine(caller, cases, estimator, beta, expect, rng))
            if reports[-1].kl_weight is not None or reports[-1].verdict == "inconclusive":
                return conclude(reports[-1], expect, strict)
    except Unusable as complaint:
        reports.append(VerifyReport("fail", str(complaint)))
    return reports[0]


def _examine(
    caller: Caller, cases: list[Case], estimator: str, beta: float, expect: dict[str, Any], rng: np.random.Generator
) -> VerifyReport:
    """The report on the candidate in one weight layout."""
    model = caller.model
    if model.likelihood.takes_grey and not all(np.isfinite(block).all() for block in caller(cases[0]).values()):
        cases = [case._replace(x=0.125 + 0.625 * case.x) for case in cases]  # it may take the log of the data
    repeats = [caller(cases[0]) for _ in range(3)]
    _require_finite(repeats[0], cases[0])
    if max(relative_change(repeats[0], again) for again in repeats[1:]) > TOLERANCE["float32"]:
        grown = {name: 2 * block - repeats[0][name] for name, block in repeats[1].items()}
        if relative_change(repeats[2], grown) > TOLERANCE["float32"]:
            return VerifyReport("inconclusive", VARIES.format(cases[0].eps.shape))
        caller.carried = repeats[2]
    observed = [_require_finite(caller(case), case) for case in cases]
    noises = [rounding(caller, case, rng) for case in cases[:2]]
    single = fits_in(24, *repeats[0].values()) or min(max(noise.values()) for noise in noises) > 1e-10
    evidence = Evidence(model, cases, observed, "float32" if single else "float64", estimator, beta)
    report, reading = review(Diagnosis(evidence, options_for(model, estimator)), expect)
    last_layer = [*model.decoder.blocks][-2:]  # its gradient does not jump at a ReLU's kink
    coarse = min(max(noise[name] for name in last_layer) for noise in noises) > 5e-6
    if report.kl_weight is None and (coarse or any_fits_in(11, observed[0])):
        return VerifyReport("inconclusive", COARSE)

    layout = "(in, out)" if caller.takes_transposed or caller.gives_transposed else "(out, in)"
    report = replace(report, conventions=report.conventions | {"weights": layout})
    if caller.carried:
        report = report.failing(ACCUMULATES, "gradients-accumulate")
    if isinstance(caller.candidate, Adapted) and 4 * len(set(own := caller.candidate.own_draws)) < len(own):
        report = report.failing(REUSES, "noise-reused")
    if report.kl_weight is None and "noise-ignored" not in report.causes and observed[0][last_layer[0]].any():
        other = caller(cases[0]._replace(eps=noise_like(model, cases[0].eps.shape, rng)))
        if all(np.array_equal(other[name], observed[0][name]) for name in model.decoder.blocks):
            report = report.failing(IGNORES, "noise-ignored")
    if report.verdict == "pass":
        edges = edge_cases(model, cases[evidence.named("cut")[0]], reading.explanation.variant)
        limits = limits_at(evidence, reading.explanation, [(case, _attempt(caller, case)) for case in edges])
        report = replace(report, limits=report.limits | limits)
    return report


def _attempt(caller: Caller, case: Case) -> Arrays | None:
    try:
        return caller(case)
    except Unusable:
        return None


def _require_finite(seen: Arrays, case: Case) -> Arrays:
    if bad := [
        name if name == VALUE else f"gradient of {name}" for name, b in seen.items() if not np.isfinite(b).all()
    ]:
        raise Unusable(f"At ordinary weights (the case {case.name!r}) these are not finite: {', '.join(bad)}.")
    return seen
