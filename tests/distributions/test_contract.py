"""Every shipped piece meets the contract, and each clause fails on the fault that it is for."""

import numpy as np
import pytest

import refvae
from refvae.distributions import catalogue
from refvae.distributions.bernoulli import Bernoulli
from refvae.distributions.gaussian import Gaussian, GaussianFamily, Normal, StandardGaussian
from refvae.layout import Block
from refvae.networks import ACTIVATIONS, Activation, Linear
from tests.helpers import Exponential, InverseCdfExponential, SigmaFamily

SHIPPED = [piece for role in ("prior", "likelihood", "posterior") for piece in catalogue(role).values()]
PIECES = [*SHIPPED, Gaussian("shared"), Gaussian(0.3), Exponential(), InverseCdfExponential()]
LAYERS = [*ACTIVATIONS.values(), Linear("a", 2, 3), refvae.mlp("a", [2, 3, 4], {"b": 2, "c": Block((1,))})]


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("piece", PIECES, ids=lambda piece: type(piece).__name__)
def test_distributions(piece, dim):
    refvae.check_piece(piece, dim).require()


@pytest.mark.parametrize("layer", LAYERS)
def test_layers(layer):
    refvae.check_piece(layer).require()


def test_a_piece_with_a_bounded_domain_is_checked_where_the_user_says():
    refvae.check_piece(SigmaFamily(), at={"sigma": [0.5, 2]}).require()


@pytest.mark.parametrize("likelihood", catalogue("likelihood").values())
@pytest.mark.parametrize("value", [-5.0, 0.0, 0.3, 3.0])
def test_the_mean_is_that_of_the_samples(likelihood, value):
    heads = {name: np.array([value, 0.5]) for name in likelihood.heads(2)}
    samples = likelihood.sample(np.random.default_rng(0), (100_000, 2), heads)
    assert (abs(samples.mean(0) - likelihood.mean(heads)) < 5 * samples.std(0) / 100_000**0.5).all()


def test_the_supports():
    assert {name: (piece.support, piece.discrete) for name, piece in catalogue("likelihood").items()}.items() >= {
        "bernoulli": ((0, 1), True),
        "continuous-bernoulli": ((0, 1), False),
        "gaussian": ((-np.inf, np.inf), False),
    }.items()


class WrongSlope(Bernoulli):
    def log_density(self, x, heads):
        value, pullback = super().log_density(x, heads)
        return value, lambda w: pullback(1.000001 * w)


class Unnormalised(Gaussian):
    def log_density(self, x, heads):
        value, pullback = super().log_density(x, heads)
        return value + 1e-3, pullback


class WideSampler(Gaussian):
    def sample(self, rng, shape, heads):
        return super().sample(rng, shape, heads | {"log_var": heads["log_var"] + 0.3})


class MixesRows(Bernoulli):
    def log_density(self, x, heads):
        return super().log_density(x[::-1], heads)


class SilentPrior(StandardGaussian):
    def log_density(self, x, heads):
        return super().log_density(x, heads)[0], lambda w: {}


class WrongEntropy(GaussianFamily):
    def draw(self, eps, heads):
        draw = super().draw(eps, heads)
        return draw._replace(log_q=draw.log_q + 0.1 * eps[..., 0] - 0.005)


class WrongScore(GaussianFamily):
    def draw(self, eps, heads):
        return super().draw(eps, heads)._replace(score=lambda: -eps)


class WrongKl(GaussianFamily):
    def kl(self, heads, prior):
        value, pullback = super().kl(heads, prior)
        return value + 0.5, pullback


class WrongBase(GaussianFamily):
    class Base(Normal):
        def sample(self, rng, shape, dtype=float):
            return rng.uniform(-1.7, 1.7, shape)

    base = Base()


@pytest.mark.parametrize(
    ("piece", "clause"),
    [
        (WrongSlope(), "gradient"),
        (Activation(np.sin, np.sin, True, True), "gradient"),
        (SilentPrior(), "gradient"),
        (Unnormalised(), "integrates to one"),
        (WideSampler(), "sampler matches density"),
        (MixesRows(), "batch equals rows"),
        (WrongEntropy(), "sampler matches density"),
        (WrongBase(), "sampler matches density"),
        (WrongScore(), "score"),
        (WrongKl(), "KL"),
    ],
)
def test_a_planted_fault_fails_its_clause(piece, clause):
    report = refvae.check_piece(piece)
    assert (report.verdict, report.clauses[clause].verdict) == ("fail", "fail")


@pytest.mark.parametrize("prior", catalogue("prior").values())
def test_a_prior_samples_any_shape(prior):
    heads = {name: np.zeros(block.shape) for name, block in prior.heads(2).items()}
    assert prior.sample(np.random.default_rng(0), (3, 7, 2), heads).shape == (3, 7, 2)


def test_a_shared_variances_derivative_has_one_entry_a_row():
    pullback = Gaussian("shared").log_density(np.ones((3, 2)), {"mean": np.zeros((3, 2)), "log_var": np.zeros(1)})[1]
    assert pullback(np.ones((3, 1)))["log_var"].shape == (3, 1)
