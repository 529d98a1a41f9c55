"""What a model that ignores its input would score, worked out from the targets."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .copies import Loss, batches_of, on_a_copy


@dataclass(frozen=True)
class Start:
    """A model's loss on one batch, beside the losses of two guesses that ignore the input."""

    loss: float
    uniform: float
    """For equal odds on all classes, or for an output of zero in a regression."""
    constant: float
    """For the best fixed answer: the classes' frequencies, or the targets' mean or median."""
    given_probabilities: bool
    """Whether `cross_entropy`, which wants raw scores, got values that are a distribution."""


def _columns(x: Tensor) -> Tensor:
    """One column for each index of axis 1, which holds the classes or the channels."""
    return x.movedim(1, -1).flatten(0, -2) if x.dim() > 1 else x.reshape(-1, 1)


def _guesses(mass: Tensor) -> tuple[float, float]:
    """The sum of -mass * log(p), with p even along the last axis, and with p at its best."""
    total = mass.sum(-1, keepdim=True)
    best = torch.xlogy(total, total).sum() - torch.xlogy(mass, mass).sum()
    return float(total.sum()) * math.log(mass.shape[-1]), float(best)


def _classes(given: dict[str, Any]) -> tuple[float, float, float]:
    scores, target = given["input"], given["target"]
    count = scores.shape[min(1, scores.dim() - 1)]
    weight = torch.ones(count).double() if given["weight"] is None else given["weight"]
    if target.is_floating_point():
        rows = _columns(target) if target.dim() > 1 else target[None]
        seen, divisor = rows.sum(0), float(len(rows))
        even = len(rows) / count
    else:
        kept = target[target != given["ignore_index"]].long()
        seen = torch.bincount(kept, minlength=count).double()
        divisor, even = float(seen @ weight), len(kept) / count
    smoothing = given.get("label_smoothing", 0.0)
    return *_guesses(weight * ((1 - smoothing) * seen + smoothing * even)), divisor


def _binary(given: dict[str, Any]) -> tuple[float, float, float]:
    target = given["target"]
    weight, positive = (1 if given.get(n) is None else given[n] for n in ("weight", "pos_weight"))
    sides = weight * positive * target, weight * (1 - target)
    return *_guesses(torch.stack([_columns(side).sum(0) for side in sides], -1)), target.numel()


def _regression(given: dict[str, Any], power: int) -> tuple[float, float, float]:
    if given.get("weight") is not None:
        raise ValueError("the guesses are not known for a weighted MSE or L1")
    target = _columns(given["target"].double())
    best = target.mean(0) if power == 2 else target.median(0).values
    zero, constant = (float((target - guess).abs().pow(power).sum()) for guess in (0, best))
    return zero, constant, target.numel()


def _on_cpu(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.cpu().double() if value.is_floating_point() else value.cpu()


def first_loss(model: nn.Module, loss_fn: Loss, data: Any) -> Start:
    """The loss on the first batch, and what guessing would score there.

    `loss_fn`, or the model itself, must get its result from one call of torch's cross-entropy, NLL,
    BCE, MSE or L1, whose weights, ignored index, smoothing and reduction are honoured. The constant
    has one value for each index of axis 1. It is fitted to this batch, so give a large one.

    Raises ValueError for any other loss, for shapes that broadcast, and if no target counts.
    """
    with on_a_copy(model, loss_fn, data) as twin, torch.no_grad():
        loss, calls = twin.loss_and_calls(next(batches_of(data, 1)))
    if len(calls) != 1:
        raise ValueError(
            "the guesses are known only for a single call of torch's cross-entropy, NLL, BCE, MSE "
            f"or L1, and this loss of {float(loss):.3g} made {len(calls)} such calls"
        )
    name, result, scores = calls[0].name, calls[0].result, calls[0].arguments["input"]
    given = {k: v if k == "input" else _on_cpu(v) for k, v in calls[0].arguments.items()}
    if result.numel() != 1 or not result.to(loss).isclose(loss, 1e-6, 0, equal_nan=True):
        raise ValueError(f"the loss changes the result of {name}, so its guesses are not known")
    if given["size_average"] is not None or given["reduce"] is not None:
        raise ValueError("pass reduction= to the loss, in place of size_average= and reduce=")
    if name in ("cross_entropy", "nll_loss"):
        uniform, constant, divisor = _classes(given)
    elif scores.shape != given["target"].shape:
        shapes = f"{tuple(scores.shape)} and targets of shape {tuple(given['target'].shape)}"
        raise ValueError(f"{name} got outputs of shape {shapes}, which it broadcasts")
    elif name.startswith("binary"):
        uniform, constant, divisor = _binary(given)
    else:
        uniform, constant, divisor = _regression(given, 2 if name == "mse_loss" else 1)
    if not divisor:
        raise ValueError("no target of this batch counts: all are ignored, or there is none")
    divisor = divisor if given["reduction"] == "mean" else 1
    is_distribution = name == "cross_entropy" and _is_distribution(scores)
    return Start(float(loss), uniform / divisor, constant / divisor, is_distribution)


def _is_distribution(scores: Tensor) -> bool:
    sums = scores.sum(min(1, scores.dim() - 1), dtype=torch.float32)
    tolerance = max(1e-4, torch.finfo(scores.dtype).eps)
    return bool((scores >= 0).all() and ((sums - 1).abs() <= tolerance).all())
