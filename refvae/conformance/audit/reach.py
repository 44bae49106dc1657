"""Whether a density suits the data: the data lies in its support, and the decoder can get there."""

from contextlib import suppress

import numpy as np

from refvae.conformance.audit.finding import Finding
from refvae.conformance.audit.forms import BERNOULLI
from refvae.conformance.audit.graph import Kind
from refvae.conformance.audit.matching import Match
from refvae.conformance.audit.replay import Unmodelled
from refvae.conformance.audit.sample import is_function_of

SHARE = 0.01  # of the data may lie out of reach
LEAST_SPREAD = 3.0  # of the logits of a categorical


def check_support(match: Match, finding: Finding) -> None:
    low, high = match.form.density.support
    high = np.inf if match.form.is_joint else high
    x = match.table.x
    if x.min() < low - 0.01 or x.max() > high + 0.01:
        text = f"the data runs from {x.min():.3g} to {x.max():.3g}, and a {match.form.name} is defined only on"
        finding.fail("data-outside-support", f"{text} [{low:g}, {high:g}]", match.table.piece.terms[0].place)
    elif match.form.density.discrete and (x % 1).any():
        is_bits = match.form is BERNOULLI
        finding.conventions["targets"] = "grey, under a Bernoulli" if is_bits else "not whole numbers"


def check_scale(match: Match, finding: Finding) -> None:
    """A learned scale needs outputs of its own, and has to be able to get down to the data's."""
    name, piece = match.form.scale_head, match.table.piece
    if name is None or match.has_fixed_scale():
        return
    if is_function_of(match.heads(2)["mean"][:, 0], np.exp(match.heads(2)[name][:, 0])):
        text = "the decoder's mean and its scale are both made from the same outputs of one layer"
        finding.fail("heads-share-output", text, piece.terms[0].place)
        return
    points = [piece.step.replay.extreme(piece.outputs, size) for size in (1, 12, 12)]
    with suppress(Unmodelled):
        logs = np.array([match.heads_at(point)[name] for point in points])
        least = np.exp(np.nanmin(logs) / (2 if name == "log_var" else 1))
        if least > 0.99 * max(1, match.table.x.std()) and all(node.kind is Kind.LAYER for node in piece.outputs[-1:]):
            text = f"the decoder's scale cannot go below {least:.3g}, but the data's is {match.table.x.std():.3g}"
            finding.fail("activation-on-head", text, piece.terms[0].place)


def check_reach(match: Match, finding: Finding) -> None:
    """Push the decoder's outputs far in every direction, and see what the mean can be."""
    piece, x = match.table.piece, match.table.x
    margin = min(0.25 * x.std(), 0.5 if match.form.density.discrete else np.inf)
    low, high, spread = np.inf, -np.inf, 0.0
    largest = max(1.0, np.abs(x).max())
    for size in (12, 12, 30 * largest, 1000 * largest):
        try:
            heads = match.heads_at(piece.step.replay.extreme(piece.outputs, size))
        except Unmodelled:
            return
        if match.form.is_joint:
            logits = np.where(heads["logits"] > -1e4, heads["logits"], np.nan)  # less the classes that are ruled out
            spread = max(spread, np.nanmax(np.nanmax(logits, 1) - np.nanmin(logits, 1)))
            is_reached = spread > LEAST_SPREAD
        else:
            means = match.form.density.mean(heads)
            low, high = np.fmin(low, np.nanmin(means)), np.fmax(high, np.nanmax(means))
            is_reached = np.mean((x < low - margin) | (x > high + margin)) <= SHARE
        if is_reached or (low > high and not match.form.is_joint):
            return

    place = piece.terms[0].place
    if match.form.is_joint:
        cause = "sigmoid-twice" if abs(spread - 1) < 0.01 else "activation-on-head"
        text = (
            "probabilities go into a loss that expects logits" if cause == "sigmoid-twice" else "something bounds them"
        )
        finding.fail(cause, f"the logits can differ by at most {spread:.3g}: {text}", place)
    elif "logits" in heads and abs(high - match.form.density.mean({"logits": np.ones(1)})[0]) + abs(low - 0.5) < 0.01:
        text = f"probabilities go into a loss that expects logits, so the mean stays in [{low:.2f}, {high:.2f}]"
        finding.fail("sigmoid-twice", text, place)
    else:
        bounds = [f"below {round(low, 4) + 0:.3g}"] * bool((x < low - margin).any())
        bounds += [f"above {round(high, 4) + 0:.3g}"] * bool((x > high + margin).any())
        text = (
            f"the decoder's mean cannot go {' or '.join(bounds)}, but the data runs from {x.min():.3g} to {x.max():.3g}"
        )
        finding.fail("activation-on-head", text, place)
