"""The part `sample`: z = μ + σ ε, with normal noise of its own for every entry, free heads, and a gradient."""

import math

import numpy as np

from refvae.conformance.audit.finding import Finding
from refvae.conformance.audit.gradients import agree, describe_mismatch
from refvae.conformance.audit.graph import Kind, Node, between_layers, following, walk
from refvae.conformance.audit.noise import has_learned_scale
from refvae.conformance.audit.replay import Flow, Unmodelled, flat, overrides_gradient
from refvae.conformance.audit.sampler import LINKS, Sampler, link_of
from refvae.conformance.audit.step import Step, layer_name
from refvae.layout import Array

MEAN_HAS_TO_REACH = 3.0  # standard deviations of the prior
SIGMA_HAS_TO_REACH = 0.5
BY_CHANCE = 1e-7  # noise from outside is called wrong if right noise would look so this rarely
UNIFORM = "the noise is uniform, not normal: `rand` stands where `randn` belongs"


def _noise_index(sampler: Sampler) -> Array | None:
    """Which entry of the noise each entry of z takes (−1 for none), if z is affine in one entry alone."""
    at = sampler.ordinary
    mean, sigma = sampler.moments(at)
    count = len(sampler.random_noise())
    eps = -3.5 + 7 * np.arange(count) / count
    order = sampler.replay.rng.permutation(count)
    taken = ((sampler.z(at, eps[order]) - mean) / sigma + 3.5) / 7 * count
    is_affine = np.allclose(sampler.z(at, -3.7), mean - 3.7 * sigma, rtol=1e-6, atol=1e-9)
    if not is_affine or np.abs(taken - np.rint(taken))[sigma != 0].max(initial=0) > 0.01:
        return None
    return np.where(sigma != 0, np.rint(taken), -1)


def gaussian_sampler(step: Step, finding: Finding) -> Sampler | None:
    """The samples of the form μ + σ ε. Any other kind of latent leaves a doubt."""
    affine, through_normal_cdf = [], False
    together = Sampler(step.samples, step.replay)
    if step.samples and all(draw.kind in (Kind.NORMAL, Kind.GIVEN) for draw in together.draws):
        affine = step.samples if _noise_index(together) is not None else []
    for sample in [] if affine else step.samples:
        kinds = {noise.kind for noise in sample.noise}
        if Kind.DRAW in kinds or (Kind.UNIFORM in kinds and not has_learned_scale(sample)):
            continue
        if _noise_index(Sampler([sample], step.replay)) is not None:
            affine.append(sample)
        elif Kind.UNIFORM in kinds and _noise_index(Sampler([sample], step.replay, True)) is not None:
            affine.append(sample)
            through_normal_cdf = True
    others = [sample.z for sample in step.samples if sample not in affine] + step.other_latents
    if others:
        finding.doubt = f"the latents{' of one group' * bool(affine)} are not drawn as μ + σ ε, entry by entry"
        finding.place = others[0].place
    return Sampler(affine, step.replay, through_normal_cdf) if affine else None


def _check_given_noise(values: Array, finding: Finding) -> None:
    """Noise that the step did not draw can only be judged by its looks."""
    distinct = np.unique(values)
    count, size, largest = len(distinct), np.sqrt(np.mean(distinct**2)), np.abs(distinct).max()
    if 2 * count <= values.size and values.size < 1000 * count and count < 200:
        finding.fail("noise-shared", f"the {values.size} entries of the noise hold only {count} different numbers")
    is_one_sided = distinct.min() >= 0 and 0.5**count < BY_CHANCE
    is_narrow = math.erf(largest / 2**0.5) ** count < BY_CHANCE
    chance_of_size = math.exp(-count / 2 * (size**2 - 1 - 2 * math.log(size)))  # Chernoff's bound for χ²
    if (is_one_sided or is_narrow) and largest < 2.1 * size and largest > 0.4:
        finding.fail("noise-uniform", f"the noise is not normal: all of it lies in [{values.min():.2g}, {largest:.2g}]")
    elif chance_of_size < BY_CHANCE:
        finding.fail("noise-scaled", f"the noise has a spread of {size:.3g}, where it has to be 1")
    elif not finding.faults:
        finding.notes.append(f"The noise was not drawn by the step, so it was judged by its {count} values alone.")


def _check_noise(sampler: Sampler, step: Step, finding: Finding) -> None:
    index = _noise_index(sampler)
    if index is None:
        raise Unmodelled("one group of latents is made from the noise of another")
    mean = sampler.z(sampler.ordinary, 0.0)
    for group, z in enumerate(sampler.zs):
        if (index[sampler.group == group] < 0).all():
            finding.fail("noise-ignored", "z does not depend on the noise: it is multiplied by 0", z.place)
    pairs = np.unique(index[index >= 0] + 1j * mean[index >= 0])
    numbers = len(np.unique(pairs.real))
    if numbers < len(pairs):
        text = f"{numbers} numbers of noise serve {len(pairs)} latents; every row and every latent needs its own"
        finding.fail("noise-shared", text, sampler.draws[0].place)
    for draw in sampler.draws:
        if draw.kind is Kind.GIVEN:
            _check_given_noise(sampler.replay.value(draw), finding)
        elif draw.kind is Kind.UNIFORM and not sampler.through_normal_cdf:
            finding.fail("noise-uniform", UNIFORM, draw.place)
        if draw.is_buffer:
            finding.fail("noise-reused", "the noise is a buffer of the model that the step does not draw again")
        if draw.fixed_seed and _belongs_to_the_step(draw, sampler, step):
            text = "the step seeds its noise with a fixed number, so every step draws the same"
            finding.fail("noise-reused", text, draw.fixed_seed)


def _belongs_to_the_step(draw: Node, sampler: Sampler, step: Step) -> bool:
    """Whether the function with the seed does some of the step's work, and is no wrapper written for the audit."""
    assert draw.fixed_seed
    file, _, function = draw.fixed_seed
    own = [node for node in step.nodes if node.live and node.place and node.place[::2] == (file, function)]
    is_inner = function not in step.recording.outer_functions
    return is_inner or len({node.place for node in own}) > 1 or any(z in own for z in sampler.zs)


def _check_heads(sampler: Sampler, finding: Finding) -> None:
    """Push the heads far in every direction, and see what μ and σ can be."""
    points = [sampler.replay.extreme(sampler.heads, size) for size in (45, 45, 1000)]
    points += [sampler.uniform(value) for value in (0.01, -90, 90)]
    moments = np.array([sampler.moments(point) for point in points])
    means, sigmas = moments[:, 0], moments[:, 1]
    sigmas = np.abs(np.where(np.abs(means) < 1e6, sigmas, np.nan))
    ordinary = sampler.moments(sampler.ordinary)
    for group, z in enumerate(sampler.zs):
        own = sampler.group == group
        if not np.isfinite(means[:, own]).any(0).all() or not ordinary[1][own].any():
            continue
        low, high = np.nanmin(means[:, own]), np.nanmax(means[:, own])
        least, most = np.nanmin(sigmas[:, own]), np.nanmax(sigmas[:, own])
        is_fixed = np.ptp(ordinary[1][own]) < 1e-9 and most - least < 1e-6
        if min(-low, high) < MEAN_HAS_TO_REACH and np.isfinite(means[-2:, own]).all():
            bounds = [f"below {low + 0:.3g}"] * bool(-low < MEAN_HAS_TO_REACH)
            bounds += [f"above {high + 0:.3g}"] * bool(high < MEAN_HAS_TO_REACH)
            finding.fail("activation-on-head", f"μ cannot go {' or '.join(bounds)}: something bounds its head", z.place)
        if least > SIGMA_HAS_TO_REACH and not is_fixed:
            finding.fail("activation-on-head", f"σ cannot go below {least:.3g}: something bounds its head", z.place)
        if is_function_of(ordinary[0][own], ordinary[1][own]):
            finding.fail("heads-share-output", "μ and σ are both made from the same outputs of one layer", z.place)


def is_function_of(mean: Array, sigma: Array) -> bool:
    """Whether σ rises, or falls, with μ through all the entries: too many of them to do so by chance."""
    _, first = np.unique(mean.round(6), return_index=True)
    steps = np.diff(np.abs(sigma[first]))
    return len(first) >= 12 and bool((steps > 0).all() or (steps < 0).all())


def _check_gradient(sampler: Sampler, step: Step, outputs: list[Node], finding: Finding) -> None:
    """The gradient has to get from the decoder's outputs to z, and from there to both heads."""
    reached = set(walk(outputs, lambda node: node.kind is Kind.STOP))
    decoded = set(walk(outputs, lambda node: False))
    for z in sampler.zs if outputs else ():
        if z not in decoded and not decoded.isdisjoint(between_layers([z])[:-1]) and len(sampler.zs) == 1:
            finding.fail("noise-ignored", "z is drawn, but the decoder is not given it", z.place)
        elif z in decoded and z not in reached:
            stop = next(node for node in following([z], step.nodes) & reached if node.kind is Kind.STOP)
            finding.fail("sample-detached", "no gradient flows from the decoder back to z", stop.place)

    ends = [last_copy(z, step) for z in sampler.zs]
    overrides = overrides_gradient(between_layers(ends))
    if not overrides:
        return
    upstreams = {end: sampler.replay.rng.normal(size=end.shape) for end in ends}
    at = sampler.ordinary | sampler.noise(sampler.random_noise())
    own_entries, true_entries = (
        step.replay.gradients(upstreams, at, sampler.heads, flow)[1] for flow in (step.own, Flow.TRUE)
    )
    if agree(own_entries, true_entries):
        return
    lost = (own_entries == 0) & (true_entries != 0)
    if lost.any() and agree(own_entries[~lost], true_entries[~lost]):
        is_mean = flat(sampler.mean_entries.values()) > 0
        heads = " or ".join(name for name, entries in (("μ", is_mean), ("σ", ~is_mean)) if lost[entries].any())
        text = f"no gradient flows through z to {heads}: it is detached, or drawn by `sample` and not `rsample`"
        finding.fail("sample-detached", text, overrides[-1].place)
    else:
        finding.fail("gradient-mismatch", describe_mismatch(own_entries, true_entries), overrides[-1].place)


def last_copy(z: Node, step: Step) -> Node:
    """z as it leaves a function with a hand-written backward pass, if it was made in one."""
    if z.place is None or not any(node.kind is Kind.CUSTOM for node in step.after_samples):
        return z
    copies = [node for node in step.after_samples if node.kind is Kind.CUSTOM and node.size == z.size]
    for copy in sorted(copies, key=lambda node: node.order):
        path = between_layers([copy], held=[z])
        if z in path and all(node.kind in (Kind.MOVE, Kind.CUSTOM) for node in path if node is not z):
            return copy
    return z


def _describe(sampler: Sampler, finding: Finding) -> None:
    finding.summary = "z = μ + σ ε"
    sigma = np.median(sampler.link, axis=1)
    layers = [head for head in sampler.scale_heads if head.kind is Kind.LAYER] or sampler.scale_heads
    if not layers:
        finding.summary += f", with σ fixed at {sigma[0]:.3g}"
        finding.conventions["scale"] = "fixed"
    elif np.ptp(sampler.link, axis=1).max() < 1e-9 and (link := link_of(sigma)):
        names = {layer_name(layer) for layer in layers}
        finding.summary += ", with σ = " + LINKS[link].formula.format(names.pop() if len(names) == 1 else "head")
        finding.conventions["scale"] = link
    draws = int(sampler.draws_each.max())
    groups = len(sampler.posteriors)
    finding.summary += f"; {groups} groups of latents" * (groups > 1) + f"; {draws} draws a row" * (draws > 1)


def judge_sample(sampler: Sampler, step: Step, outputs: list[Node], finding: Finding) -> None:
    """`outputs` are what the likelihood reads of the decoder."""
    finding.place = finding.place or sampler.zs[0].place
    _describe(sampler, finding)
    _check_noise(sampler, step, finding)
    _check_heads(sampler, finding)
    _check_gradient(sampler, step, outputs, finding)
    if "noise-reused" not in finding.faults:
        finding.unseen.append("noise-reused")
