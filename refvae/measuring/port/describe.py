"""A spelling that gives a port's numbers, as the same measurements that an audit of that code would make."""

import math
from dataclasses import replace

import numpy as np

from refvae.judging.constants import log_normaliser
from refvae.judging.formula import RIGHT_CONSTANT, Formula
from refvae.judging.links import LINK_POINTS, LINKS
from refvae.judging.measurements import (
    Balance,
    Data,
    Gap,
    Gradient,
    Kl,
    Likelihood,
    Measurements,
    Noise,
    Pool,
    Proof,
    Sample,
    Scale,
    Sizes,
    Weighing,
)
from refvae.judging.port import FORMS
from refvae.judging.sizes import close, explain
from refvae.layout import Array
from refvae.measuring.port.evidence import VALUE, Evidence
from refvae.measuring.port.spelling import SHARED_NOISE, UNIFORM_NOISE, Spelling
from refvae.networks import ACTIVATIONS
from refvae.procedure.model import Model
from refvae.procedure.wiring import head_blocks

USUAL_BATCH_SIZES = (16, 32, 64, 100, 128, 256, 512)
NAMES = {"mean": "μ", "log_var": "σ"}
FOR_THE_ROOT_OF_SIGMA = Formula({"μ²": 0.5, "σ": 0.5, "log σ": -0.5}, RIGHT_CONSTANT)


def _range_of(activation: str) -> Array:
    ends = ACTIVATIONS[activation].f(np.array([-800.0, 800.0]))
    return np.where(np.abs(ends) < 100, ends, ends * np.inf)


def _shares(spelling: Spelling, path: str) -> dict[str, float]:
    named = (name.split() for name in spelling.shares)
    return {NAMES.get(head, head): spelling.shares[f"{own} {head}"] for own, head in named if own == path}


def _noise(spelling: Spelling, evidence: Evidence) -> Noise:
    eps = evidence.cases[0].eps
    number = round(spelling.noise_number, 6) + 0.0
    if spelling.noise in SHARED_NOISE:
        return Noise(numbers=eps[SHARED_NOISE[spelling.noise]].size, latents=eps.size)
    if spelling.noise in UNIFORM_NOISE:
        low, high = UNIFORM_NOISE[spelling.noise]
        return Noise("uniform", low=low, high=high)
    laws = {"given": Noise(), "scaled": Noise("scaled normal", sd=number), "constant": Noise("constant", number)}
    return laws[spelling.noise]


def sample_of(spelling: Spelling, evidence: Evidence, proof: Proof) -> Sample:
    name, heads = spelling.activation or ("", ())
    power = 2 if spelling.is_squared else 1
    least_head = _range_of(name)[:1] if "log_var" in heads else np.array([-np.inf])
    is_free = spelling.link in ("sigma", "variance")
    has_scale = "log_var" in evidence.model.posterior.heads(1)
    return Sample(
        proof,
        _noise(spelling, evidence),
        link=spelling.link if has_scale and not (spelling.is_squared or "log_var" in heads) else None,
        sigma_floor=float(f"{spelling.sigma_floor or spelling.variance_floor**0.5:.4g}"),
        mean_range=tuple(_range_of(name).tolist()) if "mean" in heads else (-np.inf, np.inf),
        least_sigma=0.0 if is_free else float(LINKS[spelling.link].sigma(least_head)[0] ** power),
        are_heads_tied=spelling.source is not None,
        gradient=Gradient(_shares(spelling, "path")),
    )


def kl_of(spelling: Spelling, evidence: Evidence, proof: Proof) -> Kl:
    model = evidence.model
    shares = _shares(spelling, "kl")
    is_zero = bool(shares) and not np.round(list(shares.values()), 4).any()
    if spelling.cut_off and not evidence.is_one_step:  # in a cut case, the encoder gets the KL's gradient alone
        shares = {"μ": 0.0}
        heads = evidence.cheap(head_blocks(model.encoder))
        is_zero = not any(evidence.observed[case][name].any() for case in evidence.cut for name in heads)
    formula = FOR_THE_ROOT_OF_SIGMA if spelling.kl_power != 1 else spelling.formula
    if spelling.formula and spelling.weight and not evidence.is_one_step:  # the constant is shown as a part of it
        constant = RIGHT_CONSTANT - spelling.constant / spelling.weight / model.latent_dim
        formula = replace(spelling.formula, constant=constant)
    is_standard = model.prior.gaussian and not model.prior.heads(model.latent_dim)
    return Kl(
        proof,
        "analytic-entropy" if spelling.log_q == "entropy" else FORMS.get(spelling.estimator, spelling.estimator),
        "standard" if is_standard else "the model's prior",
        formula=formula,
        sigma_by_head=tuple(LINKS[spelling.link].sigma(LINK_POINTS) ** (2 if spelling.is_squared else 1)),
        is_pointwise=True,
        log_det_count=-1.0 if spelling.adds_log_det else 1.0,
        guard=float(f"{spelling.kl_guard:.4g}"),
        gradient=Gradient(shares, is_zero),
    )


def fixed_variance(model: Model) -> float | None:
    """The declared variance, if the likelihood is a squared error. Its slope in the mean is then (x − mean) / σ²."""
    density = model.likelihood
    if list(density.heads(model.data_dim)) != ["mean"] or not density.smooth:
        return None
    _, pullback = density.log_density(np.array([1.0, 2.0]), {"mean": np.zeros(2)})
    at_one, at_two = pullback(np.ones(1))["mean"]
    return 1 / at_one if at_one and math.isclose(at_two, 2 * at_one) else None


def _with_output(likelihood: Likelihood, spelling: Spelling, model: Model) -> Likelihood:
    """What an activation on one of the decoder's heads does to its reach. A sigmoid or a tanh on a mean is a choice."""
    head, name = spelling.output or ("", "")
    if head == "log_var":
        return replace(likelihood, least_scale=1.0, data=Data(0, 0, (0, 0), 0.5, True))
    if head == "logits" and not model.likelihood.takes_grey:
        return replace(likelihood, logit_spread=float(min(np.ptp(_range_of(name)), 2)))
    if head == "logits" or name == "relu":
        low, high = model.likelihood.mean({head: _range_of(name).clip(-800, 800)[:, None]})[:, 0]
        ends = (0.0, 1.0) if head == "logits" else (-1.0, 1.0)
        return replace(likelihood, mean_range=(low, high if high < 100 else np.inf), data=Data(*ends, ends, 0.5, True))
    return likelihood


def likelihood_of(spelling: Spelling, evidence: Evidence, proof: Proof, weight: float) -> Likelihood:
    model = evidence.model
    entries = evidence.cases[0].eps[..., 0].size * model.data_dim
    variance = fixed_variance(model)
    has_learned_variance = "log_var" in model.likelihood.heads(model.data_dim)
    normalisers = [log_normaliser("variance", 1)] if variance or has_learned_variance else []
    if variance:  # all of it, or its log σ²
        normalisers += [log_normaliser("variance", variance), math.log(variance) / 2]
    likelihood = Likelihood(
        proof,
        "Gaussian" if normalisers else type(model.likelihood).__name__,
        is_swapped=spelling.swap is not None,
        entries=entries,
        scale=Scale("variance", variance) if variance else None,
        weight=weight,
        normalisers=tuple(weight * entries * each for each in normalisers),
    )
    return _with_output(likelihood, spelling, model)


def _pool(spelling: Spelling, evidence: Evidence, proof: Proof) -> Pool | None:
    if not evidence.is_bound or spelling.pool == "mean":
        return None
    entries = evidence.model.data_dim
    return Pool(
        len(evidence.cases[0].eps),
        proof,
        is_surrogate=spelling.pool.startswith("surrogate"),
        are_weights_detached=not spelling.pool.endswith("undetached"),
        is_over_rows=spelling.pool == "over rows",
        is_after_rows=spelling.pool.startswith("after rows"),
        temperature=1 / entries if spelling.averages_log_weights else 1.0,
        entries=entries,
    )


def _fixed_batch_size(spelling: Spelling, evidence: Evidence, sizes: Sizes) -> int | None:
    """A usual batch size that the code may divide one term by, while it was given another."""
    ratio = spelling.weight / evidence.beta if evidence.beta else 0
    if ratio <= 0 or evidence.is_one_step or close(ratio, 1) or explain(ratio, 0, sizes):
        return None
    return next(
        (size for size in USUAL_BATCH_SIZES if close(sizes.rows / ratio, size) or close(sizes.rows * ratio, size)), None
    )


def describe(spelling: Spelling, evidence: Evidence, proof: Proof, sizes: Sizes | None = None) -> Measurements:
    model = evidence.model
    case = evidence.cases[0]
    draws = len(case.eps) if evidence.is_bound else 1
    sizes = sizes or Sizes(len(case.x), draws, (model.data_dim,), (), (model.latent_dim,), ())
    weight = -spelling.factor / (sizes.rows * draws)
    likelihood = likelihood_of(spelling, evidence, proof, weight)
    with_kl = max((each.miss for each in proof), default=0.0)
    without = max(each.miss for each in evidence.proof(replace(spelling, weight=0.0)))
    is_kl_absent = without <= (1 if spelling.weight == evidence.beta else max(5 * with_kl, 0.01))
    kl: Kl | Gap = kl_of(spelling, evidence, proof)
    if is_kl_absent:
        is_faint = bool(spelling.weight) and spelling.weight == evidence.beta
        kl = Gap("faint-kl" if is_faint else "no-kl" if evidence.beta else "no-trace")
    kl_weight = 0.0 if is_kl_absent and spelling.weight != evidence.beta else weight * float(f"{spelling.weight:.9g}")
    balance = Balance(
        (Weighing(kl_weight, weight, sizes, likelihood.scale),),
        proof,
        pool=_pool(spelling, evidence, proof),
        row_counts=(sizes.rows,),
        constant=0.0
        if spelling.pool == "over rows"
        else spelling.factor * spelling.constant,  # no count is right there
        slack=float(evidence.slack(spelling, 0, VALUE).max()),
        is_constant_proved=not evidence.is_one_step,
        gradient=Gradient({"every parameter": 1 / spelling.value_factor}),
    )
    fixed = _fixed_batch_size(spelling, evidence, sizes)
    sample = sample_of(spelling, evidence, proof)
    return Measurements((sample,), (kl,), (likelihood,), Gap("fixed-batch", str(fixed)) if fixed else balance)
