"""The eager model, its probes, and how each candidate file fares on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice
from pathlib import Path

from ..compare_models import (
    HEAVY_FILE_BYTES,
    Close,
    Eager,
    Fault,
    Judge,
    Judgement,
    OnnxFile,
    Outcome,
    Probe,
    ProbeMaker,
    Ranges,
    Result,
    Tensors,
    replay,
)
from .decisions.records import Guard
from .sizes.conditions import Condition

OPEN_FILE_BYTES = 60_000_000
"""Sessions of small files stay open. Large ones take turns, for memory."""
OFF_ITS_PATH = Judgement((), Fault.VALUES, "the trace assumed other sizes")
"""For a probe that matches, but breaks a condition that binds the trace."""
Tell = Callable[[str | None, str], object]


@dataclass(eq=False)
class Candidate:
    files: list[Path]
    exporter: str
    traced_at: Probe
    repairs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assumed: Sequence[Condition] = ()
    """What the trace took for granted about sizes."""
    binding: Sequence[Condition] = ()
    """Those of them without which the file is wrong, whatever a probe shows."""
    checks: Sequence[Condition] = ()
    """The limits on sizes that the file tests."""
    guards: Sequence[Guard] = ()
    """The decisions on values that the file tests."""
    along: Callable[[Probe], OnnxFile] | None = None
    """If the file has several paths: gives the one that a probe takes, as a file of its own."""
    results: dict[Probe, Result] = field(default_factory=dict)

    def stopped_by(self, probe: Probe) -> Guard | None:
        """The guard at which the file refused `probe`, as it lacks that way."""
        judgement = self.results[probe].judgement
        message = judgement.note if judgement.fault is Fault.RUNTIME else ""
        return next((one for one in self.guards if one.why and str(one) in message), None)


def bytes_of(candidates: Iterable[Candidate]) -> int:
    return sum(file.stat().st_size for one in candidates for file in one.files)


class Trials:
    def __init__(self, eager: Eager, examples: list[Tensors], ranges: Ranges, tell: Tell) -> None:
        self.eager, self.signature, self.tell = eager, eager.signature, tell
        self.maker = ProbeMaker(
            self._run, examples, eager.signature.axes, eager.usage, ranges=ranges
        )
        self.example = self.maker.example
        self._open: dict[Candidate, OnnxFile] = {}

    def _run(self, inputs: Tensors) -> Tensors:
        self.tell(None, "")
        return self.eager(inputs)

    def _run_file(self, candidate: Candidate, inputs: Tensors) -> Tensors:
        self.tell(candidate.exporter, "")
        return self.file_of(candidate)(inputs)

    @property
    def probes(self) -> Sequence[Probe]:
        return self.maker.accepted

    def varied_axes(self) -> set[str]:
        sizes = self.example.sizes
        return {name for probe in self.probes for name in sizes if probe.sizes[name] != sizes[name]}

    def file_of(self, candidate: Candidate) -> OnnxFile:
        if candidate not in self._open:
            if bytes_of([*self._open, candidate]) > OPEN_FILE_BYTES:
                self.close()
            self._open[candidate] = OnnxFile(candidate.files[0])
        return self._open[candidate]

    def close(self) -> None:
        self._open.clear()

    def _judge(self, candidate: Candidate, probe: Probe) -> Judge:
        """Once a trace is known to be wrong, few witnesses are heard off its own path."""
        is_wrong = any(one.judgement.fault is Fault.VALUES for one in candidate.results.values())
        asked = (one for one in candidate.assumed if one.place and candidate.exporter != "both")
        if is_wrong and not all(one.holds(probe.sizes) for one in asked):
            return lambda expected, actual, seen: Close()(expected, actual, islice(seen, 3))
        return Close()

    def _verdicts(self, candidate: Candidate, probes: Sequence[Probe]) -> Iterator[bool]:
        """Whether it fails on each. The probes that it has not met are replayed in rounds."""
        new = (probe for probe in dict.fromkeys(probes) if probe not in candidate.results)
        # Where both sides do not fit the memory, each turn reads the weights from disk anew.
        room = (size := bytes_of([candidate])) / 16
        replayed = replay(self._run, partial(self._run_file, candidate), new, room)
        for probe in probes:
            while probe not in candidate.results:
                one = next(replayed)
                self.tell(candidate.exporter, "")
                if size > HEAVY_FILE_BYTES:
                    self.close()  # the witnesses need the room
                judge = self._judge(candidate, one.probe)
                candidate.results[one.probe] = one.judged(self.eager, judge)
            is_bound = all(one.holds(probe.sizes) for one in candidate.binding)
            if candidate.results[probe].outcome is Outcome.MATCHED and not is_bound:
                candidate.results[probe] = Result(probe, Outcome.FAILED, OFF_ITS_PATH)
            is_failed = candidate.results[probe].outcome is Outcome.FAILED
            yield is_failed and not candidate.stopped_by(probe)

    def fails(self, candidate: Candidate, probe: Probe) -> bool:
        return next(self._verdicts(candidate, [probe]))

    def failures(self, candidate: Candidate) -> list[Probe]:
        return list(compress(probes := self.probes, self._verdicts(candidate, probes)))

    def passes(self, candidate: Candidate) -> list[Probe]:
        failures = set(self.failures(candidate))
        return [probe for probe in self.probes if probe not in failures]

    def first_failure(self, candidate: Candidate, among: Iterable[Probe]) -> Probe | None:
        return next(compress(probes := list(among), self._verdicts(candidate, probes)), None)

    def is_flawless(self, candidate: Candidate) -> bool:
        return not self.first_failure(candidate, self.probes)

    def failure_by_values(self, candidate: Candidate, at: Probe) -> Probe | None:
        """A failure at the sizes of `at`. If there is none, sizes can tell what is still wrong."""
        return self.first_failure(candidate, (p for p in self.probes if p.sizes == at.sizes))
