"""What happens when something cannot be measured: it becomes a `Gap`, and the other parts are still measured."""

import traceback
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from refvae.errors import InputError
from refvae.judging.measurements import Gap
from refvae.recording.replay import NotReplayable
from refvae.support.place import Place

Arguments = ParamSpec("Arguments")
Measured = TypeVar("Measured")


class Unmeasurable(Exception):
    """The code does something that lies beyond the method. `reason` is an id in `judging.catalogue.REASONS`."""

    def __init__(self, reason: str, detail: str = "", place: Place | None = None) -> None:
        super().__init__(reason, detail)
        self.gap = Gap(reason, detail, place)


def attempt(
    measure: Callable[Arguments, Measured], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Measured | Gap:
    """The measurement, or the reason why there is none. A crash is called a bug, with a warning that fails any test."""
    try:
        return measure(*args, **kwargs)
    except Unmeasurable as error:
        return error.gap
    except NotReplayable as error:
        return Gap("not-replayable", str(error).strip().partition("\n")[0])
    except InputError:
        raise
    except MemoryError:
        return Gap("out-of-memory")
    except Exception as error:
        warnings.warn(f"refvae has a bug:\n{traceback.format_exc()}", RuntimeWarning, stacklevel=1)
        return Gap("bug", f"{type(error).__name__}: {error}")
