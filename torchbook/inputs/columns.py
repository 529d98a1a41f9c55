"""Text files as DATA: plain lines, and the columns of CSV and JSON Lines."""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torchbook.inputs.model_spec import InputError

MOST_TEXT_BYTES = 64 * 2**20
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_TEXT_NAMES = ("text", "sentence")
Record = tuple[int, dict[str, Any]]
"""The line on which it ends, and its cells by column."""


def _read(path: Path) -> tuple[str, bool]:
    """The text, and whether that is the whole file. Otherwise it ends with a whole line."""
    import chardet

    with path.open("rb") as stream:
        data, is_whole = stream.read(MOST_TEXT_BYTES), not stream.read(1)
    # An encoding is named only if it decodes all that was examined.
    found = chardet.detect(data, max_bytes=len(data) or 1, no_match_encoding=None)["encoding"]
    try:
        text = codecs.getincrementaldecoder(found or "utf-8")().decode(data, final=is_whole)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not a text file: {error}.") from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file.")
    text = io.StringIO(text, newline=None).read()
    return (text, True) if is_whole else (text[: text.rfind("\n") + 1], False)


def lines_of(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, _read(path)[0].split("\n"))))


def _csv_records(path: Path) -> Iterator[Record]:
    text, is_whole = _read(path)
    first = text.lstrip().partition("\n")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t|", key=first.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (cells for row in reader if any(cells := list(map(str.strip, row))))
    try:
        header = next(rows, [])
        # pandas calls unnamed columns 0, 1, 2.
        numbers = [name for name in header if _numbers(name) is not None]
        if numbers != list(map(str, range(len(numbers)))):
            raise InputError(
                f"the first line of {path} must name its columns, and has {numbers[0]}."
            )
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(
                f"{path} has two columns named {twice[0]!r}; its first line names them."
            )
        for row in rows:
            if any(row[len(header) :]) or any(header[len(row) :]):
                raise InputError(
                    f"{path}, line {reader.line_num}, has {len(row)} cells, and the header "
                    f"{len(header)}. The first line must name each column, and a cell that holds "
                    f"{delimiter!r} needs quotes. Name a file of plain lines .txt."
                )
            # pandas and R write their row numbers under an empty name.
            yield reader.line_num, {k: cell for k, cell in zip(header, row, strict=False) if k}
    except csv.Error as error:
        if is_whole or reader.line_num < text.count("\n"):  # or else the limit cut a cell in two
            raise InputError(f"{path}, line {reader.line_num}, is not CSV: {error}.") from None


def _json_records(path: Path) -> Iterator[Record]:
    for number, line in enumerate(_read(path)[0].split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, line {number}, is not one JSON object, as each line of JSON Lines is."
            )
        yield number, record


def _numbers(cell: Any) -> Any:
    """A number, or lists of them, as an array. None for anything else."""
    import numpy as np

    try:
        if isinstance(cell, str):
            cell = int(cell) if cell.lstrip("+-").isdecimal() else float(cell)
        array = np.array(cell)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


@dataclass(frozen=True)
class Table:
    path: Path
    records: Sequence[Record]
    names: Sequence[str]

    @classmethod
    def read(cls, path: Path, chosen: Sequence[str]) -> "Table":
        is_csv = path.suffix.lower() in (".csv", ".tsv")
        if not (records := list((_csv_records if is_csv else _json_records)(path))):
            raise InputError(f"{path} holds no samples.")
        names = list(dict.fromkeys(name for _, record in records for name in record))
        if unknown := [name for name in chosen if name not in names]:
            raise InputError(f"{path} has no column {unknown[0]!r}; it has {names}.")
        return cls(path, records, names)

    def holds_numbers(self, name: str) -> bool:
        return all(_numbers(record.get(name)) is not None for _, record in self.records)

    @cached_property
    def _label(self) -> str | None:
        named = (name for name in self.names if name.lower() == "label")
        return next(filter(self.holds_numbers, named), None)

    def labels(self, records: Sequence[Record]) -> dict[str, Any]:
        """Empty unless there is such a column, and it holds numbers."""
        return {"label": self.array(records, self._label)} if self._label else {}

    def text_column(self) -> str:
        """The one that is named for it, or else the only one that holds words."""
        named = [name for name in self.names if name.lower() in _TEXT_NAMES]
        words = [name for name in self.names if not self.holds_numbers(name)]
        # A first line of numbers or sentences is a sample, and no header.
        has_header = all(name.isidentifier() for name in self.names)
        if len(found := named or words * has_header) != 1:
            raise InputError(
                f"which column of {self.path} holds the text? Its first line gives {self.names}. "
                f"Name one, as in {self.path}:{(found or words or ['text'])[-1]}, or two for pairs."
            )
        return found[0]

    def text(self, record: Record, name: str) -> str:
        if not isinstance(cell := record[1].get(name), str | None):
            raise InputError(f"{self.path}, line {record[0]}: {name} is {cell!r:.60}, not text.")
        return (cell or "").strip()

    def array(self, records: Sequence[Record], name: str) -> Any:
        import numpy as np

        arrays = [_numbers(record.get(name)) for _, record in records]
        for (line, record), array in zip(records, arrays, strict=True):
            where = f"{self.path}, line {line}: {name}"
            if array is None:
                cell = f"{record.get(name)!r:.60}"
                raise InputError(f"{where} is {cell}, not a number as in 1234.5.")
            if array.shape != arrays[0].shape:
                shapes = f"{array.shape}, and {arrays[0].shape} on line {records[0][0]}"
                raise InputError(f"{where} has the shape {shapes}; pad them to one size.")
        return np.stack(arrays)
