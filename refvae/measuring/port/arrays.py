"""Measuring one step from its recorded arrays: `verify_step`.

The recorded outputs of the two networks become the parameters of a model that has no networks. Only the decoder's
derivative in z is unknown, so the recorded total derivative in z is taken on trust.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from refvae.judging.measurements import (
    Comparison,
    Data,
    Edge,
    Gap,
    Gradient,
    Likelihood,
    Measurements,
    Port,
    Sample,
    Sizes,
)
from refvae.layout import Array, Arrays, Block
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.noise import measure_noise
from refvae.measuring.port.cases import Case
from refvae.measuring.port.evidence import TOLERANCE, VALUE, Evidence, View
from refvae.measuring.port.measure import measure_port
from refvae.measuring.port.spelling import Spelling, read_heads
from refvae.networks import Heads, Parameter
from refvae.procedure.mlp import mlp_vae
from refvae.procedure.model import Model
from refvae.special import sigmoid

LATENT = ["mean", "log_var"]
NEVER_SEEN = ("the networks' insides", "an activation before a recorded head", "the update", "noise-reused")
EXTREME_LOGIT = 4.6  # beyond it, on the wrong side, a guard or a rounded probability starts to show
ENOUGH_NOISE = 100  # entries, to judge their law


def recorded_model(params: Arrays, decoder_variance: float | None) -> Model:
    """The model whose heads are `params`: "mean" and "log_var" (B, K), then the decoder's outputs (B, D)."""

    def heads(names: Iterable[str]) -> Heads:
        return Heads({name.removeprefix("x_"): Parameter(name, Block(params[name].shape)) for name in names})

    outputs = [name for name in params if name not in LATENT]
    if "logits" in outputs:
        pieces = mlp_vae(1, 1, ())
    else:
        pieces = mlp_vae(1, 1, (), likelihood="gaussian", decoder_variance=decoder_variance or "head")
    sizes = {"data_dim": params[outputs[0]].shape[1], "latent_dim": params["mean"].shape[1]}
    return replace(pieces, **sizes, encoder=heads(LATENT), decoder=heads(outputs))


def _within_range(evidence: Evidence) -> tuple[Evidence, tuple[Edge, ...]]:
    """Popular code is off at a logit of 0 and at large ones. If it is right at all others, those get leeway."""
    case, seen = evidence.cases[0], evidence.observed[0]
    logits = case.params.get("logits", np.zeros(0))
    right = case.x - sigmoid(logits) if logits.size else logits
    is_edge = (logits == 0) | (np.abs(right) * np.exp(np.minimum(np.abs(logits), 50)) > np.exp(EXTREME_LOGIT))
    if not is_edge.any() or is_edge.all():
        return evidence, ()
    factor = right[~is_edge] @ seen["logits"][~is_edge] / (right[~is_edge] @ right[~is_edge])
    is_off = ~(np.abs(seen["logits"] - factor * right) <= TOLERANCE[evidence.precision] / 2 * abs(factor))
    if (is_off & ~is_edge).any():
        return evidence, ()
    rounded = np.minimum(np.finfo(evidence.precision).eps * np.exp(np.minimum(np.abs(logits), 50)), 1)
    in_value = np.where(is_off & (logits != 0), np.maximum(np.abs(logits), 100), rounded)[is_edge].sum()
    leeway = {"logits": np.where(is_off, 1e6 * abs(factor), 0), VALUE: np.array(in_value * abs(factor))}
    troubled = sorted(set(logits[is_off].tolist()), key=abs)[:2]
    return replace(evidence, leeway=evidence.leeway | leeway), tuple(Edge("decoder.logits", each) for each in troubled)


def _is_after_relu(array: Array) -> bool:
    return bool(array.min() == 0 and array.any() and (array == 0).sum() > 1)


def _with_noise(sample: Sample, evidence: Evidence, spelling: Spelling) -> Sample:
    """Noise that was not given is worked out from z, which takes enough digits."""
    case = evidence.cases[0]
    heads, _, _ = read_heads(spelling, case.params)
    sigma = np.exp(heads["log_var"] / 2)
    rounding = 0.0 if case.is_noise_known else float(np.finfo(evidence.precision).eps * (np.abs(case.z) / sigma).max())
    if sample.noise.law != "normal" or sample.noise.numbers or rounding > 0.01:
        return sample
    eps = case.eps if case.is_noise_known else (case.z - heads["mean"]) / sigma
    return replace(sample, noise=measure_noise(eps[None], 8 * rounding))


def _seen_in_the_heads(sample: Sample | Gap, evidence: Evidence, spelling: Spelling) -> Sample | Gap:
    """What the encoder's arrays themselves show."""
    case = evidence.cases[0]
    mean, head = (case.params[name] for name in LATENT)
    if np.array_equal(case.z, mean):
        return Sample((Comparison.of("z", case.z, mean, 0, is_fresh=False),), is_decoded=False)
    if isinstance(sample, Gap):
        return sample
    sample = _with_noise(sample, evidence, spelling)
    is_log = spelling.link in ("log-variance", "log-sigma")
    if mean.any() and np.array_equal(mean, head):
        sample = replace(sample, are_heads_tied=True)
    if _is_after_relu(mean):
        sample = replace(sample, mean_range=(0.0, np.inf))
    if _is_after_relu(head) and is_log:
        sample = replace(sample, least_sigma=1.0)
    elif is_log and head.shape[1] > 2 and head.min() > (0.3 if head.shape[1] < 12 else 0):
        return Gap("all-positive", "the log-variance")
    return replace(sample, gradient=Gradient({"z": 0.0})) if not np.any(case.d_z) else sample


def _seen_in_the_outputs(likelihood: Likelihood | Gap, case: Case, edges: tuple[Edge, ...]) -> Likelihood | Gap:
    """What the decoder's arrays themselves show, if they are too many to lie in a range by chance."""
    if isinstance(likelihood, Gap):
        return likelihood
    name = "logits" if "logits" in case.params else "x_mean"
    output = case.params[name]
    data = Data(case.x.min(), case.x.max(), tuple(np.quantile(case.x, [0.02, 0.98])), float(case.x.std()), True)
    are_many = output.shape[1] >= 12 and output.size >= 100
    if _is_after_relu(output):
        return replace(likelihood, data=data, mean_range=(0.5, 1.0) if name == "logits" else (0.0, np.inf))
    if name == "logits" and are_many and 0 < output.min() < output.max() <= 1:
        return replace(likelihood, data=data, mean_range=(0.5, float(sigmoid(np.ones(1))[0])))
    if are_many and output.min() > 0 and (name == "logits" or (output.max() > 1 and np.mean(case.x < 0) >= 0.1)):
        return Gap("all-positive", name)
    return replace(likelihood, edges=edges)


def _refuse_what_one_step_cannot_tell(measured: Measurements, evidence: Evidence, spelling: Spelling) -> None:
    """An unexplained step may be right code of a kind that only an audit can follow."""
    seen = evidence.observed[0]
    (wrong,) = measured.port.counterexamples if measured.port and measured.port.counterexamples else ("",)
    if wrong == "likelihood":
        output = seen[next(iter(evidence.model.decoder.blocks))]
        is_softmax = np.abs(output.sum(1)).max() < 1e-4 * np.abs(output).max()
        if is_softmax or ((output == 0).any() and output.any()):
            raise Unmeasurable("other-likelihood")
    # Without ε, or where z is off too, both the sample and the KL may read the head in some other way.
    is_mean_right = not evidence.wrong_blocks(spelling, View([0], ["mean"]))
    is_scale_off = bool(evidence.wrong_blocks(spelling, View([0], ["log_var"])))
    if (wrong == "kl" and not evidence.cases[0].is_noise_known) and is_mean_right and is_scale_off:
        ((_, _, expected),) = evidence.predicted(spelling, View([0], ["log_var"]))
        if np.mean(np.abs(seen["log_var"] - expected) > evidence.slack(spelling, 0, "log_var")) > 0.5:
            raise Unmeasurable("unknown-link")


def measure_arrays(
    model: Model, case: Case, seen: Arrays, precision: str, is_coarse: bool, beta: float, sizes: Sizes
) -> list[Measurements]:
    """`seen` has the value, the gradient in each recorded head, and z itself."""
    carried = np.array(TOLERANCE[precision] * 0.1 * np.abs(case.d_z).max())  # the heads' gradients hold z's
    evidence, edges = _within_range(
        Evidence(model, [case], [seen], precision, beta=beta, leeway=dict.fromkeys(LATENT, carried))
    )
    measured, (spelling, is_exact) = measure_port(evidence, sizes=sizes)
    sample = _seen_in_the_heads(measured.samples[0], evidence, spelling)
    if isinstance(sample, Sample) and not sample.is_decoded:  # then z's gradient cannot be told from μ's
        measured = replace(measured, kls=(Gap("no-sample"),), balance=Gap("needs-both"), port=Port({}))
    elif not is_exact:
        if is_coarse:
            raise Unmeasurable("coarse")
        _refuse_what_one_step_cannot_tell(measured, evidence, spelling)
    if isinstance(measured.kls[0], Gap) and measured.kls[0].reason == "no-kl" and abs(spelling.constant) > 1e-3:
        raise Unmeasurable("free-bits")  # a KL that rests on its floor is a constant
    if spelling.estimator == "stl" and beta != 1:  # some β fits any value
        measured = replace(measured, kls=(Gap("only-the-value"),))
    unseen = [*NEVER_SEEN, *["prior-gradient-missing"] * (spelling.estimator != "analytic-kl")]
    unseen += ["kl-detached"] * (spelling.estimator == "stl") + ["the noise's law"] * (case.eps.size < ENOUGH_NOISE)
    likelihood = _seen_in_the_outputs(measured.likelihoods[0], case, edges)
    return [replace(measured, samples=(sample,), likelihoods=(likelihood,), unseen=tuple(unseen))]
