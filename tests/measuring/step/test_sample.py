import numpy as np
import pytest

import refvae
from tests.measuring.step.small import (
    LATENTS,
    ROWS,
    D,
    F,
    assert_fails,
    assert_passes,
    audit,
    bce,
    draw,
    kl_entries,
    net_and_data,
    sampled_kl,
    torch,
)

rng = np.random.default_rng(0)


def with_noise(noise):
    return lambda m, v: m + (v / 2).exp() * noise(m)


def from_numpy(values):
    return with_noise(lambda m: torch.tensor(values(tuple(m.shape)), dtype=m.dtype))


def reseeded(m, v):
    torch.manual_seed(7)
    return draw(m, v)


def written_into_a_buffer(m, v):
    z = torch.empty(ROWS, LATENTS)
    for column in range(LATENTS):
        z[:, column] = m[:, column] + (v[:, column] / 2).exp() * torch.randn(ROWS)
    return z


RIGHT = {
    "plain": draw,
    "rsample": lambda m, v: D.Normal(m, (v / 2).exp()).rsample(),
    "multivariate": lambda m, v: D.MultivariateNormal(m, torch.diag_embed(v.exp())).rsample(),
    "in place": lambda m, v: torch.randn_like(m).mul_(v.mul(0.5).exp_()).add_(m),
    "old style": with_noise(lambda m: m.data.new(m.size()).normal_()),
    "flat noise": with_noise(lambda m: torch.randn(m.numel()).view_as(m)),
    "addcmul": lambda m, v: torch.addcmul(m, (v / 2).exp(), torch.randn_like(m)),
    "minus": lambda m, v: m - v.exp().sqrt() * torch.normal(0.0, 1.0, m.shape),
    "inverse cdf": with_noise(lambda m: 2**0.5 * torch.erfinv(2 * torch.rand_like(m) - 1)),
    "numpy": from_numpy(lambda shape: rng.normal(size=shape)),
    "vmap": lambda m, v: torch.vmap(draw, randomness="different")(m, v),
    "scaled afterwards": lambda m, v: 0.18215 * draw(m, v),
    "dropout afterwards": lambda m, v: F.dropout(draw(m, v).softmax(1), 0.2),
    "column by column": written_into_a_buffer,
}
WRONG = [
    ("variance-as-scale", lambda m, v: m + v.exp() * torch.randn_like(m)),
    ("variance-as-scale", lambda m, v: m + 0.5 * v.exp() * torch.randn_like(m)),
    ("noise-scaled", with_noise(lambda m: 0.01 * torch.randn_like(m))),
    ("noise-scaled", with_noise(lambda m: torch.empty_like(m).normal_(0, 0.1))),
    ("noise-scaled", from_numpy(lambda shape: rng.normal(0, 0.01, shape))),
    ("noise-scaled", lambda m, v: m + torch.randn_like(m)),
    ("noise-ignored", lambda m, v: m),
    ("noise-ignored", lambda m, v: m + (v / 2).exp()),
    ("noise-ignored", with_noise(lambda m: 0 * torch.randn_like(m))),
    ("noise-ignored", with_noise(torch.ones_like)),
    ("noise-shared", with_noise(lambda m: torch.randn(LATENTS))),
    ("noise-shared", with_noise(lambda m: torch.randn(ROWS, 1))),
    ("noise-shared", with_noise(lambda m: torch.randn(()))),
    ("noise-shared", from_numpy(lambda shape: np.tile(rng.normal(size=LATENTS), (ROWS, 1)))),
    ("noise-uniform", with_noise(torch.rand_like)),
    ("noise-uniform", with_noise(lambda m: torch.empty_like(m).uniform_(-1, 1))),
    ("noise-uniform", from_numpy(rng.random)),
    ("noise-reused", reseeded),
    ("sample-detached", lambda m, v: draw(m, v).detach()),
    ("sample-detached", lambda m, v: draw(m, v.detach())),
    ("sample-detached", lambda m, v: draw(m.data, v)),
    ("sample-detached", lambda m, v: D.Normal(m, (v / 2).exp()).sample()),
    ("sample-detached", lambda m, v: torch.normal(m, (v / 2).exp())),
    ("sample-detached", torch.no_grad()(draw)),
]
BOUNDED = {
    "relu on the mean": lambda m, v: (m.relu(), v),
    "tanh on the mean": lambda m, v: (m.tanh(), v),
    "relu on the scale": lambda m, v: (m, v.relu_()),
    "softplus on the scale": lambda m, v: (m, F.softplus(v)),
    "tanh on the scale": lambda m, v: (m, v.tanh()),
    "sigmoid on both": lambda m, v: (m.sigmoid(), v.sigmoid()),
}
SCALES = {
    "log-sigma": lambda s: s.exp(),
    "softplus": lambda s: F.softplus(s) + 1e-4,
    "softplus-variance": lambda s: F.softplus(s).sqrt(),
    "log-variance": lambda s: (s.exp() + 1e-4).sqrt(),
    "sigma": lambda s: s,
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_samples(name):
    assert_passes(audit(sample=RIGHT[name]))


@pytest.mark.parametrize(("cause", "sample"), WRONG)
def test_wrong_samples(cause, sample):
    assert_fails(audit(sample=sample), "sample", cause)


@pytest.mark.parametrize(("cause", "sample"), [row for row in WRONG if row[0] in ("sample-detached", "noise-shared")])
def test_a_sampled_kl_is_not_blamed_for_the_sample(cause, sample):
    assert_fails(audit(sample=sample, kl=sampled_kl), "sample", cause)


@pytest.mark.parametrize("name", BOUNDED)
def test_bounded_heads(name):
    assert_fails(audit(heads=BOUNDED[name]), "sample", "activation-on-head")


def test_one_output_for_both_heads():
    assert_fails(audit(heads=lambda m, v: (m, m)), "sample", "heads-share-output")

    def one_layer_twice(net, x):
        hidden = net.enc(x).relu()
        m, v = net.mean(hidden), net.mean(hidden)
        return bce(net.decode(draw(m, v)), x) + kl_entries(m, v).sum()

    assert_fails(refvae.audit(one_layer_twice, *net_and_data()), "sample", "heads-share-output")


@pytest.mark.parametrize("scale", SCALES)
def test_any_reading_of_the_scale_head(scale):
    report = audit(
        heads=lambda m, v: (m, SCALES[scale](v)),
        sample=lambda m, s: m + s * torch.randn_like(m),
        kl=lambda m, s, z: kl_entries(m, (s**2).log()).sum(),
    )
    assert_passes(report, scale=scale)


@pytest.mark.parametrize(
    "clamp", [lambda v: v.clamp(-30, 20), lambda v: F.hardtanh(v, -6, 2), lambda v: v.clamp(max=2)]
)
def test_a_clamped_log_variance_passes_by_name(clamp):
    report = audit(heads=lambda m, v: (m, clamp(v)))
    assert_passes(report)
    assert "log-var-clamped" in report.limits


def test_a_tiny_kl_weight_hides_nothing():
    tiny = {"total": lambda error, kl: error + 1e-6 * kl, "beta": 1e-6}
    assert_passes(audit(**tiny), beta=1e-6)
    assert_fails(audit(sample=lambda m, v: m, **tiny), "sample", "noise-ignored")
    assert_fails(audit(sample=WRONG[0][1], **tiny), "sample", "variance-as-scale")


def test_a_sample_that_only_the_kl_is_given():
    def loss(net, x):
        m, v = net.encode(x)
        return bce(net.decode(m), x) + sampled_kl(m, v, draw(m, v))

    assert_fails(refvae.audit(loss, *net_and_data()), "sample", "noise-ignored")


def test_a_seed_set_by_a_wrapper_is_no_fault():
    def loss(net, x):
        m, v = net.encode(x)
        return bce(net.decode(draw(m, v)), x) + kl_entries(m, v).sum()

    def wrapper(net, x):
        torch.manual_seed(3)
        return loss(net, x)

    report = refvae.audit(wrapper, *net_and_data())
    assert_passes(report)
    assert "noise-reused" in report.unseen


def test_noise_that_the_model_keeps():
    def loss(net, x):
        m, v = net.encode(x)
        return bce(net.decode(m + (v / 2).exp() * net.eps), x) + kl_entries(m, v).sum()

    net, x = net_and_data()
    net.register_buffer("eps", torch.randn(ROWS, LATENTS))
    assert_fails(refvae.audit(loss, net, x), "sample", "noise-reused")
    assert_passes(refvae.audit(lambda: net.eps.normal_() is None or loss(net, x)))


def test_a_sigma_that_no_usual_reading_gives_is_the_samples_fault():
    assert_fails(audit(sample=lambda m, v: m + (1.5 * v).exp() * torch.randn_like(m)), "sample", "noise-scaled")


def test_noise_that_is_drawn_is_not_said_to_be_missing():
    report = audit(sample=lambda m, v: (m + (v / 2).exp()) * torch.randn_like(m))
    assert (report.parts["sample"], report.causes) == ("fail", [])


def test_a_sigma_that_is_added_and_does_not_multiply():
    assert_fails(audit(sample=lambda m, v: m + (v / 2).exp() + torch.randn_like(m)), "sample", "noise-scaled")


def test_a_log_variance_that_scales_the_noise_itself():
    assert_fails(audit(sample=lambda m, v: m + v * torch.randn_like(m)), "sample", "variance-as-scale")


def test_a_prior_that_is_rolled_out_on_its_own_draws_is_no_posterior():
    (net, x), first, second = net_and_data(), torch.nn.Linear(1, 2 * LATENTS), torch.nn.Linear(LATENTS, 2 * LATENTS)

    def loss():
        m, v = net.encode(x)
        start = first(torch.ones(len(x), 1)).chunk(2, 1)
        mean, log_var = second(draw(*start)).chunk(2, 1)
        kl = D.kl_divergence(D.Normal(m, (v / 2).exp()), D.Normal(mean, (log_var / 2).exp()))
        return bce(net.decode(draw(m, v)), x) + kl.sum()

    assert_passes(refvae.audit(loss))
