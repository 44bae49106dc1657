"""Ending a program that a command started, with all that it started in turn."""

import os
import signal
import sys
from contextlib import suppress


def kill_group(leader: int) -> None:
    """The leader was started in a session of its own. Nothing of any of them runs after this, not even a `finally`."""
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            os.system(f"taskkill /F /T /PID {leader} > NUL 2>&1")
        else:
            os.killpg(leader, signal.SIGKILL)
