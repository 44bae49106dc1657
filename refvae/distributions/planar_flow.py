"""A diagonal Gaussian followed by planar maps (Rezende and Mohamed, 2015)."""

from dataclasses import dataclass

import numpy as np

from refvae.distributions.base import Draw, Family, HeadShapes
from refvae.distributions.gaussian import GaussianFamily, Normal
from refvae.layout import Array, Arrays, Block
from refvae.networks import ACTIVATIONS
from refvae.special import sigmoid, softplus


def planar(before: Draw, heads: Arrays, name: str) -> Draw:
    """z = y + v tanh(w·y + b) for a draw y, with u, w (K,) and b (1,) the heads `name`.u, .w and .b.

    v = u + c w with c = (m − 1 − w·u) / |w|² and m = softplus(w·u), so that w·v = m − 1 > −1 and the map is
    invertible for every w ≠ 0. With t the tanh and s = 1 − t², its determinant is 1 + s w·v = t² + s m.
    """
    u, w, b = (heads[f"{name}.{part}"] for part in "uwb")
    y, wu, norm = before.z, w @ u, w @ w
    m, c = softplus(wu), (softplus(-wu) - 1) / norm
    v = u + c * w
    a = np.vecdot(y, w)[..., None] + b
    t, s = np.tanh(a), ACTIVATIONS["tanh"].slope(a)
    det = t * t + s * m
    log_det_slope = 2 * t * s * (1 - m) / det  # d log det / da

    def pullback(d_z: Array, d_log_q: Array) -> Arrays:
        d_v = d_z * t
        d_a = np.vecdot(d_z, v)[..., None] * s - d_log_q * log_det_slope
        d_c = np.vecdot(d_v, w)[..., None]
        d_wu = -d_c * sigmoid(-wu) / norm - d_log_q * s * sigmoid(wu) / det
        d_w = d_a * y + d_wu * u + c * (d_v - 2 * d_c * w / norm)
        own = {f"{name}.u": d_v + d_wu * w, f"{name}.w": d_w, f"{name}.b": d_a}
        return before.pullback(d_z + d_a * w, d_log_q) | own

    def score() -> Array:
        """J⁻ᵀ ∇_y log q, where J = I + s v wᵀ is inverted by the Sherman–Morrison formula."""
        in_y = before.score() - log_det_slope * w
        in_z: Array = in_y - w * s * np.vecdot(in_y, v)[..., None] / det
        return in_z

    return Draw(y + v * t, before.log_q - np.log(det[..., 0]), pullback, score)


@dataclass(frozen=True)
class PlanarFlow(Family):
    """`length` planar maps flow0, flow1, …, whose parameters are the same for every data point."""

    length: int = 2
    base = Normal()

    def heads(self, dim: int) -> HeadShapes:
        blocks = {"u": Block((dim,), sd=0.1), "w": Block((dim,), sd=0.1, mean=dim**-0.5), "b": Block((1,))}
        maps = {f"flow{i}.{part}": block for i in range(self.length) for part, block in blocks.items()}
        return GaussianFamily().heads(dim) | maps

    def draw(self, eps: Array, heads: Arrays) -> Draw:
        draw = GaussianFamily().draw(eps, heads)
        for i in range(self.length):
            draw = planar(draw, heads, f"flow{i}")
        return draw

    def domain(self, heads: Arrays) -> bool:
        return all(heads[f"flow{i}.w"].any() for i in range(self.length))


POSTERIOR = {"planar-flow": PlanarFlow()}
