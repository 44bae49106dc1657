"""What counts as proof. Every check's verdicts come through here, and nothing here knows what a VAE is.

A description of the code, right or wrong, counts only if the numbers that it predicts are the code's. A law counts as
broken only at a point where the code misses it by far more than rounding.
"""

import math
from collections.abc import Iterable

from refvae.judging.catalogue import FAULTS, UNLISTED
from refvae.judging.measurements import Comparison, Gap, Proof
from refvae.judging.statements import Doubt, Fault, Statements

CLEAR_MISS = 3.0  # in units of the slack, which is itself several times the worst honest rounding
MOST_SHOWN = 4


def holds(proof: Iterable[Comparison]) -> bool:
    return all(comparison.miss <= 1 for comparison in proof)


def is_broken(comparison: Comparison) -> bool:
    """A NaN of the code's is a clear miss. One in what was worked out for it shows nothing."""
    return comparison.miss > CLEAR_MISS and not math.isnan(comparison.expected + comparison.slack)


def in_words(comparison: Comparison) -> str:
    """As in "encoder.mean.bias[2] is 0.31, and should be 0.3"."""
    entry = str(list(comparison.entry)) if comparison.entry else ""
    return f"{comparison.quantity}{entry} is {comparison.found:.9g}, and should be {comparison.expected:.9g}"


def doubt_of(gap: Gap) -> Doubt:
    return Doubt(*gap)


def if_rebuilt(proof: Proof, statements: Statements) -> Statements:
    """The statements that rest on a description, if its proof holds and is not empty. Otherwise, a doubt."""
    if proof and holds(proof):
        yield from statements
    else:
        worst = max(proof, key=lambda comparison: comparison.miss, default=None)
        yield Doubt("not-rebuilt", in_words(worst) if worst else "nothing was compared")


def if_rebuilt_afresh(proof: Proof, statements: Statements) -> Statements:
    """The same, for a description that was fitted: it may show a fault at the user's batch, but cannot pass there."""
    yield from if_rebuilt(proof, statements)
    if not any(comparison.is_fresh for comparison in proof):
        yield Doubt("not-rebuilt", "nothing was compared at a fresh point")


def counterexample(comparisons: Proof) -> Statements:
    """A fault without a name, if one of these misses clearly. Otherwise, a doubt."""
    broken = [in_words(comparison) for comparison in comparisons if is_broken(comparison)]
    if broken:
        yield Fault(UNLISTED, "\n  ".join([FAULTS[UNLISTED].text, *broken[:MOST_SHOWN]]))
    else:
        yield from if_rebuilt(comparisons, iter(()))
