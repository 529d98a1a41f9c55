"""Match a caller's arrays to a file's inputs, and say what to change if they do not fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..onnx_inspect import Value

Shape = tuple[int, ...]


class FeedError(ValueError):
    """The inputs do not fit the file."""


def by_name(given: Any, inputs: Sequence[Value], overridable: Sequence[str]) -> dict[str, Any]:
    """`given` is one array, a list or tuple in the file's order, or a mapping."""
    names = [value.name for value in inputs]
    if not isinstance(given, Mapping):
        arrays = given if isinstance(given, list | tuple) else [given]
        if len(arrays) != len(names):
            raise FeedError(f"Got {len(arrays)} inputs, and the file takes {len(names)}: {names}.")
        return dict(zip(names, arrays, strict=True))
    required = [value.name for value in inputs if not value.dtype.startswith("optional")]
    faults = [f"{name!r} is missing" for name in required if name not in given]
    faults += [f"{n!r} is no input" for n in given if n not in names and n not in overridable]
    if faults:
        raise FeedError(f"{'; '.join(faults)}. The file takes {names}.")
    return dict(given)


def is_tensor(value: Value) -> bool:
    return " " not in value.dtype


def as_array(name: str, given: Any) -> Any:
    if hasattr(given, "detach"):
        try:
            return given.numpy(force=True)
        except TypeError:
            raise FeedError(f"{name!r} is {given.dtype}, which NumPy lacks. Use bind.") from None
    if not isinstance(given, np.ndarray | np.generic):
        raise FeedError(f"{name!r} is a {type(given).__name__}. Pass an array or a tensor.")
    array = np.asarray(given)
    # ONNX Runtime would read the swapped bytes as they lie.
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _fits(shape: Shape, wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        isinstance(size, str) or size == got for got, size in zip(shape, wanted, strict=True)
    )


def _shape_advice(shape: Shape, wanted: Sequence[int | str]) -> str:
    if _fits((1, *shape), wanted):
        return "Add the batch axis: x[None]."
    if len(shape) == 4 and _fits((shape[0], shape[3], *shape[1:3]), wanted):
        return "It looks channels-last: x.transpose(0, 3, 1, 2)."
    if len(shape) == 3 and _fits((1, shape[2], *shape[:2]), wanted):
        return "It looks like one channels-last image: x.transpose(2, 0, 1)[None]."
    if len(shape) != len(wanted):
        return f"It needs {len(wanted)} axes."
    axis = next(a for a in range(len(shape)) if not _fits(shape[a : a + 1], wanted[a : a + 1]))
    return f"Axis {axis} is fixed at {wanted[axis]}: fit the input, or export that axis as dynamic."


def check_layouts(layouts: Sequence[tuple[Value, str, Shape]], tie_axes: bool) -> None:
    """Each entry is an input, and the type and shape that it was given."""
    sizes: dict[str, tuple[int, str]] = {}
    for value, dtype, shape in layouts:
        name = repr(value.name)
        if dtype != value.dtype:
            raise FeedError(f"{name} is {dtype}, and the file takes {value.dtype}. Convert it.")
        if value.shape is None:
            continue
        if not _fits(shape, value.shape):
            shapes = f"{list(shape)}, and the file takes [{', '.join(map(str, value.shape))}]"
            raise FeedError(f"{name} has shape {shapes}. {_shape_advice(shape, value.shape)}")
        for axis, size in zip(value.shape, shape, strict=True):
            if tie_axes and isinstance(axis, str):
                first, where = sizes.setdefault(axis, (size, name))
                if size != first:
                    raise FeedError(
                        f"The axis {axis!r} is {first} in {where} and {size} in {name}. "
                        "If the file only reuses the name, open it with tie_axes=False."
                    )


def named_inputs(
    given: Any, inputs: Sequence[Value], overridable: Sequence[str] = ()
) -> dict[str, Any]:
    """What `Session.run` takes, as arrays by name in the file's order. Raises `FeedError`.

    `given` is one array, a list in the order of the file's `inputs`, or a dict. A dict may also
    name the weights in `overridable`.
    """
    feed = dict.fromkeys(value.name for value in inputs) | by_name(given, inputs, overridable)
    tensors = [value for value in inputs if is_tensor(value)]
    arrays = {value.name: as_array(value.name, feed[value.name]) for value in tensors}
    check_layouts([layout_of(value, arrays[value.name]) for value in tensors], tie_axes=False)
    return feed | arrays


def layout_of(value: Value, array: Any) -> tuple[Value, str, Shape]:
    return value, "string" if array.dtype.kind in "OU" else array.dtype.name, array.shape
