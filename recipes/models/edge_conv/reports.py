"""Generated tables as reports print them: headings over groups of columns, figures, wrapped text.

`GridNet` takes only rules from an image, so no letter is drawn. A line of text is 10 units high.
"""

import itertools
import random
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw

from .grids import Cell
from .words import Words

_LINE = 10
_FIGURES = ["12", "4.7", "45.3", "1,234", "12,345,678", "-0.25", "17%", "$1,200", "(0.03)", "2009"]
_FIGURES += ["1 234", "12 345 678", "$ 45", "17 %", "45.3 (2.1)", "0.31 *", "10 - 20", "< 5", "Yes"]
_RULES = ["grid", "grid", "grid", "rows", "heading", "heading", "columns", "shading", "none"]


class _Style(NamedTuple):
    letter: float
    space: float
    leading: float
    padding: tuple[float, float]
    rules: str


def _phrase(rng: random.Random, most: int) -> str:
    words = ["x" * rng.choice([2, 2, 3, 3, 4, 5, 6, 7, 8, 10]) for _ in range(rng.randint(1, most))]
    titled, opening = rng.random() < 0.25, rng.random() < 0.9
    words = [w.title() if titled or (opening and not i) else w for i, w in enumerate(words)]
    extras = ["(xx)", "(%)", "2010", "xxxx,", "xxxxx.", "-", "Xxxx", "XX", "100", "xxx:"]
    return " ".join(
        rng.choice(extras) if i and rng.random() < 0.15 else w for i, w in enumerate(words)
    )


def _headings(rng: random.Random, columns: int, levels: int) -> list[Cell]:
    if not levels:
        return []
    most, dated = rng.choice([1, 2, 3, 6]), rng.random() < 0.15

    def over(level: int, left: int, right: int) -> list[Cell]:
        cells = []
        while left < right:
            width = min(rng.choice([1, 2, 2, 3, 4, 9]), right - left) if level + 1 < levels else 1
            if width > 1:
                cells.append(Cell(level, left, level + 1, left + width, _phrase(rng, 5)))
                cells += over(level + 1, left, left + width)
            else:
                cells.append(
                    Cell(level, left, levels, left + 1, "2009" if dated else _phrase(rng, most))
                )
            left += width
        return cells

    return [Cell(0, 0, levels, 1, _phrase(rng, 3))] * (rng.random() < 0.7) + over(0, 1, columns)


def _cells(rng: random.Random) -> tuple[list[Cell], int]:
    """The table's cells, and how many of its rows are headings."""
    of_prose = rng.random() < 0.25
    columns = rng.randint(2, 5) if of_prose else rng.randint(2, 11)
    levels = rng.choice([0, 1, 1, 1, 1, 2, 2, 3] if columns > 2 else [0, 1, 1])
    rows = levels + rng.randint(2, 8 if of_prose else rng.choice([60, 120, 300]) // columns)
    usual, empty = rng.choice(_FIGURES[:10]), rng.choice([0, 0, 0, 0.05, 0.3])
    lengths = [
        rng.choice([0, 1, 2, 4, 8, 8] if column == 0 else [0] * 12 + [1, 3])
        for column in range(columns)
    ]
    lengths = [rng.choice([0, 2, 4, 10, 20]) for _ in lengths] if of_prose else lengths
    figures = [usual if rng.random() < 0.6 else rng.choice(_FIGURES) for _ in lengths]
    grouped, sections = columns > 2 and rng.random() < 0.2, rng.choice([0, 0, 0, 0.2])
    cells, free_from = _headings(rng, columns, levels), 0
    for row in range(levels, rows):
        if row >= free_from and row + 1 < rows and rng.random() < sections:
            cells.append(Cell(row, 0, row + 1, rng.choice([1, 1, 1, columns]), _phrase(rng, 5)))
            continue
        for column, most in enumerate(lengths):
            most = most or (2 if grouped and column < 2 else 0)
            text = _phrase(rng, most) if most else figures[column]
            if not most and rng.random() < 0.3:
                text = rng.choice([f"1{text}", text[1:].strip() or "0", text, "-"])
            if column == 0 and row >= free_from:
                free_from = min(rows, row + (rng.randint(1, 4) if grouped else 1))
                cells.append(Cell(row, 0, free_from, 1, text))
            elif column and rng.random() >= empty:
                cells.append(Cell(row, column, row + 1, column + 1, text))
    return cells, levels


def _width(text: str, style: _Style) -> float:
    return sum(
        style.space if sign == " " else style.letter / (1 + (sign in ".,()-")) for sign in text
    )


def _wrapped(text: str, room: float, style: _Style) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and _width(f"{lines[-1]} {word}", style) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _ruled(
    cells: list[Cell], xs: list[float], ys: list[float], levels: int, rules: str
) -> Image.Image:
    page = Image.new("L", (int(xs[-1]) + 40, int(ys[-1]) + 40), 255)
    pen = ImageDraw.Draw(page)
    for row, (top, bottom) in enumerate(itertools.pairwise(ys)):
        if rules == "shading" and row >= levels and row % 2:
            pen.rectangle((xs[0], top, xs[-1], bottom), 215)
        if rules in ("grid", "rows") or (rules != "none" and row in (0, levels)):
            pen.line((xs[0], top, xs[-1], top), 0)
    for x in xs if rules in ("grid", "columns") else []:
        pen.line((x, ys[0], x, ys[-1]), 0)
    for cell in cells if rules != "none" else []:
        left, top, right, bottom = xs[cell.left], ys[cell.top], xs[cell.right], ys[cell.bottom]
        if cell.right - cell.left > 1 or cell.bottom - cell.top > 1:
            pen.rectangle((left + 1, top + 1, right - 1, bottom - 1), 255)
        if cell.bottom < levels:
            pen.line((left, bottom, right, bottom), 0)
    pen.line((xs[0], ys[-1], xs[-1], ys[-1]), 255 if rules == "none" else 0)
    return page


def make_report_table(number: int, *, held_out: bool = False) -> Words:
    """The labelled table that has this `number`. Training draws none that is `held_out`."""
    rng = random.Random(f"{'held out' if held_out else 'training'} report {number}")
    cells, levels = _cells(rng)
    padding = 2 + 14 * rng.random() ** 2, 5 * rng.random() ** 2
    style = _Style(
        rng.uniform(4, 6), rng.uniform(2, 3.3), rng.uniform(10.5, 13.5), padding, rng.choice(_RULES)
    )

    widths, heading_room = [], rng.uniform(30, 90)
    for column in range(max(cell.right for cell in cells)):
        own = [cell for cell in cells if (cell.left, cell.right) == (column, column + 1)]
        room = rng.uniform(60, 260)
        lines = [
            line
            for c in own
            for line in _wrapped(c.text, heading_room if c.top < levels else room, style)
        ]
        widths.append(max([12, *(_width(line, style) for line in lines)]) + 2 * padding[0])
    least = rng.choice([0, 0, 50, 80])
    xs = list(itertools.accumulate((max(width, least) for width in widths), initial=40.0))

    texts = [
        _wrapped(c.text, xs[c.right] - xs[c.left] - 2 * padding[0] + 0.01, style) for c in cells
    ]
    heights = [style.leading + 2 * padding[1]] * max(cell.bottom for cell in cells)
    for cell, lines in sorted(zip(cells, texts, strict=True), key=lambda both: both[0].bottom):
        needed = len(lines) * style.leading + 2 * padding[1]
        heights[cell.bottom - 1] += max(0, needed - sum(heights[cell.top : cell.bottom]))
    uneven = rng.choice([0, 0, 0.2])
    heights = [height + rng.uniform(2, 12) * (rng.random() < uneven) for height in heights]
    ys = list(itertools.accumulate(heights, initial=40.0))

    usual = rng.choice([0.5, 1, 1])
    aligns = [
        rng.choice([0, 0, 0, 0, 0.5]),
        *(rng.choice([usual] * 4 + [0, 0.5]) for _ in widths[1:]),
    ]
    centred, indented = rng.random() < 0.6, rng.choice([0, 0, 0.5])
    heading_drop, drop, first_drop = (rng.choice([0, 0.5, 1]) for _ in range(3))
    first_drop = drop if rng.random() < 0.7 else first_drop
    hanging, tight = rng.choice([0, 0, 6]), rng.random() < 0.25
    found = []
    for cell, lines in zip(cells, texts, strict=True):
        is_heading, spans = cell.top < levels, cell.right - cell.left > 1
        align = aligns[cell.left] * (is_heading or len(lines) < 3)
        align = 0.5 if spans or (is_heading and centred) else align
        down = heading_drop if is_heading else drop if cell.left else first_drop
        down = min(down, 0.5) if cell.bottom - cell.top > 1 and not is_heading else down
        slack = ys[cell.bottom] - ys[cell.top] - 2 * padding[1] - len(lines) * style.leading
        indent = 6 * (cell.left == 0 and rng.random() < indented)
        for count, line in enumerate(lines):
            room = max(0, xs[cell.right] - xs[cell.left] - 2 * padding[0] - _width(line, style))
            x = (
                xs[cell.left]
                + padding[0]
                + min(room, align * room + indent + hanging * (count > 0 and not align))
            )
            y = ys[cell.top] + padding[1] + down * slack + (count + 0.5) * style.leading - _LINE / 2
            for word in line.split():
                # OCR draws a box around the ink, and a PDF library around the whole line.
                above, below = (rng.choice([1, 1, 3]), rng.choice([0, 2, 2])) if tight else (0, 0)
                above, below = (5, 4) if tight and word == "-" else (above, below)
                width = _width(word, style)
                box = (
                    x + rng.uniform(0, 0.6),
                    y + above,
                    x + width - rng.uniform(0, 0.6),
                    y + _LINE - below,
                )
                found.append((word, box, cell[:4]))
                x += width + style.space
    rng.shuffle(found)
    words, boxes, places = zip(*found, strict=True)
    image = _ruled(cells, xs, ys, levels, style.rules)
    return Words(list(words), torch.tensor(boxes), image, torch.tensor(places), f"report {number}")
