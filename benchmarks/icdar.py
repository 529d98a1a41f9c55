"""The tables of the ICDAR 2013 competition, as folders of word boxes.

TABULA names a checkout of tabulapdf/tabula-java (MIT licence), which has them. Göbel, Hassan, Oro
and Orsi labelled them, in public documents of the European Union and the United States.
"""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import pdfplumber
import torch
from pdfplumber.page import Page

from torchbook.recipes.models.edge_conv.grids import Cell, Grid

_FOLDER = "src/test/resources/technology/tabula/icdar2013-dataset"
_ZOOM = 2
_LEADER = re.compile(r"[.…]{4,}|…{2,}|^[-_]{5,}$")
"""Dots that lead the eye, and rules made of dashes. The truth has neither."""


def _cells(region: ElementTree.Element, height: float) -> Iterator[tuple[Cell, list[float]]]:
    for cell in region.iter("cell"):
        top, left = int(cell.attrib["start-row"]), int(cell.attrib["start-col"])
        bottom, right = int(cell.get("end-row", top)), int(cell.get("end-col", left))
        box, text = cell.find("bounding-box"), _LEADER.sub("", cell.findtext("content", "")).strip()
        if box is not None and text:
            # One x1 in the files is no number.
            x1, y1, x2, y2 = (box.attrib[name] for name in ("x1", "y1", "x2", "y2"))
            corners = [
                float(x1 if x1.isdecimal() else x2),
                height - float(y2),
                float(x2),
                height - float(y1),
            ]
            yield Cell(top + 1, left + 1, bottom + 2, right + 2, text), corners  # some start at -1


def _write_table(page: Page, region: ElementTree.Element, file: Path) -> Grid:
    """Every word within the table's outline is written, labelled with the nearest true cell."""
    height = page.width if page.rotation % 180 else page.height  # the truth's is before turning
    cells, corners = zip(*_cells(region, height), strict=True)
    outlines = torch.tensor(corners)
    low, high = outlines[:, :2].amin(0) - 1, outlines[:, 2:].amax(0) + 1
    with file.open("w", newline="", encoding="utf-8") as stream:
        rows = csv.writer(stream)
        rows.writerow(["text", "x1", "y1", "x2", "y2", "row", "column", "rowspan", "colspan"])
        for word in page.dedupe_chars().extract_words(x_tolerance_ratio=0.15, return_chars=True):
            letters = [letter for letter in word["chars"] if letter["text"]]
            if not (text := _LEADER.sub("", word["text"])):
                continue
            right = letters[len(text) - 1]["x1"] if text != word["text"] else word["x1"]
            box = torch.tensor(
                [word["x0"], word["top"], max(right, word["x0"] + 0.1), word["bottom"]]
            )
            centre = (box[:2] + box[2:]) / 2
            if ((low <= centre) & (centre <= high)).all():
                away = (centre - centre.clamp(outlines[:, :2], outlines[:, 2:])).norm(dim=1)
                cell = cells[int(away.argmin())]
                spans = cell.bottom - cell.top, cell.right - cell.left
                rows.writerow([text, *(_ZOOM * box).tolist(), cell.top, cell.left, *spans])
    page.to_image(72 * _ZOOM, antialias=True).original.convert("L").save(file.with_suffix(".png"))
    return Grid(list(cells))


def write_tables(folder: Path) -> dict[str, Grid]:
    """A subfolder for each document. Returns each table's truth, by the name of its file."""
    truths = {}
    for document in sorted(Path(os.environ["TABULA"], _FOLDER).glob("*/*.pdf")):
        (folder / document.stem).mkdir(parents=True)
        regions = ElementTree.parse(document.with_name(f"{document.stem}-str.xml")).iter("region")
        with pdfplumber.open(document) as pdf:
            for number, region in enumerate(regions, 1):
                name, page = f"{document.stem}-{number}", pdf.pages[int(region.attrib["page"]) - 1]
                truths[name] = _write_table(page, region, folder / document.stem / f"{name}.csv")
    return truths
