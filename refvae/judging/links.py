"""The ways in which code reads a scale head h as σ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refvae.layout import Array
from refvae.special import sigmoid, softplus


class Link(NamedTuple):
    formula: str  # of σ
    log_var: Callable[[Array], tuple[Array, Any]]  # log σ², and its slope in h
    head: Callable[[Any], Any]  # the h that gives this σ

    def sigma(self, h: Array) -> Array:
        log_var, _ = self.log_var(h)
        return np.exp(log_var / 2)

    def head_for_log_var(self, log_var: float) -> Any:
        return self.head(np.exp(log_var / 2))


def _log_of_softplus(power: int) -> Callable[[Array], tuple[Array, Any]]:
    """For σ² = softplus(h)^power."""
    return lambda h: (power * np.log(softplus(h)), power * sigmoid(h) / softplus(h))


def _log_of_head(power: int) -> Callable[[Array], tuple[Array, Any]]:
    """For σ² = |h|^power."""
    return lambda h: (power * np.log(np.abs(h)), power / h)


def _inverse_softplus(y: Any) -> Any:
    return y + np.log(-np.expm1(-y))


LINKS = {
    "log-variance": Link("exp({} / 2)", lambda h: (h, 1.0), lambda sigma: 2 * np.log(sigma)),
    "log-sigma": Link("exp({})", lambda h: (2 * h, 2.0), np.log),
    "softplus": Link("softplus({})", _log_of_softplus(2), _inverse_softplus),
    "softplus-variance": Link("√softplus({})", _log_of_softplus(1), lambda sigma: _inverse_softplus(sigma**2)),
    "sigma": Link("{}", _log_of_head(2), lambda sigma: sigma),
    "variance": Link("√{}", _log_of_head(1), np.square),
}
LINK_POINTS = np.array([0.3, 0.7, 1.2])  # values of h that tell the links apart
LARGEST_FLOOR = 0.02  # that is added to σ, or to σ², as a guard


def link_of(sigma: Array) -> str | None:
    """The name of the link that gives these σ at LINK_POINTS, apart from a small floor on σ or on σ²."""
    for name, link in LINKS.items():
        for power in (1, 2):
            floor = sigma**power - link.sigma(LINK_POINTS) ** power
            if np.ptp(floor) < 1e-5 and -1e-5 < floor[0] < LARGEST_FLOOR:
                return name
    return None
