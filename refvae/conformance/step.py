"""`verify_step`: any architecture, from the arrays of one recorded step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refvae.arguments import checked_x
from refvae.conformance.candidate import any_fits_in, as_numbers, fits_in
from refvae.conformance.diagnosis import Diagnosis
from refvae.conformance.evidence import VALUE, Explanation
from refvae.conformance.faults import Option, options_for
from refvae.conformance.limits import conclude, expectations
from refvae.conformance.noise import review_noise
from refvae.conformance.recording import Recording, recorded_model
from refvae.conformance.review import VerifyReport, review
from refvae.conformance.variant import Case
from refvae.conformance.verify import COARSE
from refvae.errors import InputError
from refvae.inputs import positive, require_entries
from refvae.layout import Array, Arrays

FAINT = "the KL is too small in this step to tell whether it is there. Record a later step, or one in float64."
NEVER_SEEN = ["the networks' insides", "an activation before a recorded head", "the update", "noise-reused"]


def _by_row(name: str, value: Any, like: Array) -> Array:
    """An array of the shape of `like`, or a flattening of it, as (B, n)."""
    array = as_numbers(name, value)
    reshaped = array.ndim != like.ndim and array.size == like.size and array.shape[:1] == like.shape[:1]
    if array.shape != like.shape and not reshaped:
        raise InputError(f"{name} has shape {array.shape}; it has to match {like.shape}")
    require_entries(name, array, np.isfinite, "finite")
    return array.reshape(len(like), -1)


def _plain_sight(report: VerifyReport, params: Arrays, d_z: Array) -> VerifyReport:
    """Faults that show in the recorded arrays themselves."""
    if params["mean"].any() and np.array_equal(params["mean"], params["log_var"]):
        report = report.failing("The mean and the log-variance are the same array.", "heads-share-output")
    for name in ("mean", "log_var"):
        if params[name].min() == 0 and params[name].any() and (params[name] == 0).sum() > 1:
            text = f"{name} is never negative and often exactly 0: a ReLU sits on it."
            report = report.failing(text, "activation-on-head")
    logits = params.get("logits", np.zeros((1, 1)))
    if logits.shape[1] >= 20 and logits.min() >= 0 and logits.max() <= 1 and np.ptp(logits):
        report = report.failing("All the logits lie in [0, 1]: they are probabilities already.", "sigmoid-twice")
    if not d_z.any():
        report = report.failing("The loss has no gradient in z: the sample is detached.", "sample-detached")
    return report


def _unseen(recording: Recording, right: Explanation, options: list[Option]) -> list[str]:
    """The faults that this form of the KL could have, and that would have left this step as it is."""
    analytic = right.variant.estimator == "analytic-kl"
    ruled_out = {"prior-gradient-missing", "sample-detached"} if analytic else {"kl-reversed"}
    trials = [(o.name, right.adding(o)) for o in options if o.review and not o.guesses and o.name not in ruled_out]
    trials += [("kl-weighted", right.setting(weight=1.1 * recording.beta))]
    trials += [("kl-constant", right.setting(constant=right.variant.constant + recording.model.latent_dim / 2))]
    hidden = dict.fromkeys(name for name, trial in trials if not recording.wrong_blocks(trial))
    return [*hidden, *NEVER_SEEN, *["the noise's law"] * (recording.d_z.size < 100)]


def _examine(recording: Recording, expect: dict[str, Any]) -> VerifyReport:
    (recording, limits), given = recording.within_range(), recording.noise_given
    options = [option for option in options_for(recording.model, "pathwise") if given or option.slot != "noise"]
    report, reading = review(Diagnosis(recording, options), expect)
    report, variant = replace(report, limits=report.limits | limits), reading.explanation.variant
    matched, rounding = report.kl_weight is not None, recording.rounding(variant)
    if not matched and any_fits_in(11, recording.observed[0]):
        return VerifyReport("inconclusive", COARSE)
    if not matched and rounding > 1e-3:
        return VerifyReport("inconclusive", "σ is so small that z − μ has lost the noise: record a step in float64.")
    if report and any(not recording.wrong_blocks(reading.explanation.setting(weight=w)) for w in (0, -recording.beta)):
        return VerifyReport("inconclusive", FAINT)
    if report:
        unseen = _unseen(recording, reading.explanation, options)
        report = replace(report, explanation="all that one step can show is right.", unseen=unseen)
    if given or (matched and rounding < 0.01):
        report = review_noise(report, recording.noise(variant)[None], 0 if given else 8 * rounding)
    return _plain_sight(report, recording.cases[0].params, recording.d_z)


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
    x, mean, loss = as_numbers("x", x), as_numbers("mean", mean), as_numbers("loss", loss).ravel()
    if min(x.ndim, mean.ndim) < 2 or len(x) != len(mean) or not x.size or not mean.size:
        raise InputError(f"x {x.shape} and mean {mean.shape} both need the batch as their first axis")
    if loss.size != 1 or not np.isfinite(loss[0]):
        raise InputError(f"loss has to be one finite number, not {loss}")
    like = {"mean": mean, "log_var": mean, **dict.fromkeys(outputs, x), "z": mean}
    if missing := ", ".join(name for name in like if grads.get(name) is None):
        raise InputError(f"grads lacks {missing}: in PyTorch call retain_grad(); if it stays None, give zeros")
    params = {n: _by_row(n, array, like[n]) for n, array in {"mean": mean, "log_var": log_var, **outputs}.items()}
    d = {name: _by_row(f"grads[{name!r}]", grads[name], like[name]) for name in like}
    seen = {VALUE: loss, **d, "z": _by_row("z", z, mean)}
    model, noise = recorded_model(params, decoder_variance), seen["z"] if eps is None else _by_row("eps", eps, mean)
    case = Case("step", params, checked_x(model, x.reshape(len(x), -1)), noise)
    precision = "float32" if any_fits_in(24, seen) or fits_in(24, *seen.values()) else "float64"
    beta, expect = positive("beta", beta), expectations(expect, "pathwise", "linear")
    recording = Recording(model, [case], [seen], precision, beta=beta, d_z=d["z"], noise_given=eps is not None)
    return conclude(_examine(recording, expect), expect, strict)
