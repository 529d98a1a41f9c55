"""What running the eager model tells: whether it repeats itself, and which lines it takes."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...compare_models import Close, Eager, Place, Probe, Tensors, current_place, in_model_code

Line = tuple[str, int]


class _FirstRandomCall(TorchFunctionMode):
    place: Place | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if self.place is None and not torch.equal(before, torch.get_rng_state()):
            self.place = current_place()
        return result


def _differ(first: Tensors, second: Tensors) -> bool:
    """Beyond what one library does from run to run, as memory is aligned this way or that."""
    return bool(Close(1e-5)(first, second, ()).fault)


def is_random(eager: Eager, example: Probe) -> bool:
    inputs = example.make()
    return any(_differ(eager(inputs), eager.run(inputs)) for _ in range(2))


def first_random_call(eager: Eager, example: Probe) -> Place | None:
    eager.run(example.make(), watcher := _FirstRandomCall())
    return watcher.place


def keeps_state(eager: Eager, example: Probe) -> bool:
    model = eager.fresh()
    return _differ(*(eager.run(example.make(), model=model) for _ in range(2)))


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

    @contextlib.contextmanager
    def recording() -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(on_event)
        try:
            yield
        finally:
            sys.settrace(previous)

    eager.run(probe.make(), recording())
    return lines, places[-1]


def first_other_turn(eager: Eager, traced: Probe, other: Probe) -> Place | None:
    """The last line that the model runs alike on both probes, if it then parts ways."""
    first, second = _lines_run(eager, traced)[0], _lines_run(eager, other)[0]
    pairs = enumerate(zip([*first, None], [*second, None], strict=False))
    parting = next((index for index, (a, b) in pairs if a != b), 0)
    return _lines_run(eager, traced, parting - 1)[1] if parting else None


def is_taken_both_ways(eager: Eager, probes: Iterable[Probe], place: Place) -> bool:
    """Whether the probes lead from the line at `place` to different next lines."""
    branch, turns = place.library_line or place.line, set()
    for probe in probes:
        lines = _lines_run(eager, probe)[0]
        turns.add(
            frozenset(b for a, b in zip(lines, [*lines[1:], None], strict=True) if a == branch)
        )
        if len(turns - {frozenset()}) > 1:
            return True
    return False
