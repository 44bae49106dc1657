"""Verdicts on generated programs, half of them with a slip: python -m tests.bench.programs [COUNT [SEED]]

One in ten is in JAX, which takes ten times as long.
"""

import sys
import traceback
import warnings
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.measuring.step.programs import programs

OUTCOMES = ("right", "misnamed", "undecided", "false", "exception")


def tally(framework, is_wrong, count, start):
    found = Counter()

    @seed(start)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs([framework], is_wrong))
    def run(program):
        try:
            report, outcome = program.outcome()
        except Exception:
            report, outcome = traceback.format_exc(), "exception"
        found[outcome] += 1
        if outcome != "right":
            print(f"{outcome}: {program}\n{report}\n", file=sys.stderr, flush=True)

    run()
    return found


def main(count=5000, start=0):
    warnings.filterwarnings("error", "refvae has a bug")
    print(f"| Programs | Tried | {' | '.join(OUTCOMES)} |\n|---|---|{'---|' * len(OUTCOMES)}")
    for framework, share in (("torch", 0.45), ("jax", 0.05)):
        for is_wrong in (False, True):
            found = tally(framework, is_wrong, round(share * count), start)
            counts = " | ".join(str(found[outcome]) for outcome in OUTCOMES)
            print(f"| {framework}, {'with a slip' if is_wrong else 'right'} | {found.total()} | {counts} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
