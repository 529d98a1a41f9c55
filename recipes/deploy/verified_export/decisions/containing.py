"""Keep a forced run from acting on the world.

A side that no input takes often saves a file or opens a debugger, and here it runs for no reason.
"""

import builtins
import contextlib
import functools
import os
import pdb
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

_ACTIONS = (
    "os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.system", "os.kill", "shutil.",
    "subprocess.", "socket.connect", "socket.sendto",
)  # fmt: skip
_HARMLESS = frozenset({"builtins.id", "object.__getattr__", "sys._getframe"})
"""A deep copy or a walk of the stack raises thousands of these."""


class _Thread(threading.local):
    is_forced: Callable[[], bool] | None = None


_thread = _Thread()


class Stopped(Exception):
    """The model leaves the program or waits for a person, and so has no answer."""


def _stop(*args: Any, **named: Any) -> NoReturn:
    raise Stopped


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _HARMLESS or not (is_forced := _thread.is_forced):
        return
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes or event.startswith(_ACTIONS)) and is_forced():
        raise PermissionError(f"{event} is not done on a path that was forced")


@functools.cache
def _start_auditing() -> None:
    sys.addaudithook(_audit)  # it cannot be removed, and does nothing outside `contained`


@contextlib.contextmanager
def contained(is_forced: Callable[[], bool]) -> Iterator[None]:
    """Once `is_forced()`, Python may write no file, start no program and open no connection."""
    _start_auditing()
    with (
        mock.patch.object(_thread, "is_forced", is_forced),
        mock.patch.object(torch, "save", lambda *args, **named: None),  # it writes from C++
        mock.patch.object(pdb.Pdb, "set_trace", _stop),
        mock.patch.object(sys, "breakpointhook", _stop),
        mock.patch.object(builtins, "input", _stop),
    ):
        try:
            yield
        except SystemExit:
            _stop()
