"""Other ways to write single parts of the objective, right and wrong, each with its derivative."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from refvae.distributions import Family
from refvae.distributions.base import LogDensity
from refvae.distributions.gaussian import Gaussian, GaussianFamily
from refvae.layout import Array, Arrays
from refvae.networks import ACTIVATIONS
from refvae.special import log_sum_exp, sigmoid, softplus

# log q; its pullback, to the part that goes through z and the part that reaches the heads directly; ∇_z log q
LogQ: TypeAlias = tuple[Array, Callable[[Array], tuple[Any, Arrays]], Callable[[], Array]]

# A scale head s means log σ² = power × (log softplus(s) or, without the softplus, s).
SCALES = {"log-variance": (1, False), "log-sigma": (2, False), "softplus": (2, True), "softplus-variance": (1, True)}


def activate(name: str | None, a: Array) -> tuple[Array, Any]:
    """An activation, or none, and its slope."""
    return (ACTIVATIONS[name].f(a), ACTIVATIONS[name].slope(a)) if name else (a, 1.0)


def read_scale(meaning: str, s: Array, floor: float) -> tuple[Array, Any]:
    """log (σ + floor)² from a scale head, and its slope."""
    power, soft = SCALES[meaning]
    log_var, slope = (power * np.log(softplus(s)), power * sigmoid(s) / softplus(s)) if soft else (power * s, power)
    if not floor:
        return log_var, slope
    excess = floor * np.exp(-0.5 * log_var)
    return log_var + 2 * np.log1p(excess), slope / (1 + excess)


def write_scale(meaning: str, log_var: float) -> float:
    """The head's value that means this log-variance."""
    power, soft = SCALES[meaning]
    size = math.exp(log_var / power)
    return size + math.log(-math.expm1(-size)) if soft else log_var / power


def guarded(guard: float) -> Callable[[Array, Arrays], LogDensity]:
    """x log(p + guard) + (1 − x) log(1 − p + guard)."""

    def log_density(x: Array, heads: Arrays) -> LogDensity:
        p, q = sigmoid(heads["logits"]), sigmoid(-heads["logits"])
        value = x * np.log(p + guard) + (1 - x) * np.log(q + guard)
        return value.sum(-1), lambda w: {"logits": w * p * q * (x / (p + guard) - (1 - x) / (q + guard))}

    return log_density


def swapped(log: Callable[[Array], Array] | None, target: str | None) -> Callable[[Array, Arrays], LogDensity]:
    """The cross-entropy with the prediction as its target, and the data as probabilities or, with no `log`, logits."""

    def log_density(x: Array, heads: Arrays) -> LogDensity:
        prediction, slope = activate(target, heads["logits"])
        odds, rest = (log(x) - log(1 - x), log(1 - x)) if log else (x, -softplus(x))
        return (prediction * odds + rest).sum(-1), lambda w: {"logits": w * odds * slope}

    return log_density


def log_q_from_noise(family: Family, heads: Arrays, given: Array, noise: Array, z: Array) -> LogQ:
    draw = family.draw(noise, heads)
    return draw.log_q, lambda w: (0.0, draw.pullback(np.zeros_like(z), w)), draw.score


def log_q_from_given_noise(family: Family, heads: Arrays, given: Array, noise: Array, z: Array) -> LogQ:
    """The sampler has changed the noise, and log q has not heard of it."""
    return log_q_from_noise(family, heads, given, given, z)


def log_q_expected(family: Family, heads: Arrays, given: Array, noise: Array, z: Array) -> LogQ:
    """Minus the Gaussian's entropy: ε² is replaced by its mean, 1."""
    return log_q_from_noise(family, heads, given, np.ones_like(noise), z)


def log_q_at_z(family: Family, heads: Arrays, given: Array, noise: Array, z: Array) -> LogQ:
    """The Gaussian density at z, through (z − μ) / σ."""
    value, pull = Gaussian().log_density(z, heads)

    def pullback(w: Array) -> tuple[Array, Arrays]:
        d = pull(w)
        return d.pop("x"), d

    return value, pullback, lambda: pull(np.ones(1))["x"]


def log_q_with_log_det_added(family: Family, heads: Arrays, given: Array, noise: Array, z: Array) -> LogQ:
    """log q₀ + log det = 2 log q₀ − log q."""
    (plain, pull_plain, _), (flow, pull_flow, score) = (
        log_q_from_noise(each, heads, given, noise, z) for each in (GaussianFamily(), family)
    )

    def pullback(w: Array) -> tuple[float, Arrays]:
        d_plain = pull_plain(2 * w)[1]
        return 0.0, {name: d + d_plain.get(name, 0) for name, d in pull_flow(-w)[1].items()}

    return 2 * plain - flow, pullback, score


# A pool takes h (S, B) to the value, and to each draw's share: the value's derivative in its h, times B.


def pool_bound(h: Array) -> tuple[Any, Array]:
    total, share = log_sum_exp(h, 0)
    return total.mean() - math.log(len(h)), share


def pool_mean(h: Array) -> tuple[Any, Array]:
    return h.mean(), np.full_like(h, 1 / len(h))


def pool_surrogate(reported: bool, detached: bool) -> Callable[[Array], tuple[Any, Array]]:
    """Σ w̃ h with w̃ = softmax(h). It is the gradient's source and, if `reported`, the value too."""

    def pool(h: Array) -> tuple[Any, Array]:
        bound, share = pool_bound(h)
        surrogate = (share * h).sum(0)
        return surrogate.mean() if reported else bound, share if detached else share * (1 + h - surrogate)

    return pool


def pool_over_rows(log_of_k: bool) -> Callable[[Array], tuple[Any, Array]]:
    """The log-sum-exp runs over the rows; what is taken off is log k, or else log B."""

    def pool(h: Array) -> tuple[Any, Array]:
        (S, B), (value, share) = h.shape, pool_bound(h.T)
        return value + log_of_k * math.log(B / S), share.T * B / S

    return pool


def pool_after_rows(summed: bool) -> Callable[[Array], tuple[Any, Array]]:
    """The rows are summed, or else averaged, before the log-sum-exp."""

    def pool(h: Array) -> tuple[Any, Array]:
        rows = h.shape[1] if summed else 1
        value, share = pool_bound(rows * h.mean(1, keepdims=True))
        return value / rows, share * np.ones_like(h)

    return pool
