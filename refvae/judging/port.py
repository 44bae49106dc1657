"""What is judged of a port alone: its networks, its stages, its updates, and the conventions that were asked for."""

from collections.abc import Iterator, Mapping
from typing import Any

from refvae.errors import InputError
from refvae.judging.catalogue import UNLISTED
from refvae.judging.measurements import Gap, Port
from refvae.judging.proofs import counterexample, doubt_of, in_words
from refvae.judging.statements import Convention, Fault, Limit, Note, Number, Statement, Statements, Summary
from refvae.judging.update import judge_update

UNSAID = {"likelihood constant": "kept", "sigma floor": 0.0, "variance floor": 0.0, "free bits": "no"}  # unless named
SPECIFIED = {
    "objective": "elbo",
    "reduction": "mean",
    "scale": "log-variance",
    "decoder scale": "log-variance",
    "weights": "(out, in)",
    "pool": "bound",
    **UNSAID,
}
UNSPECIFIED = ("kl", "decoder mean", "precision", "prior", "likelihood", "beta", "kl guard", "targets")
FORMS = {"pathwise": "sampled", "analytic-kl": "analytic", "iwae": "sampled"}  # of the KL, by estimator


def expectations(expect: Mapping[str, Any] | str | None, estimator: str, decoder_mean: str) -> dict[str, Any]:
    """The conventions to insist on. Naming an estimator other than pathwise or iwae insists on its form."""
    form = {"kl": FORMS.get(estimator, estimator)}
    if expect == "specified":
        return SPECIFIED | form | {"decoder mean": decoder_mean}
    known = {*SPECIFIED, *UNSPECIFIED}
    if expect is not None and not (isinstance(expect, Mapping) and expect.keys() <= known):
        raise InputError(f'expect is {expect!r}; it has to be "specified" or a dict with keys from {sorted(known)}')
    return ({} if estimator in ("pathwise", "iwae") else form) | dict(expect or {})


def judge_port(port: Port) -> Iterator[tuple[str, Statement]]:
    """Statements, each with its part."""
    for part, comparisons in port.counterexamples.items():
        yield from ((part, statement) for statement in counterexample(comparisons))
    if isinstance(port.networks, Gap):
        yield "networks", doubt_of(port.networks)
    elif port.networks is not None:
        yield from (("networks", statement) for statement in counterexample(port.networks))
        yield "networks", Summary("every parameter's gradient follows from the objective's")
    if port.guard:
        yield "likelihood", Limit("log-clamped", f"to log(p + {port.guard:.2g}), even at ordinary weights")
    if port.accumulates:
        yield "update", Fault("gradients-accumulate")
    if port.update:
        yield from (("update", statement) for statement in judge_update(port.update))
    yield from (("balance", Convention(name, value)) for name, value in port.habits.items())
    yield "balance", Number("blocks", list(port.blocks))
    yield "balance", Number("terms", list(port.terms))


def judge_stages(port: Port, is_right: bool) -> Iterator[tuple[str, Statement]]:
    """Of a results file, whose h and G are right if `is_right`: the first stage that differs."""
    if port.stage and is_right:
        yield "stages", Fault(UNLISTED, f"h and G are right, but {in_words(port.stage)}")
    elif port.stage:
        yield "balance", Note(f"The first stage that differs is {port.stage.quantity}: {in_words(port.stage)}.")
    if port.stage:
        yield "balance", Number("stage", port.stage.quantity)
    elif port.has_stages and not is_right:
        yield "balance", Number("stage", "h" if "value" in port.blocks else "G" if port.blocks else "eta")


def judge_conventions(found: Mapping[str, Any], expect: Mapping[str, Any]) -> Statements:
    conventions = UNSAID | dict(found)
    surprises = [name for name, wanted in expect.items() if conventions.get(name, wanted) != wanted]
    texts = [f"its {name} is {conventions[name]!r}, but {expect[name]!r} is expected" for name in surprises]
    if texts:
        yield Fault(UNLISTED, "\n".join(texts))
