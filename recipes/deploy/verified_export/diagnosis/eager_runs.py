"""What running the eager model tells: whether it repeats itself, and which lines it takes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...compare_models import Eager, Place, Probe, current_place, in_model_code, is_users_file

Line = tuple[str, int]


class _FirstRandomCall(TorchFunctionMode):
    place: Place | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if self.place is None and not torch.equal(before, torch.get_rng_state()):
            self.place = current_place()
        return result


def first_random_call(eager: Eager, example: Probe) -> Place | None:
    eager.run(example.make(), watcher := _FirstRandomCall())
    return watcher.place


@contextlib.contextmanager
def _tracing(on_event: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(previous)


def _lines_run(eager: Eager, probe: Probe, stop_at: int = -1) -> tuple[list[Line], Place | None]:
    """The lines of the model that run on `probe`, and the place of the line numbered `stop_at`."""
    lines: list[Line] = []
    places: list[Place | None] = [None]

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            return on_event if in_model_code(frame.f_code.co_filename) else None
        if event == "line":
            if len(lines) == stop_at:
                places.append(current_place(frame))
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return on_event

    eager.run(probe.make(), _tracing(on_event))
    return lines, places[-1]


def first_other_turn(eager: Eager, traced: Probe, other: Probe) -> Place | None:
    """The last line that the model runs alike on both probes, if it then parts ways."""
    first, second = _lines_run(eager, traced)[0], _lines_run(eager, other)[0]
    pairs = enumerate(zip([*first, None], [*second, None], strict=False))
    parting = next((index for index, (a, b) in pairs if a != b), 0)
    return _lines_run(eager, traced, parting - 1)[1] if parting else None


def instructions_run(eager: Eager, probe: Probe) -> set[tuple[CodeType, int]]:
    """The user's bytecode that runs on `probe`. Lines will not do: one may hold both sides."""
    run: set[tuple[CodeType, int]] = set()

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            frame.f_trace_opcodes = True
            return on_event if is_users_file(frame.f_code.co_filename) else None
        if event == "opcode":
            run.add((frame.f_code, frame.f_lasti))
        return on_event

    eager.run(probe.make(), _tracing(on_event))
    return run
