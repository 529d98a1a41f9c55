"""Layers that compute TensorFlow's SAME padding in Python, as timm's `Conv2dSame` does.

With a dynamic height and width their formula grows with each strided layer, until the default
exporter stalls. They are recognised by what they do to small inputs, not by their names.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...same_padding import same_padding
from .calls import Used, operator_name

_LAYERS = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)
_ARGUMENTS = {
    "pad": ("input", "pad", "mode", "value"),
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "max_pool2d": ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "avg_pool2d": (
        *("input", "kernel_size", "stride", "padding"),
        *("ceil_mode", "count_include_pad", "divisor_override"),
    ),
}


def _pair(value: Any) -> list[int]:
    return (list(value) * 2)[:2] if isinstance(value, list | tuple) else [value, value]


@dataclass(frozen=True)
class _Window:
    """One call of a convolution or a pool."""

    name: str
    arguments: dict[str, Any]

    @property
    def axes(self) -> list[tuple[int, int, int]]:
        """Kernel, stride and dilation, for the rows and for the columns."""
        given = self.arguments
        is_conv = self.name == "conv2d"
        kernel = list(given["weight"].shape[2:]) if is_conv else _pair(given["kernel_size"])
        stride = _pair(given.get("stride") or (1 if is_conv else kernel))
        return list(zip(kernel, stride, _pair(given.get("dilation", 1)), strict=True))

    def padding(self, x: Tensor) -> list[int]:
        rows, columns = (same_padding(n, *a) for n, a in zip(x.shape[2:], self.axes, strict=True))
        return [*columns, *rows]


class _Watch(TorchFunctionMode):
    """Follows one input through a layer that should only pad it and slide one window over it."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.followed, self.padding, self.fill, self.is_plain = [x], [0] * 4, 0.0, True
        self.window: _Window | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        result = func(*args, **kwargs)
        given = dict(zip(_ARGUMENTS.get(name, ()), args, strict=False)) | kwargs
        if self.window is None and name in _ARGUMENTS and given["input"] is self.followed[-1]:
            if name == "pad":
                self.is_plain &= len(self.followed) == 1 and given.get("mode") in (None, "constant")
                self.padding, self.fill = list(given["pad"]), given.get("value") or 0.0
            else:
                self.is_plain &= _pair(given.get("padding", 0)) == [0, 0]
                self.window = _Window(name, given)
            self.followed.append(result)
        elif name not in ("size", "dim") and not isinstance(result, torch.Size):
            used = [*args, *kwargs.values()]
            self.is_plain &= not any(one is seen for one in used for seen in self.followed)
        return result


def _watched(forward: Callable[..., Any], layer: Any, height: int, width: int) -> _Watch:
    weight = getattr(layer, "weight", torch.empty(0))
    watch = _Watch(
        torch.zeros(1, getattr(layer, "in_channels", 1), height, width, dtype=weight.dtype)
    )
    with watch:
        watch.is_plain = forward(watch.followed[0]) is watch.followed[-1] and watch.is_plain
    return watch


def _fill_if_same(layer: Any) -> float | None:
    """What the layer pads with, if it pads as SAME does at each remainder of its stride."""
    fills = {0.0: 0}
    try:
        layer = copy.deepcopy(layer)
        for size in range(1, 2 * max(_pair(layer.stride)) + 2):
            with torch.no_grad():
                watch = _watched(layer.forward, layer, size, size + 1)
            window = watch.window
            if not (
                window and watch.is_plain and window.padding(watch.followed[0]) == watch.padding
            ):
                return None
            fills[watch.fill] = max(fills.get(watch.fill, 0), *watch.padding)
    except Exception:  # it needs other arguments or other sizes, so it is another kind of layer
        return None
    return max(fills, key=fills.__getitem__)


def _slide(window: _Window, x: Tensor, fill: float) -> Tensor:
    given = window.arguments
    kernel, strides, dilation = (list(one) for one in zip(*window.axes, strict=True))
    operator, implied_fill, attributes = {
        "conv2d": ("Conv", 0.0, {"group": given.get("groups", 1)}),
        "max_pool2d": ("MaxPool", -torch.inf, {}),
        "avg_pool2d": ("AveragePool", 0.0, {"count_include_pad": 1}),
    }[window.name]
    # ONNX Runtime refuses auto_pad with dilation, and crops where the stride skips inputs.
    fits = dilation == [1, 1] and all(k >= s for k, s in zip(kernel, strides, strict=True))
    if not fits or fill != implied_fill or given.get("divisor_override"):
        padded = F.pad(x, window.padding(x), value=fill)
        return getattr(F, window.name)(**given | {"input": padded})  # type: ignore[no-any-return]
    weights = [given[name] for name in ("weight", "bias") if given.get(name) is not None]
    sizes = [(n - 1) // step + 1 for n, step in zip(x.shape[2:], strides, strict=True)]
    return torch.onnx.ops.symbolic(
        operator,
        [x, *weights],
        {"auto_pad": "SAME_UPPER", "kernel_shape": kernel, "strides": strides, **attributes},
        dtype=x.dtype,
        shape=[x.shape[0], weights[0].shape[0] if weights else x.shape[1], *sizes],
    )


def _forward(layer: nn.Module, fill: float, used: Used, x: Tensor) -> Any:
    stock = functools.partial(type(layer).forward, layer)
    if x.dim() != 4 or all(type(size) is int for size in x.shape[2:]):
        return stock(x)
    used()
    # A run on a stand-in gives the window's arguments, such as a weight that is standardised first.
    window = _watched(stock, layer, 2, 2).window
    assert window is not None, "the layer slid a window at every size that was tried"
    return _slide(window, x, fill)


def leave_padding_to_the_runtime(model: nn.Module, used: Used) -> nn.Module:
    stock = [kind.forward for kind in _LAYERS]
    for layer in model.modules():
        is_custom = isinstance(layer, _LAYERS) and type(layer).forward not in stock
        if (
            is_custom
            and "forward" not in vars(layer)
            and (fill := _fill_if_same(layer)) is not None
        ):
            layer.forward = functools.partial(_forward, layer, fill, used)
    return model
