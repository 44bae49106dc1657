"""JAX's primitives: what kind each is, and how to run one again."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refvae.layout import Array
from refvae.recording.frames import is_users
from refvae.recording.graph import Compute, Kind, Node
from refvae.recording.replay import NotReplayable

NAMES = {
    Kind.MOVE: "reshape transpose broadcast_in_dim squeeze expand_dims slice split concatenate stack unstack rev pad "
    "tile convert_element_type copy copy_p dynamic_update_slice device_put name sharding_constraint",
    Kind.PICK: "gather dynamic_slice",
    Kind.ADD: "add add_any sub neg",
    Kind.SUM: "reduce_sum",
    Kind.PRODUCT: "mul select_n",
    Kind.QUOTIENT: "div",
    Kind.SQUARE: "square",
    Kind.ROOT: "sqrt rsqrt",
    Kind.STOP: "stop_gradient",
}
KINDS = {name: kind for kind, names in NAMES.items() for name in names.split()}
ENTRYWISE = re.compile(
    "abs|a?(cos|sin|tan)h?|atan2|add|add_any|sub|neg|mul|div|rem|and|or|not|xor|eq|ne|[lg][te]|is_finite|max|min|clamp|"
    "select_n|sign|ceil|floor|round|erf.*|exp|exp2|expm1|log|log1p|logistic|(l|di|i)gamma|bessel_.*|pow|integer_pow|"
    "square|r?sqrt|cbrt|nextafter|convert_element_type|copy|copy_p|name|stop_gradient"
)
REORDERING = {"transpose", "rev", "tile", "while", "scan", "cond"}
LAYERS_WITH_WEIGHTS = {"dot_general", "conv_general_dilated", "while", "scan", "cond"}
# The compiled functions of jax.random, by the names that they have in a jaxpr.
DRAWN = {"_normal": Kind.NORMAL, "_uniform": Kind.UNIFORM}
DRAWN |= dict.fromkeys(["_gamma", "_gamma_impl", "_beta", "_dirichlet", "_t", "_truncated_normal"], Kind.DRAW)
OWN_FUNCTIONS = re.compile(r"jax[/\\]_src[/\\](nn|ops|scipy|numpy)[/\\]")  # whose derivatives need no check


def kind_of(equation: Any, inputs: list[Node]) -> Kind:
    name = equation.primitive.name
    if name in LAYERS_WITH_WEIGHTS and any(node.could_be_weights for node in inputs):
        return Kind.LAYER
    if name == "gather" and inputs[0].live and inputs[0].could_be_weights:
        return Kind.LAYER  # an embedding
    if name == "integer_pow" and equation.params["y"] == 2:
        return Kind.SQUARE
    return KINDS.get(name, Kind.OTHER)


def axes_of(equation: Any) -> tuple[int, ...] | None:
    """Those along which it combines entries, as `Node.axes` has them."""
    name = equation.primitive.name
    if ENTRYWISE.fullmatch(name):
        return ()
    if name in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
        return tuple(equation.params["axes"])
    return (equation.params["axis"],) if name in ("cumsum", "cumlogsumexp") else None


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.floating))


def bind(equation: Any, arrays: Sequence[Any], widen: bool = False) -> list[Any]:
    """The equation's outputs for these inputs."""
    params = {name: np.dtype("f8") if widen and _is_float(value) else value for name, value in equation.params.items()}
    result = equation.primitive.bind(*arrays, **equation.primitive.get_bind_params(params))
    return list(result) if equation.primitive.multiple_results else [result]


def rerun(equation: Any, index: int) -> Compute:
    """A node's `compute`."""
    return lambda arrays, widen: bind(equation, arrays, widen)[index]


@cache
def _compiler_options() -> dict[str, Any]:
    """A replay is small and runs only a few times, so compiling it quickly matters most. These save two thirds."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options)()
    except jax.errors.JaxRuntimeError:  # they are XLA's own, and come and go
        return {}
    return options


def callers(equation: Any) -> list[CodeType]:
    """The functions that were running when this equation was traced, from the innermost outwards."""
    traceback = equation.source_info.traceback
    if not traceback:
        return []
    codes, _ = traceback.raw_frames()
    return list(codes)


def is_jaxs_own(equation: Any) -> bool:
    """Whether one of JAX's mathematical functions made this equation, with none of the user's code in between."""
    for code in callers(equation):
        if is_users(code.co_filename):
            return False
        if OWN_FUNCTIONS.search(code.co_filename):
            return True
    return False


@contextmanager
def _without_nan_checks() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


class Jax:
    """JAX, as a replay needs it."""

    arrays = jnp

    def array(self, value: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype.startswith("key"):
            return value
        return np.broadcast_to(np.asarray(value).astype(jnp.dtype(dtype), copy=False), shape)

    def numbers(self, array: Any) -> Array:
        return np.asarray(array, np.float64)

    def pull(self, function: Callable[..., Any], arrays: list[Any], upstream: Any) -> Sequence[Any]:
        _, pullback = jax.vjp(function, *arrays)
        pulled: Sequence[Any] = pullback(upstream)
        return pulled

    def compile(self, function: Callable[..., Any], is_reused: bool = True) -> Callable[..., Any]:
        compiled = jax.jit(function, compiler_options=_compiler_options()) if is_reused else function

        def run(*arrays: Any) -> Any:
            try:
                with jax.enable_x64(True), jax.default_device("cpu"), jax.disable_jit(False), _without_nan_checks():
                    return compiled(*arrays)
            except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise MemoryError(str(error)) from error
                raise NotReplayable(str(error)) from error

        return run
