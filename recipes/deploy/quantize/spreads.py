"""The budget for outputs that are neither classes nor embeddings: each column in its own units."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..compare_models import Tensors
from .budgets import Answer, Budget, Result, by_sample, mean_of, worst_of_each
from .intervals import Scores

Axis = tuple[str, int, int]
"""An output's name, one of a sample's axes, and its size."""


def _columns(name: str, sample: Tensor) -> Iterator[tuple[Axis, Tensor]]:
    """Nothing says which axis holds the columns, so each is taken in turn, and so is the whole."""
    sample = sample.double()[..., None]
    for axis, size in enumerate(sample.shape if sample.numel() else ()):
        yield (name, axis, size), sample.movedim(axis, 0).reshape(size, -1)


def _variances(count: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """A column that never moves is held to the quietest one that does, or else to its own size."""
    size = (squares / count).nan_to_num(0)
    variances = size - (total / count).nan_to_num(0) ** 2
    moves = variances > 1e-12 * size
    return variances.where(moves, variances[moves].min() if moves.any() else size.clamp(min=1e-12))


@dataclass(frozen=True)
class Spread(Budget):
    """A sample scores 1, less the squared error of its worst column over that column's variance."""

    least: float = 0.98
    variances: Mapping[Axis, Tensor] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"a share of each column's variance of at least {self.least:g}"

    def fitted(self, answers: Iterable[Answer]) -> Self:
        sums: dict[Axis, Any] = collections.defaultdict(int)
        sizes = collections.defaultdict(set)
        for outputs, inputs in answers:
            for name in (name for name in outputs if outputs[name].is_floating_point()):
                for sample in by_sample(outputs[name], inputs):
                    for axis, table in _columns(name, sample):
                        values = table.nan_to_num(0, 0, 0)
                        sums[axis] += torch.stack([table.isfinite(), values, values**2]).sum(2)
                        sizes[axis[:2]].add(axis[2])
                        if len(sizes[axis[:2]]) > 1:  # its places are positions, not columns
                            del sums[axis]
        fixed = (axis for axis in sums if len(sizes[axis[:2]]) == 1)
        return replace(self, variances={axis: _variances(*sums[axis]) for axis in fixed})

    def _score(self, name: str, wanted: Tensor, got: Tensor) -> tuple[float, ...]:
        if not wanted.is_floating_point():
            return float((wanted == got).float().mean().nan_to_num(1)), 1
        squares = (got.double() - wanted).masked_fill(got == wanted, 0) ** 2
        errors = [
            float((table.mean(1) / self.variances[axis]).nan_to_num(1).max())
            for axis, table in _columns(name, squares)
            if axis in self.variances
        ]
        return max(1 - max(errors, default=float(squares.any())), 0), 1

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        pairs = {n: (by_sample(kept[n], inputs), by_sample(outputs[n], inputs)) for n in kept}
        return worst_of_each(
            [[self._score(n, *pair) for pair in zip(*pairs[n], strict=True)] for n in pairs]
        )

    def distance(self, wanted: Tensors, got: Tensors, inputs: Tensors) -> float:
        return 1 - mean_of(self.scores(wanted, got, inputs), 0)

    def result(self, scores: Scores) -> Result:
        found = self.estimate(scores)
        kept = f"{found.mean:.2%} of its variance (at least {found.low:.2%})"
        return Result(f"a sample's worst column keeps {kept}")
