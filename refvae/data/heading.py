"""What the first lines of a text table show: its separator, its header and where its data starts."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from refvae.data.columns import is_bookkeeping
from refvae.errors import InputError

Line = tuple[int, str]  # its number from 1, and its text
Row = list[str]
SEPARATORS = "\t;, "  # the least likely to occur inside a cell comes first
NUMBER = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
SPACED_DECIMALS = re.compile(r" *[-+]?\d+,\d+( +[-+]?\d+,\d+)+\s*")
NO_NAME = re.compile(r"[\W_]*(\d.*)?|n/?a|null|none|missing|true|false|#(n/a|.*[!?])", re.IGNORECASE)


class Heading(NamedTuple):
    separator: str
    width: int  # cells in a line
    span: range  # those within the table's empty margins
    names: Row  # for each cell of the span; "" where there is none
    start: int  # how many lines come before the data
    notes: tuple[str, ...]


def is_comment(text: str) -> bool:
    """As numpy.savetxt writes one. A spreadsheet's "#N/A" is a hole, not a comment."""
    return text.startswith("# ")


def split(line: Line, separator: str) -> Row:
    number, text = line
    text = " ".join(text.split()) if separator == " " else text
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise InputError(f"line {number}: {error}") from None


def find_heading(lines: list[Line], header: bool | None) -> Heading:
    """Whatever is not plainly a title or the header counts as data, and is refused in its place if wrong."""
    plain = {i: line for i, line in enumerate(lines) if not is_comment(line[1])}
    separator = _find_separator(list(plain.values())[len(plain) // 2 :])
    rows = {i: split(line, separator) for i, line in plain.items()}
    if not (widths := Counter(len(row) for row in rows.values() if _numbers(row))):
        raise InputError("has no rows of numbers")
    width = max(widths, key=lambda n: (widths[n], n))
    table = {i: row for i, row in rows.items() if len(row) == width and _numbers(row)}
    numeric = {j for row in table.values() for j in _numbers(row)}
    filled = {j for row in table.values() for j, cell in enumerate(row) if cell}
    first = next(i for i, row in rows.items() if i == max(table) or not _is_prose(row, numeric))
    below = [row for i, row in table.items() if i > first]

    names: Row = []
    start = next(i for i, row in rows.items() if i == first or not _is_title(row, width))
    for i, cells in () if header is False else _candidates(lines[: first + 1], separator):
        if max(filled) < len(cells) <= width and (
            (_words(cells) & numeric and not _numbers(cells))
            or (i in rows and (header or _is_numbered_header(lines[i][0], cells, below)))
        ):
            names, start = cells, i + 1
            break

    filled |= {j for j, name in enumerate(names) if name}
    span = range(min(filled), max(filled) + 1) if below else range(width)
    notes = [f"skipped line {number} as a title" for number, _ in lines[: start - bool(names)]]
    notes += [f"read line {lines[start - 1][0]} as the header"] if names else []
    notes += ["ignored the empty columns at the table's edge"] if len(span) < width else []
    headings = (names + [""] * width)[span.start : span.stop]
    if names and headings[0] in ("", "#"):
        headings[0] = "Unnamed: 0"  # as pandas reads back the index that it wrote
    return Heading(separator, width, span, headings, start, tuple(notes))


def _numbers(row: Row) -> set[int]:
    return {j for j, cell in enumerate(row) if NUMBER.fullmatch(cell)}


def _words(row: Row) -> set[int]:
    """The cells that could be headings: not a number, a mistyped one, or a sign for a missing one."""
    return {j for j, cell in enumerate(row) if not NO_NAME.fullmatch(cell)} - _numbers(row)


def _find_separator(lines: list[Line]) -> str:
    """The first that sets numbers apart on most of these lines."""
    if all(SPACED_DECIMALS.fullmatch(text) for _, text in lines):
        return " "
    for mark in SEPARATORS:
        rows = [split(line, mark) for line in lines]
        if 2 * sum(len(row) > 1 and bool(_numbers(row)) for row in rows) >= len(rows):
            return mark
    return " "


def _is_prose(row: Row, numeric: set[int]) -> bool:
    """Whether a line has mostly words where the data has numbers, as a title or a header does."""
    words, numbers = _words(row), _numbers(row)
    return len(words) >= max(len(numbers), 1) and not numeric <= numbers


def _is_title(row: Row, width: int) -> bool:
    """With no header below it, a lone cell of words. Over two columns it may head one with decimal commas."""
    return len(row) == 1 and width > 2 and not any(mark in row[0] for mark in "\t;,")


def _candidates(lines: list[Line], separator: str) -> Iterator[tuple[int, Row]]:
    """Where the header may be, likeliest first: in prose, in the nearest comment, or in the last line."""
    comments = [i for i, (_, text) in enumerate(lines) if is_comment(text)]
    for i in [*(i for i in range(len(lines) - 1) if i not in comments), *comments[::-1], len(lines) - 1]:
        number, text = lines[i]
        # numpy.savetxt writes a header as it is given, whatever the separator below it.
        for mark in separator + (SEPARATORS if i in comments else ""):
            cells = split((number, re.sub(r"^#( |(?=(?!N/A)\w+[\t;, ]))", "", text)), mark)
            yield i, cells[: max((j + 1 for j, cell in enumerate(cells) if cell), default=0)]


def _is_numbered_header(number: int, row: Row, below: list[Row]) -> bool:
    """Whether a row with numbers in it is a header all the same, such as "id,400,410" or pandas' ",0,1,2"."""
    if not below:
        return False
    if any(is_bookkeeping(row[j]) and not any(is_bookkeeping(other[j]) for other in below) for j in _words(row)):
        return True
    counted = row if row[0] else row[1:]
    if counted != [str(j) for j in range(len(counted))]:
        return False
    over_index = not row[0] and all(other[0] == str(i) for i, other in enumerate(below))
    over_decimals = len(counted) > 1 and not any(cell.lstrip("-").isdigit() for other in below for cell in other[1:])
    if over_index or (over_decimals and len(row) > 2):
        return True
    if over_decimals or len(counted) > 2:
        raise InputError(f"line {number} counts from 0, as pandas heads columns: say with header if it is one")
    return False
