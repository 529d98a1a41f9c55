"""The 95% interval of a mean, which holds even if a rare sample is ruined and none was drawn.

The spread of the samples says nothing about those that were not seen. So each end is found with
one more sample, as bad or as good as a sample can be, and with every sample's weight drawn at
random. This is Gaffke's bound, and for scores of 0 and 1 it is Clopper and Pearson's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats

_TAIL = 0.025
Scores = list[tuple[float, ...]]
"""For each sample, its score and its weight, such as its number of tokens. A budget may add what
it needs to describe the result."""


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float


def _low_end(values: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> float:
    """Each weight is multiplied by a gamma variable. Three moments of their sum give its tail."""

    def margin(mean: float) -> float:
        terms = weights * (values - mean)
        first, second, third = (float(counts @ terms**power) for power in (1, 2, 3))
        tail = scipy.stats.pearson3.ppf(_TAIL, 2 * third / second**1.5)
        return first + float(tail) * math.sqrt(second)

    low, high = float(values.min()), float(values.max())
    if low == high or margin(low) <= 0:
        return low
    return float(scipy.optimize.brentq(margin, low, high, xtol=1e-300, rtol=1e-10, maxiter=500))


def interval(
    scores: Scores, worst: float, best: float, *, scale: float = 1, unseen_weight: float = 0
) -> Estimate:
    """With `scale`, the interval that so many times these samples would give.

    The sample that was not seen weighs `unseen_weight`, or as much as the heaviest that was.
    """
    values, weights = np.array(scores, float).T[:2]
    mean, counts = (
        float(np.average(values, weights=weights)),
        np.append(np.ones_like(values) * scale, 1),
    )
    weights = np.append(weights, unseen_weight or weights.max())
    low = _low_end(np.append(values, min(worst, values.min())), weights, counts)
    high = -_low_end(-np.append(values, max(best, values.max())), weights, counts)
    return Estimate(mean, low, high)


@dataclass(frozen=True)
class Forecast:
    """What the verdict on so many other samples is likely to find. Its figures are lost score."""

    loss: float
    allowed: float
    reach: float
    """What the sample that was not seen is taken to lose."""
    spread: float
    """The standard deviation of one sample's loss."""
    doubt: float
    """The standard error of `loss` itself."""

    @classmethod
    def of(
        cls, losses: Scores, allowed: float, reach: float, noises: Sequence[float] = ()
    ) -> "Forecast":
        """Where the `losses` are smooth stand-ins, `noises` are the variances of the real ones."""
        values, weights = np.array(losses, float).T[:2]
        mean, weights = float(np.average(values, weights=weights)), weights / weights.mean()
        variance = float(np.mean((weights * (values - mean)) ** 2))
        noise = float(np.mean(weights**2 * noises)) if len(noises) else 0
        spread, doubt = math.sqrt(variance + noise), math.sqrt(variance / len(values))
        return cls(mean, allowed, reach, spread, doubt)

    def chance(self, rows: int) -> float:
        """That the whole interval meets the budget. Its width here is a close fit to `interval`."""
        error, unseen = self.spread / math.sqrt(rows), self.reach / rows
        room = self.allowed - self.loss - unseen - math.hypot(1.96 * error, 2.69 * unseen)
        return float(scipy.special.ndtr(room / (math.hypot(error, self.doubt) + 1e-30)))
