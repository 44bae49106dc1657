"""Where a right objective stops being right: far values of the heads, in the code's own precision."""

import numpy as np

from refvae.conformance.audit.finding import Finding
from refvae.conformance.audit.gradients import agree
from refvae.conformance.audit.graph import Kind, Node, between_layers, cuts
from refvae.conformance.audit.kl_search import RightKl
from refvae.conformance.audit.matching import Match
from refvae.conformance.audit.replay import Flow, Point, Unmodelled, flat, overrides_gradient
from refvae.conformance.audit.sample import last_copy
from refvae.conformance.audit.sampler import LINKS, Sampler
from refvae.conformance.audit.terms import WeightedSum
from refvae.layout import Array

LOG_VAR_EDGES = (5, -5, 10, -10, -15, 21, -31, 40, -60)
ORDINARY = 0.7


def _tolerance(terms: list[Node]) -> float:
    is_half = any(node.live and node.dtype in ("float16", "bfloat16") for node in between_layers(terms))
    return 5e-2 if is_half else 1e-3


def likelihood_edges(match: Match, terms: list[Node], loss: WeightedSum, finding: Finding) -> None:
    """If a layer's output is itself the density's one head, compare with the density at that head's edges."""
    outputs, density = loss.step.outputs(terms), match.form.density
    layers = [node for node in outputs if node.kind is Kind.LAYER]

    def point(value: float) -> Point:
        return {node: np.array(value if node in layers else 0.0) for node in outputs}

    if len(density.heads(1)) > 1 or match.form.is_joint or sum(node.size for node in layers) != len(match.table.x):
        return
    ((name, head),) = match.heads_at(point(ORDINARY)).items()
    if not np.allclose(head, ORDINARY, atol=1e-4):
        return
    x, inverse = np.unique(match.table.x, return_inverse=True)
    weight, squared_weight = (np.bincount(inverse.ravel(), match.weight**power) for power in (1, 2))
    floor = np.array([np.abs(weight).sum(), np.abs(weight).sum(), squared_weight.sum()]) / 10

    def expected(value: float) -> Array:
        """The loss, the sum of its gradient, and the sum of that gradient's squares."""
        log_density, pullback = density.log_density(x[:, None], {name: np.full((len(x), 1), value)})
        slope = -pullback(np.ones((len(x), 1)))[name][:, 0]
        return np.array([-weight @ log_density, weight @ slope, squared_weight @ slope**2])

    def found(value: float) -> Array:
        try:
            total, gradient = loss.evaluate(terms, point(value), layers, Flow.UNHOOKED, widen=False)
        except Unmodelled:  # the code refuses it
            return np.full(3, np.nan)
        return np.array([total, gradient.sum(), gradient @ gradient])

    constant = (found(ORDINARY) - expected(ORDINARY)) * [1, 0, 0]
    edges = density.edges[name]
    for edge in edges:
        if "log-clamped" in finding.limits and edge not in edges[-2:]:
            continue
        where = f"{name.replace('_', ' ')} = {edge:g}"
        seen, right = found(edge) - constant, expected(edge)
        if not np.isfinite(seen).all():
            finding.limits["overflow"] = f"the likelihood is not finite at {where}"
            return
        if (np.abs(seen - right) <= _tolerance(terms) * (np.abs(right) + floor)).all():
            continue
        if edge == 0:
            finding.limits["kink-at-zero"] = f"the slope is wrong at {where}, as when max and abs build the loss"
        else:
            text = f"a clamp, a guard or rounding changes the likelihood or its gradient at {where}"
            finding.limits.setdefault("log-clamped", text)


class LatentEdges:
    """The sample and the KL, with the scale's head held at one value and the mean's at an ordinary one."""

    def __init__(self, kl: RightKl, sampler: Sampler, loss: WeightedSum, link: str) -> None:
        self.kl, self.sampler, self.loss, self.link = kl, sampler, loss, LINKS[link]
        self.sources = cuts([*kl.terms, *sampler.zs])
        self.ends = [last_copy(z, loss.step) for z in sampler.zs]

    def point(self, log_var: float, mean: float = 0.5) -> Point:
        point = {node: np.zeros(()) for node in self.sources}
        for head, value in self.sampler.uniform(float(self.link.head(np.exp(log_var / 2)))).items():
            point[head] = np.where(self.sampler.mean_entries[head], mean if head.kind is Kind.LAYER else 0, value)
        return point

    def log_var_reached(self, log_var: float) -> float:
        return float(2 * np.log(np.abs(self.sampler.moments(self.point(log_var, mean=0))[1]).max()))

    def kl_at(self, log_var: float, flow: Flow, widen: bool) -> Array:
        """The KL's value and then its gradient, averaged over ε = ±1."""
        points = [self.point(log_var) | self.sampler.noise(eps) for eps in ([1, -1] if self.kl.is_sampled else [1])]
        results = [flat(self.loss.evaluate(self.kl.terms, at, self.sources, flow, widen)) for at in points]
        return np.mean(results, axis=0)  # type: ignore[no-any-return]

    def z_gradient(self, log_var: float, flow: Flow) -> Array:
        at = self.point(log_var) | self.sampler.noise(1.0)
        gradients = self.sampler.replay.gradients(dict.fromkeys(self.ends, 1.0), at, flow)[1]
        return flat(gradients[node] for node in self.sources)

    def is_gradient_right(self, log_var: float, true: Array) -> bool:
        """Of the sample, and of an exact KL. A sampled one's is lost in rounding at these edges."""
        if overrides_gradient(between_layers(self.ends)):
            own, derivative = (self.z_gradient(log_var, flow) for flow in (Flow.UNHOOKED, Flow.TRUE))
            if not agree(own, derivative, 1e-3):
                return False
        if self.kl.is_sampled or not self.loss.overrides(self.kl.terms):
            return True
        return agree(self.kl_at(log_var, Flow.UNHOOKED, widen=True)[1:], true[1:], 1e-3)


def latent_edges(kl: RightKl, sampler: Sampler, loss: WeightedSum, sample: Finding, finding: Finding) -> None:
    if sample.conventions.get("scale") not in LINKS:
        return
    edges = LatentEdges(kl, sampler, loss, sample.conventions["scale"])
    lowest, highest = edges.log_var_reached(-100), edges.log_var_reached(60)
    has_hard_floor = lowest > -99 and edges.log_var_reached(lowest - 1) == lowest
    bounds = [f"below {lowest:.3g}"] if has_hard_floor else []
    bounds += [f"above {highest:.3g}"] if highest < 59 else []
    if bounds:
        sample.conventions["log-variance"] = "clamped"
        sample.limits["log-var-clamped"] = f"the log-variance cannot go {' or '.join(bounds)}"
    if lowest > -99 and not has_hard_floor:
        sample.conventions["sigma floor"] = float(f"{np.exp(lowest / 2):.3g}")

    tolerance = 10 * _tolerance(kl.terms)
    for edge in LOG_VAR_EDGES:
        where = f"at a log-variance of {edge}"
        own, true = edges.kl_at(edge, Flow.UNHOOKED, widen=False), edges.kl_at(edge, Flow.TRUE, widen=True)
        if not np.isfinite(own).all():
            finding.limits.setdefault("overflow", f"the KL is not finite {where}")
        elif np.isfinite(true).all() and not edges.is_gradient_right(edge, true):
            finding.limits.setdefault("gradient-mismatch", f"the gradient is not the derivative of the value {where}")
        elif (
            kl.is_sampled
            and edge < 0
            and not (agree(own[:1], true[:1], tolerance) and agree(own[1:], true[1:], tolerance))
        ):
            finding.limits.setdefault("log-q-cancels", f"log q loses its digits {where}, as z − μ does")
