"""Run the same inputs with and without earlier calls, and see which cells and outputs follow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...compare_models import Probe, Tensors, differ
from .cells import Cell, Path
from .watching import Watch

Changes = dict[Path, Any]
"""The marks of the cells that are not as they were at the start."""


def _apart(first: Changes, second: Changes) -> set[Path]:
    return {p for p in first.keys() | second.keys() if first.get(p, ()) != second.get(p, ())}


@dataclass
class Histories:
    watch: Watch
    written: dict[Path, dict[Path, Cell]] = field(default_factory=dict)
    """Each cell that changed, with all the cells of a time when it existed."""
    calls: dict[Path, list[Probe]] = field(default_factory=dict)
    """Calls from the start, of which the last changes the cell."""
    by_values: dict[Path, list[Probe]] = field(default_factory=dict)
    """Cells that depend on the input's values, with two probes that leave them different."""
    carried: set[Path] = field(default_factory=set)
    """Cells that depend on more than the latest input and the sizes seen."""
    shown: list[Probe] = field(default_factory=list)
    """Calls of which the last gives other outputs than it does alone."""

    def changes(self, calls: Sequence[Probe]) -> Changes:
        start, now = self.watch.start.cells, self.watch.cells()
        changes = self.watch.start.changes(now)
        for path in changes:
            self.written.setdefault(path, now if path in now else start)
            self.calls.setdefault(path, list(calls))
        return changes

    def replay(self, calls: Sequence[Probe]) -> Tensors | None:
        """The outputs of the last of `calls` from the start, or None if the model raises."""
        self.watch.restart()
        outputs = None
        for probe in calls:
            outputs = self.attempt(probe)
        return outputs

    def attempt(self, probe: Probe) -> Tensors | None:
        try:
            return self.watch.call(probe.make())
        except Exception:  # what was kept may not fit another size; that gives no wrong output
            return None

    def explore(self, probes: Sequence[Probe]) -> None:
        """`probes` begins with the example."""
        example, alone = probes[0], dict[Probe, tuple[Tensors, Changes]]()
        shapes = {p: tuple(tensor.shape for tensor in p.make().values()) for p in probes}
        by_shape: dict[Any, list[Probe]] = defaultdict(list)
        for probe in probes:
            if (outputs := self.replay([probe])) is not None:
                alone[probe] = outputs, self.changes([probe])
                by_shape[shapes[probe]].append(probe)
        for first, *others in by_shape.values():
            for other in others:
                for path in _apart(alone[first][1], alone[other][1]):
                    self.by_values.setdefault(path, [first, other])
        if example not in alone or not self.written:
            return
        again = self.replay([example])
        repeats = again is not None and not differ(again, alone[example][0])

        alike = by_shape[shapes[example]]
        others = sorted((p for p in alone if p not in alike), key=lambda probe: probe.volume)
        # Each cell gets a turn at being written before the example, and after it.
        writers = {calls[-1] for calls in self.calls.values()} & {*alike[1:]}
        runs = [[probe, example] for probe in alike if probe in writers]
        runs += [[example, *alike, example], [*others, *others[-2::-1], example] if others else []]
        for run in runs:
            calls: list[Probe] = []
            self.watch.restart()
            for probe in run:
                calls.append(probe)
                if (outputs := self.attempt(probe)) is None:
                    self.watch.restart()
                    calls = []
                    continue
                if repeats and not self.shown and differ(alone[probe][0], outputs):
                    self.shown = list(calls)
                if all(one in alike for one in calls):
                    self.carried |= _apart(alone[probe][1], self.changes(calls))
        if others:  # something may count the changes of size
            self.replay(cycle := [others[0], example] * 2)
            before = self.changes(cycle)
            if all(self.attempt(probe) is not None for probe in cycle[:2]):
                self.carried |= _apart(before, self.changes([*cycle, *cycle[:2]]))
