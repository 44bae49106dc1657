import numpy as np
import pytest

import refvae
from refvae.measuring.port.cases import ordinary_case

torch = pytest.importorskip("torch")
from tests.measuring.port.suspects import FAULTS, Suspect, random_suspect  # noqa: E402

F, nn = torch.nn.functional, torch.nn
# The rest are made before the recorded arrays, or belong to other models.
VISIBLE = [f for f in FAULTS if not f.startswith(("iwae", "log-det", "activation", "prior-gradient"))]
WEIGHTS = ["likelihood-averaged", "kl-averaged", "kl-weighted", "kl-sign"]


def recorded(suspect, rng, with_eps):
    """A step of 40 rows, as verify_step takes it."""
    case, variance = ordinary_case(suspect.model, "", (40,), rng), suspect.model.settings["decoder_variance"]
    x = 0.1 + 0.8 * case.x if "target-swapped" in suspect.faults else case.x
    step = suspect.step(case.params, x, case.eps)
    return step | {
        "eps": case.eps if with_eps else None,
        "decoder_variance": None if isinstance(variance, str) else variance,
    }


def plain_suspect(rng, *faults):
    """No bound. In one step stl's gradient shows no weight, and a sampled KL that is detached looks like stl."""
    hiding = ["stl", "sampled"] if "kl-detached" in faults else ["stl"] if set(faults) & set(WEIGHTS) else []
    while (suspect := random_suspect(rng, *faults)).kl in ("iwae", "dreg", *hiding):
        pass
    return suspect


@pytest.mark.parametrize("seed", range(30))
def test_right_steps_pass_and_say_what_was_not_seen(seed):
    rng = np.random.default_rng(seed)
    report = refvae.verify_step(**recorded(plain_suspect(rng), rng, seed % 2))
    report.require()
    assert "the networks' insides" in str(report)


@pytest.mark.parametrize("with_eps", [False, True])
@pytest.mark.parametrize("fault", VISIBLE)
def test_faults_are_named(fault, with_eps):
    rng = np.random.default_rng(VISIBLE.index(fault))
    report = refvae.verify_step(**recorded(plain_suspect(rng, fault), rng, with_eps))
    assert report.verdict == "fail"
    assert fault in report.causes


@pytest.mark.parametrize("fault", WEIGHTS)
def test_a_wrong_weight_under_stl_shows_only_in_the_value(fault):
    suspect = Suspect(refvae.mlp_vae(7, 3, (4,)), (fault,), kl="stl")
    report = refvae.verify_step(**recorded(suspect, np.random.default_rng(0), True))
    assert (report.verdict, report.reasons["balance"]) == ("inconclusive", "value-disagrees")
    assert report.reasons["kl"] == "only-the-value"


def test_a_step_cannot_show_a_missing_prior_gradient_and_says_so():
    suspect = Suspect(refvae.mlp_vae(7, 3, (4,)), ("prior-gradient-missing",), kl="sampled")
    assert "prior-gradient-missing" in refvae.verify_step(**recorded(suspect, np.random.default_rng(0), True)).unseen


def convolutional_step(reduce_kl=torch.sum, gain=1.0, head=lambda mean: mean):
    torch.manual_seed(0)
    x = torch.rand(6, 1, 8, 8).round()
    mean, log_var = nn.Conv2d(1, 4, 4, 4)(x).chunk(2, 1)
    mean = head(mean)
    z = mean + (log_var / 2).exp() * torch.randn_like(mean)
    logits = gain * nn.ConvTranspose2d(2, 1, 4, 4)(z)
    loss = (
        F.binary_cross_entropy(logits.sigmoid(), x, reduction="sum")
        + reduce_kl(mean**2 + log_var.exp() - 1 - log_var) / 2
    )
    arrays = {"mean": mean, "log_var": log_var, "z": z, "logits": logits}
    return {
        "x": x,
        "loss": loss,
        "grads": dict(zip(arrays, torch.autograd.grad(loss, [*arrays.values()]), strict=True)),
        **arrays,
    }


def test_convolutions_in_their_natural_shapes():
    refvae.verify_step(**convolutional_step()).require()
    assert refvae.verify_step(**convolutional_step(lambda kl: kl.mean((1, 2, 3)).sum())).causes == ["kl-averaged"]
    assert refvae.verify_step(**convolutional_step(head=torch.relu)).causes == ["activation-on-head"]


def test_large_logits_in_a_real_step_are_a_limit_and_not_a_failure():
    report = refvae.verify_step(**convolutional_step(gain=40))
    assert (report.verdict, set(report.limits)) == ("pass", {"log-clamped"})
    assert refvae.verify_step(**convolutional_step(lambda kl: -kl.sum(), gain=40)).causes == ["kl-sign"]


def test_a_kl_too_faint_to_see_is_inconclusive():
    report = refvae.verify_step(**convolutional_step(lambda kl: -1e-7 * kl.sum()), beta=1e-7)
    assert (report.verdict, report.reasons) == ("inconclusive", {"kl": "faint-kl"})


def test_an_unlisted_error_fails_in_its_block():
    step = convolutional_step()
    step["grads"]["log_var"][0, 0, 0, 0] += 0.01
    report = refvae.verify_step(**step)
    assert (report.verdict, report.causes, report.blocks) == ("fail", [], ["log_var"])


def test_a_wrong_sample_beside_a_wrong_value_is_blamed_on_the_sample():
    rng = np.random.default_rng(0)
    step = recorded(Suspect(refvae.mlp_vae(7, 3, (4,))), rng, with_eps=True)
    report = refvae.verify_step(**step | {"z": step["z"] + 0.3, "loss": step["loss"] + 0.123})
    assert (report.verdict, report.parts["sample"], report.blocks) == ("fail", "fail", ["value", "z"])


def test_bad_arrays_are_named():
    step = convolutional_step()
    with pytest.raises(refvae.InputError, match="grads lacks z"):
        refvae.verify_step(**step | {"grads": step["grads"] | {"z": None}})
    with pytest.raises(refvae.InputError, match="logits has shape"):
        refvae.verify_step(**step | {"logits": step["logits"][:, :, :4]})
