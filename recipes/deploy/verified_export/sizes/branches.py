"""Repair a frozen branch: trace its other sides too, and join the exports under an If."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...compare_models import Probe
from ...onnx_export import Exporter
from ..tracing.attempts import Attempts
from ..trials import Candidate
from .binding import unless_implied
from .boundaries import add_random
from .conditions import Condition
from .graph_edits import Fork, files_in, join

MAX_CLASSES = 12
_QUICKER_FIRST: tuple[Exporter, ...] = ("legacy", "dynamo")
_ROUNDS, _FRESH_PROBES = 4, 12


def _fit(
    probes: set[Probe], right_on: dict[Path, set[Probe]], tests: list[Condition]
) -> Fork | Path | None:
    """A decision tree that sends each probe to a file that is right on it."""
    for file, right in right_on.items():
        if probes <= right:
            return file
    splits = []
    for test in tests:
        yes = {probe for probe in probes if test.holds(probe.sizes)}
        if yes and yes != probes:
            best = [
                max(len(side & right) for right in right_on.values())
                for side in (yes, probes - yes)
            ]
            splits.append((sum(best), test, yes))
    if not splits:
        return None
    _, test, yes = max(splits, key=lambda split: split[0])
    then, otherwise = _fit(yes, right_on, tests), _fit(probes - yes, right_on, tests)
    return Fork(test, then, otherwise) if then and otherwise else None


def _questions(tree: Fork | Path) -> list[str]:
    if isinstance(tree, Path):
        return []
    return [tree.condition.source, *_questions(tree.then), *_questions(tree.otherwise)]


def _routes(tree: Fork | Path, *so_far: Condition) -> Iterator[tuple[Sequence[Condition], Path]]:
    """Each file, with the conditions that lead to it."""
    if isinstance(tree, Path):
        yield so_far, tree
    else:
        yield from _routes(tree.then, *so_far, tree.condition)
        yield from _routes(tree.otherwise, *so_far, tree.condition.opposite())


class Branching:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts, self._trials = attempts, attempts.trials
        self._traced: list[Probe] = []
        self._stop = time.thread_time() + 2 * attempts.time_limit

    def _is_sound(self, candidate: Candidate) -> bool:
        return not self._trials.failure_by_values(candidate, candidate.traced_at)

    def _parts(self) -> list[Candidate]:
        """The exports that can serve a class, the best first."""
        singles = [c for c in self._attempts.candidates if c.exporter != "both"]
        sound = [c for c in singles if self._is_sound(c)]
        return sorted(sound, key=lambda c: len(self._trials.failures(c)))

    def _tests(self) -> list[Condition]:
        # `int(size)` makes a class of each size, and no number of exports would cover them.
        later = {item for probe in self._traced for item in probe.sizes.items()}
        later -= {*self._trials.example.sizes.items()}
        asked = [c for c in self._attempts.conditions.values() if c.place and c.pinned not in later]
        return asked + [Condition(f"{axis} == 1") for axis in self._trials.example.sizes]

    def _exporters(self) -> Sequence[Exporter]:
        """Those that have traced the model."""
        working = {candidate.exporter for candidate in self._attempts.candidates}
        return [exporter for exporter in _QUICKER_FIRST if exporter in working]

    def _next_to_trace(self) -> Probe | None:
        """A probe that every export gets wrong, of a class that has not been traced."""
        parts, tests = self._parts(), self._tests()

        def class_of(probe: Probe) -> list[bool]:
            return [bool(test.holds(probe.sizes)) for test in tests]

        done = [
            class_of(probe) for probe in self._traced + [self._trials.example] * bool(self._traced)
        ]
        wrong = [p for p in self._trials.probes if all(self._trials.fails(c, p) for c in parts)]
        example = self._trials.example
        new = [p for p in wrong if class_of(p) not in done and p is not example and not p.foreign]

        def oddness(probe: Probe) -> tuple[int, ...]:
            same = sum(size == example.sizes[axis] for axis, size in probe.sizes.items())
            ones = sum(size == 1 for size in probe.sizes.values())
            return ones, same, abs(probe.volume - example.volume)

        return min(new, key=oddness, default=None)

    def _trace_other_classes(self) -> Candidate | None:
        """Returns an export that needs no If, should one turn up."""
        while len(self._traced) < MAX_CLASSES - 1 and time.thread_time() < self._stop:
            probe = self._next_to_trace()
            if probe is None:
                break
            self._traced.append(probe)
            for candidate in (
                c for e in self._exporters() for c in self._attempts.export(e, probe)
            ):
                if self._trials.is_flawless(candidate):
                    return candidate
                others = [p for p in self._trials.passes(candidate) if p.sizes != probe.sizes]
                if others and self._is_sound(candidate):
                    break
        return None

    def _joined(self) -> Candidate | None:
        parts = {part.files[0]: part for part in self._parts()}
        right_on = {file: set(self._trials.passes(part)) for file, part in parts.items()}
        covered = set().union(*right_on.values())
        tree = _fit(covered, right_on, self._tests()) if parts else None
        if not isinstance(tree, Fork) or len(files_in(tree)) > MAX_CLASSES:
            return None
        used = [parts[file] for file in files_in(tree)]
        repairs = [one for part in used for one in part.repairs]
        questions = ", ".join(dict.fromkeys(_questions(tree)))
        repairs.append(f"joined {len(used)} exports under an If on {questions}")
        files = self._attempts.store(join(tree, self._trials.signature))
        bound = ((route, c) for route, file in _routes(tree) for c in parts[file].binding)
        example = self._trials.example
        return Candidate(
            files,
            "both",
            example,
            repairs=list(dict.fromkeys(repairs)),
            notes=list(dict.fromkeys(note for part in used for note in part.notes)),
            assumed=[one.as_at(example.sizes) for one in self._attempts.conditions.values()],
            binding=[*filter(None, (unless_implied(self._trials, *one) for one in bound))],
            guards=[guard for part in used for guard in part.guards],
        )

    def repair(self) -> Candidate | None:
        """A flawless candidate, if there is one. A partial join is left among the attempts."""
        for _ in range(_ROUNDS):
            candidate = self._trace_other_classes() or self._joined()
            if candidate is None:
                return None
            if candidate not in self._attempts.candidates:
                self._attempts.candidates.append(candidate)
            if not self._trials.is_flawless(candidate):
                return None
            # It was chosen to fit the probes so far, so only new ones can test it.
            add_random(self._trials.maker, _FRESH_PROBES)
            for condition in candidate.binding:
                add_random(self._trials.maker, 1, [condition.opposite()])
            if self._trials.is_flawless(candidate):
                return candidate
        return None
