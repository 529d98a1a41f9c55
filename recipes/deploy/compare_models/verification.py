"""The one loop: run a reference and a candidate on each probe, and ask a judge."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Protocol

from .judge import Close, Fault, Judge, Judgement, Measurement, Witness, is_weak
from .probes import Probe
from .signature import Tensors

Subject = Callable[[Tensors], Tensors]
"""Anything that runs on named tensors."""


class Reference(Protocol):
    """A subject that can also show how much rounding there is in its answer."""

    def __call__(self, inputs: Tensors) -> Tensors: ...

    def witnesses(self, inputs: Tensors) -> Iterator[Witness]: ...


class Outcome(StrEnum):
    """What became of a probe. It is dropped only if the reference rejects it."""

    MATCHED = "matched"
    FAILED = "failed"
    DROPPED = "dropped"


@dataclass(frozen=True)
class Result:
    """What `verify` found on one probe: whether it matched, and the judge's measurements."""

    probe: Probe
    outcome: Outcome
    judgement: Judgement
    is_weak: bool = False
    """The reference's outputs are all near zero, or nearly all left open."""


@dataclass(frozen=True)
class Verification:
    """What `verify` measured, with a result for each probe.

    The candidate is right if there are no `failures`, unless the run `proves_nothing`.
    """

    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        """The results on which the candidate is wrong. It is empty if all matched."""
        return [result for result in self.results if result.outcome is Outcome.FAILED]

    @property
    def proves_nothing(self) -> bool:
        """Scaling an input by 255 can wake a dead network, so foreign values do not count."""
        return all(
            r.is_weak or r.probe.foreign or r.outcome is Outcome.DROPPED for r in self.results
        )

    def outputs(self) -> list[Measurement]:
        """The worst of each output. Foreign values, with errors on another scale, count only
        where nothing else failed."""
        failures = self.failures if all(one.probe.foreign for one in self.failures) else []
        by_name: dict[str, list[Measurement]] = {}
        for result in (one for one in self.results if not one.probe.foreign or one in failures):
            for measurement in result.judgement.measurements:
                by_name.setdefault(measurement.name, []).append(measurement)
        return [
            replace(
                max(
                    seen, key=lambda m: m.error / m.bound if m.bound else math.inf if m.error else 0
                ),
                max_abs=max(one.max_abs for one in seen),
                max_rel=max(one.max_rel for one in seen),
                cosine=min(one.cosine for one in seen),
            )
            for seen in by_name.values()
        ]

    def notes(self) -> list[str]:
        """The outputs that no probe proves, and where torch leaves the result open and the
        candidate gave another valid one."""
        matched = [result for result in self.results if result.outcome is Outcome.MATCHED]
        unproven = [result.judgement.unproven for result in matched if not result.probe.foreign]
        notes = [
            f"Output {name} is unproven: on every ordinary probe it is zero, or lost in rounding. "
            "If it is not meant to be, give an example that brings it to life."
            for name in (unproven[0] if unproven and not self.failures else ())
            if all(name in names for names in unproven)
        ]
        if found := [result for result in matched if result.judgement.note]:
            open_on = f"On {len(found)} of the probes, torch leaves part of the result open"
            notes.append(f"{open_on}. At {found[0].probe}, {found[0].judgement.note}.")
        return notes


def _without_undefined(expected: Tensors, actual: Tensors) -> Tensors:
    """Where foreign values make the model overflow or return NaN, any answer will do."""
    return {
        name: got.where(wanted.isfinite(), wanted)
        if got.is_floating_point() and (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        else got
        for wanted, (name, got) in zip(expected.values(), actual.items(), strict=True)
    }


def _result(reference: Reference, candidate: Subject, probe: Probe, judge: Judge) -> Result:
    inputs = probe.make()
    try:
        expected = reference(inputs)
    except Exception as error:
        if probe.kind is None:
            raise
        note = f"the reference raises {type(error).__name__}"
        return Result(probe, Outcome.DROPPED, Judgement(note=note))
    try:
        actual = candidate(inputs)
    except Exception as error:  # runtimes' exceptions share no base class
        judgement = Judgement((), getattr(error, "fault", Fault.RUNTIME), str(error))
    else:
        if probe.foreign and len(actual) == len(expected):
            actual = _without_undefined(expected, actual)
        seen = (replace(witness, usual=probe.usual) for witness in reference.witnesses(inputs))
        judgement = judge(expected, actual, seen)
    outcome = Outcome.FAILED if judgement.fault else Outcome.MATCHED
    return Result(probe, outcome, judgement, is_weak(expected) or judgement.open_share > 0.9)


def verify(
    reference: Reference,
    candidate: Subject,
    probes: Iterable[Probe],
    judge: Judge = Close(),  # noqa: B008
) -> Verification:
    """Measure `candidate` against `reference` on each of `probes`. A mismatch raises nothing.

    Each side is a subject such as `Eager` or `OnnxFile`, and `judge` decides what counts as equal.
    A probe that the reference rejects is dropped, but on one of the user's own examples its error
    is passed on.
    """
    return Verification(tuple(_result(reference, candidate, probe, judge) for probe in probes))
