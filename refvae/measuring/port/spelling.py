"""The ways in which a port may compute its objective, right and wrong, and what each way gives on a case.

No density is written here: the formulas are the model's own pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refvae.distributions import Draw
from refvae.distributions.gaussian import Gaussian
from refvae.distributions.logistic import Uniform
from refvae.judging.formula import Formula
from refvae.judging.links import LINKS
from refvae.layout import Array, Arrays
from refvae.measuring.formulas import slopes
from refvae.networks import ACTIVATIONS
from refvae.procedure.estimators import log_mean_exp
from refvae.procedure.model import Model
from refvae.special import sigmoid, softplus

Pullback = Callable[[Arrays], Arrays]
SHARED_NOISE: dict[str, Any] = {
    "first row": np.s_[..., :1, :],
    "last row": np.s_[..., -1:, :],
    "first latent": np.s_[..., :1],
    "first draw": np.s_[:1],
    "first draw of the first row": np.s_[:1, :1],
}
UNIFORM_NOISE = {"[0, 1]": (0.0, 1.0), "[-1, 1]": (-1.0, 1.0), "variance 1": (-(3**0.5), 3**0.5)}
USUAL_GUARDS = (1e-6, 1e-7, 1e-8, 1e-10, 1e-12)
RIGHT_OUTPUTS = (None, ("mean", "sigmoid"), ("mean", "tanh"))  # an activation on a decoder's mean may be a choice


def _guarded_log(guard: float, x: Array) -> Any:
    return np.log(x + guard)


# How a cross-entropy that takes the data as its probability keeps the log of a bit of 0 finite.
FINITE_LOGS: dict[str, Callable[[Array], Any]] = {
    "capped": lambda x: np.maximum(np.log(x), -100),
    "clipped": lambda x: np.log(x.clip(1e-7, 1 - 1e-7)),
    **{str(guard): partial(_guarded_log, guard) for guard in USUAL_GUARDS},
}
SWAPS = ("logits", "logits, with a sigmoid", *FINITE_LOGS)


@dataclass(frozen=True)
class Spelling:
    """The code computes factor × (log d − weight × KL + constant), in this way. The defaults are the specified one."""

    # The likelihood.
    output: tuple[str, str] | None = None  # a head of the decoder, and the activation that is put on it
    decoder_link: str = "log-variance"
    swap: str | None = None  # one of SWAPS: what the data is taken for, in place of the prediction
    guard: float = 0.0  # as in log(p + guard)
    drops_constant_term: bool = False  # such as a Poisson's log x!
    # The sample.
    source: str | None = None  # the one head that serves as both
    activation: tuple[str, tuple[str, ...]] | None = None  # its name, and the heads that it is put on
    link: str = "log-variance"
    is_squared: bool = False  # the sample takes the square of what the link gives
    sigma_floor: float = 0.0
    variance_floor: float = 0.0
    noise: str = "given"  # or "scaled", "constant", or a name in SHARED_NOISE or UNIFORM_NOISE
    noise_number: float = 0.0  # the factor, or the constant
    # The KL.
    estimator: str = "pathwise"
    log_q: str = "used"  # it is computed from the noise as "used" or as "given", "at z", or as the "entropy"
    kl_power: float = 1.0  # it reads this power of the sample's σ
    formula: Formula | None = None  # in place of the closed form
    kl_guard: float = 0.0  # as in log(σ^power + guard)
    kl_guard_power: int = 2
    adds_log_det: bool = False
    cut_off: str | None = None  # what of the sampled KL sends no gradient to z: "the prior", or "all"
    pool: str = "bound"
    averages_log_weights: bool = False  # over the data's entries, before they are pooled
    # Numbers.
    factor: float = 1.0
    weight: float = 1.0
    constant: float = 0.0
    value_factor: float = 1.0  # on the value alone
    shares: dict[str, float] = field(default_factory=dict)  # of gradients, such as "kl mean" and "path log_var"


def added(first: Arrays, second: Arrays) -> Arrays:
    """The sum of two sets of derivatives, by name. One that is absent is zero."""
    return first | {name: first[name] + d if name in first else d for name, d in second.items()}


def powered(heads: Arrays, power: float) -> Arrays:
    """Heads with σ^power for σ; and, the map being linear in log σ, the pullback of their derivatives too."""
    return heads if power == 1 else heads | {"log_var": power * heads["log_var"]}


def _activated(heads: Arrays, name: str, which: tuple[str, ...]) -> tuple[Arrays, Arrays]:
    """The heads, and their slopes."""
    activation = ACTIVATIONS[name]
    activated = {head: activation.f(heads[head]) for head in which}
    return heads | activated, {head: activation.slope(heads[head]) for head in which}


def read_heads(spelling: Spelling, raw: Arrays) -> tuple[Arrays, Pullback, Any]:
    """The posterior's heads, from the encoder's outputs; their pullback; and the number h that σ is made from."""
    if not {"mean", "log_var"} <= raw.keys():
        return raw, lambda d: d, 1.0
    source = spelling.source
    heads = raw | ({"mean": raw[source], "log_var": raw[source]} if source else {})
    heads, slope = _activated(heads, *spelling.activation) if spelling.activation else (heads, {})
    head = heads["log_var"]
    log_var, log_var_slope = LINKS[spelling.link].log_var(head)
    for power, floor in ((1, spelling.sigma_floor), (2, spelling.variance_floor)):
        excess = floor * np.exp(-power / 2 * log_var) if floor else 0.0  # log σ² grows by (2 / power) log(1 + excess)
        log_var, log_var_slope = log_var + 2 / power * np.log1p(excess), log_var_slope / (1 + excess)
    power = 2 if spelling.is_squared else 1
    slope["log_var"] = power * log_var_slope * slope.get("log_var", 1)

    def pullback(d: Arrays) -> Arrays:
        d = {name: each * slope.get(name, 1) for name, each in d.items()}
        if not source:
            return d
        return d | dict.fromkeys(("mean", "log_var"), 0 * d["mean"]) | {source: d["mean"] + d["log_var"]}

    return heads | {"log_var": power * log_var}, pullback, head


def used_noise(spelling: Spelling, eps: Array, head: Any) -> Array:
    name = spelling.noise
    if name in SHARED_NOISE:
        eps = np.broadcast_to(eps[SHARED_NOISE[name]], eps.shape)
    elif name in UNIFORM_NOISE:
        low, high = UNIFORM_NOISE[name]
        eps = low + (high - low) * Uniform().from_normal(eps)
    elif name != "given":
        eps = spelling.noise_number * (eps if name == "scaled" else np.ones_like(eps))
    is_signed = spelling.link == "sigma" and not spelling.is_squared  # where the head is negative, it turns ε round
    return np.asarray(eps * np.sign(head)) if is_signed else eps


def _cross_entropy(spelling: Spelling, x: Array, logits: Array) -> tuple[Array, Array]:
    """With a guard, or with its two arguments swapped: the value of each entry, and its slope in the logit."""
    p, q = sigmoid(logits), sigmoid(-logits)
    if spelling.swap is None:
        guard = spelling.guard
        return x * np.log(p + guard) + (1 - x) * np.log(q + guard), p * q * (x / (p + guard) - (1 - x) / (q + guard))
    if spelling.swap == "logits":
        return logits * x - softplus(x), x + 0 * p
    if spelling.swap not in FINITE_LOGS:
        return p * x - softplus(x), x * p * q
    log = FINITE_LOGS[spelling.swap]
    return p * log(x) + q * log(1 - x), (log(x) - log(1 - x)) * p * q


def log_likelihood(spelling: Spelling, model: Model, x: Array, raw: Arrays) -> tuple[Array, Callable[[Array], Arrays]]:
    """log d from the decoder's outputs, and its pullback to them."""
    heads, slope = _activated(raw, spelling.output[1], spelling.output[:1]) if spelling.output else (raw, {})
    if spelling.decoder_link != "log-variance":
        log_var, log_var_slope = LINKS[spelling.decoder_link].log_var(heads["log_var"])
        heads = heads | {"log_var": log_var}
        slope["log_var"] = log_var_slope * slope.get("log_var", 1)
    if spelling.swap or spelling.guard:
        entries, in_logits = _cross_entropy(spelling, x, heads["logits"])
        return entries.sum(-1), lambda w: {"logits": w * in_logits * slope.get("logits", 1)}
    value, pullback = model.likelihood.log_density(x, heads)
    if spelling.drops_constant_term and model.likelihood.constant_term:
        value = value - model.likelihood.constant_term(x)
    return value, lambda w: {name: d * slope.get(name, 1) for name, d in pullback(w).items() if name != "x"}


def closed_form(
    spelling: Spelling, model: Model, heads: Arrays, prior: Arrays, head: Any
) -> tuple[Array, Callable[[Array], tuple[Arrays, Arrays]]]:
    """The KL of each row, and its pullback to the posterior's heads and to the prior's."""
    power = spelling.kl_guard_power

    def guarded(mean: Any, sigma: Any, _: Any) -> Any:
        return (mean**2 + sigma**2 - 1) / 2 - np.log(sigma**power + spelling.kl_guard) / power

    formula = spelling.formula or (guarded if spelling.kl_guard else None)
    if formula is None:
        assert model.posterior.kl
        value, pull_kl = model.posterior.kl(powered(heads, spelling.kl_power), prior)

        def pullback(w: Array) -> tuple[Arrays, Arrays]:
            d_heads, d_prior = pull_kl(w)
            return powered(d_heads, spelling.kl_power), d_prior

        return value, pullback
    mean, sigma = heads["mean"], np.exp(heads["log_var"] / 2)
    _, log_var_slope = LINKS[spelling.link].log_var(head)
    head_slope = sigma * log_var_slope * (1 if spelling.is_squared else 0.5)
    d_mean, d_sigma = slopes(formula, mean, sigma, head, head_slope)
    value = (formula(mean, sigma, head) + 0 * mean).sum(-1)  # a formula need not read μ
    return value, lambda w: ({"mean": w * d_mean, "log_var": w * d_sigma * sigma / 2}, {})


def with_log_q(spelling: Spelling, model: Model, draw: Draw, heads: Arrays, given: Array, used: Array) -> Draw:
    """The draw, with log q as the code computes it."""
    is_cut_off = spelling.cut_off == "all"
    if (spelling.log_q, spelling.kl_power, spelling.adds_log_det, is_cut_off) == ("used", 1, False, False):
        return draw
    own_heads = powered(heads, spelling.kl_power)
    if spelling.log_q == "at z":
        value, pull_density = Gaussian().log_density(draw.z, own_heads)
    else:
        eps = {"used": used, "given": given, "entropy": np.ones_like(used)}[spelling.log_q]
        other = model.posterior.draw(eps, own_heads)
        value = other.log_q

        def pull_density(w: Array) -> Arrays:
            return other.pullback(0 * draw.z, w) | {"x": 0 * draw.z}

    sign = -1 if spelling.adds_log_det else 1  # log q₀ + log det = 2 log q₀ − log q

    def pullback(d_z: Array, w: Array) -> Arrays:
        d = powered(pull_density(sign * w), spelling.kl_power)
        d = added(draw.pullback((not is_cut_off) * (d_z + d.pop("x")), 0 * w), d)
        return added(d, {"log_var": -w + 0 * draw.z}) if spelling.adds_log_det else d

    if spelling.adds_log_det:
        value = 2 * Gaussian().log_density(heads["mean"] + np.exp(heads["log_var"] / 2) * used, heads)[0] - value
    is_at_z = spelling.log_q == "at z"
    return Draw(draw.z, value, pullback, (lambda: pull_density(np.ones(1))["x"]) if is_at_z else draw.score)


class Pooled(NamedTuple):
    values: Array  # (B,)
    shares: Array  # (S, B): the derivative of their sum in each draw's h


def _surrogate(h: Array, is_detached: bool, reports_bound: bool = False) -> Pooled:
    """Σ w̃ h with w̃ = softmax(h). While w̃ is held fixed it has the bound's gradient, and not its value."""
    bound, share = log_mean_exp(h)
    value = (share * h).sum(0)
    return Pooled(bound if reports_bound else value, share if is_detached else share * (1 + h - value))


def _over_rows(h: Array) -> Pooled:
    draws, rows = h.shape
    value, share = log_mean_exp(h.T)
    return Pooled(np.full(rows, value.mean()), share.T * rows / draws)


def _after_rows(h: Array, is_summed: bool) -> Pooled:
    scale = h.shape[1] if is_summed else 1
    value, share = log_mean_exp(scale * h.mean(1, keepdims=True))
    return Pooled(np.full(h.shape[1], value[0] / scale), share * np.ones_like(h))


# For h (S, B). The first words of a name say what kind of pool it is.
POOLS: dict[str, Callable[[Array], Pooled]] = {
    "bound": lambda h: Pooled(*log_mean_exp(h)),
    "surrogate": lambda h: _surrogate(h, is_detached=True),
    "mean": lambda h: Pooled(h.mean(0), np.full_like(h, 1 / len(h))),
    "surrogate, undetached": lambda h: _surrogate(h, is_detached=False),
    "bound, undetached": lambda h: _surrogate(h, is_detached=False, reports_bound=True),
    "over rows": _over_rows,
    "after rows, summed": lambda h: _after_rows(h, is_summed=True),
    "after rows": lambda h: _after_rows(h, is_summed=False),
}
