import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refvae
from refvae import strategies
from refvae.procedure.estimators import ESTIMATORS, Estimator
from refvae.procedure.oracle import value_and_gradient
from tests.helpers import assert_close, problem, sigma_model, stable_oracle

both = pytest.mark.parametrize("train", [refvae.oracle, refvae.ascend])


@pytest.mark.parametrize(("estimator", "likelihood"), [("pathwise", "bernoulli"), ("analytic-kl", "gaussian")])
def test_it_agrees_with_a_pytorch_loop(estimator, likelihood):
    torch = pytest.importorskip("torch")
    from tests.measuring.port.suspects import Suspect

    model, eta, data, _ = problem(rows=9, data_dim=7, latent_dim=3, hidden=(5,), likelihood=likelihood, spread=0.1)
    trace = refvae.oracle(model, data, eta, np.linspace(0.004, 0.001, 300), estimator=estimator)
    params = {name: torch.tensor(block, requires_grad=True) for name, block in model.unpack(eta).items()}
    peer = Suspect(model, kl="sampled" if estimator == "pathwise" else "analytic")
    for t, (i, eps, rate) in enumerate(zip(trace.indices, trace.eps, trace.rates, strict=True)):
        h = peer.objective(params, torch.tensor(data[[i]]), torch.tensor(eps[None]))
        gradients = torch.autograd.grad(h, list(params.values()))
        params = {
            name: (p + rate * g).detach().requires_grad_()
            for (name, p), g in zip(params.items(), gradients, strict=True)
        }
        assert_close(trace.h[t], h.item(), 1e-11)
        assert_close(trace.G[t], torch.cat([g.ravel() for g in gradients]).numpy(), 1e-11)
    assert_close(trace.eta[300], model.pack({name: p.detach().numpy() for name, p in params.items()}), 1e-11)


@given(strategies.problems(), st.sampled_from([1, 3]))
def test_it_equals_estimate_on_every_shipped_model(case, k):
    model, eta, x, _ = case
    trace = stable_oracle(model, x, eta, [1e-3], k=k)
    h, G = refvae.estimate(model, eta, trace.x(0), trace.eps[0])
    assert trace.h[0] == pytest.approx(h, rel=1e-14, abs=1e-14)
    assert np.abs(trace.G[0] - G).max() <= 1e-14 * (1 + np.abs(G).max())


@pytest.mark.parametrize("options", [{}, {"likelihood": "gaussian", "posterior": "planar-flow", "prior": "mixture"}])
def test_G_is_the_derivative_of_h(options):
    model, eta, x, eps = problem(**options)
    value, gradient = (lambda eta, i=i: value_and_gradient(model, eta, x[0], eps[0])[i] for i in (0, 1))
    refvae.check_gradient(value, gradient, eta, model=model).require()


@both
def test_a_step_on_the_null_set_is_zero(train):
    model, eta, x, _ = problem(posterior="logistic")
    trace = train(model, x, eta, [0.1, 0.1], draws=([0, 1], [[0.5, 0.0], [0.5, 0.2]]))
    assert (trace.h[0], trace.G[0].any()) == (0, False)
    assert np.array_equal(trace.eta[1], eta)
    assert trace.G[1].any()


def fast_routes_that_agree():
    """Those of `estimate`, `ascend`, `fit` and `gradient_moments` that give what the oracle gives."""
    model, eta, x, _ = problem(prior="learned-gaussian")
    plain = refvae.oracle(model, x, eta, [0.01] * 4)
    draws = plain.indices, plain.eps
    batches = plain.indices[:, None], plain.eps[:, None]
    options = {"dtype": "float64", "optimizer": "ascent", "schedule": "constant", "rate": 0.01}
    still = refvae.oracle(model, x, eta, [1e-300] * 4, draws=draws)
    pairs = {
        "estimate": (refvae.estimate(model, eta, plain.x(0), plain.eps[0])[1], plain.G[0]),
        "ascend": (refvae.ascend(model, x, eta, plain.rates, draws=draws).eta[-1], plain.eta[-1]),
        "fit": (refvae.fit(model, x, 4, 1, eta0=eta, draws=batches, **options).eta, plain.eta[-1]),
        "moments": (refvae.gradient_moments(model, eta, x, draws).mean, still.G.mean(0)),
    }
    return {name for name, (fast, literal) in pairs.items() if np.allclose(fast, literal, rtol=0, atol=1e-12)}


def flip_the_sign_of_log_q(patch):
    wrong = Estimator(lambda draw, scored: draw.pullback(scored.joint_slope, scored.weight))
    patch.setitem(ESTIMATORS, "pathwise", wrong)


def flip_the_sign_of_log_r(patch):
    right = refvae.Model.log_prior

    def wrong(model, params, z):
        log_r, pullback = right(model, params, z)
        return -log_r, lambda w, grads: pullback(-w, grads)

    patch.setattr(refvae.Model, "log_prior", wrong)


@pytest.mark.parametrize("plant", [flip_the_sign_of_log_q, flip_the_sign_of_log_r])
def test_a_fault_in_the_fast_routes_objective_fails_every_comparison(plant, monkeypatch):
    assert len(fast_routes_that_agree()) == 4
    plant(monkeypatch)
    assert fast_routes_that_agree() == set()


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_a_step_enters_at_most_25_functions_and_none_of_the_fast_routes(likelihood):
    model, eta, x, _ = problem(likelihood=likelihood)

    def calls(steps):
        counts = Counter()
        sys.setprofile(lambda frame, event, _: counts.update([frame.f_code] if event == "call" else []))
        try:
            refvae.oracle(model, x, eta, [1e-3] * steps, draws=([0] * steps, np.ones((steps, 2))))
        finally:
            sys.setprofile(None)
        return counts

    files = [Path(code.co_filename) for code in calls(2) - calls(1)]
    own = [file.name for file in files if file.is_relative_to(Path(refvae.__file__).parent)]
    assert 15 < len(own) <= 25
    assert not {"objective.py", "estimators.py"} & set(own)


def test_the_four_steps():
    model, eta, data, _ = problem()
    rates = [0.1, 0.02, 0.05]
    trace = refvae.oracle(model, data, eta, rates, estimator="stl")
    assert (len(trace), len(trace.eta), len(trace.G), trace.eps.shape) == (3, 4, 3, (3, 2))
    assert np.array_equal(trace.eta[0], eta)
    for t, rate in enumerate(rates):
        h, G = refvae.estimate(model, trace.eta[t], data[trace.indices[t]], trace.eps[t], "stl")
        assert trace.h[t] == h
        assert np.array_equal(trace.G[t], G)
        assert np.array_equal(trace.eta[t + 1], trace.eta[t] + rate * G)


def test_the_mean_of_G_is_the_gradient_of_the_average_elbo():
    """Gauss–Hermite nodes as the draws, against differences of an ELBO that is written out and integrated by SciPy."""
    from scipy import integrate, stats

    model, eta, data, _ = problem(rows=3, data_dim=2, latent_dim=1, hidden=())
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    steps = [refvae.oracle(model, data, eta, [1.0], draws=([i], [[e]])).G[0] for i in range(3) for e in nodes]
    mean_G = np.tile(weights, 3) @ steps / (3 * weights.sum())

    def average_elbo(eta):
        (w, b, m, m0, v, v0), z = model.unpack(eta).values(), np.linspace(-15, 15, 601)[:, None]
        log_q = stats.norm.logpdf(z, data @ m[0] + m0, np.exp((data @ v[0] + v0) / 2))
        logits = z * w[:, 0] + b
        log_joint = logits @ data.T - np.logaddexp(0, logits).sum(1, keepdims=True) + stats.norm.logpdf(z)
        return integrate.trapezoid(np.exp(log_q) * (log_joint - log_q), z, axis=0).mean()

    refvae.check_gradient(average_elbo, lambda _: mean_G, eta).require()
    assert refvae.check_gradient(average_elbo, lambda _: 3 * mean_G, eta).verdict == "fail"


@both
def test_the_draws_are_uniform_with_replacement_and_normal(train):
    model, eta, data, _ = problem(rows=4, hidden=())
    trace = train(model, data, eta, np.full(600, 1e-6))
    rng = np.random.default_rng(0)
    assert np.array_equal(trace.indices, rng.integers(4, size=600))
    assert np.array_equal(trace.eps, rng.standard_normal((600, 2)))
    assert train(model, data, eta, [0.1], estimator="iwae").eps.shape == (1, 5, 2)


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.zeros((0, 3))}, "data is empty"),
        ({"data": [0, 1, 0]}, r"data has shape \(3,\)"),
        ({"data": np.vstack([np.zeros((70_000, 3)), [[0, np.inf, 0]]])}, "row 70000, column 1.*finite"),
        ({"data": [[0, 0, 0], [0, 0, 255]]}, "row 1, column 2.*support"),
        ({"rates": []}, "rates has shape"),
        ({"rates": 0.1}, "rates has shape"),
        ({"rates": [0.1, 0]}, r"rates\[1\] is 0.0"),
        ({"rates": [np.nan]}, r"rates\[0\]"),
        ({"eta0": [1.0]}, "eta0 has shape"),
        ({"rng": -1}, "rng is -1"),
        ({"draws": ([3], [[0, 0]])}, r"indices\[0\] is 3"),
        ({"draws": ([-1], [[0, 0]])}, r"indices\[0\] is -1"),
        ({"draws": ([0.5], [[0, 0]])}, "integers"),
        ({"draws": ([0], [[0, 0], [0, 0]])}, "eps has shape"),
        ({"draws": [0]}, "pair"),
    ],
)
def test_bad_input_is_named(train, change, message):
    model, eta, data, _ = problem()
    with pytest.raises(refvae.RefvaeError, match=message):
        train(model, **{"data": data, "eta0": eta, "rates": [0.1]} | change)


@both
def test_divergence_keeps_the_steps_before_it(train):
    model, eta, data, _ = problem(data_dim=70, hidden=(70,), spread=0)
    rates = np.r_[np.full(60, 1e-3), np.full(40, 1e3)]
    with pytest.raises(refvae.RefvaeError, match=r"step 6\d: h is not finite") as caught:
        train(model, data, eta, rates)
    error = caught.value
    assert error.quantity == "h"
    assert len(error.trace) == len(error.trace.G) == len(error.trace.eps) == len(error.trace.eta) - 1 == error.step
    draws = error.trace.indices, error.trace.eps
    assert_close(error.trace.eta[-1], refvae.oracle(model, data, eta, rates[: error.step], draws=draws).eta[-1])


@both
def test_an_update_has_to_stay_in_the_domain(train):
    model = sigma_model()
    with pytest.raises(refvae.RefvaeError, match="step 2: eta is outside the model's parameter domain") as caught:
        train(model, [[1, 0, 1]], model.init(0), [1e-3, 1e-3, 1, 1], draws=([0] * 4, np.full((4, 2), 3.0)))
    assert (caught.value.step, caught.value.quantity, len(caught.value.trace)) == (2, "eta", 2)


@both
def test_an_update_that_overflows_at_the_first_step(train):
    model, eta, data, _ = problem(spread=2)
    with pytest.raises(refvae.RefvaeError, match="step 0: eta is not finite at") as caught:
        train(model, data, eta, [1.7e308, 1])
    assert np.array_equal(caught.value.trace.eta[0], eta)


def test_a_dense_trace_that_cannot_fit_is_refused_before_it_starts():
    model = refvae.mlp_vae(784, 20)
    with pytest.raises(refvae.RefvaeError, match=r"1,305\.3 GB.*refvae\.ascend"):
        refvae.oracle(model, np.zeros((2, 784)), model.init(0), np.full(100_000, 1e-4))


def test_a_gradient_that_overflows_is_named_before_the_update_spreads_it():
    model, eta, x, _ = problem()
    model.unpack(eta)["encoder.log_var.bias"][:] = -1500
    with pytest.raises(refvae.NumericalError, match="step 0: G is not finite"):
        refvae.oracle(model, x, eta, [0.1], estimator="stl")
