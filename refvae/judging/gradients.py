"""The law of the gradient: the code's own is the derivative of its value."""

import math

from refvae.judging.measurements import Gradient
from refvae.judging.report import listed
from refvae.judging.statements import Fault

SAME = 1e-4  # shares nearer than this


def with_share(gradient: Gradient, share: float) -> list[str]:
    """The receivers that get this share of their derivative."""
    return [name for name, own in gradient.shares.items() if abs(own - share) < SAME]


def is_right(gradient: Gradient) -> bool:
    return len(with_share(gradient, 1)) == len(gradient.shares)


def _described(name: str, share: float) -> str:
    receiver = "the decoder's outputs" if name == "outputs" else "the prior" if name == "prior" else name
    if math.isnan(share):
        return f"its gradient in {receiver} is not the derivative of its value"
    if abs(share) < SAME:
        return f"it sends no gradient to {receiver}, although that counts in its value"
    return f"its gradient in {receiver} is {share:.4g} times the derivative of its value"


def mismatch(gradient: Gradient) -> Fault:
    wrong = [_described(name, share) for name, share in gradient.shares.items() if name not in with_share(gradient, 1)]
    return Fault("gradient-mismatch", listed(wrong), gradient.place)
