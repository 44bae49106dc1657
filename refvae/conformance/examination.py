"""Running one candidate on the cases, and reviewing what it returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refvae.conformance.arrays import any_fits_in, fits_in
from refvae.conformance.candidate import Adapted, Caller, relative_change, rounding
from refvae.conformance.catalogue import HIDDEN, UNLISTED
from refvae.conformance.design import edge_cases, noise_like, with_grey_data, with_positive_scale
from refvae.conformance.finding import Finding
from refvae.conformance.other_network import describe_difference, review_without_networks
from refvae.conformance.reference.evidence import TOLERANCE, VALUE, Evidence, head_blocks, is_finite
from refvae.conformance.reference.limits import find_limits
from refvae.conformance.reference.objective import Case, Objective
from refvae.conformance.reference.review import Review, review
from refvae.conformance.reference.search import Search
from refvae.conformance.report import VaeReport, write_report
from refvae.layout import Arrays

OWN_NOISE = (
    "two identical calls gave different results: the code draws noise of its own, has dropout, or keeps some state. "
    "Make it use the eps that it is given, of shape {}; refvae.adapters does that for code that draws this shape. "
    'If yours draws k values a row, pass estimator="iwae" and k=. refvae.audit needs none of this.'
)
WARM_UP = (
    "two identical calls gave the same gradient to the decoder and different ones to the encoder: the KL's weight "
    "changes from call to call, as with a warm-up counter. Hold it fixed, and declare it with beta=."
)
COARSE = (
    "the rounding is that of half precision or TF32, which hides mistakes. Run the code in float32 or float64: turn "
    'off autocast, set torch.backends.cuda.matmul.allow_tf32 = False, or ask JAX for the "highest" matmul precision. '
    "refvae.audit judges the objective in any precision."
)


class CannotTell(Exception):
    """The message says why, and what to do."""


@dataclass
class Examination:
    """One candidate, in one layout of its weights."""

    caller: Caller
    cases: list[Case]
    estimator: str
    beta: float
    expect: dict[str, Any]
    rng: np.random.Generator
    needs_positive_scale: bool = False

    def choose_cases(self) -> None:
        """Code that takes the log of the data, or of its scale head, is defined on fewer cases."""
        model = self.caller.model
        if is_finite(self.caller(self.cases[0])):
            return
        if model.likelihood.takes_grey and is_finite(self.caller.attempt(with_grey_data(self.cases[0]))):
            self.cases = [with_grey_data(case) for case in self.cases]
        elif is_finite(self.caller.attempt(with_positive_scale(model, self.cases[0]))):
            self.cases = [with_positive_scale(model, case) for case in self.cases]
            self.needs_positive_scale = True

    def require_repeatable(self) -> None:
        """Gradients that add up from call to call are a fault that can be undone. Any other change is beyond us."""
        first, second, third = (self.caller(self.cases[0]) for _ in range(3))
        tolerance = TOLERANCE["float32"] / 10 if fits_in(24, *first.values()) else 100 * TOLERANCE["float64"]
        if not max(relative_change(first, second), relative_change(first, third)) > tolerance:
            return
        grown = {name: 2 * block - first[name] for name, block in second.items()}
        has_same_value = relative_change({VALUE: first[VALUE]}, third) <= tolerance
        if has_same_value and relative_change(third, grown) <= TOLERANCE["float32"]:
            self.caller.carried = third
            return
        of_decoder = {name: first[name] for name in self.caller.model.decoder.blocks}
        is_only_the_kl = relative_change(of_decoder, second) <= tolerance and any(
            relative_change({name: block}, second) > tolerance for name, block in first.items() if name != VALUE
        )
        raise CannotTell(WARM_UP if is_only_the_kl else OWN_NOISE.format(self.cases[0].eps.shape))

    def not_finite(self, case: Case, seen: Arrays) -> VaeReport:
        finding = Finding()
        log_weight = Objective.of(self.caller.model, self.estimator).evaluate(case).value
        if case.eps.ndim == 3 and log_weight < -85:  # where e^h leaves float32
            finding.fail(
                "overflow",
                f"the result is not finite at log weights of {log_weight:.0f}: take the largest out before exp",
            )
            return write_report({"balance": finding})
        bad = [name for name, block in seen.items() if not np.isfinite(block).all()]
        finding.fail(UNLISTED, f"at ordinary weights (the case {case.name!r}) these are not finite: {', '.join(bad)}")
        return write_report({"candidate": finding})

    def run(self) -> Review | VaeReport:
        caller, model = self.caller, self.caller.model
        self.choose_cases()
        if not is_finite(first := caller(self.cases[0])):
            return self.not_finite(self.cases[0], first)
        self.require_repeatable()
        observed = [caller(case) for case in self.cases]
        for case, seen in zip(self.cases, observed, strict=True):
            if not is_finite(seen):
                return self.not_finite(case, seen)
        last_layer = head_blocks(model.decoder)  # its gradient does not jump at a ReLU's kink
        noises = [rounding(caller, case, self.rng) for case in self.cases[:2]]
        noise = min(max(each[name] for name in last_layer) for each in noises)
        is_stored_single = fits_in(24, *(seen[VALUE] for seen in observed))
        is_rounded_single = min(max(each[VALUE], noise) for each in noises) > 1e-10
        precision = "float32" if is_stored_single or is_rounded_single else "float64"
        evidence = Evidence(model, self.cases, observed, precision, self.estimator, self.beta)
        variations = evidence.variations()
        if self.needs_positive_scale:  # a head that has to be positive is σ, or σ²
            variations = [each for each in variations if each.slot != "scale" or each.name in ("sigma", "variance")]
        found = review(Search(evidence, variations), self.expect)
        if not found.is_explained:
            if noise > 5e-6 or any_fits_in(11, {name: observed[0][name] for name in last_layer}):
                raise CannotTell(COARSE)
            is_value_wrong = VALUE in found.measured["blocks"]
            if is_value_wrong and (difference := describe_difference(caller, evidence, self.rng)):
                found = review_without_networks(caller, evidence, difference, self.expect)
            self._check_noise_is_used(evidence, found)
        if found.has_other_networks:
            return found
        self._add_habits(found)
        if found.is_right:
            cut = next(case for case in self.cases if case.is_cut)
            edges = [(case, caller.attempt(case)) for case in edge_cases(model, cut, found.reading.hypothesis)]
            find_limits(evidence, found.reading.hypothesis, edges, found.findings)
        return found

    def _check_noise_is_used(self, evidence: Evidence, found: Review) -> None:
        model, case, seen = evidence.model, evidence.cases[0], evidence.observed[0]
        other = self.caller(case._replace(eps=noise_like(model, case.eps.shape, self.rng)))
        blocks = model.decoder.blocks
        if any(seen[name].any() for name in blocks) and all(np.array_equal(other[name], seen[name]) for name in blocks):
            found.part("sample").faults.pop(UNLISTED, None)
            found.part("sample").fail("noise-ignored", "the decoder's gradient does not depend on the noise given")

    def _add_habits(self, found: Review) -> None:
        """What showed in the calls, and not in their results."""
        caller = self.caller
        is_transposed = caller.takes_transposed or caller.gives_transposed
        found.findings["balance"].conventions["weights"] = "(in, out)" if is_transposed else "(out, in)"
        networks = found.part("networks")
        networks.summary = "every parameter's gradient follows from the objective's"
        if not found.is_explained and not networks.faults:
            networks.doubt = HIDDEN
        if caller.carried:
            found.part("update").fail("gradients-accumulate")
        if isinstance(caller.candidate, Adapted) and caller.candidate.reuses_noise():
            found.part("sample").fail("noise-reused")
        if not self.beta:
            found.part("kl").doubt = "a KL of weight 0 leaves no trace in the gradient; refvae.audit can judge it"
