"""Probes that a condition on sizes calls for: on both sides of it, or at random inside it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...compare_models import ProbeMaker, Sizes
from .conditions import Condition


def nearest_violations(
    maker: ProbeMaker, condition: Condition, start: Sizes
) -> list[dict[str, int]]:
    """Along each axis and each way from `start`, the first size that breaks `condition`."""
    found, axes, sizes = [], condition.axes_among(start), condition.telling_sizes
    for group in [[axis] for axis in axes] + [axes] * (len(axes) > 1):
        broken = sizes[~condition.holds({**start, **dict.fromkeys(group, sizes)})]
        here = start[group[0]]
        for size in [*broken[broken < here][-1:], *broken[broken > here][:1]]:
            if all(maker.in_range(axis, size) for axis in group):
                found.append(dict.fromkeys(group, int(size)))
    # No single axis may be able to reach an area, as in `height * width == 2073600`.
    for area in condition.numbers if len(axes) == 2 and not found else ():
        sides = sizes[area % sizes == 0]
        sides = sides[~condition.holds({**start, axes[0]: sides, axes[1]: area // sides})]
        pairs = [dict(zip(axes, (int(side), int(area // side)), strict=True)) for side in sides]
        pairs = [one for one in pairs if all(maker.in_range(*size) for size in one.items())]
        found += sorted(pairs, key=lambda one: max(one.values()))[:1]
    return found


def add_boundary(maker: ProbeMaker, condition: Condition, start: Sizes) -> None:
    """Both sides of each place where the condition changes."""
    for changes in nearest_violations(maker, condition, start):
        inside = {n: size + int(np.sign(start[n] - size)) for n, size in changes.items()}
        moved = {n: size for n, size in start.items() if size != maker.example.sizes[n]}
        maker.add_thrifty(moved | changes)
        maker.add_thrifty(moved | inside)


def add_random(maker: ProbeMaker, count: int, conditions: Iterable[Condition] = ()) -> None:
    """Up to `count` new probes that meet `conditions`."""
    goal, draws = len(maker.accepted) + count, 20_000
    generator = np.random.default_rng(len(maker.probes))
    sizes: dict[str, Any] = {}
    for name, size in maker.example.sizes.items():
        low, high = maker.ranges.get(name, (1, math.inf))
        tops = np.minimum(generator.choice([1, 2, 4], draws) * size + 4, high).astype(int)
        fresh = generator.integers(low, tops + 1)
        # Keeping an axis, or copying another, makes narrow conditions likely to be met.
        options = np.stack([fresh] * 5 + [np.full(draws, size), *sizes.values()])
        sizes[name] = options[generator.integers(len(options), size=draws), np.arange(draws)]
    admitted = np.ones(draws, bool)
    for condition in conditions:
        admitted &= condition.holds(sizes)
    for draw in np.flatnonzero(admitted)[: 5 * count]:
        if len(maker.accepted) < goal:
            maker.add({name: int(values[draw]) for name, values in sizes.items()})
