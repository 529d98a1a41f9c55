"""Read pictures and tables of text as people save them.

picture = open_image("photo.jpg")
for line, cells in rows_of(read_text("labels.csv")):
    ...
"""

import csv
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import chardet
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

__all__ = ["open_image", "read_text", "rows_of"]


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    """The image as a viewer shows it: upright, on white, and in RGB. Or ValueError."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            image.load()
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in a format that Pillow reads.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from None
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.asarray(image, dtype=np.float64)
        top = 65535 if image.mode.startswith("I;16") else max(values.max(), 1)
        image = Image.fromarray((values.clip(0) / top * 255).round().astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, in whichever encoding it has. Raises ValueError if it is not text."""
    data = Path(path).read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) or 1)["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding)):
        raise ValueError(f"{path} is not a text file")
    return text


def rows_of(text: str, *, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its line, and its cells stripped.

    Cells are parted by the first of tab, semicolon, comma and space that more than half of the
    lines have. Without `quoted`, a quotation mark is text like any other.
    """
    lines = io.StringIO(text, newline=None).readlines()
    filled = [line for line in map(str.strip, lines) if line]
    common = (mark for mark in "\t;, " if 2 * sum(mark in line for line in filled) > len(filled))
    reader = csv.reader(
        lines,
        delimiter=next(common, ","),
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: a quotation mark is amiss: {error}") from None
