"""Give sizes to a model's free axes."""

import re
from collections.abc import Collection, Mapping

import onnx

from .graphs import real_inputs
from .values import value_of


def parse_sizes(words: str) -> dict[str, int]:
    """Read a text such as "batch:1, height:224". An equals sign does as well as a colon.

    Raises ValueError for an item of another form, or a name that comes twice.
    """
    sizes = {}
    for item in filter(str.strip, re.split("[,;，]", words)):
        found = re.fullmatch(r"\s*(\S.*?)\s*[:=：]\s*(\d+)\s*", item)
        if not found or found[1] in sizes:
            raise ValueError(f"Sizes are NAME:SIZE, once each, with commas between; not {item!r}.")
        sizes[found[1]] = int(found[2])
    return sizes


def check_sizes(sizes: Mapping[str, int], free_axes: Collection[str]) -> None:
    for name, size in sizes.items():
        if name not in free_axes:
            known = ", ".join(map(repr, free_axes)) or "none"
            raise ValueError(f"The file has no free axis {name!r}. Its free axes: {known}.")
        if not 0 < size < 2**63:
            raise ValueError(f"The size of {name!r} cannot be {size}.")


def fix_axes(model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
    """In the inputs of `model`, replace the free axes that `sizes` names by numbers, in place.

    Raises ValueError for a name that is no free axis, or a size that cannot be.
    """
    axes = [
        (name, dim)
        for info in real_inputs(model.graph)
        for name, dim in zip(
            value_of(info).shape or (), info.type.tensor_type.shape.dim, strict=True
        )
        if isinstance(name, str)
    ]
    check_sizes(sizes, dict(axes))
    for name, dim in axes:
        if name in sizes:
            dim.dim_value = sizes[name]
