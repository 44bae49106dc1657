"""The ways to read the terms that score data: which of them are the likelihood, and which are further terms."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

from refvae.judging.measurements import Gap, Likelihood
from refvae.measuring.gaps import Unmeasurable, attempt
from refvae.measuring.step.density import OTHER, Density, find_density, no_density
from refvae.measuring.step.likelihood import Scored, cell_weights, measure_density
from refvae.measuring.step.pieces import Piece, find_pieces, modelled, variants, with_normalisers
from refvae.measuring.step.roles import Roles
from refvae.measuring.step.rows import mixed_rows
from refvae.measuring.step.terms import WeightedSum
from refvae.recording.replay import NotReplayable

MOST_MEASURED_A_SITE = 2  # of the pieces that one line of a loop makes; the others are taken to be the same density
MOST_READINGS = 6


class Option(NamedTuple):
    """One way to read a piece."""

    piece: Piece
    found: Scored | Likelihood | Gap  # a `Likelihood` alone is one that is shown to be no density

    @property
    def measured(self) -> Likelihood | Gap:
        return self.found.likelihood if isinstance(self.found, Scored) else self.found


def _measured(piece: Piece, loss: WeightedSum) -> Scored | Likelihood:
    """As the first variant that is a density. If none is, what was found of the piece as it is written stands."""
    failures: list[Likelihood | Exception] = []
    for variant in variants(piece):
        try:
            found = find_density(variant)
        except (Unmeasurable, NotReplayable) as error:
            failures.append(error)
            continue
        if isinstance(found, Density):
            return measure_density(found, loss)
        failures.append(found)
    if isinstance(failures[0], Exception):
        raise failures[0]
    return failures[0]


def _with_rows(piece: Piece, found: Scored | Likelihood | Gap) -> Scored | Likelihood | Gap:
    mixed = mixed_rows(piece)
    if mixed is None:
        return found
    if isinstance(found, Scored):
        return found._replace(likelihood=replace(found.likelihood, mixed_rows=mixed))
    return no_density(piece, mixed_rows=mixed)


def _options(piece: Piece, loss: WeightedSum) -> list[Option]:
    """The whole piece; and, unless that is a known density, each of its sums, as in `bce.sum() + 0.1 * mse.mean()`.

    The terms of a single sum are taken apart only if each is a density. So a weighted cross-entropy stays whole.
    """
    options = [Option(piece, attempt(_measured, piece, loss))]
    whole = options[0].measured
    weights = [abs(term.weight.mean()) for term in piece.terms]
    is_known = isinstance(whole, Likelihood) and whole.name not in ("", OTHER) and min(weights) > 0.01 * max(weights)
    if len(piece.terms) > 1 and not is_known:
        sites = list(dict.fromkeys(term.site for term in piece.terms))
        parts = [[term for term in piece.terms if term.site == each] for each in sites]
        pieces = [replace(piece, terms=tuple(terms)) for terms in (parts if len(sites) > 1 else zip(piece.terms))]
        apart = [Option(part, attempt(_measured, part, loss)) for part in pieces]
        if len(sites) > 1 or all(isinstance(option.found, Scored) for option in apart):
            options = [option for option in (*apart, *options) if isinstance(option.found, Scored)] or options
    return [option._replace(found=attempt(_with_rows, *option)) for option in options]


def _borrowed(piece: Piece, other: Option) -> Option:
    """The same density for another turn of a loop, with that turn's own weights."""
    if not isinstance(other.found, Scored):
        return Option(piece, other.found)
    own = replace(piece, normalisers=piece.normalisers if other.found.piece.normalisers else ())
    theirs = other.found.likelihood
    their_weight = other.piece.weight
    has_inner_mask = theirs.entries < other.piece.first.size and bool(their_weight.all())
    weight = theirs.weight / their_weight[their_weight != 0].mean() * cell_weights(own, has_inner_mask)
    counting = weight[weight != 0]
    entries = piece.first.size * counting.size / weight.size
    likelihood = replace(theirs, entries=entries, weight=float(counting.mean()) if counting.size else theirs.weight)
    if theirs.constant:
        has_factorials = theirs.is_discrete and theirs.name not in ("Bernoulli", "categorical")  # of the data
        constant = None if has_factorials else theirs.constant * entries / theirs.entries
        likelihood = replace(likelihood, constant=constant)
    return Option(own, Scored(own, likelihood, weight, other.found.classes))


def likelihood_readings(roles: Roles, loss: WeightedSum) -> Iterator[list[Option]]:
    """Each reading has one option for each array of data and each draw. The likeliest comes first."""
    step = loss.step
    pieces = modelled(find_pieces(roles, step))
    if not pieces:
        raise Unmeasurable("not-a-bound" if roles.entangled else "no-likelihood")
    used = {term for piece in pieces for term in piece.terms}
    spare = [term for term in (*roles.rest, *roles.scoring) if term not in used]
    rivals: dict[object, list[Option]] = {}  # the options for the same data from the same draws
    measured: dict[object, list[list[Option]]] = {}  # by site
    for piece in with_normalisers(pieces, spare):
        alike = measured.setdefault((*(term.node.place for term in piece.all_terms), piece.first.shape[1:]), [])
        is_borrowed = len(alike) >= MOST_MEASURED_A_SITE and all(len(options) == 1 for options in alike)
        alike.append([_borrowed(piece, alike[0][0])] if is_borrowed else _options(piece, loss))
        rivals.setdefault((piece.coverage, piece.latents), []).extend(alike[-1])
    for options in rivals.values():
        options[:] = [option for option in options if isinstance(option.found, Scored)] or options[:1]
    readings = [list(chosen) for chosen in islice(product(*rivals.values()), MOST_READINGS)]
    largest = max(pieces, key=lambda piece: piece.batch.size)
    for reading in readings:
        yield reading
        without_labels = [option for option in reading if not option.piece.is_a_label_of(largest)]
        if len(without_labels) < len(reading):
            yield without_labels
