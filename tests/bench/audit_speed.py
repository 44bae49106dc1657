"""An audit's time and memory beside one training step's: python -m tests.bench.audit_speed [WORD…]

The rows for diffusers need it installed, as tests/bench/libraries.py says. Each measurement has a process of its
own, so that the peak memory is its alone, and the first audit pays for all that is loaded or compiled.
"""

import json
import resource
import statistics
import subprocess
import sys
import time

import refvae


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def torch_steps(model, loss):
    import torch

    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def train():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return train, lambda: refvae.audit(loss).require()


def small_torch(rows):
    import torch
    from torch import nn

    encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
    decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))
    x = torch.randint(256, (rows, 784)) / 255

    def loss():
        z, kl = gaussian_sample_and_kl(encoder(x))
        return nn.functional.binary_cross_entropy_with_logits(decoder(z), x, reduction="sum") + kl

    return torch_steps(nn.ModuleList([encoder, decoder]), loss)


def small_jax(rows):
    import jax
    import jax.numpy as jnp
    import numpy as np

    rng = np.random.default_rng(0)
    shapes = [(784, 400), (400, 40), (20, 400), (400, 784)]
    weights = [jnp.asarray(0.05 * rng.normal(size=shape), "f4") for shape in shapes]
    arguments = weights, jnp.asarray(rng.integers(256, size=(rows, 784)) / 255, "f4"), jax.random.key(0)

    def loss(w, x, key):
        mean, log_var = jnp.split(jax.nn.relu(x @ w[0]) @ w[1], 2, 1)
        logits = jax.nn.relu((mean + jnp.exp(log_var / 2) * jax.random.normal(key, mean.shape)) @ w[2]) @ w[3]
        error = jnp.sum(jax.nn.softplus(logits) - x * logits)
        return error + jnp.sum(mean**2 + jnp.exp(log_var) - log_var - 1) / 2

    gradient = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready(gradient(*arguments)), lambda: refvae.audit(loss, *arguments).require()


def gaussian_sample_and_kl(heads):
    import torch

    mean, log_var = heads.chunk(2, 1)
    return mean + (log_var / 2).exp() * torch.randn_like(mean), (mean**2 + log_var.exp() - log_var - 1).sum() / 2


def sentences(rows, length=40, words=30_000):
    import torch
    from torch import nn

    embed, encoder, out = nn.Embedding(words, 64), nn.Linear(64, 32), nn.Linear(128, words)
    decoder = nn.GRU(64 + 16, 128, batch_first=True)
    x = torch.randint(words, (rows, length + 1))

    def loss():
        z, kl = gaussian_sample_and_kl(encoder(embed(x).mean(1)))
        hidden, _ = decoder(torch.cat([embed(x[:, :-1]), z[:, None].expand(-1, length, -1)], 2))
        return nn.functional.cross_entropy(out(hidden).flatten(0, 1), x[:, 1:].flatten(), reduction="sum") + kl

    return torch_steps(nn.ModuleList([embed, encoder, decoder, out]), loss)


def pictures(rows, side=512):
    import torch
    from torch import nn

    encoder = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 8, 2, 2))
    decoder = nn.Sequential(nn.ConvTranspose2d(4, 16, 2, 2), nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 4))
    x = torch.rand(rows, 3, side, side)

    def loss():
        z, kl = gaussian_sample_and_kl(encoder(x))
        return nn.functional.binary_cross_entropy_with_logits(decoder(z), x, reduction="sum") + kl

    return torch_steps(nn.ModuleList([encoder, decoder]), loss)


def diffusers(rows, side=64):
    import torch

    from tests.bench.libraries import diffusers_step, stable_diffusion_autoencoder

    vae, x = stable_diffusion_autoencoder(), 2 * torch.rand(rows, 3, side, side) - 1
    return torch_steps(vae, lambda: diffusers_step(vae, x))


WORK = {
    "PyTorch 784-400-20, 128 rows": lambda: small_torch(128),
    "PyTorch 784-400-20, 1,280 rows": lambda: small_torch(1280),
    "JAX 784-400-20, 128 rows": lambda: small_jax(128),
    "JAX 784-400-20, 1,280 rows": lambda: small_jax(1280),
    "30,000 words, 16 sentences of 40": lambda: sentences(16),
    "30,000 words, 64 sentences of 40": lambda: sentences(64),
    "A shallow network, 8 images of 512 × 512": lambda: pictures(8),
    "A shallow network, 32 images of 512 × 512": lambda: pictures(32),
    "diffusers, 1 image of 64 × 64": lambda: diffusers(1),
    "diffusers, 10 images of 64 × 64": lambda: diffusers(10),
    "diffusers, 1 image of 256 × 256": lambda: diffusers(1, 256),
}


def measure(name, which):
    function = WORK[name]()[which]
    first, *later = (timed(function) for _ in range(4))
    return first, statistics.median(later), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_new_process(name, which):
    command = [sys.executable, "-m", "tests.bench.audit_speed", "--measure", name, str(which)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(words):
    print("| Work | Step, s | Audit, s | Audit / step | First step, s | First audit, s | Step, MB | Audit, MB |")
    print("|---|---|---|---|---|---|---|---|")
    for name in WORK:
        if all(word in name for word in words):
            (first_step, step, step_peak), (first, audit, peak) = (in_a_new_process(name, which) for which in (0, 1))
            times = f"{step:.3g} | {audit:.3g} | **{audit / step:.2f}** | {first_step:.3g} | {first:.3g}"
            print(f"| {name} | {times} | {step_peak:,.0f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
    else:
        main(sys.argv[1:])
