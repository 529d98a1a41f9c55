"""A copy of a model whose calls leave no trace: no output, no random draw, no changed variable."""

import builtins
import contextlib
import copy
import dis
import io
import logging
import random
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..places import is_users
from ..tensors import weights_of

LARGEST = 2**30
"""Bytes of weights."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MISSING, _DEPTH = object(), 3
_UNCHANGING = (type, ModuleType, FunctionType, partial, Enum, logging.Logger)


class Refused(BaseException):
    """The experiment could change the run. A model's own `except Exception` must not catch it."""


class _Undo:
    """A profile function that saves whatever the user's code can reach by name, before it runs."""

    def __init__(self, twin: nn.Module) -> None:
        self.actions: list[Callable[[], object]] = []
        self.codes: set[CodeType] = set()
        self.saved: dict[int, object] = {id(one): one for one in twin.modules()}

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call" and argument is builtins.open and is_users(frame.f_code.co_filename):
            raise Refused("its forward opens a file")
        if event != "call" or (code := frame.f_code) in self.codes:
            return
        self.codes.add(code)
        if frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
            if not code.co_name.startswith(("is_", "get_", "_", "WORLD", "default_pg")):
                raise Refused("its forward talks to other ranks")
        elif is_users(code.co_filename):
            self._save_names(frame)

    def _save_names(self, frame: FrameType) -> None:
        code, names = frame.f_code, frame.f_globals
        self._save(names, depth=0)
        is_inner = any(code in outer.co_consts for outer in self.codes)  # made during this call
        for step in dis.get_instructions(code):
            is_outer = step.argval in code.co_freevars and not is_inner
            if step.opname == "LOAD_GLOBAL":
                self._save(names.get(step.argval))
            elif step.opname == "LOAD_DEREF" and is_outer:
                self._save(frame.f_locals.get(step.argval))
            elif step.opname == "STORE_DEREF" and is_outer:
                raise Refused("its forward assigns to a nonlocal variable")
        if code.co_argcount:
            self._save(type(frame.f_locals.get(code.co_varnames[0])))

    def _save(self, value: Any, depth: int = _DEPTH) -> None:
        if id(value) in self.saved:
            return
        self.saved[id(value)], inner = value, []
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO):
            raise Refused("its forward uses an open file")
        if isinstance(value, dict | list | set | deque):
            before = copy.copy(value)
            self.actions.append(lambda: _refill(value, before))
            inner = list(value.values() if isinstance(value, dict) else value)[:32]
        elif isinstance(value, Tensor | np.ndarray | nn.Module):
            self._save_arrays(value)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            state: Any = value.get_state()
            self.actions.append(partial(value.set_state, state))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self.actions.append(partial(setattr, bits, "state", bits.state))
        elif type(value) is random.Random:
            self.actions.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, Iterator):
            raise Refused("its forward uses an iterator from outside the model")
        elif _is_users_class(value):
            members = {k: v for k, v in vars(value).items() if not k.startswith("__")}
            self.actions.append(partial(_reset, value, members))
            inner = list(members.values())
        elif hasattr(value, "__dict__") and not isinstance(value, _UNCHANGING):
            if _is_users_class(type(value)) or isinstance(value, SimpleNamespace | Namespace):
                inner = [vars(value)]
            elif depth == _DEPTH:
                raise Refused(f"its forward uses a {type(value).__name__} from outside the model")
        for item in inner if depth else []:
            self._save(item, depth - 1)

    def _save_arrays(self, value: Tensor | np.ndarray[Any, Any] | nn.Module) -> None:
        if isinstance(value, nn.Module):
            if type(value).__module__.startswith("torch.nn.") and not value.state_dict():
                return
            raise Refused("its forward calls a module from outside the model")
        if value.nbytes > 2**20:  # a table to read, and no counter
            return
        if isinstance(value, Tensor):
            data, before = value.data, value.detach().clone()
            self.actions.append(lambda: torch.equal(data, before) or data.copy_(before))
        elif value.flags.writeable:
            self.actions.append(partial(np.copyto, value, value.copy()))


def _is_users_class(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    return value.__module__ == "__main__" or bool(file and is_users(file))


def _reset(kind: type, members: dict[str, Any]) -> None:
    for name, value in members.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # it may be a module's globals, which must never be empty
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """deepcopy leaves a lambda as it is, so it would go on calling the original's layers."""
    cells = [
        CellType(memo.get(id(cell.cell_contents), cell.cell_contents))
        for cell in function.__closure__ or ()
    ]
    twin = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _copied(module: nn.Module) -> nn.Module:
    weights = [*(one for _, one in weights_of(module)), *module.buffers()]
    if any(type(one) not in (Tensor, nn.Parameter) for one in weights) or any(
        "FullySharded" in type(inner).__name__ for inner in module.modules()
    ):
        raise Refused("its weights are sharded or quantised")
    size = sum(one.nbytes for one in weights)
    free = [
        torch.cuda.mem_get_info(d)[0] for d in {one.device for one in weights} if d.type == "cuda"
    ]
    if size > min([LARGEST, *(bytes_ // 4 for bytes_ in free)]):
        raise Refused(f"a copy of its weights would take {size / 2**30:.1f} GiB")
    memo: dict[int, Any] = {}
    for inner in module.modules():
        for name, value in vars(inner).items():
            if name in _HOOKS:  # torch's own compute a weight, as weight_norm does
                own = {k: h for k, h in value.items() if type(h).__module__.startswith("torch.nn.")}
                memo[id(value)] = type(value)(own)
            elif name in ("forward", "_compiled_call_impl"):  # it is bound to the original
                memo[id(value)] = _MISSING
            else:
                for item in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(item, Tensor) and item.grad_fn:
                        memo[id(item)] = item.detach().clone()
    twin = copy.deepcopy(module, memo)
    for inner in twin.modules():
        for name in [name for name, value in vars(inner).items() if value is _MISSING]:
            del vars(inner)[name]
        for name, value in vars(inner).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(inner)[name] = _rebound(value, memo)
        inner.training = False
    return twin


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def copy_of(module: nn.Module) -> Iterator[nn.Module]:
    """A copy of `module` in eval mode. Raises Refused where trying it would not be safe."""
    if sys.getprofile() is not None or torch._C._autograd._profiler_enabled():
        raise Refused("a profiler is running")
    others = [f for ident, f in sys._current_frames().items() if ident != threading.get_ident()]
    files = {f.f_code.co_filename for top in others for f, _ in traceback.walk_stack(top)}
    if any(map(is_users, files - {"<string>"})):
        raise Refused("the program has another thread, which could see it")
    if any(one.device.type not in ("cpu", "cuda") for _, one in weights_of(module)):
        raise Refused("only the generators of the CPU and of CUDA can be put back")
    level = logging.root.manager.disable
    with (
        _generators_kept(),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
    ):
        logging.disable()
        try:
            yield _copied(module)
        finally:
            logging.disable(level)


def call(twin: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call a copy from `copy_of`. Each call draws the same random numbers."""
    undo = _Undo(twin)
    with _generators_kept():
        sys.setprofile(undo)
        try:
            return twin(*args, **kwargs)
        finally:
            sys.setprofile(None)
            with torch._C.DisableTorchFunction():
                for action in reversed(undo.actions):
                    action()
