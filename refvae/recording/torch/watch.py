"""Running a step under the recorder, with the parts of autograd that the recorder cannot see from below."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch._functorch import eager_transforms
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from refvae.recording.frames import frames, here, is_users
from refvae.recording.graph import Backward, Kind, Node, Recording, history
from refvae.recording.returned import the_loss
from refvae.recording.torch.operations import Torch
from refvae.recording.torch.recorder import Recorder, node_like
from refvae.recording.torch.watcher import uncompiled

FUNCTION = torch.autograd.function._SingleLevelFunction  # every autograd.Function is applied through it


class ReachedBackward(BaseException):
    """Ends a step at its backward pass, before any gradient is stored."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording


def _follow(recorder: Recorder, like: Node, device: Any, run: Callable[..., Any], takers: list[Any]) -> Backward | None:
    """Record a hand-written backward pass: `run(upstream)` gives a gradient, or None, for each of the `takers`."""
    upstream = torch.ones(like.shape, dtype=getattr(torch, like.dtype), device=device)
    placeholder = recorder.tensors.bind(upstream, node_like(upstream, Kind.PARAMETER, []))
    placeholder.could_be_weights = False
    with recorder, recorder.ignoring_autograd(), torch.no_grad():
        results = run(upstream)
        if not isinstance(results, tuple):
            results = (results,)
        gradients = []
        for taker, result in zip(takers, results, strict=False):
            if taker and taker.live and result is not None:
                gradients.append((taker, recorder.node_of(result.sum_to_size(taker.shape))))
    return Backward(placeholder, gradients)


def _apply_function(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    """An autograd.Function: its forward pass is recorded like any code, and each output remembers its backward."""
    takers = [recorder.read(argument) if torch.is_tensor(argument) else None for argument in args]
    layers_before = recorder.layers
    with recorder.ignoring_autograd():
        result = torch._C._FunctionBase.__dict__["apply"](function, *args, **kwargs)
    if recorder.layers > layers_before or function.__module__.startswith(("torch.utils", "torch.distributed")):
        return result  # a part of a network, a checkpoint, or a way to shard parameters
    outputs = result if isinstance(result, tuple) else (result,)
    blanks = [torch.zeros_like(output, device="meta") if torch.is_tensor(output) else None for output in outputs]

    def backward(context: Any, index: int, upstream: torch.Tensor) -> Any:
        zeros = [None if blank is None else torch.zeros_like(blank, device=upstream.device) for blank in blanks]
        return context.apply(*zeros[:index], upstream, *zeros[index + 1 :])

    for index, output in enumerate(outputs):
        if not torch.is_tensor(output) or output.grad_fn is None:
            continue
        inner = recorder.tensors.find(output)
        if inner is not None and inner.live:
            node = recorder.graph.copy(Kind.CUSTOM, inner, here())
            run = partial(backward, output.grad_fn, index)
            node.backward = cache(partial(_follow, recorder, inner, output.device, run, takers))
        else:  # it was computed outside PyTorch
            inputs = [taker for taker in takers if taker]
            has_weights = any(taker.live and taker.could_be_weights for taker in inputs)
            node = node_like(output, Kind.LAYER if has_weights else Kind.OTHER, inputs, place=here())
        recorder.tensors.bind(output, node)
    return result


def _note_hook(recorder: Recorder, tensor: torch.Tensor, hook: Callable[[torch.Tensor], Any]) -> None:
    node = recorder.node_of(tensor)

    def changed(upstream: torch.Tensor) -> Any:
        result = hook(upstream)
        return upstream if result is None else result

    if node.kind is not Kind.PARAMETER:
        node.hooks.append(cache(partial(_follow, recorder, node, tensor.device, changed, [node])))


def _recording(recorder: Recorder, loss: torch.Tensor | Node) -> Recording:
    node = loss if isinstance(loss, Node) else recorder.read(loss)
    with _disable_current_modes():
        recorder.tensors.keep_all(set(history(node)))
    return Recording(node, Torch(), recorder.decisions, recorder.outer_functions)


def _is_training_pass(recorder: Recorder, keeps_graph: bool, inputs: Sequence[Any], accumulates: bool) -> bool:
    """Whether a backward pass is for the optimizer. A Langevin step on z or a gradient penalty is not."""
    if accumulates:
        return True
    tensors = [torch.func.debug_unwrap(each) for each in inputs if torch.is_tensor(each)]
    return not keeps_graph and any(recorder.node_of(tensor).kind is Kind.PARAMETER for tensor in tensors)


def _set_requires_grad(tensor: torch.Tensor, requires_grad: bool) -> None:
    with eager_transforms.enable_inplace_requires_grad(True), torch._C._DisableFuncTorch():
        tensor.requires_grad_(requires_grad)


def _differentiable(original: Callable[..., Any], stack: ExitStack, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.func.grad` may be given detached tensors. While the step runs, they are made to look like parameters."""
    for tensor in map(torch.func.debug_unwrap, filter(torch.is_tensor, tree_leaves(inputs))):
        if not tensor.requires_grad:
            _set_requires_grad(tensor, True)
            stack.callback(_set_requires_grad, tensor, False)
    return original(inputs, *args, **kwargs)


def _optimizers_descend() -> bool:
    """Whether the program has optimizers, and all of them lower what was differentiated."""
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return bool(groups) and all(group.get("maximize") is False and group["lr"] > 0 for group in groups)


@contextmanager
def watching(at_backward: Callable[[Recording], NoReturn]) -> Iterator[Recorder]:
    """Record all that runs. A backward pass is not run: `at_backward` gets the recording of its loss."""
    recorder = Recorder()
    register_hook = torch.Tensor.register_hook
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def noting_hook(tensor: torch.Tensor, hook: Any) -> Any:
        if is_users(sys._getframe(1).f_code.co_filename):  # the framework's own hooks only keep its books
            _note_hook(recorder, tensor, hook)
        return register_hook(tensor, hook)  # type: ignore[no-untyped-call]

    def backward(losses: Sequence[Any], weights: Sequence[Any], keeps_graph: bool, *args: Any, **kwargs: Any) -> Any:
        inputs = args[1] if len(args) > 1 else ()
        if not _is_training_pass(recorder, keeps_graph, inputs, kwargs.get("accumulate_grad", False)):
            with recorder.ignoring_autograd():
                return run_backward(losses, weights, keeps_graph, *args, **kwargs)
        total: Any = sum((loss * weight).sum() for loss, weight in zip(losses, weights, strict=True))
        total = torch.func.debug_unwrap(total)  # as torch.func.grad has wrapped it
        recording = replace(_recording(recorder, total), is_partial=keeps_graph, is_lowered=_optimizers_descend)
        running = {frame.f_code.co_qualname for frame in frames()}
        for node in history(recording.loss):
            if node.fixed_seed and node.fixed_seed.function in running:
                node.fixed_seed = None  # it may have been set once, before the training loop
        stack.close()
        return at_backward(recording)

    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        stack.enter_context(patch.object(FUNCTION, "apply", classmethod(partial(_apply_function, recorder))))
        stack.enter_context(patch.object(torch.Tensor, "register_hook", noting_hook))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        marking = partial(_differentiable, eager_transforms._create_differentiable, stack)
        stack.enter_context(patch.object(eager_transforms, "_create_differentiable", marking))
        stack.enter_context(recorder)
        yield recorder


def record(loss: Callable[..., Any], args: Sequence[Any]) -> Recording:
    """Run `loss(*args)` once. If it goes on to a backward pass, it is ended there."""

    def stop(recording: Recording) -> NoReturn:
        raise ReachedBackward(recording)

    try:
        with torch.enable_grad(), watching(stop) as recorder:
            value = loss(*args)
    except ReachedBackward as reached:
        return reached.recording
    taken_out = recorder.node_of_number(value) if isinstance(value, float) else None
    return _recording(recorder, taken_out or the_loss(value, torch.Tensor))
