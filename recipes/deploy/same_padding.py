"""TensorFlow's SAME padding, exported as the one ONNX attribute that means it.

    torch.onnx.export(with_auto_pad(model, timm.layers.Conv2dSame), (x,), dynamic_shapes=...)

The padding depends on the input's size. Written in Python, it hands the default exporter a formula
that grows with every strided layer. `auto_pad="SAME_UPPER"` leaves that sum to the runtime.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["SameConv2d", "same_padding", "with_auto_pad"]


def same_padding(size: int, kernel: int, stride: int, dilation: int = 1) -> tuple[int, int]:
    """The zeros before and after one axis that make its output ceil(size / stride) long.

    An odd zero goes after, as in TensorFlow.
    """
    if min(kernel, stride, dilation) < 1:
        raise ValueError(f"kernel, stride, dilation must be 1 or more: {kernel, stride, dilation}")
    reach = dilation * (kernel - 1)
    total = reach - (size - 1) % stride
    if reach < stride - 1:  # only then can it be negative; max() would freeze a traced size
        total = (total + abs(total)) // 2
    return total // 2, total - total // 2


class SameConv2d(nn.Conv2d):
    """`nn.Conv2d` with SAME zero padding at any stride. Leave `padding` at 0.

    Each side becomes ceil(size / stride) long. A call raises ValueError if `padding` or
    `padding_mode` was set.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.padding != (0, 0) or self.padding_mode != "zeros":
            given = f"padding={self.padding!r}, padding_mode={self.padding_mode!r}"
            raise ValueError(f"SameConv2d adds its own zeros, and cannot take {given}")
        if self._exports_as_auto_pad(x):
            return self._onnx_conv(x)
        axes = zip(x.shape[-2:], self.kernel_size, self.stride, self.dilation, strict=True)
        rows, columns = (same_padding(*axis) for axis in axes)
        return super().forward(F.pad(x, (*columns, *rows)))

    def _exports_as_auto_pad(self, x: Tensor) -> bool:
        default_exporter = torch.onnx.is_in_onnx_export() and torch.compiler.is_exporting()
        # ONNX Runtime refuses auto_pad with dilation, and crops where the stride skips inputs.
        covers = all(k >= s for k, s in zip(self.kernel_size, self.stride, strict=True))
        return default_exporter and x.dim() == 4 and self.dilation == (1, 1) and covers

    def _onnx_conv(self, x: Tensor) -> Tensor:
        sizes = [(n - 1) // step + 1 for n, step in zip(x.shape[2:], self.stride, strict=True)]
        return torch.onnx.ops.symbolic(
            "Conv",
            [x, self.weight] + ([] if self.bias is None else [self.bias]),
            {"auto_pad": "SAME_UPPER", "strides": list(self.stride), "group": self.groups},
            dtype=x.dtype,
            shape=[x.shape[0], self.out_channels, *sizes],
        )


def with_auto_pad(model: nn.Module, layer_type: type[nn.Conv2d]) -> nn.Module:
    """A copy of `model` in which each layer of exactly `layer_type` is a `SameConv2d`.

    `layer_type` is your library's SAME convolution. Compare the export with the original model:
    that also shows whether the layer did nothing more than pad and convolve. Raises TypeError
    unless it is a subclass of nn.Conv2d, and ValueError if the model has no such layer.
    """
    if not issubclass(layer_type, nn.Conv2d):
        raise TypeError(f"{layer_type.__name__} is not a subclass of nn.Conv2d")
    converted = copy.deepcopy(model)
    layers = [layer for layer in converted.modules() if type(layer) is layer_type]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no layer of type {layer_type.__name__}")
    for layer in layers:
        layer.__class__ = SameConv2d
    return converted
