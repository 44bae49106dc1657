"""Answering a step's draws with noise of our own. It sees the same operations that the recorder does."""

from typing import Any

import torch

from refvae.adapters.noise import shaped
from refvae.layout import Array
from refvae.recording.graph import Kind
from refvae.recording.torch.operations import describe
from refvae.recording.torch.plain_steps import shift_and_scale
from refvae.recording.torch.watcher import Watcher


class Supplying(Watcher):  # type: ignore[no-untyped-call]
    def __init__(self, noise: dict[Kind, Array]) -> None:
        super().__init__()
        self.noise = noise
        self.turns: dict[bytes, int] = {}  # by the numbers that were drawn; a checkpoint draws the same again

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = describe(operator)
        drawn = operator(*args, **kwargs)
        if operation.kind not in self.noise:
            return drawn
        numbers = drawn.detach().cpu().double().numpy().tobytes()
        turn = self.turns.get(numbers, len(self.turns))
        eps = shaped(self.noise[operation.kind], tuple(drawn.shape), turn)
        if eps is None:
            return drawn
        self.turns[numbers] = turn
        arguments = operation.defaults | operation.by_name(args, kwargs)
        shift, scale = shift_and_scale(operation, arguments) or (0, 1)
        return drawn.copy_(shift + scale * torch.as_tensor(eps).to(drawn))
