"""Finding the latents: where noise meets the encoder's outputs. All of this is guessing, and is proved later."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refvae.recording.graph import DRAWS, Kind, Node, following, history, in_order, learned_inputs, since_layers
from refvae.recording.replay import Replay

SCALING = {Kind.PRODUCT, Kind.QUOTIENT, Kind.OTHER}


class Latent(NamedTuple):
    """A node z at which noise has been shifted by something learned, as in `mu + sigma * eps`."""

    z: Node
    draws: frozenset[Node]  # where the noise comes from: draws, or arrays from outside

    @property
    def is_drawn(self) -> bool:
        return all(draw.kind in DRAWS for draw in self.draws)

    @property
    def noise(self) -> list[Node]:
        """The nodes that stand for ε: `eps` in `sigma * (0.1 * eps)`, and `torch.erfinv(2 * u - 1)` as a whole."""
        path = since_layers([self.z])
        noisy = following(self.draws, path)
        entering = [each for node in path if node.live for each in node.inputs if each in noisy and not each.live]
        return in_order(_unscaled(node, noisy) for node in entering)


def _unscaled(node: Node, noisy: set[Node]) -> Node:
    """The normal draw, or the array from outside, that this node only rearranges and scales; or else the node."""
    earlier = node
    while earlier.kind in (Kind.MOVE, Kind.PRODUCT, Kind.QUOTIENT):
        arriving = [each for each in earlier.inputs if each in noisy]
        if len(arriving) != 1:
            break
        earlier = arriving[0]
    return earlier if earlier.kind in (Kind.NORMAL, Kind.GIVEN) else node


def _is_a_draw(node: Node) -> bool:
    return node.kind in (Kind.NORMAL, Kind.UNIFORM, Kind.DRAW) and node.floating and not node.live_inputs


def _meetings(nodes: list[Node], is_noise: Callable[[Node], bool]) -> list[Latent]:
    """Follow the noise forwards, to the first operation that adds something learned to it."""
    carried: dict[Node, frozenset[Node]] = {}
    data: set[Node] = set()  # what a layer reads as it is, such as noise that is added to the encoder's input
    found = []
    for node in nodes:
        arriving = [argument for argument in node.inputs if argument in carried]
        draws = frozenset().union(*(carried[argument] for argument in arriving))
        learned = [argument for argument in node.live_inputs if argument not in carried]
        is_added = node.kind is Kind.ADD and len(learned) >= 1
        is_fused = node.kind is Kind.OTHER and len(learned) >= 2  # μ + σ ε as one operation
        is_squared = node.kind is Kind.SQUARE or (node.kind is Kind.PRODUCT and len(set(arriving)) < len(arriving))
        if is_noise(node):
            carried[node] = frozenset([node])
        elif node.kind is Kind.LAYER:
            data.update(*(carried[argument] for argument in arriving if not argument.live))
        elif not arriving or not node.floating or is_squared or node.kind in DRAWS:
            continue
        elif is_added or is_fused:
            found.append(Latent(node, draws))
        else:
            carried[node] = draws
    return [Latent(z, draws - data) for z, draws in found if draws - data]


def has_learned_scale(latent: Latent) -> bool:
    """Whether the noise is multiplied by a layer's output on its way to z."""
    path = since_layers([latent.z])
    noisy = following(latent.draws, path)
    factors = [factor for node in noisy if node.kind in SCALING for factor in node.live_inputs if factor not in noisy]
    return any(node.kind is Kind.LAYER for node in learned_inputs(factors))


def _is_a_priors(latent: Latent) -> bool:
    """A network that is given no data is a prior, which may be rolled out on draws of its own."""
    before = history(latent.z)
    is_given_data = any(node.kind in (Kind.GIVEN, Kind.COIN, Kind.UNIFORM) for node in before)
    return not is_given_data and any(node.kind is Kind.LAYER for node in before)


def find_latents(loss: Node, replay: Replay) -> list[Latent]:
    """Noise that only perturbs a network, or that a term compares z with, is left out."""
    nodes = history(loss)
    decoded = set(history(*(node for node in nodes if node.kind is Kind.LAYER)))

    def may_be_drawn_outside(node: Node) -> bool:
        """By NumPy, say. Noise takes many values, where a mask or a stand-in for noise takes one or two."""
        if node.kind is not Kind.GIVEN or not node.floating or node.size == 1 or node.name:
            return False
        return len(np.unique(replay.recorded(node, slice(1000)))) > min(2, node.size - 1)

    candidates = [*_meetings(nodes, _is_a_draw), *_meetings(nodes, may_be_drawn_outside)]
    decoded_draws = {draw for z, draws in candidates if z in decoded for draw in draws}
    candidates = [latent for latent in candidates if latent.z in decoded or decoded_draws.isdisjoint(latent.draws)]
    read_by_loss = set(learned_inputs([loss], held={latent.z for latent in candidates if latent.z in decoded}))

    latents: list[Latent] = []
    for latent in candidates:
        earlier = {other.z for other in latents} - {latent.z}
        heads = set(learned_inputs([latent.z], held=earlier)) - earlier
        signs = [not heads.isdisjoint(read_by_loss), has_learned_scale(latent), latent.z in decoded]
        if latent.is_drawn:  # it has a term of its own, a learned scale, a decoder: any two will do
            is_latent = sum(signs) >= 2
        else:  # an array from outside is more often data than noise
            is_taken = any(not heads.isdisjoint(learned_inputs([other.z])) for other in latents if other.is_drawn)
            is_latent = all(signs[:2]) and (signs[2] or not latents) and not is_taken
        if is_latent and latent.z not in {other.z for other in latents}:
            latents.append(latent)
    posteriors = [latent for latent in latents if not _is_a_priors(latent)]
    return sorted(posteriors or latents, key=lambda latent: latent.z.order)


def find_other_latents(loss: Node) -> list[Node]:
    """Draws made straight from a learned law that the loss also reads: discrete latents, say, or a Gamma."""
    read_by_loss = set(learned_inputs([loss]))
    draws = [node for node in history(loss) if node.kind in DRAWS and node.live_inputs]
    return [draw for draw in draws if not read_by_loss.isdisjoint(learned_inputs(draw.live_inputs))]
