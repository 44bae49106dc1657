"""The judge behind `audit`, `verify`, `verify_step` and `verify_results`."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from refvae.judging import gradients
from refvae.judging.balance import judge_weights, reduction, unit_of
from refvae.judging.catalogue import PARTS
from refvae.judging.constants import judge_constants
from refvae.judging.kl import is_balanced, judge_kl
from refvae.judging.likelihood import judge_likelihood
from refvae.judging.measurements import Balance, Declared, Gap, Kl, Likelihood, Measurements, NotFinite
from refvae.judging.pool import judge_pool
from refvae.judging.port import judge_conventions, judge_port, judge_stages
from refvae.judging.proofs import doubt_of, if_rebuilt, if_rebuilt_afresh
from refvae.judging.report import VaeReport, limit_in_words, location, only, outcomes, write_report
from refvae.judging.sample import judge_sample
from refvae.judging.statements import Convention, Doubt, Fault, Limit, Note, Number, Statement, Statements

Measured = TypeVar("Measured")
BEST_FIRST = ("pass", "inconclusive", "fail")
EVALUATION_UNITS = ("sum", "mean", "bits per dimension")


def _each(measured: Iterable[Measured | Gap], judge_one: Callable[[Measured], Statements]) -> list[Statement]:
    """What is said of all the pieces of one part. A part of which nothing is said must not pass."""
    statements = [
        said for each in measured for said in ([doubt_of(each)] if isinstance(each, Gap) else judge_one(each))
    ]
    return statements or [Doubt("not-rebuilt", "nothing was compared")]


def _not_finite(found: NotFinite) -> Fault:
    if found.source == "bound":
        return Fault("overflow", place=found.place)
    value = "NaN" if math.isnan(found.value) else f"{found.value:g}"
    entry = f"entry {list(found.entry)} of " if found.entry else ""
    texts = {
        "data": f"the loss is not finite, since {entry}the batch is {value}",
        "parameter": f"the loss is not finite, since {entry}{found.name or 'a parameter'} is {value}",
        "result": f"at ordinary weights these are not finite: {found.name}",
        "operation": f"the loss is not finite: this line is the first to give {value}",
    }
    operands = f", when it is given {' and '.join(f'{each:.4g}' for each in found.operands)}" if found.operands else ""
    return Fault("not-finite", texts[found.source] + operands, found.place, found.part)


def _judge_balance(balance: Balance, measured: Measurements, declared: Declared) -> Statements:
    kls = [kl for kl in measured.kls if isinstance(kl, Kl)]
    is_kl_right = all(kl.formula is None or kl.formula.has_right_mean_term for kl in kls)
    yield from judge_weights(balance, declared, is_kl_right, any(is_balanced(kl.gradient) for kl in kls))
    if not gradients.is_right(balance.gradient):
        yield gradients.mismatch(balance.gradient)
    if balance.pool:
        yield from if_rebuilt(balance.pool.proof, judge_pool(balance.pool, balance.weighings[0].scorings_a_draw))
    elif declared.is_bound:
        yield Fault("iwae-mean-of-logs", place=balance.place)

    unit = unit_of(balance, declared)
    yield Convention("objective", "loss" if unit > 0 else "elbo")
    if unit < 0 and measured.is_lowered():
        yield Fault("update-sign", "backward is called on the ELBO, and the optimizer lowers it", balance.place)
    elif unit < 0 and not (measured.is_evaluation or measured.port):
        yield Note("The value is the ELBO and not its negative, so training has to raise it.")
    factor = abs(unit) * balance.weighings[0].sizes.draws
    if measured.is_evaluation and reduction(factor, balance) not in EVALUATION_UNITS:
        yield Doubt("evaluation-unit", f"{factor:.6g}")


def _judge_constants(measured: Measurements, declared: Declared) -> Statements:
    """Only where the objective is one known number from the ELBO."""
    kls = [kl for kl in measured.kls if isinstance(kl, Kl) and not kl.hinge and not kl.formula]
    likelihoods = [each for each in measured.likelihoods if isinstance(each, Likelihood) and each.name]
    balance = measured.balance
    is_known = len(kls) == len(measured.kls) and len(likelihoods) == len(measured.likelihoods)
    if isinstance(balance, Balance) and is_known and not (balance.pool and balance.pool.is_surrogate):
        is_port = measured.port is not None
        do_count = declared.strict or measured.is_evaluation or is_port
        yield from judge_constants(kls, likelihoods, balance, declared, do_count, is_port)


def _remarks(measured: Measurements) -> Statements:
    """What was not examined, and the conventions that belong to no one part."""
    terms = [
        f"a further term at {location(term.place)}" if term.place else "a further term" for term in measured.further
    ]
    for term, words in zip(measured.further, terms, strict=True):
        is_idle = not term.trains and not measured.is_evaluation
        yield Note(f"Not checked: {words}." + (" It sends back no gradient, so it trains nothing." if is_idle else ""))
    if terms:
        yield Convention("further terms", len(set(terms)))
    if measured.is_evaluation:
        yield Convention("mode", "evaluation")
        yield Note("This value takes no gradient, so it was judged as an evaluation, in which constants count.")
    if names := ", ".join(sorted({each.name for each in measured.likelihoods if not isinstance(each, Gap)} - {""})):
        yield Convention("likelihood", names)
    if "rows-mixed" in measured.unseen and not measured.port:
        yield Note("Not checked: whether rows get mixed inside the networks, which are large or may do so on purpose.")
    if measured.port and measured.unseen:
        yield Note(f"Not seen: {', '.join(measured.unseen)}.")
    yield Number("unseen", [*measured.unseen, *dict.fromkeys(terms)])


def _is_right(said: dict[str, list[Statement]]) -> bool:
    return all(outcome.status == "pass" for outcome in outcomes(said).values())


def _headline(measured: Measurements) -> str:
    if measured.port and measured.port.networks is not None:
        return "the value and every gradient are right"
    if measured.port:
        return "the objective is right, as far as this step shows"
    return "the objective is right" + (", apart from further terms that were not checked" if measured.further else "")


def judge_reading(measured: Measurements, declared: Declared) -> VaeReport:
    is_pooled = isinstance(measured.balance, Balance) and bool(measured.balance.pool and measured.balance.pool.size > 1)
    statements = (
        _each(measured.samples, lambda sample: if_rebuilt_afresh(sample.proof, judge_sample(sample))),
        _each(measured.kls, lambda kl: if_rebuilt_afresh(kl.proof, judge_kl(kl, is_pooled, declared))),
        _each(measured.likelihoods, judge_likelihood),
        _each(
            [measured.balance], lambda balance: if_rebuilt(balance.proof, _judge_balance(balance, measured, declared))
        ),
    )
    said = dict(zip(PARTS, statements, strict=True))
    if measured.not_finite:
        said["balance"].append(_not_finite(measured.not_finite))
    has_open_scale = any(each.scale for each in measured.likelihoods if isinstance(each, Likelihood))
    if _is_right(said) or (measured.port and not (has_open_scale and only(Fault, said["balance"]))):
        said["balance"] += _judge_constants(measured, declared)
    is_stl = any(isinstance(kl, Kl) and kl.form == "stl" for kl in measured.kls)
    if is_stl and "value-disagrees" in (doubt.reason for doubt in only(Doubt, said["balance"])):
        said["kl"].append(Doubt("only-the-value"))
    said["balance"] += _remarks(measured)
    if measured.port:
        for part, statement in judge_port(measured.port):
            said.setdefault(part, []).append(statement)
        for part, statement in judge_stages(measured.port, _is_right(said)):
            said.setdefault(part, []).append(statement)
        conventions = dict(convention for each in said.values() for convention in only(Convention, each))
        said["balance"].append(
            Note(f"Conventions: {', '.join(f'{name} = {value}' for name, value in conventions.items())}.")
        )
        if _is_right(said) and (surprises := list(judge_conventions(conventions, declared.expect))):
            said["conventions"] = surprises
    if declared.strict:
        for each in said.values():
            each += [Fault(limit.name, limit_in_words(limit), limit.place) for limit in only(Limit, each)]
    return write_report(said, _headline(measured))


def judge(readings: Iterable[Measurements], declared: Declared) -> VaeReport:
    """The code is right if one reading of its terms is, and wrong only if all are. The likeliest comes first."""
    reports = []
    for measured in readings:
        reports.append(judge_reading(measured, declared))
        if reports[-1].verdict == "pass":
            break
    return min(reports, key=lambda report: (BEST_FIRST.index(report.verdict), len(report.causes)))
