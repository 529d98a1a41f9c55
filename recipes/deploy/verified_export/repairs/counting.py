"""Histograms, membership, runs and repeats, most of which size their result by the data."""

from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .operands import as_size, as_tensor, promoted
from .searching import searchsorted


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    bins = input.long()
    size = torch.cat([bins + 1, as_tensor(minlength, torch.int64).reshape(1)]).max()
    if weights is None:
        weights = torch.ones_like(bins)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return torch.zeros(as_size(size), dtype=weights.dtype).scatter_add(0, bins, weights)


def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = input.reshape(-1)
    low, high = as_tensor(min, x.dtype), as_tensor(max, x.dtype)
    if min == max:
        margin = (x.min() == x.max()).to(x.dtype)
        low, high = x.min() - margin, x.max() + margin
    inside = (x >= low) & (x <= high)
    places = ((x - low) * bins / (high - low)).masked_fill(~inside, 0).long()
    places = places - (places == bins).long()
    return torch.zeros(bins).scatter_add(0, places, inside.float()).to(x.dtype)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor | None:
    if type(num_classes) is int:
        if num_classes != -1:
            return None
        num_classes = as_size(input.max() + 1)
    return (input[..., None] == torch.arange(num_classes)).long()


def _unique(input: Tensor, *args: Any, **named: Any) -> Any:
    """ONNX Runtime has no Unique for these types."""
    if input.dtype not in (torch.bool, torch.uint8, torch.int16, torch.int32):
        return None
    found = torch.unique(input.long(), *args, **named)
    if isinstance(found, Tensor):
        return found.to(input.dtype)
    return found[0].to(input.dtype), *found[1:]


def _isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    values, members = promoted(elements, test_elements)
    found = (values[..., None] == members.reshape(-1)).long().sum(values.dim()) > 0
    return ~found if invert else found


def _unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    x, axis = (input.reshape(-1), 0) if dim is None else (input, dim % input.dim())
    places = torch.arange(x.shape[axis])
    differs = x != x.index_select(axis, places - (places > 0).long())
    if x.dim() > 1:
        differs = differs.long().sum([i for i in range(x.dim()) if i != axis]) > 0
    opens = differs | (places == 0)
    starts, runs = opens.nonzero()[:, 0], opens.long().cumsum(0) - 1
    results = [x.index_select(axis, starts)]
    if return_inverse:
        results.append(runs.reshape(input.shape) if dim is None else runs)
    if return_counts:
        results.append(torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs)))
    return tuple(results) if len(results) > 1 else results[0]


def _repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor | None:
    if repeats is None:
        return _repeat_interleave(torch.arange(input.shape[0]).to(input.dtype), input)
    if not isinstance(repeats, Tensor) or repeats.dim() == 0:
        return input.reshape(-1).repeat_interleave(repeats, 0) if dim is None else None
    x, axis = (input.reshape(-1), 0) if dim is None else (input, dim)
    counts = repeats.long().expand(x.shape[axis])
    size = as_size(counts.sum()) if output_size is None else output_size
    return x.index_select(axis, searchsorted(counts.cumsum(0), torch.arange(size), right=True))


REWRITES: Rewrites = {
    "bincount": _bincount,
    "histc": _histc,
    "one_hot": _one_hot,
    "unique": _unique,
    "isin": _isin,
    "unique_consecutive": _unique_consecutive,
    "repeat_interleave": _repeat_interleave,
}
