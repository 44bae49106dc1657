"""The review of one step, whose one value proves less than many cases do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refvae.conformance.catalogue import HIDDEN, UNLISTED
from refvae.conformance.noise import judge_noise
from refvae.conformance.plain_sight import judge_recorded_heads, judge_recorded_outputs
from refvae.conformance.reference.evidence import VALUE, View
from refvae.conformance.reference.fitting import fit
from refvae.conformance.reference.recorded import LATENT, Recorded
from refvae.conformance.reference.review import Review, review
from refvae.conformance.reference.search import Search
from refvae.conformance.reference.variation import Hypothesis, Mistake
from refvae.conformance.sizes import Sizes
from refvae.distributions.gaussian import GaussianFamily

NEVER_SEEN = ["the networks' insides", "an activation before a recorded head", "the update", "noise-reused"]
FAINT = "the KL is too faint in this step to tell its weight. Record a later step, or one in float64"


def _fits_the_gradients(evidence: Recorded, hypothesis: Hypothesis) -> bool:
    return not set(evidence.wrong_blocks(hypothesis)) - {VALUE}


def _may_read_the_scale_otherwise(evidence: Recorded, right: Hypothesis, wrong: list[str]) -> bool:
    """Then most of the scale head's gradient is off, and so is the sample, if that can be seen."""
    if "log_var" not in wrong or (evidence.is_noise_given and "z" not in wrong):
        return False
    value_is_sharp = VALUE in evidence.wrong_blocks(right.setting({"weight": 1.001 * right.weight}))
    if evidence.is_noise_given and VALUE not in wrong and value_is_sharp:  # so the KL reads it in a usual way
        return False
    is_off = ~np.isclose(evidence.observed[0]["log_var"], evidence.block(right, 0, "log_var"), rtol=1e-3)
    return bool(is_off.mean() > 0.25)


def _place_unlisted(evidence: Recorded, found: Review) -> None:
    """One step has no cut case, but each of its blocks belongs to one part."""
    wrong, findings = found.measured["blocks"], found.findings
    right, seen = found.reading.hypothesis, evidence.observed[0]
    outputs = [name for name in evidence.model.decoder.blocks if name in wrong]
    part = "likelihood" if outputs else "sample" if "z" in wrong else "kl"
    name = (outputs or [name for name in ("z", *LATENT, VALUE) if name in wrong])[0]
    expected = evidence.block(right, 0, name)
    index = np.unravel_index(np.abs(seen[name] - expected).argmax(), expected.shape)
    entry = f"{'' if name == 'z' else 'the gradient in '}{name}{[int(i) for i in index]}"
    findings.pop("networks", None)
    findings["balance"].notes.clear()
    for other, finding in findings.items():
        is_cleared = {"likelihood": not outputs, "sample": "z" not in wrong and not outputs}.get(other, False)
        finding.doubt = "" if is_cleared else HIDDEN

    sums = np.abs(seen[name].sum(1)).max() if outputs else np.inf
    is_masked = bool(outputs) and np.allclose(seen[name][seen[name] != 0], expected[seen[name] != 0], 1e-3)
    if name == "logits" and sums < 1e-4 * np.abs(seen[name]).max():
        findings[part].doubt = "its gradient is that of a softmax, and this check knows only the Bernoulli. Use audit"
    elif is_masked and seen[name].any():
        findings[part].doubt = "some entries get no gradient, as under a mask. Use audit, which can follow one"
    elif part != "likelihood" and evidence.resting_cases:
        findings["kl"].doubt = "it has no gradient in some entries, as under free bits of another form. Use audit"
    elif part != "likelihood" and _may_read_the_scale_otherwise(evidence, right, wrong):
        findings["sample"].doubt = findings["kl"].doubt = "σ may come from its head in a way not known here. Use audit"
    elif part != "likelihood" and evidence.rounding(right) > 1e-3:
        findings[part].doubt = "σ is so small that z − μ has lost the noise. Record a step in float64"
    else:
        text = f"an error that fits no known mistake\n  {entry} is {seen[name][index]:.9g} for {expected[index]:.9g}"
        findings[part].fail(UNLISTED, text)


def _may_be_free_bits(evidence: Recorded, right: Hypothesis, rest: float) -> bool:
    """Whether what the value has beside the likelihood, a row, is a round floor that every KL lies under."""
    heads = right.objective.encoder(evidence.cases[0].params, evidence.cases[0].x)[0]
    kl = GaussianFamily().kl({name: heads[name][..., None] for name in LATENT}, {})[0]
    floors = [(rest / kl.shape[1], kl.mean(0).max()), (rest, kl.sum(1).mean())]
    return any(floor > largest and abs(float(f"{floor:.2g}") / floor - 1) < 1e-3 for floor, largest in floors)


def _judge_kl_without_gradient(evidence: Recorded, found: Review) -> None:
    """The heads get only what z carries. So does a sampled KL under `stl`, which only the value can vouch for."""
    right, findings = found.reading.hypothesis, found.findings
    causes, is_stl = found.reading.causes, right.in_slot("kl") == "stl"
    is_guess = findings["balance"].is_unexplained or findings["balance"].doubt
    if not is_guess and (is_stl or causes[:1] != ["kl-weighted"]):
        if is_stl and evidence.beta != 1 and not causes:
            findings["balance"].doubt = "the KL's weight shows only in the value, and one value proves no weight"
        return
    without = right.setting({"weight": 0.0, "constant": 0.0})
    rest = -fit(evidence, without, View([0], [VALUE]), ["constant"], 0)[0].constant
    closed = [each for each in evidence.variations() if each.name == "analytic"]
    exact = without.keeping(lambda variation: variation.slot != "kl").adding(*closed)
    weights = (10.0**power for power in range(-15, 9))
    least = next((each for each in weights if not _fits_the_gradients(evidence, exact.setting({"weight": each}))), 1e9)
    kl = evidence.outcome(exact, 0).value - evidence.outcome(exact.setting({"weight": 1.0}), 0).value
    slack = evidence.tolerance(right) * evidence.outcome(right, 0).size
    found.withdraw("kl", "balance")
    findings["balance"].conventions.pop("kl", None)
    if abs(rest) < least * kl + slack:
        findings["kl"].doubt = "it is left out, or too faint to tell"
        if least > evidence.beta:
            findings["balance"].doubt = FAINT
        else:
            text = f"the KL is left out, or too faint to tell: its weight is below {least:g}"
            findings["balance"].fail("kl-weighted", text)
    elif _may_be_free_bits(evidence, right, rest / (evidence.beta or 1)):
        findings["kl"].doubt = findings["balance"].doubt = "the KL has no gradient in this step, as under free bits"
    else:
        findings["kl"].fail("kl-detached", "the KL sends no gradient to the heads, nor is the value that of `stl`")
        findings["balance"].doubt = "the KL has no gradient to weigh"


def _judge_value(evidence: Recorded, found: Review) -> None:
    """The gradients are explained, and the value is off by an amount that is no known constant."""
    right = found.reading.hypothesis
    likelihood = evidence.outcome(right.setting({"weight": 0.0}), 0).value
    for multiple in (1, -1):
        if abs(right.constant - multiple * likelihood) < 1e-3 * abs(likelihood):
            text = f"the value disagrees with the gradient: it holds the likelihood {1 + multiple} times, not once"
            found.findings["likelihood"].fail("gradient-mismatch", text)
            found.findings["balance"].doubt = ""


def _unseen(evidence: Recorded, right: Hypothesis) -> list[str]:
    """The faults that this form of the KL could have, and that would have left this step as it is."""
    ruled_out = {"prior-gradient-missing", "sample-detached"} if right.in_slot("kl") == "analytic" else set()
    mistakes = [each for each in evidence.variations() if isinstance(each, Mistake) and not each.guesses]
    trials = [(each.name, right.adding(each)) for each in mistakes if each.name not in ruled_out]
    trials += [("kl-weighted", right.setting({"weight": 1.1 * evidence.beta}))]
    trials += [("kl-constant", right.setting({"constant": right.constant + evidence.model.latent_dim / 2}))]

    def shows(trial: Hypothesis) -> bool:
        return fit(evidence, trial, evidence.whole, [], 0)[1] > 1e-2 or bool(evidence.wrong_blocks(trial))

    shown = {name for name, trial in trials if shows(trial)}
    hidden = dict.fromkeys(name for name, _ in trials if name not in shown)
    return [*hidden, *NEVER_SEEN, *(["the noise's law"] if evidence.d_z.size < 100 else [])]


def review_step(evidence: Recorded, expect: Mapping[str, Any], sizes: Sizes) -> Review:
    found = review(Search(evidence), expect, sizes)
    right, findings = found.reading.hypothesis, found.findings
    if not found.is_explained:
        _place_unlisted(evidence, found)
    elif evidence.beta and _fits_the_gradients(evidence, right.setting({"weight": 0.0})):
        _judge_kl_without_gradient(evidence, found)
    elif findings["balance"].doubt:
        _judge_value(evidence, found)
    if found.is_right and evidence.beta and not evidence.wrong_blocks(right.setting({"weight": 0.0})):
        findings["balance"].doubt = FAINT
    if not evidence.beta:
        findings["kl"].doubt = "a KL of weight 0 leaves no trace in the arrays"
    rounding = evidence.rounding(right)
    if evidence.is_noise_given or (found.is_explained and rounding < 0.01):
        judge_noise(evidence.noise(right)[None], findings["sample"], 0 if evidence.is_noise_given else 8 * rounding)
    judge_recorded_heads(evidence, found)
    judge_recorded_outputs(evidence.cases[0], findings["likelihood"])
    if found.is_right:
        unseen = findings["balance"].unseen = _unseen(evidence, right)
        findings["balance"].notes.append(f"Not seen from one step: {', '.join(unseen)}.")
    return found
