"""The traces of one exporter, turned into candidate files."""

# Needs from pip: onnxscript
import functools
import itertools
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import onnxscript

from ...compare_models import OnnxFile, Probe, usage_of
from ...onnx_export import Exporter, quietly, save
from ...onnx_inspect import load_graph
from ..decisions.deciding import Setting
from ..decisions.evidence import holds_when_forced, unexported_decision
from ..decisions.joining import join_paths, straight
from ..decisions.paths import Exploration, Path, Turn, paths_in
from ..decisions.records import Script
from ..decisions.rehearsals import Rehearsals
from ..decisions.steps import share_weights
from ..sizes.binding import binding_conditions
from ..sizes.boundaries import add_boundary
from ..sizes.conditions import Condition, Question, parse_condition
from ..sizes.graph_edits import add_checks, declare_output_shapes, share_tied_weights
from ..sizes.restriction import stated_limits
from ..trials import OPEN_FILE_BYTES, Candidate, Trials, bytes_of
from .deadline import deadline
from .settings import settings_to_try
from .tracer import ExportFailure, Tracer

MOST_INNER_CONDITIONS = 24
"""Per trace, of those from inside torch. All that the model's code asks for are kept."""


class Unexported(Exception):
    """Stands for a decision that the model makes only while it is not being exported."""


class Attempts:
    def __init__(self, trials: Trials, folder: pathlib.Path, name: str, time_limit: float) -> None:
        self.trials, self.time_limit = trials, time_limit
        self.keep_nan = not all(map(math.isfinite, trials.eager.usage.constants))
        self.candidates: list[Candidate] = []
        self.failures: list[ExportFailure] = []
        self.conditions: dict[str, Condition] = {}
        """What any trace assumed, by source."""
        self.eager = Rehearsals(trials, Setting(), False, time_limit)
        self.takers: list[Probe] = []
        """For each path, a probe that takes it."""
        self._paths = (folder / str(number) / name for number in itertools.count())

    def store(self, model: ir.Model) -> list[pathlib.Path]:
        declare_output_shapes(model, self.trials.maker.output_shapes)
        share_tied_weights(model)
        self.trials.close()  # a session may hold a copy of the weights
        path = next(self._paths)
        path.parent.mkdir()
        return save(model, path)

    def _learn(self, questions: Iterable[Question], at: Probe) -> list[Condition]:
        """Remember the conditions of one trace, and probe on both sides of the new ones."""
        found: dict[str, Condition] = {}
        texts: dict[str, Question] = {}
        for question in sorted(questions, key=lambda q: (not q.is_own, not q.place, len(q.text))):
            texts.setdefault(question.text, question)
        for question in texts.values():
            is_full = sum(not one.place for one in found.values()) >= MOST_INNER_CONDITIONS
            if not is_full and (condition := parse_condition(question, at.sizes)):
                found.setdefault(condition.source, condition)
        for source, condition in found.items():
            known = self.conditions.get(source)
            if known is None or (condition.place and not known.place):
                self.conditions[source] = condition
                if condition.place or all(condition.holds(p.sizes) for p in self.trials.probes):
                    add_boundary(self.trials.maker, condition, at.sizes)
        return list(found.values())

    def _optimized(self, model: ir.Model) -> ir.Model | None:
        self.trials.tell("dynamo", "")
        try:
            with deadline(self.time_limit), quietly():
                return onnxscript.optimizer.optimize(model.clone())
        except Exception:
            return None

    def _offer(self, candidate: Candidate, model: ir.Model) -> Candidate:
        trials = self.trials
        # A fault of the export's own shows only on one side of the file's own constants.
        trials.maker.add_constants(usage_of(model))
        # With its limits in from the start, a file that is right needs verifying only once.
        if checks := stated_limits(candidate, trials) * (candidate.traced_at is trials.example):
            add_checks(model, trials.signature, checks)
        candidate = replace(candidate, files=self.store(model), checks=checks, results={})
        if bytes_of([candidate]) > OPEN_FILE_BYTES:
            # The exporter's own copies, such as convolutions with their BatchNorm, can now go.
            for name, stored in load_graph(candidate.files[0]).graph.initializers.items():
                model.graph.initializers[name].const_value = stored.const_value
        self.candidates.append(candidate)
        return candidate

    def _alone(self, path: Path, model: ir.Model) -> OnnxFile:
        return OnnxFile(self.store(straight(path, model))[0])

    def _joined(
        self, candidate: Candidate, tree: Turn, models: Mapping[Path, ir.Model], runs: Rehearsals
    ) -> Candidate:
        """A path that no probe takes is in the file only if it matches the model when forced."""
        trials, first = self.trials, next(iter(models))
        traced = [path for path in models if not path.is_twin]
        takers = {path: list(runs.taking(path.script, trials.probes)) for path in traced[1:]}
        self.takers += (some[0] for some in takers.values() if some)
        wrong = set()
        for path, some in takers.items():
            alone = functools.partial(self._alone, path, models[path])
            if not holds_when_forced(trials, self.eager, path, some, alone):
                wrong.add(path.model)
        kept = {path: model for path, model in models.items() if path.model not in wrong}
        model, guards, forks = join_paths(tree, kept)
        repairs, notes = [*candidate.repairs], []
        if lines := ", ".join(dict.fromkeys(turn.decision.where for turn in forks)):
            repairs.append(f"joined {len(kept)} paths under an If at {lines}")
        if count := sum(path in kept and not some for path, some in takers.items()):
            notes.append(
                f"No probe takes {count} of the paths. There the model was forced, and compared."
            )

        def along(probe: Probe) -> OnnxFile:
            path = next((one for one in kept if runs.run(probe).follows(one.script)), first)
            return self._alone(path, kept[path])

        joined = replace(candidate, repairs=repairs, notes=notes, guards=guards, along=along)
        return self._offer(joined, model)

    def _explored(self, tracer: Tracer, runs: Rehearsals, at: Probe) -> Turn | Path | ExportFailure:
        pool: dict[Any, ir.TensorProtocol] = {}

        def another(probe: Probe, script: Script) -> Path | None:
            self.trials.tell(
                tracer.exporter, f"tracing another path with the {tracer.exporter} exporter"
            )
            if runs.measure_sizes(probe, script):
                script = runs.run(probe, script).answers
            if isinstance(path := tracer.trace(probe, script), ExportFailure):
                return None
            share_weights(path.model, pool)
            return path

        runs.measure_sizes(at, {})
        first = tracer.trace(at, runs.run(at).answers if tracer.is_watched else {})
        if isinstance(first, ExportFailure) or not first.decisions:
            return first
        share_weights(first.model, pool)
        return Exploration(self.trials, runs, another, 2 * self.time_limit).run(first)

    def _files(self, tracer: Tracer, runs: Rehearsals, at: Probe) -> Iterator[Candidate]:
        """The exporter's usual file; then, if asked for more, the same traces left unoptimised."""
        tree = self._explored(tracer, runs, at)
        if isinstance(tree, ExportFailure):
            self.failures.append(tree)
            return
        # The example's path comes first.
        paths = sorted(
            paths_in(tree),
            key=lambda one: not runs.run(at).follows(one.script) if one.decisions else 0,
        )
        if hidden := unexported_decision(self.trials, self.eager, at, paths, tracer.setting.skips):
            self.failures.append(ExportFailure(tracer.exporter, Unexported, "", hidden.place))
            return
        repairs = [repair for path in paths for repair in path.repairs]
        repairs += ["did the work on empty selections too"] * bool(tracer.setting.skips)
        repairs += ["used the legacy exporter"] * (tracer.exporter == "legacy")
        candidate = Candidate([], tracer.exporter, at, list(dict.fromkeys(repairs)))
        candidate.assumed = list(dict.fromkeys(c for path in paths for c in path.assumed))
        has_paths = isinstance(tree, Turn)
        candidate.binding = binding_conditions(self.trials, self.eager, candidate, has_paths)

        def offer(models: dict[Path, ir.Model]) -> Candidate:
            if isinstance(tree, Turn):
                return self._joined(candidate, tree, models, runs)
            return self._offer(candidate, models[tree])

        if tracer.exporter == "dynamo":
            pool: dict[Any, ir.TensorProtocol] = {}
            made = ((path, self._optimized(path.model)) for path in paths)
            models = {p: share_weights(m, pool) if has_paths else m for p, m in made if m}
            if len(models) == len(paths):
                offered = offer(models)
                del models
                yield offered
            candidate.repairs = [*candidate.repairs, "turned the optimizer off"]
        yield offer({path: path.model for path in paths})

    def export(self, exporter: Exporter, at: Probe) -> Iterator[Candidate]:
        """Candidates that were traced at `at`, the most promising first."""
        self.trials.tell(exporter, f"exporting with the {exporter} exporter: {at}")
        start, is_first = len(self.failures), True
        for setting, is_watched in settings_to_try(self.trials, self.eager, exporter, at):
            tracer = Tracer(
                self.trials,
                exporter,
                setting,
                is_watched,
                self.keep_nan,
                self.time_limit,
                self._learn,
            )
            if setting.stands_in:
                del self.failures[start:]  # they were of what this setting is to mend
            runs = Rehearsals(self.trials, setting, exporter == "legacy", self.time_limit)
            last, failed = None, len(self.failures)
            for last in self._files(tracer, runs, at):
                yield last
            if not setting.stands_in and not is_first:
                del self.failures[failed:]  # what went wrong earlier is nearer to the cause
            is_first = False
            if any(one.kind is TimeoutError for one in self.failures[start:]):
                return
            if is_watched and last and not self.trials.failure_by_values(last, at):
                return
