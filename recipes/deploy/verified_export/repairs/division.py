"""Division that rounds, and remainders.

The exporters divide integers as float32, which holds 24 bits, and floor a quotient of floats that
has already been rounded. Here both start from the exact remainder, as torch does.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .onnx_functions import OnnxFunction
from .operands import common_type, is_integer, is_legacy_trace, promoted

_truncated = OnnxFunction(
    "TruncatedQuotient (a, b) => (quotient) { quotient = Div(a, b) }",
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
)


def _truncating_division(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The quotient rounded towards zero, and what is left."""
    if a.is_floating_point():
        left = torch.fmod(a, b)
        return torch.where(b == 0, a / b, ((a - left) / b).round()), left
    quotient = _truncated(a, b, dtype=a.dtype, shape=(a + b).shape)
    return quotient, a - quotient * b


def _overshoots(left: Tensor, b: Tensor) -> Tensor:
    return ((left < 0) & (b > 0)) | ((left > 0) & (b < 0))


def _is_size_arithmetic(a: Any, b: Any) -> bool:
    """To the legacy exporter `x.shape[1] // 2` is a division of tensors, which it gets right."""
    return is_legacy_trace() and all(
        (one.dim() == 0 and one.dtype == torch.int64 and _is_not_negative(one))
        if isinstance(one, Tensor)
        else isinstance(one, int) and one >= 0
        for one in (a, b)
    )


def _is_not_negative(number: Tensor) -> bool:
    # Read behind the back of any other mode, which would take this for a branch of the model's.
    with torch._C.DisableTorchFunction():
        return bool(number >= 0)


def floored(input: Any, other: Any) -> Tensor:
    a, b = promoted(input, other)
    quotient, left = _truncating_division(a, b)
    return quotient - _overshoots(left, b).to(a.dtype)


def _is_left_alone(input: Any, other: Any) -> bool:
    """Whether the stock export of `//` and `%` is exact already."""
    if common_type(input, other).is_floating_point:
        return isinstance(other, int | float) and math.frexp(other)[0] == 0.5  # a power of two
    return _is_size_arithmetic(input, other) if is_legacy_trace() else isinstance(input, Tensor)


def _floor_divide(input: Any, other: Any) -> Tensor | None:
    return None if _is_left_alone(input, other) else floored(input, other)


def _remainder(input: Any, other: Any) -> Tensor | None:
    if _is_left_alone(input, other):
        return None
    a, b = promoted(input, other)
    left = _truncating_division(a, b)[1]
    return torch.where(_overshoots(left, b), left + b, left)


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor | None:
    if rounding_mode is None or _is_size_arithmetic(input, other):
        return None
    if not is_integer(common_type(input, other)):
        return _floor_divide(input, other) if rounding_mode == "floor" else None
    if rounding_mode == "floor":
        return floored(input, other)
    return _truncating_division(*promoted(input, other))[0]


REWRITES: Rewrites = {
    "div": _div,
    "divide": _div,
    "floor_divide": _floor_divide,
    "__rfloordiv__": lambda divisor, dividend: _floor_divide(dividend, divisor),
    "remainder": _remainder,
    "__rmod__": lambda divisor, dividend: _remainder(dividend, divisor),
}
