"""A deep copy shares functions, so a hook that closes over `self` would write to the original."""

import copy
from types import CellType, FunctionType
from typing import Any

from torch import nn

from .trees import leaves


def _held(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def copy_with_closures(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """As `copy.deepcopy`, but a function that refers to a part of `model` refers to the copy's."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    parts = {id(one) for one in [*model.modules(), *attributes] if one is not None}
    parts -= {id(one) for one in attributes if isinstance(one, int | float | str | tuple)}
    pairs: list[tuple[FunctionType, FunctionType]] = []
    for old in {leaf for _, leaf in leaves(attributes) if isinstance(leaf, FunctionType)}:
        cells = old.__closure__ or ()
        if parts & {id(one) for one in [*map(_held, cells), *(old.__defaults__ or ())]}:
            own = tuple(CellType() if id(_held(cell)) in parts else cell for cell in cells)
            new = FunctionType(old.__code__, old.__globals__, old.__name__, None, own)
            new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
            memo[id(old)] = new
            pairs.append((old, new))
    twin = copy.deepcopy(model, memo)
    for old, new in pairs:
        new.__defaults__ = old.__defaults__ and tuple(memo.get(id(v), v) for v in old.__defaults__)
        for before, after in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            if after is not before:
                after.cell_contents = memo.get(id(_held(before)), _held(before))
    return twin
