"""Space-to-depth in the three channel orders in use, and conversion between them.

Each order names the axes that are merged into the new channel axis, slowest first:

    "torch"   channel, row, column    F.pixel_unshuffle; ONNX's mode CRD
    "onnx"    row, column, channel    ONNX SpaceToDepth; its default mode, DCR
    "focus"   column, row, channel    YOLOv5's Focus layer
"""

import copy
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Order", "depth_to_space", "reorder_channels", "reorder_conv", "space_to_depth"]

Order = Literal["torch", "onnx", "focus"]

_AXES = {
    "torch": ("channel", "row", "column"),
    "onnx": ("row", "column", "channel"),
    "focus": ("column", "row", "channel"),
}


def reorder_channels(
    tensor: Tensor, factor: int, *, source: Order, target: Order, dim: int = -3
) -> Tensor:
    """A copy of `tensor` with axis `dim` put from the `source` order into the `target` order.

    An order is "torch", "onnx" or "focus". The default axis suits activations and Conv2d weights;
    for a BatchNorm's vectors, pass dim=0. Raises ValueError for another order, or unless the size
    of the axis is a multiple of `factor**2`.
    """
    _check(factor, source, target)
    channels, rest = divmod(tensor.size(dim), factor**2)
    if rest:
        raise ValueError(f"{tensor.size(dim)} channels are no multiple of {factor} x {factor}")
    sizes = [channels if axis == "channel" else factor for axis in _AXES[source]]
    positions = torch.arange(tensor.size(dim), device=tensor.device).view(sizes)
    positions = positions.permute([_AXES[source].index(axis) for axis in _AXES[target]])
    return tensor.index_select(dim, positions.flatten())


def space_to_depth(x: Tensor, factor: int, *, order: Order = "torch") -> Tensor:
    """Move each block of `factor` by `factor` pixels into channels.

    (..., C, H * factor, W * factor) -> (..., C * factor**2, H, W). `order` is "torch" as in
    PixelUnshuffle, "onnx" as in SpaceToDepth, or "focus" as in YOLO. Raises ValueError for another
    order, or a factor below 1.
    """
    _check(factor, order)
    return reorder_channels(F.pixel_unshuffle(x, factor), factor, source="torch", target=order)


def depth_to_space(x: Tensor, factor: int, *, order: Order = "torch") -> Tensor:
    """Undo `space_to_depth` of the same `order`.

    (..., C * factor**2, H, W) -> (..., C, H * factor, W * factor). Raises ValueError for an unknown
    order, or unless the channels are a multiple of `factor**2`.
    """
    return F.pixel_shuffle(reorder_channels(x, factor, source=order, target="torch"), factor)


def reorder_conv(conv: nn.Conv2d, factor: int, *, source: Order, target: Order) -> nn.Conv2d:
    """A copy of `conv`, trained on the `source` order, that computes the same from `target`.

    `factor` and the orders are as for `reorder_channels`. Raises TypeError for any layer but an
    nn.Conv2d, and ValueError if it has groups or a computed weight.
    """
    if not isinstance(conv, nn.Conv2d):
        raise TypeError(
            f"expected the nn.Conv2d that reads the channels, got {type(conv).__name__}"
        )
    if conv.groups != 1:
        raise ValueError("channels would change groups; use reorder_channels on the input instead")
    if not isinstance(conv.weight, nn.Parameter):
        raise ValueError("the weight is computed (weight norm, pruning); remove that first")
    reordered = copy.deepcopy(conv)
    with torch.no_grad():
        reordered.weight.copy_(reorder_channels(conv.weight, factor, source=source, target=target))
    return reordered


def _check(factor: int, *orders: str) -> None:
    if not isinstance(factor, int) or factor < 1:
        raise ValueError(f"factor must be a whole number from 1 up, not {factor!r}")
    for order in orders:
        if order not in _AXES:
            raise ValueError(f"an order is one of {', '.join(_AXES)}, not {order!r}")
