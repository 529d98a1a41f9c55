"""DATA: how users hand over examples. Each kind comes as a stream of batches."""

import contextlib
import io
import itertools
import math
import random
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from torchbook.inputs.class_names import ClassNames, folder_labels, numbers_for
from torchbook.inputs.columns import TABLES, Table, lines_of
from torchbook.inputs.images import images_in, open_image
from torchbook.inputs.model_spec import InputError, call_function, each_from, is_example

MOST_EXAMPLES, MOST_SAMPLES = 10_000, 1800
"""A folder or a text file gives MOST_SAMPLES at most, drawn at random, by default."""
_BATCH = 8
Shape = Sequence[int | str]


class _Rows:
    """One array of an .npz file, read from its start a few rows at a time."""

    def __init__(self, stream: IO[bytes]) -> None:
        from numpy.lib import format as npy

        is_old = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, in_columns, self._dtype = header(stream)
        if self._dtype.hasobject:
            raise ValueError("it holds Python objects")
        if in_columns:  # its rows do not lie together
            stream.seek(0)
            stream = io.BytesIO(npy.read_array(stream).tobytes())
        self._stream = stream

    def read(self, rows: int) -> Any:
        import numpy as np

        shape = rows, *self.shape[1:]
        data = bytearray(self._stream.read(math.prod(shape) * self._dtype.itemsize))
        return np.frombuffer(data, self._dtype).reshape(shape)


def _in_batches(
    read: Callable[[int], dict[str, Any]], count: int, shapes: Sequence[Shape]
) -> Iterator[dict[str, Any]]:
    """`read` gives the next so many of `count` samples."""
    import numpy as np

    fixed = (shape[0] for shape in shapes if shape and isinstance(shape[0], int))
    size, batch = next(fixed, min(_BATCH, count)), dict[str, Any]()
    for start in range(0, count, size):
        new = read(min(size, count - start))
        # The last batch overlaps the one before it, so that it is as large as the others.
        batch = {n: np.concatenate([batch.get(n, x[:0]), x])[-size:] for n, x in new.items()}
        yield batch


def _batches(path: Path, shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as streams:
        arrays = {
            name.removesuffix(".npy"): _Rows(streams.enter_context(archive.open(name)))
            for name in archive.namelist()
        }
        counts = {name: (*array.shape, 0)[0] for name, array in arrays.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise InputError(
                f"{path} needs arrays with equally many samples on axis 0; it has {counts}."
            )

        def read(rows: int) -> dict[str, Any]:
            return {name: array.read(rows) for name, array in arrays.items()}

        count = max(counts.values())
        ranks = [len(array.shape) for name, array in arrays.items() if name != "label"]
        if any(ranks == [len(shape) + 1] for shape in shapes):  # each row is a whole call
            yield from ({name: x[0] for name, x in read(1).items()} for _ in range(count))
        else:
            yield from _in_batches(read, count, shapes)


def _from_archive(path: Path, shapes: Sequence[Shape]) -> Iterator[Any]:
    try:
        for batch in _batches(path, shapes):
            is_unnamed = all(re.fullmatch(r"arr_\d+", name) for name in batch)
            yield tuple(batch.values()) if is_unnamed else batch
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as np.savez writes it: {error}.") from None


def _from_function(spec: str) -> Iterator[Any]:
    result, count = call_function(spec), 0
    is_many = isinstance(result, Iterable) and (type(result) is list or not is_example(result))
    for count, example in enumerate(each_from(spec, result if is_many else [result]), 1):  # noqa: B007
        if not (is_usable := is_example(example) or hasattr(example, "__array__")):
            break
        yield example
    if not count or not is_usable:
        raise InputError(f"{spec} must yield examples: tensors, tuples of arguments or dicts.")


def _from_table(table: Table, chosen: Sequence[str], shapes: Sequence[Shape]) -> Iterator[Any]:
    """Columns go to the inputs of their names, or side by side into the only input."""
    import numpy as np

    others = [name for name in table.names if name.lower() != "label"]
    fits = any(tuple(shape[1:]) == (len(others),) for shape in shapes)
    if not chosen and fits and list not in map(type, table.records[0][1].values()):
        chosen = others
    # A column that begins with numbers is meant to hold them, so a cell that does not is named.
    first, remaining = replace(table, records=table.records[:1]), iter(table.records)
    if not (names := chosen or list(filter(first.holds_numbers, others))):
        line = table.records[0][0]
        raise InputError(f"{table.path}, line {line}, has no numbers in the columns {table.names}.")

    def read(rows: int) -> dict[str, Any]:
        records = list(itertools.islice(remaining, rows))
        return {name: table.array(records, name) for name in names} | table.labels(records)

    for batch in _in_batches(read, len(table.records), shapes):
        columns = [batch.pop(name) for name in chosen]
        # In a tuple, the label would be taken for a second input.
        yield {0: np.column_stack(columns), **batch} if columns else batch


def _drawn(samples: Sequence[Any], path: Path, takes: str, most: float) -> Iterator[list[Any]]:
    if not samples:
        raise InputError(f"{path} holds no {takes}.")
    samples = random.Random(0).sample(samples, int(min(len(samples), most)))
    return (samples[start : start + _BATCH] for start in range(0, len(samples), _BATCH))


def _with_labels(inputs: Any, labels: Sequence[int]) -> Any:
    import numpy as np

    return inputs | {"label": np.array(labels)} if labels else inputs


def _texts_from_table(
    table: Table, chosen: Sequence[str], preprocess: Any, classes: ClassNames, most: float
) -> Iterator[Any]:
    if len(chosen := chosen or [table.text_column()]) > 2:
        raise InputError(f"a model reads one text or a pair, and not the columns {chosen}.")
    by_text = {tuple(table.text(one, name) for name in chosen): one for one in table.records}
    column = next((name for name in table.names if name.lower() == "label"), None)
    named = [str(record[column]) for _, record in table.records if column in record]
    numbers = numbers_for({*named}, classes)
    numbers = numbers if sum(word in numbers for word in named) > len(named) / 2 else {}
    for batch in _drawn(list(filter(all, by_text)), table.path, "texts", most):
        inputs = preprocess([texts if texts[1:] else texts[0] for texts in batch])
        records = [by_text[texts] for texts in batch]
        if labels := table.labels(records):
            yield inputs | labels
        else:
            words = (str(record.get(column or "")) for _, record in records if numbers)
            yield _with_labels(inputs, [numbers.get(word, -1) for word in words])


def _preprocessed(path: Path, preprocess: Any, classes: ClassNames, most: float) -> Iterator[Any]:
    if preprocess.takes == "photos" and path.is_dir():
        labels = folder_labels(found := list(images_in(path)), path, classes)
        for files in _drawn(found, path, "photos", most):
            inputs = preprocess(list(map(open_image, files)))
            yield _with_labels(inputs, [labels[file] for file in files if labels])
    elif preprocess.takes == "texts" and path.is_file():
        lines = list(dict.fromkeys(lines_of(path)))
        yield from map(preprocess, _drawn(lines, path, "texts", most))
    else:
        kinds = {"photos": "a folder of images", "texts": "a text file with one sample a line"}
        kind = kinds.get(preprocess.takes, "FILE.npz")
        raise InputError(f"this model's DATA is {kind}, which {path} is not.")


def split_columns(spec: str) -> tuple[str, list[str]]:
    """`FILE.csv:a,b` as the file and its columns. Any other DATA has none."""
    if match := re.fullmatch(rf"(.*(?:{'|'.join(map(re.escape, TABLES))})):(.+)", spec, re.I):
        return match[1], [name.strip() for name in match[2].split(",")]
    return spec, []


def is_shuffled(spec: str, preprocess: Any) -> bool:
    """Whether `stream_examples` gives the samples in random order, as it does images and texts."""
    return (
        bool(preprocess and preprocess.takes)
        and ".py:" not in spec
        and not spec.lower().endswith(".npz")
    )


def stream_examples(
    spec: str,
    shapes: Sequence[Shape],
    preprocess: Any = None,
    *,
    classes: ClassNames = (),
    most: float = MOST_SAMPLES,
) -> Iterator[Any]:
    """The examples of `spec`. Arrays are cut into batches to fit the first of `shapes` that has a
    fixed batch size; each shape is that of a first input. Images and text need a `preprocess`, and
    `most` of them are drawn at most. The names of the model's `classes` turn folders and words
    into labels."""
    if ".py:" in spec:
        return _from_function(spec)
    file, chosen = split_columns(spec)
    path, takes = Path(file).expanduser(), preprocess and preprocess.takes
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() == ".npz":
        return _from_archive(path, shapes)
    if path.suffix.lower() in TABLES and takes == "texts":
        return _texts_from_table(Table.read(path, chosen), chosen, preprocess, classes, most)
    if path.suffix.lower() in TABLES and not takes:
        return _from_table(Table.read(path, chosen), chosen, shapes)
    if not takes:
        raise InputError(
            f"--examples takes FILE.npz, a table of numbers or FILE.py:FUNC, not {spec!r}. Images "
            "and text need an hf: or timm: model, which knows how to read them."
        )
    return _preprocessed(path, preprocess, classes, most)


def load_examples(spec: str, shapes: Sequence[Shape], preprocess: Any = None) -> list[Any]:
    examples = list(itertools.islice(stream_examples(spec, shapes, preprocess), MOST_EXAMPLES + 1))
    if len(examples) > MOST_EXAMPLES:
        raise InputError(f"{spec} yields more than {MOST_EXAMPLES:,} examples.")
    return examples
