"""Opening a file, gzipped or not, so that whatever goes wrong with it is an InputError that names it."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, cast

from refvae.errors import InputError

MAX_BYTES = 4 << 30
CHUNK = 1 << 20


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """The file's uncompressed bytes. An error raised while they are being read gets the file's name."""
    try:
        if not path.is_file():
            raise InputError("is a folder, not a file" if path.is_dir() else "is not a regular file")
        with path.open("rb") as raw:
            check_size(path.stat().st_size)
            with gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else nullcontext(raw) as stream:
                yield cast(IO[bytes], stream)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError) as error:
        problem = getattr(error, "strerror", None) or f"is cut short or damaged ({error})"
        raise InputError(f"{path}: {problem}") from error


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"claims or holds {size:,} bytes of data, over the limit of {MAX_BYTES:,}")
