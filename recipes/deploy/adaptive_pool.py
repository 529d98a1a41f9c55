"""Adaptive pooling that stays exact when exported with dynamic sizes.

ONNX pooling has one fixed window, and adaptive pooling has windows that follow the input's size.
Here the windows are index tensors that the graph computes from the size at run time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = ["ExactAdaptivePooling", "adaptive_avg_pool", "adaptive_max_pool"]

OutputSize = Sequence[int | None]


def adaptive_avg_pool(x: Tensor, output_size: OutputSize) -> Tensor:
    """`F.adaptive_avg_pool1d`, 2d or 3d, by the length of `output_size`. None keeps an axis.

    It uses only operators that export exactly. Raises TypeError if `output_size` is one number, and
    ValueError for a size below 1 or more sizes than `x` has axes.
    """
    # A box's mean is the mean of its rows' means, so the axes can be pooled one at a time.
    pooled = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, count in _pooled_axes(x, output_size):
        windows, inside = _windows(pooled, dim, count)
        pooled = torch.where(inside, windows, 0.0).sum(dim + 1) / inside.to(pooled.dtype).sum(1)
    return pooled.to(x.dtype)


def adaptive_max_pool(x: Tensor, output_size: OutputSize) -> Tensor:
    """`F.adaptive_max_pool1d`, 2d or 3d, by the length of `output_size`. None keeps an axis.

    It uses only operators that export exactly. Raises TypeError if `output_size` is one number, and
    ValueError for a size below 1 or more sizes than `x` has axes.
    """
    for dim, count in _pooled_axes(x, output_size):
        x = _windows(x, dim, count)[0].amax(dim + 1)
    return x


def _windows(x: Tensor, dim: int, count: int) -> tuple[Tensor, Tensor]:
    """Split axis `dim` into (count, longest window), and tell which places lie inside a window.

    Window i runs from floor(i * size / count) to ceil((i + 1) * size / count). A shorter one
    repeats its last element, which leaves its maximum as it is.
    """
    size, longest = x.shape[dim], x.shape[dim] // count + 2
    bins = torch.arange(count, device=x.device)[:, None]
    first, last = bins * size // count, ((bins + 1) * size - 1) // count
    places = first + torch.arange(longest, device=x.device)
    windows = x.index_select(dim, torch.minimum(places, last).flatten())
    windows = windows.reshape(*x.shape[:dim], count, longest, *x.shape[dim + 1 :])
    return windows, (places <= last)[(...,) + (None,) * (x.dim() - dim - 1)]


def _pooled_axes(x: Tensor, output_size: OutputSize) -> list[tuple[int, int]]:
    if not isinstance(output_size, Sequence):
        raise TypeError(f"output_size needs a size for each axis, as in (6, 6), not {output_size}")
    if not 0 < len(output_size) < x.dim():
        raise ValueError(f"cannot pool {len(output_size)} axes of an input with {x.dim()}")
    if any(isinstance(count, int) and count < 1 for count in output_size):
        raise ValueError(f"output sizes must be 1 or more, or None, not {output_size}")
    axes = enumerate(output_size, x.dim() - len(output_size))
    return [(dim, count) for dim, count in axes if count is not None]


_REPLACEMENTS: dict[object, tuple[Callable[[Tensor, OutputSize], Tensor], int]] = {
    F.adaptive_avg_pool1d: (adaptive_avg_pool, 1),
    F.adaptive_avg_pool2d: (adaptive_avg_pool, 2),
    F.adaptive_avg_pool3d: (adaptive_avg_pool, 3),
    F.adaptive_max_pool1d: (adaptive_max_pool, 1),
    F.adaptive_max_pool2d: (adaptive_max_pool, 2),
    F.adaptive_max_pool3d: (adaptive_max_pool, 3),
}


def _per_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * rank


def _exports_as_it_is(x: Tensor, output_size: OutputSize) -> bool:
    """The global average always does, and under the default exporter any average of fixed size."""
    if all(type(count) is int and count == 1 for count in output_size):
        return True
    sizes = [*x.shape[-len(output_size) :], *output_size]
    return torch.compiler.is_exporting() and all(type(size) is int for size in sizes)


def _area_size(x: Tensor, size: Any = None, scale_factor: Any = None, **_: Any) -> list[Any]:
    if size is not None:
        return _per_axis(size, x.dim() - 2)
    factors = _per_axis(scale_factor, x.dim() - 2)
    scaled = [n * factor for n, factor in zip(x.shape[2:], factors, strict=True)]
    return [n.long() if isinstance(n, Tensor) else math.floor(n) for n in scaled]


class ExactAdaptivePooling(TorchFunctionMode):
    """While active, adaptive pooling layers, functions and area interpolation use the above.

    The model is not changed. Calls that return indices are left alone, and so are
    averages that export correctly. `replaced` counts the other calls.
    """

    replaced = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") == "area":
            x, pool, sizes = args[0], adaptive_avg_pool, _area_size(*args, **kwargs)
        elif func in _REPLACEMENTS and not kwargs.get("return_indices"):
            named = dict(zip(("input", "output_size"), args, strict=False)) | kwargs
            replacement, rank = _REPLACEMENTS[func]
            x, sizes = named["input"], _per_axis(named["output_size"], rank)
            pool = replacement  # type: ignore[assignment]
            if pool is adaptive_avg_pool and _exports_as_it_is(x, sizes):
                return func(*args, **kwargs)
        else:
            return func(*args, **kwargs)
        self.replaced += 1
        return pool(x, sizes)
