"""The words of one table, as an OCR program or a PDF library gives them."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...environment.saved_files import open_image, read_text, rows_of

MOST_WORDS, MOST_LINES = 3000, 1000
"""The words of one table, and its width or height in heights of a word."""
_CORNERS = [
    ("x1", "y1", "x2", "y2"),
    ("x0", "top", "x1", "bottom"),
    ("x0", "y0", "x1", "y1"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
]
_SIZES = [("left", "top", "width", "height"), ("x", "y", "width", "height"), ("x", "y", "w", "h")]
_PAGES = ("page_num", "page_number", "page")
Record = tuple[str, dict[str, Any]]
"""Where a word stands in its file, and its fields by name."""


@dataclass(frozen=True, eq=False)
class Words:
    """`boxes` (N, 4) are x1, y1, x2, y2 in any one unit, with y growing downwards.

    With an `image` of the page, which shows the table's rules, that unit is its pixel. `cells`
    (N, 4) are the truth, if it is known: each word's first row and column, and one past its last.
    """

    texts: list[str]
    boxes: Tensor
    image: Image.Image | None = None
    cells: Tensor | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not 1 <= len(self.texts) <= MOST_WORDS:
            raise ValueError(f"a table has 1 to {MOST_WORDS:,} words, not {len(self.texts):,}")
        if self.boxes.shape != (len(self.texts), 4) or not self.boxes.isfinite().all():
            raise ValueError(f"boxes must be ({len(self.texts)}, 4) finite numbers")
        for flat in (self.boxes[:, 2:] <= self.boxes[:, :2]).any(1).nonzero()[:1]:
            raise ValueError(f"the box of {self.texts[flat]!r} needs x1 < x2 and y1 < y2")
        if (self.boxes[:, 2:].amax(0) - self.boxes[:, :2].amin(0)).max() > MOST_LINES * self.line:
            raise ValueError(f"a table is at most {MOST_LINES:,} times as large as a word is high")
        if self.image and (self.boxes[:, :2] >= torch.tensor(self.image.size)).any():
            raise ValueError(f"a box lies outside the image, of {self.image.size} pixels")

    @property
    def line(self) -> float:
        """The height of a typical word, which is the unit that the network measures in."""
        return float((self.boxes[:, 3] - self.boxes[:, 1]).median())


def _records(file: Path) -> Iterator[Record]:
    content = read_text(file)
    if file.suffix.lower() == ".json":
        listed = json.loads(content)
        if not isinstance(listed, list) or not all(isinstance(word, dict) for word in listed):
            raise ValueError("it must be a list with an object for each word")
        for number, word in enumerate(listed, 1):
            corners = word["bbox"] if isinstance(word.get("bbox"), list) else []
            if len(corners) not in (0, 4):
                raise ValueError(f"word {number}: bbox must be x1, y1, x2, y2")
            yield f"word {number}", word | dict(zip(_CORNERS[0], corners, strict=False))
        return
    header: list[str] = []
    for line, cells in rows_of(content, quoted=not content.startswith("level\tpage_num")):
        if "text" not in header:
            header = [cell.lower() for cell in cells]
        elif any(cells[len(header) :]):
            raise ValueError(f"line {line} has {len(cells)} values, under {len(header)} headings")
        else:
            yield f"line {line}", dict(zip(header, cells + [""] * len(header), strict=False))
    if "text" not in header:
        raise ValueError("a first line must name the columns: text, x1, y1, x2, y2")


def _number(word: dict[str, Any], name: str) -> float:
    try:
        if math.isfinite(value := float(word[name])):
            return value
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {word.get(name)!r}, but must be a number such as 1234.5")


def _box(word: dict[str, Any]) -> list[float]:
    for names in _CORNERS + _SIZES:
        if all(name in word for name in names):
            x, y, right, low = (_number(word, name) for name in names)
            return [x, y, x + right, y + low] if names in _SIZES else [x, y, right, low]
    raise ValueError("a box must be named x1, y1, x2, y2, or left, top, width, height")


def _cell(word: dict[str, Any]) -> list[int]:
    first = [_number(word, name) for name in ("row", "column")]
    spans = [_number(word, name) if word.get(name) else 1.0 for name in ("rowspan", "colspan")]
    if not all(n.is_integer() and 0 <= n <= MOST_WORDS for n in first + spans) or min(spans) < 1:
        raise ValueError("row and column must be whole numbers from 0, and their spans from 1")
    return [int(n) for n in (*first, first[0] + spans[0], first[1] + spans[1])]


def _words(file: Path, image: Image.Image | None) -> Words:
    texts, boxes, cells, pages = [], [], [], set()
    records = list(_records(file))
    labelled = any("row" in word for _, word in records)
    for place, word in records:
        try:
            if "text" not in word:
                raise ValueError("it has no text")
            if text := str("" if word["text"] is None else word["text"]).strip():
                texts.append(text)
                boxes.append(_box(word))
                cells += [_cell(word)] if labelled else []
                pages |= {str(word[name]) for name in _PAGES if name in word}
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if len(pages) > 1:
        raise ValueError(f"it has words of {len(pages)} pages, and must hold one table")
    truth = torch.tensor(cells) if labelled else None
    return Words(texts, torch.tensor(boxes), image, truth, file.stem)


def read_words(path: str | os.PathLike[str]) -> Words:
    """One table's words, from Tesseract's TSV, a CSV file or a JSON list.

    Each word has a `text`, and `x1, y1, x2, y2`, `left, top, width, height` or a `bbox`. Labels
    are `row` and `column`, with `rowspan` and `colspan` where they are not 1. An image with the
    same name beside the file is taken to be the page. Raises ValueError for a bad file.
    """
    file = Path(path)
    ends = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
    pictures = [
        f for f in file.parent.iterdir() if f.stem == file.stem and f.suffix.lower() in ends
    ]
    try:
        return _words(file, open_image(min(pictures)).convert("L") if pictures else None)
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None


def read_tables(folder: str | os.PathLike[str]) -> list[list[Words]]:
    """The labelled tables of each document, which is a file in `folder` or a subfolder of files."""
    documents = []
    for entry in sorted(Path(folder).glob("[!.]*")):
        files = sorted(entry.glob("[!.]*")) if entry.is_dir() else [entry]
        tables = [read_words(f) for f in files if f.suffix.lower() in (".csv", ".tsv", ".json")]
        if unlabelled := [table.name for table in tables if table.cells is None]:
            raise ValueError(f"{unlabelled[0]} has no row and column for its words to train on")
        documents += [tables] * bool(tables)
    if not documents:
        raise ValueError(f"{folder} holds no table as a .csv, .tsv or .json file")
    return documents
