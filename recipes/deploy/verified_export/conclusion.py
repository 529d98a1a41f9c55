"""Report on the chosen file. If it needs a restriction, build that in and verify it again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..compare_models import (
    Fault,
    Finding,
    Kind,
    Loop,
    Outcome,
    Probe,
    Verification,
)
from ..onnx_export import publish
from ..onnx_inspect import load_graph
from .diagnosis.advice import missing_ways, only_raises
from .diagnosis.explain import brief, finding, untested_branch, unverified_axis, weak_reference
from .report import ProbeResult, Report
from .search import Choice
from .sizes.conditions import Condition
from .sizes.graph_edits import add_checks
from .sizes.restriction import stated_limits, untested_assumptions
from .tracing.attempts import Attempts
from .trials import Candidate, Trials


def _result(
    probe: Probe, trials: Trials, candidate: Candidate | None, conditions: Sequence[Condition]
) -> ProbeResult:
    sizes, result = dict(probe.sizes), candidate.results.get(probe) if candidate else None
    if error := trials.maker.rejected.get(probe):
        return ProbeResult(sizes, probe.values, "dropped", f"the eager model raises {error}")
    if candidate is None or result is None:
        return ProbeResult(sizes, probe.values, "not run")
    if guard := candidate.stopped_by(probe):
        return ProbeResult(sizes, probe.values, "blocked", str(guard))
    broken = [condition for condition in conditions if not condition.holds(sizes)]
    if broken and result.judgement.fault is Fault.RUNTIME:
        return ProbeResult(sizes, probe.values, "blocked", str(broken[0]))
    return ProbeResult.of(result)


def refusal(
    trials: Trials,
    findings: list[Finding],
    candidate: Candidate | None = None,
    conditions: Sequence[Condition] = (),
) -> Report:
    """What was measured, as a refusal."""
    results = [_result(probe, trials, candidate, conditions) for probe in trials.maker.probes]
    measured = Verification(tuple(candidate.results.values()) if candidate else ())
    evidence = measured.outputs(), measured.notes(), *trials.maker.kinds()
    return Report("refused", [], results, findings, [], [], *evidence)


def _restrictions(
    choice: Choice, candidate: Candidate, attempts: Attempts
) -> tuple[list[Condition], list[Finding]]:
    """The conditions that shut out sizes which the model accepts, and the reasons."""
    trials, sizes = attempts.trials, attempts.trials.example.sizes
    untested = untested_assumptions(trials, candidate, attempts.conditions.values())
    untested = [condition for condition in untested if not only_raises(condition.place)]
    unvaried = [axis for axis in sizes if axis not in trials.varied_axes()]
    findings = [*choice.findings, *map(untested_branch, untested)]
    findings += [unverified_axis(axis, trials) for axis in unvaried]
    pins = [Condition(f"{axis} == {sizes[axis]}") for axis in unvaried]
    return [*choice.conditions, *untested, *pins], findings


def _is_of_no_use(candidate: Candidate, trials: Trials, conditions: Sequence[Condition]) -> bool:
    """Whether its guards stop the example, or most inputs that are like it."""
    usual = [probe for probe in candidate.results if probe.kind in (None, Kind.LIKE)]
    usual = [p for p in usual if all(condition.holds(p.sizes) for condition in conditions)]
    stopped = list(filter(candidate.stopped_by, usual))
    return trials.example in stopped or len(stopped) > len(usual) / 2


def conclude(choice: Choice, attempts: Attempts, loop: Loop | None, path: Path) -> Report:
    trials, candidate = attempts.trials, choice.candidate
    if candidate is None:
        first = [c for c in attempts.candidates if c.traced_at is trials.example]
        return refusal(trials, choice.findings, first[-1] if first else None)

    restrictions, findings = _restrictions(choice, candidate, attempts)
    missing = missing_ways(candidate.guards)
    findings = [*missing, *findings]
    conditions = [*restrictions, *stated_limits(candidate, trials), *candidate.checks]
    conditions = list(dict.fromkeys(conditions))
    if lacking := [one for one in conditions if one not in candidate.checks]:
        add_checks(model := load_graph(candidate.files[0]), trials.signature, lacking)
        candidate = replace(candidate, files=attempts.store(model), results={})
        del model
    trials.failures(candidate)
    looped = loop.verify(trials.file_of(candidate)) if loop else Verification(())
    trials.close()

    report = refusal(trials, findings, candidate, conditions)
    if failed := [one for one in report.probes if one.result == "failed"]:
        cause = f"With its checks built in, the file fails at {failed[0].sizes}: {failed[0].note}"
        return replace(report, findings=[*findings, finding("export-failed", cause)])
    report = replace(report, probes=[*report.probes, *map(ProbeResult.of, looped.results)])
    if looped.failures:
        probe, note = looped.failures[0].probe, brief(looped.failures[0].judgement.note)
        cause = f"Single calls match, but in {probe}, counting the outputs of all calls, {note}"
        return replace(report, findings=[finding("export-loop", cause), *findings])
    if _is_of_no_use(candidate, trials, conditions):
        return report
    matched = [one for one in candidate.results.values() if one.outcome is Outcome.MATCHED]
    if Verification(tuple(matched)).proves_nothing:
        return replace(report, findings=[weak_reference("ties or rounding decide the outputs")])
    elsewhere = [f"traced at {candidate.traced_at} instead of the example"]
    return replace(
        report,
        verdict="restricted" if restrictions or missing else "verified",
        files=publish(candidate.files, path),
        repairs=candidate.repairs + elsewhere * (candidate.traced_at is not trials.example),
        conditions=list(dict.fromkeys(map(str, [*candidate.guards, *conditions]))),
        notes=candidate.notes + report.notes,
    )
