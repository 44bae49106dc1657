"""The law of the model, for the data: the terms that score it are a normalised density, and that density suits it."""

import numpy as np

from refvae.judging import gradients
from refvae.judging.catalogue import FAULTS
from refvae.judging.edges import judge_edges
from refvae.judging.measurements import Comparison, Data, Likelihood
from refvae.judging.proofs import if_rebuilt_afresh, is_broken
from refvae.judging.statements import Convention, Doubt, Fault, Note, Statements, Summary
from refvae.special import sigmoid

LEAST_LOGIT_SPREAD = 3.0  # that a categorical has to reach
TWICE = FAULTS["sigmoid-twice"].text
# The means of a Bernoulli and of a continuous Bernoulli whose logits are probabilities.
RANGES_OF_A_SECOND_SIGMOID = [tuple(sigmoid(np.array([0.0, 1.0]))), (0.5, 1 / (np.e - 1))]


def _judge_support(likelihood: Likelihood, data: Data) -> Statements:
    low, high = likelihood.support
    if data.low < low - 0.01 or data.high > high + 0.01:
        text = f"the data runs from {data.low:.3g} to {data.high:.3g}, and a {likelihood.name} is defined only on"
        yield Fault("data-outside-support", f"{text} [{low:g}, {high:g}]", likelihood.place)
    elif likelihood.is_discrete and not data.is_whole:
        if likelihood.name == "Bernoulli":
            yield Convention("targets", "grey, under a Bernoulli")
            yield Note("The targets are grey, and a Bernoulli is normalised only on 0 and 1.")
        else:
            yield Convention("targets", "not whole numbers")


def _judge_reach(likelihood: Likelihood, data: Data) -> Statements:
    """The decoder's mean has to get to within a quarter of a standard deviation of the bulk of the data."""
    low, high = likelihood.mean_range
    if any(np.allclose([low, high], twice, atol=0.005) for twice in RANGES_OF_A_SECOND_SIGMOID):
        yield Fault("sigmoid-twice", f"{TWICE}, so the mean stays in [{low:.2f}, {high:.2f}]", likelihood.place)
        return
    margin = min(0.25 * data.sd, 0.5 if likelihood.is_discrete else np.inf) + 0.01
    least, most = np.clip(data.bulk, *likelihood.support)
    bounds = []
    if least < low - margin:
        bounds.append(f"below {round(low, 4):z.3g}")
    if most > high + margin:
        bounds.append(f"above {round(high, 4):z.3g}")
    if bounds:
        text = f"the decoder's mean cannot go {' or '.join(bounds)}, but the data runs from {data.low:.3g} to"
        yield Fault("activation-on-head", f"{text} {data.high:.3g}", likelihood.place)
    if abs(likelihood.least_scale - 1) < 0.01 and data.sd < 1:
        text = f"the decoder's scale cannot go below 1, but the data's is {data.sd:.3g}"
        yield Fault("activation-on-head", text, likelihood.place)


def _judge_logits(likelihood: Likelihood) -> Statements:
    text = f"the logits can differ by at most {likelihood.logit_spread:.3g}"
    if abs(likelihood.logit_spread - 1) < 0.01:
        yield Fault("sigmoid-twice", f"{text}: {TWICE}", likelihood.place)
    elif likelihood.logit_spread < LEAST_LOGIT_SPREAD:
        yield Fault("activation-on-head", f"{text}: an activation bounds them", likelihood.place)


def _judge_density(likelihood: Likelihood) -> Statements:
    if likelihood.is_swapped:
        yield Fault("target-swapped", place=likelihood.place)
        return
    if likelihood.data:
        yield from _judge_support(likelihood, likelihood.data)
        yield from _judge_reach(likelihood, likelihood.data)
    yield from _judge_logits(likelihood)
    if likelihood.are_heads_tied:
        yield Fault("heads-share-output", place=likelihood.place)
    if not gradients.is_right(likelihood.gradient):
        yield gradients.mismatch(likelihood.gradient)
    if likelihood.is_softmax_of_one_hot:
        yield Doubt("softmax-as-bernoulli", place=likelihood.place)
    yield from judge_edges(likelihood.edges)
    yield Summary(f"{likelihood.name}, from {likelihood.link}" if likelihood.link else likelihood.name)


def _judge_totals(likelihood: Likelihood, totals: Comparison) -> Statements:
    if not is_broken(totals):
        yield Doubt("no-total", place=likelihood.place)
        return
    example = f"it is {np.exp(totals.found):.4g} at one output, and {np.exp(totals.expected):.4g}"
    text = f"{FAULTS['likelihood-unnormalised'].text}:\nover {totals.quantity}, {example} at another"
    yield Fault("likelihood-unnormalised", text, likelihood.place)


def judge_likelihood(likelihood: Likelihood) -> Statements:
    if likelihood.mixed_rows:
        encoded, scored = likelihood.mixed_rows
        text = (
            f"what is encoded of row {encoded} changes the score of row {scored}'s data; check the shapes and the axes"
        )
        yield Fault("rows-mixed", text, likelihood.place)
    elif likelihood.counterexample:
        yield from _judge_totals(likelihood, likelihood.counterexample)
    yield from if_rebuilt_afresh(likelihood.proof, _judge_density(likelihood))
