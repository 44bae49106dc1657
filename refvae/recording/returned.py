"""The loss among what a step returns."""

from collections.abc import Mapping
from typing import Any

from refvae.errors import InputError


def the_loss(returned: Any, array_type: type) -> Any:
    """The scalar itself, the first of a pair such as (loss, metrics), or the entry "loss" of a dict."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping | tuple | list)
    value = returned[0] if is_pair else returned
    if isinstance(value, Mapping) and "loss" in value:
        value = value["loss"]
    shape = tuple(getattr(value, "shape", ()))
    if not isinstance(value, array_type) or any(size != 1 for size in shape):
        found = f"an array of shape {shape}" if isinstance(value, array_type) else f"a {type(value).__name__}"
        raise InputError(f"the loss returned {found}; it has to return the one scalar that is differentiated")
    return value
