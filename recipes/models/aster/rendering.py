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

from .alphabet import DIGITS_AND_CAPITALS, Alphabet
from .rectifier import INPUT_SIZE, border_points, pixel_centres

MAX_BEND, MAX_TILT, MAX_SLANT = 120.0, 25.0, 12.0
"""Degrees, either way."""
CAPITAL, LINE, _WIDEST = 24, 40, 50
"""Pixels: the height of a capital and of a line, and the room for one symbol."""
_NO_SYMBOL = "\uffff"
Glyphs = dict[str, NDArray[np.uint8]]


class Words(NamedTuple):
    images: Tensor
    """(N, C, 64, 256) in [-1, 1]."""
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


def _glyphs(path: str | Path | None, symbols: str) -> Glyphs:
    """The symbols that the font has. Joining their arrays is far quicker than drawing text."""
    font = _font(path, 100 * CAPITAL / max(-_font(path, 100).getbbox("H", anchor="ls")[1], 1))
    glyphs = {}
    for symbol in symbols + _NO_SYMBOL:
        left, _, right, _ = font.getbbox(symbol, anchor="ls")
        glyph = Image.new("L", (max(int(right - left), 1), LINE))
        ImageDraw.Draw(glyph).text((-left, (LINE + CAPITAL) / 2), symbol, 255, font, "ls")
        glyphs[symbol] = np.asarray(glyph)
    box = glyphs.pop(_NO_SYMBOL)
    return {s: one for s, one in glyphs.items() if s.isspace() or not np.array_equal(one, box)}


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

    With `held_out`, it samples only strings that training never sees. A symbol that no font has is
    never drawn, and is listed in `missing`.
    """

    channels = 1

    def __init__(
        self,
        fonts: Sequence[str | Path] = (),
        *,
        held_out: bool = False,
        seed: int = 0,
        alphabet: Alphabet = DIGITS_AND_CAPITALS,
    ) -> None:
        if isinstance(fonts, str | Path):
            raise TypeError("fonts must be a list of files, not one file")
        self.alphabet, symbols = alphabet, alphabet.symbols
        self._fonts = [_glyphs(path, symbols) for path in fonts] or [_glyphs(None, symbols)]
        self._symbols = [s for s in symbols if any(s in font for font in self._fonts)]
        self.missing = "".join(s for s in symbols if s not in self._symbols)
        if not "".join(self._symbols).strip():
            raise ValueError(f"none of the fonts has a symbol of the alphabet {symbols[:20]!r}")
        self._held_out = held_out
        self._random = random.Random(2 * seed + held_out)
        self._generator = torch.Generator().manual_seed(2 * seed + held_out)
        self._noise = torch.randn(4 * INPUT_SIZE[0], 4 * INPUT_SIZE[1], generator=self._generator)

    def _uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self._generator)

    def _text(self) -> str:
        longest = self.alphabet.max_length
        for _ in range(100):  # a tiny alphabet may have no fitting string of some length
            length = self._random.randint(min(3, longest), longest)
            for _ in range(100):
                text = "".join(self._random.choices(self._symbols, k=length)).strip()
                if text and is_held_out(text) == self._held_out:
                    return text
        raise ValueError("the alphabet has too few strings to hold a tenth of them out")

    def _set(self, text: str, gap: int, font: Glyphs) -> NDArray[np.uint8]:
        """One line (LINE, width). Another font lends a symbol that this one lacks."""
        glyphs = [next(f[symbol] for f in (font, *self._fonts) if symbol in f) for symbol in text]
        space = np.zeros((LINE, gap), np.uint8)
        return np.hstack([space[:, :0], *[part for one in glyphs for part in (space, one)][1:]])

    def _strips(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Straight, centred text (N, 1, height, width) from 0 to 255, and its widths (N, 1)."""
        room = _WIDEST * self.alphabet.max_length
        strips, widths = np.zeros((len(texts), 1, LINE, room), np.float32), []
        for strip, text in zip(strips, texts, strict=True):
            font, gap = self._random.choice(self._fonts), self._random.randint(0, 4)
            line = self._set(text, gap, font)
            if (width := line.shape[1]) >= room:
                raise ValueError(f"a font is too wide: {text} takes {width} of {room} pixels")
            strip[0, :, (room - width) // 2 :][:, :width] = line
            widths.append([float(width)])
        return torch.from_numpy(strips), torch.tensor(widths)

    def _angles(self, count: int) -> list[Tensor]:
        """Bend, tilt and slant in radians, each (N, 1)."""
        limits = MAX_BEND, MAX_TILT, MAX_SLANT
        return [self._uniform(-1, 1, count, 1) * math.radians(most) for most in limits]

    def _margins(self, count: int) -> Tensor:
        """Pixels (N, 1, 2) between the text and one corner of its crop."""
        return self._uniform(1, 10, count, 1, 2)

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
        """A bent, tilted and noisy image of each of `texts`."""
        self.alphabet.encode(texts)
        if undrawn := set("".join(texts)) & set(self.missing):
            raise ValueError(f"none of the fonts has {min(undrawn)!r}")
        count, (strips, widths) = len(texts), self._strips(texts)
        bend, tilt, slant = self._angles(count)
        arc = _Arc(widths / bend.abs().clamp(min=0.02).copysign(bend), tilt, slant.tan())
        half_size = F.pad(widths, (0, 1), value=CAPITAL + 2)[:, None] / 2
        outline = arc.to_scene(border_points() / border_points().amax(0) * half_size)
        low = outline.amin(1, keepdim=True) - self._margins(count)
        high = outline.amax(1, keepdim=True) + self._margins(count)
        centre, half_crop = (high + low) / 2, (high - low) / 2

        # The map is smooth, so it is worked out on a coarse lattice and enlarged.
        corner = pixel_centres(*INPUT_SIZE)[-1, -1]
        lattice = torch.cartesian_prod(torch.linspace(-1, 1, 16), torch.linspace(-1, 1, 48))
        source = arc.to_strip(centre + half_crop * corner * lattice.flip(1))
        source = 2 * source / torch.tensor([strips.shape[3], strips.shape[2]])
        source = source.mT.reshape(count, 2, 16, 48).contiguous()
        grid = F.interpolate(source, INPUT_SIZE, mode="bilinear", align_corners=True)
        ink = F.grid_sample(strips, grid.permute(0, 2, 3, 1), align_corners=False)
        points = (outline - centre) / half_crop
        return Words(self._paint(ink), list(texts), points, bend[:, 0].rad2deg())

    def sample(self, count: int) -> Words:
        """Images of random strings of three symbols or more, all held out or none."""
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        return self.render([self._text() for _ in range(count)])
