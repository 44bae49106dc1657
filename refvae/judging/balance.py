"""The law of the objective, for the whole: row by row, the KL's weight against the log-likelihood is 1, or β."""

import math
from dataclasses import dataclass

import numpy as np

from refvae.judging.measurements import Balance, Declared, Scale, Weighing
from refvae.judging.sizes import Explanation, close, explain
from refvae.judging.statements import Convention, Doubt, Fault, Note, Number, Statements, Summary

EITHER_SIGN = "it is log-likelihood + KL. In a loss the likelihood's sign is wrong, and in an ELBO the KL's"
AVERAGED = ("likelihood-averaged", "kl-averaged")
SAME = 1e-3  # weights nearer than this share


def _is_round(number: float) -> bool:
    """Whether it has one digit, as a weight that someone chose tends to: 0.1, 4 or 200. So may a size, by chance."""
    return close(number, float(f"{number:.1g}")) or close(number, 0.25)


@dataclass(frozen=True)
class Weigher:
    """Weighs one group of latents against one likelihood."""

    weighing: Weighing
    declared: Declared
    balance: Balance
    is_kl_right: bool  # its formula is, so that it has one weight
    is_deliberate: bool  # its weights are set on purpose in the step, as in KL balancing

    @property
    def beta(self) -> float:
        """A factor of 0 is weighed as if it were 1."""
        return 1.0 if self.weighing.has_zero_factor else self.declared.beta

    @property
    def ratio(self) -> float:
        """The KL's weight against the likelihood; for a squared error, at the declared variance."""
        return abs(self.weighing.kl / self.weighing.likelihood) * (self._over_declared_variance or 1)

    @property
    def _over_declared_variance(self) -> float | None:
        """The variance at which a squared error was weighed, over the declared one, if there are both."""
        scale, variance = self.weighing.scale, self.declared.decoder_variance
        return scale.value / variance if scale and scale.kind == "variance" and variance else None

    @property
    def sign(self) -> int:
        """Of the KL's weight against the likelihood: 1 if it is right, and 0 if the KL is left out."""
        return int(np.sign(self.weighing.kl) * np.sign(self.weighing.likelihood))

    @property
    def is_free(self) -> bool:
        """Whether any ratio is that of an ELBO, as it is for a squared error of no declared variance."""
        return self.weighing.scale is not None and not self._over_declared_variance and self.beta != 0

    def implied(self, scale: Scale) -> float:
        """The variance, or the Laplace scale, for which the loss is an ELBO."""
        return scale.value * abs(self.weighing.kl / self.weighing.likelihood) / self.beta

    def _explained(self, ratio: float, factor: float = 1.0) -> list[Explanation]:
        """The means over the arrays' axes that give this ratio, once a factor that the user wrote is taken out."""
        return explain(ratio / factor, self.weighing.kl / factor, self.weighing.sizes)

    def _written_factors(self, ratio: float) -> list[float]:
        """The user's own numbers, unless one of them is the whole ratio.

        In `-0.5 * beta * total` Python has folded the formula's ½ into the user's β, so each counts twice too.
        """
        written = self.weighing.written
        numbers = [*written, math.prod(written)] if written else []
        factors = [factor for number in numbers for factor in (number, 2 * number) if not close(factor, 1)]
        return [] if any(close(factor, ratio) for factor in factors) else [each for each in factors if each != 0.5]

    def _ratio_of_sizes(self, scale: Scale) -> float | None:
        """The weight against a plain error, if it is a ratio of sizes that nobody chose: `mse.mean() + kl.sum()`."""
        implied = self.implied(scale) * self.beta
        plain = {"variance": [0.5, 1.0], "Laplace scale": [1.0], "other": [scale.value]}[scale.kind]
        ratios = [implied / value for value in (*scale.spelled_out, *plain)]
        if any(close(ratio, usual) for ratio in ratios for usual in (self.beta, 1, 0.5)):
            return None
        chosen = [number for number in self.weighing.written if _is_round(number) and number not in (0.5, 1, 2)]
        for ratio in filter(self._explained, ratios):
            if not any(close(ratio, number) or self._explained(ratio, number) for number in chosen):
                return ratio
        return None

    def _complaint(self, ratio: float) -> str:
        wanted = "1" if self.beta == 1 else f"the declared {self.beta:g}"
        return f"the KL has weight {ratio:.6g}, not {wanted}"

    def faults_by_sizes(self, ratio: float) -> list[Fault]:
        """The faults that the sizes suggest. Where two sizes tie, both are given."""
        for factor in (self.beta or 1.0, 1.0, *self._written_factors(ratio)):
            explanations = self._explained(ratio, factor)
            opening = self._complaint(ratio)
            if factor != 1:
                opening += f". That is your {factor:g} × {ratio / factor:.6g}"
            faults: list[Fault] = []
            for cause in dict.fromkeys(each.cause for each in explanations):
                texts = "; or else ".join(each.text for each in explanations if each.cause == cause)
                faults.append(Fault(cause, f"or else {texts}" if faults else f"{opening}: {texts}", self.balance.place))
            if faults:
                return faults
        return []

    def _advice(self, ratio: float) -> str:
        """What would make the loss an ELBO. Nothing would if the sign is wrong, or another weighing asks otherwise."""
        if len(self.balance.weighings) > 1 or self.sign != 1 or not self.beta:
            return ""
        if scale := self.weighing.scale:
            return f".\nThe loss is an ELBO for a {scale.kind} of {self.implied(scale):.4g}"
        if self.beta != 1:
            return ""
        if close(ratio, 2):
            return ", as when the ½ is missing from the whole formula"
        return f". If that is meant, declare it with beta={ratio:.6g}"

    def blame(self, ratio: float) -> Statements:
        """The KL's weight is this, and not β."""
        faults = self.faults_by_sizes(ratio)
        if self.weighing.has_zero_factor:  # Python may have folded other numbers into the 0
            averaged = [fault for fault in faults if fault.cause in AVERAGED and not self.weighing.scale]
            yield from averaged
            if not averaged:
                yield Doubt("warm-up", f"With 1 in its place, the KL would have weight {ratio:.6g}")
        elif self.weighing.scorings_a_draw > 1:
            yield Doubt("scored-often", str(self.weighing.scorings_a_draw))
        elif faults:
            yield from faults
        elif not self.is_kl_right:
            yield Doubt("formula-weight")
        elif not self.is_deliberate:
            yield Fault("kl-weighted", self._complaint(ratio) + self._advice(ratio), self.balance.place)

    def _judge_sign(self) -> Statements:
        if self.sign == 1:
            return
        if not self.is_kl_right:
            yield Doubt("formula-weight")
        else:
            yield Fault("kl-sign", "" if self.weighing.likelihood > 0 else EITHER_SIGN, self.balance.place)

    def wrong_ratio(self, settled: float | None) -> float | None:
        """The KL's weight, if it is not right. `settled` is the weight that a likelihood with a scale asks of it."""
        weighing = self.weighing
        if self.is_free and weighing.scale:
            if settled is None:
                return self._ratio_of_sizes(weighing.scale)
            ratio = self.beta * abs(weighing.kl) / settled
        else:
            ratio = self.ratio
        is_half_folded = weighing.has_zero_factor and close(ratio, 2)
        return None if is_half_folded or math.isclose(ratio, self.beta, rel_tol=SAME) else ratio

    def judge(self, settled: float | None) -> Statements:
        weighing = self.weighing
        place = self.balance.place
        if weighing.kl == 0:
            if self.beta:
                subject = "the KL" if len(self.balance.weighings) == 1 else "the KL of one group of latents"
                yield Fault("kl-weighted", f"{subject} has weight 0: it is left out", place)
            return
        yield from self._judge_sign()
        missing, entries = weighing.left_out
        if missing:
            yield Fault("kl-weighted", f"the KL leaves out {missing} of the {entries} entries of z", place)
        if weighing.is_averaged_row_by_row:
            text = "each row's likelihood is averaged over its own entries, and its KL is not"
            yield Fault("likelihood-averaged", text, place)
        elif ratio := self.wrong_ratio(settled):
            yield from self.blame(ratio)
        if weighing.has_zero_factor and self.declared.beta:
            yield Doubt("warm-up", "With 1 in its place no fault shows. If that is meant, declare it with beta=0")


def reduction(unit: float, balance: Balance) -> str:
    """The name of the factor on the whole objective. `unit` is the weight of one row's ELBO."""
    entries = balance.weighings[0].sizes.data[0]
    for rows in balance.row_counts:
        usual = {"mean": 1 / rows, "sum": 1, "mean over pixels": 1 / (rows * entries)}
        usual |= {"sum, mean over pixels": 1 / entries, "bits per dimension": 1 / (rows * entries * math.log(2))}
        for name, value in usual.items():
            if close(unit, value):
                return name
    return f"mean × {unit * balance.row_counts[0]:.6g}"


def _describe(weigher: Weigher, unit: float) -> Statements:
    """The conventions of the balance, and its line in a report that passes."""
    beta = weigher.declared.beta
    name = reduction(unit, weigher.balance)
    yield Convention("reduction", name)
    if beta != 1:
        yield Convention("beta", beta)
        yield Summary(f"the KL has the declared weight {beta:g}")
    scale = weigher.weighing.scale
    if scale and weigher.is_free and scale.kind == "other":
        yield Summary("an ELBO for some scale of the decoder's noise")
    elif scale and weigher.is_free:
        of_data = f"the data's variance is {scale.data_variance:.3g}"
        yield Summary(f"an ELBO for a decoder {scale.kind} of {weigher.implied(scale):.4g}; {of_data}")
    elif weigher.is_deliberate:
        yield Summary(f"the KL has weight {weigher.ratio:.4g}, apart from what is set on purpose in the step")
    elif beta == 1:
        words = {"mean": "averaged over the batch", "sum": "summed over the batch"}
        yield Summary(f"both terms are {words.get(name, 'scaled alike')}")


def unit_of(balance: Balance, declared: Declared) -> float:
    """The weight of one row's ELBO for one draw: that of a likelihood with a scale, or else that of the KL over β."""
    first = min(balance.weighings, key=lambda weighing: weighing.scale is not None)
    beta = 1.0 if first.has_zero_factor else declared.beta
    if first.scale and first.kl and beta:
        return math.copysign(first.kl / beta, first.likelihood)
    return first.likelihood


def judge_weights(balance: Balance, declared: Declared, is_kl_right: bool, is_kl_balanced: bool) -> Statements:
    if len({weighing.likelihood > 0 for weighing in balance.weighings}) > 1:
        yield Doubt("mixed-signs")
        return
    weighings = sorted(balance.weighings, key=lambda weighing: weighing.scale is not None)
    weighers = [
        Weigher(each, declared, balance, is_kl_right, is_kl_balanced or each.has_detached_factor) for each in weighings
    ]
    first = weighers[0]
    unit = abs(unit_of(balance, declared))
    weight = first.beta  # for the report: the last wrong one, or else β
    for weigher in weighers:
        settled = None if weigher is first or not first.weighing.kl else unit * weigher.beta
        yield from weigher.judge(settled)
        if weigher.sign != 1 or weigher.wrong_ratio(settled):
            weight = weigher.sign * (weigher.wrong_ratio(settled) or weigher.beta)
    if is_kl_right or weight == first.beta or first.faults_by_sizes(abs(weight) or 1):
        yield Number("kl_weight", 0.0 if first.weighing.has_zero_factor else float(f"{weight:.6g}"))
    for weigher in reversed(weighers):
        scale = weigher.weighing.scale
        if scale and scale.kind == "variance" and weigher.weighing.kl and weigher.beta:
            yield Number("decoder_variance", weigher.implied(scale))
    if any(weighing.has_detached_factor for weighing in weighings):
        yield Convention("kl weights", "detached")
        yield Note("The KL is multiplied by detached numbers that the step computes. It was weighed without them.")
    yield from _describe(first, unit * first.weighing.sizes.draws)
