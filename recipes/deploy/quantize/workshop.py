"""Turn plans into files, and measure those on the search's samples."""

import itertools
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

from ..compare_models import Tensors
from ..onnx_export import save
from ..ort_threads import time_in_turn
from .bench import Bench
from .budgets import Answer
from .building import build
from .disk import blame_the_disk
from .forms import Plan
from .intervals import Forecast, Scores
from .ladder import Costs
from .layers import in_units, layers_in
from .preparing import prepare
from .repairs import Repairs
from .running import Runner
from .samples import Batch, first_rows, rows_in
from .survey import survey

_CALIBRATED_ROWS, _LIGHT_BYTES, _STEERING_ROWS, _PROBED_ROWS = 64, 8_000_000, 128, 32
_STEERING_WORK, _PROBING_WORK = 1e12, 4e10
"""In multiplications: the most for scoring a candidate beyond its first rows, and for a glance."""


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Outlook:
    """How a candidate does on the search's samples."""

    score: float
    distance: float
    forecasts: Sequence[Forecast]

    def chance(self, rows: int) -> float:
        """That a verdict on so many `rows` passes it."""
        return math.prod(forecast.chance(rows) for forecast in self.forecasts)


@dataclass(frozen=True)
class Speed:
    """The float model's time over the candidate's."""

    work: float
    """In the time that the CPU spent on it, which a busy neighbour hardly changes."""
    clock: float
    """In the quickest round of each. On one thread, it is the `work`."""


class Workshop:
    def __init__(
        self,
        bench: Bench,
        folder: Path,
        names: Sequence[str],
        threads: int,
        portable: bool,
        deadline: float,
    ) -> None:
        self.bench, self.threads, self.deadline = bench, threads, deadline
        self._folder, self._names, self._numbers = folder, names, itertools.count()
        self.files = [folder / f"float.{number}.onnx" for number in range(len(names))]
        bench.tell("fusing the float graph")
        try:
            for summary, file in zip(bench.parts.summaries, self.files, strict=True):
                prepare(summary, file)
        except Exception as error:  # the runtime's exceptions share no base class
            self.blame_the_disk(error)
            raise ValueError(f"the float graph cannot be prepared: {error}") from error
        models = [ir.load(file, "protobuf") for file in self.files]
        units = in_units([a for part, model in enumerate(models) for a in layers_in(model, part)])
        if not units:
            raise ValueError("the graph has no float32 Conv, MatMul, Gemm or embedding weights")
        search, is_light = bench.samples.search, bench.parts.bytes < _LIGHT_BYTES
        watched = first_rows(search, _CALIBRATED_ROWS * (4 if is_light else 1))
        bench.tell(f"watching its layers on {rows_in(watched)} samples")

        def run(sessions: Sequence[object]) -> None:
            for _, inputs in bench.scoring.answers(watched):
                Runner(sessions, bench.calls)(inputs)
                bench.tell("")

        seen = survey(self.files, models, units, run, len(watched))
        self.repairs = Repairs(models, units, seen, portable)
        self.costs = Costs(self.repairs, rows_in(watched))
        # The repairs were fitted to the first samples, which would therefore flatter them.
        fresh = max(rows_in(search) - rows_in(watched), _STEERING_ROWS)
        self.steering = first_rows(
            search[::-1], min(fresh, max(self.affordable(_STEERING_WORK), _STEERING_ROWS))
        )

    def affordable(self, work: float) -> int:
        """The samples that so many multiplications run."""
        return int(work / (self.costs.all_products + 1))

    def blame_the_disk(self, error: Exception) -> None:
        blame_the_disk(error, self._folder, self.bench.parts.bytes)

    def tick(self) -> None:
        self.bench.tell("")
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def write(self, plan: Plan) -> list[list[Path]]:
        """The files of each part, under their final names in a folder of their own."""
        (folder := self._folder / f"candidate.{next(self._numbers)}").mkdir()
        try:
            return [
                save(build(file, part, plan, self.repairs, self.tick), folder / self._names[part])
                for part, file in enumerate(self.files)
            ]
        except BaseException:
            shutil.rmtree(folder)
            raise

    def sketch(self, plan: Plan, repairs: Repairs | None = None) -> Runner:
        """Quick if few layers are converted, as the others' weights stay where they are."""
        files = [file.with_name(f"sketch.{file.name}") for file in self.files]
        for part, (source, file) in enumerate(zip(self.files, files, strict=True)):
            ir.save(build(source, part, plan, repairs or self.repairs, self.tick), file, "protobuf")
        return Runner.open(files, self.bench.calls)

    def _cut(self, inputs: Tensors, rows: int) -> Tensors:
        count = len(next(iter(inputs.values())))
        rows = rows if self.bench.calls.has_free_batch else count
        return {name: x[:rows] if x.shape[:1] == (count,) else x for name, x in inputs.items()}

    @cached_property
    def _probes(self) -> list[Answer]:
        scoring, rows = (
            self.bench.scoring,
            min(max(self.affordable(_PROBING_WORK), 2), _PROBED_ROWS),
        )
        batches = first_rows(self.steering, rows - rows % self.steering[0].rows or rows)
        cut = [self._cut(inputs, rows) for _, inputs in scoring.answers(batches)]
        return [(scoring.reference(inputs), inputs) for inputs in cut]

    def distance(self, plan: Plan) -> float:
        """How far `plan` moves the outputs of a few samples."""
        runner, scoring = self.sketch(plan), self.bench.scoring
        return sum(
            scoring.budget.distance(wanted, scoring.outputs(runner, inputs), inputs)
            for wanted, inputs in self._probes
        )

    def outlook(self, runner: Runner) -> Outlook:
        """A candidate that is far outside the budget is not shown all the samples."""
        scoring, budget = self.bench.scoring, self.bench.budget
        scores, noises, distances = Scores(), list[float](), list[float]()
        for number, batch in enumerate(self.steering, 1):
            wanted, inputs = scoring.answer(batch)
            got = scoring.outputs(runner, inputs)
            if any(got[name].shape != wanted[name].shape for name in wanted):
                raise RuntimeError("its outputs have other shapes")
            expected, noise = budget.expected(wanted, got, inputs)
            scores += [expected[row] for row in batch.counted(expected)]
            noises += [noise[row] for row in batch.counted(expected) if noise]
            distances.append(budget.distance(wanted, got, inputs))
            self.tick()
            is_time_to_ask = len(scores) >= _PROBED_ROWS and not number & (number - 1)
            if is_time_to_ask and any(
                one.loss - 3 * one.doubt > one.allowed for one in budget.forecasts(scores, noises)
            ):
                break
        if not scores:
            raise ValueError("no sample can be scored, as all are padding or repeats")
        mean = sum(distances) / len(distances)
        return Outlook(budget.estimate(scores).mean, mean, budget.forecasts(scores, noises))

    @cached_property
    def typical(self) -> Tensors:
        """A batch of the data's median size."""
        by_size: list[Batch] = sorted(self.steering, key=lambda batch: batch.file.stat().st_size)
        return self.bench.scoring.answer(by_size[len(by_size) // 2])[1]

    @cached_property
    def _timed_reference(self) -> Runner:
        reference, calls = self.bench.scoring.reference, self.bench.calls
        threads = reference.sessions[0].get_session_options().intra_op_num_threads
        return (
            reference
            if threads == self.threads
            else Runner.open(self.bench.parts.files, calls, self.threads)
        )

    def speed(self, files: Sequence[Path], rows: int | None, carefully: bool = False) -> Speed:
        """On the first `rows` of a typical batch. With None, on as many as a glance affords."""
        batch = self._cut(self.typical, rows or max(self.affordable(_PROBING_WORK), 1))
        rows = len(next(iter(batch.values())))
        sides = self._timed_reference, Runner.open(files, self.bench.calls, self.threads)
        rounds = min(max(self.affordable(_PROBING_WORK * (8 if carefully else 2)) // rows, 3), 15)
        old, new = time_in_turn(
            {n: partial(s, batch) for n, s in enumerate(sides)}, rounds=rounds
        ).values()
        work = old.cpu / new.cpu
        return Speed(work, work if self.threads == 1 else min(old.rounds) / min(new.rounds))
