"""`verify` on the posteriors whose noise is a quantile."""

import numpy as np
import pytest

import refvae

MODELS = [
    refvae.mlp_vae(7, 3, (4,), posterior="gamma", prior="exponential"),
    refvae.mlp_vae(7, 3, (4,), posterior="beta", prior="uniform"),
]
pytestmark = pytest.mark.parametrize("model", MODELS, ids=["gamma", "beta"])


def port(model, estimator="pathwise", noise=np.asarray, slope_factor=1):
    """The reference, with the gradient of its first head multiplied by `slope_factor`."""
    head, _ = model.posterior.heads(1)

    def candidate(params, x, eps):
        h, G = refvae.estimate(model, model.pack(params), x, noise(eps), estimator)
        grads = model.unpack(G)
        grads[f"encoder.{head}.bias"] *= slope_factor
        return h, grads

    return candidate


@pytest.mark.parametrize("estimator", ["pathwise", "stl"])
def test_a_right_port_passes(model, estimator):
    refvae.verify(port(model, estimator), model).require()


def test_a_slope_that_is_a_little_off_fails_in_its_block(model):
    report = refvae.verify(port(model, slope_factor=1.0005), model)
    head, _ = model.posterior.heads(1)
    assert (report.verdict, report.blocks) == ("fail", [f"encoder.{head}.bias"])


def test_the_median_in_place_of_a_draw_is_named(model):
    report = refvae.verify(port(model, noise=lambda eps: np.full_like(eps, 0.5)), model)
    assert report.causes == ["noise-ignored"]
