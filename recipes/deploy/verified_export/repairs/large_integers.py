"""int64 operators that ONNX Runtime gets wrong beyond 32 bits, written with sounder ones.

Its Max, Min, Clip, Sign, ReduceMax and ReduceMin misorder values such as 2**31 and 0, whose upper
halves are equal, and its Pow goes through float64.
"""

from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .extremes import every_spelling
from .operands import as_tensor, common_type, reduced_axes


def _are_int64(first: Any, *others: Any) -> bool:
    if not isinstance(first, Tensor) or first.is_floating_point():
        return False
    given = [one for one in others if one is not None] or [first]
    return all(common_type(first, one) == torch.int64 for one in given)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor | None:
    if not _are_int64(input, min, max):
        return None
    x = as_tensor(input, torch.int64)
    for bound, is_beyond in ((min, torch.lt), (max, torch.gt)):
        if bound is not None:
            limit = as_tensor(bound, torch.int64)
            x = torch.where(is_beyond(x, limit), limit, x)
    return x


def _extreme(name: str, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor | None:
    if not _are_int64(input) or input.dim() == 0:
        return None
    for axis in reversed(reduced_axes(input, dim)):
        input = input.gather(axis, _place(name, input, axis, keepdim=True))
        input = input if keepdim else input.select(axis, 0)
    return input


def _place(name: str, input: Tensor, dim: int, keepdim: bool) -> Any:
    return getattr(input, f"arg{name}")(dim, keepdim)


def _pow(input: Any, exponent: Any) -> Tensor | None:
    if type(exponent) is not int or exponent < 2 or not _are_int64(input):
        return None
    power: Tensor = input
    for bit in f"{exponent:b}"[1:]:
        power = power * power * input if bit == "1" else power * power
    return power


def _sign(input: Tensor) -> Tensor | None:
    return (input > 0).long() - (input < 0).long() if _are_int64(input) else None


REWRITES: Rewrites = {**every_spelling(_clamp, _extreme, _place), "pow": _pow, "sign": _sign}
