"""What someone's code returned on some cases, and how far a spelling is from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refvae.errors import NumericalError
from refvae.judging.measurements import Comparison, Proof
from refvae.layout import Array, Arrays, Gradients, Matrix, Outer, sum_rows
from refvae.measuring.port.cases import Case
from refvae.measuring.port.spelling import (
    POOLS,
    Spelling,
    added,
    closed_form,
    log_likelihood,
    read_heads,
    used_noise,
    with_log_q,
)
from refvae.procedure.estimators import ESTIMATORS, Scored
from refvae.procedure.model import Model

VALUE = "value"
# Right code differs from the reference by up to about 1e-14 and 1e-5 of the terms that a block is a sum of.
TOLERANCE = {"float64": 2e-12, "float32": 5e-5}


class Outcome(NamedTuple):
    """Before the spelling's constant is added, and its factor applied."""

    value: float
    size: float  # of the terms that the value is a sum of
    grads: Gradients
    stages: Arrays  # what a results file may hold beside h and G, in the order that it is computed


def _evaluate(spelling: Spelling, model: Model, case: Case) -> Outcome:
    params = case.params
    estimator = ESTIMATORS[spelling.estimator]
    encoded, pull_encoder = model.encoder(params, case.x)
    heads, pull_heads, head = read_heads(spelling, encoded)
    eps = used_noise(spelling, case.eps, head)
    if case.z is not None and not case.is_noise_known:
        eps = (case.z - heads["mean"]) * np.exp(-heads["log_var"] / 2)
    sample = model.posterior.draw(eps, heads)
    draw = with_log_q(spelling, model, sample, heads, case.eps if case.is_noise_known else eps, eps)
    decoded, pull_decoder = model.decoder(params, draw.z)
    log_d, pull_likelihood = log_likelihood(spelling, model, case.x, decoded)
    log_r, pull_prior = model.log_prior(params, draw.z)
    kl = draw.log_q - log_r
    if estimator.exact_kl:
        prior_heads, pull_prior_heads = model.prior_heads(params, None)
        kl, pull_kl = closed_form(spelling, model, heads, prior_heads, head)
    h = log_d - spelling.weight * kl

    temperature = model.data_dim if spelling.averages_log_weights else 1
    values, shares = POOLS[spelling.pool](h / temperature) if estimator.bound else (h, np.ones_like(h))
    row_weights = (1 if case.weights is None else case.weights) / len(case.x)
    weight = (shares * row_weights)[..., None]
    of_kl = spelling.weight * weight

    grads: Gradients = {}
    from_decoder = pull_decoder(pull_likelihood(weight), grads)
    if case.d_z is not None:  # it was recorded, and holds all that reaches z
        from_decoder = case.d_z / spelling.factor
    scored = Scored(h[..., None], shares[..., None], 0 * weight, from_decoder)
    through_z = estimator.to_encoder(sample, scored)
    if estimator.exact_kl:
        through_kl, d_prior_heads = pull_kl(-of_kl)
        pull_prior_heads(d_prior_heads, grads)
    else:
        from_prior = pull_prior(of_kl, grads) * (spelling.cut_off is None)
        through_kl = estimator.to_encoder(draw, scored._replace(weight=of_kl, joint_slope=from_prior))
    parts = [
        {name: spelling.shares.get(f"{path} {name}", 1) * d for name, d in each.items()}
        for path, each in (("path", through_z), ("kl", through_kl))
    ]
    pull_encoder(pull_heads({name: d.sum(0) if estimator.bound else d for name, d in added(*parts).items()}), grads)

    stages = {name: each for name, each in encoded.items() if each.ndim > 1} | {"z": draw.z}
    stages |= {name if name == "logits" else f"x_{name}": each for name, each in decoded.items() if each.ndim > 1}
    stages |= {"log_likelihood": log_d, "log_prior": log_r, "log_q": draw.log_q, "kl": kl, "row_h": h}
    size = float(np.abs(h).mean()) + case.x.shape[-1] + case.eps.shape[-1]
    return Outcome(float(np.sum(row_weights * values) * temperature), size, grads, stages)


@np.errstate(all="ignore")
def evaluate(spelling: Spelling, model: Model, case: Case) -> Outcome:
    """The mean over the rows, and its gradient. What a piece refuses matches nothing, as if it overflowed."""
    try:
        return _evaluate(spelling, model, case)
    except NumericalError:
        return Outcome(np.nan, np.nan, {}, {})


class View(NamedTuple):
    """Some blocks of some cases."""

    cases: list[int]
    blocks: list[str]


def is_finite(seen: Arrays) -> bool:
    return all(np.isfinite(block).all() for block in seen.values())


@dataclass(eq=False)
class Evidence:
    """Someone's VALUE and gradient blocks on each case. For one recorded step, the block "z" is the sample itself."""

    model: Model
    cases: list[Case]
    observed: list[Arrays]
    precision: str
    estimator: str = "pathwise"
    beta: float = 1.0
    leeway: Arrays = field(default_factory=dict)  # by block: further slack

    @property
    def specified(self) -> Spelling:
        return Spelling(estimator=self.estimator, weight=self.beta)

    @property
    def is_bound(self) -> bool:
        return ESTIMATORS[self.estimator].bound

    @property
    def is_one_step(self) -> bool:
        return self.cases[0].d_z is not None

    @property
    def cut(self) -> list[int]:
        return [index for index, case in enumerate(self.cases) if case.is_cut]

    @property
    def whole(self) -> View:
        return View(list(range(len(self.cases))), list(self.observed[0]))

    def cheap(self, blocks: Iterable[str]) -> list[str]:
        """Without the weight matrices: they are costly, and say little that the biases do not."""
        layout = self.model.layout.blocks
        return [name for name in blocks if name in self.observed[0] and not isinstance(layout.get(name), Matrix)]

    def _block(self, outcome: Outcome, spelling: Spelling, name: str) -> Array:
        if name == VALUE:
            return np.array([spelling.value_factor * spelling.factor * (outcome.value + spelling.constant)])
        if name == "z":
            return outcome.stages["z"]
        total = np.empty(self.observed[0][name].shape)
        sum_rows(outcome.grads.get(name), total)
        return spelling.factor * total

    @cached_property
    def _term_sizes(self) -> dict[str, Array]:
        """For each block and case, the size of the terms that the reference's entries are sums of."""
        sizes: dict[str, list[float]] = {name: [] for name in self.observed[0]}
        for case in self.cases:
            outcome = evaluate(replace(self.specified, weight=min(self.beta, 1)), self.model, case)
            for name, own in sizes.items():
                total = np.zeros(self.observed[0][name].shape)
                if isinstance(gradient := outcome.grads.get(name), Outer):
                    sum_rows(Outer(np.abs(gradient.delta), np.abs(gradient.a)), total)
                elif gradient is not None:
                    sum_rows(np.abs(gradient), total)
                own.append(outcome.size if name == VALUE else total.max())
        # A cut case may have no terms in a block, so the ordinary ones give a least size.
        return {name: np.nan_to_num(np.maximum(own, 0.1 * max(own[:4]))) for name, own in sizes.items()}

    def slack(self, spelling: Spelling, case: int, name: str) -> Array:
        size = max(abs(spelling.factor) * self._term_sizes[name][case], np.abs(self.observed[case][name]).max())
        return np.asarray(TOLERANCE[self.precision] * size + self.leeway.get(name, 0) + 1e-300)

    def predicted(self, spelling: Spelling, view: View) -> list[tuple[int, str, Array]]:
        outcomes = ((case, evaluate(spelling, self.model, self.cases[case])) for case in view.cases)
        return [
            (case, name, self._block(outcome, spelling, name)) for case, outcome in outcomes for name in view.blocks
        ]

    def proof(self, spelling: Spelling, view: View | None = None) -> Proof:
        """For each block, its worst entry in any case."""
        worst: dict[str, Comparison] = {}
        for case, name, expected in self.predicted(spelling, view or self.whole):
            seen = self.observed[case][name]
            found, expected = (seen.reshape(()), expected.reshape(())) if name == VALUE else (seen, expected)
            comparison = Comparison.of(name, found, expected, self.slack(spelling, case, name), is_fresh=True)
            worst[name] = max(worst.get(name, comparison), comparison, key=lambda each: each.miss)
        return tuple(worst.values())

    def wrong_blocks(self, spelling: Spelling, view: View | None = None) -> list[str]:
        return [comparison.quantity for comparison in self.proof(spelling, view) if comparison.miss > 1]
