"""Scores from motmetrics."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .boxes import Tracks, iou

_METRICS = {
    "MOTA": "mota",
    "IDF1": "idf1",
    "switches": "num_switches",
    "misses": "num_misses",
    "false alarms": "num_false_positives",
    "true boxes": "num_objects",
}


def accumulate(truth: Tracks, result: Tracks) -> Any:
    """A motmetrics accumulator, whose `mot_events` lists each match, miss and switch."""
    import motmetrics  # here, so that tracking alone does not load pandas

    accumulator, truth = motmetrics.MOTAccumulator(), truth.select(truth.scores != 0)
    for frame in np.union1d(truth.frames, result.frames):
        true, said = truth.at(frame), result.at(frame)
        if any(len(set(one.ids)) < len(one) for one in (true, said)):
            raise ValueError(f"Frame {frame} has an id twice: these are not tracks")
        # motmetrics 1.4's own iou_matrix calls np.asfarray, which NumPy 2 removed.
        apart = 1 - iou(true.boxes, said.boxes)
        accumulator.update(true.ids, said.ids, np.where(apart <= 0.5, apart, np.nan), frame)
    return accumulator


def score(videos: Iterable[tuple[Tracks, Tracks]]) -> dict[str, float]:
    """MOTA, IDF1 and counts over pairs of (truth, result), matching boxes at an IoU of 0.5.

    True rows with a score of 0 are left out, as MOTChallenge marks them. Its further rules for
    distractor classes are not applied: use TrackEval for figures to publish. Raises ValueError if
    `videos` is empty, or a frame has an id twice.
    """
    import motmetrics

    accumulators = [accumulate(truth, result) for truth, result in videos]
    if not accumulators:
        raise ValueError("There is no video to score")
    table = motmetrics.metrics.create().compute_many(
        accumulators, metrics=list(_METRICS.values()), generate_overall=True
    )
    return {name: table[metric]["OVERALL"].item() for name, metric in _METRICS.items()}
