"""The logistic functions, accurate in both tails."""

import numpy as np

from refvae.layout import Array


def sigmoid(a: Array) -> Array:
    """1 / (1 + e^−a)."""
    value: Array = np.exp(np.minimum(a, 0)) / (1 + np.exp(-np.abs(a)))
    return value


def softplus(a: Array) -> Array:
    """log(1 + e^a)."""
    value: Array = np.maximum(a, 0) + np.log1p(np.exp(-np.abs(a)))
    return value


def log_sum_exp(a: Array, axis: int) -> tuple[Array, Array]:
    """log Σ e^a along an axis, and its gradient: the softmax of `a`."""
    top = a.max(axis, keepdims=True)
    terms = np.exp(a - top)
    total = terms.sum(axis, keepdims=True)
    return (top + np.log(total)).squeeze(axis), terms / total
