"""Which module and line are running, and which made each node of the autograd graph."""

import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_NOT_THE_MODELS = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class Place(NamedTuple):
    module: str | None = None
    file: str | None = None
    line: int | None = None


def _is_the_models(file: str) -> bool:
    if any(Path(file).is_relative_to(folder) for folder in _NOT_THE_MODELS):
        return False
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(installed) or not Path(file).is_relative_to(sysconfig.get_path("stdlib"))


class Places(TorchFunctionMode):
    """Is on during the forward pass. Only frames below a call of `root` are looked at."""

    def __init__(self, model: nn.Module, root: Callable[..., Any]) -> None:
        super().__init__()
        self._names = {id(module): name for name, module in model.named_modules()}
        self._root = root.__code__
        self._of_node: dict[int, Place] = {}
        self._next_node = torch._C._autograd._get_sequence_nr()

    def _running(self) -> Place:
        module = file = line = None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not self._root and (module is None or file is None):
            if module is None and frame.f_code.co_varnames[:1] == ("self",):
                module = self._names.get(id(frame.f_locals.get("self")))
            if file is None and _is_the_models(frame.f_code.co_filename):
                file, line = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return Place(module, file, line)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := range(self._next_node, torch._C._autograd._get_sequence_nr()):
            self._of_node |= dict.fromkeys(made, self._running())
            self._next_node = made.stop
        return result

    def here(self) -> Place:
        """A hand-written backward has lines of its own. A built-in derivative has none."""
        running = self._running()
        if (node := torch._C._current_autograd_node()) is None:
            return running
        forward = self._of_node.get(node._sequence_nr(), Place())
        module = forward.module if running.module is None else running.module
        return (running if running.file else forward)._replace(module=module)
