"""The test ELBO that `fit` reaches with its defaults: python -m tests.bench.defaults [SEED ...]

For the Frey faces the seed also chooses the 200 test faces.
"""

import sys

import numpy as np

import refvae


def mnist(seed):
    model = refvae.mlp_vae(784, 20)
    run = refvae.fit(model, refvae.open_data("mnist"), 10**6, rng=seed)
    return refvae.elbo(model, run.eta, refvae.open_data("mnist", split="test"))


def frey(seed):
    faces = np.random.default_rng(seed).permutation(refvae.load_data("frey"))
    model = refvae.mlp_vae(560, 10, (200,), likelihood="gaussian")
    return refvae.elbo(model, refvae.fit(model, faces[200:], 3 * 10**6, rng=seed).eta, faces[:200])


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or [0]):
        for experiment in (mnist, frey):
            score = experiment(seed)
            print(f"{experiment.__name__}, seed {seed}: {score.value:.1f} ± {score.row_stderr:.1f}", flush=True)
