"""MOTChallenge text: frame, id, left, top, width, height, and then a score and others, or not."""

import csv
import json
import math
import os
import re
from pathlib import Path

import numpy as np

from ...environment.scratch_beside import replacing
from .boxes import Tracks

MAX_FRAME = 1_000_000
_COLUMNS = ("frame", "id", "left", "top", "width", "height", "score")
_HEADINGS = (
    r"frame.*|f|fr|fn|t|image.*|img.*",
    r".*id|identity|track.*|obj.*",
    r".*left.*|(bb|bbox|box)?x(1|0|min)?",
    r".*top.*|(bb|bbox|box)?y(1|0|min)?",
    r".*width.*|(bb|bbox|box)?w",
    r".*height.*|(bb|bbox|box)?h",
)
_OTHER_BOXES = r"(bb|bbox|box)?([xy](2|max|c|cent(er|re))|c[xy]|right|bottom)"
_COMMENT = r"^\s*#(?![A-Z/0]+[!?]|N/A)|\s#(?!\S)"  # but not a spreadsheet's #DIV/0!
_THOUSANDS = r"[-−+]?[1-9]\d{0,2}[.,]\d{3}"


def _text(path: Path) -> str:
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ValueError(f"{path.name} is not a text file")
    return text.rstrip("\x1a")


def _fields(line: str) -> list[str]:
    mark = next((mark for mark in ";\t," if mark in line), "")
    if mark == "\t" and re.search(r",\t", line):
        mark = ","
    fields = (
        next(csv.reader([line], delimiter=mark, skipinitialspace=True)) if mark else line.split()
    )
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _number(field: str) -> float | None:
    try:
        return float(field.replace("−", "-").replace(",", "."))
    except ValueError:
        return None


def _is_prose(fields: list[str]) -> bool:
    """A header or a title, and not a row with a slip in it."""
    return _number(fields[0]) is None and sum(_number(field) is not None for field in fields) < 3


def _check_header(fields: list[str]) -> None:
    """Any names will do, but for those that show the columns to mean something else."""
    for position, field in enumerate(fields[:6]):
        name = re.sub(r"[\W_]", "", field.lower())
        meanings = [i for i, pattern in enumerate(_HEADINGS) if re.fullmatch(pattern, name)]
        misplaced = bool(meanings) and position not in meanings
        if not field or misplaced or re.fullmatch(_OTHER_BOXES, name):
            raise ValueError(
                f"column {position + 1} is headed {field!r}, but the order must be "
                + ", ".join(_COLUMNS)
            )


def _check_marks(file: Path, marked: list[tuple[int, str]], semicolons: bool) -> None:
    """1,648 has decimals only if other values show that. So has 1.648, where commas may be decimal.

    `marked` has the values that hold a comma or a point, each with its line.
    """
    unclear = [(line, field) for line, field in marked if re.fullmatch(_THOUSANDS, field)]
    clear = "".join(field for _, field in marked if not re.fullmatch(_THOUSANDS, field))
    decimal = {mark for mark in ",." if mark in clear} or (set() if semicolons else {"."})
    for line, field in unclear:
        if decimal != {field[-4]}:
            raise ValueError(
                f"{file.name}, line {line}: {field!r} could be {_number(field)} or "
                f"{field[:-4]}{field[-3:]}; save it with commas between the values, decimal points "
                "and no mark for thousands"
            )


def _row(fields: list[str], most: int) -> list[float]:
    if not 6 <= len(fields) <= most:
        raise ValueError(f"a row has 6 to {most} values, and this has {len(fields)}")
    values = []
    for name, field in zip(_COLUMNS, [*fields, "1"], strict=False):
        if (value := _number(field)) is None or not math.isfinite(value):
            raise ValueError(f"{name} is {field!r}, which is not a finite number")
        values.append(value)
    frame, identity, left, top, width, height, score = values
    if not frame.is_integer() or not 1 <= frame <= MAX_FRAME:
        raise ValueError(f"frame is {fields[0]}, but frames count from 1 to {MAX_FRAME:,}")
    if not identity.is_integer() or abs(identity) >= 2**53:
        raise ValueError(f"id is {fields[1]}, but must be a whole number of at most 15 digits")
    if width <= 0 or height <= 0:
        raise ValueError(f"width and height must be positive, not {width:g} and {height:g}")
    return [frame, identity, left, top, left + width, top + height, score]


def read_mot(path: str | os.PathLike[str]) -> Tracks:
    """Read detections, results or ground truth, sorted by frame. A bad row is named by its line.

    Values are parted by commas, spaces, tabs or semicolons. A header, blank lines and # comments
    are skipped. A missing score is 1. Coordinates are kept as written, with no shift by a pixel.
    Raises ValueError for a bad row, for a value such as 1,648 that could mean two numbers, or if
    the file at `path` is not text or has no row.
    """
    file, rows, columns, headed = Path(path), [], 0, 0
    marked, semicolons = list[tuple[int, str]](), False
    for number, line in enumerate(re.split(r"\r\n?|\n", _text(file)), 1):
        try:
            fields = _fields(values := re.split(_COMMENT, line)[0])
            if not fields:
                continue
            if not columns and _is_prose(fields):
                headed = len(fields)
                if len(fields) >= 6:
                    _check_header(fields)
                continue
            marked += [(number, f) for f in fields[: len(_COLUMNS)] if "," in f or "." in f]
            semicolons = ";" in values
            rows.append(_row(fields, max(headed, 10)))
            if (columns := columns or len(fields)) != len(fields):
                raise ValueError(f"the first row has {columns} values, and this has {len(fields)}")
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{file.name}, line {number}: {error}: {line[:80]!r}") from None
    if headed and not rows and _text(file).strip().count("\n"):
        raise ValueError(f"{file.name} has no row of {', '.join(_COLUMNS[:6])}")
    _check_marks(file, marked, semicolons)
    table = np.array(rows, float).reshape(-1, 7)
    return Tracks.from_table(table[table[:, 0].argsort(kind="stable")])


def write_mot(tracks: Tracks, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write `tracks` to `path`, in the ten columns that MOTChallenge takes.

    The file appears whole or not at all. Raises FileExistsError if it exists, unless `overwrite` is
    set.
    """
    file = Path(path)
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists; pass overwrite=True to replace it")
    corners, sizes = tracks.boxes[:, :2], tracks.boxes[:, 2:] - tracks.boxes[:, :2]
    table = np.column_stack([tracks.frames, tracks.ids, corners, sizes, tracks.scores])
    with replacing(file) as draft, draft.open("w", encoding="ascii") as text:
        np.savetxt(text, table, fmt="%d,%d,%.7g,%.7g,%.7g,%.7g,%.7g,-1,-1,-1")
