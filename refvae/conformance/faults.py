"""The catalogue: every convention and mistake that changes the objective's form, as changes to a `Variant`.

Mistakes that only change a term's weight or add a constant are read off the fit: see `review.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refvae.conformance import parts
from refvae.distributions.bernoulli import Bernoulli
from refvae.distributions.gaussian import Gaussian, GaussianFamily
from refvae.distributions.logistic import Uniform
from refvae.distributions.planar_flow import PlanarFlow
from refvae.estimators import ESTIMATORS, applicable
from refvae.model import Model

NORMALISER = "likelihood constant"  # the terms that hold no parameter: leaving them out is a convention
# Each slot holds at most one option. The stages are in the order in which cases can tell them apart.
STAGES = (
    ("decoder mean", "decoder scale", "decoder activation", "likelihood", NORMALISER),
    ("scale", "sources", "activation", "sampler", "noise"),
    ("kl", "kl formula", "kl flows", "prior flows", "z flows", "log det"),
    ("pool", "temperature"),
)


@dataclass(frozen=True, eq=False)
class Option:
    slot: str
    name: str  # a fault's id, or a convention's value
    changes: dict[str, Any] = field(default_factory=dict)
    review: str = ""  # what to tell the author; only faults have one
    guesses: tuple[float, ...] = ()  # where to start fitting `noise_number`, if the option has one
    unless: tuple[float, ...] = ()  # values of that number at which this is not the fault


def _decoder_options(model: Model) -> Iterator[Option]:
    heads = model.likelihood.heads(model.data_dim)
    if "logits" in heads:
        text = "A sigmoid is applied twice: probabilities go into a loss that expects logits."
        yield Option("decoder activation", "sigmoid-twice", {"on_output": "sigmoid"}, text)
    if model.likelihood.constant_term:
        yield Option(NORMALISER, "kept")
        yield Option(NORMALISER, "dropped", {"constant_term_dropped": True})
    if isinstance(model.likelihood, Bernoulli):
        logs: list[Any] = [lambda x: np.maximum(np.log(x), -100), lambda x: np.log(x.clip(1e-7, 1 - 1e-7))]
        logs += [lambda x, guard=guard: np.log(x + guard) for guard in (1e-6, 1e-7, 1e-8, 1e-10, 1e-12)]
        text = "The data and the prediction have traded places in the cross-entropy."
        for log, target in [(None, None), (None, "sigmoid"), *((log, "sigmoid") for log in logs)]:
            yield Option("likelihood", "target-swapped", {"likelihood": parts.swapped(log, target)}, text)
    if isinstance(model.likelihood, Gaussian):
        declared = model.settings.get("decoder_mean", "linear")
        yield Option("decoder mean", declared)
        if declared == "linear":
            yield Option("decoder mean", "sigmoid", {"on_output": "sigmoid"})
        targets = [("on_output", "mean", "relu"), ("on_output", "mean", "tanh")]
        if "log_var" in heads:
            yield from (Option("decoder scale", name, {"output_scale": name}) for name in parts.SCALES)
            targets += [("on_output_scale", "log-variance", name) for name in ("relu", "tanh", "sigmoid")]
        for target, head, name in targets:
            text = f"A {name} sits on the decoder's {head}, which the model leaves linear."
            yield Option("decoder activation", "activation-on-head", {target: name}, text)


def _sampler_options(model: Model, bound: bool) -> Iterator[Option]:
    if {"mean", "log_var"} <= model.posterior.heads(model.latent_dim).keys():
        yield from (Option("scale", name, {"scale": name}) for name in parts.SCALES)
        for layer in ("mean", "log_var"):
            text = f"The mean and the log-variance are both read from encoder.{layer}; the other layer is unused."
            yield Option("sources", "heads-share-output", {"sources": (layer, layer)}, text)
        places = {"mean": ["on_mean"], "log-variance": ["on_scale"], "mean and log-variance": ["on_mean", "on_scale"]}
        for name in ("relu", "tanh", "sigmoid"):
            for heads, targets in places.items():
                text = f"A {name} sits on the encoder's {heads}; a head has to be linear."
                yield Option("activation", "activation-on-head", dict.fromkeys(targets, name), text)
        # A flow's log-determinant is taken along the faulty path, while log q₀ still has the right log σ.
        follows = {"kl_power": 2.0, "kl_shift": 0.5} if isinstance(model.posterior, PlanarFlow) else {}
        text = "The sample is z = μ + σ² ε, with σ as your KL reads it: the noise has to be scaled by σ."
        yield Option("sampler", "variance-as-scale", {"sampler_power": 2.0} | follows, text)

    def noise(name: str, change: Any, text: str, *numbers: tuple[float, ...]) -> Option:
        return Option("noise", name, {"noise": change}, text, *numbers)

    text = "One noise vector serves the whole batch; every row needs its own."
    for index in (np.s_[..., :1, :], np.s_[..., -1:, :], *([np.s_[:1], np.s_[:1, :1]] if bound else [])):
        yield noise("noise-shared", lambda eps, _, index=index: np.broadcast_to(eps[index], eps.shape), text)
    text = "One number serves all the latents of a row; each needs its own."
    yield noise("noise-shared", lambda eps, _: np.broadcast_to(eps[..., :1], eps.shape), text)
    text = "The sample does not depend on the noise given: {noise_number:.3g} stands in for ε."
    yield noise("noise-ignored", lambda eps, number: np.full_like(eps, number), text, (0, 1))
    if not isinstance(model.posterior.base, Uniform):
        text = "The noise is multiplied by {noise_number:.4g}; it has to be used as it is given."
        yield noise("noise-scaled", lambda eps, number: number * eps, text, (0, 1), (0, 1))
        text = "The noise is uniform, not normal: `rand` where `randn` belongs."
        for half_width, centre in ((0.5, 0.5), (1, 0), (3**0.5, 0)):
            change = lambda eps, _, a=half_width, b=centre: a * (2 * Uniform().from_normal(eps) - 1) + b  # noqa: E731
            yield noise("noise-uniform", change, text)


def _kl_options(model: Model, estimator: str) -> Iterator[Option]:
    family, bound = model.posterior, ESTIMATORS[estimator].bound
    diagonal, exact = type(family) is GaussianFamily, "analytic-kl" in applicable(model) and not bound
    forms = {"sampled": "iwae", "dreg": "dreg"} if bound else {"sampled": "pathwise", "stl": "stl"}
    if exact:
        yield Option("kl", "analytic", {"estimator": "analytic-kl"})
    for name, form in (forms | ({"score": "score"} if estimator == "score" else {})).items():
        for log_q in (parts.log_q_from_noise, *[parts.log_q_at_z] * diagonal, parts.log_q_from_given_noise):
            yield Option("kl", name, {"estimator": form, "log_q": log_q})
    if family.kl and not bound:
        yield Option("kl", "analytic-entropy", {"estimator": "pathwise", "log_q": parts.log_q_expected})

    if family.kl:
        text = "The KL has σ where σ² belongs, with σ as your sampler reads it."
        for power, shift in ((0.5, 0), (0.5, -0.25), (1, 0.25)):  # in both places, the exponential, the log
            yield Option("kl formula", "kl-sigma-for-variance", {"kl_power": power, "kl_shift": shift}, text)
    if exact and diagonal:
        text = "The KL is reversed: it is KL(prior ‖ q), and has to be KL(q ‖ prior)."
        yield Option("kl formula", "kl-reversed", {"kl_reversed": True}, text)
    text = "The KL counts in the value but sends back no gradient: it is detached."
    yield Option("kl flows", "kl-detached", {"kl_flows": False}, text)
    text = "The prior's log density sends no gradient to z."
    yield Option("prior flows", "prior-gradient-missing", {"prior_flows": False}, text)
    text = "No gradient flows through z to the encoder: z is detached, or drawn by `sample` and not `rsample`."
    yield from (Option("z flows", "sample-detached", {flow: False}, text) for flow in ("z_flows", "likelihood_flows"))
    if isinstance(family, PlanarFlow):
        text = "The flow's log-determinant has the wrong sign: log q = log q₀ − log |det|."
        yield Option("log det", "log-det-sign", {"log_q": parts.log_q_with_log_det_added}, text)


def _bound_options(model: Model) -> Iterator[Option]:
    text = "The log weights are averaged over the pixels before the log-sum-exp; they have to be sums."
    yield Option("temperature", "likelihood-averaged", {"temperature": model.data_dim}, text)
    yield Option("pool", "bound")
    yield Option("pool", "surrogate", {"pool": parts.pool_surrogate(reported=True, detached=True)})
    text = "The log weights are averaged, which gives the plain ELBO; the bound is their log-mean-exp."
    yield Option("pool", "iwae-mean-of-logs", {"pool": parts.pool_mean}, text)
    for flag in (True, False):
        text = "Gradient flows through the normalised weights of the surrogate; they have to be detached."
        yield Option("pool", "iwae-weights-not-detached", {"pool": parts.pool_surrogate(flag, False)}, text)
        text = "The log-sum-exp runs over the examples; it has to run over the draws."
        yield Option("pool", "iwae-wrong-axis", {"pool": parts.pool_over_rows(flag)}, text)
        text = "The log-sum-exp comes after the examples are added up; each example needs its own."
        yield Option("pool", "iwae-wrong-axis", {"pool": parts.pool_after_rows(flag)}, text)


def options_for(model: Model, estimator: str) -> list[Option]:
    """The options that have a meaning for this model. In each slot the most usual convention comes first."""
    bound = ESTIMATORS[estimator].bound
    shared = [*_decoder_options(model), *_sampler_options(model, bound), *_kl_options(model, estimator)]
    return [*shared, *(_bound_options(model) if bound else ())]
