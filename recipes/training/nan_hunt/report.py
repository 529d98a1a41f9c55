"""What a hunt found, and how it reads."""

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Phase(StrEnum):
    """The part of a step in which a bad value first appeared."""

    DATA = "data"
    WEIGHTS = "weights"
    """A weight or a buffer was bad before the step began."""
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    UNKNOWN = "unknown"
    """The replay did not show where. No cause is named."""


@dataclass(frozen=True)
class Origin:
    """The birthplace of a NaN or an infinity that reached the loss, a gradient or a weight."""

    phase: Phase
    what: str
    module: str | None = None
    """As in `named_modules`: empty for the model itself, and None for code outside it."""
    file: str | None = None
    line: int | None = None
    """For the backward pass, the forward line that is being differentiated; for bad data or
    weights, the first line to use them; for the optimizer, the call of `step`."""
    samples: tuple[int, ...] = ()
    """Positions in the batch or micro-batch. Empty unless an experiment singled some out."""

    @property
    def code(self) -> str:
        """The text of the source line, or "" if it is unknown."""
        return linecache.getline(self.file or "", self.line or 0).strip()

    def __str__(self) -> str:
        lines = [f"Phase:   {self.phase}: {self.what}"]
        if self.module is not None:
            lines.append(f"Module:  {self.module or '(the model itself)'}")
        if self.samples:
            more = f" and {len(self.samples) - 10} more" if len(self.samples) > 10 else ""
            lines.append(f"Samples: {', '.join(map(str, self.samples[:10]))}{more}")
        if self.file:
            lines.append(f"Line:    {self.file}:{self.line}: {self.code}")
        return "\n".join(lines)


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity appeared in `step`. Print it for the pass, module, samples and line.

    `origin` is the first place where one arose, and `others` are any more that may have
    contributed. `step`, `micro_batch` and `rank` all count from 0.
    """

    def __init__(
        self,
        origins: Sequence[Origin],
        step: int,
        micro_batch: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(origins, step, micro_batch, rank)
        self.origin, *self.others = origins
        self.step = step
        """How many steps the guard had finished before, with those that a scaler skipped."""
        self.micro_batch = micro_batch
        """How many calls of `backward` had added to these gradients before. None in `step()`."""
        self.rank = rank
        """Under DDP, the first rank that found a cause. The micro-batch and samples are its own."""

    def __str__(self) -> str:
        also = [f"\n\nThis may have contributed too:\n{other}" for other in self.others[:3]]
        counts = {"step": self.step, "micro-batch": self.micro_batch, "rank": self.rank}
        when = ", ".join(f"{name} {count}" for name, count in counts.items() if count is not None)
        return f"NaN or infinity in {when}\n{self.origin}{''.join(also)}"
