"""What a density, a base law and a pathwise family have to provide.

Arrays have any leading axes, written `...`, which broadcast. A log density is summed over the last axis,
and its pullback takes one weight for each row as a column w (..., 1). Every derivative that a pullback
returns keeps the leading axes of w.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refvae.layout import Array, Arrays, Block

# The arrays that set a distribution, by name: a width if a network computes one, a Block if it is learned.
HeadShapes: TypeAlias = dict[str, int | Block]
LogDensity: TypeAlias = tuple[Array, Callable[[Array], Arrays]]


class Density(ABC):
    """A prior or a likelihood."""

    support: tuple[float, float] = (-np.inf, np.inf)  # the values that an entry of x may take
    discrete = False  # True if it is normalised over the integers of the support, not over all of it
    gaussian = False  # True for a diagonal Gaussian whose heads, if it has any, are mean and log_var

    @abstractmethod
    def heads(self, dim: int) -> HeadShapes:
        """The heads that it needs for an x of `dim` entries."""

    @abstractmethod
    def log_density(self, x: Array, heads: Arrays) -> LogDensity:
        """log p(x) (...,) and its pullback, which gives the derivative in each head and, for a prior, "x"."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], heads: Arrays) -> Array:
        """A draw of the given shape (..., dim)."""

    def mean(self, heads: Arrays) -> Array:
        """E[x], for reconstructions."""
        return heads["mean"]


class BaseLaw(ABC):
    """The law ρ of ε, with independent entries and no parameters."""

    @abstractmethod
    def from_normal(self, t: Array) -> Array:
        """The increasing map that takes a standard normal t to an entry of ε. Quadrature runs over t."""

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
        return self.from_normal(rng.standard_normal(shape, dtype))

    def contains(self, eps: Array) -> Array:
        """Which entries of ε the law can give, the null set included."""
        inside: Array = np.isfinite(eps)
        return inside

    def is_null(self, eps: Array) -> Array:
        """Which rows (...,) of ε (..., K) lie in the null set 𝒩."""
        return np.zeros(eps.shape[:-1], bool)


class Draw(NamedTuple):
    """z = g(ε) (..., K), and log q(z) (...,) computed from ε, which z − μ would lose when σ is tiny."""

    z: Array
    log_q: Array
    pullback: Callable[[Array, Array], Arrays]  # (d_z, w) → total derivative of d_z·z + w log q in the heads
    score: Callable[[], Array]  # ∇_z log q(z) (..., K), the heads held fixed


class Family(ABC):
    """A posterior that is sampled as z = g(ε) with ε from `base`."""

    base: BaseLaw
    # kl(heads, prior_heads): KL(q ‖ Gaussian prior), and a pullback to (d_heads, d_prior_heads); or None
    kl: Callable[..., tuple[Array, Callable[[Array], tuple[Arrays, Arrays]]]] | None = None
    # domain(heads): whether the learned heads lie in the family's open domain; None if all values do
    domain: Callable[..., bool] | None = None

    @abstractmethod
    def heads(self, dim: int) -> HeadShapes:
        """The heads that it needs for a z of `dim` entries."""

    @abstractmethod
    def draw(self, eps: Array, heads: Arrays) -> Draw:
        """The pathwise map at ε (..., K) outside the null set."""
