"""VAEs in PyTorch, right and wrong, that share no code with refvae: the subjects of the diagnosis's tests."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

import refvae

torch.set_num_threads(1)
ACTIVATIONS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "softplus": F.softplus, "relu": torch.relu}
LOG_2PI = math.log(2 * math.pi)
# Faults in one group rewrite the same line, so no suspect has two of them.
GROUPS = [
    ["likelihood-averaged", "kl-averaged", "kl-weighted"],
    ["kl-sign"],
    ["kl-sigma-for-variance", "kl-reversed"],
    ["kl-constant"],
    ["kl-detached", "prior-gradient-missing"],
    ["variance-as-scale"],
    ["noise-scaled", "noise-ignored", "noise-shared", "noise-uniform"],
    ["sample-detached"],
    ["activation-on-head"],
    ["heads-share-output"],
    ["sigmoid-twice"],
    ["target-swapped"],
    ["gaussian-constant-dropped"],
    ["iwae-log-k-missing"],
    ["iwae-wrong-axis", "iwae-mean-of-logs", "iwae-weights-not-detached"],
    ["log-det-sign"],
]
FAULTS = [fault for group in GROUPS for fault in group]


@dataclass
class Suspect:
    model: refvae.Model
    faults: tuple = ()
    kl: str = "analytic"  # or "sampled", "stl", "iwae", "dreg"
    scale: str = "log-variance"
    factor: float = 1.0  # on the mean over rows
    summed: bool = False
    transposed: bool = False
    dtype: torch.dtype = torch.float64
    cross_entropy: str = "logits"  # or "probabilities", "guarded", "max-abs"
    through_z: bool = False  # log q from z − μ
    sigmoid_mean: bool = False
    flavour: int = 0  # which of several ways each fault is made
    recorded: dict = field(default_factory=dict, repr=False)

    @property
    def estimator(self):
        return "iwae" if self.kl in ("iwae", "dreg") else "pathwise"

    def pick(self, *ways):
        return ways[self.flavour % len(ways)]

    def __call__(self, params, x, eps):
        p = {name: torch.tensor(value, dtype=self.dtype, requires_grad=True) for name, value in params.items()}
        value = self.objective(p, torch.tensor(x, dtype=self.dtype), torch.tensor(eps, dtype=self.dtype))
        value.backward()
        return value.item(), {name: (0 * t if t.grad is None else t.grad).detach().numpy() for name, t in p.items()}

    def step(self, params, x, eps):
        """The arguments of verify_step."""
        loss = self({n: a.T if self.transposed else a for n, a in params.items()}, x, eps)[0]
        grads = {name: 0 * t if t.grad is None else t.grad for name, t in self.recorded.items()}
        return {"x": x, "loss": loss, "grads": grads, **self.recorded}

    def record(self, name, tensor):
        self.recorded[name] = tensor = tensor + 0
        if tensor.requires_grad:
            tensor.retain_grad()
        return tensor

    def linear(self, p, name, a):
        return a @ (p[f"{name}.weight"] if self.transposed else p[f"{name}.weight"].T) + p[f"{name}.bias"]

    def trunk(self, p, name, a):
        for i in range(len(self.model.settings["hidden"])):
            a = ACTIVATIONS[self.model.settings["activation"]](self.linear(p, f"{name}.hidden{i}", a))
        return a

    def log_likelihood(self, p, x, z):
        a, has, variance = self.trunk(p, "decoder", z), self.faults, self.model.settings["decoder_variance"]
        if self.model.settings["likelihood"] == "gaussian":
            mean = self.linear(p, "decoder.mean", a)
            mean = self.record("x_mean", mean.sigmoid() if self.sigmoid_mean else mean)
            if isinstance(variance, float):
                return -((x - mean) ** 2) / (2 * variance) - self.pick(0, math.log(2 * math.pi * variance) / 2)
            log_var = self.linear(p, "decoder.log_var", a) if variance == "head" else p["decoder.log_var"]
            log_var = self.record("x_log_var", log_var.expand_as(mean))
            return -((x - mean) ** 2 / log_var.exp() + log_var + LOG_2PI * ("gaussian-constant-dropped" not in has)) / 2
        logits = self.record("logits", self.linear(p, "decoder.logits", a))
        logits, x = logits.sigmoid() if "sigmoid-twice" in has else logits, x.expand_as(logits)
        if "target-swapped" in has:
            entropy = self.pick(F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
            return -entropy(x, logits.sigmoid(), reduction="none")
        if self.cross_entropy == "probabilities":
            return -F.binary_cross_entropy(logits.sigmoid(), x, reduction="none")
        if self.cross_entropy == "guarded":
            guard = self.pick(1e-8, 1e-10, 1e-7, 1e-6)
            return x * (logits.sigmoid() + guard).log() + (1 - x) * (1 - logits.sigmoid() + guard).log()
        if self.cross_entropy == "max-abs":
            return x * logits - logits.relu() - (-logits.abs()).exp().log1p()
        return -F.binary_cross_entropy_with_logits(logits, x, reduction="none")

    def flow(self, p, z):
        log_det = 0
        for i in range(2):
            u, w, b = (p[f"encoder.flow{i}.{name}"] for name in "uwb")
            u = u + (F.softplus(w @ u) - 1 - w @ u) * w / (w @ w)
            t = (z @ w + b).tanh()[..., None]
            z, log_det = z + u * t, log_det + (1 + (1 - t * t) * (w @ u)).log()
        return z, -log_det if "log-det-sign" in self.faults else log_det

    def objective(self, p, x, eps):
        has, (B, D), K = self.faults, x.shape, eps.shape[-1]
        a = self.trunk(p, "encoder", x)
        mean = self.linear(p, "encoder.mean", a)
        head = self.linear(p, "encoder.mean" if "heads-share-output" in has else "encoder.log_var", a)
        if "activation-on-head" in has:
            f, where = self.pick(
                (torch.relu, "both"),
                (torch.tanh, "mean"),
                (torch.sigmoid, "head"),
                (torch.relu, "head"),
                (torch.tanh, "both"),
            )
            mean, head = mean if where == "head" else f(mean), head if where == "mean" else f(head)
        mean, head = self.record("mean", mean), self.record("log_var", head)
        sigma = {"log-variance": (head / 2).exp(), "log-sigma": head.exp(), "softplus": F.softplus(head)}[self.scale]
        if "noise-scaled" in has:
            eps = self.pick(0.01, 0.1, 0.5, 2.0, 0.001) * eps
        if "noise-ignored" in has:
            eps = 0 * eps + self.pick(0, 0, 1, 0.5)
        if "noise-shared" in has:
            eps = eps[..., :1, :].expand_as(eps)
        if "noise-uniform" in has:
            eps = torch.special.ndtr(eps)
        z, log_det = mean + (sigma**2 if "variance-as-scale" in has else sigma) * eps, 0
        if self.model.settings["posterior"] == "planar-flow":
            z, log_det = self.flow(p, z)
        z = self.record("z", z)
        z = z.detach() if "sample-detached" in has else z
        log_d = self.log_likelihood(p, x, z).sum(-1)

        if self.kl == "analytic":
            variance, log_var = sigma**2, 2 * sigma.log()
            if "kl-sigma-for-variance" in has:
                variance, log_var = self.pick((sigma, log_var), (sigma, log_var / 2), (variance, log_var / 2))
            kl = (mean**2 + variance - 1 - log_var) / 2
            kl = ((1 + mean**2) / variance - 1 + log_var) / 2 if "kl-reversed" in has else kl
        else:
            m, s = (mean.detach(), sigma.detach()) if self.kl in ("stl", "dreg") else (mean, sigma)
            u = (z - m) / s if self.through_z or self.kl in ("stl", "dreg") else eps
            kl = ((z.detach() if "prior-gradient-missing" in has else z) ** 2 - u**2) / 2 - s.log() - log_det / K
        kl = (kl + (self.pick(0.5, 1.0, -0.5) if "kl-constant" in has else 0)).sum(-1)
        kl = kl.detach() if "kl-detached" in has else kl
        kl = -kl if "kl-sign" in has else kl
        kl = kl / K if "kl-averaged" in has else kl
        kl = kl * self.pick(D / K, 1 / B, 0.37, B, 1.01) if "kl-weighted" in has else kl
        h = (log_d / D if "likelihood-averaged" in has else log_d) - kl
        value = self.bound(h) if self.estimator == "iwae" else h.mean()
        return self.factor * (B if self.summed else 1) * value

    def bound(self, h):
        has, log_k = self.faults, math.log(len(h)) * ("iwae-log-k-missing" not in self.faults)
        if "iwae-mean-of-logs" in has:
            return h.mean()
        if "iwae-weights-not-detached" in has:
            return (h.softmax(0) * h).sum(0).mean()
        if "iwae-wrong-axis" in has:
            return self.pick(h.logsumexp(1).mean() - log_k, (h.sum(1).logsumexp(0) - log_k) / h.shape[1])
        if self.kl == "dreg":
            weights = h.softmax(0).detach()[..., None]
            self.recorded["z"].register_hook(lambda gradient: gradient * weights)
        return h.logsumexp(0).mean() - log_k


def random_suspect(rng, *faults, **fixed):
    """A suspect with random sizes and conventions, among those in which its faults can be made and can show."""

    def any_of(*options):
        return options[rng.integers(len(options))]

    def needs(*names):
        return any(fault.startswith(names) for fault in faults)

    flow = needs("log-det")
    kls = ["analytic", "analytic", "sampled", "stl", "iwae"] + ["dreg"] * (not faults)
    kls = ["analytic"] if needs("kl-sigma", "kl-reversed") else kls
    kls = [kl for kl in kls if kl != "analytic"] if needs("prior-gradient", "log-det") else kls
    kls = [kl for kl in kls if kl == "iwae" or not needs("iwae")]
    kls = [kl for kl in kls if kl != "stl" or not (flow or needs("sample-detached"))]
    gaussian = needs("gaussian") or (rng.random() < 0.3 and not needs("sigmoid", "target"))
    if not kls or (gaussian and needs("sigmoid", "target")):
        return None
    variances = ["head", "shared"] + [0.5, 0.1] * (not needs("gaussian"))
    sizes = rng.permutation(np.arange(2 if faults else 1, 14))[:4].tolist()
    model = refvae.mlp_vae(
        *sizes[:2],
        hidden=sizes[2 : 2 + any_of(0, 1, 1, 2)],
        activation=any_of(*ACTIVATIONS),
        posterior="planar-flow" if flow else "gaussian",
        **({"likelihood": "gaussian", "decoder_variance": any_of(*variances)} if gaussian else {}),
    )
    conventions = {
        "kl": any_of(*kls),
        "scale": any_of("log-variance", "log-sigma", "softplus"),
        "factor": any_of(1, -1) * any_of(1, 1, 1 / sizes[0], 3.7),
        "summed": any_of(False, True),
        "transposed": any_of(False, True),
        "dtype": any_of(torch.float32, torch.float64),
        "cross_entropy": any_of("logits", "logits", "probabilities", "guarded", "max-abs"),
        "through_z": any_of(False, not flow),
        "sigmoid_mean": any_of(False, True),
        "flavour": int(rng.integers(60)),
    }
    return Suspect(model, faults, **conventions | fixed)


def random_pair(rng):
    """A suspect with two faults from different groups."""
    while True:
        groups = [GROUPS[i] for i in rng.permutation(len(GROUPS))[:2]]
        if suspect := random_suspect(rng, *(group[rng.integers(len(group))] for group in groups)):
            return suspect
