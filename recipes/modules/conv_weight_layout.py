"""Move convolution weights between layouts, and run a transposed convolution as a plain one.

In a layout's name, O counts all the layer's output channels and I the input channels of one group,
for a transposed convolution too. HW stands for the kernel's axes: one, two or three of them.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

__all__ = ["Layout", "from_layout", "to_layout", "transposed_as_conv"]

Layout = Literal["OIHW", "HWIO", "OHWI", "HWOI"]

_O_AND_I_AXES = {"OIHW": (0, 1), "HWIO": (-1, -2), "OHWI": (0, -1), "HWOI": (-2, -1)}
_PLAIN_CONVOLUTIONS: dict[int, Callable[..., nn.Module]] = {
    1: nn.Conv1d,
    2: nn.Conv2d,
    3: nn.Conv3d,
}


def to_layout(weight: Tensor, layout: Layout, *, transposed: bool, groups: int = 1) -> Tensor:
    """A contiguous copy of a PyTorch Conv or ConvTranspose weight, in `layout`.

    Pass the layer's own `transposed` and `groups`. The kernel is not flipped. A layout is "OIHW",
    "HWIO", "OHWI" or "HWOI". Raises ValueError for another, for a weight without 3 to 5 axes, or if
    the channels do not split into the groups.
    """
    axes = _axes(weight, layout)
    oihw = _swap_channel_axes(weight, groups) if transposed else weight
    return oihw.movedim((0, 1), axes).clone(memory_format=torch.contiguous_format)


def from_layout(weight: Tensor, layout: Layout, *, transposed: bool, groups: int = 1) -> Tensor:
    """Undo `to_layout`: a copy of the weight as the PyTorch layer stores it.

    Pass the layer's own `transposed` and `groups`. Raises ValueError as `to_layout` does.
    """
    oihw = weight.movedim(_axes(weight, layout), (0, 1))
    native = _swap_channel_axes(oihw, groups) if transposed else oihw
    return native.clone(memory_format=torch.contiguous_format)


def _swap_channel_axes(weight: Tensor, groups: int) -> Tensor:
    """(A, B / groups, ...) -> (B, A / groups, ...), by transposing within each group."""
    if groups < 1 or len(weight) % groups:
        raise ValueError(f"{len(weight)} channels do not split into {groups} groups")
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def transposed_as_conv(
    layer: nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d,
) -> nn.Sequential:
    """Zero insertion and a plain convolution that together compute what `layer` does.

    The weights are copies. Raises TypeError unless `layer` is a ConvTranspose1d, 2d or 3d.
    """
    if not isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        raise TypeError(f"expected a ConvTranspose1d, 2d or 3d, got {type(layer).__name__}")
    weight = to_layout(layer.weight.detach(), "OIHW", transposed=True, groups=layer.groups)
    conv = _PLAIN_CONVOLUTIONS[weight.dim() - 2](
        layer.in_channels,
        layer.out_channels,
        layer.kernel_size,
        dilation=layer.dilation,
        groups=layer.groups,
        bias=False,
        device="meta",
    )
    conv.weight = nn.Parameter(weight.flip(list(range(2, weight.dim()))))
    if layer.bias is not None:
        conv.bias = nn.Parameter(layer.bias.detach().clone())
    return nn.Sequential(_InsertZeros(layer), conv)


class _InsertZeros(nn.Module):
    """Spaces the input `stride` apart, inside the border that the kernel needs."""

    def __init__(self, layer: nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d) -> None:
        super().__init__()
        borders = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
        crops = [int(padding) for padding in layer.padding]
        self.axes = list(zip(layer.stride, borders, crops, layer.output_padding, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        sizes = list(x.shape[: -len(self.axes)])
        places, kept = [slice(None)] * len(sizes), [slice(None)] * len(sizes)
        for dim, (stride, border, crop, extra) in enumerate(self.axes, -len(self.axes)):
            span = (x.shape[dim] - 1) * stride + 1
            sizes.append(border + span + border + extra)
            places.append(slice(border, border + span, stride))
            kept.append(slice(crop, sizes[-1] - crop))  # a transposed layer's padding crops
        spaced = x.new_zeros(sizes)
        spaced[tuple(places)] = x
        return spaced[tuple(kept)]


def _axes(weight: Tensor, layout: str) -> tuple[int, int]:
    if layout not in _O_AND_I_AXES:
        raise ValueError(f"a layout is one of {', '.join(_O_AND_I_AXES)}, not {layout!r}")
    if weight.dim() - 2 not in _PLAIN_CONVOLUTIONS:
        raise ValueError(f"a convolution's weight has 3 to 5 axes, not {tuple(weight.shape)}")
    return _O_AND_I_AXES[layout]
