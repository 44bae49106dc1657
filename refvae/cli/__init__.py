"""The command line. Results go to stdout and progress to stderr."""

import argparse
import signal
from collections.abc import Sequence

from refvae import __version__
from refvae.cli import ascend, audit, cases, check, evaluate, fit, plot, verify
from refvae.cli.output import BAD_INPUT, FAILED, INTERRUPTED, say
from refvae.errors import InputError, RefvaeError

COMMANDS = audit, ascend, check, fit, evaluate, plot, cases, verify


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="refvae",
        description="The reference VAE.",
        epilog="Exit status: 0 pass, 1 fail or diverged, 2 bad input, 3 inconclusive, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"refvae {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        own = commands.add_parser(command.__name__.split(".")[-1], help=command.__doc__, description=command.__doc__)
        command.configure(own)
        own.add_argument("--json", action="store_true", help="print the result as one JSON object")
        own.set_defaults(command=command)
    args = parser.parse_args(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # being told to stop is like Ctrl-C
    try:
        return int(args.command.run(args))
    except (RefvaeError, MemoryError) as error:
        say(f"refvae: {error}")
        return BAD_INPUT if isinstance(error, InputError | MemoryError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)
