"""Whether some terms are w × KL(q ‖ N(m, s²)) in every entry, and for which w, m and s; or else, their formula."""

from typing import NamedTuple

import numpy as np

from refvae.distributions.gaussian import GaussianFamily
from refvae.judging.formula import Feature, Formula
from refvae.judging.measurements import Comparison, Proof
from refvae.judging.proofs import holds
from refvae.layout import Array, Arrays
from refvae.measuring.formulas import find_formula, slopes
from refvae.measuring.step.gauge import Gauge, Slopes
from refvae.recording.replay import flat

TOLERANCE = 1e-3
LARGEST_GUARD = 1e-4  # as in log(σ² + 1e-8)
MODERATE = (0.3, 2.0)  # ranges for the distance of μ from 0
FAR = (4.0, 8.0)
NEAR = (0.02, 0.1)
MOST_ENTRIES = 400  # on which a formula is fitted


def as_heads(mean: Array, sigma: Array) -> Arrays:
    """Each entry as a Gaussian of its own."""
    return {"mean": mean[:, None], "log_var": 2 * np.log(sigma)[:, None]}


def compare(gauge: Gauge, found: Slopes, value: float, d_mean: Array, d_sigma: Array, size: Array) -> Proof:
    """The terms' value and derivatives beside these. `size` is each entry's weight, without its sign."""
    is_fresh = not np.array_equal(flat(found.at.values()), gauge.batch, equal_nan=True)
    size = np.where(size > 0, size, size.max())
    sigma = np.where(found.sigma > 0, found.sigma, 1)
    guarded = LARGEST_GUARD / (sigma**2 + LARGEST_GUARD)  # the share of log σ's slope that a guard may take
    d_mean = gauge.averaged(d_mean, gauge.mean_entry)
    d_sigma = gauge.averaged(d_sigma, gauge.sigma_entry)
    of_value = TOLERANCE * (size.sum() / 10 + abs(value) / 10) + size @ np.log1p(LARGEST_GUARD / sigma**2) / 2
    of_sigma = TOLERANCE * np.abs(d_sigma) + size / sigma * (TOLERANCE + guarded)
    pairs = {
        "the gradient in μ": (found.d_mean, d_mean, TOLERANCE * (size + np.abs(d_mean))),
        "the gradient in σ": (found.d_sigma, d_sigma, of_sigma),
    }
    proof = [Comparison.of("the KL", found.value, value, of_value, is_fresh)]
    for name, (own, expected, slack) in pairs.items():
        is_seen = ~np.isnan(own) & (found.sigma > 0)
        own, expected = np.where(is_seen, [own, expected], 0)
        proof.append(Comparison.of(name, own, expected, np.where(is_seen, slack, 1), is_fresh))
    return tuple(proof)


class Fit(NamedTuple):
    """For each entry of z."""

    weight: Array
    prior: Arrays
    has_one_variance: bool  # μ² and σ² are divided by the same; otherwise `prior` has that of σ²
    constant: float  # what the terms have beside the weighted KL

    @property
    def is_standard(self) -> bool:
        return all(np.abs(head).max() < TOLERANCE for head in self.prior.values())

    def exact(self, at: Slopes) -> tuple[float, Array, Array]:
        """Σ w KL, and its derivatives in each μ and each σ."""
        sigma = np.where(at.sigma > 0, at.sigma, 1)
        kl, pullback = GaussianFamily().kl(as_heads(at.mean, sigma), self.prior)
        d_heads, _ = pullback(self.weight[:, None])
        return float(self.weight @ kl), d_heads["mean"][:, 0], 2 * d_heads["log_var"][:, 0] / sigma

    def proof(self, gauge: Gauge, found: Slopes) -> Proof:
        value, d_mean, d_sigma = self.exact(found)
        return compare(gauge, found, value + self.constant, d_mean, d_sigma, np.abs(self.weight))


def _line(x: Array, y: Array) -> tuple[Array, Array, bool]:
    """For points (points, entries), each entry's slope and intercept, and whether all lie on their lines."""
    is_read = np.isfinite(y).all(0) & (np.ptp(x, axis=0) > 0)
    centred = x - x.mean(0)
    slope = np.where(is_read, (centred * y).sum(0) / (centred**2).sum(0), 0)
    intercept = np.where(is_read, (y - slope * x).mean(0), 0)
    misses = np.abs(slope * x + intercept - y)[:, is_read]
    return slope, intercept, bool((misses <= TOLERANCE * np.abs(y[:, is_read]).max(initial=0)).all())


def fit_kl(gauge: Gauge, context: Array) -> Fit | None:
    """The KL's derivative in μ is a (μ − m), and σ times that in σ is a σ² − w, with a = w / s². Both are lines."""
    points = [gauge.at_fresh_heads(context, MODERATE) for _ in range(4)]
    mean, sigma, d_mean, d_sigma = np.stack([(each.mean, each.sigma, each.d_mean, each.d_sigma) for each in points], 1)
    a, offset, is_straight = _line(mean, d_mean)
    shared_a, minus_weight, is_also_straight = _line(sigma**2, sigma * d_sigma)
    counts = np.abs(a) > 1e-9 * np.abs(a).max()
    if not (is_straight and is_also_straight and counts.any()):
        return None
    has_sigma = counts & gauge.has_sigma
    variance = np.where(has_sigma, -minus_weight / shared_a, 1)
    if not (np.isfinite(variance) & (variance > 1e-9)).all():
        return None
    a_of_sharers = gauge.averaged(a, gauge.sigma_entry)
    has_one_variance = bool(np.allclose(a_of_sharers[has_sigma], shared_a[has_sigma], rtol=20 * TOLERANCE, atol=0))
    weight = np.where(has_sigma, -minus_weight * a / a_of_sharers, a * counts)
    variance = np.where(has_sigma & has_one_variance, weight / a, variance)
    fit = Fit(weight, as_heads(np.where(counts, -offset / a, 0), np.sqrt(variance)), has_one_variance, 0.0)
    return fit._replace(constant=float(np.mean([each.value - fit.exact(each)[0] for each in points])))


class FoundFormula(NamedTuple):
    formula: Formula  # with the weight in it, and per entry
    counts: Array  # how much each entry counts: 1, unless rows have weights or are left out
    proof: Proof


def _formula_proof(gauge: Gauge, formula: Formula, counts: Array, found: Slopes) -> Proof:
    value = float(np.sum(formula(found.mean, found.sigma, found.head) * counts, where=counts > 0))
    d_mean, d_sigma = slopes(formula, found.mean, found.sigma, found.head, found.head_slope)
    size = max(map(abs, formula.coefficients.values())) * counts
    d_mean, d_sigma = np.where(counts > 0, [counts * d_mean, counts * d_sigma], 0)
    return compare(gauge, found, value, d_mean, d_sigma, size)


def _counts(gauge: Gauge, context: Array, points: list[Slopes]) -> Array:
    """Where all entries have the same μ and σ, their derivatives are in proportion to their weights."""
    is_read = np.nan_to_num([(each.d_mean, each.d_sigma) for each in points]).any((0, 1))
    even = gauge.at_heads(context, np.full(len(context), 0.7), np.full(len(context), np.mean(gauge.scale_head)))
    size = np.abs(even.d_mean[is_read])
    if not (size.size and (size > 0).all() and np.ptp(size) > TOLERANCE * size.max()):
        return np.asarray(is_read * 1.0)
    return np.where(is_read, np.abs(even.d_mean) / size.mean(), 0)


def fit_formula(gauge: Gauge, context: Array) -> FoundFormula | None:
    """The one formula in μ and σ that all the entries have, if there is one."""
    points = [gauge.at_fresh_heads(context, MODERATE) for _ in range(5)]
    *fitted, fresh = points
    counts = _counts(gauge, context, fitted)
    entries = np.flatnonzero(counts)
    some = entries[:: len(entries) // MOST_ENTRIES + 1]

    def predict(feature: Feature) -> Array:
        arguments = ((each.mean[some], each.sigma[some], each.head[some], each.head_slope[some]) for each in fitted)
        return np.ravel([slopes(feature, *each) for each in arguments])

    of_heads = np.array([gauge.averaged(counts, each) for each in (gauge.mean_entry, gauge.sigma_entry)])[:, some]
    formula = find_formula(predict, np.ravel([(each.d_mean[some], each.d_sigma[some]) / of_heads for each in fitted]))
    if formula is None or not formula.coefficients:
        return None
    value, *_ = _formula_proof(gauge, formula, counts, fitted[0])
    formula = Formula(formula.coefficients, (value.found - value.expected) / counts.sum())
    proof = _formula_proof(gauge, formula, counts, fresh)
    return FoundFormula(formula, counts, proof) if holds(proof) else None
