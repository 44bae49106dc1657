"""Measuring a piece of the likelihood: its density, how far the decoder can move it, its gradient and its edges."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from refvae.distributions import Density as Shipped
from refvae.distributions.bernoulli import Bernoulli
from refvae.distributions.continuous_bernoulli import ContinuousBernoulli
from refvae.distributions.poisson import Poisson
from refvae.judging.constants import log_normaliser
from refvae.judging.measurements import Data, Edge, Gradient, Likelihood, Scale
from refvae.layout import Array
from refvae.measuring.shares import shares_of
from refvae.measuring.step import linear
from refvae.measuring.step.cells import Cells
from refvae.measuring.step.density import CLASSES, Density, class_scores, moments, profiles_of
from refvae.measuring.step.gradients import both_gradients, is_trained, overrides
from refvae.measuring.step.pieces import Piece
from refvae.measuring.step.sample import is_function_of
from refvae.measuring.step.step import distinct_size, has_half_precision, layer_name
from refvae.measuring.step.terms import WeightedSum, place_of, weights_of
from refvae.measuring.totals import BITS, REAL_LINE, REALS, log_factorial
from refvae.recording.graph import Kind, Node, since_layers
from refvae.recording.replay import NotReplayable, Point, filled
from refvae.special import sigmoid, softplus

LINKS = {"{}": 0.7, "sigmoid({})": sigmoid(np.array(0.7)), "tanh({})": np.tanh(0.7), "exp({})": np.exp(0.7)}
LINKS["softplus({})"] = softplus(np.array(0.7))  # each with the mean that it gives for an output of 0.7
WITH_ONE_HEAD: dict[str, Shipped] = {
    "Bernoulli": Bernoulli(),
    "continuous Bernoulli": ContinuousBernoulli(),
    "Poisson": Poisson(),
}
SCALE_KINDS: dict[str, Literal["variance", "Laplace scale"]] = {"Gaussian": "variance", "Laplace": "Laplace scale"}


class Scored(NamedTuple):
    """A piece, and what was measured of it."""

    piece: Piece
    likelihood: Likelihood
    weight: Array  # of each cell's −log density in the loss; 0 where it is masked
    classes: int = 1  # cells for each event, in a one-hot row


def _means(density: Density, probes: list[Point]) -> Array:
    """The density's mean (probes, cells); on the real line, its mode."""
    profiles = profiles_of(density.cells, probes)
    if density.total.domain is REALS:
        return np.array([REAL_LINE.mode(profile, np.sign(density.total.factor)) for profile in profiles])
    table = density.total.domain.table(profiles)
    if table is None:
        return np.zeros((0, 0))
    means, _ = moments(table, density.total.factor)
    return np.where(np.isnan(table.scores[:, 0]) & (density.total.domain is BITS), np.nan, means)  # 0 × log 0


def _mean_range(density: Density, data: Data) -> tuple[float, float]:
    """With the outputs pushed ever further, until the mean has gone beyond the data."""
    usual, _ = moments(density.total.table, density.total.factor)
    if not np.nanmax(np.ptp(usual, axis=0)) > 1e-4:  # only its scale is learned, as a half-normal's is
        return -np.inf, np.inf
    low, high = float(np.nanmin(usual)), float(np.nanmax(usual))
    largest = max(1.0, abs(data.low), abs(data.high))
    for size in (12, 30 * largest, 1000 * largest):
        if low <= data.low and data.high <= high and density.total.domain is not BITS:
            break
        means = _means(density, density.cells.pushed(size))
        low, high = np.fmin.reduce(means, None, initial=low), np.fmax.reduce(means, None, initial=high)
    return low, high


def _logit_spread(density: Density) -> float:
    spread = 0.0
    for probe in (*density.cells.pushed(12), *density.cells.pushed(1000)):
        logits = -class_scores(density.cells, density.class_axis, probe) / density.total.factor
        logits = np.where(logits > -1e4, logits, np.nan)  # without the classes that are ruled out
        spread = np.fmax.reduce(np.fmax.reduce(logits, 0) - np.fmin.reduce(logits, 0), initial=spread)
    return float(spread) if len(logits) > 1 else np.inf


def _with_learned_scale(likelihood: Likelihood, density: Density) -> Likelihood:
    mean, variance = moments(density.total.table, density.total.factor)
    table = REALS.table(profiles_of(density.cells, [probe for size in (1, 12) for probe in density.cells.pushed(size)]))
    if table is None:
        return likelihood
    _, variances = moments(table, density.total.factor)
    variances = np.where(np.isfinite(table.masses(density.total.factor)[0]), variances, 0)
    least = np.sqrt(variances.min() / (2 if density.name == "Laplace" else 1))
    return replace(likelihood, least_scale=float(least), are_heads_tied=is_function_of(mean[1], variance[1]))


def _edges(density: Density, layer: Node, means: Array, loss: WeightedSum) -> Iterator[Edge]:
    """If the layer's output is itself the density's one head h, a cell's gradient has to be w (mean(h) − x).

    Each cell is given one of the edges, so that one run in the code's own precision tries them all.
    `means` are the density's at an output of 0.7.
    """
    cells = density.cells
    piece = cells.piece
    shipped = WITH_ONE_HEAD[density.name]
    ((head, edges),) = shipped.edges.items()
    entries = cells.entries_of(layer)[cells.counts]
    is_head = np.allclose(means, shipped.mean({head: np.array(0.7)}), atol=1e-4)
    if not is_head or layer.size < piece.first.size or entries.min() < 0:
        return
    values = np.resize(np.array(edges, float), len(entries))
    outputs = np.zeros(layer.size, layer.dtype if layer.dtype != "bfloat16" else "float32")
    outputs[entries] = values
    at = filled(piece.outputs, 0) | {layer: outputs.reshape(layer.shape)}
    step = loss.step
    found = step.replay.gradient(weights_of(piece.all_terms), at, [layer], flow=step.unhooked, widen=False)[entries]
    weight = density.total.factor * cells.unit[cells.counts]
    expected = weight * (shipped.mean({head: values}) - cells.x[cells.counts])
    tolerance = 0.5 if has_half_precision([layer]) else 0.01
    is_off = np.abs(found - expected) > tolerance * (np.abs(expected) + np.abs(weight))
    for edge in edges:
        is_finite = bool(np.isfinite(found[values == edge]).all())
        if is_off[values == edge].any() or not is_finite:
            yield Edge(f"decoder.{head}", edge, is_finite, place=place_of(piece.terms))


def _with_reach(likelihood: Likelihood, density: Density, loss: WeightedSum) -> Likelihood:
    cells = density.cells
    if cells.needs_positive:  # the outputs were bounded before the cut, in ways that are not known
        return likelihood
    if density.total.domain is CLASSES:
        return replace(likelihood, logit_spread=_logit_spread(density))
    if likelihood.data and (density.total.domain is REALS or density.name in (*WITH_ONE_HEAD, "negative binomial")):
        likelihood = replace(likelihood, mean_range=_mean_range(density, likelihood.data))
    if density.name in SCALE_KINDS and not density.total.is_scale_free:
        likelihood = _with_learned_scale(likelihood, density)
    layers = [leaf for leaf in cells.outputs if leaf.kind is Kind.LAYER]
    if len(layers) == 1 and cells.are_outputs_free:
        (layer,) = layers
        entries = cells.excerpt.entries
        without_bias = {leaf: np.full(len(entries[leaf]), 0.7 if leaf is layer else 0.0) for leaf in cells.outputs}
        means = _means(density, [without_bias])
        link = "".join(name for name, mean in LINKS.items() if means.size and np.allclose(means, mean, atol=1e-4))
        edges = tuple(_edges(density, layer, means, loss)) if density.name in WITH_ONE_HEAD else ()
        likelihood = replace(likelihood, link=link.format(layer_name(layer)), edges=edges)
    return likelihood


def _gradient(piece: Piece, loss: WeightedSum, needs_positive: bool) -> Gradient:
    """A detached number that is computed from the errors, such as a fitted σ, is taken as given."""
    step = piece.step
    in_terms = since_layers((term.node for term in piece.all_terms), step.zs)
    statistics = [node for node in in_terms if node.kind is Kind.STOP and step.reads[node].scored and node.size == 1]
    places = overrides(piece.all_terms, loss, held={*step.zs, *statistics})
    if not places:
        return Gradient()
    outputs = piece.outputs
    fresh = step.fresh(outputs, *((0.1, 0.9) if needs_positive else (-1, 1)))
    points = [at | dict(zip(statistics, step.replay.values(statistics, at), strict=True)) for at in (fresh, {})]
    own, true = both_gradients(piece.all_terms, loss, points, outputs)
    return Gradient(shares_of(own, true, {"outputs": is_trained(own, outputs)}), place=places[-1].place)


def cell_weights(piece: Piece, has_inner_mask: bool) -> Array:
    """The size of each cell's weight in the loss. It is 0 where a mask leaves the cell out, also inside the term."""
    if not has_inner_mask:
        return piece.weight
    nodes = [term.node for term in piece.terms]
    step = piece.step
    first, second = (np.array(step.replay.values(nodes, step.fresh(piece.outputs, 0.1, 0.9))) for _ in range(2))
    return np.asarray(piece.weight * np.nan_to_num(first - second).any(0))


def _data(density: Density) -> Data | None:
    cells = density.cells
    if cells.piece.picks:
        return None
    x = cells.x if density.class_axis is not None else cells.x[cells.counts]
    everything = cells.step.replay.recorded(cells.piece.x) if cells.piece.weight.all() and cells.counts.all() else x
    low, high = np.quantile(x, [0.02, 0.98])
    some = everything.ravel()[:: everything.size // 100_000 + 1]
    return Data(float(everything.min()), float(everything.max()), (low, high), float(some.std()), not (some % 1).any())


def _is_softmax_of_one_hot(density: Density) -> bool:
    """Whether Bernoullis' probabilities add up to 1 along an axis, along which the data is one-hot."""
    piece = density.cells.piece
    has_sum = any(node.live and node.axes for node in piece.path)
    for axis in range(1, len(piece.first.shape)) if density.total.domain is BITS and has_sum else ():
        lanes = Cells(piece, axis)
        at_zero, at_one = lanes.scores(lanes.probes[0], np.array([[0.0], [1.0]])) / density.total.factor
        sums = np.array([lanes.x, sigmoid(at_zero - at_one)]).reshape(2, -1, piece.first.shape[axis]).sum(2)
        if piece.first.shape[axis] > 2 and np.allclose(sums, 1, atol=1e-3) and np.isin(lanes.x, (0, 1)).all():
            return True
    return False


def _constant(density: Density, weight: Array, loss: WeightedSum) -> float | None:
    """What the terms add to the value, beside the weighted −log density; None if that differs from cell to cell."""
    piece = density.cells.piece
    log_totals = density.total.log_total[np.isfinite(density.total.log_total)]
    if np.ptp(log_totals) > 1e-3:
        return None
    log_total = float(log_totals.mean())
    own = loss.constant_of(piece.all_terms)
    log_base, axis = density.total.domain.log_base, density.class_axis
    if log_base is None and axis is None:
        return own - linear.total_of(weight, piece.first) * log_total
    if distinct_size(piece.x) < piece.first.size and weight.size > 1:
        return None
    x = piece.step.replay.recorded(piece.x)
    x = x.reshape(piece.first.shape) if x.size == piece.first.size else x
    if log_base:
        return own + linear.total_of(weight * (np.nan_to_num(log_base(x)) - log_total), piece.first)
    if x.shape != piece.first.shape:
        return own if density.name == "categorical" and abs(log_total) < 1e-3 else None
    draws = x.sum(axis, keepdims=True)
    classes = x.size // draws.size
    of_cells = -draws * log_total / classes
    if density.name == "multinomial":
        of_cells = of_cells + log_factorial(draws) / classes - log_factorial(x)
    return own + linear.total_of(weight * of_cells, piece.first)


def _spelled_out(kind: Literal["variance", "Laplace scale"], value: float, constant: float) -> tuple[float, ...]:
    """The scales that the code may have been written with, given its constant for each cell.

    The code of a scale s has the constant W' log_normaliser(s) beside the error, with W' = W s / value. Solve for s.
    """
    from scipy.special import lambertw

    is_gaussian = kind == "variance"
    offset = (constant + log_normaliser(kind, value)) * value * (2 if is_gaussian else 1)
    if abs(offset) <= 1e-5 * value:
        return ()
    roots = [offset / lambertw(offset * (2 * np.pi if is_gaussian else 2), branch) for branch in (0, -1)]
    return tuple(float(root.real) for root in roots if abs(root.imag) < 1e-9 and root.real > 0)


def _scale(density: Density, data: Data | None, constant: float | None, total_weight: float) -> Scale:
    if density.name not in SCALE_KINDS:
        return Scale("other", 1 / abs(density.total.factor))
    kind = SCALE_KINDS[density.name]
    variance = float(np.nanmean(moments(density.total.table.first(1), density.total.factor)[1]))
    value = variance if kind == "variance" else (variance / 2) ** 0.5
    spelled_out = () if constant is None else _spelled_out(kind, value, constant / total_weight)
    return Scale(kind, float(f"{value:.6g}"), spelled_out, data.sd**2 if data else np.nan)


def measure_density(density: Density, loss: WeightedSum) -> Scored:
    piece = density.cells.piece
    total = density.total
    has_inner_mask = density.class_axis is None and not density.cells.counts.all()
    weight = total.factor * cell_weights(piece, has_inner_mask)
    counting = weight[weight != 0]
    entries = piece.first.size * counting.size / weight.size
    data = _data(density)
    constant = _constant(density, weight, loss)
    likelihood = Likelihood(
        total.proof,
        density.name,
        place_of(piece.terms),
        data=data,
        support=total.domain.support,
        is_discrete=total.domain.is_discrete,
        is_softmax_of_one_hot=_is_softmax_of_one_hot(density),
        gradient=_gradient(piece, loss, density.cells.needs_positive),
        entries=entries,
        scale=_scale(density, data, constant, entries * counting.mean()) if total.is_scale_free else None,
        weight=float(counting.mean()),
        constant=constant,
    )
    with suppress(NotReplayable):  # if the code refuses far outputs, nothing is known of their range
        likelihood = _with_reach(likelihood, density, loss)
    classes = 1 if density.class_axis is None else piece.first.shape[density.class_axis]
    return Scored(piece, likelihood, weight, classes)
