"""One recorded step as evidence for the diagnosis.

The recorded outputs of the two networks become the parameters of a model that has no networks. Only the
decoder's derivative in z is unknown, so the recorded total derivative in z is taken on trust.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from refvae.conformance.evidence import TOLERANCE, Evidence, View
from refvae.conformance.variant import Outcome, Variant, evaluate, log_likelihood, read_encoder
from refvae.layout import Array, Arrays, Block
from refvae.mlp import mlp_vae
from refvae.model import Model
from refvae.networks import Heads, Parameter


def recorded_model(params: Arrays, decoder_variance: float | None) -> Model:
    """The model whose heads are `params`: "mean" and "log_var" (B, K), then the decoder's outputs (B, D)."""

    def heads(names: Iterable[str]) -> Heads:
        return Heads({name.removeprefix("x_"): Parameter(name, Block(params[name].shape)) for name in names})

    names = list(params)
    kind: Any = {} if "logits" in params else {"likelihood": "gaussian", "decoder_variance": decoder_variance or "head"}
    sizes: Any = {"data_dim": params[names[2]].shape[1], "latent_dim": params["mean"].shape[1]}
    return replace(mlp_vae(1, 1, (), **kind), **sizes, encoder=heads(names[:2]), decoder=heads(names[2:]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording(Evidence):
    """One case. Its "z" block is the sample itself, not a gradient."""

    d_z: Array
    noise_given: bool
    value_slack: float = 0.0  # how far clamped logits may have moved the value
    likelihoods: dict[Any, Any] = field(default_factory=dict, init=False)

    def noise(self, variant: Variant) -> Array:
        """The noise that was given or else, under this variant, the noise that makes the recorded z."""
        if self.noise_given:
            return self.cases[0].eps
        heads = read_encoder(variant, self.cases[0].params)[0]
        sigma = np.exp(0.5 * variant.sampler_power * heads["log_var"])
        return np.asarray((self.observed[0]["z"] - heads["mean"]) / sigma)

    def likelihood(self, v: Variant) -> tuple[Array, Arrays, float]:
        """log d, its gradient and the candidate's factor. They are costly, and most variants share them."""
        key = v.on_output, v.on_output_scale, v.output_scale, v.likelihood, v.guard
        if key not in self.likelihoods:
            _, params, x, _ = self.cases[0]
            value, pullback = log_likelihood(v, self.model, x, self.model.decoder(params, None)[0])
            d = pullback(np.full((len(x), 1), 1 / len(x)))
            name = next(iter(self.model.decoder.blocks))
            mine = d[name.removeprefix("x_")]
            self.likelihoods.clear()  # variants that share them come one after another
            self.likelihoods[key] = value, d, np.vdot(mine, self.observed[0][name]) / np.vdot(mine, mine)
        return self.likelihoods[key]  # type: ignore[no-any-return]

    def outcome(self, variant: Variant, i: int) -> Outcome:
        log_d, d_outputs, factor = self.likelihood(variant)
        case, known = self.cases[0]._replace(eps=self.noise(variant)), (self.observed[0]["z"], self.d_z / factor)
        outcome = evaluate(variant, self.model, case, (*known, (log_d, lambda w: d_outputs)))
        # The value is a sum of so many terms that their rounding averages out.
        grads = outcome.grads | {"z": outcome.stages["z"] / factor, "d_z": known[1]}
        return outcome._replace(size=outcome.size / 10 + self.value_slack / self.tolerance(variant), grads=grads)

    def block(self, outcome: Outcome, name: str, absolute: bool = False) -> Array:
        cancelled = absolute and name in ("mean", "log_var")  # these are differences from what z carries
        return super().block(outcome, name, absolute) + (0.1 * np.abs(outcome.grads["d_z"]) if cancelled else 0)

    def target(self, view: View) -> tuple[Array, Array, Array]:
        observed, sizes, is_value = super().target(view)
        return observed, np.where(is_value & (self.value_slack > 0), 1e6 * sizes, sizes), is_value

    def rounding(self, variant: Variant) -> float:
        """How much of ε is lost in z − μ."""
        sigma = np.exp(0.5 * read_encoder(variant, self.cases[0].params)[0]["log_var"])
        return float(np.finfo(self.precision).eps * np.max(np.abs(self.observed[0]["z"]) / sigma))

    def tolerance(self, variant: Variant) -> float:
        lost = 0 if variant.estimator == "analytic-kl" else min(2 * self.rounding(variant), 1e-3)
        return TOLERANCE[self.precision] + lost

    @cached_property
    def whole(self) -> View:
        return View([0], list(self.observed[0]))

    def views(self) -> list[View]:
        latent = View([0], [name for name in self.whole.blocks if name not in self.model.decoder.blocks])
        return [View([0], list(self.model.decoder.blocks)), View([0], ["z"]), latent, latent]

    def within_range(self) -> tuple["Recording", dict[str, str]]:
        """If the gradient is right but at logits where popular code fails: the recording mended there, and limits."""
        (_, params, x, _), seen = self.cases[0], self.observed[0]
        if "logits" not in params:
            return self, {}
        logits, right = params["logits"], self.likelihood(Variant())[1]["logits"]
        # A guard or a rounded probability p is off by 1/p times its own size, on the wrong side of the logit.
        gain = np.abs(right) * len(x) * np.exp(np.minimum(np.abs(logits), 50))
        edges = {"log-clamped": gain > 100, "kink-at-zero": logits == 0}
        plain = ~np.any(list(edges.values()), 0)
        mended = right * (np.vdot(right[plain], seen["logits"][plain]) / np.vdot(right[plain], right[plain]))
        off = ~(np.abs(seen["logits"] - mended) <= TOLERANCE[self.precision] / 2 * np.abs(mended).max())
        if (off & plain).any() or not plain.any():
            return self, {}
        worst = {name: min(logits[at & off], key=abs) for name, at in edges.items() if (at & off).any()}
        rounded = np.minimum(np.finfo(self.precision).eps * gain, 1)
        slack = np.where(off, np.minimum(1e-4 * gain, np.maximum(np.abs(logits), 100)), rounded)[
            gain > 100
        ].sum() / len(x)
        observed = [seen | {"logits": np.where(off, mended, seen["logits"])}]
        limits = {name: f"the gradient is off at logit {logit:.4g}." for name, logit in worst.items()}
        return replace(self, observed=observed, value_slack=float(slack)), limits
