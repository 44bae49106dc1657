"""The reference's ε, in whatever shape the user's code draws it."""

import math
from typing import Any

from refvae.distributions.logistic import Uniform
from refvae.layout import Array
from refvae.measuring.port.cases import has_normal_noise
from refvae.procedure.model import Model
from refvae.recording.graph import Kind


def both_laws(model: Model, eps: Array) -> dict[Kind, Array]:
    """ε as a normal and as a uniform draw, so that asking for the wrong one is diagnosed and not overlooked."""
    uniform = Uniform().from_normal(eps) if has_normal_noise(model) else eps
    return {Kind.NORMAL: eps, Kind.UNIFORM: uniform}


def shaped(eps: Any, shape: tuple[int, ...], turn: int) -> Any:
    """What answers the draw number `turn` of this shape, or None if that is no draw of the latents' noise.

    A draw that is too small gets a part of ε, which `verify` then finds to be shared. A bound's draws may be made one
    at a time. Any other draw stays random, so if it matters `verify` sees the result vary.
    """
    if eps.ndim == 3:
        draws, rows, latents = eps.shape
        if shape == (rows, latents):
            return eps[turn] if turn < draws else None
        if shape == (rows, draws, latents):
            eps = eps.swapaxes(0, 1)
    if turn > 0:
        return None
    if shape == (eps.size,):
        return eps.ravel()
    one_row_a_draw = eps[..., :1, :]
    one_row = eps.reshape(-1, eps.shape[-1])[0]
    one_latent = eps[..., :1]
    for part in (eps, one_row_a_draw, one_row, one_latent):
        if shape[-1:] == part.shape[-1:] and math.prod(shape) == math.prod(part.shape):
            return part.reshape(shape)
    return None
