"""The diagnosis's power, as the table of notes/faults.md: python -m tests.bench.diagnosis [SEED]"""

import os
import sys
import time
from collections import Counter

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import torch

import refvae
from refvae.measuring.port.cases import ordinary_case
from tests.measuring.port.formulas import random_vae, untruths
from tests.measuring.port.suspects import FAULTS, random_pair, random_suspect

EACH, PAIRS, UNLISTED, RIGHT, CHANGED = 8, 100, 40, 1000, 400
# One function has both names, and a report gives one of them.
ALIASES = {"variance-as-scale": "kl-sigma-for-variance", "kl-sigma-for-variance": "variance-as-scale"}
# In these pairs the first fault leaves the second nothing to change, or makes the same function as it.
MASKS = [
    ("sample-detached", "prior-gradient-missing"),
    ("iwae-mean-of-logs", "iwae-log-k-missing"),
    ("iwae-weights-not-detached", "iwae-log-k-missing"),
    ("noise-ignored", "variance-as-scale"),
    *(("noise-ignored", fault) for fault in FAULTS if fault.startswith("iwae")),
]
seconds = []


def verify(candidate, suspect):
    start = time.perf_counter()
    report = refvae.verify(candidate, suspect.model, estimator=suspect.estimator)
    seconds.append(time.perf_counter() - start)
    return report


def gradcheck_objects(suspect, rng):
    """Whether torch.autograd.gradcheck, in float64 and at its defaults, rejects the suspect."""
    suspect.dtype = torch.float64
    case = ordinary_case(suspect.model, "", (3, 2) if suspect.estimator == "iwae" else (2,), rng)
    params = [torch.tensor(p.T if suspect.transposed else p, requires_grad=True) for p in case.params.values()]
    x, eps = torch.tensor(0.1 + 0.8 * case.x), torch.tensor(case.eps)

    def objective(*blocks):
        return suspect.objective(dict(zip(case.params, blocks, strict=True)), x, eps)

    return not torch.autograd.gradcheck(objective, params, raise_exception=False, check_undefined_grad=False)


def judge(suspect):
    report, faults = verify(suspect, suspect), set(suspect.faults)
    visible = faults - {second for first, second in MASKS if first in faults}
    named = all(fault in report.causes or ALIASES.get(fault) in report.causes for fault in visible)
    misnamed = set(report.causes) - faults - set(map(ALIASES.get, faults))
    if not named or misnamed:
        print(suspect.faults, suspect.kl, report.causes, file=sys.stderr)
    return Counter(caught=report.verdict == "fail", named=named, misnamed=bool(misnamed))


def unlisted(rng):
    """One entry of a right float64 gradient is off by 1e-6 of itself."""
    suspect = random_suspect(rng, dtype=torch.float64)
    block, place = rng.choice(list(suspect.model.layout.blocks)), rng.integers(10**6)

    def candidate(*arguments):
        value, G = suspect(*arguments)
        G[block].flat[place % G[block].size] *= 1 + 1e-6
        return value, G

    report = verify(candidate, suspect)
    return Counter(caught=report.verdict == "fail", named=report.blocks == [block], misnamed=bool(report.causes))


def row(name, trials, tally, gradcheck=""):
    print(
        f"| {name} | {trials} | {tally['caught']} | {tally['named']} | {tally['misnamed']} | {gradcheck} |", flush=True
    )


def catalogued(rng):
    print("| Candidates for `verify` | Tried | Failed | Named | Also misnamed | Failed by `gradcheck` |")
    print("|---" * 6 + "|")
    dtypes = [torch.float32, torch.float64] * (EACH // 2)
    suspects = [random_suspect(rng, fault, dtype=dtype) for fault in FAULTS for dtype in dtypes]
    tally = sum(map(judge, suspects), Counter())
    for suspect in suspects:  # stl is right, but is no derivative: do not let it count for gradcheck
        suspect.kl = suspect.kl.replace("stl", "sampled")
    by_gradcheck = sum(gradcheck_objects(suspect, rng) for suspect in suspects)
    row(f"One of {len(FAULTS)} faults", len(suspects), tally, by_gradcheck)
    row("Two faults", PAIRS, sum((judge(random_pair(rng)) for _ in range(PAIRS)), Counter()))
    row("One entry off by 1e-6 (named: its block)", UNLISTED, sum((unlisted(rng) for _ in range(UNLISTED)), Counter()))
    rights = [random_suspect(rng) for _ in range(RIGHT)]
    print(f"| Right (failed: any verdict but pass) | {RIGHT} | {sum(not verify(s, s) for s in rights)} | | | |")
    print("\nseconds a call: median {:.2f}, 95% {:.2f}, most {:.2f}\n".format(*np.quantile(seconds, [0.5, 0.95, 1])))


def changed_formulas(rng):
    """A quarter of the VAEs are right; each of the others has a slip in one formula."""
    tally = Counter()
    for part in [None, "sample", "kl", "likelihood"] * (CHANGED // 4):
        vae = random_vae(rng, part)
        for check, report in vae.reports(rng).items():
            found = untruths(vae, report)
            tally.update((check, each) for each in [*found, f"{'wrong' if part else 'right'}: {report.verdict}"])
            if found:
                print(check, found, vae.formulas[part or "kl"], report, file=sys.stderr)
    columns = ["right: pass", "wrong: fail", "wrong: inconclusive", "right, and failed", "wrong, and passed"]
    columns += ["a right part blamed", "a wrong number"]
    print(f"| Check | {' | '.join(map(str.capitalize, columns))} |\n" + "|---" * (len(columns) + 1) + "|")
    for check in ("audit", "verify", "verify_step"):
        print(f"| `{check}` | {' | '.join(str(tally[check, column]) for column in columns)} |")


if __name__ == "__main__":
    for table in (catalogued, changed_formulas):
        table(np.random.default_rng(int(sys.argv[1]) if sys.argv[1:] else 0))
