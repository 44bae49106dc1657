"""Explaining a KL's weight by the sizes of the arrays: a mean was taken where a sum belongs."""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple


class Sizes(NamedTuple):
    rows: int
    draws: int
    data: list[float]  # a row's entries, counted in each way that someone might: masked or not, classes or not
    data_axes: list[int]
    latents: list[int]  # a row's latents: in this group, and in all
    latent_axes: list[int]


class Divisor(NamedTuple):
    """A number that a term may have been divided by, beside the rows and the draws."""

    size: float
    words: str = ""
    is_partial: bool = False  # only some of a row's axes


class Explanation(NamedTuple):
    cause: str
    text: str


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4)


def _divisors(wholes: list[float] | list[int], axes: list[int], noun: str) -> Iterator[Divisor]:
    yield Divisor(1)
    yield from (Divisor(size, f"the {size:,.6g} {noun}") for size in dict.fromkeys(wholes) if size > 1)
    axes = [size for size in axes if size > 1]
    parts = {math.prod(chosen): chosen for count in range(1, len(axes)) for chosen in combinations(axes, count)}
    for size, chosen in parts.items():
        yield Divisor(
            size, f"{'an axis' if len(chosen) == 1 else 'axes'} of {' × '.join(map(str, chosen))} {noun}", True
        )


def explain(ratio: float, kl_weight: float, sizes: Sizes) -> list[Explanation]:
    """The simplest readings of `ratio`, the KL's weight against the likelihood. `kl_weight` is that in the loss.

    Sizes often fit by chance, so a mean over only some axes counts only if it is all that scales the KL.
    """
    of_data = list(_divisors(sizes.data, sizes.data_axes, "entries of the data"))
    of_latents = list(_divisors(sizes.latents, sizes.latent_axes, "latents"))
    shared = [(1, ""), *((n, f"the {n} {noun}") for n, noun in ((sizes.rows, "rows"), (sizes.draws, "draws")) if n > 1)]
    readings: dict[Explanation, tuple[bool, int]] = {}
    for data, kl, (count, words), power in product(of_data, [*of_latents, *of_data[1:]], shared, (1, -1)):
        if not close(ratio, data.size / kl.size * count**power) or (data == kl and kl.size > 1):
            continue
        plain = [sizes.rows**i * sizes.draws**j for i in (0, 1) for j in (0, 1)]
        is_borne_out = any(close(abs(kl_weight) * kl.size * divisor, 1) for divisor in plain)
        if (data.is_partial or kl.is_partial) and not is_borne_out:
            continue
        over_data = [each for each in (data.words, words * (power > 0)) if each]
        over_kl = [each for each in (kl.words, words * (power < 0)) if each]
        clauses = [f"the likelihood is averaged over {' and '.join(over_data)}"] * bool(over_data)
        verb = "averaged over" if kl in of_latents else "divided by"
        clauses += [f"the KL is {verb} {' and '.join(over_kl)}"] * bool(over_kl)
        if not clauses:
            continue
        text = ", and ".join(clauses) + (f", and the {'KL' if over_data else 'likelihood'} is not" * (len(clauses) < 2))
        cause = "kl-weighted"
        if data.size > 1 and kl.size == 1:
            cause = "likelihood-averaged"
        elif data.size == 1 and kl.size > 1 and kl in of_latents:
            cause = "kl-averaged"
        readings[Explanation(cause, text)] = (not is_borne_out, len(over_data) + len(over_kl))
    return [reading for reading, rank in readings.items() if rank == min(readings.values())]
