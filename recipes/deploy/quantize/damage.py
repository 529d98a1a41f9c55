"""How much of a candidate's error each layer causes.

A layer is converted alone, with the real kernels, to see how far that moves the outputs. In a deep
model, only the likeliest culprits are tried alone and the others in groups. So the number of runs
is fixed, and the time grows with the layers and not with their square.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from .forms import Form, Plan

MOST_RUNS = 32


def only(plan: Plan, numbers: set[int]) -> Plan:
    return tuple(form if number in numbers else Form.FLOAT for number, form in enumerate(plan))


def damage_of(
    plan: Plan, own: Mapping[int, float], distance: Callable[[Plan], float]
) -> dict[int, float]:
    """Each unit's share. `own` is the error in its own output, by which a group's is divided."""
    alone = sorted(own, key=own.__getitem__, reverse=True)
    alone = alone if len(alone) <= MOST_RUNS else alone[: MOST_RUNS // 2]
    rest = sorted(own.keys() - {*alone})
    groups = [[number] for number in alone]
    groups += [one.tolist() for one in np.array_split(rest, MOST_RUNS // 2) if rest]
    found: dict[int, float] = {}
    for group in groups:
        error, within = distance(only(plan, {*group})), sum(own[number] for number in group)
        error = error if math.isfinite(error) else 1e9
        found |= {number: max(error, 0) * own[number] / (within or 1) for number in group}
    # Where the outputs are whole numbers, a few samples may show no error at all.
    found = found if any(found.values()) else dict(own)
    return {number: error / (sum(found.values()) or 1) for number, error in found.items()}
