"""What the model gives on a probe, and how far a right file may be from it on any machine."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..compare_models import Eager, Tensors, Witness, bounds_of
from ..replay import judge_probe
from .records import Array, Record, as_array, expect

Bounded = tuple[Array, Array]
ROOM = 4
"""The export's bounds are multiplied by this, for kernels that add in another order."""
FEW_WITNESSES, MORE_WITNESSES = 4, 8
_LARGEST_FLOOR = 2e-5


def _some(witnesses: Iterator[Witness], count: int | None) -> Iterator[Witness]:
    """A model that sorts or thresholds gets them all, as only some of them meet a given tie."""
    heard, may_jump = 0, False
    for witness in witnesses:
        yield witness
        heard += not witness.approximates
        may_jump |= witness.may_jump and not witness.in_float64
        if heard == count and not may_jump:
            return


def _bounded(values: Array, bounds: Array, is_rough: bool) -> Bounded:
    bounds = np.array(bounds * ROOM, float if values.dtype == float else np.float32)
    if values.dtype.kind == "f":
        usual = np.isfinite(values) & np.isfinite(bounds) & (values != 0)
        if is_rough and usual.any():  # among a few witnesses, some elements stay put by chance
            largest = _LARGEST_FLOOR * float(abs(values[usual]).max())
            np.maximum(bounds, min(np.quantile(bounds[usual][:100_000], 0.25), largest), out=bounds)
        bounds[np.isnan(values)] = np.inf  # runtimes differ in which operators pass NaN on
    return values, bounds


def recorded(
    probe: Record,
    eager: Eager,
    inputs: Tensors,
    placed: Callable[[Mapping[str, Bounded]], Mapping[tuple[int, str], Bounded]],
    sessions: Sequence[Any],
    witnesses: int,
    usual: Mapping[str, float] | None = None,
) -> Record:
    """`probe`, expecting what `eager` gives on `inputs`. `placed` sorts that by call and output.

    If the file, in its `sessions`, comes near the bounds of the first `witnesses`, all are heard.
    """
    outputs = eager(inputs)
    for count in itertools.chain(dict.fromkeys([witnesses, MORE_WITNESSES]), [None]):
        seen = (replace(one, usual=usual) for one in _some(eager.witnesses(inputs), count))
        bounded = {
            name: _bounded(as_array(outputs[name]), as_array(bounds), witnesses < MORE_WITNESSES)
            for name, bounds in bounds_of(outputs, seen).items()
        }
        if judge_probe(sessions, expect(probe, placed(bounded)))[0] <= 1 / ROOM:
            break
    return probe
