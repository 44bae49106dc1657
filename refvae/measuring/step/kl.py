"""Measuring the KL of a group of Gaussian latents: looking for a right one among its terms, and then for a slip."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refvae.distributions.gaussian import LOG_2PI, Gaussian
from refvae.judging.formula import RIGHT, Formula
from refvae.judging.links import LINK_POINTS, LINKS
from refvae.judging.measurements import Edge, Gradient, Kl
from refvae.judging.proofs import holds
from refvae.layout import Array
from refvae.measuring.formulas import weight_of
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.shares import agree, shares_of
from refvae.measuring.step import linear
from refvae.measuring.step.gauge import Gauge
from refvae.measuring.step.gaussian_kl import FAR, MODERATE, NEAR, TOLERANCE, Fit, as_heads, fit_formula, fit_kl
from refvae.measuring.step.gradients import both_gradients, is_trained, overrides
from refvae.measuring.step.no_noise import gaussian_kl_in_the_heads
from refvae.measuring.step.roles import selections
from refvae.measuring.step.sample import last_copy
from refvae.measuring.step.sampler import Sampler
from refvae.measuring.step.step import has_half_precision
from refvae.measuring.step.terms import Term, WeightedSum, place_of
from refvae.recording.graph import Kind, Node, following, learned_inputs, overrides_gradient, since_layers
from refvae.recording.replay import Flow, NotReplayable, filled, flat, unflat

USUAL_CONSTANTS = np.array([0, 0.5, LOG_2PI / 2, (1 + LOG_2PI) / 2, (LOG_2PI - 1) / 2])  # left out, for each entry
LOG_VAR_EDGES = (5, -5, 10, -10, -15, 21, -31, 40, -60)
NEGLIGIBLE = 3 * TOLERANCE  # a further term of this share of the KL's weight, such as 0.001 z², is taken for part of it
MOST_LATENTS_TRIED = 6  # for a prior that reads them


class FoundKl(NamedTuple):
    kl: Kl
    terms: list[Term]
    weight: Array  # in the loss, of each entry of z
    gauge: Gauge | None = None  # that it was measured with


def _has_usual_constant(fit: Fit, constants: list[float]) -> bool:
    """Whether the terms are 0 where q is the prior, or lack only what is commonly left out.

    This tells a prior that was meant from a slip: μ² + σ² − log σ − ½ has the slopes of the KL to N(0, ½).
    """
    for_each_entry = (fit.constant + np.array(constants))[:, None] / fit.weight.sum()
    return bool((np.abs(np.abs(for_each_entry) - USUAL_CONSTANTS) < 3 * TOLERANCE).any())


def _is_pointwise(gauge: Gauge, fit: Fit) -> bool:
    """Whether the terms are Σ w (log q(z) − log r(z)) at the very z that is drawn."""
    found = gauge.at_fresh_heads(gauge.batch, MODERATE)
    eps = gauge.sampler.random_noise()
    z = gauge.sampler.z(found.at, eps)[:, None]
    log_q, _ = Gaussian().log_density(z, as_heads(found.mean, np.where(found.sigma > 0, found.sigma, 1)))
    log_r, _ = Gaussian().log_density(z, fit.prior)
    expected = fit.weight @ (log_q - log_r) + fit.constant
    slack = 10 * TOLERANCE * np.linalg.norm(fit.weight) + 1e-4 * np.abs(fit.weight).sum()
    value, _ = gauge.step.replay.evaluate(gauge.weights, found.at | gauge.sampler.noise(eps), gauge.inputs)
    return bool(abs(value - expected) < slack)


def _right_kl(gauge: Gauge, loss: WeightedSum) -> FoundKl | None:
    """The terms as a KL to a Gaussian prior, if they are one at the batch, near and far, and for a fresh prior."""
    fit = fit_kl(gauge, gauge.batch)
    if fit is None or not fit.has_one_variance:
        return None
    prior = "standard" if fit.is_standard else "another fixed Gaussian"
    points = [gauge.slopes(gauge.batch), *(gauge.at_fresh_heads(gauge.batch, each) for each in (NEAR, FAR))]
    proof = [comparison for found in points for comparison in fit.proof(gauge, found)]
    if not gauge.is_own.all():
        context = gauge.fresh_context()
        other = fit_kl(gauge, context)
        if other is None:
            return None
        rebuilt = other._replace(weight=fit.weight, constant=fit.constant)
        proof += rebuilt.proof(gauge, gauge.at_fresh_heads(context, MODERATE))
        if not all(np.allclose(other.prior[name], head, atol=TOLERANCE) for name, head in fit.prior.items()):
            prior = "learned Gaussian"
    own = loss.constant_of(gauge.terms)
    is_meant = prior == "standard" or _has_usual_constant(fit, [own, sum(loss.constants.values())])
    if not (holds(proof) and is_meant):
        return None
    form = "sampled" if gauge.is_sampled else "analytic"
    is_pointwise = gauge.is_sampled and _is_pointwise(gauge, fit)
    kl = Kl(tuple(proof), form, prior, is_pointwise=is_pointwise, constant=fit.constant + own)
    return FoundKl(kl, gauge.terms, fit.weight, gauge)


def _slip_with_a_prior(gauge: Gauge, kl: Kl) -> Kl | None:
    """The terms are right while the prior's heads are 0. What goes wrong when those move?"""
    fits = [fit_kl(gauge, gauge.fresh_context(low, low + 1)) for low in (-1.0, -0.5, 0.0, 0.4)]
    if not all(fits):
        return None
    if not any(fit and fit.has_one_variance for fit in fits):
        return replace(kl, has_one_prior_variance=False)
    # If the constant is a line in Σ w log σ of the prior, its slope is how much too often that term counts.
    design = np.array([[fit.weight @ fit.prior["log_var"][:, 0] / 2, 1] for fit in fits if fit])
    constants = np.array([fit.constant for fit in fits if fit])
    line, *_ = np.linalg.lstsq(design, constants)
    if abs(line[0]) < 0.01 or not agree(design @ line, constants, TOLERANCE):
        return None
    return replace(kl, prior_log_sigma_count=round(1 + line[0], 3) + 0)


def _wrong_kl(gauge: Gauge, loss: WeightedSum, expected_weight: float | None, is_whole: bool) -> FoundKl | None:
    """What the terms' formula says. A mere selection of the terms has to look like a whole KL to be taken for one."""
    reads_a_prior = not gauge.is_own.all()
    context = gauge.context(filled(gauge.sources, 0)) if reads_a_prior else gauge.batch  # likely to give N(0, I)
    found = fit_formula(gauge, context) if np.isfinite(context[~gauge.is_own]).all() else None
    if found is None or (not is_whole and (gauge.is_sampled or len(found.formula.coefficients) < len(RIGHT))):
        return None
    constant = found.formula.constant + loss.constant_of(gauge.terms) / found.counts.sum()
    weighted = Formula(found.formula.coefficients, constant)
    weight = weight_of(weighted, expected_weight)
    formula = weighted.over(weight)
    kl = Kl(found.proof, "sampled" if gauge.is_sampled else "analytic", is_pointwise=True, reads_a_prior=reads_a_prior)
    if formula.has(RIGHT if gauge.has_sigma.any() else {"μ²": RIGHT["μ²"]}, 0.005):
        slip = _slip_with_a_prior(gauge, kl) if reads_a_prior else None
        return FoundKl(slip, gauge.terms, weight * found.counts, gauge) if slip else None
    overwritten_at = gauge.overwriter.place if gauge.overwriter and formula.reads_the_head else None
    by_output = tuple(np.median(gauge.sampler.link, axis=1))
    by_head = tuple(abs(gauge.sigma_at(head)) for head in LINK_POINTS) if gauge.has_sigma.any() else ()
    kl = replace(kl, formula=formula, sigma_by_output=by_output, sigma_by_head=by_head, overwritten_at=overwritten_at)
    return FoundKl(kl, gauge.terms, weight * found.counts, gauge)


def _search(sampler: Sampler, terms: list[Term], loss: WeightedSum, expected: float | None) -> FoundKl:
    """A right KL in all the terms, or else in a selection of them; and failing that, a wrong one."""
    if not sampler.scale_heads and (proof := gaussian_kl_in_the_heads(terms, loss.step)):
        weight = np.full(len(sampler.owner), expected or 1.0)
        return FoundKl(Kl(proof, is_of_another_sigma=True, is_pointwise=True), terms, weight)
    whole = Gauge(sampler, terms)
    if found := _right_kl(whole, loss):
        return found
    parts = []
    for selection in selections(terms):
        try:
            gauge = Gauge(sampler, selection)
        except Unmeasurable:
            continue
        found = _right_kl(gauge, loss)
        if found and len(np.unique(sampler.owner[found.weight != 0])) == len(sampler.zs):  # no latent is left without
            return found
        parts.append(gauge)
    for gauge in [whole, *parts]:
        if found := _wrong_kl(gauge, loss, expected, is_whole=gauge is whole):
            return found
    raise Unmeasurable("unknown-kl", place=place_of(terms))


def _prior_reads_its_latent(gauge: Gauge) -> bool:
    """Whether moving what is computed from a latent moves that same latent's prior, as in `log_prior(z + net(z))`."""
    step = gauge.step
    sampler = gauge.sampler
    base = gauge.fresh_context()
    before = None
    for index, z in enumerate(sampler.zs[:MOST_LATENTS_TRIED]):
        later = following([z], step.nodes)
        is_later = (flat(np.full(node.size, node in later) for node in gauge.inputs) > 0) & ~gauge.is_own
        if is_later.any():
            before = before or gauge.slopes(base)
            after = gauge.slopes(np.where(is_later, gauge.fresh_context(), base))
            own = sampler.owner == index
            if not agree(np.nan_to_num(after.d_mean[own]), np.nan_to_num(before.d_mean[own])):
                return True
    return False


def _gradient(found: FoundKl, sampler: Sampler, loss: WeightedSum) -> tuple[Gradient, bool]:
    """On average over the noise, which allows `stl`; and whether it is the value's own at each draw too.

    Under free bits it is that of the KL inside them, since two gradients of 0 would prove nothing.
    """
    step = loss.step
    places = overrides(found.terms, loss)
    could_train = any(term.node.trains for term in found.terms) and not step.is_evaluation
    sizes = {term: linear.total_of(np.abs(term.weight), term.node) for term in found.terms}
    trained_size = sum(size for term, size in sizes.items() if loss.is_trained(term))
    if could_train and trained_size < NEGLIGIBLE * sum(sizes.values()):
        return Gradient(is_zero=True, place=places[-1].place if places else None), True
    if not places:
        return Gradient(), True
    sources = learned_inputs([*sampler.zs, *(term.node for term in found.terms)])
    points = [step.fresh(sources, 0.2, 0.9), {}]
    shares, noises = zip(*sampler.two_point_rule(), strict=True)
    at_each = np.array([both_gradients(found.terms, loss, [at | noise for at in points], sources) for noise in noises])
    own, true = np.tensordot(shares, at_each, 1)

    def in_sources(of_heads: Array) -> Array:
        by_head = unflat(of_heads, sampler.heads)
        return flat(by_head.get(node, np.zeros(node.size)) for node in sources) > 0

    first_own, first_true = at_each[0]
    trained = is_trained(first_own, sources)
    is_mean, is_sigma = in_sources(sampler.sets_mean), in_sources(sampler.sets_sigma)
    receivers = {"μ": trained & is_mean, "σ": trained & is_sigma & ~is_mean, "prior": trained & ~is_mean & ~is_sigma}
    is_zero = not at_each[:, 0].any() and bool(true[:, trained].any())
    gradient = Gradient(shares_of(own, true, receivers), is_zero, places[-1].place)
    return gradient, agree(first_own[:1, trained], first_true[:1, trained])


def _edges(found: FoundKl, sampler: Sampler, link: str, loss: WeightedSum) -> Iterator[Edge]:
    """The code's own gradient in its own precision, against the derivative of its value in float64.

    Each entry of the scale head is given one of the edges, so that one run tries them all.
    """
    step = loss.step
    nodes = [term.node for term in found.terms]
    edge_of_entry = np.cumsum(sampler.sets_sigma) % len(LOG_VAR_EDGES)
    log_var = np.array(LOG_VAR_EDGES, float)[edge_of_entry]
    layers = [node for node in learned_inputs(nodes) if node.kind is Kind.LAYER]
    at = filled(layers, 0) | sampler.with_scale_heads(LINKS[link].head(np.exp(log_var / 2)), mean=0.5)
    starts, silence = loss.alone(found.terms)
    tolerance = 0.5 if has_half_precision(nodes) else 0.01

    def gradient(starts: dict[Node, Array], noises: list[float], **options: object) -> Array:
        points = (silence | at | sampler.noise(eps) for eps in noises)
        return np.asarray(np.mean([step.replay.gradient(starts, each, sampler.heads, **options) for each in points], 0))

    def is_off(own: Array, true: Array, floor: float) -> Array:
        return np.asarray(np.abs(own - true) > tolerance * (np.abs(true) + floor))

    noises = [1.0] if found.kl.form == "analytic" else [1.0, -1.0]
    own = gradient(starts, noises, flow=step.unhooked, widen=False)
    is_wrong = is_off(own, gradient(starts, noises), np.abs(found.weight).max())
    is_wrong &= log_var < 0 if len(noises) > 1 else bool(overrides(found.terms, loss))
    ends = {last_copy(z, step): np.ones(()) for z in sampler.zs}
    if overrides_gradient(since_layers(ends)) and not step.is_evaluation:
        is_wrong |= is_off(gradient(ends, [1.0], flow=Flow.UNHOOKED), gradient(ends, [1.0]), 1e-3)
    for index, value in enumerate(LOG_VAR_EDGES):
        entries = sampler.sets_sigma & (edge_of_entry == index)
        is_finite = bool(np.isfinite(own[entries]).all())
        if is_wrong[entries].any() or not is_finite:
            yield Edge("encoder.log_var", value, is_finite, is_value_right=True, place=found.kl.place)


def measure_kl(
    sampler: Sampler, terms: list[Term], loss: WeightedSum, link: str | None, expected: float | None
) -> FoundKl:
    """`expected` is the weight that the likelihood and β ask for, if known; it only helps to word a slip."""
    found = _search(sampler, terms, loss, expected)
    place = place_of(found.terms)
    if found.gauge and _prior_reads_its_latent(found.gauge):
        raise Unmeasurable("prior-reads-z", place=place)
    gradient, is_own_at_each_draw = _gradient(found, sampler, loss)
    hinges = [wrapper.hinge for term in found.terms for wrapper in term.wrappers if wrapper.hinge]
    hinge = hinges[0] if hinges else None
    kl = replace(found.kl, place=place, sample_place=sampler.zs[0].place, gradient=gradient, hinge=hinge)
    is_unbiased = all(abs(share - 1) < 1e-4 for share in gradient.shares.values())
    if kl.form == "sampled" and is_unbiased and not is_own_at_each_draw:
        kl = replace(kl, form="stl")
    if link in LINKS and is_unbiased and not (kl.formula or kl.hinge):
        with suppress(NotReplayable):
            kl = replace(kl, edges=tuple(_edges(found._replace(kl=kl), sampler, link, loss)))
    return found._replace(kl=kl)
