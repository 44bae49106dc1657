import pytest

import refvae
from tests.measuring.step.small import (
    HIDDEN,
    LATENTS,
    LOG_2PI,
    PIXELS,
    ROWS,
    D,
    F,
    assert_fails,
    assert_passes,
    assert_unchecked,
    audit,
    bce,
    draw,
    kl_entries,
    log_normal,
    net_and_data,
    nn,
    torch,
)

OTHER = "a density of another form"
MASK = torch.rand(ROWS, PIXELS, generator=torch.Generator().manual_seed(0)) < 0.7


def guarded(p, x):
    return -(x * (p + 1e-8).log()).sum() - ((1 - x) * (1 - p + 1e-8).log()).sum()


def zero_inflated(o, gate, x):
    log_p = D.Poisson(o.exp(), validate_args=False).log_prob(x) + F.logsigmoid(-gate)
    return -torch.where(x == 0, torch.logaddexp(log_p, F.logsigmoid(gate)), log_p).sum()


def binned_logistic(o, s, x):
    upper, lower = (((x + edge / 510 - o) / s.exp()).sigmoid() for edge in (1, -1))
    return -(torch.where(x > 0.999, 1, upper) - torch.where(x < 0.001, 0, lower)).log().sum()


RIGHT = [
    ("Bernoulli", "bits", bce),
    ("Bernoulli", "grey", lambda o, x: F.binary_cross_entropy(o.sigmoid(), x, reduction="sum")),
    ("Bernoulli", "bits", lambda o, x: guarded(o.sigmoid(), x)),
    ("Bernoulli", "bits", lambda o, x: -D.Bernoulli(logits=o).log_prob(x).sum()),
    ("Bernoulli", "bits", lambda o, x: F.softplus(torch.where(x.bool(), -o, o)).sum()),
    ("Bernoulli", "bits", lambda o, x: (bce(o, x, "none") * MASK).sum()),
    ("Bernoulli", "bits", lambda o, x: bce(o[MASK], x[MASK])),
    ("Bernoulli", "bits", lambda o, x: PIXELS * ROWS * bce(o, x, "mean")),
    ("Bernoulli", "signed", lambda o, x: F.binary_cross_entropy((o.tanh() + 1) / 2, (x + 1) / 2, reduction="sum")),
    ("continuous Bernoulli", "grey", lambda o, x: -D.ContinuousBernoulli(logits=o).log_prob(x).sum()),
    ("Gaussian", "real", lambda o, x: F.mse_loss(o, x, reduction="sum")),
    ("Gaussian", "signed", lambda o, x: (o.tanh() - x).norm(dim=1).pow(2).sum() / 2),
    ("Gaussian", "bits", lambda o, x: ((o.sigmoid() - x) ** 2).sum()),
    ("Gaussian", "counts", lambda o, x: F.mse_loss(o.relu(), x.log1p(), reduction="sum")),
    ("Gaussian", "real", lambda o, x: F.mse_loss(o * MASK, x * MASK, reduction="sum")),
    ("Gaussian", "real", lambda o, x: F.mse_loss(x, o, reduction="sum")),
    ("Laplace", "real", lambda o, x: F.l1_loss(o, x, reduction="sum")),
    ("Laplace", "bits", lambda o, x: (o.sigmoid() - x).abs().sum()),
    ("Poisson", "counts", lambda o, x: F.poisson_nll_loss(o, x, reduction="sum")),
    ("Poisson", "counts", lambda o, x: o.exp().sum() - (x * o).sum()),
    ("Poisson", "counts", lambda o, x: -D.Poisson(x.sum(1, keepdim=True) * o.softmax(1)).log_prob(x).sum()),
    ("categorical", "one-hot", lambda o, x: F.cross_entropy(o, x.argmax(1), reduction="sum")),
    ("categorical", "one-hot", lambda o, x: F.cross_entropy(o, x, reduction="sum")),
    ("categorical", "one-hot", lambda o, x: -D.Categorical(logits=o).log_prob(x.argmax(1)).sum()),
    ("categorical", "one-hot", lambda o, x: (o.logsumexp(1) - o[torch.arange(ROWS), x.argmax(1)]).sum()),
    ("multinomial", "counts", lambda o, x: -(x * (o.softmax(1) + 1e-10).log()).sum()),
    (OTHER, "grey", lambda o, x: (x / o.exp() - (x / o.exp()).log() - 1).sum()),
    (OTHER, "real", lambda o, x: F.smooth_l1_loss(o, x, reduction="sum")),
    ("Bernoulli, Gaussian", "bits", lambda o, x: bce(o[:, :9], x[:, :9]) + ((o - x)[:, 9:] ** 2).sum()),
    (
        "Bernoulli, Gaussian",
        "bits",
        lambda o, x: torch.where(torch.arange(PIXELS) < 9, bce(o, x, "none"), (o - x) ** 2 / 2).sum(),
    ),
]
TWO_HEADS = [
    ("Gaussian", "real", lambda o, s, x: -log_normal(x, o, s).sum()),
    ("Gaussian", "real", lambda o, s, x: F.gaussian_nll_loss(o, x, F.softplus(s), reduction="sum")),
    ("Gaussian", "real", lambda o, s, x: ((x - o) ** 2 / s.exp()).sum() / 2 + s.sum() / 2),
    ("Laplace", "real", lambda o, s, x: -D.Laplace(o, s.exp()).log_prob(x).sum()),
    ("negative binomial", "counts", lambda o, s, x: -D.NegativeBinomial(s.exp(), logits=o).log_prob(x).sum()),
    (OTHER, "counts", zero_inflated),
    (OTHER, "levels", binned_logistic),
    (OTHER, "real", lambda o, s, x: -D.StudentT(6.0, o, s.exp()).log_prob(x).sum()),
    (OTHER, "grey", lambda o, s, x: -D.Gamma(2 + o.exp(), s.exp()).log_prob(x).sum()),
]
WRONG = [
    ("sigmoid-twice", "bits", lambda o, x: bce(o.sigmoid(), x)),
    ("sigmoid-twice", "grey", lambda o, x: F.binary_cross_entropy(o.sigmoid().sigmoid(), x, reduction="sum")),
    ("sigmoid-twice", "one-hot", lambda o, x: F.cross_entropy(o.softmax(1), x.argmax(1), reduction="sum")),
    ("target-swapped", "bits", lambda o, x: F.binary_cross_entropy(x, o.sigmoid(), reduction="sum")),
    ("target-swapped", "grey", lambda o, x: bce(x, o)),
    ("target-swapped", "grey", lambda o, x: guarded(x, o.sigmoid())),
    ("activation-on-head", "bits", lambda o, x: bce(o.relu(), x)),
    ("activation-on-head", "bits", lambda o, x: bce(o.tanh(), x)),
    ("activation-on-head", "real", lambda o, x: F.mse_loss(o.relu(), x, reduction="sum")),
    ("activation-on-head", "signed", lambda o, x: F.l1_loss(o.sigmoid(), x, reduction="sum")),
    ("activation-on-head", "counts", lambda o, x: F.poisson_nll_loss(o.exp(), x, reduction="sum")),
    ("data-outside-support", "real", bce),
    ("data-outside-support", "real", lambda o, x: F.poisson_nll_loss(o, x, reduction="sum")),
    ("likelihood-unnormalised", "bits", lambda o, x: -(x * F.logsigmoid(o)).sum()),
    ("likelihood-unnormalised", "bits", lambda o, x: -(x * F.logsigmoid(o) + (1 - x) * (1 - F.logsigmoid(o))).sum()),
    ("likelihood-unnormalised", "bits", lambda o, x: (bce(o, x, "none") + x * F.softplus(-o)).sum()),
    ("likelihood-unnormalised", "one-hot", lambda o, x: F.nll_loss(o.softmax(1), x.argmax(1), reduction="sum")),
    ("likelihood-unnormalised", "counts", lambda o, x: (x.add(1).lgamma() - x * o).sum()),
    ("rows-mixed", "real", lambda o, x: ((o[:, None] - x) ** 2).sum()),
    ("rows-mixed", "bits", lambda o, x: bce(o, x.roll(1, 0))),
    ("rows-mixed", "bits", lambda o, x: bce(o.flip(0), x)),
    ("rows-mixed", "bits", lambda o, x: bce(o, x.T.reshape(ROWS, PIXELS))),
    ("rows-mixed", "bits", lambda o, x: bce(o, x[:1].expand_as(x))),
    ("rows-mixed", "counts", lambda o, x: -(x * o.log_softmax(0)).sum()),
    ("gradient-mismatch", "bits", lambda o, x: bce(o, x) + bce(o, x).detach()),
    ("gradient-mismatch", "bits", lambda o, x: bce(o.detach(), x)),
]
WRONG_WITH_TWO_HEADS = [
    ("likelihood-unnormalised", lambda o, s, x: ((x - o) ** 2 / s.exp()).sum()),
    ("likelihood-unnormalised", lambda o, s, x: ((x - o) ** 2 / s.exp() - s).sum() / 2),
    ("likelihood-unnormalised", lambda o, s, x: (((x - o) / s.exp()) ** 2 + s.exp()).sum() / 2),
    ("likelihood-unnormalised", lambda o, s, x: 3.5 * torch.log1p(((x - o) / s.exp()) ** 2 / 6).sum()),
    ("heads-share-output", lambda o, s, x: -log_normal(x, o, o).sum()),
    ("activation-on-head", lambda o, s, x: -log_normal(x / 4, o, s.relu()).sum()),
]


@pytest.mark.parametrize(("name", "data", "error"), RIGHT)
def test_right_likelihoods(name, data, error):
    assert_passes(audit(error=error, data=data), likelihood=name)


@pytest.mark.parametrize(("name", "data", "error"), TWO_HEADS)
def test_right_likelihoods_of_two_heads(name, data, error):
    report = audit(error2=error, data=data)
    assert_passes(report, likelihood=name)
    assert report.decoder_variance is None


@pytest.mark.parametrize(("cause", "data", "error"), WRONG)
def test_wrong_likelihoods(cause, data, error):
    assert_fails(audit(error=error, data=data), "likelihood", cause)


@pytest.mark.parametrize(("cause", "error"), WRONG_WITH_TWO_HEADS)
def test_wrong_likelihoods_of_two_heads(cause, error):
    assert_fails(audit(error2=error, data="real"), "likelihood", cause)


@pytest.mark.parametrize(
    "error",
    [lambda o, s, x: -D.Normal(o, s.exp()).log_prob(x).sum(), lambda o, s, x: (((x - o) / s.exp()) ** 2 / 2 + s).sum()],
)
def test_a_variance_that_is_a_parameter(error):
    log_sigma = nn.Parameter(torch.zeros(()))
    assert_passes(audit(error=lambda o, x: error(o, log_sigma, x), data="real"), likelihood="Gaussian")


def test_a_missing_log_2pi_is_stated_and_fails_only_a_strict_audit():
    options = {"error2": lambda o, s, x: ((x - o) ** 2 / s.exp() + s).sum() / 2, "data": "real"}
    assert audit(**options).conventions["constant"] == pytest.approx(PIXELS * LOG_2PI / 2)
    assert_fails(audit(**options, strict=True), "likelihood", "gaussian-constant-dropped")
    assert "constant" not in audit(error2=TWO_HEADS[0][2], data="real").conventions


@pytest.mark.parametrize(
    "further",
    [lambda o, x: 0.1 * F.mse_loss(o.sigmoid(), x), lambda o, x: o.diff().abs().mean(), lambda o, x: o.pow(2).sum()],
)
def test_a_further_term_on_the_outputs_is_listed(further):
    assert_passes(audit(error=lambda o, x: bce(o, x) + further(o, x)), likelihood="Bernoulli", **{"further terms": 1})


def test_a_classifier_a_critic_and_weight_decay_are_further_terms():
    net, x = net_and_data()
    classifier, critic, labels = nn.Linear(LATENTS, 4), nn.Linear(PIXELS, HIDDEN), torch.randint(4, (ROWS,))

    def loss():
        m, v = net.encode(x)
        z = draw(m, v)
        total = bce(net.decode(z), x) + kl_entries(m, v).sum()
        total = total + 10 * F.cross_entropy(classifier(z), labels)
        total = total + F.mse_loss(critic(net.decode(z)), critic(x))
        return total + 1e-3 * sum(weight.pow(2).sum() for weight in net.parameters())

    assert_passes(refvae.audit(loss), likelihood="Bernoulli", **{"further terms": 3})


@pytest.mark.parametrize(
    ("reason", "error"),
    [("not-entrywise", lambda o, x: (o - x).norm()), ("no-total", lambda o, x: -F.cosine_similarity(o, x).sum())],
)
def test_what_is_not_scored_entry_by_entry_is_unchecked(reason, error):
    assert_unchecked(audit(error=error, data="real"), likelihood=reason, balance="needs-both")


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        ("log-clamped", lambda o, x: guarded(o.sigmoid(), x)),
        ("log-clamped", lambda o, x: F.binary_cross_entropy(o.sigmoid(), x, reduction="sum")),
        ("kink-at-zero", lambda o, x: (o.clamp(min=0) - o * x + (-o.abs()).exp().log1p()).sum()),
        ("overflow", lambda o, x: ((1 + o.exp()).log() - o * x).sum()),
    ],
)
def test_limits_of_range(limit, error):
    report = audit(error=error)
    assert (report.verdict, list(report.limits)) == ("pass", [limit])
    assert_fails(audit(error=error, strict=True), "likelihood", limit)


def test_the_plain_vae_has_no_limit_even_when_strict():
    assert_passes(audit(strict=True))


def test_densities_on_the_positive_numbers_are_not_failed():
    assert_passes(audit(error=lambda o, x: -D.Exponential(o.exp()).log_prob(x).sum(), data="grey"), likelihood=OTHER)
    assert_passes(audit(error=lambda o, x: -D.HalfNormal(o.exp()).log_prob(x).sum(), data="grey"))
    assert audit(error2=lambda o, s, x: -D.LogNormal(o, s.exp()).log_prob(x).sum(), data="grey").verdict != "fail"


def test_a_rate_that_is_exponentiated_twice():
    report = audit(error=lambda o, x: F.poisson_nll_loss(o.exp(), x, reduction="sum"), data="counts")
    assert_fails(report, "likelihood", "activation-on-head")
    assert "cannot go below 1, but" in str(report)


def test_a_recurrent_decoder_that_is_fed_z_at_each_step_keeps_its_rows():
    (net, x), cell, out = net_and_data(), nn.GRU(LATENTS, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 1)

    def loss():
        m, v = net.encode(x)
        states, _ = cell(draw(m, v)[:, None].repeat(1, PIXELS, 1))
        return bce(out(states)[..., 0], x) + kl_entries(m, v).sum()

    assert_passes(refvae.audit(loss))


@pytest.mark.parametrize(
    "sample",
    [
        lambda m, v: draw(m, v).T.reshape(ROWS, LATENTS),
        lambda m, v: draw(m, v)[:1].expand(ROWS, LATENTS),
        lambda m, v: draw(m, v.roll(1, 0)),
    ],
)
def test_a_decoder_that_is_given_another_rows_latents(sample):
    assert "rows-mixed" in audit(sample=sample).causes
