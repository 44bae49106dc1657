"""Which node a tensor holds now, although tensors share memory and are changed in place."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from refvae.recording.graph import Backward, Graph, Kind, Node

LARGEST_KEPT = 2**16  # entries of a layer's output


class Window(NamedTuple):
    """Where a tensor's entries lie in its memory: the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Window":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))


class Write(NamedTuple):
    window: Window
    node: Node
    is_tracked: bool  # false through `.data` or under `no_grad`, where the gradient passes as if nothing had changed


@dataclass(frozen=True)
class Overwritten:
    """The `compute` of a tensor after writes to its memory: its first input, and then each of the others over it."""

    windows: tuple[Window, ...]

    def __call__(self, arrays: list[Any], widen: bool) -> Any:
        memory = arrays[0].new_zeros(max(window.end for window in self.windows))
        for window, array in zip(self.windows, arrays, strict=True):
            memory.as_strided(*window).copy_(array)
        return memory.as_strided(*self.windows[0])


@dataclass(eq=False)
class Memory:
    """One block of memory: the writes to it so far, and the nodes whose recorded values lie in it."""

    address: int
    writes: list[Write] = field(default_factory=list)
    holders: WeakSet[Node] = field(default_factory=WeakSet)


@dataclass
class Entry:
    node: Node
    memory: Memory
    writes_seen: int


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary array: not nested, not sharded, and not a lazy parameter that has no shape yet."""
    has_own_operations = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (has_own_operations or torch.nn.parameter.is_lazy(tensor) or tensor.is_nested)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if is_plain(tensor) and tensor.layout == torch.strided else id(tensor)


def _after(writes: list[Write], old: Node, window: Window) -> Node:
    """The node of a tensor that held `old` before these writes."""
    parts = [(window, old)]
    if isinstance(old.compute, Overwritten):
        parts = list(zip(old.compute.windows, old.inputs, strict=True))
    for write in writes:
        if write.window == window:
            parts = [(window, write.node)]
        elif write.window.offset < window.end and window.offset < write.window.end:
            parts.append((write.window, write.node))
    windows, inputs = zip(*parts, strict=True)
    new: Node = inputs[0]
    if len(parts) > 1:
        new = Node(Kind.MOVE, inputs, old.shape, old.dtype, Overwritten(windows), place=writes[-1].node.place)
    if new is old or not old.trains or any(write.is_tracked for write in writes):
        return new
    return _with_gradient_to(old, new)


def _with_gradient_to(old: Node, new: Node) -> Node:
    """The numbers of `new`, with a backward pass that hands its gradient to `old` unchanged."""
    upstream = Node(Kind.CONSTANT, (), old.shape, old.dtype)
    passed = Backward(upstream, [(old, upstream)])
    copy = Graph().copy(Kind.CUSTOM, new, new.place)
    copy.backward = lambda: passed
    copy.trains = True
    return copy


class Tensors:
    """The node of every tensor that the step has touched. It keeps no large tensor alive that the networks made."""

    def __init__(self) -> None:
        self._entries: Any = WeakIdKeyDictionary()
        self._memories: WeakValueDictionary[int, Memory] = WeakValueDictionary()

    def _memory(self, tensor: torch.Tensor) -> Memory:
        address = _address(tensor)
        return self._memories.get(address) or self._memories.setdefault(address, Memory(address))

    def find(self, tensor: torch.Tensor) -> Node | None:
        entry = self._entries.get(tensor)
        if entry is None or entry.memory.address != _address(tensor):
            return None
        if writes := entry.memory.writes[entry.writes_seen :]:
            return self.bind(tensor, _after(writes, entry.node, Window.of(tensor)))
        node: Node = entry.node
        return node

    def just_written(self, view: torch.Tensor) -> Node | None:
        """What was last written to this memory, if the view shows exactly that, as `a[t]` does after `a[t] = b`."""
        writes = self._memory(view).writes
        if not writes:
            return None
        last = writes[-1]
        return last.node if last.is_tracked and last.window == Window.of(view) else None

    def bind(self, tensor: torch.Tensor, node: Node) -> Node:
        """From now on the tensor holds this node."""
        memory = self._memory(tensor)
        self._entries[tensor] = Entry(node, memory, len(memory.writes))
        self.keep(tensor, node)
        return node

    def keep(self, tensor: torch.Tensor, node: Node) -> None:
        """Keep the tensor as the node's value, if a replay cannot do without it."""
        is_small_output = node.kind is Kind.LAYER and node.size <= LARGEST_KEPT
        if not is_plain(tensor):
            node.value = 0.0
        elif node.value is None and (
            node.compute is None or not node.live or node.kind is Kind.PARAMETER or is_small_output
        ):
            node.value = tensor.detach()
            self._memory(tensor).holders.add(node)

    def keep_all(self, wanted: Collection[Node]) -> None:
        """The step is over: these nodes take their values from the tensors that are still there.

        Autograd holds the input of every layer, so a large output that is gone costs only that one layer again.
        """
        for tensor in list(self._entries):
            node = self.find(tensor)
            if node and node in wanted and node.value is None:
                node.value = tensor.detach()

    def protect(self, tensor: torch.Tensor) -> None:
        """The tensor is about to be written to: copy the recorded values that lie in its memory."""
        holders = self._memory(tensor).holders
        for node in holders:
            node.value = node.value.clone()
        holders.clear()

    def write(self, tensor: torch.Tensor, node: Node, is_tracked: bool) -> None:
        self._memory(tensor).writes.append(Write(Window.of(tensor), node, is_tracked))
        self.bind(tensor, node)
