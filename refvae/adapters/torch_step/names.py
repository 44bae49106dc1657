"""What the user calls each parameter."""

import torch

from refvae.adapters.frames import frames


class Names:
    """A parameter's path in the outermost module that the running code holds."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}

    def of(self, parameter: torch.Tensor) -> str:
        if id(parameter) not in self._paths:
            self._search(id(parameter))
        return self._paths.setdefault(id(parameter), "")

    def _search(self, wanted: int) -> None:
        for frame in reversed(list(frames())):
            modules = [value for value in list(frame.f_locals.values()) if issubclass(type(value), torch.nn.Module)]
            listings = [dict(module.named_parameters()) for module in modules if "_modules" in vars(module)]
            for listing in sorted(listings, key=len, reverse=True):
                for path, parameter in listing.items():
                    self._paths.setdefault(id(parameter), path.replace("_orig_mod.", ""))
            if wanted in self._paths:
                return
