"""Follow, from operation to operation, what each tensor owes to the model's input."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .untraced import shape_of

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ONLY_THE_FIRST = {"to", "type_as", "type"}
_SELECTS = {"nonzero", "argwhere", "masked_select"}
_COUNTS = {"unique", "unique_consecutive", "bincount", "nms"}
_FACTORIES = {"arange", "zeros", "ones", "full", "empty", "eye"}
_AXIS_BY_AXIS = {"cat", "add", "sub", "mul", "div", "clamp", "to", "clone", "linear", "relu"}
_RESIZES = {"topk", "narrow", "pad", "cat", "repeat", "tile", "expand", "one_hot"}
_KEEPS_THE_SHAPE = ("index_add", "index_copy", "index_put", "index_fill", "scatter", "masked_sc")
_SAME_NUMBERS = {
    "item",
    "long",
    "int",
    "to",
    "cpu",
    "detach",
    "clone",
    "squeeze",
    "reshape",
    "view",
}
_SAME_NUMBERS |= {"flatten", "getitem", "unbind", "float", "double", "contiguous"}
_TAKES_THE_SHAPE = re.compile("shape_as_tensor|(zeros|ones|full|empty)_like|new_(zeros|ones|full)")
_serials = itertools.count()


@dataclass
class Origin:
    """Only a tensor that depends on the input has one."""

    formula: str | None = None
    """For a size, under the legacy exporter: how it follows from the free axes."""
    by_sizes: bool = False
    """It depends on the input's sizes, and not on its values."""
    is_number: bool = False
    """It stands in for a Python number."""
    counted: frozenset[int] = frozenset()
    """The axes whose length depends on values, as after `x[mask]`."""
    by_count: bool = False
    selection: int | None = None
    """Names the mask that decides those lengths."""
    if_empty: bool | None = None
    """Its truth exactly when that selection is empty."""
    is_tally: bool = False
    """It is 0 for an empty selection, and otherwise at least 1."""
    choices: int | None = None
    known: int | None = None
    """The answer that Python got when it asked for this number."""
    symbol: Any = None
    """Under the default exporter: the symbolic size that it stands for."""
    serial: int = field(default_factory=lambda: next(_serials))


_FIXED = Origin(by_sizes=True)


def operands_in(tree: Any) -> list[Tensor]:
    """The tensors among an operation's arguments, also those at the ends of a slice."""
    if isinstance(tree, slice):
        return operands_in([tree.start, tree.stop, tree.step])
    if isinstance(tree, tuple | list | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in operands_in(part)]
    return [tree] if isinstance(tree, Tensor) else []


def _is_mask(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def _cuts(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(p, slice) and (p.start is not None or p.stop is not None) for p in parts)


class Origins:
    def __init__(self) -> None:
        self._known: Any = WeakIdKeyDictionary()
        self._aliases: Any = WeakIdKeyDictionary()

    def __setitem__(self, tensor: Tensor, origin: Origin) -> None:
        self._known[tensor] = origin

    def _owner(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory this one shares."""
        with torch._C.DisableTorchFunction():
            base = tensor if tensor._base is None else tensor._base
        return self._owner(self._aliases[base]) if base in self._aliases else base

    def of(self, value: Any) -> Origin | None:
        if not isinstance(value, Tensor):
            return None
        if value not in self._known and self._owner(value) in self._known:
            self[value] = Origin()  # written to through another view
        origin: Origin | None = self._known.get(value)
        return origin

    def selection_in(self, name: str, args: Sequence[Any]) -> int | None:
        """The selection that an operation makes, or works on."""
        if mask := self._mask_of(name, args):
            return mask.serial
        counted = [o for o in map(self.of, operands_in(args)) if o and o.counted]
        return counted[0].selection if len({one.selection for one in counted}) == 1 else None

    def _mask_of(self, name: str, args: Sequence[Any]) -> Origin | None:
        if name in ("getitem", "setitem"):
            masks = [one for one in operands_in(args[1:2]) if _is_mask(one)]
        else:
            selects = name in _SELECTS or (name == "where" and len(args) == 1)
            masks = list(args[-1:] if name == "masked_select" else args[:1]) * selects
        return next(filter(None, map(self.of, masks)), None)

    def _counted(self, name: str, args: Sequence[Any], output: Tensor) -> frozenset[int]:
        """An axis is left out only if an operand's fixed axis, or a number, accounts for it."""
        operands = [(one, self.of(one) or _FIXED) for one in operands_in(args)]
        # The first operand of a method is what is resized, and no size itself.
        arguments = operands[name not in _FACTORIES :]
        is_sized = any(not origin.by_sizes and _is_size(one) for one, origin in arguments)
        is_new = bool(self._mask_of(name, args)) or _counts(name, args)
        counted = [(one, origin.counted) for one, origin in operands if origin.counted]
        if not (is_new or is_sized or counted):
            return frozenset()
        if name.startswith(_KEEPS_THE_SHAPE):
            return operands[0][1].counted
        if is_new and name in (*_SELECTS, "where"):
            return frozenset({0})
        shape, fixed = shape_of(output), Counter(_literals(name, args))
        if name == "getitem" and isinstance(index := args[1], Tensor | slice):
            taken = len(shape_of(index)) if _is_mask(index) else 1
            made = len(shape) - len(shape_of(args[0])) + taken
            rest = (axis - taken + made for axis in operands[0][1].counted if axis >= taken)
            return frozenset([*range(made), *rest])
        if name in _AXIS_BY_AXIS and all(len(shape_of(t)) == len(shape) for t, _ in counted):
            return frozenset().union(*(axes for _, axes in counted))
        for tensor, origin in operands:
            fixed |= Counter(n for i, n in enumerate(shape_of(tensor)) if i not in origin.counted)
        lengths, seen = {shape_of(t)[i] for t, axes in counted for i in axes}, Counter(shape)
        found = frozenset(i for i, n in enumerate(shape) if n in lengths or seen[n] > fixed[n])
        # Here some axis must follow the values, and its length matches a fixed one by chance.
        must_vary = is_new or _resizes(name) or (name == "getitem" and _cuts(args[1]))
        is_reduced = not is_new and any(len(shape) < len(shape_of(t)) for t, _ in counted[:1])
        return found or frozenset(range(len(shape)) if must_vary and not is_reduced else ())

    def _emptiness(self, name: str, args: Sequence[Any], origin: Origin) -> Origin:
        first = self.of(args[0]) if args else None
        if first is None:
            return origin
        if name in ("any", "sum", "count_nonzero") and len(args) == 1 and _is_mask(args[0]):
            return replace(origin, selection=first.serial, if_empty=False, is_tally=True)
        if first.if_empty is None:
            return origin
        same = replace(origin, selection=first.selection, if_empty=first.if_empty)
        if name in _SAME_NUMBERS:
            return replace(same, is_tally=first.is_tally)
        if name in ("logical_not", "invert") and _is_mask(args[0]):
            return replace(same, if_empty=not first.if_empty)
        if name in COMPARISONS and first.is_tally and type(args[1]) in (int, float):
            none, *some = (COMPARISONS[name](count, args[1]) for count in (0, 1, 2, 2**62))
            return replace(same, if_empty=none) if none not in some and args[1] <= 1 else origin
        return origin

    def _choices(self, name: str, args: Sequence[Any], dim: Any, output: Tensor) -> int | None:
        first = self.of(args[0]) if args else None
        if first and name in _SAME_NUMBERS:
            return 2 if _is_mask(args[0]) else first.choices
        if first and name in ("argmax", "argmin", "max", "min") and output.dtype == torch.int64:
            shape = shape_of(args[0])
            if first.counted or not args[0].is_floating_point() or not shape:
                return None
            length = shape[dim] if type(dim) is int else torch.Size(shape).numel()
            return length if type(length) is int else None
        return None

    def follow(self, name: str, args: Sequence[Any], named: dict[str, Any], result: Any) -> None:
        """Give an origin to whatever this operation made or wrote from the input."""
        everything = [*args, *named.values()]
        if name in ("data", "detach") and isinstance(result, Tensor) and result is not args[0]:
            self._aliases[result] = args[0]
        read = args[:1] if name in _ONLY_THE_FIRST else everything[name == "new_tensor" :]
        sources = [origin for origin in map(self.of, operands_in(read)) if origin]
        if not sources:
            return
        takes_the_shape = (
            _TAKES_THE_SHAPE.fullmatch(name)
            and len(sources) == 1
            and self.of(args[0] if args else None)
        )
        by_sizes = all(one.by_sizes or (takes_the_shape and not one.counted) for one in sources)
        operands = {id(tensor) for tensor in operands_in(everything)}
        for output in operands_in(args[0] if name in ("setitem", "set") else result):
            if id(output) in operands:
                if name not in _SAME_NUMBERS | _ONLY_THE_FIRST:
                    before = self.of(output) or Origin()
                    self[output] = Origin(
                        by_sizes=by_sizes, counted=before.counted, selection=before.selection
                    )
                    owner = self.of(self._owner(output)) or Origin(by_sizes=True)
                    owner.by_sizes &= by_sizes
                    self[self._owner(output)] = owner
                continue
            origin = Origin(by_sizes=by_sizes, counted=self._counted(name, everything, output))
            origin.by_count = any(one.by_count for one in sources) and not shape_of(output)
            origin.choices = self._choices(name, args, [*everything, None][1], output)
            if origin.counted:
                is_part = name == "narrow" or (name == "getitem" and _cuts(args[1]))
                origin.selection = None if is_part else self.selection_in(name, everything)
            self[output] = self._emptiness(name, everything, origin)


def _is_size(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and not shape_of(tensor)


def _counts(name: str, args: Sequence[Any]) -> bool:
    """Whether the operation sizes its result by values, other than through a mask."""
    if name == "repeat_interleave":
        return any(map(shape_of, operands_in(args[1:] or args)))
    return name in _COUNTS or (name == "one_hot" and len(args) == 1)


def _resizes(name: str) -> bool:
    return name in _RESIZES or name.removeprefix("new_") in _FACTORIES


def _literals(name: str, args: Sequence[Any]) -> list[int]:
    """The sizes that a call states, and the 1 of a new axis."""
    stated = name in ("view", "reshape", "expand") or (
        _resizes(name) and name not in ("topk", "narrow")
    )
    flat = [n for one in args for n in (one if isinstance(one, tuple | list) else [one])]
    return (
        [1] * 8
        + ([len(args[0])] if name == "stack" else [])
        + [n for n in flat if type(n) is int and stated]
    )
