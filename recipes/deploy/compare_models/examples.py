"""A batch of a user's data, as the inputs of a model or a file."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .signature import Tensors
from .trees import from_numpy, leaves

Types = Mapping[str, torch.dtype | None]
"""Each input's dtype, by its name. It is None for an input that is no tensor of numbers."""
_NUMPY_DEFAULTS = {
    torch.float64: (torch.float32, torch.float16, torch.bfloat16),
    torch.int64: (torch.int32, torch.float32, torch.float64),
    torch.int32: (torch.int64,),
}


def _typed(name: str, value: Any, dtype: torch.dtype | None) -> Any:
    """NumPy chooses its own widths. Bytes for floats are refused, as that would hide a scaling."""
    if dtype is None:
        return value
    kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
    if kind != dtype and dtype not in _NUMPY_DEFAULTS.get(kind, ()):  # type: ignore[arg-type]
        kinds = f"{kind}, and the model takes {dtype}".replace("torch.", "")
        raise ValueError(f"{name} is {kinds}")
    typed = value.detach().to(dtype)
    if not dtype.is_floating_point and kind != dtype and (typed != value).any():
        raise ValueError(f"{name} holds numbers that do not fit the model's {dtype}")
    return typed


def split_example(example: Any, types: Types) -> tuple[Tensors, Tensors]:
    """The inputs in `example`, with the dtypes in `types`, and the tensors that it has besides.

    `example` holds tensors or NumPy arrays: by name or position in a mapping, or else in the
    inputs' order. Those after the inputs, where a DataLoader puts its labels, are named `label`,
    `label_2` and so on. Raises ValueError if an input is missing, or has another type than NumPy's
    default explains.
    """
    names = list(types)
    if isinstance(example, Mapping):
        places: Any = dict(enumerate(names))
        found = {places.get(key, key): from_numpy(value) for key, value in example.items()}
        if missing := [name for name in names if name not in found]:
            raise ValueError(f"the examples have {list(found)}, and lack the input {missing}")
    else:
        parts = [from_numpy(leaf) for _, leaf in leaves(example)]
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if len(tensors) < len(names):
            raise ValueError(f"an example has {len(tensors)} tensors, and the model takes {names}")
        labels = (f"label_{n}" if n > 1 else "label" for n in itertools.count(1))
        free = (label for label in labels if label not in types)
        found = dict(zip(itertools.chain(names, free), tensors, strict=False))
    inputs = {name: _typed(name, found.pop(name), dtype) for name, dtype in types.items()}
    return inputs, {name: one for name, one in found.items() if isinstance(one, Tensor)}
