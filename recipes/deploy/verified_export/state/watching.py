"""Calls of one copy of a model, with what they write, and the code that they run."""

import contextlib
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...compare_models import (
    Eager,
    Place,
    Tensors,
    current_place,
    place_of_lines,
    plain_cond,
    storage_of,
    tensors_in,
)
from .cells import Cell, Path, Snapshot, cells_of, mark, members, read
from .ownership import is_own_code

Site = tuple[CodeType, int]
Position = tuple[int, int]
"""A line and a column."""
_A_TENSOR = torch.empty(0)
_VALUES_KEPT = 500


@dataclass
class Function:
    """What was seen of a function of the model's."""

    scope: dict[str, Any]
    locals: dict[str, dict[int, Any]] = field(default_factory=dict)
    callers: set[Site | None] = field(default_factory=set)
    """None stands for torch, which calls `forward` and the hooks."""


@dataclass(frozen=True)
class Moment:
    """When in a call a cell was first written."""

    place: Place | None
    reached: dict[CodeType, Position]
    """How far each function that had begun had got by then."""

    def is_past(self, code: CodeType, position: Position) -> bool:
        """Whether the cell has been written by the time that this part of `code` runs."""
        return position >= self.reached.get(code, (0, 0))


class _CopyOnWrite(TorchDispatchMode):
    """Saves a tensor of the model's before it is written, also through a view or `.data`."""

    def __init__(self, held: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held, self.writes = held, dict[int, int]()
        self.saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, one in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
            if one.alias_info and one.alias_info.is_write:
                for tensor in tensors_in(
                    args[index] if index < len(args) else kwargs.get(one.name)
                ):
                    key = storage_of(tensor)
                    self.writes[key] = self.writes.get(key, 0) + 1
                    if key in self.held and key not in self.saved:
                        self.saved[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return func(*args, **kwargs)

    def undo(self) -> None:
        for storage, copy in self.saved.values():
            if storage.nbytes() == copy.nbytes():
                storage.copy_(copy)
        self.saved.clear()


@contextlib.contextmanager
def _same_noise() -> Iterator[None]:
    """Every call draws the same numbers, so that randomness is not taken for state."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class Watch:
    def __init__(self, eager: Eager) -> None:
        self._eager, self.model = eager, eager.fresh()
        self.start = Snapshot(self.model)
        held = (cell.value for cell in self.start.cells.values() if isinstance(cell.value, Tensor))
        self._writes = _CopyOnWrite({storage_of(tensor) for tensor in held} - {0})
        self.functions: dict[CodeType, Function] = {}

    def restart(self) -> None:
        self._writes.undo()
        self.start.restore()

    @property
    def wrote_in_place(self) -> bool:
        return bool(self._writes.saved)

    def cells(self) -> dict[Path, Cell]:
        untouched = self._writes.held - self._writes.saved.keys()
        return cells_of(self.model, lambda tensor: storage_of(tensor) in untouched)

    def _note(self, frame: FrameType, event: str, _: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        if not is_own_code(code.co_filename):
            return None
        frame.f_trace_lines = False
        function = self.functions.setdefault(code, Function(frame.f_globals))
        if event == "call":
            is_direct = caller and is_own_code(caller.f_code.co_filename)
            function.callers.add((caller.f_code, caller.f_lineno) if caller and is_direct else None)
        for name, value in frame.f_locals.items():
            if len(values := function.locals.setdefault(name, {})) < _VALUES_KEPT:
                # Activations must not be kept alive, alone or in a container.
                is_data = isinstance(value, Tensor) or type(value) in (tuple, list, dict)
                values[0 if is_data else id(value)] = _A_TENSOR if is_data else value
        return self._note

    def call(self, inputs: Tensors, tracer: Callable[..., Any] | None = None) -> Tensors:
        @contextlib.contextmanager
        def watching() -> Iterator[None]:
            previous = sys.gettrace()
            with _same_noise(), plain_cond(), self._writes:
                sys.settrace(tracer or self._note)
                try:
                    yield
                finally:
                    sys.settrace(previous)

        outputs = self._eager.run(inputs, watching(), self.model)
        return {name: tensor.clone() for name, tensor in outputs.items()}  # one may be the state

    def first_write(self, path: Path, inputs: Tensors) -> Moment | None:
        """Make one more call, and see when it first writes to `path`."""
        cells = self.cells()
        chain = [cells[path[:n]] for n in range(1, len(path) + 1) if path[:n] in cells]

        def stamp() -> Any:
            values = [self.model, *(read(cell.home, cell.key) for cell in chain)]
            last, ids = values[-1], [id(value) for value in values]
            if len(chain) < len(path):
                return ids, any(step == path[len(chain)] for step, _, _ in members(last))
            if isinstance(last, Tensor):
                return ids, (key := storage_of(last)), self._writes.writes.get(key)
            return ids, mark(last)

        before, furthest, moments = stamp(), dict[CodeType, int](), list[Moment]()
        latest: tuple[FrameType, int] | None = None

        def on_event(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal latest
            if moments or not is_own_code(frame.f_code.co_filename):
                return None
            if latest and stamp() != before:
                moments.append(_moment(*latest, furthest))
            furthest[frame.f_code] = max(furthest.get(frame.f_code, 0), frame.f_lineno or 0)
            if event != "return":
                latest = frame, frame.f_lineno
            else:
                above = traceback.walk_stack(frame.f_back)
                latest = next((f for f in above if is_own_code(f[0].f_code.co_filename)), None)
            return on_event

        with contextlib.suppress(Exception):
            self.call(inputs, on_event)
        return moments[0] if moments else None


def _moment(frame: FrameType, line: int, furthest: dict[CodeType, int]) -> Moment:
    callers = list(traceback.walk_stack(frame))[1:]
    lines = [(one.f_code.co_filename, n) for one, n in [*reversed(callers), (frame, line)]]
    place = (within := current_place(frame)) and place_of_lines(within.module, lines)
    reached = dict.fromkeys(furthest, (sys.maxsize, 0))
    reached[frame.f_code] = furthest[frame.f_code] + 1, 0
    for caller, number in callers:
        _, end_line, _, end = list(caller.f_code.co_positions())[caller.f_lasti // 2]
        if caller.f_code in furthest:
            after_call = end_line or number, sys.maxsize if end is None else end
            reached[caller.f_code] = max(after_call, (furthest[caller.f_code], 0))
    return Moment(place, reached)
