"""The sample, the KL and the likelihood."""

import math

import numpy as np
import pytest

from refvae.judging.formula import FEATURES, Formula, side_by_side
from refvae.judging.links import LINK_POINTS, LINKS, link_of
from refvae.judging.measurements import Comparison, Data, Edge, Gradient, Hinge, Noise
from tests.judging.right import HERE, check, judged, missing_by

INF = math.inf
SIGMA = np.exp(LINK_POINTS / 2)  # of a sample that reads its head as a log-variance


def shares(**by_receiver):
    return {"gradient": Gradient(by_receiver)}


def data(low, high, sd=0.4, is_whole=True, **fields):
    return {"data": Data(low, high, (low, high), sd, is_whole), **fields}


def slip(coefficients, constant=-0.5, sigma=SIGMA, **fields):
    return {"formula": Formula(coefficients, constant), "sigma_by_head": tuple(sigma), **fields}


def terms(mean=0.5, variance=0.5, log=-1.0):
    return {name: c for name, c in {"μ²": mean, "σ²": variance, "log σ": log}.items() if c}


@pytest.mark.parametrize(("fields", "outcome", "words"), [
    ({"link": "log-variance", "head": "v"}, "pass", "z = μ + σ ε, with σ = exp(v / 2) kl"),
    ({"link": "fixed", "least_sigma": 2, "groups": 2, "draws": 2}, "pass", "at 2, in 2 groups, 2 draws a row kl"),
    ({"mean_range": (-3, 3), "least_sigma": 0.5} | shares(μ=1.00005), "pass", ""),
    ({"noise": Noise(values_seen=1200)}, "pass", "judged by its 1,200 values alone"),
    ({"mean_range": (0, INF)}, "sample: activation-on-head", "head: μ cannot go below 0: an"),
    ({"mean_range": (-1, 1)}, "sample: activation-on-head", "below -1, and μ cannot go above 1:"),
    ({"least_sigma": 1}, "sample: activation-on-head", "σ cannot go below 1"),
    ({"are_heads_tied": True}, "sample: heads-share-output", "the same outputs of one layer"),
    ({"is_decoded": False} | shares(z=0), "sample: noise-ignored", "not given a z with noise"),
    ({"is_shifted": False}, "sample:", "FAIL noise is drawn, but"),
    ({"noise": Noise("constant", numbers=1)}, "sample: noise-ignored", "0 stands in for the noise"),
    ({"noise": Noise("scaled normal", sd=0.1)}, "sample: noise-scaled", "deviation of 0.1, not 1"),
    ({"noise": Noise("uniform", low=0, high=1)}, "sample: noise-uniform", "uniform on [0.00, 1.00]"),
    ({"noise": Noise("other")}, "sample:", "in [-inf, inf], with mean 0.00 and sd 1.00"),
    ({"noise": Noise(numbers=3, latents=51)}, "sample: noise-shared", "3 numbers of noise serve 51 latents"),
    ({"noise": Noise(numbers=1, latents=51)}, "sample: noise-shared", "1 number of noise serves 51 latents"),
    ({"noise": Noise(is_reused=True)}, "sample: noise-reused", ""),
    ({"noise": Noise(correlations={"rows": 0.5})}, "sample:", "neighbouring rows has correlation 0.50"),
    (shares(z=0), "sample: sample-detached", "from the decoder back to z"),
    (shares(μ=1, σ=0), "sample: sample-detached", "through z to σ:"),
    (shares(μ=2, σ=0), "sample: gradient-mismatch", "μ is 2 times the derivative of its value and it sends no"),
    (shares(μ=1, σ=math.nan), "sample: gradient-mismatch", "mismatch: its gradient in σ is not the derivative"),
])  # fmt: skip
def test_the_sample_is_judged_by_its_noise_its_heads_and_its_gradient(fields, outcome, words):
    check(judged(sample=fields), outcome, words)


@pytest.mark.parametrize(("fields", "outcome", "words"), [
    ({"form": "stl", "prior": "a mixture"}, "pass", "KL to a mixture, sampled, with the stl gradient"),
    (shares(μ=0.2, σ=0.2, prior=0.8), "pass", "q gets 0.2 of the KL's gradient, and the prior 0.8."),
    (shares(μ=1, prior=1), "pass", "summed over the batch$"),
    ({"hinge": Hinge(floor=0.25)}, "pass", "below 0.25 the KL is not lowered"),
    ({"hinge": Hinge(cap=50)}, "pass", "Limit (kl-clamped): the KL is clamped above 50;"),
    ({"hinge": Hinge(cap=50, is_capped_now=True)}, "kl: kl-detached", "at most 50, and is above that"),
    ({"gradient": Gradient(is_zero=True)}, "kl: kl-detached", ""),
    (shares(μ=0.2, σ=0.3, prior=0.8), "kl: gradient-mismatch", "in the prior is 0.8 times"),
    (shares(μ=1, prior=0), "kl: gradient-mismatch", "no gradient to the prior"),
    (shares(prior=0.5), "kl: gradient-mismatch", ""),
    (shares(μ=0, σ=1), "kl: gradient-mismatch", "no gradient to μ"),
    (shares(μ=0, σ=1) | {"form": "sampled"}, "kl: prior-gradient-missing", ""),
    ({"is_of_another_sigma": True}, "sample: noise-scaled", "kl pass a right KL, but for another σ than the sample's"),
    ({"has_one_prior_variance": False}, "kl: kl-formula", "not both divided"),
    ({"prior_log_sigma_count": 2}, "kl: kl-formula", "counts 2 times"),
    ({"log_det_count": -1}, "kl: log-det-sign", ""),
    # ½ μ² + c σ² − k log σ is least at σ² = k / 2c.
    (slip(terms(variance=1)), "kl: kl-formula", "the ½ is missing on σ² yours Σ ½ μ² + σ² − log σ − ½ right"),
    (slip(terms(variance=1)), "kl: kl-formula", "least at σ = 0.71, not"),
    (slip(terms(log=-2)), "kl: kl-formula", "log σ counts 2 times yours"),
    (slip(terms(log=-4)), "kl: kl-formula", "least at σ = 2.00, not"),
    (slip(terms(log=1)), "kl: kl-formula", "the sign of log σ is wrong"),
    (slip(terms(variance=2)), "kl: kl-formula", "least at σ = 0.50"),
    (slip(terms(variance=-0.5, log=0)), "kl: kl-formula", "− ½ likelihood"),
    (slip(terms(mean=0)), "kl: kl-formula", "μ² is missing"),
    (slip(terms(0.5, 0, 0)), "kl: kl-formula", "σ² and log σ are missing"),
    (slip(terms(1.5, 1.5)), "kl: kl-formula", "μ² and σ² count 3 times"),
    (slip(terms(1, 1.5)), "kl: kl-formula", "it is not the KL for the μ and σ"),
    (slip(terms(0) | {"μ": 0.5}, reads_a_prior=True), "kl: kl-formula", "− ½ Both are shown with the prior's"),
    (slip(terms(log=0) | {"h²": 1}), "kl: kl-formula", "reads the scale head h in another way"),
    (slip({"μ²/σ²": 0.5, "1/σ²": 0.5, "log σ": 1}), "kl: kl-reversed", "− ½ likelihood"),
    (slip({"μ²": 0.5, "σ": 0.5, "log σ": -1}), "kl: kl-sigma-for-variance", "least at σ = 2.00"),
    (slip(terms(log=-0.5)), "kl: kl-sigma-for-variance", ""),
    # A right KL, where the sample has σ², ½ σ², ½ σ, the head itself, or an unusual function of it.
    (slip({"μ²": 0.5, "σ": 0.5, "log σ": -0.5}, sigma=SIGMA**2), "sample: variance-as-scale", "z = μ + σ² ε"),
    (slip({"μ²": 1, "σ": 2, "log σ": -1}, sigma=SIGMA**2 / 2), "sample: variance-as-scale", "z = μ + ½ σ² ε"),
    (slip(terms(variance=2), sigma=SIGMA / 2), "sample: noise-scaled", "z = μ + 0.5 σ ε"),
    (slip({"μ²": 0.5, "exp h": 0.5, "h": -0.5}, sigma=LINK_POINTS), "sample: variance-as-scale", "2), but by the head"),
    (slip({"μ²": 1, "exp 2h": 1, "h": -2}, -1, sigma=SIGMA + 1), "sample: noise-scaled", "which is exp(head) kl"),
    (slip(terms(log=1), overwritten_at=HERE), "kl: kl-formula", "− ½ This line overwrites the scale head in place"),
])  # fmt: skip
def test_the_kl_is_judged_by_its_formula_and_its_gradient(fields, outcome, words):
    check(judged(kl=fields), outcome, words)


def test_a_sample_with_the_expected_link_is_not_blamed_for_the_kl():
    fields = slip({"μ²": 0.5, "σ": 0.5, "log σ": -0.5}, sigma=SIGMA**2)
    check(judged(kl=fields, declared={"expect": {"scale": "log-sigma"}}), "kl: kl-sigma-for-variance")
    check(judged(kl=fields, declared={"expect": {"scale": "log-variance"}}), "sample: variance-as-scale")


def test_like_terms_are_written_one_above_the_other():
    assert side_by_side(Formula({"μ²": -1.5, "log σ": 0.1234, "σ": 2 / 3}, 1)) == [
        "yours  Σ − 1.5 μ²        + 0.1234 log σ + 2/3 σ + 1",
        "right  Σ     ½ μ² + ½ σ² −        log σ         − ½",
    ]


def test_each_feature_computes_what_its_name_says():
    m, s, h = -1.5, 0.7, -0.3
    value = {"μ": m, "σ": s, "h": h, "2h": 2 * h, "1": 1, "|μ|": -m, "√σ": math.sqrt(s)}
    value |= {f"{name}{mark}": value[name] ** power for name in "μσh" for power, mark in enumerate("²³⁴", 2)}
    value |= {f"exp {name}": math.exp(each) for name, each in value.items()}
    value |= {"log σ": math.log(s), "log h": math.log(-h), "(log σ)²": math.log(s) ** 2}
    pairs = [(a, b, value[a], value[b]) for a in value for b in value]
    value |= {f"{a}/{b}": x / y for a, b, x, y in pairs}
    value |= {f"{a}{gap}{b}": x * y for a, b, x, y in pairs for gap in ("", " ")}
    assert {name: f(*np.array([m, s, h])) for name, f in FEATURES.items()} == pytest.approx(
        {n: value[n] for n in FEATURES}
    )


@pytest.mark.parametrize("name", LINKS)
def test_each_link_is_its_formula_with_its_slope_and_its_inverse(name):
    link, h = LINKS[name], LINK_POINTS
    soft = np.log(1 + np.exp(h))
    sigma = {"exp(h / 2)": np.exp(h / 2), "exp(h)": np.exp(h), "softplus(h)": soft, "√softplus(h)": soft**0.5, "h": h}
    sigma = (sigma | {"√h": h**0.5})[link.formula.format("h")]
    assert link.sigma(h) == pytest.approx(sigma)
    assert link.head_for_log_var(np.log(sigma**2)) == pytest.approx(h)
    assert (link.log_var(h + 1e-6)[0] - link.log_var(h - 1e-6)[0]) / 2e-6 == pytest.approx(link.log_var(h)[1])
    assert [link_of(each) for each in (sigma, sigma + 0.01, np.sqrt(sigma**2 + 0.01))] == [name] * 3
    assert [link_of(each) for each in (sigma + 0.1, sigma - 0.01, sigma + 0.001 * h)] == [None] * 3


BITS = {"support": (0, 1), "is_discrete": True}
TOTALS = Comparison("the bits", math.log(3), math.log(2), 0.01, True)


@pytest.mark.parametrize(("fields", "outcome", "words"), [
    (data(-0.005, 1.005, **BITS, link="sigmoid(out)"), "pass", "Bernoulli, from sigmoid(out)"),
    (data(0, 1, is_whole=False, **BITS), "pass", "The targets are grey"),
    (data(-9, 9, is_whole=False), "pass", "over the batch$"),
    (data(-0.5, 1, **BITS), "likelihood: data-outside-support", "1, and a Bernoulli is defined only on [0, 1]"),
    (data(0, 1.5, **BITS, mean_range=(0, 0.2)), "likelihood: data-outside-support", ""),
    (data(0, 1, mean_range=(0.5, 1 / (1 + math.exp(-1)))), "likelihood: sigmoid-twice", "stays in [0.50, 0.73]"),
    (data(0, 1, mean_range=(0.5, 1 / (math.e - 1))), "likelihood: sigmoid-twice", "stays in [0.50, 0.58]"),
    # The mean may fall short by a quarter of the data's sd, and for whole numbers by at most ½.
    (data(0, 1, mean_range=(0.105, 0.895)), "pass", ""),
    (data(0, 1, mean_range=(0.12, 0.88)), "likelihood: activation-on-head", "below 0.12 or above 0.88, but the data"),
    (data(0, 99, 20, mean_range=(1, INF)), "pass", ""),
    (data(0, 99, 20, mean_range=(1, INF), is_discrete=True), "likelihood: activation-on-head", "go below 1, but"),
    (data(0, 1, least_scale=1), "likelihood: activation-on-head", "below 1, but the data's is 0.4"),
    (data(0, 9, 1, least_scale=1), "pass", ""),
    (data(-1, 1, mean_range=(-1e-9, -1e-9)), "likelihood: activation-on-head", "below 0 or above 0, but"),
    (data(-0.009, 1.009, 0.001, **BITS, mean_range=(0.005, 0.995)), "pass", ""),
    (data(0, 1, least_scale=1.5), "pass", ""),
    ({"logit_spread": 1}, "likelihood: sigmoid-twice", "differ by at most 1:"),
    ({"logit_spread": 2}, "likelihood: activation-on-head", "differ by at most 2:"),
    ({"logit_spread": 3}, "pass", ""),
    ({"is_swapped": True}, "likelihood: target-swapped", ""),
    ({"are_heads_tied": True}, "likelihood: heads-share-output", ""),
    (shares(outputs=-1), "likelihood: gradient-mismatch", "in the decoder's outputs is -1 times"),
    ({"is_softmax_of_one_hot": True}, "likelihood? softmax-as-bernoulli", ""),
    ({"proof": (), "mixed_rows": (2, 4)}, "likelihood: rows-mixed", "of row 2 changes the score of row 4's data"),
    ({"proof": (), "counterexample": TOTALS}, "likelihood: likelihood-unnormalised", "it is 3 at one output, and 2 at"),
    ({"proof": (), "counterexample": missing_by(3)}, "likelihood? no-total", ""),
    ({"proof": (), "counterexample": missing_by(3.5)}, "likelihood: likelihood-unnormalised", ""),
    ({"proof": (), "counterexample": TOTALS._replace(expected=math.nan)}, "likelihood? no-total", ""),
])  # fmt: skip
def test_the_likelihood_has_to_be_a_density_that_suits_the_data(fields, outcome, words):
    check(judged(likelihood=fields), outcome, words)


@pytest.mark.parametrize(("part", "fields", "edge", "limits"), [
    ("likelihood", {}, Edge("decoder.logits", 90, is_finite=False), ["overflow"]),
    ("likelihood", {}, Edge("decoder.logits", 0), ["kink-at-zero"]),
    ("likelihood", {}, Edge("decoder.logits", -20), ["log-clamped"]),
    ("likelihood", {}, Edge("decoder.mean", 0), ["log-clamped"]),
    ("sample", {}, Edge("encoder.log_var", 30, has_gradient=False), ["log-var-clamped"]),
    ("sample", {}, Edge("encoder.log_var", -30, is_value_right=True), ["gradient-mismatch"]),
    ("kl", {}, Edge("encoder.log_var", -30), ["gradient-mismatch", "log-var-clamped"]),
    ("kl", {"form": "sampled"}, Edge("encoder.log_var", -30), ["log-q-cancels"]),
    ("kl", {"form": "sampled"}, Edge("encoder.log_var", 0, is_value_right=True), ["gradient-mismatch"]),
])  # fmt: skip
def test_an_edge_is_a_limit_and_fails_only_when_strict(part, fields, edge, limits):
    changes = {part: fields | {"edges": (edge._replace(place=HERE), edge._replace(value=10 * edge.value))}}
    report = check(judged(**changes), "pass", f"Limit ({limits[0]}, vae.py:7): ")
    assert sorted(report.limits) == limits
    assert all(text.endswith(f"at {edge.head} = {edge.value}") for text in report.limits.values())
    strict = judged(**changes, declared={"strict": True})
    assert (strict.parts[part], sorted(strict.causes), strict.line) == ("fail", limits, 7)


def test_the_conventions_of_each_part_are_reported():
    report = judged(
        sample={
            "link": "softplus",
            "sigma_floor": 0.01,
            "edges": (Edge("log_var", 9, has_gradient=False), Edge("", 0)),
        },
        kl={"guard": 1e-8, "hinge": Hinge(floor=2)} | shares(μ=1 / 3, prior=2 / 3),
        likelihood=data(0, 9, is_whole=False, is_discrete=True, name="Poisson"),
    )
    expected = {"scale": "softplus", "sigma floor": 0.01, "log-variance": "clamped", "targets": "not whole numbers"}
    expected |= {"kl guard": 1e-8, "free bits floor": 2, "kl balancing": {"posterior": 0.3333, "prior": 0.6667}}
    assert report.conventions.items() >= expected.items()
