"""Measuring some terms of the loss as a function of the sampler's own μ and σ, entry by entry."""

from typing import NamedTuple

import numpy as np

from refvae.conformance.audit.latents.sampler import Sampler
from refvae.conformance.audit.step.graph import Kind, Node, between_layers, cuts, following, in_order
from refvae.conformance.audit.step.replay import Point, Unmodelled, flat, unflat
from refvae.layout import Array

STEP = 1e-4  # of the differences that find which entry of a head sets which latent
NONE = -1


class Reading(NamedTuple):
    """One measurement. The terms are averaged over the noise, and each array has one entry for each of z's."""

    at: Point
    mean: Array
    sigma: Array
    d_mean: Array  # the terms' derivative in μ; NaN where the head does not move it
    d_sigma: Array
    value: float
    head: Array  # the number that σ is made from, and σ's slope in it
    head_slope: Array


def last_shared(zs: list[Node], terms: list[Node], noise: list[Node]) -> list[Node]:
    """The last arrays that both the samples and the terms are made from, none of them made of the others alone."""
    in_samples, in_terms = between_layers(zs), between_layers(terms)
    noisy = following(noise, in_samples)
    shared = {node for node in set(in_samples) & set(in_terms) if node.live and node not in noisy}
    readers = [node for node in {*in_samples, *in_terms} if node not in shared and not node.is_source]
    edge = shared & {*terms, *(argument for node in readers for argument in node.inputs)}
    heads: list[Node] = []
    for node in in_order(edge):
        if node.floating and not set(cuts([node], held=heads)) <= set(heads):
            heads.append(node)
    return heads


def two_point_rule(sampler: Sampler) -> list[tuple[float, Point]]:
    """Weights and noise with mean 0 and variance 1: the exact average of anything quadratic in each entry of ε."""
    signs = np.sign(sampler.random_noise())
    a = sampler.replay.rng.uniform(0.6, 1.6)
    return [(1 / (1 + a * a), sampler.noise(a * signs)), (a * a / (1 + a * a), sampler.noise(-signs / a))]


class Gauge:
    """The terms are read with only q's own heads moving. All else that they depend on, a prior's heads say, is held."""

    def __init__(self, sampler: Sampler, weights: Point) -> None:
        self.sampler, self.replay, self.weights = sampler, sampler.replay, weights
        terms = list(weights)
        shared = last_shared(sampler.zs, terms, sampler.draws)
        self.sources = cuts([*sampler.zs, *terms])
        self.inputs = cuts([*sampler.zs, *terms], held=shared)
        self.is_sampled = not set(sampler.draws).isdisjoint(between_layers(terms))
        self.needs_positive = not self._is_finite(self.point(self.replay.probe(self.sources, -1, 1)))
        own = cuts(sampler.zs, held=shared)
        self.mean_entry, self.sigma_entry = self._wiring(
            [shared, own, [n for n in own if n.kind is not Kind.PARAMETER]]
        )
        self.is_own = np.zeros(sum(node.size for node in self.inputs) + 1, bool)
        self.is_own[self.mean_entry] = self.is_own[self.sigma_entry] = True
        self.is_own = self.is_own[:NONE]
        self.has_sigma = self.sigma_entry != NONE

    def point(self, sources: Point) -> Array:
        """The entries of `inputs`, as the code makes them from these layers' outputs and parameters."""
        return flat(self.replay.values(self.inputs, sources))

    def random_point(self, low: float = -1.2, high: float = 1.2) -> Array:
        low = max(low, 0.2) if self.needs_positive else low
        return self.point(self.replay.probe(self.sources, low, max(high, low + 0.5)))

    def _is_finite(self, entries: Array) -> bool:
        at = unflat(entries, self.inputs)
        values = self.replay.gradients(self.weights, at | self.sampler.noise(1.0), self.inputs)[0]
        return bool(np.isfinite(flat([*values, self.sampler.z(at, 1.0)])).all())

    def _wiring(self, choices: list[list[Node]]) -> tuple[Array, Array]:
        """For each entry of z, the entry of `inputs` that sets its μ, and the one that sets its σ."""
        bases = [self.point(self.replay.probe(self.sources, *bounds)) for bounds in ((0.2, 0.9), (-0.9, -0.2))]
        found = None
        for heads in choices:
            moves = flat(np.full(node.size, node in heads) for node in self.inputs)
            entries = self._entries(bases[0], moves)
            if entries is not None and (entries == NONE).any() and (more := self._entries(bases[1], moves)) is not None:
                entries = np.maximum(entries, more)
            if entries is not None and (found is None or (entries != NONE).sum() > (found != NONE).sum()):
                found = entries
            if found is not None and (found != NONE).all():
                break
        if found is None or len(np.setdiff1d(np.intersect1d(*found), [NONE])):
            raise Unmodelled("μ and σ are not each set by one number that the KL reads too")
        return found[0], found[1]

    def _entries(self, base: Array, moves: Array) -> Array | None:
        """Move each entry in proportion to its number: what it sets then moves in that proportion."""

        def change(direction: Array) -> Array:
            up, down = (unflat(base * (1 + sign * STEP * direction), self.inputs) for sign in (1, -1))
            return np.subtract(self.sampler.moments(up), self.sampler.moments(down))

        whole = change(moves)
        numbers = change(moves * np.arange(len(base)) / len(base)) / whole * len(base)
        is_moved = np.abs(whole) > 1e-6 * STEP
        if np.abs(numbers - np.rint(numbers))[is_moved].max(initial=0) > 0.05:
            return None
        return np.where(is_moved, np.rint(numbers), NONE).astype(int).clip(NONE, len(base) - 1)

    def read(self, context: Array, distance: tuple[float, float], spread: float = 1.2) -> Reading:
        """A reading with the mean's head at this distance from 0, and with the context's values for all else."""
        rng = self.replay.rng
        entries = np.append(np.where(self.is_own, self.random_point(-spread, spread), context), np.nan)
        means = rng.uniform(*distance, len(entries)) * rng.choice([-1, 1], len(entries))
        entries[self.mean_entry] = means[self.mean_entry]
        at = unflat(entries[:NONE], self.inputs)
        value, gradient = 0.0, np.zeros(len(entries) - 1)
        for share, noise in two_point_rule(self.sampler) if self.is_sampled else [(1.0, {})]:
            values, at_this_noise = self.replay.gradients(self.weights, at | noise, self.inputs)
            value += share * self._total(values)
            gradient += share * at_this_noise
        slopes = self.sampler.slopes(at, 1.0, self.inputs)
        derivative = np.append(np.where(slopes != 0, gradient / slopes, np.nan), np.nan)
        mean, sigma = self.sampler.moments(at)
        sharers = np.bincount(self.sigma_entry + 1)[self.sigma_entry + 1]
        head_slope = np.append(slopes, np.nan)[self.sigma_entry] / sharers * np.sign(sigma)
        d_sigma = derivative[self.sigma_entry] * np.sign(sigma)
        head = entries[self.sigma_entry]
        return Reading(at, mean, np.abs(sigma), derivative[self.mean_entry], d_sigma, value, head, head_slope)

    def value(self, at: Point, eps: Array) -> float:
        """The terms at one value of the noise."""
        return self._total(self.replay.values(list(self.weights), at | self.sampler.noise(eps)))

    def _total(self, values: list[Array]) -> float:
        return float(sum((weight * value).sum() for weight, value in zip(self.weights.values(), values, strict=True)))

    def over_shared_sigma(self, values: Array) -> Array:
        """Each entry's average over those that share its σ."""
        index = self.sigma_entry + 1
        averages: Array = (np.bincount(index, values) / np.bincount(index))[index]
        return np.where(self.has_sigma, averages, values)
