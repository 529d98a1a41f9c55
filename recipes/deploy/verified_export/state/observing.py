"""Find the state that one call writes and a later one needs."""

import contextlib
import dis
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from torch import Tensor, nn

from ...compare_models import Eager, Place, Probe, differ
from .cells import MISSING, Cell, Path, Snapshot, Step, is_iterator
from .flow import Flow, Reach, Source, is_read_by_torch
from .histories import Histories
from .ownership import is_users_code
from .records import State, Variable, describe, variable_of
from .watching import Function, Moment, Position, Watch

_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE")
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "insert", "setdefault", "pop"}
_MUTATORS |= {"setattr", "register_buffer", "copy_", "add_", "mul_", "fill_", "lerp_", "next"}
_WORK, _FEWEST_PROBES, _OPERATOR_WORK = 100_000_000, 8, 40_000


@contextlib.contextmanager
def left_as_found(model: nn.Module) -> Iterator[Snapshot]:
    """Put back what copies of `model` share with it, such as globals, closures and classes."""
    found = Snapshot(model)
    try:
        yield found
    finally:
        found.restore()


def _may_write(code: CodeType, function: Function) -> bool:
    """Whether `code` could store something, on an input that is not the example."""
    if code.co_name == "__init__":
        return False
    steps = list(dis.get_instructions(code))
    if is_users_code(code.co_filename):
        outer = [s for s in steps if s.opname == "STORE_DEREF" and s.argval in code.co_freevars]
        stores = [step for step in steps if step.opname in _STORES]
        return bool(outer or stores or _MUTATORS & set(code.co_names))
    # A library stores much that is local to the call, so only what it does to a module counts.
    if not any(isinstance(one, nn.Module) for one in function.locals.get("self", {}).values()):
        return False
    return "register_buffer" in code.co_names or any(
        step.opname == "STORE_ATTR" and "self" in str(before.argval)
        for before, step in itertools.pairwise(steps)
    )


def _level(probe: Probe) -> float:
    return sum(
        tensor.real.double().nan_to_num(0, 0, 0).sum().item() for tensor in probe.make().values()
    )


def _affordable(eager: Eager, probes: Sequence[Probe]) -> list[Probe]:
    """All of them for a cheap model, and otherwise a spread from low to high and small to large."""
    work = eager.usage.activation_bytes + _OPERATOR_WORK * (eager.usage.operators + 10)
    count, (example, *rest) = max(_WORK // work, _FEWEST_PROBES) // 2, probes
    alike = sorted((probe for probe in rest if probe.sizes == example.sizes), key=_level)
    others = sorted((p for p in rest if p not in alike), key=lambda probe: probe.volume)
    chosen = {example}
    for some in filter(None, (alike, others)):
        chosen |= {some[round(i * (len(some) - 1) / (count - 1))] for i in range(count)}
    return [probe for probe in probes if probe in chosen]


def _sources(cell: Cell, cells: dict[Path, Cell]) -> Iterator[Source]:
    """Every name under which code can come by `cell`, or by a container around it."""
    is_mutable = isinstance(cell.value, Tensor | set) or hasattr(cell.value, "__array_interface__")
    aliases = [one for one in cells.values() if is_mutable and one.value is cell.value]
    waiting: deque[tuple[Cell, tuple[Any, ...]]] = deque((one, ()) for one in {cell, *aliases})
    seen = set()
    while waiting:
        one, inner = waiting.popleft()
        if one in seen:
            continue
        seen.add(one)
        kind, key = one.path[-1]
        if kind == "item" or (kind == "attribute" and isinstance(one.holder, tuple)):
            is_fixed = isinstance(key, str)
            inner = (key, *inner) if is_fixed else ()
            waiting += ((above, inner) for above in cells.values() if above.value is one.holder)
        if kind in ("attribute", "global"):
            yield Source(key, True, one.holder if kind == "attribute" else one.home, inner)
        if kind in ("global", "closure", "default"):
            yield Source(key, False, one.holder.__code__ if kind == "default" else None, inner)


class _Inquiry:
    def __init__(self, histories: Histories) -> None:
        self._histories, self._watch = histories, histories.watch

    def _moment(self, path: Path, calls: Sequence[Probe]) -> Moment | None:
        self._histories.replay(calls[:-1])
        return self._watch.first_write(path, calls[-1].make())

    def _flow(self, path: Path, **filters: Callable[[CodeType, Position], bool]) -> Flow:
        cells = self._histories.written[path]
        return Flow(self._watch.functions, _sources(cells[path], cells), **filters)

    def reach(self, path: Path) -> Reach | bool:
        """Where what an earlier call left at `path` is read, on its way to an output."""
        histories = self._histories
        cell, is_carried = histories.written[path][path], path in histories.carried
        if is_carried and is_read_by_torch(cell.holder, cell.key):
            # A norm that updates its statistics is in training mode, and does not use them.
            return not isinstance(cell.holder, nn.modules.batchnorm._NormBase) or (
                isinstance(cell.value, nn.Parameter)
            )
        if not (reach := self._flow(path).reach()):
            return False
        if not is_carried:
            moment = self._moment(path, histories.by_values[path])
            return self._flow(path, is_new=moment.is_past).reach() or False if moment else reach
        if self._grows_at_its_end(path) and (moment := self._moment(path, histories.calls[path])):
            return self._flow(path, ends_anew=moment.is_past).reach() or False
        return reach

    def _grows_at_its_end(self, path: Path) -> bool:
        """Whether `path` is in a list to which each call appends what it has computed."""
        histories, above = self._histories, variable_of(path)
        if not isinstance(histories.written[path][above].value, list):
            return False
        ends, calls = [], max(histories.by_values.values(), key=len, default=[])
        for some in (calls, calls[1:]):
            histories.replay(some)
            cells = self._watch.cells()
            count = len(cells[above].value) if above in cells else 0
            ends.append(
                (count, getattr(cells.get((*above, Step("item", count - 1))), "mark", MISSING))
            )
        return ends[0][0] > ends[1][0] > 0 and ends[0][1] == ends[1][1]

    def is_read_first(self, path: Path) -> bool:
        """Whether it is more than a copy of other state, made anew before each use."""
        calls = self._histories.calls[path]
        if not (moment := self._moment(path, [*calls, calls[-1]])):
            return True
        (flow := self._flow(path, is_new=moment.is_past)).reach()
        return bool(flow.reads)

    def matters(self, path: Path) -> bool:
        """Whether forgetting it changes the output that was shown to depend on earlier calls."""
        *earlier, last = self._histories.shown
        remembered = self._histories.replay(self._histories.shown)
        self._histories.replay(earlier)
        start, above = self._watch.start, variable_of(path)
        if above in start.cells:
            start.restore(above)
        elif cell := self._watch.cells().get(above):
            start.remove(cell)
        outputs = self._histories.attempt(last)
        return remembered is not None and outputs is not None and differ(remembered, outputs)

    def variable(self, path: Path, reach: Reach | bool) -> Variable:
        histories, above = self._histories, variable_of(path)
        cells, calls = histories.written[path], histories.calls[path]
        moment = None if is_iterator(cells[path].value) else self._moment(path, calls)
        place = moment.place if moment else None
        if place is None and isinstance(reach, Reach):
            module = type(self._watch.model).__name__
            place = Place(module, (reach.site[0].co_filename, reach.site[1]))
        first = self._watch.start.cells.get(above)
        found = describe(above, cells, first.value if first else None, place)
        return replace(found, has_source=not isinstance(reach, Reach) or reach.has_source)


def _harmful(histories: Histories) -> list[Variable]:
    inquiry, reached = _Inquiry(histories), dict[Path, tuple[Path, Reach | bool]]()
    paths = [path for path in histories.written if path[-1].kind != "link"]
    judged: dict[Any, Reach | bool] = {}
    for path in sorted(paths, key=lambda path: path not in histories.carried):
        above, is_carried = variable_of(path), path in histories.carried
        if above not in reached and (is_carried or path in histories.by_values):
            if (above, is_carried) not in judged:
                judged[above, is_carried] = inquiry.reach(path)
            if reach := judged[above, is_carried]:
                reached[above] = path, reach
    found = list(reached.values())
    if len(found) > 1:
        found = [one for one in found if inquiry.is_read_first(one[0])] or found
    if histories.shown and not found:
        each = {variable_of(path): path for path in reversed(paths)}.values()
        found = [(path, False) for path in [p for p in each if inquiry.matters(p)] or each]
    tops = {variable_of(path) for path, _ in found}
    return [
        inquiry.variable(path, reach)
        for path, reach in found
        if not any(variable_of(path)[:n] in tops for n in range(len(variable_of(path))))
    ]


def find_state(
    eager: Eager,
    probes: Sequence[Probe],
    as_found: Snapshot | None = None,
    latent: Sequence[Path] = (),
) -> State | None:
    """The state of the model that no file could follow, or None if it has none.

    `probes` begins with the example. The others are run only if the model may write something.
    `as_found` is from `left_as_found`, and undoes what earlier runs wrote to shared places.
    `latent` is from `latent_state`.
    """
    if as_found:
        as_found.restore()
    histories = Histories(watch := Watch(eager))
    example = probes[0]
    try:
        first = watch.call(example.make())
        wrote = histories.changes([example]) or watch.wrote_in_place
        second = histories.attempt(example)
        cells = watch.cells() if wrote else watch.start.cells
        for path in (
            path for path, cell in cells.items() if is_iterator(cell.value) or path in latent
        ):
            histories.written[path], histories.calls[path] = cells, [example]
            histories.carried.add(path)
        if wrote or any(itertools.starmap(_may_write, watch.functions.items())):
            histories.explore(_affordable(eager, probes))
        variables = _harmful(histories) if histories.written else []
        is_shown = bool(histories.shown)
        if not variables and second is not None and differ(first, second):
            # Something is out of sight. It is state, and not noise, if a new copy starts alike.
            watch.restart()
            is_shown = not differ(first, Watch(eager).call(example.make()))
    finally:
        watch.restart()
    return State(tuple(variables), is_shown) if variables or is_shown else None
