"""A loss as a weighted sum of terms.

`(error.sum() + 0.5 * (mu**2 + var - log_var - 1).sum()) / 8` has the terms `error`, `mu**2`, `var` and `log_var`, with
the weights 1/8, 1/16, 1/16 and −1/16, and a constant.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refvae.layout import Array
from refvae.measuring.step import linear
from refvae.measuring.step.step import Step, distinct_size
from refvae.measuring.step.wrappers import Wrapper, common_origin, measure_hinge, only_input_of, without_offsets
from refvae.recording.entries import is_moved
from refvae.recording.graph import Kind, Node, following, in_order, since_layers, walk
from refvae.recording.replay import Point, filled, weighted_sum
from refvae.support.place import Place


@dataclass(frozen=True, eq=False)
class Term:
    node: Node
    weight: Array  # in the loss, of each entry
    statement: Node | None = None  # the innermost sum over entries that it lies in
    wrappers: tuple[Wrapper, ...] = ()  # that it lies in, from the outside in
    factors: tuple[Node, ...] = ()  # learned numbers that multiply it, as 1 / exp(log_var) may multiply a whole error
    written: tuple[float, ...] = ()  # the plain numbers that multiply it
    is_masked: bool = False

    @property
    def site(self) -> Place | None:
        """Where it is summed. The turns of a loop have the same site."""
        return (self.statement or self.node).place


def weights_of(terms: Iterable[Term]) -> Point:
    weights: Point = {}
    for term in terms:
        weights[term.node] = weights.get(term.node, 0) + term.weight
    return weights


def place_of(terms: Iterable[Term]) -> Place | None:
    """The line that shows the most of these terms: that of the last."""
    return max((term.node for term in terms), key=lambda node: node.order).place


class WeightedSum:
    """The loss is Σ weight × term + constants, once each wrapper is replaced by its slope."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.terms: list[Term] = []
        self.constants: dict[Node, float] = {}  # by the node that adds each
        self.wrappers: list[Wrapper] = []
        self.chain: set[Node] = set()  # the nodes between the terms and the loss

        nodes = list(step.reads)
        self._readers: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._of_sampler = set(since_layers(step.zs))
        self._totals: set[Node] = set()  # sums over entries, and weighted sums of those
        self._pooled: set[Node] = set()  # they follow a function of the likelihood and the KL that is no sum
        for node in filter(step.varies, nodes):
            self._classify(node)
        self._waiting: dict[Node, dict[object, Term]] = {}
        self._pools: dict[Node, tuple[Wrapper, Term]] = {}
        self._hand(Term(step.loss, np.ones(())))
        for node in reversed(nodes):
            if node in self._pools:
                self._enter_pool(*self._pools[node])
            for term in self._waiting.pop(node, {}).values():
                self._split(term)
        self.terms.reverse()

    def _classify(self, node: Node) -> None:
        if node.is_source or node in self.step.zs:
            return
        for argument in node.inputs:
            self._readers[argument].append(node)
        is_linear = self._is_linear(node)
        follows_a_total = is_linear and not self._totals.isdisjoint(node.inputs)
        if node.kind is Kind.SUM or follows_a_total:
            self._totals.add(node)
        if not self._pooled.isdisjoint(node.inputs) or (self.step.is_mixed(node) and not is_linear):
            self._pooled.add(node)

    def _varying(self, node: Node) -> list[Node]:
        return list(dict.fromkeys(self.step.varying_inputs(node)))

    def _is_linear(self, node: Node) -> bool:
        """Whether it is only a weighted sum of its varying inputs."""
        if node.is_source or node in self.step.zs or not node.floating or node.is_trusted:
            return False
        varying = self._varying(node)
        if not all(each.floating for each in varying):
            return False
        if node.kind in (Kind.STOP, Kind.CUSTOM, Kind.MOVE):
            return True
        if node.kind is Kind.SUM:
            return node.axes is not None
        if node.kind is Kind.ADD:
            return node.is_entrywise and len(self._cases_in(node)) < 2
        is_selection = node.kind is Kind.PRODUCT and len(node.inputs) == 3  # where(mask, a, b)
        is_scaled = node.kind is Kind.PRODUCT and len(self.step.varying_inputs(node)) == 1
        is_first_only = node.kind in (Kind.QUOTIENT, Kind.PICK) and varying == [node.inputs[0]]
        is_first_only &= node.inputs.count(node.inputs[0]) == 1
        return (is_selection or is_scaled or is_first_only) and self._is_weighted(node, varying)

    def _cases_in(self, node: Node) -> set[Node]:
        """The factors of a sum such as `(x == 0) * a + (x > 0) * b`, which is one density and has to stay whole."""
        if node.kind is Kind.ADD and node not in self._totals and self._totals.isdisjoint(node.inputs):
            return set().union(*(self._cases_in(each) for each in node.live_inputs if not self._readers[each][1:]))
        factors = node.inputs if node.kind is Kind.PRODUCT and self.step.reads[node].scored else ()
        return {each for each in factors if self.step.data.get(each, set()) & self.step.encoded}

    def _is_weighted(self, node: Node, varying: list[Node]) -> bool:
        """Whether data among its other inputs is a weight or a mask, as in `error * mask`, and not `x * log_p`."""
        step = self.step
        data = step.data_among(node.inputs)
        if not data:
            return True
        is_encoded = any(step.data[each] & step.encoded for each in data)
        if len(varying) > 1:  # `where(x == 0, a, b)` is one density
            return not is_encoded
        (operand,) = varying
        reads = step.reads[operand]
        if step.reads_heads(operand) or not step.reads[node].scored:
            return True
        is_mask = all(each.dtype == "bool" for each in data)
        is_prior = bool(reads.latents) and all(distinct_size(each) < operand.size for each in data)
        is_of_whole_rows = operand in self._totals and operand.size == 1
        is_other_data = bool(reads.data & step.encoded) and not is_encoded
        is_scored_already = is_other_data or reads.scored >= min(map(distinct_size, data))
        return is_mask or is_prior or is_of_whole_rows or is_scored_already

    def _hand(self, term: Term) -> None:
        """Let the term's node wait for its turn. Ways to it that differ only in their weights become one."""
        waiting = self._waiting.setdefault(term.node, {})
        key = (term.statement and term.statement.place, term.wrappers, term.factors)  # a loop's turns are one
        earlier = waiting.get(key)
        waiting[key] = replace(term, weight=linear.compact(term.weight + earlier.weight)) if earlier else term

    def _split(self, term: Term) -> None:
        node = term.node
        is_used_only_here = self.chain.issuperset(self._readers[node])
        if self._is_linear(node) and (node in self._totals or self.step.is_mixed(node) or is_used_only_here):
            self.chain.add(node)
            self._split_linear(term)
        elif self._unwrap(term):
            self.chain.add(node)
        else:
            self._keep(term)

    def _keep(self, term: Term) -> None:
        node = term.node
        for factor in term.factors:
            node = self._derived((node, factor), lambda a, b: a * b)
        self.terms.append(replace(term, node=node, factors=()))

    def _derived(self, inputs: tuple[Node, ...], function: Callable[..., Any]) -> Node:
        """A node for an operation that the user's code does in another order."""
        first = inputs[0]
        node = Node(Kind.OTHER, inputs, first.shape, first.dtype, lambda arrays, _: function(*arrays), axes=())
        node.place = first.place
        self.step.reads[node] = self.step.joined(node, [self.step.reads[each] for each in inputs])
        return node

    def _split_linear(self, term: Term) -> None:
        node = term.node
        replay = self.step.replay
        if node.kind is Kind.SUM and node.axes:
            weight = linear.through_sum(node, term.weight, replay)
            statement = node if node.size < node.inputs[0].size else term.statement
            self._hand(replace(term, node=node.inputs[0], weight=weight, statement=statement))
        elif is_moved(node):
            is_masked = term.is_masked or (node.kind is Kind.PICK and bool(self.step.reads[node.inputs[-1]].data))
            for operand, weight in linear.through_move(node, term.weight, replay).items():
                if self.step.varies(operand):
                    self._hand(replace(term, node=operand, weight=weight, is_masked=is_masked))
                else:
                    self._add_constant(term, weighted_sum(weight, replay.recorded(operand)))
        else:
            self._split_entrywise(term)

    def _add_constant(self, term: Term, amount: float) -> None:
        if amount and term.factors:
            first, *others = term.factors
            self._keep(replace(term, node=first, weight=np.array(amount), factors=tuple(others)))
        elif amount:
            self.constants[term.node] = self.constants.get(term.node, 0.0) + amount

    def _split_entrywise(self, term: Term) -> None:
        node = term.node
        slopes, offset = linear.through_entrywise(node, self._varying(node), self.step.replay)
        offsets = np.where(term.weight != 0, term.weight * offset, 0)
        self._add_constant(term, linear.total_of(offsets, node))
        for operand, slope in slopes.items():
            inner = replace(term, node=operand, is_masked=term.is_masked or (slope.size > 1 and not slope.all()))
            other_sizes = {distinct_size(each) for each in node.inputs if each is not operand}
            is_number = node.kind is Kind.PRODUCT and other_sizes <= {1}
            if is_number and slope == 0 and not self.step.reads[operand].scored:
                inner = self._wrapped(term, Wrapper(operand, is_zero=True), np.copysign(1, slope))
            else:
                inner = replace(inner, weight=linear.summed_to(term.weight * slope, node.shape, operand.shape))
            if is_number and abs(slope) not in (0, 1):
                inner = replace(inner, written=(*term.written, abs(float(slope))))
            self._hand(inner)

    def _wrapped(self, term: Term, wrapper: Wrapper, slope: Array | float) -> Term:
        """The wrapper's inner node, with the weight that it has if the term is a straight line of this slope."""
        wrapper.tops[term.node] = term.weight
        wrapper.slope = linear.summed_to(term.weight * slope, term.node.shape, wrapper.inner.shape)
        self.wrappers.append(wrapper)
        return replace(term, node=wrapper.inner, weight=wrapper.slope, wrappers=(*term.wrappers, wrapper))

    def _unwrap(self, term: Term) -> bool:
        """Go on inside the term, if it is a function of a sum of terms that is known here."""
        if term.node.is_source or term.node in self.step.zs:
            return False
        if term.node in self._pooled:
            return self._wait_for_pool(term)
        return self._enter_hinge(term) or self._enter_product(term)

    def _is_like_a_kl(self, node: Node) -> bool:
        """Whether it is a total that reads the heads, or a multiple of a sum of such parts."""
        if node in self._of_sampler or not self.step.reads_heads(node) or not self._is_linear(node):
            return False
        varying = self._varying(node)
        return node in self._totals or len(varying) > 1 or self._is_like_a_kl(varying[0])

    def _enter_hinge(self, term: Term) -> bool:
        ends = only_input_of(term.node, self._is_like_a_kl, self.step) if term.node.is_entrywise else []
        inners = {without_offsets(end, self.step) for end in ends}
        if len(inners) != 1 or term.factors or not inners.isdisjoint(self._of_sampler):
            return False
        (inner,) = inners
        found = measure_hinge(term.node, inner, self.step)
        if found is None:
            return False
        slope, hinge = found
        self.chain.update(node for node in since_layers([term.node], [inner]) if node is not inner)
        self._hand(self._wrapped(term, Wrapper(inner, hinge=hinge), slope))
        return True

    def _enter_product(self, term: Term) -> bool:
        """A total times a number that is computed and detached, or one that is learned, such as a variance."""
        node = term.node
        step = self.step
        if node.kind not in (Kind.PRODUCT, Kind.QUOTIENT) or len(self._varying(node)) != 2 or len(node.inputs) != 2:
            return False
        total, factor = node.inputs
        if node.kind is Kind.PRODUCT and (total not in self._totals or not total.trains):
            total, factor = factor, total
        if total not in self._totals:
            return False
        if total.trains and not factor.trains:
            is_kl = step.reads_heads(total)
            slopes, _ = linear.through_entrywise(node, [total], step.replay)
            self._hand(self._wrapped(term, Wrapper(total, is_detached=is_kl), 1.0 if is_kl else slopes[total]))
            return True
        is_learned = all(each.kind is Kind.PARAMETER for each in step.outputs([factor]))
        if not is_learned or distinct_size(factor) > 1 or term.wrappers:
            return False
        while factor.size > 1:
            (factor,) = factor.operands
        if node.kind is Kind.QUOTIENT:
            factor = self._derived((factor,), lambda number: 1 / number)
        weight = linear.summed_to(term.weight, node.shape, total.shape)
        self._hand(replace(term, node=total, weight=weight, factors=(*term.factors, factor)))
        return True

    def _wait_for_pool(self, term: Term) -> bool:
        """`top + (w - top).exp().mean(0).log()` is two terms of one pool, so it is entered when `w` has its turn."""
        ends = only_input_of(term.node, lambda node: self.step.is_mixed(node) and node not in self._pooled, self.step)
        inners = sorted(common_origin(ends, self.step) if ends else [], key=lambda node: not node.trains)
        if not inners or any(node.shape != inners[0].shape for node in inners) or term.factors:
            return False
        wrapper, _ = self._pools.setdefault(inners[0], (Wrapper(inners[0], copies=inners[1:], is_pool=True), term))
        wrapper.tops[term.node] = wrapper.tops.get(term.node, 0) + term.weight
        return True

    def _enter_pool(self, wrapper: Wrapper, outer: Term) -> None:
        """Where all the log weights are equal, a bound is their mean."""
        inners = [wrapper.inner, *wrapper.copies]
        gradient = self.step.replay.gradient(wrapper.tops, filled(inners, 0), inners)
        slope = gradient.reshape(len(inners), *wrapper.inner.shape).sum(0)
        wrapper.slope = linear.compact(np.round(slope / np.abs(slope).max(), 12) * np.abs(slope).max())
        self.wrappers.append(wrapper)
        self.chain.update(node for node in since_layers(wrapper.tops, inners) if node not in inners)
        self._hand(replace(outer, node=wrapper.inner, weight=wrapper.slope, wrappers=(*outer.wrappers, wrapper)))

    def _after(self, terms: Iterable[Term]) -> set[Node]:
        nodes = [term.node for term in terms]
        own = [each for node in nodes for each in (node.inputs if node not in self._readers else [node])]
        return following(own, in_order(self.chain))

    def constant_of(self, terms: Collection[Term]) -> float:
        """The constants that are added to these terms, and to no others."""
        others = self._after(term for term in self.terms if term not in terms)
        return sum(self.constants.get(node, 0.0) for node in self._after(terms) - others)

    def is_trained(self, term: Term) -> bool:
        """Whether a gradient gets from the loss, through this term, to a parameter."""
        return term.node.trains and term.node in self._reached

    @cached_property
    def _reached(self) -> set[Node]:
        derived = [term.node for term in self.terms if term.node not in self._readers]
        return {*derived, *walk([self.step.loss], lambda node: node.kind is Kind.STOP or node not in self.chain)}

    def meeting_place(self, first: Iterable[Term], second: Iterable[Term]) -> Node | None:
        """Where the two sets of terms are added."""
        return next(iter(in_order(self._after(first) & self._after(second) & self.chain)), None)

    def alone(self, terms: Collection[Term]) -> tuple[Point, Point]:
        """How to replay only these terms, with all that the code does to them on their way to the loss or a wrapper.

        It gives the nodes to start from, with their weights, and a point that silences every other term.
        """
        innermost = [term.wrappers[-1] if term.wrappers else None for term in terms]
        starts = dict((each.inner, each.slope) if each else (self.step.loss, np.ones(())) for each in innermost)
        needed = self._after(terms).union(since_layers(term.node for term in terms))
        sums = [node for node in needed.intersection(since_layers(starts), self.chain) if self._is_linear(node)]
        return starts, filled({each for node in sums for each in self._varying(node)} - needed, 0)
