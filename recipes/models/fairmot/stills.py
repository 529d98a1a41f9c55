"""Training pictures cut from labelled videos."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ...environment.saved_files import open_image
from .sequences import Clip

SIDE = 160
"""Pixels. A window teaches nearly as much as a whole frame, most of which is background."""
_AT_A_PERSON, _ZOOMS = 0.8, (0.65, 2.0)
OUTFITS, _AS_DRESSED = 16, 0.4
"""One video has a dozen people, mostly in dark coats. A network that sees only those overlooks a
red coat, and cannot tell strangers apart. So each person also appears dyed, as someone else."""


def _dye(pixels: Tensor, box: Tensor, colours: Tensor) -> None:
    """In place: the dark pixels of a box take one of two `colours`, above and below the waist."""
    x1, y1, x2, y2 = box.tolist()
    heights = [y1 + share * (y2 - y1) for share in (0.15, 0.55, 1)]
    for colour, (top, bottom) in zip(colours, itertools.pairwise(heights), strict=True):
        top, bottom, left, right = (max(0, round(edge)) for edge in (top, bottom, x1, x2))
        part = pixels[:, top:bottom, left:right]
        part += colour[:, None, None] * (1.5 - part.amax(0) / 60).clamp(0, 1)


class Stills:
    """Call it for a window (3, SIDE, SIDE) uint8, its boxes, and their identities.

    Identities count from 0 across all clips, since id 1 is another person in each.
    """

    def __init__(self, clips: Sequence[Clip], scale: float) -> None:
        self._clips, self._scale = clips, scale
        people = [(number, who) for number, clip in enumerate(clips) for who in clip.truth.ids]
        self._identity = {person: i for i, person in enumerate(sorted(set(people)))}
        self._frames = [(n, t) for n, clip in enumerate(clips) for t in range(len(clip.files))]
        self.identities = OUTFITS * len(self._identity)
        if not self.identities:
            raise ValueError("There is no box to train on")
        dyes = np.random.default_rng(0).random((self.identities, 2, 3), np.float32) ** 2
        self._dyes = torch.from_numpy(dyes) * torch.tensor([[220], [110]])

    def __call__(self, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        number, index = self._frames[rng.integers(len(self._frames))]
        clip = self._clips[number]
        frame, truth = open_image(clip.files[index]), clip.truth.at(index + 1)
        side = round(SIDE / self._scale / np.exp(rng.uniform(*np.log(_ZOOMS))))
        centres = (truth.boxes[:, :2] + truth.boxes[:, 2:]) / 2
        at_a_person = len(truth) and rng.random() < _AT_A_PERSON
        aim = rng.choice(centres) if at_a_person else rng.uniform(0, frame.size)
        corner = (aim - side * rng.uniform(0.1, 0.9, 2)).astype(int)

        window = Image.new("RGB", (side, side), (128, 128, 128))  # the grey that `detect` pads with
        window.paste(frame, (-corner[0], -corner[1]))
        pixels = pil_to_tensor(window.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).float()
        boxes = torch.from_numpy((truth.boxes - np.tile(corner, 2)) * SIDE / side).float()
        if rng.random() < 0.5:
            pixels, boxes[:, [0, 2]] = pixels.flip(2), SIDE - boxes[:, [2, 0]]
        outfits = rng.integers(1, OUTFITS, len(truth)) * (rng.random(len(truth)) > _AS_DRESSED)
        identities = [OUTFITS * self._identity[number, who] for who in truth.ids] + outfits
        for row in np.flatnonzero(outfits):
            _dye(pixels, boxes[row], self._dyes[identities[row]])
        light = rng.uniform(0.7, 1.3) * rng.uniform(0.95, 1.05, (3, 1, 1)).astype(np.float32)
        pixels = (pixels * torch.from_numpy(light)).clamp(max=255).byte()

        middles = (boxes[:, :2] + boxes[:, 2:]) / 2
        inside = ((middles >= 0) & (middles < SIDE)).all(1)
        return pixels, boxes[inside], torch.from_numpy(identities).long()[inside]
