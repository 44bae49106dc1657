"""A diagonal Gaussian prior whose mean and log-variance are parameters."""

from refvae.distributions.base import Edges, HeadShapes
from refvae.distributions.gaussian import WIDE_LOG_VAR_EDGES, Gaussian
from refvae.layout import Block


class LearnedGaussian(Gaussian):
    """N(mean, e^log_var) with both (K,), starting as N(0, I)."""

    gaussian = True

    @property
    def edges(self) -> Edges:
        return {"log_var": WIDE_LOG_VAR_EDGES}

    def heads(self, dim: int) -> HeadShapes:
        return {"mean": Block((dim,)), "log_var": Block((dim,))}


PRIOR = {"learned-gaussian": LearnedGaussian()}
