"""What was found, as plain data."""

import keyword
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from ...compare_models import Place
from .cells import GENERATORS, Cell, Path


@dataclass(frozen=True)
class Variable:
    name: str
    """Its path from the model, such as "blocks.0.calls", or from a global or a closure."""
    home: Literal["attribute", "class attribute", "global", "closure", "default"]
    holds: Literal["tensor", "number", "generator", "other"]
    place: Place | None
    """The line that writes it."""
    access: str | None
    """What follows `model` in an assignment to it, if one can give it a tensor."""
    start: str | None
    """An expression for its value before the first call, if it had one."""
    shape: tuple[int, ...] = ()
    has_source: bool = True
    """Whether the source of the code that reads it could be found."""


@dataclass(frozen=True)
class State:
    variables: tuple[Variable, ...]
    """Empty if the state lies where Python cannot see it."""
    is_shown: bool
    """Whether a call was seen to give other outputs after earlier calls."""


def variable_of(path: Path) -> Path:
    """The path of the list or table in which `path` is only an entry."""
    while len(path) > 1 and path[-1].kind in ("item", "link"):
        if path[-1].kind == "item" and isinstance(path[-1].key, str):
            break
        path = path[:-1]
    return path


def _access(path: Path, cells: dict[Path, Cell]) -> str | None:
    text = ""
    for count, (kind, key) in enumerate(path, 1):
        cell = cells[path[:count]]
        if kind not in ("attribute", "item") or not isinstance(key, str | int):
            return None
        if kind == "item":
            text += f"[{key!r}]"
        elif isinstance(cell.value, nn.Parameter) and isinstance(cell.holder, nn.Module):
            text += f"._parameters[{key!r}]"
        else:
            text += f".{key}" if str(key).isidentifier() else f".get_submodule({key!r})"
    return None if isinstance(cells[path].holder, tuple) else text


def describe(path: Path, cells: dict[Path, Cell], first: Any, place: Place | None) -> Variable:
    name, home = "", "attribute"
    for kind, key in path:
        if kind == "link" and isinstance(key, type):
            name, home = key.__name__, "class attribute"
        elif kind in ("global", "closure", "default"):
            name, home = key, kind
        elif kind != "link":
            name += f"[{key!r}]" if kind == "item" else f".{key}"
    value = cells[path].value
    kinds = {"tensor": Tensor, "number": (int, float, np.number), "generator": GENERATORS}
    holds = next((word for word, kind in kinds.items() if isinstance(value, kind)), "other")  # type: ignore[arg-type]
    access, start = _access(path, cells) if holds in ("tensor", "number") else None, None
    if isinstance(first, Tensor) and access:
        start = f"model{access}.detach()"
    elif isinstance(first, int | float | np.number):
        start = f"torch.tensor({float(first) if isinstance(value, float) else first})"
    shape = tuple(value.shape) if isinstance(value, Tensor) else ()
    return Variable(name.lstrip("."), home, holds, place, access, start, shape)  # type: ignore[arg-type]


def identifier(variable: Variable) -> str:
    word = str(re.findall(r"\w+", variable.name)[-1]).strip("_").lower()
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"state_{word}"
