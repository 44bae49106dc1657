"""The shipped likelihoods, each with a way to read its heads off the log density ℓ at a few values of x.

So nothing depends on how the user's code gets from the decoder's outputs to those heads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from refvae.distributions import Density
from refvae.distributions.bernoulli import Bernoulli
from refvae.distributions.categorical import Categorical
from refvae.distributions.continuous_bernoulli import ContinuousBernoulli
from refvae.distributions.gaussian import Gaussian
from refvae.distributions.laplace import Laplace
from refvae.distributions.negative_binomial import NegativeBinomial
from refvae.distributions.poisson import Poisson
from refvae.layout import Array, Arrays

Profile: TypeAlias = Callable[[float], Array]  # x ↦ ℓ(x), for every cell
FAR = 1e6  # beyond any mean that a probe gives


class Form(NamedTuple):
    name: str
    density: Density
    read: Callable[[Profile], Arrays]
    scale_head: str | None = None  # if it is fixed, then any multiple of ℓ is again such a density
    check: float | None = None  # a further x to compare at, since the data may hold only those that were read
    is_joint: bool = False  # it is normalised along an axis, not entry by entry


def _logits(log_density: Profile) -> Arrays:
    """ℓ(x) = x l + a term without x."""
    return {"logits": log_density(1) - log_density(0)}


def _log_rate(log_density: Profile) -> Arrays:
    """ℓ(x) = x log λ − λ − log x!, and 0! = 1!."""
    return {"log_rate": log_density(1) - log_density(0)}


def _parabola(log_density: Profile) -> Arrays:
    """ℓ has the second derivative −1 / σ², and its slope at ½ is (mean − ½) / σ²."""
    bend = 2 * log_density(0.5) - log_density(0) - log_density(1)
    is_resolved = bend > 1e-11 * np.abs(log_density(0))
    variance = np.where(is_resolved, 0.25 / bend, np.nan)
    return {"mean": 0.5 + variance * (log_density(1) - log_density(0)), "log_var": np.log(variance)}


def _tent(log_density: Profile) -> Arrays:
    """ℓ falls by 1 / b for each unit of x on either side of the mean."""
    scale = FAR / (log_density(FAR) - log_density(2 * FAR))
    return {"mean": scale * (log_density(FAR) - log_density(-FAR)) / 2, "log_scale": np.log(scale)}


def _ratios(log_density: Profile, log_factorial_of_two: float = 0.0) -> Arrays:
    """p(1) / p(0) = r q and p(2) / p(1) = (r + 1) q / 2, with q = mean / (mean + r)."""
    first = np.exp(log_density(1) - log_density(0))
    q = 2 * np.exp(log_density(2) - log_factorial_of_two - log_density(1)) - first
    return {"log_mean": np.log(first / (1 - q)), "log_dispersion": np.log(first / q)}


BERNOULLI = Form("Bernoulli", Bernoulli(), _logits)
GAUSSIAN = Form("Gaussian", Gaussian(), _parabola, "log_var", check=0.25)
LAPLACE = Form("Laplace", Laplace(), _tent, "log_scale", check=0.25)
CATEGORICAL = Form("categorical", Categorical(), _logits, is_joint=True)
FORMS = [
    BERNOULLI,
    GAUSSIAN,
    Form("continuous Bernoulli", ContinuousBernoulli(), _logits, check=0.25),
    LAPLACE,
    Form("Poisson", Poisson(), _log_rate, check=3),
    CATEGORICAL,
    Form("negative binomial", NegativeBinomial(), _ratios, check=3),
    Form("negative binomial", NegativeBinomial(), lambda ell: _ratios(ell, math.log(2)), check=3),
]
