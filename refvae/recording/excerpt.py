"""A few entries of a large computation, cut out so that they can be run on many values at once.

For `bce(sigmoid(out), x)` on a million pixels, an excerpt of 100 entries reads only the 100 outputs and the 100 pixels
that those entries depend on. Its arrays are (G, n): n entries, each at G values.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from refvae.layout import Array
from refvae.recording.entries import Index, broadcast_index, is_moved, lane_entries, lane_of, moved_from
from refvae.recording.graph import Node, following, since_layers
from refvae.recording.replay import Replay, dtype_of


class Recipe(NamedTuple):
    """How the wanted entries of a node are made from entries of its inputs."""

    reads: list[tuple[Node, Index]]
    make: Callable[[list[Any]], Any]  # from what is read


def can_be_cut(node: Node) -> bool:
    """Whether it is known which entries of its inputs each of its own entries reads. Of a matrix product it is not."""
    return not node.is_source and node.compute is not None and (node.axes is not None or is_moved(node))


class Excerpt:
    """The `wanted` entries of some nodes, as a function of entries of the `leaves`.

    The leaves are the `given` nodes, the layers' outputs and parameters, and what cannot be cut or is constant.
    A PICK among the `choices` does not pick: it gives (C, n), all C entries along that axis of what it picks from.
    """

    def __init__(
        self, replay: Replay, wanted: list[tuple[Node, Index]], given: Collection[Node], choices: Mapping[Node, int]
    ) -> None:
        self.replay = replay
        self.arrays = replay.framework.arrays
        self.wanted = wanted
        self.choices = choices
        self.entries: dict[Node, Index] = {}  # of every node that is read, sorted
        self.recipes: dict[Node, Recipe] = {}

        path = since_layers([node for node, _ in wanted], given)
        after_given = following(given, [node for node in path if node.live or not node.axes])
        asked: dict[Node, list[Index]] = {}
        for node, index in wanted:
            asked.setdefault(node, []).append(index)
        for node in reversed(path):
            if node not in asked:
                continue
            self.entries[node] = np.unique(np.concatenate([index.ravel() for index in asked[node]]))
            if node not in given and (node.live or node in after_given) and can_be_cut(node):
                self.recipes[node] = self._recipe(node, self.entries[node])
                for argument, index in self.recipes[node].reads:
                    asked.setdefault(argument, []).append(index)
        self.leaves = [node for node in path if node in self.entries and node not in self.recipes]
        replay.keep(self.leaves)
        self.recorded = {leaf: replay.recorded(leaf, self.entries[leaf]) for leaf in self.leaves}
        self._compiled = replay.framework.compile(self._run)

    def values(self, at: Mapping[Node, Array]) -> list[Array]:
        """The wanted entries (G, n). `at` has the entries of some leaves, (n,) or (G, n); the rest are as recorded."""
        framework = self.replay.framework
        given = {leaf: np.atleast_2d(at.get(leaf, self.recorded[leaf])) for leaf in self.leaves}
        leaves = [framework.array(array, dtype_of(leaf, True), array.shape) for leaf, array in given.items()]
        return [framework.numbers(array) for array in self._compiled(leaves)]

    def position(self, node: Node, index: Index) -> Index:
        """Where these entries of a node stand among those that are read."""
        return np.searchsorted(self.entries[node], index)

    def _run(self, leaves: list[Any]) -> list[Any]:
        known = dict(zip(self.leaves, leaves, strict=True))

        def taken(node: Node, index: Index) -> Any:
            is_all = np.array_equal(index, self.entries[node])
            return known[node] if is_all else known[node][:, self.position(node, index)]

        for node, (reads, make) in reversed(self.recipes.items()):
            known[node] = make([taken(*each) for each in reads])
        return [taken(*each) for each in self.wanted]

    def _recipe(self, node: Node, index: Index) -> Recipe:
        if node in self.choices:
            return self._all_choices(node, index)
        if node.is_entrywise:
            return self._entrywise(node, index)
        return self._along_axes(node, index) if node.axes else self._moved(node, index)

    def _all_choices(self, node: Node, index: Index) -> Recipe:
        ((operand, _, picked),) = moved_from(node, index, self.replay)
        axes = (self.choices[node],)
        entries = lane_entries(lane_of(picked, operand.shape, axes), operand.shape, axes)
        return Recipe([(operand, entries.T)], lambda taken: taken[0][0])

    def _entrywise(self, node: Node, index: Index) -> Recipe:
        def make(taken: list[Any]) -> Any:
            shape = np.broadcast_shapes(*(tuple(array.shape) for array in taken))
            arrays = [self.arrays.broadcast_to(array, shape) for array in taken]
            for position, argument in enumerate(node.inputs):
                if position and not argument.shape and len(taken[position]) == 1:
                    arrays[position] = taken[position][0, 0]  # some operations insist on a single number
            assert node.compute
            return node.compute(arrays, True)

        return Recipe([(each, broadcast_index(index, node.shape, each.shape)) for each in node.inputs], make)

    def _along_axes(self, node: Node, index: Index) -> Recipe:
        """A sum or a softmax, say. The lanes are laid along an axis that it leaves alone, so it can run as it is."""
        (operand,) = node.inputs
        axes = sorted(node.axes or ())
        others = [axis for axis in range(len(operand.shape)) if axis not in axes]
        lengths = [operand.shape[axis] for axis in axes]
        is_reduced = node.size < operand.size
        lanes = index if is_reduced else np.unique(lane_of(index, operand.shape, tuple(axes)))
        entries = lane_entries(lanes, operand.shape, tuple(axes))
        order = np.argsort(entries.ravel())
        chosen = slice(None) if is_reduced else order[np.searchsorted(entries.ravel()[order], index)]

        def make(taken: list[Any]) -> Any:
            (array,) = taken
            assert node.compute
            if not others:
                results = [node.compute([each.reshape(lengths)], True).reshape(-1) for each in array]
                return self.arrays.stack(results)[:, chosen]
            ours = tuple(range(len(operand.shape)))
            theirs = (*others, *axes)
            laid_out = array.reshape(-1, *[1] * (len(others) - 1), *lengths)
            result = node.compute([self.arrays.moveaxis(laid_out, ours, theirs)], True)
            if not is_reduced:
                result = self.arrays.moveaxis(result, theirs, ours)
            return result.reshape(len(array), -1)[:, chosen]

        return Recipe([(operand, entries)], make)

    def _moved(self, node: Node, index: Index) -> Recipe:
        moves = moved_from(node, index, self.replay)
        filled = [places for _, places, _ in moves]
        padded = np.setdiff1d(np.arange(len(index)), np.concatenate([index[:0], *filled]))
        order = np.argsort(np.concatenate([*filled, padded]))
        padding = self.replay.recorded(node, index[padded])[None] if padded.size else None

        def make(taken: list[Any]) -> Any:
            if padding is not None:
                taken = [*taken, self.replay.framework.array(padding, dtype_of(node, True), padding.shape)]
            if len(taken) == 1:
                return taken[0]
            count = max(len(part) for part in taken)
            parts = [self.arrays.broadcast_to(part, (count, part.shape[1])) for part in taken]
            return self.arrays.concatenate(parts, 1)[:, order]

        return Recipe([(operand, entries) for operand, _, entries in moves], make)
