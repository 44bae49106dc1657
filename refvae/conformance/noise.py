"""`verify_noise`: are an implementation's own draws independent standard normals?"""

from collections.abc import Callable
from typing import Any

import numpy as np

from refvae.conformance.candidate import as_numbers
from refvae.conformance.review import VerifyReport
from refvae.errors import InputError
from refvae.inputs import require_entries
from refvae.layout import Array

ALARM = 1e-7  # the chance that one of the tests rejects right noise
ENOUGH = 1000  # draws, for a pass


def _is_normal(values: Array) -> bool:
    """The shape by Kolmogorov and Smirnov's test, the mean and the scale by their exact laws, and the range."""
    from scipy import stats

    n, squares = values.size, stats.chi2(values.size)
    chances = [
        stats.kstest(values, "norm").pvalue,
        2 * stats.norm.sf(abs(values.sum()) / n**0.5),
        2 * min(squares.cdf(values @ values), squares.sf(values @ values)),
        (stats.norm.cdf(values.max()) - stats.norm.cdf(values.min())) ** (n - 1) * n,
    ]
    return bool(min(chances) > ALARM)


def _is_uniform(values: Array) -> bool:
    from scipy import stats

    return bool(stats.kstest(values, "uniform", (values.min(), np.ptp(values))).pvalue > 1e-4)


def review_noise(report: VerifyReport, eps: Array, rounding: float = 0.0) -> VerifyReport:
    """Add to a report what is wrong with noise (steps, B, K), whose entries are known to within `rounding`."""
    if np.ptp(eps) <= rounding and (eps.size > 2 or not eps.any()):
        return report.failing(f"Every entry of the noise is {eps.flat[0]:.3g}.", "noise-ignored")
    for axis, cause, text in (
        (0, "noise-reused", "The same noise comes back in later steps: the random key or seed is reused."),
        (1, "noise-shared", "One noise vector serves the whole batch; every row needs its own."),
        (2, "noise-shared", "One number serves all the latents of a row; each needs its own."),
    ):
        distinct = np.unique(eps, axis=0) if axis == 0 and eps[0].size > 2 else eps
        if eps.shape[axis] > 1 and np.ptp(eps, axis).max() <= rounding:
            distinct = eps.take([0], axis)
        if distinct.shape != eps.shape:
            report, eps = report.failing(text, cause), distinct
    values, rms = eps.ravel(), float(np.sqrt(np.mean(eps**2)))
    if not _is_normal(values):
        if _is_normal(values / rms) and not (values.min() >= 0 and values.size > 12):
            return report.failing(f"The noise has standard deviation {rms:.3g}, not 1.", "noise-scaled")
        if _is_uniform(values) and not (values.size > 200 and _is_normal((values - values.mean()) / values.std())):
            text = f"The noise is uniform on about [{values.min():.2f}, {values.max():.2f}], not normal."
            return report.failing(text, "noise-uniform")
        return report.failing(f"The noise is not standard normal: mean {values.mean():.3g}, sd {values.std():.3g}.")
    for axis, neighbours in enumerate(("steps", "rows", "latents")):
        products = np.delete(eps, 0, axis) * np.delete(eps, -1, axis)
        if products.size > 100 and abs(products.sum()) > 7 * products.size**0.5:
            return report.failing(f"The noise of neighbouring {neighbours} has correlation {products.mean():.2f}.")
    return report


def verify_noise(draws: Callable[[], Any] | Any, steps: int = 200) -> VerifyReport:
    """`draws` is the noise of several training steps (steps, B, ...), or a function that gives the next step's."""
    eps = as_numbers("draws", [as_numbers("a draw", draws()) for _ in range(steps)] if callable(draws) else draws)
    if eps.ndim < 3 or not eps.size:
        raise InputError(f"the draws have shape {eps.shape}; they have to be (steps, batch, latents)")
    require_entries("draws", eps, np.isfinite, "finite")
    report = VerifyReport("pass", f"{eps.size:,} draws look like independent standard normals.")
    report = review_noise(report, eps.reshape(*eps.shape[:2], -1))
    if report and (eps.size < ENOUGH or min(eps.shape[:2]) < 2):
        return VerifyReport("inconclusive", f"give at least two steps, two rows and {ENOUGH:,} draws in all.")
    return report
