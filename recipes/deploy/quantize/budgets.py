"""How much a lossy file may differ: a score for each sample, and what their mean must reach."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..compare_models import Fault, Judgement, Tensors, Witness
from .intervals import Estimate, Forecast, Scores, interval

Answer = tuple[Tensors, Tensors]
"""The float file's outputs for one batch, and that batch."""
_FILLER = 1e4


@dataclass(frozen=True)
class Scored(Judgement):
    scores: Sequence[tuple[float, ...]] = ()


def by_sample(tensor: Tensor, inputs: Tensors) -> list[Tensor]:
    """Each sample's part of an output, without the positions that are padding."""
    first, mask = next(iter(inputs.values())), inputs.get("attention_mask")
    if not tensor.dim() or not first.dim() or len(tensor) != len(first):
        return [tensor]
    if mask is not None and tensor.dim() == 3 and tensor.shape[:2] == mask.shape:
        return [row[kept.bool()] for row, kept in zip(tensor, mask, strict=True)]
    return list(tensor)


def relative_error(wanted: Tensor, got: Tensor) -> float:
    """The squared error as a share of the values' own energy. Masked values do not count."""
    if not wanted.is_floating_point():
        return float((wanted != got).float().mean().nan_to_num(0))
    kept = (wanted != got) | (wanted.abs() < _FILLER)
    wanted, got = wanted[kept].double(), got[kept].double()
    return float(
        ((got - wanted).square().sum() / (wanted.square().sum() + 1e-30)).nan_to_num(1e9, 1e9)
    )


@dataclass(frozen=True)
class Result:
    """What a file did to the measure, for people."""

    words: str
    before: float | None = None
    after: float | None = None


class Budget:
    """`least` is what the mean of the samples' scores must reach."""

    least: float
    fewest_samples = 20
    flawless: float = 1
    """The score of a sample that the file does not change."""
    search_share = 1 / 8
    """Of the samples. A search that has a smooth measure needs few."""

    def fitted(self, answers: Iterable[Answer]) -> Self:
        """This budget, with what it has learnt from the float file's answers to a few samples."""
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
        return interval(scores, self.flawless - 1, self.flawless, scale=scale)

    def is_met(self, scores: Scores, scale: float = 1) -> bool:
        """Whether the whole interval is within the budget, given `scale` times the samples."""
        return self.estimate(scores, scale).low >= self.least

    def is_missed(self, scores: Scores) -> bool:
        """Whether the whole interval is outside the budget."""
        return self.estimate(scores).high < self.least

    def result(self, scores: Scores) -> Result:
        """The result in plain words."""
        raise NotImplementedError

    def expected(
        self, wanted: Tensors, got: Tensors, inputs: Tensors
    ) -> tuple[Scores, list[float]]:
        """Scores that move smoothly as `got` leaves `wanted`, for the search to steer by.

        If the real ones for `inputs` are coarser, their variances about these come second.
        """
        return self.scores(self.keep(wanted, inputs), got, inputs), []

    def forecasts(self, scores: Scores, noises: Sequence[float] = ()) -> list[Forecast]:
        """A forecast for each limit that must hold, from what `expected` returns."""
        weights = [score[1] for score in scores]
        losses: Scores = [(self.flawless - score[0], score[1]) for score in scores]
        reach = max(weights) * len(weights) / sum(weights)
        return [Forecast.of(losses, self.flawless - self.least, reach, noises)]

    def distance(self, wanted: Tensors, got: Tensors, inputs: Tensors) -> float:
        """A distance between the two files' outputs, in which small errors add up."""
        pairs = (
            [by_sample(side[n], inputs) for side in (wanted, got)] for n in self.judged(wanted)
        )
        return max(relative_error(*(torch.cat([r.flatten() for r in s]) for s in p)) for p in pairs)

    def judge(self, inputs: Tensors, shapes: Mapping[str, Any], kept: Any) -> Any:
        """The comparison engine's judge for one batch."""

        def judge(_: Tensors, actual: Tensors, witnesses: Iterable[Witness]) -> Judgement:
            if {name: list(tensor.shape) for name, tensor in actual.items()} != shapes:
                return Judgement((), Fault.SHAPE, "its outputs have other shapes")
            return Scored(scores=self.scores(kept, actual, inputs))

        return judge


def check_share(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"the {name} must lie between 0 and 1, not {value}")


def mean_of(scores: Scores, column: int) -> float:
    return sum(score[column] * score[1] for score in scores) / sum(score[1] for score in scores)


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

    It must reach `least`, which is between 0 and 1.
    """

    least: float = 0.99

    def __post_init__(self) -> None:
        check_share("least cosine", self.least)

    def __str__(self) -> str:
        return f"cosine of at least {self.least:g}"

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """For each sample, its worst output's cosine with what was `kept` of the float file."""
        pairs = ((by_sample(kept[n], inputs), by_sample(outputs[n], inputs)) for n in kept)
        return worst_of_each([[(score, 1) for score in map(_cosine, *pair)] for pair in pairs])

    def result(self, scores: Scores) -> Result:
        """The mean score, in words."""
        found = self.estimate(scores)
        return Result(
            f"the cosine to the float outputs is {found.mean:.4f} (at least {found.low:.4f})"
        )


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
    flawless, search_share = 0, 1 / 3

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
        """This budget, with its `reach` measured on the float file's answers."""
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
        pairs = zip(changes.tolist(), kept.expand_as(changes).tolist(), strict=True)
        return [(change, rows / len(changes), before) for change, before in pairs]

    def _reach(self, scores: Scores) -> float:
        return max(self.reach, *(abs(score[0]) for score in scores)) or 1

    def estimate(self, scores: Scores, scale: float = 1) -> Estimate:
        """A sample that was not seen may lose all of the largest value that the metric takes."""
        reach = self._reach(scores)
        return interval(scores, -reach, reach, scale=scale, unseen_weight=1)

    def forecasts(self, scores: Scores, noises: Sequence[float] = ()) -> list[Forecast]:
        """A single forecast without noise, as nothing is known of the function."""
        return [replace(one, reach=self._reach(scores)) for one in super().forecasts(scores)]

    def result(self, scores: Scores) -> Result:
        """The metric's mean before and after."""
        found, before = self.estimate(scores), mean_of(scores, 2)
        name, after = getattr(self.function, "__name__", "the metric"), before + found.mean
        worst = f"a drop of at most {-found.low:.3g}" if found.low < 0 else "no drop"
        return Result(f"{name} goes from {before:.4g} to {after:.4g} ({worst})", before, after)
