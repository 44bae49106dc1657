"""Ways to write a step in JAX. Each is audited as it is, and again with a fault, which has to be found."""

from functools import partial

import numpy as np
import pytest

import refvae

jax = pytest.importorskip("jax")
jnp = jax.numpy
ROWS, PIXELS, LATENTS = 17, 23, 3
rng = np.random.default_rng(0)
X = jnp.array(rng.random((ROWS, PIXELS)).round(), jnp.float32)
KEY = jax.random.key(0)
SHAPES = {"mean": (PIXELS, LATENTS), "scale": (PIXELS, LATENTS), "out": (LATENTS, PIXELS)}
TREE = {
    name: {"w": jnp.array(0.1 * rng.normal(size=shape), jnp.float32), "b": jnp.zeros(shape[1])}
    for name, shape in SHAPES.items()
}


def dense(layer, a):
    return a @ layer["w"] + layer["b"]


def draw(m, v, key):
    return m + jnp.exp(v / 2) * jax.random.normal(key, m.shape)


def right_kl(m, v):
    return jnp.sum(m**2 + jnp.exp(v) - v - 1) / 2


def slipped_kl(m, v):
    return jnp.sum(m**2 + jnp.exp(v) - v / 2 - 0.5)


def bce(o, x):
    return jnp.sum(jax.nn.softplus(o) - o * x)


def plain(tree, x, key, kl=right_kl, sample=draw, error=bce):
    m, v = dense(tree["mean"], x), dense(tree["scale"], x)
    return error(dense(tree["out"], sample(m, v, key)), x) + kl(m, v)


def mapped(tree, x, key, kl):
    return jax.vmap(partial(plain, tree, kl=kl))(x, jax.random.split(key, len(x))).mean()


def scanned(tree, x, key, kl):
    return jax.lax.map(partial(plain, tree, x, kl=kl), jax.random.split(key, 2)).mean()


def in_linen(kl):
    nn = pytest.importorskip("flax.linen")

    class VAE(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3,))(x[..., None]))
            hidden = nn.Dropout(0.2, deterministic=False)(hidden).reshape(ROWS, -1)
            m, v = jnp.split(nn.Dense(2 * LATENTS)(hidden), 2, 1)
            return bce(nn.Dense(PIXELS)(draw(m, v, self.make_rng("z"))), x) + kl(m, v)

    def loss(variables, key):
        return VAE().apply(variables, X, rngs={"z": key, "dropout": jax.random.fold_in(key, 1)}, mutable=True)[0]

    return loss, VAE().init(KEY, X), KEY


def in_nnx(kl):
    nnx = pytest.importorskip("flax.nnx")

    class VAE(nnx.Module):
        def __init__(self, rngs):
            self.heads, self.out = nnx.Linear(PIXELS, 2 * LATENTS, rngs=rngs), nnx.Linear(LATENTS, PIXELS, rngs=rngs)
            self.rngs = rngs

    @nnx.jit
    def loss(vae, x):
        m, v = jnp.split(vae.heads(x), 2, 1)
        return bce(vae.out(m + jnp.exp(v / 2) * vae.rngs.normal(m.shape)), x) + kl(m, v)

    return loss, VAE(nnx.Rngs(0)), X


def in_equinox(kl):
    eqx = pytest.importorskip("equinox")
    layers = eqx.nn.MLP(PIXELS, 2 * LATENTS, 8, 1, key=KEY), eqx.nn.MLP(LATENTS, PIXELS, 8, 1, key=KEY)

    def of_a_row(layers, x, key):
        m, v = jnp.split(layers[0](x), 2)
        return bce(layers[1](draw(m, v, key)), x) + kl(m, v)

    return (
        eqx.filter_jit(lambda layers, keys: jax.vmap(partial(of_a_row, layers))(X, keys).sum()),
        layers,
        jax.random.split(KEY, ROWS),
    )


STYLES = {
    "plain": lambda kl: (partial(plain, kl=kl), TREE, X, KEY),
    "numpy arrays": lambda kl: (partial(plain, kl=kl), jax.tree.map(np.asarray, TREE), np.asarray(X), KEY),
    "jit and remat": lambda kl: (jax.jit(jax.checkpoint(partial(plain, kl=kl))), TREE, X, jax.random.PRNGKey(1)),
    "vmap": lambda kl: (partial(mapped, kl=kl), TREE, X, KEY),
    "scan": lambda kl: (partial(scanned, kl=kl), TREE, X, KEY),
    "wrapper": lambda kl: (lambda tree: plain(tree, X, jax.random.key(0), kl), TREE),
    "linen": in_linen,
    "nnx": in_nnx,
    "equinox": in_equinox,
}


@pytest.mark.parametrize("style", STYLES)
def test_styles(style):
    report = refvae.audit(*STYLES[style](right_kl))
    assert (report.verdict, report.limits) == ("pass", {}), str(report)
    report = refvae.audit(*STYLES[style](slipped_kl))
    assert (report.causes, report.file, report.line) == (
        ["kl-formula"],
        __file__,
        slipped_kl.__code__.co_firstlineno + 1,
    )


@pytest.mark.parametrize(
    ("elbo", "options"), [("Trace_ELBO", {}), ("TraceMeanField_ELBO", {}), ("Trace_ELBO", {"num_particles": 2})]
)
def test_numpyro(elbo, options):
    numpyro = pytest.importorskip("numpyro")
    dist = numpyro.distributions

    def loss(tree, key, weight):
        def model():
            with numpyro.plate("rows", ROWS):
                with numpyro.handlers.scale(scale=weight):
                    z = numpyro.sample("z", dist.Normal().expand([LATENTS]).to_event(1))
                numpyro.sample("x", dist.Bernoulli(jax.nn.sigmoid(dense(tree["out"], z))).to_event(1), obs=X)

        def guide():
            with numpyro.plate("rows", ROWS), numpyro.handlers.scale(scale=weight):
                numpyro.sample("z", dist.Normal(dense(tree["mean"], X), jnp.exp(dense(tree["scale"], X))).to_event(1))

        return getattr(numpyro.infer, elbo)(**options).loss(key, {}, model, guide)

    assert refvae.audit(loss, TREE, KEY, 1.0).verdict == "pass"
    assert refvae.audit(loss, TREE, KEY, 1 / LATENTS).causes == ["kl-averaged"]


@jax.custom_vjp
def kl_with_a_wrong_slope(m, v):
    return right_kl(m, v)


kl_with_a_wrong_slope.defvjp(
    lambda m, v: (right_kl(m, v), (m, v)), lambda saved, d: (d * saved[0], d * jnp.expm1(saved[1]))
)


def by_label(o, x):
    return jnp.sum(jax.nn.logsumexp(o, 1) - jnp.take_along_axis(o, x.argmax(1)[:, None], 1)[:, 0])


@pytest.mark.parametrize(
    ("causes", "changes"),
    [
        (["noise-reused"], {"sample": lambda m, v, key: draw(m, v, jax.random.PRNGKey(0))}),
        (["noise-uniform"], {"sample": lambda m, v, key: m + jnp.exp(v / 2) * jax.random.uniform(key, m.shape)}),
        (["noise-shared"], {"sample": lambda m, v, key: jax.vmap(draw, (0, 0, None))(m, v, key)}),
        (["noise-ignored"], {"sample": lambda m, v, key: m}),
        (["sample-detached"], {"sample": lambda m, v, key: jax.lax.stop_gradient(draw(m, v, key))}),
        (["gradient-mismatch"], {"kl": kl_with_a_wrong_slope}),
        (["sigmoid-twice"], {"error": lambda o, x: bce(jax.nn.sigmoid(o), x)}),
        (["rows-mixed"], {"error": lambda o, x: jnp.sum((o[:, None] - x) ** 2)}),
        ([], {"sample": lambda m, v, key: m + jnp.exp(v / 2) * rng.normal(size=m.shape)}),
        ([], {"sample": lambda m, v, key: jax.lax.cond(X.sum() > 0, partial(draw, m, v), lambda key: m, key)}),
        ([], {"error": by_label}),
        ([], {"error": lambda o, x: jnp.linalg.norm(o - x) ** 2}),
    ],
)
def test_one_line_changed(causes, changes):
    report = refvae.audit(partial(plain, **changes), TREE, X, KEY)
    assert (report.verdict, report.causes) == ("fail" if causes else "pass", causes), str(report)


def test_it_leaves_jax_as_it_was():
    refvae.audit(plain, TREE, X, KEY)
    assert jnp.ones(1).dtype == jnp.float32


def test_a_loss_that_branches_on_its_arrays_as_grad_allows():
    def loss(tree, x, key):
        return plain(tree, x / 255 if x.max() > 1 else x, key)

    assert refvae.audit(loss, TREE, X, KEY).verdict == "pass"


def test_bad_input_and_the_users_own_exception():
    with pytest.raises(refvae.InputError, match="returned a tuple"):
        refvae.audit(lambda tree: (plain(tree, X, KEY), 1.0), TREE)
    refvae.audit(lambda tree: (plain(tree, X, KEY), {}), TREE).require()
    with pytest.raises(KeyError):
        refvae.audit(lambda tree: tree["absent"], TREE)


def test_a_mask_made_by_counting():
    def loss(tree, x, key):
        return plain(tree, x * (jnp.arange(x.shape[1]) < 5), key)

    assert refvae.audit(loss, TREE, X, KEY).verdict == "pass"


def without_jit(tree, x, key, kl):
    with jax.disable_jit():
        return plain(tree, x, key, kl)


def on_devices(tree, x, key, kl):
    def of_a_shard(x):
        return jax.lax.pmean(plain(tree, x, key, kl), "devices")

    return jax.pmap(of_a_shard, "devices")(x[None])[0]


def sharded(tree, x, key, kl):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.sharding.PartitionSpec

    def of_a_shard(tree, x, key):
        return jax.lax.psum(plain(tree, x, key, kl), "rows")

    return jax.shard_map(of_a_shard, mesh=mesh, in_specs=(spec(), spec("rows"), spec()), out_specs=spec())(tree, x, key)


def with_one_channel(tree, x, key, kl):
    m, v = dense(tree["mean"], x), dense(tree["scale"], x)
    hidden = dense(tree["out"], draw(m, v, key))[..., None]
    kernel, bias = tree["out"]["w"][:, :1, None], tree["out"]["b"][:1]
    logits = jax.lax.conv_general_dilated(hidden, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")) + bias
    return bce(logits, x[..., None]) + kl(m, v)


@pytest.mark.parametrize("loss", [without_jit, on_devices, sharded, with_one_channel])
def test_other_ways_to_run_a_step(loss):
    report = refvae.audit(partial(loss, kl=right_kl), TREE, X, KEY)
    assert report.verdict == "pass", str(report)
    with jax.disable_jit():
        assert refvae.audit(partial(loss, kl=slipped_kl), TREE, X, KEY).causes == ["kl-formula"]
