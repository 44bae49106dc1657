"""PyTorch's low-level operations: what kind each is, and how to run one again."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from refvae.layout import Array
from refvae.recording.graph import Compute, Kind, Node
from refvae.recording.replay import NotReplayable

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
NAMES = {
    Kind.MOVE: "view _unsafe_view reshape _reshape_alias expand repeat permute transpose t squeeze unsqueeze slice "
    "select split split_with_sizes unsafe_split unbind cat stack clone alias _to_copy copy flip roll diagonal "
    "detach lift_fresh constant_pad_nd upsample_nearest2d pixel_shuffle as_strided unfold",
    Kind.PICK: "index index_select gather masked_select take",
    Kind.ADD: "add sub rsub neg",
    Kind.SUM: "sum mean nansum trace",
    Kind.PRODUCT: "mul where masked_fill nan_to_num",
    Kind.QUOTIENT: "div",
    Kind.ROOT: "sqrt rsqrt",
    Kind.NORMAL: "randn randn_like normal",
    Kind.UNIFORM: "rand rand_like uniform",
    Kind.COIN: "bernoulli randint randint_like randperm random multinomial poisson",
}
KINDS = {name: kind for kind, names in NAMES.items() for name in names.split()}
REORDERING = re.compile("permute|transpose|^t$|flip|roll|repeat|rnn|lstm|gru|attention|as_strided")
# Beside those that PyTorch tags as pointwise.
ENTRYWISE = re.compile(
    "^(_to_copy|detach|alias|lift_fresh|rsub|masked_fill|log_sigmoid_forward|hardswish|floor_divide)$|_loss$|^binary_cross"
)
ALONG_AXES = re.compile("^(sum|mean|nansum|prod|amax|amin|max|min|logsumexp|_softmax|_log_softmax|cumsum|var|std)$")
ALWAYS_A_LAYER = re.compile("rnn|lstm|gru|(batch|layer|group|rms)_norm|attention|convolution")
A_LAYER_WITH_WEIGHTS = re.compile(r"mm$|linear$|^_?embedding|prelu")
READS_ONLY_A_SHAPE = re.compile(
    "_like$|^new_|^native_dropout$|^(copy|fill|zero|normal_|uniform|bernoulli_|exponential|random)_?$"
)
# These depend on how their input lies in memory, which a replay does not keep.
VIEWS = {aten.view.default, aten._unsafe_view.default}


@dataclass(frozen=True)
class Operation:
    """What is known of an operator before it is called."""

    name: str  # without the underscore of an operation in place
    kind: Kind
    parameters: list[str]
    defaults: dict[str, Any]
    written: list[str]  # the parameters whose numbers it changes
    is_random: bool
    ignores_self: bool  # its first argument gives only a shape, or a place to write
    is_layer: bool
    is_layer_with_weights: bool
    is_entrywise: bool
    is_composite: bool  # it is made of other operators, which a watcher sees only under `inference_mode`

    def axes(self, arguments: dict[str, Any], inputs: list[Node]) -> tuple[int, ...] | None:
        """Those along which this call combines entries, as `Node.axes` has them."""
        if self.is_entrywise:
            is_reduced = (self.defaults | arguments).get("reduction", 0) != 0
            return None if is_reduced else ()
        if not ALONG_AXES.search(self.name) or len(inputs) != 1:
            return None
        rank = len(inputs[0].shape)
        named = arguments.get("dim")
        named = [named] if isinstance(named, int) else named or range(rank)
        return tuple(axis % rank for axis in named) if rank else ()

    def by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, each under its parameter's name."""
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def ignores(self, parameter: str) -> bool:
        """Whether this argument's numbers play no part in the result."""
        return parameter == "out" or (parameter in ("self", "input") and self.ignores_self)


@cache
def describe(operator: Any) -> Operation:
    full_name = operator.overloadpacket.__name__
    name = full_name.removesuffix("_")
    arguments = operator._schema.arguments
    is_layer = bool(ALWAYS_A_LAYER.search(name))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return Operation(
        name=name,
        kind=KINDS.get(name, Kind.DRAW if is_random else Kind.OTHER),
        parameters=[argument.name for argument in arguments],
        defaults={argument.name: argument.default_value for argument in arguments if argument.has_default_value()},
        written=[] if torch.Tag.inplace_view in operator.tags else written,
        is_random=is_random,
        ignores_self=bool(READS_ONLY_A_SHAPE.search(full_name)),
        is_layer=is_layer,
        is_layer_with_weights=bool(A_LAYER_WITH_WEIGHTS.search(name)),
        is_entrywise=torch.Tag.pointwise in operator.tags or bool(ENTRYWISE.search(name)),
        is_composite=torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE),
    )


@dataclass(frozen=True)
class Input:
    """Stands for a node's input number `index` among an operator's arguments."""

    index: int


def rerun(operator: Any, arguments: dict[str, Any], output: int | None, device: Any) -> Compute:
    """A node's `compute`: the operator with these arguments, changing none of its inputs. Its result is on the CPU.

    It runs on this device. That is the CPU but for layers, some of which exist only where they were recorded.
    """
    changes = {"self"} if operator._schema.is_mutable else set()
    changes |= {"running_mean", "running_var"}

    def compute(arrays: list[Any], widen: bool) -> Any:
        def filled(value: Any) -> Any:
            if isinstance(value, Input):
                return arrays[value.index].to(device)
            if isinstance(value, list | tuple):
                return [filled(entry) for entry in value]
            if widen and isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return device if isinstance(value, torch.device) else value

        given = {name: filled(value) for name, value in arguments.items()}
        for option in given.keys() & {"half_to_float", "pin_memory"}:  # these are for a GPU
            given[option] = False
        given |= {name: given[name].clone() for name in changes if given.get(name) is not None}
        if operator is aten.detach.default:
            return given["self"]  # a STOP node follows, which a replay may honour or not
        if operator in VIEWS:
            return given["self"].reshape(given["size"])
        result = operator(**given)
        if output is not None:
            result = result[output]
        return result.cpu().double() if widen and result.is_floating_point() else result.cpu()

    return compute


class Torch:
    """PyTorch, as a replay needs it."""

    arrays = torch

    def array(self, value: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        if not torch.is_tensor(value):
            value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        tensor: torch.Tensor = value.detach().to_dense()
        return tensor.cpu().to(getattr(torch, dtype)).expand(shape)

    def numbers(self, array: torch.Tensor) -> Array:
        return array.detach().cpu().double().numpy()

    def pull(self, function: Callable[..., Any], arrays: list[Any], upstream: Any) -> Sequence[Any]:
        leaves = [array.detach().requires_grad_() for array in arrays]
        with torch.enable_grad():
            result = function(*leaves)
        if not result.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        return torch.autograd.grad(result, leaves, upstream.to(result.dtype), materialize_grads=True)

    def compile(self, function: Callable[..., Any], is_reused: bool = True) -> Callable[..., Any]:
        def run(*arrays: Any) -> Any:
            state = torch.get_rng_state()  # a layer with dropout inside draws the same in every run
            try:
                with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                    return function(*arrays)
            except (RuntimeError, IndexError) as error:
                if "allocate" in str(error):
                    raise MemoryError(str(error)) from error
                raise NotReplayable(str(error)) from error
            finally:
                torch.set_rng_state(state)

        return run
