"""Stable sorts, medians and quantiles. ONNX's TopK keeps the order of ties, and so serves all."""

import functools
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .operands import as_tensor, reduced_axes


def _sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None) -> Any:
    if input.dtype != torch.bool:
        return input.sort(dim, descending)
    order = input.int().sort(dim, descending).indices
    return torch.return_types.sort((input.gather(dim, order), order))


def _argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool) -> Any:
    return _sort(input, dim, descending, stable=stable).indices


def _ranked(x: Tensor, dim: int, rank: Tensor, keepdim: bool, has_nan: Tensor | None = None) -> Any:
    """The value and the place of each row's element of `rank`, or of its first NaN."""
    places = x.sort(dim).indices.gather(dim, rank)
    if has_nan is not None:
        places = torch.where(has_nan, x.isnan().int().argmax(dim, keepdim=True), places)
    found = x.gather(dim, places), places
    return found if keepdim else tuple(t.select(dim, 0) for t in found)


def _lengths(x: Tensor, dim: int) -> Tensor:
    return torch.ones_like(x, dtype=torch.int64).sum(dim, keepdim=True)


def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if input.dim() == 0:
        return None
    rank = torch.zeros_like(_lengths(input, dim)) + (k - 1)
    return torch.return_types.kthvalue(_ranked(input, dim, rank, keepdim))


def _median(name: str, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(name, input.reshape(-1), 0).values
    if input.dim() == 0:
        return None
    counts, has_nan = _lengths(input, dim), None
    if input.is_floating_point():
        missing = input.isnan().long().sum(dim, keepdim=True)
        has_nan = missing > 0 if name == "median" else missing == counts
        counts = torch.where(has_nan, counts, counts - missing)
        if name == "nanmedian":
            filled = input.masked_fill(input.isnan() & ~has_nan, torch.inf)
            return torch.return_types.nanmedian(
                _ranked(filled, dim, (counts - 1) // 2, keepdim, has_nan)
            )
    return getattr(torch.return_types, name)(
        _ranked(input, dim, (counts - 1) // 2, keepdim, has_nan)
    )


def _quantile(
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor | None:
    if input.dim() == 0:
        return None
    rows = input.reshape(-1) if dim is None else input.movedim(dim % input.dim(), input.dim() - 1)
    shares = as_tensor(q, input.dtype)
    ranks = shares.reshape(-1) * (_lengths(rows, -1) - 1).to(input.dtype)
    ordered = rows.sort(-1).values
    nearest = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    if interpolation in nearest:
        found = ordered.gather(-1, nearest[interpolation](ranks).long())
    else:
        low, high = (ordered.gather(-1, side.long()) for side in (ranks.floor(), ranks.ceil()))
        weight = ranks - ranks.floor() if interpolation == "linear" else torch.full_like(low, 0.5)
        found = torch.lerp(low, high, weight)
    found = found.masked_fill(rows.isnan().any(-1, keepdim=True), torch.nan).movedim(
        rows.dim() - 1, 0
    )
    if keepdim and dim is None:
        found = found.reshape(-1, *[1] * input.dim())
    elif keepdim and dim is not None:
        found = found.unsqueeze(dim % input.dim() + 1)
    return found if shares.dim() else found[0]


def _aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    if input.dim() == 0:
        return None
    axes = reduced_axes(input, dim)
    return torch.return_types.aminmax((input.amin(axes, keepdim), input.amax(axes, keepdim)))


REWRITES: Rewrites = {
    "sort": _sort,
    "argsort": _argsort,
    "kthvalue": _kthvalue,
    "median": functools.partial(_median, "median"),
    "nanmedian": functools.partial(_median, "nanmedian"),
    "quantile": _quantile,
    "aminmax": _aminmax,
}
