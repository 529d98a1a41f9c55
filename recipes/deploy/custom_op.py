"""A new operator that both exporters translate to ONNX: integer requantisation, bit for bit.

    torch.onnx.export(model, (x,), "model.onnx", custom_translation_table=TRANSLATIONS)
    torch.onnx.export(model, (x,), "model.onnx", dynamo=False)

For an operator of your own, replace the kernel, the fake kernel and `_in_onnx`.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18
from torch import Tensor, nn

__all__ = ["TRANSLATIONS", "Requantize"]

# Operator names are global to a process. This one differs between two copies of the file.
_NAMESPACE = re.sub(r"\W", "_", __name__)


@torch.library.custom_op(f"{_NAMESPACE}::requantize", mutates_args=())
def _requantize(x: Tensor, multiplier: Tensor, shift: Tensor, zero_point: Tensor) -> Tensor:
    half = (1 << shift) >> 1
    scaled = (x.long() * multiplier + half) >> shift
    return (scaled + zero_point).clamp(-128, 127).to(torch.int8)


@_requantize.register_fake
def _fake(x: Tensor, multiplier: Tensor, shift: Tensor, zero_point: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.int8)


def _in_onnx(node: Callable[..., Any], x: Any, multiplier: Any, shift: Any, zero_point: Any) -> Any:
    """The kernel in standard operators. `node(type, *inputs, **integer_attributes)` adds one."""
    two = node("Constant", value_int=2)
    divisor = node("Pow", two, shift)  # BitShift takes no signed numbers
    product = node("Mul", node("Cast", x, to=TensorProto.INT64), multiplier)
    rounded = node("Add", product, node("Div", divisor, two))
    # Div rounds towards zero and >> rounds down, so take the remainder off first.
    scaled = node("Div", node("Sub", rounded, node("Mod", rounded, divisor)), divisor)
    # ONNX Runtime's int64 Clip goes wrong beyond 2**31. A float holds all that survives exactly.
    bounds = [node("Constant", value_int=n) for n in (-128, 127)]
    integers = [node("Add", scaled, zero_point), *bounds]
    clipped = node("Clip", *(node("Cast", n, to=TensorProto.FLOAT) for n in integers))
    return node("Cast", clipped, to=TensorProto.INT8)


def _for_default(x: Any, multiplier: Any, shift: Any, zero_point: Any) -> Any:
    def node(kind: str, *inputs: Any, **attributes: int) -> Any:
        return getattr(opset18, kind)(*inputs, **attributes)

    return _in_onnx(node, x, multiplier, shift, zero_point)


def _for_legacy(graph: Any, *arguments: Any) -> Any:
    def node(kind: str, *inputs: Any, **attributes: int) -> Any:
        if kind == "Constant":
            return graph.op(kind, value_t=torch.tensor(attributes["value_int"]))
        return graph.op(kind, *inputs, **{f"{name}_i": n for name, n in attributes.items()})

    return _in_onnx(node, *arguments).setType(arguments[0].type().with_dtype(torch.int8))


TRANSLATIONS: dict[Any, Any] = {getattr(torch.ops, _NAMESPACE).requantize.default: _for_default}
"""For the default exporter's `custom_translation_table`."""
torch.onnx.register_custom_op_symbolic(f"{_NAMESPACE}::requantize", _for_legacy, 13)  # type: ignore[attr-defined]


class Requantize(nn.Module):
    """int32 to int8: `clamp(round(x * scale) + zero_point)`, with halves rounded up.

    `scale` is one number, or one for each channel on axis 1. It is kept as a 31-bit multiplier
    and a right shift. They are buffers, so they reach the state dict and the ONNX file.

    `x` is (batch, channels, ...), and raises TypeError unless it is int32. Raises ValueError for
    another shape, a scale outside 2**-32 to 2**31, or a zero point outside int8.
    """

    multiplier: Tensor
    shift: Tensor
    zero_point: Tensor

    def __init__(self, scale: float | Sequence[float] | Tensor, *, zero_point: int = 0) -> None:
        super().__init__()
        scales = torch.atleast_1d(torch.as_tensor(scale, dtype=torch.float64)).detach()
        if scales.dim() != 1 or not scales.numel():
            raise ValueError(f"scale is one number or one per channel, not {tuple(scales.shape)}")
        if not ((scales >= 2**-32) & (scales < 2**31)).all():
            raise ValueError(f"each scale must be from 2**-32 to below 2**31: {scales.tolist()}")
        if not isinstance(zero_point, int) or not -128 <= zero_point <= 127:
            raise ValueError(f"zero_point must be an integer from -128 to 127, not {zero_point}")
        mantissa, exponent = torch.frexp(scales)
        multiplier = (mantissa * 2**31).round().clamp(max=2**31 - 1)
        self.register_buffer("multiplier", multiplier.long())
        self.register_buffer("shift", 31 - exponent.long())
        self.register_buffer("zero_point", torch.tensor(zero_point, device=scales.device))

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.int32:
            raise TypeError(f"Requantize takes an int32 accumulator, not {x.dtype}")
        channels = self.multiplier.shape[0]
        if x.dim() < 2 or not (torch.onnx.is_in_onnx_export() or channels in (1, x.shape[1])):
            raise ValueError(f"expected shape (batch, {channels}, ...), not {tuple(x.shape)}")
        per_channel = (-1,) + (1,) * (x.dim() - 2)
        multiplier, shift = self.multiplier.view(per_channel), self.shift.view(per_channel)
        result: Tensor = _requantize(x, multiplier, shift, self.zero_point)
        return result
