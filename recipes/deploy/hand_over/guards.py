"""Inputs that the guards of a file must refuse."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..replay import run_probe
from .choosing import Named
from .records import Record, call_of, probe_of

_MOST = 3


class Guards:
    """Runs probes in `sessions`, and keeps one for each of the `conditions` that stops any."""

    def __init__(self, sessions: Sequence[Any], conditions: Sequence[str]) -> None:
        self._sessions, self._conditions = sessions, conditions
        self._found: dict[str, Record] = {}

    def stop(self, probe: Record) -> bool:
        """Whether a guard refuses `probe`. A guard's node has its condition for a name."""
        try:
            list(run_probe(self._sessions, probe) if self._conditions else ())
        except Exception as error:  # the runtime's exceptions share no base class
            if named := [one for one in self._conditions if one in str(error)]:
                guard, calls = max(named, key=len), probe["calls"]
                self._found.setdefault(guard, probe_of(f"{probe['name']}, to refuse", calls, guard))
                return True
        return False

    def probes(self, suspects: Iterable[Named]) -> list[Record]:
        """Those that were kept, after a try of the `suspects`."""
        for name, inputs in suspects if self._conditions else ():
            if len(self._found) >= min(_MOST, len(self._conditions)):
                break
            self.stop(probe_of(name, [call_of(inputs)]))
        return list({one["name"]: one for one in self._found.values()}.values())[:_MOST]
