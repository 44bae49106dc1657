"""Measuring a recorded step: guess the terms' roles, and measure each part under each reading of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refvae.judging.measurements import Balance, FurtherTerm, Gap, Kl, Likelihood, Measurements, Pool, Sample
from refvae.layout import Array
from refvae.measuring.gaps import Unmeasurable, attempt
from refvae.measuring.step import linear
from refvae.measuring.step.gradients import own_flow
from refvae.measuring.step.kl import FoundKl, measure_kl
from refvae.measuring.step.likelihood import Scored
from refvae.measuring.step.likelihoods import Option, likelihood_readings
from refvae.measuring.step.no_noise import measure_missing_sample
from refvae.measuring.step.not_finite import find_not_finite
from refvae.measuring.step.pool import LogWeights, encoder_gradient, measure_pool
from refvae.measuring.step.roles import Roles, groups_of, roles_of
from refvae.measuring.step.rows import Way, way_to_check
from refvae.measuring.step.sample import measure_sample
from refvae.measuring.step.sampler import Sampler
from refvae.measuring.step.step import Step
from refvae.measuring.step.terms import Term, WeightedSum, place_of
from refvae.measuring.step.weights import Posterior, common, distinct, sum_at_the_batch
from refvae.measuring.step.wrappers import Wrapper
from refvae.recording.graph import Kind, Recording, following, history, learned_inputs, since_layers


class Latents(NamedTuple):
    """A group of latents, and what was measured of it."""

    sampler: Sampler
    sample: Sample | Gap
    kl: Kl | Gap
    terms: list[Term]  # of the KL; if none was found, all that might have been
    weight: Array  # of each entry's KL in the loss; 0 if none was found


def _refuse_a_flow(roles: Roles, step: Step) -> None:
    """In a flow, z is changed on its way to the decoder by something that a term without data reads too."""
    without_data = [term.node for term in (*roles.latent, *roles.rest) if not step.reads[term.node].scored]
    read = set(step.outputs(without_data)) - step.heads - step.zs
    unlayered = following(step.zs, [node for node in step.nodes if not node.is_source and node not in step.zs])
    changes_z = learned_inputs(unlayered.intersection(history(*step.layers)), held=step.zs)
    if not read.isdisjoint(changes_z):
        raise Unmeasurable("flow")


def _refuse_a_hidden_kl(sampler: Sampler, roles: Roles) -> None:
    """A KL that is not among the terms, or lacks its prior, is missing only if nothing else could stand for it."""
    step = sampler.step
    if step.recording.is_partial:
        raise Unmeasurable("kl-elsewhere", "a second backward pass, for which this one keeps its graph,")
    scored = step.outputs(term.node for term in roles.scoring)
    for decision in step.recording.decisions:
        tests_a_total = any(node.live and node.floating and node.size == 1 for node in since_layers([decision]))
        read = set(learned_inputs([decision]))
        if tests_a_total and not read.isdisjoint(sampler.heads) and read.isdisjoint(scored):
            raise Unmeasurable("kl-elsewhere", "a number that Python code tested, as free bits do,", decision.place)
    after_heads = following(sampler.heads, step.nodes) - following(scored, step.nodes)
    for term in roles.rest:
        if not step.reads[term.node].scored and not after_heads.isdisjoint(step.outputs([term.node])):
            raise Unmeasurable("kl-elsewhere", "a term that passes through another network", term.node.place)


def _kl_of(
    terms: list[Term], sampler: Sampler, sample: Sample | Gap, roles: Roles, loss: WeightedSum, expected: float | None
) -> FoundKl:
    step = loss.step
    if isinstance(sample, Gap):
        raise Unmeasurable("no-sample")
    if roles.entangled:
        raise Unmeasurable("not-a-bound", place=place_of(roles.entangled))
    _refuse_a_flow(roles, step)
    if not terms:
        _refuse_a_hidden_kl(sampler, roles)
        raise Unmeasurable("no-kl")
    found = measure_kl(sampler, terms, loss, sample.link, expected)
    if found.kl.formula and "μ²" not in found.kl.formula.coefficients:
        _refuse_a_hidden_kl(sampler, roles)
    further = [term.node for term in roles.rest if not (step.reads_a_decoder(term.node) or step.reads[term.node].data)]
    if sample.link == "fixed" and any(node.kind is Kind.LAYER for node in step.outputs(further)):
        raise Unmeasurable("kl-elsewhere", "a further term, which may read another σ,")
    for wrapper in _pools_around(found.terms):
        form = encoder_gradient(LogWeights(wrapper, step), found.kl.form, sampler)
        found = found._replace(kl=replace(found.kl, form=form))
    return found


def _latents(roles: Roles, scoring: list[Term], loss: WeightedSum, expected: float | None) -> list[Latents]:
    step = loss.step
    read = step.outputs(term.node for term in (*scoring, *roles.entangled))
    outputs = [node for node in read if node not in step.heads]
    measured = []
    for group in groups_of(step.latents, roles.latent, step):
        sampler = Sampler(group.latents, step)
        sample = attempt(measure_sample, sampler, outputs, own_flow(loss.terms))
        if isinstance(sample, Sample) and roles.entangled and 0 in sample.gradient.shares.values():
            sample = Gap("not-a-bound")  # a score-function estimator detaches z on purpose
        found = attempt(_kl_of, group.terms, sampler, sample, roles, loss, expected)
        if isinstance(found, Gap):
            measured.append(Latents(sampler, sample, found, group.terms, np.zeros(len(sampler.owner))))
        else:
            measured.append(Latents(sampler, sample, found.kl, found.terms, found.weight))
    return measured


def _posteriors(latents: list[Latents], scored: list[Scored]) -> list[Posterior]:
    count = sum(float(np.sum(1 / each.sampler.draws_each)) for each in latents)
    posteriors = []
    for sampler, _, _, terms, weight in latents:
        for indices in sampler.posteriors:
            fed = [each for each in scored if any(sampler.zs[index] in each.piece.latents for index in indices)]
            posteriors.append(Posterior(sampler, indices, weight, terms, fed or scored, count))
    return posteriors


def _raw_weights(latents: list[Latents], reading: list[Option]) -> str:
    """For a balance that cannot be judged: how the KL stands to the terms that score the data."""
    kl = next((common(np.abs(each.weight)) for each in latents if isinstance(each.kl, Kl)), None)
    term = next((common(option.piece.weight) for option in reading), None)
    if not (kl and term):
        return ""
    return f". As measured, the KL has {kl / term:.6g} times the weight of each entry of the data's term"


def _pools_around(terms: Iterable[Term]) -> list[Wrapper]:
    return list(dict.fromkeys(wrapper for term in terms for wrapper in term.wrappers if wrapper.is_pool))


def _pool(terms: list[Term], posteriors: list[Posterior], step: Step) -> Pool | None:
    """The importance-weighted bound, if there is one. Several of them, as in a loop, have to be alike."""
    pools = []
    for wrapper in _pools_around(terms):
        inside = [each for each in posteriors if any(wrapper in _pools_around(one.piece.terms) for one in each.scored)]
        pools.append(measure_pool(LogWeights(wrapper, step), (inside or posteriors)[0]))
    if not pools:
        return None
    bare = [replace(pool, proof=(), constant=0, underflows_at=None, place=None) for pool in pools]
    if len({replace(pool, temperature=round(pool.temperature, 6)) for pool in bare}) > 1:
        raise Unmeasurable("not-a-bound")
    proof = tuple(comparison for pool in pools for comparison in pool.proof)
    return replace(pools[0], constant=sum(pool.constant for pool in pools), proof=proof)


def _balance(latents: list[Latents], reading: list[Option], loss: WeightedSum) -> Balance:
    scored = [option.found for option in reading if isinstance(option.found, Scored) and option.found.weight.any()]
    is_likelihood_known = scored and all(isinstance(option.found, Scored) for option in reading)
    is_kl_known = latents and all(isinstance(each.kl, Kl) or each.kl.reason == "no-kl" for each in latents)
    if not (is_kl_known and is_likelihood_known) or loss.step.other_latents:
        raise Unmeasurable("needs-both", _raw_weights(latents, reading))
    posteriors = _posteriors(latents, scored)
    kl_terms = [term for each in latents for term in each.terms]
    likelihood_terms = [term for each in scored for term in each.piece.all_terms]
    pool = _pool([*likelihood_terms, *kl_terms], posteriors, loss.step)
    meeting = loss.meeting_place(likelihood_terms, kl_terms)
    further = [term for term in loss.terms if term not in kl_terms and term not in likelihood_terms]
    parts = [*(each.terms for each in latents), *(each.piece.all_terms for each in scored), further]
    rows_by_pieces = {frozenset(map(id, posterior.scored)): posterior.rows for posterior in posteriors}
    kl_size = sum(float(np.abs(each.weight).sum()) for each in latents)
    return Balance(
        distinct([weighing for posterior in posteriors for weighing in posterior.weighings()]),
        (sum_at_the_batch(loss),),
        meeting.place if meeting else place_of(likelihood_terms),
        pool,
        row_counts=(posteriors[0].rows, sum(rows_by_pieces.values())),
        constant=sum(loss.constants.values()) - sum(map(loss.constant_of, parts)),
        slack=2e-3 * kl_size + 1e-4 * sum(abs(linear.total_of(each.weight, each.piece.first)) for each in scored),
    )


def _further(loss: WeightedSum, judged: list[Term]) -> tuple[FurtherTerm, ...]:
    """One for each line of the user's code."""
    further: dict[object, FurtherTerm] = {}
    for term in loss.terms:
        if term not in judged and term.weight.any():
            place = term.site
            trains = loss.is_trained(term) or further.get(place and place[:2], FurtherTerm(None, False)).trains
            further[place and place[:2]] = FurtherTerm(place, trains)
    return tuple(further.values())


def measure(recording: Recording, beta: float) -> Iterator[Measurements]:
    """One set of measurements for each reading of the terms. β only helps to word a slip."""
    if not recording.loss.live:
        raise Unmeasurable("no-parameters")
    step = Step(recording)
    if not np.isfinite(step.replay.recorded(step.loss)).all():
        gap = Gap("not-finite")
        found = find_not_finite(step)
        yield Measurements((gap,), (gap,), (gap,), gap, is_evaluation=step.is_evaluation, not_finite=found)
        return
    loss = WeightedSum(step)
    roles = roles_of(loss.terms, step)
    noiseless: list[Sample] = []
    if not (step.latents or step.other_latents):
        sample, kl_terms = measure_missing_sample(roles, step)
        noiseless.append(sample)
        roles = roles._replace(latent=kl_terms, rest=[term for term in roles.rest if term not in kl_terms])

    readings = attempt(lambda: list(likelihood_readings(roles, loss)))
    likeliest = [] if isinstance(readings, Gap) else [option.measured for option in readings[0]]
    units = [each.weight for each in likeliest if isinstance(each, Likelihood) and each.name and not each.scale]
    scoring = roles.scoring if isinstance(readings, Gap) else [t for each in readings[-1] for t in each.piece.terms]
    latents = _latents(roles, scoring, loss, units[0] * (beta or 1) if units else None)
    not_gaussian = [Gap("not-gaussian", place=other.place) for other in step.other_latents[:1]]
    samples = (*(each.sample for each in latents), *noiseless, *not_gaussian)
    kls = (*(each.kl for each in latents), *(Gap("no-sample") for _ in (*noiseless, *not_gaussian)))
    of_latents = [term for each in latents for term in each.terms]
    of_latents += roles.entangled + (roles.latent if noiseless else [])

    for reading in [[]] if isinstance(readings, Gap) else readings:
        likelihoods = [readings] if isinstance(readings, Gap) else [option.measured for option in reading]
        pieces = [option.found.piece if isinstance(option.found, Scored) else option.piece for option in reading]
        of_likelihood = [term for piece in pieces for term in piece.all_terms] or roles.scoring
        yield Measurements(
            samples,
            kls,
            tuple(likelihoods),
            attempt(_balance, latents, reading, loss),
            _further(loss, [*of_latents, *of_likelihood]),
            is_evaluation=step.is_evaluation,
            is_lowered=recording.is_lowered,
            unseen=("noise-reused", "rows-mixed") if Way.NONE in map(way_to_check, pieces) else ("noise-reused",),
        )
