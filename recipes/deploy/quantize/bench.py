"""The float model, the samples and the budget, which every candidate is held against."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .accuracy import Accuracy
from .budgets import Budget
from .defaults import default_budget
from .intervals import Scores
from .parts import Parts
from .perplexity import Perplexity
from .running import Calls, Runner, Scoring
from .samples import BATCH, Batch, Samples, first_rows, rows_in

_SURVEYED_ROWS = 256


class Bench:
    def __init__(
        self,
        parts: Parts,
        examples: Iterable[Any],
        folder: Path,
        budget: Budget | None,
        are_classes: bool | None,
        are_shuffled: bool,
        progress: Callable[[str], object] | None,
        outputs: Sequence[str] = (),
    ) -> None:
        self.parts, self.calls = parts, Calls(parts, outputs)
        self.tell = tell = progress or (lambda message: None)
        tell("reading the examples")
        share = (budget or Budget).search_share
        self.samples = Samples(
            self._ticking(examples), parts.summaries[0], folder, share, are_shuffled
        )
        try:
            self.scoring = Scoring(Runner.open(parts.files, self.calls))
        except Exception as error:  # the runtime's exceptions share no base class
            raise ValueError(f"ONNX Runtime cannot load {parts.files[-1]}: {error}") from error
        surveyed = first_rows(
            self.samples.search, _SURVEYED_ROWS // (1 + 7 * self.calls.is_decoder)
        )

        def answers() -> Iterable[Any]:
            return self._ticking(self.scoring.answers(surveyed))

        if budget is None:
            budget = (
                Perplexity() if self.calls.is_decoder else default_budget(answers(), are_classes)
            )
        self.scoring.budget = self.budget = budget.fitted(answers())
        tell(f"the budget is {self.budget}")

    def _ticking(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.tell("")
            yield item

    def fewest_rows(self) -> int:
        """For the float file itself to be shown to meet the budget, or 0 if no number would do."""
        batch = self.samples.search[0]
        if not (scores := self.scoring.scores(self.scoring.reference, batch)):
            return self.budget.fewest_samples
        counts = (round(self.budget.fewest_samples * 1.03**power) for power in range(400))
        return next((n for n in counts if self.budget.is_met(scores, n / batch.rows)), 0)

    def too_few(self, needed: int) -> str | None:
        """In words, if there are fewer samples than even a flawless file has `needed`."""
        rows = rows_in(self.samples.unseen(needed or math.inf))
        if needed and rows >= needed:
            return None
        in_all = math.ceil(needed / (1 - self.budget.search_share)) + BATCH
        total = f"about {in_all:,} distinct ones in all" if needed else "far more"
        return f"Too few samples: {rows} are left for the verdict, and {self.budget} takes {total}"

    def scores(self, candidate: Runner, batches: Sequence[Batch]) -> Scores:
        """Raises RuntimeError if the candidate fails."""
        scores = Scores()
        for batch in batches:
            scores += self.scoring.scores(candidate, batch)
            self.tell("")
        if not scores:
            raise ValueError("no sample can be scored, as all are padding, repeats or unlabelled")
        return scores

    def notes(self) -> list[str]:
        """What the budget leaves out."""
        outputs, budget = self.scoring.answer(self.samples.search[0])[0], self.budget
        notes = []
        if unjudged := [name for name in outputs if name not in budget.judged(outputs)]:
            notes.append(f"The budget does not cover {', '.join(unjudged)}.")
        if isinstance(budget, Accuracy) and budget.unused_labels:
            notes.append(f"The labels were not used, as {budget.unused_labels}.")
        if isinstance(budget, Perplexity) and self.parts.files[1:]:
            notes.append("The perplexity is that of the float model's own answers.")
        return notes
