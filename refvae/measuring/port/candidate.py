"""Calling a stranger's function, and finding out what kind of function it is."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from refvae.layout import Array, Arrays, Matrix
from refvae.measuring.port.cases import Case
from refvae.measuring.port.evidence import VALUE
from refvae.procedure.model import Model
from refvae.support.arrays import Unusable, as_numbers

Candidate: TypeAlias = Callable[..., tuple[Any, Mapping[str, Any]]]  # (params, x, eps), and perhaps weights=
# Whether it takes its weights transposed, and whether it gives their gradients so; the likeliest first.
LAYOUTS = ((False, False), (True, True), (False, True), (True, False))


class CandidateRaised(Unusable):
    """It gave no result at all."""


@dataclass(frozen=True)
class Adapted:
    """A candidate made of someone's own code, whose draws are answered with the reference's noise."""

    run: Candidate
    takes_weights: bool
    reuses_noise: Callable[[], bool]  # whether its own draws, so far, would have been the same each time
    undisturbed: Callable[[], AbstractContextManager[Any]] = nullcontext  # at the end, all its state is as it was

    def __call__(self, params: Arrays, x: Array, eps: Array, **weights: Array) -> tuple[Any, Mapping[str, Any]]:
        with self.undisturbed():
            return self.run(params, x, eps, **weights)


def takes_weights(function: Callable[..., Any]) -> bool:
    if isinstance(function, Adapted):
        return function.takes_weights
    with suppress(TypeError, ValueError):  # it has no signature
        return "weights" in list(inspect.signature(function).parameters)[2:]
    return False


@dataclass
class Caller:
    """Runs the candidate on a case, with weights transposed on the way in, the way out or both."""

    candidate: Candidate
    model: Model
    takes_transposed: bool = False
    gives_transposed: bool = False
    carried: Arrays | None = None  # the last gradient, if the candidate adds each new one to it

    def _turned(self, name: str, array: Array, transposed: bool) -> Array:
        return array.T if transposed and isinstance(self.model.layout.blocks[name], Matrix) else array

    def __call__(self, case: Case) -> Arrays:
        """The VALUE (1,), and each block's gradient in the model's layout."""
        seen = self._checked(self._run(case), case)
        if self.carried is None:
            return seen
        gradients = {name: seen[name] - self.carried[name] for name in case.params}
        self.carried = seen
        return seen | gradients

    def _run(self, case: Case) -> Any:
        params = {name: self._turned(name, p, self.takes_transposed).copy() for name, p in case.params.items()}
        weights = {} if case.weights is None else {"weights": case.weights.copy()}
        run = self.candidate.run if isinstance(self.candidate, Adapted) else self.candidate
        try:
            with np.errstate(all="ignore"):
                return run(params, case.x.copy(), case.eps.copy(), **weights)
        except Exception as error:
            given = f"it was given x {case.x.shape} and eps {case.eps.shape}"
            raise CandidateRaised(f"the candidate raised {type(error).__name__}: {error} ({given})") from error

    def _checked(self, result: Any, case: Case) -> Arrays:
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise Unusable(f"the candidate has to return (value, dict of gradients), not {type(result).__name__}")
        value, gradients = result
        seen = {VALUE: as_numbers("the value", value).ravel()}
        if seen[VALUE].size != 1:
            raise Unusable(f"the value has to be one number, not {seen[VALUE].size}: sum or average over the batch")
        if missing := [name for name in case.params if gradients.get(name) is None]:
            raise Unusable(f"the candidate returned no gradient for {', '.join(missing)}")
        for name, block in case.params.items():
            gradient = as_numbers(f"the gradient of {name}", gradients[name])
            wanted = self._turned(name, block, self.gives_transposed).shape
            if gradient.shape != wanted:
                raise Unusable(f"the gradient of {name} has shape {gradient.shape}; it has to be {wanted}")
            seen[name] = self._turned(name, gradient, self.gives_transposed)
        return seen

    def attempt(self, case: Case) -> Arrays | None:
        """None if the candidate raises."""
        with suppress(Unusable):
            return self(case)
        return None


def callers(candidate: Candidate, model: Model, case: Case) -> Iterator[Caller]:
    """The weight layouts in which the candidate runs. If there is none, the complaint about the likeliest."""
    complaints = []
    for layout in LAYOUTS:
        caller = Caller(candidate, model, *layout)
        try:
            caller(case)
        except Unusable as complaint:
            complaints.append(complaint)
        else:
            yield caller
    if len(complaints) == len(LAYOUTS):
        about_results = [each for each in complaints if not isinstance(each, CandidateRaised)]
        raise (about_results or complaints)[0]


def relative_change(a: Arrays, b: Arrays) -> float:
    """The largest difference between two results, as a share of its block."""
    return max(float(np.abs(a[name] - b[name]).max() / (np.abs(a[name]).max() + 1e-300)) for name in a)


def rounding(caller: Caller, case: Case, rng: np.random.Generator) -> dict[str, float]:
    """Each block's rounding noise as a share of its size, whatever function the candidate computes.

    It is the fourth difference along a short line through the parameters: of a smooth function, next to nothing.
    """
    start = {name: p * (1 + 1e-4 * rng.normal(size=p.shape)) for name, p in case.params.items()}
    step = {name: 2e-4 * p * rng.normal(size=p.shape) for name, p in start.items()}
    line = [caller(case._replace(params={n: p + j * step[n] for n, p in start.items()})) for j in range(-2, 3)]
    noise = {}
    for name in line[0]:
        values = np.array([seen[name] for seen in line])
        size = np.abs(values).mean() * 70**0.5 + 1e-300  # 70 is the variance of a fourth difference
        noise[name] = float(np.abs(np.diff(values, 4, axis=0)).mean() / size)
    return noise
