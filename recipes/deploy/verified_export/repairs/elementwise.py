"""Functions that the exporters lack, or write so that they overflow or lose small values."""

import math
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites, on_real_numbers
from .operands import as_float, promoted


def _floats(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    a, b = promoted(first, second)
    return as_float(a), as_float(b)


def _has_sign(x: Tensor) -> Tensor:
    """True of -0.0 as well."""
    return (x < 0) | (1 / x < 0)


def _log1p(input: Tensor) -> Tensor:
    """Kahan's form: the factor cancels the rounding of 1 + x."""
    x = as_float(input)
    rounded = 1 + x
    corrected = torch.where(rounded == 1, x, rounded.log() * (x / (rounded - 1)))
    return torch.where(x < 1, corrected, rounded.log())


def _expm1(input: Tensor) -> Tensor:
    x = as_float(input)
    grown = x.exp()
    corrected = torch.where(grown == 1, x, (grown - 1) * (x / grown.log()))
    return torch.where(x.abs() < 1, corrected, grown - 1)


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    a, b = _floats(input, other)
    gap = (a - b).abs().masked_fill(a == b, 0)  # equal infinities have no difference
    return torch.where(a > b, a, b) + _log1p((-gap).exp())


def _log_sigmoid(input: Tensor) -> Tensor:
    return input.masked_fill(input > 0, 0) - _log1p((-input.abs()).exp())


def hypot(input: Tensor, other: Tensor) -> Tensor:
    a, b = (side.abs() for side in _floats(input, other))
    longer, shorter = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = (shorter / longer).masked_fill(a == b, 1)
    length = longer * (1 + ratio * ratio).sqrt()
    return length.masked_fill((a == math.inf) | (b == math.inf), math.inf)


def _copysign(input: Tensor, other: Tensor | float) -> Tensor:
    a, b = _floats(input, other)
    return a.abs() * (1 - 2 * _has_sign(b).to(a.dtype))


def atan2(input: Tensor, other: Tensor) -> Tensor:
    y, x = _floats(input, other)
    slope = (y / x).abs().masked_fill(y.abs() == x.abs(), 1).masked_fill((y == 0) & (x == 0), 0)
    acute = slope.atan()
    return _copysign(torch.where(_has_sign(x), math.pi - acute, acute), y)


def _fmax(input: Tensor, other: Tensor) -> Tensor:
    a, b = promoted(input, other)
    return torch.where((a > b) | (b != b), a, b)


def _fmin(input: Tensor, other: Tensor) -> Tensor:
    a, b = promoted(input, other)
    return torch.where((a < b) | (b != b), a, b)


REWRITES: Rewrites = on_real_numbers(
    {
        "log1p": _log1p,
        "special_log1p": _log1p,
        "expm1": _expm1,
        "special_expm1": _expm1,
        "logaddexp": _logaddexp,
        "log_sigmoid": _log_sigmoid,
        "fmax": _fmax,
        "fmin": _fmin,
        "hypot": hypot,
        "copysign": _copysign,
        "atan2": atan2,
        "arctan2": atan2,
    }
)
