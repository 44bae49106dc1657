"""A jaxpr is already a recording. This reads it into nodes, through calls, loops and custom derivatives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from refvae.recording.frames import is_users, written_seed
from refvae.recording.graph import Backward, Compute, Graph, Kind, Node, Recording, history, walk
from refvae.recording.jax.operations import DRAWN, REORDERING, Jax, axes_of, bind, callers, is_jaxs_own, kind_of, rerun
from refvae.recording.replay import NotReplayable
from refvae.recording.returned import the_loss
from refvae.support.place import Place

LONGEST_LOOP = 1000  # a longer scan is taken as one layer
NEEDS_NUMBERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def _node(like: Any, kind: Kind, inputs: Sequence[Node] = (), **fields: Any) -> Node:
    return Node(kind, tuple(inputs), tuple(like.shape), str(like.dtype), **fields)


def _is_key(node: Node) -> bool:
    return node.dtype.startswith("key")


class Reader:
    def __init__(self, keeps_networks: bool) -> None:
        self.keeps_networks = keeps_networks  # then no operation is a layer, and a replay runs the whole step
        self.graph = Graph()
        self.outer_functions: set[str] = set()  # those that were running at the first layer
        self._callers: list[CodeType] = []  # of the equation being read
        self.seeds: dict[Node, Place] = {}  # keys made from a number that is written in the code

    def read(self, closed: Any, inputs: Sequence[Node], outer: Place | None = None) -> list[Node]:
        """The nodes of a jaxpr's outputs, given those of its inputs. `outer` is where it was called."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = getattr(closed, "consts", ())
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            nodes[variable] = self.graph.add(_node(variable.aval, Kind.GIVEN, value=value), id(value))

        def node_of(atom: Any) -> Node:
            if not isinstance(atom, Literal):
                return nodes[atom]
            key = (repr(atom.val), atom.aval) if np.ndim(atom.val) == 0 else id(atom.val)
            return self.graph.add(_node(atom.aval, Kind.CONSTANT, value=atom.val), key)

        for equation in jaxpr.eqns:
            depth = len(self._callers)
            self._callers += callers(equation)
            outputs = self._equation(equation, [node_of(atom) for atom in equation.invars], outer)
            del self._callers[depth:]
            nodes.update(zip(equation.outvars, outputs, strict=True))
        return [node_of(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[Node], outer: Place | None) -> list[Node]:
        name = equation.primitive.name
        params = equation.params
        place = self._place(equation, outer)
        has_key = any(map(_is_key, inputs))  # Flax's scan splits off a part without one
        if name in ("jit", "pjit") and params["name"] in DRAWN and has_key:
            return [self._draw(DRAWN[params["name"]], equation, inputs, place)]
        if name == "shard_map" and params["mesh"].size == 1:
            return self.read(params["jaxpr"], inputs, place)
        if name in ("psum", "psum_invariant", "pvary"):  # over the one device
            return inputs
        if name == "iota":
            with jax.ensure_compile_time_eval():
                return [_node(equation.outvars[0].aval, Kind.CONSTANT, value=bind(equation, [])[0])]
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return self._custom(equation, inputs, place)
        if name == "scan" and params["length"] <= LONGEST_LOOP:
            return self._unrolled(equation, inputs, place)
        if name == "cond":
            index, *operands = inputs
            branch = self._branch(index)
            if branch is not None:
                return self.read(params["branches"][branch], operands, place)
        if name in ("jit", "pjit", "closed_call", "remat2", "checkpoint"):
            return self.read(params.get("jaxpr") or params["call_jaxpr"], inputs, place)
        return self._primitive(equation, inputs, place)

    def _primitive(self, equation: Any, inputs: list[Node], place: Place | None) -> list[Node]:
        """An equation that is not read into: one node for each of its outputs."""
        name = equation.primitive.name
        settings = repr(equation.params) if len(equation.params) < 9 else id(equation)
        kind = kind_of(equation, inputs)
        if kind is Kind.LAYER and self.keeps_networks:
            kind = Kind.OTHER
        if kind is Kind.LAYER and not self.outer_functions:
            self.outer_functions = {code.co_qualname for code in self._callers}
        outputs = []
        for index, variable in enumerate(equation.outvars):
            node = _node(variable.aval, kind, inputs, compute=rerun(equation, index), place=place)
            node.axes = axes_of(equation)
            node.keeps_order = name not in REORDERING
            node.operand_count = 2 if name == "dynamic_update_slice" else node.operand_count
            node.is_trusted = kind is Kind.STOP and is_jaxs_own(equation)
            outputs.append(self.graph.add(node, (name, settings, index)))
        if name == "random_seed" and not inputs[0].inputs and inputs[0].kind is Kind.CONSTANT and place:
            seed = written_seed(callers(equation), int(inputs[0].value))
            if seed:
                self.seeds[outputs[0]] = seed
        return outputs

    def _place(self, equation: Any, outer: Place | None) -> Place | None:
        traceback = equation.source_info.traceback
        if not traceback:
            return outer
        for code, instruction in zip(*traceback.raw_frames(), strict=True):
            if is_users(code.co_filename):
                line = traceback.code_addr2line(code, instruction)
                return Place(code.co_filename, line, code.co_qualname, instruction)
        return outer

    def _step(self, like: Any, kind: Kind, inputs: Sequence[Node], compute: Compute, key: Any, place: Any) -> Node:
        """A node for an operation that the jaxpr does not spell out."""
        return self.graph.add(_node(like, kind, inputs, compute=compute, place=place), key)

    def _draw(self, kind: Kind, equation: Any, inputs: list[Node], place: Place | None) -> Node:
        """The same key gives the same draw. One that is made of written seeds alone is the same at every step."""
        like = equation.outvars[0].aval
        key, *bounds = sorted(inputs, key=_is_key, reverse=True)

        def drawn(arrays: list[Any], widen: bool) -> Any:
            if kind is Kind.UNIFORM:  # it is drawn on [0, 1), and gets its bounds in a step of its own
                ends = iter((0, 1))
                arrays = [arrays[0] if node is key else jnp.full(node.shape, next(ends), node.dtype) for node in inputs]
            return bind(equation, arrays)[0]

        drawn_from = [key] if kind is Kind.UNIFORM else inputs
        draw = self.graph.add(_node(like, kind, drawn_from, compute=drawn, place=place), like)
        draw.could_be_weights = False
        origins = history(key)
        if all(node.kind is not Kind.GIVEN for node in origins):
            draw.fixed_seed = next((self.seeds[node] for node in origins if node in self.seeds), None)
        if kind is not Kind.UNIFORM:
            return draw

        def stretched(arrays: list[Any], widen: bool) -> Any:
            u, low, high = arrays
            return (low + (high - low) * u).astype(u.dtype)

        result = self._step(like, Kind.OTHER, [draw, *bounds], stretched, "stretched", place)
        result.axes = ()
        return result

    def _branch(self, index: Node) -> int | None:
        """The branch that a `cond` takes, if that follows from the arguments alone."""
        origins = walk([index], lambda node: node.is_source)
        if any(node.value is None for node in origins if node.is_source) or index.live:
            return None
        values: dict[Node, Any] = {}
        for node in origins:
            values[node] = node.compute([values[each] for each in node.inputs], False) if node.compute else node.value
        return int(values[index])

    def _unrolled(self, equation: Any, inputs: list[Node], place: Place | None) -> list[Node]:
        """A scan, turn by turn. Its inputs are those that all turns share, the carry, and the arrays that it scans."""
        params = equation.params
        shared = params["num_consts"]
        carried = params["num_carry"]
        carry = inputs[shared : shared + carried]
        scanned = inputs[shared + carried :]
        slices = params["jaxpr"].in_avals[shared + carried :]
        turns = list(range(params["length"]))
        if params["reverse"]:
            turns.reverse()
        emitted = {}
        for turn in turns:
            sliced = [
                self._step(like, Kind.MOVE, [whole], partial(_slice, turn), ("slice", turn), place)
                for whole, like in zip(scanned, slices, strict=True)
            ]
            outputs = self.read(params["jaxpr"], [*inputs[:shared], *carry, *sliced], place)
            carry = outputs[:carried]
            emitted[turn] = outputs[carried:]
        columns = zip(*(emitted[turn] for turn in sorted(turns)), strict=True)
        stacked = [
            self._step(variable.aval, Kind.MOVE, column, lambda arrays, widen: jnp.stack(arrays), "stack", place)
            for variable, column in zip(equation.outvars[carried:], columns, strict=True)
        ]
        return [*carry, *stacked]

    def _custom(self, equation: Any, inputs: list[Node], place: Place | None) -> list[Node]:
        """A function with a derivative of its own: its body is read like any code, and each output remembers it."""
        outputs = self.read(equation.params["call_jaxpr"], inputs, place)
        if any(node.kind is Kind.LAYER and node not in inputs for node in walk(outputs, inputs.__contains__)):
            return outputs  # a part of a network
        for index, inner in enumerate(outputs):
            if inner.live and inner.floating:
                copy = self.graph.copy(Kind.CUSTOM, inner, place)
                copy.is_trusted = is_jaxs_own(equation)
                outputs[index] = self.graph.add(copy, equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info)
                outputs[index].backward = cache(partial(self._backward, equation, inputs, index, place))
        return outputs

    def _backward(self, equation: Any, inputs: list[Node], index: int, place: Place | None) -> Backward:
        takers = [position for position, node in enumerate(inputs) if node.live and node.floating]

        def pulled(upstream: Any, *arrays: Any) -> Any:
            def output(*moved: Any) -> Any:
                given = dict(enumerate(arrays)) | dict(zip(takers, moved, strict=True))
                return bind(equation, list(given.values()))[index]

            return Jax().pull(output, [arrays[position] for position in takers], upstream)

        upstream = _node(equation.outvars[index].aval, Kind.PARAMETER)
        upstream.could_be_weights = False
        shapes = [atom.aval for atom in (equation.outvars[index], *equation.invars)]
        if any(shape.sharding.mesh.manual_axes for shape in shapes):
            raise NotReplayable("a custom derivative inside shard_map")
        results = self.read(jax.make_jaxpr(pulled)(*shapes), [upstream, *inputs], place)
        return Backward(upstream, [(inputs[position], node) for position, node in zip(takers, results, strict=True)])


def _slice(turn: int, arrays: list[Any], widen: bool) -> Any:
    return arrays[0][turn]


def _arguments(leaves: list[tuple[Any, Any]], is_data_traced: bool) -> dict[int, Node]:
    """A node for each leaf of the arguments that is traced, by its position."""
    nodes = {}
    for position, (path, leaf) in enumerate(leaves):
        is_first = path[0].idx == 0
        if not isinstance(leaf, jax.Array | np.ndarray):
            continue
        like = jax.typeof(leaf)
        is_key = str(like.dtype).startswith(("key", "uint32"))
        if is_first or (isinstance(leaf, jax.Array) and (is_data_traced or is_key)):
            kind = Kind.PARAMETER if is_first and jnp.issubdtype(like.dtype, jnp.floating) else Kind.GIVEN
            name = jax.tree_util.keystr(path[1:], simple=True, separator=".") if is_first else ""
            nodes[position] = _node(like, kind, value=leaf, name=name.removeprefix("params.").removesuffix(".value"))
    return nodes


@contextmanager
def _with_jit() -> Iterator[None]:
    """A draw is known by the name of its compiled function, so `jax.disable_jit` has no effect meanwhile."""
    with jax.disable_jit(False), patch.object(jax, "disable_jit", lambda disable=True: nullcontext()):
        yield


class Traced(NamedTuple):
    value: Node
    arguments: list[Node]  # of the arrays among them, in order
    outer_functions: set[str]


def trace(
    loss: Callable[..., Any], args: Sequence[Any], is_data_traced: bool = True, keeps_networks: bool = False
) -> Traced:
    leaves, structure = jax.tree.flatten_with_path(tuple(args))
    nodes = _arguments(leaves, is_data_traced)

    def traced(*arrays: Any) -> Any:
        given = {position: leaf for position, (_, leaf) in enumerate(leaves)} | dict(zip(nodes, arrays, strict=True))
        with nullcontext() if is_data_traced else jax.ensure_compile_time_eval(), _with_jit():
            return the_loss(loss(*jax.tree.unflatten(structure, given.values())), jax.Array)

    jaxpr = jax.make_jaxpr(traced)(*(node.value for node in nodes.values()))
    reader = Reader(keeps_networks)
    (value,) = reader.read(jaxpr, list(nodes.values()))
    return Traced(value, list(nodes.values()), reader.outer_functions)


def record(loss: Callable[..., Any], args: Sequence[Any]) -> Recording:
    """Trace `loss(*args)`, with the parameters in the first argument.

    A loss that looks at its data in Python, which `jax.grad` allows, is traced again with the data as it is.
    """
    for is_data_traced in (True, False):
        with suppress(*NEEDS_NUMBERS):
            traced = trace(loss, args, is_data_traced)
            return Recording(traced.value, Jax(), outer_functions=traced.outer_functions)
    raise NotReplayable("its Python code reads numbers that depend on the parameters, which `jax.jit` would refuse too")
