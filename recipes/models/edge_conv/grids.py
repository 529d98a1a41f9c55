"""A table as cells on a grid: its HTML, its CSV, and how near it is to the truth."""

import csv
import html
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .words import Words

_FORMULA = re.compile(r"[=@].|[+-].*([A-Za-z]\(|[|!])")


class Cell(NamedTuple):
    """`bottom` and `right` are one past the last row and column."""

    top: int
    left: int
    bottom: int
    right: int
    text: str

    def slots(self) -> Iterator[tuple[int, int]]:
        """Each row and column that it covers."""
        return itertools.product(range(self.top, self.bottom), range(self.left, self.right))


def _in_reading_order(words: list[tuple[list[float], str]]) -> str:
    lines: list[list[tuple[list[float], str]]] = []
    for box, text in sorted(words, key=lambda word: word[0][1] + word[0][3]):
        # Two words share a line if they overlap by half the height of the smaller.
        if lines and any(
            2 * (min(box[3], b[3]) - max(box[1], b[1])) > min(box[3] - box[1], b[3] - b[1])
            for b, _ in lines[-1]
        ):
            lines[-1].append((box, text))
        else:
            lines.append([(box, text)])
    return " ".join(text for line in lines for _, text in sorted(line))


@dataclass(frozen=True)
class Grid:
    """The cells that hold text. Those that `GridNet.read` gives never overlap."""

    cells: list[Cell]

    @classmethod
    def of(cls, words: Words, places: Tensor | None = None) -> "Grid":
        """From each word's place (N, 4), which by default is its true one."""
        if (places := words.cells if places is None else places) is None:
            raise ValueError("these words have no row and column")
        held: dict[tuple[int, int, int, int], list[tuple[list[float], str]]] = {}
        for place, box, text in zip(
            places.tolist(), words.boxes.tolist(), words.texts, strict=True
        ):
            held.setdefault(tuple(place), []).append((box, text))
        return cls([Cell(*place, _in_reading_order(held[place])) for place in sorted(held)])

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return max(cell.bottom for cell in self.cells), max(cell.right for cell in self.cells)

    def rows(self) -> list[list[str]]:
        """The text of each slot. That of a spanning cell stands in its first slot."""
        texts, (height, width) = {cell[:2]: cell.text for cell in self.cells}, self.shape
        return [[texts.get((row, column), "") for column in range(width)] for row in range(height)]

    def to_csv(self) -> str:
        """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
        rows = ([f"'{t}" if _FORMULA.match(t) else t for t in row] for row in self.rows())
        csv.writer(written := io.StringIO(), lineterminator="\n").writerows(rows)
        return written.getvalue()

    def to_html(self) -> str:
        """A `<table>` with `rowspan` and `colspan`, and its text escaped."""
        tags = {slot: "" for cell in self.cells for slot in cell.slots()}
        for cell in self.cells:
            spans = {"rowspan": cell.bottom - cell.top, "colspan": cell.right - cell.left}
            said = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
            tags[cell.top, cell.left] = f"<td{said}>{html.escape(cell.text)}</td>"
        height, width = self.shape
        rows = ("".join(tags.get((y, x), "<td></td>") for x in range(width)) for y in range(height))
        return "<table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>\n"


def _adjacencies(grid: Grid) -> Counter[tuple[str, str, int]]:
    """Each cell's text with that of the next filled one to its right (0), or below it (1)."""
    filled = sorted((slot, cell) for cell in grid.cells for slot in cell.slots())
    pairs = set()
    for axis in (0, 1):
        ordered = sorted(filled, key=lambda one: one[0][axis])
        pairs |= {
            (first, second, axis)
            for (here, first), (there, second) in itertools.pairwise(ordered)
            if here[axis] == there[axis] and first != second
        }

    def plain(cell: Cell) -> str:
        return "".join(unicodedata.normalize("NFKC", cell.text).split())

    return Counter((plain(first), plain(second), axis) for first, second, axis in pairs)


def adjacency_f1(tables: Iterable[tuple[Grid, Grid]]) -> float:
    """F1 over the neighbouring cells of all pairs of (truth, result), as in ICDAR 2013.

    Two neighbours count as found only if both have exactly their true text, white space aside.
    """
    hits = total = 0
    for truth, result in tables:
        true, said = _adjacencies(truth), _adjacencies(result)
        hits, total = hits + (true & said).total(), total + true.total() + said.total()
    if not total:
        raise ValueError("there are no neighbouring cells to score")
    return 2 * hits / total
