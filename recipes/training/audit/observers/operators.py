"""Tells the other observers of each operator, for as long as the run is watched closely."""

import inspect
import sys
from functools import cache
from typing import Any

from torch import Tensor
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._device import DeviceContext

from ..tensors import is_running_for_real, tensors_in
from .scene import Operation, Scene

_SAME_AS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["rsub", "isub", "subtract"], "sub"),
    **dict.fromkeys(["rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "true_divide", "divide"], "div"),
    "special_expit": "sigmoid",
    "log_sigmoid": "logsigmoid",
}
_LEAVING = {"item", "tolist", "numpy", "array", "float"}


@cache
def _name(written: str) -> tuple[str, bool]:
    plain = written.strip("_")
    is_in_place = written.endswith("_") and not written.endswith("__")
    return _SAME_AS.get(plain, plain), is_in_place or plain in ("iadd", "isub", "imul", "itruediv")


@cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _whole(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A few of torch's functions drop an argument on the way to a mode: l1_loss its `weight`."""
    missing = [name for name in _parameters(function)[len(args) :] if name not in kwargs]
    if missing and (frame := sys._getframe(3)).f_code is function.__code__:
        return kwargs | {name: frame.f_locals[name] for name in missing}
    return kwargs


class Operators(TorchFunctionMode):
    def __init__(self, scene: Scene) -> None:
        self.scene, self.is_pushed, self.depth = scene, False, 0
        self.tell = scene.watch.guard("operators", self._tell)
        scene.refresh = self.apply
        scene.watch.patches.append(self)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", "") == "torch.nn.functional" and inspect.isfunction(func):
            kwargs = _whole(func, args, kwargs)
        self.depth += 1
        try:
            result = func(*args, **kwargs)
        finally:
            self.depth -= 1
        if self.scene.watch.thread is not None:
            self.tell(func, args, kwargs, result)
        return result

    def _tell(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        written = getattr(func, "__name__", "")
        name, is_in_place = _name(func.__self__.__name__ if written == "__get__" else written)
        matters = isinstance(result, Tensor | tuple) or name in _LEAVING or "foreach" in name
        if matters and name not in ("shape", "size") and is_running_for_real():
            inputs = list(tensors_in((*args, *kwargs.values()), 2))
            self.scene.tell("operator", Operation(name, args, kwargs, inputs, result, is_in_place))

    def apply(self) -> None:
        scene = self.scene
        wanted = (scene.window.is_open or scene.is_curious) and not scene.is_shielded
        can_shield = "modules" not in scene.ledger.faults
        self._set(wanted and can_shield and scene.watch.owner is not None)

    def lift(self) -> None:
        self._set(False)

    def _set(self, wanted: bool) -> None:
        """It lies below the program's own modes, whose `with` blocks each pop the topmost."""
        if wanted == self.is_pushed or self.depth:  # during an operator, torch has it off the stack
            return
        stack = [mode for mode in _get_current_function_mode_stack() if mode is not self]
        for _ in _get_current_function_mode_stack():
            _pop_mode()
        if wanted:
            stack.insert(int(bool(stack) and isinstance(stack[0], DeviceContext)), self)
        for mode in stack:
            _push_mode(mode)
        self.is_pushed = wanted
