"""Printing, and exit statuses."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from refvae.errors import InputError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
STATUS = {"pass": 0, "fail": FAILED, "inconclusive": 3}


def say(text: str) -> None:
    print(text, file=sys.stderr)


def show(args: Namespace, result: dict[str, Any], *lines: str) -> None:
    """The result for a machine, or the lines for a person."""
    text = json.dumps(result, default=asdict) if args.json else "\n".join(lines)
    print(text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding))


def progress_bar(total: int, unit: str, done: int = 0) -> Any:
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5  # a log file needs few lines
    return tqdm(total=total, initial=done, unit=f" {unit}", unit_scale=True, mininterval=interval)


def new_path(given: str | None, stem: str, suffix: str = "") -> Path:
    """The path that was given, if it is free and can be written, or else the first free of stem, stem-2, …"""
    if given is None:
        paths = (Path(f"{stem}{f'-{n}' * (n > 1)}{suffix}") for n in count(1))
        return next(path for path in paths if not path.exists())
    if Path(given).exists():
        raise InputError(f"{given} already exists; choose another name")
    return Path(given)
