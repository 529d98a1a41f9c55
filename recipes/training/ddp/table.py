"""A CSV file of labelled samples, as tensors."""

import csv
import io
import itertools
import json
import math
import re
from pathlib import Path

import torch
from torch import Tensor

__all__ = ["DataError", "read_table"]

_CLASS_NAMES = ("label", "class", "target")
_FLOAT32_MAX = torch.finfo(torch.float32).max
_Row = tuple[int, list[str]]


class DataError(ValueError):
    """The data file cannot be used."""


def _check_points(path: Path, rows: list[_Row]) -> None:
    """A spreadsheet that parts values with semicolons may write 1648 as 1.648."""
    cells = ((line, cell) for line, row in rows for cell in row)
    pointed = [(line, cell) for line, cell in cells if "." in cell and _number(cell) is not None]
    if pointed and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for _, cell in pointed):
        line, cell = pointed[0]
        raise DataError(
            f"{path}, line {line}: {cell!r} could also be {cell.replace('.', '')}; save it with "
            "commas between the values, and no mark for thousands"
        )


def _rows(path: Path) -> list[_Row]:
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
        rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: not CSV ({error})") from None
    if delimiter == ";":
        _check_points(path, rows)
    return rows


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) <= _FLOAT32_MAX else None


def _names(row: list[str]) -> list[str]:
    return [cell.strip("# \t").lower() for cell in row]  # NumPy writes a # before its header


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _counts_up(cells: list[str]) -> bool:
    """pandas heads the columns that have no name with 0, 1, 2 and so on."""
    return cells == [str(column) for column in range(len(cells))]


def _names_the_class(row: list[str]) -> bool:
    return any(name in _CLASS_NAMES for name in _names(row))


def _is_words(row: list[str]) -> bool:
    numbers = [cell for cell in _filled(row) if _number(cell) is not None]
    return not numbers or (_counts_up(numbers) and _names_the_class(row))


def _could_be_a_sample(first: list[str], others: list[list[str]]) -> bool:
    """A long row that counts up is a header if the others lack its class, or all have decimals."""
    cells = _filled(first)
    has_its_class = any(_number(_filled(row)[-1]) == len(cells) - 1 for row in others)
    columns = itertools.zip_longest(*others, fillvalue="")
    has_decimals = any(all("." in cell for cell in column) for column in columns)
    return len(cells) <= 3 or (has_its_class and not has_decimals)


def _split(path: Path, rows: list[_Row]) -> tuple[_Row, list[_Row]]:
    """The header, which is empty if there is none, and the samples. Titles are left out."""
    above = list(itertools.takewhile(lambda row: _is_words(row[1]), rows))
    if not (samples := rows[len(above) :]):
        raise DataError(f"{path} has no samples: no row holds numbers between commas")
    (line, first), width = samples[0], len(_filled(samples[0][1]))
    headers = [row for row in above if len(_filled(row[1])) > 1 and _names_the_class(row[1])]
    headers = headers or [row for row in above if len(_filled(row[1])) >= max(width - 1, 2)]
    if headers:
        return max(headers, key=lambda row: len(_filled(row[1]))), samples
    if width < 2 or len(samples) < 2 or not _counts_up(_filled(first)):
        return (0, []), samples
    if _could_be_a_sample(first, [row for _, row in samples[1:]]):
        raise DataError(
            f"{path}, line {line}: {','.join(first)[:40]} could be a sample, or the header that "
            "pandas writes. Remove it if it is a header, or else put a header of words above it"
        )
    return samples[0], samples[1:]


def _columns(path: Path, header: _Row, rows: list[list[str]]) -> list[int]:
    """The columns to read: the features, then the class."""
    columns = [column for column in range(len(rows[0])) if any(row[column].strip() for row in rows)]
    if len(columns) < 2:
        raise DataError(f"{path} needs at least one column of features, and one of classes")
    line, names = header[0], _names(header[1])
    if empty := [name for c, name in enumerate(names) if name and c not in columns]:
        raise DataError(f"{path}: the column {empty[0]!r} has no values")
    if names and len(names) <= columns[-1]:
        raise DataError(
            f"{path}, line {line} has {len(names)} names for {columns[-1] + 1} columns. Name each "
            "column, or remove the first if it holds R's row names: row.names = FALSE"
        )
    if names and names[columns[0]] in ("", "unnamed: 0"):
        raise DataError(
            f"{path}: column {columns[0] + 1} has no name; name it, or remove it if an index"
        )
    named = [c for c in columns if names and names[c] in _CLASS_NAMES]
    if len(named) > 1 and columns[-1] not in named:
        rivals = " and ".join(repr(names[c]) for c in named)
        raise DataError(f"{path}, line {line}: {rivals} could each be the class; rename one")
    label = (named or columns)[-1]
    return [*(column for column in columns if column != label), label]


def read_table(path: Path) -> tuple[Tensor, Tensor]:
    """Features (N, F) and labels (N,), from rows of F numbers and a class counted from 0.

    The class is the last column, unless a header names one `label`, `class` or `target`. Titles,
    empty rows and columns, UTF-8 and UTF-16, and the usual delimiters are accepted. Raises
    DataError, with the line and column, if the file cannot be used or is ambiguous.
    """
    header, rows = _split(path, _rows(Path(path)))
    first_line, width = rows[0][0], len(rows[0][1])
    for line, row in rows:
        if len(row) != width:
            counts = f"{len(row)} values, and line {first_line} has {width}"
            raise DataError(f"{path}, line {line} has {counts}")
    columns = _columns(path, header, [row for _, row in rows])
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
