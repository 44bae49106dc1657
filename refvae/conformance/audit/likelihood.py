"""The part `likelihood`: the terms that score the data are a log density of the decoder's outputs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from refvae.conformance.audit.edges import likelihood_edges
from refvae.conformance.audit.finding import Finding
from refvae.conformance.audit.forms import BERNOULLI, CATEGORICAL, GAUSSIAN, LAPLACE
from refvae.conformance.audit.gradients import agree, describe_mismatch
from refvae.conformance.audit.graph import Kind, Node, between_layers, following, history
from refvae.conformance.audit.matching import Match, match_cells, match_totals, shapes_of
from refvae.conformance.audit.pieces import Labels, Piece, Probes, Table
from refvae.conformance.audit.reach import check_suits_data
from refvae.conformance.audit.replay import Flow, Unmodelled
from refvae.conformance.audit.rows import mixed_rows
from refvae.conformance.audit.step import Step, layer_name
from refvae.conformance.audit.targets import same_data, targets
from refvae.conformance.audit.terms import WeightedSum, connected
from refvae.conformance.audit.totals import total_over_x
from refvae.layout import Array
from refvae.special import sigmoid, softplus

LINKS: dict[str, Callable[[Array], Array]] = {
    "{}": lambda o: o,
    "sigmoid({})": sigmoid,
    "tanh({})": np.tanh,
    "exp({})": np.exp,
    "softplus({})": softplus,
}


@dataclass
class Scored:
    """Some cells of the data, and the density that scores them."""

    table: Table
    name: str
    weight: Array  # the log-likelihood's, in the loss, for each event
    is_scale_free: bool  # any multiple of it is again a log density, so the weight is only one reading
    match: Match | None = None  # None for a density that is not shipped


@dataclass
class Likelihood:
    scored: list[Scored] = field(default_factory=list)
    terms: list[Node] = field(default_factory=list)  # those that it is made of
    normaliser: float = 0.0  # what its terms without data add to the loss at the first probe

    def add(self, matches: list[Match]) -> None:
        for match in matches:
            name = match.form.name
            if match.form is CATEGORICAL and match.table.x.sum(1).max() > 1.001:
                name = "multinomial"
            self.scored.append(Scored(match.table, name, match.weight, match.has_fixed_scale(), match))
            self.terms += [term for term in match.table.piece.terms if term not in self.terms]


def _groups(terms: list[Node], step: Step) -> list[list[Node]]:
    """The terms that add up to one density: those of one shape, on the same outputs and the same data."""
    groups: dict[object, list[Node]] = {}
    for term in terms:
        target = next(targets([term], step), None)
        data = same_data(target.x, step) if target else None
        outputs = frozenset(step.decoded(term) or step.reads[term].samples)
        groups.setdefault(term if term.kind is Kind.PICK else (term.shape, data, outputs), []).append(term)
    return list(groups.values())


def _pieces(terms: list[Node], loss: WeightedSum, probes: Probes) -> list[Piece]:
    """The terms, with each array that they might be scoring."""
    weights = {term: loss.weights[term] for term in terms}
    kind = Labels if terms[0].kind is Kind.PICK else Piece
    pieces = [kind(loss.step, weights, target, probes) for target in targets(terms, loss.step)]
    return sorted(pieces, key=lambda piece: not piece.is_entry_by_entry)


def _first_match(pieces: list[Piece]) -> list[Match] | None:
    for piece in pieces:
        try:
            if matches := match_cells(piece):
                return matches
        except Unmodelled:
            continue
    return None


def _main_groups(loss: WeightedSum) -> list[list[Node]]:
    """The groups that score the data being modelled, once for each draw. The others are further terms."""
    step = loss.step
    terms = [term for term in loss.roles.scoring if loss.weights[term].any()]
    groups = [group for group in _groups(terms, step) if next(targets(group, step), None)]
    data = [next(targets(group, step)).x for group in groups]
    is_input = [not step.encoded.isdisjoint(step.data[x]) for x in data]
    largest = max(data, key=lambda x: x.size, default=None)
    kept = []
    for group, x, was_read in zip(groups, data, is_input, strict=True):
        if was_read or (largest and not any(is_input) and step.data[x] & step.data[largest]):
            kept.append(group)
    return kept


def _is_scored_already(piece: Piece, likelihood: Likelihood) -> bool:
    """Whether the same data has a density from the same draws, so that this is a second opinion."""
    step = piece.step

    def identity(each: Piece) -> tuple[Node, set[Node]]:
        return same_data(each.target.x, step), set(step.zs) & set(history(*each.terms))

    same = [
        s.table.piece
        for s in likelihood.scored
        if same_data(s.table.piece.target.x, step) is same_data(piece.target.x, step)
    ]
    return any(identity(other) == identity(piece) for other in same)


def _swapped(piece: Piece) -> bool:
    """Whether the scores are a cross-entropy that takes the data as its logit or its probability."""
    table = Table(piece, None)
    x = np.array([0.2, 0.5, 0.9])
    scores = np.array([table.scores(0, each)[table.unit[:, 0] > 0] for each in x])
    for logits in (x, np.log(x / (1 - x))):
        for sign in (1, -1):
            log_density = -sign * scores
            y = (log_density[0] + softplus(logits[0])) / logits[0]
            expected = [BERNOULLI.density.log_density(y, {"logits": np.full_like(y, each)})[0] for each in logits]
            if np.allclose(log_density[..., 0], expected, atol=1e-3):
                return True
    return False


def _judge_unmatched(piece: Piece, has_normaliser: bool, likelihood: Likelihood, finding: Finding) -> None:
    """A piece that is no shipped density: another one, a known mistake, or beyond us."""
    step, place = piece.step, piece.terms[0].place
    is_labels = isinstance(piece, Labels)
    if not is_labels and _swapped(piece):
        finding.fail("target-swapped", "the data and the prediction have traded places in the cross-entropy", place)
        return
    shapes = {match.form.name for match in shapes_of(piece)}
    unnormalised = "its total over the data depends on the decoder's output, so it is no log density"
    path = between_layers(piece.terms, step.zs)
    mixes_entries = any(node.kind is Kind.SUM for node in following([piece.target.x], path))
    is_sure = piece.probes.are_free and not mixes_entries
    if is_labels or shapes & {GAUSSIAN.name, LAPLACE.name}:
        if not is_sure or (is_labels and step.reads[piece.terms[0].inputs[0]].operand):
            raise Unmodelled("its normaliser could not be found")
        hint = "the scores that the labels pick are not log probabilities" if is_labels else "log σ is missing or wrong"
        finding.fail("likelihood-unnormalised", f"{unnormalised}: {hint}", place)
        return
    if has_normaliser:
        raise Unmodelled("it is no shipped density")
    is_linear = BERNOULLI.name in shapes
    is_on_a_sphere = any(node.kind is Kind.ROOT for node in path)
    if is_linear and is_sure and not is_on_a_sphere and not np.abs(piece.cells(0, 0) - piece.cells(1, 0)).any():
        finding.fail("likelihood-unnormalised", f"{unnormalised}: an x of 0 costs nothing, whatever is decoded", place)
        return
    totals = total_over_x(piece)
    table = Table(piece, None)
    table = table.only(np.flatnonzero(table.unit[:, 0]))
    if totals.factor is not None:
        name = "a density of another form"
        likelihood.scored.append(Scored(table, name, totals.factor * table.unit[:, 0], totals.is_scale_free))
        likelihood.terms += piece.terms
        return
    branches = any(node.dtype == "bool" for node in following([piece.target.x], path))
    is_unit = table.x.min() >= 0 and table.x.max() <= 1
    if not is_sure or is_on_a_sphere or (branches and totals.domain != "0 and 1") or (is_linear and not is_unit):
        raise Unmodelled("it is no shipped density, and the set that its data comes from is not clear")
    finding.fail("likelihood-unnormalised", unnormalised, place)


def _with_normalisers(pieces: list[Piece], spare: list[Node], loss: WeightedSum, likelihood: Likelihood) -> bool:
    """Try the pieces together with terms that read no data, such as log σ. One of those may be a further term."""
    points = pieces[0].probes.points
    values = [loss.step.replay.values(spare, point) for point in points]
    sums = np.array([[(loss.weights[term] * v).sum() for term, v in zip(spare, row, strict=True)] for row in values])
    everything = range(len(spare))
    for chosen in [everything, *(combinations(everything, len(spare) - 1) if 1 < len(spare) <= 4 else ())]:
        normaliser = sums[:, list(chosen)].sum(1)
        if matches := match_totals(pieces, normaliser):
            likelihood.add(matches)
            likelihood.terms += [spare[index] for index in chosen]
            likelihood.normaliser += float(normaliser[0])
            return True
    return False


def _link(match: Match) -> str:
    """Where the density's mean comes from, if that is a usual function of one layer's output."""
    piece = match.table.piece
    layers = [node for node in piece.outputs if node.kind is Kind.LAYER]
    if len(layers) != 1 or match.form.is_joint:
        return ""
    point = {node: np.array(0.7 if node in layers else 0.0) for node in piece.outputs}
    means = match.form.density.mean(match.heads_at(point))
    names = [name for name, link in LINKS.items() if np.allclose(means, link(np.array(0.7)), atol=1e-4)]
    return ", from " + names[0].format(layer_name(layers[0])) if names else ""


def _check_gradient(likelihood: Likelihood, probes: Probes, loss: WeightedSum, finding: Finding) -> None:
    overrides = [node for node in loss.overrides(likelihood.terms) if node not in between_layers(loss.step.zs)]
    if overrides:
        at, outputs = probes.points[2], probes.outputs
        own, true = (loss.gradient(likelihood.terms, at, outputs, flow) for flow in (loss.step.own, Flow.TRUE))
        if np.isfinite(true).all() and not agree(own, true):
            finding.fail("gradient-mismatch", describe_mismatch(own, true), overrides[-1].place)


def judge_likelihood(loss: WeightedSum, finding: Finding) -> Likelihood:
    step, likelihood = loss.step, Likelihood()
    groups = _main_groups(loss)
    if not groups:
        raise Unmodelled("no term compares the decoder's outputs with the data, entry by entry")
    finding.place = groups[0][0].place
    spare = connected([term for group in groups for term in group], loss.roles.rest, step)
    probes = Probes(step, [*(term for group in groups for term in group), *spare])

    unmatched: list[Piece] = []
    for group in sorted(groups, key=lambda group: -np.abs(loss.weights[group[0]]).sum()):
        pieces = _pieces(group, loss, probes)
        if mixed := mixed_rows(pieces[0], step):
            finding.fail("rows-mixed", mixed, group[0].place)
            return Likelihood()
        if _is_scored_already(pieces[0], likelihood):
            continue
        if np.array_equal(pieces[0].cells(0, None), pieces[0].cells(1, None)):  # such as a choice among one class
            likelihood.terms += group
            continue
        alone = [_first_match(_pieces([term], loss, probes)) for term in group if len(group) > 1]
        whole = sorted(filter(None, alone), key=lambda matches: matches[0].has_fixed_scale())
        if matches := whole[0] if whole else _first_match(pieces):
            likelihood.add(matches)
        else:
            unmatched.append(pieces[0])
    unmatched = [piece for piece in unmatched if not _is_scored_already(piece, likelihood)]

    while unmatched:
        others = [*spare, *(term for piece in unmatched[1:] for term in piece.terms)]
        linked = connected(unmatched[0].terms, others, step)
        normalisers = [term for term in spare if term in linked]
        together = [unmatched[0], *(piece for piece in unmatched[1:] if normalisers and piece.terms[0] in linked)]
        unmatched = [piece for piece in unmatched if piece not in together]
        if not (normalisers and _with_normalisers(together, normalisers, loss, likelihood)):
            if len({type(piece) for piece in together}) > 1:
                raise Unmodelled("densities of several kinds share their normalisers")
            _judge_unmatched(together[0], bool(normalisers), likelihood, finding)

    matches = [scored.match for scored in likelihood.scored if scored.match]
    for match in matches:
        check_suits_data(match, finding)
    if likelihood.terms:
        _check_gradient(likelihood, probes, loss, finding)
    if finding.status == "pass" and len(likelihood.scored) == len(matches) == 1:
        with suppress(Unmodelled):
            likelihood_edges(matches[0], likelihood.terms, loss, finding)
    names = sorted({scored.name for scored in likelihood.scored})
    finding.summary = ", ".join(names) + (_link(matches[0]) if len(likelihood.scored) == len(matches) == 1 else "")
    finding.conventions |= {"likelihood": ", ".join(names)} if names else {}
    return likelihood
