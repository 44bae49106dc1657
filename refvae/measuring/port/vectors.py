"""Test vectors for other languages. notes/cases.md describes the format, and cases.schema.json defines it."""

from dataclasses import replace
from typing import Any

import numpy as np

from refvae.errors import InputError, NumericalError
from refvae.judging.edges import limits_at
from refvae.judging.formula import REVERSED, RIGHT_CONSTANT, Formula
from refvae.judging.measurements import Edge
from refvae.layout import Array, Seed
from refvae.measuring.port.cases import Case, case_shape, edge_cases, noise_like, ordinary_cases
from refvae.measuring.port.evidence import VALUE, Evidence, evaluate
from refvae.measuring.port.search import has_standard_kl, is_cross_entropy, is_diagonal_gaussian, is_flow
from refvae.procedure.model import Model
from refvae.procedure.objective import estimate
from refvae.procedure.oracle import oracle
from refvae.procedure.trace import Draws, Trace
from refvae.support.inputs import count, generator

VERSION = 1
MOST_PARAMETERS = 50_000
STEPS = 4  # of a trajectory
FIRST_RATE = 2.0**-7  # each later one is half the last, and so exact in any precision


def _plain(value: Any) -> Any:
    """Arrays as nested lists, in which `json` writes every number so that it reads back the same."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return np.asarray(value).tolist()


def faulty_changes(model: Model, is_bound: bool) -> dict[str, dict[str, Any]]:
    """For each fault that code for this model could have, the fields of a `Spelling` that plant it."""
    heads = model.posterior.heads(model.latent_dim)
    changes: dict[str, dict[str, Any]] = {
        "likelihood-averaged": {"weight": model.data_dim},
        "kl-averaged": {"weight": 1 / model.latent_dim},
        "kl-weighted": {"weight": 2},
        "kl-sign": {"weight": -1},
        "kl-constant": {"constant": 1},
        "kl-detached": {"shares": {f"kl {head}": 0 for head in heads}},
        "prior-gradient-missing": {"cut_off": "the prior"},
        "sample-detached": {"shares": {f"path {head}": 0 for head in heads}},
        "noise-ignored": {"noise": "constant", "noise_number": float(model.posterior.base.from_normal(np.zeros(())))},
        "noise-shared": {"noise": "first row"},
    }
    if is_diagonal_gaussian(model):
        changes["noise-scaled"] = {"noise": "scaled", "noise_number": 0.5}
        changes["noise-uniform"] = {"noise": "[0, 1]"}
        changes["variance-as-scale"] = {"is_squared": True, "kl_power": 0.5}
        changes["kl-sigma-for-variance"] = {"kl_power": 0.5}
        changes["activation-on-head"] = {"activation": ("relu", ("mean", "log_var"))}
        changes["heads-share-output"] = {"source": "mean"}
    if has_standard_kl(model) and not is_bound:
        changes["kl-reversed"] = {"estimator": "analytic-kl", "formula": Formula(REVERSED, RIGHT_CONSTANT)}
    if is_flow(model):
        changes["log-det-sign"] = {"adds_log_det": True}
    if is_cross_entropy(model):
        changes |= {"sigmoid-twice": {"output": ("logits", "sigmoid")}, "target-swapped": {"swap": "logits"}}
    if "log_var" in model.likelihood.heads(model.data_dim):
        changes["gaussian-constant-dropped"] = {"constant": 1}
    if is_bound:
        changes |= {"iwae-mean-of-logs": {"pool": "mean"}, "iwae-wrong-axis": {"pool": "over rows"}}
        changes |= {
            "iwae-weights-not-detached": {"pool": "surrogate, undetached"},
            "iwae-log-k-missing": {"constant": 1},
        }
    return changes


def _catches(evidence: Evidence) -> list[str]:
    """The faults that would change the value or the gradient of the evidence's one case; or the limits at its edge."""
    if held := evidence.cases[0].edge:
        edge = Edge(held.place, held.value)
        troubles = [edge, edge._replace(has_gradient=False), edge._replace(is_finite=False)]
        limits = (limits_at(each, is_sampled=held.network == "encoder")[0] for each in troubles)
        return list(dict.fromkeys(limits))
    changes = faulty_changes(evidence.model, evidence.is_bound)
    return [fault for fault, change in changes.items() if evidence.wrong_blocks(replace(evidence.specified, **change))]


def _case(model: Model, case: Case, estimator: str) -> dict[str, Any]:
    h, G = estimate(model, model.pack(case.params), case.x, case.eps, estimator)
    evidence = Evidence(model, [case], [{VALUE: np.array([h])} | model.unpack(G)], "float32", estimator)
    catches = _catches(evidence)
    expected = evaluate(evidence.specified, model, case).stages
    if estimator == "analytic-kl":
        del expected["log_prior"], expected["log_q"]
    inputs = {"name": case.name, "params": case.params, "x": case.x, "eps": case.eps}
    return inputs | {"catches": catches, "expected": expected | {"h": h, "G": model.unpack(G)}}


def _finite_steps(model: Model, case: Case, draws: Draws, estimator: str, first_rate: float) -> Trace:
    """The oracle's steps from a case, at lower rates if these would overflow."""
    rates = first_rate / 2 ** np.arange(STEPS)
    try:
        return oracle(model, case.x, model.pack(case.params), rates, draws=draws, estimator=estimator)
    except NumericalError as error:
        if not error.step:  # no rate is to blame
            raise
    return _finite_steps(model, case, draws, estimator, first_rate / 16)


def _trajectory(model: Model, case: Case, estimator: str, rng: np.random.Generator) -> dict[str, Any]:
    indices = rng.integers(len(case.x), size=STEPS)
    eps: Array = noise_like(model, (STEPS, *case.eps.shape[:-2], model.latent_dim), rng)
    trace = _finite_steps(model, case, (indices, eps), estimator, FIRST_RATE)
    return {
        "name": f"from {case.name}",
        "catches": ["update-sign", "gradients-accumulate"],
        "params": case.params,
        "data": case.x,
        "indices": indices,
        "eps": eps,
        "rates": trace.rates,
        "expected": {"h": trace.h, "eta": [model.unpack(eta) for eta in trace.eta[1:]]},
    }


def make_cases(model: Model, estimator: str = "pathwise", rng: Seed = 0) -> dict[str, Any]:
    """The cases that `verify` would run, and two short trajectories, as an object for `json`."""
    if "classes" in model.settings:
        raise InputError("portable cases cannot describe a row of several one-hot groups: use refvae.verify")
    if not model.settings:
        raise InputError("portable cases need a model that mlp_vae made from shipped pieces, at their default sizes")
    count("the number of parameters, for portable cases,", model.layout.size, most=MOST_PARAMETERS)
    rng = generator(rng)
    cases = ordinary_cases(model, case_shape(model, estimator, None, None), rng)
    edges = edge_cases(model, cases)
    return {
        "format": "refvae-cases",
        "version": VERSION,
        "model": model.settings,
        "estimator": estimator,
        "cases": [_plain(_case(model, case, estimator)) for case in (*cases, *edges)],
        "trajectories": [_plain(_trajectory(model, case, estimator, rng)) for case in cases[:2]],
    }
