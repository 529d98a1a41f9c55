"""Probe, export, verify, and publish only what passed."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import onnx_ir as ir
import torch
from torch import nn

from ..compare_models import (
    DynamicAxes,
    Eager,
    Example,
    Fault,
    Feeds,
    Finding,
    FreeAxes,
    Kind,
    Loop,
    Outcome,
    Probe,
    Ranges,
    Signature,
    Tensors,
    UnsupportedOutput,
    Verification,
    find_axes,
    is_weak,
    map_tensors,
    not_finite,
    place_of_error,
    require_values,
    sizes_of,
)
from ..onnx_export import Exporter, publish, staging_folder
from ..onnx_inspect import import_runtime
from .diagnosis.advice import missing_ways, only_raises
from .diagnosis.eager_runs import first_random_call, is_random
from .diagnosis.explain import brief, finding, untested_branch, unverified_axis
from .report import ProbeResult, Report
from .search import Choice, Search
from .sizes.conditions import Condition
from .sizes.graph_edits import add_checks
from .sizes.restriction import untested_assumptions
from .state import find_state, left_as_found, state_finding
from .tracing.attempts import Attempts
from .tracing.unwrapping import plain_copy
from .trials import Candidate, Trials

_FIND_THE_NAN = "Load weights from before the training diverged, or find the step that makes NaN."


def _check_ranges(ranges: Ranges, signature: Signature, examples: list[Tensors]) -> None:
    for name, (low, high) in ranges.items():
        if name not in signature.sizes:
            known = ", ".join(signature.sizes) or "none"
            raise ValueError(f"{name!r} has a range but is no dynamic axis; those are: {known}")
        for size in (sizes_of(example, signature.axes)[name] for example in examples):
            if not 1 <= low <= size <= high:
                raise ValueError(f"an example has {name} {size}, outside its range {low} to {high}")


def _weak_reference(why: str) -> Finding:
    return finding("export-weak-reference", f"No probe can prove a match: {why}")


def _probe(trials: Trials) -> Finding | None:
    """Make the probes, and return what rules out any export of this model."""
    eager, example = trials.eager, trials.example
    with left_as_found(eager.fresh()) as as_found:
        trials.maker.add_values()
        trials.maker.add_sizes()
        # State that copies of the model share would look like randomness, so it comes first.
        if state := find_state(eager, trials.probes, as_found):
            return state_finding(state, eager.signature)
    if is_random(eager, example):
        cause = "The model gives other outputs on each run, even in eval mode"
        return finding("export-random", cause, first_random_call(eager, example))
    if all(probe.foreign or is_weak(eager(probe.make())) for probe in trials.probes):
        if why := not_finite(eager(inputs := example.make()), inputs, eager.weights()):
            return replace(_weak_reference(why), fix=_FIND_THE_NAN, topic="nan_hunt")
        return _weak_reference("the eager model's outputs are too near zero")
    return None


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


def _report(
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


def _conclude(choice: Choice, attempts: Attempts, loop: Loop | None, path: Path) -> Report:
    trials, candidate, sizes = attempts.trials, choice.candidate, attempts.trials.example.sizes
    if candidate is None:
        first = [c for c in attempts.candidates if c.traced_at is trials.example]
        return _report(trials, choice.findings, first[-1] if first else None)

    untested = untested_assumptions(trials, candidate, attempts.conditions.values())
    # Where the model raises an error, a file that does so too has lost nothing.
    checks = [condition for condition in untested if only_raises(condition.place)]
    untested = [condition for condition in untested if condition not in checks]
    unvaried = [axis for axis in sizes if axis not in trials.varied_axes()]
    missing = missing_ways(candidate.guards)
    findings = [*missing, *choice.findings, *map(untested_branch, untested)]
    findings += [unverified_axis(axis, trials) for axis in unvaried]
    conditions = [*choice.conditions, *untested]
    conditions += [Condition(f"{axis} == {sizes[axis]}") for axis in unvaried]
    is_restricted = bool(conditions or missing)
    conditions += [condition for condition in checks if condition.is_own]
    for axis, (low, high) in trials.maker.ranges.items():
        conditions += [Condition(f"{axis} <= {low - 1}", truth=False)] * (low > 1)
        conditions.append(Condition(f"{axis} <= {high}"))
    if conditions := list(dict.fromkeys(conditions)):
        trials.close()
        add_checks(model := ir.load(candidate.files[0], "protobuf"), trials.signature, conditions)
        candidate = replace(candidate, files=attempts.store(model), results={})
        del model
    trials.failures(candidate)
    looped = loop.verify(trials.file_of(candidate)) if loop else Verification(())
    trials.close()

    report = _report(trials, findings, candidate, conditions)
    if failed := [one for one in report.probes if one.result == "failed"]:
        cause = f"With its checks built in, the file fails at {failed[0].sizes}: {failed[0].note}"
        return replace(report, findings=[*findings, finding("export-failed", cause)])
    report = replace(report, probes=[*report.probes, *map(ProbeResult.of, looped.results)])
    if looped.failures:
        probe, note = looped.failures[0].probe, brief(looped.failures[0].judgement.note)
        cause = f"Single calls match, but in {probe}, counting the outputs of all calls, {note}"
        return replace(report, findings=[finding("export-loop", cause), *findings])
    usual = [p for p in candidate.results if p.kind in (None, Kind.LIKE)]
    if sum(bool(candidate.stopped_by(probe)) for probe in usual) > len(usual) / 2 - 0.5:
        return report  # a file that refuses most inputs like the example is of no use
    matched = [one for one in candidate.results.values() if one.outcome is Outcome.MATCHED]
    if Verification(tuple(matched)).proves_nothing:
        return replace(report, findings=[_weak_reference("ties or rounding decide the outputs")])
    return replace(
        report,
        verdict="restricted" if is_restricted else "verified",
        files=publish(candidate.files, path),
        repairs=candidate.repairs,
        conditions=list(dict.fromkeys(map(str, [*candidate.guards, *conditions]))),
        notes=candidate.notes + report.notes,
    )


@contextlib.contextmanager
def _running_the_examples() -> Iterator[None]:
    try:
        yield
    except UnsupportedOutput:
        raise
    except Exception as error:
        if (place := place_of_error(error)) is None and isinstance(error, ValueError):
            raise
        where = f" at {place.line[0]}:{place.line[1]}" if place and place.line else ""
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"the eager model fails on an example{where}: {cause}") from error


def verified_export(
    model: nn.Module,
    example: Example,
    path: str | os.PathLike[str],
    *,
    dynamic: DynamicAxes | Literal["auto"] | None = None,
    more_examples: Sequence[Example] = (),
    ranges: Ranges | None = None,
    state: Feeds | None = None,
    exporters: Sequence[Exporter] = ("dynamo", "legacy"),
    time_limit: float = 40,
    progress: Callable[[str | None, str], object] | None = None,
) -> Report:
    """Export `model` to `path` if a file can be found that matches it. The model is not changed.

    `dynamic` is {argument's name or position: {axis: name}}; axes with one name are tied.
    With "auto", the axes and their ranges are found by experiment.
    `state` is {output: input} for a model whose outputs feed its next call; the loop is verified.
    `ranges` is {name: (smallest, largest)}: probes stay inside, and the file refuses other sizes.
    `time_limit` is the CPU seconds that one export may take. `progress` is told the exporter at
    work, if any, and a message, which is empty when it only means that the work goes on.

    A refusal is a report and leaves an older file alone. Bad arguments raise ValueError.

    `example` is a tensor, a tuple of arguments or a dict of them. `more_examples` are tested too,
    and may differ from it in values and free axes. The `exporters` are tried in order. A model that
    is no nn.Module raises TypeError.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ValueError("this is TorchScript; pass the eager nn.Module, the only safe reference")
    if not exporters or set(exporters) - {"dynamo", "legacy"}:
        raise ValueError(f'exporters must list "dynamo", "legacy" or both, not {exporters!r}')
    if not time_limit > 0:
        raise ValueError(f"the time limit must be more than 0 seconds, not {time_limit}")
    require_values(model, [example, *more_examples])
    import_runtime()
    tell, path = progress or (lambda exporter, message: None), Path(path)
    first, *more = map_tensors([example, *more_examples], lambda tensor: tensor.detach().cpu())
    model, unwrapped = plain_copy(model)

    with staging_folder(path) as folder, torch.random.fork_rng(devices=[]):
        found = FreeAxes()
        try:
            if dynamic == "auto":
                tell(None, "finding the axes that are free")
                with _running_the_examples():
                    found = find_axes(model, first, *more)
                # The user's own ranges may rule these other examples out.
                if not ranges:
                    given = [*found.lighter, first, *more, *found.extremes]
                    first, more = given[0], given[1:]
                found = replace(found, ranges={**found.ranges, **(ranges or {})})
                dynamic, ranges = dict(found.dynamic.items()), found.ranges
            signature = Signature(model, first, dynamic)
            examples = [signature.inputs, *map(signature.flatten, more)]
            _check_ranges(ranges or {}, signature, examples)
            tell(None, "probing the eager model")
            with _running_the_examples():
                trials = Trials(Eager(model, signature), examples, ranges or {}, tell)
                obstacle = _probe(trials)
                loop = Loop(trials.eager, state, ranges) if state and not obstacle else None
                for name, inputs in loop.inputs_met() if loop else ():
                    trials.maker.add_given(name, inputs)
        except UnsupportedOutput as error:
            return Report("refused", findings=[finding("export-output-type", str(error))])
        if obstacle:
            return _report(trials, [obstacle])
        attempts = Attempts(trials, folder, path.name, time_limit)
        report = _conclude(Search(attempts).run(exporters), attempts, loop, path)
        return replace(
            report,
            repairs=(unwrapped + report.repairs) * bool(report.files),
            notes=found.notes + report.notes,
            flags=found.flags(),
        )
