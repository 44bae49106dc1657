import math

import pytest

import refvae
from tests.measuring.step.small import (
    HIDDEN,
    LATENTS,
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
    log_prior,
    net_and_data,
    nn,
    sampled_kl,
    torch,
)


def q(m, v):
    return D.Normal(m, (v / 2).exp())


RIGHT = [
    ("analytic", lambda m, v, z: -0.5 * torch.sum(1 + v - m.pow(2) - v.exp())),
    ("analytic", lambda m, v, z: m.pow(2).add_(v.exp()).mul_(-1).add_(1).add_(v).sum().mul_(-0.5)),
    ("analytic", lambda m, v, z: (m.norm() ** 2 + v.exp().sum() - v.sum() - m.numel()) / 2),
    ("analytic", lambda m, v, z: (torch.einsum("bk,bk->", m, m) + (v.exp() - v - 1).sum()) / 2),
    ("analytic", lambda m, v, z: sum(kl_entries(a, b).sum() for a, b in zip(m, v, strict=True))),
    ("analytic", lambda m, v, z: (m**2 + v.exp() - torch.log(v.exp() + 1e-6) - 1).sum() / 2),
    ("analytic", lambda m, v, z: D.kl_divergence(q(m, v), D.Normal(0.0, 1.0)).sum()),
    ("analytic", lambda m, v, z: D.kl_divergence(q(m, v), D.Normal(0.5, 2.0)).sum()),
    (
        "analytic",
        lambda m, v, z: D.kl_divergence(
            D.MultivariateNormal(m, torch.diag_embed(v.exp())),
            D.MultivariateNormal(torch.zeros(LATENTS), torch.eye(LATENTS)),
        ).sum(),
    ),
    ("sampled", sampled_kl),
    ("sampled", lambda m, v, z: q(m, v).log_prob(z).sum() - D.Normal(0.0, 1.0).log_prob(z).sum()),
    ("sampled", lambda m, v, z: -q(m, v).entropy().sum() - log_prior(z).sum()),
    ("stl", lambda m, v, z: sampled_kl(m.detach(), v.detach(), z)),
]
WRONG = [
    ("kl-sigma-for-variance", lambda m, v, z: (m**2 + (v / 2).exp() - v - 1).sum() / 2),
    ("kl-sigma-for-variance", lambda m, v, z: kl_entries(m, v / 2).sum()),
    ("kl-sigma-for-variance", lambda m, v, z: (m**2 + v.exp() - v / 2 - 1).sum() / 2),
    ("kl-reversed", lambda m, v, z: D.kl_divergence(D.Normal(0.0, 1.0), q(m, v)).sum()),
    ("kl-detached", lambda m, v, z: kl_entries(m, v).sum().detach()),
    ("kl-detached", lambda m, v, z: kl_entries(m, v).sum().item()),
    ("kl-detached", lambda m, v, z: kl_entries(m.data, v.data).sum()),
    ("kl-detached", lambda m, v, z: sampled_kl(m, v, z).detach()),
    ("prior-gradient-missing", lambda m, v, z: (log_normal(z, m, v) - log_prior(z.detach())).sum()),
    ("gradient-mismatch", lambda m, v, z: kl_entries(m, v.detach()).sum()),
]
FORMULAS = {
    "Σ   μ² +   σ² − log σ − ½": lambda m, v, z: (m**2 + v.exp() - v / 2 - 0.5).sum(),
    "Σ ½ μ² + ½ σ² + log σ − ½": lambda m, v, z: (m**2 + v.exp() + v - 1).sum() / 2,
    "Σ ½ μ² − ½ σ² − log σ − ½": lambda m, v, z: -(1 + v - m**2 + v.exp()).sum() / 2,
    "Σ        ½ σ² − log σ + ½ μ − ½": lambda m, v, z: (m + v.exp() - v - 1).sum() / 2,
    "Σ        ½ σ² − log σ − ½": lambda m, v, z: (v.exp() - v - 1).sum() / 2,
    "Σ ½ μ²        − log σ + ½ σ⁴ − ½": lambda m, v, z: (m**2 + v.exp() ** 2 - v - 1).sum() / 2,
    "Σ ½ μ²        − log σ + 2 (log σ)² − ½": lambda m, v, z: (m**2 + v**2 - v - 1).sum() / 2,
    "Σ ½ μ² + 0.49 σ² − log σ − ½": lambda m, v, z: (m**2 + 0.98 * v.exp() - v - 1).sum() / 2,
    "Σ ½ μ² + ½ σ²": lambda m, v, z: (z**2).sum() / 2,
}
FREE_BITS = [
    lambda m, v, z: kl_entries(m, v).clamp(min=0.5).sum(),
    lambda m, v, z: ROWS * kl_entries(m, v).mean(0).clamp(min=2.0).sum(),
    lambda m, v, z: torch.max(kl_entries(m, v).sum(1), torch.tensor(3.0)).sum(),
    lambda m, v, z: ((kl_entries(m, v) > 0.2).float() * kl_entries(m, v)).sum(),
    lambda m, v, z: ROWS * (kl_entries(m, v).sum(1).mean() - 25).abs(),
]


@pytest.mark.parametrize(("form", "kl"), RIGHT)
def test_right_forms(form, kl):
    report = audit(kl=kl)
    assert_passes(report, kl=form)
    assert report.kl_weight == pytest.approx(1, rel=1e-4)
    assert "constant" not in report.conventions


@pytest.mark.parametrize(("cause", "kl"), WRONG)
def test_named_faults(cause, kl):
    assert_fails(audit(kl=kl), "kl", cause)


@pytest.mark.parametrize("formula", FORMULAS)
def test_any_other_slip_is_shown_as_its_formula(formula):
    report = audit(kl=FORMULAS[formula])
    assert_fails(report, "kl", "kl-formula")
    assert f"yours {formula}".split() in [line.split() for line in str(report).splitlines()], str(report)


def test_the_report_points_to_the_line_and_says_what_follows():
    kl = next(iter(FORMULAS.values()))
    report = audit(kl=kl)
    assert (report.file, report.line) == (__file__, kl.__code__.co_firstlineno)
    assert "the ½ is missing on μ² and σ²" in str(report)
    assert "least at σ = 0.71" in str(report)
    assert report.parts == {"sample": "pass", "kl": "fail", "likelihood": "pass", "balance": "pass"}


def test_a_head_that_the_sample_reads_in_another_way():
    assert_fails(audit(sample=lambda m, v: m + F.softplus(v) * torch.randn_like(m)), "kl", "kl-formula")


@pytest.mark.parametrize("kl", FREE_BITS)
def test_free_bits_pass_by_name(kl):
    assert_passes(audit(kl=kl), **{"free bits": "yes"})


def test_free_bits_taken_by_python_are_no_missing_kl():
    assert_unchecked(
        audit(kl=lambda m, v, z: max(kl_entries(m, v).sum(), 100.0)), kl="kl-elsewhere", balance="needs-both"
    )


def test_a_missing_constant_is_stated_and_fails_only_a_strict_audit():
    options = {"kl": lambda m, v, z: (m**2 + v.exp() - v).sum() / 2}
    report = audit(**options)
    assert_passes(report)
    assert report.conventions["constant"] == pytest.approx(-LATENTS / 2)
    assert "1.5 nats a row below" in str(report)
    assert_fails(audit(**options, strict=True), "kl", "kl-constant")


@pytest.mark.parametrize(
    "further",
    [
        lambda m, z: 0.1 * m.abs().mean(),
        lambda m, z: torch.cov(m.T).pow(2).sum(),
        lambda m, z: torch.cdist(z, z).mean(),
    ],
)
def test_a_further_term_on_the_heads_is_listed(further):
    report = audit(kl=lambda m, v, z: kl_entries(m, v).sum() + further(m, z))
    assert_passes(report, **{"further terms": 1})
    assert "Not checked: a further term" in str(report)


def test_a_further_term_does_not_hide_a_slip():
    report = audit(kl=lambda m, v, z: (m**2 + v.exp() - v / 2 - 0.5).sum() + torch.cov(m.T).pow(2).sum())
    assert_fails(report, "kl", "kl-formula")


def general_kl(m, v, pm, pv):
    return (pv - v + (v.exp() + (m - pm) ** 2) / pv.exp() - 1).sum() / 2


def with_a_learned_prior(kl):
    net, x = net_and_data()
    prior, label = nn.Linear(5, 2 * LATENTS), torch.randn(ROWS, 5)

    def loss():
        m, v = net.encode(x)
        return bce(net.decode(draw(m, v)), x) + kl(m, v, *prior(label).chunk(2, 1))

    return refvae.audit(loss)


def test_a_prior_with_heads_of_its_own():
    assert_passes(with_a_learned_prior(general_kl), prior="learned Gaussian")


@pytest.mark.parametrize(
    ("cause", "kl"),
    [
        ("kl-reversed", lambda m, v, pm, pv: general_kl(pm, pv, m, v)),
        ("kl-formula", lambda m, v, pm, pv: ((v.exp() + (m - pm) ** 2) / pv.exp() - v - 1).sum() / 2),
        ("kl-formula", lambda m, v, pm, pv: (pv - v + v.exp() + (m - pm) ** 2 / pv.exp() - 1).sum() / 2),
        ("kl-formula", lambda m, v, pm, pv: ((pv - v) / 2 + (v.exp() + (m - pm) ** 2) / pv.exp() - 0.5).sum()),
    ],
)
def test_slips_with_such_a_prior(cause, kl):
    assert_fails(with_a_learned_prior(kl), "kl", cause)


def test_kl_balancing_passes_with_its_shares():
    def balanced(m, v, pm, pv):
        return 0.8 * general_kl(m.detach(), v.detach(), pm, pv) + 0.2 * general_kl(m, v, pm.detach(), pv.detach())

    assert_passes(with_a_learned_prior(balanced), **{"kl balancing": {"posterior": 0.2, "prior": 0.8}})


def two_groups(weight, lower_kl=general_kl):
    net, x = net_and_data()
    top, down = nn.Linear(HIDDEN, 2 * 2), nn.Linear(2, 2 * LATENTS)

    def loss():
        top_m, top_v = top(net.enc(x)).chunk(2, 1)
        pm, pv = down(draw(top_m, top_v)).chunk(2, 1)
        m, v = net.encode(x)
        total = bce(net.decode(draw(m + pm, v)), x) + lower_kl(m + pm, v, pm, pv)
        return total + weight * kl_entries(top_m, top_v).sum() if weight else total

    return refvae.audit(loss)


def test_every_group_of_latents_needs_its_kl():
    assert_passes(two_groups(1))
    assert_fails(two_groups(0), "balance", "kl-weighted")
    assert_fails(two_groups(0.3), "balance", "kl-weighted")
    assert_fails(two_groups(1, lambda m, v, pm, pv: general_kl(m, v / 2, pm, pv)), "kl", "kl-sigma-for-variance")


def mixture(m, v, z):
    centres = torch.linspace(-1, 1, 5)[:, None, None]
    return log_normal(z, m, v).sum() - (log_prior(z - centres).sum(2).logsumexp(0) - math.log(5)).sum()


def total_correlation(m, v, z):
    pairs = log_normal(z[:, None], m, v)
    joint, product = pairs.sum(2).logsumexp(1).sum(), pairs.logsumexp(1).sum()
    return (log_normal(z, m, v).sum() - joint) + 6 * (joint - product) + (product - log_prior(z).sum())


@pytest.mark.parametrize("kl", [mixture, lambda m, v, z: (log_normal(z, m, v) + z.abs()).sum()])
def test_other_priors_and_divergences_are_unchecked(kl):
    assert_unchecked(audit(kl=kl), kl="unknown-kl", balance="needs-both")


def test_a_total_correlation_is_a_further_term():
    assert_passes(audit(kl=total_correlation), **{"further terms": 1})


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_flow_is_unchecked(is_exact):
    net, x = net_and_data()
    u, w = nn.Parameter(0.1 * torch.randn(LATENTS)), nn.Linear(LATENTS, 1)

    def loss():
        m, v = net.encode(x)
        before = draw(m, v)
        t = w(before).tanh()
        z, log_det = before + u * t, (1 + (1 - t**2) * (w.weight * u).sum()).log().sum()
        kl = kl_entries(m, v).sum() if is_exact else (log_normal(before, m, v) - log_prior(z)).sum()
        return bce(net.decode(z), x) + kl - log_det

    assert_unchecked(refvae.audit(loss), kl="flow", balance="needs-both")


@pytest.mark.parametrize(
    "sample", [lambda m, v: F.gumbel_softmax(m), lambda m, v: D.OneHotCategoricalStraightThrough(logits=m).rsample()]
)
def test_discrete_latents_are_unchecked(sample):
    report = audit(sample=sample, kl=lambda m, v, z: (m.softmax(1) * m.log_softmax(1)).sum())
    assert_unchecked(report, sample="not-gaussian", kl="no-sample", balance="needs-both")
