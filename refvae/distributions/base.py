"""What a density, a base law and a pathwise family have to provide.

Arrays have any leading axes, written `...`, which broadcast. A log density is summed over the last axis,
and its pullback takes one weight for each row as a column w (..., 1). Every derivative that a pullback
returns keeps the leading axes of w.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from refvae.layout import Array, Arrays, Block

# The arrays that set a distribution, by name: a width if a network computes one, a Block if it is learned.
HeadShapes: TypeAlias = dict[str, int | Block]
LogDensity: TypeAlias = tuple[Array, Callable[[Array], Arrays]]
# For each head, the values at which it is tried, mildest first.
Edges: TypeAlias = dict[str, tuple[float, ...]]
Method = TypeVar("Method", bound=Callable[..., LogDensity])

PLAIN_EDGES = (0, 5, -5, 10, -10)  # for a head of which nothing is known
LOGIT_EDGES = (0, 17, -17, 37, -37, 100, -100, 800, -800)  # where a sigmoid rounds to 1, and where e^l overflows


def in_double_precision(log_density: Method) -> Method:
    """Have a `log_density` work in float64, and answer in the precision that it was given."""

    @wraps(log_density)
    def widened(self: "Density", x: Array, heads: Arrays) -> LogDensity:
        dtype = np.result_type(x, *heads.values(), np.float32)
        wide_heads = {name: np.asarray(head, np.float64) for name, head in heads.items()}
        value, pullback = log_density(self, np.asarray(x, np.float64), wide_heads)

        def narrow_pullback(w: Array) -> Arrays:
            return {name: d.astype(np.result_type(dtype, w), copy=False) for name, d in pullback(w).items()}

        return value.astype(dtype, copy=False), narrow_pullback

    return cast(Method, widened)


class Density(ABC):
    """A prior or a likelihood."""

    support: tuple[float, float] = (-np.inf, np.inf)  # the values that an entry of x may take
    discrete = False  # True if it is normalised over the integers of the support, not over all of it
    gaussian = False  # True for a diagonal Gaussian whose heads, if it has any, are mean and log_var
    smooth = True  # False if the log density has a kink that moves with the heads

    @property
    def edges(self) -> Edges:
        """The values at which each head is tried, mildest first. A head that is left out has no edges."""
        with suppress(Exception):  # a density may refuse rows of this length
            return dict.fromkeys(self.heads(2), PLAIN_EDGES)
        return {}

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
