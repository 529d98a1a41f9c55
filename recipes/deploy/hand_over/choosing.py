"""Choose the inputs of a check: synthetic ones, at several sizes and with several ranges."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..compare_models import Kind, ProbeMaker, Ranges, Sizes, Tensors, axes_of, sizes_of
from ..onnx_inspect import Summary
from .records import tiled
from .synthetic import ATTEMPTS, synthetic

Named = tuple[str, Tensors]
FEWEST, MOST, _SUSPECTS = 3, 12, 6
_WORK, _OPERATOR_WORK, _STORING_WORK = 60_000_000, 100_000, 20
_KINDS = (Kind.PIXELS, Kind.PADDED_LEFT, Kind.NEGATED, Kind.UNSORTED, Kind.SMALL, Kind.SHORTER)
_KINDS += (Kind.PADDED_RIGHT, Kind.LARGE, Kind.ENDS, Kind.ABOVE, Kind.BELOW)  # type: ignore[assignment]
"""None of them aims at a tie or a threshold, where runtimes may rightly differ."""
NO_INPUT = (
    "no made-up input gives outputs that could show a fault: the model or a guard of the file "
    "rejects them, or the outputs are empty, zero, always alike or lost in rounding. If your "
    "examples may be handed over, add --check-samples (samples=True in Python)"
)


def affordable(usage: Any, weight_bytes: int, stored_bytes: int) -> int:
    """How many probes a model gets. That follows from its work, and never from the clock."""
    work = usage.activation_bytes + _OPERATOR_WORK * usage.operators + weight_bytes
    work += _STORING_WORK * stored_bytes
    return int(min(max(_WORK // (work + 1), FEWEST), MOST))


def fitted(tensors: Tensors, summary: Summary, ranges: Ranges) -> Tensors:
    """`tensors` under the file's names, and cut or repeated to sizes that it takes."""
    if len(tensors) != len(summary.inputs):
        counts = f"{len(summary.inputs)} inputs, and the example has {len(tensors)} tensors"
        raise ValueError(f"{summary.path.name} has {counts}")
    found = {}
    for value, tensor in zip(summary.inputs, tensors.values(), strict=True):
        for axis, (size, wanted) in enumerate(zip(tensor.shape, value.shape or (), strict=False)):
            low, high = (
                (wanted, wanted) if isinstance(wanted, int) else ranges.get(wanted, (0, size))
            )
            if not low <= size <= high:
                tensor = tensor.index_select(axis, torch.arange(min(max(size, low), high)) % size)
        found[value.name] = tensor.detach().cpu()
    return found


def _other_sizes(sizes: Sizes) -> Iterator[Sizes]:
    """The cheap ones come first. Some models take only multiples of a stride."""
    changes: list[Callable[[int], int]] = [lambda n: n // 2 + 1, lambda n: n + 1, lambda n: n // 2]
    changes += [lambda n: n - 32, lambda n: 2 * n, lambda n: 1, lambda n: 3 * n + 2]
    first = next(iter(sizes), "")  # mostly the batch
    for change in changes:
        changed = {axis: max(change(size), 1) for axis, size in sizes.items()}
        yield changed | {axis: 1 if n > 1 else 2 for axis, n in sizes.items() if axis == first}
    for change, axis in itertools.product(changes, sizes):
        yield {**sizes, axis: max(change(sizes[axis]), 1)}


class Choice:
    """Inputs like `example` for the file of `summary`. `usage` says how they are read.

    `works` tells whether both sides give a telling answer on an input. The `samples` are the
    user's own, to be stored as they are.
    """

    def __init__(
        self,
        example: Tensors,
        summary: Summary,
        usage: Any,
        works: Callable[[Tensors], bool],
        samples: Sequence[Tensors],
    ) -> None:
        self._axes, self._samples = axes_of(summary), samples
        self._draws = (synthetic(example, usage.indices, n) for n in range(ATTEMPTS))
        self.base = next(filter(works, self._draws), samples[0] if samples else {})
        if not self.base:
            raise ValueError(NO_INPUT)
        self._is_synthetic = not any(self.base is one for one in samples)
        # The maker is given no model, as only the few probes that are chosen need to be run.
        self._maker = ProbeMaker(lambda _: {}, [self.base], self._axes, usage)

    def _named(self, words: str, inputs: Tensors) -> Named:
        sizes = [f"{axis} {size}" for axis, size in sizes_of(inputs, self._axes).items()]
        return ", ".join([words, *sizes]), inputs

    def _at(self, sizes: Iterator[Sizes]) -> Iterator[Named]:
        probes = dict.fromkeys([None, self._maker.add({})])
        for probe in map(self._maker.add_thrifty, sizes):
            if probe and probe not in probes:
                probes[probe] = None
                yield self._named("other sizes", tiled(probe.make()))

    def _values(self) -> Iterator[Named]:
        self._maker.add_values(skip={*Kind} - {*_KINDS})
        of_kind = ([one for one in self._maker.probes if one.kind is kind] for kind in _KINDS)
        for probe in filter(None, itertools.chain(*itertools.zip_longest(*of_kind))):
            yield self._named(probe.values, tiled(probe.make()))

    def sources(self, varied: bool) -> list[Iterator[Named]]:
        """Sources of inputs, to be taken from in turn. `varied` adds values of other ranges."""
        draws = itertools.chain([self.base] * self._is_synthetic, self._draws)
        return [
            (self._named(f"sample {n}", one) for n, one in enumerate(self._samples, 1)),
            (self._named(f"random input {n}", one) for n, one in enumerate(draws, 1)),
            self._at(_other_sizes(self._maker.example.sizes)),
            self._values() if varied else iter(()),
        ]

    def suspects(self, conditions: Sequence[str]) -> Iterator[Named]:
        """Inputs that a guard may refuse: at sizes beside the numbers in its condition."""
        sizes = self._maker.example.sizes
        beside = (
            {axis: size + step}
            for condition, axis in itertools.product(conditions, sizes)
            if axis in condition
            for size in [*map(int, re.findall(r"\d+", condition)), sizes[axis]]
            for step in (1, -1)
            if size + step > 0
        )
        yield from itertools.islice(self._at(beside), _SUSPECTS)


def in_turn(
    sources: list[Iterator[Named]], record: Callable[[str, Tensors], Any], count: int
) -> list[Any]:
    """Up to `count` records, from each source in turn. `record` gives None for a useless input."""
    found: list[Any] = []
    while sources and len(found) < count:
        source = sources.pop(0)
        if made := next(filter(None, itertools.starmap(record, source)), None):
            found.append(made)
            sources.append(source)
    return found
