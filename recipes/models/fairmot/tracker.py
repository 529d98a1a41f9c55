"""The online tracker: appearance first, within a motion gate, and then overlap."""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import linear_sum_assignment

from . import kalman
from .boxes import Array, Detections, Tracks, iou

_MOTION_SHARE, _MEMORY, _CONFIRMING_IOU = 0.05, 0.9, 0.3


def assign(costs: Array, limit: float) -> tuple[Array, Array]:
    """The rows and columns of the cheapest pairing, where leaving a pair apart costs `limit`."""
    rows, columns = linear_sum_assignment(np.minimum(costs, limit))
    kept = costs[rows, columns] < limit
    return rows[kept], columns[kept]


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


def _checked(detections: Detections) -> tuple[Array, Array, Array]:
    boxes, scores = np.asarray(detections.boxes, float), np.asarray(detections.scores, float)
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    given = detections.embeddings
    looks = np.zeros((len(boxes), 0)) if given is None or not len(boxes) else np.asarray(given)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or looks.shape[:-1] != scores.shape:
        shapes = f"{boxes.shape}, {scores.shape}, {looks.shape}"
        raise ValueError(f"Boxes, scores and embeddings must be (N, 4), (N,), (N, D), not {shapes}")
    if not (np.isfinite(boxes).all() and np.isfinite(looks).all()):
        raise ValueError("A box or an embedding holds NaN or infinity")
    if (flat := (boxes[:, 2:] <= boxes[:, :2]).any(1)).any():
        raise ValueError(f"A box is x1, y1, x2, y2 with x1 < x2 and y1 < y2, not {boxes[flat][0]}")
    return boxes, scores, _unit(looks)


class Tracker:
    """Call `update` once for each frame, empty ones too. It keeps nothing of ended tracks.

    A new track gets its id when a second frame confirms it, or at once in the first frame. One that
    is not seen is lost, and can be found again for `max_lost` frames. `max_distance` limits the
    cosine distance of a match by appearance, and `min_iou` the overlap of a match by position.
    Without embeddings, or with `appearance=False`, overlap alone matches, lost tracks included.
    Raises ValueError for a limit out of range.
    """

    def __init__(
        self,
        *,
        appearance: bool = True,
        max_distance: float = 0.8,
        min_iou: float = 0.3,
        max_lost: int = 30,
    ) -> None:
        if max_distance <= 0 or not 0 <= min_iou < 1 or max_lost < 0:
            raise ValueError("Choose max_distance > 0, 0 <= min_iou < 1 and max_lost >= 0")
        self.appearance, self.max_distance = appearance, max_distance
        self.min_iou, self.max_lost = min_iou, max_lost
        self._frame = self._last_id = 0
        self._mean, self._covariance = kalman.start(np.zeros((0, 4)))
        self._looks: Array = np.zeros((0, 0))
        self._ids: Array = np.zeros(0, int)  # 0 until confirmed
        self._missed: Array = np.zeros(0, int)

    def __len__(self) -> int:
        """How many tracks are held: seen, lost or unconfirmed."""
        return len(self._ids)

    def update(self, detections: Detections) -> Tracks:
        """The confirmed tracks that this frame shows, with filtered boxes.

        Raises ValueError for boxes that are flat or not finite, or shapes that do not fit.
        """
        boxes, scores, looks = _checked(detections)
        looks = self._of_one_length(looks if self.appearance else looks[:, :0])
        self._frame += 1
        self._mean[self._missed > 0, 7] = 0  # unseen, a box must not shrink away
        self._mean, self._covariance = kalman.predict(self._mean, self._covariance)

        measured = kalman.measure(boxes)
        matches = self._match(boxes, measured, looks)
        seen = np.flatnonzero(matches >= 0)
        found = matches[seen]
        self._mean[seen], self._covariance[seen] = kalman.correct(
            self._mean[seen], self._covariance[seen], measured[found]
        )
        self._looks[seen] = _unit(_MEMORY * self._looks[seen] + (1 - _MEMORY) * looks[found])
        self._missed = np.where(matches >= 0, 0, self._missed + 1)
        self._confirm(seen)

        kept = (self._ids > 0) & (self._missed <= self.max_lost)
        new = np.flatnonzero(np.bincount(found, minlength=len(boxes)) == 0)
        if len(new) or not kept.all():
            self._renew(kept, measured[new], looks[new])
        matches = np.concatenate([matches[kept], new])
        if self._frame == 1:
            self._confirm(np.arange(len(self)))
        shown = (self._ids > 0) & (matches >= 0)
        frames, boxes = np.full(shown.sum(), self._frame), kalman.boxes_of(self._mean[shown])
        return Tracks(frames, self._ids[shown], boxes, scores[matches[shown]])

    def _match(self, boxes: Array, measured: Array, looks: Array) -> Array:
        """For each track, the position of its detection, or -1."""
        matches, free = np.full(len(self), -1), np.ones(len(boxes), bool)

        def pair(eligible: Array, costs: Array, limit: float) -> None:
            allowed = (eligible & (matches < 0))[:, None] & free
            if allowed.any():
                rows, columns = assign(np.where(allowed, costs, np.inf), limit)
                matches[rows], free[columns] = columns, False

        confirmed = by_overlap = self._ids > 0
        if looks.shape[1]:
            motion = kalman.distances(self._mean, self._covariance, measured)
            costs = (1 - _MOTION_SHARE) * (1 - self._looks @ looks.T) + _MOTION_SHARE * motion
            pair(confirmed, np.where(motion <= kalman.GATE, costs, np.inf), self.max_distance)
            by_overlap = confirmed & (self._missed == 0)
        apart = 1 - iou(kalman.boxes_of(self._mean), boxes)
        pair(by_overlap, apart, 1 - self.min_iou)
        pair(~confirmed, apart, 1 - _CONFIRMING_IOU)
        return matches

    def _of_one_length(self, looks: Array) -> Array:
        length = self._looks.shape[1]
        if not len(looks):
            return np.zeros((0, length))
        if not len(self):
            self._looks = looks[:0].astype(float)
        elif looks.shape[1] != length:
            raise ValueError(f"Embeddings had length {length}, and now have {looks.shape[1]}")
        return looks

    def _confirm(self, rows: Array) -> None:
        unnamed = rows[self._ids[rows] == 0]
        self._ids[unnamed] = self._last_id + 1 + np.arange(len(unnamed))
        self._last_id += len(unnamed)

    def _renew(self, kept: Array, measured: Array, looks: Array) -> None:
        mean, covariance = kalman.start(measured)
        zeros = np.zeros(len(mean), int)
        self._mean = np.concatenate([self._mean[kept], mean])
        self._covariance = np.concatenate([self._covariance[kept], covariance])
        self._looks = np.concatenate([self._looks[kept], looks])
        self._ids = np.concatenate([self._ids[kept], zeros])
        self._missed = np.concatenate([self._missed[kept], zeros])


def track(frames: Iterable[Detections], tracker: Tracker | None = None) -> Tracks:
    """The tracks that `tracker`, by default a new one, finds in the detections of `frames`."""
    tracker = Tracker() if tracker is None else tracker
    return Tracks.joined(map(tracker.update, frames))
