"""What a quantisation found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..compare_models import Finding

_LISTED_LAYERS = 8


@dataclass(frozen=True)
class KeptLayer:
    """A layer that stays in float or was smoothed, and why."""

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
    """What the search's part of the data leads one to expect."""
    outcome: str

    @property
    def name(self) -> str:
        """The method, and how many layers it keeps in float."""
        return self.method + f" with {self.kept} in float" * bool(self.kept)

    def __str__(self) -> str:
        figures = {"score {:.4g}": self.score, "{:.2f}x the size": self.size_ratio}
        figures["{:.2f}x the speed"] = self.speedup
        shown = [text.format(value) for text, value in figures.items() if value is not None]
        return f"{self.name}: {', '.join([*shown, self.outcome])}"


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
    """On the part of the data that the search never saw. For an accuracy or a metric it is the
    mean change, and for a perplexity that of a token's log-probability."""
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
    result: str | None = None
    """The score and its interval, in words."""
    before: float | None = None
    """The float model's accuracy, perplexity or metric, where the data can show that."""
    after: float | None = None
    smoothed: list[KeptLayer] = field(default_factory=list)
    """The layers whose outliers were moved into their weights."""

    def __str__(self) -> str:
        lines = ["Refused: no file was written."]
        if self.verdict == "verified":
            files = (file for file in self.files if file.suffix.lower() in (".onnx", ".data"))
            lines = [f"Verified: {', '.join(map(str, files))}, by {self.method}."]
        lines += [f"Budget: {self.budget}."] * bool(self.budget)
        if self.result:
            lines.append(
                f"Result: on {self.samples:,} samples that the search never saw, {self.result}."
            )
        if self.verdict == "verified":
            single = f", and {one:.2f}x at batch 1" if (one := self.speedup_at_batch_1) else ""
            lines.append(f"Size: {self.size_ratio:.2f}x. Speed: {self.speedup:.2f}x{single}.")
        lines += [f"Measured on: {self.machine}."] * bool(self.machine)
        more = f" So were {len(self.smoothed) - 1} more layers with outliers." * (
            len(self.smoothed) > 1
        )
        lines += [f"Smoothed: {layer}.{more}" for layer in self.smoothed[:1]]
        lines += [f"Kept in float: {layer}." for layer in self.kept_float[:_LISTED_LAYERS]]
        if rest := self.kept_float[_LISTED_LAYERS:]:
            lines.append(f"Kept in float: {len(rest)} more, which the JSON report lists.")
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"Tried {trial}." for trial in self.trials if self.verdict == "refused"]
        return "\n".join([*lines, *map(str, self.findings)])
