"""Measuring what a program in another language made of the test vectors: `verify_results`."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from refvae.errors import InputError
from refvae.judging.measurements import Comparison, Measurements, Port, Update
from refvae.measuring.port.cases import Case, HeldHead, Role
from refvae.measuring.port.describe import fixed_variance
from refvae.measuring.port.evidence import TOLERANCE, VALUE, Evidence, evaluate, is_finite
from refvae.measuring.port.function import not_finite
from refvae.measuring.port.json_node import Node
from refvae.measuring.port.measure import measure_port, mended, with_edges
from refvae.measuring.port.spelling import Spelling
from refvae.measuring.port.vectors import VERSION
from refvae.measuring.update.rules import Rule
from refvae.measuring.update.walk import Walk, measure_walk
from refvae.procedure.estimators import estimator_for
from refvae.procedure.mlp import mlp_vae
from refvae.procedure.model import Model
from refvae.support.files import require_format
from refvae.support.inputs import choose


def _read_case(node: Node, model: Model, is_bound: bool) -> Case:
    """The format tells a case's role by its name: "ordinary 0", "cut alike 1", "edge decoder.logits 17"."""
    name = str(node["name"].value)
    x = node["x"].array(None, model.data_dim)
    draws = [None] if is_bound else []  # an axis of any length
    eps = node["eps"].array(*draws, len(x), model.latent_dim)
    case = Case(name, node["params"].blocks(model), x, eps)
    if match := re.fullmatch(r"edge (encoder|decoder)\.(\S+) (-?\d+\.?\d*)", name):
        network, head, value = match.groups()
        edge = HeldHead(network, head, float(value))
        if head not in edge.head_parameters_in(model):
            raise InputError(f"{node.place} is an edge of {edge.place}, which the model does not have")
        return case._replace(role=Role.EDGE, is_cut=True, edge=edge)
    words = name.split()
    return case._replace(role=Role.ALIKE if "alike" in words else Role.ORDINARY, is_cut=words[:1] == ["cut"])


class ResultsFile:
    """The two files' JSON objects, read and checked."""

    def __init__(self, cases: Any, results: Any, beta: float) -> None:
        require_format(cases, "cases", VERSION, "the cases")
        require_format(results, "results", VERSION, "the results")
        asked = Node(cases, "cases")
        told = Node(results, "results")
        try:
            model = mlp_vae(**asked["model"].value)
        except TypeError as error:
            raise InputError(f"cases.model does not hold the arguments of mlp_vae: {error}") from None
        estimator = asked["estimator"].value
        precision = told["precision"].value
        choose("results.precision", precision, TOLERANCE)
        questions = [_read_case(node, model, estimator_for(model, estimator).bound) for node in asked["cases"].items()]
        self.answers = told["cases"].by_name([case.name for case in questions])
        observed = [{VALUE: answer["h"].array().ravel()} | answer["G"].blocks(model) for answer in self.answers]
        trajectories = asked["trajectories"].items()
        walks = told["trajectories"].by_name([str(node["name"].value) for node in trajectories])
        self.trajectories = list(zip(trajectories, walks, strict=True))

        n = len([case for case in questions if case.role is not Role.EDGE])  # the edge cases come last
        self.evidence = Evidence(model, questions[:n], observed[:n], precision, estimator, beta)
        self.edges = list(zip(questions[n:], observed[n:], strict=True))
        are_cut = [case.is_cut for case in questions if case.role is Role.ORDINARY]
        if are_cut.count(False) < 4 or not any(are_cut):
            raise InputError("the cases are not all there: write them again with `refvae cases`")

    def _first_difference(self, right: Spelling) -> Comparison | None:
        """The first intermediate result, in the order of computing, that was given and differs."""
        evidence = self.evidence
        differences = []
        for case, answer in zip(evidence.cases, self.answers, strict=False):  # the edge cases' answers are left over
            stages = evaluate(right, evidence.model, case).stages
            stages |= {name: stages[name] + right.constant for name in ("log_likelihood", "row_h")}
            if unknown := answer.value.keys() - {"name", "h", "G", *stages}:
                raise InputError(f"{answer.place} has the key {min(unknown)!r}; the stages are {', '.join(stages)}")
            for rank, (name, expected) in enumerate(stages.items()):
                slack = TOLERANCE[evidence.precision] * (np.abs(expected).max() + evidence.model.latent_dim)
                seen = answer[name].array(*expected.shape) if name in answer.value else expected
                if (comparison := Comparison.of(name, seen, expected, slack, is_fresh=True)).miss > 1:
                    differences.append((rank, comparison))
        return min(differences, key=lambda each: each[0])[1] if differences else None

    def _update(self, spelling: Spelling, given: Node, answer: Node) -> Update:
        """Each step from where the program itself had got to, so that rounding cannot build up."""
        model = self.evidence.model
        rates = given["rates"].array(None)
        steps = len(rates)
        data = given["data"].array(None, model.data_dim)
        indices = given["indices"].array(steps).astype(int)
        eps = given["eps"].array(steps, *self.evidence.cases[0].eps.shape[:-2], model.latent_dim)
        points = [node.blocks(model) for node in (given["params"], *answer["eta"].items(steps))]

        gradients = np.empty((steps, model.layout.size))
        for t in range(steps):
            one_row = Case(f"step {t}", points[t], data[indices[t]][None], eps[t][..., None, :])
            gradients[t] = model.layout.total(evaluate(spelling, model, one_row).grads)
        etas = np.array([model.pack(point) for point in points])
        tolerance = 10 * TOLERANCE[self.evidence.precision]
        largest_move = np.abs(rates[:, None] * gradients).max()
        walk = Walk(etas, gradients, rates, tolerance, rounding=tolerance / 100, floor=0.1 * largest_move)
        return replace(measure_walk(Rule("ascent"), walk), least_decay=None)

    def measure(self) -> list[Measurements]:
        evidence = self.evidence
        for case, seen in zip(evidence.cases, evidence.observed, strict=True):
            if not is_finite(seen):
                port = Port({}, blocks=(VALUE,), stage=self._first_difference(evidence.specified), has_stages=True)
                return [replace(not_finite(evidence.model, evidence.estimator, case, seen), port=port)]
        measured, (spelling, is_exact) = measure_port(evidence)
        assert measured.port
        port = measured.port
        right = mended(spelling, evidence) if is_exact else evidence.specified
        if is_exact and set(port.blocks) <= {VALUE}:
            measured = with_edges(measured, evidence, spelling, self.edges)
            right = replace(right, constant=spelling.constant if fixed_variance(evidence.model) else 0.0)
        updates = [self._update(spelling, *each) for each in self.trajectories]
        plain = Update("ascent", updates[0].steps) if updates else None
        update = next((each for each in updates if each != plain), plain) if is_exact else None
        port = replace(port, stage=self._first_difference(right), has_stages=True, update=update)
        return [replace(measured, port=port)]
