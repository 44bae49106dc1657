"""Redraw the pictures in notes/pictures: python -m tests.bench.pictures [NAME ...]"""

import io
import json
import re
import sys
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from PIL import Image  # comes with Matplotlib
from scipy.stats import norm

import refvae
from refvae.measuring.port.cases import Case
from refvae.measuring.port.evidence import evaluate
from refvae.measuring.port.spelling import Spelling
from refvae.measuring.port.vectors import faulty_changes
from refvae.plots import BLUE, GREY, ORANGE, STYLE, slide
from refvae.training.optimizers import Adam

FOLDER = Path(__file__).parents[2] / "notes" / "pictures"
GREEN = "#009e73"
X = np.array([[3.0]])
LATENTS = 6
MISTAKES = [
    "no mistake",
    "kl-sigma-for-variance",
    "variance-as-scale",
    "likelihood-averaged",
    "sample-detached",
    "kl-averaged",
    "noise-ignored",
    "noise-uniform",
    "kl-detached",
]


def toy(mean, variance, copies=1):
    """The lessons' model and its η: z ~ N(0, 1), x | z ~ N(2z, 1) and q = N(mean, variance), in each coordinate."""
    model = refvae.mlp_vae(copies, copies, hidden=(), likelihood="gaussian", decoder_variance=1.0)
    params = model.unpack(eta := np.zeros(model.layout.size))
    params["decoder.mean.weight"][:] = 2 * np.eye(copies)
    params["encoder.mean.bias"][:], params["encoder.log_var.bias"][:] = mean, np.log(variance)
    return model, eta


def moments(model, eta, x, estimator, head="mean", draws=20_000, k=None):
    """The mean and variance of G in the first bias of one of the encoder's heads."""
    found = refvae.gradient_moments(model, eta, x, draws, estimator, k=k)
    return np.array([model.unpack(v)[f"encoder.{head}.bias"][0] for v in (found.mean, found.variance)])


def mosaic(axes, x, columns):
    """Rows of 64 pixels as 8×8 pictures, ink on white."""
    images = np.pad(x.reshape(-1, columns, 8, 8), ((0, 0), (0, 0), (0, 1), (0, 1)))
    axes.imshow(np.hstack(np.hstack(images))[:-1, :-1], cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[], frame_on=False)


def elbo():
    figure, (left, right) = slide("The ELBO falls short of the evidence by KL(q ‖ posterior)", 1, 2)
    truth, z = refvae.exact.linear_gaussian(*toy(0, 1), X), np.linspace(-2, 3.5, 300)
    centre, spread, top = truth.posterior_mean.item(), truth.posterior_cov.item(), truth.log_evidence.item()
    left.fill_between(z, norm.pdf(z, centre, spread**0.5), color=BLUE, alpha=0.35, lw=0, label="posterior")
    left.plot(z, norm.pdf(z, 0.4, 0.6**0.5), color=ORANGE, lw=2.5, label="q = N(0.4, 0.6)")
    left.set(xlabel="z", ylabel="density", ylim=(0, 1.1))
    left.legend(loc="upper left")
    means = np.linspace(0, 2.4, 61)
    right.axhline(top, color="black", lw=1.5)
    right.text(0, top + 0.08, "log p(x)")
    for variance, colour in ((spread, BLUE), (0.6, ORANGE)):
        values = [refvae.exact.linear_gaussian(*toy(mean, variance), X).elbo.item() for mean in means]
        right.plot(means, values, color=colour, lw=2.5, label=f"σ² = {variance:.1f}")
    low = refvae.exact.linear_gaussian(*toy(0.4, 0.6), X).elbo.item()
    right.annotate("", (0.4, top), (0.4, low), arrowprops={"arrowstyle": "<->", "lw": 1.5})
    right.plot(0.4, low, "o", color=ORANGE, ms=9)
    right.text(0.36, top - 0.8, "KL", ha="right")
    right.set(xlabel="mean of q", ylabel="ELBO (nats)", ylim=(None, top + 0.5))
    right.legend(loc="lower center")
    return figure


def reparameterize():
    figure, (left, right) = slide("Two unbiased estimates of one derivative", 1, 2)
    (model, eta), copies = toy(0, 1), [1, 2, 4, 8, 16, 32, 64]
    noise, place = norm.ppf((np.arange(4000) + 0.5) / 4000), model.layout.slices["encoder.mean.bias"]
    for name, colour in (("score", ORANGE), ("pathwise", BLUE)):
        draws = [refvae.estimate(model, eta, X[0], [eps], name)[1][place].item() for eps in noise]
        left.hist(draws, np.arange(-15, 81, 2.5), color=colour, alpha=0.6, label=name, log=True)
        variances = [moments(*toy(0, 1, n), np.tile(X, n), name)[1] for n in copies]
        right.loglog(copies, variances, "o-", color=colour, lw=2.5, label=name)
    left.axvline(refvae.exact.linear_gaussian(model, eta, X).gradient[place].item(), color="black", label="exact")
    left.set(xlabel="estimate of ∂ELBO/∂μ, with one latent", ylabel="draws, of 4,000")
    right.set(xlabel="latents", ylabel="variance in one coordinate")
    right.set_xticks(copies, map(str, copies))
    right.set_xticks([], minor=True)
    left.legend(), right.legend()
    return figure


def estimators():
    figure, (left, right) = slide("No estimator is always the quietest", 1, 2, sharey=True)
    variances, xs = np.geomspace(0.01, 1, 41), np.linspace(0, 30, 16)

    def noise(mean, variance, x, name):
        return sum(moments(*toy(mean, variance), [[x]], name, head, 10_000)[1] for head in ("mean", "log_var"))

    for name, colour in (("pathwise", BLUE), ("analytic-kl", ORANGE), ("stl", GREEN)):
        left.semilogx(variances, [noise(1.2, v, 3, name) for v in variances], color=colour, lw=2.5, label=name)
        right.plot(xs, [noise(0.4 * x, 0.2, x, name) for x in xs], color=colour, lw=2.5)
    left.axvline(0.2, color=GREY, ls=":", label="posterior")
    left.set(title="x = 3, and q has the right mean", xlabel="variance of q", ylim=(-0.5, 20))
    left.set(ylabel="variance of G, in μ and log σ² together")
    right.set(title="q is the posterior", xlabel="x")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def importance():
    figure, (left, right) = slide("More draws tighten the bound, and drown its plain gradient", 1, 2)
    (model, eta), ks, rng = toy(0.8, 0.6), [1, 2, 4, 8, 16, 32, 64], np.random.default_rng(0)
    bounds = [refvae.estimate(model, eta, X.repeat(20_000, 0), rng.normal(size=(k, 20_000, 1)), "iwae")[0] for k in ks]
    left.semilogx(ks, bounds, "o-", color=BLUE, lw=2.5, label="bound")
    left.axhline(refvae.exact.linear_gaussian(model, eta, X).log_evidence.item(), color="black", label="log p(x)")
    found = {name: np.array([moments(model, eta, X, name, k=k) for k in ks]) for name in ("iwae", "dreg")}
    for name, colour in (("iwae", ORANGE), ("dreg", GREEN)):  # they share a mean, which dreg measures better
        right.loglog(ks, found["dreg"][:, 0] / found[name][:, 1] ** 0.5, "o-", color=colour, lw=2.5, label=name)
    for axes, label in ((left, "nats"), (right, "mean ÷ standard deviation of G in μ")):
        axes.set(xlabel="draws k", ylabel=label)
        axes.set_xticks(ks, map(str, ks))
        axes.set_xticks([], minor=True)
        axes.legend()
    return figure


def differences():
    figure, (axes,) = slide("A finite difference has a best step")
    model, x, eps = refvae.mlp_vae(12, 2, hidden=(4,)), np.arange(12) % 2, np.array([0.3, -1.2])
    eta, direction = model.init(0), np.random.default_rng(1).normal(size=model.layout.size)
    direction /= np.linalg.norm(direction)
    slope, steps = refvae.estimate(model, eta, x, eps)[1] @ direction, np.geomspace(1e-14, 1, 141)
    lines = {
        "forward, float64": (0, "float64", ORANGE),
        "central, float64": (1, "float64", BLUE),
        "central, float32": (1, "float32", GREEN),
    }
    for name, (back, dtype, colour) in lines.items():
        ends = [
            [refvae.estimate(model, eta + side * step * direction, x, eps, dtype=dtype)[0] for step in steps]
            for side in (1, -back)
        ]
        measured = np.subtract(*ends) / ((1 + back) * steps)
        axes.loglog(steps, np.where(measured, np.abs(measured - slope), np.nan), color=colour, lw=2, label=name)
    axes.text(0.2, 0.25, "rounding", transform=axes.transAxes)
    axes.text(0.82, 0.25, "truncation", transform=axes.transAxes)
    axes.set(xlabel="step δ", ylabel="error in a derivative of h")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def train(spelling, model, x, steps=1500):
    """Adam on a spelling's objective. Every spelling gets the same start, rows and noise."""
    rng, adam = np.random.default_rng(0), Adam()
    eta, state = model.init(rng), np.zeros((adam.slots, model.layout.size))
    for t in range(steps):
        rows, eps = x[rng.integers(len(x), size=100)], rng.normal(size=(100, model.latent_dim))
        outcome = evaluate(spelling, model, Case("step", model.unpack(eta), rows, eps))
        adam.step(eta, model.layout.total(outcome.grads), state, t, 0.01 * (1 - t / steps))
    return eta


def with_mistake(model, name):
    changes = {"no mistake": {}} | faulty_changes(model, is_bound=False)
    return Spelling(estimator="analytic-kl", **changes[name])


def mistakes():
    title = "One model, trained with each mistake"
    figure, (copies, samples, bars) = slide(title, 1, 3, width_ratios=[5, 6, 6], gridspec_kw={"wspace": 0.08})
    x, model = (refvae.load_data("digits") > 0.5).astype(float), refvae.mlp_vae(64, LATENTS, hidden=(48,))
    training, test, scores, decoded, drawn = np.delete(x, np.s_[::7], 0), x[::7], [], [], []
    for name in MISTAKES:
        eta = train(with_mistake(model, name), model, training)
        terms = refvae.elbo_terms(model, eta, test)
        print(f"  {name:<22}", *(f"{term} {value}" for term, value in terms.items()), sep="  ")
        scores.append((-terms["log_likelihood"].value, terms["kl"].value))
        decoded.append(refvae.decode(model, eta, refvae.encode(model, eta, test[:5])))
        drawn.append(refvae.sample(model, eta, 6, means=True))
    mosaic(copies, np.vstack([test[:5], *decoded]), 5)
    mosaic(samples, np.vstack([np.zeros((6, 64)), *drawn]), 6)
    middles, (misfit, kl) = 9 * np.arange(1, len(MISTAKES) + 1) + 3.5, np.transpose(scores)
    copies.set_yticks([3.5, *middles], ["data", *MISTAKES])
    copies.tick_params(length=0)
    bars.barh(middles, misfit, 6, color=BLUE, label="−log d")
    ends = bars.barh(middles, kl, 6, left=misfit, color=ORANGE, label="KL")
    bars.bar_label(ends, [f"{total:.1f}" for total in misfit + kl], padding=3)
    bars.set(ylim=copies.get_ylim(), xlim=(0, 1.3 * max(misfit + kl)), xticks=[], yticks=[], frame_on=False)
    bars.legend(loc="upper left", ncols=2, borderpad=0, handlelength=1, columnspacing=1)
    for axes, name in ((copies, "reconstructions"), (samples, "samples"), (bars, "−ELBO, held out (nats)")):
        axes.set(title=name, aspect="auto")
    return figure


def digits():
    figure, (copies, codes, grid) = slide("", 1, 3, width_ratios=[1, 1.1, 1])
    figure.set_size_inches(13, 4.4)
    data, model = refvae.open_data("digits"), refvae.mlp_vae(64, 2, hidden=(128, 64))
    x = refvae.load_data("digits")
    eta = refvae.fit(model, x, 1_000_000, binarize=False).eta
    z = refvae.encode(model, eta, x)
    pairs = np.stack([x[:32].reshape(4, 8, 64), refvae.decode(model, eta, z[:32]).reshape(4, 8, 64)], 1)
    mosaic(copies, pairs, 8)
    copies.set_yticks(9 * np.arange(8) + 3.5, ["data", "model"] * 4, size=11)
    copies.tick_params(length=0)
    codes.scatter(*z.T, c=data.labels, cmap="tab10", s=12, alpha=0.7, lw=0)
    for label in range(10):
        box = {"boxstyle": "circle,pad=0.15", "fc": "white", "ec": f"C{label}", "lw": 2}
        codes.text(*np.median(z[data.labels == label], 0), label, ha="center", va="center", bbox=box)
    codes.set_axis_off()
    axis = norm.ppf((np.arange(10) + 0.5) / 10)
    mosaic(grid, refvae.decode(model, eta, np.stack(np.meshgrid(axis, axis[::-1]), -1)), 10)
    copies.set(title="Reconstructions", aspect="auto")
    codes.set(title="Two latents, learned without labels")
    grid.set(title="The decoder across the prior", aspect="auto")
    return figure


def build():
    """The lesson's own code draws it."""
    lessons = FOLDER.with_name("lessons")
    sys.path.insert(0, str(lessons))
    namespace = {}
    for code in re.findall(r"^```python\n(.*?)^```", (lessons / "9-build.md").read_text("utf-8"), re.S | re.M)[:2]:
        exec(code, namespace)
    return namespace["figure"]


def paper(file=FOLDER / "paper.json"):
    if not file.exists():
        return None
    figure, panels = slide("The experiment of Kingma and Welling's Figure 2, repeated", 2, 3, sharex=True)
    for axes, run in zip(panels, json.loads(file.read_text()), strict=True):
        samples, training, test, _ = np.transpose(run["points"])
        axes.semilogx(samples, training, color=ORANGE, lw=2, ls="--", label="refvae, training")
        axes.semilogx(samples, test, color=BLUE, lw=2, label="refvae, test")
        axes.plot([1e6, 1e7], run["paper"], "o", color="black", mfc="none", ms=9, mew=2, label="the paper, test")
        axes.set_title(f"{ {'mnist': 'MNIST', 'frey': 'Frey faces'}[run['data']] }, {run['latents']} latents")
        axes.tick_params(labelsize=11)
        axes.margins(y=0.1)
        axes.grid(alpha=0.25)
    panels[4].set_xlabel("samples seen")
    figure.supylabel("ELBO (nats a row)", size=14)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def save(figure, file):
    """As a PNG with a palette, which is much smaller."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    picture = Image.open(buffer).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(file, optimize=True)


DRAWN = elbo, reparameterize, estimators, importance, differences, mistakes, digits, build, paper
PICTURES = {draw.__name__: draw for draw in DRAWN}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PICTURES.keys():
        sys.exit(f"no picture is called {min(unknown)}; there are {', '.join(PICTURES)}")
    with rc_context(STYLE):
        for name in sys.argv[1:] or PICTURES:
            if figure := PICTURES[name]():
                save(figure, file := FOLDER / f"{name}.png")
                print(f"{file.name}: {file.stat().st_size / 1000:.0f} kB", flush=True)
