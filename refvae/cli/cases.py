"""Write test vectors, as JSON, for a VAE in any language."""

import json
from argparse import ArgumentParser, Namespace
from importlib import resources
from typing import Any

from refvae.cli.options import MODELLING, add_model_options, model_from, refuse_unused
from refvae.cli.output import require_free, show
from refvae.measuring.port.vectors import make_cases
from refvae.support.files import atomic_write

CASE_OPTIONS = ("data_dim", *MODELLING)


def add_case_options(parser: ArgumentParser) -> None:
    parser.add_argument("--data-dim", type=int, metavar="D", help="default: 7, with 3 latents and 4 hidden")
    add_model_options(parser)


def cases_from(args: Namespace) -> dict[str, Any]:
    model = model_from(args, 7 if args.data_dim is None else args.data_dim, latent_dim=3, hidden=[4])
    return make_cases(model, args.estimator or "pathwise", args.seed or 0)


def configure(parser: ArgumentParser) -> None:
    add_case_options(parser)
    parser.add_argument("--out", help="default: cases.json; - is standard output")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of cases and results")


def run(args: Namespace) -> int:
    if args.schema:
        refuse_unused(args, [*CASE_OPTIONS, "out"], "--schema prints the one schema of all cases")
        print(resources.files("refvae.measuring.port").joinpath("cases.schema.json").read_text("utf-8"), end="")
        return 0
    cases = cases_from(args)
    text = json.dumps(cases, allow_nan=False)
    if args.out == "-":
        print(text)
        return 0
    path = args.out or "cases.json"
    require_free(path)
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())
    counts = {name: len(cases[name]) for name in ("cases", "trajectories")}
    show(args, {"file": path} | counts, f"{path}: {counts['cases']} cases and {counts['trajectories']} trajectories")
    return 0
