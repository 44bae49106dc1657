"""What was measured of someone's VAE: frozen numbers, with no wording and no verdict.

A weight is the factor with which something enters the value that the code returns. In a loss that is summed over the
batch the KL and the negative log-likelihood both have weight 1, and in an ELBO that is a mean over 8 rows, −1/8.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from refvae.judging.formula import Formula
from refvae.support.place import Place


class Comparison(NamedTuple):
    """A number of the code's beside the one that was worked out for it, at the entry where they differ most."""

    quantity: str  # "value", or the name of a gradient
    found: float
    expected: float
    slack: float  # how far rounding and small guards may put them apart
    is_fresh: bool  # it is from a point that no fit has seen, and not from the user's own batch
    entry: tuple[int, ...] = ()

    @classmethod
    def of(cls, quantity: str, found: ArrayLike, expected: ArrayLike, slack: ArrayLike, is_fresh: bool) -> "Comparison":
        found, expected, slack = np.broadcast_arrays(found, expected, slack)
        misses = np.nan_to_num(np.abs(found - expected) / (slack + 1e-300), nan=np.inf)
        entry = tuple(int(i) for i in np.unravel_index(misses.argmax(), misses.shape))
        return cls(quantity, float(found[entry]), float(expected[entry]), float(slack[entry]), is_fresh, entry)

    @property
    def miss(self) -> float:
        """The difference, in units of the slack."""
        return float(np.nan_to_num(abs(self.found - self.expected) / (self.slack + 1e-300), nan=np.inf))


Proof = tuple[Comparison, ...]


class Gap(NamedTuple):
    """Stands for something that could not be measured."""

    reason: str  # an id in `catalogue.REASONS`
    detail: str = ""  # a name or an error's message, for the reason's sentence
    place: Place | None = None


class Gradient(NamedTuple):
    """The code's own gradient, over the derivative of its value: 1 if it is right, and NaN if it is no multiple."""

    shares: Mapping[str, float] = {}  # by what gets it: "μ", "σ", "z", "prior" or "outputs"
    is_zero: bool = False  # at every value of the noise, and not only on average
    place: Place | None = None  # of the `detach`, the hook or the hand-written backward pass


class Edge(NamedTuple):
    """An extreme value of a head at which the code's result is off."""

    head: str  # such as "decoder.logits"; a scale is always given as a log-variance
    value: float
    is_finite: bool = True
    has_gradient: bool = True
    is_value_right: bool = False
    place: Place | None = None


class Noise(NamedTuple):
    """The ε of the sample."""

    law: Literal["normal", "scaled normal", "uniform", "constant", "other"] = "normal"
    mean: float = 0.0
    sd: float = 1.0
    low: float = -np.inf
    high: float = np.inf
    values_seen: int = 0  # if only its values are known, and not how it was drawn
    numbers: int = 0  # how many different ones serve the latents; 0 if each latent has its own
    latents: int = 0
    is_reused: bool = False  # it is the same in several steps
    correlations: Mapping[str, float] = {}  # between neighbouring "steps", "rows" or "latents", where beyond chance
    place: Place | None = None


@dataclass(frozen=True)
class Sample:
    """z = μ + σ ε."""

    proof: Proof
    noise: Noise = field(default_factory=Noise)
    place: Place | None = None
    link: str | None = None  # how σ is made from its head: a name in `links.LINKS`, or "fixed"
    head: str = "head"  # what the user calls that layer
    sigma_floor: float = 0.0
    mean_range: tuple[float, float] = (-np.inf, np.inf)
    least_sigma: float = 0.0
    are_heads_tied: bool = False  # μ and σ are made from the same number
    is_decoded: bool = True  # the decoder is given a z with noise
    is_shifted: bool = True  # μ is added to the scaled noise, where `(mu + sigma) * eps` has none
    gradient: Gradient = field(default_factory=Gradient)
    groups: int = 1
    draws: int = 1
    edges: tuple[Edge, ...] = ()


class Hinge(NamedTuple):
    """A function that is put on the KL, as `kl.clamp(min=3)` is."""

    floor: float | None = None  # below it the KL is not lowered
    cap: float | None = None  # above it the KL has no gradient
    is_capped_now: bool = False  # at the user's batch, in every entry
    place: Place | None = None


@dataclass(frozen=True)
class Kl:
    """The terms that stand for the KL of some latents."""

    proof: Proof
    form: str = "analytic"  # or "sampled", "stl" and so on
    prior: str = "standard"
    place: Place | None = None
    sample_place: Place | None = None
    formula: Formula | None = None  # what they compute, if that is no KL for the sample's μ and σ
    sigma_by_head: tuple[float, ...] = ()  # the sample's σ where the h of the formula is each of `links.LINK_POINTS`
    sigma_by_output: tuple[float, ...] = ()  # and where the layer's output is
    reads_a_prior: bool = False  # the formula holds where the prior's heads are 0
    overwritten_at: Place | None = None  # h is what an operation in place has left there
    prior_log_sigma_count: float = 1.0  # how many times the log of the prior's σ counts
    has_one_prior_variance: bool = True  # μ² and σ² are divided by the same
    is_of_another_sigma: bool = False  # they are a Gaussian's KL, but the sample has no σ of its own
    is_pointwise: bool = False  # they are log q(z) − log r(z) at the very z that was drawn
    log_det_count: float = 1.0  # how many times a flow's log |det| is taken off log q
    guard: float = 0.0  # added inside its logarithm
    gradient: Gradient = field(default_factory=Gradient)
    hinge: Hinge | None = None
    constant: float = 0.0  # in the value, beside the weighted KL
    edges: tuple[Edge, ...] = ()


class Data(NamedTuple):
    """The values that a likelihood scores."""

    low: float
    high: float
    bulk: tuple[float, float]  # all but 2% on each side
    sd: float
    is_whole: bool


class Scale(NamedTuple):
    """Of a squared or absolute error, which is a log density at any weight. These hold at the weight that is given."""

    kind: Literal["variance", "Laplace scale", "other"]
    value: float
    spelled_out: tuple[float, ...] = ()  # scales whose normaliser the code has, as `Normal(mean, 0.1).log_prob` does
    data_variance: float = np.nan


@dataclass(frozen=True)
class Likelihood:
    """The terms that score some of the data."""

    proof: Proof
    name: str  # of the density; empty if they are none
    place: Place | None = None
    link: str = ""  # where its mean comes from, as in "sigmoid(decoder.3)"
    counterexample: Comparison | None = None  # its log total over the data, at two outputs of the decoder
    is_swapped: bool = False  # it is a cross-entropy that takes the data as its prediction
    mixed_rows: tuple[int, int] | None = None  # a row's code changes the score of another row's data
    data: Data | None = None
    support: tuple[float, float] = (-np.inf, np.inf)
    is_discrete: bool = False
    mean_range: tuple[float, float] = (-np.inf, np.inf)
    logit_spread: float = np.inf  # of a categorical: the most by which two logits can differ
    least_scale: float = 0.0
    are_heads_tied: bool = False
    is_softmax_of_one_hot: bool = False  # its probabilities add up to 1 along an axis, and so does its data
    gradient: Gradient = field(default_factory=Gradient)
    entries: float = 0.0  # how many are scored, counting each draw
    scale: Scale | None = None
    weight: float = 1.0  # of −log density; on average, if the entries differ
    constant: float | None = 0.0  # in the value, beside the weighted density; None if it is not known
    normalisers: tuple[float, ...] = ()  # constants that the value might lack, where the part is not seen alone
    edges: tuple[Edge, ...] = ()


class Sizes(NamedTuple):
    """The numbers that a mean might have divided a term by."""

    rows: int
    draws: int
    data: tuple[float, ...]  # a row's entries, counted in each way that someone might: masked or not, classes or not
    data_axes: tuple[int, ...]
    latents: tuple[int, ...]  # a row's latents: in this group, and in all
    latent_axes: tuple[int, ...]


@dataclass(frozen=True)
class Weighing:
    """A group of latents against a likelihood that it feeds, for one row and one draw."""

    kl: float
    likelihood: float
    sizes: Sizes
    scale: Scale | None = None
    written: tuple[float, ...] = ()  # the numbers that multiply the KL, and the reciprocals of the likelihood's
    has_zero_factor: bool = False  # the KL is multiplied by 0, and is weighed as if by 1
    has_detached_factor: bool = False  # or by a detached number that is computed in the step
    left_out: tuple[int, int] = (0, 0)  # entries of z without a KL and without a mask, and all its entries
    scorings_a_draw: int = 1  # how many times the data is scored for each draw; `kl` is divided by it
    is_averaged_row_by_row: bool = False  # each row's likelihood is divided by its own count of entries


@dataclass(frozen=True)
class Pool:
    """How several draws' log weights are made into one number."""

    size: int
    proof: Proof
    is_surrogate: bool = False  # Σ normalised weight × log weight
    are_weights_detached: bool = True
    is_over_rows: bool = False
    is_after_rows: bool = False  # the rows are added up first
    is_of_losses: bool = False  # exp is taken of the negative log weights
    temperature: float = 1.0  # the log-likelihood's weight inside it
    entries: float = 1.0  # of the data, in each log weight
    constant: float = 0.0  # in the value, beside the weighted bounds
    underflows_at: float | None = None  # a log weight at which the result is not finite
    is_underflow_typical: bool = False  # the user's own log weights are there
    place: Place | None = None


@dataclass(frozen=True)
class Balance:
    """How the KLs and the likelihoods are joined into the value."""

    weighings: tuple[Weighing, ...]
    proof: Proof  # that the value is the weighted sum of its terms
    place: Place | None = None
    pool: Pool | None = None
    row_counts: tuple[int, ...] = ()  # that a mean over the rows might divide by
    constant: float = 0.0  # in the value, and in no one part
    slack: float = 0.0  # of the constants together
    is_constant_proved: bool = True  # one value alone cannot tell a constant from a further term
    gradient: Gradient = field(default_factory=Gradient)


class FurtherTerm(NamedTuple):
    """A term of the loss that is neither a KL nor a likelihood."""

    place: Place | None
    trains: bool


class NotFinite(NamedTuple):
    """The first array on the way to the loss that holds a NaN or an infinity."""

    part: str
    source: Literal["data", "parameter", "operation", "result", "bound"]  # "bound": the log of importance weights of 0
    name: str
    entry: tuple[int, ...] = ()
    value: float = np.nan
    operands: tuple[float, ...] = ()  # of the operation, at that entry
    place: Place | None = None


@dataclass(frozen=True)
class Measurements:
    """One reading of the code. Each part is measured, or is a `Gap` that says why it is not."""

    samples: tuple[Sample | Gap, ...]
    kls: tuple[Kl | Gap, ...]
    likelihoods: tuple[Likelihood | Gap, ...]
    balance: Balance | Gap
    further: tuple[FurtherTerm, ...] = ()
    not_finite: NotFinite | None = None
    is_evaluation: bool = False  # no gradient is taken
    is_lowered: Callable[[], bool] = lambda: False  # whether an optimizer is known to lower it; slow to find out
    unseen: tuple[str, ...] = ()  # what this kind of evidence cannot show
    port: "Port | None" = None


@dataclass(frozen=True)
class Port:
    """What only a comparison with the reference shows."""

    habits: Mapping[str, Any]  # conventions such as the precision, and the layout of the weights
    counterexamples: Mapping[str, Proof] = field(default_factory=dict)  # by part: what no known spelling gives
    networks: Proof | Gap | None = None  # the gradient in every parameter; None if no network was seen
    blocks: tuple[str, ...] = ()  # those that differ from the right objective's
    terms: tuple[str, ...] = ()  # where they lie
    accumulates: bool = False  # each gradient comes with all the earlier ones added
    guard: float = 0.0  # added to the probabilities inside the cross-entropy's logarithms
    has_stages: bool = False  # it is a results file
    stage: Comparison | None = None  # the first intermediate result that differs
    update: "Update | None" = None


@dataclass(frozen=True)
class Update:
    """An optimizer's steps. The fields after `steps` say which rule gives them, if one does."""

    rule: str
    steps: int
    counterexample: Comparison | None = None  # a move (step, coordinate) that no way to write the rule gives
    sign: int = 1
    accumulates: bool = False
    corrects: tuple[bool, bool] = (True, True)  # the bias of Adam's two moments
    counts_steps: bool = True
    epsilon: float = 0.0
    epsilon_place: str = "after"
    accumulator: float = 0.0
    decay: float = 0.0  # as a multiple of the rate; NaN if it is about the size of the rounding
    least_decay: float | None = None  # that would have shown


@dataclass(frozen=True)
class Declared:
    """What the user says that they meant."""

    beta: float = 1.0
    decoder_variance: float | None = None
    is_bound: bool = False  # the importance-weighted bound
    strict: bool = False
    expect: Mapping[str, Any] = field(default_factory=dict)  # conventions to insist on
