"""The law of the objective, for the latents: the terms that read the heads are KL(q ‖ prior), exact or sampled."""

from refvae.judging import gradients
from refvae.judging.edges import judge_edges
from refvae.judging.measurements import Declared, Gradient, Hinge, Kl
from refvae.judging.slips import name_slip
from refvae.judging.statements import Convention, Fault, Limit, Note, Statements, Summary

PRIORS = {
    "standard": "N(0, I)",
    "another fixed Gaussian": "a fixed Gaussian prior",
    "learned Gaussian": "a Gaussian prior with heads of its own",
}
FORMS = {
    "analytic": "exact",
    "analytic-entropy": "with the exact entropy",
    "sampled": "sampled",
    "stl": "sampled, with the stl gradient",
    "dreg": "sampled, with the dreg gradient",
    "score": "sampled, with the score-function gradient",
}


def is_balanced(gradient: Gradient) -> bool:
    """Whether q and the prior each get a positive share of the gradient, and not both the whole: KL balancing."""
    of_q = [share for name, share in gradient.shares.items() if name != "prior"]
    if "prior" not in gradient.shares or not of_q or gradients.is_right(gradient):
        return False
    return max(of_q) - min(of_q) < gradients.SAME and all(share > gradients.SAME for share in gradient.shares.values())


def _judge_gradient(kl: Kl) -> Statements:
    gradient = kl.gradient
    if gradient.is_zero:
        yield Fault("kl-detached", place=gradient.place)
    elif is_balanced(gradient):
        of_q = next(share for name, share in gradient.shares.items() if name != "prior")
        shares = {"posterior": round(of_q, 4), "prior": round(gradient.shares["prior"], 4)}
        yield Convention("kl balancing", shares)
        yield Note(f"KL balancing: q gets {of_q:.3g} of the KL's gradient, and the prior {shares['prior']:.3g}.")
    elif kl.form != "analytic" and "μ" in gradients.with_share(gradient, 0):
        yield Fault("prior-gradient-missing", place=gradient.place)
    elif not gradients.is_right(gradient):
        yield gradients.mismatch(gradient)


def _judge_hinge(hinge: Hinge) -> Statements:
    if hinge.is_capped_now:
        text = f"the KL is clamped to at most {hinge.cap:.3g}, and is above that, so it has no gradient"
        yield Fault("kl-detached", text, hinge.place)
    elif hinge.cap is not None:
        yield Limit("kl-clamped", f"above {hinge.cap:g}", hinge.place)
    if hinge.floor is not None:
        yield Convention("free bits", "yes")
        yield Convention("free bits floor", float(f"{hinge.floor:.4g}"))
        yield Note(f"Free bits: below {hinge.floor:.4g} the KL is not lowered further.")


def _judge_value(kl: Kl, is_pooled: bool, declared: Declared) -> Statements:
    if kl.formula:
        yield from name_slip(kl, kl.formula, declared.expect.get("scale"))
    if kl.is_of_another_sigma:
        yield Fault("noise-scaled", part="sample", place=kl.sample_place)
    if not kl.has_one_prior_variance:
        yield Fault("kl-formula", "μ² and σ² are not both divided by the prior's variance", kl.place)
    if kl.prior_log_sigma_count != 1:
        text = f"the log of the prior's σ counts {kl.prior_log_sigma_count:g} times, where it has to count once"
        yield Fault("kl-formula", text, kl.place)
    if kl.log_det_count == -1:
        yield Fault("log-det-sign", place=kl.place)
    if is_pooled and not kl.is_pointwise:
        text = "an importance weight needs log q(z) − log r(z) at its own z, not their average"
        yield Fault("kl-formula", text, kl.place)


def judge_kl(kl: Kl, is_pooled: bool, declared: Declared) -> Statements:
    """`is_pooled` says that it stands inside the importance-weighted bound."""
    yield from _judge_value(kl, is_pooled, declared)
    yield from _judge_gradient(kl)
    if kl.hinge:
        yield from _judge_hinge(kl.hinge)
    yield from judge_edges(kl.edges, is_sampled=kl.form != "analytic")
    if kl.formula or kl.is_of_another_sigma:
        yield Summary("a right KL, but for another σ than the sample's")
        return
    yield Summary(f"KL to {PRIORS.get(kl.prior, kl.prior)}, {FORMS[kl.form]}")
    yield Convention("kl", kl.form)
    yield Convention("prior", kl.prior)
    if kl.guard:
        yield Convention("kl guard", kl.guard)
