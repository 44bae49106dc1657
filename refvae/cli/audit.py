"""Run a PyTorch script up to its first backward pass, and judge the VAE that it trains."""

import json
import subprocess
import sys
import tempfile
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from refvae.cli.output import STATUS, show
from refvae.cli.processes import kill_all
from refvae.errors import InputError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--beta", type=float, help="the intended KL weight, at the first step")
    parser.add_argument("--decoder-variance", type=float, metavar="V", help="the intended variance of a squared error")
    parser.add_argument("--estimator", choices=["iwae"], help="insist on the importance-weighted bound")
    parser.add_argument("--strict", action="store_true", help="fail on a missing constant or a limit of range")
    parser.add_argument("script", help="a Python file")
    parser.add_argument("arguments", nargs=REMAINDER, help="the script's own")


def run(args: Namespace) -> int:
    from refvae.auditing import declared
    from refvae.judging.report import VaeReport, cannot_tell

    if not Path(args.script).is_file():
        raise InputError(f"{args.script} is not a file")
    meant = declared(args.beta, args.decoder_variance, args.estimator, args.strict)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "report.json")
        request = json.dumps({"result": str(result), "declared": vars(meant)})
        command = [sys.executable, "-u", "-P", "-m", "refvae.cli.audited", request, args.script, *args.arguments]
        process = subprocess.Popen(command, stdout=sys.__stderr__, start_new_session=True)
        try:
            status = process.wait()
        finally:
            kill_all(process.pid)
        if result.exists():
            report = VaeReport(**json.loads(result.read_text("utf-8")))
        elif status:
            raise InputError(f"{args.script} stopped with status {status} before its first backward pass")
        else:
            report = cannot_tell("no-backward")
    show(args, vars(report), str(report))
    return STATUS[report.verdict]
