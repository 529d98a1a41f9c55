"""Turn the names of folders, and the words of a column, into the numbers of a model's classes."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

ClassNames = Sequence[Sequence[str]]
"""For each class, the names that it goes by."""
_IMAGENET_CLASSES = 1000


def class_names_of(model: Any) -> ClassNames:
    """What a timm or transformers model calls its classes. A thousand may be ImageNet's."""
    named = getattr(getattr(model, "config", None), "id2label", None) or {}
    given = (getattr(model, "pretrained_cfg", None) or {}).get("label_names") or ()
    names = [[str(named[key])] for key in sorted(named)] or [[str(name)] for name in given]
    names = names or [[] for _ in range(getattr(model, "num_classes", 0))]
    if len(names) == _IMAGENET_CLASSES:
        from timm.data import ImageNetInfo

        info = ImageNetInfo("imagenet-1k")
        for number, own in enumerate(names):
            own += info.index_to_label_name(number), info.index_to_description(number)
    return names


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def numbers_for(names: Collection[str], classes: ClassNames) -> dict[str, int]:
    """Of those `names` that belong to exactly one of the `classes`."""
    owners: dict[str, set[int]] = {}
    for number, own in enumerate(classes):
        for name in (part for whole in own for part in (whole, *whole.split(","))):
            owners.setdefault(_plain(name), set()).add(number)
    found = {name: owners.get(_plain(name), set()) for name in names if name.strip()}
    return {name: min(numbers) for name, numbers in found.items() if len(numbers) == 1}


def folder_labels(files: Sequence[Path], root: Path, classes: ClassNames) -> dict[Path, int]:
    """The class of each file, if the folders directly under `root` are the model's classes.

    They may have the classes' names or numbers. If there is one for each class, any names will do,
    and count in their sorted order, as in torchvision's ImageFolder.
    """
    places = {file: file.relative_to(root).parts for file in files}
    if not classes or any(len(parts) < 2 for parts in places.values()):
        return {}
    names = sorted({parts[0] for parts in places.values()})
    named = numbers_for(names, classes)
    numbers = named if len(named) == len(names) else {}
    if not numbers and all(name.isdecimal() and int(name) < len(classes) for name in names):
        numbers = {name: int(name) for name in names}
    if not numbers and len(names) == len(classes):
        numbers = {name: number for number, name in enumerate(names)}
    return {file: numbers[parts[0]] for file, parts in places.items() if numbers}
