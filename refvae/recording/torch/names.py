"""What the user calls each parameter."""

import torch

from refvae.recording.frames import frames


def _readable(variable: str, path: str) -> str:
    """A path such as `2.weight` says nothing without the variable that holds its module."""
    path = path.replace("_orig_mod.", "").replace("_torch_params.", "").replace("/", ".")
    is_bare = "." not in path or path[0].isdigit()
    return f"{variable}.{path}" if is_bare and variable != "self" else path


def _is_built_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)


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
            modules = {name: value for name, value in list(frame.f_locals.items()) if _is_built_module(value)}
            self._buffers |= {id(buffer): buffer for module in modules.values() for buffer in module.buffers()}
            listings = {name: dict(module.named_parameters()) for name, module in modules.items()}
            for name in sorted(listings, key=lambda name: -len(listings[name])):
                for path, parameter in listings[name].items():
                    self._paths.setdefault(id(parameter), _readable(name, path))
            if wanted in self._paths:
                return
