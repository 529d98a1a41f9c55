"""Nearest resizing. Where a pixel's source lies on a boundary, the last bit of the ratio decides:
torch multiplies by input / output, and ONNX Runtime divides by output / input."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .calls import Rewrites
from .onnx_functions import OnnxFunction
from .operands import as_tensor, is_legacy_trace

_SMALL_IMAGE = 128
"""Up to this height plus width of the result, torch resizes an image with another kernel."""

# Both exporters would compute this length in float32, and torch does it in float64.
_scaled_range = OnnxFunction(
    """ScaledRange (length, factor) => (places) {
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        wide = Cast<to = 11>(length)
        scaled = Mul(wide, factor)
        count = Cast<to = 7>(scaled)
        places = Range(zero, count, one)
    }""",
    lambda length, factor: torch.arange(int(int(length) * float(factor))),
)


def _resizes_alike(factor: float) -> bool:
    """A power of two is exact on both sides, and so are most whole numbers."""
    if math.frexp(factor)[0] == 0.5:
        return True
    sources = np.arange(2**16, dtype=np.float32)
    picked = np.floor(sources * np.float32(factor) * np.float32(1 / factor))
    return factor == int(factor) and bool((picked == sources).all())


def _per_axis(value: Any, rank: int) -> list[Any]:
    is_many = isinstance(value, Sequence) or (isinstance(value, Tensor) and value.dim())
    return list(value) if is_many else [value] * rank


def _places(length: Any, size: Any, factor: float | None) -> tuple[Tensor, Any]:
    """Each place of the result along one axis, and their number."""
    if factor is None:
        return torch.arange(size), size
    count = None if is_legacy_trace() else math.floor(length * factor)
    if type(count) is int:
        return torch.arange(count), count
    operands = as_tensor(length, torch.int64), as_tensor(factor, torch.float64)
    places = _scaled_range(*operands, dtype=torch.int64, shape=[count])
    return places, torch.ones_like(places).sum()


def _resized(
    x: Tensor, size: Any, scale_factor: Any, *, centred: bool, recompute: bool = False
) -> Tensor | None:
    rank, lengths = x.dim() - 2, x.shape[2:]
    sizes, factors = _per_axis(size, rank), _per_axis(scale_factor, rank)
    if (size is None) == (scale_factor is None) or not 0 < rank == len(sizes) == len(factors):
        return None
    if size is None and not all(type(factor) in (int, float) for factor in factors):
        return None
    if size is None:
        ratios = [] if recompute and any(f != int(f) for f in factors) else factors
    else:
        is_fixed = all(type(n) is int for n in (*sizes, *lengths))
        ratios = [new / old for new, old in zip(sizes, lengths, strict=True)] if is_fixed else []
    if ratios and not centred and all(map(_resizes_alike, ratios)):
        return None

    places, counts = zip(*map(_places, lengths, sizes, factors), strict=True)
    counts = tuple(as_tensor(count, torch.int64) for count in counts)
    is_small = counts[0] + counts[1] <= _SMALL_IMAGE if rank == 2 else None

    def sources(axis: int, dtype: torch.dtype) -> Tensor:
        old, new = as_tensor(lengths[axis], dtype), counts[axis].to(dtype)
        step = old / new if size is not None or recompute else as_tensor(1 / factors[axis], dtype)
        middles = places[axis].to(dtype) + 0.5 if centred else places[axis].to(dtype)
        return torch.minimum((middles * step).float().floor(), old.float() - 1).long()

    for axis in reversed(range(rank)):
        index = small = sources(axis, torch.float32)
        if x.dtype == torch.float64:
            index = sources(axis, torch.float64)
        if rank == 2 and size is None and not centred:  # that kernel copies or doubles if it can
            old = as_tensor(lengths[axis], torch.int64)
            small = torch.where(counts[axis] == old, places[axis], small)
            small = torch.where(counts[axis] == 2 * old, (places[axis] * 0.5).long(), small)
        if is_small is not None and small is not index:
            index = torch.where(is_small, small, index)
        x = x.index_select(axis + 2, index)
    return x


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    if mode not in ("nearest", "nearest-exact"):
        return None
    centred, recompute = mode == "nearest-exact", bool(recompute_scale_factor)
    return _resized(input, size, scale_factor, centred=centred, recompute=recompute)


REWRITES: Rewrites = {
    "interpolate": _interpolate,
    **{
        name.format(rank): functools.partial(_resized, centred="exact" in name)
        for name in ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
        for rank in (1, 2, 3)
    },
}
