"""Training in standard units, with a result that is in the data's own.

If x = centre + scale × x′, a model of x′ is a model of x once the map is folded into the layers that read and
write the data. So the optimizer sees well-scaled numbers, and the user never has to.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from refvae.dataset import Dataset
from refvae.layout import Array
from refvae.mlp import mlp_vae
from refvae.model import Model

# On a value that repeats exactly, a learned variance falls without end and its gradient drowns all the others.
# Such a column is trained with a little noise.
JITTER = 0.1


def can_standardize(model: Model) -> bool:
    return model.settings.get("likelihood") == "gaussian" and model.settings["decoder_mean"] == "linear"


def column_moments(data: Dataset) -> tuple[Array, Array]:
    """The mean and standard deviation (D,) of each column; a constant column's is exactly zero."""
    first = data.rows(0)
    mean = first + sum((data.rows(span) - first).sum(0) for span in data.spans()) / len(data)
    return mean, np.sqrt(sum(np.square(data.rows(span) - mean).sum(0) for span in data.spans()) / len(data))


def _jitter(data: Dataset, sd: Array) -> Array:
    """The noise for each column in which one value fills a quarter of the rows, in the data's units.

    It is that of rounding to the gap between this value and the nearest other, and at least JITTER × sd.
    """
    x = np.sort(data.rows(slice(None, None, len(data) // 1000 + 1)), axis=0)
    run = len(x) // 4 + 1
    repeats = x[run:] == x[:-run]
    if not repeats.any():
        return 0 * sd
    distances = (np.abs(data.rows(span) - x[repeats.argmax(0), range(len(sd))]) for span in data.spans())
    gap = reduce(np.minimum, (d.min(0, initial=np.inf, where=d > 0) for d in distances))
    return np.where(repeats.any(0) & (sd > 0), np.maximum(gap / 12**0.5, JITTER * sd), 0)


@dataclass(frozen=True, eq=False)
class Units:
    """The `model` that is trained, on the rows (x − centre) / scale; no centre means the rows as they are."""

    model: Model
    centre: Array | None = None
    scale: Array | None = None
    jitter: Array | None = None  # (D,): the noise that training adds to each column, if any column gets some

    @classmethod
    def standard(cls, model: Model, data: Dataset) -> "Units":
        """One variance for all columns allows only one scale for all of them."""
        (centre, sd), variance = column_moments(data), model.settings["decoder_variance"]
        common = float(np.sqrt(np.mean(sd * sd))) or 1.0
        if variance == "head":
            noise = np.where(sd > 0, _jitter(data, sd), JITTER * min(common, 1))
            scale = np.maximum(sd, noise)
            return cls(model, centre, scale, noise / scale if noise.any() else None)
        if variance != "shared":
            model = mlp_vae(**model.settings | {"decoder_variance": variance / common**2})
        return cls(model, centre, np.full_like(sd, common))

    @property
    def log_volume(self) -> float:
        """By how much a log density is higher in these units."""
        return 0.0 if self.scale is None else float(np.log(self.scale).sum())

    def rows(self, data: Dataset, index: Any, dtype: Any, rng: np.random.Generator | None = None) -> Array:
        """Rows in these units; with `rng`, jittered for training."""
        if self.centre is None:
            return data.rows(index, dtype)
        x = np.asarray((data.rows(index) - self.centre) / self.scale, dtype)
        if rng and self.jitter is not None:
            (columns,) = self.jitter.nonzero()
            x[:, columns] += self.jitter[columns] * rng.standard_normal((len(x), len(columns)), dtype)
        return x

    def original(self, trained: Array) -> Array:
        """The float64 parameters of the same model in the data's own units."""
        eta = trained.astype(np.float64)
        if self.centre is None or self.scale is None:
            return eta
        params, scale = self.model.unpack(eta), self.scale
        reader = "encoder.hidden0." if self.model.settings["hidden"] else "encoder."
        for name in params:
            if name.startswith(reader) and name.endswith(".weight"):
                params[name] /= scale
                params[name.removesuffix("weight") + "bias"] -= params[name] @ self.centre
        params["decoder.mean.weight"] *= scale[:, None]
        params["decoder.mean.bias"][:] = self.centre + scale * params["decoder.mean.bias"]
        for name in params.keys() & {"decoder.log_var", "decoder.log_var.bias"}:
            params[name] += 2 * np.log(scale[: params[name].size])
        return eta
