"""Operators that do several things at once, written out so that the audit can see each step.

Each function takes the operator, its arguments and its result, and computes the (first) result again.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from refvae.recording.torch.operations import Operation

Steps: TypeAlias = Callable[[Any, dict[str, Any], Any], torch.Tensor]
NO_REDUCTION = 0
MEAN = 1


def _reduced_loss(operator: Any, arguments: dict[str, Any], result: Any) -> torch.Tensor:
    """A loss with a `weight` or a `reduction` is its entries, times the weight, and then their sum or mean."""
    weight = arguments.get("weight")
    entries = operator(**arguments | {"reduction": NO_REDUCTION} | ({} if weight is None else {"weight": None}))
    if weight is not None:
        entries = entries * weight
    if arguments["reduction"] == NO_REDUCTION:
        return entries  # type: ignore[no-any-return]
    total: torch.Tensor = entries.sum()
    return total / entries.numel() if arguments["reduction"] == MEAN else total


def _label_loss(operator: Any, arguments: dict[str, Any], result: Any) -> torch.Tensor:
    """`nll_loss` picks each label's entry along the classes' axis, and leaves out the labels that are ignored."""
    scores = arguments["self"]
    counts = arguments["target"] != arguments["ignore_index"]
    labels = torch.where(counts, arguments["target"], 0)
    axis = min(scores.ndim - 1, 1)
    entries: torch.Tensor = -scores.gather(axis, labels.unsqueeze(axis)).squeeze(axis) * counts
    if arguments["weight"] is not None:
        entries = entries * arguments["weight"][labels]
    if arguments["reduction"] == NO_REDUCTION:
        return entries
    _, total_weight = result
    return entries.sum() / total_weight.item() if arguments["reduction"] == MEAN else entries.sum()


def _norm(operator: Any, arguments: dict[str, Any], result: Any) -> torch.Tensor:
    entries = arguments["self"].abs() if arguments["ord"] == 1 else arguments["self"].pow(2)
    total: torch.Tensor = entries.sum(arguments["dim"], keepdim=arguments["keepdim"])
    return total if arguments["ord"] == 1 else total.sqrt()


def _dot(operator: Any, arguments: dict[str, Any], result: Any) -> torch.Tensor:
    total: torch.Tensor = (arguments["self"] * arguments["tensor"]).sum()
    return total


def _dropout(operator: Any, arguments: dict[str, Any], result: Any) -> torch.Tensor:
    _, mask = result
    kept: torch.Tensor = arguments["input"] * mask / (1 - arguments["p"])
    return kept


def _masked_write(operator: Any, arguments: dict[str, Any], result: Any) -> torch.Tensor:
    """`a[mask] = 0`."""
    (mask,) = arguments["indices"]
    return torch.where(mask, arguments["values"].reshape(()).to(result.device), arguments["self"])


def _is_masked_write(arguments: dict[str, Any]) -> bool:
    masks = [(getattr(index, "dtype", None), getattr(index, "shape", None)) for index in arguments["indices"]]
    is_one_number = arguments["values"].numel() == 1 and not arguments["accumulate"]
    return is_one_number and masks == [(torch.bool, arguments["self"].shape)]


def plain_steps(operation: Operation, arguments: dict[str, Any], result: Any) -> Steps | None:
    """The way to write out this call, if it needs one. `arguments` includes the defaults."""
    if operation.name in ("nll_loss_forward", "nll_loss2d_forward"):
        return _label_loss
    if operation.name.endswith("_loss") or operation.name.endswith(("cross_entropy", "with_logits")):
        is_plain = arguments.get("reduction", NO_REDUCTION) == NO_REDUCTION and arguments.get("weight") is None
        return None if is_plain or not torch.is_tensor(result) else _reduced_loss
    if operation.name == "index_put" and _is_masked_write(arguments):
        return _masked_write
    if operation.name == "linalg_vector_norm" and arguments["ord"] in (1, 2):
        return _norm
    return {"dot": _dot, "native_dropout": _dropout}.get(operation.name)


def shift_and_scale(operation: Operation, arguments: dict[str, Any]) -> tuple[Any, Any] | None:
    """For a normal or uniform draw that is not the standard one: (a, b) such that it is a + b × that."""
    if operation.name == "normal":
        shift = arguments["mean"]
        scale = arguments["std"]
    elif operation.name == "uniform":
        shift = arguments["from"]
        scale = arguments["to"] - arguments["from"]
    else:
        return None
    is_standard = not torch.is_tensor(shift) and not torch.is_tensor(scale) and (shift, scale) == (0, 1)
    return None if is_standard else (shift, scale)
