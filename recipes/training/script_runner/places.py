"""From the stack to a line of the user's own code."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_ours = [f"{Path(__file__).parent}{os.sep}"]
_claimed: list[Path] = []


class Place(NamedTuple):
    """A line of a file, or of a notebook's cell."""

    file: str
    line: int

    @property
    def is_in_a_cell(self) -> bool:
        """Whether the file's name would mean nothing to its author."""
        return self.file.startswith("<") or Path(self.file).parent.name.startswith("ipykernel_")

    def __str__(self) -> str:
        return f"line {self.line}" if self.is_in_a_cell else f"{Path(self.file).name}:{self.line}"


def claim(path: Path) -> None:
    """Count a program as the user's own, although it may be installed like a library."""
    _claimed.append(path)
    is_users.cache_clear()


def disown(folder: Path) -> None:
    """Count `folder` as an observer's, although it may have been copied into the user's project."""
    _ours.append(f"{folder}{os.sep}")
    is_users.cache_clear()


@cache
def _holds_libraries(folder: str) -> bool:
    return any(Path(folder).glob("*.dist-info"))


def is_ours(file: str) -> bool:
    """Whether `file` belongs to this runner or to an observer."""
    return file.startswith(tuple(_ours))


@cache
def is_users(file: str) -> bool:
    """Whether `file` is neither Python's, nor an installed library's, nor an observer's."""
    if file.startswith("<"):
        is_generated = file == "<string>" and sys.argv[:1] != ["-c"]  # as a dataclass's methods are
        return not (is_generated or file.startswith(("<frozen", "<eval_with_key")))
    path = Path(file)
    if is_ours(file) or any(path.is_relative_to(one) for one in _claimed):
        return not is_ours(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    installed = [one for one in sys.path[1:] if one and _holds_libraries(one)]
    return not any(path.is_relative_to(one) for one in [sysconfig.get_path("stdlib"), *installed])


def frames() -> Iterator[FrameType]:
    """The running program's frames, innermost first, without whatever launched it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_execute_program":
        yield frame
        frame = frame.f_back


def users_frames() -> Iterator[FrameType]:
    """The frames that run the user's own code."""
    return (frame for frame in frames() if is_users(frame.f_code.co_filename))


def has_other_threads() -> bool:
    """Whether the user's code is running in any thread but this one."""
    others = [f for ident, f in sys._current_frames().items() if ident != threading.get_ident()]
    files = {f.f_code.co_filename for top in others for f, _ in traceback.walk_stack(top)}
    return any(map(is_users, files - {"<string>"}))


def here() -> Place | None:
    """The innermost line of the user's own code."""
    frame = next(users_frames(), None)
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else None


def maker_of(thing: object) -> Place | None:
    """The user's line that is making `thing`, and not one of its own constructors."""
    own = {getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(thing).__mro__}
    for frame in frames():
        if frame.f_code in own:
            own.remove(frame.f_code)
        elif is_users(frame.f_code.co_filename):
            return Place(frame.f_code.co_filename, frame.f_lineno)
    return None


def caller_file() -> str:
    """The file that called what is being observed."""
    return next((f.f_code.co_filename for f in frames() if not is_ours(f.f_code.co_filename)), "")


def call_path() -> tuple[int, ...]:
    """Tells apart the ways in which the user's code gets here."""
    return tuple([hash((id(frame.f_code), frame.f_lineno)) for frame in users_frames()])
