"""Where right code stops being right: the edge cases."""

from dataclasses import replace

import numpy as np

from refvae.conformance.finding import Finding
from refvae.conformance.links import LINKS
from refvae.conformance.reference.evidence import VALUE, Evidence, is_finite
from refvae.conformance.reference.kls import exactly
from refvae.conformance.reference.likelihoods import GUARD
from refvae.conformance.reference.objective import Case
from refvae.conformance.reference.variation import Hypothesis, Variation
from refvae.layout import Arrays

EDGE_TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
SCALES = {"encoder.log_var": "scale", "decoder.log_var": "decoder scale"}  # the slot that says how each is read


def kinds_of_limit(case: Case) -> list[str]:
    """What can go wrong at an edge case."""
    assert case.edge
    layer, edge = case.edge
    if layer not in SCALES:
        return ["kink-at-zero" if edge == 0 and layer == "decoder.logits" else "log-clamped", "overflow"]
    return [*(["log-q-cancels"] if layer == "encoder.log_var" and edge < 0 else []), "log-var-clamped", "overflow"]


def _clamp(alone: Evidence, right: Hypothesis) -> float | None:
    """The log-variance, nearer to 0 than the edge, at which the reference has the value that was seen."""
    case, seen = alone.cases[0], alone.observed[0][VALUE][0] / right.factor - right.constant
    assert case.edge
    layer, edge = case.edge
    link = LINKS[right.in_slot(SCALES[layer]) or "log-variance"]
    name = layer if layer in case.params else f"{layer}.bias"

    def excess(log_var: float) -> float:
        params = case.params | {name: np.full_like(case.params[name], link.head(np.exp(log_var / 2)))}
        return float(right.objective.evaluate(case._replace(params=params)).value - seen)

    near, far = np.sign(edge) * 1.0, edge - np.sign(edge) * 0.1
    if not excess(near) * excess(far) < 0:
        return None
    for _ in range(20):
        middle = (near + far) / 2
        near, far = (middle, far) if excess(middle) * excess(near) > 0 else (near, middle)
    return float(near)


def _note_trouble(alone: Evidence, right: Hypothesis, finding: Finding) -> None:
    """The code is finite at this edge, and wrong. Say why, if that can be told."""
    case, seen = alone.cases[0], alone.observed[0]
    assert case.edge
    layer, edge = case.edge
    where, kind = f"at {layer} = {edge:g}", kinds_of_limit(case)[0]
    if layer not in SCALES:
        finding.limit(kind, where)
    elif not any(block.any() for name, block in seen.items() if name.startswith(layer)):  # a clamp passes no gradient
        finding.limit("log-var-clamped", where)
    elif kind == "log-q-cancels" and right.in_slot("kl") != "analytic":
        finding.limit(kind, where)
    elif (bound := _clamp(alone, right)) is not None:
        finding.limit("log-var-clamped", where)
        finding.limit(
            "gradient-mismatch", f"from {layer} = {bound:.3g} on: the value is clamped, and the gradient is not"
        )
    elif right.in_slot("kl") == "analytic":
        finding.limit("gradient-mismatch" if alone.errors(right)[VALUE][0] < 1e-3 else "overflow", where)


def find_limits(
    evidence: Evidence, right: Hypothesis, edges: list[tuple[Case, Arrays | None]], findings: dict[str, Finding]
) -> None:
    """Each kind of trouble at the edge cases, with the mildest edge that shows it. None means that the code raised."""
    exact = right.keeping(lambda variation: variation is not GUARD)
    if right.in_slot("kl") != "analytic-entropy":
        exact = exact.adding(Variation("log det", "", lambda objective, _: exactly(objective)))
    for case, seen in edges:
        assert case.edge
        finding = findings["kl" if case.edge[0] == "encoder.log_var" else "likelihood"]
        if seen is None or not is_finite(seen):
            finding.limit("overflow", f"at {case.edge[0]} = {case.edge[1]:g}")
            continue
        alone = replace(evidence, cases=[case], observed=[seen])
        if max(error.max() for error in alone.errors(exact).values()) > EDGE_TOLERANCE[evidence.precision]:
            _note_trouble(alone, exact, finding)
