"""Files that version 1 of the formats wrote: the cases, and a right program's results."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import refvae


def stored(kind):
    return json.loads(gzip.decompress((Path(__file__).parent / "stored" / f"{kind}-1.json.gz").read_bytes()))


def test_right_results_still_pass():
    refvae.verify_results(stored("cases"), stored("results"), expect="specified", strict=True).require()


@pytest.mark.parametrize("block", ["encoder.mean.bias", "decoder.logits.weight"])
def test_wrong_results_still_fail_in_their_block(block):
    results = stored("results")
    for case in results["cases"]:
        case["G"][block] = np.multiply(case["G"][block], 1.001).tolist()
    report = refvae.verify_results(stored("cases"), results)
    assert (report.verdict, report.blocks, report.stage) == ("fail", [block], "G")


def test_an_edge_of_a_head_that_the_model_lacks_is_refused():
    cases = stored("cases")
    cases["cases"][-1]["name"] = "edge decoder.log_var 5"
    with pytest.raises(refvae.InputError, match="which the model does not have"):
        refvae.verify_results(cases, stored("results"))
