"""The law of the draw: z = μ + σ ε, with fresh normal noise for every entry, free heads, and a gradient."""

from refvae.judging import gradients
from refvae.judging.catalogue import UNLISTED
from refvae.judging.edges import judge_edges
from refvae.judging.links import LINKS
from refvae.judging.measurements import Noise, Sample
from refvae.judging.statements import Convention, Fault, Note, Statements, Summary

MEAN_HAS_TO_REACH = 3.0  # standard deviations of the prior
SIGMA_HAS_TO_REACH = 0.5


def _law_fault(noise: Noise) -> Fault | None:
    span = f"[{noise.low:.2f}, {noise.high:.2f}]"
    texts = {
        "constant": ("noise-ignored", f"{noise.mean:.3g} stands in for the noise. Is the model in eval mode?"),
        "scaled normal": ("noise-scaled", f"the noise has a standard deviation of {noise.sd:.3g}, not 1"),
        "uniform": ("noise-uniform", f"the noise is uniform on {span}, and has to be normal: `randn`, not `rand`"),
        "other": (
            UNLISTED,
            f"the noise is not standard normal: it lies in {span}, with mean {noise.mean:.2f} and sd {noise.sd:.2f}",
        ),
    }
    return None if noise.law == "normal" else Fault(*texts[noise.law], noise.place)


def judge_noise(noise: Noise) -> Statements:
    if fault := _law_fault(noise):
        yield fault
    if noise.numbers:
        serve = "1 number of noise serves" if noise.numbers == 1 else f"{noise.numbers} numbers of noise serve"
        text = f"{serve} {noise.latents} latents; every row and every latent needs its own"
        yield Fault("noise-shared", text, noise.place)
    if noise.is_reused:
        yield Fault("noise-reused", place=noise.place)
    for neighbours, correlation in noise.correlations.items() if noise.law == "normal" else ():
        yield Fault(UNLISTED, f"the noise of neighbouring {neighbours} has correlation {correlation:.2f}")


def _judge_heads(sample: Sample) -> Statements:
    if sample.are_heads_tied:
        yield Fault("heads-share-output", place=sample.place)
    low, high = sample.mean_range
    bounds = []
    if low > -MEAN_HAS_TO_REACH:
        bounds.append(f"μ cannot go below {low:.3g}")
    if high < MEAN_HAS_TO_REACH:
        bounds.append(f"μ cannot go above {high:.3g}")
    if sample.least_sigma > SIGMA_HAS_TO_REACH and sample.link != "fixed":
        bounds.append(f"σ cannot go below {sample.least_sigma:.3g}")
    if bounds:
        yield Fault("activation-on-head", f"{', and '.join(bounds)}: an activation bounds the head", sample.place)


def _judge_gradient(sample: Sample) -> Statements:
    gradient = sample.gradient
    cut_off = gradients.with_share(gradient, 0)
    if cut_off == ["z"]:
        yield Fault("sample-detached", "no gradient flows from the decoder back to z", gradient.place)
    elif cut_off and len(cut_off + gradients.with_share(gradient, 1)) == len(gradient.shares):
        text = f"no gradient flows through z to {' or '.join(cut_off)}: it is detached, or drawn by `sample`"
        yield Fault("sample-detached", f"{text} and not `rsample`", gradient.place)
    elif not gradients.is_right(gradient):
        yield gradients.mismatch(gradient)


def _summary(sample: Sample) -> str:
    summary = "z = μ + σ ε"
    if sample.link == "fixed":
        summary += f", with σ fixed at {sample.least_sigma:.3g}"
    elif sample.link:
        summary += f", with σ = {LINKS[sample.link].formula.format(sample.head)}"
    if sample.groups > 1:
        summary += f", in {sample.groups} groups"
    if sample.draws > 1:
        summary += f", {sample.draws} draws a row"
    return summary


def judge_sample(sample: Sample) -> Statements:
    if not sample.is_decoded:
        yield Fault(
            "noise-ignored", "the decoder is not given a z with noise. Is the model in eval mode?", sample.place
        )
    if not sample.is_shifted:
        yield Fault(UNLISTED, "noise is drawn, but what the decoder is given is not μ + σ ε", sample.place)
    yield from judge_noise(sample.noise)
    yield from _judge_heads(sample)
    yield from _judge_gradient(sample)
    yield from judge_edges(sample.edges)
    yield Summary(_summary(sample))
    if sample.link:
        yield Convention("scale", sample.link)
    if sample.sigma_floor:
        yield Convention("sigma floor", sample.sigma_floor)
    if any(not edge.has_gradient for edge in sample.edges):
        yield Convention("log-variance", "clamped")
    if sample.noise.values_seen:
        yield Note(f"The noise's draw was not seen, so it was judged by its {sample.noise.values_seen:,} values alone.")
