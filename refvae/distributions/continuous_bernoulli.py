"""The continuous Bernoulli (Loaiza-Ganem and Cunningham, 2019): a proper density for grey pixels."""

import math

import numpy as np

from refvae.distributions.base import LOGIT_EDGES, Density, Edges, Growth, HeadShapes, LogDensity
from refvae.layout import Array, Arrays

# sinh(l/2) / (l/2) − 1 = Σ c_n l^2n for n = 1 … 8, which is exact to rounding for |l| < 1.
SERIES = {n: 1 / (4**n * math.factorial(2 * n + 1)) for n in range(8, 0, -1)}


def _log_normaliser(logits: Array) -> tuple[Array, Array, Array]:
    """A(l) = log((e^l − 1) / l) as c l + rest, with c = 0, ½ or 1 so that the rest is small: (c, rest, rest′).

    Near zero c = ½ and rest = log(sinh(l/2) / (l/2)), by its series. Elsewhere c = [l > 0] and
    rest = log((1 − e^−|l|) / |l|).
    """
    near = np.abs(logits) < 1
    small, size = np.where(near, logits, 0), np.maximum(np.abs(logits), 1)
    square, e = small * small, np.exp(-size)
    series = slope = np.zeros_like(logits)
    for n, coefficient in SERIES.items():
        series, slope = (series + coefficient) * square, slope * square + 2 * n * coefficient
    return (
        np.where(near, 0.5, (logits > 0).astype(logits.dtype)),
        np.where(near, np.log1p(series), np.log1p(-e) - np.log(size)),
        np.where(near, small * slope / (1 + series), np.sign(logits) * (e / (1 - e) - 1 / size)),
    )


class ContinuousBernoulli(Density):
    """p(x) ∝ e^(l x) on [0, 1]."""

    support = (0.0, 1.0)

    @property
    def growth(self) -> Growth:
        return "polynomial"

    @property
    def edges(self) -> Edges:
        return {"logits": LOGIT_EDGES}

    def heads(self, dim: int) -> HeadShapes:
        return {"logits": dim}

    def log_density(self, x: Array, heads: Arrays) -> LogDensity:
        """Σ x l − A(l), with d/dl = x − A′(l)."""
        logits = heads["logits"]
        centre, rest, slope = _log_normaliser(logits)
        miss = x - centre
        return (miss * logits - rest).sum(-1), lambda w: {"logits": w * (miss - slope)}

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], heads: Arrays) -> Array:
        """The distance from the likelier end is exponential with rate |l|, cut off at 1."""
        rate = np.maximum(np.abs(heads["logits"]), 1e-30)
        distance = -np.log1p(rng.random(shape) * np.expm1(-rate)) / rate
        return np.where(heads["logits"] > 0, 1 - distance, distance)

    def mean(self, heads: Arrays) -> Array:
        centre, _, slope = _log_normaliser(heads["logits"])
        mean: Array = centre + slope
        return mean


LIKELIHOOD = {"continuous-bernoulli": ContinuousBernoulli()}
