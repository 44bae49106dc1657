"""Minibatch steps: the rows, their gradient, and the optimizer's update."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from refvae.dataset import Dataset
from refvae.estimators import ESTIMATORS, require_finite_step, row_values
from refvae.evaluation import as_bits
from refvae.lanes import Lanes
from refvae.layout import Array, Gradients, Layout, Matrix, Outer, rows, spans, sum_rows
from refvae.optimizers import OPTIMIZERS, SCHEDULES
from refvae.training.run import Settings
from refvae.training.standardize import Units

ORDER, NOISE, BITS, SPLIT, HELD_OUT, START = range(6)
PART = 450_000  # parameters whose gradient is formed and used at once, while it is in cache


def stream(settings: Settings, purpose: int, *place: int) -> np.random.Generator:
    """A generator that depends only on the run's seed and on what it is for, so that a run can resume."""
    return np.random.default_rng([settings.seed, purpose, *place])


class Minibatches:
    """Takes steps in place on `state`: the parameters, then the optimizer's arrays."""

    def __init__(
        self, settings: Settings, units: Units, data: Dataset, pool: Array, lanes: Lanes, draws: Any = None
    ) -> None:
        """`pool` names the rows of `data` to train on. `draws` is (indices (T, B), eps (T, [S,] B, K))."""
        self.settings, self.units, self.data, self.pool, self.lanes = settings, units, data, pool, lanes
        self.model, self.given, self.optimizer = units.model, draws, OPTIMIZERS[settings.optimizer]()
        self.G = np.empty(self.model.layout.size, settings.dtype)
        self.parts = _divide(self.model.layout, lanes.width)
        self.epoch = -1, pool

    def order(self, epoch: int) -> Array:
        if self.epoch[0] != epoch:
            self.epoch = epoch, stream(self.settings, ORDER, epoch).permutation(self.pool)
        return self.epoch[1]

    def draws(self, steps: range) -> Iterator[tuple[Array, Array]]:
        """Each step's row indices (B,) and noise. The rows come in a new order every epoch."""
        settings, rng, size = self.settings, stream(self.settings, NOISE, steps.start), len(self.pool)
        shape = (settings.k,) * (settings.k > 1) + (settings.batch_size, self.model.latent_dim)
        for t in steps:
            if self.given:
                yield self.given[0][t], self.given[1][t].astype(settings.dtype)
                continue
            first, last = t * settings.batch_size, (t + 1) * settings.batch_size
            epochs = range(first // size, (last - 1) // size + 1)
            indices = [self.order(e)[max(first - e * size, 0) : last - e * size] for e in epochs]
            yield np.concatenate(indices), self.model.posterior.base.sample(rng, shape, settings.dtype)

    def rates(self, steps: range) -> list[float]:
        t, settings = np.array(steps, float), self.settings
        warm = np.minimum((t + 1) / (settings.warmup + 1), 1)
        return list(map(float, settings.rate * warm * SCHEDULES[settings.schedule](t / settings.steps)))

    def take(self, state: Array, steps: range, careful: bool = False) -> Iterator[float]:
        """Yield each step's mean h. A `careful` step also looks at G, and at the state that it leaves."""
        settings, model, lanes = self.settings, self.model, self.lanes
        params, views, estimator = model.unpack(state[0]), model.unpack(self.G), ESTIMATORS[settings.estimator]
        bits = [stream(settings, BITS, steps.start, lane) for lane in range(lanes.width)]
        shards = list(spans(settings.batch_size, math.ceil(settings.batch_size / lanes.width)))

        def differentiate(lane: int) -> tuple[float, Gradients]:
            x = self.units.rows(self.data, indices[shards[lane]], settings.dtype, bits[lane])
            x = as_bits(x, bits[lane]) if settings.binarize else x
            values, gradients = row_values(model, params, x, eps[..., shards[lane], :], estimator)
            return float(values.sum()), gradients(1 / settings.batch_size)

        def update(lane: int) -> None:
            for span, pieces in self.parts[lane :: lanes.width]:
                for name, within in pieces:
                    _sum_shards([grads.get(name) for _, grads in results], within, views[name][within])
                    if within is not ... and (decay := settings.weight_decay[name in model.encoder.blocks]):
                        views[name][within] -= decay * params[name][within]
                self.optimizer.step(state[0, span], self.G[span], list(state[1:, span]), t, rate)

        for t, rate, (indices, eps) in zip(steps, self.rates(steps), self.draws(steps), strict=True):  # noqa: B007
            results = lanes.run(differentiate)
            h = sum(total for total, _ in results) / settings.batch_size
            if careful or not math.isfinite(h):
                with np.errstate(all="ignore"):
                    G = np.sum([model.layout.total(grads, settings.dtype) for _, grads in results], 0)
                require_finite_step(model, h, G)
            lanes.run(update)
            if careful or model.domain:
                self.require_sound(state)
            yield h

    def require_sound(self, state: Array) -> None:
        self.model.require_in_domain(state[0])
        for slot in state[1:]:
            self.model.layout.require_finite(slot, "the optimizer's state")


def _divide(layout: Layout, lanes: int) -> list[tuple[slice, list[tuple[str, Any]]]]:
    """Near-equal parts of η, as many for each lane: each a flat slice, and the rows of the blocks in it."""
    target = layout.size / (lanes * math.ceil(layout.size / (lanes * PART)))
    found: dict[int, list[tuple[str, Any, slice]]] = {}
    for name, block in layout.blocks.items():
        start, stop = layout.slices[name].start, layout.slices[name].stop
        width = block.shape[1] if isinstance(block, Matrix) else stop - start  # only a matrix can be cut
        for part, group in groupby(range(start, stop, max(width, 1)), lambda first: int(first // target)):
            firsts = list(group)
            flat = slice(firsts[0], firsts[-1] + width)
            cut = slice((flat.start - start) // width, (flat.stop - start) // width)
            found.setdefault(part, []).append((name, cut if isinstance(block, Matrix) else ..., flat))
    return [(slice(p[0][2].start, p[-1][2].stop), [piece[:2] for piece in p]) for p in found.values()]


def _sum_shards(shards: list[Any], within: Any, out: Array) -> None:
    """Write the rows `within` of a block's gradient, summed over the shards of the batch, into `out`."""
    shards = [shard for shard in shards if shard is not None]
    if shards and isinstance(shards[0], Outer):
        shards = [Outer(rows(shard.delta)[:, within], rows(shard.a)) for shard in shards]
    if len(shards) < 2:
        sum_rows(shards[0] if shards else None, out)
    elif isinstance(shards[0], Outer):
        sum_rows(Outer(*map(np.concatenate, zip(*shards, strict=True))), out)
    else:
        out[...] = sum(shard.reshape(-1, *out.shape).sum(0) for shard in shards)
