"""Tensors that stand in for Python's numbers, and compute as those would."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...compare_models import map_tensors, tensors_in
from .origins import Origin, Origins, operands_in
from .untraced import shape_of

_NOT_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "add_": torch.add, "sub_": torch.sub, "mul_": torch.mul, "div_": torch.div,
    "__idiv__": torch.div, "floor_divide_": torch.floor_divide, "__ifloordiv__": torch.floor_divide,
    "remainder_": torch.remainder, "__imod__": torch.remainder, "pow_": torch.pow,
    "__ipow__": torch.pow,
}  # fmt: skip
_MAKES_A_TENSOR = ("tensor", "as_tensor", "new_tensor")


class Numbers:
    def __init__(self, origins: Origins) -> None:
        self._origins, self.count = origins, 0

    def is_live(self, value: Any) -> bool:
        """Whether `value` is a tensor of one element that depends on the input."""
        return bool(self._origins.of(value)) and set(shape_of(value)) <= {1}

    def is_number(self, value: Any) -> bool:
        return bool((origin := self._origins.of(value)) and origin.is_number)

    def number(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The one element of `tensor`, to stand in for a number."""
        origin = self._origins.of(tensor) or Origin()
        self.count += 1
        dtype = dtype or (torch.float64 if tensor.is_floating_point() else torch.int64)
        is_cut = tensor.is_floating_point() and not dtype.is_floating_point
        number = (tensor.reshape(()) if tensor.dim() else tensor).to(dtype, copy=True)
        self._origins[number] = replace(
            origin,
            is_number=True,
            formula=origin.formula and (f"Trunc({origin.formula})" if is_cut else origin.formula),
            symbol=origin.symbol if dtype == torch.int64 else None,
            choices=2 if tensor.dtype == torch.bool else origin.choices,
            counted=frozenset(),
        )
        return number

    def is_arithmetic(self, name: str, args: Any) -> bool:
        """Whether Python alone would do this operation, if there were no stand-ins."""
        # Under the legacy tracer, every size is a tensor.
        sizes = (torch.int64,) * torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        plain = (self.is_number(t) or (t.dtype in sizes and not t.dim()) for t in operands_in(args))
        makes = name in _MAKES_A_TENSOR or not any(isinstance(one, Tensor) for one in args[:1])
        return all(plain) and not makes and name not in ("arange", "zeros", "ones", "eye")

    def call(self, name: str, func: Callable[..., Any], args: Any, named: dict[str, Any]) -> Any:
        """An operation with a stand-in among its arguments."""
        others = [one for one in operands_in([args, named]) if not self.is_number(one)]
        if name in _MAKES_A_TENSOR:
            dtype = named.get("dtype") or (args[0].dtype if name == "new_tensor" else None)
            return _gathered(args[-1], dtype)
        if self.is_arithmetic(name, args):
            if name in ("div", "rdiv", "idiv", "truediv", "rtruediv") or float in map(type, args):
                args = map_tensors(args, Tensor.double)
            func = _NOT_IN_PLACE.get(getattr(func, "__name__", "")) or func
            return func(*args, **named)
        dtype = next((one.dtype for one in others if one.is_floating_point()), torch.float32)
        is_receiver = isinstance(args[0], Tensor) and bool(others) if args else False

        def passed(one: Tensor) -> Any:
            origin = self._origins.of(one)
            if not origin or not origin.is_number:
                return one
            if one.is_floating_point():
                return one.to(dtype)
            if torch.compiler.is_exporting() and not (is_receiver and one is args[0]):
                return one.item() if origin.symbol is None else origin.symbol
            return one

        return func(*map_tensors(args, passed), **map_tensors(named, passed))


def _gathered(data: Any, dtype: torch.dtype | None) -> Tensor:
    """As `torch.tensor`, which would copy the example's numbers into a constant."""
    if dtype is None:
        zeros = map_tensors(data, lambda one: 0.0 if one.is_floating_point() else 0)
        dtype = torch.tensor(zeros).dtype
    if isinstance(data, Tensor):
        return data.to(dtype, copy=True)
    if not tensors_in(data):
        return torch.tensor(data, dtype=dtype)
    return torch.stack([_gathered(one, dtype) for one in data])
