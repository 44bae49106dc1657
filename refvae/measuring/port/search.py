"""The search for the plainest spelling that gives all of a port's numbers.

It goes part by part, on numbers that the later parts do not affect. With the decoder cut off from z, its gradient shows
the likelihood alone. Once it reads z, that gradient shows the sample too. The encoder's gradient then shows the KL.
Where all draws are alike it does not matter how they are pooled, so the pool comes last.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import numpy as np

from refvae.judging.formula import RIGHT, RIGHT_CONSTANT, Feature, Formula
from refvae.judging.links import LARGEST_FLOOR, LINKS
from refvae.layout import Array
from refvae.measuring.formulas import find_formula, weight_of
from refvae.measuring.port.cases import Role, has_mean_and_scale, has_normal_noise
from refvae.measuring.port.evidence import TOLERANCE, VALUE, Evidence, View
from refvae.measuring.port.spelling import (
    POOLS,
    RIGHT_OUTPUTS,
    SHARED_NOISE,
    SWAPS,
    UNIFORM_NOISE,
    USUAL_GUARDS,
    Spelling,
)
from refvae.procedure.estimators import applicable
from refvae.procedure.model import Model
from refvae.procedure.wiring import head_blocks, mean_activation

Change = dict[str, Any]  # of a spelling's fields
ROUGH = 2e-2  # a spelling that misses by less may lack only a guard or a floor
LARGEST = {"guard": 1e-3, "sigma_floor": LARGEST_FLOOR, "variance_floor": LARGEST_FLOOR, "kl_guard": 1e-4}
MOST_FITTED = 4000  # entries of a block
MOST_SAMPLES = 40  # that are tried with each KL; there are many where the sample leaves no trace


def is_cross_entropy(model: Model) -> bool:
    """Whether the likelihood is of independent bits, from logits."""
    return model.likelihood.takes_grey and list(model.likelihood.heads(model.data_dim)) == ["logits"]


def is_diagonal_gaussian(model: Model) -> bool:
    has_two_heads = has_mean_and_scale(model) and len(model.posterior.heads(model.latent_dim)) == 2
    return has_two_heads and has_normal_noise(model) and model.posterior.kl is not None


def is_flow(model: Model) -> bool:
    return has_mean_and_scale(model) and model.posterior.domain is not None and model.posterior.kl is None


def has_standard_kl(model: Model) -> bool:
    return is_diagonal_gaussian(model) and model.prior.gaussian and not model.prior.heads(model.latent_dim)


def likelihood_changes(model: Model) -> list[list[Change]]:
    """Lists of changes, of which a spelling has at most one each."""
    heads = model.likelihood.heads(model.data_dim)
    on_mean = ("sigmoid", "tanh", "relu") if mean_activation(model.decoder) == "linear" else ("relu",)
    activations = {
        "logits": ("sigmoid", "relu", "tanh", "softplus"),
        "mean": on_mean,
        "log_var": ("relu", "tanh", "sigmoid"),
    }
    return [
        [{"output": (head, name)} for head in heads for name in activations.get(head, ())],
        [{"decoder_link": name} for name in ("log-sigma", "softplus", "softplus-variance") if "log_var" in heads],
        [{"swap": name} for name in SWAPS if is_cross_entropy(model)],
    ]


def sample_changes(model: Model) -> list[list[Change]]:
    shared = [name for name in SHARED_NOISE if "draw" not in name]
    stand_in = float(model.posterior.base.from_normal(np.zeros(1))[0])
    noises: list[Change] = [{"noise": "constant", "noise_number": stand_in}, *({"noise": name} for name in shared)]
    if has_normal_noise(model):
        noises += [{"noise": "scaled", "noise_number": 0.5}, *({"noise": name} for name in UNIFORM_NOISE)]
    if not has_mean_and_scale(model):
        return [noises]
    places = [("mean",), ("log_var",), ("mean", "log_var")]
    activations = [{"activation": each} for each in product(("relu", "tanh", "sigmoid", "softplus"), places)]
    return [[{"is_squared": True}], noises, [{"source": "mean"}, {"source": "log_var"}], activations]


def kl_forms(model: Model, estimator: str, is_bound: bool) -> list[Change]:
    """The right ways to compute the KL and its gradient. A sampled one may come by its log q in three ways."""
    forms: list[Change] = [{"estimator": "analytic-kl"}] if "analytic-kl" in applicable(model) and not is_bound else []
    estimators = ["iwae", "dreg"] if is_bound else ["pathwise", "stl", *["score"] * (estimator == "score")]
    ways = ["used", *["at z"] * is_diagonal_gaussian(model), "given"]
    forms += [{"estimator": name, "log_q": way} for name in estimators for way in ways]
    return forms + [{"estimator": "pathwise", "log_q": "entropy"}] * bool(model.posterior.kl and not is_bound)


def kl_changes(model: Model) -> list[list[Change]]:
    powers = [{"kl_power": 0.5}] * has_mean_and_scale(model)
    return [powers, [{"adds_log_det": True}] * is_flow(model), [{"cut_off": "the prior"}, {"cut_off": "all"}]]


def _changed(start: Spelling, changes: list[list[Change]], count: int) -> Iterator[Spelling]:
    """With a change from each of so many lists."""
    for lists in combinations(changes, count):
        for chosen in product(*lists):
            yield replace(start, **{name: value for change in chosen for name, value in change.items()})


def _number(spelling: Spelling, name: str) -> float:
    return spelling.shares.get(name, 1.0) if " " in name else float(getattr(spelling, name))


def _with_numbers(spelling: Spelling, numbers: dict[str, float]) -> Spelling:
    shares = {name: value for name, value in numbers.items() if " " in name}
    fields: Change = {name: value for name, value in numbers.items() if name not in shares}
    return replace(spelling, shares=spelling.shares | shares, **fields)


class Found(NamedTuple):
    spelling: Spelling  # if it gives only some of the numbers, the nearest
    is_exact: bool


class Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.model = model = evidence.model
        cases = evidence.cases
        role = Role.ALIKE if evidence.is_bound else Role.ORDINARY
        cut = [index for index, case in enumerate(cases) if case.role is role and case.is_cut]
        uncut = [index for index, case in enumerate(cases) if case.role is role and not case.is_cut]
        outputs = evidence.cheap(head_blocks(model.decoder))
        self.is_flat = not any(evidence.observed[0][name].any() for name in outputs)  # as a categorical of one class
        enough = 1 + 4 // sum(evidence.observed[0][name].size for name in outputs)  # cases, for over four numbers
        cheap = evidence.cheap(evidence.observed[0])
        self.of_likelihood = View([] if self.is_flat else cut[:enough], outputs)
        self.of_sample = View([] if self.is_flat else uncut[: enough + 1], outputs)
        if evidence.is_one_step:
            self.of_sample = View(cut if cases[0].is_noise_known else [], ["z"])
        self.of_kl = View(uncut[:2] + cut[:4], cheap)
        self.of_formula = View(cut, [name for name in head_blocks(model.encoder) if name in evidence.observed[0]])
        self.of_pool = View(evidence.whole.cases[:2], cheap)

    def residual(self, spelling: Spelling, view: View, like: Spelling | None = None) -> Array:
        """By how much the code's numbers exceed the spelling's, in units of the slack that `like` has."""
        evidence = self.evidence
        parts = [np.zeros(1)]
        for case, name, expected in evidence.predicted(spelling, view):
            misses = (evidence.observed[case][name] - expected) / evidence.slack(like or spelling, case, name)
            parts.append(misses.ravel()[:: misses.size // MOST_FITTED + 1])
        return np.nan_to_num(np.concatenate(parts), nan=1e100, posinf=1e100, neginf=-1e100)

    def fit(self, start: Spelling, view: View, free: Sequence[str]) -> tuple[Spelling, float]:
        """Gauss–Newton on the `free` numbers, and the largest miss that is left."""
        best = start
        rest = self.residual(start, view)
        for _ in range(12):
            if not free or np.abs(rest).max() < 0.01 or np.abs(rest).max() > 1e99:
                break
            steps = {name: 1e-9 if name in LARGEST else 1e-4 * (abs(_number(best, name)) + 0.01) for name in free}
            moved = (_with_numbers(best, {name: _number(best, name) + step}) for name, step in steps.items())
            columns = np.column_stack([rest - self.residual(each, view, start) for each in moved])
            norms = np.abs(columns).max(0) + 1e-300
            multiples = np.linalg.lstsq(columns / norms, rest, rcond=1e-9)[0] / norms
            if np.linalg.norm(rest - columns @ multiples) > 0.9 * np.linalg.norm(rest):
                break
            moves = zip(free, multiples, strict=True)
            best = _with_numbers(best, {name: _number(best, name) + n * steps[name] for name, n in moves})
            rest = self.residual(best, view, start)
        return best, float(np.abs(self.residual(best, view) if best.factor != start.factor else rest).max())

    def exact(self, start: Spelling, view: View, free: Sequence[str], small: Iterable[Change] = ()) -> Spelling | None:
        """The spelling with its numbers fitted, and with one small number that right code adds if that is needed."""
        for cases in dict.fromkeys([1, len(view.cases)]):  # one case is enough to rule out most
            found, miss = self.fit(start, View(view.cases[:cases], view.blocks), free)
            if miss * TOLERANCE[self.evidence.precision] > ROUGH:
                return None
        if miss <= 1:
            return found if found.factor else None
        refined = []
        for change in small:
            name = next(iter(change))
            spelling, miss = self.fit(replace(found, **change), view, [*free, name])
            if miss <= 1 and 0 < _number(spelling, name) <= LARGEST[name]:
                refined.append((miss, spelling))
        return min(refined, key=lambda each: each[0])[1] if refined else None

    def _with_usual_factor(self, spelling: Spelling, view: View) -> Spelling:
        """With the factor that most entries have, so that a few wrong ones do not count."""
        predicted = self.evidence.predicted(replace(spelling, factor=1.0), view)
        ratios = [self.evidence.observed[case][name].ravel() / block.ravel() for case, name, block in predicted]
        every = np.concatenate([np.zeros(0), *ratios])[:MOST_FITTED]
        usable = every[np.isfinite(every) & (every != 0)]
        return replace(spelling, factor=float(np.median(usable))) if usable.size else spelling

    def _nearest(self, spellings: Iterable[Spelling], view: View) -> Spelling:
        """The one that leaves the fewest digits wrong."""
        return min(spellings, key=lambda each: np.log(np.abs(self.residual(each, view)).clip(1, 1e12)).sum())

    def likelihood(self) -> Found:
        view = self.of_likelihood
        guard = [{"guard": 1e-9}] * is_cross_entropy(self.model)
        rights = []
        for count in range(3):
            for spelling in _changed(self.evidence.specified, likelihood_changes(self.model), count):
                start = self._with_usual_factor(spelling, view)
                if found := self.exact(start, view, ["factor"], [] if spelling.swap else guard):
                    return Found(found, True)
                if spelling.output in RIGHT_OUTPUTS and not spelling.swap:
                    rights.append(spelling)
        rights += [replace(self.evidence.specified, guard=each) for each in USUAL_GUARDS if guard]
        return Found(self._nearest((self._with_usual_factor(each, view) for each in rights), view), False)

    def _floors(self) -> list[Change]:
        return [{"sigma_floor": 1e-9}, {"variance_floor": 1e-9}] * has_mean_and_scale(self.model)

    def _links(self, start: Spelling) -> list[Spelling]:
        return [replace(start, link=name) for name in LINKS] if has_mean_and_scale(self.model) else [start]

    def samples(self, start: Spelling) -> Iterator[Spelling]:
        """Those that fit, with the fewest changes first. More are tried only while the noise leaves no trace of σ."""
        changes = sample_changes(self.model)
        if not self.of_sample.cases:  # nothing shows the sample; a step's noise is worked out from z, and judged later
            changes = changes[:1] if self.evidence.is_one_step else []
        is_shown = False
        for count in range(3):
            for spelling in (each for changed in _changed(start, changes, count) for each in self._links(changed)):
                free = ["noise_number"] * (spelling.noise in ("constant", "scaled"))
                found = self.exact(spelling, self.of_sample, free, self._floors())
                if found and not (found.noise == "scaled" and min(abs(found.noise_number - n) for n in (0, 1)) < 1e-5):
                    is_shown |= found.noise != "constant" or round(found.noise_number, 5) != 0
                    yield found
            if is_shown and self.of_sample.cases:
                return

    def _forms(self, start: Spelling) -> list[Spelling]:
        evidence = self.evidence
        forms = [replace(start, **form) for form in kl_forms(self.model, evidence.estimator, evidence.is_bound)]
        if start.noise == "given":
            forms = [form for form in forms if form.log_q != "given"]
        if evidence.is_one_step:  # what the KL sends to z is in the recorded gradient
            forms = [replace(form, cut_off="all") for form in forms]
        drops = [False, True] if self.model.likelihood.constant_term else [False]
        return [replace(form, drops_constant_term=each) for form in forms for each in drops]

    def _with_formula(self, closed: Spelling) -> Iterator[Spelling]:
        """With the closed form that gives the KL's gradient, if that is a slip."""
        view = self.of_formula
        without = self.residual(replace(closed, weight=0.0), view)

        def predict(feature: Feature) -> Array:
            return without - self.residual(replace(closed, formula=feature, weight=1.0), view)  # type: ignore[arg-type]

        formula = find_formula(predict, without)
        if formula and formula.coefficients:
            weight = weight_of(formula, self.evidence.beta)
            coefficients = {name: _rounded(each) for name, each in formula.over(weight).coefficients.items()}
            if not Formula(coefficients, 0).has(RIGHT):
                yield replace(closed, formula=Formula(coefficients, RIGHT_CONSTANT), weight=weight)

    def _kl_trials(self, sample: Spelling, stage: int) -> Iterator[tuple[Spelling, list[str]]]:
        """Spellings with the numbers that are free in them. Each stage allows more than the last."""
        forms = self._forms(sample)
        scale = "factor" if self.is_flat else "weight"
        heads = self.model.posterior.heads(self.model.latent_dim)
        paths, of_kl = ([f"{path} {head}" for head in heads] for path in ("path", "kl"))
        changes = kl_changes(self.model)
        numbers = [[], [scale, "constant"], [scale, "constant", *paths, *of_kl]]
        if self.evidence.is_one_step:  # one value cannot give both a weight and a constant, so a gradient has to
            changes = changes[:1]
            numbers = [[], [scale], [*paths, *of_kl], ["constant"], [scale, "constant"]]
        if stage < len(numbers):
            if self.evidence.is_one_step and scale in numbers[stage]:  # and stl's gradient does not
                forms = [form for form in forms if form.estimator != "stl"]
            for count, form in product(range(3 if stage else 1), forms):
                usable = changes[:2] if form.estimator == "analytic-kl" else changes  # it has nothing to cut off from z
                yield from ((each, numbers[stage]) for each in _changed(form, usable, count))
        elif has_standard_kl(self.model) and not self.evidence.is_bound:
            for spelling in self._with_formula(forms[0]):
                for each in [spelling, replace(spelling, drops_constant_term=True)]:
                    yield from ((each, free) for free in (["weight", "constant"], ["weight", "constant", *paths]))

    def _is_credible(self, spelling: Spelling) -> bool:
        """A number that is a hair from its usual value explains nothing: that is an error too small to name."""
        beta = self.evidence.beta
        rounding = 1e-3 if self.evidence.precision == "float32" else 1e-8
        pairs = [(share, 1.0, rounding / 10) for share in spelling.shares.values()]
        pairs.append((spelling.weight, beta, rounding + 1e-5 * (beta != 1)))  # β may be declared as 0.333333
        return not any(least < abs(number / usual - 1) < 2e-3 for number, usual, least in pairs if usual)

    def _pooled(self, spelling: Spelling) -> Spelling | None:
        if not self.evidence.is_bound:
            return spelling
        changes: list[Change] = [
            {"pool": pool, "averages_log_weights": averages} for averages, pool in product((False, True), POOLS)
        ]
        if spelling.noise == "given":  # where all draws are alike, it does not show that they share their noise
            changes += [{"noise": name, "log_q": way} for name in SHARED_NOISE for way in (spelling.log_q, "given")]
        for change, estimator in product(changes, dict.fromkeys([spelling.estimator, "iwae", "dreg"])):
            trial = replace(spelling, estimator=estimator, **change)
            if np.abs(self.residual(trial, self.of_pool)).max() <= 1:
                return trial
        return None

    def kl(self, samples: list[Spelling]) -> Spelling | None:
        guards = [{"kl_guard": 1e-9, "kl_guard_power": power} for power in (2, 1)] * has_standard_kl(self.model)
        for stage, sample in product(range(6 if self.evidence.is_one_step else 4), samples):
            for trial, free in self._kl_trials(sample, stage):
                floors = [] if trial.sigma_floor or trial.variance_floor else self._floors()  # too small to show in z
                small = [*guards * (trial.estimator == "analytic-kl"), *floors]
                free = free or ["factor"] * self.is_flat
                refined = [name for name in ("guard", "sigma_floor", "variance_floor") if getattr(trial, name)]
                found = self.exact(trial, self.of_kl, [*free, *refined], small if stage < 2 else ())
                found = (found and self._is_credible(found) and self._pooled(found)) or None
                if found and not self.evidence.wrong_blocks(found):
                    return found
        return None

    def run(self) -> Found:
        likelihood = self.likelihood()
        samples = list(islice(self.samples(likelihood.spelling), MOST_SAMPLES)) if likelihood.is_exact else []
        if found := self.kl(samples):
            return Found(found, True)
        starts = samples[: len(LINKS)] or self._links(likelihood.spelling)
        forms = [form for start in starts for form in self._forms(start)]
        if not likelihood.is_exact:  # then the KL may tell the factor better
            forms += [self._with_usual_factor(form, self.of_formula) for form in forms]
        nearest = self._nearest(forms, self.of_kl)
        values = View(self.of_kl.cases, [VALUE])
        for name in ("constant", "value_factor") if len(values.cases) > 1 else ():
            if found := self.exact(nearest, values, [name]):
                return Found(found, not self.evidence.wrong_blocks(found))
        return Found(nearest, False)


def _rounded(number: float) -> float:
    """The simple fraction that a fitted coefficient is, if it is one."""
    fraction = float(Fraction(number).limit_denominator(100))
    return fraction if abs(fraction - number) < 2e-4 * abs(number) else number
