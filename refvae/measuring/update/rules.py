"""The update rules that an optimizer is compared with, and the ways in which people write them otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from refvae.layout import Array

LARGEST_EPSILON = 1e-3  # that is taken for a choice, and not for another rule
DEFAULTS: dict[str, dict[str, Any]] = {
    "ascent": {},
    "adagrad": {"epsilon": 1e-10},
    "adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8},
}


def adam_moments(gradients: Array, beta1: float, beta2: float) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Algorithm 1 of Kingma and Ba (2015) on the gradients (T, n), up to its last line."""
    m = np.zeros_like(gradients[0])
    v = np.zeros_like(gradients[0])
    for t, g in enumerate(gradients, start=1):
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        m_hat = m / (1 - beta1**t)
        v_hat = v / (1 - beta2**t)
        yield m, v, m_hat, v_hat


def adam_move(alpha: Array, m_hat: Array, v_hat: Array, epsilon: Array | float) -> Array:
    """Its last line. The paper descends, and takes this from θ; we ascend, and add it to η."""
    move: Array = alpha * m_hat / (np.sqrt(v_hat) + epsilon)
    return move


class Terms(NamedTuple):
    """What a rule puts into Adam's last line at every step, (T, n)."""

    m_hat: Array
    v_hat: Array
    epsilon_gain: Array  # (T, 1): the factor on epsilon


@dataclass(frozen=True)
class Rule:
    """An update rule as someone wrote it. Each way to write one changes only what goes into `adam_move`."""

    name: str
    epsilon: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0

    # The defaults are the rule as it is published.
    epsilon_place: Literal["after", "before", "under the root"] = "after"  # or before the bias correction
    accumulator: float = 0.0  # Adagrad's sum of squares starts here
    corrects_m: bool = True
    corrects_v: bool = True
    counts_steps: bool = True
    sign: int = 1
    accumulates: bool = False  # the gradients are never cleared

    def moves(self, gradients: Array, rates: Array) -> Array:
        """η_{t+1} − η_t (T, n), given the gradients (T, n) and the rates (T,)."""
        m_hat, v_hat, epsilon_gain = self._terms(gradients)
        alpha = self.sign * rates[:, None]
        if self.epsilon_place == "under the root":
            return adam_move(alpha, m_hat, v_hat + self.epsilon, 0.0)
        return adam_move(alpha, m_hat, v_hat, self.epsilon * epsilon_gain)

    def with_epsilon_of(self, move: Array, gradient: Array, rate: float, digits: int) -> "Rule":
        """This rule with the epsilon that explains the first step's move (n,), if that is a likely epsilon.

        It is solved for at the coordinate whose gradient is least, where it matters most.
        """
        m_hat, v_hat, epsilon_gain = (term[0] for term in self._terms(gradient[None]))
        divisor = self.sign * rate * m_hat / move
        if self.epsilon_place == "under the root":
            solutions = divisor**2 - v_hat
        else:
            solutions = (divisor - np.sqrt(v_hat)) / epsilon_gain
        least = np.where(m_hat != 0, v_hat, np.inf).argmin()
        epsilon = float(f"{solutions[least]:.{digits}g}")
        return replace(self, epsilon=epsilon) if 0 < epsilon <= LARGEST_EPSILON else self

    def _terms(self, gradients: Array) -> Terms:
        if self.accumulates:
            gradients = gradients.cumsum(0)
        if self.name == "adam":
            return self._adams_terms(gradients)
        no_gain = np.ones((len(gradients), 1))
        if self.name == "adagrad":  # α g / (√Σ g² + ε)
            return Terms(gradients, self.accumulator + (gradients**2).cumsum(0), no_gain)
        return Terms(gradients, np.ones_like(gradients), no_gain)  # α g, as plain ascent has no epsilon

    def _adams_terms(self, gradients: Array) -> Terms:
        """The paper's moments, and then what this rule has in their place."""
        steps = adam_moments(gradients, self.beta1, self.beta2)
        m, v, m_hat, v_hat = np.stack(list(steps), axis=1)
        t = np.arange(1, len(gradients) + 1)[:, None]
        if not self.counts_steps:
            t = np.ones_like(t)
            m_hat = m / (1 - self.beta1)
            v_hat = v / (1 - self.beta2)
        if not self.corrects_m:
            m_hat = m
        if not self.corrects_v:
            v_hat = v
        if self.epsilon_place == "before" and self.corrects_v:  # what is added to √v is corrected along with it
            return Terms(m_hat, v_hat, (1 - self.beta2**t) ** -0.5)
        return Terms(m_hat, v_hat, np.ones(t.shape))


# Mistakes in each rule, as the fields of `Rule` that they change.
_OF_ANY_RULE: list[dict[str, Any]] = [{"sign": -1}, {"accumulates": True}]
_OF_ADAM: list[dict[str, Any]] = [
    {"epsilon_place": "under the root"},
    {"corrects_m": False, "corrects_v": False},
    {"corrects_m": False},
    {"corrects_v": False},
    {"counts_steps": False},
]
MISSTEPS = {"ascent": _OF_ANY_RULE, "adagrad": _OF_ANY_RULE, "adam": _OF_ANY_RULE + _OF_ADAM}
# Right ways to write each rule, as the fields of `Rule` that they change.
CONVENTIONS: dict[str, list[dict[str, Any]]] = {
    "ascent": [{}],
    "adagrad": [{}, {"epsilon_place": "under the root"}, {"epsilon_place": "under the root", "accumulator": 0.1}],
    "adam": [{}, {"epsilon_place": "before"}],
}
