import numpy as np
from hypothesis import find, given, settings

import refvae
from refvae import strategies


def test_a_planted_fault_is_found_and_shrunk_to_a_model_to_work_by_hand():
    def differs(case):
        model, eta, x, eps = case
        sigma = np.exp(model.encoder(model.unpack(eta), x)[0]["log_var"] / 2)
        return abs(refvae.estimate(model, eta, x, sigma * eps)[0] - refvae.estimate(*case)[0]) > 1e-6

    model, eta, x, _ = find(strategies.problems(posterior="gaussian"), differs, settings=settings(max_examples=200))
    assert (model.data_dim, model.latent_dim, model.settings["hidden"], len(x)) == (1, 1, [], 1)
    assert set(eta) <= {-1, 0, 1}


@given(strategies.problems(activation="relu", likelihood="bernoulli", data_dim=3))
def test_fixed_options_hold_and_the_data_is_in_the_support(case):
    assert (case.model.settings["activation"], case.x.shape[1]) == ("relu", 3)
    assert set(case.x.ravel()) <= {0, 1}


def test_extreme_parameters_reach_the_edges():
    model = refvae.mlp_vae(1, 1, ())
    eta = find(
        strategies.parameters(model, extreme=True), lambda eta: model.unpack(eta)["decoder.logits.bias"][0] > 500
    )
    assert model.unpack(eta)["decoder.logits.bias"][0] == 800
