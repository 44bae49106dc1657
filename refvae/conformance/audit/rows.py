"""Whether each row's likelihood reads only that row."""

import numpy as np

from refvae.conformance.audit.graph import Kind, Node, between_layers, following, history
from refvae.conformance.audit.pieces import Piece
from refvae.conformance.audit.replay import Point, Unmodelled
from refvae.conformance.audit.step import Step
from refvae.layout import Array


def batch_of(x: Node, step: Step) -> Node:
    """The array that x is a rearrangement of; no earlier than the one that the encoder was given."""
    while x.kind in (Kind.MOVE, Kind.PICK) and x not in step.before_layers:
        earlier = [node for node in (x.inputs[:1] if x.kind is Kind.PICK else x.inputs) if step.data.get(node)]
        if len(earlier) != 1 or not earlier[0].shape:
            break
        x = earlier[0]
    return x


def _changed(step: Step, nodes: list[Node], at: Point, moved: Node, where: tuple[object, ...]) -> Array:
    """Which entries of these nodes, all of one shape, change when a part of one array does."""
    other = at[moved].copy()
    other[where] *= 0.8  # type: ignore[index]
    before, after = (np.array(step.replay.values(nodes, point)) for point in (at, at | {moved: other}))
    changed: Array = (np.abs(after - before) > 1e-9 * np.abs(before)).any(0)
    return changed


def _decoder_rows(step: Step, output: Node, batch: Node, row: int) -> Array | None:
    """The rows of a decoder's output that stem from this row of the batch, if the networks surely keep their order."""
    rows, before = batch.shape[0], history(output)
    is_reordered = any(node.kind is Kind.PICK for node in following([batch], before) - {batch})
    if len(step.zs) != 1 or is_reordered or batch not in before or output.shape[1:-1][:1] == output.shape[:1]:
        return None
    z = step.zs[0]
    readers = [
        each for node in before if node.kind is Kind.LAYER for each in node.inputs if z in between_layers([each])
    ]
    heads = [head for head in step.heads if head.kind is Kind.LAYER and head.shape[:1] == (rows,)]
    if (
        not readers
        or not heads
        or readers[0].shape[:1] != output.shape[:1]
        or (readers[0].shape[1:-1][:1] == (rows,) and readers[0].shape[0] == rows)
    ):
        return None
    at = step.replay.probe(step.heads, 0.2, 0.9)
    changed = _changed(step, readers[:1], at, heads[0], (row,)).reshape(output.shape[0], -1).any(1)
    return np.flatnonzero(changed) if changed.sum() * rows == output.shape[0] else None


def mixed_rows(piece: Piece, step: Step) -> str | None:
    """What is mixed up, if anything is."""
    batch = batch_of(piece.target.x, step)
    rows = batch.shape[0] if batch.shape else 1
    has_rows = any(size % rows == 0 for z in step.zs for size in z.shape[:-1] or z.shape)
    is_normalised = any(node.kind is Kind.ROOT and node.live for node in between_layers(piece.terms, step.zs))
    outputs = [node for node in piece.outputs if node.kind is Kind.LAYER and node in step.after_samples]
    if rows < 2 or not has_rows or not outputs or batch.dtype in ("bool", "uint8", "int8"):
        return None
    numbers = np.arange(rows).reshape(rows, *[1] * (len(batch.shape) - 1))
    try:
        row_of_cell = piece.aligned(step.replay.value(piece.target.x, {batch: numbers}))
    except Unmodelled:
        return None
    output = max(outputs, key=lambda node: node.size)
    at = {node: piece.probes.points[1][node] for node in piece.outputs}
    first = (0,) * len(output.shape)
    scored = np.unique(row_of_cell[_changed(step, piece.terms, at, output, first)])
    if len(scored) > 1:
        if is_normalised or (output.shape[0] < rows and output.size < piece.target.x.size):
            return None  # a batch norm written out, or an output that all rows share
        return f"one output of the decoder enters the terms of {len(scored)} rows; check the shapes, and each axis"
    for row in range(2):
        own = _decoder_rows(step, output, batch, row)
        if own is not None:
            scored = np.unique(row_of_cell[_changed(step, piece.terms, at, output, (own,))])
            if others := [int(other) for other in scored if other != row]:
                return f"what is decoded for row {row} is scored against the data of row {others[0]}"
    return None
