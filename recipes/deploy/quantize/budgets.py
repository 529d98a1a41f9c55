"""How much a lossy file may differ: a score for each sample, and what their mean must reach."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..compare_models import Fault, Judgement, Tensors, Witness
from .intervals import Estimate, Scores, interval

Answer = tuple[Tensors, Tensors]
"""The float file's outputs for one batch, and that batch."""


@dataclass(frozen=True)
class Scored(Judgement):
    scores: Sequence[tuple[float, float]] = ()


def by_sample(tensor: Tensor, inputs: Tensors) -> list[Tensor]:
    """Each sample's part of an output, without the positions that are padding."""
    first, mask = next(iter(inputs.values())), inputs.get("attention_mask")
    if not tensor.dim() or not first.dim() or len(tensor) != len(first):
        return [tensor]
    if mask is not None and tensor.dim() == 3 and tensor.shape[:2] == mask.shape:
        return [row[kept.bool()] for row, kept in zip(tensor, mask, strict=True)]
    return list(tensor)


def class_axis(scores: Tensor) -> int:
    return 1 if scores.dim() > 3 else -1


class Budget:
    """`least` is what the mean of the samples' scores must reach."""

    least: float
    fewest_samples = 20

    def fitted(self, answers: Iterable[Answer]) -> Self:
        """With what it needs to know of the float file's `answers` to some of the search's data."""
        return self

    def judged(self, outputs: Tensors) -> list[str]:
        return list(outputs)

    def keep(self, outputs: Tensors, inputs: Tensors) -> Any:
        """What must be kept of the float file's answer, to score a candidate's later."""
        return outputs

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        raise NotImplementedError

    def estimate(self, scores: Scores, scale: float = 1) -> Estimate:
        """With `scale`, the interval that so many times these samples would give."""
        return interval(scores, 0, 1, scale=scale)

    def judge(self, inputs: Tensors, shapes: Mapping[str, Any], kept: Any) -> Any:
        """The comparison engine's judge for one batch."""

        def judge(_: Tensors, actual: Tensors, witnesses: Iterable[Witness]) -> Judgement:
            if {name: list(tensor.shape) for name, tensor in actual.items()} != shapes:
                return Judgement((), Fault.SHAPE, "its outputs have other shapes")
            return Scored(scores=self.scores(kept, actual, inputs))

        return judge


def _check_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"the least {name} must lie between 0 and 1, not {value}")


@dataclass(frozen=True)
class Agreement(Budget):
    """The share of samples, tokens or pixels on which both files choose the same class.

    As the `budget` of `quantize`, that share must reach `least`. Raises ValueError unless `least`
    is between 0 and 1, or for an output without an axis of classes.
    """

    least: float = 0.98

    def __post_init__(self) -> None:
        _check_share("agreement", self.least)

    def __str__(self) -> str:
        return f"agreement of at least {self.least:g}"

    def judged(self, outputs: Tensors) -> list[str]:
        """The outputs that count: those with "logit" in their name, or else all."""
        return [name for name in outputs if "logit" in name.lower()] or list(outputs)

    def keep(self, outputs: Tensors, inputs: Tensors) -> list[list[Tensor]]:
        """The classes that each judged output chooses for each sample."""
        choices = []
        for name in self.judged(outputs):
            tensor, axis = outputs[name], class_axis(outputs[name])
            if not tensor.is_floating_point():
                choices.append(by_sample(tensor, inputs))
                continue
            if tensor.dim() < 2 or tensor.shape[axis] < 2:
                raise ValueError(f"{name} has no axis of classes; use a cosine or your own metric")
            rows = by_sample(tensor, inputs)
            axis = axis and axis - (axis > 0 and rows[0].dim() < tensor.dim())
            # A NaN would win the argmax, and may do so at the right place.
            choices.append([r.argmax(axis).where(~r.isnan().any(axis), -1) for r in rows])
        return choices

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """For each sample, its worst output's share of equal choices, and their number."""
        each = [
            [
                (float((a == b).float().mean().nan_to_num(1)), a.numel())
                for a, b in zip(*pair, strict=True)
            ]
            for pair in zip(kept, self.keep(outputs, inputs), strict=True)
        ]
        return worst_of_each(each)


def worst_of_each(by_output: list[Scores]) -> Scores:
    """An output that is not split by sample stands for every sample."""
    rows = max(map(len, by_output))
    return list(map(min, zip(*(one * (rows // len(one)) for one in by_output), strict=True)))


def _cosine(first: Tensor, second: Tensor) -> float:
    if not first.is_floating_point():
        return float((first == second).float().mean().nan_to_num(1))
    same = (first == second) & first.isinf()  # the fillers of masked logits
    a, b = (tensor.masked_fill(same, 0).flatten().double() for tensor in (first, second))
    if len(a) == 1:  # one number has no angle, and its sign alone says too little
        a, b = (torch.cat([x, a.abs()]) for x in (a, b))
    return 1.0 if torch.equal(a, b) else float((a @ b / (a.norm() * b.norm())).nan_to_num(0))


@dataclass(frozen=True)
class Cosine(Budget):
    """The mean cosine between the two files' answers to a sample, for its worst output.

    As the `budget` of `quantize`, it must reach `least`. Raises ValueError unless that is between 0
    and 1.
    """

    least: float = 0.99

    def __post_init__(self) -> None:
        _check_share("cosine", self.least)

    def __str__(self) -> str:
        return f"cosine of at least {self.least:g}"

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """For each sample, its worst output's cosine with what was `kept` of the float file."""
        pairs = ((by_sample(kept[n], inputs), by_sample(outputs[n], inputs)) for n in kept)
        return worst_of_each([[(score, 1) for score in map(_cosine, *pair)] for pair in pairs])


@dataclass(frozen=True)
class Metric(Budget):
    """Your own measure, which may fall by `max_drop` on average. Higher is better.

    `function(outputs, example)` gets two dicts of tensors for one batch, and returns a number for
    each sample, or their mean. `example` holds the inputs and whatever else the data has. Raises
    ValueError unless `max_drop` is above 0, and if the function fails or is not finite for the
    float file.
    """

    function: Callable[[Tensors, Tensors], Any]
    max_drop: float
    reach: float = field(default=0, kw_only=True, repr=False, compare=False)
    """The largest size that it has for the float file. `quantize` measures that."""
    fewest_samples = 183
    """No loss is ruled out, so there must be enough to meet a fault that one sample in 50 has."""

    def __post_init__(self) -> None:
        if not 0 < self.max_drop < math.inf:
            raise ValueError(f"the largest drop must be above 0, not {self.max_drop}")

    @property
    def least(self) -> float:  # type: ignore[override]
        """The lowest mean change that is allowed."""
        return -self.max_drop

    def __str__(self) -> str:
        return f"a drop of at most {self.max_drop:g} in {getattr(self.function, '__name__', 'it')}"

    def fitted(self, answers: Iterable[Answer]) -> Self:
        """With its `reach` on the float file's `answers`."""
        sizes = torch.cat([self.keep(*answer) for answer in answers]).nan_to_num(0, 0, 0).abs()
        return replace(self, reach=float(sizes.max()))

    def keep(self, outputs: Tensors, inputs: Tensors) -> Tensor:
        """What `function` gives for one batch, as a flat tensor."""
        try:
            return torch.as_tensor(self.function(outputs, inputs)).double().flatten()
        except Exception as error:
            given = f"the outputs {list(outputs)} and the example {list(inputs)}"
            raise ValueError(f"the metric fails on {given}: {error!r}") from error

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """Each change from the float file's measure, and the samples that it stands for."""
        if not kept.isfinite().all():
            raise ValueError("the metric is NaN or infinite for the float model")
        changes = (self.keep(outputs, inputs) - kept).nan_to_num(-1e30, -1e30, -1e30)
        rows = len(next(iter(inputs.values())))
        return [(change, rows / len(changes)) for change in changes.tolist()]

    def estimate(self, scores: Scores, scale: float = 1) -> Estimate:
        """A sample that was not seen may lose all of the largest value that the metric takes."""
        reach = max(self.reach, *(abs(change) for change, _ in scores)) or 1
        return interval(scores, -reach, reach, scale=scale, unseen_weight=1)
