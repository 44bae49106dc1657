"""Whether each row's code reaches only that row's scores."""

import numpy as np

from refvae.layout import Array
from refvae.measuring.step.pieces import Piece
from refvae.recording.graph import DRAWS, Kind, Node, following, history, in_order
from refvae.recording.replay import NotReplayable, Point, flat, unflat

LARGEST_NETWORKS = 2 * 10**7  # entries of all the layers' outputs, up to which the networks are run again


def _keeps_rows(node: Node, moving: set[Node], rows: int) -> bool:
    """Whether it plainly has the rows on its first axis, each made of its inputs' same row."""
    inputs = [each for each in node.inputs if each in moving]
    is_aligned = all(len(each.shape) == len(node.shape) for each in inputs) or not node.is_entrywise
    is_known = node.axes is not None or node.kind in (Kind.MOVE, Kind.LAYER)
    return node.shape[:1] == (rows,) and node.keeps_order and is_aligned and is_known and 0 not in (node.axes or ())


def _may_mix_on_purpose(node: Node, moving: set[Node]) -> bool:
    """As a graph's edges do, or a product of two activations; a layer has to have weights of its own."""
    if node.kind is Kind.LAYER:
        has_weights = any(each.kind in (Kind.PARAMETER, Kind.CONSTANT) for each in history(*set(node.inputs) - moving))
        return (
            not has_weights and "norm" not in node.name and len(node.inputs) > 1 and len(set(node.inputs) & moving) == 1
        )
    if node.kind is Kind.PICK:
        return node.size != node.inputs[0].size and node.inputs[0] in moving and node.inputs[0].live
    return node.axes is None and node.kind not in (Kind.MOVE, *DRAWS)


def _changed(before: Array, after: Array) -> Array:
    change = np.nan_to_num(np.abs(after - before))
    return np.asarray(change > 1e-4 * change.max())


def is_affordable(piece: Piece) -> bool:
    return sum(layer.size for layer in piece.step.layers) <= LARGEST_NETWORKS


def mixed_rows(piece: Piece) -> tuple[int, int] | None:
    """A row whose code changes the score of another row, and that other; None if none is found.

    One row of the batch is changed, to see which entries of the heads are its own. Then only those are changed.
    """
    step = piece.step
    batch = piece.batch
    heads = [head for head in in_order(step.heads) if head in following([batch], step.nodes)]
    before_terms = history(piece.first)
    moving = following([batch], before_terms)
    if not heads or len(batch.shape) < 2 or batch.shape[0] < 2:
        return None
    if all(
        _keeps_rows(node, moving, batch.shape[0])
        for node in moving - {batch}
        if node.size > 1 and node.kind not in DRAWS
    ):
        return None
    decoding = following(heads, before_terms)
    is_labels = set(piece.picks)
    if not is_affordable(piece) or any(
        _may_mix_on_purpose(node, decoding) for node in decoding - set(heads) - is_labels
    ):
        return None
    try:
        found = [_mixed_along(axis, piece, heads, moving) for axis in (0, 1) if batch.shape[axis] > 1]
    except NotReplayable:
        return None
    mixed = [each for each in found if each is not False]
    return mixed[0] if mixed and None not in mixed else None


def _mixed_along(axis: int, piece: Piece, heads: list[Node], moving: set[Node]) -> tuple[int, int] | bool | None:
    """False if this axis of the batch does not hold the rows. Statistics of the whole batch are kept out of it."""
    step = piece.step
    replay = step.replay
    batch = piece.batch
    data = replay.recorded(batch)
    rows = data.shape[axis]
    statistics = [
        node
        for node in moving
        if node.live
        and node.axes
        and 0 in node.axes
        and node.size < node.inputs[0].size
        and node.inputs[0].shape[0] % rows == 0
        and node not in piece.path
    ]
    replay.keep(statistics)
    held: Point = {node: replay.recorded(node) for node in statistics}
    options = {"widen": False, "runs_layers": True, "skipped": frozenset(node for node in moving if node.is_batch_norm)}

    def with_row(row: int) -> Array:
        """The batch with this row made of its entries in reverse, or of its neighbour's."""
        other = np.moveaxis(data.copy(), axis, 0)
        neighbour = other[row - 1]
        other[row] = neighbour if (neighbour != other[row]).any() else np.flip(neighbour)
        return np.moveaxis(other, 0, axis)

    encoded = flat(replay.values(heads, held | {batch: data}, **options))
    scores = replay.value(piece.first, held | unflat(encoded, heads), **options)
    for row in (1, 0):  # the second only if the first row's code reaches nothing
        own_heads = _changed(encoded, flat(replay.values(heads, held | {batch: with_row(row)}, **options)))
        if not 0 < own_heads.mean() <= 1.001 / rows:
            return False
        reached = _changed(scores, replay.value(piece.first, held | unflat(encoded + own_heads / 2, heads), **options))
        if reached.any():
            break

    at = step.fresh(piece.outputs, 0.1, 0.9)
    cells = replay.value(piece.first, at | {batch: data})

    def cells_of(row: int) -> Array:
        """Those that hold this row's data. Every entry of it is changed to another value that the data has."""
        low, high = np.nanmin(data), np.nanmax(data)
        is_own = np.moveaxis(np.arange(rows).reshape(-1, *[1] * (data.ndim - 1)), 0, axis) == row
        others = (np.where(is_own, value, data) for value in (low, high, np.sort(data, None)[data.size // 2]))
        return np.asarray(
            np.any([np.nan_to_num(replay.value(piece.first, at | {batch: each}) - cells) != 0 for each in others], 0)
        )

    strays = reached & ~cells_of(row)
    for other in range(min(rows, 64)) if strays.any() else ():
        if other != row and (strays & cells_of(other)).any():
            return row, other
    return None
