"""Limits of range: what it means that right code is off at an extreme value of a head."""

from collections.abc import Iterable

from refvae.judging.measurements import Edge
from refvae.judging.statements import Limit, Statements


def limits_at(edge: Edge, is_sampled: bool) -> list[str]:
    """The ids of the limits that the edge shows. `is_sampled` says that the KL is log q − log r at a draw."""
    if not edge.is_finite:
        return ["overflow"]
    if not edge.head.endswith("log_var"):
        return ["kink-at-zero" if edge.head.endswith("logits") and edge.value == 0 else "log-clamped"]
    if not edge.has_gradient:
        return ["log-var-clamped"]
    if is_sampled and edge.value < 0:
        return ["log-q-cancels"]
    return ["gradient-mismatch"] if edge.is_value_right else ["log-var-clamped", "gradient-mismatch"]


def judge_edges(edges: Iterable[Edge], is_sampled: bool = False) -> Statements:
    """The edges come mildest first, and a report gives the first of each kind."""
    for edge in edges:
        for name in limits_at(edge, is_sampled):
            yield Limit(name, f"at {edge.head} = {edge.value:.3g}", edge.place)
