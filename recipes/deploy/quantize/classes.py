"""One output that scores classes: its answers, its labels, and how far to trust its doubts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import scipy.optimize
import scipy.stats
import torch
from torch import Tensor

from ..compare_models import Tensors

LABELS = ("label", "labels", "target", "targets", "y")
LEAST_CONFIDENCE = 0.9
_RIVALS, _MOST_POSITIONS = 1024, 512
_FEWEST_NEAR_TIES, _FAR = 16, 1e4


def class_axis(scores: Tensor) -> int:
    return 1 if scores.dim() > 3 else -1


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(class_axis(scores)) - 1).abs() < 1e-3).all())


def positions(name: str, output: Tensor, inputs: Tensors) -> tuple[Tensor, Tensor]:
    """`output` as (samples, positions, classes), and which positions are no padding.

    Whole numbers are answers already, and have no axis of classes.
    """
    first, mask = next(iter(inputs.values())), inputs.get("attention_mask")
    is_padded = mask is not None and output.dim() == 3 and output.shape[:2] == mask.shape
    is_split = output.dim() and first.dim() and len(output) == len(first)
    if not output.is_floating_point():
        table = output.reshape(len(output) if is_split else 1, -1)
        return table, torch.ones_like(table, dtype=torch.bool)
    if output.dim() < 2 or output.shape[class_axis(output)] < 2:
        raise ValueError(f"{name} has no axis of classes; use a cosine or your own metric")
    table = output.movedim(class_axis(output), -1)
    table = table.reshape(len(output) if is_split else 1, -1, table.shape[-1])
    if is_padded and mask is not None:
        return table, mask.bool()
    return table, torch.ones(table.shape[:2], dtype=torch.bool)


def choices_of(table: Tensor) -> Tensor:
    """A NaN would win the argmax, and may do so at the right place."""
    return (
        table.argmax(-1).where(~table.isnan().any(-1), -1) if table.is_floating_point() else table
    )


def labels_for(table: Tensor, example: Tensors, key: str) -> Tensor | None:
    """One for each position, if `example` has such. A negative one means that there is none."""
    if (label := example.get(key)) is None:
        return None
    if table.dim() == 3 and label.dim() > 1 and label.numel() == table.numel():  # one-hot
        label = label.argmax(class_axis(label))
    if label.numel() != math.prod(table.shape[:2]) or (label != label.long()).any():
        return None
    return label.long().reshape(table.shape[:2])


def fit_of(choices: Tensor, labels: Tensor) -> tuple[float, bool]:
    """The accuracy, and whether it is far enough above chance for these to be the model's classes.

    Against labels in another order, a ruined file would be as accurate as the float one.
    """
    choices, labels = choices[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return 0, False
    classes, counts = choices.unique(return_counts=True)
    pairs = zip(classes.tolist(), counts.tolist(), strict=True)
    chance = sum(count * int((labels == one).sum()) for one, count in pairs) / len(labels) ** 2
    right = int((choices == labels).sum())
    is_luck = scipy.stats.binom.sf(right - 1, len(labels), chance) > 1e-3
    return right / len(labels), not is_luck and right / len(labels) > chance + (1 - chance) / 4


@dataclass(frozen=True)
class Head:
    is_probability: bool = False
    sharpness: float = 1
    """What its logits are multiplied by, before they are read as chances of being right."""
    window: float = 0
    """The lead of the best class under which a position counts as a near tie."""

    def logits(self, table: Tensor) -> Tensor:
        logits = table.float().clamp(min=1e-38).log() if self.is_probability else table.float()
        return logits.nan_to_num(0, _FAR, -_FAR)

    @classmethod
    def of(cls, outputs: Sequence[tuple[Tensor, Tensor]]) -> Self:
        """`outputs` are as `positions` gives them.

        A model that is too unsure of itself would give up almost nothing by any answer. So it is
        sharpened until its mean confidence is LEAST_CONFIDENCE, and further if its leads are so
        alike that it must seldom be wrong: true log-odds have a variance of twice their mean.
        """
        if not outputs[0][0].is_floating_point():
            return cls()
        head = cls(all(are_probabilities(table) for table, _ in outputs))
        count = min(_RIVALS, *(table.shape[-1] for table, _ in outputs))
        rows = [table[kept] for table, kept in outputs]
        rows = [one[:: len(one) // _MOST_POSITIONS + 1] for one in rows]
        top = torch.cat([head.logits(one).topk(count).values for one in rows]).double()
        leads = (top[:, 0] - top[:, 1]).clamp(max=100 * (top[:, 0] - top[:, 1]).median())

        def doubt(power: float) -> float:
            return LEAST_CONFIDENCE - float((top * math.exp(power)).softmax(1)[:, 0].mean())

        power = (
            0 if doubt(0) <= 0 else 30 if doubt(30) >= 0 else scipy.optimize.brentq(doubt, 0, 30)
        )
        alike = float((2 * leads.mean() / leads.var()).nan_to_num(1, math.exp(30)))
        near = min(max(_FEWEST_NEAR_TIES, len(leads) // 8), len(leads) - 1)
        window = float(leads.sort().values[near])
        return cls(head.is_probability, max(math.exp(power), alike), window)

    def given_up(self, wanted: Tensor, got: Tensor) -> Tensor:
        """By how much the float model thinks each new answer less likely than its own."""
        chosen = choices_of(got)
        lost = (chosen != choices_of(wanted)).float()
        if wanted.is_floating_point():
            changed = (lost > 0) & (chosen >= 0)
            chances = (self.logits(wanted[changed]).double() * self.sharpness).softmax(1)
            lost[changed] = (
                chances.amax(1) - chances.gather(1, chosen[changed, None])[:, 0]
            ).float()
        return lost

    def smoothly(self, wanted: Tensor, got: Tensor) -> tuple[Tensor, Tensor]:
        """For each position, the chance that its answer changes and the probability given up.

        A count of changed answers is too coarse for a search. So each near tie is taken to lie
        anywhere in the `window`, with its lead moved either way by as much as it did move.
        """
        changes = (choices_of(got) != choices_of(wanted)).float()
        lost = self.given_up(wanted, got)
        if wanted.is_floating_point() and self.window > 0:
            top, places = self.logits(wanted).topk(2)
            leads = top[..., 0] - top[..., 1]
            near = (leads < self.window) & ~got.isnan().any(-1)
            new = self.logits(got[near]).gather(1, places[near])
            moved = (new[:, 0] - new[:, 1] - leads[near]).abs().clamp(max=self.window).double()
            both = (self.logits(wanted[near]).double() * self.sharpness).softmax(1).topk(2).values
            half = moved * self.sharpness / 2
            log_cosh = torch.logaddexp(half, -half) - math.log(2)
            changes[near] = (moved / self.window / 2).float()
            lost[near] = (both.sum(1) * log_cosh / self.sharpness / self.window).float()
        return changes, lost
