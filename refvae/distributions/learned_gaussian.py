"""A diagonal Gaussian prior whose mean and log-variance are parameters."""

from refvae.distributions.base import HeadShapes
from refvae.distributions.gaussian import Gaussian
from refvae.layout import Block


class LearnedGaussian(Gaussian):
    """N(mean, e^log_var) with both (K,), starting as N(0, I)."""

    gaussian = True

    def heads(self, dim: int) -> HeadShapes:
        return {"mean": Block((dim,)), "log_var": Block((dim,))}


PRIOR = {"learned-gaussian": LearnedGaussian()}
