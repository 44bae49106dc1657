"""A data set kept in the type that its file had, and turned into floats a few rows at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refvae.layout import Array


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows `stored / divisor`, with `stored` (N, D) of any real type."""

    stored: Array
    divisor: float = 1.0
    image_shape: tuple[int, ...] | None = None  # (height, width) or (height, width, 3), where known
    labels: Array | None = None  # (N,): a class for each row, to colour pictures by; never trained on
    notes: tuple[str, ...] = ()  # what reading did to the file, such as scaling it or leaving a column out

    def __len__(self) -> int:
        return len(self.stored)

    def rows(self, index: Any = slice(None), dtype: Any = np.float64) -> Array:
        """A new float array of the rows that `index` selects."""
        return np.divide(self.stored[index], self.divisor, dtype=dtype, order="C")
