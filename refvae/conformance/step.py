"""`verify_step`: any architecture, from the arrays of one recorded step.

The recorded outputs of the two networks become the parameters of a model without networks, and the diagnosis
is that of `verify`. Only the decoder's derivative in z is unknown, so the recorded one is taken on trust.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refvae.arguments import checked_x
from refvae.conformance.candidate import as_numbers, fits_in
from refvae.conformance.diagnosis import Diagnosis
from refvae.conformance.evidence import TOLERANCE, VALUE, Evidence, Explanation, View
from refvae.conformance.faults import Option, options_for
from refvae.conformance.limits import conclude, expectations
from refvae.conformance.noise import review_noise
from refvae.conformance.review import VerifyReport, review
from refvae.conformance.variant import Case, Outcome, Variant, evaluate, read_encoder
from refvae.conformance.verify import COARSE
from refvae.errors import InputError
from refvae.inputs import positive, require_entries
from refvae.layout import Array, Arrays, Block, Gradients
from refvae.mlp import mlp_vae
from refvae.model import Model
from refvae.networks import Heads, Parameter

NEVER_SEEN = ["the networks' insides", "an activation before a recorded head", "the update", "noise-reused"]


@dataclass(frozen=True, eq=False)
class StepEvidence(Evidence):
    """One case, whose "z" block is the sample itself and not a gradient."""

    d_z: Array = None  # type: ignore[assignment]
    noise_given: bool = False
    value_slack: float = 0.0

    def noise(self, variant: Variant) -> Array:
        """The noise that was given or else, under this variant, the noise that makes the recorded z."""
        case = self.cases[0]
        heads = read_encoder(variant, case.params)[0]
        implied = (self.observed[0]["z"] - heads["mean"]) * np.exp(-0.5 * variant.sampler_power * heads["log_var"])
        return case.eps if self.noise_given else implied

    def outcome(self, variant: Variant, i: int) -> Outcome:
        seen, output, factors = self.observed[0], next(iter(self.model.decoder.blocks)), []

        def at_z(d_z: Array, grads: Gradients) -> Array:
            mine = np.ravel(grads[output])
            factors.append(mine @ seen[output].ravel() / (mine @ mine))
            return np.asarray(self.d_z / factors[0])

        case = self.cases[0]._replace(eps=self.noise(variant))
        outcome = evaluate(variant, self.model, case, seen["z"], at_z)
        size = outcome.size + self.value_slack / self.tolerance(variant)
        return outcome._replace(
            size=size, grads=outcome.grads | {"z": outcome.stages["z"] / factors[0], "d_z": self.d_z / factors[0]}
        )

    def block(self, outcome: Outcome, name: str, absolute: bool = False) -> Array:
        cancelled = absolute and name in ("mean", "log_var")  # these are differences from what z carries
        return super().block(outcome, name, absolute) + (0.1 * np.abs(outcome.grads["d_z"]) if cancelled else 0)

    def rounding(self, variant: Variant) -> float:
        """How far ε is lost in z − μ."""
        sigma = np.exp(0.5 * read_encoder(variant, self.cases[0].params)[0]["log_var"])
        return float(np.finfo(self.precision).eps * np.max(np.abs(self.observed[0]["z"]) / sigma))

    def tolerance(self, variant: Variant) -> float:
        lost = 0 if variant.estimator == "analytic-kl" else min(2 * self.rounding(variant), 1e-3)
        return TOLERANCE[self.precision] + lost

    @cached_property
    def whole(self) -> View:
        return View([0], list(self.observed[0]))

    def views(self) -> list[View]:
        decoder = list(self.model.decoder.blocks)
        return [View([0], decoder), View([0], [*decoder, "z"]), self.whole, self.whole]


def _flattened(named: Mapping[str, Any], like: Array, what: str) -> Arrays:
    """Arrays with as many entries a row as `like`, as (B, n)."""
    arrays = {}
    for name, value in named.items():
        array = as_numbers(name, value)
        if (
            array.size != like.size
            or array.shape[:1] != like.shape[:1]
            or (array.ndim == like.ndim and array.shape != like.shape)
        ):
            raise InputError(f"{name} has shape {array.shape}, which does not match {what}'s {like.shape}")
        require_entries(name, array, np.isfinite, "finite")
        arrays[name] = array.reshape(len(like), -1)
    return arrays


def _plain_sight(report: VerifyReport, params: Arrays, d_z: Array) -> VerifyReport:
    """Faults that show in the recorded arrays themselves."""
    if params["mean"].any() and np.array_equal(params["mean"], params["log_var"]):
        report = report.failing("The mean and the log-variance are the same array.", "heads-share-output")
    for name in ("mean", "log_var"):
        if params[name].min() == 0 and params[name].any() and (params[name] == 0).sum() > 1:
            report = report.failing(
                f"{name} is never negative and often exactly 0: a ReLU sits on it.", "activation-on-head"
            )
    logits = params.get("logits", np.zeros((1, 1)))
    if logits.shape[1] >= 20 and logits.min() >= 0 and logits.max() <= 1 and np.ptp(logits):
        report = report.failing("All the logits lie in [0, 1]: they are probabilities already.", "sigmoid-twice")
    if not d_z.any():
        report = report.failing("The loss has no gradient in z: the sample is detached.", "sample-detached")
    return report


def _without_edges(evidence: StepEvidence) -> tuple[StepEvidence, dict[str, str]]:
    """The evidence with the reference's gradient at logits where popular code leaves it, and those limits."""
    case, seen = evidence.cases[0], evidence.observed[0]
    logits = case.params["logits"]
    right = evidence.model.likelihood.log_density(case.x, case.params)[1](np.ones(1))["logits"]
    far = np.abs(logits) * (np.abs(right) > 1e-9) * (np.abs(right) * np.exp(np.minimum(np.abs(logits), 50)) > 100)
    edges = {"log-clamped": far > 0, "kink-at-zero": logits == 0}
    plain = ~(edges["log-clamped"] | edges["kink-at-zero"]) & (np.abs(right) > 0.01)
    if not plain.any():
        return evidence, {}
    factor = np.median(seen["logits"][plain] / right[plain])
    off = np.abs(seen["logits"] / factor - right) > TOLERANCE[evidence.precision] / 10
    limits = {
        name: f"the gradient is off at logit {min(logits[at & off], key=abs):.4g}."
        for name, at in edges.items()
        if (at & off).any()
    }
    mended = np.where(edges["log-clamped"] | edges["kink-at-zero"], factor * right, seen["logits"])
    slack = float(
        (np.maximum(far, 100) * np.minimum(1e-5 * np.exp(np.minimum(far, 50)) / 10, 1) * (far > 0)).sum()
    ) / len(logits)
    return replace(evidence, observed=[seen | {"logits": mended}], value_slack=slack), limits


def _unseen(evidence: StepEvidence, right: Explanation, options: list[Option]) -> list[str]:
    """The faults that would have left this step as it is."""
    trials = [(o.name, right.adding(o)) for o in options if o.review and not o.guesses]
    trials += [("kl-weighted", right.setting(weight=1.1 * evidence.beta))]
    hidden = [name for name, trial in trials if not evidence.wrong_blocks(trial)]
    if right.variant.estimator == "analytic-kl":
        hidden = [name for name in hidden if name != "prior-gradient-missing"]
    return [*dict.fromkeys(hidden), *NEVER_SEEN, *["the noise's law"] * (evidence.d_z.size < 100)]


@np.errstate(all="ignore")
def verify_step(
    *,
    x: Any,
    mean: Any,
    log_var: Any,
    z: Any,
    loss: Any,
    grads: Mapping[str, Any],
    logits: Any = None,
    eps: Any = None,
    x_mean: Any = None,
    x_log_var: Any = None,
    decoder_variance: float | None = None,
    beta: float = 1.0,
    expect: Mapping[str, Any] | str | None = None,
    strict: bool = False,
) -> VerifyReport:
    """Check one step of a VAE with a diagonal Gaussian posterior and a standard prior. The batch axis is first.

    `grads` holds the loss's total derivative in "mean", "log_var", "z" and "logits". For a Gaussian decoder
    give `x_mean`, and `x_log_var` or a fixed `decoder_variance`, in place of `logits`, in `grads` too.
    """
    outputs = {n: a for n, a in {"logits": logits, "x_mean": x_mean, "x_log_var": x_log_var}.items() if a is not None}
    if [*outputs, decoder_variance is None] not in (["logits", True], ["x_mean", False], ["x_mean", "x_log_var", True]):
        raise InputError("give logits; or x_mean with one of x_log_var and decoder_variance")
    if missing := [name for name in ("mean", "log_var", "z", *outputs) if grads.get(name) is None]:
        raise InputError(
            f"grads lacks {', '.join(missing)}: in PyTorch call retain_grad(); if it stays None, give zeros"
        )
    x, mean, loss = as_numbers("x", x), as_numbers("mean", mean), as_numbers("loss", loss).ravel()
    if min(x.ndim, mean.ndim) < 2 or len(x) != len(mean) or not x.size or not mean.size:
        raise InputError(f"x {x.shape} and mean {mean.shape} both need the batch as their first axis")
    if loss.size != 1 or not np.isfinite(loss[0]):
        raise InputError(f"loss has to be one finite number, not {loss}")
    latents = _flattened(
        {"mean": mean, "log_var": log_var, "z": z} | ({} if eps is None else {"eps": eps}), mean, "mean"
    )
    params = {name: latents[name] for name in ("mean", "log_var")} | _flattened(outputs, x, "x")
    seen = {
        name: _flattened(
            {f"grads[{name!r}]": grads[name]}, *((x, "x") if name in outputs else (mean, "mean"))
        ).popitem()[1]
        for name in (*params, "z")
    }
    d_z, seen = seen["z"], {VALUE: loss, **seen, "z": latents["z"]}

    def recorded(names: Any) -> Heads:
        return Heads({name.removeprefix("x_"): Parameter(name, Block(params[name].shape)) for name in names})

    kind = {} if "logits" in outputs else {"likelihood": "gaussian", "decoder_variance": decoder_variance or "head"}
    pieces: Model = mlp_vae(1, 1, (), **kind)  # type: ignore[arg-type]
    model = replace(
        pieces,
        data_dim=x[0].size,
        latent_dim=mean[0].size,
        encoder=recorded(["mean", "log_var"]),
        decoder=recorded(outputs),
    )
    case = Case("step", params, checked_x(model, x.reshape(len(x), -1)), latents.get("eps", latents["z"]))
    computed = [array for name, array in seen.items() if name != VALUE and array.any() and array.size > 3]
    precision = "float32" if any(fits_in(24, array) for array in computed or [loss]) else "float64"
    evidence = StepEvidence(model, [case], [seen], precision, "pathwise", positive("beta", beta), d_z, eps is not None)
    options = [option for option in options_for(model, "pathwise") if option.slot != "noise" or eps is not None]
    expect = expectations(expect, "pathwise", "linear")

    report, reading = review(Diagnosis(evidence, options), expect)
    if (
        report.kl_weight is None
        and "logits" in outputs
        and (trimmed := _without_edges(evidence))[0].value_slack + len(trimmed[1])
    ):
        second = review(Diagnosis(trimmed[0], options), expect)
        if second[0].kl_weight is not None:
            limits = trimmed[1] or {"log-clamped": "the value is off at the logits beyond ±5."}
            evidence, report, reading = (trimmed[0], replace(second[0], limits=second[0].limits | limits), second[1])
    variant = reading.explanation.variant
    if report.kl_weight is None and any(fits_in(11, array) for array in computed):
        return VerifyReport("inconclusive", COARSE)
    if report.kl_weight is None and evidence.rounding(variant) > 1e-3:
        return VerifyReport("inconclusive", "σ is so small that z − μ has lost the noise: record a step in float64.")
    if report:
        unseen = _unseen(evidence, reading.explanation, options)
        report = replace(report, explanation="all that one step can show is right.", unseen=unseen)
    if eps is not None or (report.kl_weight is not None and evidence.rounding(variant) < 0.01):
        report = review_noise(
            report, evidence.noise(variant)[None], 0 if eps is not None else 8 * evidence.rounding(variant)
        )
    return conclude(_plain_sight(report, params, d_z), expect, strict)
