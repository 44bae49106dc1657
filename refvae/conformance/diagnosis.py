"""The search for the simplest variants that compute what the candidate computes.

Options are tried a stage at a time, each stage on a view that later stages do not affect, so the work is the
sum of the stages' sizes and not their product. What survives is fitted exactly and checked on every number.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, product

import numpy as np

from refvae.conformance.evidence import VALUE, Evidence, Explanation, View
from refvae.conformance.faults import STAGES, Option
from refvae.distributions.bernoulli import Bernoulli
from refvae.estimators import ESTIMATORS

MOST_FAULTS = 2  # among the options; a wrong weight and a wrong constant come on top
ROUGH = 5e-3  # a stage keeps what fits this well, which leaves room for a guard or a floor
SMALL_NUMBERS = {"floor": 1e-2, "guard": 1e-3}  # harmless additions that right code makes, and their limits


@np.errstate(all="ignore")
def fit_numbers(
    evidence: Evidence, start: Explanation, view: View, free: Sequence[str], goal: float, linear: bool
) -> tuple[Explanation, float]:
    """Gauss–Newton on the factor and the `free` numbers: the best explanation, and its largest relative miss.

    Where the numbers enter `linear`ly, one step is exact.
    """
    observed, sizes, is_value = evidence.target(view)
    current, best, base = start, (start, np.inf), evidence.predicted(start.variant, view)
    for _ in range(20):
        numbers = {name: getattr(current.variant, name) for name in free}
        columns = [base]
        for name, number in numbers.items():
            step = 1.0 if linear else 1e-7 * (abs(number) + (0.01 if name in SMALL_NUMBERS else 1))
            moved = current.setting(**{name: number + step}).variant
            columns.append(is_value if name == "constant" else (evidence.predicted(moved, view) - base) / step)
        design = np.column_stack(columns) / sizes[:, None]
        if not np.isfinite(design).all():
            break
        norms = np.abs(design).max(0) + 1e-300
        solution = np.linalg.lstsq(design / norms, observed / sizes, rcond=1e-9)[0] / norms
        miss = float(np.abs(design @ solution - observed / sizes).max())
        if not solution[0]:
            break
        moves = dict(zip(free, (solution[1:] / solution[0]).tolist(), strict=True))
        current = current.setting(**{name: numbers[name] + moves[name] for name in free})._replace(factor=solution[0])
        if not linear:
            base = evidence.predicted(current.variant, view)
            miss = float(np.abs((current.factor * base - observed) / sizes).max())
        stalled = not miss < 0.7 * best[1]
        best = (current, miss) if miss < best[1] else best
        if linear or stalled or miss < goal:
            break
    return best


def _fitted(explanation: Explanation) -> list[str]:
    return ["noise_number"] * any(option.guesses for option in explanation.options)


def _choices(options: list[Option], slots: Sequence[str], faults: int) -> Iterator[tuple[Option, ...]]:
    """Every way to fill the slots with exactly this many faults, and with conventions where there are any."""
    mine = [option for option in options if option.slot in slots]
    for chosen in combinations([option for option in mine if option.review], faults):
        if len(taken := {option.slot for option in chosen}) == faults:
            rest = [[o for o in mine if o.slot == slot and not o.review] for slot in slots if slot not in taken]
            yield from ((*conventions, *chosen) for conventions in product(*filter(None, rest)))


def _settle(evidence: Evidence, rough: Explanation) -> list[Explanation]:
    """The exact forms of a rough fit that have the fewest numbers changed; none if it was only near."""
    tolerance, plain = evidence.tolerance(rough.variant), {"weight": evidence.beta, "constant": 0.0}
    guardable = isinstance(evidence.model.likelihood, Bernoulli) and not rough.variant.likelihood
    small = [name for name in SMALL_NUMBERS if guardable or name != "guard"]

    @cache
    def attempt(*free: str) -> Explanation | None:
        start = rough.setting(**{name: value for name, value in plain.items() if name not in free})
        numbers = [*free, *_fitted(rough)]
        linear = set(numbers) <= ({"constant"} if ESTIMATORS[evidence.estimator].bound else set(plain))
        found, miss = fit_numbers(evidence, start, evidence.whole, numbers, tolerance / 100, linear)
        return found if miss < 100 * tolerance and not evidence.wrong_blocks(found) else None

    def simplest(*free: str) -> Explanation | None:
        for extra in (extra for n in range(len(small) + 1) for extra in combinations(small, n)):
            found = attempt(*free, *extra)
            if found and all(0 < getattr(found.variant, name) <= SMALL_NUMBERS[name] for name in extra):
                return found
        return None

    if found := attempt():
        return [found]
    if not (attempt(*plain) or attempt(*plain, *small)):
        return []
    for n in range(3):
        if exact := [found for free in combinations(plain, n) if (found := simplest(*free))]:
            return exact
    return []


class Diagnosis:
    def __init__(self, evidence: Evidence, options: list[Option]) -> None:
        self.evidence, self.options, self.views = evidence, options, evidence.views()
        self.survivors = cache(self._survivors)

    def _survivors(self, stage: int, faults: int) -> list[Explanation]:
        """The rough fits through this stage that have exactly this many faults."""
        if stage < 0:
            return [Explanation().setting(weight=self.evidence.beta, estimator=self.evidence.estimator)] * (not faults)
        found: list[Explanation | None] = []
        for here in range(faults + 1):
            for alike in self._groups(stage, self.survivors(stage - 1, faults - here)):
                for chosen in _choices(self.options, STAGES[stage], here):
                    fits = (self._rough(stage, each.adding(*chosen)) if chosen else each for each in alike)
                    found += [first, *fits] if (first := next(fits)) else []
        return [fit for fit in found if fit]

    def _groups(self, stage: int, earlier: list[Explanation]) -> list[list[Explanation]]:
        """Likelihoods that differ only by a factor stand or fall together in the sampler's stage."""
        if stage != 1 or not all(self.views[1]):
            return [[each] for each in earlier]
        groups: dict[bytes, list[Explanation]] = {}
        for each in earlier:
            direction = self.evidence.predicted(each.variant, self.views[1])
            groups.setdefault((direction / np.abs(direction).max()).round(3).tobytes(), []).append(each)
        return list(groups.values())

    def _rough(self, stage: int, trial: Explanation) -> Explanation | None:
        evidence, view = self.evidence, self.views[stage]
        if not all(view):
            return trial  # the model has nothing that would show this stage alone
        free = {"kl": ["weight", "constant"], "pool": ["constant"]}.get(STAGES[stage][0], _fitted(trial))
        if "weight" in free and evidence.likelihood_is_flat:
            free = ["constant"]
        guesses = [guess for option in trial.options for guess in option.guesses] if "noise_number" in free else []
        for start in [trial.setting(noise_number=guess) for guess in guesses] or [trial]:
            found, miss = fit_numbers(evidence, start, view, free, ROUGH / 1000, linear=not guesses)
            if miss < ROUGH:
                return None if _idle(found) else found
        return None

    def explanations(self) -> list[Explanation]:
        """Exact explanations, all those with the fewest faults among them; none if no variant matches."""
        found: list[Explanation] = []
        for faults in range(MOST_FAULTS + 1):
            found += [e for rough in self.survivors(len(STAGES) - 1, faults) for e in _settle(self.evidence, rough)]
            # A single value is easily met by a weight or a constant, where one more option may need neither.
            settled = any(len(self.evidence.cases) > 1 or not self.evidence.adjusted(e) for e in found)
            if settled or (faults and self.survivors(len(STAGES) - 1, faults - 1)):
                break
        return found

    def nearest(self) -> Explanation:
        """For a candidate that matches nothing: the variant that leaves the fewest blocks wrong.

        It has only such faults as fit an early stage exactly, and its factor is one that most blocks agree on.
        """
        evidence, start, done = self.evidence, self.survivors(-1, 0), 0
        for stage, view in enumerate(self.views[:2]):
            wide = view._replace(cases=evidence.whole.cases) if stage and self.views[2] == self.views[3] else view
            for faults in range(MOST_FAULTS + 1):
                fits = [
                    fit_numbers(evidence, e, wide, _fitted(e), 0, False)
                    for e in self.survivors(stage, faults) * all(view)
                ]
                if exact := [e for e, miss in fits if not faults or miss < evidence.tolerance(e.variant)]:
                    start, done = exact, stage + 1
                    break
        slots = [slot for stage in STAGES[done:] for slot in stage]
        start = [*start, *(guarded for each in start for guarded in self._guarded(each))]
        trials = [each.adding(*chosen) for each in start for chosen in _choices(self.options, slots, 0)]
        best = min(map(self._agreed, trials), key=lambda scored: scored[0])[1]
        outcomes = [evidence.outcome(best.variant, i) for i in evidence.whole.cases]
        offsets = [seen[VALUE][0] / best.factor - o.value for seen, o in zip(evidence.observed, outcomes, strict=True)]
        slack = evidence.tolerance(best.variant) * outcomes[0].size
        return (
            best.setting(constant=offsets[0])
            if len(offsets) > 1 and np.ptp(offsets) < slack < abs(offsets[0]) / 10
            else best
        )

    def _guarded(self, trial: Explanation) -> Iterator[Explanation]:
        """The trial with a guard, if one fits a block of the decoder's gradient exactly."""
        evidence, (cases, _) = self.evidence, self.views[2]
        for name in evidence.model.decoder.blocks if isinstance(evidence.model.likelihood, Bernoulli) else ():
            found, miss = fit_numbers(evidence, trial, View(cases, [name]), ["guard"], 0, False)
            if miss < evidence.tolerance(found.variant) < found.variant.guard < SMALL_NUMBERS["guard"]:
                yield found
                return

    @np.errstate(all="ignore")
    def _agreed(self, trial: Explanation) -> tuple[float, Explanation]:
        """A score, the lower the fewer digits are wrong; and the trial, with the factor that scores best."""
        observed, sizes, is_value = self.evidence.target(self.evidence.whole)
        predicted = self.evidence.predicted(trial.variant, self.evidence.whole)
        _, block, lengths = np.unique(sizes, return_inverse=True, return_counts=True)
        ratios = observed / predicted  # the true factor is one that many entries agree on
        _, first, votes = np.unique(np.arcsinh(1e6 * ratios).round(4), return_index=True, return_counts=True)
        ratios = np.append(ratios[first[np.argsort(-votes)[:20]]], trial.factor)
        floor, scores = self.evidence.tolerance(trial.variant), []
        for factor in ratios[np.isfinite(ratios) & (ratios != 0)].tolist() or [1.0]:
            digits = np.log(np.clip(np.nan_to_num(np.abs(observed - factor * predicted) / sizes, nan=1), floor, 1))
            scores.append((float(digits @ ((1 + is_value) / lengths[block])), factor))
        return min(scores)[0], trial._replace(factor=min(scores)[1])


def _idle(trial: Explanation) -> bool:
    """Whether a fitted number has come to where its option is no longer the fault that it names."""
    return any(abs(trial.variant.noise_number - value) < 1e-5 for o in trial.options for value in o.unless)
