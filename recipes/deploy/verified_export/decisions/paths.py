"""Trace the model along each way that its decisions can go, up to a limit."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ...compare_models import Probe
from ..sizes.conditions import Condition
from ..trials import Trials
from .records import Asked, Decision, Ending, Script
from .rehearsals import Rehearsals

MOST_PATHS = 24
"""Each `If` is three levels of a protobuf message, and readers stop at 100."""
_MOST_TRIES = 10 * MOST_PATHS
_FAR_VALUES = (30.0, 1e3, 1e5, -30.0, -1e3, 1e-3)

BEYOND_THE_LIMIT = f"a file holds at most {MOST_PATHS} paths"
OUT_OF_TIME = "the time limit came first"
UNTRACED = "the other way could not be traced"
UNREACHED = "no input was found that leads the other way, and the model fails when it is forced to"
STORES = "the other way, which no probe takes, stores something that a later call may read"
OTHER_OUTPUTS = "the other way returns other kinds of outputs, such as None"
DIFFERS = "the trace of the other way does not match the model"
ANY_NUMBER = "each number needs a path of its own"


@dataclass(eq=False)
class Path:
    """One straight-line trace. Its last outputs are the tests of its `decisions`."""

    model: ir.Model
    decisions: list[Decision]
    at: Probe
    assumed: list[Condition]
    repairs: list[str]
    is_twin: bool = False
    """It is another path's trace: a library's test led to the very same steps."""

    @property
    def script(self) -> Script:
        return {one.key: one.answer for one in self.decisions}


@dataclass(eq=False)
class Turn:
    """A decision, and where each answer leads. A text says why a way is missing, and is empty if
    the model raises an error there."""

    decision: Decision
    before: Script
    ways: dict[int, "Turn | Path | str"] = field(default_factory=dict)
    others: str = ANY_NUMBER
    """As such a text, for the numbers that are not among `ways`."""


def paths_in(tree: Turn | Path | str) -> list[Path]:
    if isinstance(tree, Turn):
        return [path for way in tree.ways.values() for path in paths_in(way)]
    return [tree] if isinstance(tree, Path) else []


class Exploration:
    """`trace(probe, script)` makes one path, or None if the exporter fails."""

    def __init__(
        self,
        trials: Trials,
        rehearsals: Rehearsals,
        trace: Callable[[Probe, Script], Path | None],
        seconds: float,
    ) -> None:
        self._trials, self._rehearsals, self._trace = trials, rehearsals, trace
        self._stop = time.thread_time() + seconds
        self._open: list[tuple[Turn, int]] = []

    def _answers(self, turn: Turn) -> Sequence[int]:
        if turn.decision.asked is Asked.TRUTH:
            return [0, 1]
        probes = self._rehearsals.taking(turn.before, self._trials.probes)
        runs = map(self._rehearsals.run, probes)
        seen = [one for run in runs for one in run.decisions if one.key == turn.decision.key]
        choices = turn.decision.choices
        if choices and choices <= MOST_PATHS and {one.choices for one in seen} <= {choices}:
            turn.others = ""
            return range(choices)
        answers = list(dict.fromkeys(one.answer for one in seen))
        return answers if len(answers) <= MOST_PATHS // 2 else []

    def _grown(self, path: Path, start: int) -> Turn | Path:
        """The turns of `path` from `start` on, whose other ways are still to be tried."""
        tree: Turn | Path = path
        fresh = []
        for index in reversed(range(start, len(path.decisions))):
            decision = path.decisions[index]
            before = {one.key: one.answer for one in path.decisions[:index]}
            tree = Turn(decision, before, {decision.answer: tree})
            fresh += [(tree, answer) for answer in self._answers(tree) if answer != decision.answer]
        for turn, answer in fresh:
            turn.ways[answer] = BEYOND_THE_LIMIT
        self._open += reversed(fresh)
        return tree

    def _lasting(self, at: Probe, script: Script, depth: int = 4) -> Script | str:
        """`script`, forced on `at` and continued so that the model returns; or why it does not."""
        run = self._rehearsals.run(at, script)
        if not run.follows(script):
            return UNREACHED
        if run.ending is Ending.RETURNED:
            return STORES if self._rehearsals.stores_more(at, script) else run.answers
        why, later = "" if run.ending is Ending.RAISED else UNREACHED, dict(script)
        for decision in (one for one in run.decisions if one.key not in script):
            if not depth or decision.asked is not Asked.TRUTH:
                return UNREACHED
            found = self._lasting(at, later | {decision.key: 1 - decision.answer}, depth - 1)
            if not isinstance(found, str):
                return found
            why, later[decision.key] = why or found, decision.answer
        return why

    def _look_for_inputs(self, at: Probe, script: Script) -> None:
        """Probe beside the numbers that this path compares with, and far from the example."""
        comparisons = self._rehearsals.run(at, script).comparisons
        numbers = [float(number) for one in comparisons for number in one.numbers]
        for constants in (*([number] for number in numbers[-4:]), _FAR_VALUES):
            if not any(self._rehearsals.taking(script, self._trials.probes)):
                usage = replace(
                    self._trials.eager.usage, constants=[*constants], whole_constants=[]
                )
                self._trials.maker.add_constants(usage, sizes=False)

    def _attempts(self, turn: Turn, answer: int) -> Iterator[tuple[Probe, Script] | str]:
        """Inputs that may give this way's trace, the most faithful first."""
        at, script = paths_in(turn)[0].at, turn.before | {turn.decision.key: answer}
        forced = self._lasting(at, script)
        if forced != "":
            self._look_for_inputs(at, script)
            probes = sorted(self._trials.probes, key=lambda p: (p.sizes != at.sizes, p.foreign))
            natural = next(self._rehearsals.taking(script, probes), None)
            if natural and (natural.sizes == at.sizes or isinstance(forced, str)):
                yield natural, self._rehearsals.run(natural).answers
        yield forced if isinstance(forced, str) else (at, forced)

    def _twin(self, turn: Turn, answer: int) -> Path | None:
        if turn.decision.is_own:
            return None
        known = paths_in(turn)[0]
        script = self._lasting(known.at, turn.before | {turn.decision.key: answer})
        if isinstance(script, str) or not self._rehearsals.computes_alike(
            known.at, known.script, script
        ):
            return None
        decisions = self._rehearsals.run(known.at, script).decisions
        return replace(known, decisions=decisions, is_twin=True)

    def _way(self, first: Path, turn: Turn, answer: int) -> Turn | Path | str:
        expected = [*turn.before.items(), (turn.decision.key, answer)]
        if twin := self._twin(turn, answer):
            return self._grown(twin, len(expected))
        for attempt in self._attempts(turn, answer):
            if isinstance(attempt, str):
                return attempt
            path = self._trace(*attempt)
            if path and _output_types(path) != _output_types(first):
                return OTHER_OUTPUTS
            if path and _fits(path, first, expected):
                return self._grown(path, len(expected))
        return UNTRACED

    def _is_met(self, way: tuple[Turn, int]) -> bool:
        script = way[0].before | {way[0].decision.key: way[1]}
        return any(self._rehearsals.taking(script, self._trials.probes))

    def run(self, first: Path) -> Turn | Path:
        tree = self._grown(first, 0)
        for _ in range(_MOST_TRIES):
            if not self._open:
                break
            is_full = len(paths_in(tree)) >= MOST_PATHS
            is_late = time.thread_time() > self._stop
            # If not all will fit, the ways that probes take come first.
            is_tight = len(paths_in(tree)) + len(self._open) > MOST_PATHS // 2 and not is_full
            way = next(filter(self._is_met, self._open * is_tight), self._open[0])
            self._open.remove(way)
            turn, answer = way
            if not (is_full or is_late):
                turn.ways[answer] = self._way(first, turn, answer)
            elif (
                self._lasting(paths_in(turn)[0].at, turn.before | {turn.decision.key: answer}) == ""
            ):
                turn.ways[answer] = ""
            elif not is_full:
                turn.ways[answer] = OUT_OF_TIME
        return tree


def _output_types(path: Path) -> list[object]:
    outputs = list(path.model.graph.outputs)
    return [value.dtype for value in outputs[: len(outputs) - len(path.decisions)]]


def _fits(path: Path, first: Path, expected: Sequence[tuple[object, int]]) -> bool:
    """Whether `path` went the way that was asked, and can share a file with `first`."""
    return list(path.script.items())[: len(expected)] == list(expected) and all(
        condition.holds(first.at.sizes) for condition in path.assumed if condition.is_own
    )
