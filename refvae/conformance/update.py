"""`verify_update`: does an optimizer take the step that its rule says?"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from refvae.conformance.candidate import as_numbers, fits_in
from refvae.conformance.review import VerifyReport
from refvae.errors import InputError
from refvae.inputs import choose, count, generator, positive
from refvae.layout import Array, Seed
from refvae.optimizers import OPTIMIZERS, Adagrad, Adam, Optimizer

STEPS = 100  # enough for a weight decay to show


class Rule(NamedTuple):
    """An update rule as someone might have written it."""

    sign: int = 1
    accumulates: bool = False
    corrects: tuple[int | None, int | None] = (None, None)  # a fixed step count in each correction; −1: none
    under_root: bool = False
    epsilon_first: bool = False  # epsilon is added before the bias correction


FAULTS: list[tuple[str, dict[str, Any], str]] = [
    ("update-sign", {"sign": -1}, "The step goes the wrong way: it descends the ELBO."),
    ("gradients-accumulate", {"accumulates": True}, "Gradients are not cleared between steps: they add up."),
    ("adam-epsilon", {"under_root": True}, "Epsilon sits under the square root; it has to be added to the root."),
    ("adam-bias-correction", {"corrects": (-1, -1)}, "The bias correction is missing."),
    ("adam-bias-correction", {"corrects": (-1, None)}, "The first moment's bias correction is missing."),
    ("adam-bias-correction", {"corrects": (None, -1)}, "The second moment's bias correction is missing."),
    ("adam-bias-correction", {"corrects": (0, 0)}, "The bias correction ignores the step count."),
]


def _moves(optimizer: Optimizer, rule: Rule, gradients: Array, rates: Array) -> Iterator[Array]:
    """Each step's move. The state is the reference optimizer's; a rule changes only what is made of it."""
    state = np.zeros((optimizer.slots, gradients.shape[1]))
    for t, G in enumerate(gradients.cumsum(0) if rule.accumulates else gradients):
        move = np.zeros_like(G)
        optimizer.step(move, G.copy(), list(state), t, rates[t])
        if isinstance(optimizer, Adam | Adagrad) and rule[2:] != Rule()[2:]:
            m, v, second = G, state[-1], 1.0
            if isinstance(optimizer, Adam):
                steps = (t if fixed is None else np.inf if fixed < 0 else fixed for fixed in rule.corrects)
                first, second = (optimizer.total_weights(step)[i] for i, step in enumerate(steps))
                m, v, second = state[0] / first, v / second, second * (1 - optimizer.beta2)
            epsilon = optimizer.epsilon / second ** ((0.5, 1)[rule.under_root] * rule.epsilon_first)
            move = rates[t] * m / (np.sqrt(v + epsilon) if rule.under_root else np.sqrt(v) + epsilon)
        yield rule.sign * move


def review_update(
    optimizer: Optimizer, etas: Array, gradients: Array, rates: Array, tolerance: float, floor: Array | float = 0.0
) -> VerifyReport:
    """Compare each move from etas[t] to etas[t + 1] with the rule's, given the gradients of the ELBO up to t.

    The tolerance is relative to each coordinate's largest move, plus `floor`.
    """
    moves, slack = np.diff(etas, axis=0), tolerance / 100 * np.maximum(np.abs(etas[1:]), np.abs(etas[:-1]))

    def misses(rule: Rule) -> tuple[Array, Array]:
        expected = np.array([*_moves(optimizer, rule, gradients, rates)])
        return ~(np.abs(moves - expected) <= tolerance * (np.abs(expected).max(0) + floor) + slack), expected

    adam = isinstance(optimizer, Adam)
    for chosen in (chosen for n in range(3) for chosen in combinations(FAULTS, n)):
        for first in (False, True)[: 1 + adam]:
            rule = Rule(epsilon_first=first)._replace(**{k: v for _, changes, _ in chosen for k, v in changes.items()})
            if not misses(rule)[0].any():
                conventions = {"epsilon": "before" if first else "after"} if adam else {}
                report = VerifyReport(
                    "pass", f"all {len(moves)} steps are those of {optimizer}.", conventions=conventions
                )
                for cause, _, text in chosen:
                    report = report.failing(text, cause)
                return report
    wrong, expected = misses(Rule())
    t, i = np.argwhere(wrong)[0]
    text = f"step {t} moves coordinate {i} by {moves[t, i]:.9g}; {optimizer} at rate {rates[t]:g} moves it by "
    return VerifyReport("fail", f"{text}{expected[t, i]:.9g}. That fits no known mistake: are the settings these?")


def verify_update(
    step: Callable[[Array, Array], Any],
    optimizer: str = "ascent",
    rate: float = 1e-3,
    *,
    objective: str = "elbo",
    size: int = 48,
    rng: Seed = 0,
    **settings: float,
) -> VerifyReport:
    """Call step(eta, gradient) → new eta 100 times, on vectors (size,). It starts fresh, and keeps its state.

    The gradient is that of the `objective`: the "elbo", to ascend, or the "loss", to descend. `optimizer` is
    "ascent", "adagrad" or "adam", and `settings` are its epsilon, beta1 and beta2.
    """
    try:
        rule = choose("optimizer", optimizer, OPTIMIZERS)(**settings)
    except TypeError:
        raise InputError(f"{optimizer} does not take all of the settings {', '.join(settings)}") from None
    sign, size, rate = (
        choose("objective", objective, {"elbo": 1, "loss": -1}),
        count("size", size, 8),
        positive("rate", rate),
    )
    # Sizes down to epsilon's own show where epsilon is added.
    gradients = (
        (generator(rng).normal(0.5, size=(STEPS, size)) * np.logspace(0, -9, size)).astype(np.float32).astype(float)
    )
    etas = [np.zeros(size)]
    for G in gradients:
        etas.append(as_numbers("what step returned", step(etas[-1].copy(), sign * G)))
        if etas[-1].shape != G.shape:
            raise InputError(f"step returned shape {etas[-1].shape}; it has to return the new eta, {G.shape}")
    single = fits_in(24, *etas)
    report = review_update(rule, np.array(etas), gradients, np.full(STEPS, rate), 1e-4 if single else 1e-6)
    return replace(report, conventions=report.conventions | {"precision": "float32" if single else "float64"})
