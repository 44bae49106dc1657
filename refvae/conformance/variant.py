"""The objective as someone might have written it: the reference's own parts, with each choice left open."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refvae.conformance import parts
from refvae.distributions.base import LogDensity
from refvae.distributions.gaussian import GaussianFamily
from refvae.estimators import ESTIMATORS
from refvae.layout import Array, Arrays, Gradients
from refvae.model import Model


class Case(NamedTuple):
    name: str
    params: Arrays
    x: Array  # (B, D)
    eps: Array  # (B, K), or (S, B, K) for a bound


@dataclass(frozen=True)
class Variant:
    """The defaults are the specified h and G. `faults.py` lists the other values that are tried."""

    sources: tuple[str, str] = ("mean", "log_var")  # the layers that the two heads are read from
    on_mean: str | None = None  # an activation on a head
    on_scale: str | None = None
    scale: str = "log-variance"  # what the scale head means
    floor: float = 0.0  # added to σ
    sampler_power: float = 1.0  # z = μ + σ^power ε
    noise: Callable[[Array, float], Array] = lambda eps, number: eps
    noise_number: float = 0.0
    on_output: str | None = None  # an activation on the decoder's logits or mean
    on_output_scale: str | None = None
    output_scale: str = "log-variance"
    likelihood: Callable[..., Any] | None = None  # in place of the model's
    guard: float = 0.0  # log(p + guard)
    constant_term_dropped: bool = False  # the likelihood's, such as a Poisson's log x!
    estimator: str = "pathwise"
    log_q: Callable[..., parts.LogQ] = parts.log_q_from_noise
    kl_power: float = 1.0  # the KL sees σ^power,
    kl_shift: float = 0.0  # and has shift × Σ log σ² added
    kl_reversed: bool = False
    weight: float = 1.0  # h = log d − weight × KL + constant
    constant: float = 0.0
    kl_flows: bool = True  # whether gradient flows: from the KL at all,
    prior_flows: bool = True  # from log r to z,
    likelihood_flows: bool = True  # from log d to z,
    z_flows: bool = True  # and from z to the encoder
    pool: Callable[..., tuple[Any, Array]] = parts.pool_bound  # for a bound: from h (S, B) to the value
    temperature: float = 1.0  # the pool sees h / temperature


class Outcome(NamedTuple):
    value: float
    size: float  # of the terms that the value is a sum of
    grads: Gradients
    stages: Arrays  # the intermediate results, in the order that they are computed


def _add(total: Arrays, more: Arrays) -> Arrays:
    return total | {name: total[name] + d if name in total else d for name, d in more.items()}


def read_encoder(v: Variant, raw: Arrays) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
    """The posterior's heads from the encoder's outputs."""
    if not {"mean", "log_var"} <= raw.keys():
        return raw, lambda d: d
    mean, mean_slope = parts.activate(v.on_mean, raw[v.sources[0]])
    scale, scale_slope = parts.activate(v.on_scale, raw[v.sources[1]])
    log_var, log_var_slope = parts.read_scale(v.scale, scale, v.floor)

    def pullback(d: Arrays) -> Arrays:
        total = _add(d | {"mean": 0 * d["mean"], "log_var": 0 * d["mean"]}, {v.sources[0]: d["mean"] * mean_slope})
        return _add(total, {v.sources[1]: d["log_var"] * log_var_slope * scale_slope})

    return raw | {"mean": mean, "log_var": log_var}, pullback


def log_likelihood(v: Variant, model: Model, x: Array, raw: Arrays) -> LogDensity:
    heads, slopes = dict(raw), {}
    for name in raw.keys() & {"logits", "mean"}:
        heads[name], slopes[name] = parts.activate(v.on_output, raw[name])
    if "log_var" in raw:
        scale, slope = parts.activate(v.on_output_scale, raw["log_var"])
        heads["log_var"], log_var_slope = parts.read_scale(v.output_scale, scale, 0.0)
        slopes["log_var"] = slope * log_var_slope
    density = v.likelihood or (parts.guarded(v.guard) if v.guard else model.likelihood.log_density)
    value, pullback = density(x, heads)
    if v.constant_term_dropped and model.likelihood.constant_term:
        value = value - model.likelihood.constant_term(x)
    return value, lambda w: {name: d * slopes.get(name, 1) for name, d in pullback(w).items()}


def _powered(heads: Arrays, power: float) -> Arrays:
    """Heads with log_var × power; and, the map being linear, the pullback of their derivatives too."""
    return heads | {"log_var": power * heads["log_var"]} if power != 1 and "log_var" in heads else heads


@np.errstate(all="ignore")
def evaluate(v: Variant, model: Model, case: Case, recorded: tuple[Array, Array, LogDensity] | None = None) -> Outcome:
    """The mean over rows of the variant's objective, and its gradient.

    `recorded` takes the place of the decoder: z as the densities saw it, the total derivative in z, and log d.
    """
    _, params, x, eps = case
    estimator, family = ESTIMATORS[v.estimator], model.posterior
    raw, pull_encoder = model.encoder(params, x)
    heads, pull_heads = read_encoder(v, raw)
    noise = v.noise(eps, v.noise_number)
    draw = family.draw(noise, _powered(heads, v.sampler_power))
    z = recorded[0] if recorded else draw.z
    decoded, pull_decoder = model.decoder(params, z)
    log_d, pull_likelihood = recorded[2] if recorded else log_likelihood(v, model, x, decoded)
    stages = {name: head for name, head in raw.items() if head.ndim > 1} | {"z": draw.z}
    stages |= {name if name == "logits" else f"x_{name}": head for name, head in decoded.items() if head.ndim > 1}
    stages["log_likelihood"] = log_d

    seen = _powered(heads, v.kl_power)
    if estimator.exact_kl and family.kl:
        prior, pull_prior_heads = model.prior_heads(params, None)
        if v.kl_reversed:
            zero = np.zeros(z.shape[-1])
            kl, pull_kl = GaussianFamily().kl(prior or {"mean": zero, "log_var": zero}, seen)
        else:
            kl, pull_kl = family.kl(seen, prior)
        size = np.abs(kl) + z.shape[-1]
    else:
        log_r, pull_prior = model.log_prior(params, z)
        log_q, pull_log_q, score = v.log_q(family, seen, eps, noise, z)
        kl, size = log_q - log_r, np.abs(log_q) + np.abs(log_r)
        stages |= {"log_prior": log_r, "log_q": log_q}
    if v.kl_shift:
        kl = kl + v.kl_shift * heads["log_var"].sum(-1)
    h = log_d - v.weight * kl
    value, share = v.pool(h / v.temperature) if estimator.bound else (h.mean(), np.ones_like(h))
    stages |= {"kl": kl, "row_h": h}

    grads: Gradients = {}
    w = share[..., None] / len(x)
    w_kl = v.weight * v.kl_flows * w
    d_z = v.likelihood_flows * pull_decoder(pull_likelihood(w), grads) + np.zeros_like(z)
    if estimator.exact_kl:
        d_heads, d_prior = pull_kl(-w_kl)[:: -1 if v.kl_reversed else 1]
        pull_prior_heads(d_prior, grads)
    else:
        a, b, c = estimator.factors(share[..., None], h[..., None])
        through_z, d_heads = pull_log_q(b * w_kl)
        d_z = a * (d_z + v.prior_flows * pull_prior(w_kl, grads)) + through_z
        d_z = d_z if c is None else d_z + c * w_kl * score()
    d_heads = _add(_powered(d_heads, v.kl_power), {"log_var": -v.kl_shift * w_kl} if v.kl_shift else {})
    d_heads = _add(
        d_heads, _powered(draw.pullback(v.z_flows * (recorded[1] if recorded else d_z), 0 * w), v.sampler_power)
    )
    pull_encoder({name: d.sum(0) if estimator.bound else d for name, d in pull_heads(d_heads).items()}, grads)
    size = float(np.mean(np.abs(log_d) + x.shape[-1] + abs(v.weight) * size))
    return Outcome(float(value) * v.temperature + v.constant, size, grads, stages)
