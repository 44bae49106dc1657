"""Ways to write a step in PyTorch. Each is audited as it is, and again with a fault, which has to be found."""

import copy
import gc
import os
from functools import partial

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
    kl_entries,
    net_and_data,
    nn,
    torch,
)

checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def right_kl(m, v):
    return kl_entries(m, v)


def slipped_kl(m, v):
    return m**2 + v.exp() - v / 2 - 0.5


def plain(kl, net=None, x=None):
    if net is None:
        net, x = net_and_data()
    m, v = net.encode(x)
    return bce(net.decode(draw(m, v)), x) + kl(m, v).sum()


def convolutional(kl):
    encoder = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout2d(), nn.Conv2d(8, 4, 1)
    )
    decoder = nn.Sequential(nn.ConvTranspose2d(2, 8, 4, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 3, 3, 1, 1))
    x = torch.rand(5, 3, 14, 14).to(memory_format=torch.channels_last)
    m, v = encoder(x + 0.1 * torch.randn_like(x)).chunk(2, 1)
    return F.mse_loss(decoder(draw(m, v)).sigmoid_(), x, reduction="sum") + kl(m, v).sum()


def text(kl):
    words, lengths = torch.randint(1, 29, (7, 11)), torch.tensor([11, 9, 9, 6, 5, 4, 2])
    words[torch.arange(11) >= lengths[:, None]] = 0
    embed, reader, heads = nn.Embedding(29, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 2 * LATENTS)
    start, writer, out = nn.Linear(LATENTS, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 29)
    _, (state, _) = reader(nn.utils.rnn.pack_padded_sequence(embed(words), lengths, batch_first=True))
    m, v = heads(state[0]).chunk(2, 1)
    logits = out(writer(embed(words.roll(1, 1)) + start(draw(m, v))[:, None]))
    return F.cross_entropy(logits.transpose(1, 2), words, ignore_index=0, reduction="sum") + kl(m, v).sum()


def recurrent(kl):
    x, cell = torch.rand(4, 7, 11).round(), nn.GRUCell(11, 5)
    heads, out = nn.Linear(5, 2 * LATENTS), nn.Linear(LATENTS, 11)
    state, logits, total = torch.zeros(7, 5), torch.zeros(4, 7, 11), 0
    for t in range(4):
        state = cell(x[t], state)
        m, v = heads(state).chunk(2, 1)
        logits[t] = out(draw(m, v))
        total += kl(m, v).sum()
    return bce(logits, x) + total


def conditional(kl):
    net, x = net_and_data()
    labels, shift = F.one_hot(torch.randint(4, (ROWS,)), 4).float(), nn.Linear(4, LATENTS)
    m, v = net.encode(x)
    return bce(net.decode(draw(m, v) + shift(labels)), x) + kl(m, v).sum()


def by_hand(kl):
    x = torch.rand(ROWS, PIXELS).round()
    shapes = [(PIXELS, LATENTS), (LATENTS,), (PIXELS, LATENTS), (LATENTS,), (LATENTS, PIXELS), (PIXELS,)]
    w = [(0.1 * torch.randn(shape)).requires_grad_() for shape in shapes]
    m, v = x @ w[0] + w[1], x @ w[2] + w[3].repeat(ROWS, 1)
    return bce(draw(m, v) @ w[4] + w[5], x) + kl(m, v).sum()


def shared_scale(kl):
    net, x = net_and_data()
    m, v = net.encode(x)[0], nn.Parameter(torch.zeros(LATENTS))
    return bce(net.decode(draw(m, v)), x) + kl(m, v).sum()


def without_decoder_weights(kl):
    links, heads = torch.rand(ROWS, ROWS).round(), nn.Linear(ROWS, 2 * LATENTS)
    m, v = heads(links).chunk(2, 1)
    z = draw(m, v)
    return bce(z @ z.T, links) + kl(m, v).sum()


def product_of_experts(kl):
    net, x = net_and_data()
    (m1, v1), (m2, v2) = net.encode(x), nn.Linear(PIXELS, 2 * LATENTS)(x).chunk(2, 1)
    variance = 1 / (1 + (-v1).exp() + (-v2).exp())
    m, v = (m1 * (-v1).exp() + m2 * (-v2).exp()) * variance, variance.log()
    return bce(net.decode(draw(m, v)), x) + kl(m, v).sum()


def into_buffers(kl):
    x, heads, out = torch.rand(4, 7, 11).round(), nn.Linear(11 + LATENTS, 2 * LATENTS), nn.Linear(LATENTS, 11)
    m, v, z = torch.zeros(4, 7, LATENTS), torch.zeros(4, 7, LATENTS), torch.zeros(4, 7, LATENTS)
    for t in range(4):
        m[t], v[t] = heads(torch.cat([x[t], z[t - 1]], 1)).chunk(2, 1)
        z[t] = draw(m[t], v[t])
    return bce(out(z), x) + kl(m, v).sum()


def as_wide_as_the_data(kl):
    x, heads = torch.randn(ROWS, LATENTS), nn.Linear(LATENTS, 2 * LATENTS)
    m, v = heads(x).chunk(2, 1)
    return ((draw(m, v) - x) ** 2 / 2 + kl(m, v)).mean()


def with_a_fixed_matrix(kl):
    net, x = net_and_data("real")
    m, v = net.encode(x)
    return ((draw(m, v) @ torch.ones(LATENTS, PIXELS) - x) ** 2).sum() + kl(m, v).sum()


def with_normalised_weights(kl):
    net, x = net_and_data()
    net.out = nn.utils.parametrizations.spectral_norm(net.out)
    net.mean = nn.utils.parametrizations.weight_norm(net.mean)
    m, v = net.encode(x)
    z = torch.native_dropout(draw(m, v), 0.2, True)[0]  # as dropout runs on a GPU
    return bce(torch.native_dropout(net.decode(z), 0.2, True)[0], x) + kl(m, v).sum()


def with_a_label_to_predict(kl):
    net, x = net_and_data()
    labels, shift, classifier = torch.randint(4, (ROWS,)), nn.Embedding(4, PIXELS), nn.Linear(LATENTS, 4)
    m, v = net.encode(x + shift(labels))
    z = draw(m, v)
    return bce(net.decode(z), x) + kl(m, v).sum() + 50 * F.cross_entropy(classifier(z), labels, reduction="sum")


def frozen(layers, kl):
    net, x = net_and_data()
    for name in layers:
        getattr(net, name).requires_grad_(False)
    return plain(kl, net, x)


def changed_in_place(kl):
    net, x = net_and_data()
    heads = nn.Linear(HIDDEN, 2 * LATENTS)(net.enc(x.mul_(2).sub_(1)))
    m, v = heads[:, :LATENTS], heads[:, LATENTS:]
    heads[:, LATENTS:].clamp_(-20, 20)
    return bce(net.decode(draw(m, v)), x.add_(1).div_(2)) + kl(m, v).sum()


def in_precision(dtype, kl):
    net, x = net_and_data()
    return plain(kl, net.to(dtype), x.to(dtype))


def checkpointed(is_reentrant, kl):
    net, x = net_and_data()
    m, v = net.encode(x)
    logits = checkpoint(net.decode, draw(m, v), use_reentrant=is_reentrant)
    return bce(logits, x) + checkpoint(kl, m, v, use_reentrant=is_reentrant).sum()


def row_by_row(kl):
    net, x = net_and_data()
    return torch.vmap(partial(plain, kl, net), randomness="different")(x).mean()


def pyros(elbo, kl):
    pyro = pytest.importorskip("pyro")
    net, x = net_and_data()

    def model(x):
        with pyro.plate("rows", ROWS, dim=-1):
            z = pyro.sample("z", pyro.distributions.Normal(torch.zeros(LATENTS), 1).to_event(1))
            logits = net.decode(z) if kl is right_kl else net.decode(z).sigmoid()
            pyro.sample("x", pyro.distributions.Bernoulli(logits=logits).to_event(1), obs=x)

    def guide(x):
        m, v = net.encode(x)
        with pyro.plate("rows", ROWS, dim=-1):
            pyro.sample("z", pyro.distributions.Normal(m, v.exp()).to_event(1))

    return elbo(pyro.infer).differentiable_loss(model, guide, x)


def in_keras(kl):
    os.environ["KERAS_BACKEND"] = "torch"
    keras = pytest.importorskip("keras")
    x = torch.rand(ROWS, PIXELS).round()
    hidden = keras.layers.Dropout(0.2)(keras.layers.Dense(HIDDEN)(x), training=True)
    m, v = keras.layers.Dense(LATENTS)(hidden), keras.layers.Dense(LATENTS)(hidden)
    z = m + keras.ops.exp(v / 2) * keras.random.normal(m.shape, seed=keras.random.SeedGenerator(1))
    p = keras.layers.Dense(PIXELS, activation="sigmoid")(z)
    return PIXELS * keras.losses.binary_crossentropy(x, p).mean() + kl(m, v).sum(1).mean()


STYLES = {
    "convolutional": convolutional,
    "text": text,
    "recurrent": recurrent,
    "conditional": conditional,
    "by hand": by_hand,
    "shared scale": shared_scale,
    "without decoder weights": without_decoder_weights,
    "product of experts": product_of_experts,
    "into buffers": into_buffers,
    "as wide as the data": as_wide_as_the_data,
    "with a fixed matrix": with_a_fixed_matrix,
    "with normalised weights": with_normalised_weights,
    "with a label to predict": with_a_label_to_predict,
    "frozen encoder": partial(frozen, ["enc", "mean", "scale"]),
    "frozen decoder": partial(frozen, ["dec", "out"]),
    "changed in place": changed_in_place,
    "autocast": torch.autocast("cpu", torch.bfloat16)(plain),
    "float64": partial(in_precision, torch.float64),
    "bfloat16": partial(in_precision, torch.bfloat16),
    "checkpoint": partial(checkpointed, False),
    "reentrant checkpoint": partial(checkpointed, True),
    "vmap": row_by_row,
    "keras": in_keras,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("style", STYLES)
def test_styles(style):
    assert_passes(refvae.audit(STYLES[style], right_kl))
    assert_fails(refvae.audit(STYLES[style], slipped_kl), "kl", "kl-formula")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [torch.compile, lambda kl: torch.jit.trace(kl, (torch.ones(2), torch.ones(2)))])
def test_compiled_code(compiled):
    assert_passes(refvae.audit(plain, compiled(right_kl)))  # a script is optimised once it has run
    assert_passes(refvae.audit(plain, compiled(right_kl)))
    assert_fails(refvae.audit(plain, compiled(slipped_kl)), "kl", "kl-formula")


@pytest.mark.parametrize(
    "elbo",
    [
        lambda infer: infer.Trace_ELBO(),
        lambda infer: infer.TraceMeanField_ELBO(),
        lambda infer: infer.Trace_ELBO(num_particles=2),
        lambda infer: infer.Trace_ELBO(num_particles=5, vectorize_particles=True, max_plate_nesting=1),
    ],
)
def test_pyro(elbo):
    assert_passes(refvae.audit(pyros, elbo, right_kl))
    assert_fails(refvae.audit(pyros, elbo, slipped_kl), "likelihood", "sigmoid-twice")


def fused(half=0.5, row=slice(None), bound=1e9):
    """The draw and the KL in one function, with a backward pass that its arguments can spoil."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, m, v):
            v = v.clamp(-bound, bound)
            offset = (v / 2).exp() * torch.randn_like(m)
            context.save_for_backward(m, v, offset)
            return m + offset, kl_entries(m, v).sum(1)

        @staticmethod
        def backward(context, d_z, d_kl):
            m, v, offset = context.saved_tensors
            d_z, d_kl = d_z[row].expand_as(m), d_kl[:, None]
            return d_z + d_kl * m, d_z * offset / 2 + d_kl * half * (v.exp() - 1)

    def loss(net, x):
        z, kl = Fused.apply(*net.encode(x))
        return bce(net.decode(z), x) + kl.sum()

    return refvae.audit(loss, *net_and_data())


def test_a_hand_written_backward_pass_is_the_one_that_is_checked():
    assert_passes(fused())
    assert not fused().limits
    assert_fails(fused(half=1), "kl", "gradient-mismatch")
    assert_fails(fused(row=slice(1)), "sample", "gradient-mismatch")
    assert "log_var = 21" in fused(bound=20).limits["gradient-mismatch"]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_hand_written_likelihood(factor):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(context, o, x):
            context.slope = o.sigmoid() - x
            return bce(o, x)

        @staticmethod
        def backward(context, upstream):
            return factor * upstream * context.slope, None

    assert audit(error=CrossEntropy.apply).causes == ([] if factor == 1 else ["gradient-mismatch"])


def test_a_function_that_leaves_pytorch_is_unchecked():
    class InNumpy(torch.autograd.Function):
        @staticmethod
        def forward(context, m, v):
            return torch.tensor((m.detach().numpy() ** 2).sum())

    assert_unchecked(audit(kl=lambda m, v, z: InNumpy.apply(m, v)), kl="not-replayable", balance="needs-both")


def test_a_hook_that_changes_the_gradient_is_not_overlooked():
    def hooked(change):
        def sample(m, v):
            z = draw(m, v)
            z.register_hook(change)
            return z

        return audit(sample=sample)

    assert_passes(hooked(lambda gradient: None))
    assert_fails(hooked(lambda gradient: -gradient), "sample", "gradient-mismatch")


def test_it_leaves_behind_what_one_forward_pass_would():
    net, x = net_and_data()
    net.enc = nn.Sequential(net.enc, nn.BatchNorm1d(HIDDEN), nn.Dropout())
    twin, calls = copy.deepcopy(net), []
    torch.manual_seed(1)
    plain(right_kl, twin, x)
    after_one_pass = torch.get_rng_state()
    torch.manual_seed(1)
    assert_passes(refvae.audit(lambda: calls.append(1) or plain(right_kl, net, x)))
    assert calls == [1]
    assert torch.equal(torch.get_rng_state(), after_one_pass)
    assert all(torch.equal(a, b) for a, b in zip(net.state_dict().values(), twin.state_dict().values(), strict=True))
    assert all(parameter.grad is None for parameter in net.parameters())
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_a_whole_training_step_is_ended_at_its_backward_pass():
    net, x = net_and_data()
    before, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), 1.0)

    def train():
        plain(slipped_kl, net, x).backward()
        optimizer.step()

    assert_fails(refvae.audit(train), "kl", "kl-formula")
    assert all(torch.equal(a, b) for a, b in zip(net.parameters(), before.parameters(), strict=True))


def test_a_first_backward_pass_that_keeps_its_graph_proves_no_missing_kl():
    net, x = net_and_data()
    report = refvae.audit(lambda: bce(net.decode(draw(*net.encode(x))), x).backward(retain_graph=True))
    assert_unchecked(report, kl="kl-elsewhere", balance="needs-both")


def test_the_users_own_exception_reaches_them():
    with pytest.raises(ZeroDivisionError):
        refvae.audit(lambda: 1 / 0)
    plain(right_kl).backward()  # and PyTorch is as it was


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda net, x: bce(net.decode(net.encode(x)[0]), x), "does not look like a VAE"),
        (lambda net, x: bce(net.decode(m := net.encode(x)[0]), x) + m.pow(2).sum(), "does not look like a VAE"),
        (lambda net, x: F.cross_entropy(F.dropout(net.enc(x)), torch.zeros(ROWS).long()), "does not look like a VAE"),
        (lambda net, x: D.Normal(0, 1).log_prob(net.decode(torch.randn(ROWS, LATENTS))).sum(), "does not look like"),
        (lambda net, x: x.sum(), "no layer and on no parameter"),
    ],
)
def test_a_loss_that_is_no_vae(loss, reason):
    report = refvae.audit(loss, *net_and_data())
    assert report.verdict == "inconclusive"
    assert reason in str(report)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([torch.ones(())], {}, "takes the function"),
        ([lambda: (torch.ones(()), 1)], {}, "returned a tuple"),
        ([lambda: torch.ones(3)], {}, r"shape \(3,\)"),
        ([plain, right_kl], {"beta": -1}, "beta"),
        ([plain, right_kl], {"decoder_variance": 0}, "decoder_variance"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(refvae.InputError, match=message):
        refvae.audit(*arguments, **options)


@pytest.mark.parametrize("wrap", [lambda loss: {"loss": loss, "rows": 3}, lambda loss: (loss, {"rows": 3})])
def test_a_loss_that_comes_with_metrics(wrap):
    assert_passes(audit(total=lambda error, kl: wrap(error + kl)))


@pytest.mark.parametrize(("maximize", "causes"), [(False, ["update-sign"]), (True, [])])
def test_a_backward_pass_from_the_elbo(maximize, causes):
    gc.collect()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], maximize=maximize)
    assert audit(total=lambda error, kl: (-error - kl).backward()).causes == causes
    del optimizer


def test_noise_that_asks_for_its_gradient_is_no_weight():
    assert_passes(audit(sample=lambda m, v: m + (v / 2).exp() * torch.randn_like(m).requires_grad_()))


def test_a_sparse_matrix_before_the_heads():
    neighbours = (torch.eye(ROWS) + torch.eye(ROWS).roll(1, 0)).to_sparse()
    assert audit(heads=lambda m, v: (neighbours @ m, neighbours @ v)).parts["sample"] == "pass"


def test_lazy_layers():
    net, x = net_and_data()
    net.enc, net.out = nn.LazyLinear(HIDDEN), nn.LazyLinear(PIXELS)
    assert_passes(refvae.audit(plain, right_kl, net, x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_in_the_encoder(layout):
    (net, x), embed = net_and_data(), nn.Linear(4, HIDDEN)
    sequences = torch.nested.nested_tensor([torch.randn(2 + row % 3, 4) for row in range(ROWS)], layout=layout)

    def loss(kl):
        hidden = net.enc(x) + embed(sequences).relu().to_padded_tensor(0.0).sum(1)
        m, v = net.mean(hidden), net.scale(hidden)
        return bce(net.decode(draw(m, v)), x) + kl(m, v).sum()

    assert_passes(refvae.audit(loss, right_kl))
    assert_fails(refvae.audit(loss, slipped_kl), "kl", "kl-formula")


def test_another_dispatch_mode_inside_the_step():
    from torch.utils.flop_counter import FlopCounterMode

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.x = net_and_data()

        def forward(self):
            return plain(right_kl, self.net, self.x)

    def loss(whole):
        with FlopCounterMode(display=False):
            return whole()

    assert_passes(refvae.audit(loss, Whole()))


def test_a_fully_sharded_model():
    from torch.distributed.fsdp import fully_shard

    net, x = net_and_data()
    net.forward = partial(plain, net=net, x=x)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(net, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        assert_passes(refvae.audit(net, right_kl))
        assert_fails(refvae.audit(net, slipped_kl), "kl", "kl-formula")
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("kl", "causes"), [(right_kl, []), (lambda m, v: right_kl(m, v).detach(), ["kl-detached"])])
def test_a_functional_gradient_in_detached_parameters(kl, causes):
    net, x = net_and_data()
    net.forward = lambda: plain(kl, net, x)
    parameters = {name: each.detach() for name, each in net.named_parameters()}
    report = refvae.audit(torch.func.grad(lambda own: torch.func.functional_call(net, own, ())), parameters)
    assert (report.verdict, report.causes) == ("fail" if causes else "pass", causes), str(report)
    assert "mode" not in report.conventions
    assert not any(each.requires_grad for each in parameters.values())


def test_a_large_output_that_was_not_kept_is_computed_again():
    x, heads, out = torch.rand(70, 1000).round(), nn.Linear(1000, 2 * LATENTS), nn.Linear(LATENTS, 1000)

    def loss():
        m, v = heads(x).chunk(2, 1)
        return F.binary_cross_entropy(out(draw(m, v)).sigmoid_(), x, reduction="sum") + right_kl(m, v).sum()

    assert_passes(refvae.audit(loss))
    assert_passes(refvae.audit(torch.no_grad()(loss)))
