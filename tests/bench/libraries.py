"""Audit the VAEs that five libraries ship: python -m tests.bench.libraries [WORD…]

    pip install --no-deps diffusers pythae scvi-tools pyod ctgan    # torchvision would replace PyTorch's CPU build
    pip install huggingface_hub safetensors regex pillow importlib_metadata requests httpx pydantic scikit-learn \
        pandas rdt anndata lightning mudata docrep ml_collections sparse xarray tensorboard rich numba

Each truth is model-labelled, from reading the library's code, and has its reason beside it.
"""

import sys
import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import refvae

ROWS = 12


class Case(NamedTuple):
    name: str
    build: object  # () -> a step without arguments
    verdict: str
    reason: str
    causes: tuple = ()
    options: dict = {}  # noqa: RUF012


def stable_diffusion_autoencoder():
    """84 million parameters."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2, latent_channels=4)


def diffusers_step(vae, x, error=F.mse_loss, latents=lambda posterior: posterior.sample()):
    posterior = vae.encode(x).latent_dist
    return error(vae.decode(latents(posterior)).sample, x) + 1e-6 * posterior.kl().mean()


def of_diffusers(**options):
    return partial(diffusers_step, stable_diffusion_autoencoder(), 2 * torch.rand(2, 3, 40, 40) - 1, **options)


def of_pythae(name, **options):
    from pythae import models

    config = next(getattr(models, each) for each in (f"{name}Config", f"{name}_Config") if hasattr(models, each))
    model = getattr(models, name)(config(input_dim=(1, 28, 28), latent_dim=10, **options))
    x = torch.rand(ROWS, 1, 28, 28)
    return lambda: model({"data": x}, dataset_size=1000).loss


def of_scvi(**options):
    from scvi.module import VAE

    module = VAE(n_input=100, n_batch=2, **options)
    counts = torch.poisson(3 * torch.rand(ROWS, 100) ** 3)
    tensors = {"X": counts, "batch": torch.randint(2, (ROWS, 1)), "labels": torch.zeros(ROWS, 1)}
    return lambda: module(tensors)[2].loss


def of_pyod(**options):
    from pyod.models.vae import VAE

    return partial(VAE(verbose=0, **options).fit, np.random.default_rng(0).normal(size=(64, 21)))


def of_ctgan(**options):
    import pandas as pd
    from ctgan import TVAE

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=70), "b": rng.gamma(2, size=70), "c": rng.choice(list("xyz"), 70)})
    return partial(TVAE(enable_gpu=False, **options).fit, table, ["c"])


SAMPLED_LIBRARY = {"use_observed_lib_size": False, "library_log_means": np.full((1, 2), 4.0)}
SAMPLED_LIBRARY["library_log_vars"] = np.full((1, 2), 0.3)
CASES = [
    Case("diffusers, squared error", of_diffusers, "pass", "a weight of 1e-6 sets the variance"),
    Case("diffusers, absolute error", partial(of_diffusers, error=F.l1_loss), "pass", "it sets the scale"),
    Case(
        "diffusers, decoding the mode",
        partial(of_diffusers, latents=lambda posterior: posterior.mode()),
        "fail",
        "`forward` does this unless it is asked to sample",
        ("noise-ignored",),
    ),
    Case("pythae VAE", partial(of_pythae, "VAE"), "pass", "half a squared error and the KL, both summed"),
    Case("pythae VAE, bce", partial(of_pythae, "VAE", reconstruction_loss="bce"), "pass", "both are summed"),
    Case(
        "pythae BetaVAE", partial(of_pythae, "BetaVAE", reconstruction_loss="bce", beta=4), "pass", "", (), {"beta": 4}
    ),
    Case("pythae DisentangledBetaVAE", partial(of_pythae, "DisentangledBetaVAE", beta=30), "pass", "a capacity"),
    Case("pythae IWAE", partial(of_pythae, "IWAE", number_samples=5), "pass", "the surrogate, its weights detached"),
    Case("pythae MIWAE", partial(of_pythae, "MIWAE"), "pass", "the mean of several such surrogates"),
    Case("pythae INFOVAE_MMD", partial(of_pythae, "INFOVAE_MMD", alpha=0.3), "pass", "the MMD is a further term"),
    Case("pythae BetaTCVAE", partial(of_pythae, "BetaTCVAE", beta=6), "pass", "the TC is a further term"),
    Case("pythae VAMP", partial(of_pythae, "VAMP"), "inconclusive", "a VampPrior"),
    Case("pythae VAE_IAF", partial(of_pythae, "VAE_IAF"), "inconclusive", "a flow"),
    Case("pythae VAE_LinNF", partial(of_pythae, "VAE_LinNF"), "inconclusive", "a flow"),
    Case("pythae SVAE", partial(of_pythae, "SVAE"), "inconclusive", "latents on a sphere"),
    Case("pythae VQVAE", partial(of_pythae, "VQVAE"), "inconclusive", "no sample and no KL"),
    Case("pythae WAE_MMD", partial(of_pythae, "WAE_MMD"), "inconclusive", "no sample and no KL"),
    Case("scvi-tools, zinb", of_scvi, "pass", "a zero-inflated negative binomial and the KL, both summed"),
    Case("scvi-tools, nb", partial(of_scvi, gene_likelihood="nb"), "pass", "both are summed"),
    Case("scvi-tools, poisson", partial(of_scvi, gene_likelihood="poisson"), "pass", "both are summed"),
    Case(
        "scvi-tools, sampled library size",
        partial(of_scvi, gene_likelihood="nb", **SAMPLED_LIBRARY),
        "pass",
        "a second group of latents, with a prior for each batch",
    ),
    Case("pyod", of_pyod, "fail", "the KL is clamped to [0, capacity], and the capacity is 0", ("kl-weighted",)),
    Case(
        "pyod, no capacity",
        partial(of_pyod, capacity=np.inf),
        "fail",
        "the squared error is averaged over the columns",
        ("likelihood-averaged",),
    ),
    Case("ctgan TVAE", of_ctgan, "pass", "its loss_factor of 2 is a β of ½", (), {"beta": 0.5}),
]


def main(words):
    warnings.simplefilter("ignore")
    right = 0
    cases = [case for case in CASES if all(word in case.name for word in words)]
    for case in cases:
        torch.manual_seed(0)
        step = case.build()
        start = time.perf_counter()
        report = refvae.audit(step, **case.options)
        is_right = (report.verdict, tuple(report.causes)) == (case.verdict, case.causes)
        right += is_right
        print(f"{case.name:<36}{report.verdict:<14}{', '.join(report.causes):<22}{time.perf_counter() - start:.2f} s")
        if words or not is_right:
            print(f"The truth is {case.verdict}: {case.reason}.\n{report}\n")
    print(f"{right} of {len(cases)} are right")


if __name__ == "__main__":
    main(sys.argv[1:])
