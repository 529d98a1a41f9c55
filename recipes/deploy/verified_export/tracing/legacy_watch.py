"""What the legacy exporter does not record: where its trace left the graph for Python.

Under its tracer a size is a tensor, so a branch on a size and a branch on a value both end in
`bool(tensor)`. Following where each tensor came from tells them apart.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compare_models import Place, Sizes, current_place, tensors_in

_ONLY_THE_SHAPE = {"size", "shape", "numel", "zeros_like", "ones_like", "new_zeros", "new_ones"}
_DECISIONS = {"bool", "is_nonzero", "equal", "allclose"}
_CONVERSIONS = {"item", "int", "float", "index", "tolist", "numpy", "array"}
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "floor_divide": "//", "mod": "%",
    "remainder": "%", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


def _name_of(func: Any) -> str:
    is_property = getattr(func, "__name__", "") == "__get__"
    return str(getattr(func.__self__ if is_property else func, "__name__", "")).strip("_")


def _is_check(place: Place) -> bool:
    raises = place.code().startswith("if ") and place.code(below=1).startswith("raise ")
    return raises or place.code().startswith(("assert", "torch._assert", "torch._check"))


def is_branch(place: Place) -> bool:
    return bool(re.search(r"\b(if|elif|while)\b", place.code())) and not _is_check(place)


class LegacyWatch(TorchFunctionMode):
    def __init__(
        self,
        tensors: Sequence[Tensor],
        axes: Sequence[dict[int, str]],
        sizes: Sizes,
        report: Callable[[str, Place | None], object],
    ) -> None:
        super().__init__()
        self.decisions: list[Place] = []
        """Branches on the inputs' values."""
        self.conversions: list[Place] = []
        """Other places where those values became Python or NumPy ones."""
        self._from_values = {id(tensor): tensor for tensor in tensors}
        self._formulas: dict[int, tuple[Tensor, str]] = {}
        self._sizes, self._report = sizes, report
        self._positions = {axis: name for named in axes for axis, name in named.items()}

    def _guess_formula(self, axis: int, size: Tensor) -> None:
        """A size is probably a named axis, or one divided by a stride. Probes test the guess."""
        value, likely = int(size), self._positions.get(axis)
        equal = [name for name, known in self._sizes.items() if known == value]
        if equal:
            self._formulas[id(size)] = size, likely if likely in equal else equal[0]
        elif likely and value and self._sizes[likely] % value == 0:
            stride = self._sizes[likely] // value
            self._formulas[id(size)] = size, f"(({likely} + {stride - 1}) // {stride})"

    def _formula(self, value: Any) -> str | None:
        if isinstance(value, int | float):
            return repr(value)
        return self._formulas[id(value)][1] if id(value) in self._formulas else None

    def _follow_sizes(self, name: str, args: Any, result: Any) -> None:
        if name in ("size", "shape"):
            is_one = isinstance(result, Tensor) and len(args) > 1
            for axis, size in (
                [(args[1] % args[0].dim(), result)] if is_one else enumerate(tensors_in(result))
            ):
                self._guess_formula(axis, size)
        elif name in _OPERATORS or name[1:] in _OPERATORS:  # also __radd__ and __iadd__
            operands = [self._formula(arg) for arg in args]
            if name not in _OPERATORS and name[0] == "r":
                operands.reverse()
            self._formulas.pop(id(result), None)
            if len(operands) == 2 and all(operands) and len(str(operands)) < 500:
                sign = _OPERATORS.get(name) or _OPERATORS[name[1:]]
                self._formulas[id(result)] = result, f"({operands[0]} {sign} {operands[1]})"
        elif name == "bool" and (formula := self._formula(args[0])):
            is_number = args[0].dtype.itemsize > 1
            self._report(f"{formula} != 0" if is_number else formula[1:-1], current_place())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), _name_of(func)
        operands = tensors_in([args, kwargs])
        if name in _ONLY_THE_SHAPE or not any(id(t) in self._from_values for t in operands):
            self._follow_sizes(name, args, result)
        elif outputs := tensors_in(args[0] if name == "setitem" else result):
            self._from_values.update((id(tensor), tensor) for tensor in outputs)
        elif name in _DECISIONS | _CONVERSIONS and (at := current_place()) and not _is_check(at):
            decides = name in _DECISIONS or is_branch(at)
            (self.decisions if decides else self.conversions).append(at)
        return result
