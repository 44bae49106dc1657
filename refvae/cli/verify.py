"""Check a program's results on the test vectors, and name its mistake."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from refvae.cli.cases import CASE_OPTIONS, add_case_options, cases_from
from refvae.cli.options import refuse_unused
from refvae.cli.output import STATUS, show
from refvae.cli.processes import output_of
from refvae.errors import InputError
from refvae.support.inputs import positive
from refvae.verifying import verify_results

MOST_BYTES = 200_000_000
TIMEOUT = 60.0  # seconds


def configure(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("results", nargs="?", help="the results file")
    source.add_argument("--run", metavar="COMMAND", help="a program that reads cases on stdin and prints results")
    parser.add_argument("--cases", help="default: cases.json; with --run, cases made from the model options")
    parser.add_argument("--timeout", type=float, help="seconds that the program may take (default: 60)")
    parser.add_argument("--specified", action="store_true", help="fail on any convention but the specified h and G")
    parser.add_argument("--strict", action="store_true", help="fail on a limit of range")
    parser.add_argument("--beta", type=float, default=1.0, help="the intended KL weight")
    add_case_options(parser)


def _parse(text: bytes, name: str) -> Any:
    if len(text) > MOST_BYTES:
        raise InputError(f"{name} is longer than the limit of {MOST_BYTES:,} bytes")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


def _read(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return _parse(file.read(MOST_BYTES + 1), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _without_answers(cases: Any) -> str:
    def without_expected(node: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in node.items() if key != "expected"}

    return json.dumps(json.loads(json.dumps(cases), object_hook=without_expected))


def _run_program(command: str, cases: Any, timeout: float) -> Any:
    output = output_of(command, _without_answers(cases).encode(), timeout, MOST_BYTES)
    return _parse(output, "the program's output")


def _cases(args: Namespace) -> Any:
    if args.run is not None and args.cases is None:
        return cases_from(args)
    path = args.cases or "cases.json"
    refuse_unused(args, CASE_OPTIONS, f"the model and its cases are those of {path}")
    return _read(path)


def _results(args: Namespace, cases: Any) -> Any:
    if args.run is None:
        refuse_unused(args, ["timeout"], "no program is run")
        return _read(args.results)
    timeout = TIMEOUT if args.timeout is None else positive("--timeout", args.timeout)
    return _run_program(args.run, cases, timeout)


def run(args: Namespace) -> int:
    cases = _cases(args)
    results = _results(args, cases)
    expect = "specified" if args.specified else None
    report = verify_results(cases, results, beta=args.beta, expect=expect, strict=args.strict)
    show(args, asdict(report), str(report))
    return STATUS[report.verdict]
