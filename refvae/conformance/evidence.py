"""What a candidate returned, and how far a variant is from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refvae.conformance.faults import Option
from refvae.conformance.variant import Case, Outcome, Variant, evaluate
from refvae.layout import Array, Arrays, Matrix, Outer, sum_rows
from refvae.model import Model

VALUE = "value"
# Right code differs from the reference by up to about 1e-14 and 1e-5 of the terms that a block is a sum of.
TOLERANCE = {"float64": 2e-12, "float32": 5e-5}


class Explanation(NamedTuple):
    """The claim that the candidate computes factor × the variant, which these options make."""

    options: tuple[Option, ...] = ()
    variant: Variant = Variant()
    factor: float = 1.0

    @property
    def faults(self) -> list[Option]:
        return [option for option in self.options if option.review]

    def adding(self, *options: Option) -> "Explanation":
        changes = {name: value for option in options for name, value in option.changes.items()}
        return Explanation(self.options + options, replace(self.variant, **changes), self.factor)

    def setting(self, **numbers: Any) -> "Explanation":
        return self._replace(variant=replace(self.variant, **numbers))


class View(NamedTuple):
    """Some blocks of some cases."""

    cases: list[int]
    blocks: list[str]


@dataclass(frozen=True, eq=False)
class Evidence:
    """The candidate's gradient blocks and VALUE on each case."""

    model: Model
    cases: list[Case]
    observed: list[Arrays]
    precision: str
    estimator: str = "pathwise"
    beta: float = 1.0

    def outcome(self, variant: Variant, i: int) -> Outcome:
        return evaluate(variant, self.model, self.cases[i])

    def tolerance(self, variant: Variant) -> float:
        return TOLERANCE[self.precision]

    def adjusted(self, explanation: Explanation) -> int:
        """How many of the weight and the constant have a value that was only fitted."""
        weight = explanation.variant.weight
        return (weight != self.beta and abs(weight) > 1e-6) + bool(explanation.variant.constant)

    def named(self, prefix: str) -> list[int]:
        return [i for i, case in enumerate(self.cases) if case.name.startswith(prefix)]

    @cached_property
    def whole(self) -> View:
        """All the cases, without the weight matrices: they are costly, and say little that the biases do not."""
        blocks = self.model.layout.blocks
        return View(self.named(""), [VALUE, *(name for name in blocks if not isinstance(blocks[name], Matrix))])

    @cached_property
    def likelihood_is_flat(self) -> bool:
        """Whether it has one outcome, as a categorical of one class has. It then shows no fault, and no KL weight."""
        reference = self.outcome(Variant(estimator=self.estimator), 0)
        return not any(self.block(reference, name).any() for name in self.model.decoder.blocks)

    def views(self) -> list[View]:
        """For each stage of options, a view that does not depend on the later stages.

        The decoder's gradient does not depend on the KL and, if it is cut off from z, nor on the sampler. Its last
        layer's does not jump at a kink. Where all draws are alike, it does not matter how they are pooled.
        """
        last = [name for name in self.whole.blocks if name in self.model.decoder.blocks and "hidden" not in name]
        if self.likelihood_is_flat:
            last = []
        enough = 1 + 4 // (sum(self.observed[0][name].size for name in last) or 1)
        plain, cut = self.named("alike") or self.named("ordinary"), self.named("cut alike") or self.named("cut")
        blocks = self.whole.blocks
        return [View(cut[:enough], last), View(plain[:enough], last), View(plain[:2], blocks), View([0, 1], blocks)]

    def block(self, outcome: Outcome, name: str, absolute: bool = False) -> Array:
        """A block of the outcome or, if `absolute`, the size of the terms that each entry is a sum of."""
        if name == VALUE:
            return np.array([outcome.size if absolute else outcome.value])
        gradient, total = outcome.grads.get(name), np.empty(self.observed[0][name].shape)
        if absolute and gradient is not None:
            gradient = Outer(*map(np.abs, gradient)) if isinstance(gradient, Outer) else np.abs(gradient)
        sum_rows(gradient, total)
        return total

    def predicted(self, variant: Variant, view: View) -> Array:
        outcomes = [self.outcome(variant, i) for i in view.cases]
        return np.concatenate([self.block(outcome, name).ravel() for name in view.blocks for outcome in outcomes])

    def target(self, view: View) -> tuple[Array, Array, Array]:
        """What `predicted` is compared with: the observed numbers, their blocks' sizes, and which are values."""
        blocks = [np.concatenate([self.observed[i][name].ravel() for i in view.cases]) for name in view.blocks]
        sizes = np.array([np.abs(block).max() for block in blocks])
        sizes = np.where(sizes > 1e-6 * sizes.max(), sizes, sizes.max() or 1.0)
        lengths = [len(block) for block in blocks]
        return (np.concatenate(blocks), np.repeat(sizes, lengths), np.repeat(np.equal(view.blocks, VALUE), lengths))

    @np.errstate(all="ignore")
    def errors(self, explanation: Explanation) -> dict[str, Array]:
        """For each block, its largest error in each case, as a share of the size of the block's terms."""
        outcomes, errors = [self.outcome(explanation.variant, i) for i in range(len(self.cases))], {}
        for name in self.observed[0]:
            pairs = zip(self.observed, outcomes, strict=True)
            misses = [np.abs(seen[name] / explanation.factor - self.block(o, name)).max() for seen, o in pairs]
            sizes = np.array([self.block(outcome, name, absolute=True).max() for outcome in outcomes])
            errors[name] = np.nan_to_num(misses / np.maximum(sizes, 0.1 * sizes[:4].max() + 1e-300), nan=np.inf)
        return errors

    def wrong_blocks(self, explanation: Explanation) -> dict[str, float]:
        worst = {name: float(error.max()) for name, error in self.errors(explanation).items()}
        return {name: error for name, error in worst.items() if error > self.tolerance(explanation.variant)}
