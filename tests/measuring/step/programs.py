"""VAE programs as a product of independent choices. Each is right, and is wrong once a slip is planted.

A *spelling* is one way to write one part. To add one, put it in its table: it then meets all the others. Most are
written once for both frameworks, on the namespace `f`; those that only PyTorch has are in `TORCH_ONLY`.

The truth is known without refvae: a program is built from parts that are right, and `independent_error` confirms it
by working out the ELBO's terms in NumPy from the arrays that the program made.
"""

import math
from dataclasses import dataclass, field, fields
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

import refvae

LOG_2PI = math.log(2 * math.pi)


def torch_namespace():
    import torch
    from torch.nn import functional

    names = "exp log sqrt square tanh sigmoid abs where log1p expm1 lgamma ones_like stack concatenate maximum"
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in names.split()},
        torch=torch,
        F=functional,
        D=torch.distributions,
        array=lambda values: torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None),
        relu=torch.relu,
        softplus=functional.softplus,
        log_softmax=lambda a: a.log_softmax(-1),
        clip=torch.clamp,
        stop=torch.detach,
        pick=lambda a, labels: a.gather(-1, labels[..., None])[..., 0],
    )


def jax_namespace():
    import jax
    import jax.numpy as jnp

    names = "exp log sqrt square tanh abs where log1p expm1 ones_like stack concatenate maximum clip"
    return SimpleNamespace(
        **{name: getattr(jnp, name) for name in names.split()},
        jax=jax,
        array=lambda values: jnp.asarray(values, "float32" if values.dtype.kind == "f" else None),
        relu=jax.nn.relu,
        sigmoid=jax.nn.sigmoid,
        softplus=jax.nn.softplus,
        lgamma=jax.scipy.special.gammaln,
        log_softmax=jax.nn.log_softmax,
        stop=jax.lax.stop_gradient,
        pick=lambda a, labels: jnp.take_along_axis(a, labels[..., None], -1)[..., 0],
    )


# rows, pixels, latents
SIZES = {
    "all unlike": (7, 12, 5),
    "rows as latents": (6, 10, 6),
    "rows as pixels": (8, 8, 3),
    "pixels as latents": (5, 6, 6),
    "two latents": (9, 14, 2),
    "one row": (1, 18, 4),
    "one latent": (7, 10, 1),
    "wide code": (4, 6, 9),
}
# The hidden layer, from the prepared data.
NETWORKS = {
    "linear": lambda f, s, x: x,
    "mlp": lambda f, s, x: f.relu(s.layer("hidden", x, 11)),
    "residual": lambda f, s, x: (h := s.layer("hidden", x, 11)) + s.layer("inner", f.tanh(h), 11),
    "gated": lambda f, s, x: f.tanh(s.layer("hidden", x, 11)) * f.sigmoid(s.layer("gate", x, 11)),
    "with a label": lambda f, s, x: f.tanh(s.layer("hidden", f.concatenate([x, s.label], 1), 11)),
    "layer norm": lambda f, s, x: f.F.layer_norm(s.layer("hidden", x, 11), [11]),
    "dropout": lambda f, s, x: f.F.dropout(s.layer("hidden", x, 11), 0.3),
    "batch norm": lambda f, s, x: f.torch.nn.BatchNorm1d(11, affine=False).train(len(x) > 1)(s.layer("hidden", x, 11)),
    "convolution": lambda f, s, x: f.F.silu(f.F.conv1d(x[:, None], s.parameter("filter", (2, 1, 3)))).flatten(1),
}
# What the encoder reads of the data x (rows, pixels).
PREPARATIONS = {
    "as it is": lambda f, s, x: x,
    "centred": lambda f, s, x: 2 * x - 1,
    "squashed": lambda f, s, x: f.log1p(f.abs(x)),
    "corrupted": lambda f, s, x: x + 0.1 * s.normal(x.shape),
    "transposed twice": lambda f, s, x: x.reshape(len(x), 2, -1).swapaxes(1, 2).reshape(len(x), -1),
}
# The two heads, from the hidden layer.
HEADS = {
    "two layers": lambda f, s, h, k: (s.layer("mean", h, k), s.layer("scale", h, k)),
    "one layer, halved": lambda f, s, h, k: ((both := s.layer("heads", h, 2 * k))[:, :k], both[:, k:]),
    "one layer, interleaved": lambda f, s, h, k: ((both := s.layer("heads", h, 2 * k))[:, ::2], both[:, 1::2]),
    "one scale for all rows": lambda f, s, h, k: (
        m := s.layer("mean", h, k),
        s.parameter("scale", (k,)) + 0 * f.stop(m),
    ),
    "chunk": lambda f, s, h, k: s.layer("heads", h, 2 * k).chunk(2, dim=-1),
    "isotropic": lambda f, s, h, k: (m := s.layer("mean", h, k), s.layer("scale", h, 1) * f.ones_like(m)),
}
# σ and log σ², from the scale head.
SCALES = {
    "log-variance": lambda f, h: (f.exp(h / 2), h),
    "root of exp": lambda f, h: (f.sqrt(f.exp(h)), h),
    "log-sigma": lambda f, h: (f.exp(h), 2 * h),
    "softplus": lambda f, h: (sigma := f.softplus(h), 2 * f.log(sigma)),
    "softplus with a floor": lambda f, h: (sigma := f.softplus(h) + 1e-4, f.log(sigma**2)),
    "variance": lambda f, h: (f.sqrt(variance := f.softplus(h) + 1e-6), f.log(variance)),
    "clamped": lambda f, h: (f.exp(0.5 * (v := f.clip(h, -30, 20))), v),
    "bounded": lambda f, h: (sigma := 0.1 + 2 * f.sigmoid(h), 2 * f.log(sigma)),
    "exp_": lambda f, h: (h.mul(0.5).exp_(), h),
    "elu plus one": lambda f, h: (sigma := f.F.elu(h) + 1 + 1e-6, 2 * sigma.log()),
    "precision": lambda f, h: (1 / f.sqrt(precision := f.softplus(h) + 1e-3), -f.log(precision)),
    "soft clamp": lambda f, h: (f.exp(log_sigma := 5 * f.tanh(h / 5)), 2 * log_sigma),
    "soft bounds": lambda f, h: (f.exp(0.5 * (v := f.softplus(4 - f.softplus(4 - h) + 10) - 10)), v),
    "exp with a floor": lambda f, h: (f.sqrt(variance := f.exp(h) + 1e-4), f.log(variance)),
}
# z, from μ, σ and a function that draws noise of a shape.
DRAWS = {
    "plain": lambda f, m, sigma, noise: m + sigma * noise(m.shape),
    "noise first": lambda f, m, sigma, noise: noise(m.shape) * sigma + m,
    "minus": lambda f, m, sigma, noise: m - noise(m.shape) / (1 / sigma),
    "flat noise": lambda f, m, sigma, noise: m + sigma * noise((math.prod(m.shape),)).reshape(m.shape),
    "in place": lambda f, m, sigma, noise: noise(m.shape).expand_as(m).clone().mul_(sigma).add_(m),
    "addcmul": lambda f, m, sigma, noise: f.torch.addcmul(m, sigma, noise(m.shape)),
    "rsample": lambda f, m, sigma, noise: f.D.Independent(f.D.Normal(m, sigma), 1).rsample([1]).squeeze(0),
    "multivariate": lambda f, m, sigma, noise: f.D.MultivariateNormal(m, (sigma**2).diag_embed()).rsample(),
    "normal_": lambda f, m, sigma, noise: sigma.data.new(sigma.size()).normal_().mul(sigma).add_(m),
    "cholesky": lambda f, m, sigma, noise: m + f.torch.bmm(sigma.diag_embed(), noise((*m.shape, 1))).squeeze(-1),
}
# The KL of each entry, from μ, σ, log σ² and z.
KLS = {
    "textbook": lambda f, m, s, v, z: -0.5 * (1 + v - m**2 - f.exp(v)),
    "in sigma": lambda f, m, s, v, z: (m * m + s * s - 1) / 2 - f.log(s),
    "expm1": lambda f, m, s, v, z: 0.5 * f.square(m) + 0.5 * (f.expm1(v) - v),
    "guarded": lambda f, m, s, v, z: (m**2 + s**2 - f.log(s**2 + 1e-8) - 1) / 2,
    "sampled": lambda f, m, s, v, z: (z**2 - ((z - m) / s) ** 2 - v) / 2,
    "sampled, with constants": lambda f, m, s, v, z: (
        -0.5 * (LOG_2PI + v + (z - m) ** 2 * f.exp(-v)) + 0.5 * (LOG_2PI + z**2)
    ),
    "exact entropy": lambda f, m, s, v, z: (z**2 - 1 - v) / 2,
    "distributions": lambda f, m, s, v, z: f.D.kl_divergence(f.D.Normal(m, s), f.D.Normal(0.0, 1.0)),
    "log_prob": lambda f, m, s, v, z: f.D.Normal(m, s).log_prob(z) - f.D.Normal(0.0, 1.0).log_prob(z),
    "chained": lambda f, m, s, v, z: m.pow(2).add_(v.exp()).mul_(-1).add_(1).add_(v).mul_(-0.5),
    "two normals": lambda f, m, s, v, z: f.log((p := f.ones_like(s)) / s) + (s**2 + m**2) / (2 * p**2) - 0.5,
    "less the entropy": lambda f, m, s, v, z: 0.5 * (LOG_2PI + m**2 + s**2) - 0.5 * f.log(2 * math.pi * math.e * s**2),
    "path derivative": lambda f, m, s, v, z: 0.5 * (z**2 - ((z - f.stop(m)) / f.stop(s)) ** 2 - f.stop(v)),
    "trace and determinant": lambda f, m, s, v, z: (
        0.5 * ((s**2).sum(1) + (m * m).sum(1) - m.shape[1] - f.log((s**2).prod(1)))[:, None]
    ),
    "MultivariateNormal": lambda f, m, s, v, z: f.D.kl_divergence(
        f.D.MultivariateNormal(m, scale_tril=s.diag_embed()),
        f.D.MultivariateNormal(f.torch.zeros(k := m.shape[1]), f.torch.eye(k)),
    )[:, None],
}
SAMPLED = {"sampled", "sampled, with constants", "exact entropy", "log_prob", "path derivative"}
BY_ROW = {"trace and determinant", "MultivariateNormal"}  # these give (rows, 1)
OWN_NOISE = {"rsample", "multivariate", "normal_"}
# The prior's mean and scale. The KL is then taken in its units, as NVAE does.
PRIORS = {
    "standard": lambda f, s, k: None,
    "fixed": lambda f, s, k: (0.5 * f.ones_like(s.mean), 2 * f.ones_like(s.mean)),
    "learned": lambda f, s, k: (s.parameter("prior.mean", (k,)), f.exp(s.parameter("prior.scale", (k,)))),
    "by label": lambda f, s, k: (s.layer("prior.mean", s.label, k), f.softplus(s.layer("prior.scale", s.label, k))),
}
# The kind of data, and −log d of each entry from the decoder's two outputs.
LIKELIHOODS = {
    "logits": ("bits", lambda f, o, s, x: f.softplus(o) - o * x),
    "probabilities": (
        "grey",
        lambda f, o, s, x: -x * f.log(f.sigmoid(o) + 1e-8) - (1 - x) * f.log(1 - f.sigmoid(o) + 1e-8),
    ),
    "where": ("bits", lambda f, o, s, x: f.softplus(f.where(x > 0.5, -o, o))),
    "squared": ("real", lambda f, o, s, x: (o - x) ** 2),
    "squared, after a sigmoid": ("grey", lambda f, o, s, x: 0.5 * f.square(x - f.sigmoid(o))),
    "absolute": ("real", lambda f, o, s, x: f.abs(o - x)),
    "gaussian": ("real", lambda f, o, s, x: 0.5 * (LOG_2PI + s + (x - o) ** 2 / f.exp(s))),
    "gaussian, in sigma": ("real", lambda f, o, s, x: 0.5 * ((x - o) / f.softplus(s)) ** 2 + f.log(f.softplus(s))),
    "poisson": ("counts", lambda f, o, s, x: f.exp(o) - x * o + f.lgamma(x + 1)),
    "one-hot": ("one-hot", lambda f, o, s, x: -x * f.log_softmax(o)),
    "bce with logits": ("grey", lambda f, o, s, x: f.F.binary_cross_entropy_with_logits(o, x, reduction="none")),
    "bce": ("bits", lambda f, o, s, x: f.F.binary_cross_entropy(o.sigmoid(), x, reduction="none")),
    "Normal": ("real", lambda f, o, s, x: -f.D.Normal(o, s.exp()).log_prob(x)),
    "Bernoulli": ("bits", lambda f, o, s, x: -f.D.Bernoulli(logits=o).log_prob(x)),
    "NegativeBinomial": ("counts", lambda f, o, s, x: -f.D.NegativeBinomial(s.exp(), logits=o).log_prob(x)),
    "log-sigmoids": ("bits", lambda f, o, s, x: x * f.softplus(-o) + (1 - x) * f.softplus(o)),
    "clipped": (
        "bits",
        lambda f, o, s, x: -x * f.log(p := f.clip(f.sigmoid(o), 1e-7, 1 - 1e-7)) - (1 - x) * f.log1p(-p),
    ),
    "fixed sigma": ("real", lambda f, o, s, x: 0.5 * ((x - o) / 0.3) ** 2 + math.log(0.3) + 0.5 * LOG_2PI),
    "laplace": ("real", lambda f, o, s, x: f.abs(x - o) * f.exp(-s) + s + math.log(2)),
    "mse_loss": ("grey", lambda f, o, s, x: f.F.mse_loss(o.tanh(), 2 * x - 1, reduction="none")),
    "gaussian_nll_loss": ("real", lambda f, o, s, x: f.F.gaussian_nll_loss(o, x, s.exp(), reduction="none")),
    "poisson_nll_loss": ("counts", lambda f, o, s, x: f.F.poisson_nll_loss(o, x, reduction="none")),
    "StudentT": ("real", lambda f, o, s, x: -f.D.StudentT(4.0, o, s.exp()).log_prob(x)),
    "ContinuousBernoulli": ("grey", lambda f, o, s, x: -f.D.ContinuousBernoulli(logits=o).log_prob(x)),
}
SCALE_FREE = {"squared", "squared, after a sigmoid", "absolute", "fixed sigma", "mse_loss"}
DATA = {
    "bits": lambda rng, shape: rng.integers(2, size=shape).astype(float),
    "grey": lambda rng, shape: rng.integers(256, size=shape) / 255,
    "real": lambda rng, shape: rng.normal(size=shape),
    "counts": lambda rng, shape: rng.poisson(2, shape).astype(float),
    "one-hot": lambda rng, shape: np.eye(shape[1])[rng.integers(shape[1], size=shape[0])],
}
# The loss, from the errors (rows, pixels) and the KLs (rows, latents).
REDUCTIONS = {
    "sums": lambda f, e, k: e.sum() + k.sum(),
    "sums, over the rows": lambda f, e, k: (e.sum() + k.sum()) / len(e),
    "means of rows": lambda f, e, k: e.sum(1).mean() + k.sum(1).mean(),
    "mean of an ELBO": lambda f, e, k: -(-e.sum(-1) - k.sum(-1)).mean(),
    "columns first": lambda f, e, k: e.mean(0).sum() + k.mean(0).sum(),
    "means, scaled back": lambda f, e, k: e.shape[1] * e.mean() + k.shape[1] * k.mean(),
    "by pixel": lambda f, e, k: e.mean() + k.sum() / math.prod(e.shape),
    "row by row": lambda f, e, k: sum(a.sum() + b.sum() for a, b in zip(e, k, strict=True)),
    "stacked": lambda f, e, k: f.stack([e.sum(), k.sum()]).mean(),
    "bits per dimension": lambda f, e, k: (e.sum(1) + k.sum(1)).mean() / (e.shape[1] * math.log(2)),
    "to the data set": lambda f, e, k: 60000 / len(e) * (e.sum() + k.sum()),
    "latent by latent": lambda f, e, k: e.sum() / len(e) + sum(k[:, j].mean() for j in range(k.shape[1])),
    "in micro-batches": lambda f, e, k: sum(e[i : i + 3].sum() + k[i : i + 3].sum() for i in range(0, len(e), 3)),
}
# The errors and the KLs that count.
MASKS = {
    "none": lambda f, s, e, k: (e, k),
    "rows": lambda f, s, e, k: (e * s.row_mask, k * s.row_mask),
    "rows, by where": lambda f, s, e, k: (f.where(s.row_mask > 0, e, 0), f.where(s.row_mask > 0, k, 0)),
    "weights of rows": lambda f, s, e, k: (e * s.row_weights, s.row_weights * k),
    "missing entries": lambda f, s, e, k: (e * s.entry_mask, k),
    "rows, by index": lambda f, s, e, k: (e[s.row_mask[:, 0].bool()], k[s.row_mask[:, 0].bool()]),
    "nan_to_num": lambda f, s, e, k: (e.nan_to_num(), k.nan_to_num()),
}
# Harmless terms beside the ELBO.
COMPANIONS = {
    "none": lambda f, s: 0,
    "weight decay": lambda f, s: 1e-3 * (s.parameter("out.weight", None) ** 2).sum(),
    "small means": lambda f, s: 0.1 * f.abs(s.mean).mean(),
    "small codes": lambda f, s: 0.01 * (s.z**2).mean(),
    "a classifier": lambda f, s: -3 * f.pick(f.log_softmax(s.layer("classifier", s.z, 3)), s.classes).mean(),
    "features": lambda f, s: ((s.layer("features", s.out, 4) - s.layer("features", s.x, 4)) ** 2).mean(),
    "row means": lambda f, s: 7 * ((s.out.mean(1) - s.x.mean(1)) ** 2).sum(),
    "smoothness": lambda f, s: f.abs(s.out[:, 1:] - s.out[:, :-1]).mean(),
}
# What is worked out only to be logged.
LOGS = {
    "none": lambda f, s: None,
    "active units": lambda f, s: (((s.mean - s.mean.mean(0)) ** 2).mean(0) > 0.01).sum(),
    "psnr": lambda f, s: -10 * f.log(((s.out - s.x) ** 2).mean()) / math.log(10),
    "exact kl": lambda f, s: 0.5 * (s.mean**2 + s.sigma**2 - 1 - 2 * f.log(s.sigma)).mean(0),
    "samples": lambda f, s: f.stop(s.layer("out", f.tanh(s.layer("decoder", s.normal(s.z.shape), 9)), None)),
    "the mean, decoded": lambda f, s: f.stop(s.layer("out", f.tanh(s.layer("decoder", s.mean, 9)), None)),
    "items": lambda f, s: f"{s.error.sum().item():.2f} {s.kl.sum().item():.2f} {bool(s.z.isnan().any())}",
    "histogram": lambda f, s: np.histogram(s.z.detach().cpu().numpy()),
}
BETAS = {"1": 1.0, "declared": 3.7, "warming up": 0.05}
TORCH_ONLY = {"layer norm", "dropout", "in place", "addcmul", "distributions", "log_prob"}
TORCH_ONLY |= {"bce with logits", "bce", "Normal", "Bernoulli", "NegativeBinomial"}
TORCH_ONLY |= {"batch norm", "convolution", "chunk", "exp_", "elu plus one", "cholesky", "chained", *OWN_NOISE}
TORCH_ONLY |= {"MultivariateNormal", "mse_loss", "gaussian_nll_loss", "poisson_nll_loss", "StudentT"}
TORCH_ONLY |= {"ContinuousBernoulli", "rows, by index", "nan_to_num", "items", "histogram"}
AXES = {
    "framework": {"torch": torch_namespace, "jax": jax_namespace},
    "sizes": SIZES,
    "network": NETWORKS,
    "preparation": PREPARATIONS,
    "heads": HEADS,
    "scale": SCALES,
    "draw": DRAWS,
    "kl": KLS,
    "likelihood": LIKELIHOODS,
    "reduction": REDUCTIONS,
    "mask": MASKS,
    "companion": COMPANIONS,
    "beta": BETAS,
    "prior": PRIORS,
    "log": LOGS,
}
# Each slip: the point at which it changes a value, the change, and the causes that name it rightly.
SLIPS = {
    "variance as scale": (
        "sigma",
        lambda f, s, sigma: sigma**2,
        {"variance-as-scale", "kl-sigma-for-variance", "kl-formula", "noise-scaled"},
    ),
    "scaled noise": ("noise", lambda f, s, eps: 0.1 * eps, {"noise-scaled", "kl-formula"}),
    "shared noise": ("noise", lambda f, s, eps: 0 * eps + eps.reshape(-1)[0], {"noise-shared"}),
    "detached sample": ("decoded", lambda f, s, z: f.stop(z), {"sample-detached"}),
    "relu on the mean": ("mean", lambda f, s, m: f.relu(m), {"activation-on-head"}),
    "detached kl": ("kl", lambda f, s, kl: f.stop(kl), {"kl-detached"}),
    "negated kl": ("kl", lambda f, s, kl: -kl, {"kl-sign"}),
    "averaged kl": ("kl", lambda f, s, kl: kl / kl.shape[1], {"kl-averaged", "kl-weighted"}),
    "averaged likelihood": ("error", lambda f, s, e: e / e.shape[1], {"likelihood-averaged"}),
    "a lost half": ("mean in the kl", lambda f, s, m: 2**0.5 * m, {"kl-formula"}),
    "rolled data": ("target", lambda f, s, x: f.concatenate([x[1:], x[:1]]), {"rows-mixed"}),
    "sigmoid twice": ("out", lambda f, s, o: f.sigmoid(o), {"sigmoid-twice", "activation-on-head"}),
    "rand for randn": ("noise", lambda f, s, eps: s.uniform(eps.shape), {"noise-uniform"}),
    "decoded mean": ("decoded", lambda f, s, z: s.mean, {"noise-ignored"}),
    "one head twice": ("head", lambda f, s, h: s.mean, {"heads-share-output"}),
    "sigma as variance": (
        "scale in the kl",
        lambda f, s, both: (f.sqrt(both[0]), both[1] / 2),
        {"kl-sigma-for-variance", "variance-as-scale", "kl-formula"},
    ),
    "reversed kl": ("q in the kl", lambda f, s, q: (q[0] / q[1], 1 / q[1], -q[2]), {"kl-reversed", "kl-formula"}),
    "kl summed over rows": ("kl", lambda f, s, kl: kl * len(kl), {"kl-weighted", "likelihood-averaged"}),
    "standardised data": (
        "target",
        lambda f, s, x: (x - 0.13) / 0.31,
        {"data-outside-support", "likelihood-unnormalised"},
    ),
    "a lost log-variance": ("error", lambda f, s, e: e - s.second / 2, {"likelihood-unnormalised"}),
}


@dataclass(frozen=True)
class Program:
    """A choice on each of the AXES, and perhaps one of the SLIPS."""

    framework: str
    sizes: str
    network: str
    preparation: str
    heads: str
    scale: str
    draw: str
    kl: str
    likelihood: str
    reduction: str
    mask: str
    companion: str
    beta: str
    prior: str
    log: str
    slip: str | None = None
    made: dict = field(default_factory=dict, compare=False, repr=False)  # the arrays of the latest run

    def choice(self, axis):
        return AXES[axis][getattr(self, axis)]

    @property
    def can_show_its_slip(self):
        """Whether the slip leaves something that is no ELBO at all, as a squared error at any weight still is."""
        rows, _, latents = self.choice("sizes")
        is_scale_free = self.likelihood in SCALE_FREE
        hides_weight = is_scale_free and (self.beta != "1" or self.likelihood in {"fixed sigma", "mse_loss"})
        return not {
            "averaged kl": hides_weight or (is_scale_free and latents == 2) or latents == 1 or self.kl in BY_ROW,
            "averaged likelihood": hides_weight,
            "scaled noise": self.draw in OWN_NOISE or self.kl in SAMPLED,  # log q is then off by a constant
            "shared noise": self.draw in OWN_NOISE,
            "rand for randn": self.draw in OWN_NOISE,
            "relu on the mean": latents == 1,  # it may well be positive in every row
            "sigma as variance": self.kl in SAMPLED,
            "reversed kl": self.kl in SAMPLED,
            "kl summed over rows": is_scale_free or rows == 1,
            "standardised data": self.likelihood not in {"logits", "probabilities", "log-sigmoids", "bce with logits"},
            "a lost log-variance": self.likelihood not in {"gaussian", "gaussian_nll_loss"},
            "a lost half": self.kl in SAMPLED,
            "rolled data": rows == 1,
            "sigmoid twice": LIKELIHOODS[self.likelihood][0] != "bits",
        }.get(self.slip, False)

    def _loss(self, f, s):
        def at(point, value):
            return SLIPS[self.slip][1](f, s, value) if self.slip and SLIPS[self.slip][0] == point else value

        _, pixels, latents = self.choice("sizes")
        hidden = self.choice("network")(f, s, self.choice("preparation")(f, s, s.x))
        mean, head = self.choice("heads")(f, s, hidden, latents)
        s.mean = at("mean", mean)
        sigma, log_var = self.choice("scale")(f, at("head", head))
        s.z = self.choice("draw")(f, s.mean, at("sigma", sigma), lambda shape: at("noise", s.normal(shape)))
        decoded = f.tanh(s.layer("decoder", at("decoded", s.z), 9))
        s.out = s.layer("out", decoded, pixels)
        second = s.second = s.layer("second", decoded, pixels)
        error = self.choice("likelihood")[1](f, at("out", s.out), second, at("target", s.x))
        m, scales, z = s.mean, (sigma, log_var), s.z
        if prior := self.choice("prior")(f, s, latents):
            centre, width = prior
            m, scales, z = (m - centre) / width, (sigma / width, log_var - 2 * f.log(width)), (z - centre) / width
            self.made.update(centre=centre, width=width)
        kl = self.choice("kl")(f, *at("q in the kl", (at("mean in the kl", m), *at("scale in the kl", scales))), z)
        s.sigma, s.error, s.kl = sigma, error, kl
        s.logged = self.choice("log")(f, s)
        self.made.update(x=s.x, mean=s.mean, sigma=sigma, z=s.z, out=s.out, second=second, error=error, kl=kl)
        counted = self.choice("mask")(f, s, at("error", error), at("kl", kl) * self.choice("beta"))
        return self.choice("reduction")(f, *counted) + self.choice("companion")(f, s)

    def step(self):
        """The loss function, and its arguments."""
        f = self.choice("framework")()
        rows, pixels, _ = self.choice("sizes")
        rng = np.random.default_rng(0)
        arrays = {
            "x": DATA[self.choice("likelihood")[0]](rng, (rows, pixels)),
            "label": np.eye(3)[rng.integers(3, size=rows)],
            "classes": rng.integers(3, size=rows),
            "row_mask": (np.arange(rows)[:, None] % 3 < 2) * 1.0,
            "row_weights": rng.uniform(0.5, 2, (rows, 1)),
            "entry_mask": (np.arange(rows * pixels).reshape(rows, pixels) % 5 > 0) * 1.0,
        }
        if self.likelihood == "one-hot":  # a class cannot be missing by itself
            arrays["entry_mask"][:] = 1
        arrays = {name: f.array(values) for name, values in arrays.items()}

        def loss(weights, key=None):
            keys = iter(f.jax.random.split(key, 4)) if self.framework == "jax" else None

            def parameter(name, shape):
                if name not in weights:
                    values = f.array(rng.normal(size=shape) / (3 if len(shape) == 1 else shape[0] ** 0.5 * 2))
                    weights[name] = values if keys else f.torch.nn.Parameter(values)
                return weights[name]

            def layer(name, a, width):
                weight, bias = parameter(f"{name}.weight", (a.shape[-1], width)), parameter(f"{name}.bias", (width,))
                return a @ weight + bias if keys else f.F.linear(a, weight.T, bias)

            def normal(shape):
                return f.jax.random.normal(next(keys), shape) if keys else f.torch.randn(shape)

            def uniform(shape):
                return f.jax.random.uniform(next(keys), shape) if keys else f.torch.rand(shape)

            tools = {"parameter": parameter, "layer": layer, "normal": normal, "uniform": uniform}
            return self._loss(f, SimpleNamespace(**arrays, **tools))

        arguments = ({}, f.jax.random.key(0)) if self.framework == "jax" else ({},)
        if self.framework == "torch":
            f.torch.manual_seed(0)
        loss(*arguments)  # this makes the weights
        return loss, arguments

    def independent_error(self):
        """How far the program's own KL and errors are from SciPy's, in nats; for an error, up to a constant."""
        from scipy import special, stats

        self.step()
        made = SimpleNamespace(**{name: np.array(each.tolist()) for name, each in self.made.items()})
        x, o, s, q = made.x, made.out, made.second, stats.norm(made.mean, made.sigma)
        prior = stats.norm(getattr(made, "centre", 0), getattr(made, "width", 1))
        kl = made.sigma**2 / prior.var() / 2 - prior.logpdf(made.mean) - q.entropy()
        if self.kl in SAMPLED:
            kl = (-q.entropy() if self.kl == "exact entropy" else q.logpdf(made.z)) - prior.logpdf(made.z)
        if self.kl in BY_ROW:
            kl = kl.sum(1, keepdims=True)
        log_d = {
            "squared": lambda: stats.norm.logpdf(x, o, 0.5**0.5),
            "squared, after a sigmoid": lambda: stats.norm.logpdf(x, special.expit(o)),
            "absolute": lambda: stats.laplace.logpdf(x, o),
            "gaussian": lambda: stats.norm.logpdf(x, o, np.exp(s / 2)),
            "gaussian, in sigma": lambda: stats.norm.logpdf(x, o, np.logaddexp(0, s)),
            "Normal": lambda: stats.norm.logpdf(x, o, np.exp(s)),
            "poisson": lambda: stats.poisson.logpmf(x, np.exp(o)),
            "NegativeBinomial": lambda: stats.nbinom.logpmf(x, np.exp(s), special.expit(-o)),
            "fixed sigma": lambda: stats.norm.logpdf(x, o, 0.3),
            "laplace": lambda: stats.laplace.logpdf(x, o, np.exp(s)),
            "mse_loss": lambda: stats.norm.logpdf(2 * x - 1, np.tanh(o), 0.5**0.5),
            "gaussian_nll_loss": lambda: stats.norm.logpdf(x, o, np.exp(s / 2)),
            "poisson_nll_loss": lambda: stats.poisson.logpmf(x, np.exp(o)) + special.gammaln(x + 1),
            "StudentT": lambda: stats.t.logpdf(x, 4, o, np.exp(s)),
            "ContinuousBernoulli": lambda: x * o - np.log(special.exprel(o)),
            "one-hot": lambda: x * special.log_softmax(o, 1),
        }.get(self.likelihood, lambda: x * special.log_expit(o) + (1 - x) * special.log_expit(-o))()
        return max(np.abs(made.kl - kl).max(), np.ptp(made.error + log_d))

    def audit(self):
        loss, arguments = self.step()
        return refvae.audit(loss, *arguments, beta=self.choice("beta"))

    def outcome(self):
        """The report, and whether it is "right", "undecided", "misnamed" or "false"."""
        report = self.audit()
        if report.verdict == "inconclusive":
            return report, "undecided"
        if (report.verdict == "fail") != bool(self.slip):
            return report, "false"
        return report, "misnamed" if self.slip and SLIPS[self.slip][2].isdisjoint(report.causes) else "right"


@st.composite
def programs(draw, frameworks=("torch", "jax"), is_wrong=None):
    """Hypothesis shrinks one that goes wrong towards the first choice on every axis."""
    framework = draw(st.sampled_from(frameworks))
    names = [each.name for each in fields(Program)][1 : len(AXES)]
    usable = {axis: [name for name in AXES[axis] if framework == "torch" or name not in TORCH_ONLY] for axis in names}
    choices = {axis: draw(st.sampled_from(options)) for axis, options in usable.items()}
    if choices["kl"] == "path derivative" and choices["prior"] in {"learned", "by label"}:
        choices["prior"] = "standard"  # in the prior's units it would stop the prior's gradient too, as nobody does
    if not (draw(st.booleans()) if is_wrong is None else is_wrong):
        return Program(framework, **choices)
    slipped = [Program(framework, **choices, slip=slip) for slip in SLIPS]
    return draw(st.sampled_from([program for program in slipped if program.can_show_its_slip]))
