"""The binary formats: IDX, .npy, .npz and .mat. Each reader returns the array as the file has it."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, Literal

import numpy as np

from refvae.data.files import CHUNK, check_size
from refvae.errors import InputError
from refvae.layout import Array

Shape = tuple[int, ...]
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(stream: IO[bytes]) -> Array:
    """Two zero bytes, the type, the number of axes, each axis's length in four bytes, and the values."""
    start = stream.read(4)
    if len(start) < 4 or start[2] not in IDX_TYPES or len(lengths := stream.read(4 * start[3])) < 4 * start[3]:
        raise InputError("its IDX header is cut short or damaged")
    return _values(stream, tuple(np.frombuffer(lengths, ">u4").tolist()), np.dtype(IDX_TYPES[start[2]]))


def read_npy(stream: IO[bytes]) -> Array:
    shape, fortran_order, dtype = _npy_header(stream)
    return _values(stream, shape, dtype, "F" if fortran_order else "C")


def read_npz(stream: IO[bytes], key: str | None) -> tuple[str, Array]:
    with zipfile.ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names or any(member.flag_bits & 1 for member in archive.infolist()):
            raise InputError("is a zip file but no .npz: unpack it, or save a spreadsheet as CSV")
        key = _choose({name: _npy_header(archive.open(f"{name}.npy"))[0] for name in names}, key)
        return key, read_npy(archive.open(f"{key}.npy"))


def read_mat(stream: Any, key: str | None) -> tuple[str, Array]:
    import scipy.io

    with _parsing("is cut short, damaged, or needs saving again with MATLAB's -v7"):
        variables = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(stream)}
        key = _choose({name: shape for name, (shape, _) in variables.items()}, key)
        shape, kind = variables[key]
        if not re.fullmatch(r"double|single|logical|u?int\d+", kind):
            raise InputError(f"{key} is a {kind} array, not a full array of numbers")
        dtype = np.dtype("bool" if kind == "logical" else kind)
        _check_claim(shape, dtype)
        array = scipy.io.loadmat(stream, variable_names=[key])[key]
        _check_claim(shape, array.dtype)
        # MATLAB writes small whole doubles as bytes, which must not be mistaken for pixels.
        return key, array.astype(dtype, copy=False)


def _choose(shapes: Mapping[str, Shape], key: str | None) -> str:
    """`key`; or without one the only array, or the only one that is more than a vector."""
    tables = [name for name, shape in shapes.items() if sum(length > 1 for length in shape) > 1]
    if key is None and len(candidates := tables or list(shapes)) == 1:
        return candidates[0]
    if key is None or key not in shapes:
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
        raise InputError(f"key must name one of its arrays: it holds {listing}")
    return key


def _npy_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    with _parsing("its .npy header is cut short or damaged"):
        if np.lib.format.read_magic(stream) == (1, 0):
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)


def _values(stream: IO[bytes], shape: Shape, dtype: np.dtype[Any], order: Literal["C", "F"] = "C") -> Array:
    """The rest of the stream. Memory grows with what arrives, never with what a header claims."""
    size, held = _check_claim(shape, dtype), bytearray()
    while len(held) <= size and (chunk := stream.read(CHUNK)):
        held += chunk
    if len(held) != size:
        found = "more" if len(held) > size else f"only {len(held):,}: it is cut short"
        raise InputError(f"its header claims shape {shape}, {size:,} bytes, but it holds {found}")
    array = np.frombuffer(held, dtype).reshape(shape, order=order)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder())


def _check_claim(shape: Shape, dtype: np.dtype[Any]) -> int:
    """The size in bytes of an array that is fit to be read."""
    if dtype.kind not in "biuf":
        raise InputError(f"holds values of type {dtype}, not real numbers")
    if len(shape) > 32 or any(length < 1 for length in shape):
        raise InputError(f"holds no data: its shape is {shape}")
    check_size(size := math.prod(shape) * dtype.itemsize)
    return size


@contextmanager
def _parsing(problem: str) -> Iterator[None]:
    """NumPy's and SciPy's parsers meet a damaged file with errors of almost any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem} ({error})") from error
