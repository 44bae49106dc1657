"""Where an error lies that fits no known mistake."""

from collections.abc import Iterator

import numpy as np

from refvae.conformance.catalogue import HIDDEN, UNLISTED
from refvae.conformance.finding import Finding
from refvae.conformance.reference.evidence import VALUE, Evidence, View, head_blocks
from refvae.conformance.reference.objective import Role
from refvae.conformance.reference.variation import Hypothesis

MOST_SHOWN = 4


class Departure:
    """How the evidence departs from a hypothesis.

    In a cut case the likelihood sends nothing to the encoder and sees nothing of z, which tells the terms apart.
    """

    def __init__(self, evidence: Evidence, right: Hypothesis) -> None:
        self.evidence, self.right, model = evidence, right, evidence.model
        self.errors = evidence.errors(right)
        self.is_off = {name: error > evidence.tolerance(right) for name, error in self.errors.items()}
        self.blocks = [name for name, cases in self.is_off.items() if cases.any()]
        self.cut = [index for index, case in enumerate(evidence.cases) if case.is_cut]
        self.in_decoder = [name for name in self.blocks if name in model.decoder.blocks]
        self.in_encoder = [name for name in self.blocks if name != VALUE and name not in self.in_decoder]
        self.outputs = [name for name in self.in_decoder if name in head_blocks(model.decoder)]
        latent_heads = [*head_blocks(model.encoder), *model.prior_heads.blocks]
        self.heads = [name for name in self.in_encoder if name in latent_heads]

    def _when_cut(self, blocks: list[str]) -> list[bool]:
        return [bool(self.is_off[name][self.cut].any()) for name in blocks]

    def _miss_alike(self, cases: list[int]) -> bool:
        evidence, view = self.evidence, View(cases, [VALUE])
        misses = (evidence.target(view)[0] - evidence.predicted(self.right, view)) / self.right.factor
        return bool(np.ptp(misses) <= 2 * evidence.tolerance(self.right) * evidence.outcome(self.right, 0).size)

    def _value_is_off_in_the_kl(self) -> bool:
        """An ordinary case and its cut twin share their KL. Cut cases of the same data share their likelihood."""
        evidence = self.evidence
        plain, cut = (evidence.cases_of(Role.ORDINARY, is_cut) for is_cut in (False, True))
        of_same_data = [index for index in cut if np.array_equal(evidence.cases[index].x, evidence.cases[cut[0]].x)]
        is_likelihoods = len(of_same_data) > 1 and self._miss_alike(of_same_data)
        return self._miss_alike([plain[0], cut[0]]) and not is_likelihoods

    @property
    def terms(self) -> list[str]:
        """Those in whose gradient, or on whose way back through the networks, the error lies."""
        if not self.cut or len(self.cut) == len(self.evidence.cases):
            return []
        terms = set()
        if self.in_decoder:
            terms.add("sample" if self.outputs and not any(self._when_cut(self.outputs)) else "likelihood")
        if self.in_encoder and not self.heads:
            terms.add("encoder")
        if self.heads and any(self._when_cut(self.in_encoder)):
            terms.add("kl")
        if not self.in_decoder and not all(self._when_cut(self.heads)):
            terms.add("likelihood")
        if VALUE in self.blocks and not self.in_decoder:
            terms.add("kl" if self._value_is_off_in_the_kl() else "likelihood")
        return sorted(terms)

    def worst_entries(self) -> Iterator[str]:
        for name in self.blocks[:MOST_SHOWN]:
            case = int(self.errors[name].argmax())
            seen, expected = self.evidence.observed[case][name], self.evidence.block(self.right, case, name)
            index = np.unravel_index(np.nan_to_num(np.abs(seen - expected), nan=np.inf).argmax(), seen.shape)
            entry = name if name == VALUE else f"{name}{[int(i) for i in index]}"
            yield f"  {entry} is {seen[index]:.9g} for {expected[index]:.9g}"

    def is_in_the_networks(self) -> bool:
        """A fault in the objective reaches a head's weight and its bias alike; one in a backward pass need not."""
        blocks = self.evidence.model.layout.blocks

        def is_whole_layer_off(name: str) -> bool:
            layer = name.rpartition(".")[0]
            return all(other in self.blocks for other in blocks if other in (f"{layer}.weight", f"{layer}.bias"))

        return VALUE not in self.blocks and not any(map(is_whole_layer_off, [*self.outputs, *self.heads]))

    def _is_a_multiple_of_its_weights(self, name: str) -> bool:
        rest = (self.evidence.observed[0][name] - self.evidence.block(self.right, 0, name)).ravel()
        weights = self.evidence.cases[0].params[name].ravel()
        fits = (np.linalg.lstsq(each[:, None], rest)[0] * each for each in (weights, np.sign(weights)))
        return len(rest) > 1 and any(np.linalg.norm(rest - each) < 0.05 * np.linalg.norm(rest) for each in fits)

    def innocent_reason(self) -> str | None:
        """Something that right code does, and that departs in this way."""
        gradients = [name for name in self.blocks if name != VALUE]
        has_matrix = any(self.evidence.observed[0][name].ndim > 1 for name in gradients)
        if VALUE in self.blocks and has_matrix and all(map(self._is_a_multiple_of_its_weights, gradients)):
            return "the loss has a further term, a penalty on the weights"
        if self.evidence.resting_cases and not self.in_decoder:
            return "the KL has no gradient where it is small, as under free bits of a form that is not known here"
        if VALUE in self.blocks and {"kl", "sample"} <= {*self.terms}:
            return "the sample and the KL both read the heads in a way that is not known here, and may well agree"
        return None

    def blamed(self) -> list[str]:
        """The parts that are surely wrong. While the sample is, the KL cannot be told: it may be of another σ."""
        if self.is_in_the_networks():
            return ["networks"]
        terms = self.terms
        if "likelihood" in terms and not self.in_decoder and VALUE not in self.blocks:
            terms = [term for term in terms if term != "likelihood"] or ["sample"]
        if "sample" in terms or ("likelihood" in terms and self.in_decoder):
            return ["sample" if "sample" in terms else "likelihood"]
        return [term for term in terms if term != "encoder"]


def place_unlisted(departure: Departure, findings: dict[str, Finding]) -> None:
    """Blame the parts that are surely wrong, and withhold the pass of those that the error may have hidden."""
    if reason := departure.innocent_reason():
        for part in ("sample", "kl", "likelihood", "balance"):
            findings[part].doubt = "it cannot be told apart from the rest"
        findings["balance"].notes.append(f"No verdict is possible, since {reason}. refvae.audit can judge it.")
        return
    blamed = departure.blamed()
    lines = ["an error that fits no known mistake" + ("" if VALUE in departure.blocks else "; the value is right")]
    if blamed == ["sample"] and not departure.in_decoder:
        lines = ["the likelihood's gradient goes astray between the decoder's first layer and the encoder's heads"]
    for part in blamed:
        findings.setdefault(part, Finding()).fail(UNLISTED, "\n".join([*lines, *departure.worst_entries()]))
    if blamed == ["networks"]:
        return
    is_likelihood_right = not any(departure.is_off[name][departure.cut].any() for name in departure.in_decoder)
    is_sample_right = not departure.in_decoder
    for part, finding in findings.items():
        is_cleared = {"likelihood": is_likelihood_right and VALUE not in departure.blocks, "sample": is_sample_right}
        if part not in blamed and not is_cleared.get(part, False):
            finding.doubt = HIDDEN
