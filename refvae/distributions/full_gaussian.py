"""A Gaussian posterior with a full covariance L Lᵀ."""

from collections.abc import Callable

import numpy as np

from refvae.distributions.base import Draw, HeadShapes
from refvae.distributions.gaussian import GaussianFamily
from refvae.layout import Array, Arrays


def below_diagonal(heads: Arrays) -> Array:
    """The part of L (..., K, K) below its diagonal, which the head "lower" fills row by row."""
    dim = heads["mean"].shape[-1]
    lower = heads.get("lower", np.zeros(1, heads["mean"].dtype))
    matrix = np.zeros((*lower.shape[:-1], dim, dim), lower.dtype)
    matrix[..., np.tri(dim, k=-1, dtype=bool)] = lower
    return matrix


class FullGaussianFamily(GaussianFamily):
    """z = mean + L ε, with L lower triangular and L_kk = e^(log_var_k / 2).

    The determinant of L is its diagonal's product, so log q is that of the diagonal family.
    """

    def heads(self, dim: int) -> HeadShapes:
        return super().heads(dim) | ({"lower": dim * (dim - 1) // 2} if dim > 1 else {})

    def draw(self, eps: Array, heads: Arrays) -> Draw:
        """d/dL_ij = d_z_i ε_j, and the score is −L⁻ᵀ ε."""
        diagonal, below = super().draw(eps, heads), below_diagonal(heads)
        i, j = np.tril_indices(eps.shape[-1], -1)

        def pullback(d_z: Array, w: Array) -> Arrays:
            return diagonal.pullback(d_z, w) | {"lower": d_z[..., i] * eps[..., j]}

        def score() -> Array:
            solution, sigma = diagonal.score(), np.exp(0.5 * heads["log_var"])
            for k in reversed(range(eps.shape[-1])):  # back substitution
                solution[..., k] -= np.vecdot(below[..., k + 1 :, k], solution[..., k + 1 :]) / sigma[..., k]
            return solution

        return Draw(diagonal.z + np.vecdot(below, eps[..., None, :]), diagonal.log_q, pullback, score)

    def kl(self, heads: Arrays, prior: Arrays) -> tuple[Array, Callable[[Array], tuple[Arrays, Arrays]]]:
        """The diagonal family's KL, plus Σ_{i>j} L_ij² / (2 × the prior's variance i)."""
        value, pull_diagonal = super().kl(heads, prior)
        below = below_diagonal(heads)
        scaled = below * np.exp(-prior["log_var"])[:, None] if prior else below
        extra = 0.5 * np.vecdot(below, scaled)

        def pullback(w: Array) -> tuple[Arrays, Arrays]:
            d, d_prior = pull_diagonal(w)
            d["lower"] = w * scaled[..., np.tri(below.shape[-1], k=-1, dtype=bool)]
            if prior:
                d_prior["log_var"] -= w * extra
            return d, d_prior

        return value + extra.sum(-1), pullback


POSTERIOR = {"full-gaussian": FullGaussianFamily()}
