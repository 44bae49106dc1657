"""Some terms of the loss as a function of the sampler's own μ and σ, entry by entry."""

from typing import NamedTuple

import numpy as np

from refvae.layout import Array
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.step.sampler import Sampler
from refvae.measuring.step.terms import Term, weights_of
from refvae.recording.graph import Kind, Node, following, in_order, learned_inputs, since_layers
from refvae.recording.replay import Point, filled, flat, unflat

STEP = 1e-4  # of the differences that find which entry of a head sets which latent
NONE = -1  # in place of an entry's index
SCALE_HEADS = ((-1.2, 1.2), (0.3, 1.6), (3.0, 16.0), (30.0, 160.0), (300.0, 1600.0))  # ranges that may give σ near 1


class Slopes(NamedTuple):
    """The terms at one point, on average over the noise. Each array has one entry for each of z's."""

    at: Point
    mean: Array
    sigma: Array
    d_mean: Array  # the terms' derivative in μ; NaN where no head moves it
    d_sigma: Array
    value: float
    head: Array  # the number that σ is made from, and σ's slope in it
    head_slope: Array


def _last_shared(sampler: Sampler, terms: list[Node]) -> list[Node]:
    """The tensors that both the sampler and the KL read: `mu` and `log_var` in a usual VAE."""
    in_sampler = since_layers(sampler.zs, sampler.others)
    in_terms = since_layers(terms, sampler.others)
    noisy = following(sampler.noises, in_sampler)
    shared = {node for node in set(in_sampler) & set(in_terms) if node.live and node not in noisy}
    readers = [node for node in {*in_sampler, *in_terms} if node not in shared and not node.is_source]
    last = shared & {*terms, *(argument for node in readers for argument in node.inputs)}
    heads: list[Node] = []
    for node in in_order(last):  # exp(log_var) is left out if log_var is in
        if node.floating and not set(learned_inputs([node], held=heads)) <= set(heads):
            heads.append(node)
    return heads


def _taken(values: Array, entries: Array) -> Array:
    """The values at these entries, and NaN for an entry that is NONE."""
    return np.where(entries == NONE, np.nan, values[entries])


class Gauge:
    """The terms are read with only q's own heads moving. A *context* holds all else that they read, such as a prior."""

    def __init__(self, sampler: Sampler, terms: list[Term]) -> None:
        self.sampler = sampler
        self.step = step = sampler.step
        self.terms = terms
        self.weights = weights_of(terms)
        ends = [*sampler.zs, *self.weights]
        shared = _last_shared(sampler, list(self.weights))
        self.sources = learned_inputs(ends, sampler.others)
        self.inputs = learned_inputs(ends, {*shared, *sampler.others})
        self.is_sampled = not set(sampler.noises).isdisjoint(since_layers(self.weights))

        own = [node for node in learned_inputs(sampler.zs, {*shared, *sampler.others}) if node not in sampler.others]
        after_data = following(step.data_among(step.encoded), [node for node in step.nodes if node not in step.zs])
        choices = [shared, own, [node for node in own if node in after_data]]  # as μ = prior's μ + Δ has two
        self.mean_entry, self.sigma_entry = self._wiring(choices)
        self.has_sigma = self.sigma_entry != NONE
        entries = np.arange(sum(node.size for node in self.inputs))
        self._sets_sigma = np.isin(entries, self.sigma_entry)
        self.is_own = np.isin(entries, self.mean_entry) | self._sets_sigma  # whether an entry sets a μ or a σ
        self.batch = self.context({})
        self.scale_head = self._usable_scale_head()

    def context(self, sources: Point) -> Array:
        """The entries of `inputs`, as the code makes them from these layers' outputs and parameters."""
        return flat(self.step.replay.values(self.inputs, sources))

    def fresh_context(self, low: float = 0.2, high: float = 1.2) -> Array:
        return self.context(self.step.fresh(self.sources, low, high))

    def _wiring(self, choices: list[list[Node]]) -> tuple[Array, Array]:
        """For each entry of z, the entry of `inputs` that sets its μ, and the one that sets its σ."""
        base = self.fresh_context(0.2, 0.9)
        # A head may be clamped on one side, and dropout leaves entries of 0.
        other_bases = [self.fresh_context(-0.9, -0.2), np.where(base == 0, 0.5, base)]
        best = None
        for heads in choices:
            moves = flat(np.full(node.size, node in heads) for node in self.inputs)
            entries = self._entries(base, moves)
            for other in other_bases:
                if entries is not None and NONE in entries and (more := self._entries(other, moves)) is not None:
                    entries = np.maximum(entries, more)
            if entries is not None and (best is None or np.sum(entries != NONE) > np.sum(best != NONE)):
                best = entries
            if best is not None and (best != NONE).all():
                break
        if best is None or (np.intersect1d(*best) != NONE).any() or (best[0] == NONE).all():
            raise Unmeasurable("heads-entangled")
        return best[0], best[1]

    def _entries(self, base: Array, moves: Array) -> Array | None:
        """The entry that sets each μ and each σ (2, entries of z), or None if several entries set one of them.

        Each entry is moved in proportion to its number. What it sets then moves in that proportion.
        """

        def change(direction: Array) -> Array:
            up, down = (unflat(base * (1 + side * STEP * direction), self.inputs) for side in (1, -1))
            return np.subtract(self.sampler.moments(up), self.sampler.moments(down))

        whole = change(moves)
        numbers = change(moves * np.arange(len(base)) / len(base)) / whole * len(base)
        is_moved = np.abs(whole) > 1e-9 * STEP * np.abs(self.sampler.moments(unflat(base, self.inputs))).max(0) + 1e-14
        if np.abs(numbers - np.rint(numbers))[is_moved].max(initial=0) > 0.05:
            return None
        return np.where(is_moved, np.rint(numbers), NONE).astype(int).clip(NONE, len(base) - 1)

    def sigma_at(self, head: float) -> float:
        """The typical σ, with its sign, where all the entries that set it have this value."""
        entries = np.where(self._sets_sigma, head, self.batch)
        _, sigma = self.sampler.moments(unflat(entries, self.inputs))
        return float(np.median(sigma[self.has_sigma])) if self.has_sigma.any() else 1.0

    def _usable_scale_head(self) -> tuple[float, float]:
        """A range of the scale head in which σ keeps its sign and, if possible, stays far from any guard."""
        usable = []
        for low, high in SCALE_HEADS:
            sigmas = np.array([self.sigma_at(head) for head in (low, (low + high) / 2, high)])
            if (sigmas * sigmas[0] > 0).all() and np.abs(sigmas).max() < 30:
                usable.append((low, high))
                if np.abs(sigmas).min() > 0.1:
                    return low, high
        return usable[0] if usable else SCALE_HEADS[1]

    def at_fresh_heads(self, context: Array, distance: tuple[float, float]) -> Slopes:
        """With each mean's head at this distance from 0, and a random σ."""
        rng = self.step.rng
        count = len(context)
        means = rng.uniform(*distance, count) * rng.choice([-1, 1], count)
        return self.at_heads(context, means, rng.uniform(*self.scale_head, count))

    def at_heads(self, context: Array, means: Array, scales: Array) -> Slopes:
        """The entries that set a μ are taken from `means`, and those that set a σ from `scales`."""
        return self.slopes(np.where(self._sets_sigma, scales, np.where(self.is_own, means, context)))

    def slopes(self, entries: Array) -> Slopes:
        sampler = self.sampler
        at = unflat(entries, self.inputs)
        value = 0.0
        gradient = np.zeros(len(entries))
        for share, noise in sampler.two_point_rule() if self.is_sampled else [(1.0, {})]:
            own_value, own_gradient = self.step.replay.evaluate(self.weights, at | noise, self.inputs)
            value += share * own_value
            gradient += share * own_gradient
        of_z = self.step.replay.gradient(filled(sampler.zs, 1), at | sampler.noise(1.0), self.inputs)  # of Σ z
        derivative = np.where(of_z != 0, gradient / of_z, np.nan)
        mean, sigma = sampler.moments(at)
        sharers = np.bincount(self.sigma_entry + 1)[self.sigma_entry + 1]  # of each entry's σ
        return Slopes(
            at=at,
            mean=mean,
            sigma=np.abs(sigma),
            d_mean=_taken(derivative, self.mean_entry),
            d_sigma=_taken(derivative, self.sigma_entry) * np.sign(sigma),
            value=value,
            head=_taken(entries, self.sigma_entry),
            head_slope=_taken(of_z, self.sigma_entry) / sharers * np.sign(sigma),
        )

    def averaged(self, values: Array, entries: Array) -> Array:
        """Each latent's average over those that share its entry of a head, as several draws do."""
        index = entries + 1
        averages: Array = (np.bincount(index, values) / np.bincount(index))[index]
        return np.where(entries != NONE, averages, values)

    @property
    def overwriter(self) -> Node | None:
        """The operation in place, such as `log_var.exp_()`, whose result the terms read as the scale head."""
        heads = [node for node, entries in unflat(self._sets_sigma, self.inputs).items() if entries.any()]
        return next((node for node in heads if node.is_in_place and node.kind is not Kind.LAYER), None)
