"""Running maxima, minima, products and log-sum-exps, in a loop that doubles its reach each turn."""

import functools
from typing import Any

import torch
from torch import Tensor

from .calls import Rewrites
from .onnx_functions import OnnxFunction
from .operands import swap_last

_SCAN = """{name} (x) => (result) {{
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    most_steps = Constant<value_int = 64>()
    first = Constant<value_ints = [0]>()
    shape = Shape(x)
    length = Shape<start = -1>(x)
    size = Squeeze(length, first)
    places = Range(zero, size, one)
    start = {start}
    any_pairs = Greater(size, one)
    result, last_reach = Loop(most_steps, any_pairs, start, one) <body = step (
        int64 turn, bool going, own, int64 reach
    ) => (bool still_going, next, int64 next_reach) {{
        earlier = Sub(places, reach)
        other = Gather<axis = -1>(own, earlier)
        {join}
        is_complete = Less(earlier, zero)
        next = Where(is_complete, own, joined)
        next_reach = Add(reach, reach)
        still_going = Less(next_reach, size)
    }}>
}}"""
_JOIN_PLACES = """
        own_value = GatherElements<axis = -1>(x, own)
        other_value = GatherElements<axis = -1>(x, other)
        wins = {wins}(own_value, other_value)
        is_number = Equal(own_value, own_value)
        is_nan = Not(is_number)
        stays = Or(wins, is_nan)
        joined = Where(stays, own, other)"""
_JOIN_LOGARITHMS = """
        high = Max(own, other)
        low = Min(own, other)
        gap = Sub(low, high)
        are_equal = Equal(own, other)
        no_gap = CastLike(zero, x)
        finite_gap = Where(are_equal, no_gap, gap)
        ratio = Exp(finite_gap)
        unit = CastLike(one, x)
        total = Add(unit, ratio)
        extra = Log(total)
        joined = Add(high, extra)"""


def _place_of_best(name: str, wins: str, scan: Any) -> OnnxFunction:
    join = _JOIN_PLACES.format(wins=wins)
    text = _SCAN.format(name=name, start="Expand(places, shape)", join=join)
    return OnnxFunction(text, lambda x: scan(x, -1).indices)


_PLACES = {
    "cummax": _place_of_best("RunningArgMax", "GreaterOrEqual", torch.cummax),
    "cummin": _place_of_best("RunningArgMin", "LessOrEqual", torch.cummin),
}
_running_product = OnnxFunction(
    _SCAN.format(name="RunningProduct", start="Identity(x)", join="joined = Mul(own, other)"),
    lambda x: x.cumprod(-1, dtype=x.dtype),
)
_running_log_sum = OnnxFunction(
    _SCAN.format(name="RunningLogSumExp", start="Identity(x)", join=_JOIN_LOGARITHMS),
    lambda x: x.logcumsumexp(-1),
)


def _running_best(name: str, input: Tensor, dim: int) -> Any:
    if input.dim() == 0:
        return None
    rows = swap_last(input.int() if input.dtype == torch.bool else input, dim)
    places = swap_last(_PLACES[name](rows, dtype=torch.int64, shape=rows.shape), dim)
    return getattr(torch.return_types, name)((input.gather(dim, places), places))


def _scanned(scan: OnnxFunction, x: Tensor, dim: int) -> Tensor | None:
    if x.dim() == 0 or x.is_complex():
        return None
    rows = swap_last(x, dim)
    return swap_last(scan(rows, dtype=x.dtype, shape=rows.shape), dim)


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor | None:
    widened = input.dtype if input.is_floating_point() or input.is_complex() else torch.int64
    return _scanned(_running_product, input.to(dtype or widened), dim)


REWRITES: Rewrites = {
    "cummax": functools.partial(_running_best, "cummax"),
    "cummin": functools.partial(_running_best, "cummin"),
    "cumprod": _cumprod,
    "logcumsumexp": lambda input, dim: _scanned(_running_log_sum, input, dim),
}
