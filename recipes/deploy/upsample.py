"""Resize between two fixed sizes with no Resize operator, exactly, at any opset.

Every mode of `F.interpolate` is linear, and treats the axes one at a time. So it is a matrix on
each side of the image, and resizing an identity matrix reveals each of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["MatrixResize"]


def _pair(name: str, value: Any) -> tuple[Any, ...]:
    pair = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(pair) != 2 or any(n is not None and not n > 0 for n in pair):
        raise ValueError(f"{name} is one positive number or two, (height, width), not {value}")
    return pair


def _weights(length: int, size: int | None, factor: float | None, **options: Any) -> Tensor:
    """(length, new length): entry (i, j) is the share of input i in output j."""
    impulses = torch.eye(length).view(length, 1, 1, length)
    target = {"scale_factor": (1.0, factor)} if size is None else {"size": (1, size)}
    return F.interpolate(impulses, **target, **options)[:, 0, 0]


class MatrixResize(nn.Module):
    """`F.interpolate` for (..., height, width) inputs of `input_size`, as two MatMul nodes.

    `options` are its `mode`, `align_corners`, `antialias` and `recompute_scale_factor`. Give either
    `size` or `scale_factor`, or ValueError is raised. A call raises ValueError for an input of
    another size, and TypeError for integers.
    """

    rows: Tensor
    columns: Tensor

    def __init__(
        self,
        input_size: int | Sequence[int],
        *,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if (size is None) == (scale_factor is None):
            raise ValueError("give either size or scale_factor")
        self.input_size = _pair("input_size", input_size)
        targets = _pair("size", size), _pair("scale_factor", scale_factor)
        axes = zip(self.input_size, *targets, strict=True)
        rows, columns = (_weights(*axis, **options) for axis in axes)
        # Not in the state dict, so that the checkpoint of a model with nn.Upsample still loads.
        self.register_buffer("rows", rows.T.contiguous(), persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export() and x.shape[-2:] != self.input_size:
            raise ValueError(f"built for images of {self.input_size}, not {tuple(x.shape[-2:])}")
        if not x.is_floating_point():
            raise TypeError(f"MatrixResize takes floating-point images, not {x.dtype}")
        return self.rows.to(x.dtype) @ (x @ self.columns.to(x.dtype))
