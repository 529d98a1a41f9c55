"""Boxes in frames. A box is x1, y1, x2, y2 in pixels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Detections(NamedTuple):
    """One frame: boxes (N, 4), scores (N,), and embeddings (N, D) if there are any."""

    boxes: Array
    scores: Array
    embeddings: Array | None = None


@dataclass(frozen=True, eq=False)
class Tracks:
    """A row for each box of a video. Frames count from 1, and an id of -1 means none."""

    frames: Array
    ids: Array
    boxes: Array
    scores: Array

    @classmethod
    def from_table(cls, table: Array) -> "Tracks":
        """From rows of frame, id, x1, y1, x2, y2, score."""
        return cls(table[:, 0].astype(int), table[:, 1].astype(int), table[:, 2:6], table[:, 6])

    @classmethod
    def joined(cls, parts: Iterable["Tracks"]) -> "Tracks":
        """The rows of all parts, in their order."""
        rows = [np.column_stack([one.frames, one.ids, one.boxes, one.scores]) for one in parts]
        return cls.from_table(np.vstack([np.zeros((0, 7)), *rows]))

    def __len__(self) -> int:
        return len(self.frames)

    def select(self, rows: Array) -> "Tracks":
        """The rows that a mask or a list of positions picks."""
        return Tracks(self.frames[rows], self.ids[rows], self.boxes[rows], self.scores[rows])

    def at(self, frame: int) -> "Tracks":
        """The rows of one frame."""
        return self.select(self.frames == frame)

    def detections(self) -> list[Detections]:
        """The boxes without their ids, for every frame from 1 to the last, empty ones too."""
        frames = map(self.at, range(1, self.frames.max(initial=0) + 1))
        return [Detections(frame.boxes, frame.scores) for frame in frames]


def iou(first: Array, second: Array) -> Array:
    """Intersection over union: (N, 4), (M, 4) -> (N, M)."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(2)
    union = (a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))
