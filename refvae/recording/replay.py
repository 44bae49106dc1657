"""Running a part of a recorded step again, in the user's framework, on arrays of our choosing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refvae.layout import Array
from refvae.recording.graph import DRAWS, Backward, Kind, Node, following, in_order, since_layers, walk

Point: TypeAlias = dict[Node, Array]  # a value for each of some nodes; a number fills the whole array


class NotReplayable(Exception):
    """The user's code cannot be run again on these arrays. The message is the framework's own."""


class Flow(Enum):
    """Which gradient is asked for."""

    TRUE = auto()  # the derivative of the value, whatever the code detaches or overrides
    OWN = auto()  # what the code's backward pass gives
    UNHOOKED = auto()  # the same, without its gradient hooks


class Framework(Protocol):
    """What a replay needs from PyTorch or JAX."""

    @property
    def arrays(self) -> Any:
        """The module with `broadcast_to` and `concatenate`."""

    def array(self, value: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        """The framework's array, from one of its own, one of NumPy's, or a number."""

    def numbers(self, array: Any) -> Array:
        """A float64 NumPy array."""

    def pull(self, function: Callable[..., Any], arrays: list[Any], upstream: Any) -> Sequence[Any]:
        """The gradient of Σ upstream × function(*arrays) in each array."""

    def compile(self, function: Callable[..., Any], is_reused: bool = True) -> Callable[..., Any]:
        """The same function, made ready to be called. It raises `NotReplayable` if an operation refuses."""


class Job(NamedTuple):
    outputs: tuple[Node, ...]
    given: frozenset[Node]
    varied: tuple[Node, ...] = ()  # those of the given nodes in which the gradient is wanted
    flow: Flow = Flow.TRUE
    widen: bool = True
    runs_layers: bool = False  # layers that follow a given node run again; otherwise they keep their recorded outputs
    skipped: frozenset[Node] = frozenset()  # these hand on their first input as it is


def dtype_of(node: Node, widen: bool) -> str:
    return "float64" if widen and node.floating else node.dtype


class Program:
    """The operations from some given nodes to some outputs, and optionally back again."""

    def __init__(self, framework: Framework, job: Job) -> None:
        self.framework = framework
        self.job = job
        self.path = self._computed(job.outputs)
        self.backwards = {} if job.flow is Flow.TRUE else self._hand_written()
        self.sources = self._sources()

    def _sources(self) -> list[Node]:
        """The nodes that a run has to be handed: those that it reads, forwards or backwards, and does not compute."""
        ends = list(self.job.outputs)
        upstreams = set()
        for backward in chain.from_iterable(self.backwards.values()):
            upstreams.add(backward.upstream)
            for receiver, result in backward.gradients:
                ends += [receiver, result]
        computed = self._computed(ends)
        read = set(ends).union(*(node.inputs for node in computed))
        return in_order(read - set(computed) - upstreams)

    def _computed(self, outputs: Sequence[Node]) -> list[Node]:
        """The nodes that have to be worked out: those without a recorded value, or after a given node."""
        given = self.job.given
        if self.job.runs_layers:
            earlier = walk(outputs, lambda node: node in given or (node.kind in DRAWS and node.value is not None))
            computable = [
                node for node in earlier if node.inputs and not (node.kind in DRAWS and node.value is not None)
            ]
            changed = following(given, computable) | {node for node in computable if node.value is None}
        else:
            computable = [node for node in since_layers(outputs, given) if not node.is_source]
            changed = following(given, computable) | {node for node in computable if node.live or node.value is None}
        needed = walk(outputs, lambda node: node in given or node not in changed)
        return [node for node in needed if node in changed and node not in given]

    def _hand_written(self) -> dict[Node, list[Backward]]:
        """For each node on the path, its hooks and then its own backward pass, as far as they can be followed."""
        found = {}
        for node in [*self.job.given, *self.path]:
            makers = list(node.hooks) if self.job.flow is Flow.OWN else []
            if node.backward and node not in self.job.given:
                makers.append(node.backward)
            followed = [maker() for maker in makers]
            passes = [backward for backward in followed if backward]
            if passes:
                found[node] = passes
        return found

    def _compute(self, node: Node, arrays: list[Any]) -> Any:
        if node in self.job.skipped:
            return arrays[0]
        if node.compute is None:
            raise NotReplayable("a part of it runs outside the framework")
        return node.compute(arrays, self.job.widen)

    def _evaluate(self, nodes: list[Node], known: dict[Node, Any], keeps_all: bool = True) -> None:
        last_reader = {argument: node for node in nodes for argument in node.inputs}
        for node in nodes:
            known[node] = self._compute(node, [known[argument] for argument in node.inputs])
            for argument in set() if keeps_all else set(node.inputs).difference(self.job.outputs):
                if last_reader[argument] is node:
                    del known[argument]

    def run(self, sources: list[Any], upstreams: list[Any]) -> tuple[list[Any], list[Any]]:
        known = dict(zip(self.sources, sources, strict=True))
        self._evaluate(self.path, known, keeps_all=bool(self.job.varied))
        values = [known[node] for node in self.job.outputs]
        if not self.job.varied:
            return values, []
        gradients = self._sweep(known, dict(zip(self.job.outputs, upstreams, strict=True)))
        return values, [gradients.get(node) for node in self.job.varied]

    def _sweep(self, known: dict[Node, Any], gradients: dict[Node, Any]) -> dict[Node, Any]:
        """Hand each node's gradient back to its inputs, from the last node to the first."""
        floats = [node for node in self.path if node.floating]
        varies = following((node for node in self.job.varied if node.floating), floats)
        for node in reversed(in_order(varies)):
            if node in gradients:
                for receiver, share in self._hand_back(node, known, gradients, varies):
                    gradients[receiver] = gradients[receiver] + share if receiver in gradients else share
                if node not in self.job.varied:
                    del gradients[node]
        return gradients

    def _hand_back(
        self, node: Node, known: dict[Node, Any], gradients: dict[Node, Any], varies: set[Node]
    ) -> Iterable[tuple[Node, Any]]:
        for backward in self.backwards.get(node, ()):
            scope = known | {backward.upstream: gradients[node]}
            steps = walk([result for _, result in backward.gradients], scope.__contains__)
            self._evaluate([step for step in steps if step not in scope], scope)
            shares = [(receiver, scope[result]) for receiver, result in backward.gradients]
            is_hook = [receiver for receiver, _ in shares] == [node]
            if not is_hook:
                return shares
            gradients[node] = dict(shares)[node]
        is_stopped = node.kind is Kind.STOP and (node.is_trusted or self.job.flow is not Flow.TRUE)
        if node in self.job.given or is_stopped:
            return []
        if node.kind in (Kind.STOP, Kind.CUSTOM):
            return [(node.inputs[0], gradients[node])]
        receivers = [argument for argument in dict.fromkeys(node.inputs) if argument in varies]

        def function(*arrays: Any) -> Any:
            moved = dict(zip(receivers, arrays, strict=True))
            return self._compute(node, [moved.get(argument, known[argument]) for argument in node.inputs])

        pulled = self.framework.pull(function, [known[receiver] for receiver in receivers], gradients[node])
        return zip(receivers, pulled, strict=True)


class Replay:
    """Values and gradients of recorded nodes at a point. A node that the point leaves out keeps its recorded value.

    The options are the fields of a `Job`. By default all is done in float64, and no layer runs again.
    """

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self._programs: dict[Job, tuple[Program, Callable[..., Any]]] = {}
        self._compiled: dict[object, Callable[..., Any]] = {}

    def keep(self, nodes: Iterable[Node]) -> None:
        """Give these nodes the values that they had in the step, running layers again for those that were not kept."""
        missing = tuple(node for node in in_order(nodes) if node.value is None)
        if missing:
            values, _ = self._run(Job(missing, frozenset(), widen=False, runs_layers=True), {}, [])
            for node, value in zip(missing, values, strict=True):
                node.value = value

    def recorded(self, node: Node, entries: Any = None) -> Array:
        """The value that it had in the step; or only these entries of it, counted row by row."""
        self.keep([node])
        array = self.framework.array(node.value, node.dtype, node.shape)
        return self.framework.numbers(array if entries is None else array.reshape(-1)[entries])

    def values(self, outputs: Sequence[Node], at: Point, **options: Any) -> list[Array]:
        values, _ = self._run(Job(tuple(outputs), frozenset(at), **options), at, [])
        return [self.framework.numbers(value) for value in values]

    def value(self, node: Node, at: Point, **options: Any) -> Array:
        return self.values([node], at, **options)[0]

    def evaluate(
        self, upstreams: Mapping[Node, Any], at: Point, of: Sequence[Node], **options: Any
    ) -> tuple[float, Array]:
        """Σ upstream × node over the nodes in `upstreams`, and its gradient in each entry of the nodes `of`."""
        framework = self.framework
        job = Job(tuple(upstreams), frozenset([*at, *of]), tuple(of), **options)
        weights = [framework.array(weight, dtype_of(node, job.widen), node.shape) for node, weight in upstreams.items()]
        values, gradients = self._run(job, at, weights)
        total = sum(map(weighted_sum, upstreams.values(), map(framework.numbers, values)))
        pairs = zip(of, gradients, strict=True)
        return total, flat(np.zeros(node.size) if each is None else framework.numbers(each) for node, each in pairs)

    def gradient(self, upstreams: Mapping[Node, Any], at: Point, of: Sequence[Node], **options: Any) -> Array:
        _, gradient = self.evaluate(upstreams, at, of, **options)
        return gradient

    def _prepared(self, job: Job) -> tuple[Program, Callable[..., Any]]:
        """Jobs that come to the same operations are compiled once."""
        program = Program(self.framework, job)
        self.keep(node for node in program.sources if node not in job.given and node.inputs)
        if not program.path:
            return program, program.run
        key = (job._replace(given=frozenset()), tuple(program.sources))
        if key not in self._compiled:
            self._compiled[key] = self.framework.compile(program.run)
        return program, self._compiled[key]

    def _run(self, job: Job, at: Point, weights: list[Any]) -> tuple[list[Any], list[Any]]:
        if job not in self._programs:
            self._programs[job] = self._prepared(job)
        program, run = self._programs[job]
        self.keep(node for node in job.varied if node not in at)
        sources = [
            self.framework.array(at.get(node, node.value), dtype_of(node, job.widen), node.shape)
            for node in program.sources
        ]
        results: tuple[list[Any], list[Any]] = run(sources, weights)
        return results


def weighted_sum(weight: ArrayLike, values: Array) -> float:
    """Σ weight × values. An entry of weight 0 counts for nothing, even if it is NaN."""
    if np.size(weight) == 1:
        return float(np.sum(weight) * values.sum()) if np.any(weight) else 0.0
    return float(np.sum(weight * values, where=np.not_equal(weight, 0)))


def filled(nodes: Iterable[Node], number: float) -> Point:
    """The point at which every entry of these nodes is this number."""
    return {node: np.array(float(number)) for node in nodes}


def flat(arrays: Iterable[ArrayLike]) -> Array:
    """The arrays' entries, one after another."""
    return np.concatenate([np.zeros(0), *(np.ravel(array) for array in arrays)])


def unflat(vector: Array, nodes: Sequence[Node]) -> Point:
    """The reverse of `flat`, for arrays in these nodes' shapes."""
    ends = np.cumsum([node.size for node in nodes])
    return {node: vector[end - node.size : end].reshape(node.shape) for node, end in zip(nodes, ends, strict=True)}
