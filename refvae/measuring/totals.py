"""Whether scores are −factor × a log density: their total over x must not depend on anything learned.

Scores are arrays (G, n): n cells, each at G values of x. A *probe* is one setting of all that is learned.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from refvae.judging.measurements import Comparison, Proof
from refvae.judging.proofs import CLEAR_MISS
from refvae.layout import Array
from refvae.special import log_sum_exp, sigmoid, softplus

Profile: TypeAlias = Callable[[Array], Array]  # x (G, n) or (G, 1) ↦ scores (G, n), at one probe
FITTED = 3  # probes; those after them are for the proof
TOLERANCE = 2e-3  # of a log total; it leaves room for guards such as log(p + 1e-6)
USUAL_FACTORS = (1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
OTHER_FACTORS = [sign * size for size in np.geomspace(1 / 4, 4, 33) for sign in (1, -1)]
FIRST_COUNTS = 40  # that are listed one by one
LEAST_SETTLED = 0.3  # of the cells, whose total has to be known


class Table(NamedTuple):
    """Scores on a set of values of x, for each probe: all are (probes, G, n), or broadcast to that."""

    x: Array
    scores: Array
    log_cells: Array  # what each x stands for: a quadrature's weight, times any base measure such as 1 / x!
    ends: Array | None = None  # (G,): where there has to be next to no mass; None if the set is listed whole
    is_quadrature: bool = False

    def masses(self, factor: float) -> tuple[Array, Array]:
        """The log total (probes, n), which is NaN where the rule does not settle it, and each x's share of it."""
        log_masses = np.nan_to_num(self.log_cells - self.scores / factor, nan=-np.inf, posinf=1e300)
        log_total, shares = log_sum_exp(log_masses, 1)
        is_settled = np.abs(log_total) < 1e200
        if self.ends is not None:
            is_settled &= shares[:, self.ends].sum(1) < 1e-4
            is_settled &= shares[:, FIRST_COUNTS:].max(1) < 0.3  # or a peak falls between the nodes
        if self.is_quadrature:  # every second node has to give half
            is_settled &= np.abs(shares[:, ::2].sum(1) - 0.5) < 5e-3
        return np.where(is_settled, log_total, np.nan), shares

    def first(self, count: int) -> "Table":
        """With only the first probes."""
        return self._replace(x=self.x[:count], scores=self.scores[:count], log_cells=self.log_cells[:count])


class Domain(NamedTuple):
    """A set that data may come from."""

    words: str
    support: tuple[float, float]
    is_discrete: bool
    table: Callable[[list[Profile]], Table | None]
    log_base: Callable[[Array], Array] | None = None  # the term in x alone that the scores lack, if any


def listed(x: Array, log_cells: Array, ends: Array | None = None) -> Callable[[list[Profile]], Table]:
    def table(profiles: list[Profile]) -> Table:
        scores = np.array([profile(x[:, None]) for profile in profiles])
        return Table(x[None, :, None], scores, log_cells[None, :, None], ends)

    return table


def log_factorial(x: Array) -> Array:
    from scipy.special import gammaln  # slow to load, and few models need it

    return np.asarray(gammaln(x + 1))


def _counts(has_factorial: bool) -> Domain:
    """The first few, and an integral over the rest."""
    t, step = np.linspace(0, 8, 400, endpoint=False, retstep=True)
    tail = (FIRST_COUNTS - 0.5) * np.exp(t + step / 2)
    x = np.append(np.arange(float(FIRST_COUNTS)), tail)
    log_cells = np.append(np.zeros(FIRST_COUNTS), np.log(tail * step))
    log_base = None if has_factorial else lambda x: -log_factorial(x)
    table = listed(x, log_cells + (log_base(x) if log_base else 0), ends=np.arange(len(x)) > len(x) - 10)
    return Domain("the counts", (0, np.inf), True, table, log_base)


class Line(NamedTuple):
    """A continuous set, as the image of the real numbers y."""

    x: Callable[[Array], Array]
    log_slope: Callable[[Array], Array]
    reach: tuple[float, float]  # the logs of the least and the largest distance from the mode that is tried

    def _offsets(self) -> tuple[Array, Array]:
        """Distances that grow geometrically on both sides serve a density of any width, and one with a kink."""
        t, step = np.linspace(*self.reach, 128, retstep=True)
        return np.append(-np.exp(t[::-1]), np.exp(t))[:, None], np.append(t[::-1], t)[:, None] + np.log(step)

    def mode(self, profile: Profile, sign: float) -> Array:
        """The y (n,) at which sign × score is least: first roughly, and then in ever narrower intervals."""
        y, _ = self._offsets()
        for _ in range(4):
            heights = np.nan_to_num(sign * profile(self.x(y)) - self.log_slope(y), nan=np.inf)
            y = np.broadcast_to(y, heights.shape)
            best = heights.argmin(0)[None].clip(1, len(y) - 2)
            low, mode, high = (np.take_along_axis(y, best + shift, 0)[0] for shift in (-1, 0, 1))
            y = np.linspace(low, high, len(y))
        return np.asarray(mode)

    def sign(self, profile: Profile) -> float | None:
        """1 if the scores rise towards both ends, as a loss does, −1 if they fall, and otherwise None."""
        y, _ = self._offsets()
        scores = profile(self.x(y))
        for sign in (1.0, -1.0):
            heights = np.nan_to_num(sign * scores - self.log_slope(y), nan=np.inf)
            if np.mean(np.minimum(heights[0], heights[-1]) > heights.min(0) + 5) >= LEAST_SETTLED:
                return sign
        return None

    def table(self, profiles: list[Profile]) -> Table | None:
        sign = self.sign(profiles[0])
        if sign is None:
            return None
        offsets, log_steps = self._offsets()
        y = np.array([self.mode(profile, sign) + offsets for profile in profiles])
        scores = np.array([profile(x) for profile, x in zip(profiles, self.x(y), strict=True)])
        ends = np.isin(np.arange(len(offsets)), (0, 1, 127, 128, 254, 255))
        return Table(self.x(y), scores, log_steps + self.log_slope(y), ends, is_quadrature=True)


REAL_LINE = Line(lambda y: y, np.zeros_like, (-18, 18))
POSITIVE_LINE = Line(np.exp, lambda y: y, (-14, 4))
BITS = Domain("0 and 1", (0, 1), True, listed(np.arange(2.0), np.zeros(2)))
REALS = Domain("the real line", (-np.inf, np.inf), False, REAL_LINE.table)
UNIT = Domain("[0, 1]", (0, 1), False, Line(sigmoid, lambda y: -softplus(y) - softplus(-y), (-14, 3.4)).table)
POSITIVE = Domain("the positive numbers", (0, np.inf), False, POSITIVE_LINE.table)
# A deviance, such as the Itakura–Saito divergence, lacks a − log x.
DEVIANCE = POSITIVE._replace(table=POSITIVE_LINE._replace(log_slope=np.zeros_like).table, log_base=lambda x: -np.log(x))


def _levels(data: Array) -> Iterator[Domain]:
    """The 256 levels of a picture, or fewer, on the scales on which the data lies."""
    for start, stop in ((0, 1), (-1, 1), (-0.5, 0.5), (0, 255 / 256), (0, 255)):
        for count in (16, 32, 256):
            steps = (count - 1) * (data - start) / (stop - start)
            is_on_levels = np.abs(steps - np.rint(steps)).max() < 1e-3
            if start <= data.min() and data.max() <= stop and (is_on_levels or (count == 256 and stop == 1)):
                table = listed(np.linspace(start, stop, count), np.zeros(count))
                yield Domain(f"{count} levels from {start} to {stop:.4g}", (start, stop), False, table)


def domains(data: Array, is_floating: bool) -> Iterator[Domain]:
    """The usual ones first. The data may lie outside the one that the code is normalised on, which is then a fault."""
    yield from (BITS, REALS) if is_floating else (BITS,)
    yield from (_counts(has_factorial=True), _counts(has_factorial=False))
    yield from (UNIT, *_levels(data), POSITIVE, DEVIANCE) if is_floating else ()


class Total(NamedTuple):
    """The scores are −factor × (a log density + log total)."""

    domain: Domain
    table: Table
    factor: float
    log_total: Array  # (n,)
    proof: Proof
    is_scale_free: bool  # every multiple of them is a log density too


def _slack(table: Table, factor: float) -> float:
    """Of a log total. Where the scores themselves hardly move between the probes, it may move even less."""
    if table.is_quadrature:
        return TOLERANCE
    _, shares = table.masses(factor)
    movement = np.nan_to_num(np.ptp(table.scores, axis=0) * shares[0], posinf=0).sum(0).mean() / abs(factor)
    return TOLERANCE * min(float(movement), 1) + 1e-12


def _misses(table: Table, factor: float) -> Array:
    """For each cell, how far the log total moves between the probes, in units of the slack; NaN if it is not known."""
    log_total, _ = table.masses(factor)
    return np.asarray(np.ptp(log_total, axis=0) / _slack(table, factor))


def is_settled(table: Table, factor: float) -> bool:
    """Whether enough of the cells have a total that is known."""
    return bool(np.isfinite(table.first(FITTED).masses(factor)[0]).all(0).mean() >= LEAST_SETTLED)


def _is_normalised(table: Table, factor: float) -> bool:
    misses = _misses(table.first(FITTED), factor)
    return bool(np.isfinite(misses).mean() >= LEAST_SETTLED and np.nanmax(misses) <= 1)


def _solved(table: Table, start: float) -> float:
    """The factor at which the totals differ least, by Gauss–Newton steps in its reciprocal."""

    def changes(factor: float) -> Array:
        return np.diff(table.masses(factor)[0], axis=0).ravel()

    factor = start
    for _ in range(12):
        here = changes(factor)
        slope = (changes(factor / 1.0001) - here) / 1e-4
        step = -np.nansum(here * slope) / np.nansum(slope * slope)
        if not abs(step) > 1e-9:
            break
        factor /= float(np.clip(1 + step, 0.25, 4))
    return factor


def total_on(domain: Domain, table: Table, factors: Iterable[float]) -> Total | None:
    """With the first of these factors at which the totals are the same at the fitted probes."""
    for factor in factors:
        if not _is_normalised(table, factor):
            continue
        is_scale_free = _is_normalised(table, factor / 1.5)
        if is_scale_free and (domain.is_discrete or domain.support[1] < np.inf):
            continue  # at a huge factor, any scores pass for the uniform law on a bounded set
        log_total, _ = table.masses(factor)
        usual = log_total[:FITTED].mean(0)
        proof = []
        for probe, own in enumerate(log_total[FITTED:]):
            known = np.isfinite(own + usual)
            if not known.any():
                return Total(domain, table, factor, usual, (), is_scale_free)
            pair = own[known], usual[known]
            proof.append(Comparison.of("its log total over the data", *pair, 2 * TOLERANCE, is_fresh=probe == 0))
        return Total(domain, table, factor, usual, tuple(proof), is_scale_free)
    return None


def with_solved_factor(domain: Domain, table: Table) -> Total | None:
    """As for a Student's t, whose `log1p` has the factor (ν + 1) / 2, or for a term that is scaled inside a clamp.

    The search starts from below, since at a huge factor any totals are equal.
    """
    fitted = table.first(FITTED)
    size = float(np.median(np.ptp(fitted.scores[:, 0], axis=0))) if domain.is_discrete else 1.0
    size = size if 0 < size < np.inf else 1.0
    starts = [sign * start for start in dict.fromkeys([0.3, 0.3 * size]) for sign in (1, -1)]
    factors = (_solved(fitted, start) for start in starts if is_settled(table, start))
    return total_on(domain, table, (factor for factor in factors if abs(factor) < 10 * max(size, 1)))


def some_base_measure_helps(domain: Domain, table: Table, profiles: list[Profile]) -> bool:
    """Whether a term in the data alone could make the totals equal: whether Σ h(x) e^−score = 1 for some h ≥ 0.

    So a density that is cut off at bounds which the code does not show is not taken for a mistake.
    """
    from scipy.optimize import nnls

    if table.is_quadrature:
        x = np.sinh(np.linspace(-4, 4, 161))
        x = x[(domain.support[0] < x) & (x < domain.support[1])]
        table = listed(x, 0 * x)(profiles)
    for factor in (1, -1, 2, -2) if table.scores.shape[1] > 2 else ():
        masses = np.nan_to_num(np.exp(-table.scores[:FITTED] / factor), posinf=0)
        masses = masses.transpose(0, 2, 1).reshape(-1, masses.shape[1])  # (probes × cells, x)
        masses /= masses.max(0) + 1e-300
        _, residual = nnls(masses, np.ones(len(masses)), maxiter=10**4)
        if residual < 3e-3 * len(masses) ** 0.5:
            return True
    return False


def varying_total(domain: Domain, table: Table) -> Comparison | None:
    """Two log totals of one cell, if those of most cells clearly differ at every factor; or else None."""
    fitted = table.first(FITTED)
    least = np.fmin.reduce([_misses(fitted, factor) for factor in (*USUAL_FACTORS, *OTHER_FACTORS)])
    if not np.nanmedian(least) > CLEAR_MISS:
        return None
    factors = [factor for factor in USUAL_FACTORS if is_settled(table, factor)]
    factor = min(factors[:2], key=lambda factor: np.nanmean(np.abs(fitted.masses(factor)[0])))
    log_totals = np.nan_to_num(fitted.masses(factor)[0] * np.isfinite(_misses(fitted, factor)))
    return Comparison.of(domain.words, log_totals.max(0), log_totals.min(0), _slack(fitted, factor), is_fresh=True)
