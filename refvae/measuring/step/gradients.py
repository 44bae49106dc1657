"""The code's own gradient of some terms, beside the derivative of their value."""

from collections.abc import Collection

import numpy as np

from refvae.layout import Array
from refvae.measuring.step.terms import Term, WeightedSum
from refvae.recording.graph import Kind, Node, overrides_gradient, since_layers
from refvae.recording.replay import Flow, Point, flat, unflat


def own_flow(terms: Collection[Term]) -> Flow:
    """In a bound, hooks belong to the pool and are judged with it."""
    is_pooled = any(wrapper.is_pool for term in terms for wrapper in term.wrappers)
    return Flow.UNHOOKED if is_pooled else Flow.OWN


def overrides(terms: Collection[Term], loss: WeightedSum, held: Collection[Node] = ()) -> list[Node]:
    """Where the gradient of these terms may part from the derivative of their value. An evaluation has no gradient."""
    if loss.step.is_evaluation:
        return []
    starts, silence = loss.alone(terms)
    stops = {*silence, *held}
    return overrides_gradient(node for node in since_layers(starts, stops) if node not in stops)


def both_gradients(terms: Collection[Term], loss: WeightedSum, points: list[Point], of: list[Node]) -> Array:
    """The code's own and the derivative of the value: (2, points, entries)."""
    starts, silence = loss.alone(terms)
    gradient = loss.step.replay.gradient
    flows = (own_flow(terms), Flow.TRUE)
    return np.array([[gradient(starts, silence | at, of, flow=flow) for at in points] for flow in flows])


def is_trained(own: Array, nodes: list[Node]) -> Array:
    """Which entries are meant to get a gradient: not those of what is frozen, or of a parameter that gets none."""
    gets_some = unflat(np.any(own != 0, axis=0), nodes)
    meant = [node.trains and (node.kind is not Kind.PARAMETER or gets_some[node].any()) for node in nodes]
    return flat(np.full(node.size, each) for node, each in zip(nodes, meant, strict=True)) > 0
