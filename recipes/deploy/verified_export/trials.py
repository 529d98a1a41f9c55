"""The eager model, its probes, and how each candidate file fares on them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..compare_models import (
    Eager,
    OnnxFile,
    Outcome,
    Place,
    Probe,
    ProbeMaker,
    Ranges,
    Result,
    Tensors,
    verify,
)
from .sizes.conditions import Condition

OPEN_FILE_BYTES = 60_000_000
"""Sessions of small files stay open. Large ones take turns, for memory."""
Tell = Callable[[str | None, str], object]


@dataclass(eq=False)
class Candidate:
    files: list[Path]
    exporter: str
    traced_at: Probe
    repairs: list[str] = field(default_factory=list)
    frozen_values: Sequence[Place] = ()
    """Where the trace turned an input's values into Python ones."""
    value_branches: Sequence[Place] = ()
    """Those of them where Python then decided by the value."""
    assumed: Sequence[Condition] = ()
    """What the trace took for granted about sizes."""
    results: dict[Probe, Result] = field(default_factory=dict)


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

    def fails(self, candidate: Candidate, probe: Probe) -> bool:
        if probe not in candidate.results:
            self.tell(candidate.exporter, "")
            (candidate.results[probe],) = verify(
                self.eager, self.file_of(candidate), [probe]
            ).results
        return candidate.results[probe].outcome is Outcome.FAILED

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
