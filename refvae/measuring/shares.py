"""The code's own gradient as a multiple of the derivative of its value."""

from collections.abc import Mapping

import numpy as np

from refvae.layout import Array

TOLERANCE = 1e-6  # of the largest entry; constants in the code may have been rounded to float32


def agree(found: Array, expected: Array, tolerance: float = TOLERANCE) -> bool:
    return bool(np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0))


def multiple(found: Array, expected: Array, tolerance: float = TOLERANCE) -> float:
    """The number c for which found = c × expected, or NaN if there is none."""
    factor = float(found @ expected / (expected @ expected)) if expected.any() else 0.0
    is_multiple = np.abs(found - factor * expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)
    return factor if is_multiple else np.nan


def shares_of(own: Array, true: Array, receivers: Mapping[str, Array]) -> dict[str, float]:
    """For gradients (points, entries), the multiple in each receiver's entries. Where both are 0 nothing is learned."""
    sizes = np.nanmax(np.abs(true), axis=1, keepdims=True, initial=0)
    counts = np.isfinite(true) & (np.abs(true) > 1e-12 * sizes)
    pairs = {name: counts & entries for name, entries in receivers.items() if (counts & entries).any()}
    return {name: multiple((own / sizes)[pair], (true / sizes)[pair]) for name, pair in pairs.items()}
