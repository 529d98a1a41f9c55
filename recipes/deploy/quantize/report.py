"""What a quantisation found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..compare_models import Finding

_LISTED_LAYERS = 8


@dataclass(frozen=True)
class KeptLayer:
    """A layer that stays in float, and why."""

    module: str
    node: str
    file: str | None
    line: int | None
    why: str

    def __str__(self) -> str:
        return f"{self.module}{f' ({self.file}:{self.line})' * bool(self.file)}: {self.why}"


@dataclass(frozen=True)
class Trial:
    """One candidate of the search. What was not measured is None."""

    method: str
    kept: int
    """How many layers it keeps in float."""
    size_ratio: float | None
    speedup: float | None
    score: float | None
    """On the search's part of the data."""
    outcome: str

    def __str__(self) -> str:
        figures = {"score {:.4g}": self.score, "{:.2f}x the size": self.size_ratio}
        figures["{:.2f}x the speed"] = self.speedup
        shown = [text.format(value) for text, value in figures.items() if value is not None]
        name = self.method + f" with {self.kept} in float" * bool(self.kept)
        return f"{name}: {', '.join([*shown, self.outcome])}"


@dataclass(frozen=True)
class Report:
    """The verdict, the file and the evidence. `str(report)` is the text to show."""

    verdict: Literal["verified", "refused"]
    files: list[Path] = field(default_factory=list)
    size_ratio: float | None = None
    """New over old."""
    speedup: float | None = None
    """Old time over new, at the shapes of the data."""
    score: float | None = None
    """On the part of the data that the search never saw. For a metric, its mean change."""
    kept_float: list[KeptLayer] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    method: str | None = None
    budget: str | None = None
    interval: tuple[float, float] | None = None
    samples: int = 0
    """How many the score rests on."""
    speedup_at_batch_1: float | None = None
    machine: str = ""
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = ["Refused: no file was written."]
        if self.verdict == "verified":
            lines = [f"Verified: {', '.join(map(str, self.files))}, by {self.method}."]
        lines += [f"Budget: {self.budget}."] * bool(self.budget)
        if self.interval:
            low, high = self.interval
            unseen = f"{self.samples:,} samples that the search never saw"
            lines.append(f"Score: {self.score:.4f} (95% from {low:.4f} to {high:.4f}) on {unseen}.")
        if self.verdict == "verified":
            single = f", and {one:.2f}x at batch 1" if (one := self.speedup_at_batch_1) else ""
            lines.append(f"Size: {self.size_ratio:.2f}x. Speed: {self.speedup:.2f}x{single}.")
        lines += [f"Measured on: {self.machine}."] * bool(self.machine)
        lines += [f"Kept in float: {layer}." for layer in self.kept_float[:_LISTED_LAYERS]]
        if rest := self.kept_float[_LISTED_LAYERS:]:
            lines.append(f"Kept in float: {len(rest)} more, which the JSON report lists.")
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"Tried {trial}." for trial in self.trials if self.verdict == "refused"]
        return "\n".join([*lines, *map(str, self.findings)])
