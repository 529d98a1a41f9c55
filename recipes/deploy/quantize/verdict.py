"""Hold the search's choices to everything that the search did not check."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ..compare_models import (
    Close,
    OnnxFile,
    ProbeMaker,
    RunError,
    Tensors,
    as_inputs,
    axes_of,
    verify,
)
from ..onnx_inspect import Summary, summarize
from .intervals import Scores
from .running import Runner
from .samples import BATCH, rows_in
from .search import FASTER, SAFE, Candidate, Search

LOOKS = 2
"""The unseen samples give this many verdicts at most, and the interval allows for it."""
_CHEAP_WORK, _MOST_CHEAP_ROWS = 5e11, 10_000
"""Samples are used beyond need while they take no more multiplications than this."""
_NEARLY, _MORE = 0.98, 4


def _interface_fault(summary: Summary, file: Path, example: Tensors) -> str | None:
    """Free axes must stay free, and the sizes that the float file refuses must stay refused."""
    if [(v.name, v.dtype, v.shape) for v in summarize(file).inputs] != [
        (v.name, v.dtype, v.shape) for v in summary.inputs
    ]:
        return "it declares other inputs"
    original, candidate = OnnxFile(summary.path), OnnxFile(file)
    maker = ProbeMaker(original, [example], axes_of(summary), original.usage)
    for axis, size in maker.example.sizes.items():
        for other in (size + 1, size // 2 or 3, 2 * size):
            maker.add({axis: other})
    for failure in verify(original, candidate, maker.accepted, Close(math.inf)).failures:
        return f"it fails at {failure.probe}: {failure.judgement.note}"
    for probe in maker.rejected:
        try:
            candidate(probe.make())
        except RunError:
            continue
        return f"it accepts {probe}, which the float file refuses"
    return None


@dataclass(frozen=True)
class Look:
    candidate: Candidate
    scores: Scores
    rows: int
    passes: bool


class Verdict:
    def __init__(self, search: Search) -> None:
        self._search, self._shop, self._bench = search, search.shop, search.shop.bench
        self.looks: list[Look] = []
        self.losses: list[str] = []
        self.speedup = 0.0
        self.speedup_at_batch_1: float | None = None
        self.most_distance = math.inf
        """The next candidate must be closer to the float model than this."""

    def _slowness(self, candidate: Candidate, goal: str) -> str | None:
        shop, calls = self._shop, self._bench.calls
        self._bench.tell(f"timing {candidate.trial.name}")
        speed = shop.speed(candidate.graphs, BATCH, carefully=True)
        single = (
            shop.speed(candidate.graphs, 1, carefully=True).clock if calls.has_free_batch else None
        )
        self.speedup, self.speedup_at_batch_1 = speed.clock, single
        if goal == "speed" and (min(speed.work, speed.clock) < FASTER or (single or 1) < 1):
            at_one = f", and {single:.2f}x at batch 1" if single else ""
            return f"is not reliably faster: {speed.clock:.2f}x{at_one}"
        return None

    def _misfit(self, candidate: Candidate) -> str | None:
        shop, calls = self._shop, self._bench.calls
        if calls.is_decoder and not candidate.graphs[1:]:  # its own steps meet many sizes
            return None
        feed = as_inputs(self._bench.scoring.reference.feed(shop.typical))
        example = {name: x[:1] for name, x in feed.items()} if calls.has_free_batch else feed
        fault = _interface_fault(self._bench.parts.summaries[0], candidate.graphs[0], example)
        return fault and f"is no replacement, as {fault}"

    def _rows_for(self, candidate: Candidate) -> int:
        """Settled before any unseen sample is scored, so that stopping favours no outcome."""
        rows, most = self._bench.budget.fewest_samples, self._search.rows
        enough = _NEARLY * self._search.chance(candidate)
        while rows < most and candidate.outlook and candidate.outlook.chance(rows) < enough:
            rows = math.ceil(rows * 1.1)
        return max(min(rows, most), min(self._shop.affordable(_CHEAP_WORK), _MOST_CHEAP_ROWS))

    def _look(self, candidate: Candidate, rows: int) -> bool:
        """Raises RuntimeError if the candidate fails on a sample."""
        bench, batches = self._bench, self._bench.samples.unseen(rows)
        bench.tell(f"scoring it on {rows_in(batches):,} samples that the search never saw")
        known = next((look for look in self.looks if look.candidate is candidate), None)
        new = batches[len(bench.samples.unseen(known.rows)) :] if known else batches
        scores = bench.scores(Runner.open(candidate.graphs, bench.calls), new)
        scores += known.scores if known else []
        self.looks.append(Look(candidate, scores, rows_in(batches), bench.budget.is_met(scores)))
        return self.looks[-1].passes

    def _more_would_do(self, look: Look) -> int:
        """How many samples are likely to settle a verdict that was too close to call, or 0."""
        forecasts = self._bench.budget.forecasts(look.scores)
        for times in (2, _MORE, _MORE**2):
            if math.prod(one.chance(look.rows * times) for one in forecasts) >= SAFE:
                rows = rows_in(self._bench.samples.unseen(look.rows * times))
                return (
                    rows
                    * (rows > look.rows)
                    * (math.prod(one.chance(rows) for one in forecasts) >= SAFE - 0.1)
                )
        return 0

    def _loss(self, candidate: Candidate) -> str | None:
        """Why the unseen samples do not pass it."""
        try:
            if self._look(candidate, self._rows_for(candidate)):
                return None
            rows = len(self.looks) < LOOKS and self._more_would_do(self.looks[-1])
            if rows and self._look(candidate, rows):
                return None
        except RuntimeError as error:
            return f"fails on a sample: {error}"
        return f"does not pass, as {self._bench.budget.result(self.looks[-1].scores).words}"

    def passes(self, candidate: Candidate, goal: str) -> bool:
        if loss := self._slowness(candidate, goal):
            self._search.built[candidate.plan] = replace(candidate, work=1)
        elif loss := self._misfit(candidate) or self._loss(candidate):
            self.most_distance = candidate.distance / 2
        self.losses += [f"{candidate.trial.name} {loss}"] * bool(loss)
        return not loss
