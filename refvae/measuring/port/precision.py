"""The precision that other people's arrays were computed in."""

from typing import Any

import numpy as np

from refvae.layout import Array, Arrays

SINGLE_BITS = 24  # the significant bits of float32
HALF_BITS = 11  # of half precision, and of TF32


def rounded_to_single(array: Any) -> Array:
    """Still in float64. Code of either precision is then given the very same numbers."""
    return np.asarray(array, np.float32).astype(np.float64)


def fits_in(bits: int, *arrays: Array) -> bool:
    """Whether every finite number has at most this many significant bits."""
    for array in arrays:
        mantissas, _ = np.frexp(array[np.isfinite(array)])
        lower_bits = np.ldexp(mantissas, bits) % 1
        if lower_bits.any():
            return False
    return True


def any_fits_in(bits: int, seen: Arrays) -> bool:
    """Whether some block does, among those with too many different numbers to do so by chance."""
    samples = (block.ravel()[:1000] for block in seen.values())
    return any(fits_in(bits, sample) for sample in samples if len(np.unique(sample)) > 3)


def precision_of(seen: Arrays) -> str:
    """From how these results are stored."""
    return "float32" if any_fits_in(SINGLE_BITS, seen) or fits_in(SINGLE_BITS, *seen.values()) else "float64"
