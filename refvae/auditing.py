"""`audit`: record the user's own step in their framework, and judge the recording."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refvae.errors import InputError
from refvae.judging.judge import judge
from refvae.judging.measurements import Declared, Gap
from refvae.judging.report import VaeReport, cannot_tell
from refvae.measuring.gaps import attempt
from refvae.measuring.step.measure import measure
from refvae.recording.graph import Recording
from refvae.recording.replay import NotReplayable
from refvae.support.inputs import choose, kl_weight, positive


def declared(beta: float | None, decoder_variance: float | None, estimator: str | None, strict: bool) -> Declared:
    """What the user says that they meant, checked."""
    beta = 1.0 if beta is None else kl_weight(beta.item() if hasattr(beta, "item") else beta)
    if decoder_variance is not None:
        decoder_variance = positive("decoder_variance", decoder_variance)
    is_bound = estimator is not None and choose("estimator", estimator, {"iwae": True, "dreg": True})
    return Declared(beta, decoder_variance, is_bound, strict)


@np.errstate(all="ignore")
def judge_recording(recording: Recording, meant: Declared) -> VaeReport:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(All-NaN|Mean of empty|Degrees of freedom)", RuntimeWarning)
        report = attempt(lambda: judge(measure(recording, meant.beta), meant))
    return cannot_tell(report.reason, report.detail) if isinstance(report, Gap) else report


def _is_jax(args: Sequence[Any]) -> bool:
    """Whether the first argument holds JAX's parameters. A tree of NumPy arrays counts, as it does for jax.grad."""
    jax = sys.modules.get("jax")
    if jax is None or not args:
        return False
    leaves = jax.tree.leaves(args[0])
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return True
    has_jax_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args[1:]))
    is_numpy_tree = bool(leaves) and all(isinstance(leaf, np.ndarray) for leaf in leaves) and leaves[0] is not args[0]
    return has_jax_arrays or is_numpy_tree or "torch" not in sys.modules


def audit(
    loss: Callable[..., Any],
    *args: Any,
    beta: float | None = None,
    decoder_variance: float | None = None,
    strict: bool = False,
    estimator: str | None = None,
) -> VaeReport:
    """Run `loss(*args)` once, and judge its sample, its KL, its likelihood and their balance.

    PyTorch: any arguments, or none. JAX: the first argument holds the parameters, as for `jax.grad`.
    `beta` declares a KL weight, `decoder_variance` a squared error's variance, and `estimator="iwae"` that the
    importance-weighted bound is meant. `strict` makes failures of a missing constant and of limits of range.
    """
    if not callable(loss):
        raise InputError("audit takes the function that runs your model and returns the loss, and then its arguments")
    meant = declared(beta, decoder_variance, estimator, strict)
    if _is_jax(args):
        from refvae.recording.jax.recorder import record
    elif "torch" in sys.modules:
        from refvae.recording.torch.watch import record
    else:
        raise InputError("audit runs PyTorch code, or JAX code with its parameters as the first argument")
    try:
        recording = record(loss, args)
    except NotReplayable as reason:
        return cannot_tell("not-replayable", str(reason))
    return judge_recording(recording, meant)
