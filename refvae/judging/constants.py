"""By how much a right objective misses the ELBO. A constant changes no gradient: it fails only where values count."""

import math
from itertools import product

from refvae.distributions.gaussian import LOG_2PI
from refvae.judging.balance import unit_of
from refvae.judging.catalogue import FAULTS
from refvae.judging.measurements import Balance, Declared, Kl, Likelihood, Scale
from refvae.judging.statements import Convention, Doubt, Fault, Note, Statements

PART_OF = {"kl-constant": "kl", "iwae-log-k-missing": "balance"}  # the others are the likelihood's


def log_normaliser(kind: str, scale: float) -> float:
    """½ log 2π σ² for a Gaussian's variance, and log 2b for a Laplace's scale."""
    return (LOG_2PI + math.log(scale)) / 2 if kind == "variance" else math.log(2 * scale)


def _at_the_implied_scale(likelihood: Likelihood, scale: Scale, unit: float) -> float:
    """How the constant changes when a squared error is read at the variance that gives it this weight."""
    own = likelihood.weight * log_normaliser(scale.kind, scale.value)
    implied = unit * log_normaliser(scale.kind, scale.value * unit / likelihood.weight)
    return likelihood.entries * (own - implied)


def _usual_kl_constants(latents: float, beta: float) -> list[float]:
    """Its −½ for each latent is left out, turned round or counted once; or a sampled one lacks a log 2π."""
    amounts = [latents / 2, latents, 0.5, 1, (latents - 1) / 2, latents * LOG_2PI / 2]
    return [0.0, *(sign * beta * amount for sign in (1, -1) for amount in amounts)]


def _shared_out(
    own: dict[str, float], loose: float, choices: list[list[float]], slack: float
) -> dict[str, float] | None:
    """The constants by cause, with `loose` shared out so that as few as can be are left, and all are usual ones.

    `choices` has the usual amounts of each cause, in the order of `own`.
    """
    total = sum(own.values()) + loose
    options = [[amount, *usual] for amount, usual in zip(own.values(), choices, strict=True)]
    fitting = [amounts for amounts in product(*options) if abs(sum(amounts) - total) <= slack]
    fewest = min(fitting, key=lambda amounts: sum(abs(amount) > slack for amount in amounts), default=None)
    return None if fewest is None else dict(zip(own, fewest, strict=True))


def judge_constants(
    kls: list[Kl], likelihoods: list[Likelihood], balance: Balance, declared: Declared, do_count: bool, is_port: bool
) -> Statements:
    """All amounts are in nats a row, by which the objective lies above the ELBO. They are faults if `do_count`."""
    unit = unit_of(balance, declared)
    sizes = balance.weighings[0].sizes
    if any(each.constant is None or (each.scale and each.scale.kind == "other") for each in likelihoods):
        if do_count:
            yield Doubt("unknown-constant")
        return
    per_row = -1 / (unit * balance.row_counts[-1] * sizes.draws)
    of_likelihood = sum(each.constant or 0.0 for each in likelihoods)
    of_likelihood += sum(_at_the_implied_scale(each, each.scale, unit) for each in likelihoods if each.scale)
    is_gaussian = any(each.name == "Gaussian" for each in likelihoods)
    likelihoods_cause = "gaussian-constant-dropped" if is_gaussian else "likelihood-constant"
    own = {
        likelihoods_cause: per_row * of_likelihood,
        "kl-constant": per_row * sum(kl.constant for kl in kls),
        "iwae-log-k-missing": per_row * balance.pool.constant if balance.pool else 0.0,
    }
    loose = per_row * balance.constant
    slack = abs(per_row) * balance.slack
    total = sum(own.values()) + loose
    if abs(total) <= slack:
        return

    log_k = math.log(balance.pool.size) / balance.pool.temperature if balance.pool else 0.0
    choices = [
        [0.0, *(-per_row * amount for each in likelihoods for amount in each.normalisers)],
        _usual_kl_constants(sizes.latents[-1], abs(balance.weighings[0].kl / unit)),
        [0.0, log_k, log_k / sizes.rows],
    ]
    amounts = _shared_out(own, loose, choices, slack)
    if amounts is None and not balance.is_constant_proved:
        yield Doubt("value-disagrees", f"{abs(total):.6g}")
        return
    amounts = amounts or own | {"kl-constant": own["kl-constant"] + loose}
    causes = [cause for cause, amount in amounts.items() if abs(amount) > slack] or ["kl-constant"]
    has_learned_variance = is_gaussian and not any(each.scale for each in likelihoods)
    if is_port and not has_learned_variance and likelihoods_cause in causes:  # as in a plain sum of squares
        yield Convention("likelihood constant", "dropped")
        causes.remove(likelihoods_cause)
    offset = f"the objective is {abs(total):.6g} nats a row {'above' if total > 0 else 'below'} the ELBO"
    if do_count:
        places = {"kl": kls[0].place if kls else None, "likelihood": likelihoods[0].place, "balance": balance.place}
        for cause in causes:
            part = PART_OF.get(cause, "likelihood")
            yield Fault(cause, f"{FAULTS[cause].text}: {offset}", places[part], part)
    else:
        reasons = "; ".join(f"{FAULTS[cause].text} ({cause})" for cause in causes)
        yield Note(f"T{offset[1:]}, which changes no gradient: {reasons}.")
    yield Convention("constant", total)
