"""Where a loss that is not finite first stopped being so."""

from typing import Literal

import numpy as np

from refvae.judging.measurements import NotFinite
from refvae.measuring.step.step import Step
from refvae.recording.entries import broadcast_index
from refvae.recording.graph import Kind, Node, following, history


def _badness(node: Node, step: Step) -> int:
    """2 if it holds a NaN, 1 if an infinity, and otherwise 0. An infinite constant, as in a mask, is meant."""
    if not node.floating:
        return 0
    values = step.replay.recorded(node)
    is_meant = not node.live and not step.data.get(node)
    return 2 if np.isnan(values).any() else int(np.isinf(values).any() and not is_meant)


def _part_of(node: Node, step: Step) -> Literal["sample", "likelihood", "kl"]:
    if node in history(*step.zs):
        return "sample"
    later_layers = following([node], step.nodes).intersection(step.layers)
    is_decoders = not step.after_latents.isdisjoint({node, *later_layers})
    reads_heads = node in step.reads and step.reads_heads(node)
    return "likelihood" if (is_decoders or not node.live) and not reads_heads else "kl"


def find_not_finite(step: Step) -> NotFinite:
    """Go back from the loss, each time to an input that is not finite either, until there is none."""
    step.replay.keep(node for node in step.nodes if node.floating)
    reader = node = step.loss
    while bad := [each for each in node.inputs if _badness(each, step)]:
        reader, node = node, max(bad, key=lambda each: _badness(each, step))
        reader = reader if reader.place else node
    values = step.replay.recorded(node)
    entry = int(np.argmax(np.isnan(values) if np.isnan(values).any() else np.isinf(values)))
    index = tuple(int(i) for i in np.unravel_index(entry, node.shape))

    part = _part_of(node, step)
    if node.kind is Kind.PARAMETER or (node.kind is Kind.CONSTANT and node.could_be_weights):
        return NotFinite(part, "parameter", node.name, index, values.flat[entry], (), reader.place)
    if not node.inputs:
        return NotFinite(part, "data", "", index, values.flat[entry], (), reader.place)
    inputs = [each for each in node.inputs if each.floating] if node.is_entrywise else []
    entries = [broadcast_index(np.array([entry]), node.shape, each.shape) for each in inputs]
    operands = tuple(array.item() for array in map(step.replay.recorded, inputs, entries))
    is_pooled = node in step.reads and step.is_mixed(node) and operands == (0,)
    return NotFinite(part, "bound" if is_pooled else "operation", "", (), values.flat[entry], operands, node.place)
