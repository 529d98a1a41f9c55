"""Conditions on the sizes of named axes: evaluated, simplified and put into words."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ...compare_models import Place, Sizes

Apply = Callable[..., Any]
"""apply(operation, *operands), for the ONNX operators in `_NUMPY`, or apply("Constant", number)."""

_EVERY_SIZE_UP_TO, _LARGEST = 8192, 2**40
ALL_SIZES = np.r_[1 : _EVERY_SIZE_UP_TO + 1, 2 ** np.arange(14, 31)]

_NUMPY: dict[str, Any] = {
    "Constant": np.float64, "Add": np.add, "Sub": np.subtract, "Mul": np.multiply,
    "Div": np.divide, "Pow": np.power, "Floor": np.floor, "Max": np.maximum, "Min": np.minimum,
    "Equal": np.equal, "Less": np.less, "Not": np.logical_not, "And": np.logical_and,
    "Or": np.logical_or,
}  # fmt: skip
_ALIASES = {
    "Mult": "Mul", "PythonMod": "Mod", "IntTrueDiv": "Div", "FloatTrueDiv": "Div", "BitAnd": "And",
    "BitOr": "Or", "Invert": "Not", "Eq": "Equal", "Ne": "NotEq", "Lt": "Less", "floor": "Floor",
    "FloorToInt": "Floor", "TruncToInt": "Trunc", "CeilToInt": "ceiling", "CleanDiv": "FloorDiv",
}  # fmt: skip
_DERIVED: dict[str, Callable[..., Any]] = {
    "FloorDiv": lambda f, a, b: f("Floor", f("Div", a, b)),
    "Mod": lambda f, a, b: f("Sub", a, f("Mul", b, f("Floor", f("Div", a, b)))),
    "USub": lambda f, a: f("Sub", f("Constant", 0), a),
    "ceiling": lambda f, a: _DERIVED["USub"](f, f("Floor", _DERIVED["USub"](f, a))),
    "Trunc": lambda f, a: f(
        "Add",
        f("Max", f("Floor", a), zero := f("Constant", 0)),
        f("Min", _DERIVED["ceiling"](f, a), zero),
    ),
    "ToFloat": lambda f, a: a,
    "NotEq": lambda f, a, b: f("Not", f("Equal", a, b)),
    "Gt": lambda f, a, b: f("Less", b, a),
    "LtE": lambda f, a, b: f("Not", f("Less", b, a)),
    "GtE": lambda f, a, b: f("Not", f("Less", a, b)),
}
_WORDS = [
    (r"(\w+) <= (\d+)", "{0} must be at most {1}", "{0} must be more than {1}"),
    (r"(\w+) == (\d+)", "{0} must be {1}", "{0} must not be {1}"),
    (r"(\w+) == (\w+)", "{0} must equal {1}", "{0} must differ from {1}"),
    (r"(\w+) % 2 == 0", "{0} must be even", "{0} must be odd"),
    (r"(\w+) % 2 == 1", "{0} must be odd", "{0} must be even"),
    (r"(\w+) % (\d+) == 0", "{0} must be a multiple of {1}", "{0} must not be a multiple of {1}"),
    (
        r"(\w+) % (\d+) == (\d+)",
        "{0} must be {2} more than a multiple of {1}",
        "{0} must not be {2} more than a multiple of {1}",
    ),
    (r"(\w+) < ([^\W\d]\w*)", "{0} must be less than {1}", "{0} must be at least {1}"),
    (r"(\w+) > ([^\W\d]\w*)", "{0} must be more than {1}", "{0} must be at most {1}"),
    (r"(\w+) <= (\w+)", "{0} must be at most {1}", "{0} must be more than {1}"),
    (r"(\w+) >= ([^\W\d]\w*)", "{0} must be at least {1}", "{0} must be less than {1}"),
]


@functools.lru_cache(4096)
def _parse(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _interpret(node: ast.expr, axes: Mapping[str, Any], apply: Apply) -> Any:
    match node:
        case ast.Name(id=name):
            return axes[name]
        case ast.Constant(value=int() | float() as number):
            return apply("Constant", number)
        case ast.BinOp(left, op, right):
            name, operands = type(op).__name__, [left, right]
        case ast.Compare(left, [comparison], [right]):
            name, operands = type(comparison).__name__, [left, right]
        case ast.UnaryOp(sign, operand):
            name, operands = type(sign).__name__, [operand]
        case ast.Call(ast.Name(id=name), operands):
            pass
        case _:
            raise KeyError(ast.dump(node))
    name, values = _ALIASES.get(name, name), [_interpret(one, axes, apply) for one in operands]
    if name in _DERIVED:
        return _DERIVED[name](apply, *values)
    if len(values) == 1:
        return apply(name, *values)
    return functools.reduce(lambda a, b: apply(name, a, b), values)


class Question(NamedTuple):
    """What a trace assumed about sizes, as Python or SymPy text over the axes' names."""

    text: str
    place: Place | None = None
    """Set if the model's code asked, and not torch."""
    is_own: bool = False
    """The user's code asked, and not a library."""
    is_pin: bool = False
    """Python learnt a size itself, and may have done anything with it."""


@dataclass(frozen=True)
class Condition:
    source: str
    """An expression over the axes' names, as Python or SymPy writes it."""
    truth: bool = True
    """The value that the expression must have."""
    place: Place | None = field(default=None, compare=False)
    is_own: bool = field(default=False, compare=False)
    is_pin: bool = field(default=False, compare=False)
    """These three are as in the `Question`."""

    def build(self, axes: Mapping[str, Any], apply: Apply) -> Any:
        value = _interpret(_parse(self.source), axes, apply)
        return value if self.truth else apply("Not", value)

    def holds(self, sizes: Mapping[str, Any]) -> Any:
        """A size may be an array, and the answer is then one too."""
        axes = {name: np.asarray(size, np.float64) for name, size in sizes.items()}
        with np.errstate(all="ignore"):
            return self.build(axes, lambda name, *operands: _NUMPY[name](*operands))

    def opposite(self) -> "Condition":
        return replace(self, truth=not self.truth)

    def as_at(self, sizes: Sizes) -> "Condition":
        """This condition or its opposite, whichever `sizes` meet."""
        return self if self.holds(sizes) else self.opposite()

    @property
    def pinned(self) -> tuple[str, int] | None:
        """The axis and its size, if the condition allows one size only."""
        match = re.fullmatch(r"(\w+) == (\d+)", self.source)
        return (match[1], int(match[2])) if match and self.truth else None

    @property
    def numbers(self) -> list[int]:
        """The sizes that it names, or that two of its numbers give, as in `n // 160 == 300`."""
        constants = (
            node.value for node in ast.walk(_parse(self.source)) if isinstance(node, ast.Constant)
        )
        named = {
            abs(one)
            for one in constants
            if isinstance(one, int | float) and 0 < abs(one) < _LARGEST
        }
        pairs = itertools.product(named, repeat=2)
        found = named.union(*({a * b, a / b, a + b, abs(a - b)} for a, b in pairs))
        return sorted({int(one) for one in found if 1 <= one < _LARGEST})

    @property
    def telling_sizes(self) -> Any:
        """The sizes at which it is examined, in rising order."""
        beside = [size for one in self.numbers for size in (one - 1, one, one + 1) if size]
        return np.union1d(ALL_SIZES, np.array(beside, int))

    def axes_among(self, sizes: Sizes) -> list[str]:
        used = {node.id for node in ast.walk(_parse(self.source)) if isinstance(node, ast.Name)}
        return [name for name in sizes if name in used]

    def with_its_line(self) -> str:
        """Without the line's folder, which a file must not hold."""
        return f"{self} ({self.place.label})" if self.place and self.place.line else str(self)

    def __str__(self) -> str:
        for form, plain, opposite in _WORDS:
            if match := re.fullmatch(form, self.source):
                return (plain if self.truth else opposite).format(*match.groups())
        return f"{self.source} must {'hold' if self.truth else 'not hold'}"


def _simplest(condition: Condition, axis: str) -> Condition | None:
    """A threshold, a single size or a remainder, if one divides sizes as `condition` does."""
    sizes = condition.telling_sizes
    truths = condition.holds({axis: sizes})
    changes = np.flatnonzero(truths[1:] != truths[:-1])
    if not len(changes):
        return None
    low, high = sizes[changes[0] : changes[0] + 2]
    while high - low > 1:  # far out, the examined sizes are sparse
        middle = (low + high) // 2
        low, high = (
            (middle, high) if condition.holds({axis: middle}) == truths[0] else (low, middle)
        )
    dense = truths[:_EVERY_SIZE_UP_TO]
    rare = np.flatnonzero(dense == (dense.mean() < 0.5)) + 1
    forms = [f"{axis} == {size}" for size in [*rare[:1], high]] + [f"{axis} <= {low}"]
    if len(rare) > 1:
        forms.append(f"{axis} % {rare[1] - rare[0]} == {rare[0] % (rare[1] - rare[0])}")
    for form in forms:
        if len(set(Condition(form).holds({axis: sizes}) == truths)) == 1:
            return replace(condition, source=form)
    return condition


def parse_condition(question: Question, sizes: Sizes) -> Condition | None:
    """The condition as `sizes` meet it; None if it is always true or cannot be evaluated.

    If the user's own question cannot be evaluated, only these very sizes are known to meet it.
    """
    text = re.sub(r"^(?:Eq|Ne)\((\w+), (\w+)\)$", r"\1 == \2", question.text)
    condition = Condition(text, True, *question[1:])
    try:
        if np.asarray(condition.holds(sizes)).dtype != bool:
            return None
    except (KeyError, SyntaxError, TypeError, RecursionError, MemoryError):
        named = [axis for axis in sizes if re.search(rf"\b{axis}\b", text) and question.is_own]
        pins = " & ".join(f"({axis} == {sizes[axis]})" for axis in named)
        return parse_condition(Question(pins, question.place, True, True), sizes) if pins else None
    axes = condition.axes_among(sizes)
    simplest = _simplest(condition, axes[0]) if len(axes) == 1 else condition
    return simplest.as_at(sizes) if simplest and axes else None
