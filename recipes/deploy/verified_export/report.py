"""What an export found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..compare_models import Finding, Measurement, Result
from .diagnosis.explain import brief

_LISTED_OUTPUTS, _LISTED_GUARDS = 4, 12


@dataclass(frozen=True)
class ProbeResult:
    """One input that was tried: the sizes of its free axes, and its kind of values."""

    sizes: dict[str, int]
    values: str
    result: Literal["matched", "blocked", "failed", "dropped", "not run"]
    """Blocked: a guard of the file refuses it. Dropped: the eager model rejects it."""
    note: str = ""

    @classmethod
    def of(cls, result: Result) -> "ProbeResult":
        """The plain record of one of `verify`'s results."""
        probe, note = result.probe, brief(result.judgement.note)
        return cls(dict(probe.sizes), probe.values, result.outcome.value, note)


@dataclass(frozen=True)
class Report:
    """The verdict, the files to ship, and the evidence. `str(report)` is the text to show."""

    verdict: Literal["verified", "restricted", "refused"]
    files: list[Path] = field(default_factory=list)
    probes: list[ProbeResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """The file's guards: what it demands of its inputs' sizes and values, and checks."""
    outputs: list[Measurement] = field(default_factory=list)
    """Each output's measured error, and the bound that it was held to."""
    notes: list[str] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    """Kinds of values, each with the reason."""
    flags: list[str] = field(default_factory=list)
    """If the free axes were found by experiment: the flags that say the same."""

    def summary(self) -> str:
        """The verdict, repairs, conditions and first finding, without the measurements."""
        if self.verdict == "refused":
            return f"Refused: no file was written.\n{self.findings[0]}"
        matched = [probe for probe in self.probes if probe.result == "matched"]
        sizes: dict[str, list[int]] = {}
        for axis, size in (pair for probe in matched for pair in probe.sizes.items()):
            sizes.setdefault(axis, []).append(size)
        spans = "".join(f", {axis} {min(seen)} to {max(seen)}" for axis, seen in sizes.items())
        lines = [f"{self.verdict.capitalize()}: {', '.join(map(str, self.files))}"]
        lines.append(f"Matched the eager model on {len(matched)} probes{spans}.")
        lines += [f"Free axes: {' '.join(self.flags)}"] * bool(self.flags)
        lines += [f"Repair: {repair}" for repair in self.repairs]
        lines += [f"The file checks that {one}." for one in self.conditions[:_LISTED_GUARDS]]
        if more := len(self.conditions[_LISTED_GUARDS:]):
            lines.append(f"It has {more} more guards, which the report's conditions list.")
        return "\n".join([*lines, *map(str, self.findings[:1])])

    def __str__(self) -> str:
        if self.verdict == "refused":
            return self.summary()
        lines = [self.summary(), *(f"Output {one}." for one in self.outputs[:_LISTED_OUTPUTS])]
        if rest := self.outputs[_LISTED_OUTPUTS:]:
            worst = max(rest, key=lambda one: one.max_rel)
            lines.append(f"Of {len(rest)} more outputs, the least exact is {worst}.")
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"Tried: {'; '.join(self.tried)}.", f"Not tried: {'; '.join(self.not_tried)}."]
        return "\n".join(lines)
