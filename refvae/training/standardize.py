"""Training in standard units, with a result that is in the data's own.

If x = centre + scale × x′, a model of x′ is a model of x once the map is folded into the layers that read and
write the data. So the optimizer sees well-scaled numbers, and the user never has to.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from refvae.dataset import Dataset
from refvae.layout import Array
from refvae.mlp import mlp_vae
from refvae.model import Model


def can_standardize(model: Model) -> bool:
    return model.settings.get("likelihood") == "gaussian" and model.settings["decoder_mean"] == "linear"


def column_moments(data: Dataset) -> tuple[Array, Array]:
    """The mean and standard deviation (D,) of each column; a constant column's is exactly zero."""
    first = data.rows(0)
    mean = first + sum((data.rows(span) - first).sum(0) for span in data.spans()) / len(data)
    return mean, np.sqrt(sum(np.square(data.rows(span) - mean).sum(0) for span in data.spans()) / len(data))


@dataclass(frozen=True, eq=False)
class Units:
    """The `model` that is trained, on the rows (x − centre) / scale; no centre means the rows as they are."""

    model: Model
    centre: Array | None = None
    scale: Array | None = None

    @classmethod
    def standard(cls, model: Model, data: Dataset) -> "Units":
        """One variance for all columns allows only one scale for all of them."""
        (centre, sd), variance = column_moments(data), model.settings["decoder_variance"]
        common = float(np.sqrt(np.mean(sd * sd))) or 1.0
        if variance == "head":
            return cls(model, centre, np.where(sd > 0, sd, min(common, 1.0)))
        if variance != "shared":
            model = mlp_vae(**model.settings | {"decoder_variance": variance / common**2})
        return cls(model, centre, np.full_like(sd, common))

    @property
    def log_volume(self) -> float:
        """By how much a log density is higher in these units."""
        return 0.0 if self.scale is None else float(np.log(self.scale).sum())

    def rows(self, data: Dataset, index: Any, dtype: Any) -> Array:
        if self.centre is None:
            return data.rows(index, dtype)
        return np.asarray((data.rows(index) - self.centre) / self.scale, dtype)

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
