"""Random strings, bent along an arc, tilted, and cropped as a text detector would crop them."""

import math
import random
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .alphabet import MAX_LENGTH, SYMBOLS, encode
from .rectifier import INPUT_SIZE, border_points, pixel_centres

MAX_BEND, MAX_TILT, MAX_SLANT = 120.0, 25.0, 12.0
"""Degrees, either way."""
_CAPITAL, _STRIP = 24, (40, 400)
"""Pixels: the height of a capital, and the straight strip that the text is first set on."""


class Words(NamedTuple):
    images: Tensor
    """(N, 1, 64, 256) in [-1, 1]."""
    texts: list[str]
    points: Tensor
    """(N, 20, 2): the text's true outline."""
    bend: Tensor
    """(N,): degrees through which the line turns."""


def is_held_out(text: str) -> bool:
    """Whether `text` is in the tenth of all strings that training never sees.

    The string alone decides, so no seed can mix the two.
    """
    return zlib.crc32(text.encode()) % 10 == 0


def _font(path: str | Path | None, size: float) -> ImageFont.FreeTypeFont:
    try:
        font = ImageFont.load_default(size) if path is None else ImageFont.truetype(path, size)
    except OSError as error:
        raise ValueError(f"{path} cannot be read as a font: {error}") from None
    assert isinstance(font, ImageFont.FreeTypeFont), "Pillow was built with FreeType"
    return font


def _glyphs(path: str | Path | None) -> dict[str, NDArray[np.uint8]]:
    """Each symbol is drawn once, since joining arrays is far quicker than drawing text."""
    font = _font(path, 100 * _CAPITAL / max(-_font(path, 100).getbbox("H", anchor="ls")[1], 1))
    glyphs = {}
    for symbol in SYMBOLS:
        left, _, right, _ = font.getbbox(symbol, anchor="ls")
        glyph = Image.new("L", (max(int(right - left), 1), _STRIP[0]))
        ImageDraw.Draw(glyph).text((-left, (_STRIP[0] + _CAPITAL) / 2), symbol, 255, font, "ls")
        glyphs[symbol] = np.asarray(glyph)
    return glyphs


def _turned(points: Tensor, angle: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    return torch.stack([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)


class _Arc(NamedTuple):
    """Between the strip and the scene, in pixels from the middle of the text. Fields are (N, 1)."""

    radius: Tensor
    tilt: Tensor
    slant: Tensor

    def to_scene(self, points: Tensor) -> Tensor:
        x, y = points.unbind(-1)
        angle, reach = (x + self.slant * y) / self.radius, self.radius - y
        bent = torch.stack([reach * angle.sin(), self.radius - reach * angle.cos()], -1)
        return _turned(bent, self.tilt)

    def to_strip(self, points: Tensor) -> Tensor:
        x, y = _turned(points, -self.tilt).unbind(-1)
        across, down = x / self.radius, 1 - y / self.radius
        y = self.radius * (1 - torch.hypot(across, down))
        return torch.stack([self.radius * torch.atan2(across, down) - self.slant * y, y], -1)


class WordRenderer:
    """An endless, seeded supply of images. `fonts` are files; none means Pillow's own font.

    The same `seed` gives the same images. With `held_out`, it samples only strings that training
    never sees. Raises TypeError if `fonts` is one file, and ValueError for a file that is no usable
    font.
    """

    def __init__(
        self, fonts: Sequence[str | Path] = (), *, held_out: bool = False, seed: int = 0
    ) -> None:
        if isinstance(fonts, str | Path):
            raise TypeError("fonts must be a list of files, not one file")
        self._fonts = [_glyphs(path) for path in fonts] or [_glyphs(None)]
        self._held_out = held_out
        self._random = random.Random(2 * seed + held_out)
        self._generator = torch.Generator().manual_seed(2 * seed + held_out)
        self._noise = torch.randn(4 * INPUT_SIZE[0], 4 * INPUT_SIZE[1], generator=self._generator)

    def _uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self._generator)

    def _text(self) -> str:
        length = self._random.randint(3, MAX_LENGTH)
        while True:
            text = "".join(self._random.choices(SYMBOLS, k=length))
            if is_held_out(text) == self._held_out:
                return text

    def _strips(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Straight, centred text (N, 1, 40, 400) from 0 to 255, and its widths (N, 1)."""
        strips, widths = np.zeros((len(texts), 1, *_STRIP), np.float32), []
        for strip, text in zip(strips, texts, strict=True):
            font, gap = self._random.choice(self._fonts), self._random.randint(0, 4)
            width = sum(font[symbol].shape[1] + gap for symbol in text) - gap
            if width >= _STRIP[1]:
                raise ValueError(f"a font is too wide: {text} takes {width} of {_STRIP[1]} pixels")
            left = (_STRIP[1] - width) // 2
            for glyph in map(font.__getitem__, text):
                strip[0, :, left : left + glyph.shape[1]] = glyph
                left += glyph.shape[1] + gap
            widths.append([float(width)])
        return torch.from_numpy(strips), torch.tensor(widths)

    def _paint(self, ink: Tensor) -> Tensor:
        """Dark on light or light on dark, with uneven light and noise."""
        count, (height, width) = len(ink), INPUT_SIZE
        sign = self._uniform(-1, 1, count, 1, 1, 1).sign()
        contrast = self._uniform(0.6, 2, count, 1, 1, 1)
        middle = (1 - contrast / 2) * self._uniform(-1, 1, count, 1, 1, 1)
        light = middle - sign * contrast / 2 + self._uniform(-0.2, 0.2, count, 1, 2, 4)
        images = F.interpolate(light, INPUT_SIZE, mode="bilinear", align_corners=True)
        for image in images:
            top, left = self._random.randrange(3 * height), self._random.randrange(3 * width)
            noise = self._noise[top : top + height, left : left + width]
            image.add_(noise, alpha=self._random.uniform(0, 0.1))
        return images.addcmul_(ink, sign * contrast / 255).clamp_(-1, 1)

    def render(self, texts: Sequence[str]) -> Words:
        """A bent, tilted and noisy image of each of `texts`, which `encode` must accept."""
        encode(texts)
        count, (strips, widths) = len(texts), self._strips(texts)
        bend, tilt, slant = (
            self._uniform(-1, 1, count, 1) * math.radians(most)
            for most in (MAX_BEND, MAX_TILT, MAX_SLANT)
        )
        arc = _Arc(widths / bend.abs().clamp(min=0.02).copysign(bend), tilt, slant.tan())
        half_size = F.pad(widths, (0, 1), value=_CAPITAL + 2)[:, None] / 2
        outline = arc.to_scene(border_points() / border_points().amax(0) * half_size)
        low = outline.amin(1, keepdim=True) - self._uniform(1, 10, count, 1, 2)
        high = outline.amax(1, keepdim=True) + self._uniform(1, 10, count, 1, 2)
        centre, half_crop = (high + low) / 2, (high - low) / 2

        # The map is smooth, so it is worked out on a coarse lattice and enlarged.
        corner = pixel_centres(*INPUT_SIZE)[-1, -1]
        lattice = torch.cartesian_prod(torch.linspace(-1, 1, 16), torch.linspace(-1, 1, 48))
        source = arc.to_strip(centre + half_crop * corner * lattice.flip(1))
        source = (2 * source / torch.tensor(_STRIP[::-1])).mT.reshape(count, 2, 16, 48).contiguous()
        grid = F.interpolate(source, INPUT_SIZE, mode="bilinear", align_corners=True)
        ink = F.grid_sample(strips, grid.permute(0, 2, 3, 1), align_corners=False)
        points = (outline - centre) / half_crop
        return Words(self._paint(ink), list(texts), points, bend[:, 0].rad2deg())

    def sample(self, count: int) -> Words:
        """`count` images of random strings of 3 to 8 symbols, all held out or none.

        Raises ValueError if `count` is below 1.
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        return self.render([self._text() for _ in range(count)])
