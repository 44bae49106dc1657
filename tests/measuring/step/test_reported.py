"""Inputs on which an earlier judge was wrong. Each was met in public code, and stands for its kind."""

import math

import pytest

import refvae
from tests.measuring.step.small import (
    HIDDEN,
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
    exact_kl,
    kl_entries,
    log_normal,
    log_prior,
    net_and_data,
    nn,
    sampled_kl,
    torch,
)  # fmt: skip


def plain(net, x):
    m, v = net.encode(x)
    return bce(net.decode(draw(m, v)), x) + exact_kl(m, v, None)


def test_a_nan_in_the_batch_or_in_a_weight_is_named_with_its_place():
    net, x = net_and_data()
    x[3, 5] = math.nan
    report = refvae.audit(plain, net, x)
    assert (report.causes, report.limits) == (["not-finite"], {})
    assert "entry [3, 5] of the batch is NaN" in str(report)

    net, x = net_and_data()
    net.out.weight.data[2, 1] = math.nan
    report = refvae.audit(plain, net, x)
    assert (report.parts["likelihood"], report.causes) == ("fail", ["not-finite"])
    assert "entry [2, 1] of out.weight is NaN" in str(report)


def test_an_overflow_is_named_with_its_line_and_its_operand():
    report = audit(heads=lambda m, v: (m, 0 * v + 91))
    assert (report.parts["kl"], report.line) == ("fail", kl_entries.__code__.co_firstlineno + 1)
    assert "the first to give inf, when it is given 91" in str(report)


@pytest.mark.parametrize("floor", [0.01, 3, 300])
def test_a_floor_does_not_hide_a_detached_kl(floor):
    def kl(m, v, z):
        return kl_entries(m.detach(), v.detach()).sum(1).clamp(min=floor).sum()

    assert_fails(audit(kl=kl), "kl", "kl-detached")


def test_a_log_variance_that_is_an_exponential():
    assert_fails(audit(heads=lambda m, v: (m, v.exp())), "sample", "activation-on-head")


def test_a_factor_of_zero_hides_no_fault():
    assert_fails(audit(total=lambda error, kl: error - 0.0 * kl, beta=0), "balance", "kl-sign")
    averaged = audit(error=lambda o, x: bce(o, x, "none").mean(1).sum(), total=lambda error, kl: error + 0 * kl, beta=0)
    assert_fails(averaged, "balance", "likelihood-averaged")
    squared = audit(error=lambda o, x: F.mse_loss(o, x), total=lambda error, kl: error + 0.0 * kl, beta=0)
    assert_unchecked(squared, balance="warm-up")


def test_a_warm_up_from_zero_is_no_fault():
    assert_unchecked(audit(total=lambda error, kl: error + 0.0 * kl), balance="warm-up")
    folded = audit(kl=lambda m, v, z: -0.5 * 0.0 * (1 + v - m**2 - v.exp()).sum(), beta=0)
    assert_passes(folded, beta=0)
    assert folded.kl_weight == 0


def test_truncated_noise():
    report = audit(sample=lambda m, v: m + (v / 2).exp() * nn.init.trunc_normal_(torch.empty_like(m), a=-1, b=1))
    assert_fails(report, "sample")
    assert "the noise is not standard normal" in str(report)


def test_rows_that_a_repeat_mixes_before_a_recurrent_decoder():
    (net, x), cell, out = net_and_data(), nn.GRU(LATENTS, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 1)

    def loss():
        m, v = net.encode(x)
        states, _ = cell(draw(m, v).repeat(PIXELS, 1).view(ROWS, PIXELS, LATENTS))
        return bce(out(states)[..., 0], x) + kl_entries(m, v).sum()

    assert_fails(refvae.audit(loss), "likelihood", "rows-mixed")


def test_bits_of_a_softmax_are_no_categorical():
    report = audit(error=lambda o, x: F.binary_cross_entropy(o.softmax(1), x, reduction="sum"), data="one-hot")
    assert_unchecked(report, likelihood="softmax-as-bernoulli")
    assert "no categorical likelihood" in str(report)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("divisor", "name"), [(1, "sum"), (ROWS, "mean"), (ROWS * PIXELS * math.log(2), "bits per dimension")]
)
def test_an_evaluation_is_judged_by_its_value(context, divisor, name):
    report = refvae.audit(context()(lambda net, x: plain(net, x) / divisor), *net_and_data())
    assert_passes(report, mode="evaluation", reduction=name)


def test_in_an_evaluation_constants_count():
    def loss(net, x):
        m, v = net.encode(x)
        return (bce(net.decode(draw(m, v)), x) + (m**2 + v.exp() - v).sum() / 2).item()

    assert_fails(refvae.audit(torch.no_grad()(loss), *net_and_data()), "kl", "kl-constant")


@pytest.mark.parametrize("keeps_all", [False, True])
def test_the_evidence_of_several_batches(keeps_all):
    @torch.no_grad()
    def evidence(net, data):
        total = 0
        for x in data[:16].split(4):
            m, v = net.encode(x)
            z = draw(m.expand(5, -1, -1), v)
            log_weights = (log_prior(z) - log_normal(z, m, v)).sum(2)
            log_weights = log_weights - bce(net.decode(z), x.expand(5, -1, -1), "none").sum(2)
            total = (total if keeps_all else 0) + (log_weights.logsumexp(0) - math.log(5)).sum()
        return total / 16

    report = refvae.audit(evidence, *net_and_data())
    assert_passes(report, reduction="mean") if keeps_all else assert_unchecked(report, balance="evaluation-unit")


COMPANIONS = {
    "pooled": lambda o, x: F.mse_loss(F.avg_pool1d(o.sigmoid(), 2), F.avg_pool1d(x, 2)),
    "spectra": lambda o, x: F.l1_loss(torch.fft.rfft(o.sigmoid()).abs(), torch.fft.rfft(x).abs()),
    "labels": lambda o, x: F.cross_entropy(o[:, :4], x[:, :4].argmax(1)),
    "a label from a mean": lambda o, x: bce(o[:, 0], (x.mean(1) > 0.5).float(), "mean"),
}


@pytest.mark.parametrize("name", COMPANIONS)
@pytest.mark.parametrize("weight", [1, 5000])
def test_a_loss_on_a_summary_of_the_data_is_a_further_term(name, weight):
    def with_error(error):
        return audit(error=lambda o, x: error(o, x) + weight * COMPANIONS[name](o, x))

    assert_passes(with_error(bce), likelihood="Bernoulli", **{"further terms": 1})
    assert_fails(with_error(lambda o, x: bce(o.sigmoid(), x)), "likelihood", "sigmoid-twice")


@pytest.mark.parametrize("log_var", [0.0, -1.3])
def test_the_loss_of_a_latent_diffusion_autoencoder(log_var):
    (net, x), features, critic = net_and_data("real"), nn.Linear(PIXELS, 5).requires_grad_(False), nn.Linear(PIXELS, 1)
    log_var = nn.Parameter(torch.tensor(log_var))

    def loss(kl_weight):
        m, v = net.encode(x)
        o = net.decode(draw(m, v))
        perceptual = (features(o) - features(x)).pow(2).mean(1, keepdim=True)
        nll = (((o - x).abs() + perceptual) / log_var.exp() + log_var).sum() / ROWS
        fooling = -critic(o).mean()
        sizes = [torch.autograd.grad(each, net.out.weight, retain_graph=True)[0].norm() for each in (nll, fooling)]
        return nll + kl_weight * kl_entries(m, v).sum() / ROWS + (sizes[0] / sizes[1]).detach() * fooling

    assert_passes(refvae.audit(loss, 1e-6, beta=1e-6), likelihood="Laplace", **{"further terms": 2})
    assert_fails(refvae.audit(loss, 1e-6 / LATENTS, beta=1e-6), "balance", "kl-averaged")


def test_a_total_that_is_divided_by_a_learned_variance():
    log_var = nn.Parameter(torch.tensor(0.3))

    def error(count):
        return lambda o, x: (F.mse_loss(o, x, reduction="sum") / log_var.exp() + count * log_var) / 2

    assert_passes(audit(error=error(ROWS * PIXELS), data="real"), likelihood="Gaussian")
    assert audit(error=error(1), data="real").verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_masks_on_rows_and_on_heads(dtype):
    mask = (torch.arange(ROWS) % 4 > 0).to(dtype)

    def on_rows(net, x):
        m, v = net.encode(x)
        return ((bce(net.decode(draw(m, v)), x, "none").sum(1) + kl_entries(m, v).sum(1)) * mask).sum()

    def on_heads(net, x):
        m, v = (head * mask[:, None] for head in net.encode(x))
        return (bce(net.decode(draw(m, v)), x, "none") * mask[:, None]).sum() + kl_entries(m, v).sum()

    assert_passes(refvae.audit(on_rows, *net_and_data()))
    assert_passes(refvae.audit(on_heads, *net_and_data()))


def test_frames_that_are_scored_one_by_one_with_a_blank_among_them():
    net, x = net_and_data("grey")
    x[0] = 0

    def loss():
        m, v = net.encode(x)
        frames = net.decode(draw(m, v)).sigmoid()
        return sum(((frame - each) ** 2).sum() for frame, each in zip(frames, x, strict=True)) + exact_kl(m, v, None)

    assert_passes(refvae.audit(loss))


@pytest.mark.parametrize("shape", [(ROWS, LATENTS), (LATENTS,)])
def test_a_mean_that_is_a_parameter_of_zeros(shape):
    mean = nn.Parameter(torch.zeros(shape))
    assert_passes(audit(heads=lambda m, v: (mean.expand_as(v), v)))


@pytest.mark.parametrize("guard", [1e-12, 1e-8])
@pytest.mark.parametrize("size", [1, 1e-3])
def test_a_sigma_that_is_a_linear_head_with_small_outputs(guard, size):
    report = audit(
        heads=lambda m, s: (m, size * s),
        sample=lambda m, s: m + s * torch.randn_like(m),
        kl=lambda m, s, z: (m**2 + s**2 - 1 - (s**2 + guard).log()).sum() / 2,
    )
    assert_passes(report)


def test_weights_that_are_made_from_the_kls_and_detached():
    def kl(m, v, z):
        groups = torch.stack([kl_entries(m, v)[:, :1].sum(1), kl_entries(m, v)[:, 1:].sum(1)], 1)
        weights = groups.abs().mean(0, keepdim=True) + 0.01
        return (groups * (weights / weights.mean()).detach()).sum()

    assert_passes(audit(kl=kl), **{"kl weights": "detached"})


def test_a_bound_that_is_summed_over_chunks_of_rows():
    def of_a_chunk(net, x):
        m, v = net.encode(x)
        z = draw(m.expand(5, -1, -1), v)
        log_weights = (log_prior(z) - log_normal(z, m, v)).sum(2)
        log_weights = log_weights - bce(net.decode(z), x.expand(5, -1, -1), "none").sum(2)
        return -(log_weights.logsumexp(0) - math.log(5)).sum()

    report = refvae.audit(lambda net, x: sum(of_a_chunk(net, chunk) for chunk in x.split(9)), *net_and_data())
    assert_passes(report, pool="bound")
    assert "constant" not in report.conventions


def test_a_low_rank_update_of_frozen_weights():
    (net, x), a, b = net_and_data(), nn.Parameter(torch.randn(2, HIDDEN)), nn.Parameter(torch.zeros(PIXELS, 2))

    def loss():
        m, v = net.encode(x)
        return bce(F.linear(net.dec(draw(m, v)), net.out.weight.detach() + b @ a), x) + exact_kl(m, v, None)

    assert_passes(refvae.audit(loss))


def test_a_gradient_inside_the_forward_pass_is_not_the_training_pass():
    def loss(net, x, slip):
        m, v = net.encode(x)
        z = draw(m, v)
        probe = z.detach().requires_grad_()
        (slope,) = torch.autograd.grad(bce(net.decode(probe), x), probe)
        return bce(net.decode(z), x) + slip * exact_kl(m, v, None) + 0.1 * (z - probe + slope).pow(2).sum()

    assert_passes(refvae.audit(loss, *net_and_data(), 1))
    assert_fails(refvae.audit(loss, *net_and_data(), -1), "balance", "kl-sign")


@pytest.mark.parametrize("beta", [None, 0.5, 10])
def test_a_mean_absolute_error_with_a_chosen_weight(beta):
    options = {"error": F.l1_loss, "total": lambda error, kl: error + 10 * kl / ROWS, "data": "real"}
    assert_passes(audit(**options, beta=beta), likelihood="Laplace")


def test_a_reversed_kl_in_the_second_of_two_groups():
    (net, x), more, join = net_and_data(), nn.Linear(PIXELS, 2 * 2), nn.Linear(2, LATENTS)

    def loss():
        (m, v), (m2, v2) = net.encode(x), more(x).chunk(2, 1)
        reversed_kl = D.kl_divergence(D.Normal(0.0, 1.0), D.Normal(m2, (v2 / 2).exp())).sum()
        return bce(net.decode(draw(m, v) + join(draw(m2, v2))), x) + exact_kl(m, v, None) + reversed_kl

    assert_fails(refvae.audit(loss), "kl", "kl-reversed")


def test_a_kl_that_is_clamped_from_above():
    report = audit(kl=lambda m, v, z: kl_entries(m, v).sum().clamp(0, 1e-3))
    assert_fails(report, "kl", "kl-detached")
    assert "at most 0.001, and is above that, so it has no gradient" in str(report)
    assert "above 1000" in audit(kl=lambda m, v, z: kl_entries(m, v).sum().clamp(max=1000)).limits["kl-clamped"]


def test_tokens_that_are_written_one_by_one():
    embed, heads, out = nn.Embedding(11, 4), nn.Linear(5 * 4, 2 * LATENTS), nn.Linear(LATENTS, 5 * 11)

    def loss():
        tokens = torch.zeros(7, 5, dtype=torch.long)
        for place in range(35):
            tokens[place // 5, place % 5] = place**2 % 11
        m, v = heads(embed(tokens).flatten(1)).chunk(2, 1)
        logits = out(draw(m, v)).view(35, 11)
        return F.cross_entropy(logits, tokens.flatten(), reduction="sum") + exact_kl(m, v, None)

    assert_passes(refvae.audit(loss), likelihood="categorical")


@pytest.mark.parametrize("beta", [None, 0.01])
def test_a_weight_is_split_into_its_factors(beta):
    report = audit(error=lambda o, x: bce(o, x, "mean"), total=lambda error, kl: error + 0.01 * kl / ROWS, beta=beta)
    assert_fails(report, "balance", "likelihood-averaged")
    assert "weight 0.23" in str(report)
    assert "your 0.01 × 23" in str(report)
    assert "declare it" not in str(report)


def test_the_line_that_overwrites_the_log_variance_is_blamed():
    def sample(m, v):
        return m + 0.5 * v.exp_() * torch.randn_like(m)

    report = audit(sample=sample)
    assert (report.verdict, report.line) == ("fail", sample.__code__.co_firstlineno + 1)
    assert "overwrites the scale head" in str(report)


def test_a_further_term_without_a_gradient_trains_nothing():
    def with_term(term):
        return str(audit(error=lambda o, x: bce(o, x) + term(o)))

    assert "trains nothing" in with_term(torch.no_grad()(lambda o: o.diff().abs().mean()))
    assert "trains nothing" not in with_term(lambda o: o.diff().abs().mean())


def test_a_priors_variance_that_is_a_parameter():
    variance = nn.Parameter(torch.full((LATENTS,), 1.5))
    report = audit(kl=lambda m, v, z: ((m**2 + v.exp()) / variance - v + variance.log() - 1).sum() / 2)
    assert_passes(report, prior="learned Gaussian")
    assert not report.limits


def test_the_weights_are_stated_beside_an_unchecked_likelihood():
    report = audit(error=lambda o, x: (o - x).norm(dim=1).sum(), total=lambda error, kl: error + 192 * kl, data="real")
    assert_unchecked(report, likelihood="not-entrywise", balance="needs-both")
    assert "the KL has 192 times the weight" in str(report)


def test_a_sampled_kl_with_a_detached_sample_is_not_blamed():
    assert_fails(audit(sample=lambda m, v: draw(m, v).detach(), kl=sampled_kl), "sample", "sample-detached")


def test_every_column_of_a_table_is_part_of_the_likelihood():
    def loss(net, x, reduction):
        m, v = net.encode(x)
        out = net.decode(draw(m, v))
        of_classes = F.cross_entropy(out[:, :4], x[:, :4].argmax(1), reduction=reduction)
        return of_classes + bce(out[:, 4:], x[:, 4:]) + kl_entries(m, v).sum()

    net, x = net_and_data()
    x[:, :4] = F.one_hot(torch.arange(ROWS) % 4)
    assert_passes(refvae.audit(loss, net, x, "sum"))
    assert_fails(refvae.audit(loss, net, x, "mean"), "balance", "kl-weighted")


def test_a_bound_whose_rows_are_repeated_before_the_encoder():
    def loss(net, x):
        x = x.repeat_interleave(5, 0)
        m, v = net.encode(x)
        z = draw(m, v)
        log_w = (log_prior(z) - log_normal(z, m, v)).sum(1) - bce(net.decode(z), x, "none").sum(1)
        return -(log_w.view(ROWS, 5).softmax(1).detach().flatten() @ log_w)

    assert_passes(refvae.audit(loss, *net_and_data()), pool="surrogate")


def test_dropout_on_the_heads():
    assert_passes(audit(heads=lambda m, v: (F.dropout(m, 0.3), F.dropout(v, 0.3))))


def test_a_decoder_with_one_detached_output_is_unchecked():
    def loss(net, x):
        m, v = net.encode(x)
        z = draw(m, v)
        log_var = net.second(net.dec(z.detach()))
        return kl_entries(m, v).sum() - log_normal(x, net.decode(z), log_var).sum()

    report = refvae.audit(loss, *net_and_data("real"))
    assert_unchecked(report, sample="partly-detached", kl="no-sample", balance="needs-both")


def test_rows_that_cannot_be_followed_are_said_to_be_unchecked():
    def loss(net, x):
        m, v = net.encode(x)
        z = draw(m, v)
        return bce(net.decode((z @ z.T).softmax(1) @ z), x) + kl_entries(m, v).sum()

    report = refvae.audit(loss, *net_and_data())
    assert "rows-mixed" in report.unseen and "whether rows get mixed" in str(report)
    assert "rows-mixed" not in audit().unseen


def test_a_probability_that_cannot_pass_a_half():
    report = audit(error=lambda o, x: -(x * o.sigmoid().log() + (1 - x) * (2 - o.sigmoid()).log()).sum())
    assert_fails(report, "likelihood", "activation-on-head")


def test_a_column_with_a_single_class():
    def error(o, x):
        return F.cross_entropy(o[:, :1], x[:, :1].argmax(1), reduction="sum") + bce(o[:, 1:], x[:, 1:])

    assert_passes(audit(error=error))


def test_columns_that_each_have_a_learned_scale():
    sigmas = nn.Parameter(torch.full((PIXELS,), 0.7))

    def error(o, x):
        total = 0
        for column in (0, 1):
            sigma = sigmas[column]
            total = total + ((x[:, column] - o[:, column]) ** 2 / 2 / sigma**2).sum() + ROWS * sigma.log()
        return total

    assert_passes(audit(error=error, data="real"))
