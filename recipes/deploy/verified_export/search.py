"""Look for the best file: the plain export, then repairs, then a restriction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..compare_models import Finding
from ..onnx_export import Exporter
from .decisions.paths import DIFFERS, OUT_OF_TIME, UNTRACED
from .diagnosis.explain import explain_failure, explain_mismatch, most_telling_first
from .sizes.branches import Branching
from .sizes.conditions import Condition
from .sizes.restriction import find_restriction
from .tracing.attempts import Attempts
from .trials import Candidate

_FEW_DECISIONS = 2
_ANOTHER_EXPORTER_MAY_HELP = {DIFFERS, OUT_OF_TIME, UNTRACED}


@dataclass(frozen=True)
class Choice:
    candidate: Candidate | None
    """None if every file was wrong."""
    conditions: list[Condition] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


class Search:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts, self._trials = attempts, attempts.trials

    def _meets_nan(self, candidate: Candidate) -> bool:
        """Whether the model makes a NaN of its own on the probe that the file fails."""
        probe = self._trials.first_failure(candidate, self._trials.probes)
        steps = self._trials.eager.steps(probe.make()) if probe else []
        return any(value.isnan().any() for step in steps for value in step.values)

    def _single_traces(self, exporters: Sequence[Exporter]) -> Iterator[Candidate]:
        attempts, example = self._attempts, self._trials.example
        # Each path is a trace of its own, and the legacy exporter's are several times quicker.
        if sum(one.is_own for one in attempts.eager.run(example).decisions) > _FEW_DECISIONS:
            exporters = sorted(exporters, key=lambda name: name != "legacy")
        for exporter in exporters:
            yield from attempts.export(exporter, example)
            if not attempts.keep_nan and any(map(self._meets_nan, attempts.candidates[-1:])):
                attempts.keep_nan = True
                yield from attempts.export(exporter, example)

    def _restricted(self) -> Choice | None:
        trials, attempts = self._trials, self._attempts
        usable = [c for c in attempts.candidates if not trials.failure_by_values(c, trials.example)]
        for candidate in sorted(usable, key=lambda c: len(trials.failures(c)))[:2]:
            trials.tell(candidate.exporter, "looking for the sizes at which the file is right")
            conditions = find_restriction(candidate, trials)
            if conditions is not None:
                # The default exporter's record of what it assumed names lines best.
                wrong = [c for c in usable if c.exporter != "both" and not trials.is_flawless(c)]
                firsts = {c.exporter: c for c in reversed(wrong)}.values()
                findings = [explain_mismatch(c, trials) for c in wrong if c in firsts]
                return Choice(
                    candidate, conditions, most_telling_first(findings) * bool(conditions)
                )
        return None

    def _refused(self) -> Choice:
        trials, attempts = self._trials, self._attempts
        trials.tell(None, "locating the fault")
        first_traces = [c for c in attempts.candidates if c.traced_at is trials.example]
        # A decision is not the cause if the other exporter got past it.
        failures = [one for one in attempts.failures if not (first_traces and one.lacks_a_value)]
        findings = [explain_failure(one, trials) for one in failures]
        # The last file of each exporter is the least optimised, and so the nearest to the model.
        for candidate in {c.exporter: c for c in first_traces if c.exporter != "both"}.values():
            if not any(one.line and one.id == "export-mismatch" for one in findings):
                findings.append(explain_mismatch(candidate, trials))
        return Choice(None, findings=most_telling_first(findings))

    def run(self, exporters: Sequence[Exporter]) -> Choice:
        trials, guarded = self._trials, list[Candidate]()
        for candidate in self._single_traces(exporters):
            trials.tell(candidate.exporter, f"verifying on {len(trials.probes)} probes")
            if trials.is_flawless(candidate):
                if not {guard.why for guard in candidate.guards} & _ANOTHER_EXPORTER_MAY_HELP:
                    return Choice(candidate)
                guarded.append(candidate)
        if guarded := list(filter(trials.is_flawless, guarded)):
            return Choice(min(guarded, key=lambda candidate: len(candidate.guards)))
        # If no file is right even where it was traced, tracing elsewhere will not help.
        frozen = any(not trials.fails(c, trials.example) for c in self._attempts.candidates)
        if frozen and (repaired := Branching(self._attempts).repair()):
            return Choice(repaired)
        return self._restricted() or self._refused()
