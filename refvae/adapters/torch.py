"""A PyTorch module and its loss, as a candidate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refvae.adapters.names import Mapped, Names
from refvae.adapters.noise import both_laws
from refvae.errors import InputError
from refvae.layout import Array, Arrays
from refvae.measuring.port.candidate import Adapted, takes_weights
from refvae.procedure.model import Model


@contextmanager
def _undisturbed(module: Any) -> Iterator[None]:
    """Afterwards the module's attributes, buffers and parameters, and PyTorch's random state, are as they were."""
    import torch

    tables = [table for each in module.modules() for table in (vars(each), each._buffers, each._parameters)]
    entries = [dict(table) for table in tables]
    tensors = [*module.parameters(), *module.buffers()]
    states = [(tensor.data, tensor.grad, tensor.requires_grad) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.clone()
        with torch.random.fork_rng():
            yield
    finally:
        for table, saved in zip(tables, entries, strict=True):
            table.clear()
            table.update(saved)
        for tensor, state in zip(tensors, states, strict=True):
            tensor.data, tensor.grad, tensor.requires_grad = state


def from_torch(module: Any, loss: Callable[..., Any], model: Model, names: Names) -> Adapted:
    """`loss(module, x)` gives a scalar tensor for x (B, D). The module is left as it was found."""
    import torch

    from refvae.adapters.supplying import Supplying
    from refvae.recording.torch.watcher import uncompiled

    own = {path.replace("_orig_mod.", ""): p for path, p in module.named_parameters(remove_duplicate=False)}
    names = {ours: theirs.replace("_orig_mod.", "") for ours, theirs in names.items()}
    mapped = Mapped(model, names, {path: tuple(p.shape) for path, p in own.items()}, in_out=False)
    tensors = [own[path] for path in mapped.groups]
    used = {id(tensor) for tensor in tensors}
    if len(used) < len(tensors):
        raise InputError("two of the layers share their weights, which the model's cannot; use refvae.audit")
    own_draws: list[bytes] = []

    def run(params: Arrays, x: Array, eps: Array, **weights: Array) -> tuple[Any, Arrays]:
        for tensor, array in zip(tensors, mapped.theirs(params).values(), strict=True):
            tensor.data = torch.as_tensor(np.ascontiguousarray(array)).to(tensor)
            tensor.grad = None
            tensor.requires_grad_()
        given = {name: torch.as_tensor(array).to(tensors[0]) for name, array in weights.items()}
        with torch.enable_grad(), uncompiled(), Supplying(both_laws(model, eps)) as supplying:
            value = loss(module, torch.as_tensor(x).to(tensors[0]), **given)
            if not torch.is_tensor(value) or value.numel() != 1:
                raise TypeError(f"the loss has to be one scalar tensor, not {getattr(value, 'shape', type(value))}")
            torch.autograd.backward(value)
        own_draws.extend(supplying.turns)
        grads = {}
        for path, tensor in zip(mapped.groups, tensors, strict=True):
            grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            grads[path] = grad.cpu().double().numpy()
        return value, mapped.ours(grads)

    def reuses_noise() -> bool:
        return 4 * len(set(own_draws)) < len(own_draws)

    @contextmanager
    def undisturbed() -> Iterator[None]:
        own_draws.clear()
        with _undisturbed(module):
            yield

    return Adapted(run, takes_weights(loss), reuses_noise, undisturbed)
