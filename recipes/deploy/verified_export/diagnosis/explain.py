"""Turn what went wrong into a cause, a fix and a page."""

import re

import torch

from ...compare_models import Fault, Finding, Place, Probe, RunError, locate
from ..decisions.sealed import Opened
from ..fixes import FIXES
from ..sizes.conditions import Condition
from ..tracing.attempts import Unexported
from ..tracing.torch_internals import UNTRANSLATED
from ..tracing.tracer import ExportFailure
from ..trials import OFF_ITS_PATH, Candidate, Trials
from .advice import undecided, unexported
from .eager_runs import first_other_turn


def finding(id: str, cause: str, place: Place | None = None) -> Finding:
    return Finding.at(place, id, cause, *FIXES[id])


def most_telling_first(findings: list[Finding]) -> list[Finding]:
    unique = {(one.id, one.file, one.line): one for one in reversed(findings)}
    return sorted(unique.values(), key=lambda f: (not f.line, list(FIXES).index(f.id)))


def brief(message: str) -> str:
    first = re.sub(r"\x1b\[[0-9;]*m", "", message).strip().partition("\n")[0]
    first = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : | Status Message:.*|/\S+/(?=\S+\.onnx)", "", first
    )
    return (first if len(first) < 240 else f"{first[:240]}…").rstrip(". ")


def _frozen_value(place: Place | None) -> Finding:
    cause = "A tensor becomes a Python or NumPy value here, and a file would keep the example's"
    return finding("trace-constant", cause, place)


def explain_failure(failure: ExportFailure, trials: Trials) -> Finding:
    exporter = f"The {failure.exporter} exporter"
    if failure.kind is TimeoutError:
        return finding("export-timeout", f"{exporter} was {failure.message}", failure.place)
    if failure.lacks_a_value:
        return undecided(failure.place, "specialized integer" in failure.message)
    if failure.kind is Unexported:
        return unexported(failure.place)
    # torch raises a plain RuntimeError for this, so only its words can tell.
    if failure.kind is Opened or re.search(
        r"\.numpy\(\) is not supported|data pointer of Tensor", failure.message
    ):
        return _frozen_value(failure.place)
    if issubclass(failure.kind, UNTRANSLATED):
        operator = re.search(r"(?<=op=')\w+\.(\w+)|\w+::(\w+)", failure.message)
        # The default exporter records only the lines of `forward` methods, not of their helpers.
        steps = trials.eager.steps(trials.example.make())
        calls = (step.place for step in steps if operator and step.operation in operator.groups())
        cause = f"{exporter} cannot translate {operator[0] if operator else 'this operator'}"
        return finding("onnx-unsupported-op", cause, next(calls, failure.place))
    cause = f"{exporter} raised {failure.kind.__name__}: {brief(failure.message)}"
    return finding("export-failed", cause, failure.place)


def _first_lost_step(candidate: Candidate, trials: Trials, probe: Probe) -> Place | None:
    inputs = probe.make()
    file = candidate.along(probe) if candidate.along else trials.file_of(candidate)
    _, layer = locate(trials.eager.steps(inputs), file.steps(inputs))
    return layer.place if layer else None


def _not_loaded(candidate: Candidate, trials: Trials) -> Finding | None:
    try:
        _ = trials.file_of(candidate).session
    except RunError as error:
        steps = trials.eager.steps(trials.example.make())
        halves = [s for s in steps if any(v.dtype == torch.bfloat16 for v in s.values)]
        if halves:
            cause = f"The model computes in bfloat16, and {brief(str(error))}"
            return finding("export-bfloat16", cause, halves[0].place)
        return finding("export-failed", brief(str(error)))
    return None


def explain_mismatch(candidate: Candidate, trials: Trials) -> Finding:
    traced, by_values = (
        candidate.traced_at,
        trials.failure_by_values(candidate, candidate.traced_at),
    )

    def oddness(probe: Probe) -> tuple[int, ...]:
        is_unproven = candidate.results[probe].judgement is OFF_ITS_PATH
        return is_unproven, 1 in probe.sizes.values(), abs(probe.volume - traced.volume)

    probe = by_values or min(trials.failures(candidate), key=oddness)
    judgement = candidate.results[probe].judgement
    if judgement.fault is Fault.RUNTIME and (refusal := _not_loaded(candidate, trials)):
        return refusal
    evidence = f"At {probe}, {brief(judgement.note)}"
    turn = first_other_turn(trials.eager, traced, probe) if probe is not traced else None
    if by_values and turn and not candidate.along:
        return unexported(turn)
    if by_values:
        return finding("export-mismatch", evidence, _first_lost_step(candidate, trials, probe))
    broken = [c for c in candidate.assumed if c.place and not c.holds(probe.sizes)]
    # Not every branch matters: blame the one whose other side is least often right.
    right = trials.passes(candidate)
    worst = min(broken, key=lambda c: sum(not c.holds(p.sizes) for p in right), default=None)
    place = worst.place if worst else None if candidate.along else turn
    is_branch = not (worst and worst.is_pin) or (turn and not candidate.along)
    if place and is_branch and not re.search(r"\b(for|while)\b", place.code()):
        cause = f"The file keeps the example's path. {evidence}"
        return finding("export-shape-branch", cause, place)
    place = place or _first_lost_step(candidate, trials, probe)
    return finding("export-frozen-size", f"The file keeps the example's size. {evidence}", place)


def untested_branch(condition: Condition) -> Finding:
    cause = f"The other side of this branch is too large to probe, so {condition}"
    return finding("export-untested-branch", cause, condition.place)


def unverified_axis(axis: str, trials: Trials) -> Finding:
    size = trials.example.sizes[axis]
    errors = [error for probe, error in trials.maker.rejected.items() if probe.sizes[axis] != size]
    why = "no other size is in its range and fits the memory"
    why = f"the eager model raises {max(errors, key=errors.count)}" if errors else why
    return finding("export-axis-not-verified", f"No probe could vary {axis} from {size}: {why}")


def weak_reference(why: str) -> Finding:
    return finding("export-weak-reference", f"No probe can prove a match: {why}")
