"""What the judge can say of one part. A statement is never taken back: the report is a function of them all."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from refvae.support.place import Place


class Fault(NamedTuple):
    cause: str  # an id in `catalogue.FAULTS`
    text: str = ""  # if the evidence allows better words than the catalogue's
    place: Place | None = None
    part: str = ""  # if it lies in another part than the one that showed it


class Doubt(NamedTuple):
    reason: str  # an id in `catalogue.REASONS`
    detail: str = ""
    place: Place | None = None


class Summary(NamedTuple):
    """What the part computes, for when it passes."""

    text: str


class Convention(NamedTuple):
    name: str
    value: Any


class Limit(NamedTuple):
    name: str  # an id in `catalogue.LIMITS`
    where: str
    place: Place | None = None


class Note(NamedTuple):
    """A whole sentence, for the end of the report."""

    text: str


class Number(NamedTuple):
    """A field of the report, such as `kl_weight`."""

    name: str
    value: Any


Statement: TypeAlias = Fault | Doubt | Summary | Convention | Limit | Note | Number
Statements: TypeAlias = Iterator[Statement]
