"""The points that an optimizer went through, and the rule that explains them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import numpy as np

from refvae.errors import InputError
from refvae.judging.measurements import Comparison, Update
from refvae.layout import Array
from refvae.measuring.port.precision import SINGLE_BITS, fits_in, rounded_to_single
from refvae.measuring.update.rules import CONVENTIONS, DEFAULTS, MISSTEPS, Rule
from refvae.support.arrays import as_numbers
from refvae.support.inputs import choose, count, positive

STEPS = 100
IDLE = 6  # coordinates that get no gradient, where a weight decay is all that moves
ROUNDING = {"float32": 1e-6, "float64": 1e-14}  # of a parameter: eight last places, or more
TOLERANCE = {"float32": 1e-4, "float64": 1e-6}  # of a move
MOST_MISSTEPS = 2
EPSILON_DIGITS = (3, 5, 15)  # the roundest epsilon that fits is the one to report


@dataclass(frozen=True)
class Walk:
    """T steps in n coordinates, given these gradients of the ELBO. `expected` is a rule's moves (T, n)."""

    etas: Array  # (T + 1, n)
    gradients: Array  # (T, n)
    rates: Array  # (T,)
    tolerance: float  # as a share of each coordinate's largest move, plus `floor`
    rounding: float  # of a parameter, as a share of it
    floor: float = 0.0

    @property
    def moves(self) -> Array:
        return np.diff(self.etas, axis=0)

    @property
    def unit_decay(self) -> Array:
        """The moves −α η that a weight decay of 1 would add."""
        return -self.rates[:, None] * self.etas[:-1]

    def slack(self, expected: Array) -> Array:
        """How far each move may be from the expected one. A coordinate that is not meant to move has no rounding."""
        largest = np.abs(expected).max(0) + self.floor
        sizes = np.maximum(np.abs(self.etas[1:]), np.abs(self.etas[:-1]))
        rounding = np.where(largest > 0, self.rounding * sizes, 0.0)
        slack: Array = self.tolerance * largest + rounding
        return slack

    def is_met(self, expected: Array) -> Array:
        is_met: Array = np.abs(self.moves - expected) <= self.slack(expected)
        return is_met

    def fitted_decay(self, expected: Array) -> float:
        """The weight decay that comes nearest, by least squares, to what the expected moves leave over."""
        return float(np.vdot(self.moves - expected, self.unit_decay) / np.vdot(self.unit_decay, self.unit_decay))

    def is_met_with_decay(self, expected: Array, decay: float) -> bool:
        rest = self.moves - expected - decay * self.unit_decay
        slack = self.slack(expected) + self.rounding * np.abs(self.etas[1:])  # now every coordinate moves
        return decay > 0 and bool((np.abs(rest) <= slack).all())

    def least_decay(self, expected: Array) -> float:
        """The smallest weight decay that would have shown."""
        half_a_last_place = self.rounding / 16 * np.abs(self.etas[1:])  # roughly; a smaller move is rounded away
        return float(np.nanmin((self.slack(expected) + half_a_last_place) / np.abs(self.unit_decay)))


def _ways_to_write(declared: Rule, walk: Walk) -> Iterator[Rule]:
    """Those with the fewest missteps come first, each with the declared epsilon and then with the walk's own."""
    for number in range(MOST_MISSTEPS + 1):
        for missteps, convention in product(combinations(MISSTEPS[declared.name], number), CONVENTIONS[declared.name]):
            rule = replace(declared, **convention | {name: value for each in missteps for name, value in each.items()})
            yield rule
            for digits in EPSILON_DIGITS if declared.epsilon else ():
                yield rule.with_epsilon_of(walk.moves[0], walk.gradients[0], walk.rates[0], digits)


@np.errstate(all="ignore")
def measure_walk(declared: Rule, walk: Walk) -> Update:
    """The first way to write the rule that gives every move, perhaps with a weight decay; or the first wrong move."""
    steps = len(walk.rates)
    for rule in _ways_to_write(declared, walk):
        expected = rule.moves(walk.gradients, walk.rates)
        is_met = walk.is_met(expected).all()
        decay = 0.0 if is_met else walk.fitted_decay(expected)
        if is_met or walk.is_met_with_decay(expected, decay):
            return Update(
                rule.name,
                steps,
                sign=rule.sign,
                accumulates=rule.accumulates,
                corrects=(rule.corrects_m, rule.corrects_v),
                counts_steps=rule.counts_steps,
                epsilon=rule.epsilon,
                epsilon_place=rule.epsilon_place,
                accumulator=rule.accumulator,
                decay=decay if decay == 0 or decay * walk.rates.min() > walk.rounding / 2 else np.nan,
                least_decay=walk.least_decay(expected),
            )
    expected = declared.moves(walk.gradients, walk.rates)
    t, i = np.argwhere(~walk.is_met(expected))[0].tolist()
    move = Comparison("the move", walk.moves[t, i], expected[t, i], walk.slack(expected)[t, i], True, (t, i))
    return Update(declared.name, steps, counterexample=move)


def _gradients(size: int, rng: np.random.Generator) -> Array:
    """(STEPS, size). The coordinates' scales go down to epsilon's, to show where it is added; the last are idle."""
    idle = min(IDLE, size // 4)
    scales = np.append(np.logspace(0, -9, size - idle), np.zeros(idle))
    return rounded_to_single(rng.normal(0.5, size=(STEPS, size)) * scales)


def _points(step: Callable[[Array, Array], Any], gradients: Array) -> Array:
    """η_0 … η_T, (T + 1, size). Only the idle coordinates start away from 0."""
    is_idle = ~gradients.any(0)
    away_from_zero = rounded_to_single(np.linspace(1, 2, gradients.shape[1]))
    etas = [np.where(is_idle, away_from_zero, 0)]
    for gradient in gradients:
        eta = as_numbers("what step returned", step(etas[-1].copy(), gradient.copy()))
        if eta.shape != gradient.shape:
            raise InputError(f"step returned shape {eta.shape}; it has to return the new eta, {gradient.shape}")
        etas.append(eta)
    etas[0] = np.where(etas[1] == 0, 0, etas[0])  # an optimizer that keeps its own parameters started at 0
    return np.array(etas)


def measure_optimizer(
    step: Callable[[Array, Array], Any],
    optimizer: str,
    rate: float,
    sign: int,
    size: int,
    rng: np.random.Generator,
    settings: dict[str, float],
) -> tuple[Update, str]:
    """What `step` makes of designed gradients, times `sign`; and the precision that it computes in."""
    name = choose("optimizer", optimizer, {name: name for name in DEFAULTS} | {"sgd": "ascent"})
    if settings.keys() - DEFAULTS[name].keys():
        raise InputError(f"{optimizer} does not take all of the settings {', '.join(settings)}")
    declared: dict[str, Any] = DEFAULTS[name] | settings
    rule = Rule(name, **declared)
    rates = np.full(STEPS, positive("rate", rate))
    gradients = _gradients(count("size", size, 8), rng)
    etas = _points(step, sign * gradients)
    precision = "float32" if fits_in(SINGLE_BITS, etas) else "float64"
    last_place = ROUNDING[precision] / 8
    tolerance = TOLERANCE[precision] + last_place / (1 - rule.beta2)  # 1 − β₂ keeps few digits
    return measure_walk(rule, Walk(etas, gradients, rates, tolerance, ROUNDING[precision])), precision
