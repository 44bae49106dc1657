"""Seeing every operation that PyTorch runs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """It watches below autograd, where `vmap`, autocast, scripts and every library have become plain operations."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports the compiler, which takes seconds


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled and scripted code runs one operation at a time, so that a watcher sees each."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit._fuser.optimized_execution(False))
        yield
