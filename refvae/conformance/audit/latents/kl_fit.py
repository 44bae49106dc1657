"""Whether measured terms are w × KL(q ‖ N(m, s²)) in every entry, and for which w, m and s."""

from typing import NamedTuple

import numpy as np

from refvae.conformance.audit.latents.gauge import Gauge, Reading
from refvae.distributions.gaussian import Gaussian, GaussianFamily
from refvae.layout import Array, Arrays

TOLERANCE = 1e-3  # leaves room for guards such as log(σ² + 1e-6)


def as_heads(mean: Array, sigma: Array) -> Arrays:
    """Each entry as a Gaussian of its own."""
    return {"mean": mean[:, None], "log_var": 2 * np.log(sigma)[:, None]}


class KlFit(NamedTuple):
    weight: Array
    prior: Arrays
    constant: float  # what the terms have beside the weighted KL

    @property
    def is_standard(self) -> bool:
        return all(np.abs(head).max() < TOLERANCE for head in self.prior.values())

    def exact(self, mean: Array, sigma: Array) -> tuple[float, Array, Array]:
        """Σ w KL, and its derivatives in μ and in σ."""
        kl, pullback = GaussianFamily().kl(as_heads(mean, sigma), self.prior)
        slopes, _ = pullback(self.weight[:, None])
        return float(self.weight @ kl), slopes["mean"][:, 0], 2 * slopes["log_var"][:, 0] / sigma

    def sampled(self, mean: Array, sigma: Array, z: Array) -> float:
        """Σ w (log q(z) − log r(z))."""
        log_q = Gaussian().log_density(z[:, None], as_heads(mean, sigma))[0]
        log_r = Gaussian().log_density(z[:, None], self.prior)[0]
        return float(self.weight @ (log_q - log_r))


def fit_kl(gauge: Gauge, readings: list[Reading]) -> KlFit | None:
    """The KL's derivatives are a (μ − m) and a σ − w / σ, with a = w / s². So a line gives a and m, and then w."""
    mean, sigma, d_mean, d_sigma = (np.array(column) for column in list(zip(*readings, strict=True))[1:5])
    is_read = np.isfinite(d_mean).all(0)
    if not d_mean[:, is_read].any():
        return None
    centred = mean - mean.mean(0)
    curvature = np.where(is_read, (centred * d_mean).sum(0) / (centred**2).sum(0), 0)
    counts = np.abs(curvature) > 1e-9 * np.abs(curvature).max()
    prior_mean = np.where(counts, (mean - d_mean / curvature).mean(0), 0)
    shared_curvature = gauge.over_shared_sigma(curvature)
    weights = sigma * (shared_curvature * sigma - d_sigma)
    seen = np.isfinite(weights)
    variance = np.where(seen, weights, 0).sum(0) / seen.sum(0) / shared_curvature
    variance = np.where(counts & seen.any(0), variance, 1)
    if not (variance > 1e-6).all():
        return None
    fit = KlFit(np.where(counts, curvature * variance, 0), as_heads(prior_mean, np.sqrt(variance)), 0.0)
    if any(misses(fit, gauge, reading).any() for reading in readings):
        return None
    constants = [reading.value - fit.exact(reading.mean, reading.sigma)[0] for reading in readings]
    if not np.ptp(constants) <= 30 * TOLERANCE * np.abs(fit.weight).sum():
        return None
    return fit._replace(constant=float(np.mean(constants)))


def misses(fit: KlFit, gauge: Gauge, reading: Reading, factor: float | Array = 1.0) -> Array:
    """The entries whose derivatives are not `factor` times the KL's."""
    _, d_mean, d_sigma = fit.exact(reading.mean, reading.sigma)
    weight = np.where(fit.weight != 0, np.abs(fit.weight), np.abs(fit.weight).max())
    mean_miss = np.abs(reading.d_mean - factor * d_mean) > TOLERANCE * (weight + np.abs(d_mean))
    d_sigma = gauge.over_shared_sigma(factor * d_sigma)
    sigma_miss = np.abs(reading.d_sigma - d_sigma) > TOLERANCE * (weight / reading.sigma + np.abs(d_sigma))
    missed: Array = mean_miss | sigma_miss
    return missed
