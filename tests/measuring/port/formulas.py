"""A PyTorch VAE whose three formulas are text, so that any small slip can be made in them.

What a slip does is worked out here by evaluating it beside the right formula, without refvae.
"""

import ast
from dataclasses import dataclass, field

import numpy as np
import torch

import refvae
from tests.bench.mutants import mutants

torch.set_num_threads(1)
# Each formula is for one entry: m and v are the encoder's heads, e the noise, o the decoder's output, x the data.
RIGHT = {
    "sample": ["m + (0.5 * v).exp() * e", "e * v.exp().sqrt() + m", "m + e / (-v / 2).exp()"],
    "kl": [
        "0.5 * (m ** 2 + v.exp() - 1 - v)",
        "-(1 + v - m * m - v.exp()) / 2",
        "(v.expm1() - v) / 2 + m.abs() ** 2 / 2",
        "((v / 2).exp() ** 2 + m ** 2) / 2 - (v / 2).exp().log() - 0.5",
    ],
    "likelihood": [
        "x * o - o.exp().log1p()",
        "x * o.sigmoid().log() + (1 - x) * (1 - o.sigmoid()).log()",
        "-(1 - x) * o - (1 + (-o).exp()).log()",
    ],
}
# A multiple of one term is a matter of balance.
MAY_BE_BLAMED = {"sample": {"sample"}, "kl": {"kl", "balance"}, "likelihood": {"likelihood", "balance"}}


def slips(formula):
    tree = ast.parse(formula, mode="eval")
    return [ast.unparse(tree) for _ in mutants(tree)]


def _on_a_grid(formula):
    """The formula's values, and its derivatives in m, v and o."""
    random = torch.Generator().manual_seed(0)
    m, v, o, e = (torch.randn(200, generator=random, dtype=torch.float64).requires_grad_() for _ in range(4))
    value = eval(formula, {"m": m, "v": v, "o": o, "e": e, "x": (torch.arange(200) % 2).double()})
    slopes = torch.autograd.grad(value.sum(), [m, v, o], materialize_grads=True)
    return value.detach().numpy(), torch.cat(slopes).numpy()


@dataclass
class Written:
    formulas: dict
    sizes: tuple  # of the data, the latents and the hidden layer
    dtype: torch.dtype
    changed: str | None = None  # the part with the slip
    multiple: float | None = 1.0  # of the right gradient, if that is all that the slip does to it
    offset: float | None = None  # that it adds to each entry, if that is all that it does
    recorded: dict = field(default_factory=dict, repr=False)

    @property
    def kl_weight(self):
        if self.changed == "sample":
            return 1.0
        return self.multiple and self.multiple ** (1 if self.changed == "kl" else -1)

    def loss(self, layer, x, e):
        hidden = layer("encoder.hidden0", x).tanh()
        m, v = layer("encoder.mean", hidden), layer("encoder.log_var", hidden)
        e = torch.randn_like(m) if e is None else e
        z = eval(self.formulas["sample"], {"m": m, "v": v, "e": e})
        o = layer("decoder.logits", layer("decoder.hidden0", z).tanh())
        kl, likelihood = (eval(self.formulas[part], {"m": m, "v": v, "o": o, "x": x}) for part in ("kl", "likelihood"))
        self.recorded = {"mean": m, "log_var": v, "z": z, "logits": o}
        return (kl.sum() - likelihood.sum()) / len(x)

    def with_parameters(self, params):
        p = {name: torch.tensor(block, dtype=self.dtype, requires_grad=True) for name, block in params.items()}
        return p, lambda name, a: torch.nn.functional.linear(a, p[f"{name}.weight"], p[f"{name}.bias"])

    def __call__(self, params, x, eps):
        p, layer = self.with_parameters(params)
        loss = self.loss(layer, torch.tensor(x, dtype=self.dtype), torch.tensor(eps, dtype=self.dtype))
        return loss, dict(zip(p, torch.autograd.grad(loss, [*p.values()], materialize_grads=True), strict=True))

    def reports(self, rng):
        """What each of the three checks says."""
        model = refvae.mlp_vae(*self.sizes[:2], self.sizes[2:])
        _, layer = self.with_parameters(model.unpack(0.4 * rng.normal(size=model.layout.size)))
        x = torch.tensor(rng.integers(2, size=(37, model.data_dim)), dtype=self.dtype)
        eps = torch.tensor(rng.normal(size=(37, model.latent_dim)), dtype=self.dtype)
        loss, arrays = self.loss(layer, x, eps), self.recorded
        grads = dict(zip(arrays, torch.autograd.grad(loss, [*arrays.values()], materialize_grads=True), strict=True))
        torch.manual_seed(0)
        return {
            "verify_step": refvae.verify_step(x=x, loss=loss, grads=grads, eps=eps, **arrays),
            "verify": refvae.verify(self, model),
            "audit": refvae.audit(self.loss, layer, x, None),
        }


def random_vae(rng, part=None):
    """A right VAE, or one with a slip in this part. The slip is finite, and does change the formula."""
    formulas = {name: str(rng.choice(ways)) for name, ways in RIGHT.items()}
    sizes = tuple(rng.permutation([3, 5, 7, 11, 13])[:3].tolist())
    dtype = [torch.float32, torch.float64][rng.integers(2)]
    if part is None:
        return Written(formulas, sizes, dtype)
    slip = str(rng.choice(slips(formulas[part])))
    (right, right_slopes), (value, slopes) = _on_a_grid(formulas[part]), _on_a_grid(slip)
    mirrors = [_on_a_grid(f"{a}m {b} (v / 2).exp() * e")[0] for a in "+-" for b in "+-"] if part == "sample" else []
    is_right = any(np.allclose(value, each) for each in (right, *mirrors))
    if is_right or not np.abs(np.append(value, slopes)).max() < 1e3:
        return random_vae(rng, part)
    offset = float((value - right)[0]) if np.ptp(value - right) < 1e-9 else None
    multiple = slopes @ right_slopes / (right_slopes @ right_slopes)
    multiple = float(multiple) if np.allclose(slopes, multiple * right_slopes) else None
    return Written(formulas | {part: slip}, sizes, dtype, part, multiple, offset)


def untruths(vae, report):
    """What is false in the report."""
    blamed = {part for part, status in report.parts.items() if status == "fail"}
    is_weight_stated = report.kl_weight is not None and vae.kl_weight is not None
    # An audit passes a constant, which changes no gradient, and states it.
    stated, entries = report.conventions.get("constant"), vae.sizes[vae.changed == "kl"]
    is_stated_rightly = vae.offset and stated and np.isclose(abs(stated), abs(vae.offset) * entries, rtol=1e-2)
    # Where the sample and the KL read the head in two ways, either may be blamed, in words that say so.
    if vae.changed == "sample" and "as your sample reads it" in str(report):
        blamed -= {"kl"}
    found = {
        "right, and failed": vae.changed is None and report.verdict == "fail",
        "wrong, and passed": vae.changed is not None and report.verdict == "pass" and not is_stated_rightly,
        "a right part blamed": vae.changed is not None and not blamed <= MAY_BE_BLAMED[vae.changed],
        "a wrong number": is_weight_stated and not np.isclose(abs(report.kl_weight), abs(vae.kl_weight), rtol=1e-3),
    }
    return [name for name, is_so in found.items() if is_so]
