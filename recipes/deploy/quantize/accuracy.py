"""The budgets of a classifier: how much accuracy it may lose, or how many answers may change."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..compare_models import Tensors
from .budgets import Answer, Budget, Result, check_share, mean_of, relative_error, worst_of_each
from .classes import LABELS, Head, choices_of, fit_of, labels_for, positions
from .intervals import Estimate, Scores, interval


def _by_sample(kept: Tensor, first: Tensor, *others: Tensor) -> Scores:
    """For each sample: the mean of `first` where it is `kept`, that count, and the other means."""
    counts = kept.sum(1)
    means = [(one.double() * kept).sum(1) / counts.clamp(min=1) for one in (first, *others)]
    return list(map(tuple, torch.stack([means[0], counts, *means[1:]], 1).tolist()))


def _points(share: float) -> str:
    words = f"{100 * share:.2f}".rstrip("0").rstrip(".") if share >= 1e-4 else f"{100 * share:.1g}"
    return f"{words} point{'s' * (words != '1')}"


@dataclass(frozen=True)
class _Choosing(Budget):
    heads: Mapping[str, Head] = field(default_factory=dict, kw_only=True, repr=False, compare=False)

    def judged(self, outputs: Tensors) -> list[str]:
        """The outputs that count: those with "logit" in their name, or else all."""
        return [name for name in outputs if "logit" in name.lower()] or list(outputs)

    def fitted(self, answers: Iterable[Answer]) -> Self:
        """This budget, with a measure of how sure the float file is of its answers."""
        tables: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for outputs, inputs in answers:
            for name in self.judged(outputs):
                tables.setdefault(name, []).append(positions(name, outputs[name], inputs))
        return replace(self, heads={name: Head.of(tables[name]) for name in tables})

    def _pairs(
        self, wanted: Tensors, got: Tensors, inputs: Tensors
    ) -> Iterator[tuple[str, Head, Tensor, Tensor, Tensor]]:
        for name in self.judged(wanted):
            (old, kept), (new, _) = (positions(name, side[name], inputs) for side in (wanted, got))
            yield name, self.heads.get(name, Head()), old, new, kept

    def distance(self, wanted: Tensors, got: Tensors, inputs: Tensors) -> float:
        """The error of the scores, less what moves all classes alike."""
        errors = []
        for _, head, old, new, kept in self._pairs(wanted, got, inputs):
            if old.is_floating_point():
                old, new = (head.logits(side[kept]) for side in (old, new))
                top = old.topk(min(old.shape[1], 20)).indices  # the others cannot win
                old, new = (side.gather(1, top) for side in (old, new))
                old, new = (side - side.mean(1, keepdim=True) for side in (old, new))
            errors.append(relative_error(old, new))
        return max(errors)


@dataclass(frozen=True)
class Agreement(_Choosing):
    """The share of samples, tokens or pixels on which both files choose the same class.

    It must reach `least`, which is between 0 and 1. Raises ValueError for an output without an axis
    of classes.
    """

    least: float = 0.98

    def __post_init__(self) -> None:
        check_share("least agreement", self.least)

    def __str__(self) -> str:
        return f"agreement of at least {self.least:g}"

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """For each sample, its worst output's share of equal choices, and their number."""
        pairs = self._pairs(kept, outputs, inputs)
        return worst_of_each(
            [_by_sample(real, choices_of(old) == choices_of(new)) for _, _, old, new, real in pairs]
        )

    def expected(
        self, wanted: Tensors, got: Tensors, inputs: Tensors
    ) -> tuple[Scores, list[float]]:
        """For each sample, the chance that the float file's choice is kept."""
        each = []
        for _, head, old, new, kept in self._pairs(wanted, got, inputs):
            changes = head.smoothly(old, new)[0]
            each.append(_by_sample(kept, 1 - changes, changes * (1 - changes)))
        scores = worst_of_each(each)
        return scores, [noise / (count or 1) for _, count, noise in scores]

    def result(self, scores: Scores) -> Result:
        """The share of answers that stay."""
        found = self.estimate(scores)
        return Result(f"{found.mean:.2%} of the answers stay the same (at least {found.low:.2%})")


@dataclass(frozen=True)
class Accuracy(_Choosing):
    """The share of right answers may fall by `max_drop`, where 0.01 is one point.

    If the data has labels that the float file predicts, both files are marked on the same samples.
    Otherwise the loss is estimated: each changed answer costs as much as the float file thinks it
    less likely than its own. Raises ValueError unless `max_drop` is between 0 and 1, or for an
    output without an axis of classes.
    """

    max_drop: float = 0.01
    labelled: tuple[str, str] | None = field(default=None, kw_only=True, repr=False, compare=False)
    """The output that the labels belong to, and their name in the data. `quantize` finds both."""
    unused_labels: str = field(default="", kw_only=True, repr=False, compare=False)
    """Why the data's labels are not used."""
    flawless = 0

    def __post_init__(self) -> None:
        check_share("largest drop in accuracy", self.max_drop)

    @property
    def least(self) -> float:  # type: ignore[override]
        """The lowest mean change that is allowed."""
        return -self.max_drop

    def __str__(self) -> str:
        how = "by the labels" if self.labelled else "estimated without labels"
        return f"a loss of at most {_points(self.max_drop)} of accuracy, {how}"

    def fitted(self, answers: Iterable[Answer]) -> Self:
        """This budget, with the labels that the float file's answers fit, if there are any."""
        pairs: dict[tuple[str, str], list[Tensor]] = {}
        keys: set[str] = set()

        def watched() -> Iterator[Answer]:
            for outputs, example in answers:
                keys.update(key for key in example if key.lower() in LABELS)
                for name, key in ((n, key) for n in self.judged(outputs) for key in sorted(keys)):
                    table, kept = positions(name, outputs[name], example)
                    if (labels := labels_for(table, example, key)) is not None:
                        pair = torch.stack([choices_of(table).long()[kept], labels[kept]])
                        pairs.setdefault((name, key), []).append(pair)
                yield outputs, example

        budget = super().fitted(watched())
        fits = {pair: fit_of(*torch.cat(seen, 1)) for pair, seen in pairs.items()}
        if best := max((p for p in fits if fits[p][1]), key=fits.__getitem__, default=None):
            return replace(budget, labelled=best)
        why = "they are not one class for each answer" * bool(keys)
        if fits:
            why = f"the float model gets only {max(fits.values())[0]:.0%} of them right"
        return replace(budget, unused_labels=why)

    def _labels(self, name: str, table: Tensor, inputs: Tensors) -> Tensor | None:
        if not self.labelled or name != self.labelled[0]:
            return None
        if (labels := labels_for(table, inputs, self.labelled[1])) is None:
            raise ValueError(f"an example lacks a whole {self.labelled[1]} for each of its answers")
        return labels

    def scores(self, kept: Any, outputs: Tensors, inputs: Tensors) -> Scores:
        """For each sample: its worst output's change, its answers, and what `result` tells."""
        each, told = [], None
        for name, head, old, new, real in self._pairs(kept, outputs, inputs):
            changed = choices_of(old) != choices_of(new)
            if (labels := self._labels(name, old, inputs)) is None:
                each.append(_by_sample(real, -head.given_up(old, new), changed))
            else:
                before, after = ((choices_of(side) == labels).float() for side in (old, new))
                told = _by_sample(real & (labels >= 0), after - before, changed, before, after)
                each.append(told)
        worst = worst_of_each(each)
        if told and len(told) == len(worst):
            return [(one[0], *own[1:]) for one, own in zip(worst, told, strict=True)]
        return [one[:3] for one in worst]

    def estimate(self, scores: Scores, scale: float = 1) -> Estimate:
        """The interval of the change in accuracy. Only labels can show a gain."""
        return interval(scores, -1, 1 if self.labelled else 0, scale=scale)

    def expected(
        self, wanted: Tensors, got: Tensors, inputs: Tensors
    ) -> tuple[Scores, list[float]]:
        """For each sample, the accuracy that the candidate is likely to give up."""
        each = []
        for name, head, old, new, kept in self._pairs(wanted, got, inputs):
            changes, lost = head.smoothly(old, new)
            is_marked = self.labelled and name == self.labelled[0]
            # Of the changed answers, about a third are wrong before and after, if classes are many.
            marks = changes * (1 if old.dim() < 3 or old.shape[-1] == 2 else 2 / 3)
            squares = marks if is_marked else lost**2 / changes.clamp(min=1e-12) * 4 / 3
            each.append(_by_sample(kept, -lost, (squares.minimum(changes) - lost**2).relu()))
        scores = worst_of_each(each)
        return scores, [noise / (count or 1) for _, count, noise in scores]

    def result(self, scores: Scores) -> Result:
        """The accuracy before and after, or its estimated loss."""
        found = self.estimate(scores)
        worst = f"a loss of at most {_points(-found.low)}" if found.low < 0 else "no loss"
        changed = f"and {mean_of(scores, 2):.1%} of the answers change"
        if len(scores[0]) > 3:
            before, after = mean_of(scores, 3), mean_of(scores, 4)
            words = f"accuracy goes from {before:.1%} to {after:.1%} ({worst}), {changed}"
            return Result(words, before, after)
        lost = _points(abs(round(found.mean, 4)))
        return Result(f"accuracy falls by an estimated {lost} ({worst}), {changed}")
