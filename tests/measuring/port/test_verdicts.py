"""Kinds of code that people really write, through `verify` with an adapter and through `verify_step`.

The base is a right VAE, 12-8-3, in float32. Each test swaps one piece.
"""

import math
from types import SimpleNamespace

import pytest

import refvae
from refvae.adapters import from_torch

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

MODEL = refvae.mlp_vae(12, 3, (8,))
GAUSSIAN = refvae.mlp_vae(12, 3, (8,), likelihood="gaussian", decoder_variance=1.0)
NAMES = {"encoder.hidden0": "enc", "encoder.mean": "m", "encoder.log_var": "v", "decoder.hidden0": "dec"}
RIGHT = {
    "inputs": lambda s: s.x,
    "activation": torch.tanh,
    "head": lambda v: v,
    "z": lambda s: s.m + (s.v / 2).exp() * torch.randn_like(s.m),
    "last": lambda o: o,
    "kl": lambda s: (s.m**2 + s.v.exp() - 1 - s.v).sum() / 2,
    "fit": lambda s: F.binary_cross_entropy_with_logits(s.o, s.x, reduction="sum"),
    "loss": lambda s: s.fit + s.kl,
}


def squared_error(s):
    return (s.o - s.x).square().sum() / 2


class Net(nn.Module):
    def __init__(self, size=12, bias=True, **pieces):
        super().__init__()
        torch.manual_seed(0)
        self.enc, self.m, self.v = nn.Linear(size, 8, bias), nn.Linear(8, 3), nn.Linear(8, 3)
        self.dec, self.out, self.pieces = nn.Linear(3, 8), nn.Linear(8, size), SimpleNamespace(**RIGHT | pieces)

    def forward(self, x):
        s, piece = SimpleNamespace(x=x, net=self), self.pieces
        hidden = piece.activation(self.enc(piece.inputs(s)))
        s.m, s.v = self.m(hidden), piece.head(self.v(hidden))
        s.z = piece.z(s)
        s.o = piece.last(self.out(piece.activation(self.dec(s.z))))
        s.kl, s.fit = piece.kl(s), piece.fit(s)
        s.loss = piece.loss(s)
        return s


def adapted(net, model=MODEL):
    head = next(iter(model.likelihood.heads(model.data_dim)))
    return from_torch(net, lambda net, x: net(x).loss, model, NAMES | {f"decoder.{head}": "out"})


def port(model=MODEL, options=None, **pieces):
    return refvae.verify(adapted(Net(model.data_dim, **pieces), model), model, **options or {})


def step(output="logits", options=None, size=12, **pieces):
    net = Net(size, **pieces)
    x = torch.randn(16, size) if output == "x_mean" else torch.rand(16, size).round()
    s = net(x)
    arrays = {"mean": s.m, "log_var": s.v, "z": s.z, output: s.o}
    grads = dict(zip(arrays, torch.autograd.grad(s.loss, [*arrays.values()], materialize_grads=True), strict=True))
    variance = {"decoder_variance": 1.0} if output == "x_mean" else {}
    return refvae.verify_step(x=x, loss=s.loss, grads=grads, **arrays, **variance, **options or {})


both = pytest.mark.parametrize("check", [port, step])


def test_no_beta_makes_a_constant_kl_pass():
    report = step(kl=lambda s: 5.0)
    assert (report.verdict, report.reasons["balance"]) == ("inconclusive", "value-disagrees")
    assert "beta=" not in str(report)
    s = Net()(torch.rand(16, 12).round())
    sampled = ((s.z**2 - (s.z - s.m) ** 2 / s.v.exp() - s.v) / 2).sum().item()
    report = step(kl=lambda s: 5.0, options={"beta": abs(5 / sampled)})
    assert (report.verdict, report.reasons) == ("inconclusive", {"kl": "only-the-value"})


def test_a_softplus_on_the_log_variance():
    assert port(head=F.softplus).causes == ["activation-on-head"]
    report = step(head=F.softplus)
    assert (report.verdict, report.reasons) == ("inconclusive", {"sample": "all-positive"})


def test_a_relu_on_the_mean_of_data_with_negatives():
    assert step("x_mean", fit=squared_error).verdict == "pass"
    assert step("x_mean", fit=squared_error, last=torch.relu).causes == ["activation-on-head"]


def test_counts_clipped_at_2_fail():
    model = refvae.mlp_vae(12, 3, (8,), likelihood="poisson")

    def poisson(most):
        return lambda s: -torch.distributions.Poisson(s.o.exp()).log_prob(s.x.clamp(max=most)).sum()

    assert port(model, fit=poisson(math.inf)).verdict == "pass"
    assert port(model, fit=poisson(2)).parts["likelihood"] == "fail"


def test_a_clamp_in_the_forward_pass_alone_is_told_from_a_true_clamp():
    assert set(port(head=lambda v: v.clamp(-20, 20)).limits) == {"log-var-clamped"}
    limits = port(head=lambda v: v + (v.clamp(-20, 20) - v).detach()).limits
    assert "at encoder.log_var = 21" in limits["gradient-mismatch"]


@pytest.mark.parametrize("z", [lambda s: s.m, lambda s: s.m + 0])
def test_no_noise(z):
    faint = step(z=z, loss=lambda s: s.fit + 1e-6 * s.kl, options={"beta": 1e-6})
    softmax = step(z=z, fit=lambda s: -(s.x * s.o.log_softmax(1)).sum())
    for report in (step(z=z), faint, softmax):
        assert report.causes == ["noise-ignored"]
        assert "eval mode" in str(report)


@pytest.mark.parametrize(
    "pieces",
    [{"activation": F.leaky_relu}, {"activation": F.silu}, {"activation": F.relu}, {"inputs": lambda s: 2 * s.x - 1}],
)
def test_another_network_is_no_fault_of_the_objective(pieces):
    report = port(**pieces)
    assert (report.verdict, report.parts["kl"], report.parts["likelihood"]) == ("inconclusive", "pass", "pass")
    assert report.reasons["networks"] == "other-networks"
    assert "not the network that was described" in str(report)
    assert port(**pieces, loss=lambda s: s.fit - s.kl).causes == ["kl-sign"]


@pytest.mark.parametrize(
    "pieces",
    [
        {"inputs": lambda s: torch.utils.checkpoint.checkpoint(torch.clone, s.x, use_reentrant=False)},
        {"z": lambda s: s.m + (s.v / 2).exp() * torch.randn(s.m.numel()).view_as(s.m)},
    ],
)
def test_habits_that_change_nothing(pieces):
    port(**pieces).require()


def test_code_that_needs_one_batch_size_is_asked_for_it():
    pieces = {"inputs": lambda s: s.x.view(128, -1)}
    report = port(**pieces)
    assert (report.verdict, report.reasons["kl"]) == ("inconclusive", "cannot-call")
    port(options={"batch_size": 128}, **pieces).require()


def test_a_compiled_module_with_a_frozen_layer():
    net = Net()
    net.enc.requires_grad_(False)
    refvae.verify(adapted(torch.compile(net, backend="eager")), MODEL).require()
    assert not net.enc.weight.requires_grad


def test_a_fixed_batch_size_is_asked_for():
    pieces = {"loss": lambda s: s.fit / len(s.x) + s.kl / 128}
    report = port(**pieces)
    assert (report.verdict, report.reasons) == ("inconclusive", {"balance": "fixed-batch"})
    assert "batch_size=128" in str(report)
    port(options={"batch_size": 128}, **pieces).require()


def test_batch_norm_and_a_warm_up_get_their_true_reasons_and_leave_no_trace():
    def warming(s):
        s.net.calls = s.net.calls + 1
        return s.fit + s.net.calls / 100 * s.kl

    net = Net(loss=warming)
    net.register_buffer("calls", torch.zeros(()))
    state = torch.get_rng_state()
    report = refvae.verify(adapted(net), MODEL)
    assert (report.verdict, net.calls.item(), torch.equal(state, torch.get_rng_state())) == ("inconclusive", 0, True)
    assert report.reasons["kl"] == "own-noise"
    assert "warm-up" in str(report)
    report = port(activation=lambda a: F.batch_norm(a, None, None, training=True).tanh())
    assert (report.verdict, report.reasons["networks"]) == ("inconclusive", "other-networks")
    assert "batch norm" in str(report)


def with_sigma(sigma):
    return {
        "z": lambda s: s.m + sigma(s.v) * torch.randn_like(s.m),
        "kl": lambda s: (s.m**2 + sigma(s.v) ** 2 - 1 - (sigma(s.v) ** 2).log()).sum() / 2,
    }


@both
@pytest.mark.parametrize(
    "pieces",
    [with_sigma(lambda v: (v.exp() + 1e-4).sqrt()), with_sigma(lambda v: v)],
    ids=["variance floor", "raw sigma"],
)
def test_right_conventions(check, pieces):
    check(**pieces).require()


@both
@pytest.mark.parametrize("floor", [0.05, 0.037])
def test_free_bits_are_left_to_an_audit(check, floor):
    report = check(kl=lambda s: ((s.m**2 + s.v.exp() - 1 - s.v) / 2).clamp(min=floor).sum())
    assert (report.verdict, report.reasons["kl"]) == ("inconclusive", "free-bits")
    assert "refvae.audit" in str(report)


def test_a_tanh_on_the_decoders_mean():
    assert port(GAUSSIAN, last=torch.tanh, fit=squared_error).conventions["decoder mean"] == "tanh"


def test_probabilities():
    pieces = {"last": torch.sigmoid, "fit": lambda s: F.binary_cross_entropy(s.o, s.x, reduction="sum")}
    step("probs", **pieces).require()
    assert step("probs", **pieces, loss=lambda s: s.fit - s.kl).causes == ["kl-sign"]


@both
def test_the_first_step_of_a_warm_up(check):
    report = check(loss=lambda s: s.fit + 0 * s.kl, options={"beta": 0})
    assert (report.parts["likelihood"], report.parts["balance"], report.parts["kl"]) == ("pass", "pass", "unchecked")
    assert report.reasons == {"kl": "no-trace"}


@both
def test_a_missing_half_is_one_cause(check):
    report = check(kl=lambda s: (s.m**2 + s.v.exp() - s.v / 2 - 0.5).sum())
    assert report.causes == ["kl-formula"]
    assert "½" in str(report)


@both
def test_means_over_all_entries_are_named(check):
    assert check(loss=lambda s: s.fit / len(s.x) + s.kl / s.m.numel()).causes == ["kl-averaged"]
    assert check(loss=lambda s: s.fit + s.kl / s.m.numel()).causes == ["kl-averaged"]
    assert check(loss=lambda s: s.fit / s.x.numel() + s.kl).causes == ["likelihood-averaged"]


@pytest.mark.parametrize("term", [lambda s: s.fit.detach(), lambda s: 0.37 * s.net.enc.weight.square().sum()])
def test_a_further_term_is_not_blamed_on_the_kl(term):
    report = step(loss=lambda s: s.fit + s.kl + term(s))
    assert (report.verdict, report.parts["kl"]) == ("inconclusive", "pass")
    assert report.reasons == {"balance": "value-disagrees"}
    assert "the value disagrees with the gradient" in str(report)


def test_a_faint_kl_is_not_called_absent():
    report = step(loss=lambda s: s.fit + 4e-4 * s.kl)
    assert report.kl_weight == pytest.approx(4e-4, rel=1e-2)


def test_another_decoder_variance_is_stated():
    report = port(GAUSSIAN, fit=lambda s: -torch.distributions.Normal(s.o, math.exp(0.5)).log_prob(s.x).sum())
    assert (report.causes, report.decoder_variance) == (["kl-weighted"], pytest.approx(math.e, rel=1e-4))


def test_importance_weights_without_a_shift():
    def bound(net, x):
        hidden = net.enc(x).tanh()
        q = torch.distributions.Normal(net.m(hidden), (net.v(hidden) / 2).exp())
        z = q.rsample((5,))
        log_d = torch.distributions.Bernoulli(logits=net.out(net.dec(z).tanh())).log_prob(x).sum(-1)
        log_weight = log_d + (torch.distributions.Normal(0, 1).log_prob(z) - q.log_prob(z)).sum(-1)
        return log_weight.exp().mean(0).log().mean()

    model = refvae.mlp_vae(784, 3, (8,))
    candidate = from_torch(Net(784), bound, model, NAMES | {"decoder.logits": "out"})
    report = refvae.verify(candidate, model, estimator="iwae", k=5)
    assert report.causes == ["overflow"], report


def test_a_backward_pass_that_takes_one_rows_weight_for_all_fails():
    def loss(net, x, weights, in_backward=lambda weights: weights):
        s = net(x)
        rows = F.binary_cross_entropy_with_logits(s.o, x, reduction="none").sum(1)
        rows = rows + (s.m**2 + s.v.exp() - 1 - s.v).sum(1) / 2
        return (weights * rows.detach() + in_backward(weights) * (rows - rows.detach())).mean()

    def verdict(loss):
        return refvae.verify(from_torch(Net(), loss, MODEL, NAMES | {"decoder.logits": "out"}), MODEL).verdict

    assert verdict(loss) == "pass"
    assert verdict(lambda net, x, weights: loss(net, x, weights, lambda weights: weights[0])) == "fail"


def test_tied_weights_and_missing_biases_point_to_audit():
    tied = Net()
    tied.v.weight = tied.m.weight
    for net in (tied, Net(bias=False)):
        with pytest.raises(refvae.InputError, match="audit"):
            adapted(net)


@both
def test_a_reading_of_the_scale_that_is_not_known_is_no_fault(check):
    report = check(**with_sigma(lambda v: 0.1 + 0.9 * F.softplus(v)))
    assert (report.verdict, report.reasons.get("kl")) == ("inconclusive", "unknown-link"), report


def test_a_guard_in_the_kls_logarithm_in_float64():
    net = Net(kl=lambda s: (s.m**2 + s.v.exp() - 1 - (s.v.exp() + 1e-8).log()).sum() / 2).double()
    assert refvae.verify(adapted(net), MODEL).conventions["kl guard"] == pytest.approx(1e-8)


def test_a_reports_conventions_can_be_expected():
    port(options={"expect": port().conventions}).require()


def test_a_plain_candidate_that_needs_its_batch_size_is_asked_for_it():
    def candidate(params, x, eps):
        return adapted(Net())(params, x.reshape(128, 12), eps)

    assert refvae.verify(candidate, MODEL).reasons["kl"] == "cannot-call"
    refvae.verify(candidate, MODEL, batch_size=128).require()


@pytest.mark.parametrize("penalised", [lambda net: [net.enc.weight], lambda net: net.parameters()])
def test_a_penalty_on_the_weights_is_no_fault(penalised):
    report = port(loss=lambda s: s.fit + s.kl + 0.01 * sum(each.square().sum() for each in penalised(s.net)))
    assert (report.verdict, report.reasons["kl"]) == ("inconclusive", "weight-penalty")
    assert "a penalty on the weights" in str(report)


def test_advice_can_be_followed_and_is_not_given_for_a_missing_half():
    candidate = adapted(Net(loss=lambda s: s.fit + s.kl / 7.5).double())
    assert "beta=0.133333" in str(refvae.verify(candidate, MODEL))
    refvae.verify(candidate, MODEL, beta=0.133333).require()
    assert "beta=" not in str(port(loss=lambda s: s.fit + 2 * s.kl))


def test_a_constant_for_the_kl_is_one_cause():
    report = port(kl=lambda s: 0.3)
    assert (report.causes, report.kl_weight) == (["kl-weighted"], 0)


def test_missing_noise_shows_behind_another_network():
    assert port(activation=F.gelu, z=lambda s: s.m).causes == ["noise-ignored"]


def test_a_fault_that_a_step_would_show_is_not_called_unseen():
    assert "kl-sigma-for-variance" not in step().unseen


def test_a_relu_on_the_logits():
    assert step(last=torch.relu).causes == ["activation-on-head"]


def test_a_floor_that_trained_heads_reach_is_no_fault():
    report = step(**with_sigma(lambda v: F.softplus(v) + 1e-4), head=lambda v: 10 * v - 3)
    assert (report.verdict, report.reasons["kl"]) == ("inconclusive", "unknown-link")


def test_a_wide_step_with_an_unlisted_likelihood():
    report = step(size=600, fit=lambda s: (s.o - s.x).abs().sum())
    assert (report.parts["likelihood"], report.causes) == ("fail", [])


@both
def test_a_wrong_formula_is_not_blamed_for_its_weight_too(check):
    report = check(kl=lambda s: 0.77 * (s.m.abs() + s.v.exp() - 1 - s.v).sum())
    assert (report.causes, report.kl_weight) == (["kl-formula"], None)


def test_with_its_noise_a_step_shows_a_sample_that_disagrees_with_its_kl():
    eps = torch.randn(16, 3)
    report = step(z=lambda s: s.m + (s.v / 3).exp() * eps, options={"eps": eps})
    assert report.parts["sample"] == "fail"
    sigma = with_sigma(lambda v: (v / 3).exp()) | {"z": lambda s: s.m + (s.v / 3).exp() * eps}
    report = step(**sigma, options={"eps": eps})
    assert (report.verdict, report.reasons["kl"]) == ("inconclusive", "unknown-link")
