"""The cases that a candidate is run on: ordinary ones that hide nothing, and one for each edge."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from refvae.errors import InputError, NumericalError
from refvae.judging.links import LINKS
from refvae.layout import Array, Arrays, rows
from refvae.measuring.port.precision import rounded_to_single
from refvae.networks import Chain, Heads, Layer, Linear
from refvae.procedure.estimators import estimator_for
from refvae.procedure.model import Model
from refvae.procedure.wiring import HeadParameters, head_parameters
from refvae.support.inputs import count


class Role(Enum):
    ORDINARY = auto()
    ALIKE = auto()  # all rows and draws are the same, so it does not matter how a bound pools them
    EDGE = auto()


class HeldHead(NamedTuple):
    """A head that is held at an extreme value. A scale is held at this log-variance, however it is read."""

    network: str  # "encoder" or "decoder"
    head: str
    value: float

    @property
    def place(self) -> str:
        return f"{self.network}.{self.head}"

    def head_parameters_in(self, model: Model) -> dict[str, HeadParameters]:
        return head_parameters(model.encoder if self.network == "encoder" else model.decoder)


class Case(NamedTuple):
    name: str
    params: Arrays
    x: Array  # (B, D)
    eps: Array  # (B, K), or (S, B, K) for a bound
    role: Role = Role.ORDINARY
    is_cut: bool = False  # the decoder does not read z, which tells the terms apart
    edge: HeldHead | None = None
    weights: Array | None = None  # (B,): each row's own weight in the mean, for code that takes them
    # Of one recorded step: the sample, the loss's total derivative in it, and whether `eps` was recorded too.
    z: Any = None
    d_z: Any = None
    is_noise_known: bool = True


class Move(NamedTuple):
    """Both of the encoder's heads are multiplied by `gain`, and then shifted."""

    gain: float
    mean: float = 0
    scale: float = 0


MOVES = {
    "calm": Move(0.03),
    "calm for softplus": Move(0.03, scale=0.54),  # softplus(0.54) = 1
    "wild": Move(2.5),
    "far": Move(1, mean=4),
}
LOG_VAR_EDGES = (5, -5, 10, -10, 21, -31, 40, -60)  # of the encoder
# The largest |W a| in each head. These keep right but naive code accurate: no logit is beyond ±5.
REACH = {"log_var": 0.8, "lower": 0.6, "mean": 1.5, "logits": 2.5}
USUAL_REACH = 2.0  # in any other layer
LARGEST_GAIN = 2  # on standard normal weights
MARGIN = 0.05  # that is sought between a layer's outputs and a ReLU's kink
BIASES_TRIED = 8
CASES_TRIED = 100  # for one in the model's domain


def has_mean_and_scale(model: Model) -> bool:
    return {"mean", "log_var"} <= model.posterior.heads(model.latent_dim).keys()


def has_normal_noise(model: Model) -> bool:
    """The map from a standard normal is then the identity."""
    return bool(model.posterior.base.from_normal(np.array(1.0)) == 1)


def unlike_sizes(model: Model) -> Iterator[int]:
    """Primes that are no size or ratio of sizes in the model, so that a wrong divisor identifies itself."""
    sizes = {n for block in model.layout.blocks.values() for n in block.shape}
    for n in range(5, 1000):
        is_prime = all(n % divisor != 0 for divisor in range(2, n))
        if is_prime and all(size % n != 0 for size in sizes):
            yield n


def case_shape(model: Model, estimator: str, batch_size: int | None, k: int | None) -> tuple[int, ...]:
    """(B,), or (S, B) for a bound."""
    sizes = (n for n in unlike_sizes(model) if n not in (batch_size, k))
    rows = next(sizes) if batch_size is None else count("batch_size", batch_size, 2, 10**4)
    if not estimator_for(model, estimator).bound:
        return (rows,)
    draws = next(sizes) if k is None else count("k", k, 2, 10**4)
    return draws, rows


def _tune_linear(layer: Linear, params: Arrays, a: Array, rng: np.random.Generator, reach: float, is_cut: bool) -> None:
    """Random weights with |W a| ≤ reach, and for each unit the first random bias that keeps the MARGIN, or the best."""
    weight = rng.normal(size=params[layer.weight].shape)
    largest = np.abs(a @ weight.T).max() + 1e-9
    gain = 0.0 if is_cut else min(reach / largest, LARGEST_GAIN)
    params[layer.weight] = rounded_to_single(gain * weight)

    y = rows(a) @ params[layer.weight].T
    units = len(weight)
    biases = rounded_to_single(rng.uniform(-0.4, 0.4, (BIASES_TRIED, units)) * reach - 0.5 * y.mean(0))
    margins = np.array([np.abs(y + bias).min(0) for bias in biases])
    chosen = np.minimum(margins, MARGIN).argmax(0)
    params[layer.bias] = biases[chosen, np.arange(units)]


def _tune(network: Layer, params: Arrays, inputs: Array, rng: np.random.Generator, is_cut: bool = False) -> None:
    """Set the linear layers so that on these inputs their outputs are moderate, of both signs and far from 0.

    If `is_cut`, the layers that read the inputs get zero weights.
    """
    reaches = {last.bias: REACH.get(head, USUAL_REACH) for head, last in head_parameters(network).items()}

    def tuned_output(layer: Layer, a: Any, is_cut: bool) -> Any:
        if isinstance(layer, Chain):
            for position, inner in enumerate(layer.layers):
                a = tuned_output(inner, a, is_cut and position == 0)
            return a
        if isinstance(layer, Heads):
            return {head: tuned_output(inner, a, is_cut) for head, inner in layer.layers.items()}
        if isinstance(layer, Linear):
            _tune_linear(layer, params, a, rng, reaches.get(layer.bias, USUAL_REACH), is_cut)
        output, _ = layer(params, a)
        return output

    tuned_output(network, inputs, is_cut)


def _with_decoder(model: Model, case: Case, rng: np.random.Generator, is_cut: bool) -> Case:
    """The case with a new decoder, tuned to the z of every way to read the scale head."""
    heads, _ = model.encoder(case.params, case.x)
    readings = [heads]
    if has_mean_and_scale(model):
        readings = [heads | {"log_var": link.log_var(heads["log_var"])[0]} for link in LINKS.values()]
    z = np.array([model.posterior.draw(case.eps, reading).z for reading in readings])
    params = dict(case.params)
    _tune(model.decoder, params, z, rng, is_cut)
    return case._replace(name=f"cut {case.name}" if is_cut else case.name, params=params, is_cut=is_cut)


def noise_like(model: Model, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Draws of the base law, without its far tails."""
    return rounded_to_single(model.posterior.base.from_normal(rng.normal(size=shape).clip(-3, 3)))


def ordinary_case(
    model: Model,
    name: str,
    shape: tuple[int, ...],
    rng: np.random.Generator,
    is_alike: bool = False,
    is_cut: bool = False,
) -> Case:
    """Noise of shape (*shape, K). If `is_alike`, all rows and draws are the same, and so are a bound's weights."""
    role = Role.ALIKE if is_alike else Role.ORDINARY
    blocks = model.layout.blocks
    for _ in range(CASES_TRIED):
        params = {key: rounded_to_single(rng.normal(block.mean, 0.3, block.shape)) for key, block in blocks.items()}
        t = rng.uniform(-1, 1, (shape[-1], model.data_dim))
        t[-1] = -t[0]  # every column of bits has both
        x = rounded_to_single(model.likelihood.example_rows(t))
        eps = noise_like(model, (*shape, model.latent_dim), rng)
        if is_alike:
            x[:] = x[0]
            eps[:] = rows(eps)[0]
        _tune(model.encoder, params, x, rng)
        case = _with_decoder(model, Case(name, params, x, eps, role), rng, is_cut)
        if not model.domain or model.domain(case.params):
            return case
    raise InputError("no random parameters lie in the model's domain: give its Blocks a mean inside it")


@np.errstate(all="ignore")
def ordinary_cases(model: Model, shape: tuple[int, ...], rng: np.random.Generator) -> list[Case]:
    """Four ordinary cases, and the first two again with the decoder cut off from z; for a bound, "alike" ones too.

    More cut cases have the encoder's heads near the prior, where a floor on the KL shows, and far from it.
    """
    cases = [ordinary_case(model, f"ordinary {i}", shape, rng) for i in range(4)]
    is_bound = len(shape) > 1
    alike = [ordinary_case(model, f"alike {i}", shape, rng, is_alike=True) for i in range(2)] if is_bound else []
    cut = [_with_decoder(model, case, rng, is_cut=True) for case in cases[:2] + alike]
    if has_mean_and_scale(model):
        cut += [_with_heads_moved(model, cut[0], name, move) for name, move in MOVES.items()]
    return [*cases, *alike, *cut]


def _with_heads_moved(model: Model, cut: Case, name: str, move: Move) -> Case:
    params = dict(cut.params)
    shifts = {"mean": move.mean, "log_var": move.scale}
    for head, layer in head_parameters(model.encoder).items():
        if head in shifts:
            params |= {weight: rounded_to_single(move.gain * params[weight]) for weight in layer.weights}
            params[layer.bias] = rounded_to_single(move.gain * params[layer.bias] + shifts[head])
    return cut._replace(name=f"cut {name}", params=params)


def with_grey_data(case: Case) -> Case:
    """A bit of 0 becomes ⅛, and one of 1 becomes ¾."""
    return case._replace(x=0.125 + 0.625 * case.x)


def with_positive_scale(model: Model, case: Case) -> Case:
    """The scale's head is raised until it is at least ½."""
    layer = head_parameters(model.encoder).get("log_var")
    if layer is None or not layer.weights:
        return case
    heads, _ = model.encoder(case.params, case.x)
    shortfall = np.maximum(0.5 - heads["log_var"].min(0), 0)
    return case._replace(params=case.params | {layer.bias: rounded_to_single(case.params[layer.bias] + shortfall)})


def with_row_weights(case: Case, rng: np.random.Generator) -> Case:
    """Each row has a weight of its own, which shows a backward pass that takes one row's for all. Their mean is 1."""
    n = len(case.x)
    steps = rng.permutation(n) - (n - 1) / 2
    power_of_two = 2 ** np.ceil(np.log2(n))  # so that the weights are exact in float32
    return case._replace(weights=1 + steps / power_of_two)


def _held(params: Arrays, layer: HeadParameters, bias: Array) -> Arrays:
    """The parameters with which this layer gives `bias`, whatever its input."""
    zeros = {weight: np.zeros_like(params[weight]) for weight in layer.weights}
    return params | zeros | {layer.bias: rounded_to_single(bias)}


def without_networks(model: Model, case: Case) -> Case:
    """The last layers' weights are 0, and their biases are what the networks gave the first row."""
    encoded, _ = model.encoder(case.params, case.x)
    first_row = {head: rows(values)[0] for head, values in encoded.items()}
    z = model.posterior.draw(rows(case.eps)[0], first_row).z
    decoded, _ = model.decoder(case.params, z)
    params = case.params
    for network, heads in ((model.encoder, first_row), (model.decoder, decoded)):
        for head, layer in head_parameters(network).items():
            if layer.weights and head in heads:
                params = _held(params, layer, heads[head])
    return case._replace(params=params, is_cut=True)


def edge_cases(
    model: Model, cases: list[Case], link: str = "log-variance", decoder_link: str = "log-variance"
) -> Iterator[Case]:
    """The first cut case with one head held at each edge, for code that reads its scale heads through these links.

    An edge at which the likelihood has no finite value of its own is left out.
    """
    cut = next(case for case in cases if case.is_cut)

    def held_at(edge: HeldHead, layer: HeadParameters, link: str) -> Case:
        raw = float(LINKS[link].head_for_log_var(edge.value)) if edge.head == "log_var" else edge.value
        shape = cut.params[layer.bias].shape
        bias = np.full(shape, raw) if edge.network == "encoder" else model.likelihood.head_at_edge(raw, shape)
        params = _held(cut.params, layer, bias)
        return cut._replace(name=f"edge {edge.place} {edge.value}", params=params, role=Role.EDGE, edge=edge)

    @np.errstate(all="ignore")
    def is_finite(case: Case) -> bool:
        try:
            return bool(np.isfinite(model.log_likelihood(case.params, case.x, case.eps)[0]).all())
        except NumericalError:
            return False

    for head, layer in head_parameters(model.decoder).items():
        edges = [HeldHead("decoder", head, value) for value in model.likelihood.edges.get(head, ())]
        yield from (
            held_at(edge, layer, decoder_link) for edge in edges if is_finite(held_at(edge, layer, "log-variance"))
        )
    if scale := head_parameters(model.encoder).get("log_var"):
        yield from (held_at(HeldHead("encoder", "log_var", value), scale, link) for value in LOG_VAR_EDGES)
