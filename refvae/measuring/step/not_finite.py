"""Where a loss that is not finite first stopped being so."""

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

    is_decoders = (
        not step.after_latents.isdisjoint(following([node], step.nodes) & set(step.layers))
        or node in step.after_latents
    )
    if node in history(*step.zs):
        part = "sample"
    else:
        part = (
            "likelihood"
            if (is_decoders or not node.live) and not (node in step.reads and step.reads_heads(node))
            else "kl"
        )
    if node.kind is Kind.PARAMETER or (node.kind is Kind.CONSTANT and node.could_be_weights):
        return NotFinite(part, "parameter", node.name, index, values.flat[entry], (), reader.place)
    if not node.inputs:
        return NotFinite(part, "data", "", index, values.flat[entry], (), reader.place)
    inputs = [each for each in node.inputs if each.floating] if node.is_entrywise else []
    operands = [
        step.replay.recorded(each, broadcast_index(np.array([entry]), node.shape, each.shape)) for each in inputs
    ]
    is_pooled = node in step.reads and step.reads[node].scored and step.reads_heads(node) and operands == [0]
    return NotFinite(
        part,
        "bound" if is_pooled else "operation",
        "",
        (),
        values.flat[entry],
        tuple(each.item() for each in operands),
        node.place,
    )
