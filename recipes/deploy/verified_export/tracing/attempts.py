"""One trace by one exporter, turned into candidate files."""

# Needs from pip: onnxscript
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript
from torch import Tensor

from ...compare_models import Place, Probe, causes_of, place_of_error
from ...onnx_export import NO_ROOM, Exporter, quietly, save, to_onnx
from ..repairs import Repairs
from ..sizes.boundaries import add_boundary
from ..sizes.conditions import Condition, parse_condition
from ..sizes.graph_edits import declare_output_shapes, share_tied_weights
from ..trials import Candidate, Trials
from .deadline import deadline
from .legacy_watch import LegacyWatch, is_branch
from .torch_internals import place_of_failed_node, recording_shape_conditions

MAX_CONDITIONS = 24
"""Per trace, of the model's own and again of those from inside torch."""


@dataclass(frozen=True)
class ExportFailure:
    exporter: str
    kind: str
    """The name of the exception's type."""
    message: str
    place: Place | None


def _failure(exporter: str, error: Exception) -> ExportFailure:
    root = error if isinstance(error, TimeoutError) else causes_of(error)[-1]
    place = place_of_error(error) or place_of_failed_node(error)
    return ExportFailure(exporter, type(root).__name__, str(root), place)


class Attempts:
    def __init__(self, trials: Trials, folder: Path, name: str, time_limit: float) -> None:
        self.trials, self.time_limit = trials, time_limit
        self.keep_nan = not all(map(math.isfinite, trials.eager.usage.constants))
        self.candidates: list[Candidate] = []
        self.failures: list[ExportFailure] = []
        self.conditions: dict[str, Condition] = {}
        """What any trace assumed, by source."""
        self._paths = (folder / str(number) / name for number in itertools.count())

    def store(self, model: ir.Model) -> list[Path]:
        declare_output_shapes(model, self.trials.maker.output_shapes)
        share_tied_weights(model)
        self.trials.close()  # a session holds a copy of the weights, and so does saving
        path = next(self._paths)
        path.parent.mkdir()
        return save(model, path)

    def _learn(self, texts: dict[str, Place | None], at: Probe) -> list[Condition]:
        """Remember the conditions of one trace, and probe on both sides of the new ones."""
        found: dict[str, Condition] = {}
        for text, place in sorted(texts.items(), key=lambda item: (not item[1], len(item[0]))):
            alike = sum(bool(one.place) == bool(place) for one in found.values())
            if alike < MAX_CONDITIONS and (condition := parse_condition(text, at.sizes, place)):
                found.setdefault(condition.source, condition)
        for source, condition in found.items():
            known = self.conditions.get(source)
            if known is None or (condition.place and not known.place):
                self.conditions[source] = condition
                if condition.place or all(condition.holds(p.sizes) for p in self.trials.probes):
                    add_boundary(self.trials.maker, condition, at.sizes)
        return list(found.values())

    def _value_branches(self, watch: LegacyWatch) -> list[Place]:
        """Where the legacy trace decided by values. What stopped the other exporter adds to that:
        a branch on how many elements a mask kept, or on an `.item()` from an earlier line."""
        stops = [one.place for one in self.failures if "GuardOnDataDependent" in one.kind]
        # Libraries often guard such a line with `is_tracing()`, so only the user's own count.
        branches = [place for place in stops if place and place.is_users and is_branch(place)]
        return watch.decisions + branches + (watch.conversions if stops else [])

    def _trace(
        self, exporter: Exporter, at: Probe, strict: bool
    ) -> tuple[ir.Model, Candidate] | None:
        signature, repairs = self.trials.signature, Repairs(exporter, keep_nan=self.keep_nan)
        axes, texts, watches = list(signature.axes.values()), dict[str, Place | None](), list[Any]()

        @contextlib.contextmanager
        def during_trace(tensors: Sequence[Tensor]) -> Iterator[None]:
            if exporter == "dynamo":
                watches.append(recording_shape_conditions(tensors, axes, texts.setdefault))
            else:
                watches.append(LegacyWatch(tensors, axes, at.sizes, texts.setdefault))
            with repairs.tracing(), watches[-1]:
                yield

        options: dict[str, Any] = (
            {"optimize": False, "strict": strict} if exporter == "dynamo" else {}
        )
        try:
            with deadline(self.time_limit):
                model = repairs.prepare(self.trials.eager.fresh())
                options |= {"during_trace": during_trace, **repairs.options}
                traced = to_onnx(model, signature, at.make(), exporter, **options)
                repairs.mend(traced)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise
            self.failures.append(_failure(exporter, error))
            self.trials.tell(exporter, f"{exporter} exporter failed: {self.failures[-1].kind}")
            self._learn(texts, at)
            return None
        candidate = Candidate([], exporter, at, [*repairs.applied], assumed=self._learn(texts, at))
        if strict:
            candidate.repairs = ["traced in strict mode, which keeps int(size) dynamic"]
        if isinstance(watch := watches[-1], LegacyWatch):
            candidate.repairs.append("used the legacy exporter")
            candidate.frozen_values = watch.decisions + watch.conversions
            candidate.value_branches = self._value_branches(watch)
        if at is not self.trials.example:
            candidate.repairs.append(f"traced at {at} instead of the example")
        return traced, candidate

    def _optimized(self, model: ir.Model) -> ir.Model | None:
        self.trials.tell("dynamo", "")
        try:
            with deadline(self.time_limit), quietly():
                return onnxscript.optimizer.optimize(model.clone())
        except Exception:
            return None

    def _offer(self, candidate: Candidate, model: ir.Model) -> Candidate:
        self.candidates.append(replace(candidate, files=self.store(model), results={}))
        # A fault of the export's own shows only on one side of the file's own constants.
        self.trials.maker.add_constants(self.trials.file_of(self.candidates[-1]).usage)
        return self.candidates[-1]

    def export(self, exporter: Exporter, at: Probe, strict: bool = False) -> Iterator[Candidate]:
        """The exporter's usual file; then, if asked for more, the same trace left unoptimised."""
        self.trials.tell(
            exporter, f"exporting with the {'strict ' * strict}{exporter} exporter: {at}"
        )
        if traced := self._trace(exporter, at, strict):
            model, candidate = traced
            if exporter == "dynamo":
                if optimized := self._optimized(model):
                    offered = self._offer(candidate, optimized)
                    del optimized
                    yield offered
                candidate.repairs = [*candidate.repairs, "turned the optimizer off"]
            yield self._offer(candidate, model)
