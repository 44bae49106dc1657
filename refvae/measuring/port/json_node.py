"""Reading a stranger's JSON, with complaints that name the place."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refvae.errors import InputError
from refvae.layout import Array, Arrays
from refvae.procedure.model import Model


def _is_number(value: Any) -> bool:
    """A null is a number that is not finite. A boolean is none, and nor is an integer too large for a float."""
    if type(value) is int:
        return abs(value) < 1e308
    return value is None or type(value) is float


@dataclass(frozen=True)
class Node:
    """A JSON value that knows where it is."""

    value: Any
    place: str

    def __getitem__(self, key: str) -> "Node":
        if not isinstance(self.value, dict) or key not in self.value:
            raise InputError(f"{self.place} has to be an object with the key {key!r}")
        return Node(self.value[key], f"{self.place}.{key}")

    def items(self, length: int | None = None) -> list["Node"]:
        if not isinstance(self.value, list) or length not in (None, len(self.value)):
            wanted = "a list" if length is None else f"a list of {length}"
            raise InputError(f"{self.place} has to be {wanted}")
        return [Node(item, f"{self.place}[{i}]") for i, item in enumerate(self.value)]

    def by_name(self, names: list[str]) -> list["Node"]:
        found = {str(item["name"].value): item for item in self.items()}
        if missing := [name for name in names if name not in found]:
            raise InputError(f"{self.place} has no entry with the name {missing[0]!r}")
        if len(self.value) != len(names):
            raise InputError(f"{self.place} has {len(self.value)} entries; it has to have one for each of {len(names)}")
        return [found[name] for name in names]

    def array(self, *shape: int | None) -> Array:
        """Nested lists of numbers, None standing for any length."""
        if shape:
            parts = [item.array(*shape[1:]) for item in self.items(shape[0])]
            if len({part.shape for part in parts}) != 1:
                raise InputError(f"{self.place} is empty or ragged")
            return np.array(parts)
        if not _is_number(self.value):
            raise InputError(f"{self.place} has to be a number, not {self.value!r:.40}")
        return np.array(self.value, float)

    def blocks(self, model: Model) -> Arrays:
        return {name: self[name].array(*block.shape) for name, block in model.layout.blocks.items()}
