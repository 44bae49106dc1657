"""Which entries of its inputs an entry of a node is made from. Entries are counted row by row, from 0."""

import math
from collections.abc import Collection
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from refvae.recording.graph import Kind, Node
from refvae.recording.replay import Point, Replay

Index: TypeAlias = NDArray[np.intp]
Shape: TypeAlias = tuple[int, ...]
NOWHERE = -1  # what padding is made from
_ORIGINS: WeakKeyDictionary[Node, Index] = WeakKeyDictionary()


def broadcast_index(index: Index, shape: Shape, smaller: Shape) -> Index:
    """The entries of an array of the `smaller` shape that broadcasting puts at these entries of `shape`."""
    if math.prod(smaller) == 1:
        return 0 * index
    coordinates = np.unravel_index(index, shape)[-len(smaller) :]
    return np.asarray(np.ravel_multi_index(coordinates, smaller, mode="clip"))


def lane_of(index: Index, shape: Shape, axes: Shape) -> Index:
    """The lane along the axes that each of these entries lies in. A row of a matrix is a lane along axis 1."""
    return broadcast_index(index, shape, tuple(1 if axis in axes else size for axis, size in enumerate(shape)))


def lane_entries(lanes: Index, shape: Shape, axes: Shape) -> Index:
    """All the entries (lanes, length) of these lanes."""
    strides = np.cumprod([1, *shape[:0:-1]])[::-1]

    def offsets(index: Index, own_axes: list[int]) -> Index:
        coordinates = np.unravel_index(index, [shape[axis] for axis in own_axes]) if own_axes else ()
        return sum((strides[axis] * each for axis, each in zip(own_axes, coordinates, strict=True)), 0 * index)

    others = [axis for axis in range(len(shape)) if axis not in axes]
    length = math.prod(shape[axis] for axis in axes)
    return offsets(lanes, others)[:, None] + offsets(np.arange(length), sorted(axes))


def is_moved(node: Node) -> bool:
    """Whether it only takes entries of its operands, from places that do not depend on anything learned."""
    has_fixed_places = not any(each.live for each in node.inputs if each not in node.operands)
    return node.kind in (Kind.MOVE, Kind.PICK) and not node.is_entrywise and has_fixed_places


def origins_at(node: Node, points: list[Point], replay: Replay) -> Index:
    """At each point, for each entry of a moved node, the one that it takes among its operands' entries in a row.

    It is found by moving the entries' own numbers. These end in a quarter, which tells them from padding.
    """
    numbered = []
    start = 0
    for operand in node.operands:
        numbers = np.arange(start + 0.25, start + operand.size).reshape(operand.shape)
        numbered.append(Node(Kind.GIVEN, (), operand.shape, "float64", value=numbers))
        start += operand.size
    moved = Node(node.kind, (*numbered, *node.inputs[len(numbered) :]), node.shape, "float64", node.compute)
    found = np.array([replay.value(moved, at).ravel() for at in points])
    for each in numbered:
        each.value = None
    return np.where(found % 1 == 0.25, found, NOWHERE).astype(np.intp)


def moved_from(node: Node, index: Index, replay: Replay) -> list[tuple[Node, Index, Index]]:
    """For each operand that these entries of a moved node come from: their places in `index`, and its own entries."""
    if node.is_reshape:
        origins = index
    elif [operand.size for operand in node.inputs] == [1]:
        origins = 0 * index
    else:
        if node not in _ORIGINS:
            (_ORIGINS[node],) = origins_at(node, [{}], replay)
        origins = _ORIGINS[node][index]
    found = []
    start = 0
    for operand in node.operands:
        places = np.flatnonzero((start <= origins) & (origins < start + operand.size))
        if places.size:
            found.append((operand, places, origins[places] - start))
        start += operand.size
    return found


def traced_back(node: Node, index: Index, goal: Node, between: Collection[Node], replay: Replay, way: int = 0) -> Index:
    """An entry of `goal` that each of these entries is made from, by way of the nodes `between`; or NOWHERE.

    Where there are several, `way` 0 takes the first input and the first entry of a lane, and −1 the last.
    """
    found = np.full(len(index), NOWHERE)
    waiting = [(node, np.arange(len(index)), index)]
    while waiting:
        node, places, index = waiting.pop()
        leading = [argument for argument in node.inputs if argument in between]
        if node is goal:
            found[places] = index
        elif is_moved(node):
            moves = moved_from(node, index, replay)
            waiting += [(operand, places[own], entries) for operand, own, entries in moves if operand in between]
        elif leading and node.is_entrywise:
            waiting.append((leading[way], places, broadcast_index(index, node.shape, leading[way].shape)))
        elif leading and node.axes:
            shape = leading[0].shape
            lanes = index if node.size < leading[0].size else lane_of(index, shape, node.axes)
            waiting.append((leading[0], places, lane_entries(lanes, shape, node.axes)[:, way]))
    return found
