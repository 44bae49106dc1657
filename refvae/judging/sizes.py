"""Explaining a KL's weight by the sizes of the arrays: a mean was taken where a sum belongs."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

from refvae.judging.measurements import Sizes


class Divisor(NamedTuple):
    """A number that a term may have been divided by, beside the rows and the draws."""

    size: float
    words: str = ""
    is_partial: bool = False  # only some of a row's axes


NOTHING = Divisor(1)


class Explanation(NamedTuple):
    cause: str
    text: str


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4)


def _divisors(wholes: Sequence[float], all_axes: Sequence[int], noun: str) -> Iterator[Divisor]:
    """The whole of a row, counted in each way, and then some of its axes."""
    for size in dict.fromkeys(wholes):
        if size > 1:
            remark = "" if size % 1 == 0 else " that a row has on average"
            yield Divisor(size, f"the {size:,.6g} {noun}{remark}")
    axes = [size for size in all_axes if size > 1]
    parts = {math.prod(chosen): chosen for count in range(1, len(axes)) for chosen in combinations(axes, count)}
    for size, chosen in parts.items():
        words = f"{'an axis' if len(chosen) == 1 else 'axes'} of {' × '.join(map(str, chosen))} {noun}"
        yield Divisor(size, words, is_partial=True)


def _worded(of_likelihood: list[Divisor], of_kl: list[Divisor]) -> str:
    clauses = []
    for term, divisors in (("likelihood", of_likelihood), ("KL", of_kl)):
        if divisors:
            clauses.append(f"the {term} is divided by {' and by '.join(divisor.words for divisor in divisors)}")
    if len(clauses) == 1:
        clauses.append(f"the {'KL' if of_likelihood else 'likelihood'} is not")
    return ", and ".join(clauses)


def explain(ratio: float, kl_weight: float, sizes: Sizes) -> list[Explanation]:
    """The simplest readings of `ratio`, the KL's weight against the likelihood. `kl_weight` is that in the loss.

    Sizes often fit by chance, so a mean over only some axes counts only if it is all that scales the KL.
    """
    of_data = list(_divisors(sizes.data, sizes.data_axes, "entries of the data"))
    of_latents = list(_divisors(sizes.latents, sizes.latent_axes, "latents"))
    data_wholes = [divisor for divisor in of_data if not divisor.is_partial]
    rows = Divisor(sizes.rows, f"the {sizes.rows:,} rows")
    draws = Divisor(sizes.draws, f"the {sizes.draws:,} draws")
    # The rows or the draws may also divide the likelihood alone, or the KL alone.
    one_sided = [(NOTHING, NOTHING), (rows, NOTHING), (draws, NOTHING), (NOTHING, rows), (NOTHING, draws)]
    usual = [1, sizes.rows, sizes.draws, sizes.rows * sizes.draws]  # what divides the whole of a right loss

    if close(ratio, 1):
        return []
    borne_out: dict[Explanation, int] = {}  # by the KL's weight in the loss; each with its number of divisors
    possible: dict[Explanation, int] = {}
    for data, kl, (more_data, more_kl) in product([NOTHING, *of_data], [NOTHING, *of_latents, *data_wholes], one_sided):
        cancels = data == kl and data != NOTHING
        if cancels or not close(ratio, data.size * more_data.size / kl.size / more_kl.size):
            continue
        if data != NOTHING and kl == NOTHING:
            cause = "likelihood-averaged"
        elif data == NOTHING and kl in of_latents:
            cause = "kl-averaged"
        else:
            cause = "kl-weighted"
        over_data = [divisor for divisor in (data, more_data) if divisor.size > 1]
        over_kl = [divisor for divisor in (kl, more_kl) if divisor.size > 1]
        if not over_data and over_kl == [draws]:
            text = f"the likelihood is summed over {draws.words}, and the KL is counted once"
        else:
            text = _worded(over_data, over_kl)
        if any(close(abs(kl_weight) * kl.size * divisor, 1) for divisor in usual):
            borne_out[Explanation(cause, text)] = len(over_data + over_kl)
        elif not (data.is_partial or kl.is_partial):
            possible[Explanation(cause, text)] = len(over_data + over_kl)
    readings = borne_out or possible
    return [reading for reading, divisors in readings.items() if divisors == min(readings.values())]
