"""The likelihood's terms, sorted into pieces that each score one array of data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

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
    return [
        each
        for each in walk([node], lambda each: stops(each) or each in indices)
        if step.data.get(each) and each not in indices
    ]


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
    def all_terms(self) -> list[Term]:
        return [*self.terms, *self.normalisers]

    @cached_property
    def path(self) -> list[Node]:
        return since_layers((term.node for term in self.terms), self.step.zs)

    @cached_property
    def picks(self) -> list[Node]:
        """The operations in which labels choose among the decoder's outputs, as in `log_p.gather(1, y)`."""
        picks = [node for node in self.path if node.kind is Kind.PICK and node.inputs[0].live]
        labelled = [
            node for node in picks if any(self.step.data.get(each) for each in node.inputs[1:] if each.dtype != "bool")
        ]
        other_data = [each for each in self.joints if not any(each in node.inputs for node in picks) and each.floating]
        return (
            []
            if any(distinct_size(each) >= self.first.size > 1 and not self._is_mask(each) for each in other_data)
            else labelled
        )

    @cached_property
    def joints(self) -> list[Node]:
        """The arrays of data that meet something learned."""
        return in_order(
            each
            for node in self.path
            if node.live and not node.is_source
            for each in node.inputs
            if self.step.data.get(each)
        )

    def _is_mask(self, joint: Node) -> bool:
        """Whether it is made of comparisons alone."""
        ends = walk([joint], lambda node: node.dtype == "bool" or node.is_source or not self.step.data.get(node))
        return all(
            node.dtype == "bool"
            for node in ends
            if self.step.data.get(node) and (node.is_source or node.dtype == "bool")
        )

    @cached_property
    def _main_joint(self) -> Node:
        """The likeliest to be the data: large, no mask, and like what the encoder was given."""
        labels = [each for node in self.picks for each in node.inputs[1:] if self.step.data.get(each)]

        def rank(joint: Node) -> tuple[bool, bool, int]:
            is_encoded = not self.step.encoded.isdisjoint(self.step.data[joint])
            return not self._is_mask(joint), is_encoded, distinct_size(joint)

        return max(labels or self.joints, key=rank)

    @cached_property
    def batch(self) -> Node:
        """The data in the last form that it shares with the encoder's input; or else in its first."""
        forms = forms_of(self._main_joint, self.step)
        shared = [node for node in forms if node in self.step.encoded and node.dtype != "bool"]
        return (
            max(
                shared,
                key=lambda node: (node.size >= min(self.first.size, distinct_size(self._main_joint)), node.order),
            )
            if shared
            else max(forms, key=lambda node: node.size)
        )

    @property
    def is_encoded(self) -> bool:
        """Whether it scores the encoder's input itself, and not a summary or other data."""
        return self.batch in self.step.encoded

    @cached_property
    def _uses(self) -> list[Node]:
        own = set(forms_of(self.batch, self.step))
        return [
            joint
            for joint in self.joints
            if not own.isdisjoint(forms_of(joint, self.step))
            and (joint is self._main_joint or self.batch in forms_of(joint, self.step) or self._is_mask(joint))
        ]

    @property
    def masks(self) -> list[Node]:
        """The uses of the data that are made of comparisons, if it has others."""
        return [] if self._is_mask(self._main_joint) else [joint for joint in self._uses if self._is_mask(joint)]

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
        while len(earlier := [each for each in x.operands if self.step.data.get(each)]) == 1:
            if not (x.is_entrywise or x.is_reshape or (x.kind is Kind.MOVE and x.size >= earlier[0].size)):
                break
            x = earlier[0]
        return x

    @cached_property
    def coverage(self) -> object:
        """The same for two pieces that score the same entries of the data."""
        counting = self.terms[0].weight != 0
        return self.identity, None if counting.all() else hash(counting.tobytes())

    @property
    def is_a_label(self) -> bool:
        """Whether it scores one class a row, as a classifier does."""
        return len([size for size in self.first.shape if size > 1]) <= (1 if self.picks else 2)


def find_pieces(roles: Roles, step: Step) -> list[Piece]:
    """Terms go together if they score the same cells, and share a sum or the decoder's outputs. The heaviest first."""
    alike: dict[object, list[Term]] = {}
    for alone in (Piece(step, (term,)) for term in roles.scoring):
        if alone.joints:
            alike.setdefault((alone.coverage, alone.latents, alone.first.size, bool(alone.picks)), []).append(
                alone.terms[0]
            )
    pieces = []
    for waiting in alike.values():
        while waiting:
            seeds = [
                term
                for term in waiting
                if term is waiting[0] or (term.statement and term.statement is waiting[0].statement)
            ]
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
    direct = [piece for piece in pieces if piece.is_encoded and not piece._is_mask(piece._main_joint)]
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
    labels = [
        piece for piece in from_encoded if piece.picks and piece not in direct and not is_whole
    ]  # one-hot columns
    return [piece for piece in pieces if piece in direct or piece in labels]


def with_normalisers(pieces: list[Piece], spare: list[Term], step: Step) -> list[Piece]:
    """Each piece with the `spare` terms that read its outputs alone."""
    own = []
    for piece in pieces:
        outputs = set(piece.outputs)
        reads_x = following([piece.x], since_layers(term.node for term in spare))
        linked = connected(piece.terms, spare, step)
        own.append(
            tuple(
                term
                for term in linked
                if set(step.outputs([term.node])) <= outputs
                and (term.node not in reads_x or step.reads[term.node].scored < piece.first.size)
            )
        )
    totals = [abs(piece.terms[0].weight.mean()) * piece.first.size for piece in pieces]
    shares = []
    for total, terms in zip(totals, own, strict=True):
        shared = [term for term in terms if term.node.size == 1 or sum(term in other for other in own) > 1]
        shares.append(
            total
            / sum(each for each, other in zip(totals, own, strict=True) if other is terms or set(shared) & set(other))
        )
    return [
        replace(piece, normalisers=terms, share=share) for piece, terms, share in zip(pieces, own, shares, strict=True)
    ]


def variants(piece: Piece) -> Iterator[Piece]:
    """The piece as it is; with its masks held; with its data as it came; and without one normaliser or all, which might be further terms."""
    yield piece
    if piece.masks:
        yield replace(piece, holds_masks=True)
    if any(node.kind is not Kind.MOVE for node in since_layers([piece.x], [piece.identity])[1:] if node.inputs):
        yield replace(piece, undoes_changes=True)
    normalisers = piece.normalisers
    if 1 < len(normalisers) <= 4:
        yield from (
            replace(piece, normalisers=tuple(each for each in normalisers if each is not out)) for out in normalisers
        )
    if normalisers:
        yield replace(piece, normalisers=())
