"""The procedure's inputs, checked, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refvae.arguments import Data, checked_data, checked_draws, checked_eta
from refvae.dataset import Dataset
from refvae.errors import InputError
from refvae.estimators import draw_axes, estimator_for
from refvae.inputs import generator, numbers, require_entries
from refvae.layout import Array, Seed
from refvae.model import Model

Draws: TypeAlias = tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """η_0 … η_T and every (h_t, G_t), with all that it takes to repeat them."""

    model: Model
    estimator: str
    rates: Array  # (T,)
    indices: Array  # (T,)
    eps: Array  # (T, K), or (T, S, K) with several draws a step
    used: Array  # the distinct indices, in order
    data: Dataset  # the rows that `used` names
    h: Array  # (T,)
    eta: Array | Sequence[Array]  # T + 1 vectors (size,)
    G: Array | Sequence[Array]  # T vectors (size,)

    def __len__(self) -> int:
        return len(self.h)

    def __repr__(self) -> str:
        return f"<Trace of {len(self):,} {self.estimator} steps, {self.model.layout.size:,} parameters>"

    def x(self, t: int | slice) -> Array:
        """The data row of step t."""
        return self.data.rows(np.searchsorted(self.used, self.indices[t]))

    def until(self, t: int) -> "Trace":
        """The steps before t."""
        steps = {name: getattr(self, name)[:t] for name in ("rates", "indices", "eps", "h", "G")}
        return replace(self, **steps, eta=self.eta[: t + 1])


def plan(
    model: Model,
    data: Data,
    eta0: ArrayLike,
    rates: ArrayLike,
    rng: Seed,
    draws: Draws | None,
    estimator: str,
    k: int | None,
) -> Trace:
    """A trace that holds η_0 and step 1 of the procedure for all T steps: every I_t, then every ε_t."""
    data, eta0 = checked_data(model, data), checked_eta(model, eta0, "eta0")
    rates = numbers("rates", rates, np.float64)
    if rates.ndim != 1 or not rates.size:
        raise InputError(f"rates has shape {rates.shape}; it has to be (T,), a rate for each of T ≥ 1 steps")
    require_entries("rates", rates, lambda rate: (rate > 0) & (rate < np.inf), "positive and finite")
    steps, several = len(rates), draw_axes(estimator_for(model, estimator), k)
    if draws is None:
        rng = generator(rng)
        indices = rng.integers(len(data), size=steps)
        draws = indices, model.posterior.base.sample(rng, (steps, *several, model.latent_dim))
    indices, eps = checked_draws(model, draws, len(data), steps)
    used = np.unique(indices)
    h = np.empty(steps)
    return Trace(model, estimator, rates.copy(), indices, eps, used, data.subset(used), h, [eta0.copy()], [])
