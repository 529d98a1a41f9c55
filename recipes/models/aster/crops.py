"""A folder of cropped words, with a file that says what each one reads."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ...environment.saved_files import open_image, read_text, rows_of
from .alphabet import DIGITS_AND_CAPITALS, LONGEST, Alphabet
from .images import prepare
from .rectifier import INPUT_SIZE

MOST_CROPS = 100_000
"""Each takes 49 kB of memory."""
_LABEL_FILES = [f"{name}.{end}" for name in ("labels", "gt") for end in ("txt", "csv", "tsv")]
_TEXT_COLUMNS = {"text", "label", "word", "words", "transcription"}


@dataclass(frozen=True, eq=False)
class Crops:
    """Labelled pictures, with their `pixels` as (N, 3, 64, 256) uint8."""

    pixels: Tensor
    texts: list[str]
    files: list[Path]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def images(self) -> Tensor:
        """As `Aster(colour=True)` reads them."""
        return self.pixels / 127.5 - 1

    def select(self, rows: Sequence[int]) -> "Crops":
        """The crops at these positions."""
        texts, files = [self.texts[i] for i in rows], [self.files[i] for i in rows]
        return Crops(self.pixels[list(rows)], texts, files)

    def split(self) -> tuple["Crops", "Crops"]:
        """Three quarters to train on, and a quarter to measure on.

        The text decides, so two photographs of one word never land on both sides.
        """
        held_out = [zlib.crc32(text.encode()) % 4 == 0 for text in self.texts]
        first, second = ([i for i, one in enumerate(held_out) if one == side] for side in (0, 1))
        return self.select(first), self.select(second)

    def alphabet(self, symbols: str = "") -> Alphabet:
        """The one that fits these texts. Given `symbols`, it raises ValueError if they do not."""
        used = "".join(sorted(set("".join(self.texts))))
        longest = max(DIGITS_AND_CAPITALS.max_length, *map(len, self.texts))
        alphabet = Alphabet(symbols or used, longest)
        for file, text in zip(self.files, self.texts, strict=True):
            try:
                alphabet.encode([text])
            except ValueError as error:
                raise ValueError(f"{file.name}: {error}") from None
        return alphabet


def _is_image(cell: str) -> bool:
    return Path(cell).suffix.lower() in Image.registered_extensions()


def _labels(file: Path) -> Iterator[tuple[Path, str]]:
    content, header, started = read_text(file), list[str](), False
    # In a text file with tabs, as OCR tools write it, a label may well start with a quotation mark.
    quoted = file.suffix.lower() != ".txt" or "\t" not in content
    for line, cells in rows_of(content, quoted=quoted):
        if not started and not any(map(_is_image, cells)):
            header = [cell.lower() for cell in cells]
            continue
        started, named = True, [i for i, name in enumerate(header) if name in _TEXT_COLUMNS]
        if named and (any(cells[len(header) :]) or len(cells) <= named[0]):
            raise ValueError(f"line {line} has {len(cells)} values, under {len(header)} headings")
        if not named and (len(cells) < 2 or any(cells[2:])):
            raise ValueError(
                f"line {line} must hold an image and its text, parted by a tab or a comma. "
                "With more columns, the first line must name one of them 'text'"
            )
        text = cells.pop(named[0] if named else 1)
        if not (name := next(filter(_is_image, cells), "")):
            raise ValueError(f"line {line} names no image")
        if not 1 <= len(text) <= LONGEST:
            raise ValueError(f"line {line}: a text has 1 to {LONGEST} symbols, not {text!r}")
        if not (image := file.parent / name.replace("\\", "/")).is_file():
            raise ValueError(f"line {line}: there is no file {image}")
        yield image, text


def read_crops(path: str | os.PathLike[str]) -> Crops:
    """The crops that a labels file lists. Each line has an image's path from there, and its text.

    In a folder, that file is `labels` or `gt` with .txt, .csv or .tsv. A bad line raises ValueError
    that names it.
    """
    if (file := Path(path)).is_dir():
        found = [one for one in sorted(file.iterdir()) if one.name.lower() in _LABEL_FILES]
        if len(found) != 1:
            raise ValueError(
                f"{file} must hold one labels file, such as labels.csv or gt.txt, and has "
                f"{len(found)}. You can also give the path of the file"
            )
        (file,) = found
    try:
        labels = list(_labels(file))
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None
    if not 1 <= len(labels) <= MOST_CROPS:
        raise ValueError(f"{file.name} must list 1 to {MOST_CROPS:,} images, not {len(labels):,}")
    pixels = torch.empty(len(labels), 3, *INPUT_SIZE, dtype=torch.uint8)
    for row, (image, _) in zip(pixels, labels, strict=True):
        row.copy_((127.5 * (prepare(pil_to_tensor(open_image(image)), colour=True)[0] + 1)).round())
    return Crops(pixels, [text for _, text in labels], [image for image, _ in labels])
