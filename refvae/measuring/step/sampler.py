"""The user's latents as a function z = μ + σ ε that can be measured."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from refvae.judging.links import LINK_POINTS
from refvae.layout import Array
from refvae.measuring.step.latents import Latent
from refvae.measuring.step.step import Step
from refvae.recording.graph import Kind, Node, in_order, learned_inputs
from refvae.recording.replay import Point, flat, unflat


class Sampler:
    """Several latents as one: every array here has one entry for each entry of each z, in order."""

    def __init__(self, latents: Iterable[Latent], step: Step) -> None:
        self.latents = list(latents)
        self.step = step
        self.replay = step.replay
        self.zs = [latent.z for latent in self.latents]
        self.others = step.zs.difference(self.zs)  # other latents, which keep their values
        self.noises = in_order(node for latent in self.latents for node in latent.noise)
        self.noise_size = sum(node.size for node in self.noises)
        self.heads = learned_inputs(self.zs)
        self.owner = flat(np.full(z.size, index) for index, z in enumerate(self.zs)).astype(int)

    def noise(self, eps: float | Array) -> Point:
        """The point at which the noise is ε: one number for all entries, or one for each."""
        return unflat(np.broadcast_to(eps, self.noise_size), self.noises)

    def random_noise(self) -> Array:
        return self.step.rng.normal(size=self.noise_size)

    def z(self, at: Point, eps: float | Array) -> Array:
        return flat(self.replay.values(self.zs, at | self.noise(eps)))

    def moments(self, at: Point) -> tuple[Array, Array]:
        """μ and σ, as z at ε = 0 and its change up to ε = 1. σ has the sign that the noise is taken with."""
        mean = self.z(at, 0.0)
        return mean, self.z(at, 1.0) - mean

    def sigma(self, at: Point) -> Array:
        """|σ|."""
        _, sigma = self.moments(at)
        return np.abs(sigma)

    def two_point_rule(self) -> list[tuple[float, Point]]:
        """Weights and noise with mean 0 and variance 1: the exact average of anything quadratic in each entry of ε."""
        signs = np.sign(self.random_noise())
        a = self.step.rng.uniform(0.6, 1.6)
        return [(1 / (1 + a * a), self.noise(a * signs)), (a * a / (1 + a * a), self.noise(-signs / a))]

    @cached_property
    def ordinary(self) -> Point:
        """Heads at which any link is defined and none is saturated."""
        return self.step.fresh(self.heads, 0.2, 0.9)

    @cached_property
    def _pulled(self) -> Array:
        """Gradients of z (2 values of ε, 2 signs, entries of the heads), since a head may be clamped on one side."""
        sides = [self.ordinary, self.step.fresh(self.heads, -0.9, -0.2)]
        weights = {z: self.step.rng.uniform(1, 2, z.shape) for z in self.zs}  # in a plain sum, ε and −ε would cancel
        pulled = [[self.replay.gradient(weights, at | self.noise(eps), self.heads) for at in sides] for eps in (0, 1)]
        return np.nan_to_num(np.array(pulled))

    @cached_property
    def sets_mean(self) -> Array:
        """For each entry of the heads, whether μ depends on it."""
        return np.asarray(self._pulled[0].any(0))

    @cached_property
    def sets_sigma(self) -> Array:
        """And whether σ does."""
        return np.asarray((np.abs(self._pulled[1] - self._pulled[0]) > 1e-12).any(0))

    @cached_property
    def scale_heads(self) -> list[Node]:
        """The layers that σ depends on or, if there are none, the parameters."""
        heads = [head for head, entries in unflat(self.sets_sigma, self.heads).items() if entries.any()]
        return [head for head in heads if head.kind is Kind.LAYER] or heads

    def with_scale_heads(self, values: Array | float, mean: float = 0.0) -> Point:
        """The point at which the entries that set σ have these values, and no bias is added."""
        is_set = flat(np.full(head.size, head.kind is Kind.LAYER or head in self.scale_heads) for head in self.heads)
        return unflat(is_set * np.where(self.sets_sigma, values, mean), self.heads)

    @cached_property
    def link(self) -> Array:
        """|σ| (3, entries) when its heads are each of LINK_POINTS."""
        return np.array([self.sigma(self.with_scale_heads(value)) for value in LINK_POINTS])

    @cached_property
    def _means(self) -> Array:
        return self.z(self.ordinary, 0.0)

    @cached_property
    def draws_each(self) -> Array:
        """How many entries share each entry's μ: the number of draws that are made of one posterior."""
        _, inverse, counts = np.unique(self._means, return_inverse=True, return_counts=True)
        return np.where(self._means == 0, 1, counts[inverse])

    @cached_property
    def posteriors(self) -> list[list[int]]:
        """The latents' indices, in sets that are drawn from one μ."""
        sets: dict[bytes, list[int]] = {}
        for index in range(len(self.zs)):
            sets.setdefault(self._means[self.owner == index].tobytes(), []).append(index)
        return list(sets.values())
