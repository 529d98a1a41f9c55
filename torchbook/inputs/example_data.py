"""DATA: how users hand over examples. Each kind is read as a stream."""

import contextlib
import io
import itertools
import math
import random
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from torchbook.inputs.images import open_image
from torchbook.inputs.model_spec import InputError, call_function, is_example, raised_in

MOST_EXAMPLES, MOST_SAMPLES, MOST_TEXT_BYTES = 10_000, 1800, 64 * 2**20
"""A folder or a text file gives MOST_SAMPLES at most, drawn at random."""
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


def _batches(path: Path, shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    import numpy as np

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
        (name, first), count = next(iter(arrays.items())), max(counts.values())
        if len(arrays) == 1 and any(len(first.shape) == len(shape) + 1 for shape in shapes):
            yield from ({name: first.read(1)[0]} for _ in range(count))
            return
        fixed = (shape[0] for shape in shapes if shape and isinstance(shape[0], int))
        size, batch = next(fixed, min(_BATCH, count)), dict[str, Any]()
        for start in range(0, count, size):
            new = {name: array.read(min(size, count - start)) for name, array in arrays.items()}
            # The last batch overlaps the one before it, so that it is as large as the others.
            batch = {n: np.concatenate([batch.get(n, x[:0]), x])[-size:] for n, x in new.items()}
            yield batch


def _from_archive(path: Path, shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    try:
        yield from _batches(path, shapes)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as np.savez writes it: {error}.") from None


def _from_function(spec: str) -> Iterator[Any]:
    result, count = call_function(spec), 0
    is_many = isinstance(result, Iterable) and (type(result) is list or not is_example(result))
    with raised_in(spec):
        for count, example in enumerate(result if is_many else [result], 1):  # noqa: B007
            if not (is_usable := is_example(example) or hasattr(example, "__array__")):
                break
            yield example
    if not count or not is_usable:
        raise InputError(f"{spec} must yield examples: tensors, tuples of arguments or dicts.")


def _samples(path: Path, takes: str) -> list[Any]:
    """A text file's lines, or the paths of a folder's images."""
    if takes == "photos" and path.is_dir():
        from PIL import Image

        readable = {
            end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN
        }
        files = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in readable)
        return [file for file in files if file.is_file() and not file.name.startswith(".")]
    if takes == "texts" and path.is_file():
        import chardet

        with path.open("rb") as stream:
            data = stream.read(MOST_TEXT_BYTES)
        text = data.decode(chardet.detect(data)["encoding"] or "utf-8", "replace")
        if "\0" in text:
            raise InputError(f"{path} is not a text file.")
        return list(filter(None, map(str.strip, io.StringIO(text, newline=None))))
    kinds = {"photos": "a folder of images", "texts": "a text file with one sample a line"}
    raise InputError(f"this model's DATA is {kinds.get(takes, 'FILE.npz')}, which {path} is not.")


def _preprocessed(path: Path, preprocess: Any) -> Iterator[Any]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not (samples := _samples(path, preprocess.takes)):
        raise InputError(f"{path} holds no {preprocess.takes}.")
    samples = random.Random(0).sample(samples, min(len(samples), MOST_SAMPLES))
    for start in range(0, len(samples), _BATCH):
        batch = samples[start : start + _BATCH]
        yield preprocess(batch if preprocess.takes == "texts" else list(map(open_image, batch)))


def stream_examples(spec: str, shapes: Sequence[Shape], preprocess: Any = None) -> Iterator[Any]:
    """The examples of `spec`. Arrays are cut into batches to fit the first of `shapes` that has a
    fixed batch size; each shape is that of a first input. Images and text need a `preprocess`."""
    if spec.lower().endswith(".npz"):
        return _from_archive(Path(spec).expanduser(), shapes)
    if ".py:" in spec:
        return _from_function(spec)
    if preprocess is None:
        raise InputError(
            f"--examples takes FILE.npz or FILE.py:FUNC, not {spec!r}. Images and text need an "
            "hf: or timm: model, which knows how to read them."
        )
    return _preprocessed(Path(spec).expanduser(), preprocess)


def load_examples(spec: str, shapes: Sequence[Shape], preprocess: Any = None) -> list[Any]:
    examples = list(itertools.islice(stream_examples(spec, shapes, preprocess), MOST_EXAMPLES + 1))
    if len(examples) > MOST_EXAMPLES:
        raise InputError(f"{spec} yields more than {MOST_EXAMPLES:,} examples.")
    return examples
