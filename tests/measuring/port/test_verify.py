from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refvae
from refvae import strategies
from refvae.measuring.port.cases import ordinary_case
from refvae.measuring.port.evidence import evaluate
from refvae.measuring.port.spelling import Spelling
from refvae.procedure.estimators import ESTIMATORS
from tests.helpers import assert_close, exponential_model, sigma_model

torch = pytest.importorskip("torch")
from tests.measuring.port.suspects import FAULTS, Suspect, random_suspect  # noqa: E402

MODEL = refvae.mlp_vae(7, 3, (4,))
SAME_FUNCTION = {"variance-as-scale", "kl-sigma-for-variance"}


def own(model, estimator="pathwise"):
    def candidate(params, x, eps):
        h, G = refvae.estimate(model, model.pack(params), x, eps, estimator)
        return h, model.unpack(G)

    return candidate


def spoiled(change, candidate=None):
    """A right candidate whose (value, gradients) pass through `change` along with its arguments."""
    candidate = candidate or Suspect(MODEL)
    return lambda params, x, eps: change(*candidate(params, x, eps), params, x)


@given(strategies.models(), st.data())
def test_the_plain_spelling_is_the_reference(model, data):
    estimator = data.draw(strategies.estimators(model))
    case = ordinary_case(model, "", (2, 3) if ESTIMATORS[estimator].bound else (3,), np.random.default_rng(0))
    outcome = evaluate(Spelling(estimator=estimator), model, case)
    h, G = refvae.estimate(model, model.pack(case.params), case.x, case.eps, estimator)
    assert_close([outcome.value, *model.layout.total(outcome.grads)], [h, *G])


@settings(max_examples=settings().max_examples // 2)
@given(strategies.models(), st.data())
def test_the_reference_passes_strictly_as_specified_on_any_model(model, data):
    estimator = data.draw(strategies.estimators(model))
    refvae.verify(own(model, estimator), model, estimator=estimator, expect="specified", strict=True).require()


@pytest.mark.parametrize("model", [exponential_model(), sigma_model()])
def test_a_users_own_model(model):
    assert refvae.verify(own(model), model).verdict == "pass"
    assert refvae.verify(spoiled(lambda h, G, *_: (h + 1, G), own(model)), model).causes == ["kl-constant"]


@pytest.mark.parametrize("seed", range(40))
def test_right_variations_pass_and_their_conventions_are_named(seed):
    suspect = random_suspect(np.random.default_rng(seed))
    report = refvae.verify(suspect, suspect.model, estimator=suspect.estimator)
    report.require()
    expected = {
        "objective": "elbo" if suspect.factor > 0 else "loss",
        "kl": suspect.kl.replace("iwae", "sampled"),
        "scale": suspect.scale,
        "precision": str(suspect.dtype).removeprefix("torch."),
        "weights": "(in, out)" if suspect.transposed else "(out, in)",
    }
    assert report.conventions.items() >= expected.items()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault, dtype):
    suspect = random_suspect(np.random.default_rng([FAULTS.index(fault), dtype.itemsize]), fault, dtype=dtype)
    expect = {"scale": suspect.scale} if fault in SAME_FUNCTION else None
    report = refvae.verify(suspect, suspect.model, estimator=suspect.estimator, expect=expect)
    assert (report.verdict, report.causes) == ("fail", [fault])


@pytest.mark.parametrize(
    "pair",
    [
        ("kl-sign", "kl-averaged"),
        ("sigmoid-twice", "noise-scaled"),
        ("kl-reversed", "activation-on-head"),
        ("kl-detached", "kl-constant"),
    ],
)
def test_pairs_are_named(pair):
    assert set(refvae.verify(Suspect(MODEL, pair, cross_entropy="guarded"), MODEL).causes) == set(pair)


@pytest.mark.parametrize(
    ("fault", "kl"),
    [
        *(("kl-detached", kl) for kl in ("sampled", "stl", "iwae")),
        ("noise-shared", "iwae"),
        ("iwae-wrong-axis", "iwae"),
    ],
)
def test_a_fault_keeps_its_one_name_under_a_sampled_kl(fault, kl):
    suspect = Suspect(MODEL, (fault,), kl=kl)
    assert refvae.verify(suspect, MODEL, estimator=suspect.estimator).causes == [fault]


def test_the_report_reads_like_a_review():
    report = refvae.verify(Suspect(MODEL, ("kl-averaged",)), MODEL)
    assert "the KL has weight 0.333333, not 1: the KL is divided by the 3 latents" in str(report)
    assert report.parts["likelihood"] == "pass"
    with pytest.raises(AssertionError, match="divided by the 3 latents"):
        report.require()


def test_a_sample_and_a_kl_that_disagree_have_one_cause_and_a_pinned_scale_says_whose():
    suspect = Suspect(MODEL, ("variance-as-scale",))
    assert refvae.verify(suspect, MODEL).causes == ["variance-as-scale"]
    assert refvae.verify(suspect, MODEL, expect={"scale": "log-sigma"}).causes == ["kl-sigma-for-variance"]
    assert refvae.verify(suspect, MODEL, expect={"scale": "log-variance"}).causes == ["variance-as-scale"]


@pytest.mark.parametrize("size", [1e-6, 0.5])
@pytest.mark.parametrize("block", MODEL.layout.blocks)
def test_one_wrong_entry_fails_in_its_block_and_gets_no_name(block, size):
    def change(h, G, *_):
        G[block].flat[-1] *= 1 + size
        return h, G

    report = refvae.verify(spoiled(change), MODEL)
    assert (report.verdict, report.causes, report.blocks) == ("fail", [], [block])
    assert report.terms == ["likelihood" if "decoder" in block else "encoder" if "hidden" in block else "kl"]


@pytest.mark.parametrize("model", [MODEL, refvae.mlp_vae(7, 3, (4,), likelihood="gaussian", decoder_variance=0.5)])
@pytest.mark.parametrize("position", [2, -1])
def test_conventions_do_not_blur_where_the_error_is(model, position):
    block = list(model.layout.blocks)[position]

    def change(h, G, *_):
        G[block].flat[0] *= 1 + 1e-6
        return h, G

    report = refvae.verify(spoiled(change, Suspect(model, cross_entropy="guarded", sigmoid_mean=True)), model)
    assert (report.verdict, report.causes, report.blocks) == ("fail", [], [block])


def test_unlisted_faults_are_placed_by_term():
    def in_the_kl(h, G, params, x):
        G["encoder.mean.bias"] -= 0.02 * params["encoder.mean.bias"]
        return h - 0.01 * (params["encoder.mean.bias"] ** 2).sum(), G

    right = Suspect(MODEL)
    for term, candidate in {
        "kl": spoiled(in_the_kl),
        "sample": lambda params, x, eps: right(params, x, np.tanh(eps)),
        "likelihood": lambda params, x, eps: right(
            params | {"decoder.logits.bias": params["decoder.logits.bias"] + 0.1}, x, eps
        ),
    }.items():
        report = refvae.verify(candidate, MODEL)
        assert (report.verdict, report.causes, report.terms) == ("fail", [], [term])


def test_an_unlisted_fault_in_a_bounds_kl_is_not_blamed_on_the_likelihood():
    class Quartic(Suspect):
        def bound(self, h):
            return super().bound(h - 0.1 * (self.recorded["z"] ** 4).sum(-1))

    report = refvae.verify(Quartic(MODEL, kl="iwae"), MODEL, estimator="iwae")
    assert [part for part, status in report.parts.items() if status == "fail"] == ["kl"]


class Floored(Suspect):
    def record(self, name, tensor):
        return tensor.clamp(-1.2, 1.2) if name == "log_var" else tensor


def test_a_tight_clamp_and_a_floor_on_the_kl_fail():
    def free_nats(h, G, params, x):
        kl = MODEL.posterior.kl(MODEL.encoder(params, x)[0], {})[0].mean()
        return h - max(0.05 - kl, 0), G

    assert [refvae.verify(each, MODEL).verdict for each in (Floored(MODEL), spoiled(free_nats))] == ["fail", "fail"]


def test_a_gradient_of_another_multiple_of_the_value():
    report = refvae.verify(spoiled(lambda h, G, *_: (-h, G)), MODEL)
    assert report.causes == ["gradient-mismatch"]
    assert "is -1 times the derivative of its value" in str(report)


def test_a_weight_passes_only_if_it_is_declared():
    suspect = Suspect(MODEL, ("kl-weighted",), flavour=2)
    assert refvae.verify(suspect, MODEL).kl_weight == pytest.approx(0.37)
    assert [refvae.verify(suspect, MODEL, beta=beta).causes for beta in (0.37, 4)] == [[], ["kl-weighted"]]


@pytest.mark.parametrize(
    "change", [{"kl": "stl"}, {"kl": "analytic"}, {"factor": -1}, {"summed": True}, {"scale": "softplus"}]
)
def test_expect_pins_the_conventions(change):
    report = refvae.verify(Suspect(MODEL, **{"kl": "sampled"} | change), MODEL, expect="specified")
    assert (report.verdict, report.causes) == ("fail", [])
    assert "is expected" in str(report)


@pytest.mark.parametrize(
    ("options", "limits"),
    [
        ({}, set()),
        ({"cross_entropy": "guarded"}, {"log-clamped"}),
        ({"cross_entropy": "probabilities", "dtype": torch.float32}, {"log-clamped"}),
        ({"cross_entropy": "max-abs"}, {"kink-at-zero"}),
        ({"kl": "sampled", "through_z": True, "dtype": torch.float32}, {"log-q-cancels"}),
    ],
)
def test_limits_of_range_fail_only_when_strict(options, limits):
    report, strict = (refvae.verify(Suspect(MODEL, **options), MODEL, strict=flag) for flag in (False, True))
    assert (report.verdict, set(report.limits)) == ("pass", limits)
    assert (strict.verdict, set(strict.causes)) == ("fail" if limits else "pass", limits)


def test_overflow_and_a_clamped_log_variance_are_limits():
    overflows = spoiled(lambda h, G, p, x: (h + 0 * np.exp(p["decoder.logits.bias"].astype("f4")).sum(), G))
    assert "decoder.logits = 100" in refvae.verify(overflows, MODEL).limits["overflow"]

    def clamps(p, x, eps):
        return Suspect(MODEL)(p | {"encoder.log_var.bias": p["encoder.log_var.bias"].clip(-30, 20)}, x, eps)

    assert set(refvae.verify(clamps, MODEL).limits) == {"log-var-clamped", "gradient-mismatch"}  # it is not undone


def test_the_names_of_a_models_parameters_decide_nothing():
    renamed = replace(
        MODEL,
        encoder=refvae.mlp("inference", [7, 4], MODEL.posterior.heads(3), reads_data=True),
        decoder=refvae.mlp("generator", [3, 4], MODEL.likelihood.heads(7)),
    )

    def report(model, bias):
        return refvae.verify(lambda p, x, eps: own(model)(p | {bias: p[bias].clip(-30, 20)}, x, eps), model)

    usual = report(MODEL, "encoder.log_var.bias")
    assert usual.limits
    assert report(renamed, "inference.log_var.bias") == usual


class TensorFloat32(Suspect):
    def linear(self, p, name, a):
        a, weight = (t + (t.half().float() - t).detach() for t in (a, p[f"{name}.weight"]))
        return a @ weight.T + p[f"{name}.bias"]


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_own_noise_and_low_precision_are_inconclusive(activation):
    model, rng = refvae.mlp_vae(7, 3, (4,), activation), np.random.default_rng(0)
    for candidate, reason, advice in (
        (lambda params, x, eps: Suspect(model)(params, x, rng.normal(size=eps.shape)), "own-noise", "noise of its own"),
        (Suspect(model, dtype=torch.float16), "coarse", "half precision"),
        (TensorFloat32(model, dtype=torch.float32), "coarse", "TF32"),
    ):
        report = refvae.verify(candidate, model)
        assert (report.verdict, report.reasons["kl"]) == ("inconclusive", reason)
        assert advice in str(report)


def test_noise_from_a_fixed_seed_is_noise_ignored():
    report = refvae.verify(
        lambda p, x, eps: Suspect(MODEL)(p, x, np.random.default_rng(0).normal(size=eps.shape)), MODEL
    )
    assert report.causes == ["noise-ignored"]


def test_gradients_that_accumulate_are_named_along_with_another_fault():
    total = {}

    def accumulate(h, G, *_):
        total.update({name: total.get(name, 0) + block for name, block in G.items()})
        return h, total

    report = refvae.verify(spoiled(accumulate, Suspect(MODEL, ("kl-sign",))), MODEL)
    assert set(report.causes) == {"kl-sign", "gradients-accumulate"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, G, *_: G["oops"], "raised KeyError: 'oops'"),
        (lambda h, G, *_: h, r"has to return (value, dict"),
        (lambda h, G, *_: ([h, h], G), "one number"),
        (lambda h, G, *_: (np.nan, G), "not finite: value"),
        (lambda h, G, *_: (h, G | {"encoder.mean.bias": None}), "no gradient for encoder.mean.bias"),
        (lambda h, G, *_: (h, G | {"encoder.mean.bias": np.zeros(2)}), "encoder.mean.bias has shape (2,)"),
    ],
)
def test_a_broken_candidate_gets_a_message_that_names_it(change, message):
    report = refvae.verify(spoiled(change), MODEL)
    assert report.verdict == "fail"
    assert message in str(report)


def test_square_weights_are_tried_both_ways():
    model = refvae.mlp_vae(3, 3, (3,))
    assert refvae.verify(Suspect(model, transposed=True), model).conventions["weights"] == "(in, out)"
