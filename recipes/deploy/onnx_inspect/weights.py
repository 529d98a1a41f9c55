"""Where a tensor's bytes lie, and whether they are there."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from .graphs import stored_tensors
from .impostors import identify
from .values import dtype_name, text
from .wire import NOT_LOADED


@dataclass(frozen=True)
class Weight:
    """A stored tensor, without its values. `offset` is where it starts in its weights file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    location: str | None
    """The weights file as the model names it; None for a tensor inside the model's own file."""
    offset: int = 0


def weight_of(name: str, tensor: onnx.TensorProto) -> Weight:
    external = tensor.data_location == onnx.TensorProto.EXTERNAL
    facts = {entry.key: text(entry.value) for entry in tensor.external_data if external}
    dtype = dtype_name(tensor.data_type)
    bits = int(found[0]) if (found := re.search(r"\d+", dtype)) else 8
    size = (math.prod(tensor.dims) * bits + 7) // 8
    if dtype == "string":
        size = int(facts.get("length", 0)) + sum(map(len, tensor.string_data))
    location = facts.get("location", "") if external else None
    if location is None or location == NOT_LOADED:
        return Weight(name, dtype, tuple(tensor.dims), size, None)
    length, offset = int(facts.get("length", 0)), int(facts.get("offset", 0))
    if min(length, offset, size) < 0:
        raise ValueError(f"the tensor {name!r} has a negative size or offset")
    return Weight(name, dtype, tuple(tensor.dims), length or size, location, offset)


def weights_in(model: onnx.ModelProto) -> tuple[Weight, ...]:
    return tuple(weight_of(name, tensor) for name, tensor in stored_tensors(model))


def _lack(path: Path, location: str, needed: int) -> str | None:
    if not location.isprintable() or not location:
        return "is no file name"
    file = path.parent / location
    # ONNX Runtime's rule. In the Hugging Face cache both files are links into one other folder.
    homes = path.parent.resolve(), path.resolve().parent
    real = Path(os.path.realpath(file))
    if Path(location).is_absolute() or not any(map(real.is_relative_to, homes)):
        return "lies outside the model's folder, where runtimes refuse to read. Copy it there"
    if not os.path.isfile(real):  # noqa: PTH113  (Path.is_file raises at an overlong name)
        return "is missing. Put it beside the model, under that name"
    if not os.access(real, os.R_OK):
        return "cannot be read: permission denied"
    size = real.stat().st_size
    what = identify(real) if size < 1024 else None
    if what and ("pointer" in what or (size < needed and what.startswith(("an HTML", "empty")))):
        return f"is {what}"
    if size < needed:
        return f"is truncated: it has {size:,} bytes and needs {needed:,}. Fetch it again"
    return None


def weight_problems(path: Path, weights: tuple[Weight, ...]) -> Iterator[str]:
    ends: dict[str, int] = {}
    for weight in weights:
        if weight.location is not None:
            ends[weight.location] = max(ends.get(weight.location, 0), weight.offset + weight.nbytes)
    for location, end in ends.items():
        if lack := _lack(path, location, end):
            yield f"its weights file {location!r} {lack}."
