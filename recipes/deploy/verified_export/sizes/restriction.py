"""Find the condition on sizes under which a file is right."""

import itertools
from collections.abc import Iterable

import numpy as np

from ...compare_models import Probe, ProbeMaker, Sizes
from ..trials import Candidate, Trials
from .boundaries import add_boundary, add_random, nearest_violations
from .conditions import ALL_SIZES, Condition

_ROUNDS, _FRESH_PROBES = 16, 8
_STRIDES = (2, 3, 4, 5, 6, 7, 8, 12, 14, 16, 28, 32, 64, 128)


def _templates(example: Sizes, right: list[Probe]) -> Iterable[Condition]:
    """Conditions that the example meets, roughly from the most generous to the least."""
    for axis in example:
        sizes = [probe.sizes[axis] for probe in right] + [example[axis]]
        yield Condition(f"{axis} <= {min(sizes) - 1}", truth=False)
        yield Condition(f"{axis} <= {max(sizes)}")
    for stride, (axis, size) in itertools.product(_STRIDES, example.items()):
        yield Condition(f"{axis} % {stride} == {size % stride}")
    for first, second in itertools.combinations(example, 2):
        if example[first] == example[second]:
            yield Condition(f"{first} == {second}")
    for axis, size in example.items():
        yield Condition(f"{axis} == {size}")


def _fit(pool: list[Condition], right: list[Probe], wrong: list[Probe]) -> list[Condition] | None:
    """A few conditions that together shut out every wrong probe and keep most right ones."""
    shut = {c: {p for p in right + wrong if not c.holds(p.sizes)} for c in pool}

    def outside(conditions: Iterable[Condition]) -> set[Probe]:
        return set().union(*(shut[condition] for condition in conditions))

    chosen: list[Condition] = []
    while remaining := set(wrong) - outside(chosen):
        admitted = set(right) - outside(chosen)
        worth = {c: len(shut[c] & remaining) / (1 + 8 * len(shut[c] & admitted)) for c in pool}
        best = max(pool, key=worth.__getitem__, default=None)
        if best is None or not worth[best]:
            return None
        chosen.append(best)
    # Greed picks narrow conditions early. Drop each, or widen it, where the rest allow that.
    for condition in list(chosen):
        rest = [one for one in chosen if one != condition]
        options = [rest, *([*rest, other] for other in pool)]
        chosen = min(
            (o for o in options if set(wrong) <= outside(o)), key=lambda o: len(outside(o))
        )
    return chosen


def _halfway_to_failures(maker: ProbeMaker, right: list[Probe], wrong: list[Probe]) -> None:
    """Bisect between the last right size of an axis and the first wrong one beyond it."""
    for axis, size in maker.example.sizes.items():
        good = [probe.sizes[axis] for probe in right] + [size]
        above = [p.sizes[axis] for p in wrong if p.sizes[axis] > max(good)]
        below = [p.sizes[axis] for p in wrong if p.sizes[axis] < min(good)]
        if above:
            maker.add_thrifty({axis: (max(good) + min(above) + 1) // 2})
        if below:
            maker.add_thrifty({axis: (min(good) + max(below)) // 2})


def _next_admitted(maker: ProbeMaker, guess: list[Condition]) -> None:
    """The admitted sizes nearest to the example's. Random sizes would miss a sparse pattern."""
    example = maker.example.sizes
    for axis, size in example.items():
        admitted = np.ones(len(ALL_SIZES), bool)
        for condition in guess:
            admitted &= condition.holds({**example, axis: ALL_SIZES})
        sizes = ALL_SIZES[admitted]
        for other in [*sizes[sizes < size][-3:], *sizes[sizes > size][:3]]:
            maker.add_thrifty({axis: int(other)})


def find_restriction(
    candidate: Candidate, trials: Trials, recorded: Iterable[Condition]
) -> list[Condition] | None:
    """Guess from the probes so far, and challenge the guess with new ones until it holds."""
    maker, example = trials.maker, trials.example.sizes
    for axis, size in example.items():
        twins = [other for other in example if example[other] == size]
        for group, step in itertools.product(([axis], twins), (1, 2, 4, 8, 16, 32, size)):
            maker.add_thrifty(dict.fromkeys(group, size + step))
    known = sorted((c.as_at(example) for c in recorded), key=lambda c: not c.place)
    guess = None
    for _ in range(_ROUNDS):
        right, wrong = trials.passes(candidate), trials.failures(candidate)
        # An axis that was right at one size only gets no pattern made up for it.
        pins = [
            Condition(f"{axis} == {size}")
            for axis, size in example.items()
            if axis in trials.varied_axes() and all(probe.sizes[axis] == size for probe in right)
        ]
        unexplained = [probe for probe in wrong if all(pin.holds(probe.sizes) for pin in pins)]
        pool = [*known, *_templates(example, right)]
        rest = _fit(list(dict.fromkeys(pool)), right, unexplained)
        if rest is None:
            return None
        previous, guess = guess, pins + rest
        if previous is not None and set(guess) == set(previous):
            return guess
        _next_admitted(maker, guess)
        _halfway_to_failures(maker, right, wrong)
        for condition in guess:
            add_boundary(maker, condition, example)
        add_random(maker, _FRESH_PROBES, guess)
    return None


def untested_assumptions(trials: Trials, recorded: Iterable[Condition]) -> list[Condition]:
    """The model's own branches whose other side was too large to probe."""
    tried, example = trials.maker.probes, trials.example.sizes
    asked = [condition.as_at(example) for condition in recorded if condition.place]
    return [
        condition
        for condition in asked
        if all(condition.holds(probe.sizes) for probe in tried)
        and nearest_violations(trials.maker, condition, example)
    ]
