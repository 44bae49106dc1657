"""The categorical likelihood for one-hot rows, from logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from refvae.distributions.base import LOGIT_EDGES, Density, Edges, HeadShapes, LogDensity
from refvae.errors import InputError
from refvae.inputs import count
from refvae.layout import Array, Arrays
from refvae.special import log_softmax, with_zero_sum


def _joined(runs: Sequence[Array]) -> Array:
    """Runs of groups, each (..., groups, classes), side by side again as rows (..., D)."""
    return np.concatenate([run.reshape(*run.shape[:-2], run.shape[-2] * run.shape[-1]) for run in runs], -1)


@dataclass(frozen=True)
class Categorical(Density):
    """A row is one or more one-hot groups, each with the probabilities p = softmax(logits) over its own entries.

    `classes` is the size of every group, or the size of each in turn; None makes the whole row one group.
    """

    classes: int | Sequence[int] | None = None
    support = (0.0, 1.0)
    discrete = True

    @property
    def edges(self) -> Edges:
        return {"logits": LOGIT_EDGES}

    def sizes(self, dim: int) -> list[int]:
        """The size of each group in a row of `dim` entries."""
        classes = dim if self.classes is None else self.classes
        sizes = [count("a size in classes", size) for size in np.atleast_1d(classes).tolist()]
        if np.ndim(classes) == 0:
            sizes *= dim // sizes[0]
        if sum(sizes) != dim:
            raise InputError(f"classes is {self.classes!r}; such groups do not make up a row of {dim} entries")
        return sizes

    def _runs(self, rows: Array) -> list[Array]:
        """Rows (..., D) cut into runs of groups of one size, each (..., groups, classes)."""
        runs = []
        start = 0
        for size, alike in groupby(self.sizes(rows.shape[-1])):
            groups = len(list(alike))
            stop = start + groups * size
            runs.append(rows[..., start:stop].reshape(*rows.shape[:-1], groups, size))
            start = stop
        return runs

    def heads(self, dim: int) -> HeadShapes:
        return {"logits": sum(self.sizes(dim))}

    def log_density(self, x: Array, heads: Arrays) -> LogDensity:
        """Σ x log p, with d/dlogits = x − p Σ x in each group, where Σ x is 1."""
        log_p = [log_softmax(logits) for logits in self._runs(heads["logits"])]

        def pullback(w: Array) -> Arrays:
            slopes = []
            for chosen, run in zip(self._runs(x), log_p, strict=True):
                expected = np.exp(run) * chosen.sum(-1, keepdims=True)
                slopes.append(with_zero_sum(chosen - expected, run))
            return {"logits": w * _joined(slopes)}

        return np.vecdot(x, _joined(log_p)), pullback

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...], heads: Arrays) -> Array:
        """In each group, the largest of the logits plus Gumbel noise."""
        scores = self._runs(heads["logits"] + rng.gumbel(size=shape))
        chosen = [np.arange(run.shape[-1]) == run.argmax(-1, keepdims=True) for run in scores]
        return _joined(chosen).astype(float)

    def mean(self, heads: Arrays) -> Array:
        return _joined([np.exp(log_softmax(logits)) for logits in self._runs(heads["logits"])])


LIKELIHOOD = {"categorical": Categorical()}
