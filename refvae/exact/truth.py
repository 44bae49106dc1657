"""What both routes to the ground truth return."""

from dataclasses import dataclass, field

from refvae.layout import Array


@dataclass(frozen=True, eq=False)
class Truth:
    """For N rows. `errors` estimates the largest absolute error of each field; closed forms have none."""

    log_evidence: Array  # (N,): log p(x)
    posterior_mean: Array  # (N, K)
    posterior_cov: Array  # (N, K, K)
    elbo: Array  # (N,)
    kl: Array  # (N,): KL(q ‖ posterior)
    gradient: Array  # (size,): of the average ELBO
    errors: dict[str, float] = field(default_factory=dict)
