"""Measuring a port from its evidence: the spelling that gives its numbers or, if none does, where they depart."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from refvae.judging.links import LINK_POINTS, LINKS, link_of
from refvae.judging.measurements import Edge, Gap, Kl, Likelihood, Measurements, Port, Sizes
from refvae.layout import Array, Arrays
from refvae.measuring.port.cases import Case, Role, without_networks
from refvae.measuring.port.describe import describe
from refvae.measuring.port.evidence import VALUE, Evidence, View, is_finite
from refvae.measuring.port.search import Found, Search
from refvae.measuring.port.spelling import RIGHT_OUTPUTS, Spelling
from refvae.procedure.wiring import head_blocks, head_parameters, mean_activation

EDGE_TOLERANCE = {"float64": 1e-6 / 2e-12, "float32": 1e-3 / 5e-5}  # in units of the usual slack
HIDDEN = Gap("hidden")


def mended(spelling: Spelling, evidence: Evidence) -> Spelling:
    """The same conventions, without anything that may be a fault."""
    kept = ["factor", "decoder_link", "guard", "drops_constant_term"]
    kept += ["link", "sigma_floor", "variance_floor", "estimator", "log_q"]
    right = replace(evidence.specified, **{name: getattr(spelling, name) for name in kept})
    if spelling.kl_power != 1:  # the link that was meant is the KL's, if that is a usual one
        sigma = LINKS[spelling.link].sigma(LINK_POINTS) ** (spelling.kl_power * (1 + spelling.is_squared))
        right = replace(right, link=link_of(sigma) or spelling.link)
    output = spelling.output if spelling.output in RIGHT_OUTPUTS else None
    return replace(right, output=output, cut_off="all" if evidence.is_one_step else None)


class Departure:
    """The blocks in which the evidence departs from a spelling.

    In a cut case the likelihood sends nothing to the encoder and sees nothing of z, which tells the terms apart.
    """

    def __init__(self, evidence: Evidence, spelling: Spelling) -> None:
        model = evidence.model
        self.evidence = evidence
        self.spelling = spelling
        self.proof = evidence.proof(spelling)
        self.blocks = [comparison.quantity for comparison in self.proof if comparison.miss > 1]
        self.when_cut = set(evidence.wrong_blocks(spelling, View(evidence.cut, self.blocks)))
        self.in_decoder = set(self.blocks).intersection(model.decoder.blocks)
        self.outputs = self.in_decoder.intersection(head_blocks(model.decoder))
        self.heads = set(self.blocks).intersection([*head_blocks(model.encoder), *model.prior_heads.blocks])

    @property
    def terms(self) -> list[str]:
        """Those in whose gradient, or on whose way back through the networks, the error lies."""
        terms = set()
        if self.in_decoder or "z" in self.blocks:
            comes_through_z = (self.outputs and self.outputs.isdisjoint(self.when_cut)) or not self.in_decoder
            terms.add("sample" if comes_through_z else "likelihood")
        elif self.heads - self.when_cut:
            terms.add("likelihood")
        if self.heads & self.when_cut:
            terms.add("kl")
        if set(self.blocks) - self.in_decoder - {VALUE, "z"} and not self.heads:
            terms.add("encoder")
        return sorted(terms)

    @property
    def part(self) -> str:
        """The first that is surely wrong. An error of the objective reaches a head's weight and its bias alike."""
        model = self.evidence.model
        layers = [
            layer.blocks for network in (model.encoder, model.decoder) for layer in head_parameters(network).values()
        ]
        in_no_layer = self.heads.difference(*layers)
        reaches_a_whole_head = in_no_layer or any(set(blocks) <= set(self.blocks) for blocks in layers)
        starts_inside_the_decoder = self.in_decoder and not self.outputs
        if {VALUE, "z"}.isdisjoint(self.blocks) and (starts_inside_the_decoder or not reaches_a_whole_head):
            return "networks"
        if "sample" in self.terms or (self.terms == ["likelihood"] and not self.in_decoder):
            return "sample"
        return "likelihood" if self.in_decoder else "kl" if self.heads else "balance"

    def _is_like_a_penalty(self, name: str) -> bool:
        """Whether the block's gradient is off by a multiple of its weights, as under L2, or of their signs, as L1."""
        ((_, _, expected),) = self.evidence.predicted(self.spelling, View([0], [name]))
        observed = self.evidence.observed[0][name].ravel()
        weights = self.evidence.cases[0].params[name].ravel()

        def miss(*extra: Array) -> float:
            """A penalty also spoils the factor that was fitted, so that is fitted again."""
            columns = np.column_stack([expected.ravel(), *extra])
            return float(np.linalg.norm(observed - columns @ np.linalg.lstsq(columns, observed)[0]))

        return len(observed) < 3 or min(miss(weights), miss(np.sign(weights))) < 0.05 * miss()

    def innocent_reason(self) -> str | None:
        """The id of something that right code does, and that departs in this way."""
        evidence = self.evidence
        gradients = [name for name in self.blocks if name != VALUE]
        reaches_a_matrix = evidence.cheap(gradients) != gradients
        if VALUE in self.blocks and reaches_a_matrix and all(map(self._is_like_a_penalty, gradients)):
            return "weight-penalty"
        if self.heads and not self.in_decoder and "z" not in self.blocks and _kl_rests(evidence):
            return "free-bits"
        if VALUE in self.blocks and {"kl", "sample"} <= set(self.terms):
            return "unknown-link"
        return None


def _kl_rests(evidence: Evidence) -> bool:
    """Whether the KL sends nothing to some latent's mean, as it does under free bits."""
    if evidence.is_one_step:
        return bool((evidence.observed[0]["mean"] == evidence.cases[0].d_z).any())
    heads = [layer.bias for layer in head_parameters(evidence.model.encoder).values() if layer.weights]
    rests = [any((evidence.observed[case][name] == 0).any() for name in heads) for case in evidence.cut]
    return any(rests) and not all(rests)


def _habits(spelling: Spelling, evidence: Evidence) -> dict[str, Any]:
    heads = evidence.model.likelihood.heads(evidence.model.data_dim)
    habits: dict[str, Any] = {"precision": evidence.precision}
    if "mean" in heads:
        head, activation = spelling.output or ("", "")
        habits["decoder mean"] = activation if head == "mean" else mean_activation(evidence.model.decoder)
    if "log_var" in heads:
        habits["decoder scale"] = spelling.decoder_link
    if spelling.drops_constant_term:
        habits["likelihood constant"] = "dropped"
    if spelling.variance_floor:
        habits["variance floor"] = float(f"{spelling.variance_floor:.4g}")
    return habits


def _unexplained(departure: Departure, sizes: Sizes | None) -> Measurements:
    """The parts before the wrong one are described, on the numbers that they alone make. The later ones are hidden."""
    evidence = departure.evidence
    spelling = departure.spelling
    port = Port({"precision": evidence.precision}, blocks=tuple(departure.blocks), terms=tuple(departure.terms))
    if reason := departure.innocent_reason():
        gap = Gap(reason)
        return Measurements(
            (gap,), (gap,), (gap,), gap, port=replace(port, networks=None if evidence.is_one_step else gap)
        )
    part = departure.part
    search = Search(evidence)
    whole = describe(spelling, evidence, tuple(each for each in departure.proof if each.miss <= 1), sizes)
    if part == "networks" and not (departure.in_decoder and departure.heads):
        return replace(whole, port=replace(port, networks=departure.proof))

    def if_shown(measured: Any, view: View) -> Any:
        is_shown = view.cases and not evidence.wrong_blocks(spelling, view)
        return measured if is_shown and (VALUE not in departure.blocks or departure.heads) else (HIDDEN,)

    samples = if_shown(whole.samples, search.of_sample)
    likelihoods = if_shown(whole.likelihoods, search.of_likelihood)
    return Measurements(
        samples, (HIDDEN,), likelihoods, HIDDEN, port=replace(port, counterexamples={part: departure.proof})
    )


def _without_networks(evidence: Evidence, run: Callable[[Case], Arrays]) -> Evidence:
    """With the weights of both last layers at 0, the heads are their biases, whatever the networks are."""
    model = evidence.model
    cases = [without_networks(model, case) for case in evidence.cases]
    shown = evidence.cheap([VALUE, *head_blocks(model.encoder), *head_blocks(model.decoder), *model.prior_heads.blocks])
    return replace(evidence, cases=cases, observed=[{name: seen[name] for name in shown} for seen in map(run, cases)])


def _telling(evidence: Evidence, spelling: Spelling) -> Evidence:
    """In a bound any error moves the weights, and so every block. Where all draws are alike it stays in its place."""
    alike = [index for index, case in enumerate(evidence.cases) if case.role is Role.ALIKE]
    if not evidence.wrong_blocks(spelling, View(alike, evidence.whole.blocks)):
        return evidence
    return replace(evidence, cases=[evidence.cases[i] for i in alike], observed=[evidence.observed[i] for i in alike])


def measure_port(
    evidence: Evidence, run: Callable[[Case], Arrays] | None = None, sizes: Sizes | None = None
) -> tuple[Measurements, Found]:
    """`run` gives the code's results on a further case, if it can be called."""
    found = Search(evidence).run()
    spelling = found.spelling
    if found.is_exact:
        proof = evidence.proof(spelling)
        port = Port(_habits(spelling, evidence), networks=None if evidence.is_one_step else proof, guard=spelling.guard)
        off = Departure(evidence, mended(spelling, evidence))
        port = replace(port, blocks=tuple(off.blocks), terms=tuple(off.terms))
        return replace(describe(spelling, evidence, proof, sizes), port=port), found
    departure = Departure(_telling(evidence, spelling), spelling)
    if run and departure.in_decoder and VALUE in departure.when_cut:  # as another network would have it
        bare = _without_networks(evidence, run)
        without = Search(bare).run()
        if without.is_exact and evidence.wrong_blocks(without.spelling, View(evidence.cut, [VALUE])):
            measured = describe(without.spelling, bare, bare.proof(without.spelling))
            port = Port(_habits(without.spelling, bare), networks=Gap("other-networks"))
            return replace(measured, samples=(Gap("only-through-networks"),), port=port), found
    return _unexplained(departure, sizes), found


def _edge(case: Case, seen: Arrays | None, evidence: Evidence, right: Spelling) -> Edge | None:
    """How the code is off at an edge, if it is. None for its results means that it raised."""
    assert case.edge
    edge = Edge(case.edge.place, case.edge.value)
    if seen is None or not is_finite(seen):
        return edge._replace(is_finite=False)
    misses = {each.quantity: each.miss for each in replace(evidence, cases=[case], observed=[seen]).proof(right)}
    tolerance = EDGE_TOLERANCE[evidence.precision]
    if max(misses.values()) <= tolerance:
        return None
    has_gradient = any(seen[name].any() for name in case.edge.head_parameters_in(evidence.model)[case.edge.head].blocks)
    return edge._replace(has_gradient=has_gradient, is_value_right=misses[VALUE] <= tolerance)


def with_edges(
    measured: Measurements, evidence: Evidence, spelling: Spelling, results: Iterable[tuple[Case, Arrays | None]]
) -> Measurements:
    """With what is off at the edge cases, against the same spelling without its guards and its loss of digits."""
    (kl,), (likelihood,) = measured.kls, measured.likelihoods
    if not (isinstance(kl, Kl) and isinstance(likelihood, Likelihood)):
        return measured
    right = replace(spelling, guard=0.0, log_q="used" if spelling.log_q == "at z" else spelling.log_q)
    edges = [edge for case, seen in results if (edge := _edge(case, seen, evidence, right))]
    of_encoder = tuple(edge for edge in edges if edge.head.startswith("encoder"))
    of_decoder = tuple(edge for edge in edges if edge not in of_encoder)
    return replace(measured, kls=(replace(kl, edges=of_encoder),), likelihoods=(replace(likelihood, edges=of_decoder),))
