"""`scipy.ndimage.zoom` for tensors: the same sizes and sample positions, on any device."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["zoom"]

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def zoom(
    x: Tensor, factors: Sequence[float], *, order: Literal[0, 1] = 1, grid_mode: bool = False
) -> Tensor:
    """Resize the last `len(factors)` axes, as `scipy.ndimage.zoom(..., mode="nearest")` does.

    Order 1 is linear, for up to three axes of floats. Order 0 copies the nearest element, so it
    suits label maps and takes any dtype. `grid_mode=False` is PyTorch's `align_corners=True`.

    Raises TypeError for order 1 on integers, and ValueError for another order or for factors that
    leave nothing.
    """
    sizes = _new_sizes(x, factors)
    if order == 0:
        for dim, size in enumerate(sizes, -len(sizes)):
            x = x.index_select(dim, _nearest(x.shape[dim], size, grid_mode).to(x.device))
        return x
    if order != 1:
        raise ValueError(f"order must be 0 or 1, not {order}: PyTorch has no spline interpolation")
    if not x.is_floating_point():
        raise TypeError(f"blending {x.dtype} would invent values; pass order=0, or x.float()")
    if len(sizes) not in _LINEAR_MODES:
        raise ValueError(f"order 1 resizes at most three axes, not {len(sizes)}")
    leading, mode = x.shape[: -len(sizes)], _LINEAR_MODES[len(sizes)]
    planes = x.reshape(-1, 1, *x.shape[-len(sizes) :])
    resized = F.interpolate(planes, sizes, mode=mode, align_corners=not grid_mode)
    return resized.reshape(*leading, *sizes)


def _nearest(old: int, new: int, grid_mode: bool) -> Tensor:
    """In float64 and in SciPy's order of operations, so that ties fall the same way."""
    steps = torch.arange(new, dtype=torch.float64)
    positions = (
        (steps + 0.5) * (old / new) - 0.5 if grid_mode else steps * ((old - 1) / max(new - 1, 1))
    )
    return (positions + 0.5).floor().long()


def _new_sizes(x: Tensor, factors: Sequence[float]) -> list[int]:
    if not isinstance(factors, Sequence) or not 0 < len(factors) <= x.dim():
        raise ValueError(f"give a factor for each axis to resize, as in (2, 2), not {factors!r}")
    old = x.shape[-len(factors) :]
    sizes = [round(n * f) if math.isfinite(f) else 0 for n, f in zip(old, factors, strict=True)]
    if min(sizes) < 1:
        raise ValueError(f"the factors {tuple(factors)} leave nothing of {tuple(old)}")
    return sizes
