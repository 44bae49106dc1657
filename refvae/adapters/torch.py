"""A PyTorch module and its loss, as a candidate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refvae.adapters.names import Mapped, Names
from refvae.adapters.noise import both_laws, shaped
from refvae.conformance.candidate import Adapted
from refvae.layout import Array, Arrays
from refvae.model import Model

LAWS = {"randn": "normal", "normal": "normal", "rand": "uniform", "uniform": "uniform"}
SETTINGS = {"normal": ("mean", "std"), "uniform": ("from", "to")}


def _supplying(noise: Arrays, own_draws: list[bytes]) -> Any:
    """A context in which PyTorch's random functions give the reference's noise."""
    import torch

    class Supplying(torch.overrides.TorchFunctionMode):
        turn = 0

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            drawn, law = func(*args, **kwargs), LAWS.get(name.removesuffix("_like").rstrip("_"))
            if law is None or (eps := shaped(noise[law], tuple(drawn.shape), self.turn)) is None:
                return drawn
            self.turn += 1
            own_draws.append(drawn.detach().cpu().double().numpy().tobytes())
            given = args[name.endswith("_") :] if name.startswith(law) else ()
            a, b = (given[i] if i < len(given) else kwargs.get(key, i) for i, key in enumerate(SETTINGS[law]))
            with torch.no_grad():
                return drawn.copy_(a + (b if law == "normal" else b - a) * torch.as_tensor(eps).to(drawn))

    return Supplying()


def from_torch(module: Any, loss: Callable[[Any, Any], Any], model: Model, names: Names) -> Adapted:
    """`loss(module, x)` gives a scalar tensor for x (B, D). The module is left as it was found."""
    import torch

    own = dict(module.named_parameters())
    mapped = Mapped(model, names, {path: tuple(p.shape) for path, p in own.items()}, in_out=False)
    tensors = [own[path] for path in mapped.groups]

    def run(params: Arrays, x: Array, eps: Array) -> tuple[Any, Arrays]:
        saved = [(tensor, tensor.data) for tensor in tensors] + [(b, b.clone()) for b in module.buffers()]
        try:
            for tensor, array in zip(tensors, mapped.theirs(params).values(), strict=True):
                tensor.data = torch.as_tensor(np.ascontiguousarray(array)).to(tensor)
            with torch.enable_grad(), _supplying(both_laws(model, eps), adapted.own_draws):
                value = loss(module, torch.as_tensor(x).to(tensors[0]))
            if not torch.is_tensor(value) or value.numel() != 1:
                raise TypeError(f"the loss has to be one scalar tensor, not {getattr(value, 'shape', type(value))}")
            grads = torch.autograd.grad(value, tensors, materialize_grads=True)
        finally:
            for tensor, data in saved:
                tensor.data = data
        return value, mapped.ours(dict(zip(mapped.groups, (g.cpu().double().numpy() for g in grads), strict=True)))

    adapted = Adapted(run)
    return adapted
