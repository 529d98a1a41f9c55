"""Keep a number in the graph where Python would take it out, as `len`, `int` and `min` do.

Python's own functions insist on plain numbers. So for the length of one run, a module that calls
them on a traced number finds stand-ins under their names, which return a traced number.
"""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .numbers import Numbers

Namespace = dict[str, Any]
_SYMBOLS = (torch.SymInt, torch.SymFloat)
_ROUNDING = ("ceil", "floor", "trunc")
_TESTS = ("isnan", "isinf", "isfinite")
_MATHS = (*_ROUNDING, *_TESTS, "sqrt", "exp", "log", "log2", "log10", "tanh", "sin", "cos")
NAMES = {"int", "float", "len", "min", "max", "round", *_MATHS}


class _Module:
    """A module with some of its functions replaced."""

    def __init__(self, module: ModuleType, functions: dict[str, Any]) -> None:
        vars(self).update(functions, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_module"], name)


def _number_type(kind: type, numbers: Numbers) -> type:
    dtype, symbolic = (
        (torch.int64, torch.sym_int) if kind is int else (torch.float64, torch.sym_float)
    )

    class Like(type):
        def __call__(cls, *args: Any, **named: Any) -> Any:
            if len(args) == 1 and numbers.is_live(args[0]):
                return numbers.number(args[0], dtype)
            if len(args) == 1 and isinstance(args[0], _SYMBOLS):
                numbers.count += 1
                return symbolic(args[0])
            return kind(*args, **named)

        def __instancecheck__(cls, value: Any) -> bool:
            if numbers.is_number(value):
                return bool(value.dtype == dtype)
            return isinstance(value, (kind, _SYMBOLS[kind is float]))

        def __eq__(cls, other: object) -> bool:
            return other is kind or other is cls

        def __hash__(cls) -> int:
            return hash(kind)

    return Like(kind.__name__, (kind,), {"dtype": np.dtype(kind)})  # for `array.astype(int)`


def _length(numbers: Numbers, value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.dim():
        return len(value)
    size: Any = value.size(0)
    if numbers.is_live(size):
        return numbers.number(size)
    numbers.count += isinstance(size, torch.SymInt)
    return size if isinstance(size, torch.SymInt) else int(size)


def _extreme(numbers: Numbers, name: str, *args: Any, **named: Any) -> Any:
    values = args[0] if len(args) == 1 and type(args[0]) in (tuple, list, torch.Size) else args
    live = [numbers.is_live(one) and not one.dim() for one in values]
    plain = [
        type(one) in (int, float) or (torch.is_tensor(one) and not one.dim()) for one in values
    ]
    if named or len(values) < 2 or not any(live) or not all(plain):
        return getattr(builtins, name)(*args, **named)
    tensors = [one for one in values if isinstance(one, Tensor)]
    floats = [one.dtype for one in tensors if one.is_floating_point()]
    floats += [torch.float64] * any(type(one) is float for one in values)
    dtype = floats[0] if floats else torch.int64

    def better(best: Tensor, other: Tensor) -> Tensor:
        # Python keeps the earlier value unless the later one beats it, and NaN beats nothing.
        return torch.where(other < best if name == "min" else other > best, other, best)

    cast = [v.to(dtype) if torch.is_tensor(v) else torch.tensor(v, dtype=dtype) for v in values]
    best = functools.reduce(better, cast)
    return numbers.number(best) if any(map(numbers.is_number, tensors)) else best


def _round(numbers: Numbers, *args: Any, **named: Any) -> Any:
    if not args or not numbers.is_live(args[0]):
        return round(*args, **named)
    number, (digits, *_) = (
        numbers.number(args[0], torch.float64),
        [*args[1:], *named.values(), None],
    )
    if digits is None:
        return numbers.number(number.round(), torch.int64)
    return numbers.number((number * 10.0**digits).round() / 10.0**digits)


def _maths(numbers: Numbers, module: ModuleType, name: str, *args: Any, **named: Any) -> Any:
    value: Any = args[0] if len(args) == 1 and not named else None
    if isinstance(value, _SYMBOLS) and name in (*_ROUNDING, "sqrt"):
        return value**0.5 if name == "sqrt" else getattr(math, name)(value)
    if not numbers.is_live(value) or (module is np and value.dim()):
        return getattr(module, name)(*args, **named)
    result = getattr(torch, name)(numbers.number(value, torch.float64))
    if name in _TESTS:
        return bool(result)
    return numbers.number(result, torch.int64 if module is math and name in _ROUNDING else None)


@contextlib.contextmanager
def standing_in(namespaces: Iterable[Namespace], numbers: Numbers) -> Iterator[None]:
    """Inside this block, the modules whose globals are `namespaces` call the stand-ins."""
    hiding: dict[str, Callable[..., Any]] = {
        "int": _number_type(int, numbers),
        "float": _number_type(float, numbers),
        "len": functools.partial(_length, numbers),
        "min": functools.partial(_extreme, numbers, "min"),
        "max": functools.partial(_extreme, numbers, "max"),
        "round": functools.partial(_round, numbers),
    }
    replacing: dict[int, Any] = {}
    for module in (math, np):
        functions = {name: functools.partial(_maths, numbers, module, name) for name in _MATHS}
        replacing |= {id(getattr(module, name)): one for name, one in functions.items()}
        replacing[id(module)] = _Module(module, functions)
    with contextlib.ExitStack() as undo:
        for namespace in list(namespaces):
            for name in hiding.keys() - namespace.keys():
                undo.callback(namespace.pop, name, None)
                namespace[name] = hiding[name]
            for name, value in list(namespace.items()):
                if id(value) in replacing:
                    undo.callback(namespace.__setitem__, name, value)
                    namespace[name] = replacing[id(value)]
        yield
