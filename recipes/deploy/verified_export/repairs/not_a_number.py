"""NaN and infinity through maxima, sorts and clamps. torch ranks NaN above all and passes it on;
what ONNX Runtime does depends on where it lies."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Rewrite, only_if
from .extremes import every_spelling
from .operands import as_tensor, common_type, reduced_axes


def _extreme(name: str, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    axes = reduced_axes(input, dim)
    has_nan = input.isnan().int().amax(axes, keepdim) > 0
    result: Tensor = getattr(input, f"a{name}")(axes, keepdim).masked_fill(has_nan, torch.nan)
    return result


def _place(name: str, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    is_nan = input.isnan().int()
    has_nan = (is_nan.sum() if dim is None else is_nan.amax(dim, keepdim)) > 0
    stock = getattr(input, f"arg{name}")(dim, keepdim)
    return torch.where(has_nan, is_nan.argmax(dim, keepdim), stock)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Clip would also bound an open side by the largest finite number."""
    for bound, is_beyond in ((min, torch.lt), (max, torch.gt)):
        if bound is not None:
            dtype = common_type(input, bound)
            input, limit = as_tensor(input, dtype), as_tensor(bound, dtype)
            input = torch.where(is_beyond(input, limit) | limit.isnan(), limit, input)
    return input


def _max_pool(pool: Any, input: Tensor, *args: Any, **named: Any) -> Tensor:
    def anywhere(flags: Tensor) -> Any:
        return pool(flags.to(input.dtype), *args, **named) > 0

    pooled: Tensor = pool(input, *args, **named)
    pooled = pooled.masked_fill(~anywhere(input != -torch.inf), -torch.inf)
    return pooled.masked_fill(anywhere(input.isnan()), torch.nan)


def _argsort(input: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """Sorts the numbers, then moves NaN to its end. TopK keeps the order of ties."""
    is_nan = input.isnan()
    order = input.masked_fill(is_nan, 0).sort(dim, descending).indices
    return order.gather(dim, is_nan.float().gather(dim, order).sort(dim, descending).indices)


def _sort(input: Tensor, dim: int = -1, descending: bool = False) -> Any:
    order = _argsort(input, dim, descending)
    return torch.return_types.sort((input.gather(dim, order), order))


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    order = _argsort(input, dim, largest).index_select(dim, torch.arange(k))
    return torch.return_types.topk((input.gather(dim, order), order))


def _scatter_reduce(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str) -> Any:
    """The scatter repair has already reduced every other form to this one."""
    if reduce not in ("amax", "amin"):
        return None
    has_nan = input.isnan().float().scatter_add(dim, index, src.isnan().float()) > 0
    return input.scatter_reduce(dim, index, src, reduce).masked_fill(has_nan, torch.nan)


def _on_floats(rewrite: Rewrite) -> Rewrite:
    return only_if(lambda x, *_: x.is_floating_point(), rewrite)


def _along_axes(rewrite: Rewrite) -> Rewrite:
    return only_if(lambda x, *_: x.dim() > 0, rewrite)


_ON_ANY_TYPE: dict[str, Rewrite] = {
    **every_spelling(_clamp, _along_axes(_extreme), _place),
    "relu6": lambda input: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: _clamp(input, min_val, max_val),
    "sign": lambda input: (input > 0).to(input.dtype) - (input < 0).to(input.dtype),
    "argmax": _along_axes(functools.partial(_place, "max")),
    "argmin": _along_axes(functools.partial(_place, "min")),
    "argsort": _along_axes(_argsort),
    "sort": _along_axes(_sort),
    "topk": _along_axes(_topk),
    "scatter_reduce": _along_axes(_scatter_reduce),
    "max_pool1d": functools.partial(_max_pool, F.max_pool1d),
    "max_pool2d": functools.partial(_max_pool, F.max_pool2d),
    "max_pool3d": functools.partial(_max_pool, F.max_pool3d),
}
REWRITES = {name: _on_floats(rewrite) for name, rewrite in _ON_ANY_TYPE.items()}
