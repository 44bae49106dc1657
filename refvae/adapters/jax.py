"""A JAX function of a parameter tree, as a candidate."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from refvae.adapters.names import Mapped, Names
from refvae.adapters.noise import both_laws, shaped
from refvae.layout import Array, Arrays
from refvae.measuring.port.candidate import Adapted, takes_weights
from refvae.procedure.model import Model
from refvae.recording.graph import Kind, Node, history
from refvae.recording.replay import Flow, Point, Replay, unflat

if TYPE_CHECKING:
    from refvae.recording.jax.recorder import Traced


def _answers(draws: list[Node], noise: dict[Kind, Array], rng: np.random.Generator) -> tuple[Point, list[Node]]:
    """A value for each draw, and those draws that got the reference's noise. Any other stays random."""
    point: Point = {}
    answered: list[Node] = []
    for draw in draws:
        eps = shaped(noise[draw.kind], draw.shape, len(answered))
        if eps is None:
            point[draw] = rng.random(draw.shape)
        else:
            point[draw] = eps
            answered.append(draw)
    return point, answered


def from_jax(loss: Callable[..., Any], tree: Any, model: Model, names: Names) -> Adapted:
    """`loss(tree, x, key)` gives a scalar. It is traced as for `audit`, and replayed with the reference's noise."""
    import jax

    from refvae.recording.jax.operations import Jax
    from refvae.recording.jax.recorder import trace

    own = {}  # the shape and type of each array in the tree, by its path
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array | np.ndarray):
            own[jax.tree_util.keystr(path, simple=True, separator=".")] = jax.typeof(leaf)
    floats = {path: like for path, like in own.items() if jax.numpy.issubdtype(like.dtype, jax.numpy.floating)}
    mapped = Mapped(model, names, {path: like.shape for path, like in floats.items()}, in_out=True)
    dtype = floats[next(iter(mapped.groups))].dtype
    replay = Replay(Jax())
    rng = np.random.default_rng(0)
    traces: dict[tuple[int, ...], Traced] = {}  # by the shape of x
    last_answered: list[Node] = []  # of the latest run alone, since a state that is held outside may move on

    def positional(tree: Any, x: Any, key: Any, weights: Any = None) -> Any:
        if weights is None:
            return loss(tree, x, key)
        return loss(tree, x, key, weights=weights)

    def run(params: Arrays, x: Array, eps: Array, **weights: Array) -> tuple[Any, Arrays]:
        data = [x, *weights.values()]
        if x.shape not in traces:
            x_like, *weights_like = (jax.numpy.asarray(array, dtype) for array in data)
            arguments = (tree, x_like, jax.random.PRNGKey(0), *weights_like)
            traces[x.shape] = trace(positional, arguments, keeps_networks=True)
        traced = traces[x.shape]
        by_path = dict(zip(own, traced.arguments, strict=False))
        x_node, _, *weight_nodes = traced.arguments[len(own) :]
        parameters = [by_path[path] for path in mapped.groups]

        draws = [node for node in history(traced.value) if node.kind in (Kind.NORMAL, Kind.UNIFORM)]
        at, answered = _answers(draws, both_laws(model, eps), rng)
        last_answered[:] = answered
        at.update(zip([x_node, *weight_nodes], data, strict=True))
        at.update(zip(parameters, mapped.theirs(params).values(), strict=True))

        value, gradient = replay.evaluate({traced.value: 1.0}, at, parameters, flow=Flow.OWN, widen=False)
        by_node = unflat(gradient, parameters)
        return value, mapped.ours({path: by_node[by_path[path]] for path in mapped.groups})

    def reuses_noise() -> bool:
        return any(draw.fixed_seed for draw in last_answered)

    return Adapted(run, takes_weights(loss), reuses_noise)
