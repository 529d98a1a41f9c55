"""Find out whether a gap between training and validation is real. The model is never changed.

    split_gap(model, loss_fn, train_loader, val_loader)
    shared_samples(train_loader, val_loader)
    compare_inputs(train_loader, val_loader)

A batch is `(*inputs, target)` or a dict with labels. If `loss_fn` is None, the model gets the whole
batch and returns its own loss. The random generators are put back after each function.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .stuck_loss import Copy, LossCall, batches_of, generators_kept, on_a_copy

__all__ = ["Channel", "Gap", "compare_inputs", "evaluate", "shared_samples", "split_gap"]


def _tensors(value: Any, path: str = "") -> dict[str, Tensor]:
    """The tensors that have a batch axis, by their keys and positions."""
    if isinstance(value, Tensor):
        return {path or "0": value.detach()} if value.dim() else {}
    found: dict[str, Tensor] = {}
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            found |= _tensors(part, f"{path}.{key}" if path else str(key))
    return found


def _inputs(batch: Any) -> dict[str, Tensor]:
    try:
        return _tensors(Copy.split(batch)[0])
    except ValueError:  # there is no target to leave out
        return _tensors(batch)


def _size(tensors: dict[str, Tensor]) -> int:
    sizes = {len(one) for one in tensors.values()}
    if len(sizes) != 1:
        shapes = {name: tuple(one.shape) for name, one in tensors.items()}
        raise ValueError(f"a batch needs tensors with its samples on axis 0, and has {shapes}")
    return sizes.pop()


def _total_and_count(loss: Tensor, calls: list[LossCall], batch: Any) -> tuple[float, float]:
    """Undo the division that gave a batch's mean."""
    if len(calls) != 1 or calls[0].result.numel() != 1:
        count = float(_size(_tensors(batch)))
        return float(loss) * count, count
    name, given = calls[0].name, calls[0].arguments
    target, weight = given["target"], given.get("weight")
    if not calls[0].result.to(loss).isclose(loss, 1e-6, 0, equal_nan=True):
        return _total_and_count(loss, [], batch)
    if given["reduction"] == "sum":
        return float(loss), _size(_tensors(batch))
    if name in ("cross_entropy", "nll_loss") and not target.is_floating_point():
        kept = target[target != given["ignore_index"]].long()
        count = len(kept) if weight is None else float(weight[kept].sum())
    elif name in ("mse_loss", "l1_loss") and weight is not None:
        count = float(weight.sum())
    else:
        count = target.numel()
    return float(loss) * count if count else 0.0, count


def evaluate(model: nn.Module, loss_fn: Any, data: Any, *, train_mode: bool = False) -> float:
    """The mean of `loss_fn` over all of `data`, in which a small batch counts for less.

    Torch's cross-entropy, NLL, BCE, MSE and L1 give what one large batch would, also with ignored
    targets and weights. With `reduction="sum"`, they give the mean for a sample. Any other
    function, such as an accuracy, must return a mean over its batch's samples.

    A copy of `model` runs in eval mode, or with `train_mode` as it does in training.
    Raises ValueError if no target counts, or if the samples of a batch cannot be counted.
    """
    total = count = 0.0
    with on_a_copy(model, loss_fn, data) as twin, torch.no_grad():
        if not train_mode:
            twin.model.eval()
        for batch in batches_of(data):
            more, counted = _total_and_count(*twin.loss_and_calls(batch), batch)
            total, count = total + more, count + counted
    if not count:
        raise ValueError("no target counts: all are ignored, or there is none")
    return total / count


@dataclass(frozen=True)
class Gap:
    """The losses of one set of weights. `from_mode` and `from_data` add up to the visible gap."""

    train_in_train_mode: float
    """What a training loop would log, if its weights stood still."""
    train: float
    validation: float

    @property
    def from_mode(self) -> float:
        """What `eval()` adds to the loss of the training set, through dropout or BatchNorm."""
        return self.train - self.train_in_train_mode

    @property
    def from_data(self) -> float:
        """What the validation set adds to that of the training set, with both in eval mode."""
        return self.validation - self.train


def split_gap(model: nn.Module, loss_fn: Any, train: Any, validation: Any) -> Gap:
    """Score the training data in both modes and the validation data in eval mode, with `evaluate`.

    Both passes over `train` start from one random state. Its augmentation counts as a difference of
    the data, so leave that off to measure overfitting alone.
    """
    with generators_kept():
        train = list(train) if isinstance(train, Iterator) else train
    return Gap(
        evaluate(model, loss_fn, train, train_mode=True),
        evaluate(model, loss_fn, train),
        evaluate(model, loss_fn, validation),
    )


def _digests(data: Any) -> Iterator[bytes]:
    for batch in batches_of(data):
        inputs = _inputs(batch)
        digests = [hashlib.blake2b(digest_size=16) for _ in range(_size(inputs))]
        for _, tensor in sorted(inputs.items()):
            values = (tensor.cpu().double() + 0.0).contiguous().numpy()  # the sum turns -0 into 0
            for digest, sample in zip(digests, values, strict=True):
                digest.update(repr(sample.shape).encode() + sample.tobytes())
        yield from (digest.digest() for digest in digests)


def shared_samples(train: Any, validation: Any) -> dict[int, int]:
    """Map each position in `validation` whose inputs are also in `train` to the first such there.

    Positions count samples as the loaders give them, so turn shuffling off to look them up. Inputs
    must be exactly equal: augmentation or other padding hides a duplicate. Targets are left out.
    Raises ValueError unless all inputs have their samples on axis 0.
    """
    with generators_kept(train, validation):
        first: dict[bytes, int] = {}
        for position, digest in enumerate(_digests(train)):
            first.setdefault(digest, position)
        return {n: first[one] for n, one in enumerate(_digests(validation)) if one in first}


@dataclass(frozen=True)
class Channel:
    """The mean and the standard deviation of one channel, as (training, validation)."""

    input: str
    channel: int
    mean: tuple[float, float]
    std: tuple[float, float]

    @property
    def shift(self) -> float:
        """How far the mean has moved, in the training's standard deviations. 0 is a match."""
        moved = abs(self.mean[1] - self.mean[0])
        return moved / self.std[0] if self.std[0] else moved and math.inf

    @property
    def spread(self) -> float:
        """The validation's standard deviation over the training's. 1 is a match."""
        return self.std[1] / self.std[0] if self.std[0] else math.inf if self.std[1] else 1.0


def _moments(data: Any, axis: int | None) -> dict[str, list[tuple[float, float]]]:
    pooled: dict[str, tuple[int, Tensor, Tensor]] = {}
    for batch in batches_of(data):
        for name, x in _inputs(batch).items():
            if not (x.is_floating_point() or x.dtype == torch.uint8) or not x.numel():
                continue
            x = x.cpu().double()
            x = x.reshape(-1, 1) if axis is None or x.dim() == 1 else x.movedim(axis, -1)
            x = x.flatten(0, -2)
            if not x.isfinite().all():
                raise ValueError(f"input {name} holds NaN or infinity")
            variance, mean = torch.var_mean(x, 0, correction=0)
            seen, old, squares = pooled.get(name, (0, mean, torch.zeros_like(mean)))
            if old.shape != mean.shape:
                raise ValueError(f"axis {axis} of input {name} changes its size; pass another axis")
            share = len(x) / (seen + len(x))
            squares = squares + variance * len(x) + (mean - old).square() * seen * share
            pooled[name] = seen + len(x), old + (mean - old) * share, squares
    return {
        name: list(zip(mean.tolist(), (squares / seen).sqrt().tolist(), strict=True))
        for name, (seen, mean, squares) in pooled.items()
    }


def compare_inputs(train: Any, validation: Any, *, axis: int | None = 1) -> list[Channel]:
    """The statistics of each input's channels in `train` and in `validation`.

    The channels lie along `axis`, and None pools them. Integers other than uint8 are taken for ids,
    and left out. Raises ValueError if that leaves nothing, for NaN and infinity, and if the inputs'
    names or their numbers of channels differ.
    """
    with generators_kept(train, validation):
        ours, theirs = _moments(train, axis), _moments(validation, axis)
    widths = [{name: len(one) for name, one in side.items()} for side in (ours, theirs)]
    if widths[0] != widths[1]:
        raise ValueError(
            "the inputs have channels {} in training, {} in validation".format(*widths)
        )
    if not ours:
        raise ValueError("no input holds floats or uint8, and ids have no statistics to compare")
    return [
        Channel(name, index, (one[0], other[0]), (one[1], other[1]))
        for name in ours
        for index, (one, other) in enumerate(zip(ours[name], theirs[name], strict=True))
    ]
