"""A recorded step: one node for each array that the user's code made, and ways to walk among them."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from refvae.support.place import Place


class Kind(Enum):
    """All that the analysis knows of an operation without running it."""

    GIVEN = auto()  # an array from outside the step: data, or a buffer
    CONSTANT = auto()  # an array that is no data: zeros, a literal, frozen weights
    PARAMETER = auto()
    LAYER = auto()  # applies weights, as a matrix product or a convolution does
    NORMAL = auto()  # a standard normal draw
    UNIFORM = auto()  # a draw on [0, 1)
    COIN = auto()  # a draw of bits or whole numbers
    DRAW = auto()  # a draw from any other law
    STOP = auto()  # a copy that passes no gradient
    CUSTOM = auto()  # a copy whose gradient follows a hand-written backward pass
    MOVE = auto()  # rearranges, repeats, joins or casts
    PICK = auto()  # takes the entries of its first input that the others name
    ADD = auto()  # adds, subtracts or negates, entry by entry
    SUM = auto()  # sums or averages along axes
    PRODUCT = auto()  # multiplies or masks, entry by entry
    QUOTIENT = auto()
    SQUARE = auto()
    ROOT = auto()
    OTHER = auto()


DRAWS = {Kind.NORMAL, Kind.UNIFORM, Kind.COIN, Kind.DRAW}
LEARNED = {Kind.LAYER, Kind.PARAMETER}
Compute: TypeAlias = Callable[[list[Any], bool], Any]
_ORDER = itertools.count()


class Backward(NamedTuple):
    """A hand-written backward pass, recorded: the nodes that it hands back, as functions of `upstream`."""

    upstream: "Node"
    gradients: list[tuple["Node", "Node"]]  # (the node that receives a gradient, the node that computes it)


@dataclass(eq=False, repr=False)
class Node:
    """One array. `compute(arrays, widen)` makes it again from its inputs, in float64 if `widen`."""

    kind: Kind
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: str
    compute: Compute | None = None
    value: Any = None  # as recorded, in the framework's own type; None if it was not kept
    place: Place | None = None
    name: str = ""  # of the parameter that it is, or that a layer applies, in the user's model
    # The axes of its input along which entries are combined: () for `exp` or `a * b`, (1,) for `softmax(a, 1)` or
    # `a.sum(1)`, and None if that is not known. Where it is known, `compute` takes arrays of any size.
    axes: tuple[int, ...] | None = None
    keeps_order: bool = False  # true of a reshape, a slice or a linear layer; false of a transpose or an RNN
    operand_count: int | None = None  # if the inputs after so many are indices, as those of a PICK after the first
    is_batch_norm: bool = False
    is_in_place: bool = False  # it overwrote its first input, as `exp_` does
    backward: Callable[[], Backward | None] | None = None  # of a CUSTOM node; None if it cannot be followed
    hooks: list[Callable[[], Backward | None]] = field(default_factory=list)  # each changes this node's gradient
    is_trusted: bool = False  # a STOP or CUSTOM node inside one of the framework's own functions, such as softmax
    is_buffer: bool = False  # a GIVEN node that the model keeps from step to step
    fixed_seed: Place | None = None  # of a draw whose seed is a number written in the step
    order: int = field(default_factory=_ORDER.__next__)
    live: bool = field(init=False)  # whether it changes with the parameters
    trains: bool = field(init=False)  # whether a gradient from it gets to a parameter
    could_be_weights: bool = field(init=False)  # made of parameters or stored arrays, and of no layer's output

    def __post_init__(self) -> None:
        if self.kind is Kind.PICK:
            self.operand_count = 1
        live_inputs = [] if self.kind in DRAWS else self.live_inputs
        self.live = self.kind in LEARNED or bool(live_inputs)
        passes_gradient = self.floating and self.kind is not Kind.STOP
        self.trains = self.kind is Kind.PARAMETER or (passes_gradient and any(node.trains for node in live_inputs))
        weights = [node for node in self.inputs if node.could_be_weights]
        is_made_of_weights = bool(weights) and all(node.could_be_weights for node in live_inputs)
        is_stored = self.kind in (Kind.PARAMETER, Kind.GIVEN)
        self.could_be_weights = is_stored or (is_made_of_weights and self.kind is not Kind.LAYER)
        if self.could_be_weights or self.kind is Kind.LAYER:
            self.name = self.name or next((node.name for node in weights if node.name), "")

    def __repr__(self) -> str:
        return f"<{self.kind.name} {self.order} {self.shape}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype

    @property
    def is_source(self) -> bool:
        """Whether a replay of the objective is given this array, and does not compute it."""
        return self.kind in LEARNED or self.kind in DRAWS or not self.inputs

    @property
    def is_entrywise(self) -> bool:
        return self.axes == ()

    @property
    def is_reshape(self) -> bool:
        """Whether it holds its input's entries, all of them and in the same order."""
        return self.kind is Kind.MOVE and self.keeps_order and [self.size] == [node.size for node in self.operands]

    @property
    def live_inputs(self) -> list["Node"]:
        return [node for node in self.inputs if node.live]

    @property
    def operands(self) -> tuple["Node", ...]:
        """The inputs whose numbers it is made of: all but those that only say where to read or to write."""
        return self.inputs[: self.operand_count]


@dataclass(frozen=True)
class Recording:
    """What a recorder hands over."""

    loss: Node
    framework: Any  # a `replay.Framework`
    decisions: Collection[Node] = ()  # the tests on which the user's Python code branched
    outer_functions: Collection[str] = ()  # those that were running when the first layer ran
    is_partial: bool = False  # the step asked to keep its graph, so another backward pass may add to this one
    is_lowered: Callable[[], bool] = lambda: False  # whether training is known to lower it


class Graph:
    """Gives one node to a computation that is written twice, so that its two uses are known to be equal."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()

    def add(self, node: Node, operation: Hashable) -> Node:
        if node.kind is Kind.SQUARE and node.inputs[0].kind is Kind.ROOT:
            return node.inputs[0].inputs[0]  # a squared norm is a sum
        key = (operation, *(argument.order for argument in node.inputs))
        return self._known.setdefault(key, node)

    def copy(self, kind: Kind, node: Node, place: Place | None) -> Node:
        """The same array, as a STOP or a CUSTOM node."""
        copy = Node(kind, (node,), node.shape, node.dtype, lambda arrays, widen: arrays[0], place=place, axes=())
        copy.keeps_order = True
        return self.add(copy, kind) if kind is Kind.STOP else copy


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Without repeats, and each after all that it was computed from."""
    return sorted(set(nodes), key=lambda node: node.order)


def walk(starts: Iterable[Node], stops_at: Callable[[Node], bool]) -> list[Node]:
    """The starts and what they were computed from, in order, going no further back than a node that stops."""
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if not stops_at(node):
            waiting += [earlier for earlier in set(node.inputs) if earlier not in seen]
            seen.update(node.inputs)
    return in_order(seen)


def history(*starts: Node) -> list[Node]:
    """Everything that leads to these nodes, through the networks too."""
    return walk(starts, lambda node: False)


def since_layers(starts: Iterable[Node], held: Collection[Node] = ()) -> list[Node]:
    """What leads to these nodes since the last layers, draws and `held` nodes, which are included."""
    return walk(starts, lambda node: node.is_source or node in held)


def learned_inputs(starts: Iterable[Node], held: Collection[Node] = ()) -> list[Node]:
    """The layers' outputs, parameters and `held` nodes that these nodes are a function of."""
    return [node for node in since_layers(starts, held) if node.kind in LEARNED or node in held]


def following(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes` (given in order) that are computed from them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached


def overrides_gradient(nodes: Iterable[Node]) -> list[Node]:
    """Those at which the code's gradient may part from the derivative of its value: a `detach`, a hook, a backward."""
    found = []
    for node in nodes:
        has_own_backward = node.kind in (Kind.STOP, Kind.CUSTOM) and not node.is_trusted
        if node.live and (node.hooks or has_own_backward):
            found.append(node)
    return found
