"""No report says anything false of VAEs whose formulas have been changed at random."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")
from tests.measuring.port.formulas import random_vae, untruths


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("part", [None, "sample", "kl", "likelihood"])
def test_reports_are_true(part, seed):
    rng = np.random.default_rng(seed)
    vae = random_vae(rng, part)
    for report in vae.reports(rng).values():
        assert not untruths(vae, report), f"{vae}\n{report}"
        assert part or report.verdict == "pass"


def test_each_kind_of_untruth_is_noticed():
    rng = np.random.default_rng(0)
    right = random_vae(rng)
    wrong, report = replace(right, changed="kl", multiple=2.0), right.reports(rng)["verify"]
    assert untruths(wrong, report) == ["wrong, and passed", "a wrong number"]
    failed = replace(report, verdict="fail", parts={"likelihood": "fail"}, kl_weight=2.0)
    assert untruths(wrong, failed) == ["a right part blamed"]
    assert "right, and failed" in untruths(right, failed)
