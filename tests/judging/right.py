"""The measurements of a right VAE, made by hand: a loss that is summed over the batch. No size divides another."""

from dataclasses import replace

from refvae.judging.judge import judge
from refvae.judging.measurements import (
    Balance,
    Comparison,
    Declared,
    Kl,
    Likelihood,
    Measurements,
    Sample,
    Sizes,
    Weighing,
)
from refvae.support.place import Place

ROWS, PIXELS, LATENTS, DRAWS = 17, 23, 3, 5
SIZES = Sizes(ROWS, 1, (PIXELS,), (PIXELS,), (LATENTS,), (LATENTS,))
HERE, THERE = Place("vae.py", 7, "loss"), Place("vae.py", 9, "loss")


def missing_by(slacks, is_fresh=True):
    return Comparison("value", 2 + slacks / 4, 2.0, 0.25, is_fresh)


PROOF = (missing_by(0, is_fresh=False), missing_by(0))


def weighed(kl=1.0, likelihood=1.0, sizes=SIZES, **fields):
    return Weighing(kl, likelihood, sizes, **fields)


def measured(*weighings, sample=(), kl=(), likelihood=(), balance=(), **whole):
    """Each part is given as the fields in which it differs from the right one."""
    right = Measurements(
        (replace(Sample(PROOF, place=HERE), **dict(sample)),),
        (replace(Kl(PROOF, place=THERE), **dict(kl)),),
        (replace(Likelihood(PROOF, "Bernoulli", entries=ROWS * PIXELS), **dict(likelihood)),),
        replace(Balance(weighings or (weighed(),), PROOF, row_counts=(ROWS,), slack=1e-3), **dict(balance)),
    )
    return replace(right, **whole)


def judged(*weighings, declared=(), **changes):
    return judge([measured(*weighings, **changes)], Declared(**dict(declared)))


def check(report, outcome, words=""):
    """`outcome` is "pass"; or all that does not pass, as in "kl: kl-formula, balance? formula-weight"."""
    failed = " ".join(part for part, status in report.parts.items() if status == "fail")
    found = [f"{failed}: {' '.join(report.causes)}".strip()] if failed else []
    found += [f"{part}? {reason}" for part, reason in report.reasons.items()]
    verdict = "fail" if ":" in outcome else "inconclusive" if "?" in outcome else "pass"
    assert (report.verdict, ", ".join(found) or "pass") == (verdict, outcome), str(report)
    assert words in " ".join(str(report).split()) + "$", str(report)  # "$" stands for the end of the report
    return report
