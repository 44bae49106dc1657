"""Measuring a port that can be called: `verify`."""

from dataclasses import replace

import numpy as np

from refvae.judging.measurements import Comparison, Gap, Measurements, NotFinite, Port, Sample
from refvae.layout import Arrays
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.port.candidate import (
    Adapted,
    Caller,
    Candidate,
    callers,
    relative_change,
    rounding,
    takes_weights,
)
from refvae.measuring.port.cases import (
    Case,
    edge_cases,
    noise_like,
    ordinary_cases,
    with_grey_data,
    with_positive_scale,
    with_row_weights,
)
from refvae.measuring.port.evidence import TOLERANCE, VALUE, Evidence, evaluate, is_finite
from refvae.measuring.port.measure import HIDDEN, measure_port, with_edges
from refvae.measuring.port.precision import HALF_BITS, SINGLE_BITS, any_fits_in, fits_in
from refvae.measuring.port.spelling import Spelling
from refvae.procedure.model import Model
from refvae.procedure.wiring import head_blocks

LEAST_LOG_WEIGHT = -85  # about where e^h leaves float32
SINGLE_NOISE = 1e-10  # rounding above this share of a result is not float64's,
COARSE_NOISE = 5e-6  # and above this, not float32's


def _usable_cases(caller: Caller, cases: list[Case]) -> list[Case]:
    """Cases that the code is defined on. It may take the log of the data, or of its scale head."""
    model = caller.model
    choices = [cases, [with_positive_scale(model, case) for case in cases]]
    if model.likelihood.takes_grey:
        choices.insert(1, [with_grey_data(case) for case in cases])
    return next((each for each in choices if (seen := caller.attempt(each[0])) and is_finite(seen)), cases)


def _require_repeatable(caller: Caller, case: Case) -> None:
    """Gradients that add up from call to call are a fault that can be undone. Any other change is beyond us."""
    first, second, third = (caller(case) for _ in range(3))
    tolerance = TOLERANCE["float32"] / 10 if fits_in(SINGLE_BITS, *first.values()) else 100 * TOLERANCE["float64"]
    if not max(relative_change(first, second), relative_change(first, third)) > tolerance:
        return
    if_added_up = {name: 2 * second[name] - first[name] for name in first}
    if first[VALUE] != third[VALUE] or relative_change(third, if_added_up) > TOLERANCE["float32"]:
        raise Unmeasurable("own-noise", str(case.eps.shape))
    caller.carried = third


def not_finite(model: Model, estimator: str, case: Case, seen: Arrays) -> Measurements:
    log_weight = evaluate(Spelling(estimator=estimator), model, case).value
    names = ", ".join(name for name, block in seen.items() if not np.isfinite(block).all())
    is_underflow = case.eps.ndim == 3 and log_weight < LEAST_LOG_WEIGHT
    found = NotFinite("balance", "bound" if is_underflow else "result", f"{names}, in the case {case.name!r}")
    gap = Gap("not-finite")
    return Measurements((gap,), (gap,), (gap,), gap, not_finite=found, port=Port({}))


def _precision(caller: Caller, cases: list[Case], observed: list[Arrays], rng: np.random.Generator) -> tuple[str, bool]:
    """Its name, and whether it is worse than float32: from how results are stored, and from the rounding in them."""
    last_layer = head_blocks(caller.model.decoder)  # its gradient does not jump at a ReLU's kink
    noises = [rounding(caller, case, rng) for case in cases[:2]]
    in_gradient = min(max(noise[name] for name in last_layer) for noise in noises)
    in_value = min(noise[VALUE] for noise in noises)
    is_single = fits_in(SINGLE_BITS, *(seen[VALUE] for seen in observed)) or max(in_value, in_gradient) > SINGLE_NOISE
    is_stored_half = any_fits_in(HALF_BITS, {name: observed[0][name] for name in last_layer})
    return "float32" if is_single else "float64", is_stored_half or in_gradient > COARSE_NOISE


def _ignoring_noise(caller: Caller, evidence: Evidence, rng: np.random.Generator) -> Sample | None:
    """The sample, if other noise gives the decoder the very same gradient."""
    case, seen = evidence.cases[0], evidence.observed[0]
    other = caller(case._replace(eps=noise_like(evidence.model, case.eps.shape, rng)))
    blocks = evidence.model.decoder.blocks
    proof = tuple(Comparison.of(name, other[name], seen[name], 0, is_fresh=True) for name in blocks)
    is_same = all(each.miss == 0 for each in proof)
    is_alive = all(seen[name].any() for name in blocks)  # behind dead ReLUs no z matters
    return Sample(proof, is_decoded=False) if is_same and is_alive else None


def _measure_layout(
    caller: Caller, cases: list[Case], estimator: str, beta: float, rng: np.random.Generator
) -> tuple[Measurements, bool]:
    """In one layout of the weights; and whether a spelling gives all the numbers."""
    cases = _usable_cases(caller, cases)
    _require_repeatable(caller, cases[0])
    observed = [caller(case) for case in cases]
    for case, seen in zip(cases, observed, strict=True):
        if not is_finite(seen):
            return not_finite(caller.model, estimator, case, seen), False
    precision, is_coarse = _precision(caller, cases, observed, rng)
    evidence = Evidence(caller.model, cases, observed, precision, estimator, beta)
    measured, (spelling, is_exact) = measure_port(evidence, caller)
    port = measured.port
    assert port
    if is_coarse and not is_exact:
        raise Unmeasurable("coarse")
    if is_exact and set(port.blocks) <= {VALUE}:
        edges = edge_cases(caller.model, cases, spelling.link, spelling.decoder_link)
        measured = with_edges(measured, evidence, spelling, ((case, caller.attempt(case)) for case in edges))
    if not is_exact and (ignoring := _ignoring_noise(caller, evidence, rng)):
        measured = replace(measured, samples=(ignoring,))
        others = {part: each for part, each in port.counterexamples.items() if part != "sample"}
        port = replace(port, counterexamples=others)
    (sample,) = measured.samples
    if isinstance(caller.candidate, Adapted) and isinstance(sample, Sample) and caller.candidate.reuses_noise():
        measured = replace(measured, samples=(replace(sample, noise=sample.noise._replace(is_reused=True)),))
    layout = "(in, out)" if caller.takes_transposed or caller.gives_transposed else "(out, in)"
    port = replace(port, habits={**port.habits, "weights": layout}, accumulates=caller.carried is not None)
    if not port.networks and "networks" not in port.counterexamples:
        port = replace(port, networks=HIDDEN)
    return replace(measured, port=port), is_exact


def measure_function(
    candidate: Candidate, model: Model, shape: tuple[int, ...], estimator: str, beta: float, rng: np.random.Generator
) -> list[Measurements]:
    """In the layout of the weights that a spelling explains; or else in the one that leaves the fewest blocks wrong."""
    cases = ordinary_cases(model, shape, rng)
    if takes_weights(candidate):
        cases = [with_row_weights(case, rng) for case in cases]
    unexplained = []
    for caller in callers(candidate, model, cases[0]):
        measured, is_exact = _measure_layout(caller, cases, estimator, beta, rng)
        if is_exact:
            return [measured]
        unexplained.append(measured)
    return [min(unexplained, key=lambda each: len(each.port.blocks or model.layout.blocks) if each.port else 0)]
