"""Comparing the code's own gradient with the derivative of its value."""

import numpy as np

from refvae.layout import Array

TOLERANCE = 1e-6  # of the largest entry; constants in the code may have been rounded to float32


def agree(found: Array, expected: Array, tolerance: float = TOLERANCE) -> bool:
    return bool(np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0))


def multiple(found: Array, expected: Array, tolerance: float = TOLERANCE) -> float | None:
    """The number c for which found = c × expected, if there is one."""
    factor = float(found @ expected / (expected @ expected)) if expected.any() else 0.0
    return factor if agree(found, factor * expected, tolerance) else None


def describe_mismatch(own: Array, true: Array) -> str:
    wrong = np.abs(own - true) > TOLERANCE * np.abs(true).max()
    factor = multiple(own[wrong], true[wrong])
    where = "" if wrong.sum() >= np.count_nonzero(true) else f" in {wrong.sum():,} of {len(true):,} entries"
    if factor is None:
        error = np.abs(own - true).max() / max(np.abs(true).max(), np.abs(own).max())
        return f"its gradient is not the derivative of its value{where}: it is off by up to {error:.1%} of the largest"
    if factor == 0:
        return f"it counts in the value, but sends back no gradient{where}"
    return f"its gradient is {factor:.4g} times the derivative of its value{where}"
