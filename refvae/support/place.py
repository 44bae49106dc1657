"""A spot in the user's code."""

from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int
    function: str
    offset: int = 0  # of the instruction in its function, which tells two calls on one line apart
