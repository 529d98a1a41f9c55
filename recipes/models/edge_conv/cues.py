"""What a reader of a table goes by: gaps, alignment, gutters, rules and the look of the text.

Lengths are in heights of a typical word, so the size of the page and its unit do not matter.
"""

import re

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from .words import Words

OF_A_WORD, OF_A_PAIR = 32, 15
_PIXELS, _MARGIN, _FAR = 10, 2, 30.0
"""Pixels to a word's height, and heights: around the table, and to something that is not there."""
_SHORTEST_RULES, _FAINTEST = (25, 15), 0.05
"""Pixels across and down, which no letter reaches; and the least step in brightness."""
_LOOKS = [
    re.compile(pattern)
    for pattern in (
        r"\W*\d[\d\W]*$",
        r"\d{3}\b",
        r"[(\[]",
        r".*[)\]]$",
        r".*[,;/-]$",
        r".*[.:]$",
        r"\W+$",
    )
]


def _long_runs(marked: Tensor, length: int) -> Tensor:
    """The pixels of runs of at least `length` along the last axis."""

    def window_sums(flags: Tensor, before: int, after: int) -> Tensor:
        sums = F.pad(flags, (before + 1, after)).cumsum(-1, dtype=torch.int16)
        return sums[..., length:] - sums[..., :-length]

    starts = window_sums(marked, 0, length - 1) == length
    return window_sums(starts, length - 1, 0) > 0


def _rules(picture: Tensor, length: int) -> Tensor:
    """(H, W): where a horizontal line or the edge of a shading begins."""
    step = F.pad(picture[2:] - picture[:-2], (0, 0, 1, 1))
    edge = _long_runs(torch.stack([step > _FAINTEST, step < -_FAINTEST]), length).any(0)
    padded = F.pad(edge, (0, 0, 3, 0))
    return edge & ~(padded[:-3] | padded[1:-2] | padded[2:-1])


def _least_between(profile: Tensor, places: Tensor) -> Tensor:
    """(N, N): the lowest value of `profile` from one place to the other."""
    ahead = torch.arange(len(profile)) >= places[:, None]
    lowest = profile.where(ahead, torch.inf).cummin(1)[0][:, places]
    return torch.minimum(lowest, lowest.T)


class Cues:
    """The inputs of `GridNet` for one table. Without an image, it has no rule."""

    def __init__(self, words: Words) -> None:
        corner = words.boxes[:, :2].amin(0).double() - _MARGIN * words.line
        self.boxes = ((words.boxes - corner.repeat(2)) / words.line).float()
        self.centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        self._texts, self._has_image = words.texts, words.image is not None
        self._places = (_PIXELS * self.centres).long()
        size = (_PIXELS * (self.boxes[:, 2:].amax(0) + _MARGIN)).long()
        self._crossed, self._to_rules = [], []
        picture = torch.ones(*size.flip(0).tolist())
        if words.image is not None:
            ends = torch.cat([corner, corner + size * words.line / _PIXELS]).round().long()
            inverse = words.image.convert("L").point(lambda grey: 255 - grey)  # to pad with white
            part = inverse.crop(tuple(ends.tolist())).resize(size.tolist(), Image.Resampling.BOX)
            picture = pil_to_tensor(part)[0] / 255
        x, y = self._places.T
        for turned, length, along, across in zip(
            (picture, picture.T), _SHORTEST_RULES, (x, y), (y, x), strict=True
        ):
            rules = _rules(turned, length)[:, along].T  # (N, pixels): on the line through each word
            self._crossed.append(rules.cumsum(1)[:, across].clamp(max=30_000).short())
            away = (torch.arange(rules.shape[1]) - across[:, None]) / _PIXELS
            self._to_rules += [
                one.where(rules & (one > 0), _FAR).amin(1).clamp(max=_FAR) for one in (away, -away)
            ]

        self._ink, self._gutters = [], []
        for axis, extent in enumerate(size.tolist()):
            pixels = (torch.arange(extent) + 0.5) / _PIXELS
            low, high = self.boxes[:, axis, None], self.boxes[:, axis + 2, None]
            profile = ((low <= pixels) & (pixels <= high)).sum(0).float()
            self._ink.append(profile[self._places[:, axis]])
            self._gutters.append(_least_between(profile, self._places[:, axis]))

    def gaps(self) -> Tensor:
        """(N, N, 2): across and down between two boxes, negative where they overlap."""
        ahead = self.boxes[None, :, :2] - self.boxes[:, None, 2:]
        return torch.maximum(ahead, ahead.transpose(0, 1))

    def of_words(self) -> Tensor:
        """(N, OF_A_WORD)"""
        gaps, (x1, y1, x2, y2) = self.gaps(), self.boxes.T
        in_line, in_column = gaps[..., 1] < -0.3, gaps[..., 0] < 0
        later = self.centres[None] > self.centres[:, None]
        to_words = [
            gaps[..., axis].where(beside & side, _FAR).amin(1).clamp(max=_FAR)
            for axis, beside in enumerate((in_line, in_column))
            for side in (later[..., axis], later[..., axis].T)
        ]
        to_edges = [x1 - x1.min(), y1 - y1.min(), x2.max() - x2, y2.max() - y2]
        indent = x1.where(in_line, x1[:, None]).amin(1) - x1.min()
        lengths = torch.stack([x2 - x1, y2 - y1, indent, *to_words, *to_edges, *self._to_rules], 1)

        looks = torch.tensor(
            [
                [text[:1].isupper(), text[:1].islower(), *(bool(p.match(text)) for p in _LOOKS)]
                for text in self._texts
            ]
        ).float()
        on_line = in_line.float() @ torch.stack([x2 - x1, looks[:, 2], looks[:, 0]], 1)
        aligned = [((one[:, None] - one).abs() < 0.15).sum(1) for one in (x1, x2)]
        shares = [one / one.max().clamp(min=1) for one in (*on_line.T, *aligned, *self._ink)]
        has_image = torch.full_like(x1, self._has_image)
        return torch.column_stack([(2 * lengths).asinh() / 2, looks, *shares, has_image])

    def of_pairs(self, i: Tensor, j: Tensor) -> Tensor:
        """(pairs, OF_A_PAIR) for the words at positions `i` and `j`."""
        first, second = self.boxes[i], self.boxes[j]
        gaps = torch.maximum(first[:, :2] - second[:, 2:], second[:, :2] - first[:, 2:])
        shift = self.centres[j, 0] - self.centres[i, 0]
        lengths = torch.column_stack([second - first, shift, gaps])
        crossed = [
            (counts[a, b] - counts[a, a]).abs().clamp(max=2)
            for counts in self._crossed
            for a, b in ((i, j), (j, i))
        ]
        gutters = [
            one
            for least, ink in zip(self._gutters, self._ink, strict=True)
            for one in (least[i, j].asinh(), 2 * least[i, j] / (ink[i].minimum(ink[j]) + 1))
        ]
        return torch.column_stack([(3 * lengths).asinh() / 2, *crossed, *gutters])
