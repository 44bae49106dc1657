"""What counts as proof, how a report is written, and what is judged of a port alone."""

import dataclasses
import math
import os

import numpy as np
import pytest

from refvae.errors import InputError
from refvae.judging import balance, formula, measurements
from refvae.judging import report as reports
from refvae.judging.judge import judge
from refvae.judging.measurements import Comparison, Declared, FurtherTerm, Gap, Gradient, NotFinite, Port, Update
from refvae.judging.port import expectations
from refvae.judging.report import cannot_tell, location, write_report
from refvae.judging.update import judge_update
from tests.judging.right import HERE, PROOF, THERE, check, judged, measured, missing_by, weighed

TIED = {"are_heads_tied": True}


def test_a_right_vae_gets_this_report():
    report = judged(unseen=("noise-reused",))
    assert str(report).splitlines() == [
        "PASS  the objective is right",
        "",
        "  sample      pass   z = μ + σ ε",
        "  kl          pass   KL to N(0, I), exact",
        "  likelihood  pass   Bernoulli",
        "  balance     pass   both terms are summed over the batch",
    ]
    conventions = {"kl": "analytic", "prior": "standard", "reduction": "sum", "objective": "loss"}
    assert report.conventions == conventions | {"likelihood": "Bernoulli"}
    assert (report.unseen, report.file, report.line, report.limits) == (["noise-reused"], None, None, {})


@pytest.mark.parametrize(("proof", "words"), [
    ((), "nothing was compared"),
    ((missing_by(0), missing_by(2), missing_by(1.5)), "value is 2.5, and should be 2"),
    ((missing_by(math.nan),), "value is nan, and should be 2"),
])  # fmt: skip
@pytest.mark.parametrize("part", ["sample", "kl", "likelihood", "balance"])
def test_no_part_passes_or_fails_unless_its_description_gives_the_codes_numbers(part, proof, words):
    for fault in ({}, {"gradient": Gradient({"μ": 2})}):
        check(judged(**{part: fault | {"proof": proof}}), f"{part}? not-rebuilt", words)
    check(judged(**{part: {"proof": (missing_by(1),)}}), "pass")


@pytest.mark.parametrize("part", ["sample", "kl", "likelihood"])
def test_a_part_does_not_pass_at_the_users_batch_alone_or_with_nothing_in_it(part):
    stale = {"proof": (missing_by(0, is_fresh=False),)}
    check(judged(**{part: stale}), f"{part}? not-rebuilt", "at a fresh point")
    check(judged(**{part: stale | {"gradient": Gradient({"μ": 2})}}), f"{part}: gradient-mismatch")
    check(judged(**{f"{part}s": ()}), f"{part}? not-rebuilt")


def test_what_was_measured_or_concluded_cannot_be_changed():
    modules = (balance, formula, measurements, reports)
    records = [each for module in modules for each in vars(module).values() if dataclasses.is_dataclass(each)]
    assert records and all(each.__dataclass_params__.frozen for each in records)


def test_a_comparison_is_taken_where_the_miss_is_most_slacks():
    found = np.array([[9.0, 1], [3, 4]])
    assert Comparison.of("g", found, 2, [[9, 9], [0.25, 1]], True) == ("g", 3, 2, 0.25, True, (1, 0))
    assert Comparison.of("g", [2, 3], 2, 0, True).entry == (1,)
    assert Comparison.of("g", [9, math.nan], 2, 1, True).entry == (1,)
    assert Comparison("g", 2, 2, 0, True).miss == 0 and Comparison("g", 2.001, 2, 0, True).miss > 1e9


def test_the_kindest_reading_is_the_verdict_and_none_is_measured_after_a_pass():
    once, twice = measured(sample=TIED), measured(weighed(2), sample=TIED)
    check(judge([twice, once, measured(weighed(2))], Declared()), "sample: heads-share-output")
    unsure = measured(kls=(Gap("kl-elsewhere", "a flow", THERE),))
    words = "no mistake was found, but kl could not be checked"
    assert "but a flow may stand for one" in str(check(judge([once, unsure], Declared()), "kl? kl-elsewhere", words))
    check(judge([unsure], Declared()), "kl? kl-elsewhere", "stand for one at vae.py:9 likelihood")
    check(judge([once, unsure, measured(), None], Declared()), "pass")


def test_a_fault_that_another_would_cause_is_not_blamed():
    changes = {"sample": {"gradient": Gradient({"z": 0})}, "kl": {"gradient": Gradient({"μ": 0})}}
    check(judged(**changes), "sample: sample-detached, kl? masked", "until sample-detached is mended")
    check(judged(weighed(2), likelihood={"mixed_rows": (0, 1)}), "likelihood: rows-mixed, balance? masked")


def test_the_first_fault_is_quoted_at_the_top_and_each_other_below_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vae.py").write_text(f"  z =\tmu\n{'k' * 121}\n{'b' * 120}\n")
    first, second, third = (HERE._replace(file=os.path.abspath("vae.py"), line=line) for line in (1, 2, 3))
    report = judged(
        weighed(2),
        sample=TIED | {"place": first, "gradient": Gradient({"z": 0}, place=first._replace(function="other"))},
        kl={"log_det_count": -1, "place": second},
        balance={"place": third},
    )
    lines = str(report).splitlines()
    assert (lines[0], report.file, report.line) == ("FAIL  vae.py:1   z = mu", first.file, 1)
    quoted = [line for line in lines if " at vae.py" in line]
    assert quoted == [f"{'':21}at vae.py:2   {'k' * 117}…", f"{'':21}at vae.py:3   {'b' * 120}"]
    assert location(HERE._replace(file=os.path.join("env", "site-packages", "their.py"))) == "their.py:7"
    assert str(judged(weighed(2), likelihood=TIED)).startswith("FAIL  see likelihood and balance\n")


@pytest.mark.parametrize(("found", "outcome", "words"), [
    (NotFinite("likelihood", "data", "", (0, 2)), "likelihood: not-finite", "entry [0, 2] of the batch is NaN bal"),
    (NotFinite("sample", "parameter", "enc.bias", value=math.inf), "sample: not-finite", "since enc.bias is inf kl"),
    (NotFinite("kl", "operation", "log", operands=(-1, 2)), "kl: not-finite", "NaN, when it is given -1 and 2"),
    (NotFinite("balance", "result", "value"), "balance: not-finite", "these are not finite: value"),
    (NotFinite("balance", "bound", ""), "balance: overflow", ""),
])  # fmt: skip
def test_a_loss_that_is_not_finite_fails_where_that_starts(found, outcome, words):
    check(judged(not_finite=found), outcome, words)


def test_further_terms_are_named_and_not_vouched_for():
    further = (FurtherTerm(HERE, trains=True), FurtherTerm(None, trains=False))
    report = check(judged(further=further), "pass", "the objective is right, apart from further terms")
    check(report, "pass", "at vae.py:7. Not checked: a further term. It sends back no gradient, so it trains nothing.$")
    assert (report.conventions["further terms"], report.unseen) == (2, ["a further term at vae.py:7", "a further term"])
    assert "trains nothing" not in str(judged(further=further, is_evaluation=True))


def test_a_step_that_cannot_be_judged_gives_one_reason_for_every_part():
    report = cannot_tell("not-replayable", "why")
    assert str(report) == "INCONCLUSIVE  it could not be run again on other values (why)"
    assert (set(report.parts.values()), list(report.reasons.values())) == ({"unchecked"}, ["not-replayable"] * 4)


BIASES = tuple(Comparison("bias", 9, 2, 1, True, (entry,)) for entry in range(6))
WRONG_KL = {"counterexamples": {"kl": BIASES}}


@pytest.mark.parametrize(("fields", "outcome", "words", "stage"), [
    ({"networks": PROOF, "has_stages": True}, "pass", "the value and every gradient are right", None),
    ({"habits": {"precision": "float32"}}, "pass", "Not seen: a, b. Conventions: kl = analytic, prior", None),
    ({"networks": Gap("other-networks")}, "networks? other-networks", "", None),
    ({"networks": (missing_by(3),)}, "networks? not-rebuilt", "", None),
    ({"networks": BIASES}, "networks:", "bias[2] is 9, and should be 2 bias[3] is 9, and should be 2 Not seen", None),
    ({"guard": 1e-7}, "pass", "to log(p + 1e-07)", None),
    ({"accumulates": True}, "update: gradients-accumulate", "", None),
    ({"update": Update("sgd", 3, sign=-1)}, "update: update-sign", "", None),
    ({"stage": BIASES[1]}, "stages:", "h and G are right, but bias[1] is 9, and should be 2", "bias"),
    ({"stage": BIASES[1], **WRONG_KL}, "kl:", "The first stage that differs is bias", "bias"),
    ({"has_stages": True, "blocks": ("value", "bias"), "terms": ("kl",), **WRONG_KL}, "kl:", "", "h"),
    ({"has_stages": True, "blocks": ("bias",), **WRONG_KL}, "kl:", "", "G"),
    ({"has_stages": True, "accumulates": True}, "update: gradients-accumulate", "", "eta"),
])  # fmt: skip
def test_a_port_is_judged_on_its_networks_its_updates_and_its_stages_too(fields, outcome, words, stage):
    port = Port(**{"habits": {}} | fields)
    report = check(judged(port=port, unseen=("a", "b")), outcome, words)
    assert (report.stage, report.blocks, report.terms) == (stage, list(port.blocks), list(port.terms))
    assert report.conventions.items() >= port.habits.items()


def test_only_the_conventions_that_are_asked_for_are_insisted_on():
    def expecting(expect, estimator="pathwise", weight=1):
        declared = {"expect": expectations(expect, estimator, "identity")}
        return judged(weighed(weight), port=Port({}), declared=declared)

    for expect in (None, {"reduction": "sum", "sigma floor": 0, "variance floor": 0, "precision": "float32"}):
        check(expecting(expect), "pass")
    check(expecting(None, "analytic-kl"), "pass")
    check(expecting(None, "stl"), "conventions:", "its kl is 'analytic', but 'stl' is expected")
    check(
        expecting("specified"), "conventions:", "its objective is 'loss', but 'elbo' is expected its reduction is 'sum'"
    )
    check(expecting("specified", weight=2), "balance: kl-weighted")
    for expect in ("usual", {"colour": "red"}):
        with pytest.raises(InputError, match="it has to be"):
            expecting(expect)


@pytest.mark.parametrize(("fields", "epsilon", "outcome", "words"), [
    ({}, None, "pass", "all 6 steps are those of adam$"),
    ({"epsilon": 1e-8, "least_decay": 1e-4}, 1e-8, "pass", "epsilon of 1e-08 A weight decay below 0.0001 would not"),
    ({"rule": "adagrad", "accumulator": 0.1, "epsilon_place": "under the root"}, None, "pass", "starts at 0.1$"),
    ({"epsilon": 1e-7}, 1e-8, "update:", "epsilon is 1e-07, not the declared 1e-08"),
    ({"accumulates": True}, None, "update: gradients-accumulate", ""),
    ({"epsilon_place": "under the root"}, None, "update: adam-epsilon", ""),
    ({"corrects": (False, False)}, None, "update: adam-bias-correction", ": the bias correction is missing$"),
    ({"corrects": (False, True)}, None, "update: adam-bias-correction", "first moment's"),
    ({"corrects": (True, False)}, None, "update: adam-bias-correction", "second moment's"),
    ({"counts_steps": False}, None, "update: adam-bias-correction", "correction ignores the step count"),
    ({"decay": 0.01, "least_decay": 1e-4}, None, "update: weight-decay", "by about 0.01 × the rate$"),
    ({"decay": math.nan}, None, "update: weight-decay", "their own rounding"),
    ({"counterexample": Comparison("", 9, 2, 1, True, (4, 1))}, None, "update:", "4 moves coordinate 1 by 9, and adam"),
])  # fmt: skip
def test_an_optimizer_is_held_to_its_published_rule(fields, epsilon, outcome, words):
    update = Update(**{"rule": "adam", "steps": 6} | fields)
    check(write_report({"update": list(judge_update(update, epsilon))}), outcome, words)
