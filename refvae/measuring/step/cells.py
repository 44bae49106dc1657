"""Some cells of a piece, which can be scored at any outputs of the decoder and at any values of the data."""

import math
from functools import cached_property

import numpy as np

from refvae.layout import Array
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.step import linear
from refvae.measuring.step.pieces import Piece, forms_of
from refvae.measuring.step.terms import Term
from refvae.recording.entries import NOWHERE, Index, broadcast_index, lane_entries, lane_of, origins_at, traced_back
from refvae.recording.excerpt import Excerpt, can_be_cut
from refvae.recording.graph import LEARNED, Node, following, since_layers
from refvae.recording.replay import NotReplayable, Point, filled

MOST_CELLS = 96
MOST_ENTRIES = 100_000  # that the cells may read, when each reads a whole softmax
# The decoder's outputs at each probe: three to fit to, and a fresh one.
FREE = ((-1.5, 0.5), (0.1, 1.5), (-3.0, 3.0), (-1.0, 1.0))
POSITIVE = ((0.1, 0.5), (0.4, 0.9), (0.05, 0.95), (0.2, 0.8))  # for code that needs them between 0 and 1


def _aligned_shapes(term: Term, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The ways to broadcast a term to the cells: as it is, or with the axis put back that it was summed over."""
    own = term.node.shape
    if term.node.size in (1, math.prod(shape)):
        return [shape if term.node.size > 1 else ()]
    with_axis = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in reversed(range(len(shape)))]
    fits = len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))
    summed = [each for each in with_axis if tuple(n for n in each if n > 1) == tuple(n for n in own if n > 1)]
    return [own] if fits and (len(own) == len(shape) or not summed) else summed


def _spread_out(weight: Array, shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Index:
    """Up to so many entries whose weight is not 0, taken evenly from all of them."""
    counting = None if weight.all() else np.flatnonzero(np.broadcast_to(weight, shape))
    total = math.prod(shape) if counting is None else len(counting)
    chosen = np.sort(rng.choice(total, min(count, total), replace=False))
    return chosen if counting is None else counting[chosen]


class Cells:
    """A cell's *score* is what it adds to the loss, over `unit`: the size of the first term's weight there."""

    def __init__(self, piece: Piece, class_axis: int | None = None) -> None:
        """With a `class_axis` the cells are whole lanes along it, as the classes of a one-hot row are."""
        self.piece = piece
        self.step = step = piece.step
        first = piece.first
        held = piece.masks if piece.holds_masks else []
        varied = [node for node in piece.path if (node.live or not node.axes) and node not in held]
        self._between = following([piece.x], varied)
        sums = [node for node in self._between if node.live and node.axes and node.size < piece.x.size]
        is_mixture = all(node.size >= first.size > 1 for node in sums)
        if not (piece.picks or is_mixture) and any(node.size > 1 or node is first for node in sums):
            raise Unmeasurable("not-entrywise", place=first.place)
        self._statistics = [node for node in sums if node.size == 1]  # such as a σ that is fitted to the batch
        self.index = self._choose(class_axis)
        self.unit = np.broadcast_to(self.piece.weight, first.shape).flat[self.index]

        wanted, self._weights = zip(*map(self._aligned, piece.all_terms), strict=True)
        choices = {pick: self._class_axis(pick) for pick in piece.picks}
        given = {*step.zs, *self._statistics, *held}
        self.excerpt = Excerpt(step.replay, list(wanted), given if choices else {*given, piece.x}, choices)
        self.outputs = [leaf for leaf in self.excerpt.leaves if leaf.live]
        unknown = [leaf for leaf in self.outputs if leaf.kind not in LEARNED and leaf not in step.zs]
        self.are_outputs_free = not unknown  # otherwise some come from a matrix product, say, which may bind them
        if not choices:
            hides_the_data = any(leaf in self._between and leaf not in self._statistics for leaf in unknown)
            if hides_the_data or (class_axis is None and len(self.excerpt.entries[piece.x]) > len(self.index)):
                raise Unmeasurable("not-entrywise", place=first.place)  # a cell reads several entries of the data
            self._columns = self.excerpt.position(piece.x, self.entries_of(piece.x))
            self.x = self.excerpt.recorded[piece.x][self._columns]

    def _choose(self, class_axis: int | None) -> Index:
        piece = self.piece
        shape = piece.first.shape
        path = since_layers((term.node for term in piece.all_terms), {*self.step.zs, *self._statistics})
        sums = [node for node in path if node.live and node.axes and node not in self._statistics and can_be_cut(node)]
        lanes = [math.prod(node.inputs[0].shape[axis] for axis in node.axes or ()) for node in sums]
        longest = max([1, *lanes, *(pick.inputs[0].size // pick.size for pick in piece.picks)])
        count = min(MOST_CELLS, max(MOST_ENTRIES // longest, 3))
        index = _spread_out(self.piece.weight, shape, count, self.step.rng)
        if class_axis is not None:
            own = np.unique(lane_of(index, shape, (class_axis,)))[: max(MOST_ENTRIES // shape[class_axis], 3)]
            return lane_entries(own, shape, (class_axis,)).ravel()
        if piece.picks:
            return index
        nodes, replay = [term.node for term in piece.terms], self.step.replay
        ways = [traced_back(node, index, piece.x, self._between, replay, way) for node in nodes for way in (0, -1)]
        reading = np.max(ways, axis=0)
        if ((reading != ways) & np.not_equal(ways, NOWHERE)).any() or (reading == NOWHERE).all():
            raise Unmeasurable("not-entrywise", place=piece.first.place)
        _, distinct = np.unique(reading, return_index=True)  # several draws may score one entry
        return np.sort(index[distinct[reading[distinct] != NOWHERE]])

    def entries_of(self, node: Node) -> Index:
        """The entry of this node that each cell reads."""
        between = following([node], self.piece.path)
        ways = [traced_back(term.node, self.index, node, between, self.step.replay) for term in self.piece.terms]
        return np.asarray(np.max(ways, axis=0))

    def _aligned(self, term: Term) -> tuple[tuple[Node, Index], Array]:
        """The term's entry for each cell, and its weight there. Cells that share an entry share out its weight."""
        shape = self.piece.first.shape
        aligned = _aligned_shapes(term, shape)
        if not aligned:
            raise Unmeasurable("no-total", place=term.node.place)
        index = broadcast_index(self.index, shape, aligned[0])
        weight = np.broadcast_to(term.weight, term.node.shape).flat[index]
        sharing = np.broadcast_to(linear.summed_to(self.piece.weight, shape, aligned[0]), aligned[0]).flat[index]
        share = self.piece.share if term in self.piece.normalisers else 1.0
        return (term.node, index), share * weight / np.where(sharing > 0, sharing, np.inf)

    def _class_axis(self, pick: Node) -> int:
        """The axis along which the picked entries move when the labels are changed."""
        step = self.step
        forms = [node for each in step.data_among(pick.inputs[1:]) for node in forms_of(each, step)]
        labels = [node for node in forms if not any(each in forms for each in node.operands)]
        origins = origins_at(pick, [{}, filled(labels, 0), filled(labels, 1)], step.replay)
        picked, *others = np.stack(np.unravel_index(origins.clip(0), pick.inputs[0].shape), axis=1)
        for other in others:
            if len(axes := np.flatnonzero((picked != other).any(1))) == 1:
                return int(axes[0])
        raise Unmeasurable("not-entrywise", place=pick.place)

    def scores(self, probe: Point, x: Array | None = None) -> Array:
        """(G, cells), for x (G, cells) or (G, 1); as recorded if None. For labels, G runs over the classes."""
        at = dict(probe)
        if x is not None:
            at[self.piece.x] = np.tile(self.excerpt.recorded[self.piece.x], (len(x), 1))
            at[self.piece.x][:, self._columns] = x
        values = self.excerpt.values(at)
        pairs = zip(self._weights, values, strict=True)
        total = np.asarray(sum(np.where(weight != 0, weight * value, 0) for weight, value in pairs))
        return np.broadcast_to(total, (len(total) if x is None else len(x), len(self.index)))

    def _probe(self, low: float, high: float) -> Point:
        probe = {}
        for leaf in self.outputs:
            entries = self.excerpt.entries[leaf]
            amounts = self.step.rng.uniform(low, high, len(entries))
            is_computed = leaf.kind not in LEARNED and leaf not in self.step.zs
            if is_computed and (self.excerpt.recorded[leaf] > 0).all():
                probe[leaf] = self.excerpt.recorded[leaf] * np.exp(amounts / 2)
            else:
                probe[leaf] = self.step.moved(leaf, amounts, entries)
        return probe

    def _is_defined(self, probe: Point) -> bool:
        try:
            return bool(np.isfinite(self.scores(probe)).all())
        except NotReplayable:
            return False

    @cached_property
    def needs_positive(self) -> bool:
        """Whether the outputs were bounded inside the last layer, as an LSTM's are."""
        return not self._is_defined(self._probe(*FREE[0])) and self._is_defined(self._probe(*POSITIVE[0]))

    @cached_property
    def probes(self) -> list[Point]:
        """Three points to fit to, a fresh one, and last the user's own batch."""
        return [*(self._probe(*bounds) for bounds in (POSITIVE if self.needs_positive else FREE)), {}]

    def pushed(self, size: float) -> list[Point]:
        """Outputs of about this size with random signs, and then with the opposite ones."""
        rng = self.step.rng
        counts = {leaf: len(self.excerpt.entries[leaf]) for leaf in self.outputs}
        probe = {leaf: rng.choice([-size, size], count) * rng.uniform(0.5, 1, count) for leaf, count in counts.items()}
        return [probe, {leaf: -values for leaf, values in probe.items()}]

    @cached_property
    def counts(self) -> Array:
        """Which cells depend on the outputs. One that a mask inside the term leaves out does not."""
        first, second, third = (self.scores(probe) for probe in self.probes[:3])
        changes = np.nan_to_num(np.abs(first - second) + np.abs(first - third)).any(0)
        if not (self.piece.picks or changes.all()):  # as `x * log_p` is 0 at an x of 0
            first, second = (self.scores(probe, np.ones((1, 1))) for probe in self.probes[:2])
            changes |= np.nan_to_num(first - second).any(0)
        return np.asarray(changes)
