"""The likelihood's terms, sorted into pieces that each score one array of data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from refvae.layout import Array
from refvae.measuring.step.roles import Roles, connected
from refvae.measuring.step.step import Step, distinct_size
from refvae.measuring.step.terms import Term
from refvae.recording.entries import is_moved
from refvae.recording.graph import Kind, Node, following, history, in_order, since_layers, walk


def forms_of(node: Node, step: Step) -> list[Node]:
    """The array of data, and those that it is made from entry by entry: `x` for `(x.view(-1) + 1) / 2`."""

    def stops(each: Node) -> bool:
        return each.is_source or not (each.is_entrywise or is_moved(each))

    moved = walk([node], stops)
    indices = {each for node in moved for each in node.inputs if each not in node.operands}
    earlier = walk([node], lambda each: stops(each) or each in indices)
    return step.data_among(each for each in earlier if each not in indices)


@dataclass(frozen=True)
class Piece:
    """Terms that add up to one density. A *cell* is their sum at one entry of the first."""

    step: Step
    terms: tuple[Term, ...]  # of one size; they read the data
    normalisers: tuple[Term, ...] = ()  # they read the same outputs and no data, as log σ does
    share: float = 1.0  # of the normalisers' weight, which several pieces may have between them
    undoes_changes: bool = False  # x is varied in its first form, and not as the `x**2` that the terms read
    holds_masks: bool = False  # `x != 0` keeps its recorded value when x is varied

    @property
    def first(self) -> Node:
        return self.terms[0].node

    @property
    def weight(self) -> Array:
        """Of each cell in the loss, without its sign."""
        return np.abs(self.terms[0].weight)

    @property
    def all_terms(self) -> list[Term]:
        return [*self.terms, *self.normalisers]

    @cached_property
    def path(self) -> list[Node]:
        return since_layers((term.node for term in self.terms), self.step.zs)

    @cached_property
    def picks(self) -> list[Node]:
        """The operations in which labels choose among the decoder's outputs, as in `log_p.gather(1, y)`."""
        picks = [node for node in self.path if node.kind is Kind.PICK and node.inputs[0].live]
        labelled = [node for node in picks if {each.dtype for each in self.step.data_among(node.inputs[1:])} - {"bool"}]
        other_data = [each for each in self.joints if not any(each in node.inputs for node in picks) and each.floating]
        is_large = [distinct_size(each) >= self.first.size > 1 for each in other_data if not self._is_mask(each)]
        return [] if any(is_large) else labelled

    @property
    def has_one_class(self) -> bool:
        """Whether a label picks from a single class, so that nothing is scored."""
        return any(pick.size == pick.inputs[0].size and 1 in pick.inputs[0].shape[1:] for pick in self.picks)

    @cached_property
    def joints(self) -> list[Node]:
        """The arrays of data that meet something learned."""
        computed = [node for node in self.path if node.live and not node.is_source]
        return in_order(self.step.data_among(each for node in computed for each in node.inputs))

    def _is_mask(self, joint: Node) -> bool:
        """Whether it is made of comparisons alone."""
        ends = walk([joint], lambda node: node.dtype == "bool" or node.is_source or not self.step.data.get(node))
        return all(node.dtype == "bool" for node in self.step.data_among(ends) if node.is_source)

    @cached_property
    def _main_joint(self) -> Node:
        """The likeliest to be the data: large, no mask, and like what the encoder was given."""
        labels = self.step.data_among(each for node in self.picks for each in node.inputs[1:])

        def rank(joint: Node) -> tuple[bool, bool, int]:
            is_encoded = not self.step.encoded.isdisjoint(self.step.data[joint])
            return not self._is_mask(joint), is_encoded, distinct_size(joint)

        return max(labels or self.joints, key=rank)

    @cached_property
    def batch(self) -> Node:
        """The data in the last form that it shares with the encoder's input; or else in its first."""
        forms = forms_of(self._main_joint, self.step)
        shared = [node for node in forms if node in self.step.encoded and node.dtype != "bool"]
        if not shared:
            return max(forms, key=lambda node: node.size)
        whole = min(self.first.size, distinct_size(self._main_joint))
        return max(shared, key=lambda node: (node.size >= whole, node.order))

    @cached_property
    def _uses(self) -> list[Node]:
        """The joints that are forms of the batch."""
        own = set(forms_of(self.batch, self.step))
        forms = {joint: forms_of(joint, self.step) for joint in self.joints}
        related = [joint for joint in self.joints if not own.isdisjoint(forms[joint])]
        of_the_batch = {self._main_joint, *(joint for joint in related if self.batch in forms[joint])}
        return [joint for joint in related if joint in of_the_batch or self._is_mask(joint)]

    @property
    def scores_a_mask(self) -> bool:
        return self._is_mask(self._main_joint)

    @property
    def masks(self) -> list[Node]:
        """The uses of the data that are made of comparisons, if it has others."""
        return [] if self.scores_a_mask else [joint for joint in self._uses if self._is_mask(joint)]

    @cached_property
    def x(self) -> Node:
        """The last array that all the uses of the data come from: `x` for `x * log_p + (1 - x) * log_q`."""
        if self.undoes_changes:
            return self.identity
        uses = [joint for joint in self._uses if not (self.holds_masks and joint in self.masks)]
        common = set.intersection(*(set(forms_of(joint, self.step)) for joint in uses))
        return in_order(common)[-1] if common else self._main_joint

    @property
    def outputs(self) -> list[Node]:
        return self.step.outputs(term.node for term in self.all_terms)

    @cached_property
    def latents(self) -> frozenset[Node]:
        """Those that it is decoded from."""
        return frozenset(self.step.zs.intersection(history(self.first)))

    @cached_property
    def identity(self) -> Node:
        """The same node for `x` and `1 - x`, and another for `x[:, :5]`."""
        x = self._main_joint
        while len(earlier := self.step.data_among(x.operands)) == 1:
            if not (x.is_entrywise or x.is_reshape or (x.kind is Kind.MOVE and x.size >= earlier[0].size)):
                break
            x = earlier[0]
        return x

    @cached_property
    def coverage(self) -> object:
        """The same for two pieces that score the same entries of the data."""
        counting = self.terms[0].weight != 0
        return self.identity, None if counting.all() else hash(counting.tobytes())

    def is_a_label_of(self, other: "Piece") -> bool:
        """Whether it scores one class a row, as a classifier does, in a small array of its own beside the other's."""
        is_apart = self.step.data[self.x].isdisjoint(self.step.data[other.x])
        axes = len([size for size in self.first.shape if size > 1])
        return is_apart and self.batch.size * 4 <= other.batch.size and axes <= (1 if self.picks else 2)


def find_pieces(roles: Roles, step: Step) -> list[Piece]:
    """Terms go together if they score the same cells, and share a sum or the decoder's outputs. The heaviest first."""
    alike: dict[object, list[Term]] = {}
    for alone in (Piece(step, (term,)) for term in roles.scoring):
        if alone.joints and not alone.has_one_class:
            cells = (alone.coverage, alone.latents, alone.first.size, bool(alone.picks))
            alike.setdefault(cells, []).extend(alone.terms)
    pieces = []
    for waiting in alike.values():
        while waiting:
            seeds = [term for term in waiting if term.statement and term.statement is waiting[0].statement]
            seeds = seeds or waiting[:1]
            linked = connected(seeds, [*waiting, *roles.rest], step)
            terms = [term for term in waiting if term in seeds or term in linked]
            waiting = [term for term in waiting if term not in terms]
            pieces.append(Piece(step, tuple(sorted(terms, key=lambda term: -abs(term.weight.mean())))))
    return sorted(pieces, key=lambda piece: -abs(piece.terms[0].weight.mean()) * piece.first.size)


def modelled(pieces: list[Piece]) -> list[Piece]:
    """The pieces that score what the encoder reads. A loss on pooled pictures, or on labels, is a further term."""
    if not pieces:
        return []
    step = pieces[0].step
    direct = [piece for piece in pieces if piece.batch in step.encoded and not piece.scores_a_mask]
    from_encoded = [piece for piece in pieces if not step.encoded.isdisjoint(step.data[piece.x])]
    largest = max(piece.batch.size for piece in pieces)
    if direct and max(piece.batch.size for piece in direct) * 4 < largest and not set(direct) >= set(from_encoded):
        direct = []  # the encoder reads a label too, and the pictures are scored in another form
    if not direct:
        others = from_encoded or pieces
        size = max(distinct_size(piece.x) for piece in others)
        origins = next(step.data[piece.x] for piece in others if distinct_size(piece.x) == size)
        return [piece for piece in others if step.data[piece.x] & origins]
    scored = {piece.identity for piece in direct}
    covered = sum(node.size for node in scored)
    is_whole = covered >= max(piece.batch.size for piece in direct)
    one_hot_columns = [piece for piece in from_encoded if piece.picks and not is_whole]
    return [piece for piece in pieces if piece in direct or piece in one_hot_columns]


def _normalisers(piece: Piece, spare: list[Term]) -> tuple[Term, ...]:
    step = piece.step
    outputs = set(piece.outputs)
    reads_x = following([piece.x], since_layers(term.node for term in spare))
    linked = [term for term in connected(piece.terms, spare, step) if outputs.issuperset(step.outputs([term.node]))]
    linked = [term for term in linked if not Piece(step, (term,)).has_one_class]
    return tuple(term for term in linked if term.node not in reads_x or step.reads[term.node].scored < piece.first.size)


def with_normalisers(pieces: list[Piece], spare: list[Term]) -> Iterator[Piece]:
    """Each piece with the `spare` terms that read its outputs alone. Pieces share such a term by their weights."""
    own = [set(_normalisers(piece, spare)) for piece in pieces]
    for term in set().union(*own):  # `log(sigma[3])` belongs to the piece that reads that very `sigma[3]`
        computed = {node for node in since_layers([term.node]) if node.live and not node.is_source}
        overlaps = [len(computed.intersection(piece.path)) for piece in pieces]
        for terms, overlap in zip(own, overlaps, strict=True):
            if term.node.size == 1 and overlap == 0 < max(overlaps):
                terms.discard(term)
    totals = [abs(piece.terms[0].weight.mean()) * piece.first.size for piece in pieces]
    for piece, total, terms in zip(pieces, totals, own, strict=True):
        of_sharers = sum(each for each, other in zip(totals, own, strict=True) if other is terms or terms & other)
        yield replace(piece, normalisers=tuple(term for term in spare if term in terms), share=total / of_sharers)


def variants(piece: Piece) -> Iterator[Piece]:
    """The piece as it is, with its masks held, and with its data as it came; then without some normalisers too.

    A term that was taken for a normaliser may be a further term, such as a penalty on the outputs.
    """
    forms = [piece]
    if piece.masks:
        forms.append(replace(piece, holds_masks=True))
    if any(node.kind is not Kind.MOVE for node in since_layers([piece.x], [piece.identity])[1:] if node.inputs):
        forms.append(replace(piece, undoes_changes=True))
    count = len(piece.normalisers)
    for kept in dict.fromkeys([count, count - 1 if 1 < count <= 4 else 0, 0]):
        for normalisers in combinations(piece.normalisers, kept):
            yield from (replace(form, normalisers=normalisers) for form in forms)
