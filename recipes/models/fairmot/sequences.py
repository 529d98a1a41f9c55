"""Labelled videos in MOTChallenge's layout: `img1/000001.jpg` and so on, beside `gt/gt.txt`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ...environment.saved_files import open_image
from .boxes import Tracks
from .mot_text import read_mot

_HEIGHT = 48
"""Pixels: enough to tell people apart by, and little enough for the network to see them whole."""


@dataclass(frozen=True, eq=False)
class Clip:
    """One sequence. The boxes of `truth` in frame 1 belong to the first of `files`."""

    name: str
    files: list[Path]
    truth: Tracks

    def frames(self) -> Iterator[Tensor]:
        """Each frame as (3, H, W) uint8, read when it is asked for."""
        return (pil_to_tensor(open_image(file)) for file in self.files)

    def halves(self) -> tuple["Clip", "Clip"]:
        """The first half to train on, and the second to measure on.

        Neighbouring frames are nearly the same, so a split at random would measure nothing new.
        """
        cut = len(self.files) // 2
        early, late = (self.truth.select((self.truth.frames > cut) == side) for side in (0, 1))
        second = Clip(self.name, self.files[cut:], replace(late, frames=late.frames - cut))
        return Clip(self.name, self.files[:cut], early), second


def _frame_files(folder: Path) -> list[Path]:
    files = [f for f in folder.glob("[!.]*") if f.suffix.lower() in Image.registered_extensions()]
    if odd := [file.name for file in files if not file.stem.isdecimal()]:
        raise ValueError(f"{folder} has {odd[0]}, but a frame is named by its number: 000001.jpg")
    files.sort(key=lambda file: int(file.stem))
    for number, file in enumerate(files, 1):
        if int(file.stem) != number:
            raise ValueError(
                f"{folder} has {file.name} in the place of frame {number}: frames count from 1, "
                "with none left out and none twice"
            )
    if len(files) < 2:
        raise ValueError(f"{folder} must hold the frames, at least two of them")
    return files


def _clip(folder: Path) -> Clip:
    files, labels = _frame_files(folder / "img1"), folder / "gt" / "gt.txt"
    try:
        truth = read_mot(labels)
    except ValueError as error:
        raise ValueError(f"{folder.name}: {error}") from None
    truth = truth.select(truth.scores != 0)
    if not len(truth):
        raise ValueError(f"{labels} has no box that counts")
    if (last := truth.frames.max()) > len(files):
        raise ValueError(f"{labels} has a box in frame {last}, and img1 ends at {len(files)}")
    if (truth.ids < 0).any() or len(set(zip(truth.frames, truth.ids, strict=True))) < len(truth):
        raise ValueError(f"{labels} must give each box of a frame its own id, of 0 or more")
    return Clip(folder.resolve().name, files, truth)


def read_sequences(folder: str | os.PathLike[str]) -> list[Clip]:
    """Every sequence with a `gt/gt.txt` in `folder`, or up to two levels below it.

    Rows whose seventh value is 0 are left out, as MOTChallenge marks those that do not count.
    Raises ValueError if there is no sequence, or its frames and its boxes do not fit together.
    """
    root = Path(folder)
    found = [file for depth in range(3) for file in root.glob("[!.]*/" * depth + "gt/gt.txt")]
    if not found:
        raise ValueError(f"{root} holds no MOTChallenge sequence: a folder with img1 and gt/gt.txt")
    return [_clip(file.parents[1]) for file in sorted(found)]


def fitting_scale(clips: Sequence[Clip]) -> float:
    """The `scale` for `FairMOT` that shrinks the median box to a height of 48 pixels, or else 1."""
    heights = np.concatenate([clip.truth.boxes[:, 3] - clip.truth.boxes[:, 1] for clip in clips])
    return round(min(1.0, _HEIGHT / float(np.median(heights))), 3)
