"""A PyTorch module or a JAX function, unmodified, as a candidate for `verify`.

`names` maps each of refvae's layers to yours, by its dotted path: {"encoder.hidden0": "fc1", ...}. A tuple of
layers maps to one fused layer whose outputs they share, in order. Noise is supplied by answering the
random draw that your code makes with the reference's ε.
"""

from refvae.adapters.jax import from_jax
from refvae.adapters.torch import from_torch

__all__ = ["from_jax", "from_torch"]
