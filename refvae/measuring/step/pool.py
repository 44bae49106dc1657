"""Measuring how several draws of a row are pooled: as the importance-weighted bound, or as its surrogate."""

import math

import numpy as np

from refvae.judging.measurements import Comparison, Pool
from refvae.layout import Array
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.shares import agree, multiple
from refvae.measuring.step.sampler import Sampler
from refvae.measuring.step.step import Step
from refvae.measuring.step.weights import Posterior
from refvae.measuring.step.wrappers import Wrapper
from refvae.recording.graph import learned_inputs, since_layers
from refvae.recording.replay import Flow, filled, flat
from refvae.special import log_sum_exp


class LogWeights:
    """The loss as a function of the node that holds the log weights, or their negatives."""

    def __init__(self, wrapper: Wrapper, step: Step) -> None:
        self.wrapper = wrapper
        self.step = step
        self.node = wrapper.inner
        self.copies = [wrapper.inner, *wrapper.copies]
        first, *others = step.replay.values(self.copies, step.fresh(learned_inputs(self.copies), 0.2, 0.9))
        if not all(agree(other, first) for other in others):
            raise Unmeasurable("not-a-bound")
        self.probes = step.rng.normal(size=(4, self.node.size)) * [[1], [1.5], [0.5], [2]]
        self.size, self.stride = self._members()
        self.values, self.gradients = zip(*map(self.at, self.probes), strict=True)
        self.sign, self.constant, self.is_surrogate = self._form()

    def at(self, entries: Array, widen: bool = True) -> tuple[float, Array]:
        """The value and the code's own gradient, at these entries."""
        point = {copy: entries.reshape(copy.shape) for copy in self.copies}
        flow = self.step.unhooked
        value, gradient = self.step.replay.evaluate(self.wrapper.tops, point, self.copies, flow=flow, widen=widen)
        trains = [copy.trains or self.step.is_evaluation for copy in self.copies]
        return value, gradient.reshape(len(self.copies), -1)[trains].sum(0)

    def _members(self) -> tuple[int, int]:
        """A pool's size, and the distance between its entries: those whose gradient the first entry changes."""
        _, before = self.at(self.probes[0])
        _, after = self.at(self.probes[0] + (np.arange(self.node.size) == 0))
        members = np.union1d(0, np.flatnonzero(np.abs(after - before) > 1e-12 * np.abs(after).max()))
        stride = int(members[1]) if len(members) > 1 else 1
        if self.node.size % (len(members) * stride) or (np.diff(members) != stride).any():
            raise Unmeasurable("not-a-bound")
        return len(members), stride

    def pooled(self, entries: Array) -> Array:
        return entries.reshape(-1, self.size, self.stride)

    def rebuilt(self, entries: Array, sign: float, is_surrogate: bool) -> tuple[float, Array]:
        """The weighted sum of the pools' bounds, or of their surrogates, and the gradient of the bounds."""
        weights = self.pooled(np.broadcast_to(self.wrapper.slope, self.node.shape).ravel()).sum(1, keepdims=True)
        log_total, shares = log_sum_exp(sign * self.pooled(entries), 1)
        pools = (shares * self.pooled(entries)).sum(1) if is_surrogate else sign * (log_total - math.log(self.size))
        return float((weights[:, 0] * pools).sum()), (weights * shares).ravel()

    def _form(self) -> tuple[float, float, bool]:
        """The sign with which the node goes into exp, the constant that is added, and whether it is the surrogate."""
        for is_surrogate in (False, True):
            for sign in (1.0, -1.0):
                values = [self.rebuilt(probe, sign, is_surrogate)[0] for probe in self.probes[:3]]
                if abs(multiple(np.diff(self.values[:3]), np.diff(values)) - 1) < 1e-5:
                    return sign, self.values[0] - values[0], is_surrogate
        raise Unmeasurable("not-a-bound")

    @property
    def has_the_bounds_gradient(self) -> bool:
        return agree(flat(self.gradients), flat(self.rebuilt(probe, self.sign, False)[1] for probe in self.probes))

    def proof(self) -> tuple[Comparison, ...]:
        batch = self.step.replay.value(self.node, {}).ravel()
        slack = 1e-6 * np.abs(self.wrapper.slope).mean() * self.node.size
        proof = []
        for entries in (batch, self.probes[3]):
            expected = self.rebuilt(entries, self.sign, self.is_surrogate)[0] + self.constant
            own_slack = slack * (1 + np.abs(entries).mean())
            proof.append(Comparison.of("the bound", self.at(entries)[0], expected, own_slack, entries is not batch))
        return tuple(proof)

    def underflows_at(self, log_weight: float) -> bool:
        """Log weights are large and negative, so exp of them is 0 unless the largest is taken out first."""
        value, gradient = self.at(np.full(self.node.size, self.sign * log_weight), widen=False)
        return not (np.isfinite(flat([value, gradient])).all() and gradient.any())


def _is_over_rows(log_weights: LogWeights, sampler: Sampler) -> bool:
    """With the same heads, noise and outputs everywhere, a log weight depends only on its row's data."""
    node = log_weights.node
    noise = filled(sampler.step.noise, 0.3)
    marks = log_weights.pooled(sampler.replay.value(node, filled(learned_inputs([node]), 0.6) | noise).ravel())
    return bool(np.ptp(marks, axis=1).max() > 1e-9 * np.abs(marks).max())


def measure_pool(log_weights: LogWeights, posterior: Posterior) -> Pool:
    node = log_weights.node
    wrapper = log_weights.wrapper
    scored = [each for each in posterior.scored if any(wrapper in term.wrappers for term in each.piece.terms)]
    if not scored or not (log_weights.is_surrogate or log_weights.has_the_bounds_gradient):
        raise Unmeasurable("not-a-bound")
    first = min(scored, key=lambda each: each.likelihood.scale is not None)
    slope = float(wrapper.slope[wrapper.slope != 0].mean())
    weight = first.likelihood.weight
    if first.likelihood.scale and posterior.kl_weight.any():  # a squared error has no weight of its own
        weight = np.copysign(posterior.kl_weight[posterior.kl_weight != 0].mean(), weight)
    temperature = -log_weights.sign * weight / slope
    draws = posterior.draws * posterior.scorings_a_draw
    typical = log_weights.sign * float(log_weights.step.replay.value(node, {}).mean())
    underflows_at = next((each for each in (typical, -1000.0) if log_weights.underflows_at(each)), None)
    return Pool(
        log_weights.size,
        log_weights.proof(),
        is_surrogate=log_weights.is_surrogate,
        are_weights_detached=log_weights.has_the_bounds_gradient or log_weights.step.is_evaluation,
        is_over_rows=_is_over_rows(log_weights, posterior.sampler) or (draws > 1 and draws % log_weights.size > 0),
        is_after_rows=node.size < posterior.rows * draws,
        is_of_losses=temperature < 0,
        temperature=abs(temperature),
        entries=sum(each.likelihood.entries / each.classes for each in scored) / node.size,
        constant=log_weights.constant,
        underflows_at=underflows_at,
        is_underflow_typical=underflows_at == typical,
        place=next(iter(wrapper.tops)).place,
    )


def encoder_gradient(log_weights: LogWeights, kl_form: str, sampler: Sampler) -> str:
    """`dreg`, if a detached q and a hook on z square the weights; otherwise the KL's own form."""
    replay = sampler.replay
    node = log_weights.node
    if log_weights.size == 1 or (kl_form != "stl" and not any(each.hooks for each in since_layers([node]))):
        return kl_form
    at = sampler.step.fresh(learned_inputs([node]), 0.2, 0.9) | sampler.noise(sampler.random_noise())
    entries = replay.value(node, at).ravel()
    _, weights = log_weights.rebuilt(entries, log_weights.sign, is_surrogate=False)
    if kl_form == "stl":
        weights = weights * log_sum_exp(log_weights.sign * log_weights.pooled(entries), 1)[1].ravel()
    own = replay.gradient(log_weights.wrapper.tops, at, sampler.heads, flow=Flow.OWN)
    if not agree(own, replay.gradient({node: weights.reshape(node.shape)}, at, sampler.heads, flow=Flow.UNHOOKED)):
        raise Unmeasurable("bound-gradient")
    return "dreg" if kl_form == "stl" else kl_form
