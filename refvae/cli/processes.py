"""Ending a program that a command started, with all that it started in turn."""

import os
import signal
import sys
from contextlib import suppress


def kill_all(leader: int) -> None:
    """Kill a process that leads its own session, and its descendants; the caller last, if it is among them.

    Nothing of any of them runs after this, not even a `finally`.
    """
    import psutil

    processes = []
    with suppress(psutil.Error):
        processes = [psutil.Process(leader), *psutil.Process(leader).children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            if process.pid != os.getpid():
                process.kill()
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)  # those whose parent has gone
