"""The 95% interval of a mean, which holds even if a rare sample is ruined and none was drawn.

The spread of the samples says nothing about those that were not seen. So each end is found with
one more sample, as bad or as good as a sample can be, and with every sample's weight drawn at
random. This is Gaffke's bound, and for scores of 0 and 1 it is Clopper and Pearson's.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.stats

_TAIL = 0.025
Scores = list[tuple[float, float]]
"""For each sample, its score and its weight, such as its number of tokens."""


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
    values, weights = np.array(scores, float).T
    mean, counts = (
        float(np.average(values, weights=weights)),
        np.append(np.ones_like(values) * scale, 1),
    )
    weights = np.append(weights, unseen_weight or weights.max())
    low = _low_end(np.append(values, min(worst, values.min())), weights, counts)
    high = -_low_end(-np.append(values, max(best, values.max())), weights, counts)
    return Estimate(mean, low, high)
