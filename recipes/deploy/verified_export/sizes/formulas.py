"""How each size that the legacy tracer hands to the model follows from the free axes.

That tracer knows no symbols. So each look at a shape is measured at several sizes of the input,
and the arithmetic that the model then does on it is followed exactly.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ...compare_models import Sizes

_Key = TypeVar("_Key")
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//",
    "floor_divide": "//", "mod": "%", "remainder": "%", "pow": "**", "eq": "==", "ne": "!=",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_FORMS = {
    "neg": "(-{})", "abs": "Max({0}, -{0})", "floor": "floor({})", "ceil": "ceiling({})",
    "trunc": "Trunc({})", "long": "Trunc({})", "int": "Trunc({})", "sqrt": "({} ** 0.5)",
    "float": "{}", "double": "{}", "clone": "{}", "detach": "{}",
    "minimum": "Min({}, {})", "maximum": "Max({}, {})",
}  # fmt: skip
_LONGEST, _STRIDES = (
    500,
    dict.fromkeys([*(2**n for n in range(1, 10)), *range(3, 33), 56, 80, 160, 320]),
)


def formula_after(
    name: str,
    args: Sequence[Any],
    named: Mapping[str, Any],
    formula_of: Callable[[Any], str | None],
) -> str | None:
    """The formula of an operation's result, if its operands have one and it is plain arithmetic."""
    if name == "div" and named.get("rounding_mode") == "floor":
        name = "floordiv"
    elif named:
        return None
    operands = [formula_of(one) for one in args]
    if not all(operands) or len(str(operands)) > _LONGEST:
        return None
    if name in _FORMS and len(operands) == max(_FORMS[name].count("{}"), 1):
        return _FORMS[name].format(*operands)
    if name not in _SIGNS and name[0] == "r":  # as in `8 - width`
        operands.reverse()
    sign = _SIGNS.get(name) or (_SIGNS.get(name[1:]) if name[0] in "ri" else None)
    return f"({operands[0]} {sign} {operands[1]})" if sign and len(operands) == 2 else None


def _terms(axes: Mapping[str, Any], known: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What sizes are commonly made of, the simplest first."""
    yield from axes.items()
    for (a, first), (b, second) in itertools.combinations(axes.items(), 2):
        yield f"({a} + {b})", first + second
    for name, sizes in axes.items():
        for stride in _STRIDES:
            for shift in dict.fromkeys([0, stride - 1, *range(stride)]):
                shifted = f"({name} + {shift})" if shift else name
                yield f"({shifted} // {stride})", (sizes + shift) // stride
    factors = {**axes, **known}
    for (a, first), (b, second) in itertools.combinations_with_replacement(factors.items(), 2):
        yield f"({a} * {b})", first * second


def _fitted(values: Any, axes: Mapping[str, Any], known: Mapping[str, Any]) -> str | None:
    """A multiple of one term, plus a number, that gives every one of `values`."""
    low, high = values.argmin(), values.argmax()
    if low == high:
        # A branch may let an axis have one size only.
        return next(
            (name for name, sizes in axes.items() if (sizes == values).all()), str(values[0])
        )
    fits = []
    for term, sizes in _terms(axes, known):
        if sizes[high] == sizes[low]:
            continue
        times = (values[high] - values[low]) // (sizes[high] - sizes[low])
        plus = values[low] - times * sizes[low]
        # A line through two points fits anything.
        if (times * sizes + plus == values).all() and (len(set(values)) > 2 or not plus):
            term = term if times == 1 else f"({times} * {term})"
            if not plus or term in axes:
                return f"({term} + {plus})" if plus else term
            fits.append(f"({term} + {plus})")
    return fits[0] if fits else None


def fit_formulas(
    runs: Sequence[tuple[Sizes, Mapping[_Key, Sequence[int]]]],
) -> dict[_Key, list[str | None]]:
    """For each look at a shape in the first of `runs`, the formula of each of its sizes."""
    formulas: dict[_Key, list[str | None]] = {}
    found: dict[Any, str | None] = {}
    known: dict[Any, dict[str, Any]] = {}
    for key, shape in runs[0][1].items():
        met = tuple(i for i, (_, reads) in enumerate(runs) if len(reads.get(key, ())) == len(shape))
        axes = {name: np.array([runs[i][0][name] for i in met]) for name in runs[0][0]}
        formulas[key] = []
        for column in zip(*(runs[i][1][key] for i in met), strict=True):
            if (met, column) not in found:
                values, earlier = np.array(column), known.setdefault(met, {})
                found[met, column] = formula = _fitted(values, axes, earlier)
                if formula and not formula.isdecimal():
                    earlier[formula] = values
            formulas[key].append(found[met, column])
    return formulas
