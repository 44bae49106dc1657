"""Faults that show in one step's arrays themselves, whatever their gradients are."""

import numpy as np

from refvae.conformance.finding import Finding
from refvae.conformance.reference.objective import Case
from refvae.conformance.reference.recorded import LATENT, Recorded
from refvae.conformance.reference.review import Review
from refvae.layout import Array


def _is_after_relu(array: Array) -> bool:
    return bool(array.min() == 0 and array.any() and (array == 0).sum() > 1)


def _is_held_above_zero(array: Array) -> bool:
    """Whether no entry (B, n) is negative, although the columns spread so widely that many would be."""
    from scipy.special import log_ndtr

    log_chance = len(array) * np.nansum(log_ndtr(array.mean(0) / array.std(0)))
    return bool(array.min() >= 0 and log_chance < -20)


def judge_recorded_heads(evidence: Recorded, found: Review) -> None:
    """Faults that show in the encoder's arrays themselves."""
    params, sample = evidence.cases[0].params, found.findings["sample"]
    if np.array_equal(evidence.observed[0]["z"], params["mean"]):
        sample.faults.clear()
        sample.fail("noise-ignored", "z is μ itself. A model in eval mode often skips its draw")
        is_kl_clear = found.is_explained and not found.findings["kl"].faults
        for part in () if is_kl_clear else ("kl", "balance"):
            found.withdraw(part)
            found.findings[part].doubt = "it cannot be told apart from the sample as that stands"
    if params["mean"].any() and np.array_equal(params["mean"], params["log_var"]):
        sample.fail("heads-share-output", "the mean and the log-variance are the same array")
    is_log = found.reading.hypothesis.in_slot("scale") in ("log-variance", "log-sigma")
    for name in LATENT if is_log else ["mean"]:
        if _is_after_relu(params[name]):
            sample.fail("activation-on-head", f"{name} is never negative and often exactly 0: a ReLU bounds it")
        elif _is_held_above_zero(params[name]):
            sample.fail("activation-on-head", f"{name} spreads widely, but is never negative: something bounds it")
    latents = params["log_var"].shape[1]
    least = 0 if latents >= 12 else 0.3 if latents > 2 else np.inf  # a few fresh heads may be positive by chance
    if is_log and found.is_explained and params["log_var"].min() > least:
        sample.fail("activation-on-head", "σ is above 1 in every entry, as when a softplus bounds its head")
    if not evidence.d_z.any():
        sample.fail("sample-detached", "the loss has no gradient in z")


def judge_recorded_outputs(case: Case, likelihood: Finding) -> None:
    """Faults that show in the decoder's arrays themselves."""
    logits, mean = case.params.get("logits"), case.params.get("x_mean")
    are_many = case.x.shape[1] >= 12 and case.x.size >= 100
    if logits is not None and are_many and 0 < logits.min() < logits.max() <= 1:
        likelihood.fail("sigmoid-twice", "all the logits lie in [0, 1], as probabilities do")
    if logits is not None and are_many and _is_after_relu(logits):
        likelihood.fail("activation-on-head", "the logits are never negative and often exactly 0: a ReLU bounds them")
    if mean is None or np.mean(case.x < 0) < 0.1:
        return
    if _is_after_relu(mean) or (are_many and mean.min() > 0 and mean.max() > 1):
        likelihood.fail("activation-on-head", f"x_mean is never negative, but the data goes down to {case.x.min():.3g}")
