"""A step whose sample lacks its noise or its σ: a VAE with that fault, or no VAE at all."""

import numpy as np

from refvae.distributions.gaussian import GaussianFamily
from refvae.judging.links import LINKS
from refvae.judging.measurements import Comparison, Proof, Sample
from refvae.judging.proofs import holds
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.step.gaussian_kl import TOLERANCE, as_heads
from refvae.measuring.step.roles import Roles, connected
from refvae.measuring.step.step import Step
from refvae.measuring.step.terms import Term, weights_of
from refvae.recording.graph import Kind, history, learned_inputs, since_layers

POINTS = np.array([0.2, 0.5, 0.9, 1.4, 2.0])


def gaussian_kl_in_the_heads(terms: list[Term], step: Step) -> Proof:
    """The proof that with every head at t they are a multiple of KL(N(t, link(t)²) ‖ N(0, 1)), or else nothing."""
    weights = weights_of(terms)
    heads = learned_inputs(weights)
    points = [{head: np.array(t if head.kind is Kind.LAYER else 0.0) for head in heads} for t in POINTS]
    rises = np.diff([step.replay.evaluate(weights, at, [])[0] for at in points])
    for link in LINKS.values():
        kl, _ = GaussianFamily().kl(as_heads(POINTS, link.sigma(POINTS)), {})
        expected = np.diff(kl) * rises[-1] / np.diff(kl)[-1]
        proof = (Comparison.of("the KL", rises, expected, TOLERANCE * abs(rises[-1]), is_fresh=True),)
        if rises[-1] != 0 and holds(proof):
            return proof
    return ()


def measure_missing_sample(roles: Roles, step: Step) -> tuple[Sample, list[Term]]:
    """The sample and the KL's terms, if the decoder is given a head that a Gaussian's KL reads, with no noise added."""
    scored = step.outputs(term.node for term in roles.scoring)
    decoded = set(history(*(argument for output in scored for argument in output.inputs)))
    reads = {term: step.reads[term.node].learned for term in roles.rest}
    seeds = [term for term in reads if any(node.kind is Kind.LAYER and node in decoded for node in reads[term])]
    statements = {seed.statement for seed in seeds}
    lines = {seed.node.place[:2] for seed in seeds if seed.node.place}
    candidates = [[term for term in reads if term.statement is statement] for statement in statements]
    candidates.append(connected(seeds, reads, step))
    candidates.append([term for term in reads if term.statement in statements])
    candidates.append([term for term in reads if term.node.place and term.node.place[:2] in lines])
    for terms in filter(None, candidates):
        heads = set(learned_inputs(term.node for term in terms))
        readers = [layer for layer in step.layers if layer in decoded or layer in scored]
        decoder = next((layer for layer in readers if not heads.isdisjoint(learned_inputs(layer.inputs))), None)
        if decoder and (proof := gaussian_kl_in_the_heads(terms, step)):
            is_drawn = any(node.kind is Kind.NORMAL for node in since_layers(decoder.inputs))
            return Sample(proof, place=decoder.place, is_decoded=is_drawn, is_shifted=not is_drawn), terms
    raise Unmeasurable("no-vae")
