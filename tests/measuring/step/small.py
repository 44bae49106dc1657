"""A small PyTorch VAE in which any one line can be swapped. Its sizes all differ, and none divides another."""

import math

import pytest

import refvae

torch = pytest.importorskip("torch")
nn, F, D = torch.nn, torch.nn.functional, torch.distributions
ROWS, PIXELS, HIDDEN, LATENTS = 17, 23, 8, 3
LOG_2PI = math.log(2 * math.pi)
DATA = {
    "bits": lambda: torch.rand(ROWS, PIXELS).round(),
    "grey": lambda: torch.rand(ROWS, PIXELS),
    "signed": lambda: 2 * torch.rand(ROWS, PIXELS) - 1,
    "real": lambda: torch.randn(ROWS, PIXELS),
    "counts": lambda: torch.poisson(3 * torch.rand(ROWS, PIXELS)),
    "one-hot": lambda: F.one_hot(torch.randint(PIXELS, (ROWS,)), PIXELS).float(),
    "levels": lambda: torch.randint(256, (ROWS, PIXELS)) / 255,
}


def draw(m, v):
    return m + (v / 2).exp() * torch.randn_like(m)


def kl_entries(m, v):
    return (m**2 + v.exp() - v - 1) / 2


def exact_kl(m, v, z):
    return kl_entries(m, v).sum()


def log_normal(x, mean, log_var):
    return -((x - mean) ** 2 / log_var.exp() + log_var + LOG_2PI) / 2


def log_prior(z):
    return -(z**2 + LOG_2PI) / 2


def sampled_kl(m, v, z):
    return (log_normal(z, m, v) - log_prior(z)).sum()


def bce(o, x, reduction="sum"):
    return F.binary_cross_entropy_with_logits(o, x, reduction=reduction)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Linear(PIXELS, HIDDEN)
        self.mean = nn.Linear(HIDDEN, LATENTS)
        self.scale = nn.Linear(HIDDEN, LATENTS)
        self.dec = nn.Linear(LATENTS, HIDDEN)
        self.out = nn.Linear(HIDDEN, PIXELS)
        self.second = nn.Linear(HIDDEN, PIXELS)

    def encode(self, x):
        hidden = self.enc(x).relu()
        return self.mean(hidden), self.scale(hidden)

    def decode(self, z):
        return self.out(self.dec(z).tanh())


def net_and_data(data="bits"):
    torch.manual_seed(0)
    return Net(), DATA[data]()


def audit(heads=None, sample=draw, kl=exact_kl, error=bce, error2=None, total=None, data="bits", **options):
    """`error2` also takes a second output of the decoder; `total` joins the error and the KL."""

    def loss(net, x):
        m, v = net.encode(x)
        m, v = heads(m, v) if heads else (m, v)
        z = sample(m, v)
        hidden = net.dec(z).tanh()
        scored = error2(net.out(hidden), net.second(hidden), x) if error2 else error(net.out(hidden), x)
        return total(scored, kl(m, v, z)) if total else scored + kl(m, v, z)

    return refvae.audit(loss, *net_and_data(data), **options)


def assert_fails(report, part, *causes):
    """These causes and no others, in this part and no other."""
    failed = [name for name, status in report.parts.items() if status == "fail"]
    assert (report.verdict, failed, sorted(report.causes)) == ("fail", [part], sorted(causes)), str(report)


def assert_passes(report, **conventions):
    assert report.verdict == "pass", str(report)
    assert report.conventions.items() >= conventions.items(), report.conventions


def assert_unchecked(report, **reasons):
    """These parts and no others, each for this reason."""
    assert (report.verdict, report.reasons) == ("inconclusive", reasons), str(report)
