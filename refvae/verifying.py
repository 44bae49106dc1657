"""The checks of a port: each measures what it is given, and hands the measurements to the one judge."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from refvae.errors import InputError
from refvae.judging.catalogue import UNLISTED
from refvae.judging.judge import judge
from refvae.judging.measurements import Declared, Gap, Measurements, Sizes
from refvae.judging.port import expectations
from refvae.judging.report import VaeReport, cannot_tell, write_report
from refvae.judging.sample import judge_noise
from refvae.judging.statements import Convention, Doubt, Fault, Statement, Summary
from refvae.judging.update import judge_update
from refvae.layout import Array, Arrays, Seed
from refvae.measuring.gaps import attempt
from refvae.measuring.noise import measure_noise
from refvae.measuring.port.arrays import measure_arrays, recorded_model
from refvae.measuring.port.candidate import Adapted, Candidate
from refvae.measuring.port.cases import Case, case_shape
from refvae.measuring.port.describe import fixed_variance
from refvae.measuring.port.evidence import VALUE
from refvae.measuring.port.function import measure_function
from refvae.measuring.port.precision import HALF_BITS, any_fits_in, precision_of
from refvae.measuring.port.results import ResultsFile
from refvae.measuring.update.walk import measure_optimizer
from refvae.procedure.arguments import checked_x
from refvae.procedure.estimators import estimator_for
from refvae.procedure.model import Model
from refvae.procedure.wiring import mean_activation
from refvae.special import sigmoid
from refvae.support.arrays import Unusable, as_numbers
from refvae.support.inputs import choose, generator, kl_weight, require_entries

Expect = Mapping[str, Any] | str | None
SHAPE_ERRORS = (ValueError, RuntimeError, TypeError, AssertionError)  # of NumPy, PyTorch, JAX and the code's own checks
ENOUGH_DRAWS = 1000  # for `verify_noise` to pass


def _declared(model: Model, estimator: str, beta: float, expect: Expect, strict: bool) -> Declared:
    conventions = expectations(expect, estimator, mean_activation(model.decoder))
    return Declared(kl_weight(beta), fixed_variance(model), estimator_for(model, estimator).bound, strict, conventions)


@np.errstate(all="ignore")
def _judged(measure: Callable[[], Iterable[Measurements]], declared: Declared) -> VaeReport:
    report = attempt(lambda: judge(measure(), declared))
    return cannot_tell(report.reason, report.detail) if isinstance(report, Gap) else report


def verify(
    candidate: Candidate,
    model: Model,
    *,
    estimator: str = "pathwise",
    beta: float = 1.0,
    expect: Expect = None,
    strict: bool = False,
    batch_size: int | None = None,
    k: int | None = None,
    rng: Seed = 0,
) -> VaeReport:
    """Compare candidate(params, x (B, D), eps (B, K)) → (value, gradients by name) with the reference.

    `estimator="iwae"` declares the bound, and eps is then (k, B, K); `beta` declares a KL weight. `expect` pins
    conventions: "specified", or a dict like `report.conventions`. `strict` makes limits of range failures.
    A candidate with a parameter `weights` (B,) is given a weight for each row's term.
    """
    if not callable(candidate) or not isinstance(model, Model):
        raise InputError("verify takes a function candidate(params, x, eps), and then a refvae model")
    shape = case_shape(model, estimator, batch_size, k)
    declared = _declared(model, estimator, beta, expect, strict)
    try:
        with candidate.undisturbed() if isinstance(candidate, Adapted) else nullcontext():
            return _judged(
                lambda: measure_function(candidate, model, shape, estimator, declared.beta, generator(rng)), declared
            )
    except Unusable as complaint:
        may_need_its_batch_size = batch_size is None and isinstance(complaint.__cause__, SHAPE_ERRORS)
        if may_need_its_batch_size or isinstance(candidate, Adapted):  # it was not written for our cases
            return cannot_tell("cannot-call", str(complaint))
        return write_report({"candidate": [Fault(UNLISTED, str(complaint))]})


def verify_results(
    cases: Any, results: Any, *, beta: float = 1.0, expect: Expect = None, strict: bool = False
) -> VaeReport:
    """The diagnosis of `verify`, and the first stage that differs, from the two files' JSON objects."""
    file = ResultsFile(cases, results, kl_weight(beta))
    return _judged(file.measure, _declared(file.evidence.model, file.evidence.estimator, beta, expect, strict))


def _by_row(name: str, value: Any, like: Array) -> Array:
    """An array of the shape of `like`, or a flattening of it, as (B, n)."""
    array = as_numbers(name, value)
    is_flattened = array.ndim != like.ndim and array.size == like.size and array.shape[:1] == like.shape[:1]
    if array.shape != like.shape and not is_flattened:
        raise InputError(f"{name} has shape {array.shape}; it has to match {like.shape}")
    require_entries(name, array, np.isfinite, "finite")
    return array.reshape(len(like), -1)


@np.errstate(all="ignore")
def _as_logits(params: Arrays, gradients: Arrays) -> None:
    """Replace the probabilities, and the gradient in them, by logits. One that has rounded to 0 or 1 gets ±20."""
    p = params.pop("probs")
    require_entries("probs", p, lambda p: (p >= 0) & (p <= 1), "between 0 and 1")
    params["logits"] = np.nan_to_num(np.log(p) - np.log1p(-p), posinf=20, neginf=-20)
    gradients["logits"] = gradients.pop("probs") * p * sigmoid(-params["logits"])


def verify_step(
    *,
    x: Any,
    mean: Any,
    log_var: Any,
    z: Any,
    loss: Any,
    grads: Mapping[str, Any],
    logits: Any = None,
    probs: Any = None,
    eps: Any = None,
    x_mean: Any = None,
    x_log_var: Any = None,
    decoder_variance: float | None = None,
    beta: float = 1.0,
    expect: Expect = None,
    strict: bool = False,
) -> VaeReport:
    """Check one step of a VAE with a diagonal Gaussian posterior and a standard prior. The batch axis is first.

    `grads` holds the loss's total derivative in "mean", "log_var", "z" and "logits". In place of `logits`, in
    `grads` too, give `probs`; or, for a Gaussian decoder, `x_mean` with `x_log_var` or a fixed `decoder_variance`.
    """
    given = {"logits": logits, "probs": probs, "x_mean": x_mean, "x_log_var": x_log_var}
    outputs = {name: array for name, array in given.items() if array is not None}
    described = [*outputs, *["decoder_variance"] * (decoder_variance is not None)]
    if described not in (["logits"], ["probs"], ["x_mean", "decoder_variance"], ["x_mean", "x_log_var"]):
        raise InputError("give logits; or probs; or x_mean with one of x_log_var and decoder_variance")
    x = as_numbers("x", x)
    mean = as_numbers("mean", mean)
    loss = as_numbers("loss", loss).ravel()
    if min(x.ndim, mean.ndim) < 2 or len(x) != len(mean) or not x.size or not mean.size:
        raise InputError(f"x {x.shape} and mean {mean.shape} both need the batch as their first axis")
    if loss.size != 1 or not np.isfinite(loss[0]):
        raise InputError(f"loss has to be one finite number, not {loss}")
    like = {"mean": mean, "log_var": mean, **dict.fromkeys(outputs, x), "z": mean}
    if missing := ", ".join(name for name in like if grads.get(name) is None):
        raise InputError(f"grads lacks {missing}: in PyTorch call retain_grad(); if it stays None, give zeros")

    arrays = {"mean": mean, "log_var": log_var, **outputs}
    params = {name: _by_row(name, array, like[name]) for name, array in arrays.items()}
    gradients = {name: _by_row(f"grads[{name!r}]", grads[name], like[name]) for name in like}
    precision = precision_of({VALUE: loss, **gradients})
    is_coarse = any_fits_in(HALF_BITS, gradients)
    if probs is not None:
        _as_logits(params, gradients)
    model = recorded_model(params, decoder_variance)
    sample = _by_row("z", z, mean)
    noise = sample if eps is None else _by_row("eps", eps, mean)  # without eps, only its shape is used
    case = Case("step", params, checked_x(model, x.reshape(len(x), -1)), noise, is_cut=True)
    case = case._replace(z=sample, d_z=gradients["z"], is_noise_known=eps is not None)
    seen = {VALUE: loss, **gradients, "z": sample}
    sizes = Sizes(len(x), 1, (model.data_dim,), x.shape[1:], (model.latent_dim,), mean.shape[1:])
    declared = _declared(model, "pathwise", beta, expect, strict)
    return _judged(lambda: measure_arrays(model, case, seen, precision, is_coarse, declared.beta, sizes), declared)


def verify_noise(draws: Callable[[], Any] | Any, steps: int = 200) -> VaeReport:
    """`draws` is the noise of several training steps (steps, B, ...), or a function that gives the next step's."""
    if callable(draws):
        draws = [as_numbers("a draw", draws()) for _ in range(steps)]
    eps = as_numbers("draws", draws)
    if eps.ndim < 3 or not eps.size:
        raise InputError(f"the draws have shape {eps.shape}; they have to be (steps, batch, latents)")
    require_entries("draws", eps, np.isfinite, "finite")
    said: list[Statement] = [*judge_noise(measure_noise(eps.reshape(*eps.shape[:2], -1)))]
    if eps.size < ENOUGH_DRAWS or min(eps.shape[:2]) < 2:
        said.append(Doubt("few-draws", f"{ENOUGH_DRAWS:,}"))
    return write_report({"noise": [*said, Summary(f"{eps.size:,} draws look like independent standard normals")]})


def verify_update(
    step: Callable[[Array, Array], Any],
    optimizer: str = "ascent",
    rate: float = 1e-3,
    *,
    objective: str = "elbo",
    size: int = 48,
    rng: Seed = 0,
    **settings: float,
) -> VaeReport:
    """Call step(eta, gradient) → new eta 100 times, on vectors (size,). It starts fresh, and keeps its state.

    The gradient is that of the `objective`: the "elbo", to ascend, or the "loss", to descend. `optimizer` is
    "ascent" (or "sgd"), "adagrad" or "adam", and `settings` are its epsilon, beta1 and beta2.
    """
    sign = choose("objective", objective, {"elbo": 1, "loss": -1})
    update, precision = measure_optimizer(step, optimizer, rate, sign, size, generator(rng), settings)
    return write_report(
        {"update": [*judge_update(update, settings.get("epsilon")), Convention("precision", precision)]}
    )
