"""Find out by experiment which axes a model accepts at other sizes."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .eager import Eager
from .reach import LARGEST_RUN
from .rounding import Watcher
from .signature import Axes, Signature, Tensors
from .trees import Example, tensors_in
from .values import Change, Kind, Values

Slot = tuple[str, int]
"""An input, and one of its axes."""
LONGEST, LIMIT_BYTES = 4100, 1_000_000_000
"""A limit is looked for up to this size, while a run's activations stay under this many bytes."""
_GLANCE_BYTES = 50_000_000
"""Longer rows of tokens are run only this far, as a table of positions is read at the start."""
_STEPS = (2, 3, 4, 5, 7, 8, 10, 14, 16, 28, 32, 64, 128)
_MOST_SUBSETS, _HEAVY_BYTES, _SHORTEST = 40, 120_000_000, 32


@dataclass(frozen=True)
class FreeAxes:
    """What `find_axes` found. `dynamic` and `ranges` are the export's arguments of those names."""

    dynamic: dict[str, dict[int, str]] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For the axes that have a largest size."""
    notes: list[str] = field(default_factory=list)
    """Smallest sizes and multiples, in words."""
    extremes: list[Example] = field(default_factory=list, repr=False)
    """An example at each limit that is light enough to run."""
    lighter: list[Example] = field(default_factory=list, repr=False)
    """If the first example is heavy: a smaller one, on which probes cost less."""

    def flags(self) -> list[str]:
        """The command-line flags that say the same."""
        listed = {n: ",".join(f"{i}={x}" for i, x in a.items()) for n, a in self.dynamic.items()}
        return [f"--dynamic {name}:{axes}" for name, axes in listed.items()] + [
            f"--range {name}={low}:{high}" for name, (low, high) in self.ranges.items()
        ]


def _is_flag(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and bool(((tensor == 0) | (tensor == 1)).all())


def _alike(examples: Sequence[Tensors]) -> list[list[list[Slot]]]:
    """Classes of axes that have equal sizes in every example, each split into what moves as one.

    Libraries pad, cut or resize a mask that does not fit, so no experiment shows what it follows.
    It goes with the first other input that has such an axis, at the nearest position.
    """
    first, classes = examples[0], dict[tuple[int, ...], list[list[Slot]]]()
    for name in sorted(first, key=lambda name: _is_flag(first[name])):
        for axis, size in enumerate(first[name].shape):
            if not size:
                continue
            units = classes.setdefault(tuple(one[name].shape[axis] for one in examples), [])
            leaders = [
                unit
                for unit in units
                if _is_flag(first[name]) and all(other != name for other, _ in unit)
            ]
            from_the_end = axis - first[name].dim()
            leaders.sort(
                key=lambda unit: (
                    first[unit[0][0]].shape != first[name].shape,
                    unit[0][1] not in (axis, from_the_end + first[unit[0][0]].dim()),
                )
            )
            if leaders:
                leaders[0].append((name, axis))
            else:
                units.append([(name, axis)])
    return list(classes.values())


class _Counting(Watcher):
    bytes, budget = 0, math.inf

    def run(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        made = tensors_in(result) if not func.is_view else ()
        self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in made)
        if self.bytes > self.budget:
            raise MemoryError
        return result


class _Experiments:
    def __init__(self, eager: Eager) -> None:
        self.eager, self.example = eager, eager.signature.inputs
        self.groups: list[list[Slot]] = []
        self._last = _Counting()

    def size(self, group: list[Slot]) -> int:
        return self.example[group[0][0]].shape[group[0][1]]

    def inputs(self, *changes: tuple[list[Slot], int]) -> Tensors:
        axes: dict[str, dict[int, str]] = {name: {} for name in self.example}
        for number, (group, _) in enumerate(changes):
            for name, axis in group:
                axes[name][axis] = str(number)
        sizes = {str(number): size for number, (_, size) in enumerate(changes)}
        return Values(self.example, axes, self.eager.usage, 0).make(sizes, Change(Kind.STRETCHED))

    def accepts(self, *changes: tuple[list[Slot], int], budget: float = math.inf) -> bool:
        """A run is broken off after `budget` bytes of activations, and then counts as accepted."""
        try:
            self._last = _Counting()
            self._last.budget = budget
            self.eager.run(self.inputs(*changes), self._last)
        except Exception:  # whatever the model raises, it does not take these sizes
            return self._last.bytes > budget
        return True

    def is_free(self, group: list[Slot]) -> bool:
        """Far from the example, since a pool in front of a Linear lets a few more pixels pass."""
        size = self.size(group)
        beside = [size + sign * step for step in (16, 14) for sign in (-1, 1) if size % step == 0]
        far = [n for n in (size // 2, size * 2, *beside) if n > 1 and abs(n - size) * 8 >= size]
        return any(self.accepts((group, other)) for other in dict.fromkeys(far))

    def _subsets(self, units: list[list[Slot]]) -> Iterator[list[list[Slot]]]:
        in_columns = [[u for u in units if u[0][1] == axis] for axis in {u[0][1] for u in units}]
        few = (
            list(some) for n in range(len(units)) for some in itertools.combinations(units, n + 1)
        )
        small_first = list(itertools.islice(few, _MOST_SUBSETS))
        # An axis of size 1 broadcasts, so that it seems free of the axes that it should follow.
        if self.size(units[0]) == 1:
            yield from [*in_columns, *reversed(small_first)]
        else:
            yield from [*small_first, *in_columns, units]

    def find_groups(self, units: list[list[Slot]]) -> None:
        """The smallest sets of `units` that can change together."""
        taken: set[Slot] = set()
        tried: set[frozenset[Slot]] = set()
        for subset in self._subsets(units):
            group = [slot for unit in subset for slot in unit]
            if not taken & {*group} and frozenset(group) not in tried:
                tried.add(frozenset(group))
                if self.is_free(group):
                    self.groups.append(group)
                    taken.update(group)

    def lighten(self) -> bool:
        """Halve the example's long axes while it is heavy, and while that makes it lighter."""
        original, cost = self.example, self.eager.usage.activation_bytes
        while cost > _HEAVY_BYTES:
            long = [group for group in self.groups if self.size(group) >= 2 * _SHORTEST]
            halves = [(group, self.size(group) // 2) for group in long]
            if not halves or not self.accepts(*halves) or self._last.bytes > 0.6 * cost:
                break
            self.example, cost = self.inputs(*halves), self._last.bytes
        return self.example is not original

    def limits(self, group: list[Slot]) -> tuple[int, int | None, int, Tensors | None]:
        """The smallest size, the largest if there is one, the step, and inputs at the largest.

        There are no such inputs if they would be too heavy to serve as an example.
        """
        size, batch = self.size(group), self.groups[0]
        one_row = [(batch, 1)] if batch is not group and batch[0][1] == 0 else []
        one_row = one_row if one_row and self.accepts(*one_row) else []
        budget = math.inf

        def accepts(other: int) -> bool:
            return self.accepts(*one_row, (group, other), budget=budget)

        steps = (step for step in (1, *_STEPS) if size % step == 0)
        step = next(
            (n for n in steps if accepts(size + n) or (size > n and accepts(size - n))), size
        )
        below = range(step, size + 1, step)
        low = step if accepts(step) else below[bisect.bisect_left(below, True, key=accepts)]
        reach = 2 * size if group is batch and group[0][1] == 0 else LONGEST
        cost = 0
        good = size
        # Most limits are powers of two.
        for power in (2**n for n in range(14) if size < 2**n <= reach):
            if not accepts(trial := math.ceil((power + 1) / step) * step):
                above = range(good, trial, step)
                if not accepts(above[-1]):
                    above = above[: bisect.bisect_left(above, True, key=lambda n: not accepts(n))]
                if budget < math.inf:
                    budget = LARGEST_RUN
                    if not accepts(above[-1]) or self._last.bytes > budget:
                        return low, above[-1], step, None
                return low, above[-1], step, self.inputs(*one_row, (group, above[-1]))
            good, growth, cost = trial, self._last.bytes / (cost or math.inf), self._last.bytes
            if cost * max(growth, 2) > LIMIT_BYTES:
                if any(self.example[name].is_floating_point() for name, _ in group):
                    break
                budget = _GLANCE_BYTES
        return low, None, step, None


def _label(group: list[Slot], example: Tensors, taken: Sequence[str]) -> str:
    name, axis = group[0]
    rank, is_float = example[name].dim(), example[name].is_floating_point()
    labels = {4: ["channels", "height", "width"], 5: ["channels", "depth", "height", "width"]}
    others = ["length" if is_float else "sequence", *(f"axis_{n}" for n in range(2, rank))]
    label = ["batch", *(labels.get(rank, others) if is_float else others)][axis]
    if label == "batch" and "batch" in taken:
        label = "rows"
    if rank == 3 and is_float and axis == 2:
        label = "length"
    elif rank == 4 and is_float and group[1:2] == [(name, 3)] and axis == 2:
        label = "side"
    choices = (label, f"{name}_{label}", f"{name}_{axis}")
    return next(choice for choice in choices if choice not in taken)


def _by_path(signature: Signature, axes: Axes) -> dict[str, dict[int, str]]:
    order = {name: dict(sorted(axes[name].items())) for name in signature.inputs if name in axes}
    return {signature.path_of(name): found for name, found in order.items()}


def find_axes(model: nn.Module, example: Example, *more_examples: Example) -> FreeAxes:
    """Which axes `model` accepts at other sizes, which of them must agree, and their limits.

    Axes can be tied only if they are equally long in every example, so examples of different sizes
    help. An axis counts as free if the model takes it at a size at least an eighth away.

        find_axes(bert, tokenizer(texts, padding=True, return_tensors="pt")).flags()

    Raises ValueError if one of `more_examples` has other arguments than `example`.
    """
    signature = Signature(model, example)
    examples = [signature.inputs]
    for other in more_examples:
        examples.append(Signature(model, other).inputs)
        first, last = ({n: t.dim() for n, t in examples[at].items()} for at in (0, -1))
        if first != last:
            raise ValueError("every example must have the same arguments as the first")
    experiments = _Experiments(Eager(model, signature))
    experiments.eager.run(signature.inputs)  # if this fails, every axis would seem fixed
    for units in _alike(examples):
        experiments.find_groups(units)
    order = list(signature.inputs)
    experiments.groups.sort(key=lambda group: (group[0][1] > 0, order.index(group[0][0]), group[0]))
    axes: dict[str, dict[int, str]] = {}
    found, labels = FreeAxes(), list[str]()
    if experiments.lighten():
        found.lighter.append(signature.example_with(experiments.example.values()))
    for group in experiments.groups:
        labels.append(label := _label(group, signature.inputs, labels))
        for name, axis in group:
            axes.setdefault(name, {})[axis] = label
        low, high, step, extreme = experiments.limits(group)
        if extreme:
            found.extremes.append(signature.example_with(extreme.values()))
        if high:
            found.ranges[label] = low, high
        elif low > step:
            found.notes.append(f"The model needs a {label} of at least {low}.")
        if step > 1:
            found.notes.append(f"The model takes {label} in multiples of {step}.")
    found.dynamic.update(_by_path(signature, axes))
    return found
