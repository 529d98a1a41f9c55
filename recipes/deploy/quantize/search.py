"""Look for the fastest or smallest candidate that meets the budget on the search's own data."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from ..compare_models import Tensors
from ..ort_threads import time_in_turn
from .damage import Damage, Ranking
from .disk import blame_the_disk
from .intervals import Scores
from .methods import Layer, Method, with_neighbours
from .report import Trial
from .running import Calls, Runner, Scoring
from .samples import Batch

FASTER, SMALLER = 1.05, 0.9
"""A speed-up and a size ratio that count as a gain."""
PASSES, MISSES = "within the budget", "misses the budget"
_CALIBRATION_ROWS, _RANKING_VALUES, _GLANCE = 64, 300_000, 24


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Candidate:
    file: Path
    trial: Trial
    method: Method
    kept: Sequence[Damage]
    total_damage: float = 0


def _merit(trial: Trial, goal: str) -> float:
    """Above 1, it is a gain."""
    if trial.speedup is None or trial.size_ratio is None:
        return 0
    return trial.speedup / FASTER if goal == "speed" else SMALLER / trial.size_ratio


@dataclass
class Search:
    source: Path
    """The prepared float file."""
    layers: Sequence[Layer]
    reference: Runner
    calls: Calls
    scoring: Scoring
    batches: Sequence[Batch]
    verdict_rows: int
    float_bytes: int
    threads: int
    deadline: float
    tell: Callable[[str], object]

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []
        self.passed: list[Candidate] = []
        self.ran_out_of_time = False
        self._built: dict[tuple[str, int], Candidate] = {}
        self._rankings: dict[str, list[Damage]] = {}
        self._files = (self.source.with_name(f"{number}.onnx") for number in itertools.count())

    def _tick(self) -> None:
        self.tell("")
        if time.monotonic() > self.deadline:
            raise _OutOfTime

    @cached_property
    def typical(self) -> Tensors:
        """A batch of the data's median size."""
        by_size = sorted(self.batches, key=lambda batch: batch.file.stat().st_size)
        return self.calls.prepared(by_size[len(by_size) // 2].load())

    def _calibration(self) -> Iterator[dict[str, Any]]:
        totals = itertools.accumulate((batch.rows for batch in self.batches), initial=0)
        for batch, before in zip(self.batches, totals, strict=False):
            if before < _CALIBRATION_ROWS:
                yield self.reference.feed(batch.load())

    @cached_property
    def _ranking(self) -> Ranking:
        batch = self.typical
        values = sum(tensor.numel() for tensor in batch.values())
        if self.calls.has_free_batch and (values > _RANKING_VALUES or self.calls.is_decoder):
            batch = {name: tensor[:2] for name, tensor in batch.items()}
        return Ranking(self.source, self.layers, self.reference.feed(batch), self.threads)

    def speedup(self, candidate: Runner, batch: Tensors, rounds: int) -> tuple[float, float, float]:
        calls = {"float": partial(self.reference, batch), "new": partial(candidate, batch)}
        timings = time_in_turn(calls, rounds=rounds)
        return timings["new"].speedup_over(timings["float"])

    def _score(self, runner: Runner) -> tuple[float, bool]:
        """The score, and whether the verdict's data can be expected to support the budget."""
        budget, scores, rows = self.scoring.budget, Scores(), 0
        for batch in self.batches:
            scores += self.scoring.scores(runner, batch)
            rows += batch.rows
            self._tick()
            if rows >= _GLANCE and scores and budget.estimate(scores).high < budget.least:
                return budget.estimate(scores).mean, False
        if not scores:
            raise ValueError("no sample can be scored, as all are padding or repeats")
        expected = budget.estimate(scores, self.verdict_rows / rows)
        return expected.mean, expected.low >= budget.least

    def _try(self, method: Method, count: int, worth: Callable[[Trial], bool]) -> Candidate:
        """Build and time it, and score it if it is `worth` that. Nothing is measured twice."""
        if (known := self._built.get((method.name, count))) and (
            known.trial.score is not None or not worth(known.trial)
        ):
            return known
        self._tick()
        ranked = self._rankings.get(method.name, [])
        keep, file = {damage.layer.name for damage in ranked[:count]}, next(self._files)
        if keep and method.spreads:
            keep = with_neighbours(onnx.load(self.source).graph, keep, self.layers)
        trial = Trial(method.name, count, None, None, None, "")
        try:
            method(self.source, file, keep, self._calibration)
            runner = Runner(file, self.calls, self.threads)
            speedup = self.speedup(runner, self.typical, rounds=5)[1]
            trial = replace(
                trial, size_ratio=file.stat().st_size / self.float_bytes, speedup=speedup
            )
        except Exception as error:  # quantisers and runtimes raise all kinds
            blame_the_disk(error, self.source.parent, self.float_bytes)
            trial = replace(trial, outcome=f"fails with {' '.join(str(error).split())[:160]}")
        else:
            trial = replace(trial, outcome="no gain")
            if worth(trial):
                try:
                    score, passes = self._score(runner)
                    if passes and method.overflows_at < math.inf:
                        passes = not any(one.overflows for one in self._ranked(method)[count:])
                    trial = replace(trial, score=score, outcome=PASSES if passes else MISSES)
                except RuntimeError as error:
                    trial = replace(trial, speedup=None, outcome=f"fails: {str(error)[:160]}")
        candidate = Candidate(file, trial, method, ranked[:count], sum(one.error for one in ranked))
        if known:
            self.trials.remove(known.trial)
        self._built[method.name, count] = candidate
        self.trials.append(trial)
        self.tell(str(trial))
        if trial.outcome == PASSES:
            self.passed.append(candidate)
        else:
            file.unlink(missing_ok=True)
        return candidate

    def _ranked(self, method: Method) -> list[Damage]:
        if method.name not in self._rankings:
            self.tell(f"ranking the layers by the damage of {method.name}")
            try:
                self._rankings[method.name] = self._ranking(method, self._tick)
            except _OutOfTime:
                raise
            except Exception as error:
                blame_the_disk(error, self.source.parent, self.float_bytes)
                self.tell(f"the layers cannot be ranked: {' '.join(str(error).split())[:160]}")
                self._rankings[method.name] = []
        return self._rankings[method.name]

    def culprit(self, methods: Sequence[Method]) -> tuple[Method, Damage] | None:
        """The one layer that ruins a method, if a method missed the budget and there is one."""
        missed = {trial.method for trial in self.trials if trial.outcome == MISSES}
        for method in [method for method in methods if method.name in missed][:1]:
            with contextlib.suppress(_OutOfTime):
                ranked = self._ranked(method)
                total = sum(damage.error for damage in ranked)
                if ranked and ranked[0].why and ranked[0].error > total / 3:
                    return method, ranked[0]
        return None

    def _keep_fewest(self, method: Method, worth: Callable[[Trial], bool]) -> None:
        """Keep 1, 2, 4, ... of the worst layers in float, then halve the last gap."""
        most = len(self._ranked(method)) - 1
        too_few, count = 0, min(1, most)
        while count > too_few and self._try(method, count, worth).trial.outcome == MISSES:
            too_few, count = count, min(2 * count, most)
        enough = count
        while enough - too_few > max(1, too_few // 4):
            middle = (too_few + enough) // 2
            tried = self._try(method, middle, lambda t: worth(t) or self._has_passed(method, t))
            if tried.trial.outcome == MISSES:
                too_few = middle
            else:
                enough = middle

    def _has_passed(self, method: Method, trial: Trial) -> bool:
        """With fewer layers in float than one that passed, it is no worse than that one."""
        is_measured = trial.speedup is not None
        return is_measured and any(one.trial.method == method.name for one in self.passed)

    def more_careful(self, unlucky: Candidate, goal: str) -> list[Candidate]:
        """The same method with twice the layers in float, if that passes and is still a gain."""
        method = unlucky.method
        try:
            count = min(2 * unlucky.trial.kept or 2, len(self._ranked(method)) - 1)
            if count > unlucky.trial.kept:
                candidate = self._try(method, count, lambda trial: _merit(trial, goal) > 1)
                return [candidate] * (candidate in self.passed)
        except _OutOfTime:
            self.ran_out_of_time = True
        return []

    def run(self, methods: Sequence[Method], goal: str) -> list[Candidate]:
        """The candidates that passed and bring a gain, the best first."""

        merit = partial(_merit, goal=goal)

        def worth(trial: Trial) -> bool:
            return merit(trial) > max([1, *(merit(one.trial) for one in self.passed)])

        try:
            firsts = {method: self._try(method, 0, worth).trial for method in methods}
            for method in sorted(methods, key=lambda method: -merit(firsts[method])):
                if firsts[method].outcome == MISSES and worth(firsts[method]):
                    self._keep_fewest(method, worth)
        except _OutOfTime:
            self.ran_out_of_time = True
        # Within a method, fewer layers in float is better, whatever a noisy clock says.
        best = {one.trial.method: 0.0 for one in self.passed}
        for one in self.passed:
            best[one.trial.method] = max(best[one.trial.method], merit(one.trial))
        gains = [one for one in self.passed if best[one.trial.method] > 1]
        return sorted(gains, key=lambda one: (-best[one.trial.method], one.trial.kept))
