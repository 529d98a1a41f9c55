"""The conditions on sizes under which a file is right. Each is one that a trace recorded."""

import itertools
from collections.abc import Iterable, Sequence

from ...compare_models import Probe
from ..diagnosis.advice import is_whole_check
from ..trials import Candidate, Trials
from .boundaries import add_boundary, add_random, nearest_violations
from .conditions import Condition

_ROUNDS, _FRESH_PROBES = 8, 12


def _admitted(probes: Iterable[Probe], conditions: Sequence[Condition]) -> list[Probe]:
    return [probe for probe in probes if all(one.holds(probe.sizes) for one in conditions)]


def _needed(candidate: Candidate, trials: Trials) -> list[Condition]:
    """What the trace assumed, but for what the probes show to be without effect."""
    example, wrong = trials.example.sizes, trials.failures(candidate)
    assumed = dict.fromkeys([*candidate.binding, *candidate.assumed])
    kept = [c for c in assumed if c.holds(example) and len(_admitted(wrong, [c])) < len(wrong)]
    # A fault that no assumption explains may come back at any size, so its axes are fixed.
    groups = (g for n in range(len(example) + 1) for g in itertools.combinations(example, n))
    choices = ([Condition(f"{axis} == {example[axis]}") for axis in group] for group in groups)
    pins = next(one for one in choices if not _admitted(wrong, [*kept, *one]))
    fixed = {axis for pin in pins for axis in pin.axes_among(example)}
    kept = [one for one in kept if not set(one.axes_among(example)) <= fixed]
    for condition in sorted(kept, key=lambda one: len(_admitted(trials.probes, [one]))):
        rest = [one for one in kept if one != condition]
        if condition not in candidate.binding and not _admitted(wrong, [*rest, *pins]):
            kept = rest
    return pins + kept


def find_restriction(candidate: Candidate, trials: Trials) -> list[Condition] | None:
    """The conditions, once new probes inside them find no fault."""
    for _ in range(_ROUNDS):
        if trials.failure_by_values(candidate, trials.example):
            return None
        conditions = _needed(candidate, trials)
        for condition in conditions:
            add_boundary(trials.maker, condition, trials.example.sizes)
        add_random(trials.maker, _FRESH_PROBES, conditions)
        if not _admitted(trials.failures(candidate), conditions):
            return conditions
    return None


def untested_assumptions(
    trials: Trials, candidate: Candidate, recorded: Iterable[Condition]
) -> list[Condition]:
    """The model's own branches whose other side no probe could try."""
    tried, example = trials.maker.probes, trials.example.sizes
    asked = [condition.as_at(example) for condition in recorded if condition.place]
    asked = [one for one in asked if nearest_violations(trials.maker, one, example)]
    asked += [one for one in candidate.binding if candidate.exporter == "both"]
    return [condition for condition in asked if len(_admitted(tried, [condition])) == len(tried)]


def stated_limits(candidate: Candidate, trials: Trials) -> list[Condition]:
    """What the user asked for, by a range or by a check in the model."""
    limits = [
        condition
        for condition in candidate.assumed
        if condition.is_own
        and is_whole_check(condition.place)
        and all(condition.holds(probe.sizes) for probe in trials.probes)
    ]
    for axis, (low, high) in trials.maker.ranges.items():
        limits += [Condition(f"{axis} <= {low - 1}", truth=False)] * (low > 1)
        limits.append(Condition(f"{axis} <= {high}"))
    return limits
