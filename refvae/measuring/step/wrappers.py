"""Functions that are put on a sum of terms: free bits on a KL, and the log-sum-exp of an importance-weighted bound.

Each is replaced by its slope, so that the terms inside it get weights as all others do. It is then measured by itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from refvae.judging.measurements import Hinge
from refvae.layout import Array
from refvae.measuring.step.step import Step
from refvae.recording.excerpt import Excerpt
from refvae.recording.graph import Kind, Node, in_order, walk

KL_VALUES = np.geomspace(1e-9, 1e6, 51)  # at which a function of the KL is tried


@dataclass(eq=False)
class Wrapper:
    """Σ weight × top over the `tops`, as a function of `inner`."""

    inner: Node
    tops: dict[Node, Array] = field(default_factory=dict)
    copies: list[Node] = field(default_factory=list)  # other nodes that hold the numbers of `inner`
    slope: Array = field(default_factory=lambda: np.zeros(()))  # the weight that `inner` is given in its place
    hinge: Hinge | None = None
    is_pool: bool = False
    is_zero: bool = False  # `0 * kl`, as at the start of a warm-up
    is_detached: bool = False  # `weight.detach() * kl`


def only_input_of(top: Node, is_inner: Callable[[Node], bool], step: Step) -> list[Node]:
    """The last nodes of this kind before `top`, if nothing else that varies leads to it."""
    path = walk([top], lambda node: (node is not top and is_inner(node)) or not step.varies(node) or node.is_source)
    ends = [node for node in path if step.varies(node) and node is not top and (is_inner(node) or node.is_source)]
    return ends if all(map(is_inner, ends)) and step.zs.isdisjoint(path) else []


def common_origin(nodes: list[Node], step: Step) -> list[Node]:
    """The last node that they are all copies of, as `w` is for `w.detach()` and `w - log_k`; or else themselves."""
    lines = [[node] for node in nodes]
    for line in lines:
        while [each.size for each in step.varying_inputs(line[-1])] == [line[0].size]:
            line += step.varying_inputs(line[-1])
    return in_order(set.intersection(*map(set, lines)))[-1:] or nodes


def measure_hinge(top: Node, inner: Node, step: Step) -> tuple[float, Hinge] | None:
    """The slope of a function that is a straight line but for a floor or a cap, and where those are; or None."""
    excerpt = Excerpt(step.replay, [(top, np.zeros(1, np.intp))], [inner], {})
    if len(excerpt.entries.get(inner, ())) != 1:
        return None
    now = step.replay.value(inner, {})

    def slopes(kls: Array) -> Array:
        (values,) = excerpt.values({inner: side * kls[:, None]})
        return np.diff(np.broadcast_to(values[:, 0], kls.shape)) / np.diff(side * kls)

    def bend(low: float, high: float) -> float:
        """Where the slope last changes between these values."""
        kls = np.linspace(low, high, 20_001)
        local = slopes(kls)
        return float(f"{kls[np.flatnonzero(~np.isclose(local, local[-1], 1e-3, 1e-9)).max(initial=0)]:.4g}")

    side = 1.0 if now.mean() >= 0 else -1.0  # the node may hold minus the KL
    if not slopes(KL_VALUES).any():  # or a sampled KL may happen to be negative
        side = -side
    coarse = slopes(KL_VALUES)
    if not coarse.any():
        return 0.0, Hinge(place=top.place)
    last = int(np.flatnonzero(coarse)[-1])
    is_capped = last < len(coarse) - 1
    slope = coarse[last - is_capped]
    is_straight = np.isclose(coarse, slope, rtol=1e-4, atol=0)
    straight = np.flatnonzero(is_straight)
    if len(straight) < 3 or straight[-1] < last - 1 or not np.isfinite(coarse).all():
        return None
    cap = bend(KL_VALUES[last], KL_VALUES[last + 2]) if is_capped else None
    first = int(np.flatnonzero(~is_straight[: straight[-1]]).max(initial=-1))
    floor = bend(KL_VALUES[first], KL_VALUES[first + 2]) if first >= 0 else None
    return float(slope), Hinge(floor, cap, cap is not None and bool((side * now > cap).all()), top.place)


def without_offsets(node: Node, step: Step) -> Node:
    """`kl` for `kl - floor`, so that the floor of `relu(kl - floor)` is found in the KL's own units."""
    is_offset = node.kind is Kind.ADD and len(node.inputs) <= 2
    varying = step.varying_inputs(node)
    return without_offsets(varying[0], step) if is_offset and [each.shape for each in varying] == [node.shape] else node
