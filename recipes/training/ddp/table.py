"""A CSV file of labelled samples, as tensors."""

import csv
import io
import itertools
import json
import math
from pathlib import Path

import torch
from torch import Tensor

__all__ = ["DataError", "read_table"]

_CLASS_NAMES = ("label", "class", "target")
_FLOAT32_MAX = torch.finfo(torch.float32).max


class DataError(ValueError):
    """The data file cannot be used."""


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line number."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    # Only a header can hold more than ASCII, and its words are not used.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    last_line = text.rstrip().rpartition("\n")[2]
    delimiter = next((mark for mark in "\t;|" if mark in last_line), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: not CSV ({error})") from None


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) <= _FLOAT32_MAX else None


def _is_header(row: list[str]) -> bool:
    by_pandas = len(row) > 3 and row == [str(column) for column in range(len(row))]
    return by_pandas or all(_number(cell) is None for cell in row)


def _columns(path: Path, header: list[str], rows: list[list[str]]) -> list[int]:
    """The columns to read: the features, then the class."""
    width = len(rows[0])
    columns = [column for column in range(width) if any(row[column].strip() for row in rows)]
    if len(columns) < 2:
        raise DataError(f"{path} needs at least one column of features, and one of classes")
    names = [name.strip().lower() for name in header] if len(header) >= len(columns) else []
    if empty := [name for c, name in enumerate(names[:width]) if name and c not in columns]:
        raise DataError(f"{path}: the column {empty[0]!r} has no values")
    if names and not names[0] and columns[0] == 0:
        raise DataError(f"{path}: column 1 has no name; name it, or remove it if an index")
    named = [c for c in columns if c < len(names) and names[c] in _CLASS_NAMES]
    label = (named or columns)[-1]
    return [*(column for column in columns if column != label), label]


def read_table(path: Path) -> tuple[Tensor, Tensor]:
    """Features (N, F) and labels (N,), from rows of F numbers and a class counted from 0.

    The class is the last column, unless a header names one `label`, `class` or `target`. Titles,
    empty rows and columns, UTF-8 and UTF-16, and the usual delimiters are accepted. Raises
    DataError, with the line and column, if the file at `path` cannot be used.
    """
    rows = _rows(Path(path))
    headers = list(itertools.takewhile(_is_header, (row for _, row in rows)))
    rows = rows[len(headers) :]
    if not rows:
        raise DataError(f"{path} has no samples: no row holds numbers between commas")
    first_line, width = rows[0][0], len(rows[0][1])
    for line, row in rows:
        if len(row) != width:
            counts = f"{len(row)} values, and line {first_line} has {width}"
            raise DataError(f"{path}, line {line} has {counts}")
    columns = _columns(path, max(headers, key=len, default=[]), [row for _, row in rows])
    features, labels = [], []
    for line, row in rows:
        numbers = [_number(row[column]) for column in columns]
        if None in numbers:
            column = columns[numbers.index(None)]
            problem = f"{row[column][:40]!r} is not a finite number such as 1234.5"
            raise DataError(f"{path}, line {line}, column {column + 1}: {problem}")
        label = float(row[columns[-1]])
        if not (label.is_integer() and 0 <= label < len(rows)):
            problem = f"{label:g} is not a class counted from 0"
            raise DataError(f"{path}, line {line}, column {columns[-1] + 1}: {problem}")
        features.append(numbers[:-1])
        labels.append(int(label))
    return torch.tensor(features, dtype=torch.float32), torch.tensor(labels)
