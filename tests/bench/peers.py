"""The same work in JAX and PyTorch, written for speed. Each function returns a call that does it, ready to time.

Every peer is a Bernoulli or Gaussian-head MLP VAE with tanh units, on refvae's parameters and draws.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

jax.config.update("jax_enable_x64", True)
LOG_2PI = math.log(2 * math.pi)


def log_weights(xp, linear, softplus, p, x, eps, analytic=False):
    """h for each draw, in the array library `xp`."""

    def trunk(side, a):
        for i in range(sum(name.startswith(f"{side}.hidden") for name in p) // 2):
            a = xp.tanh(layer(f"{side}.hidden{i}", a))
        return a

    def layer(name, a):
        return linear(a, p[f"{name}.weight"], p[f"{name}.bias"])

    a = trunk("encoder", x)
    mean, log_var = layer("encoder.mean", a), layer("encoder.log_var", a)
    z = mean + xp.exp(log_var / 2) * eps
    a = trunk("decoder", z)
    if "decoder.logits.bias" in p:
        logits = layer("decoder.logits", a)
        log_d = x * logits - softplus(logits)
    else:
        spread = layer("decoder.log_var", a)
        log_d = -((x - layer("decoder.mean", a)) ** 2 * xp.exp(-spread) + spread + LOG_2PI) / 2
    kl = mean**2 + xp.exp(log_var) - 1 - log_var if analytic else z**2 - eps**2 - log_var
    return log_d.sum(-1) - kl.sum(-1) / 2


# JAX is given its weights as (in, out), in which it is up to twice as fast.
jax_h = partial(log_weights, jnp, lambda a, weight, bias: a @ weight + bias, jax.nn.softplus)
torch_h = partial(log_weights, torch, torch.nn.functional.linear, partial(torch.nn.functional.softplus, threshold=40))


def to_jax(params, dtype="float64"):
    return {name: jnp.array(block.T, dtype) for name, block in params.items()}


def flat(params, like):
    """A peer's parameters as refvae's vector."""
    blocks = (p.detach().numpy() if torch.is_tensor(p) else np.asarray(p).T for p in map(params.get, like))
    return np.concatenate([block.ravel() for block in blocks])


def to_torch(params, dtype="float64"):
    return {name: torch.tensor(block.astype(dtype), requires_grad=True) for name, block in params.items()}


def jax_ascend(params, data, indices, eps, rates):
    @jax.jit
    def run(p, data, draws):
        def step(p, draw):
            h, G = jax.value_and_grad(jax_h)(p, data[draw[0]], draw[1])
            return jax.tree.map(lambda p, g: p + draw[2] * g, p, G), h

        return jax.lax.scan(step, p, draws)[0]

    arguments = jax.device_put((to_jax(params), data, (indices, eps, rates)))
    return lambda: flat(run(*arguments), params)


def torch_train(params, data, indices, eps, optimizer, dtype="float64", analytic=False):
    data, eps = torch.tensor(data.astype(dtype)), torch.tensor(eps.astype(dtype))

    def run():
        p = to_torch(params, dtype)
        steps = optimizer(p.values(), maximize=True, fused=True)
        for rows, noise in zip(torch.tensor(indices), eps, strict=True):
            steps.zero_grad()
            torch_h(p, data[rows], noise, analytic).mean().backward()
            steps.step()
        return flat(p, params)

    return run


def jax_adam(params, data, indices, eps, rate, dtype):
    @partial(jax.jit, donate_argnums=0)
    def step(state, data, rows, eps, first, second):
        p, m, v = state
        G = jax.grad(lambda p: jax_h(p, data[rows], eps, analytic=True).mean())(p)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, G)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, G)
        return jax.tree.map(lambda p, m, v: p + first * m / (jnp.sqrt(v) * second + 1e-8), p, m, v), m, v

    data, eps = jnp.array(data, dtype), eps.astype(dtype)

    def run():
        p = to_jax(params, dtype)
        state = p, jax.tree.map(jnp.zeros_like, p), jax.tree.map(jnp.zeros_like, p)
        for t, (rows, noise) in enumerate(zip(indices, eps, strict=True), 1):
            state = step(state, data, rows, noise, rate / (1 - 0.9**t), (1 - 0.999**t) ** -0.5)
        return flat(state[0], params)

    return run


def jax_variance(params, x, eps, chunk=16):
    """vmap(grad) on a few draws at a time: all 1,024 at once would take 6.7 GB and be slower."""

    @jax.jit
    def run(p, x, eps):
        def add(sums, draws):
            G = jax.vmap(jax.grad(jax_h), (None, 0, 0))(p, *draws)
            return jax.tree.map(lambda s, g: s + jnp.stack([g.sum(0), (g * g).sum(0)]), sums, G), None

        zeros = jax.tree.map(lambda block: jnp.zeros((2, *block.shape)), p)
        sums = jax.lax.scan(add, zeros, [a.reshape(-1, chunk, a.shape[-1]) for a in (x, eps)])[0]
        return jax.tree.map(lambda s: (s[1] - s[0] ** 2 / len(x)) / (len(x) - 1), sums)

    arguments = jax.device_put((to_jax(params), x, eps))
    return lambda: flat(run(*arguments), params)


def jax_evidence(params, data, draws):
    @jax.jit
    def one(p, x, key):
        eps = jax.random.normal(key, (draws, len(p["encoder.mean.bias"])))
        return jax.nn.logsumexp(jax_h(p, x, eps)) - math.log(draws)

    p, keys = to_jax(params), jax.random.split(jax.random.key(0), len(data))
    return lambda: np.mean([one(p, x, key) for x, key in zip(data, keys, strict=True)])


def torch_evidence(params, data, draws):
    p = to_torch(params)

    @torch.no_grad()
    def one(x):
        eps = torch.randn(draws, len(p["encoder.mean.bias"]), dtype=torch.float64)
        return torch.cat([torch_h(p, x, part) for part in eps.split(500)]).logsumexp(0) - math.log(draws)

    return lambda: np.mean([one(x) for x in torch.tensor(data)])


FIRST_GRADIENT = {
    "refvae": """
import numpy as np, refvae
model = refvae.mlp_vae(784, 20)
print(refvae.estimate(model, model.init(0), np.ones(784), np.ones(20))[1].size)""",
    "JAX": """
import numpy as np, jax, jax.numpy as jnp
rng = np.random.default_rng(0)
p = [(0.03 * rng.normal(size=s), np.zeros(s[1])) for s in [(784, 500), (500, 40), (20, 500), (500, 784)]]
def h(p, x, eps):
    mean, log_var = jnp.split(jnp.tanh(x @ p[0][0] + p[0][1]) @ p[1][0] + p[1][1], 2)
    z = mean + jnp.exp(log_var / 2) * eps
    logits = jnp.tanh(z @ p[2][0] + p[2][1]) @ p[3][0] + p[3][1]
    return (x * logits - jax.nn.softplus(logits)).sum() - (z**2 - eps**2 - log_var).sum() / 2
print(sum(np.asarray(g).size for g in jax.tree.leaves(jax.jit(jax.grad(h))(p, np.ones(784), np.ones(20)))))""",
    "PyTorch": """
import torch
p = torch.nn.ModuleList(torch.nn.Linear(*s) for s in [(784, 500), (500, 40), (20, 500), (500, 784)])
x, eps = torch.ones(784), torch.ones(20)
mean, log_var = p[1](p[0](x).tanh()).chunk(2)
z = mean + (log_var / 2).exp() * eps
logits = p[3](p[2](z).tanh())
((x * logits - torch.nn.functional.softplus(logits)).sum() - (z**2 - eps**2 - log_var).sum() / 2).backward()
print(sum(block.grad.numel() for block in p.parameters()))""",
}
