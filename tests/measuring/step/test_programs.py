"""The same VAE gets the same verdict, however it is spelled."""

from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings

pytest.importorskip("torch")
pytest.importorskip("jax")
from tests.measuring.step.programs import AXES, Program, programs

# Slips that are left undecided beside a mask, a further term or a prior other than N(0, I); each with its reason.
HARD_SLIPS = {"decoded mean": "no-vae", "reversed kl": "unknown-kl", "variance as scale": "unknown-kl"}


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(("framework", "count"), [("torch", 100), ("jax", 12)])
def test_a_right_program_passes_and_a_slip_in_it_is_named(framework, count, is_wrong):
    @settings(max_examples=count, phases=[Phase.generate])
    @given(programs([framework], is_wrong))
    def check(program):
        report, outcome = program.outcome()
        if outcome == "undecided" and program.slip in HARD_SLIPS:
            assert HARD_SLIPS[program.slip] in report.reasons.values(), str(report)
        elif outcome == "misnamed" and program.mask == "rows, by index":  # the rows that are left may tie with a size
            assert report.causes == ["kl-weighted"], str(report)
        else:
            assert outcome == "right", str(report)

    check()


@settings(max_examples=100)
@given(programs(["torch"], is_wrong=False))
def test_the_programs_are_right_by_scipy(program):
    assert program.independent_error() < 1e-4


def test_scipy_notices_a_wrong_program():
    plain = Program(*(next(iter(choices)) for choices in AXES.values()))
    assert replace(plain, slip="a lost half").independent_error() > 0.01
    assert replace(plain, slip="sigmoid twice").independent_error() > 0.01
