"""The law of some noise, from its values alone."""

from typing import Any

import numpy as np

from refvae.judging.measurements import Noise
from refvae.layout import Array

ALARM = 1e-7  # the chance that one of the tests rejects right noise


def _chance_of_fit(quantiles: Array) -> float:
    """Kolmogorov's test of values that have been put through their law's distribution function."""
    from scipy.special import kolmogorov

    n = len(quantiles)
    distance = np.abs(np.sort(quantiles) - (np.arange(n) + 0.5) / n).max() + 0.5 / n
    return float(kolmogorov(distance * n**0.5))


def _is_normal(values: Array) -> bool:
    """The shape by Kolmogorov's test, the mean and the scale by their exact laws, and the range."""
    from scipy.special import chdtr, chdtrc, ndtr

    n = values.size
    squares = values @ values
    of_shape = _chance_of_fit(ndtr(values))
    of_mean = 2 * ndtr(-abs(values.sum()) / n**0.5)
    of_scale = 2 * min(chdtr(n, squares), chdtrc(n, squares))
    of_so_narrow_a_range = n * (ndtr(values.max()) - ndtr(values.min())) ** (n - 1)
    return bool(min(of_shape, of_mean, of_scale, of_so_narrow_a_range) > ALARM)


def law_of(values: Array, rounding: float = 0.0) -> Noise:
    """Of independent values (n,), which are known to within `rounding`."""
    size = float(np.sqrt(np.mean(values**2)))
    is_one_sided = values.min() >= 0 and values.size > 12
    law: Any = "other"
    if np.ptp(values) <= rounding and (values.size > 2 or not values.any()):
        law = "constant"
    elif _is_normal(values):
        law = "normal"
    elif _is_normal(values / size) and not is_one_sided:
        law = "scaled normal"
    elif _chance_of_fit((values - values.min()) / np.ptp(values)) > 1e-4:
        is_shifted_normal = values.size > 200 and _is_normal((values - values.mean()) / values.std())
        law = "other" if is_shifted_normal else "uniform"
    return Noise(law, float(values.mean()) + 0, float(values.std()), float(values.min()), float(values.max()))


def _without_repeated_steps(eps: Array) -> Array:
    if eps[0].size <= 2 and np.ptp(eps, axis=0).any():  # so few numbers may come back by chance
        return eps
    distinct = np.unique(eps, axis=0)
    return distinct if len(distinct) < len(eps) else eps


def measure_noise(eps: Array, rounding: float = 0.0) -> Noise:
    """Of the noise (steps, rows, latents) of some steps. Copies are counted, and then only one of each is tested."""
    if np.ptp(eps) <= rounding:
        return law_of(eps.ravel(), rounding)
    distinct = _without_repeated_steps(eps)
    for axis in (1, 2):
        if np.ptp(distinct, axis=axis).max() <= rounding:
            distinct = distinct.take([0], axis)
    noise = law_of(distinct.ravel())
    correlations = {}
    for axis, neighbours in enumerate(("steps", "rows", "latents")):
        products = np.delete(distinct, 0, axis) * np.delete(distinct, -1, axis)  # of each entry and the next
        if products.size > 100 and abs(products.sum()) > 7 * products.size**0.5:  # standard errors
            correlations[neighbours] = float(products.mean())
    return noise._replace(
        numbers=distinct[0].size if distinct[0].size < eps[0].size else 0,
        latents=eps[0].size,
        is_reused=len(distinct) < len(eps),
        correlations=correlations,
    )
