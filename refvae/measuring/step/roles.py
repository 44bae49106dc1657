"""Which terms are the likelihood's, and which the KL's. These are guesses, and no verdict rests on one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from refvae.measuring.step.latents import Latent
from refvae.measuring.step.step import Step
from refvae.measuring.step.terms import Term
from refvae.recording.graph import Node, learned_inputs

MOST_LEFT_OUT_IN_TURN = 8


class Roles(NamedTuple):
    scoring: list[Term]  # they compare the decoder's outputs with data
    latent: list[Term]  # they read the heads or the latents, and score no data
    entangled: list[Term]  # they do both, and not as a sum
    rest: list[Term]


def connected(seeds: Iterable[Term], candidates: Iterable[Term], step: Step) -> list[Term]:
    """The candidates that share a learned array with the seeds, or with one another on the way to them."""
    shared = set().union(*(step.reads[seed.node].learned for seed in seeds))
    found: list[Term] = []
    waiting = list(candidates)
    while joining := [term for term in waiting if not shared.isdisjoint(step.reads[term.node].learned)]:
        shared.update(*(step.reads[term.node].learned for term in joining))
        found += joining
        waiting = [term for term in waiting if term not in joining]
    return found


def roles_of(terms: Sequence[Term], step: Step) -> Roles:
    reads = {term: step.reads[term.node] for term in terms if term.weight.any()}
    entangled = [term for term in reads if step.is_mixed(term.node)]
    scoring = [term for term in reads if reads[term].scored and term not in entangled]
    if any(not reads[term].latents for term in scoring):  # then one that reads z itself is a prior with a label
        scoring = [term for term in scoring if not reads[term].latents]
    scored = set().union(*(reads[term].learned for term in scoring))
    others = [term for term in reads if term not in scoring and term not in entangled]
    apart = [term for term in others if scored.isdisjoint(reads[term].learned)]
    seeds = [term for term in others if step.reads_heads(term.node) or (reads[term].latents and term in apart)]
    statements = {term.statement for term in seeds} - {term.statement for term in scoring}
    seeds += [term for term in apart if term.statement in statements - {None} and term not in seeds]
    of_priors = connected(seeds, (term for term in apart if term not in seeds), step)
    latent = [term for term in others if term in seeds or term in of_priors]
    return Roles(scoring, latent, entangled, [term for term in others if term not in latent])


class Group(NamedTuple):
    """Latents whose KL is measured in one go, and the terms that may be that KL."""

    latents: list[Latent]
    terms: list[Term]
    nodes: set[Node]  # the latents, their noise and their heads


def groups_of(latents: list[Latent], terms: list[Term], step: Step) -> list[Group]:
    """Latents go together if a term reads both, or if their terms are written in the same places."""
    of_prior = [term for term in terms if not step.reads_heads(term.node) and not step.reads[term.node].latents]
    groups: list[Group] = []
    for latent in latents:
        own = {latent.z, *latent.noise, *learned_inputs([latent.z], step.zs - {latent.z})}
        reading = [term for term in terms if own & {*step.outputs([term.node]), *step.reads[term.node].noise}]
        reading += [term for term in of_prior if term.statement in {each.statement for each in reading} - {None}]
        members = {*reading, *connected(reading, of_prior, step)}
        places = {term.node.place for term in members}
        alike = [group for group in groups if places == {term.node.place for term in group.terms}]
        joined = [group for group in groups if own & group.nodes or members & set(group.terms) or group in alike]
        groups = [group for group in groups if group not in joined]
        members.update(*(group.terms for group in joined))
        own.update(*(group.nodes for group in joined))
        together = [*(each for group in joined for each in group.latents), latent]
        groups.append(Group(together, [term for term in terms if term in members], own))
    return groups


def selections(terms: list[Term]) -> Iterator[list[Term]]:
    """The terms without one or two sums' worth, or without one term, since those might be further terms of the loss."""
    sites = list(dict.fromkeys(term.site for term in terms))
    if len(sites) <= MOST_LEFT_OUT_IN_TURN:
        for left_out in [*combinations(sites, 1), *combinations(sites, 2)]:
            if kept := [term for term in terms if term.site not in left_out]:
                yield kept
    places = list(dict.fromkeys(term.node.place for term in terms))
    if 1 < len(places) <= MOST_LEFT_OUT_IN_TURN:
        yield from ([term for term in terms if term.node.place != place] for place in places)
