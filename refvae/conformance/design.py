"""The cases that a candidate is run on: ordinary ones that hide nothing, and one for each edge."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from refvae.conformance import parts
from refvae.conformance.variant import Case, Variant, evaluate, read_encoder
from refvae.errors import InputError
from refvae.layout import Array, Arrays, rows
from refvae.model import Model
from refvae.networks import Chain, Heads, Layer, Linear

LOG_VAR_EDGES = (5, -5, 10, -10, 21, -31, 40, -60)  # of the encoder
# The largest |W a| of a layer. These keep right but naive code accurate: no logit is beyond ±5.
REACH = {"log_var": 0.8, "lower": 0.6, "mean": 1.5, "logits": 2.5}


def unlike_sizes(model: Model) -> Iterator[int]:
    """Primes that are no size or ratio of sizes in the model, so that a wrong divisor identifies itself."""
    sizes = {n for block in model.layout.blocks.values() for n in block.shape}
    return (n for n in range(5, 1000) if all(n % d for d in range(2, n)) and all(size % n for size in sizes))


def _single(array: Any) -> Array:
    """Rounded to float32, so that a candidate of either precision is given the very same numbers."""
    return np.asarray(array, np.float32).astype(np.float64)


def _tune(layer: Layer, params: Arrays, a: Array, rng: np.random.Generator, cut: bool = False) -> Any:
    """Set the linear layers so that on these inputs their outputs are moderate, of both signs and far from 0.

    The distance from 0 is the margin from a ReLU's kink. With `cut`, the layers that read `a` get zero weights.
    """
    if isinstance(layer, Chain):
        for i, inner in enumerate(layer.layers):
            a = _tune(inner, params, a, rng, cut and i == 0)
        return a
    if isinstance(layer, Heads):
        return {name: _tune(inner, params, a, rng, cut) for name, inner in layer.layers.items()}
    if isinstance(layer, Linear):
        weight = rng.normal(size=params[layer.weight].shape)
        reach = REACH.get(layer.weight.split(".")[-2], 2.0)
        params[layer.weight] = _single(weight * (not cut) * min(reach / (np.abs(a @ weight.T).max() + 1e-9), 2))
        y = rows(a) @ params[layer.weight].T
        biases = _single(rng.uniform(-0.4, 0.4, (8, len(weight))) * reach - 0.5 * y.mean(0))
        margins = np.array([np.abs(y + bias).min(0) for bias in biases])
        params[layer.bias] = np.take_along_axis(biases, np.minimum(margins, 0.05).argmax(0)[None], 0)[0]
    return layer(params, a)[0]


def _with_decoder(model: Model, case: Case, name: str, rng: np.random.Generator, cut: bool = False) -> Case:
    """The case with a new decoder, tuned to the z of every way to read the scale head."""
    params, raw = dict(case.params), model.encoder(case.params, case.x)[0]
    heads = (read_encoder(Variant(scale=scale), raw)[0] for scale in parts.SCALES)
    _tune(model.decoder, params, np.array([model.posterior.draw(case.eps, h).z for h in heads]), rng, cut)
    return case._replace(name=name, params=params)


def noise_like(model: Model, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return _single(model.posterior.base.from_normal(rng.normal(size=shape).clip(-3, 3)))


def ordinary_case(
    model: Model, name: str, shape: tuple[int, ...], rng: np.random.Generator, alike: bool = False
) -> Case:
    """Noise of shape (*shape, K). If `alike`, all rows and draws are the same, and so are a bound's weights."""
    for _ in range(100):
        params = {n: _single(rng.normal(b.mean, 0.3, b.shape)) for n, b in model.layout.blocks.items()}
        t = rng.uniform(-1, 1, (shape[-1], model.data_dim))
        t[-1] = -t[0]  # every column of bits has both
        x = _single(model.likelihood.example_rows(t))
        eps = noise_like(model, (*shape, model.latent_dim), rng)
        if alike:
            x[:], eps[:] = x[0], eps[0, 0]
        _tune(model.encoder, params, x, rng)
        case = _with_decoder(model, Case(name, params, x, eps), name, rng)
        if not model.domain or model.domain(case.params):
            return case
    raise InputError("no random parameters lie in the model's domain: give its Blocks a mean inside it")


@np.errstate(all="ignore")
def ordinary_cases(model: Model, shape: tuple[int, ...], rng: np.random.Generator) -> list[Case]:
    """Four ordinary cases, and the first two again with the decoder cut off from z; for a bound, "alike" ones too.

    Three more cut cases have the encoder's heads near the prior, where a floor on the KL shows, and far from it.
    """
    cases = [ordinary_case(model, f"ordinary {i}", shape, rng) for i in range(4)]
    alike = [ordinary_case(model, f"alike {i}", shape, rng, True) for i in range(2 * (len(shape) > 1))]
    cut = [_with_decoder(model, case, f"cut {case.name}", rng, True) for case in cases[:2] + alike]
    heads = {n: p for n, p in cut[0].params.items() if n.startswith(("encoder.mean.", "encoder.log_var."))}
    for name, gain, unit in (("calm", 0.03, 0), ("calm for softplus", 0.03, 0.54), ("wild", 2.5, 0)):
        scaled = {n: _single(gain * p + unit * n.endswith("log_var.bias")) for n, p in heads.items()}
        cut.append(cut[0]._replace(name=f"cut {name}", params=cut[0].params | scaled))
    return [*cases, *alike, *cut]


def _held(cut: Case, layer: str, edge: float, fill: Callable[[tuple[int, ...]], Array]) -> Iterator[Case]:
    """The case with the layer's output held at fill(shape); nothing, if the model has no such layer."""
    own = {name: block for name, block in cut.params.items() if name == layer or name.startswith(f"{layer}.")}
    held = {name: np.zeros_like(p) if name.endswith("weight") else _single(fill(p.shape)) for name, p in own.items()}
    if held:
        yield cut._replace(name=f"edge {layer} {edge}", params=cut.params | held)


def edge_cases(model: Model, cut: Case, variant: Variant) -> Iterator[Case]:
    """A cut case with one head held at each edge, as the variant reads that head.

    An edge at which a likelihood has no finite value of its own is left out.
    """
    for head, edges in model.likelihood.edges.items():
        for edge in edges:
            raw = parts.write_scale(variant.output_scale, edge) if head == "log_var" else edge
            cases = _held(cut, f"decoder.{head}", edge, partial(model.likelihood.head_at_edge, raw))
            yield from (case for case in cases if np.isfinite(evaluate(variant, model, case).value))
    for edge in LOG_VAR_EDGES:
        raw = parts.write_scale(variant.scale, edge)
        yield from _held(cut, "encoder.log_var", edge, partial(np.full, fill_value=raw))
