"""Every operation that PyTorch runs, written down as a node."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._pytree import tree_leaves

from refvae.recording.frames import frames, here, written_seed
from refvae.recording.graph import DRAWS, Graph, Kind, Node, walk
from refvae.recording.torch.memory import Tensors, is_plain
from refvae.recording.torch.names import Names
from refvae.recording.torch.operations import COMPOSITE, REORDERING, Input, Operation, describe, rerun
from refvae.recording.torch.plain_steps import plain_steps, shift_and_scale
from refvae.recording.torch.watcher import Watcher
from refvae.support.place import Place

COPIES = {Kind.STOP, Kind.MOVE}


def node_like(tensor: torch.Tensor, kind: Kind, inputs: list[Node], **fields: Any) -> Node:
    shape = tuple(tensor.shape) if is_plain(tensor) else ()
    return Node(kind, tuple(inputs), shape, str(tensor.dtype).removeprefix("torch."), **fields)


def _kind_from_outside(tensor: torch.Tensor) -> Kind:
    if tensor.requires_grad:
        return Kind.PARAMETER
    if isinstance(tensor, torch.nn.Parameter):  # a frozen one
        return Kind.CONSTANT
    return Kind.GIVEN


def _fixed_seed(generator: torch.Generator) -> Place | None:
    return written_seed((frame.f_code for frame in frames()), generator.initial_seed())


class Recorder(Watcher):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.tensors = Tensors()
        self.layers = 0  # how many have run
        self.outer_functions: set[str] = set()  # those that were running at the first
        self.decisions: list[Node] = []  # the tests on which Python code branched
        self._frozen: WeakSet[Node] = WeakSet()  # these are made of frozen parameters
        self._weights: WeakSet[Node] = WeakSet()  # and these of parameters alone, frozen or not
        self._numbers: dict[float, Node] = {}  # what `.item()` took out
        self._surrogates: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()
        self._names = Names()
        self._autograd_counts = True

    @contextmanager
    def ignoring_autograd(self) -> Iterator[None]:
        """For code that autograd does not watch, and whose gradient is provided for in another way."""
        before = self._autograd_counts
        self._autograd_counts = False
        try:
            yield
        finally:
            self._autograd_counts = before

    def node_of(self, tensor: torch.Tensor) -> Node:
        """The tensor's node; a new one if it comes from outside, or has become a parameter."""
        node = self.tensors.find(tensor)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if node and is_parameter and not node.inputs:
            return node
        is_noise = bool(node and node.kind in DRAWS and self.layers)  # weights are drawn before any layer runs
        if node and not is_parameter and (node.live or not tensor.requires_grad or is_noise):
            return node
        kind = _kind_from_outside(tensor)
        node = self.tensors.bind(tensor, node_like(tensor, kind, []))
        if kind is Kind.CONSTANT:
            self._frozen.add(node)
            node.could_be_weights = True
        if is_parameter:
            self._weights.add(node)
            node.name = self._names.of(tensor)
        node.is_buffer = self._names.is_buffer(tensor)
        return node

    def read(self, tensor: torch.Tensor) -> Node:
        """The node that an operation reads: behind a STOP, if autograd will send nothing back this way."""
        node = self.node_of(tensor)
        if node.trains and self._autograd_counts:
            flows = tensor.requires_grad and (node.kind is Kind.PARAMETER or not tensor.is_leaf)
            return node if flows else self.graph.copy(Kind.STOP, node, node.place)
        return node

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if not all(map(is_plain, tensors)):
            return self._unseen(tensors, operator(*args, **kwargs))
        operation = describe(operator)
        if operation.name == "set":  # the tensor takes other memory, and so comes from outside
            return operator(*args, **kwargs)
        if operation.is_composite:
            with self:
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        arguments = operation.by_name(args, kwargs)
        inputs: list[Node] = []
        template = {name: self._template(value, inputs, operation.ignores(name)) for name, value in arguments.items()}
        targets = [arguments[name] for name in operation.written if torch.is_tensor(arguments.get(name))]
        for target in targets:
            self.tensors.protect(target)

        result = operator(*args, **kwargs)

        if operation.name == "_local_scalar_dense":
            self._note_number(result, inputs[0])
        kind = self._kind(operation, template, inputs)
        outputs = dict(enumerate(result)) if isinstance(result, list | tuple) else {None: result}
        for index, output in reversed(outputs.items()):  # the first output may be written out from the others
            if not torch.is_tensor(output):
                continue
            is_write = any(output is target for target in targets)
            device = output.device if kind is Kind.LAYER else torch.device("cpu")
            node = node_like(output, kind, inputs, compute=rerun(operator, template, index, device), place=here())
            node.axes = operation.axes(arguments, inputs)
            node.keeps_order = not REORDERING.search(operation.name)
            node.is_batch_norm = "batch_norm" in operation.name and not index
            node.is_in_place = is_write
            if kind in (Kind.NORMAL, Kind.UNIFORM):
                node.fixed_seed = _fixed_seed(arguments.get("generator") or torch.default_generator)
            elif inputs and not operation.is_random:
                node = self.graph.add(node, (operator, repr(template), index))
            self._inherit(node, operation)
            is_first = index in (None, 0)
            if is_first and kind is not Kind.LAYER and not isinstance(output, torch.nn.Parameter):
                node = self._written_out(node, operator, operation.defaults | arguments, result)
            self._store(output, node, operation, is_write)
        return result

    def _unseen(self, tensors: list[torch.Tensor], result: Any) -> Any:
        """An operation on nested or sharded tensors counts as a layer, and cannot be run again."""
        for output in filter(torch.is_tensor, tree_leaves(result)):
            inputs = [self.read(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
            if any(node.live for node in inputs) and not any(output is tensor for tensor in tensors):
                self.tensors.bind(output, node_like(output, Kind.LAYER, inputs, place=here()))
        return result

    def _store(self, tensor: torch.Tensor, node: Node, operation: Operation, is_write: bool) -> None:
        if is_write:
            self.tensors.write(tensor, node, is_tracked=torch.is_grad_enabled() and node.trains)
            return
        if node.trains:
            node = self.tensors.just_written(tensor) or node
            if self._autograd_counts and (operation.name == "detach" or not torch.is_grad_enabled()):
                node = self.graph.copy(Kind.STOP, node, here())
        self.tensors.bind(tensor, node)

    def _template(self, value: Any, inputs: list[Node], is_blank: bool) -> Any:
        """An argument, with each tensor in it replaced by its place among the `inputs`."""
        if isinstance(value, list | tuple):
            return [self._template(entry, inputs, is_blank) for entry in value]
        if isinstance(value, torch.Tensor):
            inputs.append(node_like(value, Kind.CONSTANT, [], value=0) if is_blank else self.read(value))
        elif isinstance(value, float) and value in self._numbers:
            inputs.append(self.graph.copy(Kind.STOP, self._numbers[value], self._numbers[value].place))
        else:
            return value
        return Input(len(inputs) - 1)

    def _note_number(self, number: Any, node: Node) -> None:
        """A number left PyTorch. If that very number comes back, it is this node without its gradient."""
        if not node.live:
            return
        if isinstance(number, bool):
            self.decisions.append(node)
        elif isinstance(number, float) and node.dtype != "bfloat16":
            is_round = number * 2**8 % 1 == 0  # so that it might come back by chance
            if not is_round:
                self._numbers[number] = node

    def node_of_number(self, number: float) -> Node | None:
        """The node that `.item()` took this number from, if it did."""
        return self._numbers.get(number)

    def _kind(self, operation: Operation, template: dict[str, Any], inputs: list[Node]) -> Kind:
        is_learned = any(node.live or node in self._frozen for node in inputs)
        has_weights = any(node.could_be_weights for node in inputs)
        makes_weights = all(map(self._is_weights, inputs))  # as `B @ A` does in a low-rank update
        applies_weights = operation.is_layer_with_weights and has_weights and not makes_weights
        if is_learned and (operation.is_layer or applies_weights):
            self.layers += 1
            self.outer_functions = self.outer_functions or {frame.f_code.co_qualname for frame in frames()}
            return Kind.LAYER
        if operation.name == "pow" and template.get("exponent") in (2, 0.5):
            return Kind.SQUARE if template["exponent"] == 2 else Kind.ROOT
        return operation.kind

    def _is_weights(self, node: Node) -> bool:
        return node in self._weights or (node.kind is Kind.STOP and node.inputs[0] in self._weights)

    def _inherit(self, node: Node, operation: Operation) -> None:
        """What a new node has from its inputs."""
        if not node.live and any(argument in self._frozen for argument in node.inputs):
            self._frozen.add(node)
        if node.inputs and node.kind is not Kind.LAYER and all(map(self._is_weights, node.inputs)):
            self._weights.add(node)
        if node.kind in DRAWS:
            node.could_be_weights = not self.layers  # a fixed random matrix
        if operation.name == "_softmax":
            node.could_be_weights = False  # a product with probabilities keeps them normalised, and no layer does

    def _written_out(self, node: Node, operator: Any, arguments: dict[str, Any], result: Any) -> Node:
        """The node of the same result reached in plain steps, if the operator does several things at once."""
        operation = describe(operator)
        if operation.name in ("add", "sub") and node.size == 1:
            return self._without_idiom(node, operation)
        if moved := shift_and_scale(operation, arguments):
            shift, scale = moved
            standard = ((result - shift) / scale).nan_to_num()
            draw = node_like(standard, node.kind, [], place=node.place, fixed_seed=node.fixed_seed)
            self.tensors.bind(standard, draw)
            with self, self.ignoring_autograd():
                is_shifted = torch.is_tensor(shift) or shift != 0
                drawn = self.node_of(standard * scale + shift if is_shifted else standard * scale)
            return self.graph.copy(Kind.STOP, drawn, node.place) if drawn.trains else drawn
        steps = plain_steps(operation, arguments, result)
        if steps is None:
            return node
        with self, self.ignoring_autograd():
            return self.node_of(steps(operator, arguments, result))

    def _without_idiom(self, node: Node, operation: Operation) -> Node:
        """Pyro's loss is `number + (s − s.detach())`, which reports one thing and trains on another: on s."""
        trained = [argument for argument in node.inputs if argument.trains]
        if len(trained) != 1:
            return node
        (s,) = trained
        if operation.name == "add":
            return self._surrogates.get(s, node)
        first, *subtracted = node.inputs
        if first in walk(subtracted, lambda each: each.kind not in COPIES):
            self._surrogates[node] = s
        return node
