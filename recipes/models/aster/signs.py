"""Generated text that looks more like a photograph: in colour, and among other print."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from .rectifier import INPUT_SIZE
from .rendering import CAPITAL, LINE, WordRenderer
from .wear import worn

_HEIGHT, _SIDE = 72, 24
"""Pixels: the height of a sign, and its room on each side of the text."""


class SignRenderer(WordRenderer):
    """Draws words as they stand on a plate or a label, to train a model that reads colour.

    Small print lies above and below the word, and a gap, a dash or an emblem may divide it.
    """

    channels = 3

    def _divider(self) -> NDArray[np.uint8]:
        """Something between two symbols that is no part of the text."""
        width, middle, symbols = self._random.randint(6, 20), LINE // 2, self.alphabet.symbols
        mark, kind = Image.new("L", (width, LINE)), self._random.choice(" -.@")
        pen = ImageDraw.Draw(mark)
        if kind in symbols:
            return np.zeros((LINE, 0), np.uint8)
        if kind == "-":
            pen.rectangle((2, middle - 2, width - 2, middle + 1), 255)
        elif kind == ".":
            pen.ellipse((width // 2 - 2, middle - 2, width // 2 + 2, middle + 2), 255)
        elif kind == "@":
            reach = self._random.randint(4, 12)
            corners = [
                (self._random.randint(1, width - 1), middle + self._random.randint(-reach, reach))
                for _ in range(12)
            ]
            pen.polygon(corners, self._random.randint(80, 255))
        return np.asarray(mark)

    def _sign(self, text: str) -> Image.Image:
        rng = self._random
        font, gap, cut = rng.choice(self._fonts), rng.randint(1, 5), rng.randint(0, len(text))
        parts = [self._set(text, gap, font)]
        if 0 < cut < len(text):
            space = np.zeros((LINE, gap), np.uint8)
            first, second = (self._set(part, gap, font) for part in (text[:cut], text[cut:]))
            parts = [first, space, self._divider(), second]
        line = Image.fromarray(np.hstack(parts))
        sign = Image.new("L", (line.width + 2 * _SIDE, _HEIGHT))
        sign.paste(line, (_SIDE, (_HEIGHT - LINE) // 2))
        for side in (-1, 1):
            if rng.random() < 0.6:
                words = self._set(self._text() + self._text(), 3, rng.choice(self._fonts))
                scale = rng.uniform(0.2, 0.4)
                size = round(words.shape[1] * scale) + 1, round(LINE * scale)
                small = Image.fromarray(words).resize(size, Image.Resampling.BOX)
                away = CAPITAL * (1 + scale) / 2 + rng.uniform(1, 6)
                top = round((_HEIGHT - small.height) / 2 + side * away)
                sign.paste(rng.randint(120, 255), (rng.randrange(line.width + 1), top), small)
        if rng.random() < 0.6:
            x, y = _SIDE - rng.randint(3, 12), (_HEIGHT - CAPITAL) // 2 - rng.randint(3, 14)
            thick = rng.choice([1, 2, 12])
            frame = x - thick, y - thick, sign.width - x + thick, _HEIGHT - y + thick
            ImageDraw.Draw(sign).rectangle(frame, None, rng.randint(100, 255), thick)
        return sign

    def _strips(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        signs = [self._sign(text) for text in texts]
        room = max(sign.width for sign in signs)
        strips = np.zeros((len(signs), 1, _HEIGHT, room), np.float32)
        for strip, sign in zip(strips, signs, strict=True):
            strip[0, :, (room - sign.width) // 2 :][:, : sign.width] = np.asarray(sign)
        widths = [[float(sign.width - 2 * _SIDE)] for sign in signs]
        return torch.from_numpy(strips), torch.tensor(widths)

    def _angles(self, count: int) -> list[Tensor]:
        """Most signs are nearly straight."""
        bend, tilt, slant = super()._angles(count)
        return [
            bend * self._uniform(0, 1, count, 1) ** 8,
            tilt * self._uniform(0, 0.8, count, 1) ** 3,
            slant,
        ]

    def _margins(self, count: int) -> Tensor:
        return 16 * self._uniform(0, 1, count, 1, 2) ** 1.5

    def _paint(self, ink: Tensor) -> Tensor:
        count = len(ink)
        light, dark = self._uniform(0.2, 1, count, 3, 1, 1), self._uniform(-1, -0.2, count, 3, 1, 1)
        inverse = self._uniform(0, 1, count, 1, 1, 1) < 0.25
        paper, pen = torch.where(inverse, dark, light), torch.where(inverse, light, dark)
        blotches = self._uniform(-1, 1, count, 3, 6, 14) ** 3 * self._uniform(
            0, 0.8, count, 1, 1, 1
        )
        paper = F.interpolate(paper + blotches, INPUT_SIZE, mode="bilinear")
        return worn(paper.lerp_(pen, ink / 255), self._generator)
