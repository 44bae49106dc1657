"""The importance-weighted bound: log mean exp of the log weights of one row's draws."""

import math

from refvae.judging.catalogue import FAULTS
from refvae.judging.measurements import Pool
from refvae.judging.statements import Convention, Doubt, Fault, Limit, Statements, Summary


def _judge_temperature(pool: Pool) -> Statements:
    if pool.is_of_losses:
        yield Fault("iwae-sign", place=pool.place)
    elif pool.entries > 1 and math.isclose(pool.temperature * pool.entries, 1, rel_tol=1e-3):
        text = f"the log weights are averaged over the {pool.entries:.0f} entries of the data before they are pooled"
        yield Fault("likelihood-averaged", text, pool.place)
    elif not math.isclose(pool.temperature, 1, rel_tol=1e-3):
        yield Doubt("tempered", f"{pool.temperature:.4g}", pool.place)


def judge_pool(pool: Pool, scorings_a_draw: int) -> Statements:
    if pool.is_after_rows:
        text = "the log-sum-exp comes after the rows are added up; each row needs its own"
        yield Fault("iwae-wrong-axis", text, pool.place)
    elif pool.is_over_rows:
        yield Fault("iwae-wrong-axis", place=pool.place)
    if not pool.are_weights_detached:
        yield Fault("iwae-weights-not-detached", place=pool.place)
    if scorings_a_draw > 1:
        yield Fault("noise-shared", f"{scorings_a_draw} log weights are made from one draw", pool.place, "sample")
    if pool.size > 1:
        yield from _judge_temperature(pool)
    if pool.is_underflow_typical:
        yield Fault("overflow", f"{FAULTS['overflow'].text} at {pool.underflows_at:.0f}, where yours are", pool.place)
    elif pool.underflows_at:
        where = f"at log weights of {pool.underflows_at:.0f}, which are exponentiated without a shift"
        yield Limit("overflow", where, pool.place)
    yield Convention("pool", "surrogate" if pool.is_surrogate else "bound")
    yield Summary(f"the importance-weighted bound of {pool.size} draws")
