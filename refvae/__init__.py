"""The variational autoencoder in NumPy, every gradient derived by hand."""

from refvae import exact
from refvae.data import load_data, open_data
from refvae.errors import InputError, NumericalError, RefvaeError
from refvae.estimators import estimate
from refvae.evaluation import elbo, elbo_terms, log_evidence
from refvae.latents import active_latents, decode, encode, sample
from refvae.mlp import mlp, mlp_vae
from refvae.model import Model
from refvae.moments import gradient_moments
from refvae.oracle import oracle
from refvae.training.ascend import ascend
from refvae.training.fit import fit, resume
from refvae.training.run import load_run, save_run
from refvae.training.storage import load_trace, save_trace

__version__ = "0.1.0"
