"""A weight matrix whose updates wait.

At one row a layer's gradient is the outer product δ aᵀ, so after some steps W_t = W + Σ_s α_s δ_s a_sᵀ and
W_t a = W a + Σ_s α_s δ_s (a_s · a). Keeping the factors, and adding them to W once in a while as one matrix
product, spares each step a pass that rewrites all of W.
"""

from collections import UserDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from refvae.layout import Array, Outer


@dataclass
class Upcoming:
    """The data rows (steps, D) of a stretch of steps, and the step and row that it has reached."""

    rows: Array
    step: int = 0
    row: Array | None = None


class Delayed:
    """Stands in for W (out, in) in `a @ W.T` and `d @ W`, for updates of total rank up to `most`."""

    __array_ufunc__ = None  # so that `array @ self` calls __rmatmul__

    def __init__(self, start: Array, most: int, upcoming: Upcoming) -> None:
        self.start, self.upcoming, self.rank = start, upcoming, 0
        self.deltas, self.inputs = np.empty((most, start.shape[0])), np.empty((most, start.shape[1]))
        self.waiting = self.deltas[:0], self.inputs[:0]
        self.foreseen: Array | None = None

    @property
    def T(self) -> "Transposed":
        return Transposed(self)

    def forward(self, a: Array) -> Array:
        """a W_tᵀ. A layer that reads the data knows its inputs ahead, so it multiplies them all at once."""
        deltas, inputs = self.waiting
        y: Array = a.dot(inputs.T).dot(deltas)
        if a is self.upcoming.row:
            if self.foreseen is None:
                self.foreseen = self.upcoming.rows @ self.start.T
            y += self.foreseen[self.upcoming.step]
        else:
            y += a.dot(self.start.T)
        return y

    def __rmatmul__(self, d: Array) -> Array:
        """d W_t."""
        deltas, inputs = self.waiting
        product: Array = d.dot(self.start)
        product += d.dot(deltas.T).dot(inputs)
        return product

    def add(self, rate: float, gradient: Outer) -> None:
        """W += rate Σ_rows δ aᵀ, for δ (out,) or (S, out)."""
        new = slice(self.rank, self.rank + gradient.delta.size // len(self.start))
        np.multiply(gradient.delta, rate, out=self.deltas[new])
        self.inputs[new], self.rank = gradient.a, new.stop
        self.waiting = self.deltas[: new.stop], self.inputs[: new.stop]

    def write(self, rank: int, out: Array) -> None:
        """The matrix as it was when the updates had this rank."""
        np.matmul(self.deltas[:rank].T, self.inputs[:rank], out=out)
        out += self.start


class Transposed:
    __array_ufunc__ = None

    def __init__(self, weight: Delayed) -> None:
        self.weight = weight

    def __rmatmul__(self, a: Array) -> Array:
        return self.weight.forward(a)


class UpToDate(UserDict[str, Any]):
    """Parameters as plain arrays, for a model's `domain`. Only a delayed one that is read has to be built."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(weight := self.data[name], Delayed):
            weight.write(weight.rank, built := np.empty_like(weight.start))
            return built
        return weight
