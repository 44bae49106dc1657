"""A JAX function of a parameter tree, as a candidate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refvae.adapters.names import Mapped, Names
from refvae.adapters.noise import both_laws, shaped
from refvae.conformance.candidate import Adapted
from refvae.layout import Array, Arrays
from refvae.model import Model


def _across_keys(key: Any, eps: Any, shape: tuple[int, ...], turn: int) -> Any:
    """The answer to a draw, where each `vmap` over keys adds a leading axis to its shape."""
    import jax

    @jax.custom_batching.custom_vmap
    def answer(key: Any, eps: Any) -> Any:
        part = shaped(eps, shape, turn)
        return jax.random.truncated_normal(key, -9, 9, shape, eps.dtype) if part is None else part

    def batched(size: int, _: Any, keys: Any, eps: Any) -> tuple[Any, bool]:
        return _across_keys(keys[0], eps, (size, *shape), turn), True

    answer.def_vmap(batched)
    return answer(key, eps)


def _supplying(noise: Arrays, own_draws: list[bytes]) -> Any:
    """A context in which `jax.random.normal` and `jax.random.uniform` give the reference's noise."""
    from unittest import mock

    import jax

    originals = {law: getattr(jax.random, law) for law in noise}
    answered: list[tuple[int, ...]] = []

    def answering(law: str) -> Callable[..., Any]:
        def draw(key: Any, shape: Any = (), dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            shape = tuple(np.atleast_1d(shape).astype(int).tolist())
            if shaped(noise[law], shape, turn := len(answered)) is None:
                return originals[law](key, shape, dtype, *args, **kwargs)
            answered.append(shape)
            jax.debug.callback(lambda bits: own_draws.append(np.asarray(bits).tobytes()), jax.random.key_data(key))
            low, high = (args[i] if i < len(args) else kwargs.get(n, i) for i, n in enumerate(("minval", "maxval")))
            return low + (high - low) * _across_keys(key, noise[law], shape, turn)

        return draw

    return mock.patch.multiple(jax.random, normal=answering("normal"), uniform=answering("uniform"))


def from_jax(loss: Callable[[Any, Any, Any], Any], tree: Any, model: Model, names: Names) -> Adapted:
    """`loss(tree, x, key)` gives a scalar, and draws its noise by calling `jax.random.normal`."""
    import jax

    leaves, structure = jax.tree.flatten_with_path(tree)
    own = {jax.tree_util.keystr(path, simple=True, separator="."): jax.numpy.asarray(leaf) for path, leaf in leaves}
    mapped = Mapped(model, names, {path: leaf.shape for path, leaf in own.items()}, in_out=True)
    dtype, seeds = own[next(iter(mapped.groups))].dtype, np.random.default_rng(0)

    @jax.jit
    @jax.value_and_grad
    def supplied(arrays: Arrays, x: Any, noise: Arrays, key: Any) -> Any:
        # Without disable_jit, the user's own jitted functions would keep one ε in their caches.
        with _supplying(noise, adapted.own_draws), jax.disable_jit():
            return loss(jax.tree.unflatten(structure, (own | arrays).values()), x, key)

    def run(params: Arrays, x: Array, eps: Array) -> tuple[Any, Arrays]:
        arrays = {path: array.astype(own[path].dtype) for path, array in mapped.theirs(params).items()}
        noise = {law: form.astype(dtype) for law, form in both_laws(model, eps).items()}
        key = jax.random.PRNGKey(seeds.integers(2**31))  # a new one each time, to expose noise from elsewhere
        value, grads = supplied(arrays, x.astype(dtype), noise, key)
        return value, mapped.ours(grads)

    adapted = Adapted(run)
    return adapted
