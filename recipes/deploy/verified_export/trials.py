"""The eager model, its probes, and how each candidate file fares on them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ..compare_models import (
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
    verify,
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

    @property
    def probes(self) -> Sequence[Probe]:
        return self.maker.accepted

    def varied_axes(self) -> set[str]:
        sizes = self.example.sizes
        return {name for probe in self.probes for name in sizes if probe.sizes[name] != sizes[name]}

    def file_of(self, candidate: Candidate) -> OnnxFile:
        if candidate not in self._open:
            files = [file for one in [*self._open, candidate] for file in one.files]
            if sum(file.stat().st_size for file in files) > OPEN_FILE_BYTES:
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

    def fails(self, candidate: Candidate, probe: Probe) -> bool:
        if probe not in candidate.results:
            self.tell(candidate.exporter, "")
            file, judge = self.file_of(candidate), self._judge(candidate, probe)
            (candidate.results[probe],) = verify(self.eager, file, [probe], judge).results
        result = candidate.results[probe]
        if result.outcome is Outcome.MATCHED and not all(
            c.holds(probe.sizes) for c in candidate.binding
        ):
            result = candidate.results[probe] = Result(probe, Outcome.FAILED, OFF_ITS_PATH)
        return result.outcome is Outcome.FAILED and not candidate.stopped_by(probe)

    def failures(self, candidate: Candidate) -> list[Probe]:
        return [probe for probe in self.probes if self.fails(candidate, probe)]

    def passes(self, candidate: Candidate) -> list[Probe]:
        return [probe for probe in self.probes if not self.fails(candidate, probe)]

    def first_failure(self, candidate: Candidate, among: Iterable[Probe]) -> Probe | None:
        return next((probe for probe in among if self.fails(candidate, probe)), None)

    def is_flawless(self, candidate: Candidate) -> bool:
        return not self.first_failure(candidate, self.probes)

    def failure_by_values(self, candidate: Candidate, at: Probe) -> Probe | None:
        """A failure at the sizes of `at`. If there is none, sizes can tell what is still wrong."""
        return self.first_failure(candidate, (p for p in self.probes if p.sizes == at.sizes))
