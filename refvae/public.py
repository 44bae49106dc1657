"""Every public name. `refvae` hands them on."""

import refvae.adapters as adapters
import refvae.exact as exact
import refvae.operations as operations
from refvae.auditing import audit
from refvae.checks.gradient import check_gradient
from refvae.checks.hypotheses import check_hypotheses
from refvae.checks.kernel.verify import verify_op
from refvae.checks.piece import check_piece
from refvae.checks.unbiased import check_unbiased
from refvae.data import load_data, open_data
from refvae.errors import InputError, NumericalError, RefvaeError
from refvae.evaluation.bounds import elbo, elbo_terms, log_evidence
from refvae.evaluation.latents import active_latents, decode, encode, sample
from refvae.evaluation.moments import gradient_moments
from refvae.measuring.port.vectors import make_cases
from refvae.procedure.mlp import mlp, mlp_vae
from refvae.procedure.model import Model
from refvae.procedure.objective import estimate
from refvae.procedure.oracle import oracle
from refvae.training.ascend import ascend
from refvae.training.fit import fit, resume
from refvae.training.run import load_run, save_run
from refvae.training.storage import load_trace, save_trace
from refvae.verifying import verify, verify_noise, verify_results, verify_step, verify_update

__all__ = [
    "InputError", "Model", "NumericalError", "RefvaeError", "active_latents", "adapters", "ascend", "audit",
    "check_gradient", "check_hypotheses", "check_piece", "check_unbiased",
    "decode", "elbo", "elbo_terms", "encode", "estimate",
    "exact", "fit", "gradient_moments", "load_data", "load_run", "load_trace", "log_evidence", "make_cases", "mlp",
    "mlp_vae", "open_data", "operations", "oracle", "resume", "sample", "save_run", "save_trace", "verify",
    "verify_noise", "verify_op", "verify_results", "verify_step", "verify_update",
]  # fmt: skip
