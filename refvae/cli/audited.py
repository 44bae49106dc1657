"""The process in which `refvae audit` runs a script: python -m refvae.cli.audited REQUEST SCRIPT [ARGUMENTS…].

At the first backward pass it writes the report to the file that the request names, and is killed with its workers.
"""

import ast
import json
import multiprocessing.process
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from refvae.auditing import judge_recording
from refvae.cli.output import BAD_INPUT, say
from refvae.cli.processes import kill_all
from refvae.judging.measurements import Declared
from refvae.recording.graph import Recording

OTHER_FRAMEWORKS = ("jax", "tensorflow")


def _end(leader: int) -> NoReturn:
    """PyTorch raises in the script when a worker dies, so whatever happens, this process ends here."""
    try:
        with suppress(AttributeError, ValueError):  # Windows has no such signal, and only the main thread sets one
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        kill_all(leader)
    finally:
        os._exit(BAD_INPUT)


def _finish(request: dict[str, Any], recording: Recording) -> NoReturn:
    try:
        report = judge_recording(recording, Declared(**request["declared"]))
        draft = Path(f"{request['result']}.{os.getpid()}")
        draft.write_text(json.dumps(vars(report)), "utf-8")
        draft.replace(request["result"])
    except BaseException:
        traceback.print_exc()
    finally:
        _end(request["leader"])


def _watching(request: dict[str, Any]) -> AbstractContextManager[Any]:
    from refvae.recording.torch.watch import watching

    return watching(partial(_finish, request))


def _run_watched(request: dict[str, Any], target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _watching(request):
        return target(*args, **kwargs)


def _watching_children(request: dict[str, Any]) -> AbstractContextManager[Any]:
    """A spawned process, as for training on several devices, starts afresh and has to be told to watch too."""
    start = multiprocessing.process.BaseProcess.start

    def start_watched(process: Any) -> None:
        is_forked = (process._start_method or multiprocessing.get_start_method()) == "fork"
        if process._target and not is_forked:
            process._target = partial(_run_watched, request, process._target)
        start(process)

    return patch.object(multiprocessing.process.BaseProcess, "start", start_watched)


def _refuse_other_frameworks(script: str) -> None:
    """Their training cannot be stopped at its first step, so the script would run to its end."""
    imported: set[str] = set()
    for node in ast.walk(ast.parse(Path(script).read_bytes(), script)):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module or "")
    others = [name for name in OTHER_FRAMEWORKS if name in imported]
    if others and not imported & {"torch.nn", "torch.optim"} and b"backward" not in Path(script).read_bytes():
        say(f"refvae: {script} uses {others[0]}. This command runs PyTorch; for JAX, call refvae.audit.")
        raise SystemExit(BAD_INPUT)


def main() -> None:
    request = json.loads(sys.argv[1]) | {"leader": os.getpid()}
    sys.argv = sys.argv[2:]
    script = sys.argv[0]
    _refuse_other_frameworks(script)
    sys.path.insert(0, str(Path(script).resolve().parent))
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    with _watching(request), _watching_children(request):
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    from refvae.cli import audited  # under its own name, which a spawned process can import

    audited.main()
