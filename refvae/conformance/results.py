"""Checking what a program in another language made of the test vectors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refvae.conformance.diagnosis import Diagnosis
from refvae.conformance.evidence import TOLERANCE, VALUE, Evidence, Explanation
from refvae.conformance.faults import options_for
from refvae.conformance.limits import conclude, expectations, limits_at
from refvae.conformance.review import VerifyReport, review
from refvae.conformance.update import review_update
from refvae.conformance.variant import Case, evaluate
from refvae.conformance.vectors import VERSION
from refvae.errors import InputError
from refvae.estimators import estimator_for
from refvae.files import require_format
from refvae.inputs import choose, positive
from refvae.layout import Array, Arrays
from refvae.mlp import mlp_vae
from refvae.model import Model
from refvae.optimizers import Ascent


@dataclass(frozen=True)
class Node:
    """A JSON value that knows where it is, so that every complaint names the place."""

    value: Any
    place: str

    def __getitem__(self, key: str) -> "Node":
        if not isinstance(self.value, dict) or key not in self.value:
            raise InputError(f"{self.place} has to be an object with the key {key!r}")
        return Node(self.value[key], f"{self.place}.{key}")

    def items(self, length: int | None = None) -> list["Node"]:
        if not isinstance(self.value, list) or length not in (None, len(self.value)):
            raise InputError(f"{self.place} has to be a list" + f" of {length}" * (length is not None))
        return [Node(item, f"{self.place}[{i}]") for i, item in enumerate(self.value)]

    def by_name(self, names: list[str]) -> list["Node"]:
        found = {str(item["name"].value): item for item in self.items()}
        if missing := [name for name in names if name not in found]:
            raise InputError(f"{self.place} has no entry with the name {missing[0]!r}")
        if len(self.value) != len(names):
            raise InputError(f"{self.place} has {len(self.value)} entries; it has to have one for each of {len(names)}")
        return [found[name] for name in names]

    def array(self, *shape: int | None) -> Array:
        """Nested lists of numbers, None standing for any length. A JSON null is a number that is not finite."""
        if shape:
            parts = [item.array(*shape[1:]) for item in self.items(shape[0])]
            if len({part.shape for part in parts}) != 1:
                raise InputError(f"{self.place} is empty or ragged")
            return np.array(parts)
        if not (
            self.value is None or type(self.value) is float or (type(self.value) is int and abs(self.value) < 1e308)
        ):
            raise InputError(f"{self.place} has to be a number, not {self.value!r:.40}")
        return np.array(self.value, float)

    def blocks(self, model: Model) -> Arrays:
        return {name: self[name].array(*block.shape) for name, block in model.layout.blocks.items()}


def _first_stage(evidence: Evidence, right: Explanation, answers: list[Node]) -> Iterator[tuple[int, str, str]]:
    """Each intermediate result that was given and differs: its rank, its name, and a sentence."""
    for case, answer in zip(evidence.cases, answers, strict=False):
        stages = evaluate(right.variant, evidence.model, case).stages
        if "log_q" not in stages:
            stages = evaluate(replace(right.variant, estimator="pathwise"), evidence.model, case).stages | stages
        if unknown := answer.value.keys() - {"name", "h", "G", *stages}:
            raise InputError(f"{answer.place} has the key {min(unknown)!r}; the stages are {', '.join(stages)}")
        for rank, (name, expected) in enumerate(stages.items()):
            if name in answer.value:
                expected = expected + right.variant.constant * (name in ("log_likelihood", "row_h"))
                seen, size = answer[name].array(*expected.shape), np.abs(expected).max() + case.eps.shape[-1]
                if (off := ~(np.abs(seen - expected) <= evidence.tolerance(right.variant) * size)).any():
                    index = tuple(np.argwhere(off)[0].tolist())
                    yield (
                        rank,
                        name,
                        f"{name}{list(index)} of {case.name!r} is {seen[index]:.9g} for {expected[index]:.9g}",
                    )


def _check_trajectory(evidence: Evidence, found: Explanation, given: Node, answer: Node) -> VerifyReport:
    """Each step from where the program itself had got to, so that rounding cannot build up."""
    model, rates = evidence.model, given["rates"].array(None)
    data, indices = given["data"].array(None, model.data_dim), given["indices"].array(len(rates)).astype(int)
    eps = given["eps"].array(len(rates), *evidence.cases[0].eps.shape[:-2], model.latent_dim)
    params = [node.blocks(model) for node in (given["params"], *answer["eta"].items(len(rates)))]
    steps = zip(params, indices, eps, strict=False)
    outcomes = [evaluate(found.variant, model, Case("", p, data[[i]], e[..., None, :])) for p, i, e in steps]
    gradients = np.array([model.layout.total(outcome.grads) for outcome in outcomes])
    etas, floor = np.array([*map(model.pack, params)]), 0.1 * np.abs(rates[:, None] * gradients).max()
    return review_update(Ascent(), etas, gradients, rates, 10 * evidence.tolerance(found.variant), floor)


@np.errstate(all="ignore")
def verify_results(
    cases: Any, results: Any, *, beta: float = 1.0, expect: Mapping[str, Any] | str | None = None, strict: bool = False
) -> VerifyReport:
    """The diagnosis of `verify`, and the first stage that differs, from the two files' JSON objects."""
    require_format(cases, "cases", VERSION, "the cases")
    require_format(results, "results", VERSION, "the results")
    asked, told = Node(cases, "cases"), Node(results, "results")
    try:
        model = mlp_vae(**asked["model"].value)
    except TypeError as error:
        raise InputError(f"cases.model does not hold the arguments of mlp_vae: {error}") from None
    estimator, precision = asked["estimator"].value, told["precision"].value
    choose("results.precision", precision, TOLERANCE)
    draws, questions = [None] * estimator_for(model, estimator).bound, []
    for node in asked["cases"].items():
        x = node["x"].array(None, model.data_dim)
        eps = node["eps"].array(*draws, len(x), model.latent_dim)
        questions.append(Case(str(node["name"].value), node["params"].blocks(model), x, eps))
    answers = told["cases"].by_name([case.name for case in questions])
    observed = [{VALUE: answer["h"].array().ravel()} | answer["G"].blocks(model) for answer in answers]
    trajectories = asked["trajectories"].items()
    walks = told["trajectories"].by_name([str(node["name"].value) for node in trajectories])
    n = sum(not case.name.startswith("edge") for case in questions)
    evidence = Evidence(model, questions[:n], observed[:n], precision, estimator, positive("beta", beta))
    if len(evidence.named("ordinary")) < 4 or not evidence.named("cut"):
        raise InputError("the cases are not all there: write them again with `refvae cases`")
    expect = expectations(expect, estimator, model.settings["decoder_mean"])

    found = right = Explanation().setting(estimator=estimator, weight=beta)  # unless its conventions are certain
    if all(np.isfinite(block).all() for seen in evidence.observed for block in seen.values()):
        report, reading = review(Diagnosis(evidence, options_for(model, estimator)), expect)
        found = reading.explanation
        if report.kl_weight is not None:
            right = reading.mended
    else:
        report = VerifyReport("fail", "some results are not finite at ordinary weights.")
    if report:
        limits = limits_at(evidence, found, list(zip(questions[n:], observed[n:], strict=True)))
        report = replace(report, limits=report.limits | limits)
    if differing := min(_first_stage(evidence, right, answers), default=None, key=lambda entry: entry[0]):
        report = replace(
            report.failing(f"The first stage that differs is {differing[1]}: {differing[2]}."), stage=differing[1]
        )
    elif not report:
        stage = "G" if report.blocks and VALUE not in report.blocks else "h"
        report = replace(report.failing(f"The first stage that differs is {stage}."), stage=stage)
    for given, walk in zip(trajectories, walks, strict=True):
        if not (update := _check_trajectory(evidence, found, given, walk)) and report.kl_weight is not None:
            text = f"In the trajectory {given['name'].value!r}: {update.explanation}"
            report = replace(report.failing(text, *update.causes), stage=report.stage or "eta")
            break
    return conclude(report, expect, strict)
