"""Find the labels that a classification loss would reject, and name the samples that hold them."""

import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence
from torch.utils.data import Dataset, IterableDataset

__all__ = ["BadSample", "LabelReport", "read_mask", "scan_labels", "scan_masks"]

_MASK_SUFFIXES = {".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".jpg", ".jpeg", ".pgm", ".npy"}
_Reader = tuple[int | str, Callable[[], Any]]


@dataclass(frozen=True)
class BadSample:
    """A sample that has labels out of range or could not be read."""

    name: int | str
    """The index in the data set, or the path inside the folder."""
    problem: str
    values: tuple[int, ...] = ()
    """The labels out of range, if that is the problem."""


@dataclass(frozen=True)
class LabelReport:
    """What a scan found. `bad` is empty if all is well. Print it."""

    samples: int
    counts: dict[int, int]
    """How often each label occurs, the bad and the ignored ones too."""
    bad: list[BadSample]
    hint: str
    """The likely cause of the labels out of range, or "" if there is none to offer."""

    def __str__(self) -> str:
        lines = [f"{len(self.bad):,} of {self.samples:,} samples have bad labels."]
        lines += [f"  {sample.name}: {sample.problem}" for sample in self.bad[:10]]
        lines += [f"  and {len(self.bad) - 10:,} more"] * (len(self.bad) > 10)
        return "\n".join([*lines, self.hint]).rstrip()


def scan_labels(
    dataset: Dataset[Any] | Iterable[Any],
    num_classes: int,
    *,
    ignore_index: int = -100,
    target: Callable[[Any], Any] = operator.itemgetter(1),
) -> LabelReport:
    """Check that `target(sample)` holds only class indices, for every sample.

    A target is a number, or a list, array, tensor or PIL image of them. A sample that fails to load
    is reported, and the scan goes on. One sample is in memory at a time. A label must be 0 to
    `num_classes - 1`, or `ignore_index`. Raises ValueError if there is no sample or no class.
    """
    return _scan(_dataset_readers(dataset, target), num_classes, ignore_index)


def scan_masks(
    folder: str | os.PathLike[str], num_classes: int, *, ignore_index: int = -100
) -> LabelReport:
    """As `scan_labels`, for the images and .npy files in a folder and its subfolders.

    Raises FileNotFoundError if the folder holds no mask.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is not a folder")
    names = sorted(_mask_names(root))
    if not names:
        raise FileNotFoundError(f"{root} holds no masks ({' '.join(sorted(_MASK_SUFFIXES))})")
    readers = ((name, partial(read_mask, root / name)) for name in names)
    return _scan(readers, num_classes, ignore_index)


def read_mask(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The labels that a file stores: a palette's indices and not its colours, unscaled, upright.

    It reads images and .npy files. Raises ValueError for an image that holds colours.
    """
    if Path(path).suffix.lower() == ".npy":
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    with Image.open(path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format == "TIFF":
            return np.stack([_pixels(page) for page in ImageSequence.Iterator(image)])
        return _pixels(ImageOps.exif_transpose(image))


def _pixels(image: Image.Image) -> NDArray[Any]:
    pixels = np.array(image.convert("L")) // 255 if image.mode == "1" else np.array(image)
    if pixels.ndim == 2:
        return pixels
    colours = pixels[..., :-1] if image.mode in ("LA", "PA", "RGBA") else pixels
    if (colours != colours[..., :1]).any():
        raise ValueError("it holds colours, not class indices; map each colour to its class")
    return colours[..., 0]


def _mask_names(root: Path) -> Iterator[str]:
    """Linked subfolders are followed once each. Hidden files are the litter of other programs."""
    visited = set()
    for parent, folders, files in os.walk(root, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in files:
            if not name.startswith(".") and Path(name).suffix.lower() in _MASK_SUFFIXES:
                yield Path(parent, name).relative_to(root).as_posix()


def _dataset_readers(dataset: Any, target: Callable[[Any], Any]) -> Iterator[_Reader]:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if indexable and not isinstance(dataset, IterableDataset):
        for index in range(len(dataset)):
            yield index, partial(lambda index: target(dataset[index]), index)
    else:
        for index, sample in enumerate(dataset):
            yield index, partial(target, sample)


def _count(labels: Any) -> dict[int, int]:
    if isinstance(labels, Image.Image):
        labels = _pixels(labels)
    elif isinstance(labels, torch.Tensor):
        labels = (labels.double() if labels.is_floating_point() else labels).numpy(force=True)
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf":
        raise TypeError(f"labels must be numbers, not {labels.ravel()[:1].tolist()}")
    values, counts = np.unique(labels, return_counts=True)
    if labels.dtype.kind == "f":
        fractions = values[~np.isfinite(values) | (values != values.round())]
        if fractions.size:
            scaled = np.allclose(values * 255, (values * 255).round(), atol=1e-3)
            cause = "; ToTensor divides a mask by 255" if scaled and values.max() <= 1 else ""
            raise ValueError(f"{fractions[0]:.4g} is not a whole number{cause}")
    return dict(zip(map(int, values.tolist()), counts.tolist(), strict=True))


def _scan(readers: Iterable[_Reader], num_classes: int, ignore_index: int) -> LabelReport:
    if num_classes < 1:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}")
    samples, totals, bad = 0, Counter[int](), []
    for name, read in readers:
        samples += 1
        try:
            counts = _count(read())
        except Exception as error:  # a data set can fail in any way
            bad.append(BadSample(name, f"{type(error).__name__}: {error}"))
            continue
        totals.update(counts)
        if wrong := tuple(v for v in counts if not 0 <= v < num_classes and v != ignore_index):
            listed = ", ".join(map(str, wrong[:6])) + ", ..." * (len(wrong) > 6)
            bad.append(BadSample(name, f"holds {listed}, outside 0 to {num_classes - 1}", wrong))
    if not samples:
        raise ValueError("there are no samples to scan")
    hint = _likely_cause(totals.keys() - {ignore_index}, num_classes)
    return LabelReport(samples, dict(sorted(totals.items())), bad, hint)


def _likely_cause(labels: set[int], num_classes: int) -> str:
    wrong = {label for label in labels if not 0 <= label < num_classes}
    if not wrong:
        return ""
    if labels == {0, 255} and num_classes <= 2:
        return "Only 0 and 255 occur, as in a black and white mask: use (mask == 255).long()."
    if len(wrong) == 1 and wrong <= {-100, -1, 255, 65535}:
        return f"If {min(wrong)} means unlabelled, pass ignore_index={min(wrong)} to the loss."
    if wrong == {num_classes} and 0 not in labels:
        return f"The labels seem to run from 1 to {num_classes}: subtract 1."
    if wrong == {num_classes}:
        return f"Both 0 and {num_classes} occur: that is {num_classes + 1} classes, background too."
    if len(labels) <= num_classes:
        return f"The {len(labels)} labels are codes, not indices: map them to 0, 1, 2 and so on."
    return (
        f"{len(labels)} different labels occur. Is num_classes too small, or were masks "
        "converted, resized or saved as JPEG?"
    )
