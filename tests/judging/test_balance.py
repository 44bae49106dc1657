"""The weights, the importance-weighted bound and the constants."""

import math

import pytest

from refvae.judging.formula import Formula
from refvae.judging.measurements import Gap, Gradient, Hinge, Pool, Port, Scale
from tests.judging.right import DRAWS, LATENTS, PIXELS, PROOF, ROWS, SIZES, check, judged, missing_by, weighed

SQUARED = Scale("variance", 0.5, data_variance=2)  # Σ (x − mean)² is −log N(x; mean, ½), but for a constant
MSE = Scale("variance", 0.5)
DRAWN = SIZES._replace(draws=DRAWS)
PICTURES = SIZES._replace(data=(7 * 11 * 13,), data_axes=(1, 7, 11, 13))
AVERAGED = "balance: likelihood-averaged"
STRICT = {"strict": True}
HALF_LOG_2PI = math.log(2 * math.pi) / 2


@pytest.mark.parametrize(("factor", "reduction", "words"), [
    (1, "sum", "both terms are summed over the batch$"),
    (1 / ROWS, "mean", "both terms are averaged over the batch$"),
    (-1 / ROWS, "mean", "The value is the ELBO and not its negative"),
    (1 / ROWS / PIXELS, "mean over pixels", "scaled alike"),
    (1 / PIXELS, "sum, mean over pixels", ""),
    (1 / ROWS / PIXELS / math.log(2), "bits per dimension", ""),
    (2, "mean × 34", ""),
])  # fmt: skip
@pytest.mark.parametrize("draws", [1, DRAWS])
def test_any_factor_on_the_whole_passes_but_an_evaluation_needs_a_unit(factor, reduction, words, draws):
    weighing = weighed(factor / draws, factor / draws, SIZES._replace(draws=draws))
    report = check(judged(weighing), "pass", words)
    assert (report.conventions["reduction"], report.kl_weight, report.decoder_variance) == (reduction, 1, None)
    assert report.conventions["objective"] == ("loss" if factor > 0 else "elbo")
    check(judged(weighing, is_lowered=lambda: True), "pass" if factor > 0 else "balance: update-sign")
    has_unit = reduction in ("sum", "mean", "bits per dimension")
    outcome = (
        ("pass", "in which constants count.$") if has_unit else ("balance? evaluation-unit", f"is {factor:.6g} times")
    )
    assert "raise it" not in str(check(judged(weighing, is_evaluation=True), *outcome))


@pytest.mark.parametrize(("weighing", "beta", "cause", "words"), [
    (weighed(1, 1 / PIXELS), 1, "likelihood-averaged", "23, not 1: the likelihood is divided by the 23 entries"),
    (weighed(1, 1 / PIXELS / ROWS), 1, "likelihood-averaged", "of the data and by the 17 rows, and the KL is not$"),
    (weighed(1 / LATENTS), 1, "kl-averaged", "the KL is divided by the 3 latents, and the likelihood is not$"),
    (weighed(1 / LATENTS, 1 / PIXELS), 1, "kl-weighted", "the data, and the KL is divided by the 3 latents$"),
    (weighed(1 / PIXELS), 1, "kl-weighted", "the KL is divided by the 23 entries"),
    (weighed(1 / ROWS), 1, "kl-weighted", "the KL is divided by the 17 rows"),
    (weighed(0.2, 1, DRAWN), 1, "kl-weighted", "summed over the 5 draws, and the KL is counted once$"),
    (weighed(1, 0.2, DRAWN), 1, "kl-weighted", "the likelihood is divided by the 5 draws"),
    (weighed(1 / 85, 1 / 85 / 7, PICTURES._replace(draws=DRAWS)), 1, "likelihood-averaged", "by an axis of 7 entries"),
    (weighed(1, 1 / 77, PICTURES), 1, "likelihood-averaged", "by axes of 7 × 11 entries"),
    (weighed(7, 1, PICTURES), 1, "kl-weighted", "declare it with beta=7$"),
    (weighed(1, 1 / 9.5, SIZES._replace(data=(9.5,))), 1, "likelihood-averaged", "that a row has on average"),
    (weighed(1, 1 / 2, SIZES._replace(data=(2,))), 1, "likelihood-averaged", "the 2 entries of the data, and"),
    (weighed(1, 1 / ROWS, SIZES._replace(data=(ROWS,))), 1, "kl-weighted likelihood-averaged", "averaged: or else the"),
    (weighed(4, 1 / PIXELS), 4, "likelihood-averaged", "92, not the declared 4. That is your 4 × 23: the"),
    (weighed(1, 1 / PIXELS), 4, "likelihood-averaged", "23, not the declared 4: the"),
    (weighed(0.2, 1 / PIXELS, written=(0.1,)), 1, "likelihood-averaged", "That is your 0.2 × 23"),
    (weighed(0.7, 1 / PIXELS, written=(0.1, 7)), 1, "likelihood-averaged", "That is your 0.7 × 23"),
    (weighed(11.5, written=(0.5,)), 1, "kl-weighted", "beta=11.5$"),
    (weighed(2.3, written=(0.1, 23)), 1, "kl-weighted", "beta=2.3$"),
    (weighed(0.1, 1 / PIXELS, written=(0.1, 7)), 1, "likelihood-averaged", "That is your 0.1 × 23"),
    (weighed(2, 1 / PIXELS, written=(1,)), 1, "likelihood-averaged", "That is your 2 × 23"),
    (weighed(1, 1 / PIXELS), 0, "likelihood-averaged", "23, not the declared 0: the"),
    (weighed(1 / 85, 1 / 85 / 7, PICTURES), 1, "kl-weighted", "beta=7$"),
    (weighed(0.5, 1, SIZES._replace(latents=(6,), latent_axes=(2, 3))), 1, "kl-averaged", "an axis of 2 latents, and"),
    (weighed(1, 1 / 23, SIZES._replace(data=(23, 69))), 1, "likelihood-averaged", "data, and the KL is not$"),
    (weighed(2), 1, "kl-weighted", "2, not 1, as when the ½ is missing"),
    (weighed(1.002), 1, "kl-weighted", "beta=1.002$"),
    (weighed(2), 4, "kl-weighted", "weight 2, not the declared 4$"),
    (weighed(2), 0, "kl-weighted", "weight 2, not the declared 0$"),
    (weighed(0), 1, "kl-weighted", "weighted: the KL has weight 0: it is left out"),
    (weighed(-1), 1, "kl-sign", "training raises it"),
    (weighed(0.1, -0.1), 1, "kl-sign", "it is log-likelihood + KL"),
    (weighed(-4), 1, "kl-sign kl-weighted", "weight 4, not 1$"),
    (weighed(left_out=(17, 51)), 1, "kl-weighted", "leaves out 17 of the 51"),
    (weighed(is_averaged_row_by_row=True), 1, "likelihood-averaged", "over its own entries"),
])  # fmt: skip
def test_a_wrong_weight_is_explained_by_the_sizes_if_they_fit(weighing, beta, cause, words):
    report = check(judged(weighing, declared={"beta": beta}), f"balance: {cause}", words)
    assert report.kl_weight == pytest.approx(weighing.kl / weighing.likelihood, 1e-5)


WARM = {"has_zero_factor": True}


@pytest.mark.parametrize(("weighings", "beta", "outcome", "words", "weight"), [
    ([weighed(1.0005)], 1, "pass", "", 1),
    ([weighed(4)], 4, "pass", "the KL has the declared weight 4$", 4),
    ([weighed(0)], 0, "pass", "the KL has the declared weight 0$", 0),
    ([weighed(**WARM)], 0, "pass", "", 0),
    ([weighed(2, **WARM)], 1, "balance? warm-up", "no fault shows", 0),
    ([weighed(7, **WARM)], 4, "balance? warm-up", "would have weight 7$", 0),
    ([weighed(1 / ROWS, **WARM)], 1, "balance? warm-up", "would have weight 0.0588235$", 0),
    ([weighed(1, 1 / PIXELS, **WARM)], 0, "balance: likelihood-averaged", "23, not 1:", 0),
    ([weighed(1, 1 / PIXELS, scale=Scale("variance", 11.5), **WARM)], 1, "balance? warm-up", "", 0),
    ([weighed(0.5, scorings_a_draw=2)], 1, "balance? scored-often", "scored 2 times", 0.5),
    ([weighed(7, has_detached_factor=True)], 1, "pass", "weight 7, apart from what is set on purpose", 7),
    ([weighed(), weighed(-1, -1)], 1, "balance? mixed-signs", "", None),
    ([weighed(), weighed(0)], 1, "balance: kl-weighted", "the KL of one group of latents has weight 0", 0),
    ([weighed(), weighed(7)], 1, "balance: kl-weighted", "weight 7, not 1$", 7),
    ([weighed(2, 9, scale=MSE), weighed(2, 0.5)], 4, "pass", "", 4),
    ([weighed(0.5, 0.5), weighed(3.5, 9, scale=Scale("other", 1))], 1, "balance: kl-weighted", "weight 7, not 1$", 7),
])  # fmt: skip
def test_warm_ups_declared_weights_and_several_groups_are_weighed(weighings, beta, outcome, words, weight):
    assert check(judged(*weighings, declared={"beta": beta}), outcome, words).kl_weight == weight


def squared(weight, kl=1.0, **fields):
    """`weight` × Σ (x − mean)², which is a Gaussian's with the variance 1 / (2 weight)."""
    return weighed(kl, weight, **{"scale": SQUARED} | fields)


@pytest.mark.parametrize(("weighing", "declared", "outcome", "words", "variance"), [
    (squared(1), {}, "pass", "an ELBO for a decoder variance of 0.5; the data's variance is 2", 0.5),
    (squared(50), {}, "pass", "", 0.01),
    (squared(-5, -2), {"beta": 4}, "pass", "", 0.05),
    (squared(5), {"decoder_variance": 0.1}, "pass", "both terms are summed", 0.1),
    (squared(5), {"decoder_variance": 0.025}, "balance: kl-weighted", "ELBO for a variance of 0.1$", 0.1),
    (squared(5, -1), {"decoder_variance": 0.025}, "balance: kl-sign kl-weighted", "4, not 1$", 0.1),
    (squared(1, 7), {"beta": 0}, "balance: kl-weighted", "not the declared 0$", None),
    (squared(1 / PIXELS), {}, AVERAGED, "weight 23, not 1", 11.5),
    (squared(0.5 / PIXELS), {}, AVERAGED, "weight 23, not 1", 23),
    (squared(1 / PIXELS, 4), {"beta": 4}, "pass", "", 11.5),
    (squared(5 / PIXELS, scale=Scale("variance", 0.5, (0.1,))), {}, AVERAGED, "weight 23,", 2.3),
    (squared(1 / 20, sizes=SIZES._replace(data=(20,))), {}, AVERAGED, "", 10),
    (squared(1 / 20, sizes=SIZES._replace(data=(20,)), written=(20,)), {}, "pass", "", 10),
    (squared(1, 0.25, sizes=SIZES._replace(latents=(4,)), written=(0.25,)), {}, "pass", "", 0.125),
    (squared(1, sizes=SIZES._replace(latents=(2,))), {}, "pass", "", 0.5),
    (squared(1 / PIXELS, written=(23, 1)), {}, AVERAGED, "", 11.5),
    (squared(1 / PIXELS, scale=Scale("Laplace scale", 1)), {}, AVERAGED, "weight 23,", None),
    (squared(4, scale=Scale("Laplace scale", 1)), {"decoder_variance": 9}, "pass", "Laplace scale of 0.25;", None),
    (squared(0.25, scale=Scale("other", 1), sizes=SIZES._replace(data=(4,))), {}, AVERAGED, "weight 4,", None),
    (squared(1, 0.5, sizes=SIZES._replace(latents=(4,))), {}, "pass", "", 0.25),
    (squared(1, 2, sizes=SIZES._replace(data=(2,))), {"beta": 7}, "pass", "", 1 / 7),
    (squared(1 / PIXELS, 2, written=(2,)), {}, AVERAGED, "weight 23,", 23),  # at a variance of 1
    (squared(1 / PIXELS, 3, written=(3,)), {}, "pass", "", 34.5),
    (squared(4, scale=Scale("other", 1)), {}, "pass", "for some scale of the decoder's noise", None),
])  # fmt: skip
def test_a_squared_error_is_an_elbo_at_any_weight_that_was_chosen(weighing, declared, outcome, words, variance):
    report = check(judged(weighing, declared=declared), outcome, words)
    assert report.decoder_variance == (variance and pytest.approx(variance))


@pytest.mark.parametrize(("weighing", "beta"), [(squared(9, 4), 4), (squared(9, 1, **WARM), 0), (squared(1, 0), 0)])
def test_the_reduction_of_a_squared_error_is_read_from_the_kl_if_there_is_one(weighing, beta):
    conventions = check(judged(weighing, declared={"beta": beta}), "pass").conventions
    assert (conventions["reduction"], conventions["beta"]) == ("sum", beta)


def test_a_wrong_formula_has_a_weight_only_if_its_mean_term_is_right():
    weightless, weighty = (
        {"formula": Formula({"μ": 1}, 0)},
        {"formula": Formula({"μ²": 0.5, "σ²": 1, "σ": 1, "log σ": 1}, 0)},
    )
    for weight in (7, -1):
        assert (
            check(judged(weighed(weight), kl=weightless), "kl: kl-formula, balance? formula-weight").kl_weight is None
        )
    assert check(judged(weighed(7), kl=weighty), "kl balance: kl-formula kl-weighted").kl_weight == 7
    assert judged(weighed(1, 1 / PIXELS), kl=weightless).kl_weight == PIXELS
    assert judged(kl=weightless).kl_weight == 1


def test_kl_balancing_sets_its_own_weight():
    check(judged(weighed(0.6), kl={"gradient": Gradient({"μ": 0.2, "prior": 0.8})}), "pass", "weight 0.6, apart from")


def pooled(weighing=None, kl=(), declared=(), **fields):
    balance = {"pool": Pool(**{"size": DRAWS, "proof": PROOF} | fields)}
    weighing = weighing or weighed(1 / DRAWS, 1 / DRAWS, DRAWN)
    return judged(weighing, kl={"is_pointwise": True} | dict(kl), balance=balance, declared=declared)


@pytest.mark.parametrize(("fields", "outcome", "words"), [
    ({"declared": {"is_bound": True}}, "pass", "the importance-weighted bound of 5 draws$"),
    ({"size": 1, "temperature": 7, "kl": {"is_pointwise": False}}, "pass", ""),
    ({"size": 2, "kl": {"is_pointwise": False}}, "kl: kl-formula", "at its own z"),
    ({"proof": (missing_by(2),)}, "balance? not-rebuilt", ""),
    ({"size": 2, "temperature": 0.5}, "balance? tempered", "multiplied by 0.5"),
    ({"temperature": 0.5, "entries": 2}, "balance: likelihood-averaged", "over the 2 entries"),
    ({"temperature": 0.5, "entries": 3}, "balance? tempered", ""),
    ({"is_of_losses": True}, "balance: iwae-sign", ""),
    ({"is_after_rows": True}, "balance: iwae-wrong-axis", "after the rows are added up"),
    ({"is_over_rows": True}, "balance: iwae-wrong-axis", "runs over different rows"),
    ({"are_weights_detached": False}, "balance: iwae-weights-not-detached", ""),
    ({"weighing": weighed(scorings_a_draw=2)}, "sample: noise-shared", "2 log weights are made from one draw"),
    ({"underflows_at": -104}, "pass", "not finite at log weights of -104"),
    ({"underflows_at": -104, "is_underflow_typical": True}, "balance: overflow", "0 at -104, where yours are"),
    ({"constant": -ROWS * math.log(DRAWS), "declared": STRICT}, "balance: iwae-log-k-missing", "1.60944 nats a"),
    ({"constant": 99, "is_surrogate": True, "declared": STRICT}, "pass", ""),
])  # fmt: skip
def test_the_bound_is_the_log_mean_exp_of_one_rows_log_weights(fields, outcome, words):
    check(pooled(**fields), outcome, words)


def test_a_declared_bound_has_to_be_there():
    check(judged(declared={"is_bound": True}), "balance: iwae-mean-of-logs")
    assert [pooled(is_surrogate=each).conventions["pool"] for each in (False, True)] == ["bound", "surrogate"]


def plain_error(weight, scale):
    """`weight` × Σ of the plain error, with no normaliser. At `scale` that is a log density, less its normaliser."""
    normaliser = math.log(2 * math.pi * scale.value) / 2 if scale.kind == "variance" else math.log(2 * scale.value)
    name = "Gaussian" if scale.kind == "variance" else "Laplace"
    constant = -weight * ROWS * PIXELS * normaliser
    return {"likelihood": {"name": name, "scale": scale, "weight": weight, "constant": constant}}


LAPLACE = Scale("Laplace scale", 1)
NORMALISER, LOG_K = PIXELS * HALF_LOG_2PI, math.log(DRAWS)
LEARNED = {"likelihood": {"name": "Gaussian", "normalisers": (ROWS * NORMALISER,)}}
EIGHT_LATENTS = SIZES._replace(latents=(2, 8))
OF_KL, OF_LIKELIHOOD = "kl: kl-constant", "likelihood: likelihood-constant"
OF_GAUSSIAN, OF_BOTH = "likelihood: gaussian-constant-dropped", "kl likelihood: kl-constant gaussian-constant-dropped"
OF_EACH = "kl likelihood: kl-constant likelihood-constant"
TIED = {"kl": {"constant": 5}, "sample": {"are_heads_tied": True}}


def loose(nats):
    """The objective is so many nats a row too high, and no one part is seen to hold them."""
    return {"balance": {"constant": -ROWS * nats, "is_constant_proved": False}}


def without_log_k(times):
    return {"kl": {"is_pointwise": True}, "balance": {"pool": Pool(DRAWS, PROOF), "constant": -times * LOG_K}}


@pytest.mark.parametrize(("weighing", "changes", "outcome", "nats"), [
    (weighed(), {"kl": {"constant": ROWS * LATENTS / 2}}, OF_KL, -1.5),
    (weighed(-1 / ROWS, -1 / ROWS), {"kl": {"constant": 0.123}}, OF_KL, 0.123),
    (weighed(), {"likelihood": {"constant": ROWS * 0.3}}, OF_LIKELIHOOD, -0.3),
    (weighed(), {"balance": {"constant": ROWS * 0.123}}, OF_KL, -0.123),
    (squared(0.5), plain_error(0.5, MSE), OF_GAUSSIAN, NORMALISER),
    (squared(0.5, 2, scale=LAPLACE), plain_error(0.5, LAPLACE), OF_LIKELIHOOD, PIXELS * math.log(2 * 4)),
    (weighed(), LEARNED | loose(NORMALISER), OF_GAUSSIAN, NORMALISER),
    (weighed(), LEARNED | loose(NORMALISER - 1.5), OF_BOTH, NORMALISER - 1.5),
    *((weighed(sizes=EIGHT_LATENTS), loose(nats), OF_KL, nats) for nats in (4, -8, 0.5, -1, 3.5, 8 * HALF_LOG_2PI)),
    (weighed(), {"likelihood": {"constant": ROWS * 0.3}} | loose(0.3 + 1.5), OF_KL, 1.5),
    (weighed(), {"kl": {"constant": ROWS * 0.3}} | LEARNED | loose(0.3 + NORMALISER), OF_GAUSSIAN, NORMALISER),
    (weighed(), {"likelihood": {"constant": ROWS * 0.3}} | loose(1.5), OF_EACH, 1.2),
    (weighed(), {"balance": {"pool": Pool(1, PROOF, constant=5), "constant": -5 - ROWS * 1.5}}, OF_KL, 1.5),
    (weighed(1 / ROWS, 1 / ROWS), {"balance": {"constant": -1.5, "row_counts": (2, ROWS)}}, OF_KL, 1.5),
    (weighed(0.2, 0.2, DRAWN), without_log_k(ROWS), "balance: iwae-log-k-missing", LOG_K),
    (weighed(0.2, 0.2, DRAWN), without_log_k(1), "balance: iwae-log-k-missing", LOG_K / ROWS),
])  # fmt: skip
def test_a_constant_is_a_note_and_fails_only_where_values_count(weighing, changes, outcome, nats):
    offset = f"objective is {abs(nats):.6g} nats a row {'above' if nats > 0 else 'below'} the ELBO"
    report = check(judged(weighing, **changes), "pass", f"The {offset}, which changes no gradient")
    assert report.conventions["constant"] == pytest.approx(nats)
    check(judged(weighing, **changes, declared=STRICT), outcome, offset)


@pytest.mark.parametrize(("changes", "outcome", "words"), [
    (loose(0.123), "balance? value-disagrees", "by 0.123 nats a row"),
    ({"kl": {"constant": 0.0009}}, "pass", ""),
    ({"kl": {"constant": 0.002}}, "kl: kl-constant", ""),
    ({"kl": {"constant": 5}, "likelihood": {"constant": -5}}, "pass", ""),
    ({"kl": {"constant": 5, "hinge": Hinge(floor=1)}}, "pass", ""),
    ({"kl": {"constant": 5}, "likelihood": {"constant": None}}, "balance? unknown-constant", ""),
    ({"kl": {"constant": 5}, "likelihood": {"scale": Scale("other", 1)}}, "balance? unknown-constant", ""),
    ({"balance": {"constant": 5}, "kls": (Gap("no-kl"),), "port": Port({})}, "kl? no-kl", ""),
    ({"kl": {"constant": 5}, "likelihood": {"name": ""}}, "pass", ""),
    ({"kl": {"constant": 0.0009}, "balance": {"constant": -0.0018}}, "pass", ""),
    ({"kl": {"constant": 0.0009}, "likelihood": {"constant": 0.0009}}, "kl: kl-constant", ""),
    (TIED, "sample: heads-share-output", ""),
    (TIED | {"port": Port({})}, "sample kl: heads-share-output kl-constant", ""),
])  # fmt: skip
def test_an_evaluations_constant_is_blamed_only_if_it_is_known(changes, outcome, words):
    check(judged(**changes, is_evaluation=True), outcome, words)


def test_a_port_may_drop_the_constant_of_a_fixed_variance_but_not_of_a_learned_one():
    report = check(judged(squared(1), **plain_error(1, MSE), port=Port({})), "pass")
    assert report.conventions["likelihood constant"] == "dropped"
    check(judged(**LEARNED, **loose(NORMALISER), port=Port({})), OF_GAUSSIAN)
    check(judged(squared(1 / PIXELS), **plain_error(1, MSE), kl={"constant": 5}, port=Port({})), AVERAGED)
    check(judged(weighed(7), kl={"constant": 5}, port=Port({})), "kl balance: kl-constant kl-weighted")
    check(judged(weighed(4), **loose(6), declared={"beta": 4}, port=Port({})), "kl: kl-constant")  # β × ½ × 3 latents
