"""The search for the simplest hypotheses that compute what the code computes.

Variations are tried a part at a time, each part on a view that later parts do not affect, so the work is the sum of
the parts' sizes and not their product. What survives is fitted exactly and checked on every number.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, product

import numpy as np

from refvae.conformance.reference.evidence import VALUE, Evidence, View
from refvae.conformance.reference.fitting import ROUGH, fit, is_allowed, settle, with_fitted_formula
from refvae.conformance.reference.kls import FREE_BITS, USUAL_FREE_BITS, has_standard_kl
from refvae.conformance.reference.likelihoods import GUARD, is_cross_entropy
from refvae.conformance.reference.variation import SLOTS, Convention, Hypothesis, Variation

LIKELIHOOD, SAMPLE, KL, POOL = range(len(SLOTS))
MOST_DEPARTURES = 2  # from the conventions; a wrong weight and a wrong constant come on top
NEARLY_SETTLED = 60  # survivors of a part; one step without its noise leaves more
MOST_EVALUATIONS = 1000  # that are then spent on pairs of departures


def choices(variations: list[Variation], slots: Sequence[str], departures: int) -> Iterator[tuple[Variation, ...]]:
    """Every way to fill the slots with exactly this many departures, and with conventions where there are any."""
    own = [variation for variation in variations if variation.slot in slots]
    usual = {slot: [each for each in own if each.slot == slot and isinstance(each, Convention)] for slot in slots}
    for chosen in combinations([each for each in own if not isinstance(each, Convention)], departures):
        taken = {variation.slot for variation in chosen}
        if len(taken) == departures:
            in_open_slots = [usual[slot] for slot in slots if usual[slot] and slot not in taken]
            yield from ((*conventions, *chosen) for conventions in product(*in_open_slots))


class Search:
    def __init__(self, evidence: Evidence, variations: list[Variation] | None = None) -> None:
        self.evidence, self.variations = evidence, variations or evidence.variations()
        self.survivors = cache(self._survivors)
        self._formulas = cache(self._formula)

    def _trials(self, part: int, departures: int) -> Iterator[Hypothesis]:
        """The survivors of the earlier parts, each with enough departures in this one to make up the number."""
        for here in range(departures, -1, -1):
            starts = self.survivors(part - 1, departures - here)
            is_settled = here == departures or len(starts) <= NEARLY_SETTLED
            for earlier in starts:
                yield from (earlier.adding(*chosen) for chosen in choices(self.variations, SLOTS[part], here))
                if part == KL and here and is_settled and (slipped := self._formulas(earlier)):
                    slots = [slot for slot in SLOTS[KL] if not slipped.in_slot(slot)]
                    yield from (slipped.adding(*chosen) for chosen in choices(self.variations, slots, here - 1))

    def _survivors(self, part: int, departures: int) -> list[Hypothesis]:
        """The rough fits through this part that have exactly this many departures."""
        if part < LIKELIHOOD:
            return [] if departures else [self.evidence.specified]
        trials = list(self._trials(part, departures))
        is_wide = departures > 1 and len(self.survivors(part - 1, 1)) > NEARLY_SETTLED
        allowance = self.evidence.evaluations + (MOST_EVALUATIONS if is_wide else np.inf)
        affordable = (trial for trial in trials if self.evidence.evaluations < allowance)
        fits = [found for trial in affordable if (found := self._rough(part, trial))]
        return self._best_of(fits, self.evidence.views[part]) if part == SAMPLE else fits

    def _best_of(self, fits: list[Hypothesis], view: View) -> list[Hypothesis]:
        """Where the decoder hardly reads z, many samplers fit roughly. Those far behind the best are dropped."""
        misses = [0.0 if view.is_empty else fit(self.evidence, each, view, [], 0)[1] for each in fits]
        most = max(10 * min(misses, default=0), ROUGH / 100)
        return [each for each, miss in zip(fits, misses, strict=True) if miss <= most]

    def _formula(self, earlier: Hypothesis) -> Hypothesis | None:
        closed_forms = [each for each in self.variations if (each.slot, each.name) == ("kl", "analytic")]
        if not (closed_forms and has_standard_kl(self.evidence.model)):
            return None
        return with_fitted_formula(self.evidence, earlier.adding(closed_forms[0]))

    def _rough(self, part: int, trial: Hypothesis) -> Hypothesis | None:
        evidence, view = self.evidence, self.evidence.views[part]
        if view.is_empty or (part == POOL and not evidence.is_bound):
            return trial
        own = [variation for variation in trial.variations if variation.slot in SLOTS[part] and variation.guesses]
        of_kl = "factor" if evidence.likelihood_is_flat else "weight"
        free = {LIKELIHOOD: ["factor"], SAMPLE: [], KL: [of_kl, "constant"], POOL: ["constant"]}[part]
        if trial.in_slot("kl formula") == FREE_BITS:
            return self._with_free_bits(trial, view) if part == KL else trial
        if part == KL and trial.in_slot("floor"):  # it may have left no trace in the sample
            free.append("floor")
        starts = [trial.setting({each.slot: guess}) for each in own for guess in each.guesses] or [trial]
        for start in starts:
            found, miss = fit(evidence, start, view, [*free, *(variation.slot for variation in own)], ROUGH / 1e5)
            if miss < ROUGH:
                return found if is_allowed(found) else None
        return None

    def _with_free_bits(self, trial: Hypothesis, view: View) -> Hypothesis | None:
        """The value is continuous in the floor, and so finds it; the gradient jumps, and confirms it."""
        if trial.in_slot("kl") != "analytic" or trial.mistakes:
            return None
        values = View(view.cases, [VALUE])
        starts = [trial.setting({"kl formula": floor}) for floor in USUAL_FREE_BITS]
        fits = [fit(self.evidence, start, values, [], 0) for start in starts]
        for start, _ in sorted(fits, key=lambda each: each[1])[:2]:
            found = fit(self.evidence, start, values, ["kl formula"], 1e-14)[0]
            if is_allowed(found) and fit(self.evidence, found, view, [], 0)[1] < ROUGH:
                return found
        return None

    def explanations(self) -> list[Hypothesis]:
        """Those that give every number, among them all those with the fewest departures."""
        found: list[Hypothesis] = []
        for departures in range(MOST_DEPARTURES + 1):
            found += [each for rough in self.survivors(POOL, departures) for each in settle(self.evidence, rough)]
            # A single value is easily met by a weight or a constant, where one more departure may need neither.
            has_several_values = len(self.evidence.cases) > 1
            if any(has_several_values or not adjustments(each, self.evidence.beta) for each in found):
                break
            if departures and self.survivors(POOL, departures - 1):  # it is near already, and more would only blur
                break
        return found

    def _exact_through(self, part: int) -> list[Hypothesis]:
        """The simplest hypotheses that fit this part: with departures, only if they fit it in every case."""
        evidence, view = self.evidence, self.evidence.views[part]
        if part == SAMPLE and not evidence.is_bound:
            view = view._replace(cases=evidence.whole.cases)
        for departures in range(0 if view.is_empty else MOST_DEPARTURES + 1):
            fits = [fit(evidence, each, view, ["factor", *each.fitted], 0) for each in self.survivors(part, departures)]
            if exact := [each for each, miss in fits if not departures or miss < evidence.tolerance(each)]:
                return exact
        return []

    def _with_a_guard(self, trial: Hypothesis) -> Iterator[Hypothesis]:
        """The trial with a guard, if one fits a block of the decoder's gradient exactly."""
        evidence = self.evidence
        takes_one = is_cross_entropy(evidence.model) and not trial.in_slot("likelihood")
        decoder = [name for name in evidence.model.decoder.blocks if name in evidence.observed[0]]
        for name in decoder if takes_one else ():
            view = View(evidence.views[KL].cases, [name])
            found, miss = fit(evidence, trial.adding(GUARD), view, ["factor", GUARD.slot], 0)
            if miss < evidence.tolerance(found) < found.numbers[GUARD.slot] and is_allowed(found):
                yield found
                return

    def nearest(self) -> Hypothesis:
        """For code that nothing explains: the conventions that leave the fewest digits wrong.

        Its only mistakes are those that fit the likelihood or the sample exactly.
        """
        starts, remaining = [self.evidence.specified], SLOTS
        for part in (LIKELIHOOD, SAMPLE):
            if exact := self._exact_through(part):
                starts, remaining = exact, SLOTS[part + 1 :]
        starts += [guarded for start in starts for guarded in self._with_a_guard(start)]
        slots = [slot for slots in remaining for slot in slots]
        trials = [start.adding(*chosen) for start in starts for chosen in choices(self.variations, slots, 0)]
        _, best = min((_with_agreed_factor(self.evidence, trial) for trial in trials), key=lambda scored: scored[0])
        return _with_steady_offset(self.evidence, best)


def adjustments(hypothesis: Hypothesis, beta: float) -> int:
    """How many of the weight and the constant have a value that was only fitted."""
    is_weight_fitted = hypothesis.weight != beta and abs(hypothesis.weight) > 1e-6
    return [is_weight_fitted, hypothesis.constant != 0].count(True)


@np.errstate(all="ignore")
def _with_agreed_factor(evidence: Evidence, trial: Hypothesis) -> tuple[float, Hypothesis]:
    """How many digits are wrong under the best factor, and the trial with it. A few bad entries do not count."""
    view = evidence.whole
    observed, sizes = evidence.target(view)
    predicted = evidence.predicted(trial.setting({"factor": 1.0}), view)
    lengths = [len(evidence.target(View(view.cases, [name]))[0]) for name in view.blocks]
    votes = np.repeat([(2 if name == VALUE else 1) / n for name, n in zip(view.blocks, lengths, strict=True)], lengths)
    ratios = observed / predicted
    _, first, counts = np.unique(np.arcsinh(1e6 * ratios).round(4), return_index=True, return_counts=True)
    factors = np.append(ratios[first[np.argsort(-counts)[:20]]], trial.factor)

    def wrong_digits(factor: float) -> float:
        errors = np.nan_to_num(np.abs(observed - factor * predicted) / sizes, nan=1)
        return float(votes @ np.log(errors.clip(evidence.tolerance(trial), 1)))

    if len(evidence.cases) == 1 and fit(evidence, trial, evidence.views[LIKELIHOOD], [], 0)[1] < 1e-3:
        factors = factors[-1:]  # one step's other blocks say too little of it
    best = min(factors[np.isfinite(factors) & (factors != 0)].tolist() or [1.0], key=wrong_digits)
    return wrong_digits(best), trial.setting({"factor": best})


def _with_steady_offset(evidence: Evidence, trial: Hypothesis) -> Hypothesis:
    """If every value is off by the same amount, that is a constant, whatever else is wrong."""
    view = View(evidence.whole.cases, [VALUE])
    offsets = (evidence.target(view)[0] - evidence.predicted(trial, view)) / trial.factor
    slack = evidence.tolerance(trial) * evidence.outcome(trial, 0).size
    is_steady = len(offsets) > 1 and np.ptp(offsets) < slack < abs(offsets[0]) / 10
    return trial.setting({"constant": float(offsets[0])}) if is_steady else trial
