"""A recorded step, with what each of its nodes depends on."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refvae.measuring.step.latents import find_latents, find_other_latents
from refvae.recording.graph import (
    DRAWS,
    LEARNED,
    Kind,
    Node,
    Recording,
    following,
    history,
    in_order,
    learned_inputs,
    since_layers,
)
from refvae.recording.replay import Flow, Point, Replay


class Reads(NamedTuple):
    """What a node is a function of, with the networks cut out and the latents taken as given."""

    learned: frozenset[Node] = frozenset()  # layers' outputs and parameters
    latents: frozenset[Node] = frozenset()
    noise: frozenset[Node] = frozenset()  # not by way of a latent
    data: frozenset[Node] = frozenset()
    scored: int = 0  # the size of the largest array of data that it compares a decoder's output with


def distinct_size(node: Node) -> int:
    """How many entries it has before they are repeated, as by `expand`."""
    size = node.size
    while node.kind is Kind.MOVE and len(set(node.operands)) == 1:
        node = node.operands[0]
        size = min(size, node.size)
    return size


def has_half_precision(nodes: Iterable[Node]) -> bool:
    return any(node.live and node.dtype in ("float16", "bfloat16") for node in since_layers(nodes))


class Step:
    """The *heads* are the encoder's outputs that the latents are made of; a *decoder* is a layer after a latent."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.replay = Replay(recording.framework)
        self.rng = np.random.default_rng(0)
        self.loss = recording.loss
        self.nodes = history(self.loss)
        self.replay.keep([self.loss, *learned_inputs([self.loss]), *(node for node in self.nodes if not node.live)])
        self.layers = [node for node in self.nodes if node.kind is Kind.LAYER]
        self.latents = find_latents(self.loss, self.replay)
        self.other_latents = find_other_latents(self.loss)
        self.zs = {latent.z for latent in self.latents}
        self.noise = {node for latent in self.latents for node in (*latent.draws, *latent.noise)}
        self.heads = set(learned_inputs(self.zs))  # the layers' outputs and parameters that the latents are made of
        self.after_latents = following([*self.zs, *self.other_latents], self.nodes)
        self._decoders = self._find_decoders()
        self.is_evaluation = not self.loss.trains
        self.unhooked = Flow.TRUE if self.is_evaluation else Flow.UNHOOKED  # an evaluation has no gradient of its own

    def _find_decoders(self) -> set[Node]:
        """The layers that are given a latent; or the heads, if that makes a larger one; or else all of them."""
        of_latents = self.after_latents.intersection(self.layers)
        of_heads = following(self.heads, self.nodes).intersection(self.layers) - self.heads
        choices = [layers for layers in (of_latents, of_latents | of_heads) if layers]
        return max(choices, key=lambda layers: max(layer.size for layer in layers), default=set(self.layers))

    @cached_property
    def encoded(self) -> set[Node]:
        """All that the encoder was given; if the heads read no data, all that any network was."""
        before_heads = set(history(*self.heads))
        return before_heads if any(map(self.data.get, before_heads)) else set(history(*self.layers))

    @cached_property
    def data(self) -> dict[Node, frozenset[Node]]:
        """For each node that nothing learned leads to, the arrays of data that it was made from.

        Data comes from outside, or is put together or drawn before any layer runs. Later draws are dropout and its kin.
        """
        start = self.layers[0].order if self.layers else 0
        found: dict[Node, frozenset[Node]] = {}
        for node in self.nodes:
            if node.live:
                continue
            found[node] = frozenset().union(*(found.get(argument, ()) for argument in node.inputs))
            is_made = node.kind in DRAWS or (node.kind is Kind.MOVE and len(node.inputs) > 1)
            is_origin = node.kind is Kind.GIVEN or (is_made and node.order < start and not found[node])
            if node in self.noise or node.dtype.startswith(("key", "uint32")):
                found[node] = frozenset()
            elif is_origin and node.size > 1:
                found[node] = frozenset([node])
        return found

    @cached_property
    def reads(self) -> dict[Node, Reads]:
        found: dict[Node, Reads] = {}
        for node in since_layers([self.loss]):
            if node in self.zs:
                found[node] = Reads(latents=frozenset([node]))
            elif node.kind in LEARNED:
                found[node] = Reads(learned=frozenset([node]))
            elif node in self.noise:
                found[node] = Reads(noise=frozenset([node]))
            elif node.is_source:
                found[node] = Reads(data=self.data[node])
            else:
                found[node] = self.joined(node, [found[argument] for argument in node.inputs])
        return found

    def joined(self, node: Node, inputs: list[Reads]) -> Reads:
        """What a node reads, given what its inputs do."""
        *sets, sizes_scored = zip(*inputs, Reads(data=self.data.get(node, frozenset())), strict=True)
        learned, latents, noise, data = (frozenset().union(*each) for each in sets)
        reads = Reads(learned, latents, noise, data, max(sizes_scored))
        if reads.noise or not self.heads.isdisjoint(reads.learned):
            return reads
        compared = self.data_among(node.inputs)
        if not reads.learned & self._decoders:  # a decoder without weights scores what the encoder was given
            compared = [each for each in compared if latents and self.data[each] & self.encoded and each.floating]
        sizes = [1 if each.dtype == "bool" else distinct_size(each) for each in compared]  # a mask hardly counts
        return reads._replace(scored=max([reads.scored, *sizes]))

    def data_among(self, nodes: Iterable[Node]) -> list[Node]:
        """Those that are made from data, and from nothing learned."""
        return [node for node in nodes if self.data.get(node)]

    def varies(self, node: Node) -> bool:
        """Whether it changes with the parameters or with the latents' noise."""
        return node.live or bool(self.reads[node].noise)

    def varying_inputs(self, node: Node) -> list[Node]:
        return [each for each in node.inputs if self.varies(each)]

    def reads_heads(self, node: Node) -> bool:
        """Whether it reads the heads or the noise directly, as a KL or log q does."""
        return bool(self.reads[node].noise or self.reads[node].learned & self.heads)

    def is_mixed(self, node: Node) -> bool:
        """Whether it holds both a likelihood and a KL."""
        return bool(self.reads[node].scored) and self.reads_heads(node)

    def reads_a_decoder(self, node: Node) -> bool:
        """Whether it reads the output of a network that was given a latent; of any network, if none was."""
        return not self._decoders.isdisjoint(self.reads[node].learned - self.heads)

    def outputs(self, nodes: Iterable[Node]) -> list[Node]:
        """The layers' outputs, parameters and latents that these nodes read."""
        return in_order(each for node in nodes for each in self.reads[node].learned | self.reads[node].latents)

    def fresh(self, nodes: Iterable[Node], low: float, high: float) -> Point:
        """Random values for these nodes, as `moved` makes them."""
        return {node: self.moved(node, self.rng.uniform(low, high, node.shape)) for node in nodes}

    def moved(self, node: Node, amounts: np.ndarray, entries: np.ndarray | None = None) -> np.ndarray:
        """A layer's output becomes these amounts. A parameter may be a variance, so it keeps its sign."""
        if node.kind is not Kind.PARAMETER:
            return amounts
        own = self.replay.recorded(node, entries)
        return np.asarray(np.where(own == 0, amounts / 2, own * np.exp(np.clip(amounts, -12, 12) / 2)))


def layer_name(node: Node) -> str:
    """What the user calls a layer or a parameter."""
    name = node.name
    if node.kind is Kind.LAYER:
        name, _, _ = name.rpartition(".")  # without the ".weight"
    return name if name and not name.isdigit() else "output"
