"""From stack frames to a module and a line of the user's."""

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from .trees import call

Line = tuple[str, int]
_TORCH = Path(torch.__file__).parent
_WATCHERS = ("__torch_function__", "__torch_dispatch__", "observed")


@dataclass(frozen=True)
class Place:
    """Where in a model something happened."""

    module: str
    line: Line | None = None
    """The innermost line of the user's own code; failing that, of a library."""
    library_line: Line | None = None
    """The line of a library, such as torchvision, that the user's line led to."""

    @property
    def is_users(self) -> bool:
        """Whether it lies in the user's own code, and not in a library which that code called."""
        return bool(self.line and not self.library_line and owner_of(self.line[0]) == "user")

    @property
    def label(self) -> str:
        """The line as "net.py:7", without the folder, or as "line 7" in a notebook's cell."""
        file, number = self.line or ("", 0)
        is_cell = file.startswith("<") or Path(file).parent.name.startswith("ipykernel_")
        return f"line {number}" if is_cell else f"{Path(file).name}:{number}"

    def code(self, below: int = 0) -> str:
        """The deepest line, or one `below` it, without its comment."""
        file, number = self.library_line or self.line or ("", 0)
        return linecache.getline(file, number + below).partition("#")[0].strip()


@cache
def owner_of(file: str) -> str:
    path = Path(file)
    if path.is_relative_to(_TORCH):
        return "torch layer" if path.is_relative_to(_TORCH / "nn" / "modules") else "torch"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    in_python = path.is_relative_to(sysconfig.get_path("stdlib"))
    return "torch" if in_python or file.startswith(("<frozen", "<string>", "<eval")) else "user"


def is_users_file(file: str) -> bool:
    """Whether `file` is neither an installed library's nor Python's."""
    return owner_of(file) == "user"


def in_model_code(file: str) -> bool:
    """Whether `file` is the user's or a library's, and neither torch's nor Python's."""
    return owner_of(file) in ("user", "library")


def place_of_lines(module: str, lines: Iterable[Line]) -> Place:
    """The place for a call stack, given as (file, line) pairs with the outermost first."""
    stack: list[Line] = []
    for line in lines:
        if line[0] == call.__code__.co_filename:
            stack.clear()  # all before was ours or the exporter's
        elif line[0] != str(_TORCH / "nn" / "modules" / "module.py"):
            stack.append(line)
    innermost = {owner_of(line[0]): line for line in stack}
    chosen = innermost.get("user") or innermost.get("library") or innermost.get("torch layer")
    deepest = next((line for line in reversed(stack) if in_model_code(line[0])), chosen)
    return Place(module, chosen, deepest if deepest != chosen else None)


def _place_of_frames(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    modules: list[nn.Module] = []
    lines: list[Line] = []
    for frame, number in frames:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if frame.f_code is call.__code__:
            modules, lines = [], []
        if isinstance(owner, nn.Module):
            modules.append(owner)
        if modules and frame.f_code.co_name in _WATCHERS:
            break  # what follows is a watcher of ours, or the exporter
        if modules:
            lines.append((frame.f_code.co_filename, number))
    if not modules:
        return None
    names = (name for name, module in modules[0].named_modules() if module is modules[-1])
    return place_of_lines(next(names, "") or type(modules[-1]).__name__, lines)


def current_place(frame: FrameType | None = None) -> Place | None:
    """Where in a model `frame` is, by default the running one. It is None outside any model."""
    return _place_of_frames(reversed(list(traceback.walk_stack(frame or sys._getframe()))))


def causes_of(error: BaseException | None) -> list[BaseException]:
    """`error` and what led to it, outermost first."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def place_of_error(error: BaseException) -> Place | None:
    """Where in a model `error`, or what led to it, was raised."""
    places = (_place_of_frames(traceback.walk_tb(one.__traceback__)) for one in causes_of(error))
    return next(filter(None, places), None)
