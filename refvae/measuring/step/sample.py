"""Measuring the draw: its noise, the range of its heads, and the gradient that passes through it."""

from dataclasses import replace

import numpy as np

from refvae.judging.links import LINK_POINTS, LINKS, link_of
from refvae.judging.measurements import Comparison, Edge, Gradient, Noise, Proof, Sample
from refvae.judging.proofs import holds
from refvae.layout import Array
from refvae.measuring.gaps import Unmeasurable
from refvae.measuring.noise import law_of, measure_noise
from refvae.measuring.shares import shares_of
from refvae.measuring.step.gradients import is_trained
from refvae.measuring.step.latents import Latent, has_learned_scale
from refvae.measuring.step.sampler import Sampler
from refvae.measuring.step.step import Step, layer_name
from refvae.recording.graph import Kind, Node, following, history, in_order, overrides_gradient, since_layers, walk
from refvae.recording.replay import Flow, flat
from refvae.support.place import Place

VALUES_DRAWN = 20_000  # to find the law of noise that is computed from other draws
LEAST_TIED = 12  # entries, to tell that σ is a function of μ
PUSHES = (0.01, 3, 8, 45, 1000)  # sizes of the heads, to see how far μ and σ can go


def may_be_gaussian(latent: Latent) -> bool:
    """Uniform noise of a fixed width, as in compression, or under a Gumbel's logarithms, is meant to be uniform."""
    kinds = {draw.kind for draw in latent.draws}
    return Kind.DRAW not in kinds and (Kind.UNIFORM not in kinds or has_learned_scale(latent))


def _noise_entries(sampler: Sampler) -> Array:
    """Which entry of the noise each entry of z takes; −1 for none. The noise is set to its entries' own numbers."""
    mean, sigma = sampler.moments(sampler.ordinary)
    count = sampler.noise_size
    order = sampler.step.rng.permutation(count)
    taken = (sampler.z(sampler.ordinary, order / count) - mean) / sigma * count
    numbers = np.rint(np.nan_to_num(taken, posinf=0, neginf=0)).astype(int).clip(0, count - 1)
    return np.where(sigma != 0, np.argsort(order)[numbers], -1)


def _proof(sampler: Sampler, entries: Array) -> Proof:
    """z = μ + σ ε, with the user's own heads and noise, and with fresh ones."""
    recorded = flat(map(sampler.replay.recorded, sampler.noises))
    fresh = (sampler.step.fresh(sampler.heads, 0.1, 1.5), 2 * sampler.random_noise())
    proof = []
    for at, eps in (({}, recorded), fresh):
        mean, sigma = sampler.moments(at)
        slack = 1e-6 * (np.abs(mean) + np.abs(sigma) * 5)
        proof.append(Comparison.of("z", sampler.z(at, eps), mean + sigma * eps[entries], slack, is_fresh=bool(at)))
    return tuple(proof)


def _law(node: Node, step: Step) -> Noise:
    """Noise that is computed from draws, such as `erfinv(2 * u - 1)`, is drawn again many times."""
    if node.kind is Kind.NORMAL:
        return Noise()
    values = step.replay.recorded(node)
    draws = [each for each in since_layers([node]) if each.kind in (Kind.NORMAL, Kind.UNIFORM)]
    if not draws:
        return measure_noise(values.reshape(1, -1, values.shape[-1]))._replace(values_seen=values.size)
    laws = {draw: step.rng.normal if draw.kind is Kind.NORMAL else step.rng.uniform for draw in draws}
    times = min(VALUES_DRAWN // node.size + 1, 200)
    points = ({draw: law(size=draw.shape) for draw, law in laws.items()} for _ in range(times))
    drawn = np.array([step.replay.value(node, at).ravel() for at in points])
    _, distinct = np.unique(drawn[0], return_index=True)
    drawn = drawn[:, distinct].ravel()[:VALUES_DRAWN]
    # A loop that redraws until it is content was recorded with too few turns, so a few values escape it here.
    low, high = np.quantile(drawn, [0.01, 0.99])
    return law_of(drawn)._replace(low=min(low, values.min()), high=max(high, values.max()))


def _is_in_the_step(seed: Place, sampler: Sampler) -> bool:
    """Whether the function with the seed does some of the step's work, and is no wrapper written for the audit."""
    step = sampler.step
    if seed.function not in step.recording.outer_functions:
        return True
    own = [node for node in step.nodes if node.live and node.place and node.place[::2] == seed[::2]]
    return len({node.place.line for node in own if node.place}) > 1 or any(z in own for z in sampler.zs)


def _noise(sampler: Sampler, entries: Array) -> Noise:
    step = sampler.step
    for index, z in enumerate(sampler.zs):
        if (entries[sampler.owner == index] < 0).all():
            return Noise("constant", place=z.place)
    draws = in_order(draw for latent in sampler.latents for draw in latent.draws)
    laws = [_law(node, step) for node in sampler.noises]
    noise = next((law for law in laws if law.law != "normal" or law.numbers), laws[0])._replace(place=draws[0].place)

    # Copies within a node of noise hold the same number; a copy of a whole latent, with its μ, counts once.
    is_computed = any(node.kind is not Kind.NORMAL for node in sampler.noises)
    numbers = flat(map(step.replay.recorded, sampler.noises))[entries] if is_computed else entries
    pairs = np.unique((numbers + 1j * sampler.z(sampler.ordinary, 0.0))[entries >= 0])
    distinct = len(np.unique(pairs.real))
    if distinct < (0.51 if is_computed else 1) * len(pairs) and not (is_computed and len(pairs) > 200):
        noise = noise._replace(numbers=distinct, latents=len(pairs))
    seeds = [draw.fixed_seed for draw in draws if draw.fixed_seed and _is_in_the_step(draw.fixed_seed, sampler)]
    if seeds or any(draw.is_buffer for draw in draws):
        noise = noise._replace(is_reused=True, place=seeds[0] if seeds else sampler.zs[0].place)
    return noise


def is_function_of(mean: Array, sigma: Array) -> bool:
    """Whether σ rises, or falls, with μ through all the entries: too many of them to do so by chance."""
    _, first = np.unique(mean.round(6), return_index=True)
    steps = np.diff(np.abs(sigma[first]))
    return len(first) >= LEAST_TIED and bool((steps > 0).all() or (steps < 0).all())


def _ranges(sampler: Sampler) -> tuple[tuple[float, float], float]:
    """How far μ can go, and how low σ, in the latent that is most confined. The heads are pushed in all directions."""
    rng = sampler.step.rng
    means, sigmas = [], []
    for size in PUSHES:
        signs = {head: rng.choice([-1.0, 1.0], head.shape) for head in sampler.heads}
        for at in ({head: side * size * sign for head, sign in signs.items()} for side in (1, -1)):
            mean, sigma = sampler.moments(at)
            means.append(np.where(np.isnan(mean), np.inf * sigma * 0, mean))
            sigmas.append(np.where((np.abs(mean) < 1e6) & (sigma != 0) | (size <= 8), np.abs(sigma), np.nan))
    is_noisy = sampler.sigma(sampler.ordinary) > 0
    ranges = []
    for index in range(len(sampler.zs)):
        own = (sampler.owner == index) & is_noisy
        own_means = np.array(means)[:, own]
        lowest = np.fmin.reduce(own_means, None, initial=np.inf)
        highest = np.fmax.reduce(own_means, None, initial=-np.inf)
        is_known = own.any() and np.isfinite(own_means[2:6]).any(1).all()
        least = np.fmin.reduce(np.array(sigmas)[:, own], None, initial=np.inf)
        ranges.append((lowest + 0, highest + 0, least) if is_known else (-np.inf, np.inf, 0.0))
    lows, highs, leasts = zip(*ranges, strict=True)
    return (max(lows), min(highs)), max(leasts)


def last_copy(z: Node, step: Step) -> Node:
    """z as it leaves a function with a hand-written backward pass, if it was made in one."""
    copies = [node for node in step.after_latents if node.kind is Kind.CUSTOM and node.size == z.size]
    for copy in in_order(copies):
        path = since_layers([copy], held=[z])
        if z in path and all(node.kind in (Kind.MOVE, Kind.CUSTOM) for node in path if node is not z):
            return copy
    return z


def _gradient(sampler: Sampler, outputs: list[Node], flow: Flow) -> Gradient:
    """It has to get from the decoder's outputs to z, and from z to both heads."""
    step = sampler.step
    if step.is_evaluation:
        return Gradient()
    reached = set(walk(outputs, lambda node: node.kind is Kind.STOP))
    for z in set(sampler.zs).intersection(history(*outputs)) - reached:
        if z.trains:
            stops = [node for node in in_order(following([z], step.nodes) & reached) if node.kind is Kind.STOP]
            return Gradient({"z": 0.0}, place=stops[0].place)
    trained_zs = [z for z in sampler.zs if z.trains]
    by_gradient = following(trained_zs, [node for node in step.nodes if node.kind is not Kind.STOP])
    if not (following(trained_zs, step.nodes) - by_gradient).isdisjoint(outputs):
        raise Unmeasurable("partly-detached")
    ends = [last_copy(z, step) for z in sampler.zs]
    overrides = overrides_gradient(since_layers(ends))
    if not overrides:
        return Gradient()
    upstreams = {end: step.rng.normal(size=end.shape) for end in ends}
    at = sampler.ordinary | sampler.noise(sampler.random_noise())
    own, true = (step.replay.gradient(upstreams, at, sampler.heads, flow=each)[None] for each in (flow, Flow.TRUE))
    trained = is_trained(own, sampler.heads)
    receivers = {"μ": trained & sampler.sets_mean, "σ": trained & ~sampler.sets_mean}
    return Gradient(shares_of(own, true, receivers), place=overrides[-1].place)


def _with_link(sample: Sample, sampler: Sampler) -> Sample:
    """How σ is made from its head, and any clamp or floor on the way."""
    if not sampler.scale_heads:
        return replace(sample, link="fixed")
    sigmas = sampler.link[:, sampler.link[0] > 0]
    sigma = np.median(sigmas, axis=1) if sigmas.size else LINK_POINTS * np.nan
    name = link_of(sigma)
    if name is None:
        return sample

    def reached(log_var: float) -> float:
        at = sampler.with_scale_heads(LINKS[name].head_for_log_var(log_var))
        return float(np.median(2 * np.log(sampler.sigma(at)[sampler.link[0] > 0])))

    lowest, highest = reached(-100), reached(60)
    is_clamped_below = lowest > -99 and reached(lowest - 1) == lowest
    bounds = [bound for bound, is_clamped in ((lowest, is_clamped_below), (highest, highest < 59)) if is_clamped]
    names = {layer_name(head) for head in sampler.scale_heads}
    return replace(
        sample,
        link=name,
        head=names.pop() if len(names) == 1 else "head",
        sigma_floor=float(f"{np.exp(lowest / 2):.3g}") if lowest > -99 and not is_clamped_below else 0.0,
        edges=tuple(Edge("encoder.log_var", bound, has_gradient=False) for bound in sorted(bounds, key=abs)),
    )


def measure_sample(sampler: Sampler, outputs: list[Node], flow: Flow) -> Sample:
    """`outputs` are what the likelihood reads of the decoder, and `flow` is the gradient that training uses."""
    if not all(map(may_be_gaussian, sampler.latents)):
        raise Unmeasurable("not-gaussian", place=sampler.zs[0].place)
    entries = _noise_entries(sampler)
    proof = _proof(sampler, entries)
    if not holds(proof):
        raise Unmeasurable("not-gaussian", place=sampler.zs[0].place)
    decoded = set(history(*outputs))
    is_passed_over = decoded.isdisjoint(sampler.step.zs) and not decoded.isdisjoint(sampler.heads)
    heads = [sampler.step.fresh(sampler.heads, 0.2, 0.9) for _ in range(1 + 2 * LEAST_TIED // len(entries))]
    mean, sigma = np.concatenate([sampler.moments(at) for at in heads], axis=1)
    mean_range, least_sigma = _ranges(sampler)
    sample = Sample(
        proof,
        _noise(sampler, entries),
        sampler.zs[0].place,
        mean_range=mean_range,
        least_sigma=least_sigma,
        are_heads_tied=is_function_of(mean, sigma),
        is_decoded=not is_passed_over,
        gradient=_gradient(sampler, outputs, flow),
        groups=len(sampler.posteriors),
        draws=int(sampler.draws_each.max()),
    )
    return _with_link(sample, sampler)
