"""One distribution a file. A file offers its pieces by name in PRIOR, LIKELIHOOD or POSTERIOR."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from refvae.distributions.base import BaseLaw, Density, Draw, Family

__all__ = ["BaseLaw", "Density", "Draw", "Family", "catalogue"]


@cache
def catalogue(role: str) -> dict[str, Any]:
    """Every shipped "prior", "likelihood" or "posterior", by name."""
    modules = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return {name: piece for module in modules for name, piece in getattr(module, role.upper(), {}).items()}
