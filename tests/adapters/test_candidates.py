"""VAEs in five styles, written without refvae in mind, and the few lines of glue that verify each."""

import numpy as np
import pytest

import refvae
from refvae.adapters import from_jax, from_torch

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
pyro, numpyro = pytest.importorskip("pyro"), pytest.importorskip("numpyro")
nn, F, jnp = torch.nn, torch.nn.functional, jax.numpy

MODEL = refvae.mlp_vae(11, 3, (4,), "softplus")
NAMES = {
    "encoder.hidden0": "enc.0",
    ("encoder.mean", "encoder.log_var"): "enc.2",
    "decoder.hidden0": "dec.0",
    "decoder.logits": "dec.2",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(11, 4), nn.Softplus(), nn.Linear(4, 6))
        self.dec = nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 11))


def plain_torch(net, x, noise=torch.randn_like):
    mean, log_var = net.enc(x).chunk(2, -1)
    probabilities = net.dec(mean + (log_var / 2).exp() * noise(mean)).sigmoid()
    return F.binary_cross_entropy(probabilities, x, reduction="sum") - (1 + log_var - mean**2 - log_var.exp()).sum() / 2


def with_distributions(net, x, draw="rsample"):
    mean, raw = net.enc(x).chunk(2, -1)
    q = torch.distributions.Normal(mean, F.softplus(raw) + 1e-5)
    likelihood = torch.distributions.Bernoulli(logits=net.dec(getattr(q, draw)()))
    kl = torch.distributions.kl_divergence(q, torch.distributions.Normal(0.0, 1.0))
    return (likelihood.log_prob(x).sum(-1) - kl.sum(-1)).mean()


def with_pyro(net, x):
    def generate():
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", pyro.distributions.Normal(x.new_zeros(3), 1).to_event(1))
            pyro.sample("x", pyro.distributions.Bernoulli(logits=net.dec(z)).to_event(1), obs=x)

    def guide():
        mean, log_sigma = net.enc(x).chunk(2, -1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", pyro.distributions.Normal(mean, log_sigma.exp()).to_event(1))

    return pyro.infer.Trace_ELBO().differentiable_loss(generate, guide)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("loss", "conventions"),
    [
        (plain_torch, {"objective": "loss", "reduction": "sum", "kl": "analytic"}),
        (with_distributions, {"objective": "elbo", "reduction": "mean", "scale": "softplus"}),
        (with_pyro, {"objective": "loss", "scale": "log-sigma", "kl": "sampled"}),
    ],
)
def test_pytorch_styles_pass_and_the_module_is_left_alone(loss, conventions, dtype):
    net = Net().to(dtype)
    before = [p.clone() for p in net.parameters()]
    refvae.verify(from_torch(net, loss, MODEL, NAMES), MODEL, expect=conventions).require()
    assert all(torch.equal(p, old) and p.grad is None for p, old in zip(net.parameters(), before, strict=True))


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda net, x: plain_torch(net, x, torch.rand_like), "noise-uniform"),
        (lambda net, x: plain_torch(net, x, lambda mean: torch.randn(3)), "noise-shared"),
        (lambda net, x: plain_torch(net, x, torch.zeros_like), "noise-ignored"),
        (lambda net, x: plain_torch(net, x, lambda mean: torch.empty_like(mean).normal_(0, 0.1)), "noise-scaled"),
        (lambda net, x: torch.manual_seed(0) and plain_torch(net, x), "noise-reused"),
        (lambda net, x: with_distributions(net, x, "sample"), "sample-detached"),
    ],
)
def test_wrong_draws_are_diagnosed_and_not_papered_over(loss, cause):
    assert refvae.verify(from_torch(Net(), loss, MODEL, NAMES), MODEL).causes == [cause]


def test_noise_that_the_adapter_cannot_reach_is_inconclusive():
    rng = np.random.default_rng(0)

    def loss(net, x):
        return plain_torch(net, x, lambda mean: torch.tensor(rng.normal(size=mean.shape)).float())

    assert refvae.verify(from_torch(Net(), loss, MODEL, NAMES), MODEL).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder.logits": "dec.9"}, "'dec.9' has to name one weight"),
        ({"decoder.logits": "dec.0"}, "has shape"),
        ({"decoder.out": "dec.2"}, "no decoder.out"),
    ],
)
def test_wrong_names_are_explained(change, message):
    with pytest.raises(refvae.InputError, match=message):
        from_torch(Net(), plain_torch, MODEL, NAMES | change)


TREE = {
    side: {
        index: {"kernel": np.zeros(shape, "f4"), "bias": np.zeros(shape[1], "f4")} for index, shape in layers.items()
    }
    for side, layers in {"enc": {"0": (11, 4), "2": (4, 6)}, "dec": {"0": (3, 4), "2": (4, 11)}}.items()
}


def two_layers(p, a):
    return jax.nn.softplus(a @ p["0"]["kernel"] + p["0"]["bias"]) @ p["2"]["kernel"] + p["2"]["bias"]


@jax.jit
def plain_jax(tree, x, key):
    mean, log_var = jnp.split(two_layers(tree["enc"], x), 2, -1)
    logits = two_layers(tree["dec"], mean + jnp.exp(log_var / 2) * jax.random.normal(key, mean.shape))
    return jnp.mean(
        (jax.nn.softplus(logits) - x * logits).sum(-1) + (mean**2 + jnp.exp(log_var) - 1 - log_var).sum(-1) / 2
    )


def with_numpyro(tree, x, key):
    laws = numpyro.distributions

    def generate():
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", laws.Normal(jnp.zeros(3), 1).to_event(1))
            numpyro.sample("x", laws.Bernoulli(logits=two_layers(tree["dec"], z)).to_event(1), obs=x)

    def guide():
        mean, log_sigma = jnp.split(two_layers(tree["enc"], x), 2, -1)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("z", laws.Normal(mean, jnp.exp(log_sigma)).to_event(1))

    return numpyro.infer.Trace_ELBO().loss(key, {}, generate, guide)


@pytest.mark.parametrize(("loss", "kl"), [(plain_jax, "analytic"), (with_numpyro, "sampled")])
def test_jax_styles_pass_and_keep_their_own_noise_afterwards(loss, kl):
    refvae.verify(from_jax(loss, TREE, MODEL, NAMES), MODEL, expect={"kl": kl}).require()
    tree, x = jax.tree.map(lambda leaf: leaf + 0.1, TREE), np.ones((5, 11), "f4")
    assert loss(tree, x, jax.random.PRNGKey(0)) != loss(tree, x, jax.random.PRNGKey(1))


def test_jax_noise_that_the_adapter_cannot_reach_is_inconclusive():
    def loss(tree, x, key):
        return plain_jax(tree, x, key) + jax.random.laplace(key)

    assert refvae.verify(from_jax(loss, TREE, MODEL, NAMES), MODEL).verdict == "inconclusive"


def test_a_vmap_over_keys_is_right_and_a_fixed_key_is_not():
    def by_row(tree, x, key, in_axes=0):
        keys = jax.random.split(key, len(x)) if in_axes == 0 else key
        return jax.vmap(plain_jax, (None, 0, in_axes))(tree, x, keys).mean()

    losses = by_row, lambda *args: by_row(*args, None), lambda tree, x, key: plain_jax(tree, x, jax.random.key(0))
    reports = [refvae.verify(from_jax(loss, TREE, MODEL, NAMES), MODEL) for loss in losses]
    assert [(r.verdict, r.causes) for r in reports] == [
        ("pass", []),
        ("fail", ["noise-shared"]),
        ("fail", ["noise-reused"]),
    ]


def test_a_bound_whose_draws_are_made_in_a_loop():
    def bound(net, x):
        mean, log_var = net.enc(x).chunk(2, -1)
        q, weights = torch.distributions.Normal(mean, (log_var / 2).exp()), []
        for z in (q.rsample() for _ in range(4)):
            log_d = -F.binary_cross_entropy_with_logits(net.dec(z), x, reduction="none").sum(-1)
            weights.append(log_d + (torch.distributions.Normal(0, 1).log_prob(z) - q.log_prob(z)).sum(-1))
        return torch.stack(weights).logsumexp(0).mean() - np.log(4)

    refvae.verify(from_torch(Net(), bound, MODEL, NAMES), MODEL, estimator="iwae", k=4).require()


SQUARE = refvae.mlp_vae(11, 3, (8, 8))
LAYERS = {name.removesuffix(".weight"): block.shape for name, block in SQUARE.layout.blocks.items() if block.shape[1:]}


def square_loss(layer, x, normal):
    hidden = jnp.tanh(layer("encoder.hidden1", jnp.tanh(layer("encoder.hidden0", x))))
    mean, log_var = layer("encoder.mean", hidden), layer("encoder.log_var", hidden)
    z = mean + jnp.exp(log_var / 2) * normal(mean.shape)
    logits = layer("decoder.logits", jnp.tanh(layer("decoder.hidden1", jnp.tanh(layer("decoder.hidden0", z)))))
    return (jax.nn.softplus(logits) - x * logits).sum() + (mean**2 + jnp.exp(log_var) - 1 - log_var).sum() / 2


def test_equinox_with_square_layers_and_an_imported_normal():
    from jax.random import normal

    eqx = pytest.importorskip("equinox")

    class Layers(eqx.Module):
        layers: list
        activation: object = jnp.tanh

    def loss(net, x, key):
        by_name = dict(zip(LAYERS, net.layers, strict=True))
        return square_loss(lambda name, a: jax.vmap(by_name[name])(a), x, lambda shape: normal(key, shape))

    net = Layers([eqx.nn.Linear(n, m, key=jax.random.key(0)) for m, n in LAYERS.values()])
    names = {name: f"layers.{index}" for index, name in enumerate(LAYERS)}
    refvae.verify(from_jax(loss, net, SQUARE, names), SQUARE).require()


def test_flax_nnx_holding_its_own_random_state():
    nnx = pytest.importorskip("flax.nnx")

    class Layers(nnx.Module):
        def __init__(self, rngs):
            self.rngs = rngs
            for name, (m, n) in LAYERS.items():
                setattr(self, name.replace(".", "_"), nnx.Linear(n, m, rngs=rngs))

    graph, weights, rest = nnx.split(Layers(nnx.Rngs(0)), nnx.Param, ...)

    def loss(weights, x, key):
        net = nnx.merge(graph, weights, rest, copy=True)
        return square_loss(lambda name, a: getattr(net, name.replace(".", "_"))(a), x, net.rngs.normal)

    names = {name: name.replace(".", "_") for name in LAYERS}
    refvae.verify(from_jax(loss, weights, SQUARE, names), SQUARE).require()
