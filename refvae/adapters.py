"""A PyTorch module or a JAX function, unmodified, as a candidate for `verify`.

`names` maps each of refvae's layers to yours, by its dotted path: {"encoder.hidden0": "fc1", ...}. A tuple of
layers maps to one fused layer whose outputs they share, in order. Noise is supplied by answering the first
random draw that your code makes with the reference's ε.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

from refvae.conformance.candidate import Candidate
from refvae.distributions.logistic import Uniform
from refvae.errors import InputError
from refvae.layout import Array, Arrays
from refvae.model import Model

Names: TypeAlias = Mapping[str | tuple[str, ...], str]


class Mapped:
    """The correspondence between refvae's blocks and the user's arrays, which are known by path and shape."""

    def __init__(self, model: Model, names: Names, shapes: Mapping[str, tuple[int, ...]], in_out: bool) -> None:
        self.blocks = model.layout.blocks
        self.groups: dict[str, tuple[list[str], bool]] = {}  # path → the blocks stacked in it, and if transposed
        for ours, path, group in self._arrays(names, shapes):
            first = self.blocks[group[0]].shape
            shape = (sum(self.blocks[name].shape[0] for name in group), *first[1:])
            if shapes[path] not in (shape, shape[::-1]) and not np.prod(shape) == np.prod(shapes[path]) == 1:
                raise InputError(f"{path} has shape {shapes[path]}, but {ours} is {shape} in the model")
            self.groups[path] = group, in_out if shape == shape[::-1] else shapes[path] != shape
        if unmapped := self.blocks.keys() - {name for group, _ in self.groups.values() for name in group}:
            raise InputError(f"names has no entry for {', '.join(sorted(unmapped))}")
        self.shapes = shapes

    def _arrays(self, names: Names, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[Any, str, list[str]]]:
        """Within a layer, the weight is the array with two axes and the bias that with one, whatever their names."""
        for ours, theirs in names.items():
            layers = [ours] if isinstance(ours, str) else list(ours)
            inside = [path for path in shapes if f"{path}.".startswith(f"{theirs}.")]
            for suffix, axes in [("", None)] if layers[0] in self.blocks else [(".weight", 2), (".bias", 1)]:
                found = [path for path in inside if axes in (None, len(shapes[path]))]
                if len(found) != 1:
                    raise InputError(
                        f"{theirs!r} has to name one {suffix[1:] or 'array'}; there are {', '.join(shapes)}"
                    )
                if unknown := [layer for layer in layers if layer + suffix not in self.blocks]:
                    raise InputError(f"the model has no {unknown[0]}; it has {', '.join(self.blocks)}")
                yield ours, found[0], [layer + suffix for layer in layers]

    def theirs(self, params: Arrays) -> Arrays:
        stacked = {
            path: (np.concatenate([params[n] for n in group]), turn) for path, (group, turn) in self.groups.items()
        }
        return {
            path: (array.T if turn else array).reshape(self.shapes[path]) for path, (array, turn) in stacked.items()
        }

    def ours(self, arrays: Mapping[str, Any]) -> Arrays:
        blocks: Arrays = {}
        for path, (group, turn) in self.groups.items():
            array, ends = (np.atleast_1d(arrays[path]), np.cumsum([self.blocks[name].shape[0] for name in group]))
            blocks |= zip(group, np.split(array.T if turn else array, ends[:-1]), strict=True)
        return blocks


class Noise:
    """Answers one draw with ε. Later draws stay random, so if they matter `verify` sees the result vary."""

    def __init__(self, normal: Any, uniform: Any) -> None:
        self.forms, self.used = {"normal": normal, "uniform": uniform}, False

    def supply(self, law: str, shape: tuple[int, ...]) -> Any:
        """ε in the shape asked for, or None if that is no shape for the latents' noise."""
        eps, size = self.forms[law], int(np.prod(shape))
        if self.used or not shape or shape[-1] != eps.shape[-1]:
            return None
        if eps.ndim == 3 and tuple(shape) == (eps.shape[1], eps.shape[0], eps.shape[2]):
            eps = eps.swapaxes(0, 1)
        for part in (eps, eps[..., :1, :], eps[0], eps.reshape(-1, eps.shape[-1])[0]):  # the smaller: shared noise
            if np.prod(part.shape) == size:
                self.used = True
                return part.reshape(shape)
        return None


def _both_laws(model: Model, eps: Array) -> tuple[Array, Array]:
    """ε as a normal and as a uniform draw, so that asking for the wrong one is diagnosed and not overlooked."""
    return (eps, eps) if isinstance(model.posterior.base, Uniform) else (eps, Uniform().from_normal(eps))


def from_torch(module: Any, loss: Callable[[Any, Any], Any], model: Model, names: Names) -> Candidate:
    """`loss(module, x)` gives a scalar tensor for x (B, D). The module is left as it was found."""
    import torch

    own = dict(module.named_parameters())
    mapped = Mapped(model, names, {path: tuple(p.shape) for path, p in own.items()}, in_out=False)
    tensors = [own[path] for path in mapped.groups]
    laws = {"randn": "normal", "normal": "normal", "rand": "uniform", "uniform": "uniform"}

    class Supplying(torch.overrides.TorchFunctionMode):
        def __init__(self, noise: Noise) -> None:
            super().__init__()
            self.noise = noise

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            drawn, law = func(*args, **kwargs), laws.get(name.removesuffix("_like").rstrip("_"))
            if law is None or (eps := self.noise.supply(law, drawn.shape)) is None:
                return drawn
            given = args[name.endswith("_") :] if name.startswith(("normal", "uniform")) else ()
            keys = ("mean", "std") if law == "normal" else ("from", "to")
            a, b = (given[i] if i < len(given) else kwargs.get(key, i) for i, key in enumerate(keys))
            with torch.no_grad():
                eps = torch.as_tensor(eps).to(drawn)
                return drawn.copy_(a + (b if law == "normal" else b - a) * eps)

    def candidate(params: Arrays, x: Array, eps: Array) -> tuple[Any, Arrays]:
        saved, buffers = [tensor.data for tensor in tensors], [(b, b.clone()) for b in module.buffers()]
        try:
            for tensor, array in zip(tensors, mapped.theirs(params).values(), strict=True):
                tensor.data = torch.as_tensor(np.ascontiguousarray(array)).to(tensor)
            with Supplying(Noise(*_both_laws(model, eps))), torch.enable_grad():
                value = loss(module, torch.as_tensor(x).to(tensors[0]))
            grads = torch.autograd.grad(value, tensors, materialize_grads=True)
        finally:
            for tensor, data in [*zip(tensors, saved, strict=True), *buffers]:
                tensor.data = data
        return value, mapped.ours(
            {path: g.cpu().double().numpy() for path, g in zip(mapped.groups, grads, strict=True)}
        )

    return candidate


def from_jax(loss: Callable[[Any, Any, Any], Any], tree: Any, model: Model, names: Names) -> Candidate:
    """`loss(tree, x, key)` gives a scalar, and draws its noise by calling `jax.random.normal`."""
    import jax

    leaves, structure = jax.tree.flatten_with_path(tree)
    own = {jax.tree_util.keystr(path, simple=True, separator="."): jax.numpy.asarray(leaf) for path, leaf in leaves}
    mapped = Mapped(model, names, {path: leaf.shape for path, leaf in own.items()}, in_out=True)
    dtype, keys = own[next(iter(mapped.groups))].dtype, np.random.default_rng(0)

    @jax.jit
    @jax.value_and_grad
    def supplied(arrays: Arrays, x: Any, forms: Any, key: Any) -> Any:
        noise = Noise(*forms)

        def answering(law: str) -> Any:
            def draw(key: Any, shape: Any = (), dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
                if (eps := noise.supply(law, tuple(np.atleast_1d(shape).astype(int)))) is None:
                    return original(key, shape, dtype, *args, **kwargs)
                low, high = (
                    args[i] if i < len(args) else kwargs.get(name, i) for i, name in enumerate(("minval", "maxval"))
                )
                return low + (high - low) * eps

            original = getattr(jax.random, law)
            return mock.patch.object(jax.random, law, draw)

        # Without disable_jit, the user's own jitted functions would keep one ε in their caches.
        with answering("normal"), answering("uniform"), jax.disable_jit():
            return loss(jax.tree.unflatten(structure, (own | arrays).values()), x, key)

    def candidate(params: Arrays, x: Array, eps: Array) -> tuple[Any, Arrays]:
        arrays = {path: array.astype(own[path].dtype) for path, array in mapped.theirs(params).items()}
        forms = [form.astype(dtype) for form in _both_laws(model, eps)]
        key = jax.random.PRNGKey(keys.integers(2**31))  # a new one each time, to expose noise from elsewhere
        value, grads = supplied(arrays, x.astype(dtype), forms, key)
        return value, mapped.ours(grads)

    return candidate
