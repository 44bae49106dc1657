"""Whether each row's code reaches only that row's scores."""

from contextlib import suppress
from enum import Enum, auto

import numpy as np

from refvae.layout import Array
from refvae.measuring.step.pieces import Piece
from refvae.recording.graph import DRAWS, Kind, Node, following, history, in_order, since_layers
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
        has_one_moving_input = len(node.inputs) > 1 and len(set(node.inputs) & moving) == 1
        return has_one_moving_input and not has_weights and "norm" not in node.name
    if node.kind is Kind.PICK:
        return node.size != node.inputs[0].size and node.inputs[0] in moving and node.inputs[0].live
    return node.axes is None and node.kind not in (Kind.MOVE, *DRAWS)


def _changed(before: Array, after: Array) -> Array:
    change = np.nan_to_num(np.abs(after - before))
    return np.asarray(change > 1e-4 * change.max())


class Way(Enum):
    """How a piece's rows can be shown to stay apart."""

    PLAIN = auto()  # every operation keeps them on the first axis
    BY_TRIAL = auto()  # the networks are run again
    NONE = auto()  # the networks are too large for that, or may mix the rows on purpose


def _heads_of(piece: Piece) -> list[Node]:
    return in_order(piece.step.heads & following([piece.batch], piece.step.nodes))


def way_to_check(piece: Piece) -> Way:
    step = piece.step
    batch = piece.batch
    if not _heads_of(piece) or len(batch.shape) < 2 or batch.shape[0] < 2:
        return Way.PLAIN
    before_terms = history(piece.first)
    moving = following([batch], before_terms)
    arrays = [node for node in moving - {batch} if node.size > 1 and node.kind not in DRAWS]
    if all(_keeps_rows(node, moving, batch.shape[0]) for node in arrays):
        return Way.PLAIN
    decoding = following(step.heads, before_terms)
    after_the_draw = decoding - {*since_layers(step.zs), *piece.picks}
    is_too_large = sum(layer.size for layer in step.layers) > LARGEST_NETWORKS
    if is_too_large or any(_may_mix_on_purpose(node, decoding) for node in after_the_draw):
        return Way.NONE
    return Way.BY_TRIAL


def mixed_rows(piece: Piece) -> tuple[int, int] | None:
    """A row whose code changes the score of another row, and that other; None if none is found."""
    if way_to_check(piece) is not Way.BY_TRIAL:
        return None
    axes = [axis for axis in (0, 1) if piece.batch.shape[axis] > 1]
    with suppress(NotReplayable):
        mixed = [_other_row(axis, piece, *found) for axis in axes if (found := _reached_by_one_code(axis, piece))]
        return mixed[0] if mixed and None not in mixed else None
    return None


def _reached_by_one_code(axis: int, piece: Piece) -> tuple[int, Array] | None:
    """A row, and the cells that its code changes; None if this axis of the batch does not hold the rows.

    One row of the batch is changed, to see which entries of the heads are its own. Then only those are changed.
    Statistics of the whole batch are kept out of it.
    """
    replay = piece.step.replay
    batch = piece.batch
    data = replay.recorded(batch)
    rows = data.shape[axis]
    heads = _heads_of(piece)
    moving = following([batch], history(piece.first))
    over_rows = [node for node in moving if node.live and 0 in (node.axes or ()) and node not in piece.path]
    statistics = [node for node in over_rows if node.size < node.inputs[0].size and node.inputs[0].shape[0] % rows == 0]
    replay.keep(statistics)
    held: Point = {node: replay.recorded(node) for node in statistics}
    batch_norms = frozenset(node for node in moving if node.is_batch_norm)

    def run(outputs: list[Node], at: Point) -> Array:
        return flat(replay.values(outputs, held | at, widen=False, runs_layers=True, skipped=batch_norms))

    def with_row(row: int) -> Array:
        """The batch with this row made of its neighbour's entries, or of its own in reverse."""
        other = np.moveaxis(data.copy(), axis, 0)
        neighbour = other[row - 1]
        other[row] = neighbour if (neighbour != other[row]).any() else np.flip(neighbour)
        return np.moveaxis(other, 0, axis)

    encoded = run(heads, {batch: data})
    for row in (1, 0):  # the second only if the first row's code reaches nothing
        own_heads = _changed(encoded, run(heads, {batch: with_row(row)}))
        if not 0 < own_heads.mean() <= 1.001 / rows:
            return None
        reached = _changed(*(run([piece.first], unflat(each, heads)) for each in (encoded, encoded + own_heads / 2)))
        if reached.any():
            break
    return row, reached


def _other_row(axis: int, piece: Piece, row: int, reached: Array) -> tuple[int, int] | None:
    """This row, and another whose data lies in some of the cells that were reached; or None."""
    replay = piece.step.replay
    data = replay.recorded(piece.batch)
    rows = np.moveaxis(np.arange(data.shape[axis]).reshape(-1, *[1] * (data.ndim - 1)), 0, axis)
    values = np.nanmin(data), np.nanmax(data), np.sort(data, None)[data.size // 2]
    outputs = {node: each.astype("float32") for node, each in piece.step.fresh(piece.outputs, 0.1, 0.9).items()}
    scores = replay.value(piece.first, outputs | {piece.batch: data}, widen=False)

    def without(cells: Array, row: int) -> Array:
        """Those of the cells that stay as they are when this row's entries take other values that the data has."""
        for value in values:
            if cells.any():
                at = outputs | {piece.batch: np.where(rows == row, value, data)}
                cells = cells & (np.nan_to_num(replay.value(piece.first, at, widen=False) - scores).ravel() == 0)
        return cells

    strays = without(reached, row)
    others = (other for other in range(min(rows.size, 64)) if (without(strays, other) != strays).any())
    return next(((row, other) for other in others), None)
