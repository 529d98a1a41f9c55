"""The one loop: record a reference on each probe, replay a candidate, and ask a judge."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Protocol

from .judge import Close, Fault, Judge, Judgement, Measurement, Witness, is_weak
from .probes import Probe
from .recording import bytes_in
from .signature import Tensors

_ROUND_BYTES = 30_000_000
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


@dataclass(frozen=True)
class Replayed:
    """What a reference and a candidate gave for one probe, or the errors that they raised."""

    probe: Probe
    expected: Tensors | Exception
    actual: Tensors | Exception | None

    def judged(self, reference: Reference, judge: Judge) -> Result:
        """The result. `judge` has `reference` record as many witnesses as it needs."""
        probe, expected, actual = self.probe, self.expected, self.actual
        if isinstance(expected, Exception) or actual is None:
            note = f"the reference raises {type(expected).__name__}"
            return Result(probe, Outcome.DROPPED, Judgement(note=note))
        if isinstance(actual, Exception):
            judgement = Judgement((), getattr(actual, "fault", Fault.RUNTIME), str(actual))
        else:
            if probe.foreign and len(actual) == len(expected):
                actual = _without_undefined(expected, actual)
            seen = (replace(one, usual=probe.usual) for one in reference.witnesses(probe.make()))
            judgement = judge(expected, actual, seen)
        outcome = Outcome.FAILED if judgement.fault else Outcome.MATCHED
        return Result(probe, outcome, judgement, is_weak(expected) or judgement.open_share > 0.9)


def _answer(subject: Subject, inputs: Tensors, may_raise: bool = True) -> Tensors | Exception:
    try:
        return subject(inputs)
    except Exception as error:  # runtimes' exceptions share no base class
        if not may_raise:
            raise
        return error.with_traceback(None)


def replay(
    reference: Subject, candidate: Subject, probes: Iterable[Probe], room: float = 0
) -> Iterator[Replayed]:
    """Run the reference and then the candidate, in rounds of growing length.

    Only one side works at a time, so two large models need not fit the memory together. The first
    rounds are short, as a caller may stop at the first failure. A round ends at 30 MB of tensors,
    or at `room` bytes if that is more. The reference's error on one of the user's own examples is
    passed on.
    """
    waiting = iter(probes)
    growth = 64 if room > _ROUND_BYTES else 4
    for length in (growth**power for power in itertools.count()):
        recorded, size = [], 0
        for probe in itertools.islice(waiting, length):
            expected = _answer(reference, inputs := probe.make(), probe.kind is not None)
            recorded.append((probe, inputs, expected))
            if (size := size + bytes_in([inputs, expected])) > max(_ROUND_BYTES, room):
                break
        if not recorded:
            return
        yield from [
            Replayed(probe, one, None if isinstance(one, Exception) else _answer(candidate, inputs))
            for probe, inputs, one in recorded
        ]


def verify(
    reference: Reference,
    candidate: Subject,
    probes: Iterable[Probe],
    judge: Judge = Close(),  # noqa: B008
) -> Verification:
    """Measure the candidate against the reference on each probe. A mismatch raises nothing.

    Each side is a subject such as `Eager` or `OnnxFile`, and `judge` decides what counts as equal.
    A probe that the reference rejects is dropped, but on one of the user's own examples its error
    is passed on.
    """
    replayed = replay(reference, candidate, probes)
    return Verification(tuple(one.judged(reference, judge) for one in replayed))
