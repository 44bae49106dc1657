"""Ground truth that no sampling touches: closed forms, and quadrature for up to three latents."""

from refvae.exact.linear import linear_gaussian, ppca_optimum
from refvae.exact.quadrature import expectation, quadrature
from refvae.exact.truth import Truth

__all__ = ["Truth", "expectation", "linear_gaussian", "ppca_optimum", "quadrature"]
