"""A deep copy shares functions, so a hook that closes over `self` would write to the original."""

import copy
from collections import OrderedDict
from types import CellType, FunctionType
from typing import Any

from torch import nn

from .trees import leaves

_STOCK, _TABLES = frozenset(vars(nn.Module())), (dict, OrderedDict, set)


def attributes_of(model: nn.Module) -> list[Any]:
    """What its modules hold, but for plain values and their many empty tables of hooks."""
    held = (pair for module in model.modules() for pair in vars(module).items())
    return [
        value
        for name, value in held
        if not isinstance(value, int | float | str | None)
        and name != "_modules"
        and not (name in _STOCK and not value)
    ]


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def copy_with_closures(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """As `copy.deepcopy`, but a function that refers to a part of `model` refers to the copy's."""
    attributes = attributes_of(model)
    parts = {id(one) for one in [*model.modules(), *attributes] if not isinstance(one, tuple)}
    pairs: list[tuple[FunctionType, FunctionType]] = []
    for old in {leaf for _, leaf in leaves(attributes) if isinstance(leaf, FunctionType)}:
        cells = old.__closure__ or ()
        if parts & {id(one) for one in [*map(_held, cells), *(old.__defaults__ or ())]}:
            own = tuple(CellType() if id(_held(cell)) in parts else cell for cell in cells)
            new = FunctionType(old.__code__, old.__globals__, old.__name__, None, own)
            new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
            memo[id(old)] = new
            pairs.append((old, new))
    # Most of a deep copy's time would go to these.
    tables = (vars(module).get(name) for module in model.modules() for name in _STOCK)
    memo |= {id(one): type(one)() for one in tables if type(one) in _TABLES and not one}
    twin = copy.deepcopy(model, memo)
    for old, new in pairs:
        new.__defaults__ = old.__defaults__ and tuple(memo.get(id(v), v) for v in old.__defaults__)
        for before, after in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            if after is not before:
                after.cell_contents = memo.get(id(_held(before)), _held(before))
    return twin
