"""`searchsorted` and `bucketize`, as the same bisection that torch runs."""

import torch
from torch import Tensor

from .calls import Rewrites
from .onnx_functions import OnnxFunction
from .operands import promoted

_BISECTION = """{name} (bounds, values) => (found) {{
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    most_steps = Constant<value_int = 64>()
    first = Constant<value_ints = [0]>()
    length = Shape<start = -1>(bounds)
    size = Squeeze(length, first)
    final = Sub(size, one)
    shape = Shape(values)
    starts = Expand(zero, shape)
    ends = Expand(size, shape)
    any_bounds = Greater(size, zero)
    found, last_ends, last_span = Loop(most_steps, any_bounds, starts, ends, size) <body = step (
        int64 turn, bool going, int64[] start, int64[] end, int64 span
    ) => (bool still_going, int64[] next_start, int64[] next_end, int64 next_span) {{
        total = Add(start, end)
        middle = Div(total, two)
        inside = Min(middle, final)
        bound = GatherElements<axis = -1>(bounds, inside)
        is_past = {is_past}(bound, values)
        is_closed = Equal(start, end)
        goes_down = Or(is_past, is_closed)
        after = Add(middle, one)
        next_start = Where(goes_down, start, after)
        next_end = Where(goes_down, middle, end)
        next_span = Div(span, two)
        still_going = Greater(next_span, zero)
    }}>
}}"""
_search_left = OnnxFunction(
    _BISECTION.format(name="SearchLeft", is_past="GreaterOrEqual"), torch.searchsorted
)
_search_right = OnnxFunction(
    _BISECTION.format(name="SearchRight", is_past="Greater"),
    lambda bounds, values: torch.searchsorted(bounds, values, right=True),
)


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    bounds, values = promoted(sorted_sequence, input)
    if sorter is not None:
        bounds = bounds.gather(-1, sorter)
    rows = values.reshape(-1) if bounds.dim() == 1 else values
    search = _search_right if right or side == "right" else _search_left
    found = search(bounds, rows, dtype=torch.int64, shape=rows.shape).reshape(values.shape)
    return found.int() if out_int32 else found


def _bucketize(
    input: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


REWRITES: Rewrites = {"searchsorted": searchsorted, "bucketize": _bucketize}
