"""Generated videos of people who cross, turn, and pass behind two pillars."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .boxes import Array, Tracks

WIDTH, HEIGHT = 160, 96
MIN_VISIBLE = 0.3
"""A person of whom less shows is hidden: not a training target, and not in `Video.truth`."""
TRAINING_IDENTITIES = 400
_PILLARS, _PILLAR_WIDTH = 2, 12
_FLOOR = np.array([WIDTH, HEIGHT])


@dataclass(frozen=True)
class Video:
    """`frames` is (T, 3, H, W) uint8. `everyone` is `truth` and the hidden people too."""

    frames: Tensor
    truth: Tracks
    everyone: Tracks


def _outfits(rng: np.random.Generator, count: int) -> Array:
    """(count, 4, 3): the colours of head, shirt, stripe and trousers."""
    colours = rng.uniform(0.05, 0.95, (count, 4, 3))
    colours[:, 0] = rng.uniform(0.35, 1, (count, 1)) * [0.95, 0.75, 0.6]
    return colours


_WARDROBE = _outfits(np.random.default_rng(0), TRAINING_IDENTITIES)


def _sizes(rng: np.random.Generator, count: int) -> Array:
    heights = rng.uniform(20, 28, count)
    return np.stack([heights * rng.uniform(0.42, 0.52, count), heights], 1)


def _stage(rng: np.random.Generator) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """A blotchy floor with pillars on it, and which pixel columns the pillars cover."""
    blotches = rng.uniform(0.35, 0.65, 3) + rng.normal(0, 0.04, (HEIGHT // 8, WIDTH // 8, 1))
    picture = blotches.astype(np.float32).repeat(8, 0).repeat(8, 1)
    covered, lane = np.zeros(WIDTH, bool), WIDTH // _PILLARS
    for pillar in range(_PILLARS):
        left = pillar * lane + rng.integers(20, lane - 20 - _PILLAR_WIDTH)
        covered[left : left + _PILLAR_WIDTH] = True
    picture[:, covered] = rng.uniform(0.15, 0.3)
    return picture, covered


def _figure(width: int, height: int, stride: float) -> NDArray[np.int64]:
    """Which of an outfit's colours each pixel of a box has, or -1."""
    x = np.abs((np.arange(width) + 0.5) / width - 0.5)
    y = ((np.arange(height) + 0.5) / height)[:, None]
    head = np.where(x < 0.22, 0, -1)
    legs = np.where(np.abs(x - 0.18 - 0.12 * stride) < 0.19, 3, -1)
    return np.where(y < 0.2, head, np.where(y < 0.6, 1 + (np.abs(y - 0.4) < 0.06), legs))


def _paint(
    rng: np.random.Generator,
    stage: tuple[NDArray[np.float32], NDArray[np.bool_]],
    boxes: Array,
    outfits: Array,
    strides: Array,
) -> tuple[Tensor, Array]:
    """The frame, and the share of each person that shows. Lower feet are nearer the camera."""
    floor, covered = stage
    picture, owner = floor.copy(), np.full((HEIGHT, WIDTH), -1)
    areas = np.ones(len(boxes))
    lit = outfits * rng.uniform(0.85, 1.15, (len(boxes), 1, 1))
    for person in boxes[:, 3].argsort():
        x1, y1, x2, y2 = boxes[person].astype(int)
        parts = _figure(x2 - x1, y2 - y1, strides[person])
        areas[person] = (parts >= 0).sum()
        shown = (parts >= 0) & ~covered[x1:x2]
        picture[y1:y2, x1:x2][shown] = lit[person][parts[shown]]
        owner[y1:y2, x1:x2][shown] = person
    noise = rng.integers(0, 16, picture.shape, np.uint8)
    pixels = (picture.clip(0, 1) * 240).astype(np.uint8) + noise
    visible = np.bincount(owner.ravel() + 1, minlength=len(boxes) + 1)[1:] / areas
    return torch.from_numpy(pixels).permute(2, 0, 1), visible


def _boxes(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], 1).round()


def training_frame(rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """A still of 8 to 20 training identities: (3, H, W) uint8, the boxes, and the identities."""
    count = int(rng.integers(8, 21))
    identities, sizes = rng.choice(TRAINING_IDENTITIES, count, replace=False), _sizes(rng, count)
    boxes = _boxes(rng.uniform(sizes / 2, _FLOOR - sizes / 2), sizes)
    frame, visible = _paint(rng, _stage(rng), boxes, _WARDROBE[identities], rng.random(count))
    shown = visible >= MIN_VISIBLE
    return frame, torch.from_numpy(boxes[shown]).float(), torch.from_numpy(identities[shown])


def make_video(number: int, *, people: int = 12, length: int = 150) -> Video:
    """A video of people whom training never sees. 1 and 2 dress alike, and so do 3 and 4.

    It has `length` frames, and the same `number` gives the same video. Raises ValueError for fewer
    than 4 people, or no frame.
    """
    if people < 4 or length < 1:
        raise ValueError(f"A video needs 4 people and a frame, not {people} and {length}")
    rng = np.random.default_rng([2, number])
    stage, outfits, sizes = _stage(rng), _outfits(rng, people), _sizes(rng, people)
    outfits[[1, 3]] = outfits[[0, 2]]
    low, high = sizes / 2, _FLOOR - sizes / 2
    centres, speeds = rng.uniform(low, high), rng.uniform(0.8, 2, (people, 1))
    headings, phases = rng.uniform(0, 2 * np.pi, (2, people))
    frames, rows = [], []
    for frame in range(1, length + 1):
        boxes = _boxes(centres, sizes)
        picture, visible = _paint(rng, stage, boxes, outfits, np.abs(np.sin(phases + frame / 3)))
        frames.append(picture)
        rows.append(
            np.column_stack([np.full(people, frame), np.arange(people) + 1, boxes, visible])
        )
        turning = rng.random(people) < 0.02
        headings = headings + rng.normal(0, np.where(turning, 1.2, 0.05))
        centres = centres + speeds * np.stack([np.cos(headings), 0.5 * np.sin(headings)], 1)
        at_wall = (centres < low) | (centres > high)
        headings = np.where(at_wall[:, 0], np.pi - headings, headings)
        headings = np.where(at_wall[:, 1], -headings, headings)
        centres = centres.clip(low, high)
    table = np.concatenate(rows)
    everyone = Tracks.from_table(np.column_stack([table[:, :6], np.ones(len(table))]))
    return Video(torch.stack(frames), everyone.select(table[:, 6] >= MIN_VISIBLE), everyone)
