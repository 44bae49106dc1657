"""Which line of the user's own code a recorded operation came from."""

import dis
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType

from refvae.support.place import Place

LIBRARIES = {"torch", "jax", "jaxlib", "flax", "equinox", "haiku", "optax", "distrax", "keras", "pyro", "numpyro"}
LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning", "accelerate", "ignite", "fastai"}
SEEDING = {"manual_seed", "PRNGKey", "key", "Rngs"}


@cache
def is_users(file: str) -> bool:
    """Whether a file is neither ours, nor Python's, nor a framework's. A library of models counts as the user's."""
    path = Path(file)
    if "site-packages" in path.parts:
        package = path.parts[path.parts.index("site-packages") + 1]
        if package != "refvae":
            return package not in LIBRARIES
    ours = path.is_relative_to(Path(__file__).parents[1])
    return not (ours or file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib")))


def frames() -> Iterator[FrameType]:
    """The running frames, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def here() -> Place | None:
    for frame in frames():
        if is_users(frame.f_code.co_filename):
            return Place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname, frame.f_lasti)
    return None


def written_seed(codes: Iterable[CodeType], seed: int) -> Place | None:
    """Where one of these functions seeds a generator with this very number, written out as in `PRNGKey(0)`."""
    for code in codes:
        if SEEDING.isdisjoint(code.co_names) or not is_users(code.co_filename):
            continue
        steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
        for function, argument in pairwise(steps):
            is_number = argument.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and argument.argval == seed
            is_seeding = isinstance(function.argval, str) and function.argval in SEEDING
            if is_seeding and is_number and argument.positions:
                return Place(code.co_filename, argument.positions.lineno or code.co_firstlineno, code.co_qualname)
    return None
