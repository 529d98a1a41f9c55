"""`torch.fft`, as one full DFT for each axis.

The legacy exporter lacks these, and the default one gets some sizes and norms wrong. The DFT runs
in float64, because ONNX Runtime's loses digits at lengths that are not powers of two.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .onnx_functions import OnnxFunction
from .operands import as_float, as_tensor

_transform_rows = OnnxFunction(
    "TransformRows (pairs) => (spectrum) { spectrum = DFT(pairs) }",
    lambda pairs: torch.view_as_real(torch.fft.fft(torch.view_as_complex(pairs.contiguous()))),
)


def _taken(pairs: Tensor, axis: int, places: Tensor) -> Tensor:
    """The elements at `places` along `axis`, with zeros for places beyond its end."""
    inside = places < pairs.shape[axis]
    taken = pairs.index_select(axis, places * inside.long())
    return taken.masked_fill(~inside.reshape(-1, *[1] * (pairs.dim() - axis - 1)), 0)


def _with_mirror_image(half: Tensor, axis: int, size: Any) -> Tensor:
    places = torch.arange(size)
    is_mirrored = 2 * places > size
    full = _taken(half, axis, torch.where(is_mirrored, size - places, places))
    conjugated = is_mirrored.reshape(-1, *[1] * (half.dim() - axis - 1)) & (torch.arange(2) == 1)
    return torch.where(conjugated, -full, full)


def _transformed(pairs: Tensor, axis: int, inverse: bool, norm: str | None) -> Tensor:
    moved = pairs.transpose(axis, pairs.dim() - 2)
    rows = moved.reshape(-1, *moved.shape[-2:])
    rows = rows.flip(2) if inverse else rows  # with the parts exchanged, a DFT runs backwards
    spectrum = _transform_rows(rows, dtype=rows.dtype, shape=rows.shape)
    spectrum = spectrum.flip(2) if inverse else spectrum
    size = as_tensor(pairs.shape[axis], pairs.dtype)
    if norm == "ortho":
        spectrum = spectrum / size.sqrt()
    elif (norm == "forward") != inverse:
        spectrum = spectrum / size
    return spectrum.reshape(moved.shape).transpose(axis, pairs.dim() - 2)


def _many_axes(
    kind: str,
    input: Tensor,
    s: Sequence[Any] | None = None,
    dim: Sequence[int] | int | None = None,
    norm: str | None = None,
) -> Tensor:
    named = [dim] if isinstance(dim, int) else dim or range(-len(s) if s else -input.dim(), 0)
    axes = [axis % input.dim() for axis in named]
    sizes = [None if isinstance(n, int) and n == -1 else n for n in s or [None] * len(axes)]
    real = input.real if input.is_complex() else as_float(input)
    imaginary = input.imag if input.is_complex() else torch.zeros_like(real)
    pairs = torch.stack([real, imaginary], -1).double()
    steps = list(zip(axes, sizes, strict=True))
    for axis, size in reversed(steps) if kind == "rfft" else steps:
        if kind == "irfft" and axis == axes[-1]:
            size = 2 * (pairs.shape[axis] - 1) if size is None else size
            pairs = _with_mirror_image(pairs, axis, size)
        elif size is not None:
            pairs = _taken(pairs, axis, torch.arange(size))
        pairs = _transformed(pairs, axis, kind.startswith("i"), norm)
        if kind == "rfft" and axis == axes[-1]:
            pairs = pairs.index_select(axis, torch.arange(pairs.shape[axis] // 2 + 1))
    pairs = pairs.to(real.dtype)
    return pairs[..., 0] if kind == "irfft" else torch.complex(pairs[..., 0], pairs[..., 1])


def _one_axis(
    kind: str, input: Tensor, n: Any = None, dim: int = -1, norm: str | None = None
) -> Tensor:
    return _many_axes(kind, input, [n], [dim], norm)


def _two_axes(
    kind: str, input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None
) -> Tensor:
    return _many_axes(kind, input, s, dim, norm)


REWRITES = {
    f"fft_{kind}{suffix}": functools.partial(rewrite, kind)
    for kind in ("fft", "ifft", "rfft", "irfft")
    for suffix, rewrite in (("", _one_axis), ("2", _two_axes), ("n", _many_axes))
}
