"""Handing a weight back through a linear operation: if Σ w × node is wanted, with what weight does each input count?

A weight is a NumPy array that broadcasts to its node, and is one number where all entries have the same.
"""

import math

import numpy as np

from refvae.layout import Array
from refvae.recording.entries import moved_from
from refvae.recording.graph import Kind, Node
from refvae.recording.replay import Replay, dtype_of


def compact(array: Array) -> Array:
    """One number, if that is all that the array holds."""
    return np.array(array.flat[0]) if array.size and (array == array.flat[0]).all() else array


def total_of(weight: Array, node: Node) -> float:
    """Of the weights of all the node's entries."""
    return float(weight.mean()) * node.size if weight.size else 0.0


def summed_to(weight: Array, shape: tuple[int, ...], smaller: tuple[int, ...]) -> Array:
    """The weight of an array of the `smaller` shape that is broadcast to `shape`."""
    if weight.size == 1:
        return weight.reshape(()) * (math.prod(shape) / math.prod(smaller))
    aligned = (1,) * (len(shape) - len(smaller)) + smaller
    weight = weight.reshape((1,) * (len(shape) - weight.ndim) + weight.shape)
    for axis, (size, own) in enumerate(zip(shape, aligned, strict=True)):
        if own < size:
            weight = weight.mean(axis, keepdims=True) * size
    return compact(weight.reshape(weight.shape[len(shape) - len(smaller) :]))


def _computed(node: Node, arrays: list[Array], replay: Replay) -> Array:
    """The node's own operation on arrays of any size."""
    framework = replay.framework
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    shapes = [() if position and not each.shape else shape for position, each in enumerate(node.inputs)]
    dtypes = [dtype_of(each, widen=True) for each in node.inputs]
    given = list(map(framework.array, arrays, dtypes, shapes))
    assert node.compute
    return framework.numbers(framework.compile(node.compute, is_reused=False)(given, True))


def through_entrywise(node: Node, varying: list[Node], replay: Replay) -> tuple[dict[Node, Array], Array]:
    """For node = Σ slope × input + offset over the `varying` inputs: the slopes, and the offset."""
    fixed = {each: compact(replay.recorded(each)) for each in node.inputs if each not in varying}

    def at(moved: Node | None, others: dict[Node, Array]) -> Array:
        return _computed(node, [others.get(each, np.array(float(each is moved))) for each in node.inputs], replay)

    offset = at(None, fixed)
    others = {} if node.kind is Kind.ADD else fixed  # what is added has no say in the slopes, and might swallow them
    base = at(None, others) if fixed and not others else offset
    ones = {moved: at(moved, others) for moved in varying}
    return {moved: compact(one - base if base.any() else one) for moved, one in ones.items()}, offset


def through_sum(node: Node, weight: Array, replay: Replay) -> Array:
    """The weight of its input. Whether it is a sum or a mean is seen on an array of ones."""
    (operand,) = node.inputs
    axes = node.axes or ()
    ones = np.ones([2 if axis in axes else 1 for axis in range(len(operand.shape))])
    is_mean = _computed(node, [ones], replay).item() < ones.size
    if weight.size > 1:
        kept = [1 if axis in axes else size for axis, size in enumerate(operand.shape)]
        weight = np.broadcast_to(weight, node.shape).reshape(kept)
    return weight * node.size / operand.size if is_mean else weight


def through_move(node: Node, weight: Array, replay: Replay) -> dict[Node, Array]:
    """The weight of each operand. An entry that is taken twice counts twice, and one that is left out not at all."""
    is_permutation = node.kind is Kind.MOVE and [node.size] == [operand.size for operand in node.operands]
    if weight.size == 1 and is_permutation:
        return {node.operands[0]: weight.reshape(())}
    each = np.broadcast_to(weight, node.shape).ravel()
    weights: dict[Node, Array] = {}
    for operand, places, entries in moved_from(node, np.arange(node.size), replay):
        own = np.bincount(entries, each[places], operand.size).reshape(operand.shape)
        weights[operand] = compact(own + weights.get(operand, 0))
    return weights
