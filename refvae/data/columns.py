"""Which columns are trained on, which are left out, and which holds the class."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from refvae.errors import InputError

Selection: TypeAlias = Iterable[str | int] | str | int  # columns, each by name or by number

CLASS = re.compile(r"(.* )?(label|class|target|category)(s|es)?( (id|name|index|\d+))?|digit|species")
IDENTIFIER = re.compile(r"(.* )?(id|idx|uuid)|(row )?index|row( ?(id|names?|number))?|unnamed \d+")
UNASKED = "is not trained on, because of its heading; name it in keep to train on it"


@dataclass(frozen=True)
class Columns:
    kept: list[int]
    label: int | None
    notes: tuple[str, ...]


def words(name: str) -> str:
    """A heading in lower-case words: "SampleID", "sample_id" and " Sample-Id" are all "sample id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def is_bookkeeping(name: str) -> bool:
    """Whether a heading says that its column classifies or identifies the rows."""
    return bool(CLASS.fullmatch(words(name)) or IDENTIFIER.fullmatch(words(name)))


def choose_columns(names: Sequence[str], drop: Selection, keep: Selection) -> Columns:
    """`names` has a heading for each column, or "" where there is none."""
    dropped, forced = _find(names, drop), _find(names, keep)
    if both := dropped & forced:
        raise InputError(f"{describe(names, min(both))} is in both drop and keep")
    unasked = {i for i, name in enumerate(names) if name and is_bookkeeping(name)} - dropped - forced
    left_out = dropped | unasked
    if len(left_out) == len(names):
        raise InputError("every column is left out: name in keep, and not in drop, those to train on")
    notes = [f"{describe(names, i)} {UNASKED}" for i in sorted(unasked)]
    if dropped:
        notes.append("left out " + ", ".join(describe(names, i) for i in sorted(dropped)))
    label = next((i for i in sorted(left_out) if CLASS.fullmatch(words(names[i]))), None)
    return Columns([i for i in range(len(names)) if i not in left_out], label, tuple(notes))


def describe(names: Sequence[str], column: int) -> str:
    return f"column {column}" + (f" ({names[column]})" if names[column] else "")


def _find(names: Sequence[str], wanted: Selection) -> set[int]:
    """The columns meant: by number, or by heading in any case."""
    found: set[int] = set()
    for item in map(str, wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]):
        if re.fullmatch(r"-?\d{1,9}", item) and -len(names) <= int(item) < len(names):
            if item in names and names[int(item)] != item:
                raise InputError(f"{item} is both a column's number and another's heading: count from the end")
            found.add(int(item) % len(names))
        elif matches := [i for i, name in enumerate(names) if name and name.casefold() == item.casefold()]:
            found.update([i for i in matches if names[i] == item] or matches)
        else:
            headings = f", headed {', '.join(names)[:200]}" if any(names) else ""
            raise InputError(f"has no column {item!r}: its columns are 0 to {len(names) - 1}{headings}")
    return found
