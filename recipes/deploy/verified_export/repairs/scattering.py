"""Scatters that combine repeated indices, all through ScatterElements.

The exporters write a mean as a plain overwrite, and `index_add` as a ScatterND, in which ONNX
Runtime's threads race on repeated indices.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .division import floored
from .operands import is_integer


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return -torch.inf if reduce == "amax" else torch.inf
    return torch.iinfo(dtype).min if reduce == "amax" else torch.iinfo(dtype).max


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor | None:
    if index.dim() == 0 or not (input.is_floating_point() or is_integer(input.dtype)):
        return None
    dtype, index = input.dtype, index.long()
    if dtype in (torch.float16, torch.bfloat16):  # ONNX Runtime cannot add them in a scatter
        input, src = input.float(), src.float()
    for axis, size in enumerate(index.shape):  # torch lets `src` be the larger
        if isinstance(size, Tensor) or str(size) != str(src.shape[axis]):
            src = src.narrow(axis, 0, size)
    if not include_self:
        input = input.scatter(dim, index, torch.full_like(src, _neutral(reduce, dtype)))
    if reduce not in ("sum", "mean"):
        return input.scatter_reduce(dim, index, src, reduce).to(dtype)
    total = input.scatter_add(dim, index, src)
    if reduce == "mean":
        counts = torch.full_like(input, int(include_self), dtype=torch.int64)
        counts = counts.scatter_add(dim, index, torch.ones_like(index))
        counts = (counts + (counts == 0).long()).to(total.dtype)
        total = total / counts if total.is_floating_point() else floored(total, counts)
    return total.to(dtype)


def _index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor | None:
    if source.dim() == 0:
        return None
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    spread = index.reshape(shape).expand_as(source)
    return _scatter_reduce(input, dim, spread, source, reduce, include_self=include_self)


def _index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor | None:
    return _index_reduce(input, dim, index, source if alpha == 1 else source * alpha, "sum")


def _index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor | None:
    if not accumulate or any(one is not None and one.dtype == torch.bool for one in indices):
        return None
    flat = input.reshape(-1)
    chosen: Any = tuple(slice(None) if one is None else one for one in indices)
    places = torch.arange(flat.shape[0]).reshape(input.shape)[chosen]
    added = values.expand_as(places).reshape(-1)
    total = _scatter_reduce(flat, 0, places.reshape(-1), added, "sum")
    return None if total is None else total.reshape(input.shape)


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Tensor | float, *, reduce: str
) -> Tensor | None:
    if not isinstance(src, Tensor):
        src = torch.full_like(index, src, dtype=input.dtype)
    return _scatter_reduce(input, dim, index, src, "sum" if reduce == "add" else "prod")


REWRITES: Rewrites = {
    "scatter": _scatter,
    "scatter_reduce": _scatter_reduce,
    "index_reduce": _index_reduce,
    "index_add": _index_add,
    "index_put": _index_put,
}
