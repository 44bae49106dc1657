import numpy as np
import pytest

import refvae

SHAPE = 8, 5


@pytest.mark.parametrize("seed", range(20))
def test_right_noise_passes(seed):
    rng = np.random.default_rng(seed)
    refvae.verify_noise(lambda: rng.standard_normal(SHAPE, "f4")).require()


@pytest.mark.parametrize(
    ("draw", "causes"),
    [
        (lambda rng: 0.01 * rng.normal(size=SHAPE), ["noise-scaled"]),
        (lambda rng: 1.1 * rng.normal(size=SHAPE), ["noise-scaled"]),
        (lambda rng: np.zeros(SHAPE), ["noise-ignored"]),
        (lambda rng: np.tile(rng.normal(size=5), (8, 1)), ["noise-shared"]),
        (lambda rng: rng.random(SHAPE), ["noise-uniform"]),
        (lambda rng: rng.uniform(-(3**0.5), 3**0.5, SHAPE), ["noise-uniform"]),
        (lambda rng: np.random.default_rng(1).normal(size=SHAPE), ["noise-reused"]),
        (lambda rng: np.tile(0.1 * rng.normal(size=5), (8, 1)), ["noise-scaled", "noise-shared"]),
        (lambda rng: rng.laplace(size=SHAPE), []),
        (lambda rng: (rng.normal(size=SHAPE) + 0.5 * rng.normal(size=5)) / 1.25**0.5, []),
    ],
)
def test_wrong_noise_is_named(draw, causes):
    rng = np.random.default_rng(0)
    report = refvae.verify_noise(lambda: draw(rng))
    assert (report.verdict, report.causes) == ("fail", causes)


def test_too_little_noise_is_inconclusive():
    report = refvae.verify_noise(np.random.default_rng(0).normal(size=(3, 4, 2)))
    assert (report.verdict, report.reasons) == ("inconclusive", {"noise": "few-draws"})


def adam(*faults, dtype="f8"):
    state = {"m": 0, "v": 0, "t": 0, "sum": 0}

    def step(eta, G):
        G = state["sum"] = G.astype(dtype) + state["sum"] * ("gradients-accumulate" in faults)
        m, v, t = 0.9 * state["m"] + 0.1 * G, 0.999 * state["v"] + 0.001 * G * G, state["t"] + 1
        state.update(m=m, v=v, t=0 if "count" in faults else t)
        first, second = (1, 1) if "adam-bias-correction" in faults else (1 - 0.9**t, 1 - 0.999**t)
        root = (v / second + 1e-8) ** 0.5 if "adam-epsilon" in faults else (v / second) ** 0.5 + 1e-8
        root = (v**0.5 + 1e-8) / second**0.5 if "before" in faults else root
        return eta.astype(dtype) + (-1e-3 if "update-sign" in faults else 1e-3) * m / first / root

    return step


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "faults",
    [
        (),
        ("update-sign",),
        ("gradients-accumulate",),
        ("adam-epsilon",),
        ("adam-bias-correction",),
        ("update-sign", "adam-epsilon"),
    ],
)
def test_adam(faults, dtype):
    report = refvae.verify_update(adam(*faults, dtype=dtype), "adam")
    assert (report.verdict, report.causes) == ("fail" if faults else "pass", list(faults))


def test_adams_other_ways():
    assert refvae.verify_update(adam("before"), "adam").conventions["epsilon"] == "before"
    assert refvae.verify_update(adam("count"), "adam").causes == ["adam-bias-correction"]
    report = refvae.verify_update(adam(), "adam", beta2=0.99)
    assert (report.verdict, report.causes) == ("fail", [])


@pytest.mark.parametrize(("name", "theirs"), [("ascent", "SGD"), ("adagrad", "Adagrad"), ("adam", "Adam")])
def test_pytorchs_optimizers_pass(name, theirs):
    torch = pytest.importorskip("torch")
    p = torch.zeros(48)
    optimizer = getattr(torch.optim, theirs)([p], lr=0.01)

    def step(eta, gradient):
        p.grad = torch.tensor(gradient).float()
        optimizer.step()
        return p

    refvae.verify_update(step, name, 0.01, objective="loss").require()


def with_optax(optimizer):
    states = []

    def step(eta, gradient):
        eta, gradient = eta.astype("f4"), gradient.astype("f4")
        move, state = optimizer.update(gradient, states.pop() if states else optimizer.init(eta), eta)
        states.append(state)
        return eta + move

    return step


def test_optaxs_optimizers():
    optax = pytest.importorskip("optax")

    def report(optimizer, name, **settings):
        return refvae.verify_update(with_optax(optimizer), name, 0.01, objective="loss", **settings)

    report(optax.sgd(0.01), "sgd").require()
    report(optax.adagrad(0.01), "adagrad").require()
    report(optax.adam(0.01, b2=0.9999), "adam", beta2=0.9999).require()
    decayed = report(optax.adamw(0.01), "adam")
    assert decayed.causes == ["weight-decay"]
    assert "0.0001" in str(decayed)
    report(optax.adam(0.01, eps=3.125e-4), "adam").require()
    assert "1e-07" in str(report(optax.adam(0.01, eps=1e-7), "adam"))
