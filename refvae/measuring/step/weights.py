"""Each group of latents against each piece of the likelihood that it feeds: their weights, and the arrays' sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from refvae.judging.measurements import Comparison, Sizes, Weighing
from refvae.layout import Array
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.step.likelihood import Scored
from refvae.measuring.step.pieces import forms_of
from refvae.measuring.step.sampler import Sampler
from refvae.measuring.step.step import distinct_size, has_half_precision
from refvae.measuring.step.terms import Term, WeightedSum, weights_of
from refvae.recording.graph import Node
from refvae.recording.replay import weighted_sum


def common(weights: Array) -> float | None:
    """The one value of the weights that are not 0, if they have one."""
    counting = weights[weights != 0]
    if not counting.size or np.ptp(counting) > 2e-3 * np.abs(counting).max():
        return None
    return float(counting.mean())


def _by_rows(weights: Array, axes: tuple[int, ...]) -> tuple[Array, Array] | None:
    """For each row on these axes, the one weight of its entries that count, and their number; or None."""
    rows = np.moveaxis(weights, axes, range(len(axes))).reshape(math.prod(weights.shape[axis] for axis in axes), -1)
    counts = np.count_nonzero(rows, axis=1)
    means = rows.sum(1) / np.maximum(counts, 1)
    is_even = np.all((rows == 0) | np.isclose(rows, means[:, None], rtol=2e-3, atol=0))
    return (means, counts) if is_even else None


def _row_by_row(kl: Array, likelihood: Array) -> tuple[float, float, bool] | None:
    """Typical weights of both, where rows have weights of their own; and whether each row is divided by its length."""
    row_axes = ([axes for axes in ((0,), (1,), (0, 1)) if max(axes) < each.ndim] for each in (kl, likelihood))
    for kl_axes, likelihood_axes in product(*row_axes):
        if math.prod(kl.shape[i] for i in kl_axes) != math.prod(likelihood.shape[i] for i in likelihood_axes):
            continue
        first, second = _by_rows(kl, kl_axes), _by_rows(likelihood, likelihood_axes)
        if first is None or second is None:
            continue
        (kl_rows, _), (likelihood_rows, counts) = first, second
        both = (kl_rows != 0) & (likelihood_rows != 0)
        ratios = kl_rows[both] / likelihood_rows[both]
        if common(ratios) or common(ratios / counts[both]):
            return float(kl_rows[both].mean()), float(kl_rows[both].mean() / ratios.mean()), not common(ratios)
    return None


@dataclass(frozen=True)
class Posterior:
    """The latents that are drawn from one μ and σ, with their KL and the pieces that they feed."""

    sampler: Sampler
    indices: list[int]
    kl_weight: Array  # for each entry of the sampler
    kl_terms: list[Term]
    scored: list[Scored]
    all_latents: float  # in the step, counting each posterior once

    @property
    def z(self) -> Node:
        return self.sampler.zs[self.indices[0]]

    @cached_property
    def _entries(self) -> Array:
        return np.isin(self.sampler.owner, self.indices)

    @cached_property
    def rows(self) -> int:
        """The batch's size: the first axis of the data that the latents have too."""
        leading = self.z.shape[:-1]
        piece = self.scored[0].piece
        is_repeated = piece.identity.order < piece.batch.order and piece.identity.size < piece.batch.size
        shape = (piece.identity if is_repeated else piece.batch).shape
        for size in shape[:2]:
            if size in leading:
                return size
        if shape and any(size % shape[0] == 0 for size in leading):  # the rows and the draws share an axis
            return shape[0]
        return leading[0] if leading else 1

    @cached_property
    def _times_scored(self) -> int:
        """How many times each entry of the data is scored."""
        piece = self.scored[0].piece
        alike = [each.piece for each in self.scored if each.piece.coverage == piece.coverage]
        data_size = min(distinct_size(piece.x), piece.identity.size, piece.batch.size)
        return max(sum(each.first.size for each in alike) // data_size, 1)

    @cached_property
    def draws(self) -> int:
        """Of each row. A row that is encoded several times has a posterior for each."""
        drawn = int(self.sampler.draws_each[self._entries].max())
        leading_sizes = [math.prod(self.z.shape[:axes]) for axes in range(1, len(self.z.shape))]
        if drawn == 1 and self.rows * self._times_scored in leading_sizes:
            return self._times_scored
        return math.gcd(drawn, self._times_scored)

    @property
    def scorings_a_draw(self) -> int:
        return self._times_scored // self.draws

    def _row_axes(self, shape: tuple[int, ...], entries: float) -> tuple[int, ...]:
        """The axes that are left when those of the rows and the draws are taken away."""
        axes = list(shape)
        while axes and math.prod(axes) > entries:
            axes.remove(self.rows if self.rows in axes else axes[0])
        return tuple(axes)

    def _sizes(self, scored: Scored) -> Sizes:
        piece = scored.piece
        scorings = self.rows * self._times_scored
        counting = scored.likelihood.entries / scored.classes
        cells = piece.picks[0].inputs[0].size if piece.picks else piece.first.size
        in_all_pieces = sum(other.likelihood.entries / other.classes for other in self.scored)
        data = [count / scorings for count in (counting, piece.first.size / scored.classes, cells, in_all_pieces)]
        if len(self.indices) > 1:  # draws made in a loop
            data.append(counting / self.rows)
        shapes = (piece.first.shape, *(form.shape for form in forms_of(piece.x, piece.step)))
        own_latents = max(int(self._entries.sum()) // (self.rows * self.draws), 1)
        return Sizes(
            rows=self.rows,
            draws=self.draws,
            data=tuple(data),
            data_axes=max((self._row_axes(shape, cells / scorings) for shape in shapes), key=len),
            latents=(own_latents, round(self.all_latents / self.rows)),
            latent_axes=self._row_axes(self.z.shape, own_latents),
        )

    def weighings(self) -> Iterator[Weighing]:
        step = self.sampler.step
        kl = self.kl_weight[self._entries]
        wrappers = [wrapper for term in self.kl_terms for wrapper in term.wrappers]
        is_masked = any(term.is_masked or step.reads[term.node].data for term in self.kl_terms)
        missing = 0 if is_masked or not kl.any() else int(np.sum(kl == 0))
        for scored in self.scored:
            weights = common(kl), common(scored.weight), False
            if kl.any() and None in weights:
                shaped = self.kl_weight[self.sampler.owner == self.indices[0]].reshape(self.z.shape)
                by_rows = _row_by_row(shaped, np.broadcast_to(scored.weight, scored.piece.first.shape))
                if not (by_rows or (scored.likelihood.scale and weights[0])):  # a squared error's entries may differ
                    raise Unmeasurable("uneven-weights")
                weights = by_rows or weights
            written = list(self.kl_terms[0].written if self.kl_terms else ())
            written += [1 / each for each in scored.piece.terms[0].written]
            yield Weighing(
                kl=(weights[0] or 0.0) / self.scorings_a_draw,
                likelihood=weights[1] or scored.likelihood.weight,
                sizes=self._sizes(scored),
                scale=scored.likelihood.scale,
                written=tuple(float(f"{each:.6g}") for each in written),
                has_zero_factor=any(wrapper.is_zero for wrapper in wrappers),
                has_detached_factor=any(wrapper.is_detached for wrapper in wrappers),
                left_out=(missing, len(kl)),
                is_averaged_row_by_row=weights[2],
                scorings_a_draw=self.scorings_a_draw,
            )


def distinct(weighings: list[Weighing]) -> tuple[Weighing, ...]:
    """Without those that repeat an earlier one, as the steps of a sequence do."""
    kept: dict[object, Weighing] = {}
    for each in weighings:
        rounded = replace(each, kl=float(f"{each.kl:.4g}"), likelihood=float(f"{each.likelihood:.4g}"), scale=None)
        kept.setdefault((rounded, each.scale is None), each)
    return tuple(kept.values())


def sum_at_the_batch(loss: WeightedSum) -> Comparison:
    """The loss that the user's step gave, beside the weighted sum of its terms."""
    step = loss.step
    parts = list(weights_of(loss.terms).items())
    for wrapper in loss.wrappers:  # what it gives, less what its slope stands for
        parts += [*wrapper.tops.items(), (wrapper.inner, -wrapper.slope)]
    nodes, weights = zip(*parts, strict=True)
    values = step.replay.values(nodes, {}, widen=False)
    constants = list(loss.constants.values())
    rebuilt = sum(constants) + sum(map(weighted_sum, weights, values))
    size = sum(map(abs, constants)) + sum(map(weighted_sum, map(np.abs, weights), map(np.abs, values)))
    slack = (3e-2 if has_half_precision([step.loss]) else 1e-4) * size
    return Comparison.of("the loss", step.replay.recorded(step.loss).item(), rebuilt, slack, is_fresh=False)
