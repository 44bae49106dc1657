"""The same VAE gets the same verdict, however it is spelled."""

from dataclasses import replace

import pytest
from hypothesis import given, settings

pytest.importorskip("torch")
pytest.importorskip("jax")
from tests.measuring.step.programs import AXES, Program, programs


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(("framework", "count"), [("torch", 100), ("jax", 12)])
def test_a_right_program_passes_and_a_slip_in_it_is_named(framework, count, is_wrong):
    @settings(max_examples=count)
    @given(programs([framework], is_wrong))
    def check(program):
        report, outcome = program.outcome()
        if outcome == "undecided" and program.slip == "decoded mean" and program.prior != "standard":
            assert report.reasons["sample"] == "no-vae"  # without a sample, only a KL to N(0, I) tells a VAE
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
