import math

import pytest

import refvae
from tests.measuring.step.small import (
    LATENTS,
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
    log_prior,
    net_and_data,
    torch,
)

DRAWS = 5
SQUARED = {"error": lambda o, x: F.mse_loss(o, x, reduction="sum"), "data": "real"}
SIZES = [
    ("likelihood-averaged", PIXELS),
    ("likelihood-averaged", PIXELS * ROWS),
    ("kl-averaged", 1 / LATENTS),
    ("kl-averaged", 1 / LATENTS / ROWS),
    ("kl-weighted", PIXELS / LATENTS),
    ("kl-weighted", 1 / ROWS),
    ("kl-weighted", ROWS),
]


def weighted(weight):
    return lambda error, kl: error + weight * kl


@pytest.mark.parametrize("factor", [1, 1 / ROWS, 1 / ROWS / PIXELS, 65536, -1, -0.37])
def test_any_factor_on_the_whole(factor):
    report = audit(total=lambda error, kl: factor * (error + kl))
    assert_passes(report, objective="loss" if factor > 0 else "elbo")
    assert report.kl_weight == 1


@pytest.mark.parametrize("options", [{}, SQUARED])
@pytest.mark.parametrize(("cause", "weight"), SIZES)
def test_a_weight_that_the_sizes_explain(cause, weight, options):
    report = audit(total=weighted(weight), **options)
    assert_fails(report, "balance", cause)
    assert report.kl_weight == pytest.approx(weight, rel=1e-5)
    assert "beta=" not in str(report)


def test_a_weight_that_someone_chose_has_to_be_declared():
    report = audit(total=weighted(4))
    assert_fails(report, "balance", "kl-weighted")
    assert "beta=4" in str(report)
    assert_passes(audit(total=weighted(4), beta=4), beta=4)
    assert_fails(audit(beta=4), "balance", "kl-weighted")
    assert_fails(audit(total=weighted(4 / LATENTS), beta=4), "balance", "kl-averaged")


def test_a_kl_of_weight_zero_is_still_judged():
    assert_passes(audit(total=weighted(0), beta=0))
    assert_unchecked(audit(total=weighted(0)), balance="warm-up")
    assert_fails(audit(total=weighted(0), beta=0, kl=lambda m, v, z: (m**2 + v.exp() + v).sum()), "kl", "kl-formula")


@pytest.mark.parametrize("options", [{}, SQUARED])
def test_the_sign_and_a_missing_kl(options):
    assert_fails(audit(total=weighted(-1), **options), "balance", "kl-sign")
    for beta in (None, 2):
        report = audit(kl=lambda m, v, z: 5.0, beta=beta, **options)
        assert_fails(report, "balance", "kl-weighted")
        assert "beta=" not in str(report)


def test_declaring_a_weight_of_zero_does_not_pass_a_loss_without_a_kl():
    assert_unchecked(audit(kl=lambda m, v, z: 5.0, beta=0), kl="no-kl")


def test_a_kl_of_only_some_latents():
    assert_fails(audit(kl=lambda m, v, z: kl_entries(m, v)[0].sum()), "balance", "kl-weighted")


def test_where_sizes_tie_both_readings_are_given():
    net, x = net_and_data()

    def loss():
        m, v = net.encode(x[:LATENTS])
        return bce(net.decode(draw(m, v)), x[:LATENTS]) + kl_entries(m, v).sum() / LATENTS

    report = refvae.audit(loss)
    assert "3 latents" in str(report)
    assert "3 rows" in str(report)


@pytest.mark.parametrize(
    ("weight", "options", "variance"),
    [(1, {}, 0.5), (2, {}, 1), (1e-6, {}, 5e-7), (0.8, {"beta": 4}, 0.1), (0.6, {"decoder_variance": 0.3}, 0.3)],
)
def test_a_squared_error_is_an_elbo_for_some_variance(weight, options, variance):
    report = audit(total=weighted(weight), **SQUARED, **options)
    assert_passes(report)
    assert report.decoder_variance == pytest.approx(variance)


def test_a_squared_error_may_not_contradict_the_declared_variance():
    report = audit(error=lambda o, x: -D.Normal(o, math.exp(0.5)).log_prob(x).sum(), data="real", decoder_variance=1)
    assert_fails(report, "balance", "kl-weighted")
    assert report.decoder_variance == pytest.approx(math.e)


def test_a_spelled_out_variance_is_not_taken_for_a_size():
    def error(o, x):
        return -D.Normal(o, (ROWS / 2) ** 0.5).log_prob(x).sum()

    assert_passes(audit(error=error, data="real"))
    assert_fails(audit(error=error, data="real", total=weighted(PIXELS)), "balance", "likelihood-averaged")


def test_rows_with_weights_of_their_own():
    weights = torch.linspace(0.5, 2, ROWS)[:, None]
    options = {"error": lambda o, x: (weights * bce(o, x, "none")).sum()}
    assert_passes(audit(**options, kl=lambda m, v, z: (weights * kl_entries(m, v)).sum()))
    assert_unchecked(audit(**options), balance="uneven-weights")


def several_draws(pool, is_stl=False, has_hook=False, analytic=False, **options):
    def loss(net, x):
        m, v = net.encode(x)
        z = draw(m.expand(DRAWS, ROWS, LATENTS), v)
        log_q = log_normal(z, m.detach(), v.detach()) if is_stl else log_normal(z, m, v)
        kl = kl_entries(m, v) if analytic else log_q - log_prior(z)
        log_weights = -bce(net.decode(z), x.expand(DRAWS, -1, -1), "none").sum(2) - kl.sum(-1)
        if has_hook:
            shares = log_weights.softmax(0).detach()
            z.register_hook(lambda gradient: shares[..., None] * gradient)
        return -pool(log_weights)

    return refvae.audit(loss, *net_and_data(), **options)


def bound(w):
    return (w.logsumexp(0) - math.log(DRAWS)).mean()


def surrogate(w):
    return (w.softmax(0).detach() * w).sum(0).mean()


def shifted_by_hand(w):
    top = w.max(0).values
    return (top + (w - top).exp().mean(0).log()).sum()


@pytest.mark.parametrize(("pool", "name"), [(bound, "bound"), (shifted_by_hand, "bound"), (surrogate, "surrogate")])
def test_the_importance_weighted_bound(pool, name):
    report = several_draws(pool)
    assert_passes(report, pool=name)
    assert "constant" not in report.conventions


def test_averaged_draws_pass_unless_the_bound_was_meant():
    assert_passes(several_draws(torch.mean))
    assert_passes(several_draws(torch.mean, analytic=True))
    assert_fails(several_draws(torch.mean, estimator="iwae"), "balance", "iwae-mean-of-logs")


def test_dreg():
    assert_passes(several_draws(surrogate, is_stl=True, has_hook=True), kl="dreg")
    assert_unchecked(several_draws(surrogate, is_stl=True), kl="bound-gradient", balance="needs-both")
    assert_unchecked(several_draws(surrogate, has_hook=True), kl="bound-gradient", balance="needs-both")


@pytest.mark.parametrize(
    ("cause", "pool"),
    [
        ("iwae-wrong-axis", lambda w: w.logsumexp(1).mean()),
        ("iwae-wrong-axis", lambda w: w.sum(1).logsumexp(0)),
        ("iwae-wrong-axis", lambda w: w.view(ROWS, DRAWS).logsumexp(1).mean()),
        ("iwae-wrong-axis", lambda w: w.flatten().logsumexp(0)),
        ("iwae-weights-not-detached", lambda w: (w.softmax(0) * w).sum(0).mean()),
        ("likelihood-averaged", lambda w: bound(w / PIXELS)),
        ("iwae-sign", lambda w: -bound(-w)),
    ],
)
def test_wrong_pools(cause, pool):
    assert_fails(several_draws(pool), "balance", cause)


def test_a_bound_needs_the_sampled_kl():
    assert_fails(several_draws(bound, analytic=True), "kl", "kl-formula")


def test_a_missing_log_k_is_stated_and_fails_only_a_strict_audit():
    assert several_draws(lambda w: w.logsumexp(0).mean()).conventions["constant"] == pytest.approx(math.log(DRAWS))
    assert "iwae-log-k-missing" in several_draws(lambda w: w.logsumexp(0).mean(), strict=True).causes


def test_weights_exponentiated_without_a_shift():
    report = several_draws(lambda w: w.exp().mean(0).log().mean())
    assert report.verdict == "pass"
    assert "without a shift" in report.limits["overflow"]


def test_draws_in_a_loop():
    def loss(net, x, count):
        m, v = net.encode(x)
        return sum(bce(net.decode(draw(m, v)), x) for _ in range(DRAWS)) / count + kl_entries(m, v).sum()

    assert_passes(refvae.audit(loss, *net_and_data(), DRAWS))
    report = refvae.audit(loss, *net_and_data(), 1)
    assert_fails(report, "balance", "kl-weighted")
    assert "5 draws" in str(report)


def test_draws_and_data_repeated_in_different_orders():
    def loss(net, x, repeated):
        m, v = net.encode(x)
        z = draw(m.repeat(DRAWS, 1), v.repeat(DRAWS, 1))
        return bce(net.decode(z), repeated(x)) / DRAWS + kl_entries(m, v).sum()

    assert_passes(refvae.audit(loss, *net_and_data(), lambda x: x.repeat(DRAWS, 1)))
    report = refvae.audit(loss, *net_and_data(), lambda x: x.repeat_interleave(DRAWS, 0))
    assert_fails(report, "likelihood", "rows-mixed")


def test_a_kl_that_is_clamped_to_a_constant():
    assert_fails(audit(kl=lambda m, v, z: kl_entries(m, v).sum().clamp(0, 0)), "balance", "kl-weighted")


def test_weights_that_underflow_at_the_size_of_the_data():
    x, heads, out = torch.rand(ROWS, 784).round(), torch.nn.Linear(784, 2 * LATENTS), torch.nn.Linear(LATENTS, 784)

    def loss():
        m, v = heads(x).chunk(2, 1)
        z = draw(m.expand(DRAWS, -1, -1), v)
        log_weights = (log_prior(z) - log_normal(z, m, v)).sum(2) - bce(out(z), x.expand(DRAWS, -1, -1), "none").sum(2)
        return -log_weights.exp().mean(0).log().mean()

    assert_fails(refvae.audit(loss), "balance", "overflow")


@pytest.mark.parametrize(("cause", "axes"), [("kl-averaged", (2, 3)), ("kl-averaged", (1,))])
def test_spatial_latents_averaged_over_some_axes(cause, axes):
    x, heads, out = torch.rand(5, 1, 14, 14), torch.nn.Conv2d(1, 6, 2, 2), torch.nn.ConvTranspose2d(3, 1, 2, 2)

    def loss():
        m, v = heads(x).chunk(2, 1)
        return F.mse_loss(out(draw(m, v)), x, reduction="sum") + kl_entries(m, v).mean(axes).sum()

    assert_fails(refvae.audit(loss), "balance", cause)


def test_one_draw_that_is_scored_several_times():
    def error(o, x):
        return bce(torch.cat([o] * DRAWS), torch.cat([x] * DRAWS))

    assert_passes(audit(error=lambda o, x: error(o, x) / DRAWS))
    assert_unchecked(audit(error=error), balance="scored-often")


def test_a_huber_loss_that_is_averaged_over_the_pixels():
    report = audit(error=lambda o, x: F.huber_loss(o, x, reduction="none").mean(1).sum(), data="real")
    assert_fails(report, "balance", "likelihood-averaged")
