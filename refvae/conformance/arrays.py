"""Other people's arrays, and the precision that they were computed in."""

from typing import Any

import numpy as np

from refvae.errors import InputError
from refvae.layout import Array, Arrays


class Unusable(InputError):
    """Someone's code raised, or what it returned cannot be compared."""


def as_numbers(name: str, value: Any) -> Array:
    """A float64 copy of an array, a number, or a framework's tensor."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu().double().numpy()
        if value is None or np.iscomplexobj(value):
            raise TypeError(f"it is {'None' if value is None else 'complex'}")
        return np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise Unusable(f"{name} is not an array of real numbers: {error}") from None


def fits_in(bits: int, *arrays: Array) -> bool:
    """Whether every number has at most this many significant bits: 24 for float32, 11 for half precision."""
    return all(not np.any(np.ldexp(np.frexp(array[np.isfinite(array)])[0], bits) % 1) for array in arrays)


def any_fits_in(bits: int, seen: Arrays) -> bool:
    """Whether some block does, among those with too many different numbers to do so by chance."""
    samples = (block.ravel()[:1000] for block in seen.values())
    return any(fits_in(bits, sample) for sample in samples if len(np.unique(sample)) > 3)
