"""refvae against JAX and PyTorch, as the table of notes/speed.md: python -m tests.bench.speed [WORD ...]

The contestants take turns, after a first call that compiles; their results have to agree; the ratio is the median
over the turns of the fastest peer's time to refvae's. Only rows that contain one of the words are run.
"""

import subprocess
import sys
import time
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_info

import refvae
from refvae.layout import Matrix
from tests.bench import peers

TURNS = 5
MODELS = {
    "784-500-20": (784, 20, (500,)),
    "64-32-4": (64, 4, (32,)),
    "560-200-10 Gaussian": (560, 10, (200,), "tanh", "gaussian"),
    "1024-1024-512-256-32": (1024, 32, (1024, 512, 256)),
}


class Race(NamedTuple):
    calls: dict  # by contestant, refvae first
    tolerance: float  # on the root mean square difference, as a share of the result's
    flops: float = 0  # in refvae's matrix products
    dtype: str = "float64"
    turns: int = TURNS


def setting(name, rows=2000):
    """The model, η, data, and the multiply-adds of one row's pass through the encoder and through the decoder."""
    model, rng = refvae.mlp_vae(*MODELS[name]), np.random.default_rng(0)
    data = rng.random((rows, model.data_dim))
    sides = model.encoder.blocks.values(), model.decoder.blocks.values()
    sizes = [sum(2 * np.prod(block.shape) for block in side if isinstance(block, Matrix)) for side in sides]
    return model, model.init(rng), (data < 0.2).astype(float) if model.likelihood.discrete else data, *sizes


def ascend(name):
    model, eta, data, encoder, decoder = setting(name)
    steps, rng = int(min(2e9 / eta.size, 5000)), np.random.default_rng(1)
    draws, rates = (
        (rng.integers(len(data), size=steps), rng.normal(size=(steps, model.latent_dim))),
        np.full(steps, 1e-5),
    )
    calls = {
        "refvae": lambda: refvae.ascend(model, data, eta, rates, draws=draws).eta[-1],
        "JAX": peers.jax_ascend(model.unpack(eta), data, *draws, rates),
        "PyTorch": peers.torch_train(model.unpack(eta), data, *draws, partial(torch.optim.SGD, lr=1e-5)),
    }
    return Race(calls, 1e-11, steps * (2 * encoder + 3 * decoder))


def moments(name):
    model, eta, data, encoder, decoder = setting(name)
    indices, eps = np.arange(1024), np.random.default_rng(1).normal(size=(1024, model.latent_dim))
    calls = {
        "refvae": lambda: refvae.gradient_moments(model, eta, data, (indices, eps)).variance,
        "JAX": peers.jax_variance(model.unpack(eta), data[indices], eps),
    }
    return Race(calls, 1e-11, 1024 * (3 * encoder + 4 * decoder), turns=1 if eta.size > 1e6 else 3)


def fit(dtype, name):
    model, eta, data, encoder, decoder = setting(name)
    steps, rng = int(min(3e8 / eta.size, 2000)), np.random.default_rng(1)
    draws = rng.integers(len(data), size=(steps, 100)), rng.normal(size=(steps, 100, model.latent_dim))
    options = {"estimator": "analytic-kl", "rate": 1e-4, "schedule": "constant", "warmup": 0, "weight_decay": 0}
    calls = {
        "refvae": lambda: refvae.fit(model, data, 100 * steps, 100, dtype, **options, eta0=eta, draws=draws).eta,
        "JAX": peers.jax_adam(model.unpack(eta), data, *draws, 1e-4, dtype),
        "PyTorch": peers.torch_train(model.unpack(eta), data, *draws, partial(torch.optim.Adam, lr=1e-4), dtype, True),
    }
    return Race(calls, 1e-10 if dtype == "float64" else 1e-3, 100 * steps * (2 * encoder + 3 * decoder), dtype)


def evidence(name):
    model, eta, data, _, decoder = setting(name, 10)
    calls = {
        "refvae": lambda: refvae.log_evidence(model, eta, data, 5000).value,
        "JAX": peers.jax_evidence(model.unpack(eta), data, 5000),
        "PyTorch": peers.torch_evidence(model.unpack(eta), data, 5000),
    }
    return Race(calls, 0.02, 50_000 * decoder)  # each has its own draws


def first_gradient():
    def run(code):
        return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    return Race({name: partial(run, code) for name, code in peers.FIRST_GRADIENT.items()}, 0)


def many_models():
    """JAX is left out: it compiles for every shape, and takes minutes."""
    rng, jobs, rates = np.random.default_rng(0), [], np.full(20, 1e-3)
    for D, K, H, depth in rng.integers([2, 1, 2, 0], [30, 6, 20, 3], (200, 4)):
        model = refvae.mlp_vae(D, K, [H] * depth)
        jobs.append(
            (model, model.init(rng), rng.random((5, D)).round(), (rng.integers(5, size=20), rng.normal(size=(20, K))))
        )
    sgd = partial(torch.optim.SGD, lr=1e-3)
    calls = {
        "refvae": lambda m, eta, x, draws: refvae.ascend(m, x, eta, rates, draws=draws).eta[-1],
        "PyTorch": lambda m, eta, x, draws: peers.torch_train(m.unpack(eta), x, *draws, sgd)(),
    }
    return Race(
        {name: lambda one=one: np.concatenate([one(*job) for job in jobs]) for name, one in calls.items()},
        1e-11,
        turns=3,
    )


def checker():
    model = refvae.mlp_vae(6, 2, (4,))
    eta, x, eps = model.init(0), np.array([1.0, 0, 1, 1, 0, 0]), np.array([0.3, -1.1])
    value, gradient = (lambda eta, i=i: refvae.estimate(model, eta, x, eps)[i] for i in (0, 1))
    p, inputs = peers.to_torch(model.unpack(eta)), (torch.tensor(x), torch.tensor(eps))
    calls = {
        "refvae": lambda: float(bool(refvae.check_gradient(value, gradient, eta))),
        "PyTorch": lambda: torch.autograd.gradcheck(
            lambda *b: peers.torch_h(dict(zip(p, b, strict=True)), *inputs), [*p.values()]
        ),
    }
    return Race(calls, 0)


def timed(call):
    time.sleep(0.15)  # the last contestant's threads stop spinning
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def product_rate(dtype):
    """Floating-point operations a second in a large matrix product."""
    a = np.ones((1500, 1500), dtype)
    return 2 * 1500**3 / min(timed(lambda: a @ a) for _ in range(3))


def report(label, race):
    tracemalloc.start()
    ours, peak = race.calls["refvae"](), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    first = {}
    for name in list(race.calls)[1:]:
        start = time.perf_counter()
        difference = np.linalg.norm(race.calls[name]() - ours) / np.linalg.norm(ours)
        assert difference <= race.tolerance, f"{label}: {name} differs by {difference:.1e}"
        first[name] = time.perf_counter() - start
    running = ["refvae", *(name for name in first if first[name] < max(3 * min(first.values()), 1))]
    turns = [{name: timed(race.calls[name]) for name in running} for _ in range(race.turns)]
    times = first | {name: np.median([turn[name] for turn in turns]) for name in running}
    best = min(running[1:], key=times.get)
    ratio = np.median([turn[best] / turn["refvae"] for turn in turns])
    share = f"{race.flops / times['refvae'] / product_rate(race.dtype):.0%}" if race.flops else ""
    cells = [f"{times[name]:.3g}" if name in times else "" for name in ("refvae", "JAX", "PyTorch")]
    memory = f"{peak / 1e6:.0f}" if race.flops else ""
    print("|", " | ".join([label, *cells, f"**{ratio:.2f}**", memory, share]), "|", flush=True)


if __name__ == "__main__":
    works = {"`ascend`": ascend, "`gradient_moments`": moments, "`log_evidence`": evidence}
    works |= {f"`fit` {dtype}": partial(fit, dtype) for dtype in ("float32", "float64")}
    races = {f"{work}, {name}": partial(make, name) for name in MODELS for work, make in works.items()}
    races |= {"A new process to a first gradient": first_gradient, "200 generated models, 20 steps each": many_models}
    races |= {"`check_gradient` against `gradcheck`, 6-4-2": checker}
    print({(pool["internal_api"], pool.get("architecture"), pool["num_threads"]) for pool in threadpool_info()})
    print("| Work | refvae, s | JAX, s | PyTorch, s | Ratio | Peak, MB | Share of product rate |\n" + "|---" * 7 + "|")
    for label, make in races.items():
        if any(word in label for word in sys.argv[1:] or [""]):
            report(label, make())
