"""`roll` by an amount that follows a size, as `fftshift` does. The exporters need a constant."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .operands import as_tensor, reduced_axes


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor | None:
    shifts, dims = (one if isinstance(one, Sequence) else [one] for one in (shifts, dims))
    if all(type(shift) is int for shift in shifts):
        return None
    x = input if dims else input.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = x.shape[dim]
        x = x.index_select(dim, (torch.arange(size) - shift) % as_tensor(size, torch.int64))
    return x if dims else x.reshape(input.shape)


def _shift_by_half(direction: int, input: Tensor, dim: Any = None) -> Tensor | None:
    axes = reduced_axes(input, dim)
    return _roll(input, [direction * (input.shape[axis] // 2) for axis in axes], axes)


REWRITES: Rewrites = {
    "roll": _roll,
    "fft_fftshift": functools.partial(_shift_by_half, 1),
    "fft_ifftshift": functools.partial(_shift_by_half, -1),
}
