"""What the user calls each parameter."""

import torch

from refvae.adapters.frames import frames


class Names:
    """A parameter's path in the outermost module that the running code holds."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._buffers: dict[int, torch.Tensor] = {}  # of the modules that were searched

    def of(self, parameter: torch.Tensor) -> str:
        if id(parameter) not in self._paths:
            self._search(id(parameter))
        return self._paths.setdefault(id(parameter), "")

    def is_buffer(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._buffers

    def _search(self, wanted: int) -> None:
        for frame in reversed(list(frames())):
            modules = [value for value in list(frame.f_locals.values()) if issubclass(type(value), torch.nn.Module)]
            modules = [module for module in modules if "_modules" in vars(module)]  # not those still being built
            self._buffers |= {id(buffer): buffer for module in modules for buffer in module.buffers()}
            listings = [dict(module.named_parameters()) for module in modules]
            for listing in sorted(listings, key=len, reverse=True):
                for path, parameter in listing.items():
                    self._paths.setdefault(id(parameter), path.replace("_orig_mod.", ""))
            if wanted in self._paths:
                return
