"""Generated tables: ruled or not, with spanning and empty cells, wrapped text, and skew."""

import functools
import itertools
import math
import random
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

WIDTH, HEIGHT = 384, 256
MAX_SKEW = 3.0
"""Degrees, either way."""
RULES = ("grid", "horizontal", "none")
LINE = 9
Cell = tuple[int, int, int, int]
"""First row, first column, and one past the last of each."""


def relations_of(cells: Tensor) -> Tensor:
    """(N, 4) -> (N, N, 3). A spanning cell is in every row and column that it covers."""
    start, stop = cells[:, :2], cells[:, 2:]
    shared = (start[:, None] < stop) & (start < stop[:, None])
    return torch.cat([shared, shared.all(2, keepdim=True)], 2)


class Table(NamedTuple):
    """A drawn table with its words' boxes and true cells, turned by `skew` degrees."""

    image: Tensor
    """(1, HEIGHT, WIDTH) in [0, 1]."""
    boxes: Tensor
    """(N, 4): x1, y1, x2, y2 of each word in pixels, in no order."""
    cells: Tensor
    """(N, 4): the Cell of each word."""
    margins: Tensor
    """(N, 4): pixels from each side of a word to that side of its cell."""
    skew: float
    rules: str

    @property
    def relations(self) -> Tensor:
        """(N, N, 3): whether two words share a row, a column and a cell."""
        return relations_of(self.cells)

    @property
    def spanning(self) -> Tensor:
        """(N,): whether a word's cell covers several rows or columns."""
        return (self.cells[:, 2:] - self.cells[:, :2]).amax(1) > 1


class Batch(NamedTuple):
    images: Tensor
    boxes: Tensor
    mask: Tensor
    relations: Tensor
    margins: Tensor
    skew: Tensor


def collate(tables: Sequence[Table]) -> Batch:
    """`tables` as one batch, padded to the one with most words. Its `mask` marks the real words."""
    boxes = pad_sequence([table.boxes for table in tables], batch_first=True)
    counts, most = torch.tensor([len(table.boxes) for table in tables]), boxes.shape[1]
    relations = torch.zeros(len(tables), most, most, 3, dtype=torch.bool)
    for padded, table in zip(relations, tables, strict=True):
        padded[: len(table.boxes), : len(table.boxes)] = table.relations
    images = torch.stack([table.image for table in tables])
    margins = pad_sequence([table.margins for table in tables], batch_first=True)
    skew = torch.tensor([table.skew for table in tables])
    return Batch(images, boxes, torch.arange(most) < counts[:, None], relations, margins, skew)


@functools.cache
def _vocabulary() -> list[Image.Image]:
    """Words are drawn once, since pasting is far quicker than drawing text."""
    rng, font = random.Random(0), ImageFont.load_default(LINE)
    words: list[Image.Image] = []
    while len(words) < 300:
        symbols = rng.choice([string.ascii_lowercase, string.digits])
        text = "".join(rng.choices(symbols, k=rng.randint(2, 6)))
        word = Image.new("L", (math.ceil(font.getlength(text)), LINE))
        ImageDraw.Draw(word).text((0, -2), text, 255, font)
        words += [word] * (word.width <= 30)
    return words


def _edges(rng: random.Random, count: int, least: int, most: int, page: int) -> list[int]:
    """Where `count` rows or columns of unequal size begin and end."""
    sizes, room = [rng.randint(least, most) for _ in range(count)], page - 24
    if sum(sizes) > room:
        shrink = (room - count * least) / (sum(sizes) - count * least)
        sizes = [least + int((size - least) * shrink) for size in sizes]
    return list(itertools.accumulate(sizes, initial=12 + rng.randint(0, room - sum(sizes))))


def _cells(rng: random.Random, rows: int, columns: int) -> list[Cell]:
    """One to three spanning cells, and single ones for the rest."""
    free, cells = set(itertools.product(range(rows), range(columns))), []
    for _ in range(rng.randint(1, 3)):
        down, across = rng.choice([(1, 2), (1, 2), (1, 3), (2, 1), (2, 1), (3, 1), (2, 2)])
        top, left = rng.randint(0, rows - down), rng.randint(0, columns - across)
        covered = set(itertools.product(range(top, top + down), range(left, left + across)))
        if covered <= free:
            free -= covered
            cells.append((top, left, top + down, left + across))
    return cells + [(row, column, row + 1, column + 1) for row, column in sorted(free)]


def _set_text(
    rng: random.Random, count: int, width: int, height: int, space: int, align: float
) -> Iterator[tuple[Image.Image, int, int]]:
    """Up to `count` words, wrapped and vertically centred, each with its corner."""
    lines: list[list[Image.Image]] = [[]]
    for word in rng.choices(_vocabulary(), k=count):
        if lines[-1] and sum(w.width + space for w in lines[-1]) + word.width > width:
            lines.append([])
        lines[-1].append(word)
    lines = lines[: height // (LINE + 1)]
    top = (height - len(lines) * (LINE + 1)) // 2
    for number, line in enumerate(lines):
        x = round(align * (width - sum(word.width + space for word in line) + space))
        for word in line:
            yield word, x, top + number * (LINE + 1)
            x += word.width + space


def _skewed(boxes: Tensor, degrees: float) -> Tensor:
    """The upright boxes around `boxes`, once the page has turned anticlockwise."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn, middle = torch.tensor([[cos, -sin], [sin, cos]]), torch.tensor([WIDTH, HEIGHT]) / 2
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2 - middle) @ turn + middle
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2 @ turn.abs()
    return torch.cat([centres - halves, centres + halves], 1)


def make_table(number: int, *, held_out: bool = False) -> Table:
    """Draw the random table that has this `number`. The same arguments give the same table.

    Training draws none that is `held_out`.
    """
    rng = random.Random(f"{'held out' if held_out else 'training'} {number}")
    rows, columns = rng.randint(4, 9), rng.randint(3, 6)
    ys, xs = _edges(rng, rows, 14, 32, HEIGHT), _edges(rng, columns, 42, 100, WIDTH)
    rules, space, padding = rng.choice(RULES), rng.randint(2, 5), rng.randint(2, 5)
    aligns = [rng.choice([0, 0.5, 1]) for _ in range(columns)]
    page = Image.new("L", (WIDTH, HEIGHT), 255)
    pen, words = ImageDraw.Draw(page), []
    for cell in _cells(rng, rows, columns):
        top, left, bottom, right = ys[cell[0]], xs[cell[1]], ys[cell[2]], xs[cell[3]]
        if rules == "grid":
            pen.rectangle((left, top, right, bottom), outline=0)
        elif rules == "horizontal":
            pen.line((left, top, right, top), 0)
            pen.line((left, bottom, right, bottom), 0)
        across, down = cell[3] - cell[1], cell[2] - cell[0]
        if across * down > 1:
            count = rng.randint(1, 2 * across * down)
        else:
            (count,) = rng.choices([0, 1, 2, 3], [1, 5, 3, 1])
        align = 0.5 if across > 1 else aligns[cell[1]]
        room = right - left - 2 * padding, bottom - top - 2
        for word, x, y in _set_text(rng, count, *room, space, align):
            x, y = left + padding + x, top + 2 + y
            page.paste(0, (x, y), word)
            words.append((x, y, x + word.width, y + word.height, left, top, right, bottom, *cell))
    rng.shuffle(words)
    skew, found = rng.uniform(-MAX_SKEW, MAX_SKEW), torch.tensor(words)
    page = page.rotate(skew, Image.Resampling.BILINEAR, fillcolor=255)
    # A word detector is not exact: each side of a box is off by up to half a pixel.
    jitter = torch.tensor([[rng.uniform(-0.5, 0.5) for _ in range(4)] for _ in words])
    image = torch.from_numpy(np.array(page))[None] / 255
    boxes, outlines, cells = found.split(4, 1)
    margins = (boxes - outlines).abs().float()
    return Table(image, _skewed(boxes.float(), skew) + jitter, cells, margins, skew, rules)
