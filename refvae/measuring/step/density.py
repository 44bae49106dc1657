"""Which density a piece's cells are: the set that they are normalised on, and the density's name."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refvae.distributions import Density as Shipped
from refvae.distributions.gaussian import Gaussian
from refvae.distributions.laplace import Laplace
from refvae.distributions.negative_binomial import NegativeBinomial
from refvae.distributions.poisson import Poisson
from refvae.judging.measurements import Comparison, Likelihood, Proof
from refvae.layout import Array, Arrays
from refvae.measuring import totals
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.step.cells import Cells
from refvae.measuring.step.pieces import Piece
from refvae.measuring.step.terms import place_of
from refvae.measuring.totals import BITS, REALS, UNIT, USUAL_FACTORS, Domain, Profile, Table, Total
from refvae.recording.graph import Kind
from refvae.recording.replay import NotReplayable, Point
from refvae.special import softplus

OTHER = "a density of another form"
CLASSES = Domain("the classes", (0, np.inf), True, lambda profiles: None)


class Density(NamedTuple):
    cells: Cells
    total: Total
    name: str
    class_axis: int | None = None


def no_density(piece: Piece, proof: Proof = (), **shown: Any) -> Likelihood:
    """A likelihood without a density's name, and what is shown to be wrong with it."""
    return Likelihood(proof, "", place_of(piece.terms), **shown)


def profiles_of(cells: Cells, probes: list[Point]) -> list[Profile]:
    """The scores of the cells that count, as a function of their x, at each probe."""

    def profile(probe: Point, x: Array) -> Array:
        everywhere = np.tile(cells.x, (len(x), 1))
        everywhere[:, cells.counts] = x
        return cells.scores(probe, everywhere)[:, cells.counts]

    return [partial(profile, probe) for probe in probes]


def moments(table: Table, factor: float) -> tuple[Array, Array]:
    """The mean and the variance (probes, n)."""
    _, shares = table.masses(factor)
    mean = (shares * table.x).sum(1)
    return mean, (shares * (table.x - mean[:, None]) ** 2).sum(1)


def _name(total: Total) -> str:
    """That of the shipped density with the same mean and variance, if it is the same density."""
    if total.domain is BITS:
        return "Bernoulli"
    table = total.table.first(1)
    (log_total,), (shares,) = table.masses(total.factor)
    (mean,), (variance,) = moments(table, total.factor)
    x = np.broadcast_to(table.x[0], shares.shape)
    own = -table.scores[0] / total.factor - log_total + (total.domain.log_base(x) if total.domain.log_base else 0)
    candidates: dict[str, tuple[Shipped, Arrays]] = {}
    if total.domain is REALS:
        candidates["Gaussian"] = Gaussian(), {"mean": mean, "log_var": np.log(variance)}
        candidates["Laplace"] = Laplace(), {"mean": mean, "log_scale": np.log(variance / 2) / 2}
    elif total.domain.is_discrete:
        candidates["Poisson"] = Poisson(), {"log_rate": np.log(mean)}
        dispersion = np.log(mean**2 / (variance - mean))
        candidates["negative binomial"] = NegativeBinomial(), {"log_mean": np.log(mean), "log_dispersion": dispersion}
    for name, (density, heads) in candidates.items():
        at_every_x = {head: (0 * x + each)[..., None] for head, each in heads.items()}
        shipped, _ = density.log_density(x[..., None], at_every_x)
        if np.nanmedian(np.nansum(shares * np.abs(own - shipped), axis=0) + 0 * log_total + 0 * shipped[0]) < 1e-3:
            return name
    slopes = np.diff(own[100:156:11], axis=0) / np.diff(x[100:156:11], axis=0) if total.domain is UNIT else None
    return "continuous Bernoulli" if slopes is not None and np.nanmedian(np.ptp(slopes, axis=0)) < 1e-2 else OTHER


def class_scores(cells: Cells, class_axis: int | None, probe: Point) -> Array:
    """The score (classes, rows) that each row would have for one draw of each class."""
    if class_axis is None:
        return cells.scores(probe)[:, cells.counts]
    classes = cells.piece.first.shape[class_axis]
    at_zero, at_one = cells.scores(probe, np.array([[0.0], [1.0]])).reshape(2, -1, classes)
    draws = cells.x.reshape(-1, classes).sum(1, keepdims=True)
    return np.asarray((at_one - at_zero + at_zero.sum(1, keepdims=True) / draws)[draws[:, 0] > 0].T)


def _class_table(cells: Cells, class_axis: int | None) -> Table:
    scores = np.array([class_scores(cells, class_axis, probe) for probe in cells.probes])
    return Table(np.zeros((1, 1, 1)), scores, np.zeros((1, 1, 1)))


def _is_linear(cells: Cells) -> bool:
    """Whether the scores are a straight line in x, as `x * log_p` is."""
    try:
        at_zero, at_half, at_one = cells.scores(cells.probes[0], np.array([[0.0], [0.5], [1.0]]))
    except NotReplayable:
        return False
    return bool(np.allclose(at_zero + at_one, 2 * at_half, rtol=1e-6, atol=1e-9, equal_nan=True))


def _by_classes(piece: Piece) -> Iterator[tuple[Cells, int, Table]]:
    """The cells as one-hot rows or counts of classes, along each axis in turn."""
    shape = piece.first.shape
    for axis in sorted(range(len(shape)), key=lambda axis: (axis == 0, axis != len(shape) - 1)):
        if shape[axis] > 1:
            cells = Cells(piece, axis)
            if (table := _class_table(cells, axis)).scores.size:
                yield cells, axis, table


def _swapped(cells: Cells) -> Proof:
    """The proof that the scores are a cross-entropy which takes the data as its logit, or as its probability."""
    x = np.array([[0.2], [0.5], [0.9]])
    scores = cells.scores(cells.probes[0], x)[:, cells.counts]
    for logits in (x, np.log(x / (1 - x))):
        for log_density in (scores, -scores):
            prediction = (log_density[0] + softplus(logits[0])) / logits[0]
            comparison = Comparison.of("the term", log_density, prediction * logits - softplus(logits), 1e-3, True)
            if comparison.miss <= 1:
                return (comparison,)
    return ()


def _is_all_in_view(cells: Cells) -> bool:
    """Whether all that could normalise the scores is among them, so that a total which varies is a mistake."""
    piece = cells.piece
    is_on_a_sphere = any(node.kind is Kind.ROOT and node.inputs[0].kind is Kind.SUM for node in piece.path)
    has_special_values = bool(piece.masks) and not np.isin(cells.x, (0, 1)).all()
    return cells.are_outputs_free and not (cells.needs_positive or is_on_a_sphere or has_special_values)


def _refuted(cells: Cells, tried: list[tuple[Domain, Table]], by_classes: list[Table]) -> Likelihood:
    """A counterexample on every set that the data may come from."""
    if swapped := _swapped(cells):
        return no_density(cells.piece, swapped, is_swapped=True)
    profiles = profiles_of(cells, cells.probes)
    data = cells.x[cells.counts]
    is_linear = _is_linear(cells)

    def may_hold_the_data(domain: Domain, table: Table) -> bool:
        is_inside = domain.support[0] <= data.min() and data.max() <= domain.support[1]
        takes_fractions = not domain.is_discrete or (domain is BITS and is_linear)
        is_known = any(totals.is_settled(table, factor) for factor in USUAL_FACTORS)
        return is_inside and is_known and (takes_fractions or not (data % 1).any())

    possible = [each for each in tried if may_hold_the_data(*each)]
    if is_linear and not np.ptp([each(np.zeros((1, 1))) for each in profiles], axis=0).any():
        # As in `x * log_p`, an x of 0 costs the same whatever is decoded, so only a total over classes could be fixed.
        possible = [(CLASSES, table) for table in by_classes] or tried[:1]
    elif np.isin(data, (0, 1)).all():
        possible = possible[:1]
    elif any(totals.some_base_measure_helps(*each, profiles) for each in possible):
        possible = []
    found = [totals.varying_total(*each) for each in possible]
    if found and all(found) and _is_all_in_view(cells):
        return no_density(cells.piece, counterexample=found[0])
    raise Unmeasurable("no-total", place=cells.piece.first.place)


def _total_over_classes(table: Table) -> Total | None:
    return totals.total_on(CLASSES, table, USUAL_FACTORS) or totals.with_solved_factor(CLASSES, table)


def _of_labels(cells: Cells) -> Density | Likelihood:
    table = _class_table(cells, None)
    if total := _total_over_classes(table):
        return Density(cells, total, "categorical")
    counterexample = totals.varying_total(CLASSES, table)
    if counterexample and cells.are_outputs_free and not cells.needs_positive:
        return no_density(cells.piece, counterexample=counterexample)
    raise Unmeasurable("no-total", place=cells.piece.first.place)


def find_density(piece: Piece) -> Density | Likelihood:
    """A `Likelihood` is given only for cells that are shown to be no density."""
    cells = Cells(piece)
    if not cells.counts.any():
        raise Unmeasurable("no-likelihood")
    if piece.picks:
        return _of_labels(cells)
    tried = []
    by_classes = []
    profiles = profiles_of(cells, cells.probes)
    for domain in totals.domains(cells.x[cells.counts], piece.x.floating):
        try:
            table = domain.table(profiles)
        except NotReplayable:  # the code refuses such an x
            continue
        if table is None:
            continue
        if total := totals.total_on(domain, table, USUAL_FACTORS):
            return Density(cells, total, _name(total))
        tried.append((domain, table))
    for lanes, axis, of_classes in _by_classes(piece) if _is_linear(cells) or not piece.x.floating else ():
        if total := _total_over_classes(of_classes):
            draws = lanes.x.reshape(-1, piece.first.shape[axis]).sum(1)
            return Density(lanes, total, "multinomial" if draws.max() > 1.001 else "categorical", axis)
        by_classes.append(of_classes)
    for domain, table in tried:
        if total := totals.with_solved_factor(domain, table):
            return Density(cells, total, _name(total))
    return _refuted(cells, tried, by_classes)
