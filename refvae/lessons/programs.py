"""Markers of programs, which the library's own checks judge."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np

from refvae.checks.piece import check_piece
from refvae.checks.report import Report
from refvae.distributions import Density, Family
from refvae.errors import InputError
from refvae.lessons.marking import TOY, Unmarkable, as_answer, is_close, marker, toy
from refvae.procedure.mlp import mlp_vae
from refvae.procedure.oracle import oracle
from refvae.verifying import verify

AS_ASKED = {"objective": "elbo", "reduction": "mean", "kl": "analytic", "scale": "log-variance", "weights": "(out, in)"}
STEPS = 20


@marker
def mark_step(step: Callable[..., Any]) -> Report:
    """Lesson 3: step(params, x, eps) → (the mean of h over the rows, its gradients), with the KL in closed form."""
    return verify(step, mlp_vae(7, 3, hidden=()), expect=AS_ASKED)


def _remarks(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    """On each result of a rule that has another shape than the file's own, or is a multiple of it."""
    if not isinstance(ours, tuple):
        ours = (ours,)
        theirs = (theirs,)
    if not isinstance(theirs, tuple | list) or len(theirs) != len(ours):
        yield f"{name} has to return {len(ours)} arrays"
        return
    for place, (right, given) in enumerate(zip(ours, theirs, strict=True), 1):
        result = f"result {place} of {name}" if len(ours) > 1 else f"the result of {name}"
        if np.shape(given) != right.shape:
            yield f"{result} has shape {np.shape(given)}, and not {right.shape}"
        elif not is_close(given, right):
            factor = np.vdot(given, right) / np.vdot(right, right)
            if not is_close(given, factor * right):
                yield f"{result} is wrong"
            else:
                yield f"{result} has the wrong sign" if is_close(factor, -1) else f"{result} is off by a factor"


def _watched(name: str, own: Callable[..., Any], rule: Callable[..., Any], remarks: list[str]) -> Callable[..., Any]:
    """The student's rule, whose first call is compared with the file's own."""
    is_compared = False

    def watched(*arguments: Any) -> Any:
        nonlocal is_compared
        if is_compared:
            return rule(*arguments)
        is_compared = True
        ours = deepcopy(own(*arguments))
        theirs = rule(*arguments)
        remarks.extend(_remarks(name, ours, theirs))
        return theirs

    return watched


def mark_rules(vae: ModuleType, **rules: Callable[..., Any]) -> None:
    """Lesson 9: the module `vae`, with the given functions in place of its own of the same names."""
    if not rules or not all(hasattr(vae, name) for name in rules):
        raise InputError(f"give your rules under the names that {vae.__name__} has for them, such as tanh_backward=")
    remarks: list[str] = []
    with ExitStack() as replaced:
        for name, rule in rules.items():
            replaced.enter_context(patch.object(vae, name, _watched(name, getattr(vae, name), rule, remarks)))
        print(verify(vae.elbo_and_gradient, mlp_vae(7, 3, hidden=(5,)), expect=AS_ASKED))
    print(f"\nYour rules: {', '.join(rules)}.", *(f"Look again: {remark}." for remark in remarks), sep="\n")


@marker
def mark_loop(loop: Callable[..., Any]) -> Report:
    """Lesson 4: loop(eta, data, rates, indices, eps) → the last η, for the toy model."""
    data = np.array([[3.0], [-1.0], [0.5]])
    trace = oracle(TOY, data, toy(0, 1), 0.05 / np.arange(1, STEPS + 1))
    start = trace.eta[0]
    for steps in range(1, STEPS + 1):
        draws = trace.rates[:steps], trace.indices[:steps], trace.eps[:steps]
        last = as_answer(loop(start.copy(), data.copy(), *draws), start.shape)
        if is_close(last, trace.eta[steps]):
            continue
        if steps > 1:
            return Report(
                "fail", f"it is right for T = {steps - 1}, and not for T = {steps}: what differs between steps?"
            )
        if is_close(last - start, start - trace.eta[1]):
            return Report("fail", "its first step goes the wrong way")
        return Report("fail", "its first step is already not the procedure's: check its row, its noise and its rate")
    return Report("pass", f"all {STEPS} steps are the oracle's")


@marker
def mark_exponential(density: Density) -> Report:
    """Lesson 8: an exponential likelihood whose one head is the log of its rate."""
    if not isinstance(density, Density) or len(density.heads(2)) != 1:
        raise Unmarkable("I needed an instance of a Density with one head")
    (head,) = density.heads(2)
    a = np.array([[-0.7, 0.4], [1.1, 0.0]])
    x = np.array([[0.3, 2.0], [1.5, 0.8]])
    value, _ = density.log_density(x, {head: a})
    if not is_close(as_answer(value, (2,)), (a - np.exp(a) * x).sum(-1)):
        return Report("fail", "log_density is not the logarithm of the exercise's density, summed over the last axis")
    return check_piece(density)


@marker
def mark_gumbel(family: Family) -> Report:
    """Lesson 8: a Gumbel posterior with the heads mean and log_var."""
    if not isinstance(family, Family) or family.heads(2).keys() != {"mean", "log_var"}:
        raise Unmarkable("I needed an instance of a Family with the heads mean and log_var")
    eps = np.array([0.2, 0.9])
    heads = {"mean": np.array([0.5, -1.0]), "log_var": np.array([-0.6, 0.8])}
    z = as_answer(family.draw(eps, heads).z, (2,))
    if not is_close(z, heads["mean"] - np.exp(heads["log_var"] / 2) * np.log(-np.log(eps))):
        return Report("fail", "z is not the exercise's function of eps and the heads")
    return check_piece(family)
